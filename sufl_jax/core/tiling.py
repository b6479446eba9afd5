"""Tiled sums and maps over rows, which keep temporaries in cache and memory use constant."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from sufl_jax.core.devices import get_profile
from sufl_jax.core.products import multiply_transposed
from sufl_jax.core.sharding import ShardedRows, find_mesh, map_shards, replicate_tree
from sufl_jax.core.tracing import compile_or_interpret
from sufl_jax.core.validation import Scalar


def get_rows_per_tile(floats_per_row: int) -> int:
    """Return the tile size for rows that each need `floats_per_row` temporary values."""
    return max(1, get_profile().tile_floats // floats_per_row)


def plan_tiles(num_rows: int, max_size: int) -> tuple[int, int]:
    """Return the count and size of equal tiles of at most `max_size` rows that cover `num_rows`."""
    num_tiles = math.ceil(num_rows / max_size)
    return num_tiles, math.ceil(num_rows / num_tiles)


def locate_tile(index: Array, size: int, num_rows: int) -> tuple[Array, Bool[Array, " size"]]:
    """Return the start row of tile `index`, and a mask of its rows that no earlier tile covers.

    The last tile overlaps the previous one so that it ends at `num_rows` without a padded copy.
    """
    start = jnp.minimum(index * size, num_rows - size)
    return start, start + jnp.arange(size) >= index * size


def sum_tiles(
    function: Callable[[PyTree, Array], PyTree], rows: PyTree, tile_size: int, in_pairs: bool = True
) -> PyTree:
    """Sum `function(tile, weights)` over the tiles of `rows`, which are arrays or `ShardedRows`.

    `weights` is 0 for padding and for rows that an earlier tile covers, and otherwise 1. Each
    device reduces its local shard, so only the sums are transferred.
    """
    num_rows, mesh = len(jax.tree.leaves(rows)[0]), find_mesh(rows)
    if isinstance(rows, ShardedRows):
        rows, num_rows = rows.padded, len(rows)
    if mesh is None:
        return _sum_local_tiles(function, rows, tile_size, num_rows, in_pairs)

    def sum_shard(shard: PyTree) -> PyTree:
        offset = lax.axis_index(mesh.axis_names) * len(jax.tree.leaves(shard)[0])
        sums = _sum_local_tiles(function, shard, tile_size, num_rows - offset, in_pairs)
        return jax.tree.map(lambda leaf: leaf[None], sums)

    return jax.tree.map(lambda sums: sums.sum(axis=0), map_shards(sum_shard, rows, mesh))


def _sum_local_tiles(
    function: Callable[..., PyTree],
    rows: PyTree,
    tile_size: int,
    valid_count: int | Array,
    in_pairs: bool,
) -> PyTree:
    num_rows = len(jax.tree.leaves(rows)[0])
    num_tiles, size = plan_tiles(num_rows, tile_size)
    size += size % 2  # even, so that a tile splits into two halves

    @jax.checkpoint  # the backward pass recomputes each tile instead of storing it
    def sum_tile(index: Array) -> PyTree:
        start, is_new = locate_tile(index, size, num_rows)
        tile = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), rows)
        is_valid = is_new & (start + jnp.arange(size) < valid_count)
        return function(tile, is_valid.astype(jnp.float32))

    if num_tiles == 1:  # XLA eliminates a multiplication by constant ones
        is_full = isinstance(valid_count, int) and valid_count >= num_rows
        is_valid = jnp.ones(num_rows, bool) if is_full else jnp.arange(num_rows) < valid_count
        return function(rows, is_valid.astype(jnp.float32))
    # Two independent tiles keep two cores busy with less traffic between their caches.
    lanes = 2 if in_pairs and num_tiles >= 64 else 1

    def add_terms(iteration: Array, total: PyTree) -> PyTree:
        terms = [sum_tile(iteration * lanes + lane) for lane in range(lanes)]
        return jax.tree.map(lambda first, *rest: sum(rest, first), total, *terms)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_tile, 0))
    return lax.fori_loop(0, math.ceil(num_tiles / lanes), add_terms, zeros)


@partial(jax.custom_jvp, nondiff_argnums=(0, 3, 4))
def sum_losses(
    row_losses: Callable[[PyTree, PyTree], Float[Array, " tile"]],
    params: PyTree,
    rows: PyTree,
    tile_size: int,
    value_and_grad: Callable[[PyTree, PyTree, Array], tuple[Array, PyTree]] | None = None,
) -> Float[Array, ""]:
    """Compute `row_losses(params, rows).sum()` in tiles, with the gradient in the same pass.

    Traced values must be passed in `params` or `rows`, not captured by a closure. The optional
    `value_and_grad(params, tile, weights)` replaces autodiff for a tile's weighted loss.
    """
    return sum_tiles(
        lambda tile, weights: jnp.sum(weights * row_losses(params, tile)), rows, tile_size
    )


@partial(sum_losses.defjvp, symbolic_zeros=True)
def _sum_losses_jvp(
    row_losses: Callable[..., Array],
    tile_size: int,
    value_and_grad: Callable[..., PyTree] | None,
    primals: PyTree,
    tangents: PyTree,
) -> PyTree:
    leaves, structure = jax.tree.flatten(primals)
    tangents = jax.tree.leaves(tangents)
    active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    values, directions = [leaves[i] for i in active], [tangents[i] for i in active]

    def replace_leaves(inputs: list[Array]) -> PyTree:
        replacements = dict(zip(active, inputs, strict=True))
        updated = [replacements.get(i, leaf) for i, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, updated)

    def compute_total_loss(inputs: list[Array]) -> Array:
        return sum_losses.fun(row_losses, *replace_leaves(inputs), tile_size)

    if active[-1] >= len(jax.tree.leaves(primals[0])):  # the gradient for `rows` is not a reduction
        return jax.jvp(compute_total_loss, (values,), (directions,))

    def compute_tile_loss(inputs: list[Array], tile: PyTree, weights: Array) -> Array:
        return jnp.sum(weights * row_losses(replace_leaves(inputs)[0], tile))

    if value_and_grad is None:
        tile_function = partial(jax.value_and_grad(compute_tile_loss), values)
        value, grads = sum_tiles(tile_function, primals[1], tile_size)
    else:
        tile_function = partial(value_and_grad, primals[0])
        value, grads = sum_tiles(tile_function, primals[1], tile_size, in_pairs=False)
        grads = [jax.tree.leaves(grads)[i] for i in active]
    return value, sum(jnp.sum(g * d) for g, d in zip(grads, directions, strict=True))


@compile_or_interpret
def compute_gram(rows: Float[Array, "N D"], center: Scalar | None = None) -> Float[Array, "D D"]:
    """Return `(rows - center).T @ (rows - center)`, summed in tiles for speed and accuracy."""

    def compute_tile_gram(tile: Array, weights: Array) -> Array:
        tile = tile if center is None else tile - jnp.atleast_2d(center)
        return multiply_transposed(tile * weights[:, None], tile)

    tile_size = max(512, get_rows_per_tile(8 * rows.shape[1]))
    return replicate_tree(sum_tiles(compute_tile_gram, rows, tile_size))


def map_tiles(
    function: Callable[[Array], Array], rows: Shaped[Array, "N ..."], tile_size: int
) -> Shaped[Array, "N ..."]:
    """Apply the row-wise `function` to `rows` in tiles of at most `tile_size` rows."""
    if (mesh := find_mesh(rows)) is not None:
        map_shard = partial(_map_local_tiles, function, tile_size=tile_size)
        return map_shards(map_shard, rows, mesh)[: len(rows)]
    return _map_local_tiles(function, rows, tile_size)


def map_first_tiles(
    function: Callable[[Array], Array], rows: Shaped[Array, "N ..."], tile_size: int, count: Array
) -> Shaped[Array, "N ..."]:
    """Apply `function` to `rows` in tiles of `tile_size`; only the first `count` rows are valid."""
    if find_mesh(rows) is not None or len(rows) <= tile_size:
        return map_tiles(function, rows, tile_size)
    jitted = jax.jit(lambda tile: function(tile))  # `eval_shape` and the loop reuse one trace

    def write_tile(index: Array, mapped: Array) -> Array:
        tile = jitted(lax.dynamic_slice_in_dim(rows, index * tile_size, tile_size))
        return lax.dynamic_update_slice_in_dim(mapped, tile, index * tile_size, 0)

    spec = jitted.eval_shape(rows[:tile_size])
    empty = jnp.zeros((len(rows), *spec.shape[1:]), spec.dtype)
    return lax.fori_loop(0, -(-count // tile_size), write_tile, empty)


def _map_local_tiles(function: Callable[[Array], Array], rows: Array, tile_size: int) -> Array:
    num_tiles, size = plan_tiles(len(rows), tile_size)
    if num_tiles == 1:
        return function(rows)
    starts = np.minimum(np.arange(num_tiles) * size, len(rows) - size)
    tiles = lax.map(lambda start: function(lax.dynamic_slice_in_dim(rows, start, size)), starts)
    mapped = tiles.reshape(num_tiles * size, *tiles.shape[2:])
    overlap = len(mapped) - len(rows)  # the last tile overlaps the previous one by this much
    return jnp.concatenate([mapped[:-size], mapped[overlap - size :]]) if overlap else mapped
