"""Batched lasso solving, with a duality-gap stopping test for each row."""

from functools import partial
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from sufl_jax.coding.admm import Admm
from sufl_jax.coding.proximal import ClampedDescent, Fista, Ista, Lasso
from sufl_jax.coding.unrolled import split_signs
from sufl_jax.coding.working_set import WorkingSet
from sufl_jax.core import validation
from sufl_jax.core.binding import get_default
from sufl_jax.core.tiling import get_rows_per_tile
from sufl_jax.core.validation import AnyArray

Solver = type[WorkingSet] | type[Admm] | type[Ista]


@runtime_checkable
class HasFilters(Protocol):
    """An object with a `filters` array, such as a learner's `Result`."""

    @property
    def filters(self) -> Array: ...


Atoms = Float[AnyArray, "K D"] | HasFilters
METHODS: dict[str, list[Solver]] = {
    "auto": [WorkingSet, Admm],
    "admm": [Admm],
    "fista": [Fista],
    "ista": [Ista],
    "descent": [ClampedDescent],
}


def build_lasso_problem(
    dictionary: Atoms, l1_weight: float | None, nonnegative: bool | None
) -> Lasso:
    """Return the `Lasso` problem for `dictionary`, an array of atoms or a `Result`.

    If `l1_weight` or `nonnegative` is None, the default of the `Result`'s encoder is used.
    """
    encoder = getattr(dictionary, "encoder", lasso)
    if l1_weight is None:
        l1_weight = get_default(encoder, "l1_weight")
        l1_weight = 1.0 if l1_weight is None else l1_weight
    if nonnegative is None:
        nonnegative = get_default(encoder, "nonnegative")
    validation.check_positive(l1_weight, "l1_weight")
    atoms = dictionary.filters if isinstance(dictionary, HasFilters) else dictionary
    atoms = validation.check_matrix(atoms, "the atoms")
    return Lasso(jnp.asarray(atoms, jnp.float32), 1.0 * l1_weight, bool(nonnegative))


def lasso_loss(
    dictionary: Atoms,
    x: Float[AnyArray, "N D"],
    codes: Float[AnyArray, "N K"],
    *,
    l1_weight: float | None = None,
) -> Float[Array, " N"]:
    """Return `½‖x - hD‖² + l1_weight ‖h‖₁` for each row of `x` `[N, D]` and `codes` `[N, K]`.

    `dictionary` and the default of `l1_weight` are as in `sparse_code`.
    """
    problem = build_lasso_problem(dictionary, l1_weight, None)
    return problem.compute_loss(jnp.asarray(x), jnp.asarray(codes))


def lasso(
    filters: Float[Array, "K D"],
    patches: Float[Array, "... D"],
    *,
    l1_weight: float = 1.0,
    nonnegative: bool = False,
    split: bool = False,
    tolerance: float = 1e-4,
) -> Float[Array, "... F"]:
    """Return the `sparse_code` codes `[..., K]` of `patches`. Unlike `arm`, it has no gradient.

    `split` separates signed codes into positive and negative parts, for shape `[..., 2K]`.
    """
    validation.check_same_width(filters, patches)
    rows = jnp.asarray(patches, jnp.float32).reshape(-1, patches.shape[-1])
    codes, _ = solve_rows(rows, Lasso(filters, l1_weight, nonnegative), tolerance)
    codes = codes.reshape(*patches.shape[:-1], -1)
    return split_signs(codes) if split and not nonnegative else codes


@partial(jax.jit, static_argnames=("method", "max_steps"))
def solve_rows(
    x: Float[Array, "N D"],
    problem: Lasso,
    tolerance: float | Array,
    method: str = "auto",
    max_steps: int | None = None,
) -> tuple[Float[Array, "N K"], Bool[Array, " N"]]:
    """Return the codes of `x` for `problem`, and per-row flags of convergence to `tolerance`.

    The solvers in `METHODS[method]` run in sequence, each on the unconverged rows.
    """
    x = x.astype(jnp.float32)
    codes = jnp.zeros((len(x), len(problem.dictionary)), jnp.float32)
    outcome = codes, jnp.zeros(len(x), bool)
    for solver in METHODS[method]:
        if steps := solver.get_step_limit(len(problem.dictionary), max_steps):
            solve = partial(_solve_queued_rows, solver, steps, problem, x, tolerance)
            outcome = lax.cond(outcome[1].all(), lambda *unchanged: unchanged, solve, *outcome)
    return outcome


def _solve_queued_rows(
    solver: Solver,
    max_steps: int,
    problem: Lasso,
    x: Array,
    tolerance: float | Array,
    codes: Array,
    solved: Array,
) -> tuple[Float[Array, "N K"], Bool[Array, " N"]]:
    """Run `solver` on the rows of `x` where `solved` is False, with continuous batching.

    In a cache-sized batch, a row that converges or reaches `max_steps` is replaced by the next
    queued row. The cost therefore depends on the mean step count, not the maximum.
    """
    method, num_rows = solver(problem), len(x)
    prepared = method.prepare_rows(x)
    (queue,) = jnp.nonzero(~solved, size=num_rows, fill_value=num_rows)
    slots = min(num_rows, get_rows_per_tile(method.floats_per_slot))
    stride = max(n for n in range(1, method.check_interval + 1) if max_steps % n == 0)

    def run_chunk(carry: PyTree) -> PyTree:
        positions, age, state, next_position, codes, solved = carry
        row_indices = queue.at[positions].get(mode="fill", fill_value=num_rows)
        rows = jax.tree.map(lambda array: array.at[row_indices].get(mode="clip"), prepared)
        result = method.run_steps(rows, state, stride, tolerance)
        done = result.solved | result.abandoned | (age + stride >= max_steps)
        finished = jnp.where(done, row_indices, num_rows)
        return (
            jnp.where(done, next_position + jnp.cumsum(done) - 1, positions),
            jnp.where(done, 0, age + stride),
            jax.tree.map(lambda array: jnp.where(done[:, None], 0.0, array), result.state),
            next_position + done.sum(),
            codes.at[finished].set(result.codes, mode="drop"),
            solved.at[finished].set(result.solved, mode="drop"),
        )

    state = method.init_state(slots)
    start = jnp.arange(slots), jnp.zeros(slots, int), state, slots, codes, solved
    queued = jnp.sum(~solved)
    return lax.while_loop(lambda carry: carry[0].min() < queued, run_chunk, start)[-2:]
