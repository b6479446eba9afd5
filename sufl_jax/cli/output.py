"""Progress, settings, JSON and CSV output of the commands."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sufl_jax.classifiers.kernel.kernel_ridge import KernelRidge
from sufl_jax.classifiers.predictors import CustomClassifier
from sufl_jax.classifiers.ridge import Ridge
from sufl_jax.classifiers.svm import SVM
from sufl_jax.core.binding import Bound
from sufl_jax.core.patches import format_shape
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.pipeline.model import Model
from sufl_jax.reporting.csv_writer import write_rows
from sufl_jax.runtime.atomic_files import atomic_write
from sufl_jax.serialization.schema import find_function_name, find_record


def get_object_settings(item: object) -> Any:
    """Return the settings of `item` as JSON values, with arrays replaced by their shapes."""
    match item:
        case Model():
            settings = get_object_settings({"features": item.extractor, "classifier": item.svm})
            settings["choices"] = item.describe_settings()
            return settings | ({"columns": item.columns} if item.columns else {})
        case InputSpec():
            low, high = (item.adjustment.unscale_values(bound) for bound in (item.low, item.high))
            bounds = {"shape": item.shape, "low": float(low.min()), "high": float(high.max())}
            return bounds | {"adjusted": not item.adjustment.is_identity, "pictures": item.pictures}
        case SVM() | Ridge() | KernelRidge() | CustomClassifier():
            names = "C", "alpha", "gamma", "status", "sharpness"
            fit = {
                name: get_object_settings(vars(item)[name]) for name in names if name in vars(item)
            }
            return {"classes": get_object_settings(item.classes), "features": item.width} | fit
        case Bound():
            name = find_function_name(item.function) or getattr(item.function, "__name__", "")
            return {"name": name} | get_object_settings(item.options)
        case dict():
            keys = [key for key in item if key not in ("history", "snapshots")]
            return {key: get_object_settings(item[key]) for key in keys}
        case np.ndarray() | np.generic() | jax.Array():
            return format_shape(item.shape) if item.ndim else item.item()
        case tuple() if any(map(is_dataclass, item)):
            return get_object_settings(dict(enumerate(item, 1)))
        case tuple():
            return tuple(map(get_object_settings, item))
    if not is_dataclass(item):
        return find_function_name(item) or item
    counts = {"filters": len(item.filters)} if hasattr(item, "filters") else {}
    if record := find_record(item):
        stored = {name: getattr(item, attribute) for name, attribute in record.attributes.items()}
        return {"name": record.name} | get_object_settings(stored) | counts
    return {"name": type(item).__name__} | get_object_settings(vars(item)) | counts


def format_settings_tree(settings: dict[str, Any], indent: str = "") -> str:
    """Format nested `settings` as indented lines."""
    return "".join(
        f"{indent}{name}:\n{format_settings_tree(value, indent + '  ')}"
        if isinstance(value, dict)
        else f"{indent}{name}: {value}\n"
        for name, value in settings.items()
    )


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path`, converting non-JSON types, such as paths, to strings."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=1, ensure_ascii=False, default=str).encode() + b"\n")


def write_csv(
    path: Path | None, header: Sequence[object], rows: Iterable[Sequence[object]]
) -> None:
    """Write `header` and `rows` to `path`, or to stdout if `path` is None."""
    if path is None:
        return write_rows(sys.stdout, header, rows)
    with atomic_write(path) as file:
        stream = io.TextIOWrapper(file, "utf-8", newline="", write_through=True)
        write_rows(stream, header, rows)
