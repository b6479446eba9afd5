"""Evaluation of a method on a test set, or by cross-validation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int, Shaped
from numpy.typing import ArrayLike

from sufl_jax.core import validation
from sufl_jax.core.binding import forwards_options
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.data.dataset import Dataset, get_sample_names
from sufl_jax.data.duplicates import find_duplicates, merge_groups
from sufl_jax.data.sources import load
from sufl_jax.data.tables.columns import drop_non_features
from sufl_jax.evaluation.outcome import Outcome
from sufl_jax.pipeline.fit import fit_dataset
from sufl_jax.pipeline.model import Answers, Model
from sufl_jax.pipeline.options import get_declared_kind, requires_high_resolution
from sufl_jax.pipeline.stages import check_same_shape
from sufl_jax.pipeline.transfer import get_target_format
from sufl_jax.runtime import memory

Source = Dataset | str | Path


@set_summary_repr
class Evaluation(NamedTuple):
    """A model fitted on a training set, with its predicted labels and accuracy on the test set."""

    model: Model
    predictions: Shaped[np.ndarray, " m"]
    accuracy: float


@forwards_options
def evaluate(
    key: Array, data: Source, *, progress: Progress = ignore_progress, **options: Any
) -> Evaluation:
    """Run `fit_model` on the training set of ``data``, and score the model on the test set.

    Args:
        key: The random key for the fit.
        data: A `Dataset`, or a name or path, which is read as ``sufl run`` reads it.
        progress: Called as ``progress(stage, done, total)``.
        options: Passed to `fit_model`.

    Returns:
        An `Evaluation` with the model, the predicted test labels ``[m]`` and the accuracy.

    Raises:
        ValueError: The test set is invalid, shares a group with the training set, or has no
            label in common with it.
    """
    model, outcome = fit_and_score_model(
        key, load_source(data, options, split=True), progress, options
    )
    return Evaluation(model, outcome.answers.labels, outcome.accuracy.value)


@forwards_options
def cross_validate(
    key: Array,
    data: Source,
    *,
    folds: int = 5,
    seed: int = 0,
    groups: ArrayLike | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Outcome:
    """Cross-validate `fit_model` on the training set of `data`; see `evaluate` for `options`.

    Args:
        folds: The number of folds; see `Dataset.folds`.
        seed: The seed of the fold assignment.
        groups: The group of each sample, or a name in the source as for ``--groups``.

    Returns:
        An `Outcome` with the out-of-fold prediction for each training sample.

    Raises:
        ValueError: There are too few samples or groups for ``folds``.
    """
    if isinstance(groups, str) and not isinstance(data, Dataset):
        data = load_source(data, options, split=False, groups=groups)
    else:
        data = load_source(data, options, split=False)
        if groups is not None:
            group_labels = validation.check_labels(groups, len(data.x_train), "groups")
            data = data._replace(train_groups=group_labels, train_starts=None)
    return run_cross_validation(key, data, folds, seed, progress, options)[1]


def run_cross_validation(
    key: Array,
    data: Dataset,
    fold_count: int,
    seed: int,
    progress: Progress,
    options: dict[str, Any],
) -> tuple[Model, Outcome]:
    """Return the last of `fold_count` models, and the `Outcome` in the sample order of `data`."""
    names = get_sample_names(data.train_names, len(data.x_train))
    weights = options.get("sample_weight")
    data = data._replace(train_names=np.arange(len(names))).in_stretches(fold_count)
    classes, order, results = np.unique(data.y_train), [], []
    untrained: set[str] = set()
    for done, fold in enumerate(data.folds(fold_count, seed)):
        progress("folds", done, fold_count)
        if weights is not None:
            options = options | {"sample_weight": np.asarray(weights)[fold.train_names]}
        model = fit_dataset(key, fold, progress, options)
        labels, fold_probabilities, novelty = model.answers(fold.x_test, progress=progress)
        probabilities = np.zeros((len(labels), len(classes)), np.float32)  # a class may be absent
        probabilities[:, np.searchsorted(classes, model.classes)] = fold_probabilities
        untrained.update(_find_missing_classes(fold.y_test, fold.y_train))
        results.append((labels, probabilities, novelty))
        order.append(get_sample_names(fold.test_names, len(labels)))
    inverse = np.argsort(np.concatenate(order))
    answers = Answers(*(np.concatenate(field)[inverse] for field in zip(*results, strict=True)))
    names = names[data.train_names]
    groups = _merge_named_groups(find_duplicates(data.x_train), data.train_groups)
    true, missing = np.asarray(data.y_train), tuple(sorted(untrained))
    return model, Outcome(true, answers, names, groups, untrained_classes=missing, classes=classes)


def fit_and_score_model(
    key: Array, data: Dataset, progress: Progress, options: dict[str, Any]
) -> tuple[Model, Outcome]:
    """Return a model fitted on the training set of `data`, and its `Outcome` on the test set."""
    check_test_set(data)
    model = fit_dataset(key, data, progress, options)
    answers = model.answers(data.x_test, progress=progress)
    names = get_sample_names(data.test_names, len(data.x_test))
    train_ids, test_ids = np.split(find_duplicates(data.x_train, data.x_test), [len(data.x_train)])
    return model, Outcome(
        np.asarray(data.y_test),
        answers,
        names,
        _merge_named_groups(test_ids, data.test_groups),
        unscored_classes=_find_missing_classes(data.y_train, data.y_test),
        untrained_classes=_find_missing_classes(data.y_test, data.y_train),
        duplicates=np.isin(test_ids, train_ids),
        classes=model.classes,
    )


def _find_missing_classes(labels: ArrayLike, other_labels: ArrayLike) -> tuple[str, ...]:
    present = set(np.asarray(other_labels).tolist())
    return tuple(str(label) for label in np.unique(labels) if label not in present)


def _merge_named_groups(ids: Int[np.ndarray, " m"], groups: np.ndarray | None) -> np.ndarray | None:
    """Merge the `groups` that share duplicate `ids`, keeping the first group's name."""
    merged = merge_groups(ids, groups)
    if groups is None or merged is None:
        return merged
    _, first, inverse, _ = np.unique_all(merged)
    return np.asarray(groups)[first[inverse]]


