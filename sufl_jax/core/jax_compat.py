"""All uses of private behavior of JAX, XLA or jaxopt. Each assumption has a test."""

import glob
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, take_current_trace
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

# Host threads process separate chunks, so splitting a tile across cores only adds cache misses.
SINGLE_CORE_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# LLVM's level 3 compiles about a quarter longer, and its kernels are no faster.
SINGLE_CORE_OPTIONS |= {"xla_backend_optimization_level": 2}
FAST_COMPILE_OPTIONS = {"xla_backend_optimization_level": 1}
# These parameters of primitives do not affect the values on one CPU.
NON_NUMERIC_PARAMETERS = {"sharding", "out_sharding", "precision", "weak_type"}
NON_NUMERIC_PARAMETERS |= {"indices_are_sorted", "unique_indices"}
DEFAULT_PARAMETERS = {
    "num_streams": 1,
    "update_consts": (),
    "mode": jax.lax.GatherScatterMode.FILL_OR_DROP,
}
CALL_PARAMETERS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr"}
CACHE_ENTRY_PATTERN = "*-cache"
CACHE_FAILURE = r"Error (?:reading|writing) persistent compilation cache entry for '(.+?)'"


def is_eager() -> bool:
    """Return whether no transformation such as `jit`, `vmap` or `grad` is tracing this call."""
    with take_current_trace() as trace:
        return type(trace).__name__ == "EvalTrace"


def has_host_callback(jaxpr_text: str) -> bool:
    """Return whether the printed jaxpr `jaxpr_text` contains a host callback primitive."""
    return "_callback[" in jaxpr_text


def iterate_constants(node: Any) -> Iterator[Any]:
    """Yield the literals and constants of the jaxpr `node` and of its nested jaxprs."""
    if isinstance(node, Literal):
        yield node.val
    elif isinstance(node, tuple | list):
        for child in node:
            yield from iterate_constants(child)
    elif hasattr(node, "eqns"):
        yield from getattr(node, "consts", ())
        operands = [[*equation.invars, *equation.params.values()] for equation in node.eqns]
        yield from iterate_constants([getattr(node, "jaxpr", node).outvars, operands])


def call_without_dead_code(function: Callable[..., PyTree], *arguments: Array) -> list[Array]:
    """Return the leaves of `function(*arguments)`, without the operations that they do not need."""
    closed = jax.make_jaxpr(function)(*arguments)
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    return jax.core.eval_jaxpr(jaxpr, closed.consts, *arguments)


def has_default_semantics() -> bool:
    """Return whether JAX's debugging checks are off, and it draws random bits as by default."""
    config: Any = jax.config
    is_debugging = config.jax_debug_nans or config.jax_debug_infs or config.jax_disable_jit
    return config.jax_threefry_partitionable and not is_debugging


def is_threefry_key(dtype: Any) -> bool:
    return dtype.name == "key<fry>"


def get_numeric_parameters(equation: JaxprEqn) -> dict[str, Any]:
    """Return the parameters of `equation` that affect its values and are not the default."""
    return {
        name: value
        for name, value in equation.params.items()
        if not (value is None or name in NON_NUMERIC_PARAMETERS)
        and not (name in DEFAULT_PARAMETERS and value == DEFAULT_PARAMETERS[name])
    }


def get_called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """Return the program that `equation` calls with its operands, or None if it is no call."""
    name = CALL_PARAMETERS.get(equation.primitive.name)
    return equation.params[name] if name else None


def locate_scan_carry(equation: JaxprEqn) -> tuple[int, int]:
    """Return the index of the first carried operand of the scan `equation`, and their count."""
    constants, carry, _ = equation.params["ft_in"].update(equation.invars).unpack()
    return len(constants), len(carry)


def parse_cache_failure(message: str) -> str | None:
    """Return a glob pattern for the cache entries named in the JAX warning `message`, or None."""
    match = re.match(CACHE_FAILURE, message)
    return match and f"{glob.escape(match[1])}-*"


def count_loopback_processes() -> int:
    """Return the number of `jax.distributed` processes if their coordinator is local, else 1."""
    from jax._src.distributed import global_state

    is_local = re.match(r"localhost:|127\.|\[::1?\]", global_state.coordinator_address or "")
    return global_state.num_processes if is_local else 1


@cache
def _import_jaxopt() -> Any:
    """Import jaxopt on first use, since its import of `scipy.optimize` is slow."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # jaxopt is no longer maintained
        import jaxopt
    return jaxopt


def build_lbfgs(value_and_grad: Any, **options: Any) -> Any:
    """Return a `jaxopt.LBFGS` with `options` whose line search compiles `value_and_grad` once."""
    solver = _import_jaxopt().LBFGS(value_and_grad, value_and_grad=True, **options)
    solver.run_ls = partial(_run_line_search, solver.linesearch_solver)
    return solver


def _run_line_search(search: Any, stepsize: Array, params: PyTree, **arguments: PyTree) -> PyTree:
    return jax.lax.while_loop(
        lambda trial: ~(trial[1].done | trial[1].failed),
        lambda trial: tuple(search.update(*trial, params, **arguments)),
        (stepsize, search.init_state(stepsize, params, **arguments)),
    )
