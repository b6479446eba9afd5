"""The weighted, scaled problem that all classifiers solve, and their calibration."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from sufl_jax.classifiers import hinge, ridge_solver
from sufl_jax.classifiers.calibration import ValidationScores, fit_softmax
from sufl_jax.classifiers.hinge import Coefficients
from sufl_jax.classifiers.weights import ClassWeight, compute_weights, sum_by_class
from sufl_jax.core import splits, validation
from sufl_jax.core.binding import bind
from sufl_jax.core.sharding import all_gather, check_replicated, get_local_slice
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.inputs.range_validation import compute_ranges, scale_inputs
from sufl_jax.preprocessing import normalization
from sufl_jax.preprocessing.normalization import Standardization, sum_column_moments
from sufl_jax.preprocessing.scaling import (
    InputScaling,
    Range,
    compute_inlier_range,
    fit_input_scaling,
)
from sufl_jax.runtime import memory
from sufl_jax.runtime.streaming import Blocks, move_to_accelerator

OUTLIER_SPANS = 20  # features are often sparse, so only extreme outliers are clipped
CALIBRATION_ROWS = 2500
MAX_SCORED_ROWS = 5000  # for leave-one-out scoring; one group may contain at most half


class Problem(NamedTuple):
    """Range-scaled `rows` and their classes. `blocks` contains the rows in `local_slice`."""

    rows: Shaped[AnyArray, "n F"]
    blocks: Blocks
    local_slice: slice
    adjustment: InputScaling
    scaling: Callable[[Array], Array]
    classes: np.ndarray
    targets: Int[AnyArray, " n"]
    sample_weights: Float[AnyArray, " n"]
    weights: Float[AnyArray, " n"]  # sample weights times class weights
    groups: splits.Groups
    log_class_weights: Float[np.ndarray, " c"] | None  # shifts the log class frequencies
    restores_prior: bool = False

    def draw_validation_mask(self, seed: int, max_count: float = np.inf) -> Bool[np.ndarray, " n"]:
        """Return a mask of 20% of the rows with positive weight, at most `max_count` rows."""
        is_used, mask = np.asarray(self.weights) > 0, np.zeros(len(self.targets), bool)
        groups = None if self.groups is None else self.groups[is_used]
        targets = np.asarray(self.targets)[is_used]
        mask[is_used] = splits.make_validation_mask(targets, seed, groups, max_count=max_count)
        return mask

    def exclude_rows(self, validation_mask: Bool[np.ndarray, " n"]) -> Problem:
        """Recenter the features on the mean of the rows outside `validation_mask`.

        Otherwise the training and validation rows sum to zero, which causes data leakage.
        """
        if not isinstance(self.scaling, Standardization) or not validation_mask.any():
            return self
        weights, mean = self.sample_weights * ~validation_mask, np.asarray(self.scaling.mean)
        sums = _sum_columns(self.blocks, weights[self.local_slice], mean)[0]
        mean = jax.device_put(np.float32(mean + sums / weights.sum()))
        return self._replace(scaling=replace(self.scaling, mean=mean))

    def compute_moments(self) -> tuple[Float[AnyArray, " F"], Float[AnyArray, " F"]]:
        """Return the mean and variance of each scaled column."""
        size, weights = _get_tile_size(self.rows.shape[1]), self.sample_weights[self.local_slice]
        sums = self.blocks.sum(_sum_scaled_moments, self.scaling, weights, tile_size=size)
        mean, square = (total / self.sample_weights.sum() for total in sums)
        return mean, abs(square - mean * mean)

    def init_coefficients(self) -> Coefficients:
        """Return zero weights and, as bias, the weighted mean of each class's ±1 targets."""
        sums = sum_by_class(self.targets, self.weights, len(self.classes))
        return np.zeros((len(sums), self.rows.shape[1]), np.float32), 2 * sums / sums.sum() - 1


def build_problem(
    features: Shaped[AnyArray, "n F"],
    labels: ArrayLike,
    standardize: bool,
    damping: float,
    emphasis: Float[np.ndarray, " F"] | None,
    class_weight: ClassWeight,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None,
    num_classes: int | None,
    own_share: bool = False,
) -> Problem:
    """Validate `features`, `labels` and the weights, and fit the scaling of `features`."""
    rows, is_traced = validation.check_2d(features, "the features"), validation.is_tracing()
    validation.check_positive(damping, "damping", or_zero=True)
    row_count = np.shape(labels)[0] if own_share else len(rows)
    classes, targets = splits.encode_labels(labels, row_count, num_classes)
    restores_prior = class_weight == "auto"
    class_weight = "balanced" if restores_prior else class_weight
    weights, class_weights = compute_weights(classes, targets, class_weight, sample_weight)
    local_slice, width = slice(None) if is_traced else get_local_slice(row_count), rows.shape[1]
    if not is_traced:
        check_replicated(np.asarray(targets), "labels")
        rows = validation.get_device_module(rows).asarray(rows)
        if not own_share:
            check_replicated(rows, "features")
    row_slice = slice(None) if own_share else local_slice
    if len(rows[row_slice]) != (shard_size := len(targets[local_slice])):
        raise ValueError(f"own_share expects {shard_size} rows in this process, got {len(rows)}")
    byte_count = 100 * len(classes) * width  # L-BFGS stores about 25 copies of the weights
    memory.require_capacity(byte_count, f"a classifier of {width:,} features", "use fewer features")

    adjustment = _fit_range_scaling(rows[row_slice], by_column=standardize and not damping)
    rows = scale_inputs(adjustment, rows)
    rows = rows if is_traced else move_to_accelerator(rows)
    blocks = Blocks(rows[row_slice])
    scaling: Callable[[Array], Array] = bind(normalization.normalize_rows)
    if standardize:
        sum_columns = partial(_sum_columns, blocks, weights[local_slice])
        scaling = normalization.build_standardization(sum_columns, weights.sum(), width, damping)
        scale = scaling.scale * (1 if emphasis is None else np.float32(emphasis))
        scaling = jax.device_put(replace(scaling, scale=scale))
    log_class_weights = None
    if class_weight is not None and not is_traced:
        log_class_weights = np.log(np.asarray(class_weights) + 1e-9)
    return Problem(
        rows,
        blocks,
        local_slice,
        adjustment,
        scaling,
        classes,
        targets,
        weights,
        weights * class_weights[targets],
        splits.encode_groups(groups, row_count),
        log_class_weights,
        restores_prior,
    )


