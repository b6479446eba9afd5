"""Short filters at many dilations of a signal and of its differences, pooled by counting.

The signal length, dilations and position counts are arrays, not static shapes, so signals of all
lengths up to a `Dilated.buffer_length` share one compiled program, which skips the padding.
The batch axis is last, so that comparisons and sums are vectorized along it.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from sufl_jax.core.binding import STATIC
from sufl_jax.core.devices import CPU, get_profile
from sufl_jax.core.patches import Shape
from sufl_jax.core.products import matmul
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors import spectrum
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.extractors.counting import exceeds_thresholds, keep_group_maxima
from sufl_jax.extractors.pooling import compute_gaussian_weights
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.preprocessing.normalization import Standardization

TAPS, LAG = 9, 4  # the lag is half a window
TILE_SIZE = 32  # signals per tile, on a CPU
SEGMENT_COUNT = 4
MAX_POSITIONS = 2048
PAIR_SCALE = 4.0  # equalizes the variance of the pair features, because damping depends on it


class Taps(NamedTuple):
    """The source channels, the dilation and the position count of each filter bank."""

    sources: Int[AnyArray, "*banks c"]
    dilation: Int[AnyArray, "*banks"]
    positions: Int[AnyArray, "*banks"]

    def gather_windows(
        self,
        sources: Float[Array, "T 2*C n"],
        extents: Array,
        centers: Int[Array, " P #n"],
        taps: int,
    ) -> Float[Array, "taps*c P n"]:
        """Return `taps`-tap windows of `sources` at `centers`, zero-padded outside `extents`."""
        offsets = self.dilation * (np.arange(taps, dtype=np.int32) - TAPS // 2)
        steps = centers[None, None] + offsets[:, None, None, None]
        indices = steps * sources.shape[1] + self.sources[None, :, None, None]
        indices = indices.reshape(-1, centers.shape[1])
        rows = sources.reshape(-1, sources.shape[2])
        if centers.shape[1] == 1:
            values = jnp.take(rows, indices[:, 0], axis=0, mode="clip")
        else:
            values = jnp.take_along_axis(rows, indices.clip(0, len(rows) - 1), axis=0)
        values = values.reshape(taps, -1, len(centers), rows.shape[1])
        is_inside = (steps >= 0) & (steps < extents[None, None, None])
        return jnp.where(is_inside, values, 0).reshape(-1, *values.shape[2:])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sources:
    """Standardized channels and first differences. If `padded`, a constant suffix is ignored."""

    scaling: Standardization
    length: Int[AnyArray, ""]
    padded: bool = field(metadata=STATIC)

    def __call__(self, signals: Float[Array, "n T C"]) -> tuple[Array, Int[Array, " #n"]]:
        """Return the sources `[n, T, 2 * C]` of `signals`, and valid lengths `[n]` or `[1]`."""
        steps = np.arange(signals.shape[1], dtype=np.int32)[None]
        extents = jnp.reshape(self.length, 1)
        differences = jnp.diff(signals, axis=1, prepend=signals[:, :1])
        if self.padded:
            last = jnp.max(steps * ((steps < self.length) & differences.any(axis=2)), axis=1)
            extents = jnp.where(last > 0, last + 1, extents)
        return self.scaling(jnp.concatenate([signals, differences], axis=2)), extents


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dilated(Extractor):
    """Event counts for each filter bank, followed by log spectra unless `spectral` is None."""

    inputs: InputSpec
    sources: Sources
    reading: tuple[Int[AnyArray, "banks ..."], ...]  # the fields of `Taps`
    filters: Float[Array, "banks K D"]
    thresholds: Float[Array, "banks Q K"]
    spectral: float | None = None
    advice: Advice = Advice()  # noqa: RUF009 (it is frozen)

    trainable_fields = ("filters",)

    @property
    def patch_size(self) -> Shape:
        return (1,)

    @property
    def buffer_length(self) -> int:
        return get_buffer_length(self.inputs.shape[0])

    @property
    def spectrum_width(self) -> int:
        """The number of final features that are spectra, unless `spectral` is None."""
        return spectrum.WIDTH * self.inputs.shape[-1]

    def compute_feature_weights(self, width: int) -> Float[np.ndarray, " F"] | None:
        """Return `width` weights that scale the spectra's variance fraction to `spectral`."""
        if self.spectral is None:
            return None
        counts = width - self.spectrum_width
        ratio = self.spectral / (1 - self.spectral) * counts / self.spectrum_width
        return np.where(np.arange(width) < counts, 1, ratio**0.5)

    def describe_settings(self) -> dict[str, str]:
        (banks, size, _), max_dilation = self.filters.shape, int(self.reading[1].max())
        return {
            "filters": f"{banks} banks of {size}, dilations 1 to {max_dilation}",
            "spectra": f"{self.spectral:.0%}" if self.spectral else "no",
        }

    def get_workload(self, shape: Shape) -> int:
        return CPU.tile_floats // (4 * TILE_SIZE)

    def __call__(self, signal: Float[Array, "T C"]) -> Float[Array, " F"]:
        return self.extract_batch(signal[None])[0]

    def extract_batch(self, signals: Float[Array, "n T C"]) -> Float[Array, "n F"]:
        """Return the features of `signals`; equivalent to but faster than `jax.vmap(self)`."""
        sources, extents = self.sources(signals)
        banks = Taps(*self.reading), self.filters, self.thresholds
        batch_last = sources.transpose(1, 2, 0)
        counts = lax.map(lambda bank: _count_events(batch_last, extents, *bank), banks)
        counts = counts.reshape(-1, len(signals)).T
        if self.spectral is None:
            return counts
        channels = sources[..., : signals.shape[2]]
        extents = jnp.broadcast_to(extents, len(signals))
        return jnp.hstack([counts, jax.vmap(spectrum.compute_spectra)(channels, extents)])


