"""Short reprs of records that contain arrays."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from sufl_jax.core.binding import Bound

LINE_WIDTH, MAX_ITEMS, MAX_DEPTH = 100, 6, 2
# Internal fields, which a summary omits.
HIDDEN_FIELDS = {"advice", "adjustment", "scaling", "min_amplitude", "sources", "reading", "sketch"}


def format_summary(record: Any) -> str:
    """Return a repr of the dataclass or named tuple `record`, with one short line per field.

    An array appears as its dtype and shape. Fields that are None or at their default are omitted.
    """
    if not _is_record(record):
        return object.__repr__(record)
    lines = []
    for name, value in _get_fields(record).items():
        if type(value) is tuple and 0 < len(value) <= MAX_ITEMS and _is_record(value[0]):
            lines += [f"  {name}=(", *(f"    {_format_value(item)}," for item in value), "  ),"]
        else:
            lines.append(f"  {name}={_format_value(value)}{_describe_contents(name, value)},")
    return "\n".join([f"{type(record).__name__}(", *map(_shorten_line, lines), ")"])


def set_summary_repr[T: type](cls: T) -> T:
    """Return the class `cls`, with `format_summary` as its repr."""
    cls.__repr__ = format_summary  # type: ignore[assignment]
    return cls


class Summarized(Protocol):
    """A base class that applies `set_summary_repr` to each subclass without a custom repr."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__repr__ in (object.__repr__, format_summary):
            set_summary_repr(cls)  # `dataclass` replaces a repr that is only inherited


def _is_record(value: object) -> bool:
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
    return is_record and not isinstance(value, type)


def _get_fields(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        defaults = dict.fromkeys(record._fields) | record._field_defaults  # type: ignore[attr-defined]
    else:
        defaults = {f.name: f.default for f in dataclasses.fields(record) if f.repr}
    values = {name: getattr(record, name) for name in defaults if name not in HIDDEN_FIELDS}
    return {name: value for name, value in values.items() if _is_set(value, defaults[name])}


def _is_set(value: object, default: object) -> bool:
    if isinstance(value, tuple | dict):
        return bool(value)
    is_plain = type(value) is type(default) and type(value) in (bool, int, float, str)
    return value is not None and not (is_plain and value == default)


def _format_value(value: Any, depth: int = 1) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        if value.shape or not _is_concrete(value):
            return f"{value.dtype}[{','.join(map(str, value.shape))}]"
        value = value.item()
    if isinstance(value, Bound):
        return _format_call(_format_value(value.function), value.options, depth)
    if isinstance(value, functools.partial):
        return f"partial({_format_value(value.func, depth)}, ...)"
    if _is_record(value):
        return _format_call(type(value).__name__, _get_fields(value), depth)
    if isinstance(value, Mapping):
        return f"{{{_join_items([f'{k!r}: {_format_value(value[k], depth)}' for k in value])}}}"
    if isinstance(value, tuple | list):
        items = [_format_value(item, depth) for item in value[: MAX_ITEMS + 1]]
        return f"({_join_items(items, len(value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        return f"{value:.4g}"
    return repr(str(value)) if isinstance(value, str) else getattr(value, "__name__", repr(value))


def _format_call(name: str, fields: Mapping[str, Any], depth: int) -> str:
    """Format `name(fields)`. Below `MAX_DEPTH`, only the first field is shown."""
    shown = [*fields.items()][: None if depth < MAX_DEPTH else 1]
    items = [f"{field}={_format_value(value, depth + 1)}" for field, value in shown]
    return f"{name}({', '.join(items + ['...'] * (len(shown) < len(fields)))})" if fields else name


def _join_items(items: list[str], count: int | None = None) -> str:
    remaining = (count or len(items)) - MAX_ITEMS
    return ", ".join(items[:MAX_ITEMS] + [f"... {remaining:,} more"] * (remaining > 0))


def _describe_contents(name: str, value: Any) -> str:
    """Return the first and last loss of a `history`, or the class count of labels."""
    if not (_is_concrete(value) and value.ndim == 1 and len(value)):
        return ""
    if name in ("y_train", "y_test"):
        return f" in {len(set(value.tolist())):,} classes"
    return f" from {float(value[0]):.6g} to {float(value[-1]):.6g}" if name == "history" else ""


def _is_concrete(value: object) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    return is_array and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)  # type: ignore[attr-defined]


def _shorten_line(line: str) -> str:
    """Cut `line` after an item, to about `LINE_WIDTH` characters, and close its parentheses."""
    if len(line) <= LINE_WIDTH:
        return line
    match = re.match(rf"(.{{1,{LINE_WIDTH - 10}}}), (?!\d)", line)  # not inside a shape
    start = match[1] if match else line[: LINE_WIDTH - 10]
    return f"{start}, ...{')' * (start.count('(') - start.count(')'))},"
