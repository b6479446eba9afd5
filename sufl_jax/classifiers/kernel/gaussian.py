"""The Gaussian kernel `k(x, y) = exp(-γ ‖x - y‖² / 2)`, between rows that may be 8-bit quantized.

It equals `k(x, 0) · k(y, 0) · exp(γ x·y)`. For large row and feature counts, only the Taylor term
`γ x·y` is computed from the full rows, matrix-free; the other terms use sketches of the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from sufl_jax.core.binding import STATIC
from sufl_jax.core.products import select_precision
from sufl_jax.core.validation import AnyArray, get_device_module
from sufl_jax.preprocessing.normalization import normalize_rows, sketch_rows

# Quantization errors average out: from this width, kernel values change by less than 1e-3.
MIN_QUANTIZED_WIDTH = 4096
MAX_TERM_COUNT = 2**17  # number of int8 products that an int32 can sum without overflow


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Points:
    """The rows `values * scales`, with their squared norms in `squares`."""

    values: Shaped[AnyArray, "n F"]
    scales: Float[AnyArray, " n"]
    squares: Float[AnyArray, " n"]
    sketched: bool = field(default=False, metadata=STATIC)

    def __len__(self) -> int:
        return len(self.values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KernelEmbedding:
    """Map features to `Points`, with mean 0 and mean squared norm 1 over the training rows.

    With `signs`, each row is sketched to `columns` values, and its norm is preserved.
    """

    scaling: Callable[[Array], Array]
    center: Float[AnyArray, " F"]
    unit: ArrayLike
    signs: Int[AnyArray, " F"] | None = None
    columns: int | None = field(default=None, metadata=STATIC)

    def __call__(self, features: Shaped[AnyArray, "n F"]) -> Points:
        rows = (self.scaling(jnp.asarray(features, jnp.float32)) - self.center[None]) * self.unit
        if self.signs is not None and self.columns:
            norms = jnp.linalg.norm(rows, axis=1, keepdims=True)
            rows = norms * normalize_rows(sketch_rows(rows, self.signs, self.columns))
        scales = jnp.ones(len(rows), jnp.float32)
        if rows.shape[1] >= MIN_QUANTIZED_WIDTH:
            scales = jnp.abs(rows).max(axis=1) / 127 + 1e-30
            rows = jnp.round(rows / scales[:, None])
        squares = jnp.sum(rows * rows, axis=1) * scales * scales
        values = rows.astype(get_value_dtype(rows.shape[1]))
        return Points(values, scales, squares, bool(self.columns))


def get_value_dtype(width: int) -> type:
    """Return the dtype of `Points.values` for rows of `width` columns."""
    return np.int8 if width >= MIN_QUANTIZED_WIDTH else np.float32


def compute_squared_distances(
    left: Points, right: Points, byte_type: DTypeLike = np.float32
) -> Float[Array, "n m"]:
    """Return the pairwise squared distances between `left` and `right`.

    `byte_type` is the compute dtype for int8 values, and affects only the speed.
    """
    dtype = jnp.dtype(byte_type if left.values.dtype == np.int8 else np.float32)

    def multiply_columns(start: int) -> Float[Array, "n m"]:
        columns = slice(start, start + MAX_TERM_COUNT)
        return lax.dot_general(
            left.values[:, columns].astype(dtype),
            right.values[:, columns].astype(dtype),
            dimension_numbers=(((1,), (1,)), ((), ())),
            precision=select_precision(left.values, right.values),
            preferred_element_type=np.int32 if dtype == np.int8 else np.float32,
        ).astype(np.float32)

    unscaled = sum(map(multiply_columns, range(0, left.values.shape[1], MAX_TERM_COUNT)))
    inner = unscaled * (left.scales[:, None] * right.scales[None])
    return jnp.maximum(left.squares[:, None] + right.squares[None] - 2 * inner, 0.0)


def compute_kernel(
    left: Points, right: Points, gamma: ArrayLike, byte_type: DTypeLike = np.float32
) -> Float[Array, "n m"]:
    """Return the kernel matrix of `left` and `right`, without the first-order term if sketched."""
    distances = compute_squared_distances(left, right, byte_type)
    values = jnp.exp(-0.5 * gamma * distances)
    if not left.sketched:
        return values
    inner = (left.squares[:, None] + right.squares[None] - distances) / 2
    left_factor, right_factor = (compute_origin_kernel(points, gamma) for points in (left, right))
    return values - gamma * inner * left_factor * right_factor.T


def compute_origin_kernel(points: Points, gamma: ArrayLike) -> Float[AnyArray, "n 1"]:
    """Return `k(x, 0)` for each x in `points`."""
    return get_device_module(points, gamma).exp(-0.5 * gamma * points.squares[:, None])
