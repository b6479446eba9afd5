"""Classify columns. Time columns and identifiers leak the labels of sorted data."""

import re
import shlex
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Shaped

from sufl_jax.core.validation import is_traced, normalize_column_name
from sufl_jax.data.dataset import Dataset
from sufl_jax.data.tables import timestamps
from sufl_jax.data.tables.text import split_words

type Role = Literal["feature", "time", "row number", "identifier", "text"]
type Columns = Mapping[str, Shaped[np.ndarray, " N"]]  # an unnamed column's name is its number
type Selection = Sequence[str | int]

MIN_ROW_COUNT = 8  # in fewer rows, a measurement may increase by chance
MAX_CATEGORY_COUNT = 10  # an unordered `color_id` with no more values is a category
MAX_INSPECTED_SERIES, MAX_INSPECTED_STEPS = 32, 4096
ID_NAME = re.compile(
    r"(.+ )?(id|no|nr|#)|id( .+)?|index|idx|unnamed"
    r"|(row|line|record|sample|serial|case) ?(id|index|idx|no|nr|num|number)|row"
)
ENTITY_NAME = re.compile(
    r"(subj(ect)?|patient|participant|person|user|speaker|volunteer|specimen|session|recording)"
    r" ?(id|no|nr|num|number|code|#)?"
)
DESCRIPTIONS = {
    "time": "is a time column",
    "row number": "is a row index",
    "identifier": "is an identifier (--groups or groups= keeps each value in one split)",
    "text": "is not numeric",
}


def classify_column(name: str, values: Shaped[np.ndarray, " N"], is_series: bool = False) -> Role:
    """Return the role of column `name` with `values`: time steps if `is_series`, else samples.

    >>> classify_column("n", np.arange(10)), classify_column("millis", 20 * np.arange(10))
    ('row number', 'time')
    """
    words = " ".join(split_words(name))
    is_entity, is_id = ENTITY_NAME.fullmatch(words), ID_NAME.fullmatch(words)
    if values.dtype.kind not in "buifmM":
        return "identifier" if is_entity else "text"
    if timestamps.is_time_column_name(name, values, is_series):
        return "time"
    numbers = convert_to_float(values)
    steps = np.diff(numbers)
    if len(steps) and np.isfinite(numbers).all() and (numbers == np.round(numbers)).all():
        distinct_count = len(np.unique(numbers)) if is_id or is_entity else 0
        is_counter = len(numbers) >= MIN_ROW_COUNT and ((steps > 0).all() or (steps < 0).all())
        if distinct_count == len(numbers) or (is_counter and np.median(np.abs(steps)) == 1):
            return "row number"
        has_runs = np.mean(steps != 0) <= 0.25
        max_count = 2 if is_entity else MAX_CATEGORY_COUNT
        if (is_entity or "id" in split_words(name)) and (has_runs or distinct_count > max_count):
            return "identifier"
    return "time" if timestamps.has_timestamp_values(name, numbers, is_series) else "feature"


