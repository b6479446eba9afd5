"""Encoders that unroll a fixed number of ISTA steps, with fixed or learned matrices."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from sufl_jax.coding.proximal import Lasso, compute_step_size, soft_threshold
from sufl_jax.core import validation
from sufl_jax.core.products import matmul
from sufl_jax.preprocessing.normalization import broadcast_columns


def split_signs(codes: Float[Array, "... K"]) -> Float[Array, "... 2*K"]:
    """Concatenate `max(codes, 0)` and `max(-codes, 0)`, so that signs do not cancel in pooling."""
    return jnp.concatenate([jnp.maximum(codes, 0.0), jnp.maximum(-codes, 0.0)], axis=-1)


def arm(
    filters: Float[Array, "K D"],
    patches: Float[Array, "... D"],
    *,
    steps: int = 2,
    l1_weight: float = 1.0,
    nonnegative: bool = False,
    split: bool = False,
    step_size: float | None = None,
) -> Float[Array, "... F"]:
    """Return the differentiable k-ARM codes `[..., K]`: `steps + 1` ISTA steps from zero.

    `l1_weight` and `nonnegative` are as in `sparse_code`. `split` separates signed codes into
    positive and negative parts, of shape `[..., 2K]`. `step_size` defaults to `1 / ‖filters‖₂²`.

    >>> arm(jnp.eye(2), jnp.array([3.0, -0.5]), steps=0).tolist()
    [2.0, 0.0]
    """
    validation.check_same_width(filters, patches)
    problem = Lasso(filters, l1_weight, nonnegative)
    size = compute_step_size(filters) if step_size is None else step_size
    codes = problem.shrink_codes(size * matmul(patches, filters.T), size)
    for _ in range(validation.check_integer(steps, "steps", 0)):
        codes = problem.take_ista_step(patches, codes, size)
    return split_signs(codes) if split and not nonnegative else codes


def lista(
    filters: Float[Array, "K D"],
    patches: Float[Array, "... D"],
    *,
    matrices: Float[Array, "k+1 K D"],
    thresholds: Float[Array, "k+1 K"],
    l1_weight: float = 1.0,
    nonnegative: bool = False,
    split: bool = False,
) -> Float[Array, "... F"]:
    """Return k-ARM codes with learned `matrices` and `thresholds` per step; see `train_lista`.

    Step t is `h ← shrink(h + (x - hD) matrices[t]ᵀ, l1_weight * |thresholds[t]|)`, with D the
    `filters`. The other options and the result's shape are those of `arm`.
    """
    validation.check_same_width(filters, patches)
    codes = None
    for matrix, threshold in zip(matrices, thresholds, strict=True):
        residual = patches if codes is None else patches - matmul(codes, filters)
        updated = matmul(residual, matrix.T) + (0.0 if codes is None else codes)
        amount = l1_weight * broadcast_columns(jnp.abs(threshold), updated)
        codes = soft_threshold(updated, amount, nonnegative=nonnegative)
    assert codes is not None
    return split_signs(codes) if split and not nonnegative else codes
