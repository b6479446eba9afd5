"""Read CASIA-HWDB handwriting from `.gnt` files."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sufl_jax.core.splits import make_validation_mask, rank_within_class
from sufl_jax.data.dataset import Dataset
from sufl_jax.data.duplicates import group_duplicates
from sufl_jax.data.files import list_files
from sufl_jax.data.images.resize import crop_to_ink
from sufl_jax.data.split_layout import assign_splits, infer_role_from_path

HEADER = struct.Struct("<I2sHH")
IMAGE_SIZE = (64, 64)
TRAINING_SAMPLES = 320
Record = tuple[str, int, int, int]  # character, offset of the pixels, width, height


def list_gnt_files(location: Path) -> list[Path]:
    """List the `.gnt` files under the directory `location`, or `location` if it is such a file."""
    if location.is_file():
        return [location] if location.suffix.lower() == ".gnt" else []
    return list_files(location, [".gnt"])


def read_casia(
    location: Path, *, classes: int | Sequence[str] | None = None, seed: int = 0
) -> Dataset:
    """Read the characters at `location` as 64×64 images with a bright foreground on zero.

    `classes` is a list of characters, or the number of classes to sample with `seed`.
    """
    files = list_gnt_files(location)
    train, test, unlabeled = assign_splits((infer_role_from_path(f, location), f) for f in files)
    if not train:
        raise ValueError(f"{location} contains no .gnt files" + " for training" * bool(files))
    selected = None if classes is None else _select_classes(train, classes, seed)
    x, y = _read_characters(train, selected)
    dataset = (
        Dataset(x, y, *_read_characters(test, selected))
        if test
        else Dataset.from_training_set(x, y)
    )
    x_unlabeled = _read_characters(unlabeled, None)[0] if unlabeled else None
    return dataset._replace(x_unlabeled=x_unlabeled, pictures="ink")


def split_as_in_paper(dataset: Dataset, seed: int) -> Dataset:
    """Split `dataset` by `seed`: 320 training samples per class of at least 340, otherwise 80%."""
    rank, size = rank_within_class(dataset.y_train, seed)
    is_large = size >= TRAINING_SAMPLES + 20
    default_mask = make_validation_mask(dataset.y_train, seed)
    is_test = np.where(is_large, rank >= TRAINING_SAMPLES, default_mask)
    if (groups := group_duplicates(dataset.x_train)) is not None:  # duplicates join the first copy
        is_test = is_test[np.unique(groups, return_index=True)[1]][groups]
    return dataset.split(is_test)


def _select_classes(paths: list[Path], classes: int | Sequence[str], seed: int) -> set[str]:
    available = {record[0] for p in paths for record in _iterate_records(p, p.read_bytes())}
    if isinstance(classes, int):
        if not 2 <= classes <= len(available):
            raise ValueError(f"classes must be from 2 to {len(available)}, got {classes}")
        return set(np.random.default_rng(seed).choice(sorted(available), classes, replace=False))
    if missing := set(classes) - available:
        raise ValueError(f"the .gnt files contain no {' '.join(sorted(missing))}")
    return set(classes)


def _iterate_records(path: Path, content: bytes) -> Iterator[Record]:
    offset = 0
    while offset < len(content) or not offset:
        if offset + HEADER.size > len(content):
            raise ValueError(f"{path}, byte {offset}: the record is truncated")
        size, tag, width, height = HEADER.unpack_from(content, offset)
        character = tag.rstrip(b"\0").decode("gbk", "backslashreplace")
        if size != HEADER.size + width * height or not width * height:
            raise ValueError(f"{path}, byte {offset}: not a .gnt record")
        if offset + size > len(content):
            raise ValueError(f"{path}, byte {offset}: the record is truncated")
        yield character, offset + HEADER.size, width, height
        offset += size


def _read_characters(paths: list[Path], selected: set[str] | None) -> tuple[np.ndarray, np.ndarray]:
    images, labels = [], []
    for path in paths:
        content = path.read_bytes()
        for character, offset, width, height in _iterate_records(path, content):
            if selected is None or character in selected:
                pixels = np.frombuffer(content, np.uint8, width * height, offset)
                images.append(crop_to_ink(255 - pixels.reshape(height, width, 1), IMAGE_SIZE))
                labels.append(character)
    if not images:
        raise ValueError(f"{paths[0].parent} contains none of the selected classes")
    return np.stack(images), np.array(labels)
