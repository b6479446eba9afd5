"""The protocol of feature extractors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Float

from sufl_jax.core.devices import get_profile
from sufl_jax.core.patches import Shape
from sufl_jax.core.summary import Summarized
from sufl_jax.core.tiling import get_rows_per_tile
from sufl_jax.inputs.spec import InputSpec


@jax.tree_util.register_static
@dataclass(frozen=True)
class Advice:
    """An extractor's classifier defaults, and the hyperparameters that validation may select."""

    C: float | None = None
    standardize: bool = True
    tolerance: float = 1e-5
    dtype: str | None = None  # the dtype of the training features
    may_mirror: bool = False  # validation may enable flip averaging
    may_choose: bool = False  # validation selects branches, spectra, or a table's codes
    damping: float = 0.0
    modest: bool = False  # passed to `fit_ridge`
    recipe: str | None = None  # the built-in recipe whose defaults and selection apply

    @property
    def classifier_options(self) -> dict[str, Any]:
        names = "C", "standardize", "tolerance", "damping", "modest"
        return {name: getattr(self, name) for name in names}


@runtime_checkable
class Extractor(Summarized, Protocol):
    """A pytree that maps one sample to features. Built-in extractors inherit these defaults."""

    if TYPE_CHECKING:  # dataclass fields must not inherit a property as their default

        @property
        def inputs(self) -> InputSpec: ...

        @property
        def patch_size(self) -> Shape: ...

    def __call__(self, sample: Float[Array, "*space C"], /) -> Array:
        """Return the features of one prepared `sample`, without input validation."""

    def get_workload(self, shape: Shape) -> int:
        """Return the element count of the largest temporary array for one sample of `shape`."""

    @property
    def advice(self) -> Advice:
        return Advice()

    @property
    def buffer_length(self) -> int | None:
        """The length to which signals are zero-padded to avoid recompilation, or None."""
        return None

    def estimate_tile_size(self, shape: Shape) -> int:
        """Return the number of samples of `shape` per tile."""
        return get_rows_per_tile(4 * self.get_workload(shape))

    def extract_batch(self, samples: Float[Array, "n *space C"]) -> Array:
        """Return the features of a tile of prepared `samples`."""
        if self.get_workload(samples.shape[1:]) >= get_profile().unbatched_workload:
            return jax.lax.map(lambda sample: self(sample), samples)
        return jax.vmap(self)(samples)

    def compute_feature_weights(self, feature_count: int) -> Float[np.ndarray, " F"] | None:
        """Return weights for `feature_count` standardized features, or None if uniform."""
        return None

    def describe_settings(self) -> dict[str, str]:
        """Return the selected hyperparameters as text, for reports."""
        return {}


def check_extractor(extractor: object) -> None:
    """Raise ValueError unless `extractor` follows the `Extractor` protocol."""
    if not isinstance(extractor, Extractor):
        raise ValueError(
            f"extractor: expected a layer or a model's .extractor, not a {type(extractor).__name__}"
        )
