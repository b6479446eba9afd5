"""Interchangeable components of sparse filtering: activations, sparsity measures, penalties."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sufl_jax.core import validation

EPSILON = 1e-8


def soft_absolute(responses: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return the activation `sqrt(z² + 1e-8)` for each element z of `responses`."""
    return jnp.sqrt(responses * responses + EPSILON)


def rectifier(responses: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return the activation `max(z, 0)` for each element z of `responses`."""
    return jnp.maximum(responses, 0.0)


def log_activation(responses: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return the activation `log(1 + z²)` for each element z of `responses`."""
    return jnp.log1p(responses * responses)


def l1_over_l2(features: Float[Array, "N K"]) -> Float[Array, " N"]:
    """Return the sparsity `‖f‖₁ / sqrt(‖f‖₂² + 1e-8)` of each row f of `features` `[N, K]`."""
    return jnp.abs(features).sum(axis=1) * lax.rsqrt((features * features).sum(axis=1) + EPSILON)


def lp_over_lq(
    features: Float[Array, "N K"], *, p: float = 1.0, q: float = 2.0
) -> Float[Array, " N"]:
    """Return the sparsity `‖f‖p / ‖f‖q` of each row f of `features` `[N, K]`.

    Set `p` < `q` with `bind`. Raises ValueError unless `p` > 0 and `q` > 0.
    """
    validation.check_positive(p, "p")
    validation.check_positive(q, "q")
    # The ratio is scale-invariant, and normalizing the rows keeps high powers from underflowing.
    scale = lax.rsqrt((features * features).sum(axis=1, keepdims=True) + EPSILON)
    unit, floor = jnp.abs(features) * scale, EPSILON**0.5 * scale[:, 0]
    numerator = _compute_safe_power(_compute_safe_power(unit, p).sum(axis=1), 1 / p)
    return numerator / (_compute_safe_power(unit, q).sum(axis=1) + floor**q) ** (1 / q)


def _compute_safe_power(base: Array, exponent: float) -> Array:
    """Return `base ** exponent` with a finite gradient at zero."""
    return jnp.where(base > 0, jnp.exp(exponent * jnp.log(jnp.where(base > 0, base, 1.0))), 0.0)


def l2_penalty(filters: Float[Array, "K D"]) -> Float[Array, ""]:
    """Return the scalar penalty `‖W‖² / 2` for `filters` W `[K, D]`."""
    return 0.5 * jnp.sum(filters * filters)


def l1_penalty(filters: Float[Array, "K D"]) -> Float[Array, ""]:
    """Return the scalar penalty `Σ|W|` for `filters` W `[K, D]`."""
    return jnp.sum(jnp.abs(filters))


def no_penalty(filters: Float[Array, "K D"]) -> Float[Array, ""]:
    """Return a scalar zero in the dtype of `filters`."""
    return jnp.zeros((), filters.dtype)
