"""Augmentations: `augmentation(key, sample[*space, C]) -> sample`, of the same shape."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sufl_jax.core import validation

Augmentation = Callable[[Array, Float[Array, "*space C"]], Float[Array, "*space C"]]


def shift(key: Array, sample: Float[Array, "*space C"], *, share: float = 0.125) -> Array:
    """Translate `sample` by a random integer offset, up to the fraction `share` of each axis.

    The border uses reflection padding.

    >>> shift(jax.random.key(0), jnp.ones((8, 8, 1))).shape
    (8, 8, 1)
    """
    _check_fraction(share)
    uniform = _draw_axis_uniforms(key, sample)
    for axis, length in enumerate(sample.shape[:-1]):
        sample = _shift_axis(sample, axis, length, uniform[axis], share)
    return sample


def crop(key: Array, sample: Float[Array, "*space C"], *, share: float = 0.2) -> Array:
    """Crop up to the fraction `share` from each side of `sample` and resize to the same shape."""
    _check_fraction(share)
    size_key, offset_key = jax.random.split(key)
    zoom = 1 / (1 - share * _draw_axis_uniforms(size_key, sample))
    return _zoom_at_random_offset(offset_key, sample, zoom)


def resized_crop(key: Array, sample: Float[Array, "*space C"], *, min_area: float = 0.35) -> Array:
    """Crop a fraction between `min_area` and 1 of `sample`, and resize it to the same shape.

    An image's aspect ratio changes by a factor of at most 4/3.
    """
    _check_fraction(min_area, "min_area")
    area_key, aspect_key, offset_key = jax.random.split(key, 3)
    area = jax.random.uniform(area_key, (), np.float32, min_area, 1)
    stretch = _draw_axis_uniforms(aspect_key, sample)
    sides = area ** (1 / len(stretch)) * (4 / 3) ** (stretch - stretch.mean())
    return _zoom_at_random_offset(offset_key, sample, 1 / jnp.minimum(sides, 1))


def color_jitter(
    key: Array, sample: Float[Array, "*space C"], *, strength: float = 0.4, gray: float = 0.2
) -> Array:
    """Scale the contrast of `sample` by a random factor within 1 ± `strength`, in any value range.

    With three channels, also scale the saturation and rotate the hue by up to `strength / 4` turns,
    or convert to gray with the probability `gray`.
    """
    _check_fraction(strength, "strength")
    jitter_key, gray_key = jax.random.split(key)
    contrast, saturation, hue = strength * jax.random.uniform(jitter_key, (3,), np.float32, -1, 1)
    if sample.shape[-1] == 3:
        luminance = sample.mean(axis=-1, keepdims=True)
        normal = (jnp.roll(sample, 1, -1) - jnp.roll(sample, -1, -1)) / 3**0.5
        chroma = jnp.cos(hue * np.pi / 2) * (sample - luminance) + jnp.sin(hue * np.pi / 2) * normal
        sample = luminance + chroma * (1 + saturation) * ~jax.random.bernoulli(gray_key, gray)
    return sample + contrast * (sample - sample.mean())


def add_noise(key: Array, sample: Float[Array, "*space C"], *, strength: float = 0.1) -> Array:
    """Add Gaussian noise to `sample`, of `strength` times each channel's standard deviation."""
    _check_fraction(strength, "strength")
    deviations = sample.std(axis=tuple(range(sample.ndim - 1)), keepdims=True)
    return sample + strength * deviations * jax.random.normal(key, sample.shape, np.float32)


def augment_image(key: Array, image: Float[Array, "H W C"], *, min_area: float = 0.35) -> Array:
    """Apply `resized_crop` and `color_jitter` to `image`; the default for views of images."""
    crop_key, color_key = jax.random.split(key)
    return color_jitter(color_key, resized_crop(crop_key, image, min_area=min_area))


def augment_signal(key: Array, signal: Float[Array, "T C"]) -> Array:
    """Shift `signal` by up to 1/8 of its length and add noise; the default for views of signals.

    A constant suffix, which the readers append to short signals, is unchanged.
    """
    shift_key, noise_key = jax.random.split(key)
    steps = np.arange(len(signal))
    length = jnp.max(steps * (signal != signal[-1:]).any(axis=1)) + 2
    shifted = _shift_axis(signal, 0, length, _draw_axis_uniforms(shift_key, signal)[0], 0.125)
    return jnp.where(steps[:, None] < length, add_noise(noise_key, shifted), signal)


def _shift_axis(
    sample: Array, axis: int, length: int | Array, uniform: Array, share: float
) -> Array:
    """Shift the first `length` positions along `axis`, by the quantile `uniform` of the offsets."""
    max_shift = jnp.maximum(1, jnp.round(share * length))
    indices = np.arange(sample.shape[axis]) + jnp.floor(uniform * (2 * max_shift + 1)) - max_shift
    reflected = length - 1 - jnp.abs(length - 1 - jnp.abs(indices))
    return jnp.take(sample, reflected.astype(np.int32), axis, mode="clip")


def _zoom_at_random_offset(key: Array, sample: Array, zoom: Float[Array, " axes"]) -> Array:
    sides = np.array(sample.shape[:-1], np.float32)
    offsets = sides * (1 - zoom) * _draw_axis_uniforms(key, sample)
    axes = tuple(range(len(sides)))
    resized = jax.image.scale_and_translate(sample, sample.shape, axes, zoom, offsets, "cubic")
    return jnp.clip(resized, sample.min(), sample.max())


def _draw_axis_uniforms(key: Array, sample: Array) -> Float[Array, " axes"]:
    return jax.random.uniform(key, (sample.ndim - 1,), np.float32)


def _check_fraction(value: float, name: str = "share") -> None:
    if not validation.is_traced(value) and not 0 < value < 1:
        raise ValueError(f"{name} must be a fraction between 0 and 1, not {value}")
