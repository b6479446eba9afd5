"""Conversion of user input to extractor input, identically for training and inference."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Shaped
from numpy.typing import ArrayLike

from sufl_jax.core import validation
from sufl_jax.core.patches import Shape, add_channel_axis
from sufl_jax.core.validation import AnyArray
from sufl_jax.data.builtin import casia
from sufl_jax.data.dataset import Dataset, TargetFormat
from sufl_jax.data.images import resize
from sufl_jax.data.samples import is_path_input, read_paths, read_training_images
from sufl_jax.data.signals.recording import EXTENSIONS
from sufl_jax.data.signals.recording_datasets import build_recording_dataset
from sufl_jax.data.tables.columns import (
    convert_to_float,
    drop_columns,
    drop_non_features,
    find_column,
    find_non_features,
    is_data_frame,
    read_frame_columns,
    warn_non_features,
)
from sufl_jax.inputs.range_validation import check_scale, measure_inputs, scale_inputs
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.runtime import memory


class PreparedSamples(NamedTuple):
    """Range-scaled training samples, and the `InputSpec` for preparing later samples."""

    samples: Shaped[AnyArray, "n *space C"]
    inputs: InputSpec


def prepare_training(batch: ArrayLike, window: Shape) -> PreparedSamples:
    """Validate and scale the training samples `batch` for the patch shape `window`."""
    samples = add_channel_axis(batch, window)
    inputs = replace(measure_inputs(samples), columns=() if window else get_column_names(batch))
    return PreparedSamples(scale_inputs(inputs.adjustment, samples), inputs)


def build_dataset(
    samples: Any,
    labels: Any,
    *,
    unlabeled: Any = None,
    groups: Any = None,
    keep: Sequence[str | int] = (),
    kind: str | None = None,
    detailed: bool = False,
    target: TargetFormat | None = None,
) -> tuple[Dataset, np.ndarray | None]:
    """Convert the arguments of `fit_model` to a `Dataset` with no test split.

    Also returns, for each training sample, its index in `samples`, or None if the mapping is the
    identity. `labels` may be None, and arrays may be traced. `kind` may be None. With a
    `target`, files are converted to its format, and its columns are selected.
    """
    if _is_recording_list(samples, kind):
        recordings = [] if unlabeled is None else unlabeled
        data, source_indices = build_recording_dataset(
            samples, labels, recordings, groups, keep, target
        )
        return data._replace(kind=kind), source_indices
    mode = None
    if is_path_input(samples):
        samples, unlabeled, mode = read_training_images(samples, unlabeled, detailed, target)
    if (columns := get_column_names(samples)) and target and target.columns:
        columns = target.columns
    elif columns:
        roles = find_non_features(read_frame_columns(samples), keep)
        warn_non_features(roles, "the DataFrame")
        if not (columns := tuple(name for name in columns if name not in roles)):
            raise ValueError(f"the DataFrame has only non-feature columns {roles}; pass keep=[...]")
    x: Any = validation.check_real(select_columns(samples, columns), "the samples")
    unlabeled = select_columns(unlabeled, columns)
    data = Dataset(x, labels, x[:0], np.zeros(0), unlabeled, columns, mode or infer_resize_mode(x))
    data = data._replace(train_groups=groups, kind=kind)
    return (data if target else drop_non_features(data, keep)), None


def _is_recording_list(samples: Any, kind: str | None) -> bool:
    """Return whether `samples` lists recording paths, DataFrames or series of unequal length."""
    if isinstance(samples, str | PathLike) or validation.is_traced(samples):
        return False
    if is_path_input(samples):
        return str(next(iter(samples))).lower().endswith((*EXTENSIONS, ".txt"))  # type: ignore[arg-type]
    is_ragged_array = getattr(samples, "ndim", 0) == 1 and samples.dtype == object
    if kind in ("image", "table") or not (isinstance(samples, list | tuple) or is_ragged_array):
        return False
    shapes = {np.shape(sample) for sample in samples}
    are_series = all(len(shape) in (1, 2) for shape in shapes)
    return any(map(is_data_frame, samples)) or (are_series and len(shapes) > 1 - is_ragged_array)


def read_model_input(inputs: InputSpec, samples: Any, columns: tuple[str, ...]) -> Any:
    """Read any paths in `samples` according to `inputs`, and select a DataFrame's `columns`."""
    if is_path_input(samples):
        samples = read_paths(samples, inputs.shape, columns or inputs.columns, inputs.pictures)
    return select_columns(samples, columns)


