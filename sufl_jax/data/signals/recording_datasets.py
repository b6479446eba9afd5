"""Signal datasets: class directories of recordings, one long CSV file, or UCR archive files."""

import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from sufl_jax.core import validation
from sufl_jax.core.windowing import Windowing
from sufl_jax.data.dataset import Dataset, TargetFormat
from sufl_jax.data.files import check_no_unread_data, list_files, select_training_files
from sufl_jax.data.images.image_directory import (
    get_labeled_splits,
    get_subdirectory_groups,
    list_image_files,
    list_labeled_files,
    scan_unlabeled_directory,
)
from sufl_jax.data.signals.recording import (
    EXTENSIONS,
    TEXT_EXTENSIONS,
    Recording,
    build_recording,
    interpolate_gaps,
    read_recording,
)
from sufl_jax.data.signals.ucr import find_archive_files, read_series
from sufl_jax.data.signals.windows import (
    NO_RECORDINGS,
    LabeledRecordings,
    build_window_dataset,
    get_source_names,
)
from sufl_jax.data.split_layout import find_split_directories
from sufl_jax.data.tables.columns import Selection, find_non_features
from sufl_jax.data.tables.labeled_table import check_class_names, normalize_groups


def list_recording_files(directory: Path) -> list[Path]:
    """List recordings under `directory`, except CSV files in a directory with other formats."""
    files = list_files(directory, EXTENSIONS)
    csv_files = {file for file in files if file.suffix.lower() in TEXT_EXTENSIONS}
    parents = {file.parent for file in files if file not in csv_files}
    if skipped := {file for file in csv_files if file.parent in parents}:
        message = f"ignoring {len(skipped)} CSV files in directories with other recording formats"
        warnings.warn(f"{message}, such as {min(skipped)}", stacklevel=2)
    return [file for file in files if file not in skipped]


def has_recordings(directory: Path) -> bool:
    """Return whether `directory` contains more recordings than images."""
    files = list_files(directory, EXTENSIONS)
    return bool(files) and len(files) > len(list_image_files(directory))


def read_recordings(
    directory: Path,
    *,
    variable: str | None = None,
    window: int | None = None,
    hop: int | None = None,
    rate: float | None = None,
    groups: str | None = None,
    folders_are_classes: bool = False,
    ignore: Sequence[str] = (),
    keep: Selection = (),
    decimal: str | None = None,
    encoding: str | None = None,
    unlabeled: str | Path | None = None,
    has_labels: bool = True,
    target: TargetFormat | None = None,
) -> Dataset:
    """Read the recordings in the class subdirectories of `directory` as a dataset of windows.

    Each recording is one group or, if `groups` is set, each subdirectory is. `unlabeled` is a
    directory of further recordings. Without `has_labels`, `directory` may be flat, or one file.
    """
    files = [directory]
    if directory.is_dir():
        files = list_recording_files(directory)
        check_no_unread_data(directory, list_files(directory, EXTENSIONS))
    fitted = (target.recordings if target else None) or Windowing(hop=1)
    columns, variable = fitted.columns, variable or fitted.variable
    ignore, keep = ignore or fitted.ignore, keep or fitted.keep
    options: dict[str, Any] = {"ignore": ignore, "keep": keep, "variable": variable}
    csv_options: dict[str, Any] = {"decimal": decimal, "encoding": encoding}
    check_rate(rate)

    def read_files(paths: list[Path], labels: Any = None, names: Any = None) -> LabeledRecordings:
        nonlocal columns
        recordings = []
        for path in paths:
            recordings.append(read_recording(path, columns=columns, **options, **csv_options))
            columns = columns or recordings[0].columns
        labels = np.zeros(len(paths), str) if labels is None else labels
        return LabeledRecordings(recordings, labels, [*map(str, paths)], names if groups else None)

    extra = scan_unlabeled_directory(unlabeled, directory, list_recording_files)
    if has_labels:
        layout = find_split_directories(directory, files, folders_are_classes, not groups)
        *labeled, unlabeled_splits = get_labeled_splits(directory, layout)
        splits = [read_files(*list_labeled_files(s), get_subdirectory_groups(s)) for s in labeled]
        extra = unlabeled_splits + extra
    else:
        files = select_training_files(directory, files, folders_are_classes)
        splits = [read_files(files, None, np.array([str(f.parent) for f in files])), NO_RECORDINGS]
    splits.append(read_files([file for split in extra for file in split.files]))
    return build_window_dataset(
        *splits, window=window, hop=hop, rate=rate, target=target, **options
    )


def read_archive(
    path: Path,
    *,
    window: int | None = None,
    hop: int | None = None,
    keep: Selection = (),
    target: TargetFormat | None = None,
) -> Dataset:
    """Read the UCR or UEA dataset at `path`. Each series is one sample, unless `window` is set."""
    splits = []
    for file in filter(None, find_archive_files(path) or ()):
        series, labels = read_series(file)
        names = [f"{file.name}:{n + 1}" for n in range(len(labels))]
        splits.append(LabeledRecordings(series, labels, names))
    return build_window_dataset(
        *splits, window=window, hop=hop, full_length=True, keep=keep, target=target
    )


