"""The one-vs-rest linear SVM with a squared hinge loss, and the selection of its `C`."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike

from sufl_jax.classifiers import linear
from sufl_jax.classifiers.calibration import ValidationScores
from sufl_jax.classifiers.defaults import accept_pipeline_defaults
from sufl_jax.classifiers.hinge import SQUARED_HINGE, Coefficients
from sufl_jax.classifiers.linear_solver import COARSE_TOLERANCE, LinearSolver
from sufl_jax.classifiers.predictors import LinearClassifier
from sufl_jax.classifiers.weights import ClassWeight
from sufl_jax.core import validation
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.validation import AnyArray, Scalar
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.registry import ClassifierSpec


@accept_pipeline_defaults
def fit_svm(
    features: Shaped[AnyArray, "n F"],
    labels: ArrayLike,
    *,
    C: float | None = None,
    standardize: bool = True,
    damping: float = 0.0,
    class_weight: ClassWeight = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    calibrate: bool = False,
    seed: int = 0,
    max_steps: int = 1000,
    tolerance: float = 1e-5,
    emphasis: Float[np.ndarray, " F"] | None = None,
    num_classes: int | None = None,
    own_share: bool = False,
    progress: Progress = ignore_progress,
) -> SVM:
    """Minimize `(‖w‖² + b²) / 2 + C Σ weight · max(0, 1 - y (w·x + b))²` for each class.

    This is scikit-learn's `LinearSVC` on scaled features. `features` is read in blocks, so it may
    be memory-mapped, and a uint8 or float16 array is never converted to float32 as a whole.

    Args:
        features: The feature matrix, of shape `[n, F]`.
        labels: The class labels, of shape `[n]` and any sortable type.
        C: The weight of the loss. By default it is selected on a validation set of 20% of the rows,
            drawn with `seed`, before a fit on all rows. Required under `jit` or `vmap`.
        standardize: Standardize the columns; if False, scale the rows to unit length.
        damping: This fraction of the columns' mean standard deviation is added to each column's, so
            that nearly constant columns are not amplified. It assumes columns with the same unit.
        class_weight: `"balanced"`, or a dict by label; it multiplies the sample weights. `"auto"`
            is `"balanced"` with probabilities for the actual class frequencies.
        sample_weight: Shape `[n]`. Row weights for the loss and the standardization.
        groups: Shape `[n]`. A group is never split between training and validation sets.
        calibrate: Also fit `sharpness` on a validation set and, with `class_weight`, the biases.
        max_steps: The maximum number of L-BFGS iterations.
        tolerance: The relative decrease of the loss below which L-BFGS stops.
        emphasis: Shape `[F]`. Multiplies the standardized columns, to weight features.
        num_classes: Required for traced `labels`, which must be in `range(num_classes)`.
        own_share: Each process passes all labels, but only its `get_local_slice` of the rows.
        progress: Called as `progress(stage, done, total)`.

    Returns:
        An `SVM` with weights of shape `[classes, F]`.

    Raises:
        ValueError: If an argument is invalid or not finite, or there are fewer than two classes.

    >>> svm = fit_svm([[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"], C=1.0)
    >>> svm.classes[svm(np.array([[0.5]])).argmax()].item()
    'low'
    """
    if C is not None:
        validation.check_positive(C, "C")
    if validation.is_tracing() and (C is None or calibrate):
        raise ValueError(
            f"under jit or vmap, C is required and calibrate must be False, got {C=}, {calibrate=}"
        )
    validation.check_integer(max_steps, "max_steps", 0)
    validation.check_positive(tolerance, "tolerance", or_zero=True)
    options = standardize, damping, emphasis, class_weight, sample_weight, groups, num_classes
    problem = linear.build_problem(features, labels, *options, own_share)
    solve = LinearSolver.create(problem, SQUARED_HINGE, max_steps, 5 if C is None else 1)
    report, start = partial(progress, "fitting the SVM"), problem.init_coefficients()
    if C is None:
        trial = solve.exclude_rows(problem.draw_validation_mask(seed))
        C, start = _select_c(trial, progress)
    elif calibrate:  # the validation fit also warm-starts the final fit
        trial = solve.exclude_rows(problem.draw_validation_mask(seed, linear.CALIBRATION_ROWS))
        start = trial(start, C, max(10 * tolerance, COARSE_TOLERANCE), report)[0]
    coefs, status = solve(start, C, tolerance, report)
    weights, bias = jax.device_put(coefs)
    classes = tuple(problem.classes)
    svm = SVM(weights, bias, problem.scaling, classes, 1.0 * C, status, problem.adjustment)
    if calibrate:
        return linear.calibrate_classifier(svm, problem, trial.score_validation_rows(start))
    return svm


def _select_c(solve: LinearSolver, progress: Progress) -> tuple[float, Coefficients]:
    """Multiply C by √10 until neither the validation accuracy nor the loss of `solve` improves."""
    coefs = solve.problem.init_coefficients()
    if not solve.validation_mask.any():
        return 1.0, coefs
    min_exponent = round(2 * math.log10(10 / solve.problem.weights.sum()))
    candidates = [10 ** (exponent / 2) for exponent in range(min_exponent, min_exponent + 12)]
    best, best_score, last_loss = (candidates[0], coefs), (-1.0, 0.0), math.inf
    for index, C in enumerate(candidates):
        progress("choosing C", index, len(candidates))
        coefs, _ = solve(coefs, C, COARSE_TOLERANCE)
        correct, loss = _evaluate_scores(solve.problem, solve.score_validation_rows(coefs))
        if (score := (correct, -loss)) > best_score:
            best, best_score = (C, coefs), score
        elif loss > 0.999 * last_loss:
            break
        last_loss = loss
    return best


def _evaluate_scores(problem: linear.Problem, result: ValidationScores) -> tuple[float, float]:
    """Return the weighted count of correct predictions and squared hinge loss of `result`."""
    rows, scores = result
    targets, weights = np.asarray(problem.targets)[rows], np.asarray(problem.weights)[rows]
    slack = np.maximum(1 - linear.encode_signs(targets, scores.shape[1]) * scores, 0)
    return float(weights @ (scores.argmax(axis=1) == targets)), float(weights @ (slack**2).sum(1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SVM(LinearClassifier):
    """The result of `fit_svm`: scores are `scaling(adjustment(features)) @ weights.T + bias`.

    `weights` has shape `[classes, F]`, and `status` is the L-BFGS status. After calibration,
    probabilities are `softmax(sharpness * scores + log_prior)`.
    """

    C: Scalar
    status: Status
    adjustment: InputScaling = InputScaling()  # noqa: RUF009 (InputScaling is frozen)
    sharpness: Scalar | None = None
    log_prior: Float[AnyArray, " c"] | None = None

    def describe_settings(self) -> dict[str, str]:
        return {"classifier": f"SVM, C = {self.C:.3g}"}


SPEC = ClassifierSpec(fit_svm, calibrates=True, accepts_shards=True, is_linear=True)
