"""Read small NORB from its original `.mat` files, which are not in MATLAB's format."""

from pathlib import Path

import numpy as np

from sufl_jax.data.dataset import Dataset
from sufl_jax.data.files import open_binary, require_file

CLASSES = np.array(["animal", "human", "plane", "truck", "car"])
SPLIT_PREFIXES = [
    "smallnorb-5x46789x9x18x6x2x96x96-training",
    "smallnorb-5x01235x9x18x6x2x96x96-testing",
]
DTYPES = {0x1E3D4C55: "u1", 0x1E3D4C54: "<i4"}


def read_smallnorb(directory: Path, *, stereo: bool = False) -> Dataset:
    """Read small NORB from `directory`: one image per view or, with `stereo`, two-channel pairs."""
    train, test = (_read_split(directory, prefix, stereo) for prefix in SPLIT_PREFIXES)
    return Dataset(*train, *test)


def _read_split(directory: Path, prefix: str, stereo: bool) -> tuple[np.ndarray, np.ndarray]:
    label_path = require_file(directory, f"{prefix}-cat.mat")
    image_path = require_file(directory, f"{prefix}-dat.mat")
    labels, pairs = read_matrix(label_path, 1), read_matrix(image_path, 4)
    if len(labels) != len(pairs) or not np.isin(labels, range(len(CLASSES))).all():
        raise ValueError(f"{label_path} must contain one class in 0..4 per pair of {image_path}")
    if stereo:
        return np.moveaxis(pairs, 1, -1), CLASSES[labels]
    return pairs.reshape(-1, *pairs.shape[2:], 1), CLASSES[labels.repeat(pairs.shape[1])]


def read_matrix(path: Path, ndim: int) -> np.ndarray:
    """Read the small NORB file at `path`, which contains one array with `ndim` axes."""
    with open_binary(path) as file:
        magic, rank = file.read_array("<i4", 2).tolist()
        if magic not in DTYPES or rank != ndim:
            raise file.make_parse_error(f"not a small NORB matrix with {ndim} axes", 0)
        return file.read_array(DTYPES[magic], *file.read_array("<i4", max(3, ndim)).tolist()[:ndim])
