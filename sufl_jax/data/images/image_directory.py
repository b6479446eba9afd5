"""Read a directory of images with one subdirectory per class."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast
from unicodedata import normalize

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from sufl_jax.core import validation
from sufl_jax.data.dataset import Dataset, TargetFormat
from sufl_jax.data.files import check_no_unread_data, list_files, scan_splits
from sufl_jax.data.images.decoding import SMALL_FILE_BYTES, decode_image, read_image_shape
from sufl_jax.data.images.pixels import Pixels, convert_to_gray, get_bit_depth, scale_to_bytes
from sufl_jax.data.images.resize import Resize, get_resize_function, resize_with_padding
from sufl_jax.data.split_layout import CLASSES_FLAG, SplitDirectory, assign_splits
from sufl_jax.runtime import memory
from sufl_jax.runtime.resource_limits import get_core_limit

DEFAULT_SIDE = 64
MAX_SIDE = 128
DETAILED_PIXELS = 120_000_000  # total over all images, within DEFAULT_SIDE and MAX_SIDE
BIG_TIFF = (".btf", ".tf8", ".tf2")
UNREADABLE = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef")  # listed so that they raise


def list_image_files(directory: Path) -> list[Path]:
    """List the image files under `directory` recursively, by case-insensitive file extension."""
    readable = {ext for ext, name in Image.registered_extensions().items() if name in Image.OPEN}
    extensions = readable - {".h5", ".hdf", ".ps", ".eps", ".mpg", ".mpeg"}
    return list_files(directory, extensions.union(BIG_TIFF, UNREADABLE))


def read_image_directory(
    directory: Path,
    *,
    image_size: int | None = None,
    folders_are_classes: bool = False,
    groups: str | None = None,
    unlabeled: str | Path | None = None,
    detailed: bool = False,
    target: TargetFormat | None = None,
) -> Dataset:
    """Read images from `directory`, arranged as `CLASS/` or as splits such as `train/CLASS/`.

    If `groups` is set, each subdirectory of a class is a group. `image_size` is the longer side in
    pixels; `detailed` selects the target size of the `auto` recipe. `unlabeled` is a directory of
    further images.
    """
    splits = scan_splits(directory, list_image_files(directory), folders_are_classes, not groups)
    train_splits, test_splits, unlabeled_splits = get_labeled_splits(directory, splits)
    train, y_train = list_labeled_files(train_splits)
    test, y_test = list_labeled_files(test_splits)
    unlabeled_splits += scan_unlabeled_directory(unlabeled, directory, list_image_files)
    extra = [path for split in unlabeled_splits for path in split.files]
    names = np.array(train, str), np.array(test, str)
    train_groups = get_subdirectory_groups(train_splits) if groups else None
    test_groups = get_subdirectory_groups(test_splits) if groups else None
    if train_groups is not None and np.array_equal(train_groups, names[0]):
        raise ValueError(f"{directory} has no groups; arrange the images as CLASS/GROUP/FILE")
    (x_train, x_unlabeled, x_test), mode = read_image_splits(
        train, extra, test, image_size, detailed, target
    )
    arrays = x_train, y_train, x_test, y_test, x_unlabeled if extra else None
    return Dataset(*arrays, (), mode, train_groups, test_groups, *names)


def scan_unlabeled_directory(
    name: str | Path | None, labeled: Path, list_samples: Callable[[Path], list[Path]]
) -> list[SplitDirectory]:
    """Return the directory `name`, outside `labeled`, as an unlabeled split; `[]` for None."""
    if name is None:
        return []
    files = list_samples(directory := Path(name).expanduser())
    if directory.resolve().is_relative_to(labeled.resolve()):
        raise ValueError(f"--unlabeled {directory} must be outside {labeled}, or it is read twice")
    if not files:
        raise ValueError(f"--unlabeled {directory} contains no samples of the kind in {labeled}")
    check_no_unread_data(directory, files)
    return [SplitDirectory("unlabeled", directory, files, {})]


def get_subdirectory_groups(splits: list[SplitDirectory]) -> np.ndarray:
    """Return a group name per file of `splits`: its subdirectory within the class, or its path."""
    groups = []
    for split in splits:
        for path in (path for paths in split.classes.values() for path in paths):
            _, *components = path.relative_to(split.path).parts
            groups.append(_normalize_name(components[0]) if len(components) > 1 else str(path))
    return np.array(groups, str)


def get_labeled_splits(
    directory: Path, splits: list[SplitDirectory]
) -> tuple[list[SplitDirectory], list[SplitDirectory], list[SplitDirectory]]:
    """Validate the classes of `splits`, and return the training, test and unlabeled splits."""
    train_splits = [split for split in splits if split.role == "train"]
    if path := next((split.path for split in train_splits if not split.classes), None):
        hint = "" if path == directory else f"; if it is a class itself, pass {CLASSES_FLAG}"
        raise ValueError(f"{path} has no class directories with images or recordings{hint}")
    if len(train_splits) != 1:
        names = ", ".join(split.path.name for split in splits)
        raise ValueError(f"{directory}: expected one training split in {names}, or {CLASSES_FLAG}")
    train_path, classes = train_splits[0].path, set(map(_normalize_name, train_splits[0].classes))
    for split in (split for split in splits if split.role != "unlabeled"):
        if not split.classes:
            warnings.warn(f"{split.path} has no class directories; ignoring it", stacklevel=2)
        if unseen := set(map(_normalize_name, split.classes)) - classes:
            raise ValueError(f"{split.path} has a class {min(unseen)} that is not in {train_path}")
    return assign_splits((s.role, s) for s in splits if s.role == "unlabeled" or s.classes)


def _normalize_name(name: str) -> str:
    """Return `name` in NFC, since file systems differ in their Unicode normalization."""
    return normalize("NFC", name)


def list_labeled_files(splits: list[SplitDirectory]) -> tuple[list[Path], np.ndarray]:
    """Return the files in the class directories of `splits`, and their labels."""
    classes = [(_normalize_name(name), paths) for s in splits for name, paths in s.classes.items()]
    labels = np.array([name for name, paths in classes for _ in paths], str)
    return [path for _, paths in classes for path in paths], labels


def list_prediction_files(
    directory: Path, files: list[Path], folders_are_classes: bool
) -> tuple[list[Path], np.ndarray]:
    """Return the test files, or all `files` if there is no test split, and their class names."""
    splits = scan_splits(directory, files, folders_are_classes)
    test = assign_splits((split.role, split) for split in splits)[1]
    files = [file for split in test for file in split.files] or files
    labels = {file: name for s in splits for name, paths in s.classes.items() for file in paths}
    names = [labels.get(file, file.absolute().parent.name) for file in files]
    return files, np.array([*map(_normalize_name, names)], str)


def select_target_shape(
    paths: Sequence[Path], image_size: int | None, detailed: bool
) -> tuple[tuple[int, int, int], str]:
    """Return the target shape for the images at `paths`, and the resize mode.

    Images of equal size up to `MAX_SIDE` are not resized unless `image_size` or `detailed` is set.
    With `detailed`, the target shape has the median aspect ratio.
    """
    if image_size is not None:
        validation.check_integer(image_size, "image_size")
    shapes = [read_image_shape(path) for path in paths]
    examples = dict(zip(shapes, paths, strict=True))
    by_channels = {shape[2]: path for shape, path in examples.items()}
    min_channels, channels = min(by_channels), max(by_channels)
    if len(by_channels) > 1 and set(by_channels) != {1, 3}:
        raise ValueError(
            f"{by_channels[channels]} has {channels} bands and {by_channels[min_channels]} has "
            f"{min_channels}; save all images with the same number of bands"
        )
    if detailed:
        heights, widths, _ = np.array(shapes, float).T
        aspect, area = np.median(widths / heights), np.median(widths * heights)
        area = min(area, np.clip(DETAILED_PIXELS / len(paths), DEFAULT_SIDE**2, MAX_SIDE**2))
        sides = np.sqrt([area / aspect, area * aspect])
        sides *= image_size / sides.max() if image_size else 1
        return (max(1, round(sides[0])), max(1, round(sides[1])), channels), "stretched"
    sizes = {shape[:2] for shape in examples}
    height, width = np.max(list(sizes), axis=0).tolist()
    max_side = max(height, width)
    if len(sizes) > 1:
        side = image_size or min(DEFAULT_SIDE, max_side)
        return (side, side, channels), "fitted"
    factor = (image_size or (max_side if max_side <= MAX_SIDE else DEFAULT_SIDE)) / max_side
    return (max(1, round(height * factor)), max(1, round(width * factor)), channels), "fitted"


def read_image_splits(
    train: list[Path],
    unlabeled: list[Path],
    test: list[Path],
    size: int | None,
    detailed: bool,
    target: TargetFormat | None = None,
) -> tuple[list[np.ndarray], str]:
    """Return the `train`, `unlabeled` and `test` images as arrays, and the resize mode.

    The shape is that of `target`, or else is selected from `train` and `unlabeled` only.
    """
    training = train + unlabeled
    if target is None:
        shape, mode = select_target_shape(training, size, detailed)
    else:
        target.check_kind("image")
        shape, mode = cast(Any, target.shape), target.pictures or "fitted"
        if size not in (None, max(shape[:2])):
            raise ValueError(f"image_size is {size}, but the extractor requires shape {shape}")
    images = read_images(training + test, shape, resize=get_resize_function(mode))
    images = images if target else _collapse_gray_channels(images, len(training))
    return np.split(images, [len(train), len(training)]), mode


def _collapse_gray_channels(
    images: Shaped[np.ndarray, "n H W C"], count: int
) -> Shaped[np.ndarray, "n H W c"]:
    """Convert RGB `images` to one channel if the first `count` have equal channels."""
    chunks = memory.iterate_chunks(images[:count])
    if images.shape[3] != 3 or any((chunk[..., 1:] != chunk[..., :2]).any() for chunk in chunks):
        return images

    def convert_chunk(chunk: Any) -> np.ndarray:
        return convert_to_gray(chunk.reshape(-1, *chunk.shape[2:])).reshape(*chunk.shape[:3], 1)

    return np.asarray(memory.map_chunks(convert_chunk, images))


def read_images(
    paths: Sequence[Path], shape: Sequence[int], *, resize: Resize = resize_with_padding
) -> Shaped[np.ndarray, "n H W C"]:
    """Decode `paths` and `resize` to `shape`; return uint8, or floats if a bit depth exceeds 8."""
    height, width, channels = shape

    def read_image(path: Path) -> tuple[Pixels, str]:
        stored = decode_image(path, min_side=2 * max(height, width))
        pixels, bands = scale_to_bytes(stored), stored.shape[2]
        if bands != channels and {bands, channels} != {1, 3}:
            raise ValueError(f"{path} has {bands} bands, not the {channels} of the training images")
        pixels = convert_to_gray(pixels) if bands > channels else pixels
        return resize(pixels, (height, width)), get_bit_depth(stored)

    images = memory.allocate_array((len(paths), *shape), np.uint8)
    depths: dict[str, Path] = {}
    with ThreadPoolExecutor(get_core_limit()) as pool:
        map_function: Any = map if paths[0].stat().st_size < SMALL_FILE_BYTES else pool.map
        for index, (pixels, depth) in enumerate(map_function(read_image, paths)):
            depths.setdefault(depth, paths[index])
            if len(depths) > 1:
                mixed = " but ".join(f"{path} is {name}" for name, path in depths.items())
                raise ValueError(f"{mixed}, so their scales differ; save all with one dtype")
            if pixels.dtype.itemsize > images.dtype.itemsize:
                widen = partial(np.asarray, dtype=pixels.dtype)
                with np.errstate(invalid="ignore"):  # later rows are not filled yet
                    images = np.asarray(memory.map_chunks(widen, images))
            images[index] = pixels  # grayscale broadcasts to three channels
            if index % 256 == 0:
                memory.release_pages(images)
    return images
