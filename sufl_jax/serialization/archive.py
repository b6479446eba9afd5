"""Reading a model's ZIP archive within the limits of `docs/file-format.md`."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sufl_jax.data.npz import read_arrays

MAX_MANIFEST_BYTES = 1 << 26
MAX_UNNAMED_BYTES = 1 << 12  # format 1 files may contain a small unreferenced array
MAX_RATIO, SLACK_BYTES = 4, 1 << 20  # models are uncompressed, but may be recompressed
BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # others can exceed file_size


def read_manifest(path: Path) -> Any:
    """Validate the entry sizes and compression methods of `path`, then return its manifest."""
    entries, size = _list_entries(path), path.stat().st_size
    if (unpacked := sum(entry.file_size for entry in entries)) > MAX_RATIO * size + SLACK_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes but unpacks to {unpacked:,}, which exceeds the maximum "
            f"compression ratio of {MAX_RATIO}"
        )
    for entry in entries:
        if entry.compress_type not in BOUNDED_METHODS:
            raise ValueError(f"{path}: {entry.filename} is neither stored nor deflated")
        if entry.filename.lower() == "manifest.npy" and entry.file_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"{path}: its manifest is over {MAX_MANIFEST_BYTES:,} bytes")
    try:
        return json.loads(str(read_arrays(path, ["manifest"])["manifest"]))
    except (ValueError, KeyError, RecursionError) as error:
        raise make_corruption_error(path) from error


def read_named_arrays(path: Path, manifest: Any) -> dict[str, np.ndarray]:
    """Return the arrays in `path` that `manifest` references; raise ValueError for any other."""
    names = set(_iterate_array_names(manifest))
    expected = {f"{name}.npy" for name in (*names, "manifest")}
    unnamed = [entry for entry in _list_entries(path) if entry.filename not in expected]
    if sum(entry.file_size for entry in unnamed) > MAX_UNNAMED_BYTES:
        raise ValueError(f"{path} contains {unnamed[0].filename}, which is not in its manifest")
    try:
        return read_arrays(path, names)
    except ValueError as error:
        raise make_corruption_error(path) from error


def make_corruption_error(path: Path) -> ValueError:
    """Return the ValueError for a file at `path` that cannot be parsed."""
    return ValueError(f"{path} is truncated, corrupt, or not a file of sufl_jax")


def _list_entries(path: Path) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, RuntimeError, ValueError) as error:
        raise make_corruption_error(path) from error


def _iterate_array_names(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and node.get("type") in ("array", "labels"):
        yield node["name"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _iterate_array_names(child)
