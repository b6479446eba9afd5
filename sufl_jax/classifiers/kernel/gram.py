"""A kernel matrix that is computed in blocks on all devices and stored as uint16."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PyTree, Shaped, UInt16

from sufl_jax.classifiers.kernel.gaussian import (
    KernelEmbedding,
    Points,
    compute_kernel,
    get_value_dtype,
)
from sufl_jax.core.devices import get_byte_dtype, get_local_devices, is_single_cpu
from sufl_jax.core.products import matmul, multiply_transposed
from sufl_jax.core.sharding import all_gather, all_reduce, pad_rows, put_rows
from sufl_jax.core.tiling import plan_tiles
from sufl_jax.core.validation import AnyArray, get_device_module, is_on_device
from sufl_jax.runtime import memory
from sufl_jax.runtime.resource_limits import get_memory_budget
from sufl_jax.runtime.streaming import fits_on_accelerator, get_rows_per_block
from sufl_jax.runtime.threads import compile_for_one_core, map_blocks, map_in_threads

LEVELS = 2**16 - 1  # quantization levels between 0 and 1
MAX_BLOCK_SIZE = 2560  # rows; larger blocks multiply no faster
TILE_ROWS = 128  # rows whose float32 copy fits the CPU cache


def embed_rows(
    embedding: KernelEmbedding, rows: Shaped[AnyArray, "n F"], indices: Int[np.ndarray, " m"]
) -> Points:
    """Embed `rows[indices]` on the device that stores `rows`, or else into host arrays."""
    width, row_count = rows.shape[1], len(indices)
    size = _align_count(min(row_count, get_rows_per_block(16 * width)))
    embedding, starts = jax.device_put(embedding), range(0, row_count, size)

    def embed_block(start: int) -> Points:
        block = memory.take_stored_rows(rows, indices[start : start + size])
        return _apply_embedding(embedding, pad_rows(block, size))

    if is_on_device(rows):
        blocks = map(embed_block, starts)
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:row_count], *blocks)
    columns = embedding.columns or width
    values = memory.allocate_array((row_count, columns), get_value_dtype(columns))
    scales, squares = np.empty((2, row_count), np.float32)

    def fill_block(start: int) -> None:
        leaves = jax.tree.leaves(embed_block(start))
        for output, leaf in zip((values, scales, squares), leaves, strict=True):
            output[start : start + size] = np.asarray(leaf)[: row_count - start]
        memory.release_pages(values)

    with map_in_threads(fill_block, starts) as results:
        list(results)
    return Points(values, scales, squares, bool(embedding.columns))


@jax.jit
def _apply_embedding(embedding: KernelEmbedding, rows: Array) -> Points:
    return embedding(rows)


def _align_count(count: int) -> int:
    """Round `count` up to a multiple of 64 per device, for alignment and fewer recompilations."""
    return count + -count % (64 * len(get_local_devices()))


def get_common_budget() -> int:
    """Return the minimum memory budget of all processes, which must use equal block sizes."""
    return int(all_gather(np.int64(get_memory_budget())).min())


def _get_block_size(points: Points, budget: int) -> int:
    max_size = budget // 16 // (4 * points.values.shape[1])
    return _align_count(plan_tiles(len(points), max(1, min(MAX_BLOCK_SIZE, max_size)))[1])


def slice_points(points: Points, start: int, size: int) -> Points:
    """Return `size` of `points` from `start`, edge-padded, without moving them between memories."""
    xp = get_device_module(points)
    return jax.tree.map(lambda leaf: pad_rows(xp.asarray(leaf)[start : start + size], size), points)


def _split_blocks(columns: Float[AnyArray, "n c"], size: int) -> Float[np.ndarray, "blocks size c"]:
    row_count = len(columns) + -len(columns) % size
    padded = pad_rows(np.asarray(columns, np.float32), row_count, "constant")
    return padded.reshape(-1, size, columns.shape[1])


def multiply_kernel(
    points: Points, support: Points, gamma: ArrayLike, coefs: Float[AnyArray, "m c"]
) -> Float[np.ndarray, "n c"]:
    """Return `K(points, support) @ coefs`, computing one block of K at a time."""
    budget = get_memory_budget()
    size, query_size = _get_block_size(support, budget), _get_block_size(points, budget)
    factors, dtype, sums = _split_blocks(coefs, size), get_byte_dtype(), []
    for start in range(0, len(points), query_size):
        queries = jax.device_put(slice_points(points, start, query_size), may_alias=True)
        total = np.zeros((query_size, coefs.shape[1]))
        for index, factor in enumerate(factors):
            block, factor = put_rows((slice_points(support, index * size, size), factor))
            total += np.asarray(_multiply_kernel_block(block, queries, gamma, factor, dtype))
            memory.release_pages(support.values)
        sums.append(total)
    return np.concatenate(sums, dtype=np.float32)[: len(points)]


@partial(jax.jit, static_argnums=4)
def _multiply_kernel_block(
    support: Points, queries: Points, gamma: Array, coefs: Array, dtype: DTypeLike
) -> Array:
    return matmul(coefs.T, compute_kernel(support, queries, gamma, dtype)).T


class Gram:
    """The matrix `K(left, right)`, or the lower triangle of `K(left, left)` if `right=None`.

    A single accelerator stores all blocks if they fit. Otherwise each process stores a subset on
    the host, in a file if they exceed its memory budget.
    """

    def __init__(
        self,
        left: Points,
        right: Points | None,
        gamma: float,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.is_symmetric, right = right is None, right or left
        self.shape = len(left), len(right)
        self.sizes = [_get_block_size(points, get_common_budget()) for points in (left, right)]
        height, width = self.sizes
        grid = itertools.product(range(-(-len(left) // height)), range(-(-len(right) // width)))
        positions = [(i, j) for i, j in grid if j <= i or not self.is_symmetric]
        self.positions = positions[jax.process_index() :: jax.process_count()]
        shape = len(self.positions), height, width
        on_device = fits_on_accelerator(2 * math.prod(shape))
        self.blocks: Any = [None] * shape[0] if on_device else memory.allocate_array(shape, "u2")
        for i, row in itertools.groupby(enumerate(self.positions), lambda item: item[1][0]):
            rows = put_rows(slice_points(left, i * height, height))
            for index, (_, j) in row:
                progress(index, len(self.positions))
                others = jax.device_put(slice_points(right, j * width, width), may_alias=True)
                self.blocks[index] = quantize_kernel(rows, others, gamma, get_byte_dtype())
                for mapped in (self.blocks, left.values, right.values):
                    memory.release_pages(mapped)
        self.blocks = jnp.stack(self.blocks) if on_device else self.blocks

    def multiply(self, columns: Float[np.ndarray, "m c"], transposed: bool = False) -> np.ndarray:
        """Return `K @ columns`, or `K.T @ columns` if `transposed`."""
        axis, factors = int(transposed), _split_blocks(columns, self.sizes[not transposed])
        size = self.sizes[axis]
        step = math.gcd(self.sizes[0], TILE_ROWS) if is_single_cpu() else self.sizes[0]
        total = np.zeros((-(-self.shape[axis] // size), size, columns.shape[1]))
        flags = (False, True) if self.is_symmetric else (transposed,)

        def multiply_block(index: int) -> dict[int, np.ndarray]:
            i, j = self.positions[index]
            transposes = flags if i != j else [transposed]
            inputs = {flag: factors[i if flag else j] for flag in transposes}
            block = put_rows(self.blocks[index])
            outputs = jax.device_get(_multiply_quantized_rows(block, inputs, step=step))
            memory.release_pages(self.blocks)
            return {j if flag else i: product for flag, product in outputs.items()}

        if is_on_device(self.blocks):
            total = _multiply_blocks(self.blocks, np.array(self.positions), factors, total, flags)
        else:
            for products in map_blocks(multiply_block, range(len(self.positions))):
                for position, product in products.items():
                    total[position] += product
        rows = np.asarray(all_reduce(total), float).reshape(-1, columns.shape[1])
        return rows[: self.shape[axis]] / LEVELS

    def get_first_columns(self, count: int) -> Float[np.ndarray, "n count"]:
        """Return `K[:, :count]`."""
        (height, width), result = self.sizes, np.zeros((self.shape[0], count), np.float32)
        for index, (i, j) in enumerate(self.positions):
            if j * width >= count:
                continue
            block = np.asarray(self.blocks[index])
            for row, column, values in [(i, j, block), (j, i, block.T)][: 1 + self.is_symmetric]:
                view = result[row * height :, column * width :][:height, :width]
                view[:] = values[: len(view), : view.shape[1]] / np.float32(LEVELS)
            memory.release_pages(self.blocks)
        return np.require(all_reduce(result), requirements="W")


@partial(jax.jit, static_argnums=3)
def quantize_kernel(
    left: Points, right: Points, gamma: Array, dtype: DTypeLike
) -> UInt16[Array, "n m"]:
    return jnp.round(LEVELS * compute_kernel(left, right, gamma, dtype)).astype(np.uint16)


@partial(jax.jit, static_argnums=4)
def _multiply_blocks(
    blocks: UInt16[Array, "b n m"],
    positions: Int[Array, "b 2"],
    factors: Array,
    total: Array,
    flags: tuple[bool, ...],
) -> Array:
    """Add the products of all `blocks` to `total`; `flags` says whether they are transposed."""

    def add_block(total: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        block, (i, j) = item
        inputs = {flag: factors[i if flag else j] for flag in flags}
        weight = 1 / jnp.where(i == j, len(flags), 1)  # a diagonal block is its own transpose
        for flag, product in _multiply_quantized_rows(block, inputs, step=len(block)).items():
            total = total.at[j if flag else i].add(weight * product)
        return total, None

    return lax.scan(add_block, total.astype(np.float32), (blocks, positions))[0]


@compile_for_one_core
def _multiply_quantized_rows(
    block: UInt16[Array, "n m"], factors: dict[bool, Array], *, step: int
) -> dict[bool, Array]:
    """Return `block @ factors[False]` and `block.T @ factors[True]`, by tiles of `step` rows."""
    class_count = next(iter(factors.values())).shape[1]

    def multiply_tile(total: Array, tile: tuple[Array, Array | None]) -> PyTree:
        values, factor = tile[0].astype(np.float32), tile[1]
        if factor is not None:
            total += multiply_transposed(factor, values)
        return total, matmul(values, factors[False]) if False in factors else None

    tiles = jax.tree.map(lambda x: x.reshape(-1, step, x.shape[1]), (block, factors.get(True)))
    zeros = jnp.zeros((class_count, block.shape[1]), np.float32)
    transposed, direct = lax.scan(multiply_tile, zeros, tiles)
    return {flag: transposed.T if flag else direct.reshape(-1, class_count) for flag in factors}
