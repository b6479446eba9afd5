"""Read samples without requiring labels, for inference or unsupervised learning."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from jaxtyping import Shaped

from sufl_jax.core.binding import check_options
from sufl_jax.core.validation import is_traced
from sufl_jax.data.dataset import Dataset, TargetFormat
from sufl_jax.data.files import check_no_unread_data, select_training_files
from sufl_jax.data.images.image_directory import (
    list_image_files,
    list_prediction_files,
    read_image_splits,
    read_images,
)
from sufl_jax.data.images.resize import get_resize_function
from sufl_jax.data.npz import find_splits, list_arrays, read_arrays, read_npy
from sufl_jax.data.signals.recording import EXTENSIONS
from sufl_jax.data.signals.recording_datasets import read_recordings
from sufl_jax.data.sources import LOADERS, SIGNAL_FORMATS, detect_format, load
from sufl_jax.data.tables.labeled_table import normalize_groups
from sufl_jax.runtime import memory

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


class Samples(NamedTuple):
    """Samples `x` with `names` (paths or indices); see `Dataset` for `columns`, `pictures`.

    `labels` contains each sample's label as a string (empty if missing), if the source has labels.
    """

    x: Shaped[np.ndarray, "n ..."]
    names: Sequence[str | int]
    columns: tuple[str, ...] = ()
    pictures: str | None = None
    labels: Shaped[np.ndarray, " n"] | None = None


def read_samples(
    source: str | Path,
    data_dir: Path | None = None,
    *,
    shape: tuple[int, ...] | None = None,
    columns: tuple[str, ...] = (),
    pictures: str | None = None,
    default_label: str | None = None,
    detailed: bool = False,
    target: TargetFormat | None = None,
    **options: Any,
) -> Samples:
    """Read `source` for a model with input `shape`, table `columns` and resize mode `pictures`.

    With a `shape`, return the test set if one exists; otherwise the training and unlabeled samples.
    """
    format_name, path = detect_format(source, data_dir, signals=False)
    true_labels = None
    if path is None or format_name == "casia":
        data = load(source, data_dir, split=False, **options)
        pictures = data.pictures
        if shape:
            x, true_labels = (data.x_test, data.y_test) if len(data.x_test) else data[:2]
        else:
            splits = [x for x in (data.x_train, data.x_unlabeled) if x is not None]
            x = _concatenate_splits(source, splits)
    elif format_name == "table":
        from sufl_jax.data.tables.csv_reader import read_columns

        check_options(read_columns, options, f"the reader of {path}")
        x, true_labels, columns, _ = read_columns(
            path, columns=columns, default_label=default_label, **options
        )
    elif format_name == "npy":
        x = read_npy(path)
    elif format_name == "npz":
        names = _select_npz_arrays(path, is_training=not shape)
        arrays = read_arrays(path, [*names, labels := f"y{names[0][1:]}"] if shape else names)
        true_labels = arrays.get(labels) if shape else None
        x = _concatenate_splits(source, [arrays[name] for name in names])
    else:
        files, size = [path], options.get("image_size")
        if format_name == "images":
            files, as_classes = list_image_files(path), options.get("folders_are_classes", False)
            if shape:
                files, true_labels = list_prediction_files(path, files, as_classes)
            else:
                check_no_unread_data(path, files)
                files = select_training_files(path, files, as_classes)
        if not files or (shape and len(shape) != 3):
            raise ValueError(f"{path} contains no images, or the model's input is not images")
        if shape:
            x = read_images(files, shape, resize=get_resize_function(pictures))
        else:
            (x, *_), pictures = read_image_splits(files, [], [], size, detailed, target)
        return Samples(x, [str(file) for file in files], (), pictures, true_labels)
    if x.ndim < 2:
        raise ValueError(f"{source} has shape {x.shape}; expected a leading batch axis")
    true_labels = (
        true_labels.ravel().astype(str)
        if true_labels is not None and true_labels.size == len(x)
        else None
    )
    return Samples(x, range(1, len(x) + 1), columns, pictures, true_labels)


def load_unlabeled(
    source: str | Path,
    data_dir: Path | None = None,
    *,
    detailed: bool = False,
    target: TargetFormat | None = None,
    **options: Any,
) -> Dataset:
    """Load the training and unlabeled samples of `source` as a training set with `y_train=None`."""
    no_labels: Any = None
    has_window = "window" in options
    format_name, path = detect_format(source, data_dir, has_window=has_window)
    is_file = format_name == "image" or (format_name == "npy" and has_window)
    if path and (format_name == "recordings" or (is_file and path.suffix.lower() in EXTENSIONS)):
        check_options(read_recordings, options, f"the reader of {source}")
        data = read_recordings(path, has_labels=False, target=target, **options)
        return data._replace(y_train=no_labels)
    if has_window or format_name in SIGNAL_FORMATS:
        options |= {"has_labels": False} if format_name == "long_table" else {}
        data = load(source, data_dir, split=False, target=target, **options)
        return data._replace(y_train=no_labels)
    if format_name != "table" and "unlabeled" in options:
        raise ValueError(f"--unlabeled requires labels; move those samples into {source}")
    loader = LOADERS[{"npy": "npz", "image": "images"}.get(format_name, format_name)]
    check_options(loader, options.keys() - {"keep"}, f"the reader of {source}")
    columns = target.columns if target else ()
    x, names, columns, pictures, _ = read_samples(
        source, data_dir, columns=columns, detailed=detailed, target=target, **options
    )
    data = Dataset(x, no_labels, x[:0], np.zeros(0), None, columns, pictures)
    groups = _read_groups(format_name, path, names, options) if options.get("groups") else None
    return data._replace(train_names=np.array(names), train_groups=groups)


def _read_groups(
    format_name: str, path: Any, names: Sequence[str | int], options: dict[str, Any]
) -> np.ndarray:
    """Return the group of each sample in `names`: its directory, or its value in the source."""
    name = options["groups"]
    if format_name == "images":
        return np.array([str(Path(str(file)).parent) for file in names])
    if format_name == "table":
        from sufl_jax.data.tables.csv_reader import parse_csv

        groups = parse_csv(path, **options)[2]
        return normalize_groups(path, name, groups, np.ones(len(groups), bool))
    candidates = [name.lower(), f"{name.lower()}_train"]
    arrays = read_arrays(path, candidates) if format_name == "npz" else {}
    if [len(array) for array in arrays.values()] != [len(names)]:
        raise ValueError(f"--groups {name}: the source has no such array of length {len(names)}")
    return arrays.popitem()[1]


def is_path_input(samples: object) -> TypeGuard[Paths]:
    """Return whether `samples` is a path, or a list, array or series of paths."""
    is_flat = isinstance(samples, list | tuple) or getattr(samples, "ndim", None) == 1
    first = next(iter(samples), None) if is_flat and not is_traced(samples) else samples  # type: ignore[call-overload]
    return isinstance(first, str | PathLike)


def read_paths(
    paths: Paths, shape: tuple[int, ...], columns: tuple[str, ...], pictures: str | None
) -> Shaped[np.ndarray, "n ..."]:
    """Read `paths`, one source or a list of image files, for a model with input `shape`."""
    if isinstance(paths, str | PathLike):
        return read_samples(Path(paths), shape=shape, columns=columns, pictures=pictures).x
    if len(shape) != 3:
        raise ValueError(
            f"a list of paths must name images, but the model's input shape is {shape}"
        )
    return read_images(_expand_paths(paths), shape, resize=get_resize_function(pictures))


def read_training_images(
    labeled: Paths, unlabeled: Any, detailed: bool, target: TargetFormat | None
) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the `labeled` and `unlabeled` images at one target size, and the resize mode."""
    if unlabeled is not None and len(unlabeled) and not is_path_input(unlabeled):
        raise ValueError(f"unlabeled must be paths if samples are paths, got {type(unlabeled)}")
    extra = [] if unlabeled is None else _expand_paths(unlabeled)
    (x, x_unlabeled, _), mode = read_image_splits(
        _expand_paths(labeled), extra, [], None, detailed, target
    )
    return x, x_unlabeled, mode


def _expand_paths(paths: Paths) -> list[Path]:
    if isinstance(paths, str | PathLike):
        raise ValueError(f"expected a list of image paths; read {paths} with sufl.data.load")
    return [Path(path).expanduser() for path in paths]


def _concatenate_splits(source: object, arrays: list[np.ndarray]) -> np.ndarray:
    if len({array.shape[1:] for array in arrays}) > 1:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"{source}: training and unlabeled samples differ in shape, {shapes}")
    return memory.concatenate_rows(arrays) if len(arrays) > 1 else arrays[0]


def _select_npz_arrays(path: Path, is_training: bool) -> list[str]:
    available = list_arrays(path)
    train, test, unlabeled = find_splits(available)
    if names := train + unlabeled if is_training else test or train:
        return names
    if len(available) == 1 and available != ["x_test"]:
        return available
    raise ValueError(f"{path} contains no x or x_train, only {', '.join(available)}")
