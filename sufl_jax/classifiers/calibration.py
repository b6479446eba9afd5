"""Probability calibration by a softmax that is fitted on a validation set."""

from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from sufl_jax.core.validation import AnyArray, get_array_module

SHARPNESS_BOUNDS = 0.01, 100.0  # for scores of unit standard deviation
MAX_NOVELTY = 4  # above this, rounding errors could change the top class


class ValidationScores(NamedTuple):
    """The `scores` of the samples at the indices `rows`, from a fit that excluded them."""

    rows: Int[np.ndarray, " m"]
    scores: Float[AnyArray, "m c"]


def fit_softmax(
    validation: ValidationScores,
    targets: Int[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
    log_class_weights: Float[np.ndarray, " c"] | None = None,
    log_prior: Float[np.ndarray, " c"] | float = 0.0,
) -> tuple[float, Float[np.ndarray, " c"]]:
    """Fit and return `sharpness` and `offsets` in `softmax(sharpness * (scores + offsets))`.

    The offsets are a multiple of `log_class_weights`, and `log_prior` is added to the logits. As in
    Platt scaling, the target probability for m `validation` rows is (m + 1) / (m + 2).
    """
    import scipy.optimize  # imported lazily, which saves inference 0.25 s
    import scipy.special

    scores, (row_count, class_count) = np.asarray(validation.scores, float), validation.scores.shape
    log_class_weights = np.zeros(class_count) if log_class_weights is None else log_class_weights
    if not row_count:
        return 1.0, 0 * log_class_weights
    score_std = np.sqrt(scores.var(axis=1).mean()) or 1.0
    row_weights = weights[validation.rows] / weights[validation.rows].sum()
    soft_targets = np.full(scores.shape, 1 / (row_count + 2) / (class_count - 1))
    soft_targets[np.arange(row_count), targets[validation.rows]] = (row_count + 1) / (row_count + 2)

    def compute_loss(params: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness, shift = np.exp(params[0]), params[1]
        logits = sharpness * (scores / score_std + shift * log_class_weights)
        log_probabilities = scipy.special.log_softmax(logits + log_prior, axis=1)
        logit_gradient = row_weights[:, None] * (np.exp(log_probabilities) - soft_targets)
        shift_gradient = sharpness * logit_gradient.sum(axis=0) @ log_class_weights
        prior = 10 * shift / row_count  # regularizes the offsets of a small validation set
        value = shift * prior / 2 - row_weights @ (soft_targets * log_probabilities).sum(axis=1)
        return value, np.array([np.vdot(logit_gradient, logits), shift_gradient + prior])

    bounds = [np.log(SHARPNESS_BOUNDS), (-1, 1)]
    optimum = scipy.optimize.minimize(compute_loss, np.zeros(2), jac=True, bounds=bounds).x
    return float(np.exp(optimum[0]) / score_std), optimum[1] * score_std * log_class_weights


def apply_softmax(
    scores: Float[AnyArray, "n c"],
    sharpness: ArrayLike,
    novelty: Float[AnyArray, " n"],
    log_prior: Float[AnyArray, " c"] | None = None,
) -> Float[AnyArray, "n c"]:
    """Return `softmax(sharpness * scores / T + log_prior)`, with T increasing in `novelty`."""
    xp = get_array_module(scores, sharpness, novelty, log_prior)
    temperature = xp.square(xp.square(xp.clip(novelty, 1, MAX_NOVELTY)))[:, None]
    logits = (scores - scores.max(axis=1, keepdims=True)) * (sharpness / temperature)
    return compute_softmax(logits if log_prior is None else logits + log_prior[None])


def compute_softmax(logits: Float[AnyArray, "n c"]) -> Any:
    """Return the softmax of each row of `logits`, with NumPy unless they are traced."""
    odds = get_array_module(logits).exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def compute_calibration_error(confidence: Float[np.ndarray, " m"], is_correct: np.ndarray) -> float:
    """Return the expected calibration error over ten equal-width bins of `confidence`.

    >>> round(compute_calibration_error(np.full(10, 0.95), np.arange(10) < 8), 2)
    0.15
    """
    bins = np.minimum(10 * confidence, 9).astype(int)
    return float(np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(is_correct))
