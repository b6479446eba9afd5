"""Over-relaxed ADMM for the lasso, which is insensitive to correlation between atoms."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sufl_jax.coding.proximal import Codes, Lasso, Rows, RunResult, is_gap_within_tolerance
from sufl_jax.core.products import matmul

RELAXATION = 1.85


class Admm:
    """ADMM in Douglas-Rachford form, whose state is one array of codes before thresholding.

    Atoms are normalized and rotated into the eigenbasis of `DᵀD`. The ridge solve is then a
    division, so each row can use a penalty ρ that matches its scale.
    """

    check_interval = 6
    floats_per_slot = 50_000

    @staticmethod
    def get_step_limit(num_atoms: int, max_steps: int | None) -> int:
        return max_steps or 1200

    def __init__(self, problem: Lasso) -> None:
        self.nonnegative = problem.nonnegative
        self.norms = jnp.sqrt(jnp.sum(problem.dictionary**2, axis=1) + 1e-30)[None]
        atoms = problem.dictionary / self.norms.T
        eigenvalues, self.basis = jnp.linalg.eigh(matmul(atoms.T, atoms))
        self.eigenvalues = jnp.maximum(eigenvalues, 0.0)[None]
        self.atoms = matmul(atoms, self.basis)
        self.weights = problem.l1_weight / self.norms

    def prepare_rows(self, x: Rows) -> tuple[Rows, Array]:
        x = matmul(x, self.basis)
        overcompleteness = max(1.0, len(self.atoms) / x.shape[1])
        ratio = jnp.maximum(self._compute_max_ratio(matmul(x, self.atoms.T)), 1.0)
        return x, 1.4 * math.sqrt(overcompleteness) * jax.lax.rsqrt(ratio)

    def init_state(self, count: int) -> Codes:
        return jnp.zeros((count, len(self.atoms)), jnp.float32)

    def run_steps(
        self, rows: tuple[Rows, Array], state: Codes, steps: int, tolerance: float | Array
    ) -> RunResult:
        x, rho = rows
        inverse_rho = 1 / rho

        def compute_shrinkage(state: Codes) -> Codes:
            bound = self.weights * inverse_rho
            return jnp.minimum(state, bound) if self.nonnegative else jnp.clip(state, -bound, bound)

        def take_step(state: Codes) -> tuple[Codes, Rows, Codes]:
            reflected = state - 2 * compute_shrinkage(state)
            residual = (x - matmul(reflected, self.atoms)) / (self.eigenvalues + rho)
            correlation = matmul(residual, self.atoms.T)
            change = RELAXATION * (correlation - compute_shrinkage(state))
            return state + change, residual, correlation

        state = jax.lax.fori_loop(0, steps - 1, lambda _, state: take_step(state)[0], state)
        state, residual, correlation = take_step(state)
        codes = state - compute_shrinkage(state)
        loss = 0.5 * jnp.sum((x - matmul(codes, self.atoms)) ** 2, axis=1)
        loss += jnp.sum(self.weights * jnp.abs(codes), axis=1)
        dual_point = residual / jnp.maximum(inverse_rho, self._compute_max_ratio(correlation))
        return RunResult(
            state, codes / self.norms, is_gap_within_tolerance(x, loss, dual_point, tolerance)
        )

    def _compute_max_ratio(self, correlation: Codes) -> Array:
        """Return the row-wise maximum of `correlation` divided by the per-atom L1 weights."""
        ratios = (correlation if self.nonnegative else jnp.abs(correlation)) * (1 / self.weights)
        return ratios.max(axis=1, keepdims=True)
