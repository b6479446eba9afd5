"""Parse CSV files with any common separator, a title above the header, and empty rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from sufl_jax.core.validation import normalize_column_name
from sufl_jax.data.tables.columns import convert_to_float, find_non_features, warn_non_features
from sufl_jax.data.tables.numbers import infer_decimal_mark, parse_column, parse_numbers
from sufl_jax.data.tables.text import MISSING_MARKERS, read_text
from sufl_jax.data.tables.timestamps import TIME_TEXT, has_timestamp_values

SEPARATORS = ",;\t|"
PREVIEW_ROW_COUNT = 1000


class _Layout(NamedTuple):
    separator: str
    header: list[str]
    first_line: int  # 1-based line number of the first data row
    preview: list[list[str]]


def read_columns(
    path: Path,
    *,
    columns: Sequence[str] = (),
    label: str | None = None,
    groups: str | None = None,
    default_label: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> tuple[Float[np.ndarray, "N D"], np.ndarray, tuple[str, ...], np.ndarray]:
    """Return the `columns` (default: features), labels, column names and groups of file `path`."""
    table, labels, row_groups = parse_csv(
        path, columns, label, groups, default_label, ignore, keep, decimal, encoding
    )
    roles = {} if columns else find_non_features(table, keep)
    warn_non_features(roles, path)
    if not (names := tuple(name for name in table if name not in roles)):
        raise ValueError(f"{path} has no feature columns, only {roles}; pass --keep COLUMN")
    x = np.stack([convert_to_float(table[name]) for name in names], axis=1)
    return x, labels, tuple(columns) or names, row_groups


def parse_csv(
    path: Path,
    columns: Sequence[str] = (),
    label: str | None = None,
    groups: str | None = None,
    default_label: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
    is_series: bool = False,
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Return the parsed `columns` and the `label` and `groups` columns of the file `path`.

    `columns` defaults to all except `label`, `groups` and `ignore`. `label` defaults to
    `default_label` if that column exists. If `is_series`, rows are time steps, missing values and
    a missing header are allowed, and all parsable columns are returned, including time columns.
    """
    stream = io.StringIO(read_text(path, encoding), newline=None)
    first_name = None if is_series else next(iter(columns), None)
    layout = _find_header(path, stream, label or first_name, is_series)
    header = [" ".join(name.split()) for name in layout.header]
    if is_series and not header[0] and layout.preview and TIME_TEXT.match(layout.preview[0][0]):
        header[0] = "index"  # as pandas saves a DatetimeIndex
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(header):
        indices_by_name.setdefault(normalize_column_name(name), []).append(index)

    def find_matches(name: str) -> list[int]:
        return indices_by_name.get(normalize_column_name(name), [])

    def find_index(name: str) -> int:
        matches = find_matches(name)
        matches = [i for i in matches if header[i] == name] if len(matches) > 1 else matches
        if len(matches) != 1:
            raise ValueError(f"{path} must have exactly one column named {name!r}")
        return matches[0]

    if label is None and default_label and len(find_matches(default_label)) == 1:
        label = default_label
    text_indices = [None if name is None else find_index(name) for name in (label, groups)]
    # With a model's `columns`, the ignored ones may be absent.
    ignored = [find_index(name) for name in ignore if not columns or find_matches(name)]
    excluded, retained = {*text_indices, *ignored}, set(map(find_index, keep))
    if header[0] in ("", "Unnamed: 0"):  # a row index would leak the labels of a sorted file
        excluded |= {0} - retained
    names = [name for i, name in enumerate(header) if name and i not in excluded]
    selected = [find_index(name) for name in (columns if columns and not is_series else names)]
    cells = [row[i] for row in layout.preview for i in selected if i < len(row)]
    mark = decimal or infer_decimal_mark(cells, layout.separator, str(path))

    frame = _read_body(path, stream, layout, mark, selected)
    for i in frame.columns.difference([*selected, *excluded - {None}]):
        if (i >= len(header) or not header[i]) and i and frame[i].notna().any():
            line = frame[i].first_valid_index()
            raise ValueError(f"{path}, line {line}: field {i + 1} has no name in the header")
    if frame.empty or not selected:
        raise ValueError(f"{path} contains no rows of numbers below its header")
    spacing = np.diff(frame.index)
    is_sparse = len(header) == 1 or spacing.sum() > 2 * len(spacing)
    if is_series and is_sparse and (spacing != 2).any():  # empty lines are gaps, or double spacing
        frame = frame.reindex(range(frame.index[0], frame.index[-1] + 1))
    table, required = {}, set(map(normalize_column_name, [*columns, *keep]))
    for i in selected:
        name, is_required = header[i], normalize_column_name(header[i]) in required
        try:
            table[name] = parse_column(frame[i], mark, str(path), name, allow_missing=is_series)
            if is_required and table[name].dtype == object:
                parse_numbers(frame[i], mark, str(path), name)  # raises at the first invalid cell
        except ValueError:
            if is_required or not columns or any(map(str.isdigit, columns)):
                raise
    labels, row_groups = (
        np.array([] if i is None else frame[i].fillna("").str.strip(), str) for i in text_indices
    )
    return table, labels, row_groups


