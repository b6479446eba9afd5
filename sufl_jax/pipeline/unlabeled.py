"""K-means on the neighbor graph's codes of images, or on principal components of features."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from sufl_jax.classifiers.neighbor_graph import NeighborGraph
from sufl_jax.classifiers.novelty import SKETCH_WIDTH, FeatureScaling, fit_sketch
from sufl_jax.core.progress import Progress
from sufl_jax.data.dataset import Dataset
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.extractors.label_free import fit_feature_scaling
from sufl_jax.pipeline.options import select_recipe
from sufl_jax.pipeline.semi_supervised import MIN_UNLABELED_COUNT, build_sample_graph
from sufl_jax.pipeline.stages import configure_method, learn_extractor
from sufl_jax.preprocessing.normalization import scale_to_unit_norm
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.recipes.branch_selection import select_branches_without_labels
from sufl_jax.runtime.streaming import map_selected_rows

COMPONENT_COUNT = 32
MAX_WALK_LENGTH, NODES_PER_STEP = 10, 16


def assign_clusters(
    key: Array,
    data: Dataset,
    source_indices: Int[np.ndarray, " m"],
    num_clusters: int,
    options: Mapping[str, Any],
    progress: Progress,
) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
    """Return the cluster index and the unit-length embedding of each of n items.

    `data.x_train[i]` belongs to item `source_indices[i]`, as a window does to its recording.
    """
    from sklearn.cluster import KMeans  # scikit-learn is slow to import

    is_table = data.x_train.ndim == 2 and options.get("kind") != "signal"
    if is_table and select_recipe(options) == "auto" and not options.get("recipe"):
        options = {**options, "recipe": "raw"}  # absolute codes lose the sign of a row
    extractor = learn_extractor(key, configure_method(data, options), data, progress)[0]
    if extractor.inputs.kind == "image" and len(data.x_train) >= MIN_UNLABELED_COUNT:
        rows = _compute_graph_codes(key, extractor, data.x_train, num_clusters, progress)
    else:
        rows = _compute_principal_components(extractor, data.x_train, source_indices, progress)
    embedding = scale_to_unit_norm(rows)
    progress("clustering", 0, 1)
    kmeans = KMeans(num_clusters, n_init=10, random_state=int(jax.random.bits(key, dtype="uint32")))
    clusters = kmeans.fit_predict(rows if is_table else embedding)
    progress("clustering", 1, 1)
    return clusters, embedding


def smooth_codes(graph: NeighborGraph, num_clusters: int) -> Float[np.ndarray, "n k"]:
    """Return the centered codes of `graph`, averaged over random walks that stay in a cluster."""
    codes = graph.codes
    for _ in range(min(MAX_WALK_LENGTH, len(codes) // num_clusters // NODES_PER_STEP)):
        codes = graph.transitions @ codes
    return codes - codes.mean(axis=0)


def _compute_graph_codes(
    key: Array, extractor: Extractor, images: np.ndarray, num_clusters: int, progress: Progress
) -> Float[np.ndarray, "n k"]:
    """Return `smooth_codes` for `images`; those beyond the graph's size get a linear estimate."""
    extractor = select_branches_without_labels(extractor, images)
    graph = build_sample_graph(key, extractor, images, progress)
    codes = smooth_codes(graph.graph, num_clusters)
    if len(codes) == len(images):
        return codes[np.argsort(graph.indices)]
    estimator = graph.reducer.project_axes(graph.regress(codes)[0])
    return np.asarray(extract_in_batches(estimator, images, None, progress, on_host=True))


def _compute_principal_components(
    extractor: Extractor, samples: np.ndarray, source_indices: np.ndarray, progress: Progress
) -> Float[np.ndarray, "n d"]:
    """Return the leading principal components of each item's mean features."""
    features = extract_in_batches(extractor, samples, None, progress)
    indices = np.arange(len(features))
    scaling = FeatureScaling(InputScaling(), fit_feature_scaling(extractor, features))
    sketch = replace(fit_sketch(scaling, features, indices), width=SKETCH_WIDTH)
    rows = sum_rows_by_index(map_selected_rows(sketch, features, indices), source_indices)
    rows /= np.bincount(source_indices)[:, None]
    rows -= rows.mean(axis=0)
    return rows @ np.linalg.eigh(rows.T @ rows)[1][:, -COMPONENT_COUNT:]


def sum_rows_by_index(
    rows: Float[np.ndarray, "m d"], indices: Int[np.ndarray, " m"]
) -> Float[np.ndarray, "n d"]:
    """Return, for each index up to `indices.max()`, the sum of the `rows` that have it."""
    sums = np.zeros((indices.max() + 1, rows.shape[1]))
    np.add.at(sums, indices, rows)
    return sums
