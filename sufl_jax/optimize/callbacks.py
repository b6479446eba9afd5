"""Delivery of each step's loss and auxiliary values to a `callback(step, metrics)`.

A callback reaches the driver through a context variable. It is therefore never an argument of
compiled code, a field of a result, or part of a cache key.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from sufl_jax.core.binding import has_parameter, unwrap_partials
from sufl_jax.core.progress import set_context
from sufl_jax.core.validation import AnyArray, is_tracing

Callback = Callable[[int, dict[str, Any]], object]
"""`callback(step, metrics)`; `metrics` has `"loss"`, `"stage"` and the objective's aux values."""


class Reporter:
    """Numbers the steps and stages (optimizations) of one fit, and passes them to `callback`."""

    def __init__(self, callback: Callback) -> None:
        self.callback, self.trace = callback, get_opaque_trace_state()
        self.step, self.stage = 0, -1
        self.deferred: list[tuple[AnyArray, PyTree]] = []  # the stages of a traced fit

    def report_stage(self, history: AnyArray, aux: PyTree) -> None:
        """Start a stage with the losses `history` and their `aux`."""
        self.stage += 1
        if is_tracing():
            self.deferred.append((history, aux))
        else:
            self.report_steps(history, aux)

    def report_steps(self, history: AnyArray, aux: PyTree) -> None:
        """Call `callback` for each loss in `history`, with the same row of each leaf of `aux`."""
        columns = {name: np.array(leaf) for name, leaf in name_aux_values(aux).items()}
        for index, loss in enumerate(np.asarray(history, float).tolist()):
            row = {n: v[index] if v.ndim > 1 else v[index].item() for n, v in columns.items()}
            with set_context(_reporter, None):  # the callback may run a fit itself
                self.callback(self.step, {"loss": loss, **row, "stage": self.stage})
            self.step += 1


_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)
_is_muted = ContextVar("is_muted", default=False)


def name_aux_values(aux: PyTree) -> dict[str, AnyArray]:
    """Return the leaves of `aux` by their names in `metrics`."""
    return {_name_metric(path): leaf for path, leaf in jax.tree.leaves_with_path(aux)}


def _name_metric(path: tuple[Any, ...]) -> str:
    """Return the keys in `path` joined by slashes, with the prefix `aux` if unnamed or reserved."""
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    is_unnamed = not path or isinstance(path[0], jax.tree_util.SequenceKey)
    return f"aux/{name}".rstrip("/") if is_unnamed or name in ("loss", "stage") else name


def get_reporter() -> Reporter | None:
    """Return the `Reporter` of the enclosing fit, unless a nested transformation separates them."""
    reporter = None if _is_muted.get() else _reporter.get()
    return reporter if reporter and reporter.trace == get_opaque_trace_state() else None


def mute_callbacks() -> AbstractContextManager[None]:
    """Return a context in which no callback is called."""
    return set_context(_is_muted, True)


def check_callback(callback: Any) -> Callback | None:
    """Return `callback`; raise ValueError unless it is callable or None."""
    if not (callback is None or callable(callback)):
        raise ValueError(f"callback must be a function callback(step, metrics), got {callback!r}")
    return callback


def call_with_callback[T](
    function: Callable[..., T], /, *arguments: Any, callback: Callback | None
) -> T:
    """Return `function(*arguments)`, and pass the steps of its fits to `callback`."""
    check_callback(callback)
    outer = get_reporter()
    if callback is None or (outer and outer.callback is callback):
        return function(*arguments)
    with set_context(_reporter, reporter := Reporter(callback)):
        result = function(*arguments)
    if reporter.deferred:
        jax.debug.callback(functools.partial(_replay_stages, callback), reporter.deferred)
    return result


def accepts_callback[F: Callable[..., Any]](function: F) -> F:
    """Decorate `function` so that `call_with_callback` consumes its option `callback`."""

    @functools.wraps(function)
    def call_function(*arguments: Any, **options: Any) -> Any:
        callback = options.pop("callback", None)
        run = functools.partial(function, *arguments, **options)
        if is_tracing():  # the driver reports nothing under a trace
            return call_with_callback(call_and_report_history, run, callback=callback)
        return call_with_callback(run, callback=callback)

    return cast(F, call_function)


def get_callback_option(function: Any) -> dict[str, Callback]:
    """Return the enclosing callback as an option, if `function` is custom and declares it."""
    if not ((reporter := get_reporter()) and has_parameter(function, "callback")):
        return {}
    inner = unwrap_partials(function)
    is_built_in = str(getattr(inner, "__module__", "")).startswith("sufl_jax.")
    is_jitted = isinstance(inner, jax.stages.Wrapped)  # its arguments must be arrays
    return {} if is_built_in or is_jitted else {"callback": reporter.callback}


def call_and_report_history[T](function: Callable[..., T], /, *arguments: Any) -> T:
    """Return `function(*arguments)`; report that result's `history` if the driver reported none."""
    if (reporter := get_reporter()) is None:
        return function(*arguments)
    stage, result = reporter.stage, cast(Any, function(*arguments))
    shape = np.shape(getattr(result, "history", ()))
    if reporter.stage == stage and len(shape) == 1 and shape[0]:
        # A custom learner's `aux` may be anything.
        is_per_step = all(np.shape(leaf)[:1] == shape for leaf in jax.tree.leaves(result.aux))
        reporter.report_stage(result.history, result.aux if is_per_step else None)
    return result


def _replay_stages(callback: Callback, stages: list[tuple[AnyArray, PyTree]]) -> None:
    reporter = Reporter(callback)
    for reporter.stage, (history, aux) in enumerate(stages):
        reporter.report_steps(history, aux)
