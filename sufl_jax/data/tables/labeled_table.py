"""Datasets from CSV files with a label column."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sufl_jax.core.validation import normalize_column_name
from sufl_jax.data.dataset import Dataset, TargetFormat
from sufl_jax.data.tables.text import MISSING_MARKERS


def read_table(
    path: Path,
    *,
    label: str | None = None,
    groups: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    unlabeled: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    target: TargetFormat | None = None,
) -> Dataset:
    """Read the rows of `path` as samples, unlabeled if column `label` is empty or `unlabeled`."""
    from sufl_jax.data.tables.csv_reader import read_columns  # pandas is slow to import

    if label is None:
        raise ValueError(f"{path}: pass the name of the label column with --label")
    options: dict[str, Any] = {"decimal": decimal, "encoding": encoding}
    options |= {"columns": target.columns} if target else {}
    x, labels, columns, row_groups = read_columns(
        path, label=label, groups=groups, ignore=ignore, keep=keep, **options
    )
    mask = (labels != "") & (labels != (unlabeled or ""))
    check_class_names(path, label, np.unique(labels[mask]).tolist(), unlabeled)
    return Dataset.from_training_set(x[mask], labels[mask])._replace(
        x_unlabeled=None if mask.all() else x[~mask],
        columns=columns,
        train_groups=normalize_groups(path, groups, row_groups, mask)[mask] if groups else None,
        train_names=np.flatnonzero(mask) + 1,
    )


def normalize_groups(
    path: Path, column: str, row_groups: np.ndarray, is_labeled: np.ndarray
) -> np.ndarray:
    """Normalize the names in `row_groups`, so that spelling variants do not leak across splits."""
    if (missing := is_labeled & (row_groups == "")).any():
        row = missing.argmax() + 1
        raise ValueError(f"{path}: row {row} has a label, but no value in column {column!r}")
    names, indices = np.unique(row_groups, return_inverse=True)
    return np.array([_normalize_value(name) for name in names])[indices]


def check_class_names(path: Path, label: str, classes: list[str], unlabeled: str | None) -> None:
    """Raise ValueError if `classes` is empty or has a missing-value marker or spelling variant."""
    if not classes:
        raise ValueError(f"{path}: column {label!r} contains no labels")
    if unlabeled is None and (markers := [c for c in classes if c.lower() in MISSING_MARKERS]):
        raise ValueError(
            f"{path}: label {markers[0]!r} is ambiguous: if it marks unlabeled rows, pass "
            f"--unlabeled '{markers[0]}'; if it is a class, pass --unlabeled ''"
        )
    spellings: dict[str, str] = {}
    for name in classes:  # single letters are exempt: "a" and "A" may be distinct classes
        other = spellings.setdefault(_normalize_value(name) if len(name) > 1 else name, name)
        if other != name:
            raise ValueError(
                f"{path}: labels {other!r} and {name!r} are ambiguous: they normalize to one class "
                "name; use identical or distinct names"
            )


def _normalize_value(value: str) -> str:
    return re.sub(r"\.0*$", "", normalize_column_name(value))
