"""Outlier-robust ranges, and the input scaling that makes data representable in float32.

Each function accepts NumPy arrays, whose precision it preserves, or traced arrays.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Shaped

from sufl_jax.core.validation import AnyArray, get_array_module, is_traced

OUTLIER_FRACTION = 0.02  # of the samples, trimmed at each end
MIN_SAMPLES_TO_TRIM = 16  # with fewer samples, none is treated as an outlier
MAX_OFFSET = 100  # in multiples of the span; it uses 7 of float32's 24 significand bits
SAFE_SPANS = 2.0**-10, 2.0**24


class Range(NamedTuple):
    """The minimum `low` and maximum `high` of each channel or column."""

    low: Float[AnyArray, "... C"]
    high: Float[AnyArray, "... C"]


def select_range_rows(count: int, row_size: int) -> np.ndarray:
    """Return evenly spaced indices into `count` rows of `row_size` values, for range estimation."""
    selected_count = min(count, max(400, 2**18 // row_size))
    return np.arange(selected_count) * count // selected_count


def compute_sample_ranges(values: Shaped[AnyArray, "n P C"]) -> Range:
    """Return the per-channel minimum and maximum of each sample in `values` `[n, P, C]`.

    If n < `MIN_SAMPLES_TO_TRIM`, each sample is first split into segments along axis 1.
    """
    count, length, channels = values.shape
    segments = min(length, math.ceil(MIN_SAMPLES_TO_TRIM / count))
    values = values[:, : length // segments * segments].reshape(count * segments, -1, channels)
    return Range(values.min(axis=1), values.max(axis=1))


def compute_inlier_range(ranges: Range, fraction: float = OUTLIER_FRACTION) -> Range:
    """Return the range that contains `ranges` `[n, C]` after trimming `fraction` at each end."""
    xp, count = get_array_module(ranges), len(ranges.low)
    trim_count = math.ceil(fraction * count) * (count >= MIN_SAMPLES_TO_TRIM)
    low, high = (xp.sort(ends.T.copy(), axis=-1).T for ends in ranges)  # fast along rows
    low, high = low[trim_count], high[-1 - trim_count]
    return Range(low.astype(float), high.astype(float))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InputScaling:
    """The transform `(clip(x, floor, ceiling) - offset) * scale`, before the float32 cast.

    It is the identity for data without outliers that float32 represents accurately.
    """

    floor: ArrayLike = -math.inf
    ceiling: ArrayLike = math.inf
    offset: ArrayLike = 0.0
    scale: ArrayLike = 1.0

    @property
    def is_identity(self) -> bool:
        """Whether `floor`, `ceiling`, `offset` and `scale` are concrete and equal the defaults."""
        pairs = zip(vars(self).values(), vars(InputScaling()).values(), strict=True)
        return not is_traced(self) and all(np.all(np.asarray(a) == b) for a, b in pairs)

    def __call__(self, values: Shaped[AnyArray, "... C"]) -> Float[AnyArray, "... C"]:
        xp = get_array_module(self, values)
        floor, ceiling, offset, scale = (
            xp.array(value, float, ndmin=values.ndim) for value in vars(self).values()
        )
        clipped = xp.clip(xp.asarray(values, float), floor, ceiling)
        return ((clipped - offset) * scale).astype(np.float32)

    def unscale_values(self, values: ArrayLike) -> Float[np.ndarray, "..."]:
        """Convert scaled `values` back to the original units."""
        return np.asarray(values, float) / np.asarray(self.scale) + np.asarray(self.offset)


def fit_input_scaling(
    inlier: Range, exact: Range, outlier_spans: float
) -> tuple[InputScaling, Range]:
    """Return the input scaling and the scaled range, from the `inlier` and `exact` ranges.

    If values lie more than `outlier_spans` spans beyond the inlier range, that side is clipped half
    a span outside it, which keeps a rare class separable without distorting the mean or variance.
    """
    xp = get_array_module(inlier, exact)
    sparse = inlier.high <= inlier.low  # the inliers are constant, so use the exact range
    low, high = (xp.where(sparse, *ends) for ends in zip(exact, inlier, strict=True))
    span = high - low
    floor = xp.where(exact.low < low - outlier_spans * span, low - span / 2, -np.inf)
    ceiling = xp.where(exact.high > high + outlier_spans * span, high + span / 2, np.inf)
    span = xp.where(span > 0, span, xp.where(low == 0, 1.0, abs(low)))
    offset = xp.where(abs(low) > MAX_OFFSET * span, low, 0.0)
    safe = (SAFE_SPANS[0] <= span) & (span <= SAFE_SPANS[1])
    scale = xp.where(safe, 1.0, 2.0 ** -xp.round(xp.log2(span)))  # powers of two are exact
    scaled = Range((low - offset) * scale, (high - offset) * scale)
    return InputScaling(floor, ceiling, offset, scale), scaled
