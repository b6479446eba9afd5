"""CSV output that is safe from formula injection."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

import numpy as np

NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escape_formula(value: object) -> str:
    """Return `value` as a string that a spreadsheet does not evaluate as a formula.

    >>> escape_formula("=1+1"), escape_formula(-1)
    ("'=1+1", '-1')
    """
    text = str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not NUMBER_PATTERN.fullmatch(text) else text


def write_rows(stream: TextIO, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to `stream` as CSV, with all strings quoted and escaped."""
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in chain([header], rows):
        writer.writerow(
            v if isinstance(v, int | float | np.number) else escape_formula(v) for v in row
        )
