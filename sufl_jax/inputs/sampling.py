"""Random sampling of patches from samples that may be memory-mapped."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped
from numpy.lib.stride_tricks import sliding_window_view

from sufl_jax.core import random, validation
from sufl_jax.core.patches import (
    Shape,
    Size,
    add_channel_axis,
    expand_size,
    get_map_shape,
    get_span,
)
from sufl_jax.core.tracing import compile_if_on_device
from sufl_jax.core.validation import AnyArray
from sufl_jax.runtime import memory
from sufl_jax.runtime.resource_limits import get_memory_budget

MAX_DEVICE_VALUES = 2**28  # the limit of `draw_device_samples`


def get_max_patch_count(width: int) -> int:
    """Return the default limit on the number of patches with `width` values each."""
    return max(1000, 2**26 // width)


def sample_patches(
    key: Array,
    images: Shaped[AnyArray, "n ..."],
    *,
    patch_size: Size,
    num_patches: int,
    dilation: Size = 1,
) -> Float[Array, "N D"]:
    """Sample `num_patches` patches of `images` uniformly at random, with replacement.

    Args:
        key: A JAX random key.
        images: Shape `[n, height, width]` or `[n, height, width, channels]`, or signals.
        patch_size: The side length or shape of a patch. `(w,)` selects signals.
        num_patches: The number of patches.
        dilation: The spacing between the positions within a patch.

    Returns:
        Flattened float32 patches of shape `[num_patches, D]`.

    Raises:
        ValueError: If `images` is not finite or too small, or the patches exceed the memory budget.

    >>> sample_patches(jax.random.key(0), np.ones((2, 8, 8, 3)), patch_size=6, num_patches=50).shape
    (50, 108)
    """
    window = expand_size(patch_size, "patch_size")
    count = validation.check_integer(num_patches, "num_patches")
    spacing = expand_size(dilation, "dilation", len(window))
    samples = add_channel_axis(images, span := get_span(window, spacing))
    memory.check_finite(samples, "the samples")
    byte_count = 12 * count * math.prod(window) * samples.shape[-1]
    memory.require_capacity(byte_count, f"{count:,} patches", "use fewer or smaller patches")
    bounds = (len(samples), *get_map_shape(samples.shape[1:-1], span, (1,) * len(window)))
    corners = random.draw_indices(key, bounds, count)
    patches = _slice_patches(samples, corners, span=span, spacing=spacing)
    return jnp.asarray(patches, jnp.float32)


@compile_if_on_device
def _slice_patches(
    samples: AnyArray, corners: Int[AnyArray, "axes N"], *, span: Shape, spacing: Shape
) -> Shaped[AnyArray, "N D"]:
    sizes = (1, *span, samples.shape[-1])
    taps: Any = (..., *(slice(None, None, step) for step in (*spacing, 1)))
    if validation.is_traced((corners, samples)):
        slice_at = jax.vmap(lambda i: lax.dynamic_slice(samples, (*i, np.int32(0)), sizes)[taps])
        patches = slice_at(corners.T)
    else:  # only the patches are transferred to the device, not the samples
        host = np.asarray(samples)
        windows = sliding_window_view(host, sizes)[taps]
        patches = memory.take_rows(windows, *np.asarray(corners), base=host)
    return patches.reshape(len(patches), -1)


def draw_samples(key: Array, samples: Shaped[AnyArray, "n ..."], count: int) -> AnyArray:
    """Return a random subset of `samples` of size at most `count`, in the original order."""
    if count >= len(samples):
        return samples
    order = random.draw_permutation(key, count=len(samples))
    xp = jnp if validation.is_traced(order) else np
    return memory.take_stored_rows(samples, xp.sort(xp.asarray(order)[:count]))


def draw_device_samples(
    key: Array, samples: Shaped[AnyArray, "n ..."], count: int, stored_size: int | None = None
) -> Array:
    """Return `draw_samples` as a device array, limited to a quarter of the memory budget.

    `stored_size` is the number of values that the caller stores per sample, by default its size.
    """
    size = max(stored_size or 0, math.prod(samples.shape[1:]))
    max_count = min(MAX_DEVICE_VALUES, get_memory_budget() // 16) // size
    return jnp.asarray(draw_samples(key, samples, min(count, max(2, max_count))))
