"""Fit one layer: sample patches, preprocess them, and call the learner."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from sufl_jax import encoders, registry
from sufl_jax.core.binding import (
    UNSET,
    drop_unset,
    forwards_options,
    has_parameter,
    unwrap_function,
)
from sufl_jax.core.patches import (
    Shape,
    Size,
    add_channel_axis,
    expand_size,
    get_default_patch_size,
    get_map_shape,
    get_span,
)
from sufl_jax.core.progress import (
    PROGRESS,
    Progress,
    ignore_progress,
    resolve_progress,
    set_context,
)
from sufl_jax.core.random import derive_key, split_key
from sufl_jax.core.tracing import call_compiled
from sufl_jax.core.validation import AnyArray, check_integer, check_positive
from sufl_jax.extractors.layer import Layer
from sufl_jax.extractors.learner_call import bind_encoder, call_learner, resolve_learner
from sufl_jax.extractors.patch_views import Source, ViewsOption, resolve_views, sample_patch_views
from sufl_jax.extractors.pooling import Pool, Pooling
from sufl_jax.extractors.training import pop_training_options, train_extractor
from sufl_jax.inputs.preparation import PreparedSamples, check_time_axis, prepare_training
from sufl_jax.inputs.sampling import get_max_patch_count, sample_patches
from sufl_jax.learners.filtering import Init
from sufl_jax.learners.result import Encoder, Learner
from sufl_jax.learners.traits import Traits
from sufl_jax.objectives.sparse_filtering_loss import Objective
from sufl_jax.optimize.callbacks import Callback, accepts_callback
from sufl_jax.preprocessing.normalization import rescale_eps
from sufl_jax.preprocessing.whitening import Preprocessing, fit_preprocessing, fit_whitening
from sufl_jax.runtime import memory

if TYPE_CHECKING:
    import optax


class Defaults(NamedTuple):
    """A recipe's default encoder and learner options, which apply to built-in learners only."""

    encoder: Encoder | None = None
    learner_options: Mapping[str, object] = {}


