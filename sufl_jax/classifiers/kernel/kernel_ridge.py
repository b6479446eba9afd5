"""The fitted kernel ridge classifier."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

from sufl_jax.classifiers.hinge import Coefficients, compute_linear_scores, get_tile_size
from sufl_jax.classifiers.kernel import gaussian
from sufl_jax.classifiers.kernel.gaussian import KernelEmbedding, Points, compute_origin_kernel
from sufl_jax.classifiers.kernel.gram import embed_rows, multiply_kernel
from sufl_jax.classifiers.predictors import FittedClassifier
from sufl_jax.core.binding import STATIC, bind
from sufl_jax.core.products import matmul
from sufl_jax.core.validation import AnyArray, get_array_module, is_tracing
from sufl_jax.inputs.range_validation import scale_inputs
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.runtime.resource_limits import format_bytes
from sufl_jax.runtime.streaming import map_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KernelRidge(FittedClassifier):
    """The result of `fit_kernel`: scores are `kernel(features, support) @ coefs + bias`.

    `support` contains the m stored rows, and `coefs` has shape `[m, classes]`. If the support is
    sketched, `linear` contains the weights and bias of the kernel's first-order term.
    """

    embedding: KernelEmbedding
    support: Points
    coefs: Float[AnyArray, "m c"]
    bias: Float[AnyArray, " c"]
    classes: tuple[object, ...] = field(metadata=STATIC)
    gamma: ArrayLike
    alpha: ArrayLike
    status: Status
    adjustment: InputScaling = InputScaling()  # noqa: RUF009 (InputScaling is frozen)
    sharpness: ArrayLike | None = None
    linear: Coefficients | None = None
    log_prior: Float[AnyArray, " c"] | None = None

    @property
    def width(self) -> int:
        return len(self.embedding.center)

    @property
    def scaling(self) -> Callable[[Array], Array]:
        return self.embedding.scaling

    def __call__(self, features: Shaped[AnyArray, "n F"]) -> Float[Array, "n c"]:
        rows = features if self.adjustment.is_identity else self.adjustment(features)
        points = self.embedding(rows)
        sums = matmul(gaussian.compute_kernel(points, self.support, self.gamma), self.coefs)
        return self._add_linear_terms(sums, points, lambda function: function(rows))

    def compute_scores(self, features: Shaped[AnyArray, "n F"]) -> Float[AnyArray, "n c"]:
        if is_tracing():
            return self(features)
        rows = scale_inputs(self.adjustment, features)
        points = embed_rows(self.embedding, rows, np.arange(len(rows)))
        sums = multiply_kernel(points, self.support, self.gamma, self.coefs)
        apply = partial(
            map_rows, rows=rows, tile_size=get_tile_size(self.width), on_host=True, fixed_shape=True
        )
        return self._add_linear_terms(sums, points, apply)

    def _add_linear_terms(self, sums: Any, points: Points, apply: Callable[..., Any]) -> Any:
        """Add the bias and any first-order term. `apply` maps a function over the rows."""
        if self.linear is not None:
            score = bind(compute_linear_scores, coefs=self.linear, scaling=self.scaling)
            sums = sums + compute_origin_kernel(points, self.gamma) * apply(score)
        return sums + get_array_module(sums, self.bias).asarray(self.bias)[None]

    def describe_settings(self) -> dict[str, str]:
        return {
            "classifier": f"kernel, γ = {self.gamma:.3g}, λ = {self.alpha:.3g}",
            "kept rows": f"{len(self.support):,}, {format_bytes(self.support.values.nbytes)}",
        }
