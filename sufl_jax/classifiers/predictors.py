"""Base classes of fitted classifiers, which map features to one score per class."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

from sufl_jax.classifiers.hinge import compute_linear_scores, get_tile_size
from sufl_jax.core import validation
from sufl_jax.core.binding import STATIC, convert_to_pytree
from sufl_jax.core.summary import Summarized
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.inputs.range_validation import scale_inputs
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.runtime.streaming import score_rows

Features = Shaped[AnyArray, "n F"]
Scores = Float[AnyArray, "n c"]
Classifier = Callable[..., Callable[[Features], Scores]]
"""``classifier(features[n, F], labels[n]) -> predictor``, where labels are class indices."""


class FittedClassifier(Summarized):
    """Base class of the fitted classifiers. `__call__` is a pure, traceable function."""

    if TYPE_CHECKING:
        classes: tuple[object, ...]
        sharpness: Any
        log_prior: Float[AnyArray, " c"] | None

        @property
        def width(self) -> int: ...

    def __call__(self, features: Features) -> Scores:
        raise NotImplementedError

    def compute_scores(self, features: Features) -> Scores:
        """Return `self(features)`, computed in blocks within the memory budget."""
        return self(features)

    def describe_settings(self) -> dict[str, str]:
        """Return the selected hyperparameters as text, for reports."""
        return {}


@dataclass(frozen=True)
class LinearClassifier(FittedClassifier):
    weights: Float[Array, "c F"]
    bias: Float[Array, " c"]
    scaling: Callable[[Array], Array]
    classes: tuple[object, ...] = field(metadata=STATIC)

    @property
    def width(self) -> int:
        return self.weights.shape[1]

    def __call__(self: Any, features: Features) -> Scores:
        rows = features if self.adjustment.is_identity else self.adjustment(features)
        return compute_linear_scores(rows, coefs=(self.weights, self.bias), scaling=self.scaling)

    def compute_scores(self: Any, features: Features) -> Scores:
        # Without the range scaling and the classes, all fits use one compiled function.
        unscaled = replace(self, adjustment=InputScaling(), classes=())
        rows = scale_inputs(self.adjustment, features)
        tile_size = get_tile_size(max(self.weights.shape))
        return score_rows(unscaled, rows, tile_size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CustomClassifier(FittedClassifier):
    """A custom `predictor` of `width` features, with the `classes` of its score columns."""

    predictor: Callable[[Features], Scores]
    classes: tuple[object, ...] = field(metadata=STATIC)
    width: int = field(metadata=STATIC)
    sharpness: ArrayLike | None = None
    log_prior: Float[AnyArray, " c"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "predictor", convert_to_pytree(self.predictor))

    def compute_scores(self, features: Features) -> Scores:
        """Pass the predictor a NumPy array, as during its fit, unless `features` is traced."""
        return self(get_array_module(features).asarray(features))

    def __call__(self, features: Features) -> Scores:
        scores = validation.check_finite_array(self.predictor(features), "the predictor's scores")
        if scores.ndim == 1 and len(self.classes) == 2 and scores.dtype.kind == "f":
            scores = get_array_module(scores).stack([-scores, scores], axis=1)  # a signed margin
        if scores.shape != (shape := (features.shape[0], len(self.classes))):
            raise ValueError(
                f"the predictor must return scores of shape {shape}, got {scores.shape}"
            )
        return scores
