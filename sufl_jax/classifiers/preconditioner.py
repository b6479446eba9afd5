"""A low-rank preconditioner for L-BFGS, which converges slowly on correlated pooled features."""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, PyTree

from sufl_jax.core.products import auto_matmul, matmul, multiply_transposed
from sufl_jax.core.validation import AnyArray, get_array_module

MAX_RANK = 1024
MAX_FLOATS = 2**24  # size limit of the sketch; one pass allocates about ten copies
ROWS_PER_AXIS = 12


class Spectrum(NamedTuple):
    """Leading eigenpairs of the second moment of `[row, 1]`, and one eigenvalue for the tail."""

    axes: Float[AnyArray, "r F"]
    values: Float[AnyArray, " r"]
    tail: AnyArray | float

    def solve(self, rows: Float[AnyArray, "k c F"], weights: Float[AnyArray, "c 1"]) -> AnyArray:
        """Multiply `rows` by the inverse of `I + weights * M`, for the second moment M."""
        flat = rows.reshape(-1, rows.shape[-1])  # one product reads the axes once
        weights = get_array_module(weights).tile(weights, (len(rows), 1))
        tail = 1 / (1 + weights * self.tail)
        correction = 1 / (1 + weights * self.values[None]) - tail
        solution = tail * flat + auto_matmul(auto_matmul(flat, self.axes.T) * correction, self.axes)
        return solution.reshape(rows.shape)


def plan_sketch(
    width: int, row_count: int, fit_count: int, max_floats: int
) -> tuple[np.ndarray | None, int]:
    """Return the Nyström probe matrix (None if `width <= MAX_RANK`) and the sample size in rows.

    The cost is quadratic in the rank, and must be amortized over `fit_count` fits.
    """
    rank, probes = width, None
    if width > MAX_RANK:  # applying the sketch must cost far less than a pass over the rows
        amortized_rank = min(row_count // 8, math.isqrt(4 * fit_count * row_count))
        rank = max(16, min(MAX_RANK, amortized_rank, min(MAX_FLOATS, max_floats) // width))
        probes = np.random.default_rng(1).standard_normal((rank, width + 1), np.float32)
    return probes, max(4096, ROWS_PER_AXIS * rank)


def compute_spectrum(sketch: Float[AnyArray, "r F"], probes: np.ndarray | None) -> Spectrum:
    """Estimate the spectrum from `sketch`, the mean of `multiply_moment` over rows."""
    xp = get_array_module(sketch)
    eigh = partial(scipy.linalg.eigh, driver="evd") if xp is np else xp.linalg.eigh
    if probes is None:
        values, vectors = eigh(sketch)
        return Spectrum(vectors.T, xp.maximum(values, 0.0), 0.0)
    core = auto_matmul(sketch, probes.T)
    values, vectors = eigh(core.astype(float))
    roots = xp.sqrt(xp.maximum(values, 0) + 1e-5 * xp.trace(core) / len(core) + 1e-30)
    # moment ≈ factorᵀ @ factor
    factor = auto_matmul((vectors / roots[None]).T.astype(np.float32), sketch)
    values, vectors = eigh(auto_matmul(factor, factor.T))
    values = xp.maximum(values, 1e-6 * values[-1] + 1e-30)
    tail = values[len(values) // 4]  # the sketch underestimates its smallest eigenvalues
    axes = auto_matmul((vectors / xp.sqrt(values)[None]).T, factor)
    return Spectrum(axes, xp.maximum(values, tail), tail)


def multiply_moment(
    params: PyTree, tile: Float[Array, "n F"], weights: Array
) -> tuple[Array, Array]:
    """Return `probes @ rowsᵀ @ rows` for one scaled tile, and the tile's row count."""
    scaling, probes = params
    rows = jnp.pad(scaling(tile.astype(np.float32)), [(0, 0), (0, 1)], constant_values=1)
    rows *= weights[:, None]
    left = rows if probes is None else matmul(rows, probes.T)
    return multiply_transposed(left, rows), weights.sum()
