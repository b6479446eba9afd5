"""The recipe `hmax`: Serre's model of the visual cortex, as a stack of two layers."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from sufl_jax import encoders
from sufl_jax.core.binding import bind
from sufl_jax.core.patches import Shape, Size, add_channel_axis, expand_size
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.validation import AnyArray, check_integer
from sufl_jax.extractors.pooling import Pool, Pooling
from sufl_jax.extractors.stack import Stack, fit_stack
from sufl_jax.learners.minibatch import sample_nonzero_rows
from sufl_jax.learners.result import Learner, Result

SIZES = (3, 5, 7, 9)  # the Gabor filter sizes; each adjacent pair is a scale band
ASPECT = 0.5  # the aspect ratio of a filter's Gaussian envelope


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BandMaxima:
    """The C1 stage: max pooling over `cells` and over the two filter sizes of each scale band."""

    cells: Pooling

    def __call__(self, codes: Float[Array, "H W 2*F"]) -> Float[Array, "h w F"]:
        return self.cells(jnp.maximum(*jnp.split(codes, 2, axis=-1)))


@jax.tree_util.register_static
@dataclass(frozen=True)
class RBFEncoder:
    """The S2 stage: a Gaussian RBF per prototype, whose variance is the patch dimension."""

    def __call__(self, prototypes: Float[Array, "K D"], patches: Float[Array, "... D"]) -> Array:
        distances = encoders.compute_squared_distances(prototypes, patches)
        return jnp.exp(-distances / (2 * patches.shape[-1]))


def make_gabor_filters(
    angles: int, channels: int, sizes: Shape = SIZES
) -> Float[np.ndarray, "K D"]:
    """Return zero-mean, unit-norm Gabor filters at `angles` orientations for each of `sizes`.

    Each filter is repeated over `channels`. The smaller size of every scale band is listed first.
    """
    y, x = np.indices((sizes[-1],) * 2) - sizes[-1] // 2
    filters = []
    for size in sizes[::2] + sizes[1::2]:
        width, inside = 0.4 * size, np.hypot(y, x) <= size / 2
        for angle in np.arange(angles) * math.pi / angles:
            along = x * math.cos(angle) + y * math.sin(angle)
            normal = y * math.cos(angle) - x * math.sin(angle)
            envelope = np.exp(-(along**2 + (ASPECT * normal) ** 2) / (2 * width**2))
            wave = envelope * np.cos(2 * math.pi * along / (0.8 * size))
            wave = np.repeat(inside * (wave - wave[inside].mean()), channels)
            filters.append(wave / np.linalg.norm(wave))
    return np.array(filters, np.float32)


def _make_gabor_result(
    key: Array, patches: Float[Array, "N D"], num_filters: int, *, angles: int, sizes: Shape
) -> Result:
    filters = make_gabor_filters(angles, patches.shape[1] // sizes[-1] ** 2, sizes)
    return Result(jnp.asarray(filters), bind(encoders.absolute))


def _draw_prototypes(key: Array, patches: Float[Array, "N D"], num_filters: int) -> Result:
    return Result(sample_nonzero_rows(key, patches, num_filters), RBFEncoder())


def fit_hmax(
    key: Array,
    images: Shaped[AnyArray, "n H W ..."],
    *,
    num_filters: int = 400,
    angles: int = 4,
    cells: int = 10,
    patch_size: Size = 3,
    learner: str | Learner = _draw_prototypes,
    pooling: str | Pool | None = "max",
    grid: Size | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Stack:
    """Fit Gabor filters (S1), local maxima (C1), prototypes (S2) and their maxima (C2).

    Args:
        num_filters: The number of prototypes, drawn from the C1 maps of `images`.
        cells: The side length of the C1 map; a prototype spans `patch_size` cells.
        grid: The pooling grid of C2, by default 3×3.
        options: Additional `fit_layer` options for the second layer.
    """
    space = add_channel_axis(images, (SIZES[1],) * 2).shape[1:3]
    sizes = SIZES if min(space) >= SIZES[-1] else SIZES[:2]
    sides = tuple(min(check_integer(cells, "cells"), side) for side in space)
    first = {
        "learner": partial(_make_gabor_result, angles=check_integer(angles, "angles"), sizes=sizes),
        "patch_size": sizes[-1],
        "padding": True,
        "contrast_eps": 600.0,
        "num_patches": 1000,
        "pooling": BandMaxima(Pooling("max", sides)),
    }
    window = expand_size(patch_size, "patch_size", 2)
    if grid is None and isinstance(pooling, str):
        grid = tuple(max(1, min(3, side - w + 1)) for side, w in zip(sides, window, strict=True))
    second = {"num_filters": num_filters, "patch_size": window, "learner": learner}
    second |= {"pooling": pooling, "grid": grid, "num_patches": 30_000}
    return fit_stack(key, images, [first, second | options], progress=progress)
