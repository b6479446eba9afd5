"""The recipe `scattering`: Bruna and Mallat's network of fixed Morlet wavelets."""

import functools
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Shaped

from sufl_jax.core.binding import STATIC, convert_to_pytree
from sufl_jax.core.patches import Shape, Size, expand_size, format_shape
from sufl_jax.core.products import matmul
from sufl_jax.core.validation import AnyArray, check_integer
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.layer_fit import resolve_pooling
from sufl_jax.extractors.pooling import Pool
from sufl_jax.inputs.preparation import prepare_training
from sufl_jax.inputs.spec import InputSpec

WIDTH, FREQUENCY = 0.8, 0.75 * math.pi  # the parameters of the finest wavelet, in pixels
YUV = np.array([[0.299, 0.587, 0.114], [-0.147, -0.289, 0.436], [0.615, -0.515, -0.1]], "f")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scattering(Extractor):
    """`x∗φ`, `|x∗ψ₁|∗φ` and `||x∗ψ₁|∗ψ₂|∗φ` for coarser ψ₂, at every `2**scales`-th pixel.

    Each channel produces 1 + JL + J(J - 1)L²/2 coefficients, for J `scales` and L `angles`.
    """

    inputs: InputSpec
    scales: int = field(metadata=STATIC)
    angles: int = field(metadata=STATIC)
    order: int = field(metadata=STATIC)
    yuv: bool = field(metadata=STATIC)
    pooling: Pool | None

    @property
    def patch_size(self) -> Shape:
        return (2**self.scales,) * 2

    def get_workload(self, shape: Shape) -> int:
        return self.angles**2 * math.prod(self._get_padded_shape(shape)) * shape[2]

    def _get_padded_shape(self, shape: Shape) -> Shape:
        return tuple(((side >> self.scales) + 2) << self.scales for side in shape[:2])

    def __call__(self, image: Float[Array, "H W C"]) -> Float[Array, "*grid F"]:
        sides, planes = self._get_padded_shape(image.shape), jnp.moveaxis(image, -1, 0)
        padding = [padded - side for padded, side in zip(sides, image.shape, strict=False)]
        planes = jnp.tensordot(YUV, planes, 1, precision="highest") if self.yuv else planes
        planes = jnp.pad(planes, [(0, 0), *((n // 2, n - n // 2) for n in padding)], "reflect")

        def smooth_maps(maps: Float[Array, "C ... h w"], level: int) -> Float[Array, "C paths y x"]:
            y, x = (_make_low_pass_matrix(side, self.scales, level) for side in sides)
            maps = matmul(maps.reshape(-1, maps.shape[-1]), x.T).reshape(*maps.shape[:-1], -1)
            maps = jnp.einsum("yh,...hx->...yx", y, maps, precision="highest")
            return maps.reshape(len(planes), -1, *maps.shape[-2:])

        def compute_moduli(spectra: Complex[Array, "... h w"], level: int, scale: int) -> Array:
            """Return the wavelet moduli at `scale` of `spectra`, sampled at stride `2**level`."""
            wavelets = _make_wavelets(sides, scale, self.angles, level)
            return _compute_modulus(
                _compute_strided_convolution(spectra, wavelets, 2 ** (scale - level))
            )

        spectra, first, second = _compute_spectra(planes), [], []
        for scale in range(self.scales):
            first.append(smooth_maps(maps := compute_moduli(spectra, 0, scale), scale))
            if self.order == 2 and (coarser := range(scale + 1, self.scales)):
                map_spectra = _compute_spectra(maps)
                blocks = [smooth_maps(compute_moduli(map_spectra, scale, j), j) for j in coarser]
                blocks = [each.reshape(*maps.shape[:2], -1, *each.shape[2:]) for each in blocks]
                paths = jnp.concatenate(blocks, axis=2)
                second.append(paths.reshape(len(planes), -1, *blocks[0].shape[3:]))
        result = jnp.concatenate([smooth_maps(planes, 0), *first, *second], axis=1)
        result = jnp.moveaxis(result.reshape(-1, *result.shape[2:]), 0, -1)
        return result if self.pooling is None else self.pooling(result)


def _compute_spectra(maps: Float[Array, "... h w"]) -> Complex[Array, "... h w"]:
    """Return the 2D FFT of `maps` after subtracting a constant offset, to preserve precision."""
    return jnp.fft.fft2(maps - maps[..., :1, :1])


def _compute_strided_convolution(
    spectra: Complex[Array, "... h w"], wavelets: Float[np.ndarray, "L h w"], step: int
) -> Complex[Array, "... L y x"]:
    """Return the inverse FFT of `spectra * wavelets`, subsampled by `step` through aliasing."""
    height, width = (side // step for side in spectra.shape[-2:])
    gains = (wavelets / step**2).reshape(*[1] * (spectra.ndim - 2), *wavelets.shape)
    blocks = [
        (..., slice(top, top + height), slice(left, left + width))
        for top in range(0, step * height, height)
        for left in range(0, step * width, width)
    ]
    terms = [spectra[block][..., None, :, :] * gains[block] for block in blocks]
    return jnp.fft.ifft2(sum(terms[1:], terms[0]))


def _compute_modulus(values: Complex[Array, "..."]) -> Float[Array, "..."]:
    return jnp.sqrt(values.real**2 + values.imag**2 + 1e-20)  # the offset keeps the gradient finite


def _get_offsets(side: int) -> Float[np.ndarray, "3 side"]:
    """Return the pixel offsets over three periods of length `side`, for periodizing a filter."""
    return (np.arange(side) + side // 2) % side - side // 2 + side * np.arange(-1.0, 2)[:, None]


def _get_low_frequencies(side: int, level: int) -> np.ndarray:
    count = side >> level
    return (np.arange(count) + count // 2) % count - count // 2


@functools.cache
def _make_wavelets(sides: Shape, scale: int, angles: int, level: int) -> Float[np.ndarray, "L h w"]:
    """Return the spectra of `angles` Morlet wavelets at `scale`, for maps of stride `2**level`."""
    y, x = _get_offsets(sides[0])[:, :, None, None], _get_offsets(sides[1])
    width, slant, result = WIDTH * 2**scale, 4 / angles, []
    for angle in (math.floor(angles / 2 - 1) - np.arange(angles)) * math.pi / angles:
        along = y * math.cos(angle) + x * math.sin(angle)
        normal = x * math.cos(angle) - y * math.sin(angle)
        envelope = np.exp(-(along**2 + (slant * normal) ** 2) / (2 * width**2))
        wave = (envelope * np.exp(1j * FREQUENCY / 2**scale * along)).sum(axis=(0, 2))
        wave -= envelope.sum(axis=(0, 2)) * wave.sum() / envelope.sum()
        result.append(np.fft.fft2(wave).real * slant / (2 * math.pi * width**2))
    rows, columns = (_get_low_frequencies(side, level) for side in sides)
    return np.array(result, np.float32)[:, rows][:, :, columns]


@functools.cache
def _make_low_pass_matrix(side: int, scales: int, level: int) -> Float[np.ndarray, "outputs side"]:
    """Return a Gaussian low-pass matrix that resamples from stride `2**level` to `2**scales`.

    `side` is the padded length in pixels. The two outputs inside the padding are omitted.
    """
    width = WIDTH * 2 ** (scales - 1)
    envelope = np.exp(-0.5 * (_get_offsets(side) / width) ** 2).sum(axis=0)
    envelope = envelope / math.sqrt(2 * math.pi) / width
    taps = np.fft.ifft(np.fft.fft(envelope).real[_get_low_frequencies(side, level)]).real
    indices = np.arange(0, len(taps), 2 ** (scales - level))[1:-1]
    return taps[indices[:, None] - np.arange(len(taps))].astype(np.float32)


def fit_scattering(
    key: Array,
    images: Shaped[AnyArray, "n H W ..."],
    *,
    scales: int | None = None,
    angles: int = 8,
    order: int = 2,
    yuv: bool = True,
    pooling: str | Pool | None = "gaussian",
    grid: Size | None = None,
    power: float | None = None,
) -> Scattering:
    """Return the scattering network for `images`. `pooling=None` disables pooling.

    Args:
        scales: The scale count; the default produces a map of about 8×8 (2 for 32×32 images).
        order: The maximum number of wavelets in a path, 1 or 2.
        yuv: Convert three channels from RGB to YUV.
        grid: A named pooling's cell count, by default 4×4 with a `power` of 0.5.
    """
    inputs = prepare_training(images, (2, 2)).inputs
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}")
    space = inputs.shape[:2]
    default = max(1, round(math.log2(min(space))) - 3)
    scales = check_integer(default if scales is None else scales, "scales")
    if 2**scales > min(space):
        raise ValueError(
            f"{scales} scales require {2**scales} pixels per side, got {format_shape(space)}"
        )
    positions, is_named = tuple(side >> scales for side in space), isinstance(pooling, str)
    if is_named and grid is None:
        grid = tuple(map(min, expand_size(4, "grid"), positions, strict=True))
    power = (0.5 if is_named else 1) if power is None else power
    pool = resolve_pooling(pooling, grid, power, positions)
    if hasattr(pool, "fitted"):
        raise ValueError(
            f"scattering does not support a pooling with fitted thresholds, got pooling={pooling!r}"
        )
    is_rgb = bool(yuv) and inputs.shape[2] == 3
    angles = check_integer(angles, "angles", 2)
    return Scattering(inputs, scales, angles, order, is_rgb, convert_to_pytree(pool))
