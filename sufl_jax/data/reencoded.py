"""Near-duplicate search for images and long signals that were re-encoded or resized.

Locality-sensitive signature hashes yield candidate pairs in O(n log n). A pair's distance must
be below `MAX_NEIGHBOR_RATIO` times each sample's neighbor distance, to limit transitive merging.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int, Shaped

GRID_SIZE, MIN_SIGNAL_LENGTH = 8, 2048
MAX_COPY_COUNT = 6  # a sample with more close neighbors than this is in a cluster
MAX_NEIGHBOR_RATIO, MAX_CONTRAST_RATIO = 0.3, 0.4
MIN_IMAGE_CORRELATION, MIN_SIGNAL_CORRELATION = 0.3, 0.9
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # the component that JPEG preserves best


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether one sample of ``shape`` is an image of at least 8 by 8 pixels."""
    return len(shape) in (2, 3) and min(shape[:2]) >= GRID_SIZE


def compute_signatures(samples: Shaped[np.ndarray, "n ..."]) -> Float[np.ndarray, "n S"]:
    """Return 8×8 luma thumbnails and channel means of image `samples`, or envelopes of signals."""
    count, length = samples.shape[:2]
    if not is_image_shape(samples.shape[1:]):
        frames = samples[:, : length - length % GRID_SIZE**2].reshape(count, GRID_SIZE**2, -1)
        return frames.std(axis=2, dtype=float)
    rows, columns = (_make_pooling_matrix(size) for size in samples.shape[1:3])
    pooled_rows = rows @ samples.reshape(count, length, -1).astype(np.float32)
    channel_count = pooled_rows.shape[2] // samples.shape[2]
    cells = np.tensordot(pooled_rows.reshape(count, GRID_SIZE, -1, channel_count), columns, (2, 1))
    weights = LUMA if channel_count == 3 else np.full(channel_count, 1 / channel_count, "f")
    luma = np.einsum("nrcw,c->nrw", cells, weights).reshape(count, -1)
    return np.hstack([luma, np.einsum("nrcw->nc", cells) / GRID_SIZE**2])


def _make_pooling_matrix(size: int) -> Float[np.ndarray, "8 size"]:
    members = np.arange(size) * GRID_SIZE // size == np.arange(GRID_SIZE)[:, None]
    return (members / members.sum(axis=1, keepdims=True)).astype(np.float32)


def find_reencoded_pairs(
    signatures: Float[np.ndarray, "n S"], read_rows: Callable[[np.ndarray], np.ndarray]
) -> Int[np.ndarray, "p 2"]:
    """Return index pairs of near-duplicate `signatures`; `read_rows(indices)` returns samples."""
    count, rng = len(signatures), np.random.default_rng(0)
    points = (signatures / (abs(signatures).max() or 1)).astype(np.float32)
    contrast = points[:, : GRID_SIZE**2].std(axis=1) * GRID_SIZE
    points -= points.mean(axis=0)
    offset = min(MAX_COPY_COUNT, max(2, count // 6))
    hash_count = min(40, max(10, 500_000 // count))
    neighbor_distances, candidates, distances = np.full((hash_count, count), np.inf, "f"), [], []
    for neighbor_distance in neighbor_distances:
        planes = rng.standard_normal((points.shape[1], 32), np.float32)
        bits = points @ (planes - planes.mean(axis=0)) > 0  # brightness would dominate the hash
        order = np.argsort(np.packbits(bits).view(">u4"))
        ordered = points[order]
        adjacent, distant = (
            np.sqrt(np.einsum("ij,ij->i", *[ordered[step:] - ordered[:-step]] * 2))
            for step in (1, offset)
        )
        for indices in (order[offset:], order[:-offset]):
            neighbor_distance[indices] = np.minimum(neighbor_distance[indices], distant)
        candidates.append(np.column_stack([order[1:], order[:-1]]))
        distances.append(adjacent)
    # A low quantile, not the minimum: a hash may separate a sample from its copy by the offset.
    neighbor_distance = np.sort(neighbor_distances, axis=0)[hash_count // 8]
    limits = np.minimum(MAX_NEIGHBOR_RATIO * neighbor_distance, MAX_CONTRAST_RATIO * contrast)
    pairs = np.concatenate(candidates)
    pairs = pairs[np.concatenate(distances) < np.minimum(*limits[pairs.T])]
    pairs = np.unique(np.sort(pairs), axis=0)
    return pairs[[_is_high_pass_correlated(read_rows(pair)) for pair in pairs]]


def _is_high_pass_correlated(pair: Shaped[np.ndarray, "2 T ..."]) -> bool:
    """Return whether the two samples in `pair` are correlated after high-pass filtering."""
    details = np.subtract(pair[:, 2:], pair[:, :-2], dtype=float)
    threshold = MIN_IMAGE_CORRELATION if is_image_shape(pair.shape[1:]) else MIN_SIGNAL_CORRELATION
    return bool(np.corrcoef(details.reshape(2, -1))[0, 1] > threshold)
