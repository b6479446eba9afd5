"""Random number generation without one compilation per output shape.

For one key, a shorter output is a prefix of a longer output, so lengths are padded to powers of 2.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sufl_jax.core import jax_compat
from sufl_jax.core.tracing import compile_or_interpret
from sufl_jax.core.validation import AnyArray, get_array_module, is_tracing

MIN_DRAW_LENGTH = 2**17
_compile_fast = partial(compile_or_interpret, options=jax_compat.FAST_COMPILE_OPTIONS)


@_compile_fast
def split_key(key: Array, *, count: int = 2) -> tuple[Array, ...]:
    """Return the `count` keys of `jax.random.split(key, count)`."""
    return tuple(jax.random.split(key, count))


@_compile_fast
def derive_key(key: Array, index: int) -> Array:
    """Return `jax.random.fold_in(key, index)`."""
    return jax.random.fold_in(key, index)


def draw_normal(key: Array, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Return the same float32 values as `jax.random.normal(key, shape)`."""
    values = _draw_flat_normal(key, length=_get_draw_length(shape))
    return jax.device_put(_take_prefix(values, shape))


def draw_indices(key: Array, lengths: tuple[int, ...], count: int) -> Int[AnyArray, "axes count"]:
    """Sample `count` indices with replacement into an array of shape `lengths`, using `key`."""
    shape = len(lengths), count
    bounds, length = np.array(lengths, np.int32), _get_draw_length(shape)
    return _take_prefix(_draw_flat_indices(key, bounds, np.int32(count), length=length), shape)


@_compile_fast
def draw_permutation(key: Array, *, count: int) -> Int[Array, " count"]:
    """Return `jax.random.permutation(key, count)`."""
    return jax.random.permutation(key, count)


def _get_draw_length(shape: tuple[int, ...]) -> int:
    # Do not pad under a trace: it compiles anyway, and `vmap` would multiply the extra draws.
    size = math.prod(shape)
    return size if is_tracing() else max(MIN_DRAW_LENGTH, 1 << (size - 1).bit_length())


def _take_prefix(values: Array, shape: tuple[int, ...]) -> AnyArray:
    return get_array_module(values).asarray(values)[: math.prod(shape)].reshape(shape)


@_compile_fast
def _draw_flat_normal(key: Array, *, length: int) -> Array:
    return jax.random.normal(key, (length,), jnp.float32)


@_compile_fast
def _draw_flat_indices(
    key: Array, lengths: Int[Array, " axes"], count: Array, *, length: int
) -> Array:
    bounds = jnp.take(lengths, jnp.arange(length, dtype=jnp.int32) // count, mode="clip")
    return jax.random.randint(key, (length,), 0, bounds, jnp.int32)
