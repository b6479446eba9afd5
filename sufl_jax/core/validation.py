"""Argument validation. Shapes are always checked, and values only when they are concrete."""

import math
import numbers
import unicodedata
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec, get_abstract_mesh, reshard
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike

from sufl_jax.core import jax_compat
from sufl_jax.core.binding import OptionError
from sufl_jax.core.devices import get_local_devices, is_single_accelerator
from sufl_jax.core.spelling import format_suggestion

AnyArray = jax.Array | np.ndarray
Scalar = float | np.floating | AnyArray
NUMBER_TYPES = numbers.Number | np.bool_
MISSING_STRINGS = ("", "nan", "NaT", "<NA>")  # string forms of missing values in NumPy and pandas


def is_traced(tree: object) -> bool:
    """Return whether any leaf of `tree` is a tracer of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_on_device(tree: object) -> bool:
    """Return whether a leaf of `tree` is traced, or stored on the only accelerator.

    NumPy cannot read the former, and would have to copy the latter to the host.
    """
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if not arrays or is_traced(arrays):
        return bool(arrays)
    return is_single_accelerator() and any(a.devices() == {*get_local_devices()} for a in arrays)


def is_tracing() -> bool:
    """Return whether a JAX transformation is active, so that closures may capture tracers."""
    return not jax_compat.is_eager()


def check_real(values: ArrayLike, name: str) -> AnyArray:
    """Return `values` as a non-empty real array, without a copy if possible."""
    if isinstance(values, jax.Array):
        array: AnyArray = move_to_auto_axes(values)
    else:
        array = check_no_missing(values, name)
    if array.dtype == object and all(isinstance(v, NUMBER_TYPES) for v in np.ravel(array)):
        array = np.array(array.tolist())  # from a data frame's mixed or nullable columns
    if array.dtype.kind == "c":
        raise ValueError(f"{name} are complex; pass their magnitude, or two real channels")
    if array.dtype.kind not in "buif" and array.dtype != jnp.bfloat16:
        raise ValueError(f"{name} must be an array of numbers, not of dtype {array.dtype}")
    if array.size == 0 or array.ndim == 0:
        raise ValueError(f"{name} are empty: the shape is {array.shape}")
    if isinstance(array, np.ndarray) and (
        array.dtype in (np.int64, np.uint64) or not array.dtype.isnative
    ):
        return array.astype(float)  # JAX truncates 64-bit integers and rejects byte swapping
    return array


def check_no_missing(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as an array; raise ValueError if an element is masked, None, NA or NaT."""
    array = np.ma.asarray(values) if isinstance(values, list | tuple) else values
    mask = np.ma.getmask(array) if np.ma.isMaskedArray(array) else np.False_
    array = np.asarray(array)
    if array.dtype == object:
        mask = mask | np.vectorize(lambda v: v is None or str(v) in MISSING_STRINGS, [bool])(array)
    elif array.dtype.kind in "SUT":
        mask = mask | np.isin(array, np.array(MISSING_STRINGS, array.dtype.kind))
    elif array.dtype.kind in "mM":
        mask = mask | np.isnat(array)
    if mask.any():
        raise ValueError(
            f"{name} have a missing value (masked, None, NaN, NA or empty) at index "
            f"{_format_first_index(mask)}; remove or impute such values"
        )
    return array


def _format_first_index(mask: np.ndarray | np.bool_, first_row: int = 0) -> str:
    row, *others = np.unravel_index(np.argmax(mask), np.shape(mask) or (1,))
    return ", ".join(map(str, [first_row + row, *others]))


def compute_finite_min_max(
    chunks: Iterable[AnyArray], name: str, axis: int | None = None
) -> tuple[AnyArray, AnyArray]:
    """Return the minimum and maximum over `chunks` of rows; concrete values must be finite."""
    bounds, row_offset = None, 0
    for chunk in chunks:
        if is_traced(chunk):
            return chunk.min(axis).astype(float), chunk.max(axis).astype(float)
        platforms = [d.platform for d in chunk.devices()] if isinstance(chunk, jax.Array) else []
        if platforms == ["cpu"] and not is_on_device(chunk):
            chunk = np.asarray(chunk)  # arrays on accelerators are reduced on the device
        is_float16 = isinstance(chunk, np.ndarray) and chunk.dtype == np.float16 and axis is None
        subset = _find_float16_extremes(chunk) if is_float16 else chunk
        reduce = _compute_min_max if isinstance(subset, np.ndarray) else _compute_device_min_max
        with jax.ensure_compile_time_eval():
            low, high = (np.asarray(bound, float) for bound in reduce(subset, axis))
        if not (np.isfinite(low).all() and np.isfinite(high).all()):  # min and max propagate NaN
            index = _format_first_index(~np.isfinite(np.asarray(chunk)), row_offset)
            raise ValueError(
                f"{name} contain NaN or infinity, first at index {index}; "
                "remove or impute those values"
            )
        if bounds:
            low, high = np.minimum(bounds[0], low), np.maximum(bounds[1], high)
        bounds, row_offset = (low, high), row_offset + len(chunk)
    assert bounds is not None
    return bounds


def _compute_min_max(values: AnyArray, axis: int | None) -> tuple[Any, Any]:
    return values.min(axis), values.max(axis)


