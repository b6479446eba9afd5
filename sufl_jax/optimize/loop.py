"""The optimization loop and stopping rule that all iterative learners use."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from sufl_jax.core.sharding import replicate_tree
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.tracing import Compiled
from sufl_jax.core.validation import AnyArray, Scalar
from sufl_jax.optimize.status import Status

SMALL_STEPS = 3  # consecutive small loss changes that are required for convergence
RUNNING = Status.STEP_LIMIT.code  # the status until a stopping condition is met


class StepInfo(NamedTuple):
    """The output of a step. Any `code` other than `RUNNING` rejects the step and ends the loop."""

    loss: Scalar
    code: Scalar = RUNNING
    aux: PyTree = None


class Algorithm(NamedTuple):
    """`init(key, data)` and `step(state, data)` each return a state with `.params` and `StepInfo`.

    `step` is a pytree from `bind`. Control returns to the host every `chunk_steps` steps. Without
    `has_initial_loss`, the loss of `init` is a placeholder, which the history omits. A few steps
    may be interpreted if `has_short_loops`: each while loop in `step` runs about once.
    """

    init: Callable[[Array | None, PyTree], tuple[PyTree, StepInfo]]
    step: Callable[[PyTree, PyTree], tuple[PyTree, StepInfo]]
    chunk_steps: int = 1
    has_initial_loss: bool = True
    has_short_loops: bool = False


@set_summary_repr
class Solution(NamedTuple):
    """The final parameters, the initial and per-step losses, and the termination status.

    Under a trace, `history` and `aux` repeat their last entry up to the step limit.
    """

    params: PyTree
    history: Float[AnyArray, " steps"]
    status: Status
    snapshots: dict[int, PyTree]
    aux: PyTree = None


class LoopState(NamedTuple):
    state: PyTree
    info: StepInfo
    small_steps: np.int32 | Array


@Compiled
def advance_loop(
    step: Callable[[PyTree, PyTree], tuple[PyTree, StepInfo]],
    loop: LoopState,
    data: PyTree,
    tolerance: float,
    count: int,
    *,
    size: int,
    single_step: bool = False,
) -> tuple[LoopState, PyTree, Array]:
    """Apply `step` to `loop` and `data` up to `count` times, or until `tolerance` is met.

    Returns the new `LoopState`, `size` loss and aux records, and the number of valid records.
    `single_step` omits the while loop to compile faster, and requires the status `RUNNING`.
    """

    def run_step(carry: tuple[LoopState, PyTree, Array]) -> tuple[LoopState, PyTree, Array]:
        old, records, taken = carry
        with jax.default_matmul_precision("highest"):  # also for products in a user's objective
            state, info = step(old.state, data)
        before, after = jnp.asarray(old.info.loss), jnp.asarray(info.loss)
        small = abs(before - after) <= tolerance * abs(after)
        small_steps = jnp.where(small, old.small_steps + 1, 0)
        finite = is_all_finite((state.params, info.loss))
        accepted = finite & (info.code == RUNNING)
        stalled = small & (info.code == Status.NO_PROGRESS.code)
        code = jnp.select(
            [stalled | (accepted & (small_steps >= SMALL_STEPS)), ~finite & (info.code == RUNNING)],
            [Status.CONVERGED.code, Status.NOT_FINITE.code],
            info.code,
        )
        state, info = lax.cond(accepted, lambda: (state, info), lambda: old[:2])
        records = jax.tree.map(lambda a, b: a.at[taken].set(b), records, (info.loss, info.aux))
        return LoopState(state, info._replace(code=code), small_steps), records, taken + accepted

    def is_running(carry: tuple[LoopState, PyTree, Array]) -> Array:
        return (carry[2] < count) & (carry[0].info.code == RUNNING)

    record = loop.info.loss, loop.info.aux
    zeros = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(size, *a.shape)), record)
    start = loop, zeros, jnp.int32(0)
    result = run_step(start) if single_step else lax.while_loop(is_running, run_step, start)
    return replicate_tree(result)


def is_all_finite(tree: PyTree) -> Bool[Array, ""]:
    """Return a traceable boolean for whether all leaves of `tree` are finite."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
