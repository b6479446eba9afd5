"""Log power spectra of a signal: high-resolution globally, and low-resolution per segment."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sufl_jax.core.products import matmul
from sufl_jax.extractors.pooling import compute_gaussian_weights

FINE, FINE_FRAMES = 512, 16
COARSE, COARSE_FRAMES, BANDS, SEGMENTS = 256, 48, 24, 8
WIDTH = FINE // 2 + BANDS * SEGMENTS
FLOOR = 1e-6  # relative to the power of the training signals


def compute_spectra(signal: Float[Array, "T C"], extent: Array) -> Float[Array, " C*WIDTH"]:
    """Return the spectra of `signal[:extent]`; coarse spectra are centered per frequency band."""
    fine = jnp.log(_compute_power_spectra(signal, extent, FINE, FINE_FRAMES).mean(axis=1) + FLOOR)
    warped = np.log1p(np.linspace(0, 6, COARSE // 2)) / np.log(7)  # finer at low frequencies
    band_weights = compute_gaussian_weights(warped.astype(np.float32), BANDS)
    power = _compute_power_spectra(signal, extent, COARSE, COARSE_FRAMES)
    bands = jnp.log(matmul(power, band_weights.T) + FLOOR)
    centers = (np.arange(COARSE_FRAMES, dtype="f") + 0.5) / COARSE_FRAMES
    segment_weights = compute_gaussian_weights(centers, SEGMENTS)
    segment_weights /= segment_weights.sum(axis=1, keepdims=True)
    coarse = matmul(segment_weights[None], bands - bands.mean(axis=1, keepdims=True))
    return jnp.append(fine, coarse)


def _compute_power_spectra(
    signal: Float[Array, "T C"], extent: Array, size: int, count: int
) -> Array:
    """Return power spectra of `count` Hann-windowed frames of `size` in `signal[:extent]`."""
    starts = (np.linspace(0, 1, count, dtype="f") * jnp.maximum(extent - size, 0)).astype(jnp.int32)
    steps = starts[:, None] + np.arange(size, dtype=np.int32)[None]
    frames = jnp.take(signal.T, steps, axis=1, mode="clip") * (steps < extent)[None]
    frames = frames - frames.mean(axis=-1, keepdims=True)
    spectra = jnp.fft.rfft(frames * np.hanning(size).astype("f")[None, None])[..., 1:]
    return (spectra.real**2 + spectra.imag**2) / size
