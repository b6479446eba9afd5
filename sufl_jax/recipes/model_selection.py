"""Hyperparameter selection by leave-one-group-out ridge regression on a subset of the samples."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sufl_jax.classifiers import ridge_solver
from sufl_jax.core.devices import is_single_cpu_process
from sufl_jax.core.products import auto_matmul
from sufl_jax.core.progress import Progress
from sufl_jax.core.sharding import broadcast_decision
from sufl_jax.core.splits import is_class_in_other_groups, rank_within_class
from sufl_jax.core.tracing import compile_if_on_device
from sufl_jax.core.validation import AnyArray, get_array_module, get_device_module
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import extract_features
from sufl_jax.extractors.mirror import mirrored
from sufl_jax.inputs.training_rows import KnownFeatures, TrainingRows
from sufl_jax.preprocessing.normalization import scale_to_unit_norm
from sufl_jax.runtime import memory

MIN_ROW_COUNT, MAX_ROW_COUNT, ROWS_PER_CLASS = 500, 2400, 8
MAX_FEATURE_COUNT = 8192  # for the invariance test; further columns are skipped
ALPHA = 0.3  # for rows of mean squared norm 1
Z_THRESHOLD = 3.5  # in standard errors; rarely reached by chance, even with many classes
MIN_REUSED_FRACTION = 0.1  # of the training set; fewer rows save less time than the copy takes

Rows = Float[np.ndarray, "m F"]
Kernel = Float[np.ndarray, "m m"]


class Selection(NamedTuple):
    """The selected `extractor` and, if they are worth reusing, its features that are `known`."""

    extractor: Extractor
    known: KnownFeatures | None = None


class LeaveOneGroupOutScorer:
    """Scores feature sets of the training rows at `indices`, with all classes weighted equally."""

    def __init__(self, rows: TrainingRows, indices: Int[np.ndarray, " m"]) -> None:
        self.samples = memory.take_rows(np.asarray(rows.samples), indices)
        self.indices, self.total_count = indices, len(rows.targets)
        self.groups = indices if rows.groups is None else rows.groups[indices]
        _, _, self.targets, sizes = np.unique_all(np.asarray(rows.targets)[indices])
        self.weights = (sizes.mean() / sizes)[self.targets]
        self.signs = 2.0 * np.eye(len(sizes))[self.targets] - 1
        counts = 1.0 * is_class_in_other_groups(self.targets, self.groups)
        self.scored = ridge_solver.ScoredRows(np.arange(len(indices)), self.groups, counts)
        self.can_score = bool(counts.any())

    def can_reuse(self, width: int) -> bool:
        """Return whether to keep these rows' features, of `width` columns, for the classifier."""
        is_worthwhile = len(self.indices) >= MIN_REUSED_FRACTION * self.total_count
        has_memory = memory.has_memory_capacity(8 * self.total_count * width)
        return is_worthwhile and has_memory and is_single_cpu_process()

    def compute_kernel(self, rows: Rows) -> Kernel:
        """Return the weighted, centered linear kernel of `rows`, with a trace of 1."""
        weights = self.weights.astype(np.float32)
        centered = rows - weights @ rows / len(rows)
        kernel = (centered @ centered.T) * np.outer(self.weights, self.weights) ** 0.5
        return kernel / (np.trace(kernel) + 1e-30)

    def solve_ridge(self, kernel: Kernel) -> ridge_solver.Solution:
        """Return the ridge solution and validation scores for `kernel`, which is overwritten."""
        alpha = ALPHA * np.trace(kernel) / len(kernel) + 1e-30
        return ridge_solver.solve_ridge(kernel, self.signs, self.weights, alpha, self.scored)

    def compute_error(self, kernel: Kernel) -> float:
        return float(self.solve_ridge(kernel).error)

    def is_invariant_to_transform(self, original: Rows, transformed: Rows) -> bool:
        """Return whether no class has significantly lower recall on `transformed` than `original`.

        Returns False unless the accuracy on `original` exceeds the chance level.
        """
        if not self.can_score:
            return False
        kernels = np.asarray(_compute_cosine_kernels(original, transformed), float) + 1
        (before, after), targets = self._classify_left_out_rows(kernels), self.targets
        counts = (np.bincount(targets, mask) for mask in (before & ~after, after & ~before, None))
        lost, gained, sizes = (np.append(each, each.sum()) for each in counts)
        threshold = np.maximum(3, np.minimum(sizes / 2, Z_THRESHOLD * np.sqrt(lost + gained)))
        chance = sizes[:-1].max()
        beats_chance = before.sum() > chance + 3 * np.sqrt(chance * (1 - chance / len(before)))
        return bool(beats_chance and not np.any(lost - gained >= threshold))

    def _classify_left_out_rows(
        self, kernels: Float[np.ndarray, "2 m m"]
    ) -> Bool[np.ndarray, "2 m"]:
        """Return masks of the correctly classified original and transformed rows.

        Each row is classified by a ridge fit to the original rows outside its group.
        """
        count = kernels.shape[1]
        basis, gains, _ = ridge_solver.invert_regularized_gram(
            kernels[0].copy(), ALPHA, count, np.inf
        )
        inverse, one_hot = basis @ basis.T, (self.signs + 1) / 2
        operator = ridge_solver.Residuals(0.0, basis, gains[0], 0.0, np.zeros(count))
        groups = ridge_solver.stack_groups_by_size(self.groups)
        errors = ridge_solver.compute_left_out_errors(operator, inverse @ one_hot, groups)
        leverages, is_same_group = kernels @ inverse, self.groups[:, None] == self.groups
        scores = leverages @ one_hot - (leverages * is_same_group) @ errors
        return scores.argmax(axis=2) == self.targets


def get_column_step(width: int) -> int:
    """Return the stride at which the invariance test reads `width` columns."""
    return -(-width // MAX_FEATURE_COUNT)


@compile_if_on_device
def _compute_cosine_kernels(original: AnyArray, transformed: AnyArray) -> Float[AnyArray, "2 m m"]:
    """Return the cosines of `original` and of `transformed` with the centered `original` rows."""
    xp, step = get_array_module(original), get_column_step(original.shape[1])
    original, transformed, count = original[:, ::step], transformed[:, ::step], len(original)
    rows = scale_to_unit_norm(xp.concatenate([original, transformed]) - original.mean(0)[None])
    return auto_matmul(rows, rows[:count].T).reshape(2, count, count)


def select_mirroring(extractor: Extractor, rows: TrainingRows, progress: Progress) -> Selection:
    """Return `extractor` with flip averaging, if horizontal flips preserve the labels of `rows`."""
    targets = np.asarray(rows.targets)
    per_class = max(ROWS_PER_CLASS, MIN_ROW_COUNT // (targets.max() + 1))
    indices = np.flatnonzero(rank_within_class(targets, 0)[0] < per_class)
    if len(indices) > MAX_ROW_COUNT:  # too many classes to validate each
        return Selection(extractor)
    if not (scorer := LeaveOneGroupOutScorer(rows, indices)).can_score:
        return Selection(extractor)
    images = np.concatenate([scorer.samples, scorer.samples[:, :, ::-1]])
    features = extract_features(extractor, images)
    xp = get_device_module(features)
    halves = xp.split(xp.asarray(features), 2)
    is_invariant = broadcast_decision(scorer.is_invariant_to_transform(*halves))
    return Selection(mirrored(extractor) if is_invariant else extractor)
