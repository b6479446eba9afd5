"""Read NumPy `.npz` and `.npy` files."""

import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from sufl_jax.core import validation
from sufl_jax.data.dataset import Dataset
from sufl_jax.data.split_layout import Role, assign_splits, infer_role
from sufl_jax.data.tables.columns import Selection, drop_non_features
from sufl_jax.runtime import memory

SPLIT_NAME = re.compile("x_(train|val(id(ation)?)?|dev|test|unlabell?ed)")


def list_arrays(path: Path) -> list[str]:
    """Return the lowercase names of the arrays in the `.npz` file at `path`."""
    with _open_archive(path) as archive:
        return list(_index_entries(archive))


def read_arrays(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """Read the arrays `names` present in `path`, without pickle; large arrays are disk-backed."""
    with _open_archive(path) as archive:
        return {
            name: _read_array(archive.open(entry), entry.filename, entry.file_size)
            for name, entry in _index_entries(archive).items()
            if name in names
        }


def _index_entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {e.filename[:-4].lower(): e for e in archive.infolist() if e.filename.endswith(".npy")}


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is not a readable .npz file: {error}") from error


def read_npy(path: Path) -> np.ndarray:
    """Return the array in the `.npy` file at `path` as a read-only memory map."""
    try:
        with path.open("rb") as stream:
            _read_header(stream, "the array", path.stat().st_size)
        return np.load(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a readable .npy file: {error}") from error


def _read_header(stream: IO[bytes], name: str, size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError(f"{name} contains Python objects; save text with .astype(str)")
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"{name} is truncated: {size} bytes is too short for its shape {shape}")
    return shape, is_fortran, dtype


def _read_array(stream: IO[bytes], name: str, size: int) -> np.ndarray:
    with stream:
        shape, is_fortran, dtype = _read_header(stream, name, size)
        content = memory.allocate_array((math.prod(shape) * dtype.itemsize,), np.uint8)
        for chunk in memory.iterate_chunks(content):
            chunk[:] = np.frombuffer(stream.read(len(chunk)), np.uint8, len(chunk))
        return np.ndarray(shape, dtype, content, order="F" if is_fortran else "C")


def find_splits(names: Collection[str]) -> tuple[list[str], list[str], list[str]]:
    """Assign the sample arrays among ``names`` to the training, test and unlabeled sets."""
    roles: dict[str, Role] = {"x": "train"} if "x" in names and "x_train" not in names else {}
    roles |= {n: role for n in names if SPLIT_NAME.fullmatch(n) and (role := infer_role(n))}
    return assign_splits((role, name) for name, role in roles.items())


def read_npz(path: Path, *, groups: str | None = None, keep: Selection = ()) -> Dataset:
    """Read `x` and `y`, or pairs such as `x_train` and `y_train`, and `x_unlabeled` from `path`.

    `groups` is the name of the group ID array, or the prefix of arrays such as `GROUPS_train`.
    `keep` selects table columns that are retained even if detected as non-features.
    """
    available = list_arrays(path)
    train, test, unlabeled = find_splits(available)
    label_names = [f"y{name[1:]}" for name in train + test]
    if not ({"x", "x_train"} & set(train) and set(label_names) <= set(available)):
        raise ValueError(
            f"{path} must contain x and y, or x_train, y_train and a y for each other split, such "
            f"as x_test and y_test; it contains {', '.join(available)}"
        )
    arrays = read_arrays(path, [*train, *test, *unlabeled, *label_names])

    def join_samples(names: list[str]) -> np.ndarray:
        if len(shapes := {arrays[name].shape[1:] for name in names}) > 1:
            raise ValueError(f"{path}: {' and '.join(names)} differ in sample shape, {shapes}")
        splits = [arrays[name] for name in names]
        return memory.concatenate_rows(splits) if len(splits) > 1 else splits[0]

    def get_labels(name: str) -> np.ndarray:
        x, y = arrays[name], arrays[f"y{name[1:]}"]
        y = y.ravel() if y.ndim == 2 and 1 in y.shape else y
        if x.ndim < 2 or y.shape != x.shape[:1]:
            raise ValueError(
                f"{path}: y{name[1:]} {y.shape} must contain one label for each sample "
                f"of {name} {x.shape}"
            )
        return y.astype(str) if y.dtype.kind == "S" else y

    def join_split(names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        labels = np.concatenate([get_labels(name) for name in names])
        return join_samples(names), labels

    def join_groups(names: list[str]) -> np.ndarray:
        return np.concatenate([_read_groups(path, groups or "", n, len(arrays[n])) for n in names])

    pair = join_split(train)
    dataset = Dataset(*pair, *join_split(test)) if test else Dataset.from_training_set(*pair)
    if groups:
        dataset = dataset._replace(train_groups=join_groups(train))
        if any(f"{groups.lower()}{name[1:]}" in available for name in test):
            dataset = dataset._replace(test_groups=join_groups(test))
    dataset = dataset._replace(x_unlabeled=join_samples(unlabeled) if unlabeled else None)
    return drop_non_features(dataset, keep, path)


def _read_groups(path: Path, groups: str, split: str, count: int) -> np.ndarray:
    names = [f"{groups}_train", groups] if split in ("x", "x_train") else [groups + split[1:]]
    matches = list(read_arrays(path, [name.lower() for name in names]).values())
    if len(matches) != 1 or matches[0].size != count:
        raise ValueError(f"{path} must contain one array {' or '.join(names)} of {count} group IDs")
    return validation.check_labels(matches[0].ravel(), count, "groups").astype(str)
