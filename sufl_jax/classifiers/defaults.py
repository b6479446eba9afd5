"""Options that the pipeline passes to a built-in classifier, even through a custom wrapper."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from sufl_jax.core.binding import has_parameter


@dataclass
class ClassifierCall:
    """Default `options` for a built-in classifier that is called with this `features` object.

    The classifier casts the features to `dtype` and appends its result to `results`.
    """

    features: Any
    options: dict[str, Any]
    dtype: str | None = None
    results: list[Any] = field(default_factory=list)


CURRENT_CALL: ContextVar[ClassifierCall | None] = ContextVar("classifier_call", default=None)


def accept_pipeline_defaults[**P, R](fit: Callable[P, R]) -> Callable[P, R]:
    """Decorate `fit(features, labels, **options)` to read default options from `CURRENT_CALL`."""

    @functools.wraps(fit)
    def fit_with_defaults(features: Any, labels: Any, **options: Any) -> R:
        untyped_fit: Callable[..., R] = fit
        if (call := CURRENT_CALL.get()) is None or call.features is not features:
            return untyped_fit(features, labels, **options)
        defaults = {name: value for name, value in call.options.items() if has_parameter(fit, name)}
        explicit = {n: v for n, v in options.items() if v is not None or n == "class_weight"}
        if call.dtype and features.dtype != call.dtype:
            features = features.astype(call.dtype)
        call.results.append(result := untyped_fit(features, labels, **defaults | explicit))
        return result

    return fit_with_defaults  # type: ignore[return-value]
