"""Closed-form ridge regression with leave-one-out and leave-one-group-out errors.

Rows and targets are centered and scaled by the square roots of their weights. The matrix is
`rows @ rowsᵀ` (dual) or `rowsᵀ @ rows` (primal), whichever is smaller.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int, Shaped

from sufl_jax.core.products import auto_matmul
from sufl_jax.core.validation import AnyArray, Scalar, get_array_module

ALPHAS = 10 ** np.arange(-6, 0.6, 0.5)  # as fractions of the matrix's trace
ROUNDING_ERROR = 3e-7  # fraction of the trace; a smaller α is below the float32 rounding error


class Inverses(NamedTuple):
    """``(matrix + αI)⁻¹ = basis · diag(gains) · basisᵀ``, for each of the ``alphas``."""

    basis: Float[AnyArray, "m m"]
    gains: Float[AnyArray, "a m"]
    alphas: Float[AnyArray, " a"]


def invert_regularized_gram(
    matrix: Float[AnyArray, "m m"], alpha: Scalar | None, trace: Scalar, max_fraction: float
) -> Inverses:
    """Return the factored inverse of `matrix + alpha * I`. `matrix` is overwritten.

    If `alpha` is None, invert for each value of `trace * minimum(ALPHAS, max_fraction)`.
    """
    xp = get_array_module(matrix, alpha)
    candidates = trace * np.unique(np.minimum(ALPHAS, max_fraction)) if alpha is None else alpha
    alphas = xp.maximum(xp.atleast_1d(candidates), 1e-30)
    floor = ROUNDING_ERROR * trace
    if xp is np and alpha is not None and alphas[0] > floor:  # ten times as fast as `eigh`
        np.einsum("ii->i", matrix)[:] += alphas[0]
        upper = scipy.linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False)
        basis = scipy.linalg.get_lapack_funcs("trtri", [upper])(upper, overwrite_c=True)[0]
        return Inverses(basis, np.ones((1, len(basis))), alphas)
    if xp is np:
        values, basis = scipy.linalg.eigh(matrix.T, overwrite_a=True, driver="evd")
    else:
        values, basis = xp.linalg.eigh(matrix)
    return Inverses(basis, 1 / (xp.maximum(values, floor / 10)[None] + alphas[:, None]), alphas)


class Residuals(NamedTuple):
    """The targets-to-residuals map `identity·I + rows·diag(gains)·rowsᵀ + mean·ones·onesᵀ`."""

    identity: float
    rows: Float[AnyArray, "s m"]
    gains: Float[AnyArray, " m"]
    mean: Scalar
    ones: Float[AnyArray, " s"]


def compute_left_out_errors(
    operator: Residuals,
    errors: Float[AnyArray, "s c"],
    groups: Sequence[Int[np.ndarray, "count size"]],
) -> Float[AnyArray, "s c"]:
    """Convert the training residuals `errors` to leave-one-group-out residuals for `groups`."""
    xp, results = get_array_module(operator, errors), []
    for members in groups:
        rows, ones = operator.rows[members], operator.ones[members][..., None]
        block = auto_matmul(rows * operator.gains[None, None], rows.swapaxes(1, 2))
        block += operator.mean * ones * ones.swapaxes(1, 2)
        block += (operator.identity + 1e-12) * np.eye(members.shape[1])[None]
        results.append(xp.linalg.solve(block, errors[members]).reshape(members.size, -1))
    return xp.concatenate(results)[np.argsort(np.concatenate([group.ravel() for group in groups]))]


def stack_groups_by_size(groups: Int[np.ndarray, " s"]) -> list[Int[np.ndarray, "count size"]]:
    """Return the row indices for each ID in `groups`, with groups of equal size stacked.

    >>> [stack.tolist() for stack in stack_groups_by_size(np.array([7, 3, 7, 5]))]
    [[[1], [3]], [[0, 2]]]
    """
    _, group_ids, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, sizes = np.argsort(group_ids, kind="stable"), sizes[group_ids]
    return [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes)]


class ScoredRows(NamedTuple):
    """The `rows` to score, their `groups`, and the weight (`counts`) of each row's error."""

    rows: Int[np.ndarray, " s"]
    groups: Int[np.ndarray, " s"]
    counts: Float[np.ndarray, " s"]