def _sum_columns(blocks: Blocks, weights: AnyArray, center: AnyArray) -> tuple[Array, Array]:
    return blocks.sum(_sum_moments, center, weights, tile_size=_get_tile_size(len(center)))


def _get_tile_size(width: int) -> int:
    return min(1024, hinge.get_tile_size(width))


def _sum_scaled_moments(
    scaling: Callable[[Array], Array], tile: Array, mask: Array, weights: Array
) -> tuple[Array, Array]:
    rows = scaling(tile.astype(np.float32))
    return sum_column_moments(0 * rows[0], rows, mask * weights)


def _sum_moments(center: Array, tile: Array, mask: Array, weights: Array) -> tuple[Array, Array]:
    return sum_column_moments(center, tile, mask * weights)


def _fit_range_scaling(rows: Shaped[AnyArray, "n F"], by_column: bool) -> InputScaling:
    if by_column:
        sample_ranges, column_ranges = compute_ranges(rows, "the features")
        inlier_range = compute_inlier_range(sample_ranges)
        full_range = compute_inlier_range(column_ranges, 0)
    else:  # one common scale preserves row directions and keeps columns comparable for damping
        low, high = validation.compute_finite_min_max(memory.iterate_chunks(rows), "the features")
        inlier_range = full_range = Range(0 * low, get_array_module(rows).maximum(-low, high))
    adjustment, _ = fit_input_scaling(inlier_range, full_range, OUTLIER_SPANS)
    if not validation.is_traced(adjustment):
        adjustment = jax.tree.map(lambda leaf: leaf[0], all_gather(adjustment))
    return InputScaling() if adjustment.is_identity else adjustment


def encode_signs(targets: Int[AnyArray, " n"], num_classes: int) -> Int[AnyArray, "n c"]:
    """Encode `targets` as one-vs-rest signs: 1 for the row's class and -1 for the others."""
    return 2 * (targets[:, None] == np.arange(num_classes)[None]).astype(np.int8) - 1


class LeaveOneOut(NamedTuple):
    """The inputs of `solve_ridge` for a leave-one-group-out fit to the rows at `indices`."""

    indices: Int[np.ndarray, " m"]
    signs: Int[AnyArray, "m c"]
    weights: Float[AnyArray, " m"]
    scored: ridge_solver.ScoredRows

    @classmethod
    def create(
        cls, problem: Problem, indices: Int[np.ndarray, " m"], is_scored: bool
    ) -> LeaveOneOut:
        """Build the inputs for the rows at `indices`; if `is_scored`, sample groups to score.

        A row contributes to the error only if its class also occurs in another group.
        """
        xp = get_array_module(problem.rows, problem.weights, problem.targets)
        weights, targets = (xp.asarray(x)[indices] for x in (problem.weights, problem.targets))
        groups = indices if problem.groups is None else problem.groups[indices]
        _, ids, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        order = np.random.default_rng(0).permutation(len(sizes) * is_scored)
        subset = np.flatnonzero(np.isin(ids, order[np.cumsum(sizes[order]) <= MAX_SCORED_ROWS]))
        counts = np.ones(len(indices))
        if not validation.is_traced(problem.targets):
            counts *= splits.is_class_in_other_groups(np.asarray(problem.targets)[indices], groups)
        scored = ridge_solver.ScoredRows(subset, groups[subset], counts[subset])
        return cls(indices, encode_signs(targets, len(problem.classes)), weights, scored)

    def get_scores(self, solution: ridge_solver.Solution) -> ValidationScores:
        mask = self.scored.counts > 0
        return ValidationScores(self.indices[self.scored.rows][mask], solution.left_out[mask])


def calibrate_classifier(predictor: Any, problem: Problem, scores: ValidationScores) -> Any:
    """Return `predictor` with `sharpness` and bias offsets fitted to the validation `scores`.

    The offsets apply the class weights of `problem`, which have little effect on the training
    loss if there are more features than rows.
    """
    log_weights = problem.log_class_weights
    log_weights = None if log_weights is None else log_weights - log_weights.mean()
    targets, weights = np.asarray(problem.targets), np.asarray(problem.weights)
    sharpness, offsets = fit_softmax(scores, targets, weights, log_weights)
    bias = jax.device_put(np.float32(np.asarray(predictor.bias) + offsets))
    if not problem.restores_prior or log_weights is None or np.ptp(log_weights) < 1e-6:
        return replace(predictor, bias=bias, sharpness=sharpness)
    # The decisions stay balanced, and the probabilities are refitted without class weights.
    shifted = ValidationScores(scores.rows, np.asarray(scores.scores) + offsets)
    weights = np.asarray(problem.sample_weights)
    sharpness, offsets = fit_softmax(shifted, targets, weights, log_weights, -log_weights)
    log_prior = sharpness * offsets - log_weights
    log_prior = np.float32(log_prior - log_prior.max())
    return replace(predictor, bias=bias, sharpness=sharpness, log_prior=log_prior)
