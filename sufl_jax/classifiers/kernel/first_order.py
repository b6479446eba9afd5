"""The kernel term that is linear in x·y, as a matrix-free operator."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from sufl_jax.classifiers.column_tiles import ColumnTiles
from sufl_jax.classifiers.hinge import Coefficients
from sufl_jax.classifiers.kernel.gaussian import KernelEmbedding, Points, compute_origin_kernel
from sufl_jax.classifiers.linear import Problem
from sufl_jax.core.sharding import gather_shards


class FirstOrder(NamedTuple):
    """The operator `γ · k(x, 0) · k(y, 0) · x·y` between the rows `problem.rows[order]`."""

    problem: Problem
    order: Int[np.ndarray, " n"]
    center: Float[np.ndarray, " F"]
    factor: float  # γ times the squared unit of the embedding
    origin_kernel: Float[np.ndarray, "n 1"]
    row_scales: Float[np.ndarray, "local 1"]

    @classmethod
    def create(
        cls,
        problem: Problem,
        order: Int[np.ndarray, " n"],
        embedding: KernelEmbedding,
        points: Points,
        gamma: float,
    ) -> FirstOrder:
        center = np.asarray(embedding.center, np.float32)
        row_scales = problem.blocks.map(_compute_row_scales, (problem.scaling, center[None]))
        factor = gamma * float(np.square(embedding.unit))
        origin_kernel = np.asarray(compute_origin_kernel(points, gamma))
        return cls(problem, order, center, factor, origin_kernel, row_scales)

    def compute_coefficients(self, coefs: Float[np.ndarray, "n c"]) -> Coefficients:
        """Return `(weights, bias)` with `k(x, 0) * (x @ weights.T + bias) = term(x) @ coefs`."""
        problem = self.problem
        factors = np.zeros((len(problem.targets), coefs.shape[1]), np.float32)
        factors[self.order] = self.factor * self.origin_kernel * coefs
        columns = factors[problem.local_slice], self.row_scales
        blocks = problem.blocks
        sums = blocks.sum(_sum_rows, problem.scaling, *columns, tile_size=blocks.size)
        weights = sums[:, :-1] - sums[:, -1:] * self.center[None]
        return weights, -weights @ self.center

    def multiply(self, coefs: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "n c"]:
        problem, (weights, bias) = self.problem, self.compute_coefficients(coefs)
        local_products = problem.blocks.map(_multiply_rows, (problem.scaling, weights))
        products = gather_shards(local_products, problem.local_slice, len(problem.targets))
        return self.origin_kernel * (products[self.order] + bias)


def _multiply_rows(params: PyTree, rows: Array) -> Array:
    return ColumnTiles(rows, params[0]).multiply(params[1])[0]


def _compute_row_scales(params: PyTree, rows: Array) -> Array:
    return ColumnTiles(rows, params[0]).multiply(params[1])[1]


def _sum_rows(scaling: PyTree, rows: Array, mask: Array, factors: Array, scales: Array) -> Array:
    return ColumnTiles(rows, scaling).multiply_transposed(mask[:, None] * factors, scales)
