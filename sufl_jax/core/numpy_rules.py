"""NumPy equivalents of JAX's primitives, for `interpreter`.

A rule takes the primitive's operands, and its parameters as keywords. It never writes to an
operand. A random key is stored as one `KEY_DTYPE` value, so the rules for shapes also apply to it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

KEY_DTYPE = np.dtype((np.void, 8))  # the two uint32 words of a Threefry key
Axes = Sequence[int]
NDArray = np.ndarray


def _divide(left: NDArray, right: NDArray) -> NDArray:
    return (left - np.fmod(left, right)) // right if left.dtype.kind in "iu" else left / right


def _shift_right_logical(array: NDArray, count: NDArray) -> NDArray:
    unsigned = f"u{array.dtype.itemsize}"
    return (array.view(unsigned) >> count.view(unsigned)).view(array.dtype)


def _select_case(index: NDArray, *cases: NDArray) -> NDArray:
    return np.where(index, *cases[::-1]) if index.dtype == bool else np.choose(index, cases)


def _sum_axes(array: NDArray, *, axes: Axes) -> NDArray:
    accumulator = float if array.dtype.kind == "f" else None  # NumPy adds rows sequentially
    return np.add.reduce(array, tuple(axes), accumulator).astype(array.dtype)


def _broadcast_array(array: NDArray, *, shape: Axes, broadcast_dimensions: Axes) -> NDArray:
    sizes = dict(zip(broadcast_dimensions, array.shape, strict=True))
    array = array.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _build_iota(*, dtype: np.dtype, shape: Axes, dimension: int) -> NDArray:
    indices = np.arange(shape[dimension], dtype=dtype)
    return _broadcast_array(indices, shape=shape, broadcast_dimensions=[dimension])


def _slice_array(
    array: NDArray, *, start_indices: Axes, limit_indices: Axes, strides: Axes = ()
) -> NDArray:
    steps = strides or [1] * array.ndim
    return array[tuple(map(slice, start_indices, limit_indices, steps, strict=True))]


def _clamp_window(shape: Axes, starts: Sequence[NDArray], sizes: Axes) -> tuple[slice, ...]:
    axes = zip(shape, starts, sizes, strict=True)
    firsts = [min(max(int(start), 0), length - size) for length, start, size in axes]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update_window(array: NDArray, update: NDArray, *starts: NDArray) -> NDArray:
    result = np.array(array, order="C")
    result[_clamp_window(array.shape, starts, update.shape)] = update
    return result


def _pad_array(array: NDArray, value: NDArray, *, padding_config: Sequence[Axes]) -> NDArray:
    starts, ends, _ = np.transpose(padding_config)
    return _update_window(np.full(starts + array.shape + ends, value), array, *starts)


def _set_row(array: NDArray, index: NDArray, row: NDArray, *, dimension_numbers: Any) -> NDArray:
    (axis,), result = dimension_numbers.inserted_window_dims, np.array(array, order="C")
    if 0 <= index[0] < array.shape[axis]:
        np.moveaxis(result, axis, 0)[index[0]] = row
    return result


def _is_row_update(array: Any, index: Any, row: Any, *, dimension_numbers: Any) -> bool:
    """Return whether a scatter replaces one whole slice of `array`, as `.at[index].set` does."""
    axes = dimension_numbers.inserted_window_dims
    is_single = index.shape == (1,) and axes == dimension_numbers.scatter_dims_to_operand_dims
    return is_single and row.shape == tuple(np.delete(array.shape, axes))


def _multiply_tensors(
    left: NDArray, right: NDArray, *, dimension_numbers: Any, preferred_element_type: Any = None
) -> NDArray:
    def arrange_matrices(array: NDArray, inner: Axes, batch: Axes) -> tuple[NDArray, Axes]:
        outer = [axis for axis in range(array.ndim) if axis not in (*inner, *batch)]
        sizes = [[array.shape[axis] for axis in axes] for axes in (batch, outer, inner)]
        matrices = array.transpose(*batch, *outer, *inner).reshape([*map(math.prod, sizes)])
        return matrices.astype(preferred_element_type or array.dtype, copy=False), sizes[1]

    inner_axes, batch_axes = dimension_numbers
    (rows, row_shape), (columns, column_shape) = map(
        arrange_matrices, (left, right), inner_axes, batch_axes, strict=True
    )
    shape = *(left.shape[axis] for axis in batch_axes[0]), *row_shape, *column_shape
    return (rows @ columns.swapaxes(1, 2)).reshape(shape)


def wrap_keys(words: NDArray) -> NDArray:
    """Return the keys `[...]` with the uint32 `words` `[..., 2]`."""
    return np.ascontiguousarray(words).view(KEY_DTYPE)[..., 0]


def unwrap_keys(keys: NDArray) -> NDArray:
    """Return the uint32 words `[..., 2]` of `keys` `[...]`."""
    return np.array(keys, order="C")[..., None].view(np.uint32)


def _hash_counters(keys: NDArray, counters: NDArray) -> NDArray:
    """Return the words `[..., 2]` of Threefry-2×32 with 20 rounds, for 32-bit `counters`."""
    first, second = np.moveaxis(unwrap_keys(keys), -1, 0)
    schedule = [first, second, first ^ second ^ np.uint32(0x1BD11BDA)]
    left, right = first, second + counters.astype(np.uint32)
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            left = left + right
            right = (right << rotation | right >> 32 - rotation) ^ left
        left, right = left + schedule[group % 3], right + schedule[(group + 1) % 3] + group
    return np.stack([left, right], axis=-1)


def _hash_indices(keys: NDArray, shape: Axes) -> NDArray:
    indices = np.arange(math.prod(shape), dtype=np.uint32)
    return _hash_counters(keys[..., None], indices).reshape(*keys.shape, *shape, 2)


def _draw_bits(keys: NDArray, *, bit_width: int, shape: Axes) -> list[NDArray]:
    left, right = np.moveaxis(_hash_indices(keys, shape), -1, 0)
    if bit_width == 64:
        return [left.astype(np.uint64) << 32 | right]
    return [(left ^ right).astype(f"u{bit_width // 8}")]


# These return views, so their time is independent of the array size.
VIEW_RULES: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "stop_gradient": lambda x: x,
    "optimization_barrier": lambda *arrays: arrays,
    "broadcast_in_dim": _broadcast_array,
    "reshape": lambda x, *, new_sizes: x.reshape(new_sizes),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice_array,
    "dynamic_slice": lambda x, *at, slice_sizes: x[_clamp_window(x.shape, at, slice_sizes)],
    "unstack": lambda x, *, axis: [each[..., 0] for each in np.unstack(x[..., None], axis=axis)],
    "iota": _build_iota,
}
RULES: dict[str, Callable[..., Any]] = VIEW_RULES | {
    "add": lambda x, y: x + y,
    "add_any": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": _divide,
    "rem": lambda x, y: np.fmod(x, y),
    "max": lambda x, y: np.maximum(x, y),
    "min": lambda x, y: np.minimum(x, y),
    "neg": lambda x: -x,
    "abs": lambda x: abs(x),
    "sign": lambda x: np.sign(x),
    "square": lambda x: x * x,
    "integer_pow": lambda x, *, y: x**y,
    "pow": lambda x, y: x ** y.astype(x.dtype),
    "sqrt": lambda x: np.sqrt(x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "is_finite": lambda x: np.isfinite(x),
    "eq": lambda x, y: x == y,
    "ne": lambda x, y: x != y,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "and": lambda x, y: x & y,
    "or": lambda x, y: x | y,
    "not": lambda x: ~x,
    "shift_right_logical": _shift_right_logical,
    "select_n": _select_case,
    "convert_element_type": lambda x, *, new_dtype: x.astype(new_dtype, copy=False),
    "reduce_sum": _sum_axes,
    "reduce_max": lambda x, *, axes: x.max(tuple(axes)),
    "reduce_min": lambda x, *, axes: x.min(tuple(axes)),
    "reduce_and": lambda x, *, axes: np.bitwise_and.reduce(x, tuple(axes)),
    "reduce_or": lambda x, *, axes: np.bitwise_or.reduce(x, tuple(axes)),
    "argmax": lambda x, *, axes, index_dtype: x.argmax(*axes).astype(index_dtype),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "dynamic_update_slice": _update_window,
    "pad": _pad_array,
    "scatter": _set_row,
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),
    "dot_general": _multiply_tensors,
    "random_split": lambda keys, *, shape: wrap_keys(_hash_indices(keys, shape)),
    "random_fold_in": lambda keys, data: wrap_keys(_hash_counters(keys, data)),
    "random_bits": _draw_bits,
}
# These rules apply only if the condition holds for the operands' types and the parameters.
CONDITIONS: dict[str, Callable[..., Any]] = {
    "pad": lambda *_, padding_config: (
        padding_config
        and all(min(low, high) >= interior == 0 for low, high, interior in padding_config)
    ),
    "scatter": _is_row_update,
    "bitcast_convert_type": lambda x, *, new_dtype: x.dtype.itemsize == new_dtype.itemsize,
}
