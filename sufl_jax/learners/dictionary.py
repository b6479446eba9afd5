"""Dictionary learning: unit-norm atoms whose lasso codes reconstruct the patches."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from sufl_jax import encoders
from sufl_jax.coding.admm import Admm
from sufl_jax.coding.lasso import solve_rows
from sufl_jax.coding.proximal import Lasso, take_accelerated_step
from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.products import materialize_operand, matmul
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.tiling import get_rows_per_tile, sum_tiles
from sufl_jax.core.validation import AnyArray, Scalar, get_array_module
from sufl_jax.learners.minibatch import make_minibatch_update, run_updates, sample_nonzero_rows
from sufl_jax.learners.result import Result, init_learner
from sufl_jax.learners.traits import declares
from sufl_jax.optimize.callbacks import Callback, accepts_callback
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.normalization import normalize_rows

BATCHES_PER_STEP = 10
FISTA_STEPS, ADMM_STEPS = 3, 8  # approximate codes give the same atom update direction
EARLY_BATCHES = 50
MAX_NORM_RATIO = 5  # limit of ‖D‖² over its lower bound; whitened patches give about 2
DECAY = 0.8  # per-minibatch decay of the statistics, increased to retain `ROWS_PER_ATOM`
ROWS_PER_ATOM = 12


class _State(NamedTuple):
    atoms: Float[Array, "K D"]
    code_moment: Float[AnyArray, "K K"]
    cross_moment: Float[AnyArray, "K D"]
    batches: Scalar


@declares(whiten=True, encoder=encoders.lasso, in_layer=bind(encoders.arm, steps=0, split=True))
@accepts_callback
def learn_dictionary(
    key: Array,
    patches: Float[AnyArray, "N D"],
    num_filters: int,
    *,
    l1_weight: float = 1.0,
    nonnegative: bool = False,
    method: str = "minibatch",
    batch_size: int = 512,
    max_steps: int = 30,
    init: Float[AnyArray, "K D"] | Result | None = None,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Minimize the mean `½‖x - hD‖² + l1_weight ‖h‖₁` over codes h and unit-length atoms D.

    Args:
        patches: The rows x, of shape `[N, D]`.
        nonnegative: Whether the codes are constrained to h >= 0.
        method: `"minibatch"` refits the atoms to running code statistics, with ten batches of
            `batch_size` rows per step. `"gradient"` encodes all rows, takes one gradient step on D
            and renormalizes.
        init: The initial atoms `[num_filters, D]`, or a `Result`.

    Unused atoms are resampled from `patches`. The `Result` has the `lasso` encoder. Raises
    ValueError if `patches` is not a finite matrix, `l1_weight` <= 0 or `method` is unknown.
    """
    validation.check_positive(l1_weight, "l1_weight")
    atoms, rows = init_learner(key, patches, num_filters, init, sharded=method == "gradient")
    penalty: dict[str, Any] = {"l1_weight": 1.0 * l1_weight, "nonnegative": bool(nonnegative)}
    updates = {
        "minibatch": make_minibatch_update(
            bind(_apply_batch_update, **penalty), batches=BATCHES_PER_STEP, batch_size=batch_size
        ),
        "gradient": bind(_apply_gradient_update, **penalty),
    }
    moments = [np.zeros((num_filters, n), np.float32) for n in atoms.shape]
    state = _State(normalize_rows(atoms), moments[0], moments[1], np.float32(0))
    update = validation.lookup_option(method, updates, "method")
    solution = run_updates(key, update, state, rows, max_steps, progress)
    (atoms, code_moment, *_), history, status, *_ = solution
    xp = get_array_module(code_moment)
    no_codes = ~xp.asarray(code_moment).any() & (max_steps > 0)
    status = Status.from_code(xp.where(no_codes, Status.ZERO_GRADIENT.code, status.code))
    return Result(atoms, bind(encoders.lasso, **penalty), history, status)


