"""Coordinate descent on a small working set of atoms per row, the default lasso solver."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from sufl_jax.coding.proximal import Codes, Lasso, Rows, RunResult
from sufl_jax.core.products import matmul

MAX_ATOMS = 40
SWEEPS = 20
RELAXATION = 1.3  # over-relaxation: stable below 2, and faster for correlated atoms
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class WorkingSet:
    """A lasso solver restricted, per row, to the active and the most correlated inactive atoms.

    An unconverged row with at least `MAX_ATOMS - 1` nonzero codes falls back to a dense solver.
    """

    check_interval = 1
    floats_per_slot = 25_000

    @staticmethod
    def get_step_limit(num_atoms: int, max_steps: int | None) -> int:
        return 12 if num_atoms <= 4096 else 0  # this solver stores the K×K Gram matrix

    def __init__(self, problem: Lasso) -> None:
        self.problem, self.gram = problem, matmul(problem.dictionary, problem.dictionary.T)

    def prepare_rows(self, x: Rows) -> tuple[Rows, Codes]:
        return x, matmul(x, self.problem.dictionary.T)

    def init_state(self, count: int) -> tuple[Codes, Codes]:
        """Return `codes` and `codes @ gram` for `count` rows, both initialized to zero."""
        zeros = jnp.zeros((count, len(self.gram)), jnp.float32)
        return zeros, zeros

    def run_steps(
        self,
        rows: tuple[Rows, Codes],
        state: tuple[Codes, Codes],
        steps: int,
        tolerance: float | Array,
    ) -> RunResult:
        (x, first_correlation), (codes, explained) = rows, state
        correlation, num_atoms = first_correlation - explained, len(self.gram)
        score = jnp.maximum(correlation, 0) if self.problem.nonnegative else abs(correlation)
        priority = jnp.where(codes != 0, 1e38, score)
        selected = _find_top_indices(priority, min(MAX_ATOMS, num_atoms))
        # The row axis is last from here on, so that a coordinate update is a vector operation.
        indices = jnp.arange(len(x))[None] * num_atoms + selected
        block = _gather_flat_elements(self.gram, selected[:, None] * num_atoms + selected[None])
        initial = _gather_flat_elements(codes, indices)
        values = self._run_sweeps(block, initial, _gather_flat_elements(correlation, indices))
        codes = codes.ravel().at[indices].set(values, **_IN_BOUNDS).reshape(codes.shape)
        correlation, solved = self.problem.check_duality_gap(x, codes, tolerance)
        is_full = (jnp.sum(values != 0, axis=0) >= MAX_ATOMS - 1) & (num_atoms > MAX_ATOMS)
        return RunResult((codes, first_correlation - correlation), codes, solved, is_full)

    def _run_sweeps(
        self,
        block: Float[Array, "S S n"],
        values: Float[Array, "S n"],
        correlation: Float[Array, "S n"],
    ) -> Float[Array, "S n"]:
        size, step_sizes = len(block), RELAXATION / (jnp.diagonal(block).T + 1e-30)

        def update_coordinate(iteration: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            values, correlation, change = carry
            j, previous = lax.rem(iteration, size), lax.rem(iteration + size - 1, size)
            # Deferring the previous change to this iteration lets XLA update both arrays in place.
            correlation -= _get_row(block, previous) * change[None]
            old, step_size = _get_row(values, j), _get_row(step_sizes, j)
            new = self.problem.shrink_codes(old + step_size * _get_row(correlation, j), step_size)
            change = lax.optimization_barrier(new - old)
            return lax.dynamic_update_index_in_dim(values, old + change, j, 0), correlation, change

        carry = values, correlation, 0 * values[0]
        return lax.fori_loop(0, SWEEPS * size, update_coordinate, carry)[0]


def _find_top_indices(priority: Codes, count: int) -> Int[Array, "count n"]:
    """Return the indices of the `count` largest values in each row of `priority`.

    Repeated max reductions are faster than `top_k`. Non-negative floats have the same order as
    their integer bit patterns, so the index is packed into the low bits of `priority`.
    """
    num_rows, num_atoms = priority.shape
    mask = (1 << num_atoms.bit_length()) - 1
    bits = lax.bitcast_convert_type(jnp.abs(priority), jnp.int32)
    keys = lax.optimization_barrier((bits & ~mask | jnp.arange(num_atoms, dtype=jnp.int32)[None]).T)

    def find_next_maximum(last: Array, _: None) -> tuple[Array, Array]:
        highest = jnp.where(keys < last[None], keys, -1).max(axis=0)
        return highest, highest

    upper_bound = jnp.full(num_rows, 2**31 - 1, jnp.int32)
    return lax.scan(find_next_maximum, upper_bound, length=count)[1] & mask


def _get_row(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _gather_flat_elements(array: Array, indices: Array) -> Array:
    return array.ravel().at[indices].get(**_IN_BOUNDS)
