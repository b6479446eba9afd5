"""The recipe `fast`, which also fits each branch of `best` and `auto`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Shaped

from sufl_jax import encoders
from sufl_jax.core.binding import bind, forwards_options, has_parameter
from sufl_jax.core.patches import Shape, Size, add_channel_axis, expand_size, get_map_shape
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.validation import AnyArray, check_integer, check_positive
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.extractors.layer_fit import Defaults, fit_layer
from sufl_jax.extractors.mirror import mirrored
from sufl_jax.extractors.pooling import Pool
from sufl_jax.extractors.stack import fit_stack
from sufl_jax.learners.result import Learner, Result
from sufl_jax.learners.traits import declares
from sufl_jax.optimize.callbacks import accepts_callback
from sufl_jax.runtime import memory

# Moments need no standardization. C was selected on a CIFAR-10 validation set.
MOMENTS_ADVICE = Advice(C=1.5, standardize=False, tolerance=3e-3, dtype="float16")
MAX_PATCH_COUNT = 30_000
# These apply to every learned layer, as learner options do.
COMMON_NAMES = ("encoder", "num_patches", "num_views", "views", "pooled")


@accepts_callback
@forwards_options
def fit_second_order(
    key: Array,
    images: Shaped[AnyArray, "n H W ..."],
    *,
    num_filters: int = 64,
    components: int = 96,
    grid: Size = 2,
    matrix_root: bool = True,
    mirror: bool | None = None,
    patch_size: Size | None = None,
    stride: Size | None = None,
    learner: str | Learner = "l2-sparse-filtering",
    threshold: float = 0.1,
    pooling: str | Pool | None = "moments",
    power: float | None = None,
    cells: int = 9,
    window: int = 2,
    window_count: int = MAX_PATCH_COUNT,
    between: Mapping[str, Any] | None = None,
    middle: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Extractor:
    """Fit filters to small patches of `images`, and pool the second moments of the whitened codes.

    Returns a `Stack`, or a `Mirrored` one. Raises ValueError for an invalid option.

    Args:
        num_filters: The first layer's filter count; further `options` also go to that layer.
        patch_size: The first layer's patch size; by default 1/7 of the shorter image side.
        threshold: The threshold of the first layer's split codes.
        cells: The side length of the first layer's pooled feature map.
        between: A dict of `pooling`, `grid` and `power` that overrides the first layer's pooling.
        window: The side length of the windows that the last layer whitens onto `components` axes.
        window_count: The number of windows from which that whitening is estimated.
        pooling: The last layer's pooling, with `grid` and `power` (0.5 if `matrix_root`).
        mirror: Average over horizontal flips; by default selected by cross-validation.
        middle: A dict of `fit_layer` options for a second layer with the same learner: by default
            256 filters on 64 axes of 2×2 windows, pooled to 9×9.
    """
    space = add_channel_axis(images, (2, 2)).shape[1:3]
    default_size = min(max(3, round(min(space) / 7)), min(space))
    patch = expand_size(default_size if patch_size is None else patch_size, "patch_size", 2)
    strides = expand_size(max(1, min(patch) // 4) if stride is None else stride, "stride", 2)
    add_channel_axis(images, patch)
    check_positive(threshold, "threshold", or_zero=True)

    def make_layer_options(code_threshold: float, positions: Shape, cells: Size) -> dict[str, Any]:
        encoder = bind(encoders.split_threshold, threshold=code_threshold)
        return {
            "learner": learner,
            "num_patches": min(MAX_PATCH_COUNT, len(images) * math.prod(positions)),
            "defaults": Defaults(encoder, {"max_steps": 20}),
            "pooling": "gaussian",
            "grid": _clip_size(cells, "cells", positions),
            "power": 0.5,
        }

    first = make_layer_options(threshold, get_map_shape(space, patch, strides), cells)
    first |= between or {}
    first |= {"num_filters": num_filters, "patch_size": patch, "stride": strides}
    first |= {"contrast_eps": 600.0, "whiten": True, "whiten_eps": 0.03} | options
    layers = [first]
    if middle is not None:
        overrides = {"num_filters": 256, "components": 64, "patch_size": 2, **middle}
        overrides["patch_size"], positions = _compute_next_window(first, overrides["patch_size"])
        inherited = {
            n: v for n, v in options.items() if n in COMMON_NAMES or not has_parameter(fit_layer, n)
        }
        layers.append(make_layer_options(encoders.THRESHOLD, positions, 9) | inherited | overrides)
    last_window, positions = _compute_next_window(layers[-1], window)
    if power is None:
        power = 0.5 if matrix_root and isinstance(pooling, str) else 1.0
    last = {
        "learner": declares(control=_make_identity_filters)(_make_identity_filters),
        "patch_size": last_window,
        "num_patches": check_integer(window_count, "window_count"),
        "components": check_integer(components, "components"),
        "pooling": pooling,
        "power": power,
    }
    if isinstance(pooling, str):
        last["grid"] = _clip_size(grid, "grid", positions)
    stack = fit_stack(key, images, [*layers, last], progress=progress)
    advice = MOMENTS_ADVICE if pooling == "moments" else Advice()
    stack = replace(stack, advice=replace(advice, may_mirror=mirror is None))
    return mirrored(stack) if mirror else stack


def _clip_size(size: Size, name: str, limits: Shape) -> Shape:
    return tuple(map(min, expand_size(size, name, 2), limits, strict=True))


def _compute_next_window(previous: Mapping[str, Any], size: Size) -> tuple[Shape, Shape]:
    """Return `size` clipped to the map of the `previous` layer, and the resulting map shape."""
    sides = expand_size(previous["grid"], "grid", 2)
    count = check_integer(previous["num_filters"], "num_filters")
    window = _clip_size(size, "window", sides)
    width = 2 * count * math.prod(window)
    byte_count = max(12 * MAX_PATCH_COUNT * width, 24 * width**2)
    task = f"a second layer on {count:,} filters"
    memory.require_capacity(byte_count, task, "reduce num_filters")
    return window, get_map_shape(sides, window, (1, 1))


def _make_identity_filters(key: Array, patches: Float[Array, "N D"], num_filters: int) -> Result:
    """Return identity filters, so that the codes equal the whitened `patches`."""
    return Result(
        jax.device_put(np.eye(patches.shape[1], dtype=patches.dtype)), bind(encoders.linear)
    )
