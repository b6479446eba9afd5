"""Saving and loading: one ``.npz`` of arrays with a JSON manifest, and no pickle.

The layout is in ``docs/file-format.md``, and the stored names are in `schema`.
"""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from sufl_jax.core.binding import Bound, bind
from sufl_jax.optimize.status import Status
from sufl_jax.runtime.atomic_files import atomic_write
from sufl_jax.serialization.archive import make_corruption_error, read_manifest, read_named_arrays
from sufl_jax.serialization.privacy import warn_of_stored_samples
from sufl_jax.serialization.schema import VERSION, find_record, resolve_functions, resolve_record

FORMAT = "sufl_jax"
Functions = Mapping[str, Callable[..., Any]]


def save(path: str | Path, item: object, *, functions: Functions | None = None) -> None:
    """Write ``item`` atomically, so that a crash leaves any existing file intact.

    Args:
        path: The output file.
        item: A model, layer, stack, PCANet, classifier or learner's result.
        functions: Custom functions and dataclasses by name; pass the same to `load`. Code is never
            stored, only dataclass fields and options that were set with `bind`.

    Raises:
        ValueError: ``item`` contains an unsupported value, or a callable not in ``functions``.
    """
    if not is_dataclass(item):
        raise ValueError(f"cannot save a {type(item).__name__}; item must be a fitted component")
    arrays: dict[str, Any] = {}
    content = _encode_value(item, arrays, functions or {})
    manifest = json.dumps({"format": FORMAT, "version": VERSION, "content": content})
    with atomic_write(path) as file:
        np.savez(file, manifest=np.array(manifest), **arrays)
    warn_of_stored_samples(path, item)


def load(path: str | Path, *, functions: Functions | None = None) -> Any:
    """Return the object that `save` wrote to ``path``. No code from the file is executed.

    ``functions`` maps names to the custom functions and dataclasses that the file references.

    Raises:
        ValueError: The file is corrupt, has a newer format, or needs a name not in ``functions``.
    """
    path = Path(path).expanduser()
    manifest = read_manifest(path)
    try:
        version = int(manifest["version"]) if manifest["format"] == FORMAT else 0
    except (ValueError, KeyError, TypeError) as error:
        raise make_corruption_error(path) from error
    if version < 1:
        raise ValueError(f"{path} is not a file of sufl_jax")
    if version > VERSION:
        raise ValueError(f"{path} has format {version}, newer than {VERSION}; upgrade sufl_jax")
    try:
        return _decode_value(
            manifest["content"], read_named_arrays(path, manifest), functions or {}
        )
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is corrupt: its manifest is invalid at {error}") from error


def _encode_value(value: Any, arrays: dict[str, np.ndarray], custom: Functions) -> Any:
    def encode_child(child: Any) -> Any:
        return _encode_value(child, arrays, custom)

    def store_array(kind: str, array: ArrayLike) -> dict[str, str]:
        name = f"a{len(arrays)}"
        arrays[name] = np.asarray(array)
        if arrays[name].dtype.kind in "OV":
            raise ValueError(f"cannot save an array of {arrays[name].dtype}; convert it first")
        return {"type": kind, "name": name}

    if isinstance(value, Status):
        return {"type": "status", "value": value.value}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return store_array("array", value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple) and value and all(isinstance(v, np.generic) for v in value):
        return store_array("labels", value)
    if type(value) in (tuple, list):
        return [encode_child(child) for child in value]
    if isinstance(value, dict):
        return {"type": "dict", "items": [encode_child(pair) for pair in value.items()]}
    if isinstance(value, Bound) and not value.options:
        return encode_child(value.function)
    if record := find_record(value):
        attributes = record.attributes.items()
        encoded = {key: encode_child(getattr(value, name)) for key, name in attributes}
        return {"type": record.name, "fields": encoded}
    function: Any
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        kind, function, members = "user record", type(value), value._asdict()
    elif isinstance(value, Bound):
        kind, function, members = "user function", value.function, value.options
    elif is_dataclass(value) and not isinstance(value, type):
        kind, function = "user record", type(value)
        members = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    elif isinstance(value, functools.partial) and not value.args:
        kind, function, members = "user partial", value.func, value.keywords
    else:
        kind, function, members = "user function", value, {}
    if callable(function):
        options = {name: encode_child(child) for name, child in members.items()}
        for node_type, table in [("function", resolve_functions()), (kind, custom)]:
            for name in (name for name, candidate in table.items() if candidate is function):
                return {"type": node_type, "name": name, "options": options}
        name = getattr(function, "__name__", type(function).__name__)
        if getattr(function, "__closure__", None):
            raise ValueError(
                f"cannot store the closure {name}, since files contain no code; "
                "return sufl.bind(function, NAME=ARRAY), with a module-level function"
            )
        raise ValueError(
            f"cannot store the custom callable {name}, since files contain no code; "
            f'pass functions={{"{name}": {name}}} to both save and load'
        )
    raise ValueError(f"cannot store {value!r}; use numbers, strings or arrays")


def _decode_value(node: Any, arrays: Mapping[str, np.ndarray], custom: Functions) -> Any:
    def decode_children(nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: _decode_value(child, arrays, custom) for name, child in nodes.items()}

    if isinstance(node, list):
        return tuple(_decode_value(child, arrays, custom) for child in node)
    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "array":
            array = arrays[node["name"]]
            return jax.device_put(array) if array.dtype == np.float32 else array
        case "labels":
            return tuple(arrays[node["name"]])
        case "status":
            return Status(node["value"])
        case "dict":
            return dict(_decode_value(node["items"], arrays, custom))
        case "function":
            return bind(resolve_functions()[node["name"]], **decode_children(node["options"]))
        case "user function" | "user partial" | "user record" as kind:
            if (name := node["name"]) not in custom:
                raise ValueError(
                    f'the file requires a custom function: pass functions={{"{name}": ...}} '
                    "to load, or --functions FILE.py"
                )
            options = decode_children(node["options"])
            if kind != "user record":
                binder: Any = bind if kind == "user function" else functools.partial
                return binder(custom[name], **options)
            if not (is_dataclass(custom[name]) or hasattr(custom[name], "_fields")):
                raise ValueError(f"the file requires {name} to be a dataclass or a NamedTuple")
            return custom[name](**options)
    record = resolve_record(node["type"])
    values = decode_children(node["fields"])
    return record.cls(**{record.attributes[name]: value for name, value in values.items()})