def check_time_axis(batch: ArrayLike, min_length: int = 2) -> None:
    """Raise ValueError if axis 1 of `batch` is shorter than `min_length` or is a channel axis."""
    shape = np.shape(batch)
    length, channels = (*shape, 1, 1, 1)[1:3]
    if len(shape) == 3 and channels > length * (2 if length <= 32 else 8):
        raise ValueError(
            f"signals of shape {shape} have {length} time steps and {channels} channels; "
            "if channels come first, use np.moveaxis(signals, 1, -1)"
        )
    if len(shape) > 1 and length < min_length:
        raise ValueError(
            f"signals of shape {shape} are too short: {length} time steps, below {min_length}; "
            "split a long recording into windows, one per row, or pass --window"
        )


def prepare_samples(
    inputs: InputSpec,
    batch: ArrayLike,
    window: Shape,
    *,
    any_size: bool = False,
    any_scale: bool = False,
) -> Shaped[AnyArray, "n *space C"]:
    """Resize and scale `batch` according to `inputs`; raise ValueError on a mismatch.

    `any_size` and `any_scale` disable the validation of the shape and of the range, respectively.
    """
    if inputs.recordings and isinstance(batch, list | tuple):
        batch = [select_columns(item, inputs.recordings.columns) for item in batch]
    batch = select_columns(batch, inputs.columns)
    samples = add_channel_axis(batch, (1,) * len(window or ()))
    samples = drop_columns(samples, inputs.ignored_columns, inputs.shape[-1])
    if inputs.pictures and not validation.is_traced(samples) and not any_size:
        samples = resize_images(inputs, np.asarray(samples))
    samples = add_channel_axis(samples, window)
    if samples.shape[-1] != inputs.shape[-1]:
        hint = ": the channel axis must be last, and a batch axis is required" if window else ""
        raise ValueError(
            f"the model was fitted on {inputs.shape[-1]} {'channels' if window else 'columns'}, "
            f"but the batch of shape {np.shape(batch)} has {samples.shape[-1]}{hint}"
        )
    if samples.shape[1:] != inputs.shape and not any_size:
        raise ValueError(
            f"the model was fitted on samples of shape {inputs.shape}, not {samples.shape[1:]}; "
            "resize the samples, or pass flatten=False for feature maps"
        )
    if any_scale:
        memory.check_finite(samples, "the samples")
    elif not validation.is_tracing():
        check_scale(inputs, validation.get_device_module(samples).asarray(samples))
    return scale_inputs(inputs.adjustment, samples)


def resize_images(inputs: InputSpec, images: Shaped[np.ndarray, "n H W C"]) -> AnyArray:
    """Return `images` at the size of `inputs`, by its resize mode."""
    size, is_ink = inputs.shape[:2], inputs.pictures == "ink"
    if images.shape[-1] > 4 and images.shape[-1] != inputs.shape[-1]:
        return images  # channels may come first, which the caller reports
    if images.shape[1:3] == size and (not is_ink or resize.is_cropped_ink(images)):
        return images
    memory.check_finite(images, "the samples")
    resize_image = resize.get_resize_function(inputs.pictures)
    return memory.map_chunks(
        lambda chunk: np.stack([resize_image(image, size) for image in np.asarray(chunk)]), images
    )


def get_column_names(table: object) -> tuple[str, ...]:
    """Return the column names of `table` if they are distinct strings, otherwise `()`."""
    names = tuple(getattr(table, "columns", ()))
    return names if all(isinstance(n, str) for n in names) and len({*names}) == len(names) else ()


def infer_resize_mode(samples: AnyArray) -> str | None:
    """Return `"ink"` if `samples` has the format of the `.gnt` reader's output, otherwise None."""
    is_uint8 = isinstance(samples, np.ndarray) and samples.dtype == np.uint8
    has_gnt_format = is_uint8 and samples.shape[1:] == (*casia.IMAGE_SIZE, 1)
    return "ink" if has_gnt_format and resize.is_cropped_ink(np.asarray(samples)) else None


def select_columns[T](table: T, columns: tuple[str, ...]) -> T:
    """Select `columns` of `table` in order, ignoring case and spacing. Return arrays unchanged."""
    available = [name for name in getattr(table, "columns", ()) if isinstance(name, str)]
    if not (columns and available):
        return table

    selected = table[[find_column(available, name, "the table") for name in columns]]  # type: ignore[index]
    if time_columns := [n for n in selected.columns if np.asarray(selected[n]).dtype.kind in "mMO"]:
        parsed = read_frame_columns(selected[time_columns])
        numbers = {n: convert_to_float(v) for n, v in parsed.items() if v.dtype.kind in "mM"}
        selected = selected.assign(**numbers) if numbers else selected
    return selected


def replace_inputs[T](extractor: T, **changes: object) -> T:
    """Return `extractor` with `changes` applied to the `InputSpec` of its first layer."""
    spec = extractor.inputs  # type: ignore[attr-defined]
    return jax.tree.map(
        lambda node: replace(node, **changes) if node is spec else node,
        extractor,
        is_leaf=lambda node: node is spec,
    )