def _sum_statistics(
    problem: Lasso, rows: Array, codes: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Return `HᵀH`, `HᵀX` and the loss for `codes` H and `rows` X, weighted by `weights`."""
    weighted = materialize_operand((codes * weights[:, None]).T)
    loss = jnp.sum(problem.compute_loss(rows, codes) * weights)
    return matmul(weighted, codes), matmul(weighted, rows), loss


def _resample_unused_atoms(
    key: Array, atoms: Array, usage: Float[Array, " K"], rows: Array
) -> Array:
    used = usage > 1e-4 * usage.mean()
    sampled = sample_nonzero_rows(key, rows, len(atoms))
    keep = used[:, None] | jnp.all(sampled == 0, axis=1, keepdims=True)
    return normalize_rows(jnp.where(keep, atoms, sampled))


def _run_accelerated_descent(step: Callable[[Array], Array], start: Array, count: int) -> Array:
    """Apply `step` to `start` `count` times, with Nesterov momentum."""
    point, previous = step(start), start
    for index in range(1, count):
        momentum = index / (index + 3)
        point, previous = take_accelerated_step(step, point, previous, momentum)[0], point
    return point


def _estimate_codes(problem: Lasso, batch: Array, is_early: ArrayLike) -> Float[Array, "n K"]:
    """Return approximate lasso codes of `batch` for `problem`.

    The solver is FISTA if `is_early` and the atoms are incoherent, and otherwise ADMM.
    """
    atoms = problem.dictionary
    square = matmul(moment := matmul(atoms.T, atoms), moment)
    norm_bound = jnp.sum(matmul(square, square) ** 2) ** 0.125  # a tight upper bound on ‖D‖²

    def run_fista() -> Array:
        first = problem.shrink_codes(matmul(batch, atoms.T) * (size := 1.6 / norm_bound), size)
        step = partial(problem.take_ista_step, batch, step_size=size)
        return _run_accelerated_descent(step, first, FISTA_STEPS)

    def run_admm() -> Array:
        admm = Admm(problem)
        rows, state = admm.prepare_rows(batch), admm.init_state(len(batch))
        return admm.run_steps(rows, state, ADMM_STEPS, 0.0).codes

    is_incoherent = norm_bound < MAX_NORM_RATIO * max(1, len(atoms) / atoms.shape[1])
    return lax.cond(is_early & is_incoherent, run_fista, run_admm)


def _apply_batch_update(
    key: Array, state: _State, batch: Array, **penalty: Any
) -> tuple[_State, Array]:
    atoms, code_moment, cross_moment, batch_count = state
    problem = Lasso(atoms, **penalty)
    codes = _estimate_codes(problem, batch, batch_count < EARLY_BATCHES)
    new_code, new_cross, loss = _sum_statistics(problem, batch, codes, jnp.ones_like(batch[:, 0]))
    max_decay = max(DECAY, min(0.9, 1 - len(batch) / (ROWS_PER_ATOM * len(atoms))))
    # `decay` is lower during warmup, when the atoms change quickly, and with many rows per atom.
    warmup = np.clip(4 * len(batch) / len(atoms), 5, 30).item()
    decay = jnp.minimum(max_decay, batch_count / (batch_count + warmup))
    code_moment, cross_moment = decay * code_moment + new_code, decay * cross_moment + new_cross
    # Row sums bound the curvature, so all atoms update in parallel; momentum is stable below 4/3.
    step_sizes = 1.3 / (jnp.abs(code_moment).sum(axis=1, keepdims=True) + 1e-20)

    def update_atoms(atoms: Array) -> Array:
        return normalize_rows(atoms + step_sizes * (cross_moment - matmul(code_moment, atoms)))

    atoms = _run_accelerated_descent(update_atoms, atoms, 4)
    atoms = _resample_unused_atoms(key, atoms, jnp.diag(code_moment), batch)
    return _State(atoms, code_moment, cross_moment, batch_count + 1), loss / len(batch)


def _apply_gradient_update(
    key: Array, state: _State, rows: Array, **penalty: Any
) -> tuple[_State, Array]:
    atoms = state.atoms
    problem = Lasso(atoms, **penalty)

    def sum_tile(tile: Array, weights: Array) -> tuple[Array, Array, Array]:
        codes, _ = solve_rows(tile, problem, 1e-3)
        return _sum_statistics(problem, tile, codes, weights)

    code_moment, cross_moment, loss = sum_tiles(sum_tile, rows, get_rows_per_tile(len(atoms)))
    step_size = 1 / (jnp.linalg.eigvalsh(code_moment)[-1] + 1e-20)
    updated = atoms + step_size * (cross_moment - matmul(code_moment, atoms))
    atoms = _resample_unused_atoms(key, updated, jnp.diag(code_moment), rows)
    return _State(atoms, code_moment, cross_moment, state.batches), loss / len(rows)
