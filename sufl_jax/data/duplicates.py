"""Duplicate detection, so that a split assigns all duplicates of a sample to the same set."""

import hashlib
from collections.abc import Callable

import numpy as np
from jaxtyping import Int, Shaped
from numpy.typing import ArrayLike

from sufl_jax.core.splits import Groups, encode_groups
from sufl_jax.core.validation import AnyArray
from sufl_jax.data.reencoded import (
    MIN_SIGNAL_LENGTH,
    compute_signatures,
    find_reencoded_pairs,
    is_image_shape,
)
from sufl_jax.runtime import memory
from sufl_jax.runtime.threads import limit_blas_threads

DIGEST = np.dtype("V16")
MAX_TABLE_CELLS = 2**20  # cells read to estimate the columns' value frequencies
MIN_CHANCE_COPIES = 0.1  # below 1, since dependent columns repeat more often than estimated


def hash_samples(samples: Shaped[AnyArray, "n ..."]) -> Shaped[np.ndarray, " n"]:
    """Return a 16-byte digest of the values of each row of `samples`."""
    digests = []
    for chunk in memory.iterate_chunks(np.asarray(samples)):
        chunk = chunk + 0.0 if chunk.dtype.kind == "f" else chunk  # normalizes -0.0 to 0.0
        rows = np.ascontiguousarray(chunk).reshape(len(chunk), -1).view(np.uint8)
        digests.append(b"".join([hashlib.sha256(row.data).digest()[:16] for row in rows]))
    return np.frombuffer(b"".join(digests), DIGEST)


def group_duplicates(samples: Shaped[AnyArray, "n ..."], groups: ArrayLike | None = None) -> Groups:
    """Return an ID for each of `samples`, equal within one of `groups` and among duplicates.

    Returns None if `groups` is None and `samples` has no duplicates.
    """
    return merge_groups(find_duplicates(samples), groups)


def merge_groups(duplicate_ids: Int[np.ndarray, " n"], groups: ArrayLike | None) -> Groups:
    """Return a connected-component ID per sample, linking equal `duplicate_ids` or `groups`.

    Returns None if `groups` is None and all `duplicate_ids` are distinct.
    """
    group_ids = encode_groups(groups, count := len(duplicate_ids))
    distinct, duplicate_ids = np.unique(duplicate_ids, return_inverse=True)
    if len(distinct) == count:
        return group_ids
    if group_ids is None:
        return duplicate_ids
    return _find_components(group_ids, count + duplicate_ids, 2 * count)[group_ids]


def find_duplicates(*splits: Shaped[AnyArray, "_ ..."]) -> Int[np.ndarray, " n"]:
    """Return an ID for each sample of the concatenated ``splits``, shared by its duplicates.

    Re-encoded images and signals are duplicates. Table rows that are equal by chance are not.
    """
    arrays = [np.asarray(split) for split in splits]
    dtype, shape = np.result_type(*arrays), arrays[0].shape[1:]
    starts = np.cumsum([0, *map(len, arrays)])

    def map_chunks(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        chunks = (chunk for array in arrays for chunk in memory.iterate_chunks(array))
        return np.concatenate([function(chunk.astype(dtype, copy=False)) for chunk in chunks])

    def read_rows(indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *shape), dtype)
        for array, start in zip(arrays, starts, strict=False):
            if (inside := (indices >= start) & (indices < start + len(array))).any():
                rows[inside] = memory.take_rows(array, indices[inside] - start)
        return rows

    if not starts[-1] or not shape or not all(shape):
        return np.arange(starts[-1])
    _, first, ids, counts = np.unique_all(map_chunks(hash_samples))
    if is_image_shape(shape) or shape[0] >= MIN_SIGNAL_LENGTH:
        with np.errstate(all="ignore"), limit_blas_threads():  # the fit reports non-finite values
            signatures = map_chunks(compute_signatures)[first]
            pairs = find_reencoded_pairs(signatures, lambda pair: read_rows(first[pair]))
        return _find_components(pairs[:, 0], pairs[:, 1], len(first))[ids] if len(pairs) else ids
    if len(shape) > 1 or len(first) == len(ids):
        return ids
    frequent = np.argsort(-counts, kind="stable")[: MAX_TABLE_CELLS // shape[0]]
    expected = _estimate_chance_copies(read_rows(first[frequent]), len(ids))
    is_chance = np.isin(ids, frequent[expected >= 1]) | (np.median(expected) >= MIN_CHANCE_COPIES)
    return np.where(is_chance, len(first) + np.arange(len(ids)), ids)


def _estimate_chance_copies(rows: Shaped[np.ndarray, "d F"], row_count: int) -> np.ndarray:
    """Return the expected count of each of `rows` in `row_count` rows of independent columns.

    Value frequencies are estimated from the other distinct `rows`, so duplicates do not bias them.
    """
    expected = np.full(len(rows), float(row_count))
    if (rows.shape[1] == 1 or len(rows) ** 2 <= row_count) and np.all(rows == rows.round()):
        return expected  # the codes of a single categorical variable
    for column in rows.T:
        _, indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        expected *= (counts[indices] - 1) / max(1, len(rows) - 1)
    return expected


def _find_components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    edges = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return csgraph.connected_components(edges, directed=False)[1]
