"""A fitted model: an extractor, a classifier and a novelty detector."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float, Shaped

from sufl_jax.classifiers.novelty import NoveltyDetector
from sufl_jax.classifiers.prediction import (
    compute_novelty,
    compute_probabilities,
    decision_function,
    decode_labels,
)
from sufl_jax.classifiers.predictors import FittedClassifier
from sufl_jax.core.binding import STATIC
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.data.samples import Paths, is_path_input
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import iterate_features
from sufl_jax.inputs.preparation import read_model_input
from sufl_jax.pipeline.timeline import (
    Timeline,
    compute_timelines,
    is_recording_input,
    iterate_recordings,
)
from sufl_jax.runtime import memory

REFIT_MESSAGE = (
    "this model was saved before version 0.3.0, or was not fitted by fit_model outside jit, so it "
    "predicts labels only; refit it for probabilities and novelty"
)
Samples = Shaped[AnyArray, "n ..."] | Paths


@set_summary_repr
class Answers(NamedTuple):
    """The `labels` `[n]`, class `probabilities` `[n, c]` and `novelty` `[n]` of n samples."""

    labels: Shaped[np.ndarray, " n"]
    probabilities: Float[AnyArray, "n c"]
    novelty: Float[AnyArray, " n"]

    def get_confidence(self, classes: np.ndarray | None) -> Float[np.ndarray, " n"]:
        """Return each label's probability, or the row maximum if `classes` (sorted) is None."""
        probabilities = np.asarray(self.probabilities)
        if classes is None:
            return probabilities.max(axis=1)
        return probabilities[np.arange(len(self.labels)), np.searchsorted(classes, self.labels)]


def aggregate_timelines(results: list[Timeline]) -> Answers:
    """Return the label, mean probabilities and median novelty of each timeline in `results`."""
    probabilities = np.stack([each.probabilities.mean(axis=0) for each in results])
    novelty = np.array([np.median(each.novelty) for each in results])
    return Answers(np.array([each.verdict for each in results]), probabilities, novelty)


