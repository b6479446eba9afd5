"""Gradient methods for the lasso: ISTA, FISTA and descent clamped at sign changes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PyTree

from sufl_jax.core.binding import STATIC
from sufl_jax.core.products import matmul

Rows = Float[Array, "n D"]
Codes = Float[Array, "n K"]


def soft_threshold(
    x: Float[Array, "..."], threshold: ArrayLike, *, nonnegative: bool = False
) -> Float[Array, "..."]:
    """Return `sign(x) * max(|x| - threshold, 0)`, the proximal operator of the L1 norm.

    `threshold` broadcasts against `x`. With `nonnegative`, return `max(x - threshold, 0)`.

    >>> soft_threshold(jnp.array([-2.0, 0.5, 3.0]), 1.0).tolist()
    [-1.0, 0.0, 2.0]
    """
    if nonnegative:
        return jnp.maximum(x - threshold, 0.0)
    return x - jnp.clip(x, -jnp.asarray(threshold), threshold)


def compute_step_size(dictionary: Float[Array, "K D"]) -> Float[Array, ""]:
    """Return the step size `1 / ‖dictionary‖₂²`, at which the ISTA loss is non-increasing."""
    wide = dictionary if len(dictionary) < dictionary.shape[1] else dictionary.T
    return 1 / (jnp.linalg.eigvalsh(matmul(wide, wide.T))[-1] + 1e-30)


def take_accelerated_step(
    step: Callable[[Array], Array], point: Array, previous: Array, momentum: ArrayLike
) -> tuple[Array, Array]:
    """Return `(step(y), y)` for the Nesterov point `y = point + momentum * (point - previous)`."""
    extrapolated = point + momentum * (point - previous)
    return step(extrapolated), extrapolated


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lasso:
    """The problem of minimizing `½‖x - hD‖² + l1_weight ‖h‖₁` over the codes h of rows x."""

    dictionary: Float[Array, "K D"]
    l1_weight: float | Array
    nonnegative: bool = field(default=False, metadata=STATIC)

    def compute_residual(self, x: Rows, codes: Codes) -> Rows:
        return x - matmul(codes, self.dictionary)

    def compute_correlation(self, x: Rows, codes: Codes) -> Codes:
        """Return the negative gradient of the squared error with respect to `codes`."""
        return matmul(self.compute_residual(x, codes), self.dictionary.T)

    def compute_loss(self, x: Rows, codes: Codes) -> Float[Array, " n"]:
        errors = 0.5 * jnp.sum(self.compute_residual(x, codes) ** 2, axis=-1)
        return errors + self.l1_weight * jnp.sum(jnp.abs(codes), axis=-1)

    def shrink_codes(self, codes: Codes, step_size: ArrayLike) -> Codes:
        return soft_threshold(codes, step_size * self.l1_weight, nonnegative=self.nonnegative)

    def take_ista_step(self, x: Rows, codes: Codes, step_size: ArrayLike) -> Codes:
        return self.shrink_codes(codes + step_size * self.compute_correlation(x, codes), step_size)

    def check_duality_gap(
        self, x: Rows, codes: Codes, tolerance: float | Array
    ) -> tuple[Codes, Bool[Array, " n"]]:
        """Return the correlation at `codes`, and per-row flags of duality gap <= `tolerance`."""
        correlation = self.compute_correlation(x, codes)
        magnitude = correlation if self.nonnegative else jnp.abs(correlation)
        ratio = magnitude.max(axis=1, keepdims=True) / self.l1_weight
        dual_point = self.compute_residual(x, codes) / jnp.maximum(1.0, ratio)
        return correlation, is_gap_within_tolerance(
            x, self.compute_loss(x, codes), dual_point, tolerance
        )


def is_gap_within_tolerance(
    x: Rows, loss: Array, dual_point: Rows, tolerance: float | Array
) -> Bool[Array, " n"]:
    """Return whether the relative duality gap of `loss` and `dual_point` is <= `tolerance`."""
    lower_bound = jnp.sum(dual_point * (x - 0.5 * dual_point), axis=-1)
    return loss - lower_bound <= tolerance * lower_bound


class RunResult(NamedTuple):
    """The `state` and `codes` from `run_steps`, with per-row flags `solved` and `abandoned`."""

    state: PyTree
    codes: Codes
    solved: Bool[Array, " n"]
    abandoned: Bool[Array, " n"] | bool = False


class Iterate(NamedTuple):
    """Solver state: the current `codes`, the `previous` codes and FISTA's t parameter `age`."""

    codes: Codes
    previous: Codes
    age: Float[Array, "n 1"]


class Ista:
    """Proximal gradient descent. Subclasses override `take_step`."""

    check_interval = 10
    floats_per_slot = 12_800

    @staticmethod
    def get_step_limit(num_atoms: int, max_steps: int | None) -> int:
        return max_steps or 20_000

    def __init__(self, problem: Lasso) -> None:
        self.problem, self.step_size = problem, compute_step_size(problem.dictionary)

    def prepare_rows(self, x: Rows) -> Rows:
        return x

    def init_state(self, count: int) -> Iterate:
        zeros = jnp.zeros((count, len(self.problem.dictionary)), jnp.float32)
        return Iterate(zeros, zeros, zeros[:, :1])

    def take_step(self, x: Rows, state: Iterate) -> Iterate:
        return state._replace(codes=self.problem.take_ista_step(x, state.codes, self.step_size))

    def run_steps(self, x: Rows, state: Iterate, steps: int, tolerance: float | Array) -> RunResult:
        state = jax.lax.fori_loop(0, steps, lambda _, state: self.take_step(x, state), state)
        _, solved = self.problem.check_duality_gap(x, state.codes, tolerance)
        return RunResult(state, state.codes, solved)


class Fista(Ista):
    """ISTA with Nesterov momentum and adaptive restart for each row."""

    def take_step(self, x: Rows, state: Iterate) -> Iterate:
        t = jnp.maximum(state.age, 1.0)
        next_t = jnp.where(state.age > 0, (1 + jnp.sqrt(1 + 4 * t * t)) / 2, 1.0)
        step = partial(self.problem.take_ista_step, x, step_size=self.step_size)
        momentum = (t - 1) / next_t
        codes, lookahead = take_accelerated_step(step, state.codes, state.previous, momentum)
        restart = jnp.sum((lookahead - codes) * (codes - state.codes), axis=1, keepdims=True) > 0
        return Iterate(codes, state.codes, jnp.where(restart, 1.0, next_t))


class ClampedDescent(Ista):
    """Minimum-norm subgradient descent, in which a code that would change sign is set to zero."""

    def take_step(self, x: Rows, state: Iterate) -> Iterate:
        codes, problem = state.codes, self.problem
        correlation = problem.compute_correlation(x, codes)
        direction = jnp.where(
            codes == 0,
            problem.shrink_codes(correlation, 1.0),
            correlation - problem.l1_weight * jnp.sign(codes),
        )
        updated = codes + self.step_size * direction
        return state._replace(codes=jnp.where(updated * codes < 0, 0.0, updated))
