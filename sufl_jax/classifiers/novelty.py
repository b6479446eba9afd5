"""Novelty detection by a mixture of Gaussians with one shared, low-rank covariance.

The detector stores only aggregates. Its capacity is reduced until validation and training rows
have similar scores, which limits membership inference from the model file or the scores.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Shaped

from sufl_jax.classifiers.predictors import CustomClassifier, FittedClassifier
from sufl_jax.core.binding import STATIC
from sufl_jax.core.products import auto_matmul
from sufl_jax.core.splits import assign_folds, is_class_in_other_groups, sample_stratified
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.tracing import compile_or_interpret
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.preprocessing.normalization import (
    Standardization,
    fit_standardization,
    make_random_signs,
    sketch_rows,
)
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.runtime import memory
from sufl_jax.runtime.streaming import map_selected_rows

SKETCH_WIDTH, MAX_SKETCH_WIDTH = 512, 2048  # with and without a classifier
MIN_BLANK_DISTANCE = 0.1  # lower bound on the distance to a blank, as a fraction of `limit`


class FeatureScaling(NamedTuple):
    """A classifier's feature scaling, for a model that has no classifier."""

    adjustment: InputScaling
    scaling: Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sketch:
    """Scaled, centered features, randomly projected to `width` columns."""

    adjustment: InputScaling
    scaling: Callable[[Array], Array]
    center: Float[Array, " F"]
    signs: Int[AnyArray, " F"]
    width: int = field(default=SKETCH_WIDTH, metadata=STATIC)

    def __call__(self, features: Shaped[Array, "n F"]) -> Float[Array, "n d"]:
        rows = features if self.adjustment.is_identity else self.adjustment(features)
        rows = self.scaling(jnp.asarray(rows, jnp.float32)) - self.center[None]
        return sketch_rows(rows, self.signs, self.width)


@set_summary_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoveltyDetector:
    """Novelty as the Mahalanobis distance to the nearest of the `centroids`, divided by `limit`.

    `blanks` are embeddings of constant or noise inputs, which may be close to a centroid. The
    novelty of a row near one is at least `centroid_distance / (blank_distance * blank_limit)`. In
    files of format 3, `axes` is None and `centroids` contains the sketches of training samples.
    """

    sketch: Sketch
    centroids: Float[AnyArray, "m d"]
    blanks: Float[AnyArray, "b d"]
    limit: ArrayLike
    blank_limit: ArrayLike
    axes: Float[AnyArray, "r d"] | None = None

    def __call__(self, features: Shaped[Array, "n F"]) -> Float[Array, " n"]:
        rows = self.sketch(features)
        points = rows if self.axes is None else whiten_rows(rows, self.axes)
        nearest = compute_distances(points, self.centroids).min(axis=1)
        novelty = jnp.asarray(nearest / self.limit)
        if not len(self.blanks):
            return novelty
        to_blanks = jnp.maximum(
            compute_distances(points, self.blanks), MIN_BLANK_DISTANCE * self.limit
        )
        blank_ratio = nearest / (to_blanks * jnp.reshape(self.blank_limit, (1, -1))).min(axis=1)
        return jnp.where(blank_ratio > 1, jnp.maximum(novelty, blank_ratio), novelty)


def whiten_rows(rows: Float[AnyArray, "n d"], axes: Float[AnyArray, "r d"]) -> AnyArray:
    """Scale the component of `rows` along each of the orthogonal `axes` by `1 - ‖axis‖²`."""
    return rows - auto_matmul(auto_matmul(rows, axes.T), axes)


def compute_distances(
    rows: Float[AnyArray, "n d"], others: Float[AnyArray, "m d"]
) -> Float[AnyArray, "n m"]:
    """Return the Euclidean distance between each of `rows` and each of `others`."""
    xp = get_array_module(rows, others)
    others = xp.asarray(others, np.float32)
    squares = xp.sum(rows * rows, axis=1)[:, None] + xp.sum(others * others, axis=1)[None]
    return xp.sqrt(xp.maximum(squares - 2 * auto_matmul(rows, others.T), 0.0))


MAX_ROW_COUNT, CENTERING_ROW_COUNT, MIN_CENTROID_SIZE = 4096, 128, 10
FOLD_COUNT, VALIDATION_ROW_COUNT = 5, 800  # folds run until this many rows are scored
INLIER_FRACTION, MAX_MEMBERSHIP_AUROC = 0.95, 0.66
# Candidates for the minimum rows per centroid; each axis of the covariance needs twice as many.
# `None` ignores the classes.
AGGREGATE_SIZES = (30, 90, MAX_ROW_COUNT, None)

