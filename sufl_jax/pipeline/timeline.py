"""Predictions for recordings of any length, per window and per recording."""

from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.validation import AnyArray, is_tracing, normalize_column_name
from sufl_jax.data.samples import is_path_input
from sufl_jax.data.signals.recording import MIN_LENGTH
from sufl_jax.data.signals.windows import take_windows
from sufl_jax.data.tables.columns import is_data_frame
from sufl_jax.inputs.preparation import check_time_axis
from sufl_jax.inputs.recordings import (
    get_windowing,
    is_recording_path,
    read_model_recording,
    read_model_recordings,
)
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.runtime import memory


@set_summary_repr
class Timeline(NamedTuple):
    """The start index, label, class probabilities and novelty of the m windows of a recording.

    `verdict` is the class with the highest mean probability under `Model.decision_weights`.
    `rate` is the model's sampling rate in Hz, or None if it is unknown. For a model without a
    classifier, the labels are empty strings, c is 0, and `verdict` is None.
    """

    name: str
    starts: Int[np.ndarray, " m"]
    labels: Shaped[np.ndarray, " m"]
    probabilities: Float[np.ndarray, "m c"]
    novelty: Float[np.ndarray, " m"]
    verdict: object
    rate: float | None


def is_recording_input(inputs: InputSpec, samples: Any) -> bool:
    if len(inputs.shape) != 2 or is_tracing():
        return False
    if is_path_input(samples):
        return not isinstance(samples, str | PathLike) or is_recording_path(
            Path(samples).expanduser(), inputs.shape, inputs.recordings
        )
    if is_data_frame(samples) and (inputs.columns or _is_one_recording(inputs, samples)):
        return not inputs.columns
    rows = samples if isinstance(samples, list | tuple) else np.asarray(samples)[:1]
    return any(is_data_frame(row) or (np.ndim(row) and len(row) != inputs.shape[0]) for row in rows)


def _is_one_recording(inputs: InputSpec, frame: Any) -> bool:
    """Return whether the rows of `frame` are time steps, not single-channel series."""
    names = {normalize_column_name(str(name)) for name in frame.columns}
    channels = get_windowing(inputs).columns
    has_channel = any(normalize_column_name(n) in names for n in channels if not n.isdigit())
    return inputs.shape[1] > 1 or has_channel or len(names) < MIN_LENGTH


def iterate_recordings(
    inputs: InputSpec, recordings: Any, rate: float | None
) -> Iterator[tuple[str, np.ndarray]]:
    if is_path_input(recordings):
        paths = [recordings] if isinstance(recordings, str | PathLike) else recordings
        paths = [Path(path).expanduser() for path in paths]
        yield from (each[:2] for each in read_model_recordings(paths, inputs, rate=rate))
        return
    if not isinstance(recordings, list | tuple):
        is_single = is_data_frame(recordings) and _is_one_recording(inputs, recordings)
        recordings = [recordings] if is_single else np.asarray(recordings)
    for number, source in enumerate(recordings, 1):
        if not is_data_frame(source):
            check_time_axis(np.asarray(source)[None], min_length=MIN_LENGTH)
        name = f"recording {number}"
        yield name, read_model_recording(inputs, source, name, rate)


def compute_timelines(
    predict: Callable[[np.ndarray], tuple[AnyArray, ...]],
    classes: np.ndarray,
    decision_weights: Float[np.ndarray, " c"],
    inputs: InputSpec,
    recordings: Iterable[tuple[str, Shaped[np.ndarray, "T C"]]],
) -> list[Timeline]:
    """Return a `Timeline` for each of `recordings`, calling `predict` on bounded-size batches."""
    (window, channels), windowing = inputs.shape, get_windowing(inputs)
    size = max(1, memory.CHUNK_BYTES // (8 * window * channels))
    window_starts: list[tuple[str, np.ndarray]] = []

    def iterate_batches() -> Iterator[np.ndarray]:
        pending: list[np.ndarray] = []
        for name, values in recordings:
            if values.shape[1] != channels:
                raise ValueError(
                    f"the model was fitted on {channels} channels, but {name} has {values.shape[1]}"
                )
            window_starts.append((name, starts := windowing.compute_starts(values, window)))
            for offset in range(0, len(starts), size):
                padded = windowing.pad_to_window(values, window)
                pending.append(take_windows(padded, starts[offset : offset + size], window))
                if sum(map(len, pending)) >= size:
                    yield np.concatenate(pending)
                    pending = []
        if pending:
            yield np.concatenate(pending)

    def select_label(probabilities: Float[np.ndarray, "m c"]) -> object:
        if not len(classes):
            return None
        weighted = probabilities * decision_weights
        return classes[(weighted / weighted.sum(axis=1, keepdims=True)).mean(axis=0).argmax()]

    results = [predict(batch.astype(np.result_type(batch, "f"))) for batch in iterate_batches()]
    ends = np.cumsum([len(starts) for _, starts in window_starts])[:-1]
    columns = (np.split(np.concatenate(arrays), ends) for arrays in zip(*results, strict=True))
    return [
        Timeline(name, starts, labels, p, novelty, select_label(p), windowing.rate)
        for (name, starts), labels, p, novelty in zip(window_starts, *columns, strict=True)
    ]
