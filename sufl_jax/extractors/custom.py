"""An adapter from a per-sample function to the `Extractor` protocol."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Shaped

from sufl_jax.core.binding import STATIC, bind, unwrap_function
from sufl_jax.core.patches import Shape
from sufl_jax.core.sample_kind import KINDS, resolve_kind
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors.base import Extractor
from sufl_jax.inputs.preparation import prepare_training
from sufl_jax.inputs.spec import InputSpec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Custom(Extractor):
    """An extractor that calls `function(sample)`, without the channel axis if `squeeze` is set."""

    function: Callable[[Array], Array]
    inputs: InputSpec
    squeeze: bool = field(default=False, metadata=STATIC)

    trainable_fields = ("function",)

    @property
    def patch_size(self) -> Shape:
        return (1,) * (len(self.inputs.shape) - 1)

    def get_workload(self, shape: Shape) -> int:
        return math.prod(shape)

    def describe_settings(self) -> dict[str, str]:
        is_columns = self.inputs.kind == "table" and unwrap_function(self.function) is identity
        return {"features": "the columns"} if is_columns else {}

    def __call__(self, sample: Float[Array, "..."]) -> Array:
        return self.function(sample[..., 0] if self.squeeze else sample)


def as_extractor(result: Any, shape: Shape) -> Extractor:
    """Return a recipe's `result` as an extractor for samples of `shape`, wrapping a function."""
    if isinstance(result, Extractor):
        return result
    if not callable(result):
        raise ValueError(f"a recipe must return an extractor or a function, not {type(result)}")
    squeeze = len(shape) == KINDS.index(resolve_kind((1, *shape)))
    return Custom(bind(result), InputSpec(shape + (1,) * squeeze, -math.inf, math.inf), squeeze)


def identity(sample: Array) -> Array:
    return sample


def fit_raw(key: Array, samples: Shaped[AnyArray, "n ..."]) -> Custom:
    """Return the identity extractor for the shape and value range of `samples`."""
    rank = max(KINDS.index(resolve_kind(np.shape(samples))), np.ndim(samples) - 2)
    return Custom(bind(identity), prepare_training(samples, (1,) * rank).inputs)
