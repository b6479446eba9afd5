"""Second-order pooling: the second moments of the codes in each cell."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sufl_jax.core.products import materialize_operand, matmul

MAX_UNROLLED_CELLS = 4  # a batch of small products runs slower, but compiles faster


def pool_moments(
    codes: Float[Array, "P F"], weights: Float[np.ndarray, "cells P"], *, root: bool
) -> Float[Array, "cells pairs"]:
    """Return the upper triangle of `Σ w · ccᵀ` over `codes` for each cell's `weights` w.

    If `root` is True, the approximate matrix square root of the sum is used instead.
    The constant `sqrt(F) / 2` is appended to each code c, so the result includes the means. The
    diagonal is scaled so that dot products are proportional to those of the full matrices.

    >>> pool_moments(jnp.ones((2, 4)), np.full((1, 2), 0.5), root=False).shape
    (1, 15)
    """
    codes = jnp.pad(codes, [(0, 0), (0, 1)], constant_values=math.sqrt(codes.shape[1]) / 2)
    upper = np.triu_indices(codes.shape[1])
    indices = np.ravel_multi_index(upper, (codes.shape[1],) * 2)

    use_gram = root and len(codes) < codes.shape[1]
    columns = materialize_operand(codes.T)
    gram = matmul(codes, columns) if use_gram else None

    def pool_cell(scale: Float[Array, " P"]) -> Float[Array, " pairs"]:
        if gram is not None:  # GᵀG and GGᵀ share their spectrum: iterate on the smaller
            outer = scale[:, None] * scale[None]
            matrix = matmul(matmul(columns, outer * _compute_inverse_sqrt(outer * gram)), codes)
        else:
            matrix = matmul(columns, (scale * scale)[:, None] * codes)
            matrix = matmul(matrix, _compute_inverse_sqrt(matrix)) if root else matrix
        return matrix.ravel().at[indices].get(mode="promise_in_bounds")

    diagonal = np.where(upper[0] == upper[1], math.sqrt(0.5), 1.0).astype(np.float32)
    scales = np.sqrt(weights)
    if len(scales) > MAX_UNROLLED_CELLS:
        return jax.vmap(pool_cell)(jnp.asarray(scales)) * diagonal[None]
    return jnp.stack([pool_cell(jnp.asarray(each)) * diagonal for each in scales])


def _compute_inverse_sqrt(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Approximate the inverse square root of `matrix` with three Newton-Schulz iterations.

    Each iteration is `z ← z (1 + e / 2)` with `e = 1 - matrix z²`; the expanded form requires five
    matrix products. Truncation damps the smallest eigenvalues, which are mostly noise.
    """
    norm, eye = jnp.sqrt(jnp.sum(matrix * matrix)) / 2, np.eye(len(matrix), dtype=np.float32)
    first = eye - matrix / norm
    second = matmul(matmul(first, first), 0.75 * eye + 0.25 * first)
    squared = matmul(second, second)
    tail = eye + 0.5 * second + matmul(squared, 0.375 * eye + 0.3125 * second + 0.0625 * squared)
    return matmul((eye + 0.5 * first) / jnp.sqrt(norm), tail)
