"""Detect the format of a data source and call its loader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sufl_jax.core.binding import check_options, forwards_options, has_parameter
from sufl_jax.data.builtin.casia import list_gnt_files, read_casia, split_as_in_paper
from sufl_jax.data.builtin.cifar10 import read_cifar10
from sufl_jax.data.builtin.digits import read_digits
from sufl_jax.data.builtin.mnist import read_mnist_like
from sufl_jax.data.builtin.smallnorb import read_smallnorb
from sufl_jax.data.builtin.tfds import read_tfds
from sufl_jax.data.dataset import Dataset, TargetFormat
from sufl_jax.data.images.image_directory import read_image_directory
from sufl_jax.data.npz import read_npz
from sufl_jax.data.signals.recording import TEXT_EXTENSIONS
from sufl_jax.data.signals.recording_datasets import (
    has_recordings,
    read_archive,
    read_long_table,
    read_recordings,
)
from sufl_jax.data.signals.ucr import find_archive_files
from sufl_jax.data.tables.labeled_table import read_table

BUILTIN_NAMES = ("digits", "cifar10", "mnist", "fashion-mnist", "smallnorb", "casia")
BUILTIN_PREFIX = "builtin:"
SIGNAL_FORMATS = ("ucr", "recordings", "long_table")

# By format. The first argument is the source's path or, for a named dataset, `data_dir`.
LOADERS: dict[str, Callable[..., Dataset]] = {
    "digits": lambda _: read_digits(),
    "cifar10": read_cifar10,
    "mnist": partial(read_mnist_like, "mnist"),
    "fashion-mnist": partial(read_mnist_like, "fashion-mnist"),
    "smallnorb": read_smallnorb,
    "casia": read_casia,
    "tfds": read_tfds,
    "ucr": read_archive,
    "recordings": read_recordings,
    "images": read_image_directory,
    "npz": read_npz,
    "table": read_table,
    "long_table": read_long_table,
}


@forwards_options
def load(
    source: str | Path,
    data_dir: str | Path | None = None,
    *,
    seed: int = 0,
    split: bool = True,
    detailed: bool = False,
    target: TargetFormat | None = None,
    **options: Any,
) -> Dataset:
    """Load a named dataset, a directory or a file.

    Args:
        source: A built-in name, `tfds:NAME`, a directory, or an `.npz`, `.gnt`, `.ts` or CSV file.
        data_dir: The location of a named dataset, or the base directory of a relative path.
        seed: The seed of the test split, and of the selection of `classes`.
        split: Whether to hold out a stratified 20% if the source has no test set.
        detailed: Whether to read images at the resolution that the `auto` recipe uses.
        target: The input format of a fitted extractor, to which files are converted.
        **options: Loader options, such as `classes`, `stereo`, `image_size`, `label` or `groups`.

    Returns:
        A `Dataset` of NumPy arrays.

    Raises:
        ValueError: If the source is missing, ambiguous or corrupt, or an option does not apply.

    >>> load("digits").x_train.shape
    (1438, 8, 8, 1)
    """
    directory = Path(data_dir).expanduser() if data_dir else None
    format_name, path = detect_format(source, directory, has_window="window" in options)
    if format_name not in LOADERS:
        raise ValueError(f"{path} is not a directory or an .npz, .gnt, .ts or CSV file")
    if format_name in ("smallnorb", "casia") and not (path or directory):
        raise ValueError(f"{format_name} is not downloaded; pass its directory with --data-dir")
    loader = partial(LOADERS[format_name], path or directory)
    if format_name == "tfds":
        loader = partial(loader, str(source).partition(":")[2])
    check_options(loader, options, f"the reader of {source}")
    shared = {"seed": seed, "detailed": detailed, "target": target}
    dataset = loader(**options, **{n: v for n, v in shared.items() if has_parameter(loader, n)})
    if len(dataset.x_test) or not split:
        return dataset
    return split_as_in_paper(dataset, seed) if format_name == "casia" else dataset.hold_out(seed)


def detect_format(
    source: str | Path, data_dir: Path | None, *, has_window: bool = False, signals: bool = True
) -> tuple[str, Path | None]:
    """Return the format of `source`, and its path unless it is a named dataset.

    The format is a key of `LOADERS` or, for a file without labels, `"npy"` or `"image"`.
    With `has_window`, a CSV row is a time step. `signals=False` skips UCR files and recordings.
    """
    if (path := resolve_path(source, data_dir)) is None:
        return _normalize_name(source).partition(":")[0], None
    if list_gnt_files(path):
        return "casia", path
    if signals and find_archive_files(path):
        return "ucr", path
    if path.is_dir():
        return "recordings" if signals and has_recordings(path) else "images", path
    if (extension := path.suffix.lower()) in TEXT_EXTENSIONS:
        return "long_table" if has_window else "table", path
    return {".npz": "npz", ".npy": "npy"}.get(extension, "image"), path


def resolve_path(source: str | Path, data_dir: Path | None) -> Path | None:
    """Return the existing path that `source` denotes, or None for a named dataset."""
    name, path = _normalize_name(source), (data_dir or Path()) / Path(source).expanduser()
    # Under --data-dir, a directory named after a dataset contains that dataset's files.
    if name in BUILTIN_NAMES and path.exists() and (data_dir is None or name == "digits"):
        raise ValueError(
            f"{source} is both a path and a built-in dataset; "
            f"write ./{source} or {BUILTIN_PREFIX}{name}"
        )
    if name in BUILTIN_NAMES or name.startswith("tfds:"):
        return None
    if not path.exists():
        names = ", ".join(BUILTIN_NAMES)
        raise ValueError(f"{path} is neither a path nor one of {names}, tfds:NAME")
    return path


def _normalize_name(source: str | Path) -> str:
    name = source.lower().removeprefix(BUILTIN_PREFIX) if isinstance(source, str) else ""
    return {"cifar-10": "cifar10", "fashion_mnist": "fashion-mnist"}.get(name, name)
