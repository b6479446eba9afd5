"""The three properties of a code matrix that sparse filtering is built on (Ngiam et al., 2011).

Each is in [0, 1], ignores signs and the overall scale, and derives from Hoyer's sparseness of a
vector of n values, `(√n - ‖v‖₁ / ‖v‖₂) / (√n - 1)`.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sufl_jax.core.validation import AnyArray, check_finite_array


def population_sparsity(codes: Float[AnyArray, "*N K"]) -> Float[Array, ""]:
    """Return the mean sparseness of the rows of `codes`: 1 if each has one active feature.

    Sparseness is Hoyer's, which is 0 for equal magnitudes. Leading axes are flattened, and all-zero
    rows are left out. Raises ValueError unless `codes` is finite, with at least 2 rows and columns.

    >>> round(float(population_sparsity(jnp.array([[0.0, 3.0], [0.0, -1.0]]))), 4)
    1.0
    """
    return _compute_mean_sparseness(_check_codes(codes))


def lifetime_sparsity(codes: Float[AnyArray, "*N K"]) -> Float[Array, ""]:
    """Return the mean sparseness of the columns of `codes`: 1 if each is active in one row.

    Features that are never active are left out; `dispersal` reveals them. See
    `population_sparsity`.
    """
    return _compute_mean_sparseness(_check_codes(codes).T)


def dispersal(codes: Float[AnyArray, "*N K"]) -> Float[Array, ""]:
    """Return 1 minus the sparseness of the features' root mean squares over the rows of `codes`.

    It is 1 if all features are equally active, and 0 if at most one is. See `population_sparsity`.

    >>> round(float(dispersal(jnp.array([[0.0, 3.0], [0.0, -1.0]]))), 4)
    0.0
    """
    return _compute_dispersal(_check_codes(codes))


def _check_codes(codes: Float[AnyArray, "*N K"]) -> Float[Array, "N K"]:
    codes = check_finite_array(codes, "the codes")
    if min(codes.shape[-1], codes.size // codes.shape[-1]) < 2:
        raise ValueError(f"codes require at least 2 rows and 2 columns, got shape {codes.shape}")
    matrix = jnp.asarray(codes.reshape(-1, codes.shape[-1]))
    return matrix.astype(jnp.result_type(matrix.dtype, jnp.float32))


def _normalize_rows(rows: Float[Array, "m n"]) -> tuple[Float[Array, "m n"], Float[Array, " m"]]:
    """Return the magnitudes of `rows` at unit L2 norm, and the norms, without overflow or NaN."""
    peaks = abs(rows).max(axis=1, keepdims=True)
    scaled = abs(rows) / jnp.where(peaks > 0, peaks, 1)
    norms = jnp.sqrt(jnp.where(peaks > 0, jnp.sum(scaled**2, axis=1, keepdims=True), 1))
    return scaled / norms, (peaks * norms)[:, 0]


@jax.jit
def _compute_mean_sparseness(rows: Float[Array, "m n"]) -> Float[Array, ""]:
    (unit, norms), root = _normalize_rows(rows), rows.shape[1] ** 0.5
    sparseness = jnp.where(norms > 0, (root - unit.sum(axis=1)) / (root - 1), 0)
    return jnp.clip(sparseness.sum() / jnp.maximum(jnp.sum(norms > 0, dtype=rows.dtype), 1), 0, 1)


@jax.jit
def _compute_dispersal(codes: Float[Array, "N K"]) -> Float[Array, ""]:
    norms = _normalize_rows(codes.T)[1]
    return jnp.where(norms.any(), 1 - _compute_mean_sparseness(norms[None]), 0)
