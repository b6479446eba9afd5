"""Reading recordings for a fitted model: its channels, sampling rate and windows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sufl_jax.core.windowing import Windowing
from sufl_jax.data.images.image_directory import list_prediction_files
from sufl_jax.data.npz import read_npy
from sufl_jax.data.signals.recording import (
    TEXT_EXTENSIONS,
    downmix_sound,
    is_same_rate,
    read_recording,
    resample_recording,
)
from sufl_jax.data.signals.recording_datasets import check_rate, list_recording_files
from sufl_jax.data.signals.ucr import find_archive_files, is_archive_file, read_series
from sufl_jax.data.tables.columns import drop_columns
from sufl_jax.inputs.spec import InputSpec


def is_recording_path(path: Path, shape: tuple[int, ...], windowing: Windowing | None) -> bool:
    """Return whether a model with windows of `shape` reads `path` as recordings, not as rows."""
    suffix = path.suffix.lower()
    if path.is_dir() or is_archive_file(path) or suffix not in (".npz", ".npy", *TEXT_EXTENSIONS):
        return True
    if suffix == ".npy":
        dims = read_npy(path).shape
        return len(dims) == 1 or (len(dims) == 2 and shape[1] in dims and dims != (1, shape[0]))
    return suffix in TEXT_EXTENSIONS and windowing is not None


def get_windowing(inputs: InputSpec) -> Windowing:
    """Return `inputs.recordings` or, if it is None, a `Windowing` with one clip per sample."""
    return inputs.recordings or Windowing(hop=max(1, inputs.shape[0] // 2), clip=inputs.shape[0])


def read_model_recording(
    inputs: InputSpec, source: Any, name: object, rate: float | None = None, **options: Any
) -> np.ndarray:
    """Read `source` (a path, DataFrame or array) with the channels and rate in `inputs`."""
    windowing, channel_count = get_windowing(inputs), inputs.shape[1]
    defaults: Any = {key: getattr(windowing, key) for key in ("variable", "columns", "ignore")}
    # Earlier versions read every array that `variable` matches, even timestamps.
    defaults["keep"] = windowing.keep if windowing.has_parsed_rate else [windowing.variable or ""]
    recording = read_recording(source, name, **defaults | options)
    recording = downmix_sound(recording) if channel_count == 1 else recording
    values = drop_columns(recording.values, inputs.ignored_columns, channel_count)
    raw_rate, is_unparsed = recording.raw_rate, not (windowing.has_parsed_rate or rate)
    if is_unparsed and raw_rate and is_same_rate(raw_rate, windowing.rate or raw_rate):
        return values
    if not (isinstance(source, Path) or recording.rate_source):
        rate = rate or windowing.rate
    recording = recording._replace(values=values)
    return resample_recording(recording, windowing.rate, name, check_rate(rate))


def read_model_recordings(
    paths: Sequence[Path], inputs: InputSpec, folders_are_classes: bool = False, **options: Any
) -> Iterator[tuple[str, np.ndarray, str]]:
    """Yield the name, values and label (or `""`) of each recording in `paths`."""
    for path in paths:
        splits = find_archive_files(path) if path.is_dir() else None
        if splits or is_archive_file(path):
            file = (splits[1] or splits[0]) if splits else path
            for number, (series, label) in enumerate(zip(*read_series(file), strict=True), 1):
                values = drop_columns(series.values, inputs.ignored_columns, inputs.shape[1])
                yield f"{file.name}:{number}", values, label
            continue
        files, labels = [path], np.zeros(1, str)
        if path.is_dir():
            files = list_recording_files(path)
            files, labels = list_prediction_files(path, files, folders_are_classes)
        if not files:
            raise ValueError(f"{path} contains no recording files")
        for file, label in zip(files, labels, strict=True):
            yield str(file), read_model_recording(inputs, file, file, **options), label
