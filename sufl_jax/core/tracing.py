"""Compilation that is invalidated when a user's function, or a value that it reads, changes.

JAX keys its caches on function identity. Here a user's function is retraced on each call, and the
compiled program is keyed on a hash of the resulting jaxpr and its constants.
"""

import hashlib
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from sufl_jax.core import jax_compat
from sufl_jax.core.interpreter import Usage, call_or_interpret
from sufl_jax.core.validation import is_on_device, is_tracing

OPAQUE = "opaque "  # prefix of the digest of a trace that contains a host callback
LIBRARY_PACKAGES = ("sufl_jax", "builtins", "jaxopt", "optax", "numpy")


class Specialized(NamedTuple):
    """A `jitted` function with its `static` arguments; `usage` allows it to be interpreted."""

    jitted: Any
    static: tuple[object, ...]
    usage: Usage | None

    def __call__(self, *arguments: PyTree) -> PyTree:
        if self.usage is None:
            return self.jitted(*self.static, *arguments)
        return call_or_interpret(self.jitted, self.usage, self.static, arguments)

    def eval_shape(self, *arguments: PyTree) -> PyTree:
        return self.jitted.eval_shape(*self.static, *arguments)


class Compiled[T]:
    """`jax.jit` for a `function` whose arguments may contain user code. Keywords are static.

    `options` are compiler options, which apply only outside an enclosing transformation. With a
    `usage`, a small call without user code is interpreted instead of compiled; see `interpreter`.
    """

    def __init__(
        self,
        function: Callable[..., T],
        options: dict[str, Any] | None = None,
        usage: Usage | None = None,
    ) -> None:
        def call_with_cache_key(
            digest: str, static: tuple[tuple[str, object], ...], *arguments: PyTree
        ) -> T:
            return function(*arguments, **dict(static))

        call_with_cache_key.__name__ = function.__name__
        self.function, self.nested = function, jax.jit(call_with_cache_key, static_argnums=(0, 1))
        self.jitted, self.usage = self.nested, usage
        if options:
            self.jitted = jax.jit(
                call_with_cache_key, static_argnums=(0, 1), compiler_options=options
            )
        wraps(function)(self)

    def __call__(self, *arguments: PyTree, **static: Any) -> T:
        return self.get_jitted_function(*arguments, **static)(*arguments)

    def get_jitted_function(
        self, *arguments: PyTree, usage: Usage | None = None, **static: Any
    ) -> Callable[..., T]:
        """Return the function compiled for `static` and the types and user code of `arguments`."""
        function, has_user_code = partial(self.function, **static), contains_user_code(arguments)
        if has_user_code and is_tracing():
            return function
        digest = hash_trace(function, *arguments) if has_user_code else ""
        jitted = self.nested if is_tracing() else self.jitted
        usage = None if has_user_code else usage or self.usage
        return cast(Any, Specialized(jitted, (digest, tuple(static.items())), usage))


compile_or_interpret = partial(Compiled, usage=Usage())  # for a function that a fit calls once


def compile_if_on_device[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function`, which accepts NumPy or traced arrays, to run where its first argument is.

    It is compiled if that argument is on the accelerator. Keywords are static.
    """
    compiled = Compiled(function)

    @wraps(function)
    def dispatch(data: PyTree, *arguments: PyTree, **static: object) -> T:
        needs_jit = is_on_device(data) and not is_tracing()
        return (compiled if needs_jit else function)(data, *arguments, **static)

    return dispatch


@compile_or_interpret
def call_compiled(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Compile or interpret `function(*arguments)`, where `function` is a pytree from `bind`."""
    return function(*arguments)


def contains_user_code(tree: PyTree) -> bool:
    """Return whether the structure of `tree` contains a function or class from user code."""

    def node_contains_user_code(node: PyTreeDef) -> bool:
        return is_user_code(node.node_data()) or any(map(node_contains_user_code, node.children()))

    return node_contains_user_code(jax.tree.structure(tree))


def is_user_code(value: object) -> bool:
    """Return whether `value` contains a closure or a callable from outside `LIBRARY_PACKAGES`."""
    if isinstance(value, tuple | list):
        return any(map(is_user_code, value))
    # A wrapper may have copied `__module__`, and a closure may capture any value.
    namespace = getattr(value, "__globals__", {"__name__": getattr(value, "__module__", None)})
    package = str(namespace.get("__name__")).split(".")[0]
    is_closure = getattr(value, "__closure__", None) is not None
    return callable(value) and (is_closure or package not in LIBRARY_PACKAGES)


def hash_trace(function: Callable[..., object], *arguments: PyTree) -> str:
    """Retrace `function(*arguments)` and return a digest of its jaxpr and constants."""
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*arguments)
    digest = hashlib.sha256((text := str(jaxpr)).encode())
    for constant in jax_compat.iterate_constants(jaxpr):
        digest.update(np.asarray(unwrap_key(constant)).tobytes())
    return OPAQUE * jax_compat.has_host_callback(text) + digest.hexdigest()


def unwrap_key[T](leaf: T) -> T | jax.Array:
    """Return the raw data of `leaf` if it is a PRNG key, otherwise `leaf` unchanged."""
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf  # type: ignore[arg-type]
