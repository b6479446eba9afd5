"""Products with scaled rows. Wide rows are processed in column tiles that fit the CPU cache."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree, Shaped

from sufl_jax.core.products import materialize_operand, matmul
from sufl_jax.core.tiling import get_rows_per_tile, locate_tile, plan_tiles
from sufl_jax.preprocessing.normalization import Standardization, compute_inverse_norm


def is_wide(width: int) -> bool:
    """Return whether a tile of rows with `width` features contains fewer than 64 rows."""
    return get_rows_per_tile(width) < 64


class ColumnTiles(NamedTuple):
    """The lazy matrix `scaling(features)`; `scaling` standardizes columns or normalizes rows."""

    features: Shaped[Array, "n F"]
    scaling: Callable[[Array], Array]

    def multiply(
        self, coefs: Float[Array, "c F"]
    ) -> tuple[Float[Array, "n c"], Float[Array, "n 1"]]:
        """Return `rows @ coefs.T` and the scale factor that `scaling` applies to each row."""

        def add_tile(sums: PyTree, start: Array, mask: Array, columns: Array) -> PyTree:
            tile_coefs = lax.dynamic_slice_in_dim(coefs, start, len(mask), axis=1) * mask[None]
            squares = jnp.sum(columns * columns * mask[None], axis=1, keepdims=True)
            return sums[0] + matmul(columns, tile_coefs.T), sums[1] + squares

        zeros = tuple(jnp.zeros((len(self.features), n), jnp.float32) for n in (len(coefs), 1))
        products, squares = self._reduce_tiles(add_tile, zeros)
        is_by_column = isinstance(self.scaling, Standardization)
        row_scale = jnp.ones_like(squares) if is_by_column else compute_inverse_norm(squares)
        return products * row_scale, row_scale

    def multiply_transposed(
        self, factors: Float[Array, "n c"], row_scale: Float[Array, "n 1"]
    ) -> Float[Array, "c F+1"]:
        """Return `factors.T @ [rows, 1]`."""
        scaled = materialize_operand((factors * row_scale).T)

        def write_tile(sums: Array, start: Array, mask: Array, columns: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(sums, matmul(scaled, columns), start, axis=1)

        zeros = jnp.zeros((len(scaled), self.features.shape[1] + 1), jnp.float32)
        return self._reduce_tiles(write_tile, zeros).at[:, -1].set(factors.sum(axis=0))

    def _reduce_tiles(self, update: Callable[..., PyTree], initial: PyTree) -> PyTree:
        row_count, width = self.features.shape
        max_size = get_rows_per_tile(4 * row_count) if is_wide(width) else width
        tile_count, size = plan_tiles(width, max_size)

        def reduce_tile(index: Array, carry: PyTree) -> PyTree:
            start, mask = locate_tile(index, size, width)
            take = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=-1)
            columns = take(self.features).astype(jnp.float32)
            if isinstance(self.scaling, Standardization):
                columns = jax.tree.map(take, self.scaling)(columns)
            return update(carry, start, mask, columns)

        if tile_count == 1:
            return reduce_tile(jnp.int32(0), initial)
        return lax.fori_loop(0, tile_count, reduce_tile, initial)
