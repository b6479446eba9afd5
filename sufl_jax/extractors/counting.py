"""Poolings that count events: threshold crossings, group maxima and lagged co-occurrences."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from sufl_jax.core.binding import STATIC
from sufl_jax.core.patches import Shape
from sufl_jax.core.validation import check_integer
from sufl_jax.extractors.pooling import Pooling

GROUP_SIZE = 8  # the number of filters that compete for a maximum
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 form a low-discrepancy sequence


def draw_thresholds(codes: Float[Array, "N F"], count: int) -> Float[Array, "count F"]:
    """Return `count` quantiles of each column of `codes`, at levels that differ per column.

    A small margin is added, so that rounding cannot change the counts of a constant segment.
    """
    quantiles = np.arange(1, count * codes.shape[1] + 1).reshape(-1, count).T * GOLDEN_RATIO % 1
    indices = (quantiles * len(codes)).astype(np.int32)
    margin = 1e-4 * jnp.abs(codes).max(axis=0, keepdims=True)
    return jnp.take_along_axis(jnp.sort(codes, axis=0), indices, axis=0) + margin


def exceeds_thresholds(
    codes: Float[Array, "F ..."], thresholds: Float[Array, "Q F"]
) -> Bool[Array, "Q F ..."]:
    return codes[None] > jnp.expand_dims(thresholds, range(2, codes.ndim + 1))


def keep_group_maxima(codes: Float[Array, "F ..."]) -> Float[Array, "F ..."]:
    """Return `codes` with all but the positive maximum of each group of `GROUP_SIZE` set to 0."""
    padding = [(0, -len(codes) % GROUP_SIZE)] + [(0, 0)] * (codes.ndim - 1)
    groups = jnp.pad(codes, padding).reshape(GROUP_SIZE, -1, *codes.shape[1:])
    maxima = lax.optimization_barrier(reduce(jnp.maximum, groups, 0 * groups[0]))
    return jnp.where(groups == maxima[None], groups, 0).reshape(-1, *codes.shape[1:])[: len(codes)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Counting:
    """Mean event counts in Gaussian cells. `kind` selects the event.

    `"shares"`: a code exceeds each of its `levels` thresholds. `"winners"`: a code is the maximum
    of its group of 8 filters, weighted by its value. `"lagged"`: a code exceeds a threshold, and so
    does the adjacent code `lag` positions later on the first axis; the count is a covariance.

    >>> pool = Counting("shares", (1,), thresholds=jnp.array([[0.0], [2.5]]))
    >>> pool(jnp.array([[1.0], [3.0]])).tolist()
    [[1.0, 0.5]]
    """

    kind: str = field(metadata=STATIC)
    grid: Shape = field(metadata=STATIC)
    power: float = field(default=1.0, metadata=STATIC)
    levels: int = field(default=4, metadata=STATIC)
    lag: int = field(default=4, metadata=STATIC)
    thresholds: Float[Array, "Q F"] | None = None

    def fitted(self, codes: Float[Array, "N F"]) -> Self:
        """Return a copy with thresholds drawn from the training `codes`."""
        levels = check_integer(self.levels, "levels")
        if self.kind == "winners":
            return self
        return replace(self, thresholds=draw_thresholds(codes, levels))

    def __call__(self, codes: Float[Array, "*map F"]) -> Float[Array, "*grid G"]:
        codes = jnp.moveaxis(codes, -1, 0)
        if self.thresholds is None:
            events = keep_group_maxima(codes)[None]
        else:
            events = exceeds_thresholds(codes, self.thresholds)
        cells = Pooling("gaussian" if max(self.grid) > 1 else "mean", self.grid)

        def pool_events(events: Array) -> Float[Array, "*grid G"]:
            return cells(jnp.moveaxis(events.reshape(-1, *events.shape[2:]), 0, -1).astype("f"))

        pooled = pool_events(events)
        if self.kind == "lagged":
            length = codes.shape[1]
            lag = max(0, min(check_integer(self.lag, "lag"), length - self.grid[0]))
            current, lagged = events[:, :, : length - lag], jnp.roll(events, 1, axis=1)[:, :, lag:]
            pooled = pool_events(current & lagged) - pool_events(current) * pool_events(lagged)
        return replace(cells, power=self.power).merge_bands(pooled[None])
