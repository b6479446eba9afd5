"""The single call site of learners, which raises an error for a failed fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from sufl_jax import encoders, registry
from sufl_jax.coding.convolutional import compute_convolutional_step_size
from sufl_jax.coding.proximal import compute_step_size
from sufl_jax.core.binding import Bound, OptionError, bind, check_options, has_parameter
from sufl_jax.core.patches import Shape
from sufl_jax.core.tracing import call_compiled
from sufl_jax.core.validation import AnyArray, is_tracing
from sufl_jax.learners.result import Encoder, Learner, Result
from sufl_jax.learners.traits import (
    CONTROL_RESULTS,
    REQUEST,
    Declared,
    Request,
    Traits,
    make_control,
)
from sufl_jax.optimize.callbacks import call_and_report_history, get_callback_option
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.normalization import scale_to_unit_norm
from sufl_jax.runtime import memory

MAX_CHECKED_CODES = 2**18  # the number of code values that `_check_codes` inspects


class LearnerOutput(NamedTuple):
    """A learner's result, its declared traits, and its training patches or their first view."""

    result: Result
    traits: Traits
    patches: Float[Array, "N D"]
    copies_samples: bool


def resolve_learner(
    learner: str | Learner,
    options: Mapping[str, object],
    keeps_snapshots: bool = False,
    has_views: bool = False,
) -> Learner:
    """Return `learner` bound to `options`, which are validated before any computation."""
    if "snapshots" in options and not keeps_snapshots:
        raise OptionError("this recipe does not support snapshots; use fit_layer or learn_filters")
    function = registry.find_component("learner", learner)
    name = learner if isinstance(learner, str) else getattr(learner, "__name__", "custom")
    check_options(function, options, f"the learner {name}")
    is_unsupported = isinstance(learner, str) and not has_parameter(function, "objective")
    if has_views and is_unsupported and learner != "random":
        raise OptionError(f"views require a learner with an objective, not learner={learner!r}")
    return partial(function, **options)


def call_learner(
    learner: Learner,
    key: Array,
    get_patches: Callable[[Traits], Float[Array, "*V N D"]],
    num_filters: int,
    defaults: Mapping[str, object],
) -> LearnerOutput:
    """Run `learner`, or its untrained control, on the patches from `get_patches(traits)`.

    Raises ValueError if learning fails, since test accuracy alone may not reveal untrained filters.
    """
    traits, patches, control_results = Traits(), get_patches(Traits()), CONTROL_RESULTS.get()
    # A solver stores about 150 copies of the filters, and ten of a tile's responses.
    width = patches.shape[-1]
    floats = 150 * width + 2560 if has_parameter(learner, "max_steps") else 4 * width
    task = f"learning {num_filters:,} filters"
    memory.require_capacity(4 * num_filters * floats, task, "reduce num_filters")
    learner = learner if control_results is None else make_control(learner)
    if option := get_callback_option(learner):
        learner = partial(learner, **option)
    else:
        learner = partial(call_and_report_history, learner)
    try:
        with REQUEST(Request(traits=True)):  # a learner without declared traits returns here
            result = learner(key, patches, num_filters)
    except Declared as declaration:
        patches = get_patches(traits := declaration.args[0])
        with REQUEST(Request(False, control_results is not None, tuple(defaults.items()))):
            result = learner(key, patches, num_filters)
    if not isinstance(result, Result):
        raise ValueError(f"a learner must return a sufl.Result, not a {type(result).__name__}")
    if control_results is not None:
        control_results.append(result)
    patches = patches[0] if patches.ndim == 3 else patches
    if not is_tracing():
        is_finite = np.isfinite(np.asarray(result.filters)).all()
        status = result.status if is_finite else Status.NOT_FINITE
        is_stalled = status == Status.ZERO_GRADIENT and _has_variance(patches)
        if status == Status.NOT_FINITE or is_stalled:
            raise ValueError(
                f"learning failed with status '{status}'; check objective and l1_weight"
            )
    is_minimized = result.params is not None  # randomly initialized, so no filter copies a patch
    copies = not (is_tracing() or is_minimized) and _copies_patches(result.filters, patches)
    return LearnerOutput(result, traits, patches, copies)


def _copies_patches(filters: Float[Array, "K d"], patches: Float[Array, "N D"]) -> bool:
    """Return whether any of up to 64 `filters` is parallel to a row of `patches` (if D ≥ 3)."""
    directions, rows = np.asarray(filters)[:: len(filters) // 65 + 1], np.asarray(patches)
    if directions.shape[1] != rows.shape[1] or rows.shape[1] < 3:
        return False
    directions = scale_to_unit_norm(directions)
    return bool(np.any(((rows @ directions.T) ** 2).max(axis=1) > 0.999999 * np.vecdot(rows, rows)))


def bind_encoder(selected: Encoder | None, output: LearnerOutput, window: Shape) -> Encoder:
    """Return `selected`, or `output.result.encoder` if None, bound to the learned options."""
    result = output.result
    default, encoder = bind(result.encoder), bind(selected or result.encoder)
    if isinstance(default, Bound) and isinstance(encoder, Bound):
        inherited = {
            name: value
            for name, value in default.options.items()
            if encoder.function is default.function
            or (name in ("l1_weight", "nonnegative") and has_parameter(encoder, name))
        }
        params = result.params if isinstance(result.params, dict) else {}
        inherited |= {
            n: v for n, v in params.items() if n != "filters" and has_parameter(encoder, n)
        }
        if encoder.function is encoders.arm:
            inherited["step_size"] = compute_step_size(result.filters)  # once, not for every tile
        if encoder.function is encoders.convolutional_arm:
            inherited["step_size"] = compute_convolutional_step_size(result.filters, window)
        encoder = bind(encoder.function, **(inherited | encoder.options))
    if not is_tracing():
        _check_codes(encoder, result.filters, np.asarray(output.patches))
    return encoder


def _check_codes(encoder: Encoder, filters: Array, patches: Float[np.ndarray, "N D"]) -> None:
    subset = patches[:: len(patches) // max(64, MAX_CHECKED_CODES // len(filters)) + 1]
    codes = np.asarray(call_compiled(encoder, filters, subset))
    if not np.isfinite(codes).all():
        raise ValueError("learning failed: the encoder returns NaN or infinity")
    # The triangle code of a single centroid is always zero.
    if len(filters) > 1 and _has_variance(subset) and not codes.any():
        raise ValueError("learning failed: all codes are zero; lower l1_weight or the threshold")


def _has_variance(patches: Float[AnyArray, "N D"]) -> bool:
    return bool(np.ptp(np.asarray(patches), axis=0).any())
