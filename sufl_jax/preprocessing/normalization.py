"""Contrast normalization, standardization, row normalization and sketching."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from sufl_jax.core import validation
from sufl_jax.core.products import matmul
from sufl_jax.core.tiling import get_rows_per_tile, sum_tiles
from sufl_jax.core.tracing import compile_or_interpret
from sufl_jax.core.validation import AnyArray, Scalar


def normalize_contrast(
    patches: Float[AnyArray, "... D"], *, eps: float | Array = 10.0
) -> Float[Array, "... D"]:
    """Return `(p - mean(p)) / sqrt(var(p) + eps)` in float32 for each p in `patches` `[..., D]`.

    The default `eps` suits pixels in 0..255. Raises ValueError if `eps` is negative or `patches`
    are not finite.

    >>> normalize_contrast(np.array([[0, 6]]), eps=7.0).round(2).tolist()
    [[-0.75, 0.75]]
    """
    validation.check_positive(eps, "eps", or_zero=True)
    return _normalize_contrast(validation.check_finite_array(patches, "the patches"), eps)


@compile_or_interpret
def _normalize_contrast(patches: Array, eps: Array) -> Array:
    patches = patches.astype(jnp.float32)
    # Subtracting the first value makes a constant patch exactly zero at any brightness.
    shifted = patches - patches[..., :1]
    centered = shifted - shifted.mean(axis=-1, keepdims=True)
    variance = jnp.mean(centered * centered, axis=-1, keepdims=True)
    return centered * lax.rsqrt(variance + jnp.maximum(eps, 1e-30))


def rescale_eps(eps: float, inputs_span: Scalar) -> Scalar:
    """Convert a contrast `eps` for values in 0..255 to values with the range `inputs_span`."""
    scaled = eps * ((inputs_span + 255.0 * (inputs_span == 0)) / 255.0) ** 2
    return scaled if validation.is_traced(scaled) else float(scaled)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Standardization:
    """The per-column transform `(x - mean) * scale`."""

    mean: Float[Array, " D"]
    scale: Float[Array, " D"]

    def __call__(self, rows: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return (rows - broadcast_columns(self.mean, rows)) * broadcast_columns(self.scale, rows)


def sum_column_moments(
    center: Float[Array, " D"], tile: Float[Array, "n D"], weights: Float[Array, " n"]
) -> tuple[Float[Array, " D"], Float[Array, " D"]]:
    """Return the weighted column sums of `tile - center` and of its squares."""
    offsets = tile.astype(jnp.float32) - center[None]
    return matmul(weights, offsets), matmul(weights, offsets * offsets)


def build_standardization(
    moments: Callable[..., tuple[Array, Array]], count: Scalar, width: int, damping: float = 0.0
) -> Standardization:
    """Return the `Standardization` of `count` rows with `width` columns.

    `moments(center)` returns their `sum_column_moments`. Constant columns map to 0. `damping` times
    the mean standard deviation is added to the standard deviation of each column.
    """
    estimate = moments(np.zeros(width, np.float32))[0] / count
    offset, square = (total / count for total in moments(estimate))
    mean, deviation = estimate + offset, abs(square - offset * offset) ** 0.5
    is_constant = is_constant_column(mean, deviation)
    scale = ~is_constant / (deviation + damping * deviation.mean() + is_constant)
    return Standardization(mean, scale)


def is_constant_column(mean: Float[AnyArray, " D"], deviation: Float[AnyArray, " D"]) -> Any:
    """Return whether each column's standard `deviation` is only a rounding error of its `mean`."""
    return deviation <= 2e-7 * validation.get_array_module(mean).abs(mean)


@compile_or_interpret
def fit_standardization(rows: Float[Array, "N D"]) -> Standardization:
    """Fit the transform that maps each column of `rows` to zero mean and unit variance."""

    def sum_moments(center: Array) -> tuple[Array, Array]:
        tile_size = min(1024, get_rows_per_tile(rows.shape[1]))
        return sum_tiles(partial(sum_column_moments, center), rows, tile_size)

    return build_standardization(sum_moments, *rows.shape)


def broadcast_columns(vector: Float[AnyArray, " D"], like: Float[Array, "... D"]) -> Array:
    """Return `vector` with the rank of `like`, which avoids implicit rank promotion."""
    return lax.broadcast_to_rank(jnp.asarray(vector), like.ndim)


def scale_to_unit_norm(rows: Float[AnyArray, "... D"]) -> Any:
    """Scale each of `rows` to unit L2 norm, with NumPy for a NumPy array; zero rows stay zero."""
    return rows * compute_inverse_norm((rows * rows).sum(axis=-1, keepdims=True))


@jax.jit
def normalize_rows(rows: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """Return `scale_to_unit_norm(rows)` as a JAX array, from one compiled program."""
    return scale_to_unit_norm(rows)


def make_random_signs(count: int) -> Int[np.ndarray, " count"]:
    """Return `count` random values of ±1 from a fixed seed."""
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8), count)


def sketch_rows(
    rows: Float[Array, "n D"], signs: Int[AnyArray, " D"], width: int
) -> Float[Array, "n d"]:
    """Return a count sketch of `rows` with at most `width` columns, using the ±1 `signs`."""
    if rows.shape[1] <= width:
        return rows
    rows = jnp.pad(rows * signs[None], [(0, 0), (0, -rows.shape[1] % width)])
    return rows.reshape(-1, rows.shape[1] // width, width).sum(axis=1)


def compute_inverse_norm(squares: Float[AnyArray, "..."]) -> Any:
    """Return the scale that `normalize_rows` applies to a row with this sum of `squares`."""
    squares = squares + 1e-24
    return squares**-0.5 if isinstance(squares, np.ndarray) else lax.rsqrt(squares)
