"""Principal components as filters."""

import warnings

import jax.numpy as jnp
from jaxtyping import Array, Float

from sufl_jax import encoders
from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.learners.result import Result, init_learner
from sufl_jax.learners.traits import declares
from sufl_jax.preprocessing.whitening import compute_principal_axes


def compute_axes_and_rank(
    rows: Float[Array, "N D"], center: bool = True
) -> tuple[Array, Array, Array]:
    """Return the variances, principal axes and numerical rank of `rows`, centered if `center`.

    Axes with an index of at least the rank are zero.
    """
    variances, axes = compute_principal_axes(rows, center * rows.mean(axis=0))
    xp = get_array_module(variances)
    variances, axes = xp.asarray(variances), xp.asarray(axes)
    rank = xp.maximum(1, xp.sum(variances > 1e-6 * variances[0]))
    return variances, axes * (xp.arange(len(axes)) < rank)[:, None], rank


@declares(encoder=encoders.split_threshold)
def learn_pca(
    key: Array, patches: Float[AnyArray, "N D"], num_filters: int, *, center: bool = True
) -> Result:
    """Return the leading principal axes of `patches` `[N, D]`, centered if `center`, as filters.

    If `num_filters` exceeds the rank of `patches`, this warns and returns fewer filters; under a
    trace the extra filters, up to D, are zero. The `Result` has the `split_threshold` encoder.
    """
    _, axes, rank = compute_axes_and_rank(init_learner(key, patches, num_filters)[1], center)
    if not validation.is_traced(rank) and rank < num_filters:
        message = (
            f"PCA returns {rank} filters, not {num_filters}: "
            f"num_filters={num_filters} exceeds the rank of patches ({rank})"
        )
        warnings.warn(message, stacklevel=3)
        axes = axes[:rank]
    return Result(jnp.asarray(axes[:num_filters], jnp.float32), bind(encoders.split_threshold))