@accepts_callback
@forwards_options
def fit_layer(
    key: Array,
    images: Shaped[AnyArray, "n ..."] | PreparedSamples,
    *,
    num_filters: int = 100,
    patch_size: Size | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    padding: bool = False,
    num_patches: int | None = None,
    learner: str | Learner = "l2-sparse-filtering",
    encoder: str | Encoder | None = None,
    contrast: bool | None = None,
    contrast_eps: float = 10.0,
    whiten: bool | None = None,
    whiten_eps: float = 0.1,
    components: int | None = None,
    pooling: str | Pool | None = "sum",
    grid: Size | None = None,
    power: float = 1.0,
    num_views: int | None = None,
    views: ViewsOption = None,
    pooled: bool | str = False,
    objective: str | Objective = UNSET,
    weight_decay: float | None = UNSET,
    max_steps: int = UNSET,
    tolerance: float = UNSET,
    optimizer: "optax.GradientTransformation | None" = UNSET,  # quoted, since jit reads it
    batch_size: int | None = UNSET,
    init: Init | None = UNSET,
    snapshots: Sequence[int] = UNSET,
    defaults: Defaults | None = None,
    source: Source | None = None,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
    **learner_options: Any,
) -> Layer:
    """Return a `Layer` learned from images, signals (`patch_size=(w,)`) or a table `[N, D]`.

    Raises ValueError if an option is invalid for the samples, or if learning fails.

    Args:
        patch_size: By default 6, or 12 for images of 48 pixels or more.
        dilation: The spacing of a window's taps.
        padding: Apply edge padding, so that the code map has the sample's shape at stride 1.
        num_patches: By default 100,000, limited by the number of positions and to 268 MB.
        learner: A name, or a function `learner(key, patches, num_filters) -> Result`.
        encoder: A name or a function; by default `Result.encoder`, sign-preserving for a table.
        contrast: Normalize each patch's contrast, the default for images. Otherwise each
            channel or column is standardized, which preserves amplitude.
        contrast_eps: Added to the patch variance; rescaled from the range 0..255 to the data range.
        whiten: Apply ZCA whitening; the default is the learner's `Traits.whiten`.
        whiten_eps: Added to each eigenvalue, so that low-variance axes are not amplified.
        components: The maximum number of principal components that whitening retains.
        pooling: `"sum"`, `"mean"`, `"max"`, `"gaussian"` or `"block-gaussian"` (overlapping
            means), `"moments"` (second moments), `"shares"`, `"winners"` or `"lagged"` (event
            counts), None for no pooling, or a function
            `pooling(codes[*map, F]) -> pooled[*grid, G]`.
        grid: A named pooling's cell count per axis; by default 2×2, or 1 for a signal.
        power: The exponent of the pooled values; for moments, 0.5 is the matrix square root.
        num_views: The objective gets this many views of each patch, `[V, N, D]`; by default 2 if
            `views` is set or the objective is a built-in one on views.
        views: `"neighbors"` for adjacent windows, or an augmentation: a name or a function
            `views(key, sample)`. The default is that of the sample kind.
        pooled: After the learner, train the filters on the pooled features of views. The options
            of `train_extractor`, including `objective` and `max_steps`, then apply to that
            training. In a stack, `"stack"` also trains the earlier layers.
        defaults: A recipe's default encoder and options, applied to built-in learners only.
        source: The input and earlier layers of a stack, through which views pass.
        callback: Called as `callback(step, metrics)` with each step's loss; see `minimize`.
        learner_options: Passed to the learner, as are the options from `objective` to `snapshots`
            if they are set; see `learn_filters`.
    """
    learner_options |= drop_unset(objective=objective, weight_decay=weight_decay, init=init)
    learner_options |= drop_unset(max_steps=max_steps, tolerance=tolerance, snapshots=snapshots)
    learner_options |= drop_unset(optimizer=optimizer, batch_size=batch_size)
    raw_samples = images.samples if isinstance(images, PreparedSamples) else images
    size = get_default_patch_size(np.shape(raw_samples)) if patch_size is None else patch_size
    window, defaults = expand_size(size, "patch_size"), defaults or Defaults()
    if len(window) == 1 and raw_samples is images:
        check_time_axis(raw_samples)
    samples, inputs = (
        images if isinstance(images, PreparedSamples) else prepare_training(images, window)
    )
    strides = expand_size(stride, "stride", len(window))
    spacing = expand_size(dilation, "dilation", len(window))
    space = add_channel_axis(samples, span := get_span(window, spacing)).shape[1:-1]
    positions = get_map_shape(space, (1,) * len(span) if padding else span, strides)
    pool = resolve_pooling(pooling if window or callable(pooling) else None, grid, power, positions)
    check_positive(contrast_eps, "contrast_eps")
    check_positive(whiten_eps, "whiten_eps")
    check_integer(num_filters, "num_filters")
    source, augment = source or Source(samples), None
    if (training := pop_training_options(pooled, learner_options)) is None:
        augment = resolve_views(views, num_views, learner_options.get("objective"), source.samples)
    learn = resolve_learner(learner, learner_options, True, augment is not None)
    selected = None if encoder is None else registry.find_component("encoder", encoder)
    if components is not None and selected and has_parameter(selected, "map_layout"):
        raise ValueError(
            "convolutional codes require unprojected patches; "
            f"components must be None, got {components}"
        )

    patch_key, learner_key = split_key(key)
    raw = _draw_training_patches(patch_key, samples, window, spacing, num_patches)
    use_contrast = len(window) == 2 if contrast is None else contrast
    eps = rescale_eps(contrast_eps, np.max(inputs.high) - np.min(inputs.low))
    normalization = fit_preprocessing(raw, samples.shape[-1], eps if use_contrast else None)
    normalized = call_compiled(normalization, raw)
    del raw  # the patches may fill the memory budget
    rows = normalized
    if augment:
        view_key = derive_key(patch_key, 1)
        rows = sample_patch_views(view_key, source, augment, window, spacing, len(normalized))
        rows = normalization(rows)

    @functools.cache
    def preprocess_patches(whitened: bool) -> tuple[Preprocessing, Float[Array, "*V N d"]]:
        if not whitened:
            return normalization, rows
        width = normalized.shape[1]
        task = f"whitening patches of {width:,} dimensions"
        memory.require_capacity(24 * width**2, task, "reduce patch_size")
        whitening = fit_whitening(normalized, eps=whiten_eps, components=components)
        return replace(normalization, whitening=whitening), call_compiled(whitening, rows)

    def preprocess_for_traits(traits: Traits) -> tuple[Preprocessing, Float[Array, "*V N d"]]:
        return preprocess_patches(
            components is not None or (traits.whiten if whiten is None else whiten)
        )

    options = defaults.learner_options
    with set_context(PROGRESS, resolve_progress(progress)):
        output = call_learner(
            learn, learner_key, lambda t: preprocess_for_traits(t)[1], num_filters, options
        )
    result, traits = output.result, output.traits
    if selected is None and unwrap_function(result.encoder) is traits.encoder:
        # The sign of a table column is informative, unlike the polarity of an edge.
        signed = encoders.leaky if not window and traits.encoder is encoders.absolute else None
        selected = defaults.encoder or traits.in_layer or signed
    bound_encoder, preprocessing = (
        bind_encoder(selected, output, window),
        preprocess_for_traits(traits)[0],
    )
    if pool is not None and hasattr(pool, "fitted"):
        subset = output.patches[:: len(normalized) // 4096 + 1]
        pool = pool.fitted(call_compiled(bound_encoder, result.filters, subset))
    layer = Layer(
        result.filters,
        bound_encoder,
        preprocessing,
        pool,
        replace(inputs, holds_samples=output.copies_samples),
        window,
        strides,
        result.history,
        result.status,
        dilation=spacing if max(spacing, default=1) > 1 else (),
        padding=bool(padding and window),
        snapshots=result.snapshots,
        aux=jax.tree.map(lambda values: 1.0 * values, result.aux),  # `grad` rejects integers
    )
    if training is None:
        return layer
    training |= {"views": views, "num_views": num_views, "progress": progress}
    prepared = PreparedSamples(samples, inputs)
    return train_extractor(derive_key(key, 2), layer, prepared, **training)


def resolve_pooling(
    pooling: str | Pool | None, grid: Size | None, power: float, positions: Shape
) -> Pool | None:
    """Build the named `pooling` with `grid` and `power` for a map of shape `positions`.

    A callable or None `pooling` is returned unchanged.
    """
    if not isinstance(pooling, str):
        if power != 1 or (pooling and grid is not None):
            actual = "has a custom pooling" if pooling else "has pooling=None"
            raise ValueError(f"grid and power require a named pooling, but this layer {actual}")
        return pooling
    cells = expand_size(len(positions) if grid is None else grid, "grid", len(positions))
    pool = registry.find_component("pooling", pooling)(grid=cells, power=power)
    if isinstance(pool, Pooling):
        pool.check_grid(positions)
    return pool


def _draw_training_patches(
    key: Array, samples: AnyArray, window: Shape, spacing: Shape, num_patches: int | None
) -> Float[Array, "N D"]:
    positions = get_map_shape(samples.shape[1:-1], window, (1,) * len(window))
    position_count = len(samples) * math.prod(positions)
    width = math.prod(window) * samples.shape[-1]
    if num_patches is None:
        num_patches = min(100_000, position_count, get_max_patch_count(width))
    if not window and check_integer(num_patches, "num_patches") >= position_count:
        return jnp.asarray(samples, jnp.float32)
    return sample_patches(
        key, samples, patch_size=window, num_patches=num_patches, dilation=spacing
    )
