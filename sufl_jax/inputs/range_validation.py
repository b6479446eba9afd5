"""Measurement of the training samples' range, and detection of batches on a different scale."""

import math

import numpy as np
from jaxtyping import Float, Shaped

from sufl_jax.core import validation
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.preprocessing.scaling import (
    OUTLIER_FRACTION,
    InputScaling,
    Range,
    compute_inlier_range,
    compute_sample_ranges,
    fit_input_scaling,
    select_range_rows,
)
from sufl_jax.runtime import memory

OUTLIER_SPANS = 2
STUCK_PIXEL_FRACTION = 0.005  # fraction of pixel positions that may be outliers in every image
MIN_BATCH_SIZE = 8  # this many samples are unlikely to be all atypical by chance
UNIT_RATIO = 30  # amplitude ratio that indicates a different unit


def measure_inputs(samples: Shaped[AnyArray, "n *space C"]) -> InputSpec:
    """Return the shape, inlier range and scaling of `samples`, which must be finite."""
    ranges, by_position = compute_ranges(samples, "the samples")
    xp, inliers = get_array_module(samples), compute_inlier_range(ranges)
    if samples.ndim == 4:
        by_pixel = compute_inlier_range(by_position, STUCK_PIXEL_FRACTION)
        low, high = xp.maximum(inliers.low, by_pixel.low), xp.minimum(inliers.high, by_pixel.high)
        inliers = Range(low, high)
    full_range = compute_inlier_range(by_position, 0)
    adjustment, scaled_range = fit_input_scaling(inliers, full_range, OUTLIER_SPANS)
    spans = (scaled_range.high - scaled_range.low) / adjustment.scale
    amplitudes = _compute_amplitudes(ranges, spans, is_table=samples.ndim == 2)
    # Blank samples have no scale, so they must not determine the minimum.
    amplitudes = xp.sort(xp.where(amplitudes > 0, amplitudes, amplitudes.max()))
    min_amplitude = amplitudes[int(OUTLIER_FRACTION * len(amplitudes))]
    return InputSpec(samples.shape[1:], *scaled_range, min_amplitude, adjustment)


def compute_ranges(samples: Shaped[AnyArray, "n *space C"], name: str) -> tuple[Range, Range]:
    """Return the per-sample ranges of a subset of `samples`, and the per-position ranges of all.

    The channels of images are pooled. `name` identifies `samples` in error messages.
    """
    channels = 1 if samples.ndim == 4 else samples.shape[-1]
    indices = select_range_rows(len(samples), math.prod(samples.shape[1:]))
    low, high = validation.compute_finite_min_max(memory.iterate_chunks(samples), name, axis=0)
    subset = memory.take_rows(samples, indices).reshape(len(indices), -1, channels)
    ranges = compute_sample_ranges(subset)
    ranges = Range(ranges.low.astype(float), ranges.high.astype(float))
    return ranges, Range(low.reshape(-1, channels), high.reshape(-1, channels))


def scale_inputs(adjustment: InputScaling, samples: Shaped[AnyArray, "n ... C"]) -> AnyArray:
    """Apply `adjustment` in chunks, or return `samples` without a copy if it is the identity."""
    return samples if adjustment.is_identity else memory.map_chunks(adjustment, samples)


def _compute_amplitudes(
    ranges: Range, spans: Float[AnyArray, " C"], *, is_table: bool
) -> Float[AnyArray, " n"]:
    """Return the maximum over channels of the width of `ranges` divided by `spans`, per sample.

    If `is_table`, the absolute value replaces the width.
    """
    xp = get_array_module(ranges, spans)
    amplitudes = abs(ranges.high) if is_table else ranges.high - ranges.low
    return (amplitudes / xp.where(spans > 0, spans, np.inf)[None]).max(axis=1)


