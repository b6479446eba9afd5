"""Select by cross-validation whether a table's learned codes are added to its columns."""

from dataclasses import replace
from typing import Any

import numpy as np

from sufl_jax.classifiers.prediction import predict
from sufl_jax.classifiers.svm import fit_svm
from sufl_jax.core.binding import bind
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.sharding import broadcast_decision
from sufl_jax.core.splits import assign_folds, sample_stratified
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.custom import Custom, identity
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.extractors.layer import get_layers
from sufl_jax.inputs.training_rows import TrainingRows
from sufl_jax.recipes.model_selection import Selection
from sufl_jax.runtime import memory

FOLD_COUNT, MAX_ROW_COUNT = 4, 4000
Z_THRESHOLD = 2.0  # in standard errors


def select_table_features(
    extractor: Extractor, training: TrainingRows, progress: Progress
) -> Selection:
    """Select an extractor of the raw columns, with or without the codes of `extractor`.

    The codes are included if they significantly improve cross-validated accuracy on `training`.
    """
    layer, targets, groups = get_layers(extractor)[0], np.asarray(training.targets), training.groups
    indices = sample_stratified(targets, MAX_ROW_COUNT, 2 * FOLD_COUNT)
    subset, targets = memory.take_rows(np.asarray(training.samples), indices), targets[indices]
    groups = None if groups is None else groups[indices]
    with_codes = replace(layer, with_columns=True)
    candidates: list[Extractor] = [Custom(bind(identity), layer.inputs), with_codes]
    features = [
        extract_in_batches(each, subset, None, ignore_progress, on_host=True) for each in candidates
    ]
    fold, correct = assign_folds(targets, FOLD_COUNT, 0, groups), np.zeros((2, len(targets)))
    penalties: list[Any] = [None, None]  # each candidate's C, selected in the first fold
    for index in range(FOLD_COUNT):
        progress("trying learned features", index, FOLD_COUNT)
        is_validation = fold == index
        if not is_validation.any() or len(np.unique(targets[~is_validation])) < 2:
            continue
        for position, (candidate, rows) in enumerate(zip(candidates, features, strict=True)):
            svm = fit_svm(
                rows,
                targets,
                C=penalties[position],
                class_weight="balanced",
                sample_weight=~is_validation,  # the same shape in every fold compiles once
                groups=groups,
                emphasis=candidate.compute_feature_weights(rows.shape[1]),
                tolerance=1e-3,
            )
            penalties[position] = svm.C
            correct[position, is_validation] = (predict(svm, rows) == targets)[is_validation]
    gains = (correct[1] - correct[0]) / np.bincount(targets)[targets]
    is_significant = broadcast_decision(gains.sum() > Z_THRESHOLD * np.linalg.norm(gains))
    return Selection(candidates[is_significant])
