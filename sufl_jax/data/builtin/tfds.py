"""Read image classification datasets with tensorflow-datasets, an optional extra."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from sufl_jax.data.dataset import Dataset
from sufl_jax.data.images.image_directory import DEFAULT_SIDE
from sufl_jax.data.images.resize import resize_with_padding
from sufl_jax.data.split_layout import Role, assign_splits, infer_role
from sufl_jax.runtime import memory

INSTALL_COMMAND = 'pip install ".[tfds]"'
Examples = tuple[np.ndarray, np.ndarray]  # images, and their class indices


def read_tfds(
    directory: Path | None, name: str, *, image_size: int | None = None, stereo: bool = False
) -> Dataset:
    """Read dataset `name` in `array_record` format; download it first if `directory` is None.

    The views ``image`` and ``image2`` are separate samples or, with ``stereo``, channels.
    """
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ValueError(f"tfds: sources require tensorflow-datasets: {INSTALL_COMMAND}") from error
    try:
        builder = tfds.builder(name, data_dir=directory, file_format="array_record")
        if directory is None:
            builder.download_and_prepare()
        splits = builder.as_data_source()
    except Exception as error:  # tfds raises many types, with long messages
        reason = str(error).strip().partition("\n")[0]
        if "tfrecord" in reason.lower():
            reason += (
                f". TFRecord files cannot be read; set TFDS_DATA_DIR to an empty directory and "
                f"omit --data-dir to prepare {name} as array_record"
            )
        elif isinstance(error, ImportError):
            reason += f". Preparing a dataset requires TensorFlow: {INSTALL_COMMAND}"
        raise ValueError(f"tensorflow-datasets could not read {name}: {reason}") from error

    features = builder.info.features
    images = [key for key in features if isinstance(features[key], tfds.features.Image)]
    labels = [key for key in features if isinstance(features[key], tfds.features.ClassLabel)]
    if "train" not in map(infer_role, splits):
        raise ValueError(f"could not read {name}: {builder.data_dir} has no prepared train split")
    keys = builder.info.supervised_keys or (*images[:1], *labels[:1])
    if len(keys) != 2 or keys[0] not in images or keys[1] not in labels:
        raise ValueError(f"{name} is not a dataset of labeled images")
    names = np.array(features[keys[1]].names)
    side = image_size or (DEFAULT_SIDE if None in features[keys[0]].shape else None)

    views = [key for key in images if key in (keys[0], f"{keys[0]}2")]
    if stereo and len(views) < 2:
        raise ValueError(f"--stereo requires two views, but {name} has only {keys[0]}")

    def resize_view(pixels: np.ndarray) -> np.ndarray:
        return pixels if side is None else resize_with_padding(pixels, (side, side))

    def read_split(split: Any) -> Examples:
        pairs = [([resize_view(row[view]) for view in views], row[keys[1]]) for row in split]
        y = np.array([label for _, label in pairs])
        if stereo:
            return np.stack([np.concatenate(pixels, -1) for pixels, _ in pairs]), y
        return np.stack([view for pixels, _ in pairs for view in pixels]), y.repeat(len(views))

    role_splits: list[tuple[Role, Examples]] = []
    for split, examples in splits.items():
        if (role := infer_role(split)) is None:
            warnings.warn(f"{name}: split {split!r} has no known role; ignoring it", stacklevel=2)
        elif len(examples):
            x, y = read_split(examples)
            if role in ("train", "unlabeled") or (y >= 0).any():
                role_splits.append((role, (x, y)))
    dataset = _build_dataset(*assign_splits(role_splits), names)
    return dataset._replace(pictures="fitted" if side else None)


def _build_dataset(
    train: list[Examples], test: list[Examples], unlabeled: list[Examples], names: np.ndarray
) -> Dataset:
    """Build a `Dataset` from the `train`, `test` and `unlabeled` examples and class `names`.

    The class index -1 denotes a missing label.
    """

    def join_labeled_splits(splits: list[Examples]) -> Examples:
        y = np.concatenate([y for _, y in splits])
        return memory.concatenate_rows([x for x, _ in splits], y >= 0), names[y[y >= 0]]

    pair = join_labeled_splits(train)
    dataset = (
        Dataset(*pair, *join_labeled_splits(test)) if test else Dataset.from_training_set(*pair)
    )
    x_unlabeled = memory.concatenate_rows([x[y < 0] for x, y in train] + [x for x, _ in unlabeled])
    return dataset._replace(x_unlabeled=x_unlabeled if len(x_unlabeled) else None)
