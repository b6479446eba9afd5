"""The host driver, which runs the loop in chunks, reports progress and saves checkpoints."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from sufl_jax.core import validation
from sufl_jax.core.interpreter import Usage
from sufl_jax.core.progress import Progress, ignore_progress, resolve_progress
from sufl_jax.core.sharding import move_to_one_device
from sufl_jax.core.tracing import hash_trace
from sufl_jax.core.validation import AnyArray
from sufl_jax.optimize.callbacks import get_reporter
from sufl_jax.optimize.loop import RUNNING, Algorithm, LoopState, Solution, advance_loop
from sufl_jax.optimize.status import Status

STORE: ContextVar[Any] = ContextVar("store", default=None)  # checkpoint store from `resources`


def run_algorithm(
    algorithm: Algorithm,
    key: Array | None,
    data: PyTree,
    *,
    max_steps: int,
    tolerance: float,
    snapshots: Sequence[int] = (),
    progress: Progress = ignore_progress,
) -> Solution:
    """Run `algorithm` for `max_steps`, or until `SMALL_STEPS` consecutive steps meet `tolerance`.

    Under a trace, this is one `lax.while_loop` between snapshots. Otherwise the host runs that loop
    in chunks, and between them saves a checkpoint to `STORE`, reports progress, and passes the
    chunk's records to the enclosing callback.
    """
    validation.check_integer(max_steps, "max_steps", 0)
    state, info = algorithm.init(key, data)
    loop = LoopState(state, info, np.int32(0))
    arguments = algorithm.step, loop, data, 1.0 * tolerance
    traced, report = validation.is_tracing(), resolve_progress(progress)
    xp, size = (jnp, max_steps) if traced else (np, algorithm.chunk_steps)
    records = [jax.tree.map(lambda leaf: xp.asarray(leaf)[None], (info.loss, info.aux))]
    saved, checkpoint = dict.fromkeys(snapshots, state.params), None
    if max_steps:
        single_step = size == 1 and not traced
        usage = Usage(Usage().call_count * max_steps, 1) if algorithm.has_short_loops else None
        advance = advance_loop.get_jitted_function(
            *arguments, 0, usage=usage, size=size, single_step=single_step
        )
    if max_steps and not traced and (store := STORE.get()):
        digest = hash_trace(partial(advance_loop.function, size=size), *arguments, 0)
        checkpoint = store.open_checkpoint(
            digest, jax.tree.leaves(arguments), max_steps, list(saved)
        )
        loop, records[0], saved = checkpoint.restore((loop, records[0], saved))

    def concatenate_history() -> PyTree:
        records[:] = [jax.tree.map(lambda *chunks: xp.concatenate(chunks), *records)]
        return records[0]

    def omit_placeholder(history: PyTree) -> PyTree:
        return history if algorithm.has_initial_loss else jax.tree.map(lambda a: a[1:], history)

    if reporter := None if traced else get_reporter():
        reporter.report_stage(*omit_placeholder(records[0]))  # with any restored steps
    done = len(records[0][0]) - 1
    while done < max_steps and (traced or float(loop.info.code) == RUNNING):
        count = min(size, max_steps - done, *(step - done for step in snapshots if step > done))
        loop, new, taken = advance(algorithm.step, loop, data, 1.0 * tolerance, count)
        saved = saved | {step: loop.state.params for step in saved if step > done}
        last = loop.info.loss, loop.info.aux
        records.append(latest := jax.tree.map(partial(_trim_records, count, taken), new, last))
        done += len(latest[0])
        if checkpoint:
            is_last = done == max_steps or float(loop.info.code) != RUNNING
            checkpoint.save((loop, concatenate_history(), saved), is_last=is_last)
        if reporter:
            reporter.report_steps(*latest)
        if not traced:
            report("learning", done, max_steps)
    params = loop.state.params
    if not traced:
        params, saved = move_to_one_device((params, saved))
    history, aux = omit_placeholder(concatenate_history())
    return Solution(params, history.astype(float), Status.from_code(loop.info.code), saved, aux)


def _trim_records(count: int, taken: Array, new: Array, last: Array) -> AnyArray:
    """Return the first `taken` rows of `new`; under a trace, pad them to `count` with `last`."""
    if not validation.is_tracing():
        return np.asarray(new)[: int(taken)]
    return jax.vmap(jnp.where, (0, 0, None))(jnp.arange(count) < taken, new[:count], last)
