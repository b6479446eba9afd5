"""The description of an extractor's training input: shape, range and preparation."""

from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Float

from sufl_jax.core.binding import STATIC
from sufl_jax.core.patches import Shape
from sufl_jax.core.sample_kind import KINDS
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.validation import AnyArray
from sufl_jax.core.windowing import Windowing
from sufl_jax.preprocessing.scaling import InputScaling


@set_summary_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InputSpec:
    """The shape of one training sample, channels last, and the inlier range after `adjustment`.

    `min_amplitude` is the lowest amplitude of the training samples, as a fraction of that range.
    `columns` names a table's columns. `pictures` is the resize mode of images: `"fitted"` (padded),
    `"stretched"` or `"ink"` (also cropped). `ignored_columns` are the indices of array columns that
    the fit dropped. `holds_samples` is true if some filters are copies of training patches or rows.
    """

    shape: Shape = field(metadata=STATIC)
    low: Float[AnyArray, " C"] | float
    high: Float[AnyArray, " C"] | float
    min_amplitude: Float[AnyArray, ""] | float = 0.0
    adjustment: InputScaling = InputScaling()  # noqa: RUF009 (InputScaling is frozen)
    columns: tuple[str, ...] = field(default=(), metadata=STATIC)
    pictures: str | None = field(default=None, metadata=STATIC)
    recordings: Windowing | None = None
    ignored_columns: tuple[int, ...] = field(default=(), metadata=STATIC)
    holds_samples: bool = field(default=False, metadata=STATIC)

    @property
    def kind(self) -> str:
        """The sample kind: `"table"`, `"signal"` or `"image"`."""
        return KINDS[min(len(self.shape), len(KINDS)) - 1]

    def interpolate_range(self, fractions: Float[np.ndarray, "... C"]) -> np.ndarray:
        """Map `fractions` in 0..1 to the inlier range, in the units of the training samples."""
        low, high = (self.adjustment.unscale_values(bound) for bound in (self.low, self.high))
        return low + fractions * (high - low)

    @property
    def has_range(self) -> bool:
        """Whether both bounds of the inlier range are finite."""
        return bool(np.isfinite(np.asarray(self.high - self.low)).all())
