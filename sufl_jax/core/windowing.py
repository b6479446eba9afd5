"""Segmentation of variable-length recordings into fixed-length windows."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int, Shaped


@jax.tree_util.register_static
@dataclass(frozen=True)
class Windowing:
    """Windows start every `hop` time steps; a recording of length <= `clip` has one window.

    `padded` is true if many training windows end in padding. `rate` is the sampling rate in Hz, if
    known. `variable` selects a `.mat` file's arrays and `columns` a CSV file's columns. `ignore`
    and `keep` are reader options. `has_parsed_rate` is false for a model that was fitted on arrays,
    or by a version that interpreted unknown time units as seconds.
    """

    hop: int
    clip: int = 0
    padded: bool = False
    rate: float | None = None
    variable: str | None = None
    columns: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    has_parsed_rate: bool = False

    def pad_to_window(self, values: Shaped[np.ndarray, "T C"], window: int) -> np.ndarray:
        """Pad `values` to length `window`, in "edge" mode if `clip` is set, else "wrap" mode."""
        if len(values) >= window:
            return values
        return np.pad(values, [(0, window - len(values)), (0, 0)], "edge" if self.clip else "wrap")

    def compute_starts(
        self, values: Shaped[np.ndarray, "T C"], window: int
    ) -> Int[np.ndarray, " m"]:
        """Return the start indices of the windows of length `window` in `values`.

        If `len(values) <= clip`, only the maximum-energy window is selected. Otherwise, if at least
        `hop / 2` time steps remain, an extra window ends at the last time step.

        >>> Windowing(hop=4).compute_starts(np.zeros((15, 1)), window=8).tolist()
        [0, 4, 7]
        """
        last = max(0, len(values) - window)
        if last and len(values) <= self.clip:
            power = ((values - values.mean(axis=0)) ** 2).sum(axis=1)
            energy = np.cumulative_sum(power, dtype=float, include_initial=True)
            return np.argmax(energy[window:] - energy[:-window], keepdims=True)
        starts = np.arange(0, last + 1, self.hop)
        return np.append(starts, last) if 2 * (last - starts[-1]) >= self.hop else starts
