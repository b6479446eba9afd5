"""Kernel ridge regression: in closed form for few rows, otherwise by conjugate gradients."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from sufl_jax.classifiers import linear, ridge_solver
from sufl_jax.classifiers.calibration import ValidationScores
from sufl_jax.classifiers.defaults import accept_pipeline_defaults
from sufl_jax.classifiers.hinge import Coefficients
from sufl_jax.classifiers.kernel.conjugate_gradient import solve_dual
from sufl_jax.classifiers.kernel.first_order import FirstOrder
from sufl_jax.classifiers.kernel.gaussian import KernelEmbedding, Points, compute_squared_distances
from sufl_jax.classifiers.kernel.gram import (
    LEVELS,
    Gram,
    embed_rows,
    get_common_budget,
    slice_points,
)
from sufl_jax.classifiers.kernel.kernel_ridge import KernelRidge
from sufl_jax.classifiers.weights import ClassWeight
from sufl_jax.core import validation
from sufl_jax.core.binding import get_default
from sufl_jax.core.devices import get_byte_dtype
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.sharding import all_gather
from sufl_jax.core.splits import sample_stratified
from sufl_jax.core.validation import AnyArray, Scalar
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.normalization import make_random_signs
from sufl_jax.registry import ClassifierSpec
from sufl_jax.runtime import memory

MAX_EXACT_ROWS, MAX_GAMMA_ROWS = 2500, 1000
MAX_ENTRY_COUNT = 2e10  # stored entries: the lower triangle for 200,000 rows, 40 GB
GAMMAS = (1.0, 0.25, 4.0, 16.0)
SKETCH_WIDTH = 8192  # used above twice as many features and support rows
RANK = 2000  # rank of the Nyström preconditioner
MIN_ALPHA = 1e-6  # per total weight; selecting a smaller α would only slow the solver
JITTER = 4 / LEVELS  # times sqrt(order), this exceeds the stored matrix's quantization error


@accept_pipeline_defaults
def fit_kernel(
    features: Shaped[AnyArray, "n F"],
    labels: ArrayLike,
    *,
    alpha: float | None = None,
    gamma: float | None = None,
    landmarks: int | None = None,
    standardize: bool = True,
    damping: float = 0.0,
    class_weight: ClassWeight = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    calibrate: bool = False,
    emphasis: Float[np.ndarray, " F"] | None = None,
    num_classes: int | None = None,
    progress: Progress = ignore_progress,
) -> KernelRidge:
    """Fit ridge regression with the kernel `exp(-gamma ‖x - y‖² / 2)`.

    Scaled rows are centered and normalized to a mean squared norm of 1. The result stores every
    training row, as int8 if F ≥ 4,096, and the fit allocates n² bytes. Above 16,384 rows and
    features, the nonlinear terms use sketches of 8,192 values. See `fit_svm` for other arguments.

    Args:
        alpha: The L2 penalty. By default, the value with the lowest leave-one-out error on up to
            2,500 rows.
        gamma: The inverse squared bandwidth, selected like `alpha`. Required under `jit` or `vmap`.
        landmarks: The maximum number of stored rows, stratified by class. All rows are still
            fitted, in time n · landmarks instead of n². Required above 200,000 rows.

    Returns:
        A `KernelRidge`.

    Raises:
        ValueError: If an argument is invalid, or the kernel matrix exceeds the size limit.

    >>> fit = fit_kernel([[0.0], [1.0], [2.0]], ["out", "in", "out"], gamma=4.0, alpha=0.1)
    >>> fit.classes[fit(np.array([[0.9]])).argmax()].item()
    'in'
    """
    for name, value in [("alpha", alpha), ("gamma", gamma)]:
        if value is not None:
            validation.check_positive(value, name)
    if validation.is_tracing() and (calibrate or landmarks or gamma is None):
        raise ValueError(
            "under jit or vmap, pass gamma, and omit calibrate and landmarks; "
            f"got {gamma=}, {calibrate=}, {landmarks=}"
        )
    max_rows = check_size(len(validation.check_2d(features, "the features")), landmarks)
    options = standardize, damping, emphasis, class_weight, sample_weight, groups, num_classes
    problem = linear.build_problem(features, labels, *options)
    center, variances = problem.compute_moments()
    embedding = KernelEmbedding(problem.scaling, center, (variances.sum() + 1e-9) ** -0.5)
    if validation.is_tracing():
        assert gamma is not None
        points = embedding(problem.rows)
        distances = compute_squared_distances(points, points)
        fit = _solve_exact_ridge(
            problem, np.arange(len(points)), distances, gamma, alpha, alpha is None
        )
    else:
        report = partial(progress, "fitting the kernel classifier")
        embedding, points, fit = _fit_kernel_on_host(
            problem, embedding, max_rows, gamma, alpha, calibrate, report
        )
    result = KernelRidge(
        embedding,
        points,
        fit.coefs.astype(np.float32),
        fit.bias.astype(np.float32),
        tuple(problem.classes),
        fit.gamma,
        fit.alpha,
        fit.status,
        problem.adjustment,
        linear=fit.linear,
    )
    return linear.calibrate_classifier(result, problem, fit.scores) if calibrate else result


def check_size(row_count: int, landmarks: int | None) -> int:
    """Return the number of support rows: `row_count`, or `landmarks` if that is smaller.

    Raises ValueError if the kernel matrix exceeds `MAX_ENTRY_COUNT` entries.
    """
    max_rows = row_count
    if landmarks is not None:
        max_rows = min(row_count, validation.check_integer(landmarks, "landmarks"))
    if row_count * max_rows / (2 if max_rows == row_count else 1) > MAX_ENTRY_COUNT:
        raise ValueError(
            f"{row_count:,} rows exceed the kernel classifier's limit, unless landmarks is at most "
            f"{int(MAX_ENTRY_COUNT / row_count):,}; a typical setting is --set landmarks=10000"
        )
    if max_rows < row_count:
        memory.require_capacity(24 * max_rows**2, f"{max_rows:,} landmarks", "reduce landmarks")
    return max_rows


class _Fit(NamedTuple):
    coefs: Float[AnyArray, "m c"]
    bias: Float[AnyArray, " c"]
    gamma: Scalar
    alpha: Scalar
    scores: ValidationScores
    error: Scalar = np.nan
    status: Status = Status.CONVERGED
    linear: Coefficients | None = None


def _fit_kernel_on_host(
    problem: linear.Problem,
    embedding: KernelEmbedding,
    max_rows: int,
    gamma: float | None,
    alpha: float | None,
    calibrate: bool,
    report: Callable[[int, int], None],
) -> tuple[KernelEmbedding, Points, _Fit]:
    """Fit `problem` outside `jit`; return the embedding, support points and solution."""
    indices = np.flatnonzero(problem.weights)
    # Only small training sets benefit from a wide kernel (gamma < 1).
    gammas = [gamma] if gamma else [g for g in GAMMAS if g >= 1 or len(indices) <= MAX_EXACT_ROWS]
    if len(indices) <= min(max_rows, MAX_EXACT_ROWS):
        return embedding, *_fit_small_problem(problem, embedding, indices, gammas, alpha)
    order = _order_landmarks_first(problem, indices, max_rows)
    if alpha is None or gamma is None:
        targets = np.asarray(problem.targets)[order]
        subset = order[sample_stratified(targets, MAX_EXACT_ROWS, min_count=16)]
        fit = _fit_small_problem(problem, embedding, subset, gammas, alpha)[1]
        gamma = float(fit.gamma)
        alpha = alpha or max(float(fit.alpha), MIN_ALPHA * float(problem.weights.sum()))
    if min(max_rows, len(indices), width := problem.rows.shape[1]) > 2 * SKETCH_WIDTH:
        embedding = replace(embedding, signs=make_random_signs(width), columns=SKETCH_WIDTH)
    points = embed_rows(embedding, problem.rows, order)
    term = FirstOrder.create(problem, order, embedding, points, gamma) if points.sketched else None
    fit = _solve_iterative_ridge(
        problem, order, points, term, max_rows, gamma, alpha, calibrate, report
    )
    return (
        embedding,
        points if max_rows >= len(points) else _take_first_points(points, max_rows),
        fit,
    )


def _order_landmarks_first(
    problem: linear.Problem, indices: Int[np.ndarray, " n"], max_rows: int
) -> Int[np.ndarray, " n"]:
    """Shuffle `indices` with the landmarks first, so that every prefix is a random sample."""
    targets = np.asarray(problem.targets)[indices]
    order = np.random.default_rng(0).permutation(len(indices))
    is_landmark = np.isin(order, sample_stratified(targets, max_rows))
    return indices[np.concatenate([order[is_landmark], order[~is_landmark]])]


def _take_first_points(points: Points, count: int) -> Points:
    return jax.tree.map(validation.get_device_module(points).array, slice_points(points, 0, count))


_compute_distances = jax.jit(compute_squared_distances, static_argnums=2)


def _fit_small_problem(
    problem: linear.Problem,
    embedding: KernelEmbedding,
    order: Int[np.ndarray, " m"],
    gammas: list[float],
    alpha: float | None,
) -> tuple[Points, _Fit]:
    """Select among `gammas` by leave-one-out error, and fit the rows at `order` in closed form."""
    points, count, gamma = embed_rows(embedding, problem.rows, order), len(order), gammas[0]
    padded = slice_points(points, 0, count + -count % 64)
    distances = np.asarray(_compute_distances(padded, padded, get_byte_dtype()), float)
    distances = distances[:count, :count]
    if len(gammas) > 1:
        subset = sample_stratified(np.asarray(problem.targets)[order], MAX_GAMMA_ROWS, min_count=16)
        block = distances[np.ix_(subset, subset)]
        errors = [
            _solve_exact_ridge(problem, order[subset], block, g, alpha, True).error for g in gammas
        ]
        gamma = gammas[np.nan_to_num(all_gather(np.array(errors))[0]).argmin()]
    fit = _solve_exact_ridge(problem, order, distances, gamma, alpha, True)
    return points, fit._replace(alpha=float(all_gather(fit.alpha)[0]))


def _solve_exact_ridge(
    problem: linear.Problem,
    indices: Int[np.ndarray, " m"],
    distances: Float[AnyArray, "m m"],
    gamma: Scalar,
    alpha: Scalar | None,
    is_scored: bool,
) -> _Fit:
    xp = jnp if validation.is_tracing() else np
    folds = linear.LeaveOneOut.create(problem, indices, is_scored)
    weights, matrix = folds.weights, xp.exp(-0.5 * gamma * distances)
    fractions, roots = weights.astype(float) / weights.astype(float).sum(), weights[:, None] ** 0.5
    means = (matrix * fractions[None]).sum(axis=1)
    matrix = (matrix - means[:, None] - means[None] + (means * fractions).sum()) * roots * roots.T
    has_variance = xp.trace(matrix) > 1e-6 * weights.sum()  # otherwise it would fit rounding errors
    solution = ridge_solver.solve_ridge(matrix, folds.signs, weights, alpha, folds.scored)
    coefs = roots * solution.coefs * has_variance
    coefs -= fractions[:, None] * coefs.sum(axis=0, keepdims=True)
    bias = solution.mean - (means[:, None] * coefs).sum(axis=0)
    return _Fit(coefs, bias, gamma, solution.alpha, folds.get_scores(solution), solution.error)


def _solve_iterative_ridge(
    problem: linear.Problem,
    order: Int[np.ndarray, " n"],
    points: Points,
    term: FirstOrder | None,
    max_rows: int,
    gamma: float,
    alpha: float,
    calibrate: bool,
    report: Callable[[int, int], None],
) -> _Fit:
    weights = np.asarray(problem.weights)[order]
    signs = np.asarray(linear.encode_signs(problem.targets, len(problem.classes)))[order]
    support = _take_first_points(points, max_rows) if max_rows < len(points) else None
    gram = Gram(points, support, gamma, report)
    if support is None:
        alpha = max(alpha, JITTER * float(np.sqrt(weights.max() * weights.sum())))
    else:  # the Nyström matrix K[:, support] @ K[support, support]⁻¹ @ K[support]
        lower = _compute_cholesky(Gram(support, None, gamma).get_first_columns(max_rows))

    def project_coefs(coefs: np.ndarray) -> np.ndarray:
        if support is None:
            return coefs
        return scipy.linalg.cho_solve((lower, True), gram.multiply(coefs, True), check_finite=False)

    def matvec(coefs: np.ndarray) -> np.ndarray:
        return gram.multiply(project_coefs(coefs)) + (term.multiply(coefs) if term else 0)

    rank = min(RANK, max_rows, max(16, get_common_budget() // 128 // len(points)))
    full = replace(points, sketched=False)  # the sketches' full kernel suffices as preconditioner
    columns = (
        Gram(full, _take_first_points(full, rank), gamma) if term else gram
    ).get_first_columns(rank)
    root = np.float32(_compute_cholesky(columns[:rank]))
    factor = scipy.linalg.solve_triangular(root, columns.T, lower=True, overwrite_b=True).T
    solve = partial(solve_dual, matvec, factor, signs, alpha=alpha, progress=report)
    start, scores = None, ValidationScores(order[:0], signs[:0])
    if calibrate:
        mask = problem.draw_validation_mask(0, linear.CALIBRATION_ROWS)[order]
        trial = solve(weights * ~mask, tolerance_factor=10)  # validation needs less accuracy
        start, scores = trial.coefs, ValidationScores(order[mask], trial.fitted[mask])
    fit = solve(weights, start=start)
    result = _Fit(project_coefs(fit.coefs), fit.bias, gamma, alpha, scores, status=fit.status)
    return result._replace(linear=term.compute_coefficients(fit.coefs)) if term else result


def _compute_cholesky(matrix: Float[np.ndarray, "m m"]) -> Float[np.ndarray, "m m"]:
    shifted = matrix.astype(float)
    np.einsum("ii->i", shifted)[:] += JITTER * len(matrix) ** 0.5
    return scipy.linalg.cholesky(shifted, lower=True, overwrite_a=True, check_finite=False)


SPEC = ClassifierSpec(
    fit_kernel,
    calibrates=True,
    is_linear=False,
    check_size=lambda row_count, fit: check_size(row_count, get_default(fit, "landmarks")),
)
