"""Read one recording: a sound file, a MATLAB or NumPy array, or a CSV file of time steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped

from sufl_jax.core import validation
from sufl_jax.data.npz import read_npy
from sufl_jax.data.signals import matlab, sound
from sufl_jax.data.tables import timestamps
from sufl_jax.data.tables.columns import (
    Columns,
    Role,
    Selection,
    convert_to_float,
    find_column,
    find_non_features,
    is_data_frame,
    read_frame_columns,
)
from sufl_jax.runtime import memory

TEXT_EXTENSIONS = (".csv", ".tsv", ".txt")
EXTENSIONS = (*sound.EXTENSIONS, ".mat", ".npy", ".csv", ".tsv")
MIN_LENGTH = 8  # time steps
RATE_TOLERANCE = 0.005  # relative difference below which two rates are equal
MIN_RATE_RATIO = 0.9  # minimum ratio of source to target rate for upsampling by default
UNIT_ERROR_RATIO = 50  # this ratio to the expected rate indicates a wrong time unit
CHUNK_LENGTH = 2**18


class Recording(NamedTuple):
    """A signal's `values`, its sampling `rate` in Hz or None, and its channel names (`columns`).

    `non_features` lists the dropped columns. `rate_source` names the column or variables that
    specify the rate, and `raw_rate` is the number of time steps per source time unit.
    If `rate_source` is set and `rate` is None, the rate is ambiguous.
    """

    values: Shaped[np.ndarray, "T C"]
    rate: float | None = None
    columns: tuple[str, ...] = ()
    non_features: tuple[tuple[str, Role], ...] = ()
    rate_source: str = ""
    raw_rate: float | None = None
    is_sound: bool = False


def read_recording(
    source: Any,
    name: object = None,
    *,
    variable: str | None = None,
    columns: Sequence[str] = (),
    keep: Selection = (),
    ignore: Sequence[str] = (),
    **csv_options: Any,
) -> Recording:
    """Read `source` (a path, DataFrame or array `[T, C]`) and interpolate its missing values.

    `columns` selects channels. `name` identifies the recording in messages (default: `source`).
    """
    name = name or source
    extension = source.suffix.lower() if isinstance(source, Path) else None
    if is_data_frame(source):
        table = {n: v for n, v in read_frame_columns(source, True).items() if n not in ignore}
        result = build_recording(table, name, columns, keep)
    elif extension is None:
        values = np.asarray(validation.check_real(source, f"the values of {name}"))
        result = Recording(values.reshape(len(values), -1))
    elif extension in TEXT_EXTENSIONS:
        from sufl_jax.data.tables.csv_reader import parse_csv

        table, *_ = parse_csv(source, columns=columns, ignore=ignore, is_series=True, **csv_options)
        result = build_recording(table, name, columns, keep)
    elif extension == ".npy":
        result = Recording(_orient_time_axis(read_npy(source), source))
    elif extension == ".mat":
        result = _read_mat(source, variable, keep, ignore)
    elif extension in sound.EXTENSIONS:
        with _wrap_decoder_errors(source, "sound file"):
            result = Recording(*sound.read_sound(source), is_sound=True)
    else:
        raise ValueError(f"{source} is not a recording; expected one of {', '.join(EXTENSIONS)}")
    return result._replace(values=interpolate_gaps(result.values, name, result.columns))


@contextmanager
def _wrap_decoder_errors(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except MemoryError, FileNotFoundError:
        raise
    except Exception as error:  # each decoder raises different types for a corrupt file
        raise ValueError(f"{path} is not a readable {kind}: {error}") from error


def _read_mat(path: Path, pattern: str | None, keep: Selection, ignore: Sequence[str]) -> Recording:
    import scipy.io

    with _wrap_decoder_errors(path, ".mat file of version 7 or older"), path.open("rb") as file:
        content = scipy.io.loadmat(file, simplify_cells=True)
    variables = {n: v for n, v in matlab.flatten_variables(content) if n not in ignore}
    selected, roles = matlab.select_variables(path, variables, pattern, keep)
    values = np.hstack([_orient_time_axis(variables[name], path) for name in selected])
    result = Recording(values, non_features=tuple(roles.items()))
    rates, is_certain = matlab.find_rate(variables, selected[0])
    if not is_certain:
        result = _apply_time_column(result, variables, path)
    if result.rate or not rates:
        return result
    rate, source = min(rates.values()), ", ".join(f"{n} = {v:g}" for n, v in rates.items())
    return result._replace(rate=rate if is_certain else None, rate_source=source, raw_rate=rate)


def _orient_time_axis(array: np.ndarray, path: Path) -> Shaped[np.ndarray, "T C"]:
    """Return `array` as `[T, C]`, taking the longer axis as time."""
    array = np.asarray(validation.check_real(array, f"the values of {path}")).squeeze()
    if array.ndim not in (1, 2):
        raise ValueError(f"{path} has shape {array.shape}; expected [time steps, channels]")
    array = array.reshape(len(array), -1)
    return array if len(array) >= array.shape[1] else array.T


def build_recording(
    table: Columns, name: object, columns: Sequence[str] = (), keep: Selection = ()
) -> Recording:
    """Stack the `columns` of `table` (default: its features) on the grid of its time column."""
    row_count = len(next(iter(table.values())))
    if len(table) > MIN_LENGTH * row_count:
        if not all(map(str.isdigit, table)):
            raise ValueError(
                f"{name} has {len(table)} columns but {row_count} rows; save one time step per row"
            )
        return Recording(np.stack([*map(convert_to_float, table.values())]))  # one channel per row
    roles = find_non_features(table, is_series=True)
    if columns and not any(map(str.isdigit, (*table, *columns))):
        selected = [find_column(list(table), column, name) for column in columns]
    else:
        excluded = find_non_features(table, keep, True) if keep else roles
        selected = [n for n in table if n not in excluded or len(columns) == len(table)]
    if not selected:
        raise ValueError(f"{name} has no channel, only {roles}; pass --keep COLUMN")
    if text := [column for column in selected if table[column].dtype == object]:
        raise ValueError(f"{name}: column {text[0]!r} is not numeric")
    values = np.column_stack([convert_to_float(table[column]) for column in selected])
    result = _apply_time_column(
        Recording(values, None, tuple(selected), (*roles.items(),)), table, name
    )
    return result._replace(non_features=tuple(p for p in roles.items() if p[0] not in selected))


def _apply_time_column(recording: Recording, table: Columns, name: object) -> Recording:
    """Return `recording` with NaN at the time steps missing from `table`'s time column.

    The column with the highest resolution is used. If its name denotes time, it also sets `rate`.
    """
    candidates = [
        (is_named, len(np.unique(table[n])), timestamps.has_time_name(n), n)
        for n, role in recording.non_features
        if role in ("time", "row number")
        and (
            (is_named := timestamps.is_time_column_name(n, table[n], True))
            or table[n][0] < table[n][-1]
        )
        and (is_named or (np.diff(table[n]) > 0).all())
    ]
    results = []
    for is_named, *_, column in sorted(candidates, reverse=True):
        times = table[column]
        try:
            grid = timestamps.infer_time_grid(
                column, convert_to_float(times), times.dtype.kind in "mM"
            )
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        result, (indices, raw_rate, unit) = recording, grid
        if indices[-1] >= len(indices):
            values = np.full((indices[-1] + 1, *result.values.shape[1:]), np.nan)
            values[indices] = recording.values
            result = result._replace(values=values)
        if is_named:
            rate = float(f"{raw_rate / unit:.5g}") if raw_rate and unit else None
            source = f"column {column!r}" if unit or raw_rate != 1 else ""  # else it counts rows
            result = result._replace(rate=rate, rate_source=source, raw_rate=raw_rate)
        if result.rate:
            return result
        results.append(result)
    return results[0] if results else recording


def interpolate_gaps(
    values: Shaped[np.ndarray, "T C"],
    name: object,
    columns: Sequence[str] = (),
    min_fraction: float = 0.5,
) -> Shaped[np.ndarray, "T C"]:
    """Linearly interpolate NaN in `values`, requiring `min_fraction` valid values per channel."""
    if not len(values):
        raise ValueError(f"{name} is empty")
    if values.dtype.kind == "f" and any(np.isnan(c).any() for c in memory.iterate_chunks(values)):
        values = memory.concatenate_rows([values])
        unpadded_length = len(values) - np.isnan(values[::-1]).all(axis=1).argmin()
        for column, channel in zip(columns or range(values.shape[1]), values.T, strict=True):
            gaps = np.isnan(channel)
            if (count := np.sum(~gaps)) < max(1, min_fraction * unpadded_length):
                raise ValueError(
                    f"{name}: channel {column!r} has {count or 'no'} values in {len(gaps)} time "
                    "steps; impute the missing values, or exclude the column with --ignore"
                )
            channel[gaps] = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), channel[~gaps])
    memory.check_finite(values, f"the values of {name}")
    return values


def is_same_rate(first: float, second: float, tolerance: float = RATE_TOLERANCE) -> bool:
    return abs(first / second - 1) <= tolerance


def resample_recording(
    recording: Recording, rate: float | None, name: object, requested_rate: float | None = None
) -> Shaped[np.ndarray, "T C"]:
    """Return the values of `recording`, resampled to the model's sampling rate `rate` in Hz.

    `requested_rate` replaces a missing or ambiguous `recording.rate`, and permits upsampling.
    """
    file_rate, source = recording.rate, recording.rate_source
    expected = requested_rate or rate
    if file_rate and source and expected:
        is_plausible = 1 / UNIT_ERROR_RATIO < file_rate / expected < UNIT_ERROR_RATIO
        file_rate = file_rate if is_plausible else None
    if not (file_rate or requested_rate or recording.rate) and rate and recording.raw_rate:
        options = (recording.raw_rate * 1000**power for power in range(4))  # s, ms, µs or ns
        file_rate = next((option for option in options if is_same_rate(option, rate, 0.05)), None)
    file_rate = file_rate or requested_rate
    if not file_rate and source:
        raise ValueError(
            f"{name}: the sampling rate from {source} is ambiguous; pass --rate HZ, or use a name "
            "such as time_ms for a time column or fs for a rate variable"
        )
    if not (file_rate and rate):
        if file_rate == rate:
            return recording.values
        raise ValueError(
            f"{name} has sampling rate {file_rate:g} Hz, but the model has none; fit with --rate"
            if file_rate
            else f"{name} has no sampling rate to compare with {rate:g} Hz; pass --rate"
        )
    if file_rate < MIN_RATE_RATIO * rate and requested_rate != rate:
        raise ValueError(
            f"{name}: sampling rate {file_rate:g} Hz is below the model's {rate:g} Hz; remove the "
            f"file, upsample it with --rate {rate:g}, or fit with --rate {file_rate:g}"
        )
    values = recording.values
    return values if is_same_rate(file_rate, rate) else _resample_values(values, file_rate, rate)


def downmix_sound(recording: Recording) -> Recording:
    """Average the channels of `recording` if it is audio; otherwise return it unchanged."""
    if not recording.is_sound or recording.values.shape[1] == 1:
        return recording
    mono = memory.map_chunks(lambda chunk: chunk.mean(axis=1, keepdims=True), recording.values)
    return recording._replace(values=np.asarray(mono))


def _resample_values(
    values: Shaped[np.ndarray, "T C"], source_rate: float, rate: float
) -> np.ndarray:
    import soxr

    stream = soxr.ResampleStream(source_rate, rate, values.shape[1], dtype="float64")
    baseline, position = values[:1].astype(float), 0  # the filter starts from zero
    shape = int(len(values) * rate / source_rate) + 2, values.shape[1]
    output = memory.allocate_array(shape, np.result_type(values, "f"))
    for start in range(0, len(values), CHUNK_LENGTH):
        chunk = np.ascontiguousarray(values[start : start + CHUNK_LENGTH] - baseline)
        chunk = stream.resample_chunk(chunk, last=start + CHUNK_LENGTH >= len(values))
        output[position : position + len(chunk)] = chunk + baseline
        position += len(chunk)
        memory.release_pages(values)
        memory.release_pages(output)
    return output[: max(1, position)]