class Primal(NamedTuple):
    """For a primal solve: the function `factors -> rowsᵀ @ factors`, and the scored rows."""

    multiply_transposed: Callable[[Float[AnyArray, "n c"]], Float[AnyArray, "F c"]]
    scored: Float[AnyArray, "s F"]


class Solution(NamedTuple):
    """A ridge solution with scores `mean + centered_row @ w`.

    `w` is `coefs` in the primal form and `rowsᵀ @ coefs` in the dual form.
    """

    coefs: Float[AnyArray, "m c"]
    mean: Float[AnyArray, " c"]
    alpha: Scalar
    left_out: Float[AnyArray, "s c"]  # leave-one-group-out scores of the scored rows
    error: Scalar  # weighted mean squared error of `left_out`


def solve_ridge(
    matrix: Float[AnyArray, "m m"],
    signs: Shaped[AnyArray, "n c"],
    weights: Float[AnyArray, " n"],
    alpha: Scalar | None,
    scored: ScoredRows,
    primal: Primal | None = None,
    max_fraction: float = np.inf,
) -> Solution:
    """Fit ridge regression to `signs` with the L2 penalty `alpha`. `matrix` is overwritten.

    If `alpha` is None, it minimizes the leave-one-group-out error on the `scored` rows.
    """
    xp = get_array_module(matrix, signs, weights, alpha)
    sqrt_weights, trace = weights**0.5, xp.trace(matrix) + 1e-30
    mean = auto_matmul(weights, signs) / weights.sum()
    targets = (signs - mean[None]) * sqrt_weights[:, None]
    ones = sqrt_weights / xp.linalg.norm(sqrt_weights)
    # The bias direction has eigenvalue 0; shifting it avoids catastrophic cancellation.
    shift = trace / len(matrix)
    if primal is None:
        matrix = _add_rank_one(matrix, shift, ones)
    basis, gains, alphas = invert_regularized_gram(matrix, alpha, trace, max_fraction)
    gains = gains.astype(basis.dtype)  # a wider dtype would make NumPy copy the basis
    right_side = primal.multiply_transposed(targets) if primal else targets
    spectral = auto_matmul(basis.T, right_side.astype(basis.dtype))
    rows = auto_matmul(primal.scored, basis) if primal else basis[scored.rows]
    groups, identity = stack_groups_by_size(scored.groups), 1.0 * bool(primal)
    if xp is np:  # small batches of groups fit the CPU cache
        groups = [p for g in groups for p in np.array_split(g, min(len(g), g.size // 64 + 1))]

    def compute_errors(gains: AnyArray, alpha: Scalar) -> Float[AnyArray, "s c"]:
        factors, bias = (-gains, -1.0) if primal else (alpha * gains, -alpha / (shift + alpha))
        factors = factors.astype(basis.dtype)
        errors = identity * targets[scored.rows] + auto_matmul(rows, factors[:, None] * spectral)
        operator = Residuals(identity, rows, factors, bias, ones[scored.rows])
        return compute_left_out_errors(operator, errors, groups)

    def compute_mse(errors: Float[AnyArray, "s c"]) -> Scalar:
        return (errors**2).sum(axis=1) @ scored.counts / (weights[scored.rows] @ scored.counts)

    best, scores = len(alphas) // 2, signs[scored.rows]
    min_error: Scalar = np.nan
    if scored.counts.any():
        if len(alphas) > 1:
            losses = list(map(compute_mse, map(compute_errors, gains, alphas, strict=True)))
            best = xp.argmin(xp.stack(losses))
        errors = compute_errors(gains[best], alphas[best])
        scores, min_error = scores - errors / sqrt_weights[scored.rows, None], compute_mse(errors)
    coefs = auto_matmul(basis, gains[best][:, None] * spectral)
    return Solution(coefs, mean, alphas[best], scores, min_error)


def _add_rank_one(
    matrix: Float[AnyArray, "m m"], scale: Scalar, vector: Float[AnyArray, " m"]
) -> AnyArray:
    if get_array_module(matrix, vector) is np:  # in place
        add_outer = scipy.linalg.get_blas_funcs("ger", dtype=matrix.dtype)
        return add_outer(scale, vector, vector, a=matrix.T, overwrite_a=True).T
    return matrix + scale * vector[:, None] * vector[None]
