"""Batched L-BFGS: each row is an independent convex problem with separate history and step size.

It runs in NumPy, which avoids compilation, unless its arguments are traced.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from sufl_jax.core import validation
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.optimize.loop import RUNNING
from sufl_jax.optimize.status import Status

Rows = Float[AnyArray, "c F"]
RowScalars = Float[AnyArray, "c 1"]
MAX_SMALL_STEPS = 2  # consecutive steps whose predicted decrease is below the tolerance


class Point(NamedTuple):
    """The parameters, loss, gradient and auxiliary data of each row."""

    params: Rows
    loss: RowScalars
    gradient: Rows
    aux: PyTree


class _CurvaturePair(NamedTuple):
    step: Rows
    gradient_change: Rows
    inverse: RowScalars  # 1 / (step · gradient_change), or 0 if the pair is invalid


class _State(NamedTuple):
    point: Point
    pairs: tuple[_CurvaturePair, ...]  # the newest first
    step_size: RowScalars
    steps: np.int32 | Array
    small_steps: np.int32 | Array


def run_lbfgs(
    evaluate: Callable[[Rows], Point],
    precondition: Callable[[Point, Rows], Rows],
    start: Rows,
    *,
    history_size: int,
    max_steps: int,
    tolerance: float,
    progress: Callable[[int, int], None],
) -> tuple[Point, Status]:
    """Minimize from `start`, with at most `max_steps` + 1 calls of `evaluate`.

    `precondition` applies approximate inverse Hessians to a stack of rows.
    """

    def take_step(state: _State) -> _State:
        current, xp = state.point, get_array_module(state.point)
        step = state.step_size * _compute_direction(state, precondition)
        trial = evaluate(current.params + step)
        gradient_change = trial.gradient - current.gradient
        predicted_decrease = -dot_rows(step, current.gradient)
        curvature = dot_rows(step, gradient_change)
        # A convex loss has decreased if the slope is still negative, despite rounding errors.
        is_accepted = (trial.loss < current.loss) | (curvature <= predicted_decrease)
        is_valid = (curvature > 1e-30) & xp.isfinite(curvature)
        inverse = is_valid / xp.where(is_valid, curvature, 1)
        pair = _CurvaturePair(step, xp.where(is_valid, gradient_change, 0), inverse)
        point = jax.tree.map(partial(xp.where, is_accepted), trial, current)
        is_small = (predicted_decrease / state.step_size).sum() <= tolerance * point.loss.sum()
        pairs = (pair, *state.pairs)[:history_size]
        step_size = xp.where(is_accepted, 1, state.step_size / 2)
        return _State(point, pairs, step_size, state.steps + 1, (state.small_steps + 1) * is_small)

    def should_continue(state: _State) -> np.bool_ | Array:
        return is_finite & (state.steps < max_steps) & (state.small_steps < MAX_SMALL_STEPS)

    initial = evaluate(start)
    magnitude = initial.loss.sum() + dot_rows(initial.gradient, initial.gradient).sum()
    is_finite = get_array_module(magnitude).isfinite(magnitude)
    state = _State(initial, (), np.ones(initial.loss.shape, np.float32), np.int32(0), np.int32(0))
    if validation.is_tracing():
        empty_pair = _CurvaturePair(0 * initial.params, 0 * initial.params, 0 * state.step_size)
        state = state._replace(pairs=(empty_pair,) * history_size)
        state = lax.while_loop(should_continue, take_step, state)
    while not validation.is_tracing() and should_continue(state):
        state = take_step(state)
        progress(int(state.steps), max_steps)
    xp = get_array_module(state)
    code = xp.where(state.small_steps < MAX_SMALL_STEPS, RUNNING, Status.CONVERGED.code)
    code = xp.where(is_finite & xp.isfinite(state.point.loss.sum()), code, Status.NOT_FINITE.code)
    return state.point, Status.from_code(code)


def _compute_direction(state: _State, precondition: Callable[[Point, Rows], Rows]) -> Rows:
    """Return the search direction at `state.point` by the L-BFGS two-loop recursion."""
    rows, alphas = -state.point.gradient, []
    for pair in state.pairs:
        alphas.append(pair.inverse * dot_rows(pair.step, rows))
        rows -= alphas[-1] * pair.gradient_change
    xp, newest = get_array_module(rows, state), state.pairs[:1]
    stacked = xp.stack([rows, *(pair.gradient_change for pair in newest)])
    rows, *changes = precondition(state.point, stacked)
    for pair, gradient_change in zip(newest, changes, strict=True):
        # Rescale the preconditioner to the curvature along the last step.
        ratio = pair.inverse * dot_rows(pair.gradient_change, gradient_change)
        rows /= xp.where(ratio > 0, ratio, 1)
    for pair, alpha in zip(state.pairs[::-1], alphas[::-1], strict=True):
        rows += (alpha - pair.inverse * dot_rows(pair.gradient_change, rows)) * pair.step
    return rows


def dot_rows(left: Rows, right: Rows) -> RowScalars:
    """Return the row-wise dot product of `left` and `right`."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return np.vecdot(left, right)[:, None]
    return (left * right).sum(axis=1, keepdims=True)
