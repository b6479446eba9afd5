"""Read MNIST and Fashion-MNIST from IDX files."""

from pathlib import Path

import numpy as np

from sufl_jax.data.builtin.download import Source, download_file
from sufl_jax.data.dataset import Dataset
from sufl_jax.data.files import open_binary, require_file

FILES = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]
SOURCES = {
    "mnist": (
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        [
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ],
    ),
    "fashion-mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        [
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ],
    ),
}


def read_mnist_like(name: str, directory: Path | None = None) -> Dataset:
    """Read dataset `name` (`mnist` or `fashion-mnist`) from `directory` or the download cache."""
    if directory is None:
        directory = _download_dataset(name)
    # Both datasets use the same file names, so prefer the subdirectory named after this one.
    matches = (d for d in directory.glob("*/") if _normalize_name(d.name) == _normalize_name(name))
    root = next(matches, directory)
    paths = [require_file(root, f, f.replace("-idx", ".idx")) for f in FILES]
    other = {_normalize_name(source) for source in SOURCES} - {_normalize_name(name)}
    if other & {_normalize_name(component) for component in paths[0].relative_to(directory).parts}:
        raise ValueError(f"{directory} contains no {name}, only {paths[0]}")
    x_train, y_train, x_test, y_test = map(read_idx, paths, [3, 1, 3, 1], strict=True)
    if len(x_train) != len(y_train) or len(x_test) != len(y_test):
        raise ValueError(f"{paths[0].parent} contains different numbers of images and labels")
    return Dataset(x_train[..., None], y_train, x_test[..., None], y_test)


def _download_dataset(name: str) -> Path:
    url, digests = SOURCES[name]
    sources = [Source(f"{url}{file}.gz", md5) for file, md5 in zip(FILES, digests, strict=True)]
    paths = [download_file(name, [source]) for source in sources]
    return paths[0].parent


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalpha, name.lower()))


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """Read the IDX file at `path`, which contains one uint8 array with `ndim` axes."""
    with open_binary(path) as file:
        if file.read_array("u1", 4).tolist() != [0, 0, 8, ndim]:
            raise file.make_parse_error(f"not an IDX file of bytes with {ndim} axes", 0)
        return file.read_array("u1", *file.read_array(">u4", ndim).tolist())
