"""Streaming of host rows to the devices in chunks, for maps and sums."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree, Shaped

from sufl_jax.core import tiling
from sufl_jax.core.devices import (
    DEVICE_BYTES,
    get_local_devices,
    get_profile,
    is_single_accelerator,
    is_single_cpu,
    use_full_precision,
)
from sufl_jax.core.interpreter import Usage
from sufl_jax.core.sharding import all_reduce, pad_rows, put_rows, replicate_tree
from sufl_jax.core.tracing import hash_trace
from sufl_jax.core.validation import AnyArray, get_device_module, is_on_device, is_tracing
from sufl_jax.optimize.driver import STORE
from sufl_jax.runtime import memory, threads
from sufl_jax.runtime.atomic_files import lock_path
from sufl_jax.runtime.checkpoints import compute_digest
from sufl_jax.runtime.resource_limits import get_memory_budget
from sufl_jax.runtime.row_file import RowFile
from sufl_jax.runtime.threads import compile_for_one_core, get_thread_count, map_in_threads

# A program is interpreted only if that pays off for this many passes, or mapped rows.
EXPECTED_PASS_COUNT, MAX_INTERPRETED_ROWS = 100, 20_000

RowFunction = Callable[[Array], Array]  # a pytree, as returned by `bind`


def map_rows(
    function: RowFunction,
    rows: Shaped[AnyArray, "N ..."],
    *,
    tile_size: int,
    tiles_per_chunk: int | None = None,
    out: str | Path | None = None,
    checkpointed: bool = False,
    on_host: bool = False,
    fixed_shape: bool = False,
    length: int | None = None,
    dtype: DTypeLike | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Shaped[AnyArray, "N ..."]:
    """Compute `function(rows)` on the local devices, into memory or the file `out`.

    Chunks have equal size, so one compiled program handles all large row counts, or all row counts
    if `fixed_shape` is set. The result is a host array if `on_host` is set or it exceeds device
    memory. Under a trace, `rows` is one chunk. Axis 1 of `rows` is zero-padded to `length`, if set.
    """
    if is_tracing():
        if out is not None:
            raise ValueError("out must be None under jit, vmap or grad, which cannot write files")
        result = _map_chunk(function, jnp.asarray(rows), None, tile_size=tile_size)
        return result.astype(dtype or result.dtype)
    rows, device_count = get_device_module(rows).asarray(rows), len(get_local_devices())
    row_shape = (length or rows.shape[1], *rows.shape[2:]) if rows.ndim > 1 else ()
    input_bytes = math.prod(row_shape) * rows.dtype.itemsize
    min_size = min(tile_size, 64)  # a single row then uses the same kernels as a batch
    tile_size = min(tile_size, get_profile().fixed_tile_size) if fixed_shape else tile_size
    thread_rows = _get_rows_per_thread(len(rows), tile_size)
    if fixed_shape:  # a single row costs a full tile and the copy of a chunk
        tiles = get_profile().block_bytes // 16 // (tile_size * input_bytes)
        max_size = tile_size * max(1, min(tiles, get_profile().tiles_per_chunk))
    else:
        padded_size = max(min_size, 1 << (math.ceil(thread_rows / device_count) - 1).bit_length())
        max_size = min(tile_size * (tiles_per_chunk or get_profile().tiles_per_chunk), padded_size)
    chunk_spec = jax.ShapeDtypeStruct((max_size, *row_shape), jnp.result_type(rows))
    arguments = function, chunk_spec, 1 if fixed_shape else None
    usage = _estimate_map_usage(len(rows), tile_size, max_size) if fixed_shape else None
    map_chunk: Any = _map_chunk.get_jitted_function(*arguments, usage=usage, tile_size=tile_size)
    template = map_chunk.eval_shape(*arguments)
    row_bytes = input_bytes + math.prod(template.shape[1:]) * template.dtype.itemsize
    size = min(max_size, max(1, get_rows_per_block(row_bytes) // device_count))
    size = device_count * (size - size % tile_size if fixed_shape and size > tile_size else size)
    shape, dtype = (len(rows), *template.shape[1:]), jnp.result_type(dtype or template.dtype)
    step = min(size, thread_rows) if fixed_shape else size  # fixed shapes skip unused tiles
    function = _transfer_arguments_if_reused(function, len(rows) > step)

    def compute_chunk(start: int) -> Array:
        chunk = rows[start : start + step]
        if length:
            chunk = np.pad(chunk, [(0, 0), (0, length - chunk.shape[1]), (0, 0)])
        count = len(chunk) if fixed_shape else None
        return map_chunk(function, put_rows(pad_rows(chunk, size)), count).astype(dtype)

    def write_chunk(output: np.ndarray, start: int) -> int:
        stop = min(start + step, len(rows))
        output[start:stop] = np.asarray(compute_chunk(start))[: stop - start]
        memory.release_pages(rows)
        memory.release_pages(output)
        return stop

    def write_chunks(first: int, output: np.ndarray, on_chunk: Callable[[int], None]) -> np.ndarray:
        with map_in_threads(partial(write_chunk, output), range(first, len(rows), step)) as counts:
            for done in counts:
                on_chunk(done)
                progress(done, len(rows))
        return output

    store = STORE.get() if checkpointed and len(rows) > size else None
    if not (out or store or on_host) and fits_on_accelerator(math.prod(shape) * dtype.itemsize):
        chunks: list[Array] = []
        for start in range(0, len(rows), step):
            chunks.append(compute_chunk(start)[: min(step, len(rows) - start)])
            jax.block_until_ready(chunks[-2:-1])  # overlap one transfer with one computation
            memory.release_pages(rows)
            progress(min(start + step, len(rows)), len(rows))
        return jnp.concatenate(chunks)
    if not (out or store):
        output = write_chunks(0, memory.allocate_array(shape, dtype), lambda done: None)
        if (
            on_host
            or memory.get_mapping(output) is not None
            or _exceeds_device_memory(output.nbytes)
        ):
            return output
        return jax.device_put(output, may_alias=True)
    one_row = chunk_spec.update(shape=(1, *row_shape))  # a resumed run may use another chunk size
    trace_hash = hash_trace(lambda apply, row: apply(row), function, one_row)
    digest = compute_digest((trace_hash, function, rows, str(dtype)))
    path = Path(out or "").expanduser().resolve()
    if store and not out:
        path = store.get_path("features.npy", digest)
    with lock_path(path):
        if not out and path.exists():
            return np.load(path, "r")
        file = RowFile(path, digest, shape, dtype)
        write_chunks(file.row_count, file.rows, file.record_progress)
        return file.finalize_array()


def _estimate_map_usage(row_count: int, tile_size: int, chunk_size: int) -> Usage | None:
    """Return one `Usage` for any small `row_count`, or None, which compiles, for a large one."""
    if row_count > MAX_INTERPRETED_ROWS:
        return None
    trip_count = Usage().trip_count if chunk_size > tile_size else 1
    return Usage(MAX_INTERPRETED_ROWS / tile_size / trip_count)


def _get_rows_per_thread(count: int, tile_size: int) -> int:
    """Return the chunk size that splits `count` rows across threads, in tiles of `tile_size`."""
    thread_count = get_thread_count() if is_single_cpu() else 1
    return min(count, tile_size * math.ceil(count / tile_size / thread_count))


@compile_for_one_core
def _map_chunk(function: RowFunction, rows: Array, count: Array | None, *, tile_size: int) -> Array:
    with use_full_precision():
        if count is None:
            return tiling.map_tiles(function, rows, tile_size)
        return tiling.map_first_tiles(function, rows, tile_size, count)


def map_selected_rows(
    function: RowFunction, rows: Shaped[AnyArray, "n F"], indices: Int[np.ndarray, " m"]
) -> Shaped[np.ndarray, "m ..."]:
    """Return `function(rows[indices])` on the host, copying one chunk of rows at a time."""
    step = get_rows_per_block(4 * rows.shape[1])
    starts = range(0, len(indices), step)
    tile_size = max(16, tiling.get_rows_per_tile(4 * rows.shape[1]))
    chunks = (memory.take_stored_rows(rows, indices[i : i + step]) for i in starts)
    apply = partial(map_rows, function, tile_size=tile_size, on_host=True, fixed_shape=True)
    return np.concatenate([apply(chunk) for chunk in chunks])


def score_rows(function: RowFunction, rows: Shaped[AnyArray, "n F"], tile_size: int) -> AnyArray:
    """Return the few columns `function(rows)`, without a compilation for each new row count.

    From an accelerator they are copied to the host, which removes the padding.
    """
    on_host = is_single_accelerator()
    return map_rows(function, rows, tile_size=tile_size, on_host=on_host, fixed_shape=True)


def get_rows_per_block(bytes_per_row: int) -> int:
    """Return the number of rows of `bytes_per_row` bytes per host-to-device transfer."""
    block_bytes = get_profile().block_bytes * len(get_local_devices())
    return max(1, min(block_bytes, get_memory_budget() // 100) // bytes_per_row)


class Blocks:
    """The process-local `rows`, or `rows[indices]`, split into blocks for repeated passes.

    Blocks are cached on the devices if they fit, and are otherwise read again in every pass. Rows
    that are already on the device are not copied, and a pass over them is one compiled call.
    """

    def __init__(
        self, rows: Shaped[AnyArray, "n F"], indices: Int[np.ndarray, " m"] | None = None
    ) -> None:
        self.rows, self.indices = rows, indices
        self.count = len(rows if indices is None else indices)
        unit = 64 * len(get_local_devices())  # every shard starts on a 64-byte boundary
        max_size = max(unit, get_rows_per_block(rows.nbytes // len(rows)))
        self.size = unit * math.ceil(tiling.plan_tiles(self.count, max_size)[1] / unit)
        if get_profile().shares_host_memory:
            fits = memory.has_memory_capacity(rows.nbytes)
        else:
            fits = not _exceeds_device_memory(rows.nbytes, is_sharded=True)
        self.use_cache = indices is None and fits
        self.cache: dict[int, Array] = {}

    def sum(
        self, term: Callable[..., PyTree], params: PyTree, *columns: AnyArray, tile_size: int
    ) -> PyTree:
        """Sum `term(params, tile, mask, *column_tiles)` over all rows of all processes.

        `mask` is 0 for padding rows and otherwise 1. The result is on the host.
        """
        columns = (np.ones(self.count, np.float32), *columns)
        if is_tracing() or is_on_device(self.rows):
            rows = self.rows if self.indices is None else self.rows[self.indices]
            total = _sum_block(params, rows, list(columns), term=term, tile_size=tile_size)
            return total if is_tracing() else jax.device_get(total)
        params = _transfer_arguments_if_reused(params, self.count > self.size)

        def sum_block(start: int, block: Array) -> PyTree:
            span = slice(start, start + self.size)
            column_blocks = [pad_rows(column[span], self.size, "constant") for column in columns]
            return _sum_block(params, block, column_blocks, term=term, tile_size=tile_size)

        # An accelerator accumulates on the device, so the host synchronizes once per pass.
        return all_reduce(reduce(partial(jax.tree.map, operator.add), self._map_blocks(sum_block)))

    def map(self, function: Callable[[PyTree, Array], Array], params: PyTree) -> np.ndarray:
        """Concatenate `function(params, block)` over the local blocks, on the host."""
        if self.indices is None and is_on_device(self.rows):
            return np.asarray(_map_block(params, self.rows, function=function, tile_size=self.size))
        params = _transfer_arguments_if_reused(params, self.count > self.size)
        outputs = self._map_blocks(lambda _, block: _map_block(params, block, function=function))
        return np.concatenate(list(outputs))[: self.count]

    def _map_blocks(self, function: Callable[[int, Array], PyTree]) -> Iterator[PyTree]:
        on_host = get_profile().shares_host_memory

        def process_block(start: int) -> PyTree:
            result = function(start, self._get_block(start))
            if not self.use_cache:  # otherwise pending blocks would accumulate in memory
                jax.block_until_ready(result)
                memory.release_pages(self.rows)
            return jax.tree.map(np.asarray, result) if on_host else result

        return threads.map_blocks(process_block, range(0, self.count, self.size))

    def _get_block(self, start: int) -> Shaped[Array, "size F"]:
        if start in self.cache:
            return self.cache[start]
        span = slice(start, start + self.size)
        if self.indices is None:
            rows = self.rows[span]
        else:
            rows = memory.take_rows(self.rows, self.indices[span])
        block = put_rows(pad_rows(rows, self.size))
        if self.use_cache:
            self.cache[start] = block
        return block


def move_to_accelerator(rows: AnyArray) -> AnyArray:
    """Return `rows` on the only accelerator if they fit and are not memory-mapped, else as is."""
    is_in_memory = isinstance(rows, np.ndarray) and memory.get_mapping(rows) is None
    return jax.device_put(rows) if is_in_memory and fits_on_accelerator(rows.nbytes) else rows


def _transfer_arguments_if_reused(arguments: PyTree, is_reused: bool) -> PyTree:
    """Transfer `arguments` to the device if `is_reused`; else an implicit transfer is faster."""
    return jax.device_put(arguments) if is_reused else arguments


def fits_on_accelerator(num_bytes: int) -> bool:
    """Return whether there is exactly one accelerator, with memory for `2 * num_bytes`."""
    return is_single_accelerator() and not _exceeds_device_memory(2 * num_bytes)


def _exceeds_device_memory(num_bytes: int, is_sharded: bool = False) -> bool:
    """Return whether `num_bytes` exceeds 60% of free device memory (summed if `is_sharded`)."""
    stats = get_local_devices()[0].memory_stats() or {}
    limit = stats.get("bytes_limit", math.inf if get_profile().shares_host_memory else DEVICE_BYTES)
    count = len(get_local_devices()) if is_sharded else 1
    return num_bytes > 0.6 * count * (limit - stats.get("bytes_in_use", 0))


@compile_for_one_core
def _map_block(
    params: PyTree, block: Array, *, function: Callable[..., Array], tile_size: int | None = None
) -> Array:
    if tile_size is None:
        return function(params, block)
    return tiling.map_tiles(partial(function, params), block, tile_size)


@partial(compile_for_one_core, usage=Usage(EXPECTED_PASS_COUNT))
def _sum_block(
    params: PyTree,
    block: Array,
    columns: list[Array],
    *,
    term: Callable[..., PyTree],
    tile_size: int,
) -> PyTree:
    def sum_tile(tile: PyTree, tile_mask: Float[Array, " tile"]) -> PyTree:
        rows, (row_mask, *others) = tile
        return term(params, rows, row_mask * tile_mask, *others)

    return replicate_tree(tiling.sum_tiles(sum_tile, (block, columns), tile_size))
