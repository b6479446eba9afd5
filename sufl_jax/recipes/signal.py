"""The recipe `signal`: banks of learned filters at multiple dilations."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from sufl_jax.core.binding import forwards_options
from sufl_jax.core.products import matmul
from sufl_jax.core.progress import (
    PROGRESS,
    Progress,
    ignore_progress,
    resolve_progress,
    set_context,
)
from sufl_jax.core.random import derive_key
from sufl_jax.core.sample_kind import get_declared_layout
from sufl_jax.core.sharding import broadcast_decision
from sufl_jax.core.splits import sample_stratified
from sufl_jax.core.tracing import Compiled, compile_or_interpret
from sufl_jax.core.validation import AnyArray, check_integer, get_array_module
from sufl_jax.extractors.base import Advice
from sufl_jax.extractors.counting import draw_thresholds
from sufl_jax.extractors.dilated import (
    MAX_POSITIONS,
    TAPS,
    Dilated,
    Sources,
    Taps,
    get_buffer_length,
)
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.extractors.learner_call import call_learner, resolve_learner
from sufl_jax.extractors.patch_views import ViewsOption, resolve_views
from sufl_jax.extractors.training import pop_training_options, train_extractor
from sufl_jax.inputs.preparation import PreparedSamples, check_time_axis, prepare_training
from sufl_jax.inputs.training_rows import KnownFeatures, TrainingRows
from sufl_jax.learners.result import Learner
from sufl_jax.optimize.callbacks import accepts_callback
from sufl_jax.preprocessing.normalization import (
    Standardization,
    fit_standardization,
    normalize_rows,
)
from sufl_jax.preprocessing.views import Views, match_positions
from sufl_jax.preprocessing.whitening import fit_whitening
from sufl_jax.recipes.model_selection import ROWS_PER_CLASS, LeaveOneGroupOutScorer, Selection
from sufl_jax.registry import Recipe, RecipeDefaults
from sufl_jax.runtime import memory

TRAINING_SIGNAL_COUNT, WINDOWS_PER_SIGNAL = 64, 4  # each bank samples its own windows
MAX_CHANNELS = 3
THRESHOLD_COUNT = 6
# Damping is needed because rare events have little variance in a small training set.
COUNTS_ADVICE = Advice(damping=0.1, modest=True, recipe="signal")
MAX_LENGTH = 2**18  # `2 * MAX_POSITIONS * MAX_LENGTH` must fit into int32
MAX_POSITIONS_PER_TAP = 16  # between adjacent taps
SPECTRAL_LENGTH, SPECTRAL_FRACTION = 1024, 0.7
MAX_SIGNAL_COUNT = 128
MIN_ROUGHNESS = 0.05  # variance of differences over variance; about 28 time steps per cycle
MIN_SPECTRAL_ACCURACY, REDUCED_SPECTRAL = 0.8, 0.4
MAX_SPAN = 1 / 3  # the widest window, as a fraction of the signal length


@accepts_callback
@forwards_options
def fit_signal(
    key: Array,
    signals: Shaped[AnyArray, "n T ..."],
    *,
    num_filters: int = 32,
    banks: int = 48,
    spectral: float | None = None,
    padded: bool | None = None,
    learner: str | Learner = "l2-sparse-filtering",
    num_views: int | None = None,
    views: ViewsOption = None,
    pooled: bool | str = False,
    progress: Progress = ignore_progress,
    **learner_options: Any,
) -> Dilated:
    """Return an extractor of dilated 9-tap filters, learned on whitened windows of `signals`.

    Raises ValueError if the signals exceed 262,144 time steps or `spectral` is outside [0, 1).

    Args:
        signals: An array `[n, T]` or `[n, T, C]`.
        num_filters: The filter count per bank, sampled from `4 * num_filters` learned filters.
        banks: The bank count. Half filter the signal and half its differences, at dilations from 1
            until a window spans a third of the signal. Each reads up to three channels.
        spectral: The fraction of feature variance assigned to log spectra. From 1,024 time steps,
            the default is 0.7, unless cross-validation selects 0.4 or 0.
        padded: Ignore a constant suffix, which the readers append to short signals. By default,
            True if the reader padded the signals.
        num_views: With `views` and `pooled`, as in `fit_layer`. Neighbors are taps apart.
        learner_options: Passed to the learner, such as `max_steps`, `objective` or `weight_decay`.
    """
    check_time_axis(signals)
    samples, inputs = prepare_training(signals, (1,))
    (length, channels), size = inputs.shape, check_integer(num_filters, "num_filters")
    if length > MAX_LENGTH:
        raise ValueError(f"signal length {length:,} exceeds {MAX_LENGTH:,}; split it with --window")
    banks = check_integer(banks, "banks", 2)
    advice = replace(COUNTS_ADVICE, may_choose=spectral is None and length >= SPECTRAL_LENGTH)
    spectral = SPECTRAL_FRACTION * (length >= SPECTRAL_LENGTH) if spectral is None else spectral
    if not 0 <= spectral < 1:
        raise ValueError(f"spectral must be in [0, 1), not {spectral}")
    padded = get_declared_layout(np.shape(signals)).padded if padded is None else padded
    augment: Any = None
    if (training := pop_training_options(pooled, learner_options)) is None:
        augment = resolve_views(views, num_views, learner_options.get("objective"), samples)
    learn = resolve_learner(learner, learner_options, has_views=augment is not None)

    taps = _compute_tap_layout(length, channels, banks)
    indices = np.linspace(0, len(samples), TRAINING_SIGNAL_COUNT, endpoint=False).astype(int)
    subset = memory.take_rows(samples, indices)
    padding = [(0, 0), (0, get_buffer_length(length) - length), (0, 0)]
    if augment and augment.distance is None:
        augment = _augment_signals(derive_key(key, 4), subset.astype(np.float32), augment)
    subset = get_array_module(subset).pad(subset.astype(np.float32), padding, mode="edge")
    sources, windows, patches = _sample_windows(
        key, subset, np.int32(length), taps, augment, padded=padded
    )
    with set_context(PROGRESS, resolve_progress(progress)):
        output = call_learner(learn, key, lambda traits: patches, 4 * size, {"max_steps": 10})
    filters, thresholds = _assign_filters_to_banks(output.result.filters, windows, size=size)
    inputs = replace(inputs, holds_samples=output.copies_samples)
    spectral = float(spectral) or None
    extractor = Dilated(inputs, sources, tuple(taps), filters, thresholds, spectral, advice)
    if training is None:
        return extractor
    prepared = PreparedSamples(samples, inputs)
    training |= {"views": views, "num_views": num_views, "progress": progress}
    filters = train_extractor(derive_key(key, 5), extractor, prepared, **training).filters
    filters = normalize_rows(jax.vmap(_center_channels)(filters))
    return replace(extractor, filters=filters, thresholds=_fit_thresholds(filters, windows))


def _compute_tap_layout(length: int, channels: int, banks: int) -> Taps:
    max_dilation = max(1, MAX_SPAN * length / (TAPS - 1))
    dilations = np.geomspace(1, max_dilation, math.ceil(banks / 2)).round().repeat(2)[:banks]
    strides = np.maximum(1, dilations / MAX_POSITIONS_PER_TAP)
    positions = np.minimum(np.ceil(length / strides), MAX_POSITIONS)
    per_bank = min(channels, MAX_CHANNELS)
    rng = np.random.default_rng(0)  # consecutive permutations cover every channel
    orders = [rng.permutation(channels) for _ in range(banks * per_bank // channels + 1)]
    sources = np.concatenate(orders)[: banks * per_bank].reshape(banks, per_bank)
    sources += channels * (np.arange(banks) % 2)[:, None]
    return Taps(*(each.astype(np.int32) for each in (sources, dilations, positions)))


@Compiled
def _augment_signals(
    key: Array, signals: Float[Array, "m T C"], views: Views
) -> tuple[Float[Array, "V m buffer C"], Float[Array, "m V buffer 1"]]:
    """Return the padded `views` of `signals`, and the original time step that each one shows."""
    keys, length = jax.random.split(key, len(signals)), signals.shape[1]
    padding = [(0, 0), (0, 0), (0, get_buffer_length(length) - length), (0, 0)]
    copies = jax.vmap(views.draw, out_axes=1)(keys, signals)
    steps = jax.lax.map(lambda pair: views.locate(*pair), (keys, signals))
    return jnp.pad(copies, padding, "edge"), jnp.pad(steps, padding, "edge")


@compile_or_interpret
def _sample_windows(
    key: Array,
    signals: Float[Array, "m T C"],
    length: Array,
    taps: Taps,
    views: Views | tuple[Array, Array] | None,
    *,
    padded: bool,
) -> tuple[Sources, Float[Array, "banks N D"], Float[Array, "*V banks*N D"]]:
    """Return the `Sources` of `signals`, windows sampled at `taps`, and the whitened windows.

    `views` are neighbors, or the result of `_augment_signals`.
    """
    width = 2 * signals.shape[2]
    unscaled = Sources(Standardization(jnp.zeros(width), jnp.ones(width)), length, padded)
    values, extents = unscaled(signals)
    extents = jnp.broadcast_to(extents, len(signals))
    steps = (np.arange(256, dtype="f")[None] / 256 * extents[:, None]).astype(jnp.int32)
    sampled = jnp.take_along_axis(values, steps[..., None], 1)
    scaling = fit_standardization(sampled.reshape(-1, width))
    values = scaling(values).transpose(1, 2, 0)

    def locate_views(bank: Taps, bank_key: Array, centers: Array) -> tuple[Array, Array]:
        if isinstance(views, Views):
            offsets = views.draw_offsets(jax.random.fold_in(bank_key, 1), centers.size, 1)
            moved = centers[None] + bank.dilation * offsets.reshape(-1, *centers.shape)
            return jnp.stack([values] * views.number), moved
        assert views is not None
        copies = jax.vmap(lambda copy: scaling(unscaled(copy)[0]).transpose(1, 2, 0))(views[0])
        matches = jax.lax.map(
            lambda pair: match_positions(pair[0][0, pair[1]], pair[0])[0], (views[1], centers.T)
        )
        return copies, matches.transpose(1, 2, 0).astype(jnp.int32)

    def sample_bank_windows(bank: Taps, bank_key: Array) -> tuple[Array, Array]:
        def read_windows(sources: Array, centers: Array) -> Float[Array, "N D"]:
            return bank.gather_windows(sources, extents, centers, TAPS).reshape(-1, centers.size).T

        shape = WINDOWS_PER_SIGNAL, len(signals)
        centers = jax.random.randint(bank_key, shape, 0, extents[None], jnp.int32)
        rows = _center_channels(windows := read_windows(values, centers))
        scale = jnp.sqrt(jnp.mean(rows * rows)) + 1e-12
        whitening = fit_whitening(rows / scale, eps=0.01)
        if views is not None:
            view_windows = jax.vmap(read_windows)(*locate_views(bank, bank_key, centers))
            rows = jax.vmap(_center_channels)(view_windows)
        return windows, whitening(rows / scale)

    keys = jax.random.split(jax.random.fold_in(key, 3), len(taps.dilation))
    windows, patches = jax.vmap(sample_bank_windows, out_axes=(0, -3))(taps, keys)
    return Sources(scaling, length, padded), windows, jax.lax.collapse(patches, -3, -1)


@compile_or_interpret
def _assign_filters_to_banks(
    pool: Float[Array, "L D"], windows: Float[Array, "banks N D"], *, size: int
) -> tuple[Float[Array, "banks K D"], Float[Array, "banks Q K"]]:
    """Return `size` zero-mean filters from `pool` per bank, and thresholds fitted on `windows`."""
    rng = np.random.default_rng(1)
    indices = [np.resize(rng.permutation(len(pool)), size) for _ in range(len(windows))]
    filters = normalize_rows(_center_channels(pool))[np.stack(indices)]
    return filters, _fit_thresholds(filters, windows)


def _fit_thresholds(
    filters: Float[Array, "banks K D"], windows: Float[Array, "banks N D"]
) -> Float[Array, "banks Q K"]:
    responses = matmul(windows, filters.swapaxes(1, 2))
    return jax.vmap(partial(draw_thresholds, count=THRESHOLD_COUNT))(responses)


def _center_channels(rows: Float[Array, "N D"]) -> Float[Array, "N D"]:
    by_channel = rows.reshape(len(rows), TAPS, -1)
    return (by_channel - by_channel.mean(axis=1, keepdims=True)).reshape(rows.shape)


def select_spectra(extractor: Dilated, training: TrainingRows, progress: Progress) -> Selection:
    """Select `extractor` with its spectra, or without them if that lowers the validation error.

    Oscillating signals with accuracy >= `MIN_SPECTRAL_ACCURACY` retain the spectra, if necessary at
    the weight `REDUCED_SPECTRAL`: validation on `training` is biased toward the count features,
    whereas spectra generalize better to new recordings.
    """
    indices = sample_stratified(np.asarray(training.targets), MAX_SIGNAL_COUNT, ROWS_PER_CLASS)
    scorer = LeaveOneGroupOutScorer(training, indices)
    with_spectra = replace(extractor, advice=replace(extractor.advice, may_choose=False))
    if not scorer.can_score:
        return Selection(with_spectra)
    features = np.asarray(
        extract_in_batches(with_spectra, scorer.samples, None, ignore_progress, on_host=True)
    )
    deviations = features.std(axis=0)
    rows = features / (deviations + extractor.advice.damping * deviations.mean() + 1e-12)
    weights = scorer.weights * scorer.scored.counts

    def score_spectral_fraction(spectral: float | None) -> tuple[float, float]:
        emphasis = replace(extractor, spectral=spectral).compute_feature_weights(rows.shape[1])
        solution = scorer.solve_ridge(scorer.compute_kernel(rows * np.float32(emphasis)))
        is_correct = np.argmax(solution.left_out, axis=1) == scorer.targets
        return float(solution.error), np.average(is_correct, weights=weights)

    error, accuracy = score_spectral_fraction(extractor.spectral)
    counts_error, counts_accuracy = score_spectral_fraction(0.0)
    values = scorer.samples.astype(float)
    is_oscillating = np.diff(values, axis=1).var(axis=1) > MIN_ROUGHNESS * values.var(axis=1)
    is_adequate = bool(is_oscillating.mean() > 0.5 and accuracy >= MIN_SPECTRAL_ACCURACY)
    is_better = error < counts_error or (is_adequate and accuracy >= counts_accuracy)
    spectral = extractor.spectral
    if not broadcast_decision(bool(is_better)):
        spectral = REDUCED_SPECTRAL if broadcast_decision(is_adequate) else None
    features = features if spectral else features[:, : -extractor.spectrum_width]
    known = KnownFeatures(indices, features) if scorer.can_reuse(features.shape[1]) else None
    return Selection(replace(with_spectra, spectral=spectral), known)


RECIPE = Recipe(
    fit_signal, select_spectra, lambda shape, kind, options: RecipeDefaults("ridge"), "signal"
)
