"""The ridge classifier, solved in closed form or, where that is faster, by L-BFGS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from sufl_jax.classifiers import linear
from sufl_jax.classifiers.calibration import ValidationScores
from sufl_jax.classifiers.centered_rows import CenteredRows
from sufl_jax.classifiers.defaults import accept_pipeline_defaults
from sufl_jax.classifiers.hinge import LEAST_SQUARES, Coefficients
from sufl_jax.classifiers.linear_solver import COARSE_TOLERANCE, LinearSolver
from sufl_jax.classifiers.predictors import LinearClassifier
from sufl_jax.classifiers.ridge_solver import Primal, Solution, solve_ridge
from sufl_jax.classifiers.weights import ClassWeight
from sufl_jax.core import validation
from sufl_jax.core.products import auto_matmul
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.sharding import all_gather
from sufl_jax.core.splits import sample_stratified
from sufl_jax.core.validation import AnyArray, Scalar, get_array_module
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.registry import ClassifierSpec
from sufl_jax.runtime import memory

MAX_SEARCH_ROWS = 2500  # order of the largest matrix whose eigendecomposition is affordable
MAX_CLOSED_FORM_ORDER, ORDER_PER_CLASS = 6000, 150  # up to these, L-BFGS is slower
FLOAT32_ALPHA = 3e-6  # fraction of the trace; above it, a float32 solve has an error of about 1e-3


@accept_pipeline_defaults
def fit_ridge(
    features: Shaped[AnyArray, "n F"],
    labels: ArrayLike,
    *,
    alpha: float | None = None,
    modest: bool = False,
    standardize: bool = True,
    damping: float = 0.0,
    class_weight: ClassWeight = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    calibrate: bool = False,
    emphasis: Float[np.ndarray, " F"] | None = None,
    num_classes: int | None = None,
    progress: Progress = ignore_progress,
) -> Ridge:
    """Minimize `alpha ‖w‖² + Σ weight · (y - w·x - b)²` for all classes at once, with y = ±1.

    This is scikit-learn's `RidgeClassifier` on scaled features. See `fit_svm` for other arguments.

    Args:
        alpha: The L2 penalty. By default, the value with the lowest leave-one-out (or
            leave-one-group-out) error. Above 2,500 rows and features, it is selected on 2,500 rows.
        modest: Limit the search for `alpha` to the mean squared row norm, or 1% of the sum over all
            rows if that is larger. This prevents over-regularization on small training sets.

    Returns:
        A `Ridge` with weights of shape `[classes, F]`.

    Raises:
        ValueError: If an argument is invalid, or `calibrate` is set under `jit` or `vmap`.

    >>> fit = fit_ridge([[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"])
    >>> fit.classes[fit(np.array([[0.5]])).argmax()].item()
    'low'
    """
    if alpha is not None:
        validation.check_positive(alpha, "alpha")
    if calibrate and validation.is_tracing():
        raise ValueError("calibrate=True is not supported under jit or vmap")
    options = standardize, damping, emphasis, class_weight, sample_weight, groups, num_classes
    problem = linear.build_problem(features, labels, *options)
    report = partial(progress, "fitting the ridge classifier")
    indices = np.arange(len(problem.rows))
    if not validation.is_tracing():
        indices = indices[problem.weights > 0]
    penalty: Scalar | None = alpha
    width = problem.rows.shape[1]
    use_closed_form = _is_closed_form_cheaper(problem, min(len(indices), width))
    is_large_primal = len(indices) > width > MAX_SEARCH_ROWS
    if alpha is None and not validation.is_tracing() and (is_large_primal or not use_closed_form):
        penalty = _select_alpha(problem, indices, modest, report)
    if use_closed_form:
        solution = _solve_closed_form(problem, indices, penalty, modest, calibrate, report)
    else:
        solution = _solve_iterative_ridge(problem, penalty, calibrate, report)
    weights, bias = jax.device_put(solution.coefs)
    classes, status = tuple(problem.classes), solution.status
    fit = Ridge(weights, bias, problem.scaling, classes, solution.alpha, status, problem.adjustment)
    return linear.calibrate_classifier(fit, problem, solution.scores) if calibrate else fit


class _Fit(NamedTuple):
    coefs: Coefficients
    alpha: Scalar
    scores: ValidationScores
    status: Status = Status.CONVERGED


def _is_closed_form_cheaper(problem: linear.Problem, order: int) -> bool:
    if validation.is_tracing():
        return True
    largest_group = 1 if problem.groups is None else np.bincount(problem.groups).max()
    is_small = order <= max(MAX_CLOSED_FORM_ORDER, ORDER_PER_CLASS * len(problem.classes))
    has_memory = order <= MAX_SEARCH_ROWS or memory.has_memory_capacity(12 * order**2)
    has_memory = all_gather(np.bool_(has_memory)).all()
    return bool(is_small and has_memory and largest_group <= linear.MAX_SCORED_ROWS // 2)


def _solve_iterative_ridge(
    problem: linear.Problem, alpha: Scalar | None, calibrate: bool, report: Callable[..., None]
) -> _Fit:
    assert alpha is not None
    alpha = float(all_gather(alpha)[0])
    solve = LinearSolver.create(problem, LEAST_SQUARES, max_steps=300, fit_count=3)
    start = problem.init_coefficients()
    trial = solve.exclude_rows(problem.draw_validation_mask(0, linear.CALIBRATION_ROWS) & calibrate)
    if calibrate:
        start = trial(start, 0.5 / alpha, COARSE_TOLERANCE, report)[0]
    coefs, status = solve(start, 0.5 / alpha, 1e-4, report)
    return _Fit(coefs, alpha, trial.score_validation_rows(start), status)


def _solve_closed_form(
    problem: linear.Problem,
    indices: Int[np.ndarray, " m"],
    alpha: Scalar | None,
    modest: bool,
    is_scored: bool,
    report: Callable[..., None],
) -> _Fit:
    """Fit the rows at `indices` and, if `is_scored`, compute leave-one-group-out scores."""
    xp = jnp if validation.is_tracing() else np
    rows = CenteredRows(problem, indices, xp.asarray(problem.weights)[indices])
    is_dual = len(indices) <= problem.rows.shape[1]
    matrix = rows.compute_products(report) if is_dual else rows.compute_moments(report)
    if xp is np:
        is_large = is_dual and len(indices) > MAX_SEARCH_ROWS
        if is_large and alpha is None:
            alpha = _select_alpha(problem, indices, modest, report, matrix)
        if not (is_large and alpha is not None and alpha > FLOAT32_ALPHA * np.trace(matrix)):
            matrix = matrix.astype(float, copy=False)
    folds = linear.LeaveOneOut.create(problem, indices, is_scored or alpha is None)
    scored_rows = folds.scored.rows
    primal = None if is_dual else Primal(rows.multiply_transposed, rows.take_rows(scored_rows))
    solution = _solve_matrix(matrix, folds, alpha, modest, primal)
    coefs = rows.multiply_transposed(solution.coefs) if is_dual else solution.coefs
    coefs = coefs.T.astype(np.float32)
    bias = (solution.mean - auto_matmul(coefs, rows.mean)).astype(np.float32)
    alpha = solution.alpha if xp is jnp else float(solution.alpha)
    return _Fit((coefs, bias), alpha, folds.get_scores(solution))


def _select_alpha(
    problem: linear.Problem,
    indices: Int[np.ndarray, " m"],
    modest: bool,
    report: Callable[..., None],
    products: Float[AnyArray, "m m"] | None = None,
) -> Scalar:
    """Select alpha on a stratified subset of `indices`, reusing the Gram matrix `products`."""
    subset = sample_stratified(np.asarray(problem.targets)[indices], MAX_SEARCH_ROWS, min_count=16)
    if products is None:
        return _solve_closed_form(problem, indices[subset], None, modest, False, report).alpha
    folds = linear.LeaveOneOut.create(problem, indices[subset], True)
    block = products[np.ix_(subset, subset)]
    ones = np.sqrt(folds.weights / folds.weights.sum())
    block -= np.outer(block @ ones, ones)  # centered on the subset's mean
    block -= np.outer(ones, ones @ block)
    return _solve_matrix(block, folds, None, modest).alpha


def _solve_matrix(
    matrix: Float[AnyArray, "m m"],
    folds: linear.LeaveOneOut,
    alpha: Scalar | None,
    modest: bool,
    primal: Primal | None = None,
) -> Solution:
    max_fraction = max(1 / len(folds.indices), 0.01) if modest else np.inf
    weights = get_array_module(matrix).asarray(folds.weights)
    return solve_ridge(matrix, folds.signs, weights, alpha, folds.scored, primal, max_fraction)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ridge(LinearClassifier):
    """The result of `fit_ridge`. It has the fields of `SVM`, with `alpha` instead of `C`."""

    alpha: Scalar
    status: Status
    adjustment: InputScaling = InputScaling()  # noqa: RUF009 (InputScaling is frozen)
    sharpness: Scalar | None = None
    log_prior: Float[AnyArray, " c"] | None = None

    def describe_settings(self) -> dict[str, str]:
        return {"classifier": f"ridge, λ = {self.alpha:.3g}"}


SPEC = ClassifierSpec(fit_ridge, calibrates=True, is_linear=True)
