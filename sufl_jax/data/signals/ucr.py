"""Read UCR and UEA archive files: `NAME_TRAIN` and `NAME_TEST`, as `.tsv` or `.ts`."""

import re
from pathlib import Path

import numpy as np

from sufl_jax.data.signals.recording import Recording, interpolate_gaps
from sufl_jax.data.tables.text import read_text

FILE_NAME = re.compile(r"(.*)_(train|test)\.(tsv|ts)", re.IGNORECASE)


def is_archive_file(path: Path) -> bool:
    """Return whether `path` is a `.ts` file, or a headerless `.tsv` file with an archive name."""
    if not path.is_file() or path.suffix.lower() == ".ts" or not FILE_NAME.fullmatch(path.name):
        return path.is_file() and path.suffix.lower() == ".ts"
    with path.open("rb") as file:
        return bool(re.match(rb"\s*[^\t\n]+\t\s*([-+.\d]|nan)", file.read(1000), re.IGNORECASE))


def find_archive_files(path: Path) -> tuple[Path, Path | None] | None:
    """Return the training file in or at `path` and its test file, or None if there is none."""
    if not (path.is_dir() or is_archive_file(path)):
        return None
    directory = path if path.is_dir() else path.parent
    files = {f.name.lower(): f for f in sorted(directory.iterdir()) if FILE_NAME.fullmatch(f.name)}
    train_files = [f for name, f in files.items() if "_train." in name and is_archive_file(f)]
    train_files = [path] if path.is_file() else train_files
    if len(names := {file.stem.lower() for file in train_files}) > 1:
        raise ValueError(f"{path} has {len(names)} datasets; pass one, e.g. {train_files[0].name}")
    if not train_files:
        return None
    test = files.get(train_files[0].name.lower().replace("_train.", "_test."))
    return train_files[0], None if test == train_files[0] else test


def read_series(path: Path) -> tuple[list[Recording], np.ndarray]:
    """Return the series and labels in `path`. Trailing NaN is removed, other NaN interpolated."""
    is_ts, has_labels = path.suffix.lower() == ".ts", True
    series, labels = [], []
    for number, line in enumerate(map(str.strip, read_text(path, None).splitlines()), 1):
        tag, location = " ".join(line.lower().split()), f"{path}, line {number}"
        if tag.startswith(("@timestamps true", "@targetlabel true")):
            raise ValueError(f"{location}: time stamps and regression targets are not supported")
        has_labels = has_labels and tag != "@classlabel false"
        if not line or (is_ts and line[0] in "#@%"):
            continue
        if is_ts:
            *channels, label = (line + ":" * (not has_labels)).replace("?", "nan").split(":")
            cells = [channel.split(",") for channel in channels]
        else:
            label, *row = line.split("\t")
            cells = [[cell or "nan" for cell in row]]
        try:
            values = np.array(cells, float, ndmin=2).T
        except ValueError as error:
            raise ValueError(f"{location}: non-numeric or ragged channels: {error}") from error
        length = np.flatnonzero(~np.isnan(values).all(axis=1)).max(initial=-1) + 1
        values = interpolate_gaps(values[:length], location, min_fraction=0)
        series.append(Recording(values))
        labels.append(label.strip())
    if not series:
        raise ValueError(f"{path} contains no series")
    return series, np.array(labels)
