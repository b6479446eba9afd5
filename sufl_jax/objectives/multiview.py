"""Objectives on views, `objective(params, patches[V, N, D])`, and their losses on `[V, N, K]`.

`patches[:, n]` are V views of one input. Each loss rewards equal codes for those views, and has a
term that prevents the collapse to a constant code.
"""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from sufl_jax.core import validation
from sufl_jax.core.binding import bind, unwrap_function
from sufl_jax.core.products import matmul
from sufl_jax.objectives.components import EPSILON, l2_penalty, soft_absolute

Codes = Float[Array, "V N K"]
Views = Float[Array, "V N D"]
Scalar = Float[Array, ""]
Activation = Callable[[Array], Array] | None


def info_nce_loss(codes: Codes, *, temperature: float = 0.2, group_size: int = 512) -> Scalar:
    """Return the mean of `-log softmax_m(cos(z[v, n], z[v + 1, m]) / temperature)` at m = n.

    It is averaged with the softmax over n, for cyclically adjacent views of `codes` z. The rows are
    split into equal groups of at most `group_size`, within which the softmax runs, so the cost is
    linear in N. A remainder of fewer rows than groups is omitted.

    >>> round(float(info_nce_loss(jnp.ones((2, 4, 3)))), 3)  # log 4, for collapsed codes
    1.386
    """
    validation.check_positive(temperature, "temperature")
    view_count, row_count, width = _check_views(codes, "codes").shape
    group_count = math.ceil(row_count / validation.check_integer(group_size, "group_size", 2))

    def compute_group_loss(group: Codes) -> Scalar:
        anchors, positives = group[: 1 if view_count == 2 else None], jnp.roll(group, -1, 0)
        logits = matmul(anchors, positives[: len(anchors)].mT) / temperature
        normalizers = jax.nn.logsumexp(logits, 1) + jax.nn.logsumexp(logits, 2)
        return jnp.mean(normalizers / 2 - jnp.diagonal(logits, 0, 1, 2))

    units = _normalize(codes, 2)[:, : row_count - row_count % group_count]
    if group_count == 1:
        return compute_group_loss(units)
    groups = units.reshape(view_count, group_count, -1, width).swapaxes(0, 1)
    return lax.map(jax.checkpoint(compute_group_loss), groups).mean()


def vicreg_loss(
    codes: Codes, *, invariance: float = 25.0, variance: float = 25.0, covariance: float = 1.0
) -> Scalar:
    """Return `invariance · mean (z - z')² + variance · mean (1 - σ)₊ + covariance · Σ Cᵢⱼ² / K`.

    z and z' are two views in `codes`. σ are the standard deviations and Cᵢⱼ, i ≠ j, the covariances
    of the K features within a view; both terms are averaged over the views.
    """
    centered = _check_views(codes, "codes") - codes.mean(axis=1, keepdims=True)
    matrices = matmul(centered.mT, centered) / max(codes.shape[1] - 1, 1)
    deviations = jnp.sqrt(jnp.diagonal(matrices, 0, 1, 2) + 1e-4)
    return (
        invariance * 2 * codes.var(axis=0, ddof=1).mean()
        + variance * jax.nn.relu(1 - deviations).mean()
        + covariance * _sum_off_diagonal_squares(matrices).mean() / codes.shape[2]
    )


def slowness_loss(codes: Codes, *, decorrelation: float = 0.1) -> Scalar:
    """Return `mean (z - z')² / 2 + decorrelation · Σ Cᵢⱼ² / K`, as in slow feature analysis.

    z and z' are two views in `codes`, after standardization of each of the K features. Cᵢⱼ, i ≠ j,
    are the correlations of the features.
    """
    centered = _check_views(codes, "codes") - codes.mean(axis=(0, 1), keepdims=True)
    units = _normalize(centered, (0, 1))
    correlations = matmul(units.mT, units).sum(axis=0)
    differences = len(codes) * units.var(axis=0, ddof=1).sum()
    return (differences + decorrelation * _sum_off_diagonal_squares(correlations)) / codes.shape[2]