def read_long_table(
    path: Path,
    *,
    window: int,
    hop: int | None = None,
    rate: float | None = None,
    label: str | None = None,
    groups: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
    has_labels: bool = True,
    target: TargetFormat | None = None,
) -> Dataset:
    """Read the rows of `path` as time steps. Each run of one label and group is a recording."""
    from sufl_jax.data.tables.csv_reader import parse_csv  # pandas is slow to import

    if label is None and has_labels:
        raise ValueError(f"{path}: pass the name of the label column with --label")
    options: dict[str, Any] = {"decimal": decimal, "encoding": encoding}
    table, labels, row_groups = parse_csv(
        path, label=label, groups=groups, ignore=ignore, keep=keep, is_series=True, **options
    )
    if label is None:
        label, labels = "", np.full(len(next(iter(table.values()))), "all rows")
    check_class_names(path, label, np.unique(labels[labels != ""]).tolist(), None)
    row_groups = normalize_groups(path, groups, row_groups, labels != "") if groups else labels
    changes = np.flatnonzero((labels[1:] != labels[:-1]) | (row_groups[1:] != row_groups[:-1])) + 1
    run_starts, ends = np.append(0, changes), np.append(changes, len(labels))
    is_long = ends - run_starts >= validation.check_integer(window, "window", 8)
    if short_labels := set(labels.tolist()) - {"", *labels[run_starts[is_long]].tolist()}:
        label = min(short_labels)
        raise ValueError(f"{path}: all runs of label {label!r} are shorter than --window {window}")
    is_labeled = labels[run_starts] != ""
    if short_count := (ends - run_starts)[is_labeled & ~is_long].sum():
        message = (
            f"{path}: {short_count:,} of {np.sum(labels != ''):,} labeled rows are in runs shorter "
            f"than --window {window}"
        )
        if 2 * short_count > np.sum(labels != ""):
            median = np.median((ends - run_starts)[is_labeled])
            raise ValueError(f"{message}; set --window to the median run length, {median:.0f} rows")
        warnings.warn(f"{message}; ignoring them", stacklevel=2)
    roles = find_non_features(table, keep, is_series=True)
    channels = target.recordings.columns if target and target.recordings else ()
    channels = channels or tuple(name for name in table if name not in roles)

    def build_split(mask: np.ndarray) -> LabeledRecordings:
        runs, starts = [], run_starts[mask]
        for start, end in zip(starts, ends[mask], strict=True):
            run = build_recording({n: v[start:end] for n, v in table.items()}, path, channels, keep)
            runs.append(run._replace(values=interpolate_gaps(run.values, path, run.columns)))
        names = [f"row {start + 1}" for start in starts]
        run_groups = row_groups[starts] if groups else None
        return LabeledRecordings(runs, labels[starts], names, run_groups)

    splits = build_split(is_long & is_labeled), NO_RECORDINGS, build_split(is_long & ~is_labeled)
    check_rate(rate)
    return build_window_dataset(
        *splits, window=window, hop=hop, rate=rate, ignore=ignore, target=target
    )


def build_recording_dataset(
    samples: Sequence[Any],
    labels: Any,
    unlabeled: Sequence[Any],
    groups: Any,
    keep: Selection,
    target: TargetFormat | None = None,
) -> tuple[Dataset, np.ndarray]:
    """Return a dataset of the windows of `samples`, and each window's index in `samples`."""
    count, recordings, names = len(samples), list[Recording](), []
    fitted = (target.recordings if target else None) or Windowing(hop=1)
    options: dict[str, Any] = {"variable": fitted.variable, "ignore": fitted.ignore}
    options["keep"] = keep or fitted.keep
    for number, source in enumerate([*samples, *unlabeled], 1):
        source = Path(source).expanduser() if isinstance(source, str | PathLike) else source
        names.append(str(source) if isinstance(source, Path) else f"recording {number}")
        columns = recordings[0].columns if recordings else fitted.columns
        recording = read_recording(source, names[-1], columns=columns, **options)
        has_rate = isinstance(source, Path) or recording.rate_source
        recordings.append(recording if has_rate else recording._replace(rate=fitted.rate))
    y = np.zeros(count) if labels is None else validation.check_labels(labels, count)
    groups = None if groups is None else validation.check_labels(groups, count, "groups")
    train = LabeledRecordings(recordings[:count], y, names[:count], groups)
    extra = LabeledRecordings(recordings[count:], np.zeros(len(unlabeled)), names[count:])
    data: Any = build_window_dataset(train, NO_RECORDINGS, extra, target=target, **options)
    index_by_name = {name: index for index, name in enumerate(train.names)}
    data = data._replace(y_train=None) if labels is None else data
    return data, np.array([index_by_name[name] for name in get_source_names(data)])


def check_rate(rate: float | None) -> float | None:
    if rate is not None:
        validation.check_positive(rate, "rate")
    return rate