def _find_header(path: Path, stream: io.StringIO, name: str | None, is_series: bool) -> _Layout:
    """Return the layout of `stream`; its header is the first full-width row containing `name`."""
    layouts = []
    for separator in SEPARATORS:
        stream.seek(0)
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        try:
            rows = [(row, reader.line_num) for row in islice(reader, PREVIEW_ROW_COUNT) if any(row)]
        except csv.Error:
            continue
        value_counts = [sum(bool(cell.strip()) for cell in row) for row, _ in rows]
        typical_count = Counter(value_counts).most_common(1)[0][0] if rows else 0
        for index, (row, line) in enumerate(rows):
            row_names = map(normalize_column_name, row)
            has_name = name is None or normalize_column_name(name) in row_names
            if has_name and value_counts[index] >= min(typical_count, max(2, typical_count - 1)):
                layouts.append(_Layout(separator, row, line + 1, [r for r, _ in rows[index + 1 :]]))
                break
    if not layouts and name is None:
        raise ValueError(f"{path} contains no rows")
    if not layouts:
        raise ValueError(f"{path} has no header with column {name!r} and a name for each field")
    layout = min(layouts, key=lambda candidate: (len(candidate.header) < 2, candidate.first_line))
    cells = [cell for cell in layout.header if cell.strip().lower() not in ("", *MISSING_MARKERS)]
    text = "".join(cell.lower() for cell in cells if not TIME_TEXT.match(cell))
    if name is None and not any(c.isalpha() for c in text if c != "e"):
        numbers = [str(i) for i in range(len(cells) + 1)]
        is_counter = cells in (numbers[:-1], numbers[1:])
        if is_counter and (not is_series or _is_numeric_header(path, layout)):
            return layout
        if not is_series:
            raise ValueError(f"{path} must have a header row that names its columns")
        body = [layout.header, *layout.preview]
        if layout.separator == "," and any(re.fullmatch(r"0\d+", row[-1]) for row in body):
            raise ValueError(
                f"{path} is ambiguous: its commas are either separators or decimal commas; "
                "add a header row and pass --decimal ,"
            )
        names = [str(i + 1) for i in range(len(layout.header))]
        return _Layout(layout.separator, names, layout.first_line - 1, body)
    return layout


def _is_numeric_header(path: Path, layout: _Layout) -> bool:
    """Return whether `layout.header`, such as `0,1`, is a header rather than a time step."""
    cells = [row[0] for row in (layout.header, *layout.preview)]
    first_column = pd.to_numeric(cells, errors="coerce")
    if len(layout.header) == 1 or has_timestamp_values("", first_column, is_series=True):
        return False
    if any(cell.lstrip("-").isdigit() for row in layout.preview for cell in row):
        raise ValueError(
            f"{path}: the first row, {layout.separator.join(layout.header)}, is ambiguous: it is "
            "either a header or a time step; add a header with column names"
        )
    return True


def _read_body(
    path: Path, stream: io.StringIO, layout: _Layout, mark: str, numeric: list[int]
) -> pd.DataFrame:
    """Return the non-empty data rows of `stream`, indexed by line number."""
    stream.seek(0)
    for _ in range(layout.first_line - 1):
        stream.readline()
    width = max(map(len, [layout.header, *layout.preview]))
    try:
        frame = pd.read_csv(
            stream,
            sep=layout.separator,
            names=range(width),
            index_col=False,
            dtype=dict.fromkeys(set(range(width)).difference(numeric), str),
            decimal=mark,
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path}, counting from line {layout.first_line}: {error}") from error
    frame.index += layout.first_line
    text = frame.select_dtypes(exclude="number").columns
    frame[text] = frame[text].replace(r"^\s+$", np.nan, regex=True)
    return frame.dropna(how="all")
