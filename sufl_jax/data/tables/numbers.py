"""Parse spreadsheet cells: decimal points or commas, thousands separators, dates and times."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from sufl_jax.data.tables.text import MISSING_MARKERS
from sufl_jax.data.tables.timestamps import TIME_TEXT

PATTERNS = {
    mark: re.compile(
        rf"[+\-−]?(?:[1-9]\d{{0,2}}(?:[{group}'’ \xa0\u202f]\d{{3}})+|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:[eE][+\-−]?\d+)?"
    )
    for mark, group in [(".", ","), (",", ".")]
}
BOOLEAN_VALUES = {"true": "1", "false": "0"}


def infer_decimal_mark(cells: Sequence[str], separator: str, file: str) -> str:
    """Return the decimal mark of `cells`; raise ValueError if all are ambiguous, like `1,234`."""
    ambiguous = None
    for cell in map(str.strip, cells):
        if "." in cell or "," in cell:
            marks = [mark for mark, pattern in PATTERNS.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and ("," in cell or separator == ";"):
                ambiguous = cell
    if ambiguous:
        raise ValueError(f"{file}: {ambiguous} is ambiguous; pass --decimal . or --decimal ,")
    return "."


def is_text_column(column: pd.Series) -> bool:
    """Return whether `column` is empty or all its cells begin with a letter."""
    cells = column.dropna()
    if pd.api.types.is_numeric_dtype(column):
        return cells.empty
    text = cells.astype(str).str.lower()
    return all(cell[:1].isalpha() and cell not in BOOLEAN_VALUES for cell in text)


def parse_column(
    column: pd.Series, mark: str, file: str, name: str, *, allow_missing: bool = False
) -> Shaped[np.ndarray, " N"]:
    """Return `column` as datetime64, timedelta64, objects (text) or float64."""
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy()
    if column.dtype.kind == "m":
        return column.to_numpy()
    cells = column.dropna()
    if column.dtype.kind == "O" and len(cells) and (match := TIME_TEXT.match(str(cells.iloc[0]))):
        times = _parse_times(column.astype(str).str.strip(), is_date=bool(match["date"]))
        if times.count() >= 0.9 * len(cells):
            return parse_column(times, mark, file, name)
    if is_text_column(column):
        return column.to_numpy(object)
    return parse_numbers(column, mark, file, name, allow_missing=allow_missing)


def _parse_times(text: pd.Series, is_date: bool) -> pd.Series:
    text = text.str.replace(r"(:\d\d),|(:\d\d:\d\d):(?=\d{3})", r"\1\2.", regex=True)
    if not is_date:
        text = text.str.replace(r"^(?=\d+:\d\d\.)", "00:", regex=True)  # MM:SS.f
        return pd.to_timedelta(text, errors="coerce")
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if times.count():
        return times
    return pd.to_datetime(text, format="mixed", utc=True, errors="coerce")


def parse_numbers(
    column: pd.Series, mark: str, file: str, name: str, *, allow_missing: bool = False
) -> Float[np.ndarray, " N"]:
    """Parse `column` as floats with decimal mark `mark`; raise ValueError at an invalid cell.

    The index of `column` is the line number. With `allow_missing`, empty cells and
    `MISSING_MARKERS` become NaN.
    """
    values = column
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype(str).str.strip().str.lower().replace(BOOLEAN_VALUES)
        digits = text.str.replace("−", "-").str.replace(rf"[^\de+\-{mark}]", "", regex=True)
        valid = text.map(lambda cell: bool(PATTERNS[mark].fullmatch(str(cell))))
        values = pd.to_numeric(digits.str.replace(mark, ".").where(valid), errors="coerce")
    numbers = values.to_numpy(float, na_value=np.nan)
    invalid = column.index[~np.isfinite(numbers)]
    if allow_missing:
        cells = column[~np.isfinite(numbers)].dropna()
        invalid = cells.index[~cells.astype(str).str.strip().str.lower().isin(MISSING_MARKERS)]
    if len(invalid):
        cell = column[invalid[0]]
        problem = "is empty" if pd.isna(cell) else f"contains {str(cell)!r}, not a finite number"
        raise ValueError(
            f"{file}, line {invalid[0]}: column {name!r} {problem}; "
            f"correct it, or exclude the column with --ignore"
        )
    return numbers
