"""Kernel ridge regression by conjugate gradients, batched over the classes.

With R the square roots of the weights and H the projection orthogonal to that vector, the system
is `(H R K R H + αI) z = H R y`. The preconditioner is a Nyström approximation of K.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from sufl_jax.optimize.status import Status

Columns = Float[np.ndarray, "n c"]
TOLERANCE, MAX_STEPS = 2e-3, 200  # the tolerance is the residual norm relative to the targets


class Dual(NamedTuple):
    """Scores are `K @ coefs + bias`; `fitted` contains the scores of the training rows."""

    coefs: Columns
    bias: Float[np.ndarray, " c"]
    fitted: Columns
    status: Status


def solve_dual(
    matvec: Callable[[Columns], Columns],
    factor: Float[np.ndarray, "n r"],
    signs: Columns,
    weights: Float[np.ndarray, " n"],
    alpha: float,
    start: Columns | None = None,
    tolerance_factor: float = 1.0,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Dual:
    """Solve kernel ridge regression for the targets `signs` and the L2 penalty `alpha`.

    `matvec(v)` is `K @ v` and `factor @ factor.T ≈ K`, for a kernel matrix K with unit diagonal.
    """
    fractions, roots = np.float64(weights) / weights.sum(dtype=float), np.sqrt(weights)[:, None]

    def center_columns(columns: Columns) -> Columns:
        centered = columns - fractions.astype(columns.dtype) @ columns
        return np.multiply(centered, roots, out=centered)

    def compute_coefs(z: Columns) -> Columns:
        coefs = roots * z
        return coefs - fractions[:, None] * coefs.sum(axis=0)

    tail_trace = max(0.0, 1 - fractions @ np.einsum("nr,nr->n", factor, factor))
    basis = center_columns(factor)
    shift = alpha + tail_trace * (weights @ fractions)  # replaces the truncated eigenvalues
    core = scipy.linalg.cho_factor(np.float64(basis.T @ basis) + shift * np.eye(basis.shape[1]))

    def apply_preconditioner(residual: Columns) -> Columns:
        projection = scipy.linalg.cho_solve(
            core, basis.T @ np.float32(residual), check_finite=False
        )
        return residual - basis @ np.float32(projection)

    targets = center_columns(signs.astype(float))
    z = np.zeros_like(targets) if start is None else start / np.where(roots > 0, roots, np.inf)
    scores = np.zeros_like(z) if start is None else matvec(compute_coefs(z))
    residual = targets - center_columns(scores) - alpha * z
    direction, previous_gain, status = np.zeros_like(z), np.ones(z.shape[1]), Status.STEP_LIMIT
    for step in range(MAX_STEPS):
        if np.linalg.norm(residual) <= tolerance_factor * TOLERANCE * np.linalg.norm(targets):
            status = Status.CONVERGED
            break
        progress(step, MAX_STEPS)
        gain = _dot_columns(residual, scaled := apply_preconditioner(residual))
        direction, previous_gain = scaled + gain / previous_gain * direction, gain
        change = matvec(compute_coefs(direction))
        product = center_columns(change) + alpha * direction
        step_size = gain / _dot_columns(direction, product)
        z, scores = z + step_size * direction, scores + step_size * change
        residual = residual - step_size * product
    bias = fractions @ (signs - scores)
    return Dual(compute_coefs(z), bias, scores + bias, status)


def _dot_columns(left: Columns, right: Columns) -> Float[np.ndarray, " c"]:
    """Return the column-wise dot products of `left` and `right`, plus 1e-300 to avoid 0 / 0."""
    return np.einsum("nc,nc->c", left, right) + 1e-300
