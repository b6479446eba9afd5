"""Centered feature rows and the matrix products for ridge regression."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, Int

from sufl_jax.classifiers import linear
from sufl_jax.core import validation
from sufl_jax.core.products import auto_matmul, matmul
from sufl_jax.core.sharding import pad_rows
from sufl_jax.core.tiling import plan_tiles
from sufl_jax.core.validation import AnyArray, is_on_device
from sufl_jax.runtime import memory
from sufl_jax.runtime.streaming import get_rows_per_block
from sufl_jax.runtime.threads import map_in_threads


class CenteredRows:
    """The rows at `indices`: scaled, centered and multiplied by `sqrt(weights)`, in blocks.

    If `len(indices)` is at most the feature count, the rows are cached within the memory budget.
    Rows on an accelerator are multiplied there, and the products are returned on the host.
    """

    def __init__(self, problem: linear.Problem, indices: np.ndarray, weights: AnyArray) -> None:
        self.problem, self.indices, self.sqrt_weights = problem, indices, weights**0.5
        self.xp, width = jnp if validation.is_tracing() else np, problem.rows.shape[1]
        is_wide = self.xp is np and len(indices) <= width and not is_on_device(problem.rows)
        use_cache = is_wide and memory.has_memory_capacity(8 * len(indices) * width)
        self.size = len(indices)
        if self.xp is np:  # a multiple of 64, so that similar row counts compile once
            max_size = 64 if use_cache else max(256, min(8192, 4 * get_rows_per_block(4 * width)))
            self.size = -(-plan_tiles(len(indices), max_size)[1] // 64) * 64
        self.starts = range(0, len(indices), self.size)
        self.mean: AnyArray = np.zeros(width, np.float32)
        self.cache: Float[np.ndarray, "m F"] | None = None
        self.cache = self._load_all_rows() if use_cache else None
        factors = (self.sqrt_weights / weights.sum())[:, None]
        self.mean = self.multiply_transposed(factors)[:, 0].astype(np.float32)
        if (cache := self.cache) is not None:  # center in place
            scipy.linalg.blas.sger(-1, self.mean, self.sqrt_weights, a=cache.T, overwrite_a=True)

    def _load_all_rows(self) -> Float[np.ndarray, "m F"]:
        rows = np.empty((len(self.indices), len(self.mean)), np.float32)

        def fill_block(start: int) -> None:
            block = np.asarray(self._get_block(start))
            rows[start : start + self.size] = block[: len(rows) - start]

        with map_in_threads(fill_block, self.starts) as results:
            list(results)
        return rows

    def _gather_block(self, positions: Int[np.ndarray, " b"]) -> Float[AnyArray, "size F"]:
        rows = memory.take_stored_rows(self.problem.rows, self.indices[positions])
        sqrt_weights = pad_rows(self.sqrt_weights[positions], self.size, "constant")
        block = center_rows(
            pad_rows(rows, self.size), self.problem.scaling, self.mean, sqrt_weights
        )
        return validation.get_device_module(block).asarray(block)

    def _get_block(self, start: int) -> Float[AnyArray, "size F"]:
        return self._gather_block(np.arange(start, min(start + self.size, len(self.indices))))

    def take_rows(self, positions: Int[np.ndarray, " s"]) -> Float[AnyArray, "s F"]:
        if self.cache is not None:
            return self.cache[positions]
        chunks = [positions[i : i + self.size] for i in range(0, len(positions), self.size)]
        blocks = [self.xp.asarray(self._gather_block(chunk))[: len(chunk)] for chunk in chunks]
        return self.xp.concatenate([self.mean[None][:0], *blocks])

    def multiply_transposed(self, factors: Float[AnyArray, "m k"]) -> Float[AnyArray, "F k"]:
        """Return `rowsᵀ @ factors`."""
        if self.cache is not None:
            return (np.float32(factors.T) @ self.cache).T
        total: AnyArray = np.zeros((1, 1))
        for start in self.starts:
            padded = pad_rows(factors[start : start + self.size].astype(np.float32), self.size)
            total = total + self.xp.asarray(auto_matmul(padded.T, self._get_block(start)))
        return total.T

    def compute_moments(self, progress: Callable[[int, int], None]) -> Float[AnyArray, "F F"]:
        """Return `rowsᵀ @ rows`."""
        total = self.xp.zeros((len(self.mean),) * 2, float)
        for index, start in enumerate(self.starts):
            progress(index, len(self.starts))
            rows = self._get_block(start)
            total += self.xp.asarray(auto_matmul(rows.T, rows))
        return total

    def compute_products(self, progress: Callable[[int, int], None]) -> Float[AnyArray, "m m"]:
        """Return `rows @ rowsᵀ`."""
        if self.xp is jnp:
            return matmul(self._get_block(0), self._get_block(0).T)
        if self.cache is not None:
            return self.cache @ self.cache.T
        total = np.empty((len(self.indices),) * 2, np.float32)
        for index, start in enumerate(self.starts):
            progress(index, len(self.starts))
            left = self._get_block(start)[: len(total) - start]
            for column in self.starts[: index + 1]:
                right = left if column == start else self._get_block(column)
                region = slice(start, start + self.size), slice(column, column + self.size)
                total[region] = total.T[region] = np.asarray(auto_matmul(left, right.T))
        return total


@jax.jit
def center_rows(rows: Array, scaling: Callable[[Array], Array], mean: Array, gain: Array) -> Array:
    return (scaling(rows.astype(jnp.float32)) - mean[None]) * gain[:, None]