def check_test_set(data: Dataset) -> None:
    """Raise ValueError for invalid test data, disjoint labels or shared groups in `data`."""
    samples = validation.check_real(data.x_test, "the test samples")
    memory.check_finite(samples, "the test samples")
    check_same_shape(data.x_train, samples, "test")
    validation.check_labels(data.y_test, len(samples), "test labels")
    if not set(np.asarray(data.y_test).tolist()) & set(np.asarray(data.y_train).tolist()):
        raise ValueError(
            "no test label occurs among the training labels: "
            f"y_test has {np.unique(np.asarray(data.y_test).astype(str))[:5].tolist()}, "
            f"y_train has {np.unique(np.asarray(data.y_train).astype(str))[:5].tolist()} "
            "(first 5 classes)"
        )
    if data.train_groups is not None and data.test_groups is not None:
        train, test = (np.asarray(g).astype(str) for g in (data.train_groups, data.test_groups))
        if len(shared := np.intersect1d(train, test)):
            raise ValueError(
                f"the group {str(shared[0])!r} is in both the training and the test set; "
                "move it to one split, or rename it if these are two distinct groups"
            )


def load_source(data: Source, options: Mapping[str, Any], **reader_options: Any) -> Dataset:
    """Load `data` as the CLI does, given `reader_options` and the `options` of `fit_model`."""
    target = get_target_format(options.get("recipe"))
    if isinstance(data, Dataset):
        if target:  # the extractor drops the columns that its own fit dropped
            return data
        kind = get_declared_kind(options) or data.kind
        filtered = drop_non_features(data._replace(kind=kind), options.get("keep", ()))
        return filtered._replace(kind=data.kind)
    reader_options |= {"keep": options["keep"]} if options.get("keep") else {}
    reader_options.setdefault("detailed", requires_high_resolution(options))
    return load(data, target=target, **reader_options)