def convert_to_float(values: Shaped[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
    """Return `values` as float64; dates and durations become seconds."""
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s")
    return np.asarray(values, float)


def find_column(names: Sequence[str], name: str, source: object) -> str:
    """Return the unique entry of `names` that equals `name`, ignoring case and whitespace."""
    normalized = normalize_column_name(name)
    similar = [n for n in names if normalize_column_name(n) == normalized]
    matches = [name] if name in names else similar
    if len(matches) != 1:
        raise ValueError(f"{source} must have one column named {name!r}; it has {list(names)[:20]}")
    return matches[0]


def find_non_features(
    columns: Columns, keep: Selection = (), is_series: bool = False
) -> dict[str, Role]:
    """Return the role of each non-feature entry of `columns` that is not listed in `keep`."""
    retained_names = {normalize_column_name(str(name)) for name in keep}
    roles = {name: classify_column(name, values, is_series) for name, values in columns.items()}
    time_columns = [n for n in roles if timestamps.is_time_column_name(n, columns[n], is_series)]
    if is_series and time_columns:  # other linear columns are then sensor drift, not time
        linear_columns = [n for n in roles if roles[n] == "time" and n not in time_columns]
        roles |= {
            n: "feature" for n in linear_columns if not timestamps.infer_epoch_unit(columns[n])
        }
    roles = {name: role for name, role in roles.items() if role != "feature"}
    return {n: role for n, role in roles.items() if normalize_column_name(n) not in retained_names}


def warn_non_features(roles: Mapping[str, Role], source: object) -> None:
    """Warn about each ignored column in `roles`, naming the option that keeps it."""
    for name, role in roles.items():
        key = int(name) if name.isdigit() else name
        hint = f". To use it, pass --keep {shlex.quote(name)} or keep=[{key!r}]"
        message = f"{source}: column {key!r} {DESCRIPTIONS[role]}; ignoring it"
        warnings.warn(message + (hint if role != "text" else ""), stacklevel=2)


def find_ignored_indices(
    arrays: Sequence[Shaped[np.ndarray, "N D"]] | np.ndarray,
    keep: Selection,
    source: object,
    is_series: bool,
) -> tuple[int, ...]:
    """Warn about the non-feature columns of over 75% of `arrays`, and return their indices.

    Columns listed in `keep` are excluded. Return `()` if every column is a non-feature.
    """
    subset = arrays[:: -(-len(arrays) // MAX_INSPECTED_SERIES)]
    votes: Counter[str] = Counter()
    roles: dict[str, Role] = {}
    for array in subset:
        head = np.asarray(array[:MAX_INSPECTED_STEPS], float)
        indices = np.flatnonzero(timestamps.is_monotonic(head))
        current = find_non_features({str(i): head[:, i] for i in indices}, keep, is_series)
        votes.update(list(current))
        roles |= current
    roles = {name: role for name, role in roles.items() if votes[name] > 0.75 * len(subset)}
    if len(roles) == subset[0].shape[1]:
        return ()
    warn_non_features(roles, source)
    return tuple(sorted(map(int, roles)))


def drop_non_features(
    data: Dataset, keep: Selection = (), source: object = "the samples"
) -> Dataset:
    """Remove the time and row index columns not in `keep` from the unnamed arrays of `data`."""
    x, kind = data.x_train, data.kind
    if data.ignored_columns is not None or data.recordings or not hasattr(x, "dtype"):
        return data
    is_table = x.ndim == 2 and kind in (None, "table") and not data.columns
    is_series = x.ndim == 3 and (kind == "signal" or (not kind and x.shape[1] > x.shape[2]))
    if not (is_table or is_series) or is_traced(x) or x.dtype.kind not in "uif" or not x.size:
        return data
    tables = np.asarray(x) if is_series else [np.asarray(x)]
    indices = find_ignored_indices(tables, keep, source, is_series)
    arrays: dict[str, Any] = {
        field: drop_columns(np.asarray(array), indices, x.shape[-1] - len(indices))
        for field in ("x_train", "x_test", "x_unlabeled")
        if indices and (array := getattr(data, field)) is not None
    }
    return data._replace(**arrays, ignored_columns=indices)


def drop_columns(array: Any, indices: Sequence[int], remaining_count: int | None = None) -> Any:
    """Remove `indices` from the last axis of `array`.

    Return `array` unchanged if `remaining_count` is set and differs from the resulting width.
    """
    width = array.shape[-1]
    if not indices or remaining_count not in (None, width - len(indices)):
        return array
    return array[..., np.delete(np.arange(width), indices)]


def is_data_frame(value: object) -> bool:
    """Return whether `value` is a DataFrame, without importing pandas."""
    return hasattr(value, "columns")


def read_frame_columns(frame: Any, is_series: bool = False) -> dict[str, np.ndarray]:
    """Return the parsed columns of `frame`, including its time index if `is_series` is true."""
    import pandas as pd

    from sufl_jax.data.tables.numbers import parse_column

    if not isinstance(frame, pd.DataFrame):
        frame = pd.DataFrame({name: np.asarray(frame[name]) for name in frame.columns})
    index = frame.index
    if is_series and (index.dtype.kind in "mM" or timestamps.has_time_name(str(index.name))):
        frame = frame.reset_index(drop=index.name in frame.columns)
    if not frame.columns.is_unique:
        raise ValueError(f"the DataFrame has duplicate column names: {list(frame.columns)}")
    return {
        str(name): parse_column(column, ".", "the DataFrame", str(name), allow_missing=True)
        for name, column in frame.items()
    }
