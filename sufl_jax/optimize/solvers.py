"""Minimization by L-BFGS or an optax optimizer, as algorithms for the shared loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from sufl_jax.core import jax_compat, validation
from sufl_jax.core.binding import bind, get_default, has_parameter
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.sharding import replicate_tree
from sufl_jax.core.tracing import call_compiled, compile_or_interpret
from sufl_jax.core.validation import get_array_module
from sufl_jax.optimize.callbacks import Callback, accepts_callback
from sufl_jax.optimize.driver import run_algorithm
from sufl_jax.optimize.loop import RUNNING, Algorithm, Solution, StepInfo, is_all_finite
from sufl_jax.optimize.status import Status

if TYPE_CHECKING:
    import optax


Loss = Callable[..., PyTree]  # a scalar, or a scalar and auxiliary values
Evaluation = tuple[Float[Array, ""], PyTree, PyTree]  # a value, its gradient, auxiliary values


class _Iterate(NamedTuple):
    params: PyTree
    value: Array  # `value` and `grad` are multiplied by `scale`
    grad: PyTree
    scale: Array
    state: PyTree  # optimizer state
    key: PyTree  # the key at which a stochastic loss was evaluated
    aux: PyTree


@accepts_callback
def minimize(
    loss: Loss,
    params: PyTree,
    *data: PyTree,
    optimizer: "optax.GradientTransformation | None" = None,  # quoted, since jit reads it
    max_steps: int = 200,
    tolerance: float = 1e-6,
    key: Array | None = None,
    batch_size: int | None = None,
    snapshots: Sequence[int] = (),
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Solution:
    """Minimize `loss(params, *data)` from the pytree `params`, by L-BFGS or an optax `optimizer`.

    The first L-BFGS step has the norm `0.1 * norm(params)`, independent of the scale of `loss`.

    Args:
        loss: Returns a scalar or `(scalar, aux)`. If it has a parameter `key`, it receives a PRNG
            key that is constant for L-BFGS and is split in each optax step.
        tolerance: Stop before `max_steps` once three consecutive steps each change the loss by at
            most this fraction.
        batch_size: The number of rows of `data` per optax step, drawn with `key`.
        snapshots: The steps whose parameters are stored.
        callback: Called as `callback(step, metrics)` for each entry of `history`, in batches of
            ten steps. `metrics` has `"loss"`, the entries of `aux`, and `"stage"`, which numbers
            the optimizations of a fit with several. Under a trace, the calls follow the fit.
        progress: Called as `progress(stage, done, total)`.

    Returns `(params, history, status, snapshots, aux)`, with one row of `history` and `aux` per
    step. Raises ValueError if `loss` is not scalar, or `batch_size` has no `key` or `optimizer`.

    >>> solution = minimize(lambda w, target: jnp.sum((w - target) ** 2), jnp.zeros(1), 3.0)
    >>> round(float(solution.params[0]), 3)
    3.0
    """
    validation.check_positive(tolerance, "tolerance", or_zero=True)
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise ValueError(
            f"optimizer must be one of optax's optimizers, like optax.adam(0.1), not {optimizer!r}"
        )
    if batch_size is not None and (optimizer is None or key is None):
        raise ValueError("batch_size requires key and an optax optimizer; L-BFGS uses all rows")
    size = None if batch_size is None else validation.check_integer(batch_size, "batch_size")
    key = key if size or accepts_key(loss) else None
    problem = bind(_apply_loss, loss=bind(loss), data=data, batch_size=size)
    evaluate = _evaluate_loss.get_jitted_function(problem, params, key)
    start = bind(_build_initial_point, optimizer=optimizer)

    def init_point(key: Array | None, problem: Loss) -> tuple[_Iterate, StepInfo]:
        loss, grad, aux = evaluate(problem, params, key)
        xp = get_array_module(grad, params)
        grad_norm, param_norm = _compute_norm(grad), _compute_norm(params)
        failures = [~xp.isfinite(xp.asarray(loss) + grad_norm), grad_norm == 0]
        code = xp.select(failures, [Status.NOT_FINITE.code, Status.ZERO_GRADIENT.code], RUNNING)
        step_norm = xp.where(param_norm > 0, 0.1 * param_norm, 1.0)
        scale = step_norm / xp.where(code == RUNNING, grad_norm, 1.0)
        scale = xp.asarray(1.0 if optimizer else scale, loss.dtype)
        return call_compiled(start, params, key, scale, grad, StepInfo(loss, code, aux))

    take_step = bind(_take_step, optimizer=optimizer)
    algorithm = Algorithm(init_point, take_step, chunk_steps=10, has_short_loops=not optimizer)
    run = partial(run_algorithm, max_steps=max_steps, tolerance=tolerance, snapshots=snapshots)
    solution = run(algorithm, key, problem, progress=progress)
    stopped = (solution.status == Status.CONVERGED) | (solution.status == Status.NO_PROGRESS)
    if not (validation.is_traced(stopped) or stopped):
        return solution
    # The line search backtracks from NaN, so approaching a NaN region resembles convergence.
    _, grad, _ = evaluate(problem, solution.params, key)
    xp = get_array_module(grad)
    step = 0.01 * _compute_norm(solution.params) / xp.maximum(_compute_norm(grad), 1e-30)
    probe = jax.tree.map(lambda p, g: xp.asarray(p) - step * xp.asarray(g), solution.params, grad)
    near_nan = stopped & ~xp.isfinite(_compute_norm(evaluate(problem, probe, key)[:2]))
    code = xp.where(near_nan, Status.NOT_FINITE.code, solution.status.code)
    return solution._replace(status=Status.from_code(code))


def accepts_key(loss: Loss) -> bool:
    """Return whether `loss` has an unbound parameter `key`."""
    return has_parameter(loss, "key") and get_default(loss, "key") is None


def _apply_loss(
    params: PyTree, key: PyTree, *, loss: Loss, data: tuple[PyTree, ...], batch_size: int | None
) -> tuple[Array, PyTree]:
    if batch_size:
        key, row_key = jax.random.split(key)
        rows = jax.random.randint(row_key, (batch_size,), 0, len(jax.tree.leaves(data)[0]))
        data = jax.tree.map(lambda array: array[rows] if jnp.ndim(array) else array, data)
    options = {"key": key} if key is not None and accepts_key(loss) else {}
    with jax.default_matmul_precision("highest"):  # also for products in a user's objective
        result = loss(params, *data, **options)
    value, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if jnp.shape(value) != ():
        raise ValueError(f"the objective must return a scalar, not shape {jnp.shape(value)}")
    return value, jax.tree.map(jnp.asarray, aux)


@compile_or_interpret
def _evaluate_loss(problem: Loss, params: PyTree, key: PyTree) -> Evaluation:
    (value, aux), grad = jax.value_and_grad(problem, has_aux=True)(params, key)
    return replicate_tree((value, grad, aux))


def _compute_norm(tree: PyTree) -> Array:
    xp = get_array_module(tree)
    values = xp.concatenate([xp.ravel(xp.asarray(leaf)) for leaf in jax.tree.leaves(tree)])
    unit = xp.maximum(abs(values).max(), 1e-30)  # rescale so that the squares fit in float32
    with np.errstate(invalid="ignore"):  # an infinite gradient is reported by the caller
        return unit * xp.sqrt(xp.sum((values / unit) ** 2))


_build_lbfgs = partial(
    jax_compat.build_lbfgs,
    history_size=20,
    linesearch_init="current",
    max_stepsize=1e6,
    maxls=20,
    implicit_diff=False,
    unroll=False,
)


def _build_initial_point(
    params: PyTree, key: PyTree, scale: Array, grad: PyTree, info: StepInfo, *, optimizer: PyTree
) -> tuple[_Iterate, StepInfo]:
    value, grad = jax.tree.map(lambda leaf: leaf * scale.astype(leaf.dtype), (info.loss, grad))
    init_state = optimizer.init if optimizer else _build_lbfgs(lambda _: (value, grad)).init_state
    # Drop weak types, which would change in the first chunk and make the second recompile.
    start = _Iterate(params, value, grad, scale, init_state(params), key, info.aux), info
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), start)


def _take_step(point: _Iterate, problem: Loss, *, optimizer: PyTree) -> tuple[_Iterate, StepInfo]:
    evaluate, key, aux = (
        _evaluate_loss.get_jitted_function(problem, point.params, point.key),
        point.key,
        None,
    )

    def evaluate_scaled_loss(params: PyTree) -> tuple[Array, PyTree]:
        evaluation = evaluate(problem, params, key)[:2]
        return jax.tree.map(lambda leaf: leaf * point.scale.astype(leaf.dtype), evaluation)

    if optimizer is None:
        state = point.state._replace(stepsize=jnp.ones_like(point.state.stepsize))
        params, state = _build_lbfgs(evaluate_scaled_loss).update(point.params, state)
        value, grad = state.value, state.grad
        aux = None if point.aux is None else problem(params, key)[1]
    else:
        import optax  # imported lazily: it takes 0.3 s and L-BFGS does not need it

        updates, state = optax.with_extra_args_support(optimizer).update(
            point.grad,
            point.state,
            point.params,
            value=point.value,
            grad=point.grad,
            value_fn=lambda params: problem(params, point.key)[0],
        )
        params = optax.apply_updates(point.params, updates)
        key = None if key is None else jax.random.split(key)[0]
        value, grad, aux = evaluate(problem, params, key)
    # A higher loss means a failed line search in jaxopt, but is normal for optax.
    no_decrease = (value >= point.value) & (optimizer is None)
    stationary = jnp.stack([(leaf == 0).all() for leaf in jax.tree.leaves(point.grad)]).all()
    stationary &= key is None or optimizer is None  # a zero stochastic gradient is not convergence
    code = jnp.select(
        [stationary, ~is_all_finite((value, grad)), no_decrease],
        [Status.CONVERGED.code, Status.NOT_FINITE.code, Status.NO_PROGRESS.code],
        RUNNING,
    )
    loss = value / point.scale.astype(value.dtype)
    return _Iterate(params, value, grad, point.scale, state, key, aux), StepInfo(loss, code, aux)