Rows = Float[np.ndarray, "m d"]
Indices = Int[np.ndarray, " m"]


def select_novelty_rows(targets: Int[np.ndarray, " n"]) -> Indices:
    """Return the indices of a subset of the training rows, stratified by `targets`."""
    return sample_stratified(targets, max(MAX_ROW_COUNT, MIN_CENTROID_SIZE * (targets.max() + 1)))


def fit_novelty_detector(
    classifier: FittedClassifier | FeatureScaling,
    features: Shaped[AnyArray, "n F"],
    indices: Indices,
    targets: Indices,
    groups: Indices,
    references: Float[AnyArray, "b F"] | None,
) -> NoveltyDetector:
    """Fit to `features[indices]`, whose classes and groups are `targets` and `groups`.

    `references` are the features of constant or noise inputs, which must be scored as novel.
    """
    sketch = fit_sketch(classifier, features, indices)
    rows = map_selected_rows(sketch, features, indices)
    singletons = np.arange(len(rows))
    groups = groups if is_class_in_other_groups(targets, groups).any() else singletons
    # A few large groups differ in their conditions, which does not indicate memorization.
    has_many_groups = len(np.unique(groups)) >= MIN_CENTROID_SIZE * len(np.unique(targets))
    fold_groups = groups if has_many_groups else singletons
    # A standardization that was fitted on these rows leaks as much again as the centroid does.
    is_standardized = isinstance(sketch.scaling, Standardization)
    max_auroc = (0.5 + MAX_MEMBERSHIP_AUROC) / 2 if is_standardized else MAX_MEMBERSHIP_AUROC
    while sketch.width > _get_default_width(len(rows)):
        distances = _cross_validate(rows, targets, fold_groups, rows[:0], None)
        if _compute_membership_auroc(*distances) <= max_auroc:
            break
        sketch = replace(sketch, width=sketch.width // 2)
        rows = np.asarray(
            sketch_rows(jnp.asarray(rows), np.ones(rows.shape[1], np.int8), sketch.width)
        )
    blanks = rows[:0]
    if references is not None:
        if features.dtype == np.float16:  # the same dtype reuses the compiled sketch
            references = references.astype(np.float16)
        blanks = map_selected_rows(sketch, references, np.arange(len(references)))
    for size in AGGREGATE_SIZES:
        training, validation = _cross_validate(rows, targets, fold_groups, blanks, size)
        if _compute_membership_auroc(training, validation) <= MAX_MEMBERSHIP_AUROC:
            break
    if not has_many_groups and groups is not singletons:
        _, validation = _cross_validate(rows, targets, groups, blanks, size)

    to_centroid, to_blanks = validation[:, :1], validation[:, 1:]
    limit = float(np.quantile(to_centroid, INLIER_FRACTION, method="higher"))
    limit = 1.001 * limit if limit > 1e-6 else 1.0  # discrete rows tie at the quantile
    blank_limits = np.quantile(to_centroid / (to_blanks + 1e-3 * limit), 0.99, axis=0).clip(1)
    centroids, axes = _fit_mixture(rows, targets, size)
    points = whiten_rows(centroids, axes), whiten_rows(blanks, axes)
    return NoveltyDetector(sketch, *points, limit, np.float32(blank_limits), axes)


def _compute_membership_auroc(training: np.ndarray, validation: np.ndarray) -> float:
    """Return how well the distances from `_cross_validate` identify the validation rows."""
    return float(np.searchsorted(np.sort(training), validation[:, 0]).mean() / len(training))


def _get_default_width(row_count: int) -> int:
    """Return a sketch width that is low enough to limit membership inference for any features."""
    return int(np.clip(2 ** np.floor(np.log2(row_count**2 / 32)), 8, SKETCH_WIDTH))


def fit_sketch(classifier: Any, features: Shaped[AnyArray, "n F"], indices: Indices) -> Sketch:
    """Fit a `Sketch` to `features[indices]`, with the feature scaling of `classifier`.

    Without a classifier it has the maximum width, because the projection's noise limits the AUROC.
    """
    row_count = len(indices)
    positions = np.arange(CENTERING_ROW_COUNT) * row_count // CENTERING_ROW_COUNT
    subset = memory.take_stored_rows(features, indices[positions])
    if isinstance(classifier, CustomClassifier):
        adjustment, scaling = InputScaling(), fit_standardization(np.float32(subset))
    else:
        adjustment, scaling = classifier.adjustment, classifier.scaling
    center = _compute_center(scaling, subset if adjustment.is_identity else adjustment(subset))
    is_wide = isinstance(classifier, FeatureScaling)
    width = MAX_SKETCH_WIDTH if is_wide else _get_default_width(row_count)
    return Sketch(adjustment, scaling, center, make_random_signs(subset.shape[1]), width)


@compile_or_interpret
def _compute_center(scaling: Callable[[Array], Array], rows: Array) -> Array:
    return scaling(rows.astype(np.float32)).mean(axis=0)


def _cross_validate(
    rows: Rows, targets: Indices, groups: Indices, blanks: Rows, size: int | None
) -> tuple[Float[np.ndarray, " t"], Float[np.ndarray, "v 1+b"]]:
    """Return the nearest-centroid distances of the training and validation splits of `rows`.

    The validation array has one additional distance column for each of `blanks`.
    """
    fold, training, validation = assign_folds(targets, FOLD_COUNT, 0, groups), [], []
    for index in np.unique(fold):
        is_training = fold != index
        centroids, axes = _fit_mixture(rows[is_training], targets[is_training], size, 0.75)
        points = whiten_rows(np.concatenate([blanks, centroids]), axes)
        to_points = compute_distances(whiten_rows(rows, axes), points)
        to_blanks, to_centroids = np.split(to_points, [len(blanks)], axis=1)
        training.append(to_centroids[is_training].min(axis=1))
        validation.append(np.column_stack([to_centroids.min(axis=1), to_blanks])[~is_training])
        if sum(map(len, validation)) >= VALIDATION_ROW_COUNT:
            break
    return np.concatenate(training), np.concatenate(validation)


def _fit_mixture(
    rows: Rows, targets: Indices, size: int | None, fraction: float = 1.0
) -> tuple[Float[np.ndarray, "k d"], Float[np.ndarray, "r d"]]:
    """Return the centroids of `rows`, and the whitening axes of the within-cluster covariance.

    The minimum cluster `size` is scaled by `fraction`, so a subset has the same cluster count.
    """
    _, distinct = np.unique(rows @ np.cos(np.arange(rows.shape[1])), return_index=True)
    rows, targets = rows[distinct], targets[distinct]  # duplicates must not form an aggregate
    min_size = fraction * MIN_CENTROID_SIZE
    is_pooled = (np.bincount(targets)[targets] < min_size) | (size is None)
    targets, size = np.where(is_pooled, -1, targets), int(fraction * (size or MAX_ROW_COUNT))
    classes = [rows[targets == target] for target in np.unique(targets)]
    classes = [members for members in classes if len(members) >= min_size] or [rows]
    clusters = [cluster for members in classes for cluster in _bisect_rows(members, size)]
    centroids = np.stack([cluster.mean(axis=0) for cluster in clusters])
    residuals = np.concatenate([c - mean for c, mean in zip(clusters, centroids, strict=True)])

    width = rows.shape[1]
    rank, total = min(len(rows) // (2 * size), width - 1), np.vdot(residuals, residuals)
    if not (rank and total):
        return centroids, np.zeros((1, width), np.float32)
    is_dual = max(len(residuals), SKETCH_WIDTH) < width  # the Gram matrix is smaller
    product = residuals @ residuals.T if is_dual else residuals.T @ residuals
    last = len(product) - 1
    variances, axes = scipy.linalg.eigh(product, subset_by_index=(last + 1 - rank, last))
    if is_dual:
        axes = residuals.T @ axes
        axes /= np.linalg.norm(axes, axis=0) + 1e-30
    ridge, remainder = 0.01 * total / width, max(0, total - variances.sum()) / (width - rank)
    gains = np.sqrt((remainder + ridge) / (variances + ridge)).clip(max=1)
    return centroids, np.float32((axes * np.sqrt(1 - gains)).T)


def _bisect_rows(rows: Rows, min_size: int) -> Iterator[Rows]:
    """Recursively split `rows` on the principal axis into clusters of `min_size` or more."""
    if len(rows) < 2 * min_size:
        yield rows
        return
    centered = rows - rows.mean(axis=0)
    projections = centered @ centered[np.vecdot(centered, centered).argmax()]
    for _ in range(4):
        projections = centered @ (projections / (abs(projections).max() + 1e-30) @ centered)
    boundary = np.clip(np.sum(projections < 0), min_size, len(rows) - min_size)
    for half in np.split(rows[np.argsort(projections)], [boundary]):
        yield from _bisect_rows(half, min_size)
