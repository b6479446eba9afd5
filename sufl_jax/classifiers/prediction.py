"""Scores and labels from a fitted classifier."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Shaped

from sufl_jax.classifiers.calibration import apply_softmax
from sufl_jax.classifiers.hinge import get_tile_size
from sufl_jax.classifiers.novelty import NoveltyDetector
from sufl_jax.classifiers.predictors import FittedClassifier
from sufl_jax.core import validation
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.inputs.range_validation import scale_inputs
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.runtime import memory
from sufl_jax.runtime.streaming import score_rows


def decision_function(
    svm: FittedClassifier, features: Shaped[AnyArray, "n F"]
) -> Float[AnyArray, "n c"]:
    """Return the score of each row of `features` for each of `svm.classes`.

    Args:
        svm: Any fitted classifier, such as the result of `fit_svm` or a model's `svm`.
        features: Finite values of shape `[n, F]`.

    Returns:
        Scores of shape `[n, classes]`.

    Raises:
        ValueError: If `svm` is not a classifier, or `features` is not finite or F != `svm.width`.
    """
    if not isinstance(svm, FittedClassifier):
        name = type(svm).__name__
        raise ValueError(f"svm must be a fitted classifier, got {name}; for a Model, use .predict")
    rows = validation.check_2d(features, "the features")
    if rows.shape[1] != svm.width:
        raise ValueError(f"the classifier expects {svm.width} features, got {rows.shape[1]}")
    memory.check_finite(rows, "the features")
    return svm.compute_scores(rows)


def predict(svm: FittedClassifier, features: Shaped[AnyArray, "n F"]) -> Shaped[np.ndarray, " n"]:
    """Return the label with the highest score for each row of `features`, of shape `[n]`.

    The result has the dtype of the training labels. Arguments and errors are those of
    `decision_function`.
    """
    return decode_labels(svm, decision_function(svm, features))


def decode_labels(
    svm: FittedClassifier, scores: Float[AnyArray, "n c"]
) -> Shaped[np.ndarray, " n"]:
    """Return the class with the highest score in each row of `scores`."""
    xp = get_array_module(scores)
    return xp.array(svm.classes)[xp.asarray(scores).argmax(axis=1)]


def compute_probabilities(
    svm: FittedClassifier,
    scores: Float[AnyArray, "n c"],
    novelty: Float[AnyArray, " n"] | None = None,
) -> Float[AnyArray, "n c"]:
    """Return calibrated probabilities for `scores`; `novelty` > 1 increases the temperature."""
    assert svm.sharpness is not None
    novelty = np.ones(1, np.float32) if novelty is None else novelty
    return apply_softmax(scores, svm.sharpness, novelty, svm.log_prior)


def compute_novelty(
    detector: NoveltyDetector, features: Shaped[AnyArray, "n F"]
) -> Float[AnyArray, " n"]:
    """Return the novelty of each row of `features`, which `decision_function` has validated."""
    rows = scale_inputs(detector.sketch.adjustment, features)
    unscaled = replace(detector, sketch=replace(detector.sketch, adjustment=InputScaling()))
    tile_size = max(32, get_tile_size(features.shape[1]))
    return score_rows(unscaled, rows, tile_size)
