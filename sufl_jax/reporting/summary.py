"""The scores and hyperparameters that the commands print, as text and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sufl_jax.core.devices import get_all_devices
from sufl_jax.evaluation.outcome import Outcome
from sufl_jax.extractors.layer import get_layers
from sufl_jax.pipeline.model import Answers, Model

PREDICTION_COLUMNS = ("sample", "label", "probability", "novelty", "novel")
NOVELTY_COLUMNS = ("sample", "novelty", "novel")  # of a model without a classifier


def compute_metrics(model: Model, outcome: Outcome, train_samples: int) -> dict[str, Any]:
    """Return the scores in `outcome` and the settings of `model` as a dict for `metrics.json`."""
    accuracy, balanced, recalls = outcome.accuracy, outcome.balanced_accuracy, outcome.recalls
    deduplicated = outcome.accuracy_without_duplicates
    return {
        "test_accuracy": accuracy.value,
        "balanced_accuracy": balanced.value,
        "per_class": {name: recall.value for name, recall in recalls.items()},
        "intervals": {
            "test_accuracy": accuracy[1:3],
            "balanced_accuracy": balanced[1:3],
            "per_class": {name: recall[1:3] for name, recall in recalls.items()},
        },
        "calibration_error": outcome.calibration_error,
        "from_one_recording": outcome.from_one_recording,
        "unscored_classes": outcome.unscored_classes,
        "untrained_classes": outcome.untrained_classes,
        "test_duplicates": outcome.duplicate_count,
        "accuracy_without_duplicates": deduplicated and deduplicated.value,
        "recipe": model.recipe,
        "choices": model.describe_settings(),
        "devices": len(get_all_devices()),
        "train_samples": train_samples,
        "test_samples": accuracy.samples,
        "features": model.svm and model.svm.width,
        "C": getattr(model.svm, "C", None),
        "status": next((layer.status for layer in get_layers(model)), None),
    }


def format_outcome(outcome: Outcome) -> Iterator[str]:
    """Yield one line per score in `outcome`, with its confidence interval, then the warnings."""
    groups = "" if outcome.groups is None else f" in {len(set(outcome.groups)):,} groups"
    yield f"with 95% intervals for {len(outcome.true):,} samples{groups}:"
    yield f"  accuracy: {outcome.accuracy}"
    yield f"  balanced accuracy: {outcome.balanced_accuracy}"
    for name, recall in outcome.recalls.items():
        yield f"  recall of {escape_control_characters(name)}: {recall}, of {recall.samples:,}"
    yield from (f"  {escape_control_characters(caveat)}" for caveat in format_caveats(outcome))


def format_caveats(outcome: Outcome) -> Iterator[str]:
    """Yield warnings about the test split of `outcome`, for the text and HTML reports."""
    for caveat, classes in [
        ("split by time, so scored on one recording only", outcome.from_one_recording),
        ("not scored, since the test set has no sample of them", outcome.unscored_classes),
        ("scored by a model whose training set lacks them", outcome.untrained_classes),
    ]:
        if classes:
            yield f"{caveat}: {', '.join(classes)}"
    if count := outcome.duplicate_count:
        yield (
            f"test samples that duplicate a training sample: {count:,} of {len(outcome.true):,}; "
            f"accuracy without them: {outcome.accuracy_without_duplicates or 'undefined'}"
        )


def format_hyperparameters(model: Model) -> Iterator[str]:
    """Yield the recipe name of `model`, then one indented line per selected hyperparameter."""
    for name, value in model.describe_settings().items():
        yield f"{'' if name == 'recipe' else '  '}{name}: {value}"


def format_predictions(
    names: Sequence[object] | np.ndarray, answers: Answers, classes: np.ndarray
) -> Iterator[list[object]]:
    """Yield one row of `PREDICTION_COLUMNS` from `answers` for each sample in `names`.

    If `classes` is empty, the columns are `NOVELTY_COLUMNS`.
    """
    columns: list[Any] = [names]
    if len(classes):
        confidence = answers.get_confidence(classes).tolist()
        columns += [answers.labels, [round(probability, 4) for probability in confidence]]
    for *row, novelty in zip(*columns, np.asarray(answers.novelty).tolist(), strict=True):
        yield [*row, round(novelty, 4), "yes" if novelty > 1 else "no"]


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that `text` cannot inject newlines or terminal codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