def get_buffer_length(length: int) -> int:
    """Return the smallest of 256, 4,096, 16,384, 65,536, ... that is at least `length`."""
    return 256 if length <= 256 else 4 ** max(6, ((length - 1).bit_length() + 1) // 2)


def get_block_size() -> int:
    """Return the positions per loop iteration: few for a CPU's cache, many per kernel launch."""
    return 16 if get_profile().shares_host_memory else 256


@jax.custom_jvp
def _count_events(*arguments: PyTree) -> Array:
    return _sum_blocks(None, *arguments)


@_count_events.defjvp
def _count_events_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """Loop over a static number of blocks, as reverse-mode differentiation requires."""
    block_count = -(-min(len(primals[0]), MAX_POSITIONS) // get_block_size())
    return jax.jvp(partial(_sum_blocks, block_count), primals, tangents)


def _sum_blocks(
    static_count: int | None,
    sources: Float[Array, "T 2*C n"],
    extents: Int[Array, " #n"],
    taps: Taps,
    filters: Float[Array, "K D"],
    thresholds: Float[Array, "Q K"],
) -> Float[Array, "G n"]:
    (size, width), count, barrier = filters.shape, sources.shape[2], lax.optimization_barrier
    block_size = get_block_size()
    lagged_filters = jnp.roll(filters, 1, axis=0)
    lagged_thresholds = jnp.roll(thresholds, 1, axis=1)

    def apply_filters(bank: Array, rows: Array) -> Float[Array, "K block n"]:
        return barrier(matmul(bank, rows.reshape(width, -1)).reshape(size, block_size, count))

    def weigh_events(current: Array, lagged: Array, maxima: Array, w: Array) -> list[Array]:
        above = exceeds_thresholds(current, thresholds)
        pairs = above & exceeds_thresholds(lagged, lagged_thresholds)
        return [w[:1] * above, w[:1] * pairs, w[1:] * above[:1], w * maxima[None]]

    def sum_block(block: Array) -> list[Array]:
        half_steps = 2 * (block * block_size + jnp.arange(block_size, dtype=jnp.int32)) + 1
        position = (half_steps / (2 * taps.positions)).astype(jnp.float32)
        uniform = jnp.ones((1, block_size), jnp.float32)
        cells = jnp.concatenate([uniform, compute_gaussian_weights(position, SEGMENT_COUNT)])
        weights = barrier(cells * (position < 1)[None] / taps.positions)[..., None, None]
        centers = half_steps[:, None] * extents[None] // (2 * taps.positions)
        rows = barrier(taps.gather_windows(sources, extents, centers, TAPS + LAG))
        current = apply_filters(filters, rows[:width])
        lagged = apply_filters(lagged_filters, rows[-width:])
        arrays = current, lagged, barrier(keep_group_maxima(current)), weights
        if not get_profile().shares_host_memory:
            return [terms.sum(axis=0) for terms in jax.vmap(weigh_events, 1)(*arrays)]
        # A CPU fuses the sums, and stores no event, only if they are unrolled.
        terms = [weigh_events(*(each[:, j] for each in arrays)) for j in range(block_size)]
        return [sum(column[1:], column[0]) for column in zip(*terms, strict=True)]

    rows = len(thresholds), len(thresholds), SEGMENT_COUNT, 1 + SEGMENT_COUNT
    zeros = [jnp.zeros((each, size, count), jnp.float32) for each in rows]
    block_count = static_count or -(-taps.positions // block_size)
    sum_terms = jax.checkpoint(sum_block) if static_count else sum_block
    fractions, pairs, by_segment, maxima = lax.fori_loop(
        0, block_count, lambda i, totals: [*map(jnp.add, totals, sum_terms(i), strict=True)], zeros
    )
    # Square roots stabilize the variance of the counts; pair counts become covariances.
    balance = _compute_safe_sqrt(fractions) - _compute_safe_sqrt(1 - fractions)
    covariance = PAIR_SCALE * (pairs - fractions * jnp.roll(fractions, 1, axis=1))
    features = [balance, covariance, _compute_safe_sqrt(by_segment), _compute_safe_sqrt(maxima)]
    return jnp.concatenate(features).reshape(-1, count)


def _compute_safe_sqrt(values: Array) -> Array:
    """Return `sqrt(max(values, 0) + 1e-4)`; the offset limits amplification of rounding error."""
    return jnp.sqrt(jnp.maximum(values, 0) + 1e-4)
