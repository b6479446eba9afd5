"""Fit and calibrate a classifier and a novelty detector on an extractor's features."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Shaped

from sufl_jax.classifiers.calibration import ValidationScores, fit_softmax
from sufl_jax.classifiers.defaults import CURRENT_CALL, ClassifierCall
from sufl_jax.classifiers.novelty import (
    MIN_CENTROID_SIZE,
    FeatureScaling,
    NoveltyDetector,
    fit_novelty_detector,
    select_novelty_rows,
)
from sufl_jax.classifiers.prediction import decision_function
from sufl_jax.classifiers.predictors import (
    Classifier,
    CustomClassifier,
    FittedClassifier,
    LinearClassifier,
)
from sufl_jax.classifiers.weights import ClassWeight
from sufl_jax.core.binding import has_parameter
from sufl_jax.core.progress import Progress, ignore_progress, set_context
from sufl_jax.core.sharding import broadcast_tree
from sufl_jax.core.splits import make_validation_mask
from sufl_jax.core.validation import AnyArray, check_sample_weight, is_traced, is_tracing
from sufl_jax.data.duplicates import hash_samples
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import extract_in_batches, extract_reference_features
from sufl_jax.extractors.label_free import fit_feature_scaling
from sufl_jax.inputs.training_rows import TrainingRows, select_rows
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.registry import resolve_classifier
from sufl_jax.runtime import memory


def is_linear(classifier: Classifier) -> bool:
    """Return whether `classifier` is or wraps a built-in linear classifier, by a 4-row fit."""
    if (declared := resolve_classifier(classifier).is_linear) is not None:
        return declared
    call = ClassifierCall(np.eye(4, dtype=np.float32), {})
    with suppress(Exception), set_context(CURRENT_CALL, call):  # the real call reports any error
        classifier(call.features, np.arange(4) % 2)
    return any(isinstance(result, LinearClassifier) for result in call.results)


def fit_classifier(
    classifier: Classifier,
    extractor: Extractor,
    features: Shaped[AnyArray, "m F"],
    rows: TrainingRows,
    classes: np.ndarray,
    *,
    class_weight: ClassWeight = None,
    progress: Progress = ignore_progress,
) -> FittedClassifier:
    """Fit `classifier` to the `features` of `rows` and, unless traced, calibrate it.

    `class_weight` and the extractor's advice are defaults for the built-in classifiers. The SVM
    needs only this process's shard of `features`.
    """
    advice, calibrate = extractor.advice, not is_tracing()
    defaults = advice.classifier_options | {
        "emphasis": extractor.compute_feature_weights(features.shape[1]),
        "own_share": len(features) < len(rows.targets),
        "class_weight": class_weight,
        "calibrate": calibrate,
        "progress": progress,
    }

    def fit_rows(features: AnyArray, rows: TrainingRows) -> FittedClassifier:
        options = defaults | {"groups": rows.groups, "sample_weight": rows.sample_weight}
        call = ClassifierCall(features, options, advice.dtype)
        with set_context(CURRENT_CALL, call):
            return _call_classifier(classifier, call, rows, classes)

    fitted = fit_rows(features, rows)
    if not calibrate or fitted.sharpness is not None or resolve_classifier(classifier).calibrates:
        return fitted
    targets, scores = np.asarray(rows.targets), np.zeros((0, len(classes)))
    if (is_validation := make_validation_mask(targets, 0, rows.groups)).any():
        trial_fit = fit_rows(select_rows(features, ~is_validation), rows.select(~is_validation))
        scores = np.asarray(decision_function(trial_fit, select_rows(features, is_validation)))
    weights = np.asarray(check_sample_weight(rows.sample_weight, len(targets)))
    validation_scores = ValidationScores(np.flatnonzero(is_validation), scores)
    sharpness, _ = fit_softmax(validation_scores, targets, weights)
    return replace(cast(Any, fitted), sharpness=sharpness)


def _call_classifier(
    classifier: Classifier, call: ClassifierCall, rows: TrainingRows, classes: np.ndarray
) -> FittedClassifier:
    features, labels, weights = call.features, rows.targets, rows.sample_weight
    if resolve_classifier(classifier).calibrates and not is_traced(labels):
        labels = classes[np.asarray(labels)]  # `class_weight` may refer to class names
    takes_weights = weights is not None and has_parameter(classifier, "sample_weight")
    fitted = classifier(features, labels, **{"sample_weight": weights} if takes_weights else {})
    if not (weights is None or takes_weights or call.results) and np.ptp(np.asarray(weights)):
        raise ValueError(f"the classifier {classifier!r} has no option sample_weight")
    if isinstance(fitted, FittedClassifier):
        return replace(cast(Any, fitted), classes=tuple(classes))
    if not callable(fitted):
        raise ValueError(f"a classifier must return a function of features, not {type(fitted)}")
    if len(classes) == 2 and not is_tracing():
        outputs = np.asarray(fitted(features[:: len(features) // 2000 + 1]))
        if outputs.ndim == 1 and outputs.min() >= 0:  # probabilities, not signed margins
            raise ValueError(
                "a predictor must return class scores [n, 2] or signed margins [n], "
                f"got nonnegative values of shape {outputs.shape}"
            )
    return CustomClassifier(fitted, tuple(classes), features.shape[1])


def fit_novelty(
    fitted: FittedClassifier | None,
    extractor: Extractor,
    rows: TrainingRows,
    features: Float[AnyArray, "m F"] | None,
    progress: Progress = ignore_progress,
) -> NoveltyDetector | None:
    """Fit the novelty detector to the `rows` of nonzero weight, with the scaling of `fitted`.

    `features` starts with the features of `rows`; if it is None, they are extracted. Without a
    classifier, fewer than `MIN_CENTROID_SIZE` distinct samples give a warning and None.
    """
    targets = np.asarray(rows.targets)
    nonzero = np.flatnonzero(check_sample_weight(rows.sample_weight, len(targets)))
    selected = indices = nonzero[select_novelty_rows(targets[nonzero])]
    if features is None:
        samples = memory.take_rows(rows.samples, selected)
        if fitted is None and len(np.unique(hash_samples(samples))) < MIN_CENTROID_SIZE:
            message = (
                f"novelty requires {MIN_CENTROID_SIZE} distinct samples; fitting features only"
            )
            warnings.warn(message, stacklevel=2)
            return None
        features = extract_in_batches(extractor, samples, None, progress)
        indices = np.arange(len(selected))
    groups = selected if rows.groups is None else rows.groups[selected]
    references = extract_reference_features(extractor, rows.samples.dtype)
    scaling: Any = fitted or FeatureScaling(
        InputScaling(), fit_feature_scaling(extractor, features)
    )
    return broadcast_tree(
        fit_novelty_detector(scaling, features, indices, targets[selected], groups, references)
    )
