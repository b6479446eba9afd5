"""Predictions paired with true labels, and their scores with 95% confidence intervals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from sufl_jax.classifiers.calibration import compute_calibration_error
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.data.dataset import SEGMENT_MARKER
from sufl_jax.pipeline.model import Answers

Z_95 = 1.959964


class Proportion(NamedTuple):
    """A proportion `value` for sample size `samples`, and its 95% interval [`low`, `high`]."""

    value: float
    low: float
    high: float
    samples: int

    def __str__(self) -> str:
        return f"{self.value:.2%} ({self.low:.1%} to {self.high:.1%})"


def estimate_proportion(
    is_correct: Bool[np.ndarray, " m"], groups: np.ndarray | None = None
) -> Proportion:
    """Return the mean of `is_correct` with its Wilson interval.

    Correlation within `groups` reduces the effective sample size.

    >>> print(estimate_proportion(np.arange(100) < 90))
    90.00% (82.6% to 94.5%)
    """
    value, count = float(is_correct.mean()), float(len(is_correct))
    if groups is not None:
        sums = np.bincount(np.unique(groups, return_inverse=True)[1], is_correct - value)
        variance = sums @ sums / count**2 * len(sums) / max(1, len(sums) - 1)
        # With zero variance there is no evidence of independence, so each group counts once.
        effective_count = value * (1 - value) / variance if variance > 1e-18 else 0
        count = min(count, max(effective_count, len(sums)))
    center = (count * value + Z_95**2 / 2) / (count + Z_95**2)
    margin = Z_95 * (count * value * (1 - value) + Z_95**2 / 4) ** 0.5 / (count + Z_95**2)
    return Proportion(value, max(0.0, center - margin), min(1.0, center + margin), len(is_correct))


@set_summary_repr
@dataclass(frozen=True)
class Outcome:
    """Predictions for ``m`` labeled samples, and their scores.

    ``accuracy`` and ``balanced_accuracy`` have a ``value`` and the bounds ``low`` and ``high`` of a
    95% confidence interval; ``recalls`` has these fields per class. ``calibration_error`` is the
    expected calibration error of the predicted label's probability.

    Args:
        true: The true labels, ``[m]``.
        answers: The predicted labels, probabilities and novelty scores.
        names: The sample names, ``[m]``.
        groups: The group of each sample, ``[m]``, or None for independent samples.
        unscored_classes: Classes with training samples but no test sample.
        untrained_classes: Classes in a test set that are absent from its training set.
        duplicates: A mask of the samples that duplicate a training sample, ``[m]``.
        classes: The class of each column of the probabilities.
    """

    true: Shaped[np.ndarray, " m"]
    answers: Answers
    names: Shaped[np.ndarray, " m"]
    groups: Shaped[np.ndarray, " m"] | None = None
    unscored_classes: tuple[str, ...] = ()
    untrained_classes: tuple[str, ...] = ()
    duplicates: Bool[np.ndarray, " m"] | None = None
    classes: np.ndarray | None = None

    @property
    def is_correct(self) -> Bool[np.ndarray, " m"]:
        return self.answers.labels == self.true

    @property
    def confidence(self) -> np.ndarray:
        return self.answers.get_confidence(self.classes)

    @property
    def accuracy(self) -> Proportion:
        return estimate_proportion(self.is_correct, self.groups)

    @property
    def duplicate_count(self) -> int:
        return 0 if self.duplicates is None else int(self.duplicates.sum())

    @property
    def accuracy_without_duplicates(self) -> Proportion | None:
        """The accuracy on the samples not in `duplicates`, or None if all are duplicates."""
        mask = np.ones(len(self.true), bool) if self.duplicates is None else ~self.duplicates
        groups = None if self.groups is None else self.groups[mask]
        return estimate_proportion(self.is_correct[mask], groups) if mask.any() else None

    @property
    def recalls(self) -> dict[str, Proportion]:
        classes, targets, sizes = np.unique(self.true, return_inverse=True, return_counts=True)
        members = np.split(np.argsort(targets), np.cumsum(sizes)[:-1])
        is_correct, groups = self.is_correct, self.groups
        return {
            str(name): estimate_proportion(
                is_correct[rows], None if groups is None else groups[rows]
            )
            for name, rows in zip(classes, members, strict=True)
        }

    @property
    def balanced_accuracy(self) -> Proportion:
        """The mean of `recalls`, with the per-class margins of error added in quadrature.

        If `groups` is set, the margin of error of `accuracy` is a lower bound.
        """
        values, lows, highs, _ = np.array(list(self.recalls.values())).T
        below, above = (np.linalg.norm(bounds - values) / len(values) for bounds in (lows, highs))
        if self.groups is not None:
            overall = self.accuracy
            below, above = (
                max(below, overall.value - overall.low),
                max(above, overall.high - overall.value),
            )
        mean = float(values.mean())
        low, high = max(0.0, mean - float(below)), min(1.0, mean + float(above))
        return Proportion(mean, low, high, len(self.true))

    @property
    def calibration_error(self) -> float:
        return compute_calibration_error(self.confidence, self.is_correct)

    @property
    def from_one_recording(self) -> list[str]:
        """The classes that were trained and scored on segments of a single recording."""
        groups = np.zeros(len(self.true), str) if self.groups is None else self.groups.astype(str)
        return np.unique(self.true[np.char.find(groups, SEGMENT_MARKER) >= 0]).astype(str).tolist()

    def confusion(self) -> tuple[np.ndarray, Int[np.ndarray, "c c"]]:
        """Return the ``c`` classes and the ``[c, c]`` counts, with true classes as rows."""
        classes = np.union1d(self.true, self.answers.labels)
        counts = np.zeros((len(classes),) * 2, int)
        np.add.at(counts, tuple(np.searchsorted(classes, [self.true, self.answers.labels])), 1)
        return classes, counts