_compute_device_min_max = jax.jit(_compute_min_max, static_argnums=1)


def _find_float16_extremes(values: AnyArray) -> np.ndarray:
    """Return min and max candidates of float16 `values` via integer views, which are faster."""
    signed = values.view(np.int16)
    most_negative = values.view(np.uint16).max().view(np.int16)
    return np.array([signed.min(), signed.max(), most_negative]).view(np.float16)


def check_finite_array(values: ArrayLike, name: str) -> AnyArray:
    """Return `check_real(values, name)`; raise ValueError if `values` are not finite in float32."""
    array = check_real(values, name)
    if is_traced(array) or array.dtype.kind in "bui":
        return array
    if np.abs(compute_finite_min_max([array], name)).max() > np.finfo(np.float32).max:
        raise ValueError(f"{name} are too large for float32 (magnitude > 3.4e38); rescale them")
    return array


def check_2d(values: ArrayLike, name: str) -> Shaped[AnyArray, "N D"]:
    """Return `values` as a real 2-D array, without a finiteness check. Errors refer to `name`."""
    array = check_real(values, name)
    if array.ndim != 2:
        raise ValueError(f"{name} must be a matrix of shape [N, D], not shape {array.shape}")
    return array


def check_matrix(values: ArrayLike, name: str) -> Shaped[AnyArray, "N D"]:
    """Return `values` as a finite 2-D array, or raise a ValueError that refers to `name`."""
    return check_finite_array(check_2d(values, name), name)


def check_same_width(filters: AnyArray, patches: AnyArray) -> None:
    """Raise ValueError unless `filters` is `[K, D]` and `patches` is `[..., D]`."""
    if filters.ndim != 2 or filters.shape[1] != patches.shape[-1]:
        raise ValueError(
            f"filters {filters.shape} are incompatible with patches {patches.shape}: expected "
            "shapes [K, D] and [..., D] with equal D; check for a transposed array"
        )


def check_integer(value: object, name: str, minimum: int = 1) -> int:
    """Return `value` as an int; raise ValueError unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def check_positive(value: Scalar, name: str, *, or_zero: bool = False) -> None:
    """Raise ValueError unless `value` is traced, or finite and positive (or zero if `or_zero`)."""
    if is_traced(value):
        return
    is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "uif"
    if not (is_number and math.isfinite(value) and (value > 0 or (or_zero and value == 0))):
        bound = ">= 0" if or_zero else "> 0"
        raise ValueError(f"{name} must be a finite number {bound}, not {value!r}")


def lookup_option[T](name: str, table: Mapping[str, T], description: str) -> T:
    """Return `table[name]`, or raise an OptionError that lists the valid names."""
    if name not in table:
        hint = format_suggestion([name], table)
        raise OptionError(f"unknown {description} {name!r}; choose from {', '.join(table)}{hint}")
    return table[name]


def normalize_column_name(name: str) -> str:
    """Return `name` in NFKC form and case-folded, without whitespace or underscores."""
    return "".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def check_labels(
    values: ArrayLike, num_rows: int, name: str = "labels"
) -> Shaped[np.ndarray, " n"]:
    """Return `values` as an array of shape `(num_rows,)` without missing values."""
    if np.shape(values) != (num_rows,):
        raise ValueError(f"expected {num_rows} {name}, one per row, not shape {np.shape(values)}")
    array = check_no_missing(values, f"the {name}")
    if array.dtype.kind == "f":
        compute_finite_min_max([array], f"the {name}")
    return array


def move_to_auto_axes(array: jax.Array) -> jax.Array:
    """Move `array` from explicit to automatic mesh axes, so that XLA infers result shardings."""
    mesh = jax.typeof(array).sharding.mesh
    if not mesh.explicit_axes:
        return array
    if get_abstract_mesh().explicit_axes:  # `jax.set_mesh` forbids other axes, so replicate
        return reshard(array, PartitionSpec())
    types = (AxisType.Auto,) * len(mesh.axis_names)
    if isinstance(array, jax.core.Tracer):
        return reshard(array, NamedSharding(mesh.update(axis_types=types), PartitionSpec()))
    sharding: Any = array.sharding
    auto_mesh = sharding.mesh.update(axis_types=types)
    return jax.device_put(array, NamedSharding(auto_mesh, sharding.spec))


def get_array_module(*values: object) -> ModuleType:
    """Return `jax.numpy` if any of `values` is traced, else NumPy (float64, no compilation)."""
    return jnp if is_traced(values) else np


def get_device_module(*values: object) -> ModuleType:
    """Return `jax.numpy` if `is_on_device(values)`, which avoids a transfer, else NumPy."""
    return jnp if is_on_device(values) else np


def check_sample_weight(values: ArrayLike | None, row_count: int) -> Float[AnyArray, " count"]:
    """Return `values` as non-negative float32 of shape `(row_count,)`; None means all 1.0."""
    if values is None:
        return np.ones(row_count, np.float32)
    weights = check_finite_array(values, "the sample weights").astype(np.float32)
    if weights.shape != (row_count,):
        raise ValueError(f"expected {row_count} sample weights, not shape {weights.shape}")
    if not is_traced(weights) and np.min(np.asarray(weights)) < 0:
        raise ValueError(f"sample weights must not be negative, got {np.min(np.asarray(weights))}")
    return weights
