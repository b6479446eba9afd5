"""Learner metadata that can be queried through any wrapper.

A lambda hides attributes and signatures, so a decorated learner instead reads a `Request` from the
context when it is called.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sufl_jax.core.binding import has_parameter
from sufl_jax.learners.result import Encoder, Learner, Result, init_learner
from sufl_jax.preprocessing.normalization import normalize_rows


class Traits(NamedTuple):
    """The learner metadata `whiten`, `encoder`, `in_layer` and `control`; see `declares`."""

    whiten: bool = False
    encoder: Encoder | None = None
    in_layer: Encoder | None = None
    control: Learner | None = None


class Request(NamedTuple):
    """A request for a learner's `traits` or its `untrained` control, with option `defaults`."""

    traits: bool = False
    untrained: bool = False  # only separates the trace cache keys of a control and its learner
    defaults: tuple[tuple[str, object], ...] = ()


class Declared(BaseException):
    """Raised with the requested `Traits`; a `BaseException`, so `except Exception` ignores it."""


REQUEST = jax.make_user_context(Request())  # part of JAX's cache key, so a change retraces


CONTROL_RESULTS: ContextVar[list[Result] | None] = ContextVar("controls", default=None)
"""The list of untrained results during the fit of a control, and otherwise None."""


def declares[F: Learner](
    *,
    whiten: bool = False,
    encoder: Encoder | None = None,
    in_layer: Encoder | None = None,
    control: Learner | None = None,
) -> Callable[[F], F]:
    """Return a decorator that declares a learner's traits, even through a lambda or `partial`.

    Args:
        whiten: Whether the learner's patches are whitened by default.
        encoder: The encoder that the learner returns, if a recipe may replace it.
        in_layer: The encoder to use in a layer, if `encoder` is too slow or its signs would cancel
            in pooling.
        control: An untrained baseline with the learner's signature. The default is the learner with
            `max_steps=0`, or without that parameter, random filters of the same norms.
    """
    traits = Traits(whiten, encoder, in_layer, control)

    def decorate_learner(learner: F) -> F:
        @functools.wraps(learner)
        def call_learner(*arguments: object, **options: Any) -> Result:
            request = REQUEST.value
            if request.traits:
                raise Declared(traits)
            options = {n: v for n, v in request.defaults if has_parameter(learner, n)} | options
            results = CONTROL_RESULTS.get()
            with REQUEST(Request()):
                if results is None:
                    return learner(*arguments, **options)
                result = (control or make_control(learner))(*arguments, **options)
                results.append(result)
                return result

        return cast(F, call_learner)

    return decorate_learner


def make_control(learner: Learner) -> Learner:
    """Return an untrained baseline of `learner`, which calls it with `max_steps=0`.

    If `learner` has no `max_steps` parameter, its filters are replaced by random filters of equal
    norms, unless they are already the result of a nested control.
    """

    def fit_control(
        key: Array, patches: Float[Array, "N D"], num_filters: int, **options: Any
    ) -> Result:
        if has_parameter(learner, "max_steps"):
            return learner(key, patches, num_filters, **options | {"max_steps": 0})
        result = learner(key, patches, num_filters, **options)
        if any(result.filters is other.filters for other in CONTROL_RESULTS.get() or ()):
            return result
        directions = normalize_rows(init_learner(key, patches, len(result.filters))[0])
        norms = jnp.linalg.norm(result.filters, axis=1)[:, None]
        return replace(result, filters=directions * norms)

    return fit_control
