"""Callables as pytrees, so that their numeric options are traced instead of constant."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import numpy as np

from sufl_jax.core.progress import set_context
from sufl_jax.core.spelling import format_suggestion

STATIC = {"static": True}  # marks a dataclass field as part of the pytree's structure


class _Unset:
    def __repr__(self) -> str:
        return "UNSET"


UNSET: Any = _Unset()  # the default of an option that is declared for editors, and only forwarded
_outer_options: ContextVar[tuple[str, ...]] = ContextVar("outer_options", default=())


class OptionError(ValueError):
    """An unknown option or component name, which is an error regardless of the data."""


class _Structure(tuple[Any, ...]):
    """Pytree metadata whose `==` supports user objects that contain arrays."""

    def __eq__(self, other: object) -> bool:
        try:
            return tuple.__eq__(self, other) is True
        except ValueError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(getattr(self[0], "__qualname__", None))


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Bound:
    """A function with static (`fixed`) and `traced` keyword options; see `bind`."""

    function: Callable[..., Any]
    fixed: tuple[tuple[str, Any], ...]
    traced: dict[str, Any] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.fixed) | self.traced

    def tree_flatten(self) -> tuple[list[dict[str, Any]], _Structure]:
        return [self.traced], _Structure((self.function, self.fixed))

    @classmethod
    def tree_unflatten(cls, structure: _Structure, traced: list[dict[str, Any]]) -> Bound:
        return cls(structure[0], structure[1], traced[0])

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **(self.options | options))


def bind(function: Callable[..., Any], /, **options: Any) -> Any:
    """Return `function` with keyword `options` bound, like `functools.partial` but as a pytree.

    Floats and arrays are leaves, so a sweep over their values compiles once. Integers, strings and
    functions are static.

    >>> scale = bind(lambda x, *, by: x * by, by=2.0)
    >>> scale(3.0), jax.tree.leaves(scale)
    (6.0, [2.0])
    """
    if isinstance(function, Bound):
        return bind(function.function, **(function.options | options))
    if isinstance(function, functools.partial) and not function.args:
        is_library_function = getattr(function.func, "__module__", "").startswith("sufl_jax.")
        # A user's function under functools.partial may branch on its floats: keep them static.
        if is_library_function or isinstance(function, jax.tree_util.Partial):
            return bind(function.func, **(function.keywords | options))
    if not options and not jax.tree_util.all_leaves([function]):
        return function

    fixed, traced = {}, {}
    for name, value in options.items():
        if isinstance(value, int | np.integer) and isinstance(get_default(function, name), float):
            value = float(value)
        elif isinstance(value, functools.partial):
            value = bind(value)
        has_numbers = any(
            isinstance(leaf, float | np.floating | np.ndarray | jax.Array)
            for leaf in jax.tree.leaves(value)
        )
        if has_numbers or isinstance(value, Bound):
            traced[name] = value
        else:
            fixed[name] = value
    return Bound(function, tuple(sorted(fixed.items())), traced)


def convert_to_pytree(value: Any) -> Any:
    """Return `bind(value)` if `value` is a callable pytree leaf, otherwise `value` unchanged."""
    return bind(value) if callable(value) and jax.tree_util.all_leaves([value]) else value


def unwrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` without its bound options."""
    return function.function if isinstance(function, Bound) else function


def get_default(function: Callable[..., Any], name: str) -> Any:
    """Return the bound or default value of the parameter `name` of `function`, or None."""
    if isinstance(function, Bound) and name in function.options:
        return function.options[name]
    parameter = get_parameters(unwrap_function(function)).get(name)
    return None if parameter is None or parameter.default is parameter.empty else parameter.default


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    """Return whether `function` declares the parameter `name`, and its default is not UNSET."""
    parameter = get_parameters(unwrap_partials(function)).get(name)
    return parameter is not None and parameter.default is not UNSET


def unwrap_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` without any layers of `bind` and `functools.partial`."""
    while isinstance(function, Bound | functools.partial):
        function = function.function if isinstance(function, Bound) else function.func
    return function


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`, without raising for unresolvable annotations."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def accepts_option(function: Callable[..., Any], name: str) -> bool:
    """Return whether `function` declares the parameter `name` or accepts `**kwargs`."""
    parameters = get_parameters(unwrap_partials(function))
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def check_options(function: Callable[..., Any], names: Iterable[str], owner: str) -> None:
    """Raise OptionError if `function`, described as `owner`, does not accept all `names`."""
    if unknown := [name for name in names if not accepts_option(function, name)]:
        hint = format_suggestion(unknown, [*list_options(function), *_outer_options.get()])
        raise OptionError(f"{owner} has no option {', '.join(unknown)}{hint}")


def list_options(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters of `function` that are keyword-only or have a default."""
    parameters = get_parameters(unwrap_partials(function)).values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY or p.default is not p.empty]


def suggest_options(names: Iterable[str]) -> AbstractContextManager[None]:
    """Return a context in which `check_options` also suggests `names`, which a caller accepts."""
    return set_context(_outer_options, (*_outer_options.get(), *names))


def forwards_options[F: Callable[..., Any]](function: F) -> F:
    """Decorate `function`, which forwards unknown options, so that errors suggest its own too."""
    names = functools.cache(lambda: list_options(function))

    @functools.wraps(function)
    def call_function(*arguments: Any, **options: Any) -> Any:
        with suggest_options(names()):
            return function(*arguments, **options)

    return cast(F, call_function)


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the `options` whose value is not `UNSET`."""
    return {name: value for name, value in options.items() if value is not UNSET}
