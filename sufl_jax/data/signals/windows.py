"""Build a dataset of windows from labeled recordings."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped
from numpy.lib.stride_tricks import sliding_window_view

from sufl_jax.core import validation
from sufl_jax.core.windowing import Windowing
from sufl_jax.data.dataset import Dataset, TargetFormat, get_sample_names
from sufl_jax.data.signals.recording import (
    MIN_RATE_RATIO,
    Recording,
    downmix_sound,
    resample_recording,
)
from sufl_jax.data.tables.columns import (
    Selection,
    drop_columns,
    find_ignored_indices,
    warn_non_features,
)
from sufl_jax.runtime import memory

MAX_CLIP_STEPS, MAX_CLIP_SECONDS = 2**14, 2.5  # shorter recordings are clips of one event
MAX_CLIP_RATIO = 8  # relative to the median length; longer clips do not determine the window
DEFAULT_WINDOW, DEFAULT_WINDOW_SECONDS = 2048, 0.17
MAX_WINDOW_COUNT = 20_000  # limits the default overlap; more windows would be redundant


class LabeledRecordings(NamedTuple):
    """The recordings of one split with their labels, names and user-defined groups."""

    recordings: Sequence[Recording]
    labels: np.ndarray
    names: Sequence[str]
    groups: np.ndarray | None = None


NO_RECORDINGS = LabeledRecordings((), np.zeros(0, str), ())


def take_windows(
    values: Shaped[np.ndarray, "T C"], starts: Int[np.ndarray, " m"], window: int
) -> Shaped[np.ndarray, "m window C"]:
    """Return a copy of the windows of `values` with length `window` and start indices `starts`."""
    view = sliding_window_view(values, window, axis=0).swapaxes(1, 2)
    return memory.take_rows(view, starts, base=values)


def build_window_dataset(
    train: LabeledRecordings,
    test: LabeledRecordings = NO_RECORDINGS,
    unlabeled: LabeledRecordings = NO_RECORDINGS,
    *,
    window: int | None = None,
    hop: int | None = None,
    variable: str | None = None,
    full_length: bool = False,
    rate: float | None = None,
    keep: Selection = (),
    ignore: Sequence[str] = (),
    target: TargetFormat | None = None,
) -> Dataset:
    """Resample `train`, `test` and `unlabeled` to `rate`, and divide them into windows.

    `rate` defaults to approximately the median training rate. With `full_length`, `window`
    defaults to the length of the longest training series. `target` fixes the window and the rate.
    """
    if target:
        target.check_kind("signal")
        if window not in (None, target.shape[0]):
            raise ValueError(f"window is {window}, but the extractor requires {target.shape[0]}")
    is_mono = bool(target and target.shape[1] == 1)
    splits, ignored_indices = _align_channels([train, test, unlabeled], keep, ignore, is_mono)
    first, requested_rate = splits[0].recordings[0], rate
    fitted = target.recordings if target else None
    rate = (fitted.rate if fitted else None) or requested_rate or _select_rate(train)
    resample = partial(resample_recording, rate=rate, requested_rate=requested_rate)
    signals = [
        [resample(r, name=n) for r, n in zip(s.recordings, s.names, strict=True)] for s in splits
    ]
    lengths = np.array([len(values) for values in signals[0]])
    max_clip = max(MAX_CLIP_STEPS, MAX_CLIP_SECONDS * (rate or 0))
    per_class = len(lengths) / len(set(train.labels))  # few recordings must be windowed
    are_few = (per_class < 3 and lengths.min() >= 512) or (per_class < 8 and lengths.min() >= 8192)
    clip, are_clips = 0, np.median(lengths) <= max_clip and not are_few
    if target:
        window = target.shape[0]
        if hop is None and (fitted is None or fitted.clip) and np.median(lengths) <= 2 * window:
            clip = max(2 * window, *map(len, signals[0]))
    elif window is None and hop is None and (full_length or are_clips):
        inliers = lengths[lengths <= MAX_CLIP_RATIO * np.median(lengths)]
        window = int(lengths.max() if full_length else np.quantile(inliers, 0.98, method="higher"))
        for index in np.flatnonzero(lengths > inliers.max()).tolist():
            message = (
                f"{train.names[index]} has {lengths[index]} time steps, over {MAX_CLIP_RATIO} "
                f"times the median clip length; using only its highest-energy {window} time steps"
            )
            warnings.warn(f"{message} (see --window)", stacklevel=2)
            values = signals[0][index]
            start = Windowing(1, clip=len(values)).compute_starts(values, window)[0]
            signals[0][index] = values[start : start + window]
        test_lengths = [len(values) for values in signals[1]] if full_length else []
        clip = max(2 * window, *map(len, signals[0]), *test_lengths)
    elif window is None:
        limit = max(DEFAULT_WINDOW, DEFAULT_WINDOW_SECONDS * (rate or 0))
        window = 2 ** max(4, round(math.log2(min(limit, np.median(lengths) / 16))))
    window = validation.check_integer(window, "window", 8)
    default_hop = window // 2 if clip else max(window // 2, int(lengths.sum()) // MAX_WINDOW_COUNT)
    windowing = Windowing(
        hop=default_hop if hop is None else validation.check_integer(hop, "hop"),
        clip=clip,
        padded=bool(clip and np.mean(lengths < 0.95 * window) > 0.1),
        rate=rate,
        variable=variable,
        columns=first.columns,
        ignore=tuple(ignore),
        keep=tuple(map(str, keep)),
        has_parsed_rate=True,
    )
    train_set, test_set, unlabeled_set = (
        _extract_windows(split, values, window, windowing, first.values.shape[1])
        for split, values in zip((train, test, unlabeled), signals, strict=True)
    )
    return train_set._replace(
        x_test=test_set.x_train,
        y_test=test_set.y_train,
        x_unlabeled=unlabeled_set.x_train if len(unlabeled_set.x_train) else None,
        test_groups=test_set.train_groups,
        test_names=test_set.train_names,
        recordings=windowing,
        ignored_columns=ignored_indices,
    )


def get_source_names(data: Dataset) -> Shaped[np.ndarray, " n"]:
    """Return the name of each training sample of `data` or, for a window, of its recording."""
    names = get_sample_names(data.train_names, len(data.x_train))
    is_windowed = data.recordings and not data.recordings.clip
    return np.strings.rpartition(names, "@")[0] if is_windowed else names


def _select_rate(train: LabeledRecordings) -> float | None:
    """Return the lowest sampling rate in `train` of at least `MIN_RATE_RATIO` times the median."""
    rates = sorted(
        (r.rate, n) for r, n in zip(train.recordings, train.names, strict=True) if r.rate
    )
    if not rates:
        return None
    rate = min(r for r, _ in rates if r >= MIN_RATE_RATIO * rates[(len(rates) - 1) // 2][0])
    if names := [name for r, name in rates if MIN_RATE_RATIO * r > rate]:
        message = f"downsampling {len(names)} recordings to {rate:g} Hz, such as {names[0]}"
        warnings.warn(message, stacklevel=2)
    return rate


def _align_channels(
    splits: list[LabeledRecordings], keep: Selection, ignore: Sequence[str], is_mono: bool
) -> tuple[list[LabeledRecordings], tuple[int, ...]]:
    """Return `splits` with equal channels, and the indices of the dropped unnamed channels.

    Sound files are downmixed if `is_mono` is true or their channel counts differ.
    """
    recordings, name = [r for split in splits for r in split.recordings], splits[0].names[0]
    warn_non_features(dict(recordings[0].non_features), name)
    widths = {recording.values.shape[1] for recording in recordings}
    is_downmixed = (is_mono or len(widths) > 1) and all(r.is_sound for r in recordings)
    if is_downmixed and not is_mono:
        warnings.warn("the sound files differ in channel count; downmixing to mono", stacklevel=2)
    width, indices = max(widths), set()
    unnamed = [r.values for r in recordings if not (r.columns or r.is_sound)]
    arrays = [values for values in unnamed if values.shape[1] == width > 1]
    if arrays and all(str(key).isdigit() for key in keep):  # a named .mat variable has no index
        indices = {*find_ignored_indices(arrays, keep, name, is_series=True)}
        indices |= {index for index in range(width) if str(index) in ignore}

    def align_recording(recording: Recording) -> Recording:
        if is_downmixed:
            return downmix_sound(recording)
        values = drop_columns(recording.values, [*indices], width - len(indices))
        return recording._replace(values=values)

    splits = [
        split._replace(recordings=[*map(align_recording, split.recordings)]) for split in splits
    ]
    expected = splits[0].recordings[0].values.shape[1]
    for split in splits:
        for recording, other in zip(split.recordings, split.names, strict=True):
            if (count := recording.values.shape[1]) != expected:
                hint = "; --variable 'NAME,PATTERN' prefers NAME" if ".mat" in other.lower() else ""
                raise ValueError(f"{other} has {count} channels, but {name} has {expected}{hint}")
    return splits, tuple(sorted(indices))


def _extract_windows(
    split: LabeledRecordings,
    recordings: list[np.ndarray],
    window: int,
    windowing: Windowing,
    channel_count: int,
) -> Dataset:
    starts = [windowing.compute_starts(values, window) for values in recordings]
    sources = np.repeat(np.arange(len(starts)), [len(offsets) for offsets in starts])
    dtype = np.result_type("f", *{values.dtype for values in recordings})
    x, row = memory.allocate_array((len(sources), window, channel_count), dtype), 0
    varies = np.ones(len(x), bool)
    for values, offsets in zip(recordings, starts, strict=True):
        values = windowing.pad_to_window(values, window)
        chunk_count = math.ceil(len(offsets) * x[0].nbytes / memory.CHUNK_BYTES)
        for chunk in np.array_split(offsets, chunk_count):
            x[row : row + len(chunk)] = windows = take_windows(values, chunk, window)
            varies[row : row + len(chunk)] = (windows != windows[:, :1]).any(axis=(1, 2))
            row += len(chunk)
            memory.release_pages(x)
    y, names = split.labels[sources], np.array(split.names, str)[sources]
    all_starts = np.concatenate([sources[:0], *starts])
    data = Dataset.from_training_set(x, y)._replace(train_names=names)
    if split.groups is not None:
        data = data._replace(train_groups=split.groups[sources])
    if windowing.clip:
        return data
    data = data._replace(train_names=np.char.add(names, np.char.add("@", all_starts.astype(str))))
    if split.groups is None:
        data = data._replace(train_groups=names, train_starts=all_starts)
    # Constant windows would make a failed sensor an inlier and, as duplicates, merge their groups.
    if (constant := ~varies & np.isin(y, y[varies])).any():
        message = f"ignoring {constant.sum():,} constant windows, first in {names[constant][0]}"
        warnings.warn(message, stacklevel=2)
        return data.only(~constant)
    return data