def multiview_sparsity_loss(codes: Codes) -> Scalar:
    """Return `Σₙ Σₖ sqrt(meanᵥ f[v, n, k]²)`, the L1 norm of the root mean square over the views.

    f is `codes` after the two normalizations of sparse filtering: of each feature, then each row.
    The loss is at least the views' mean sparse filtering loss, with equality if their |f| are
    equal. A feature is therefore cheap to use in all views, and expensive to use in one.
    """
    features = _normalize(_normalize(_check_views(codes, "codes"), (0, 1)), 2)
    return jnp.sqrt(jnp.mean(features * features, axis=0) + EPSILON**2).sum()


def info_nce(
    params: PyTree,
    patches: Views,
    *,
    activation: Activation = None,
    temperature: float = 0.2,
    group_size: int = 512,
) -> Scalar:
    """Return `info_nce_loss` of the codes `activation(patches @ filters.T)`, by default linear.

    `params` is the filters `[K, D]`, or a dict with them under `"filters"`. Raises ValueError
    unless `patches` is `[V, N, D]` with V ≥ 2, as do the other objectives on views.
    """
    codes = _encode_views(params, patches, activation)
    return info_nce_loss(codes, temperature=temperature, group_size=group_size)


def vicreg(
    params: PyTree,
    patches: Views,
    *,
    activation: Activation = None,
    invariance: float = 25.0,
    variance: float = 25.0,
    covariance: float = 1.0,
) -> Scalar:
    """Return `vicreg_loss` of the codes of `patches` `[V, N, D]`, computed as in `info_nce`."""
    codes = _encode_views(params, patches, activation)
    return vicreg_loss(codes, invariance=invariance, variance=variance, covariance=covariance)


def slowness(
    params: PyTree, patches: Views, *, activation: Activation = None, decorrelation: float = 0.1
) -> Scalar:
    """Return `slowness_loss` of the codes of `patches` `[V, N, D]`, computed as in `info_nce`."""
    return slowness_loss(_encode_views(params, patches, activation), decorrelation=decorrelation)


def multiview_sparse_filtering(
    params: PyTree,
    patches: Views,
    *,
    activation: Activation = soft_absolute,
    weight_decay: float = 0.01,
) -> Scalar:
    """Return `multiview_sparsity_loss` of the codes of `patches` `[V, N, D]`, plus an L2 penalty.

    For identical views, this equals `sparse_filtering` of one view.
    """
    sparsity = multiview_sparsity_loss(_encode_views(params, patches, activation))
    return sparsity + weight_decay * l2_penalty(get_filters(params))


def requires_views(objective: Callable[..., PyTree]) -> bool:
    """Return whether `objective` is a built-in objective on views, with any bound options."""
    return getattr(unwrap_function(bind(objective)), "__module__", None) == __name__


def get_filters(params: PyTree) -> Float[Array, "K D"]:
    """Return `params["filters"]` if `params` is a dict, and otherwise `params`."""
    return params["filters"] if isinstance(params, Mapping) else params


def _encode_views(params: PyTree, patches: Views, activation: Activation) -> Codes:
    validation.check_same_width(filters := get_filters(params), _check_views(patches, "patches"))
    responses = matmul(patches, filters.T)
    return responses if activation is None else activation(responses)


def _check_views(views: Array, name: str) -> Array:
    if views.ndim != 3 or len(views) < 2:
        raise ValueError(
            f"an objective on views requires {name} of shape [V, N, D] with V >= 2, got shape "
            f"{views.shape}; pass num_views=2 to the layer or recipe, or stack the views"
        )
    return views


def _normalize(values: Array, axis: int | tuple[int, ...]) -> Array:
    return values * lax.rsqrt(jnp.sum(values * values, axis, keepdims=True) + EPSILON)


def _sum_off_diagonal_squares(matrices: Float[Array, "*batch K K"]) -> Float[Array, "*batch"]:
    is_diagonal = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=bool), matrices.shape)
    return jnp.sum(jnp.where(is_diagonal, 0, matrices) ** 2, axis=(-2, -1))
