"""List, find and read the files of a dataset."""

import gzip
import math
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from sufl_jax.data.split_layout import (
    SplitDirectory,
    assign_splits,
    find_split_directories,
    infer_role,
)
from sufl_jax.runtime.outputs import find_outputs, is_model

MAX_DEFLATE_RATIO = 1032
CHUNK_BYTES = 1 << 22

MEDIA_FILE = re.compile(
    r".*\.(dcm|dicom|ima|nii(\.gz)?|nrrd|mha|svs|czi|nd2|exr|hei[cf]|jxl|avif|webp|jpe?g|png|bmp"
    r"|gif|tiff?|dng|cr[23]|nef|arw|raf|orf|rw2|mp[34g]|m4[av]|mov|avi|mkv|webm|wm[av]|3gp|wav|flac"
    r"|og[ag]|opus|aac|amr|aif[fc]?|caf|au|edf|tdms|np[yz]|mat|h(df)?5|parquet|xlsx?)",
    re.I,
)
AUXILIARY_FILE = re.compile(
    r"(read_?me|licen[cs]e|copying|citation|notice|changelog|makefile|icon\r)(\W.*)?"
    r"|(cover|folder|albumart.*)\.jpg|~\$.*|.*zone\.identifier|(labels?|meta(data)?)\.\w+"
    r"|.*\.(md|rst|html?|db|ini|cfg|toml|ya?ml|log|py|pyc|ipynb|sh|url|lnk|xmp|aae|onnx|jax)",
    re.I | re.S,
)
AUXILIARY_DIRECTORY = re.compile(
    r"_*(annot\w*|labels?|meta(data)?|(image)?sets|splits?|lists?|docs?|documentation|notes|src"
    r"|scripts?|code|notebooks?|models?|checkpoints?|logs?|results?|outputs?|figures|plots|venv)_*",
    re.I,
)
MAX_UNKNOWN_FILES = 2  # of unknown types, beside the files that are read


def list_files(directory: Path, extensions: Collection[str] | None = None) -> list[Path]:
    """List files under `directory` in sorted order, except hidden files and sufl_jax outputs.

    `extensions` restricts the result to these lowercase file extensions.
    """
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory")
    hidden = (".", "__MACOSX", "@eaDir")
    entries = {e.name: e for e in os.scandir(directory) if not e.name.startswith(hidden)}
    files = []
    for name in sorted(entries.keys() - find_outputs(directory, entries)):
        if entries[name].is_dir():
            files += list_files(directory / name, extensions)
        elif extensions is None or os.path.splitext(name)[1].lower() in extensions:
            files.append(directory / name)
    return files


def scan_splits(
    directory: Path, files: list[Path], as_classes: bool, needs_labels: bool = False
) -> list[SplitDirectory]:
    """Group `files` by split, after checking that `directory` contains no other samples."""
    check_no_unread_data(directory, files)
    return find_split_directories(directory, files, as_classes, needs_labels)


def select_training_files(directory: Path, files: list[Path], as_classes: bool) -> list[Path]:
    """Return the `files` of the training and unlabeled splits of `directory`."""
    splits = find_split_directories(directory, files, as_classes, needs_labels=False)
    # If the test directory has no classes, a supervised run is scored on the validation set.
    has_classes = any(split.classes for split in splits)
    usable = [split for split in splits if split.role != "test" or split.classes or not has_classes]
    train, _, unlabeled = assign_splits((split.role, split) for split in usable)
    if files and not train + unlabeled:
        raise ValueError(
            f"{directory} has only test samples; pass the test directory to train on it"
        )
    return [file for split in train + unlabeled for file in split.files]


