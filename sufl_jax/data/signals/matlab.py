"""Select the signal, its time vector and its sampling rate among the variables of a .mat file."""

import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sufl_jax.core.validation import normalize_column_name
from sufl_jax.data.tables.columns import MIN_ROW_COUNT, Role, Selection, find_non_features

RATE_NAME = re.compile(r"(fs|sr|srate|sfreq|fsamp(le)?|sampl(e|ing)(rate|freq(uency)?))(hz)?")
AMBIGUOUS_RATE_NAME = re.compile(r"rate|freq(uency)?")  # may be a shaft or mains frequency
OBJECT_TYPE = re.compile(r"'(table|timetable|timeseries|dataset)'")


def flatten_variables(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array nested in the structs and cells of `value`, with a name like `run(2).x`."""
    if isinstance(value, dict):
        for key in (key for key in value if not key.startswith("__")):
            yield from flatten_variables(value[key], f"{name}.{key}" if name else key)
    elif hasattr(value, "_fieldnames"):
        yield from flatten_variables({key: getattr(value, key) for key in value._fieldnames}, name)
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for number, element in enumerate(value if isinstance(value, list) else value.flat, 1):
            yield from flatten_variables(element, f"{name}({number})")
    elif isinstance(value, np.ndarray | int | float):
        yield name, np.asarray(value)


def select_variables(
    path: Path, variables: dict[str, np.ndarray], patterns: str | None, keep: Selection
) -> tuple[list[str], dict[str, Role]]:
    """Return the signal names in `variables`, and the roles of same-length non-feature vectors.

    `patterns` is a comma-separated list of globs; the first that matches an array is used.
    """
    arrays = {
        n: a for n, a in variables.items() if a.dtype.kind in "buifc" and a.size >= MIN_ROW_COUNT
    }
    vectors = {n: a for n, a in arrays.items() if a.ndim == 1 and a.dtype.kind != "c"}
    retained = [n for n in vectors for key in keep if _matches_glob(n, str(key))]
    roles = find_non_features(vectors, retained, is_series=True)
    candidates = [name for name in arrays if name not in roles]

    def match_names(pattern: str) -> list[str]:
        names = [n for n in arrays if _matches_glob(n, pattern.strip())]
        return sorted([n for n in names if n in candidates] or (names if patterns else []))

    for name, value in variables.items():
        if not patterns and value.dtype.names and (kind := OBJECT_TYPE.search(repr(value))):
            raise ValueError(
                f"{path}: {name} is a MATLAB {kind[1]}, which cannot be read; save it as a numeric "
                "array (table2array) or as CSV (writetable), or select an array with --variable"
            )
    if not candidates and not patterns:
        raise ValueError(f"{path} has no numeric signal, only {', '.join(variables) or 'text'}")
    selected = next(filter(None, map(match_names, (patterns or "*").split(","))), [])
    lengths = {max(arrays[name].shape) for name in selected}
    if len(lengths) == 1 and (patterns or len(selected) == 1):
        return selected, {
            n: role for n, role in roles.items() if len(arrays[n]) in lengths and n not in selected
        }
    example = next(iter(selected or candidates), "NAME")
    wildcard = re.sub(r"^\w*\d_", "*", example)  # also matches in files with another number
    pattern = wildcard if len(match_names(wildcard)) == 1 else example
    suggestion = f"{example},{patterns}" if patterns else pattern
    listing = ", ".join(n for n in arrays if n in (selected or arrays)) or "no signal array"
    raise ValueError(
        f"{path} contains {listing}; select arrays of one length with --variable, as in "
        f"--variable '{suggestion}'"
    )


def _matches_glob(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name.lower(), pattern.lower())


def find_rate(variables: dict[str, np.ndarray], signal_name: str) -> tuple[dict[str, float], bool]:
    """Return the candidate sampling rates in `variables`, and whether the rate is unambiguous.

    Scalars in the same struct as `signal_name` take precedence.
    """
    scalars = {
        name: float(value.item())
        for name, value in variables.items()
        if value.size == 1 and value.dtype.kind in "uif" and 0 < value.item() < np.inf
    }
    fields = {name: normalize_column_name(name.split(".")[-1]) for name in scalars}
    for pattern in (RATE_NAME, AMBIGUOUS_RATE_NAME):
        rates = {n: v for n, v in scalars.items() if pattern.fullmatch(fields[n])}
        struct = signal_name.rpartition(".")[0]
        if rates := {n: v for n, v in rates.items() if n.rpartition(".")[0] == struct} or rates:
            return rates, pattern is RATE_NAME and len(set(rates.values())) == 1
    return {}, False