def check_scale(inputs: InputSpec, samples: Shaped[AnyArray, "n *space C"]) -> None:
    """Raise ValueError if non-blank `samples` differ in scale from the range in `inputs`."""
    ranges, _ = compute_ranges(samples, "the samples")
    low, high = (
        np.atleast_1d(inputs.adjustment.unscale_values(x)) for x in (inputs.low, inputs.high)
    )
    spans, is_large, is_image = high - low, len(samples) >= MIN_BATCH_SIZE, samples.ndim == 4
    if not np.any((spans > 0) & np.isfinite(spans)):
        return
    typical = _compute_pixel_range(samples) if is_image else Range(*np.median(ranges, axis=1))
    excess = np.maximum(low - typical.low, typical.high - high) / np.where(spans > 0, spans, np.inf)
    amplitudes = _compute_amplitudes(ranges, spans, is_table=samples.ndim == 2)
    amplitude = float(compute_inlier_range(Range(amplitudes, amplitudes)).high)
    min_amplitude = float(np.asarray(inputs.min_amplitude))
    is_too_low = 0 < amplitude < min_amplitude / UNIT_RATIO / (1 if is_large else 10)
    if samples.ndim == 2:
        is_mismatch = is_large and (is_too_low or excess.max() > UNIT_RATIO)
    elif samples.ndim == 3:
        is_mismatch = is_too_low or excess.max() > UNIT_RATIO
    else:
        fitted = Range(low[0], high[0])
        is_mismatch = amplitude > 0 and (
            excess[0] > (1 if is_large else 3)
            or (low[0] >= 0 and typical.low[0] < -0.1 * spans[0])  # normalized to zero mean
            or (samples.dtype == np.uint8 and high[0] > 2 * 255)
            or _has_lower_pixel_scale(min_amplitude, fitted, ranges, amplitude, is_large)
        )
    if is_mismatch:
        actual, index = compute_inlier_range(ranges), int(excess.argmax())
        name = ["column", "channel"][samples.ndim == 3] + f" {index + 1}"
        low, high = (np.broadcast_to(bound, excess.shape)[index] for bound in (low, high))
        raise ValueError(
            f"the model was fitted on {'pixels' if is_image else name} in {low:g}..{high:g}, "
            f"but this batch is in {actual.low[index]:g}..{actual.high[index]:g}; "
            "rescale the batch, or refit the model on this scale"
        )


def _compute_pixel_range(images: Shaped[AnyArray, "n H W C"]) -> Range:
    """Return the pixel range of one or more `images`, excluding background and outlier pixels."""
    subset = memory.take_rows(images, np.arange(0, len(images), len(images) // 16 + 1))
    pixels = np.sort(subset.ravel()[:: subset.size // 2**15 * 2 + 1].astype(float))
    foreground = pixels[pixels != pixels[len(pixels) // 2]]
    hot_count = len(subset) * min(4, images.shape[3])
    pixels = (foreground if len(foreground) > 3 * hot_count else pixels)[:, None]
    trim_count = min(max(math.ceil(OUTLIER_FRACTION * len(pixels)), hot_count), len(pixels) // 2)
    return Range(pixels[trim_count], pixels[-1 - trim_count])


def _has_lower_pixel_scale(
    min_amplitude: float, fitted: Range, ranges: Range, amplitude: float, is_large: bool
) -> bool:
    actual, span = compute_inlier_range(ranges), fitted.high - fitted.low
    in_unit_range = 0 <= actual.low[0] < 0.25 and 0.5 < actual.high[0] <= 1
    is_low = amplitude < min(0.3, 0.75 * min_amplitude)
    if is_large and (is_low or (in_unit_range and fitted.low < -span / 4)):
        return True
    if span >= 16 and np.any(np.mod(ranges, 1)):  # a dark integer image has no fractional values
        return bool(actual.high[0] <= 1 or amplitude * span < min(6, span / 16))
    is_dark_bytes = 16 <= span <= 255
    return bool(amplitude < min(1 / 100, min_amplitude / UNIT_RATIO) and not is_dark_bytes)