def check_no_unread_data(directory: Path, files: Collection[Path]) -> None:
    """Raise ValueError if reading only ``files`` would drop a class or samples of ``directory``.

    Documentation, code, models, sidecar files and siblings of the class directories are ignored.
    """
    stems: dict[Path, set[str]] = defaultdict(set)
    for file in files:
        stems[file.parent].add(file.stem)
    ancestors = {ancestor for parent in stems for ancestor in parent.parents}
    unread: dict[Path, list[Path]] = defaultdict(list)
    for file in sorted(set(list_files(directory)).difference(files)):
        prefixes = accumulate(file.name.split("."), "{}.{}".format)
        is_sidecar = not stems.get(file.parent, set()).isdisjoint(prefixes)
        if not (is_sidecar or AUXILIARY_FILE.fullmatch(file.name) or is_model(file)):
            unread[file.parent].append(file)
    for parent, skipped in unread.items():
        names = parent.relative_to(directory).parts
        if parent in ancestors and (not names or (parent not in stems and infer_role(parent.name))):
            continue
        if parent in stems or parent in ancestors:
            unknown = [file for file in skipped if file.suffix.lower() not in (".json", ".xml")]
            media = [file for file in skipped if MEDIA_FILE.fullmatch(file.name)]
            skipped = media or unknown * (len(unknown) > MAX_UNKNOWN_FILES)
        elif any(map(AUXILIARY_DIRECTORY.fullmatch, names)):
            continue
        if skipped:
            raise ValueError(
                f"{parent}: {len(skipped)} file(s) such as {skipped[0].name} cannot be read with "
                f"the other samples; convert them to the same format, or move them out of "
                f"{directory}"
            )


def find_file(directory: Path, *names: str) -> Path | None:
    """Return the first of the lowercase `names` up to two levels below `directory`, or None."""
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory")
    for pattern in ("*", "*/*", "*/*/*"):
        paths = {path.name.lower(): path for path in sorted(directory.glob(pattern), reverse=True)}
        for name in names:
            if name in paths and paths[name].is_file():
                return paths[name]
    return None


def require_file(directory: Path, *names: str) -> Path:
    """Return `find_file` of `names` or their `.gz` variants; raise ValueError if none exists."""
    if path := find_file(directory, *names, *(f"{name}.gz" for name in names)):
        return path
    raise ValueError(f"{directory} contains no {names[0]}")


class BinaryFile:
    """A sequential binary reader whose errors name the path and the byte offset."""

    def __init__(self, path: Path, stream: BufferedIOBase, max_bytes: int) -> None:
        self.path, self.stream, self.max_bytes, self.offset = path, stream, max_bytes, 0

    def make_parse_error(self, problem: str, offset: int | None = None) -> ValueError:
        offset = self.offset if offset is None else offset
        return ValueError(f"{self.path}, byte {offset}: {problem}")

    def read_array(self, dtype: DTypeLike, *shape: int) -> np.ndarray:
        """Read an array of `dtype` and `shape`; raise ValueError if it exceeds the file size."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if min(shape, default=0) < 0 or self.offset + size > self.max_bytes:
            raise self.make_parse_error(
                f"the file is truncated or corrupt: no data for shape {shape}"
            )
        buffer = np.empty(size, np.uint8)
        for start in range(0, size, CHUNK_BYTES):
            chunk = buffer[start : start + CHUNK_BYTES]
            self.offset += (received := self.stream.readinto(chunk.data))
            if received < len(chunk):
                raise self.make_parse_error("the file is truncated")
        return buffer.view(dtype).reshape(shape)


@contextmanager
def open_binary(path: Path) -> Iterator[BinaryFile]:
    """Open `path`, decompressing a `.gz` file; raise ValueError on exit if bytes remain unread."""
    is_compressed = path.suffix.lower() == ".gz"
    max_bytes = path.stat().st_size * (MAX_DEFLATE_RATIO if is_compressed else 1)
    with gzip.open(path) if is_compressed else path.open("rb") as stream:
        file = BinaryFile(path, stream, max_bytes)
        try:
            yield file
            if stream.read(1):
                raise file.make_parse_error("the file is longer than its header declares")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise file.make_parse_error(f"invalid or incomplete gzip file ({error})") from error
