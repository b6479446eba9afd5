"""Detect time columns, and derive the sampling rate and the missing rows from their values."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from sufl_jax.data.tables.text import split_words

SECOND = "s(ec(ond)?s?)?"
UNIT_SECONDS = {
    f"n(ano)?{SECOND}": 1e-9,
    f"(u|μ|micro){SECOND}": 1e-6,
    f"m(illi)?{SECOND}": 1e-3,
    SECOND: 1.0,
    "min(ute)?s?": 60.0,
    "h|hrs?|hours?": 3600.0,
    "d|days?": 86400.0,
}
UNIT = "|".join(UNIT_SECONDS)
TIMESTAMP = "time ?stamps?|date ?time|unix ?time|(created|updated|recorded) at"
TIME = f"{TIMESTAMP}|time|date|ts|epoch|elapsed|uptime|clock|millis|micros|nanos|zeit|temps|tiempo"
QUALIFIER = "unix|utc|local|system|device|rel(ative)?|abs(olute)?|since|start|in"
TIME_NAME = re.compile(rf"(.+ )?({TIME})({UNIT})?( .+)?|(t )?({UNIT})|t")
TIME_COLUMN_NAME = re.compile(rf"(({QUALIFIER}|{UNIT}) )*({TIME})( ({TIME}|{QUALIFIER}|{UNIT}))*")
DATE = r"\d{1,4}(?P<mark>[-/.])\d\d?(?P=mark)\d{2,4}|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4}"
TIME_TEXT = re.compile(rf"\s*(?:(?P<date>{DATE})|\d+:\d\d[:.,]\d)")


class TimeGrid(NamedTuple):
    """The row indices on a regular time grid, the rows per time unit, and the unit in seconds."""

    row_indices: Int[np.ndarray, " T"]
    rows_per_unit: float | None
    unit_seconds: float | None


def _normalize_name(name: str) -> str:
    name = re.sub(r"\b([mμun])S\b", r"\1s", unicodedata.normalize("NFKC", name))
    return " ".join(split_words(name))


def has_time_name(name: str) -> bool:
    """Return whether `name` denotes time, such as `t` or `Time (ms)`, but not `T` or `t1`."""
    is_symbol = re.fullmatch(r"[A-Z]|[A-Za-z]_?\d+|[dh]", name.strip())
    return not is_symbol and bool(TIME_NAME.fullmatch(_normalize_name(name)))


def is_monotonic(values: Shaped[np.ndarray, "N ..."]) -> Bool[np.ndarray, "..."]:
    """Return whether each column of `values` is monotonic, allowing 15% of opposite-sign steps."""
    rises, falls = (values[1:] > values[:-1]).sum(axis=0), (values[1:] < values[:-1]).sum(axis=0)
    return np.minimum(rises, falls) <= 0.15 * np.maximum(rises, falls)


def infer_epoch_unit(values: Shaped[np.ndarray, " N"]) -> float | None:
    """Return the unit in seconds under which all `values` are Unix times from 1995 to 2049."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    return next((u for u in (1, 1e-3, 1e-6, 1e-9) if 8e8 < low * u <= high * u < 2.5e9), None)


def is_time_column_name(name: str, values: Shaped[np.ndarray, " N"], is_series: bool) -> bool:
    """Return whether `values` are dates, or `name` denotes timestamps or monotonic time values."""
    kind, phrase = values.dtype.kind, _normalize_name(name)
    if kind not in "uifm":
        return kind == "M"
    if re.search(rf"\b({TIMESTAMP})\b", phrase) or (
        kind == "m" and TIME_COLUMN_NAME.fullmatch(phrase)
    ):
        return True
    if kind == "m" or not has_time_name(name):
        return kind == "m" and is_series and bool(is_monotonic(values))
    is_time_name = bool(TIME_COLUMN_NAME.fullmatch(phrase))
    if infer_epoch_unit(values) or (is_series and is_time_name and np.ptp(values) == 0):
        return True
    if len(values) < 3 or not is_monotonic(values) or values.min() == values.max():
        return False
    return is_series or is_time_name or _has_regular_steps(np.diff(values))


def has_timestamp_values(name: str, values: Float[np.ndarray, " N"], is_series: bool) -> bool:
    """Return whether `values` are monotonic and either Unix times or regularly spaced."""
    steps = np.diff(values)
    if len(steps) < 8 or not is_monotonic(values):
        return False
    if infer_epoch_unit(values):
        return True
    if not name.isdigit() or len(steps) < 16:
        is_candidate = is_series or name.isdigit() or 35_000 < values[0] < 55_000  # Excel dates
        return bool(is_candidate and 0 < steps.min() > 0.9 * steps.max())
    ticks = np.flatnonzero(steps)  # a low-resolution time column repeats each value
    is_coarse = is_series and len(ticks) > 3 and _has_regular_steps(np.diff(ticks))
    return _has_regular_steps(steps[ticks] if is_coarse else steps)


def _has_regular_steps(steps: Shaped[np.ndarray, " m"]) -> bool:
    median = np.median(steps)
    return bool(np.mean(np.abs(steps - median) < 0.5 * np.abs(median)) >= 0.75)


def infer_time_grid(name: str, times: Float[np.ndarray, " T"], is_seconds: bool) -> TimeGrid:
    """Return the time grid of column `name` with values `times`, in seconds if `is_seconds`.

    `unit_seconds` is None if `name` and `times` do not determine the unit.
    """
    steps = np.diff(times)
    if is_seconds:
        steps[(steps < -43200) & (times[1:] < 86400)] += 86400  # a time of day passes midnight
    if not (steps >= 0).all():
        raise ValueError(
            f"column {name!r} decreases or has no value at data row "
            f"{np.argmin(steps >= 0) + 2}; correct it, or exclude it with --ignore"
        )
    if len(ticks := np.flatnonzero(steps)) < 2:
        return TimeGrid(np.arange(len(times)), None, None)
    # Steps of rounded timestamps differ by one unit; a longer step indicates missing rows.
    is_regular = steps <= 1.5 * np.quantile(steps[ticks], 0.9, method="lower")
    # With repeated timestamps, only the rows between the first and last change span a known time.
    inner = slice(ticks[0] + 1, ticks[-1] + 1) if len(ticks) < len(steps) else slice(None)
    tick = steps[is_regular & (steps > 0)].mean()
    step = float(steps[inner][is_regular[inner]].mean() or tick)
    increments = np.where(is_regular, 1, 1 + np.round((steps - tick) / step))
    if increments.sum() > 2 * len(times):
        raise ValueError(f"column {name!r} skips over half of the time steps; split the recording")
    unit = 1.0 if is_seconds else _infer_unit(name, times, step)
    return TimeGrid(np.append(0, increments.cumsum()).astype(int), 1 / step, unit)


def _infer_unit(name: str, times: Float[np.ndarray, " T"], step: float) -> float | None:
    phrase = re.sub(r"(time|stamp)s\b", r"\1", _normalize_name(name))
    for pattern, seconds in UNIT_SECONDS.items():
        if re.search(rf"\b(time(stamp)?)?({pattern})\b", phrase):
            return seconds
    # Fractional steps are seconds, unless the name has another unit or the values are day numbers.
    is_seconds = step < 0.99 and abs(times[0]) < 1e9 * step and not re.search(r"[(\[]", name)
    return infer_epoch_unit(times) or (1.0 if is_seconds else None)
