"""Pooling of a map of codes over a grid of cells."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from sufl_jax.core.devices import get_profile
from sufl_jax.core.patches import Shape, format_shape
from sufl_jax.core.products import materialize_operand, matmul
from sufl_jax.core.validation import AnyArray, check_positive, get_array_module, lookup_option
from sufl_jax.extractors.moments import pool_moments

Pool = Callable[[Float[Array, "*map F"]], Float[Array, "*grid G"]]
KINDS = dict.fromkeys(["sum", "mean", "max", "gaussian", "block-gaussian", "moments"])
SIGMA = 0.5  # the standard deviation of a Gaussian cell, in cell widths
MAX_BLOCK_SIZE = 4


@jax.tree_util.register_static
@dataclass(frozen=True)
class Pooling:
    """Sum, mean or max pooling over `grid` cells; 27 positions split into cells of 14 and 13.

    `"gaussian"` cells are overlapping means, and `"moments"` are the second moments in such cells.
    `"block-gaussian"` gives up to four adjacent rows one weight, so they can be added first.
    The result is raised to `power`, preserving its sign; moments accept 1, or 0.5 for the matrix
    square root. `half` keeps the first half of the cells along the last axis.

    >>> Pooling("sum", (2,))(jnp.ones((27, 1))).tolist()
    [[14.0], [13.0]]
    """

    kind: str = "sum"
    grid: Shape = (2, 2)
    power: float = 1.0
    half: bool = False

    def __post_init__(self) -> None:
        lookup_option(self.kind, KINDS, "pooling")
        check_positive(self.power, "power")
        if self.kind == "moments" and self.power not in (0.5, 1):
            raise ValueError(f"power must be 0.5 or 1 for moments, not {self.power}")

    @property
    def output_grid(self) -> Shape:
        """The shape of the cells that `half` keeps."""
        return (*self.grid[:-1], math.ceil(self.grid[-1] / 2)) if self.half else self.grid

    def check_grid(self, positions: Shape) -> None:
        """Raise ValueError if `grid` has more cells than `positions` along any axis."""
        if any(cells > length for cells, length in zip(self.grid, positions, strict=True)):
            grid, shape = format_shape(self.grid), format_shape(positions)
            raise ValueError(
                f"the {grid} pooling grid exceeds the {shape} map; "
                "reduce grid, patch_size or stride"
            )

    def get_block_size(self, num_rows: int) -> int:
        """Return the size of the aligned blocks of rows that share a weight, of `num_rows`."""
        is_blocked = self.kind == "block-gaussian"
        return max(1, min(MAX_BLOCK_SIZE, num_rows // self.grid[0])) if is_blocked else 1

    def __call__(self, codes: Float[Array, "*map F"]) -> Float[Array, "*grid F"]:
        positions = codes.shape[:-1]
        self.check_grid(positions)
        if self.kind != "moments":
            return self.merge_bands(self.pool_band(codes, np.arange(len(codes)), len(codes))[None])
        by_axis = [self._compute_weights(axis, length) for axis, length in enumerate(positions)]
        weights = reduce(np.kron, by_axis)
        pooled = pool_moments(codes.reshape(-1, codes.shape[-1]), weights, root=self.power != 1)
        return pooled.reshape(*map(len, by_axis), -1)

    def pool_band(
        self, codes: Float[Array, "band ... F"], rows: Int[AnyArray, " band"], num_rows: int
    ) -> Float[Array, "*grid F"]:
        """Pool `codes`, located at indices `rows` of a `num_rows`-row map; index -1 is ignored."""
        xp = np if isinstance(rows, np.ndarray) else jnp
        row_weights = xp.asarray(self._compute_weights(0, num_rows))[:, rows] * (rows >= 0)[None]
        if len(self.grid) != 2:
            return self._pool_rows(row_weights, codes)
        if get_profile().shares_host_memory and 2 * self.grid[0] <= len(codes):
            # One wide product is faster than one per row. XLA does not vectorize a fused reshape.
            return self._pool_columns(self._pool_rows(row_weights, materialize_operand(codes)))
        return self._pool_rows(row_weights, self._pool_columns(codes))

    def _pool_rows(self, weights: Float[AnyArray, "cells band"], codes: Array) -> Array:
        if self.kind == "max":
            return _reduce_cell_maxima(weights, codes)
        return matmul(weights, codes.reshape(len(codes), -1)).reshape(-1, *codes.shape[1:])

    def _pool_columns(self, codes: Float[Array, "band n F"]) -> Float[Array, "band cells F"]:
        weights = self._compute_weights(1, codes.shape[1])
        if self.kind == "max":
            return jax.vmap(partial(_reduce_cell_maxima, weights))(codes)
        if self.kind in ("sum", "mean") and not get_profile().shares_host_memory:
            return _sum_disjoint_cells(weights, codes)
        return matmul(np.broadcast_to(weights, (len(codes), *weights.shape)), codes)

    def merge_bands(self, bands: Float[Array, "bands *grid F"]) -> Float[Array, "*grid F"]:
        """Merge `bands`, the stacked outputs of `pool_band`, and apply the exponent `power`."""
        if self.kind == "max":
            pooled = bands.max(axis=0)
        else:  # XLA's sum over a few long rows is several times slower than this product
            flat = bands.reshape(len(bands), -1)
            pooled = matmul(np.ones(len(bands), np.float32), flat).reshape(bands.shape[1:])
        if self.power == 1:
            return pooled
        norm = jnp.abs(pooled) + 1e-12  # the offset keeps the gradient finite at zero
        return pooled * (lax.rsqrt(norm) if self.power == 0.5 else norm ** (self.power - 1))

    def _compute_weights(self, axis: int, length: int) -> Float[np.ndarray, "cells length"]:
        cells = self.grid[axis]
        if self.kind in ("gaussian", "block-gaussian", "moments"):
            size = self.get_block_size(length) if axis == 0 else 1
            starts = np.arange(length) // size * size
            centers = (starts + np.minimum(size, length - starts) / 2) / length
            weights = np.asarray(compute_gaussian_weights(centers, cells))
        else:
            weights = 1.0 * (np.arange(length) * cells // length == np.arange(cells)[:, None])
        if self.kind not in ("sum", "max"):
            weights /= weights.sum(axis=1, keepdims=True)
        return weights[: self.output_grid[axis]].astype(np.float32)


def compute_gaussian_weights(
    positions: Float[AnyArray, " P"], cells: int
) -> Float[AnyArray, "cells P"]:
    """Return the weights of `positions` (in [0, 1]) under `cells` overlapping Gaussian windows."""
    distances = positions[None] * cells - np.arange(cells, dtype=positions.dtype)[:, None] - 0.5
    is_near = abs(distances) < 5 * SIGMA
    return get_array_module(positions).exp(-0.5 * (distances / SIGMA) ** 2) * is_near


def _sum_disjoint_cells(
    weights: Float[np.ndarray, "cells n"], codes: Float[Array, "band n F"]
) -> Float[Array, "band cells F"]:
    """Return `weights @ codes` as sums of slices, which a GPU fuses with the activation."""
    spans = [np.flatnonzero(cell)[[0, -1]] for cell in weights]
    sums = [codes[:, first : last + 1].sum(axis=1) for first, last in spans]
    return jnp.stack(sums, axis=1) * weights.max(axis=1)[None, :, None]


def _reduce_cell_maxima(members: Float[AnyArray, "cells n"], codes: Float[Array, "n ..."]) -> Array:
    if not get_profile().scatters:
        is_member = jnp.expand_dims(members > 0, range(2, codes.ndim + 1))
        return jnp.where(is_member, codes[None], -jnp.inf).max(axis=1)
    cell = jnp.where(members.any(axis=0), members.argmax(axis=0), len(members))
    return jax.ops.segment_max(codes, cell, len(members), mode=lax.GatherScatterMode.FILL_OR_DROP)
