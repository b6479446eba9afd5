"""Clustering of samples or recordings: input handling, cluster order and typicality."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from sufl_jax.core.binding import OptionError
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.validation import check_integer, is_tracing
from sufl_jax.data.dataset import Dataset
from sufl_jax.data.duplicates import hash_samples
from sufl_jax.data.samples import is_path_input
from sufl_jax.pipeline.fit import Samples, convert_arguments
from sufl_jax.pipeline.stages import configure_unsupervised_method
from sufl_jax.pipeline.unlabeled import assign_clusters, sum_rows_by_index
from sufl_jax.preprocessing.normalization import scale_to_unit_norm


class Clustering(NamedTuple):
    """Each item's cluster index, and its cosine similarity to that cluster's mean embedding."""

    clusters: Int[np.ndarray, " n"]
    typicality: Float[np.ndarray, " n"]


def cluster_samples(
    key: Array,
    samples: Samples,
    num_clusters: int,
    *,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Int[np.ndarray, " n"]:
    """Return a cluster index for each of the n `samples`, which are as in `fit_model`.

    Clusters are numbered from 0 by decreasing size. A recording gets one index for all its windows,
    or -1 if it is constant, since the reader then drops it with a warning.

    Args:
        num_clusters: The number of clusters, at most the number of distinct samples.
        options: `recipe` and its options, `kind` and `keep`, as in `fit_model`.

    Raises:
        ValueError: `samples`, `num_clusters` or an option is invalid, or the call is traced.
    """
    check_integer(num_clusters, "num_clusters")
    if is_tracing():
        raise ValueError("cluster_samples cannot run under jit, vmap or grad")
    if "groups" in options:
        raise OptionError("cluster_samples has no option groups")
    items: Any = samples
    positions = None
    if is_path_input(samples) and np.ndim(items):  # read a repeated path once
        paths, positions = np.unique([str(path) for path in items], return_inverse=True)
        items = paths.tolist()
    data, indices = convert_arguments(items, None, options)
    indices = np.arange(len(data.x_train)) if indices is None else indices
    present, indices = np.unique(indices, return_inverse=True)
    clusters = np.full(len(items), -1)
    clusters[present] = cluster_dataset(key, data, indices, num_clusters, progress, options)[0]
    return clusters if positions is None else _sort_clusters(clusters[positions])


def cluster_dataset(
    key: Array,
    data: Dataset,
    source_indices: Int[np.ndarray, " m"],
    num_clusters: int,
    progress: Progress,
    options: Mapping[str, Any],
) -> Clustering:
    """Cluster the items 0..n-1, where `data.x_train[i]` belongs to item `source_indices[i]`."""
    configure_unsupervised_method(data, options)  # validates the options before any fit
    count = min(len(np.unique(source_indices)), len(np.unique(hash_samples(data.x_train))))
    if num_clusters > count:
        raise ValueError(
            f"num_clusters is {num_clusters}, but there are only {count} distinct samples"
        )
    clusters, rows = assign_clusters(key, data, source_indices, num_clusters, options, progress)
    clusters = _sort_clusters(clusters)
    centroids = scale_to_unit_norm(sum_rows_by_index(rows, clusters))
    return Clustering(clusters, np.vecdot(rows, centroids[clusters]))


def _sort_clusters(clusters: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Renumber `clusters` by decreasing size, with ties in order of appearance; -1 is kept."""
    names, first, inverse, sizes = np.unique_all(clusters)
    return np.where(clusters < 0, -1, np.argsort(np.lexsort((first, -sizes, names < 0)))[inverse])
