"""Windows of images `[n, H, W, C]` and signals `[n, T, C]`, flattened with channels last.

The length of `patch_size` is the number of window axes: two for images, one for
signals, none for the rows of a table.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped
from numpy.typing import ArrayLike

from sufl_jax.core import validation
from sufl_jax.core.sample_kind import resolve_kind
from sufl_jax.core.validation import AnyArray

Size = int | Sequence[int]
Shape = tuple[int, ...]
LAYOUTS = {0: "a table [N, D]", 1: "signals [n, T] or [n, T, C]", 2: "images [n, H, W, C]"}


def expand_size(size: Size, name: str, rank: int | None = None) -> Shape:
    """Return `size` as one positive integer per axis; a scalar repeats `rank` (or 2) times."""
    sizes = np.ravel(size).tolist() if np.ndim(size) else (size,) * (2 if rank is None else rank)
    if len(sizes) > 2 or (rank is not None and len(sizes) != rank):
        raise ValueError(f"{name} must have one integer for each axis of the window, not {size!r}")
    return tuple(validation.check_integer(value, name) for value in sizes)


def format_shape(shape: Sequence[int]) -> str:
    """Format `shape` for messages, as in `6×6`."""
    return "×".join(map(str, shape))


def add_channel_axis(samples: ArrayLike, window: Shape) -> Shaped[AnyArray, "n *space C"]:
    """Return `samples` with a trailing channel axis; raise ValueError if `window` exceeds them."""
    array = validation.check_real(samples, "the samples")
    if window and array.ndim == len(window) + 1:
        array = array[..., None]
    if array.ndim != len(window) + 2:
        raise ValueError(
            f"expected {LAYOUTS[len(window)]}, with a batch axis even for one sample, "
            f"but the shape is {np.shape(samples)}"
        )
    space, channels = array.shape[1:-1], array.shape[-1]
    swapped = len(window) == 2 and space[0] in (1, 3, 4) and channels > 4
    hint = "; if channels come first, use np.moveaxis(images, 1, -1)" if swapped else ""
    if any(w > s for w, s in zip(window, space, strict=True)):
        raise ValueError(
            f"the {format_shape(window)} patch exceeds the {format_shape(space)} sample{hint}"
        )
    if swapped and space[1] == channels:
        raise ValueError(
            f"image shape {array.shape} is ambiguous: it implies {channels} channels{hint}"
        )
    return array


def get_map_shape(space: Shape, window: Shape, stride: Shape) -> Shape:
    """Return the number of positions of `window` at `stride` along each axis of shape `space`.

    >>> get_map_shape((9, 12), (3, 4), (2, 3))
    (4, 3)
    """
    return tuple((s - w) // step + 1 for s, w, step in zip(space, window, stride, strict=True))


def get_default_patch_size(shape: Shape) -> Shape:
    """Return the default patch size for a batch of this `shape`.

    The size is `()` for tables and `min(64, T // 4)` for signals of length T. For images it is 6×6,
    capped at half the shorter side, or 12×12 if that side has at least 48 pixels.
    """
    if (kind := resolve_kind(shape, strict=True)) != "image":
        return () if kind == "table" else (max(1, min(64, shape[1] // 4)),)
    side = min(shape[1:3])
    if len(shape) == 4 and shape[1] <= 4 < shape[3]:
        return (6, 6)  # probably channels-first, which `add_channel_axis` then reports
    return (12 if side >= 48 else max(2, min(6, side // 2)),) * 2


def dense_patches(
    images: Shaped[AnyArray, "n ..."], *, patch_size: Size, stride: Size = 1
) -> Float[Array, "n *map D"]:
    """Return every window of `images`, flattened with channels last, as float32 `[n, *map, D]`.

    `images` has shape `[n, H, W, C]` or `[n, T, C]`, where C is optional. `patch_size` and `stride`
    are integers or one integer per axis; signals need `patch_size=(length,)`. Raises ValueError if
    a value is not finite or the patch exceeds the sample.

    >>> dense_patches(np.ones((1, 9, 12)), patch_size=(3, 4), stride=(2, 3)).shape
    (1, 4, 3, 12)
    """
    window = expand_size(patch_size, "patch_size")
    strides = expand_size(stride, "stride", len(window))
    samples = validation.check_finite_array(add_channel_axis(images, window), "the samples")
    samples = jnp.asarray(samples).astype(jnp.float32)
    return jax.vmap(lambda sample: extract_windows(sample, window, strides))(samples)


def get_span(window: Shape, dilation: Shape) -> Shape:
    """Return the extent of `window` along each axis; an empty `dilation` means 1."""
    dilation = dilation or (1,) * len(window)
    return tuple((w - 1) * d + 1 for w, d in zip(window, dilation, strict=True))


def extract_windows(
    sample: Shaped[Array, "*space C"], window: Shape, stride: Shape, dilation: Shape = ()
) -> Array:
    """Return the windows `[*map, D]` of `sample` for the given `window`, `stride`, `dilation`."""
    positions = get_map_shape(sample.shape[:-1], get_span(window, dilation), stride)
    for axis in reversed(range(len(window))):
        spacing = dilation[axis] if dilation else 1
        span = (positions[axis] - 1) * stride[axis] + 1
        if window[axis] > 16:  # one gather compiles faster than hundreds of slices
            starts = np.arange(0, span, stride[axis])[:, None]
            indices = starts + spacing * jnp.arange(window[axis])[None]
            gathered = jnp.moveaxis(jnp.take(sample, indices, axis, mode="clip"), axis + 1, -2)
            sample = gathered.reshape(*gathered.shape[:-2], math.prod(gathered.shape[-2:]))
        else:
            shifted = [
                lax.slice_in_dim(sample, shift, shift + span, stride[axis], axis)
                for shift in range(0, spacing * window[axis], spacing)
            ]
            sample = jnp.concatenate(shifted, axis=-1)
    return sample
