"""Training loops that repeat an update function, on all rows or on minibatches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.progress import Progress
from sufl_jax.core.sharding import unpad_shards
from sufl_jax.optimize.driver import run_algorithm
from sufl_jax.optimize.loop import Algorithm, Solution, StepInfo

Update = Callable[[Array, PyTree, PyTree], tuple[PyTree, Array]]
"""A function `update(key, params, patches) -> (params, loss before the update)`."""


class _State(NamedTuple):
    params: PyTree
    key: PyTree
    iteration: ArrayLike


def run_updates(
    key: Array,
    update: Update,
    params: PyTree,
    patches: PyTree,
    max_steps: int,
    progress: Progress,
    tolerance: float = -1.0,
) -> Solution:
    """Apply `update(key, params, patches)` up to `max_steps` times and return the `Solution`.

    A negative `tolerance`, the default, disables early stopping for stochastic losses.
    """

    def init_state(key: Array | None, _: PyTree) -> tuple[_State, StepInfo]:
        return _State(params, key, np.int32(0)), StepInfo(np.float32(np.inf))

    algorithm = Algorithm(init_state, bind(_take_step, update=bind(update)), has_initial_loss=False)
    return run_algorithm(
        algorithm, key, patches, max_steps=max_steps, tolerance=tolerance, progress=progress
    )


def _take_step(state: _State, patches: PyTree, *, update: Update) -> tuple[_State, StepInfo]:
    key = jax.random.fold_in(state.key, state.iteration)
    params, loss = update(key, state.params, unpad_shards(patches))
    params = jax.tree.map(lambda new, old: new.astype(old.dtype), params, state.params)
    return _State(params, state.key, state.iteration + 1), StepInfo(loss.astype(np.float32))


def make_minibatch_update(update: Update, *, batches: int, batch_size: int) -> Update:
    """Return a function that applies `update` to `batches` minibatches of `batch_size` rows.

    The rows are sampled with replacement.
    """
    size = validation.check_integer(batch_size, "batch_size")
    return bind(_scan_minibatches, update=bind(update), batches=batches, batch_size=size)


def _scan_minibatches(
    key: Array, params: PyTree, patches: PyTree, *, update: Update, batches: int, batch_size: int
) -> tuple[PyTree, Array]:
    num_rows = len(jax.tree.leaves(patches)[0])
    row_key, update_key = jax.random.split(key)
    indices = jax.random.randint(row_key, (batches, min(batch_size, num_rows)), 0, num_rows)

    def update_batch(params: PyTree, draw: tuple[Array, Array]) -> tuple[PyTree, Array]:
        return update(draw[0], params, jax.tree.map(lambda rows: rows[draw[1]], patches))

    keys = jax.random.split(update_key, batches)
    params, losses = lax.scan(update_batch, params, (keys, indices))
    return params, losses.mean()


def run_adam(
    key: Array,
    loss: Callable[[PyTree, Array, PyTree], Array],
    params: PyTree,
    rows: PyTree,
    learning_rate: float,
    max_steps: int,
    progress: Progress,
) -> Solution:
    """Minimize `loss(params, key, batch)` by Adam; `learning_rate` decays linearly to zero.

    Each of the `max_steps` steps processes 100 minibatches of 256 rows sampled from `rows`.
    """
    validation.check_positive(learning_rate, "learning_rate")
    adam = bind(_take_adam_step, loss=bind(loss), rate=1.0 * learning_rate, total=100.0 * max_steps)
    update = make_minibatch_update(adam, batches=100, batch_size=256)
    solution = run_updates(key, update, (params, _init_adam(params)), rows, max_steps, progress)
    return solution._replace(params=solution.params[0])


@jax.jit
def _init_adam(params: PyTree) -> PyTree:
    import optax  # slow to import, and most runs never need it

    return optax.scale_by_adam().init(params)


def _take_adam_step(
    key: Array,
    state: PyTree,
    batch: PyTree,
    *,
    loss: Callable[..., Array],
    rate: Array,
    total: Array,
) -> tuple[PyTree, Array]:
    import optax

    value, grads = jax.value_and_grad(loss)(state[0], key, batch)
    size = optax.linear_schedule(rate, 0.0, 1)(state[1].count / total)
    directions, moments = optax.scale_by_adam().update(grads, state[1])
    return (optax.tree.add_scale(state[0], -size, directions), moments), value


@partial(jax.jit, static_argnums=2)
def sample_nonzero_rows(
    key: Array, patches: Float[Array, "N D"], count: int
) -> Float[Array, "count D"]:
    """Sample `count` rows of `patches` whose squared norm exceeds 1% of the mean squared norm.

    Rows repeat only if `count` exceeds the number of such rows.
    """
    squares = jnp.sum(patches * patches, axis=1)
    usable = squares > 0.01 * squares.mean()
    _, order = lax.top_k(jax.random.uniform(key, squares.shape) + usable, min(count, len(patches)))
    return patches[order[jnp.arange(count) % jnp.maximum(usable.sum(), 1)]]
