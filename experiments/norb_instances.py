"""The instance (physical object) of each stereo pair of small NORB's training set.

The official `-info.mat` file lists them. Without it they are inferred from the images. Each object
was photographed at 18 azimuths, 9 elevations and 6 lightings. The 54 images of one azimuth form a
*track* of near duplicates, and a rotation by 20° links each track to the next of the same object.
"""

from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from sufl_jax.ablation.jobs import load_or_compute
from sufl_jax.data.builtin.smallnorb import SPLIT_PREFIXES, read_matrix
from sufl_jax.data.files import find_file
from sufl_jax.runtime.checkpoints import compute_digest

AZIMUTH_COUNT, ELEVATION_COUNT, LIGHTING_COUNT = 18, 9, 6
NEIGHBOR_COUNT = 20


def load_instances(directory, pairs, labels, cache):
    """Return each pair's instance index within its class, and `"official"` or `"inferred"`.

    Inferred indices are stored in the directory `cache`.
    """
    name = f"{SPLIT_PREFIXES[0]}-info.mat"
    if path := find_file(Path(directory), name, f"{name}.gz"):
        return np.unique(read_matrix(path, 2)[:, 0], return_inverse=True)[1], "official"
    instances, source_code = np.zeros(len(labels), int), Path(__file__).read_text("utf-8")
    for label in np.unique(labels):
        images = pairs[labels == label, ..., 0]
        digest = compute_digest((source_code, images), with_backend=False)
        get_path = partial(Path, cache, f"instances-{digest}.json")
        cell = load_or_compute(get_path, lambda x=images: infer_instances(x).tolist(), {})
        instances[labels == label] = cell["result"]
    return instances, "inferred"


def infer_instances(images, elevation_count=ELEVATION_COUNT):
    """Return an instance index for each of one class's `images`, of shape `[n, 96, 96]`.

    Raises ValueError unless the tracks form cycles of exactly 18, which no step enforces.
    """
    descriptors = compute_descriptors(images)
    tracks = find_tracks(descriptors, np.median(images, axis=(1, 2)), elevation_count)
    order, count = np.argsort(tracks), tracks.max() + 1
    angle = 360 / AZIMUTH_COUNT
    rotated = ndimage.rotate(images[order], angle, (1, 2), reshape=False, order=1, mode="nearest")
    similarity = compute_descriptors(rotated) @ descriptors[order].T
    matches = similarity.reshape(count, -1, count, len(images) // count).max(axis=3)
    # An image rotation approximates a change of azimuth only at the highest elevations.
    affinity = np.sort(matches, axis=1)[:, -matches.shape[1] // 3 :].mean(axis=1)
    np.fill_diagonal(affinity, -np.inf)
    successors = linear_sum_assignment(affinity, maximize=True)[1]
    cycles = connected_components(np.eye(count)[successors], directed=False)[1]
    if set(lengths := np.bincount(cycles).tolist()) != {AZIMUTH_COUNT}:
        raise ValueError(f"expected {AZIMUTH_COUNT} azimuths per instance, got {lengths}")
    return cycles[tracks]


def compute_descriptors(images):
    """Return unit vectors of the edge orientations in the centers of `images`."""
    center = images[:, 15:81, 15:81].astype(np.float32)
    center -= ndimage.uniform_filter(center, (1, 5, 5))  # removes soft shadows
    vertical = center[:, 2:, 1:-1] - center[:, :-2, 1:-1]
    gradients = vertical + 1j * (center[:, 1:-1, 2:] - center[:, 1:-1, :-2])
    edges = gradients**2 / (abs(gradients) ** 2 + 25)  # squaring removes the polarity
    pooled = sum(edges[:, row::2, column::2] for row in (0, 1) for column in (0, 1))
    vectors = pooled.reshape(len(images), -1).view(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def find_tracks(descriptors, brightness, elevation_count):
    """Return each image's track index, by single-linkage clustering with a maximum size.

    Shadows dominate under the darkest lighting, so those images are assigned to tracks afterward.
    """
    dark, bright = np.split(np.argsort(brightness), [len(brightness) // LIGHTING_COUNT])
    similarity = descriptors @ descriptors.T
    within = similarity[np.ix_(bright, bright)]
    neighbors = np.argpartition(-within, NEIGHBOR_COUNT, axis=1)[:, :NEIGHBOR_COUNT]
    edges = np.argsort(-np.take_along_axis(within, neighbors, axis=1), axis=None)
    clusters, size = DisjointSet(bright.tolist()), elevation_count * (LIGHTING_COUNT - 1)
    for first, second in bright[np.c_[edges // NEIGHBOR_COUNT, neighbors.flat[edges]]].tolist():
        if clusters.subset_size(first) + clusters.subset_size(second) <= size:
            clusters.merge(first, second)
    if (sizes := {len(subset) for subset in clusters.subsets()}) != {size}:
        raise ValueError(f"expected {size} bright images per track, got sizes {sorted(sizes)}")
    members = np.array([sorted(subset) for subset in clusters.subsets()])
    affinity = similarity[dark][:, members].max(axis=2).repeat(elevation_count, axis=1)
    tracks = np.zeros(len(descriptors), int)
    tracks[members] = np.arange(len(members))[:, None]
    tracks[dark] = linear_sum_assignment(affinity, maximize=True)[1] // elevation_count
    return tracks