@set_summary_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """An `extractor`, a classifier (`svm`, of any type) and a novelty detector (`neighbours`).

    The methods accept an array, a DataFrame, a path (read as by `sufl predict`) or a list of image
    paths. For recordings, or signals of another length, they aggregate each `timeline`. They raise
    ValueError if the samples do not match the training samples. A model that was fitted without
    labels has `svm=None`, and supports only `novelty` and `timeline`.
    `columns` and `label` name a table's columns; `recipe` names the recipe that was fitted.
    """

    extractor: Extractor
    svm: FittedClassifier | None
    columns: tuple[str, ...] = field(default=(), metadata=STATIC)
    neighbours: NoveltyDetector | None = None
    recipe: str | None = field(default=None, metadata=STATIC)
    label: str | None = field(default=None, metadata=STATIC)

    @property
    def classes(self) -> np.ndarray:
        return np.array(self.svm.classes if self.svm else ())

    @property
    def decision_weights(self) -> Float[np.ndarray, " c"]:
        """The per-class weights `[c]`; the label is `argmax(probabilities * decision_weights)`.

        Weights differ from 1 only for `auto` with imbalanced classes, where they favor rare labels.
        """
        log_prior = self._get_classifier().log_prior
        log_prior = np.zeros(len(self.classes)) if log_prior is None else log_prior
        return np.exp(-np.asarray(log_prior, float))

    @property
    def is_calibrated(self) -> bool:
        return not (self.svm is None or self.svm.sharpness is None or self.neighbours is None)

    def describe_settings(self) -> dict[str, str]:
        """Return the recipe and the selected hyperparameters as text."""
        description, inputs = {"recipe": self.recipe} if self.recipe else {}, self.extractor.inputs
        if windowing := inputs.recordings:
            spacing = "one for each recording" if windowing.clip else f"one every {windowing.hop:,}"
            description["windows"] = f"{inputs.shape[0]:,} steps, {spacing}"
            description["rate"] = f"{windowing.rate:g} a second" if windowing.rate else "not stated"
        return (
            description
            | self.extractor.describe_settings()
            | (self.svm.describe_settings() if self.svm else {})
        )

    def predict(
        self, samples: Samples, *, progress: Progress = ignore_progress
    ) -> Shaped[np.ndarray, " n"]:
        """Return the predicted labels `[n]` of `samples`."""
        svm = self._get_classifier()
        if is_recording_input(self.extractor.inputs, samples):
            return self.answers(samples, progress=progress).labels
        scores = self._map_features(partial(decision_function, svm), samples, progress)
        return decode_labels(svm, scores)

    def predict_proba(self, samples: Samples) -> Float[AnyArray, "n c"]:
        """Return the class probabilities `[n, c]` of `samples`; novelty raises their entropy."""
        self._get_classifier()
        return self._compute_predictions(samples, with_labels=False).probabilities

    def novelty(
        self, samples: Samples, *, progress: Progress = ignore_progress
    ) -> Float[AnyArray, " n"]:
        """Return the novelty scores `[n]` of `samples`; 5% of validation samples exceed 1."""
        return self._compute_predictions(samples, progress, True, with_labels=False).novelty

    def answers(self, samples: Samples, *, progress: Progress = ignore_progress) -> Answers:
        """Return the labels, probabilities and novelty of `samples` from one feature extraction."""
        self._get_classifier()
        return self._compute_predictions(samples, progress)

    def timeline(self, recording: Samples, *, rate: float | None = None) -> Timeline:
        """Return the `Timeline` of `recording`: a file, or an array or memory map `[T, C]`.

        `rate` is the sampling rate in Hz of an array (by default the model's), or of a file
        without sampling rate metadata.
        """
        source = recording if is_path_input(recording) else [recording]
        results = self.timelines(iterate_recordings(self.extractor.inputs, source, rate))
        if len(results) != 1:
            raise ValueError(f"{recording} contains {len(results)} recordings; expected one")
        return results[0]

    def timelines(
        self, recordings: Iterable[tuple[str, np.ndarray]], progress: Progress = ignore_progress
    ) -> list[Timeline]:
        """Return a `Timeline` per `(name, array [T, C])` in `recordings`, at the model's rate."""
        if len((inputs := self.extractor.inputs).shape) != 2:
            raise ValueError(f"a timeline requires a model of signals, not of kind {inputs.kind!r}")
        # A constant or saturated sensor must score as novel, not fail range validation.
        predict = partial(self._compute_predictions, progress=progress, any_scale=True)
        weights = self.decision_weights if self.svm else np.zeros(0)
        return compute_timelines(predict, self.classes, weights, inputs, recordings)

    def _compute_predictions(
        self,
        samples: Samples,
        progress: Progress = ignore_progress,
        any_scale: bool = False,
        with_labels: bool = True,
    ) -> Answers:
        if is_recording_input(self.extractor.inputs, samples):
            recordings = iterate_recordings(self.extractor.inputs, samples, None)
            return aggregate_timelines(self.timelines(recordings, progress))
        if self.svm is None and (only_detector := self.neighbours):

            def compute_checked_novelty(rows: AnyArray) -> AnyArray:
                memory.check_finite(rows, "the features")
                return compute_novelty(only_detector, rows)

            novelty = self._map_features(compute_checked_novelty, samples, progress, any_scale)
            return Answers(np.zeros(len(novelty), str), np.zeros((len(novelty), 0)), novelty)
        svm, detector = self._get_classifier(), self.neighbours
        if detector is None or svm.sharpness is None:
            raise ValueError(REFIT_MESSAGE)

        def compute_scores_and_novelty(rows: AnyArray) -> AnyArray:
            columns = decision_function(svm, rows), compute_novelty(detector, rows)
            return get_array_module(columns).column_stack(columns)

        results = self._map_features(compute_scores_and_novelty, samples, progress, any_scale)
        scores, novelty = results[:, :-1], results[:, -1]
        labels = decode_labels(svm, scores) if with_labels else np.zeros(0)  # text cannot be traced
        return Answers(labels, compute_probabilities(svm, scores, novelty), novelty)

    def _get_classifier(self) -> FittedClassifier:
        if self.svm is None:
            remedy = "use novelty" if self.neighbours else "refit it without labels for novelty"
            raise ValueError(
                f"the model has no classifier (svm=None); pass labels to fit_model, or {remedy}"
            )
        return self.svm

    def _map_features(
        self,
        function: Callable[[AnyArray], AnyArray],
        samples: Any,
        progress: Progress,
        any_scale: bool = False,
    ) -> AnyArray:
        rows, outputs = read_model_input(self.extractor.inputs, samples, self.columns), []
        width = self.svm.width if self.svm else len(cast(Any, self.neighbours).sketch.center)
        for features in iterate_features(self.extractor, rows, width, any_scale):
            outputs.append(function(features))
            progress("predicting", sum(map(len, outputs)), len(rows))
        return get_array_module(outputs).concatenate(outputs)
