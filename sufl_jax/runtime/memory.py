"""Allocation and chunked access for host arrays that may exceed the memory budget."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from sufl_jax.core.validation import AnyArray, compute_finite_min_max, is_on_device, is_traced
from sufl_jax.optimize.driver import STORE
from sufl_jax.runtime.resource_limits import (
    format_bytes,
    get_cache_directory,
    get_memory_budget,
    get_memory_usage,
)

WORKING_BYTES = 500_000_000  # reserved for compiled code, tiles and the SVM's arrays
CHUNK_BYTES = 2**24
SMALL_BYTES = 200_000_000  # always allowed, since the process alone may exceed a small budget


def has_memory_capacity(num_bytes: int) -> bool:
    """Return whether `num_bytes` is within the available memory budget or 1/64 of the total."""
    budget = get_memory_budget()
    return num_bytes <= max(budget // 64, 0.9 * (budget - get_memory_usage() - WORKING_BYTES))


def require_capacity(num_bytes: int, description: str, remedy: str) -> None:
    """Raise ValueError with `description` and `remedy` if `num_bytes` exceeds available memory."""
    available = get_memory_budget() - get_memory_usage()
    if num_bytes > max(available, SMALL_BYTES):
        raise ValueError(
            f"{description} requires about {format_bytes(num_bytes)}, but the memory budget has "
            f"{format_bytes(max(0, available))} available; {remedy}"
        )


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate an array of `shape` and `dtype`, file-backed if it exceeds the memory budget."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not size or np.dtype(dtype).hasobject:
        return np.empty(shape, dtype)
    if has_memory_capacity(size):
        buffer = np.empty(size + 64, np.uint8)
        offset = -buffer.ctypes.data % 64  # JAX adopts an aligned array on a CPU without a copy
        return buffer[offset : offset + size].view(dtype).reshape(shape)
    directory = store.directory if (store := STORE.get()) else get_cache_directory()
    check_disk_space(directory, size)
    with tempfile.TemporaryFile(dir=directory) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def check_disk_space(directory: Path, num_bytes: int) -> None:
    """Raise OSError unless `directory` has `num_bytes` free; a full disk crashes mapped writes."""
    directory.mkdir(parents=True, exist_ok=True)
    if num_bytes > (free := shutil.disk_usage(directory).free):
        raise OSError(
            f"{directory} has {format_bytes(free)} free, but {format_bytes(num_bytes)} are "
            "required; free disk space or use another disk"
        )


def get_mapping(array: object) -> mmap.mmap | None:
    """Return the file mapping that backs `array`, or None if it has none or is copy-on-write."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return None if array.mode == "c" else array.base
        array = array.base
    return None


def release_pages(array: object) -> None:
    """Release the resident pages of a memory-mapped `array`, which count against the budget."""
    mapping = get_mapping(array)
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def iterate_chunks(array: AnyArray) -> Iterator[Any]:
    """Yield row chunks of `array` and release their pages after use. A JAX array is one chunk."""
    if not isinstance(array, np.ndarray):
        yield array
        return
    step = max(1, CHUNK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), step):
        yield array[start : start + step]
        release_pages(array)


def check_finite(array: AnyArray, name: str) -> None:
    """Raise ValueError if `array` contains NaN or infinity. Traced arrays are not checked."""
    if array.dtype.kind not in "bui" and not is_traced(array):
        compute_finite_min_max(iterate_chunks(array), name)


def map_chunks(function: Callable[[AnyArray], AnyArray], array: AnyArray) -> AnyArray:
    """Return `function(array)` for a row-wise `function`, computed in chunks."""
    first = function(array[:1])
    if is_traced(first):
        return function(array)
    out, written = allocate_array((len(array), *first.shape[1:]), first.dtype), 0
    for chunk in iterate_chunks(np.asarray(array)):
        out[written : written + len(chunk)] = function(chunk)
        written += len(chunk)
        release_pages(out)
    return out


def concatenate_rows(arrays: Sequence[np.ndarray], mask: np.ndarray | None = None) -> np.ndarray:
    """Return `np.concatenate(arrays)[mask]`, within the memory budget."""
    mask = np.ones(sum(map(len, arrays)), bool) if mask is None else mask
    out = allocate_array((int(mask.sum()), *arrays[0].shape[1:]), np.result_type(*arrays))
    read = written = 0
    for chunk in chain.from_iterable(map(iterate_chunks, arrays)):
        selected = chunk[mask[read : read + len(chunk)]]
        out[written : written + len(selected)] = selected
        read, written = read + len(chunk), written + len(selected)
        release_pages(out)
    return out


def take_stored_rows(array: AnyArray, *indices: AnyArray) -> Any:
    """Return `take_rows(array, *indices)`, but leave the rows of a device array on the device."""
    return _gather_rows(array, indices) if is_on_device(array) else take_rows(array, *indices)


@jax.jit
def _gather_rows(array: jax.Array, indices: tuple[jax.Array, ...]) -> jax.Array:
    return array[indices]


def take_rows(array: AnyArray, *indices: AnyArray, base: np.ndarray | None = None) -> Any:
    """Return `array[indices]`, reading a mapped file in order. `array` may be a view of `base`."""
    if is_traced((array, indices)):
        return jnp.asarray(array)[indices]
    if is_on_device(array):  # only the selected rows are copied to the host
        return np.array(take_stored_rows(array, *indices))
    array, indices = np.asarray(array), tuple(map(np.asarray, indices))
    source = array if base is None else base
    if get_mapping(source) is None:
        return array[indices]
    out = np.empty((len(indices[0]), *array.shape[len(indices) :]), array.dtype)
    chunk_ids = indices[0] // max(1, CHUNK_BYTES // source[0].nbytes)
    order = np.argsort(chunk_ids, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(chunk_ids[order])) + 1):
        out[group] = array[tuple(index[group] for index in indices)]
        release_pages(source)
    return out
