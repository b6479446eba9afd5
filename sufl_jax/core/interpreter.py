"""Evaluation of a traced program with NumPy, where that takes less time than compiling it.

On a CPU, XLA takes about 5 ms to compile an operation that NumPy applies to a small array in
microseconds. The choice depends only on the program and its shapes, never on a clock or on earlier
calls, so repeating a call repeats its result exactly.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import PyTree

from sufl_jax.core import jax_compat
from sufl_jax.core.devices import is_single_cpu_process
from sufl_jax.core.numpy_rules import (
    CONDITIONS,
    KEY_DTYPE,
    RULES,
    VIEW_RULES,
    unwrap_keys,
    wrap_keys,
)

# The cost model, in seconds. Only the ratios matter.
COMPILE_PROGRAM, COMPILE_OPERATION = 0.03, 0.005
NUMPY_OPERATION, NUMPY_ELEMENT, XLA_CALL = 2.5e-6, 7e-10, 1e-4
OPERATIONS_PER_DRAW = 20  # a random primitive compiles as slowly as this many others

Function = Callable[..., Sequence[np.ndarray]]


class Usage(NamedTuple):
    """The expected `call_count` of a program, and `trip_count` of each of its while loops."""

    call_count: float = 2
    trip_count: float = 100


class Plan(NamedTuple):
    """A `function` of NumPy arrays, and the estimated `seconds` of all its expected calls."""

    function: Function
    seconds: float


def call_or_interpret(jitted: Any, usage: Usage, static: tuple, arguments: PyTree) -> PyTree:
    """Return `jitted(*static, *arguments)`, computed by NumPy if that is faster for `usage`."""
    if not (
        is_single_cpu_process() and jax_compat.is_eager() and jax_compat.has_default_semantics()
    ):
        return jitted(*static, *arguments)
    traced = jitted.trace(*static, *arguments)
    if (function := _select_function(traced.jaxpr, usage)) is None:
        return jitted(*static, *arguments)
    with np.errstate(all="ignore"):  # XLA returns NaN and infinity silently
        leaves = jax.tree.leaves(arguments)
        outputs = function(*map(_to_numpy, leaves, traced.jaxpr.in_avals, strict=True))
    return jax.tree.unflatten(traced.out_tree, _to_jax(outputs, traced.jaxpr.out_avals))


@functools.lru_cache(512)
def _select_function(jaxpr: Jaxpr, usage: Usage) -> Function | None:
    """Return the NumPy function of `jaxpr`, or None unless it saves half of the compile time."""
    if jaxpr.effects:
        return None
    plan = plan_program(jaxpr, usage)
    return plan.function if 2 * plan.seconds < _estimate_compile_seconds(jaxpr) else None


def _estimate_compile_seconds(*jaxprs: Jaxpr) -> float:
    def count_operations(jaxpr: Jaxpr) -> int:
        nested = (inner for each in jaxpr.eqns for inner in jaxprs_in_params(each.params))
        draw_count = sum(each.primitive.name.startswith("random_") for each in jaxpr.eqns)
        return (
            len(jaxpr.eqns) + OPERATIONS_PER_DRAW * draw_count + sum(map(count_operations, nested))
        )

    return COMPILE_PROGRAM + COMPILE_OPERATION * sum(map(count_operations, jaxprs))


def _is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _to_numpy(value: Any, aval: Any) -> np.ndarray:
    if _is_key(aval):
        return wrap_keys(np.asarray(jax.random.key_data(value)))
    return np.asarray(value, aval.dtype)


def _to_jax(values: Sequence[np.ndarray], avals: Sequence[Any]) -> list[jax.Array]:
    # Each value is copied, since it may be a view of the caller's argument.
    copies = [unwrap_keys(v) if v.dtype == KEY_DTYPE else np.array(v, order="C") for v in values]
    return [
        jax.random.wrap_key_data(array, dtype=aval.dtype) if _is_key(aval) else array
        for array, aval in zip(jax.device_put(copies), avals, strict=True)
    ]


def plan_program(jaxpr: Jaxpr, usage: Usage) -> Plan:
    """Return the `Plan` of `jaxpr`, which omits unused operations and frees unused arrays."""
    live = {each for each in jaxpr.outvars if not isinstance(each, Literal)}
    slots: dict[Any, int] = {}
    initial: list[Any] = []

    def get_slot(variable: Any) -> int:
        is_literal = isinstance(variable, Literal)
        if is_literal or variable not in slots:
            initial.append(_to_numpy(variable.val, variable.aval) if is_literal else None)
        return len(initial) - 1 if is_literal else slots.setdefault(variable, len(initial) - 1)

    steps: list[tuple[Any, ...]] = []  # a function, and its input, output and then unused slots
    seconds = 0.0
    for equation in reversed(jaxpr.eqns):
        if live.intersection(equation.outvars):
            last_used = {each for each in equation.invars if not isinstance(each, Literal)} - live
            live |= last_used
            plan = _plan_operation(equation, usage)
            variables = equation.invars, equation.outvars, last_used
            steps.append((plan.function, *([*map(get_slot, each)] for each in variables)))
            seconds += plan.seconds
    for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        initial[get_slot(variable)] = _to_numpy(constant, variable.aval)
    parameters, results = [*map(get_slot, jaxpr.invars)], [*map(get_slot, jaxpr.outvars)]

    def run_steps(*arguments: np.ndarray) -> list[np.ndarray]:
        values = initial.copy()
        for slot, value in zip(parameters, arguments, strict=True):
            values[slot] = value
        for function, inputs, outputs, unused in reversed(steps):
            for slot, value in zip(outputs, function(*[values[i] for i in inputs]), strict=True):
                values[slot] = value
            for slot in unused:
                values[slot] = None
        return [values[slot] for slot in results]

    return Plan(run_steps, seconds)


def _plan_operation(equation: JaxprEqn, usage: Usage) -> Plan:
    """Return the NumPy plan of `equation` or, if that is missing or slower, a call of XLA."""
    name = equation.primitive.name
    avals: list[Any] = [each.aval for each in (*equation.invars, *equation.outvars)]
    if any(_is_key(each) and not jax_compat.is_threefry_key(each.dtype) for each in avals):
        return Plan(equation.primitive.bind, math.inf)
    if name in CONTROL_FLOW:
        return CONTROL_FLOW[name](equation, usage)
    sizes = [each.size for each in avals]
    if rule := _bind_rule(equation):
        size = 0 if name in VIEW_RULES else max(sizes)
        return Plan(rule, usage.call_count * (NUMPY_OPERATION + NUMPY_ELEMENT * size))
    body = jax_compat.get_called_jaxpr(equation)
    if body and name != "jit":  # JAX would compile each operation of `body` separately
        return plan_program(body, usage)
    parameters = equation.primitive.get_bind_params(equation.params)

    def call_xla(*arguments: np.ndarray) -> list[np.ndarray]:
        result = equation.primitive.bind(*arguments, **parameters)
        return [np.asarray(each) for each in jax.tree.leaves(result)]

    seconds = _estimate_compile_seconds(*jaxprs_in_params(equation.params))
    seconds += usage.call_count * (XLA_CALL + NUMPY_ELEMENT * sum(sizes[len(equation.invars) :]))
    plans = [Plan(call_xla, math.inf if any(map(_is_key, avals)) else seconds)]
    if body:
        plans.append(plan_program(body, usage))
    return min(plans, key=lambda plan: plan.seconds)


def _bind_rule(equation: JaxprEqn) -> Function | None:
    """Return the rule for `equation`, or None if there is none that supports its parameters."""
    rule = RULES.get(equation.primitive.name)
    parameters = jax_compat.get_numeric_parameters(equation)
    if rule is None or not parameters.keys() <= _get_parameter_names(rule):
        return None
    if (is_supported := CONDITIONS.get(equation.primitive.name)) and not is_supported(
        *(each.aval for each in equation.invars), **parameters
    ):
        return None
    if equation.primitive.multiple_results:
        return functools.partial(rule, **parameters)
    return lambda *arguments: (rule(*arguments, **parameters),)


@functools.cache
def _get_parameter_names(rule: Callable[..., Any]) -> set[str]:
    return set(inspect.getfullargspec(rule).kwonlyargs)


def _plan_cond(equation: JaxprEqn, usage: Usage) -> Plan:
    branches = [plan_program(branch, usage) for branch in equation.params["branches"]]
    seconds = sum(branch.seconds for branch in branches)
    return Plan(lambda index, *arguments: branches[index].function(*arguments), seconds)


def _plan_while(equation: JaxprEqn, usage: Usage) -> Plan:
    usage = usage._replace(call_count=usage.call_count * usage.trip_count)
    test, body = (plan_program(equation.params[n], usage) for n in ("cond_jaxpr", "body_jaxpr"))
    middle = equation.params["cond_nconsts"]
    end = middle + equation.params["body_nconsts"]

    def run_loop(*arguments: np.ndarray) -> Sequence[np.ndarray]:
        carry: Sequence[np.ndarray] = arguments[end:]
        while test.function(*arguments[:middle], *carry)[0]:
            carry = body.function(*arguments[middle:end], *carry)
        return carry

    is_batched = equation.params["cond_jaxpr"].out_avals[0].shape != ()
    return Plan(run_loop, math.inf if is_batched else test.seconds + body.seconds)


def _plan_scan(equation: JaxprEqn, usage: Usage) -> Plan:
    length, direction = equation.params["length"], -1 if equation.params["reverse"] else 1
    body_usage = usage._replace(call_count=usage.call_count * length)
    body = plan_program(equation.params["jaxpr"], body_usage)
    start, count = jax_compat.locate_scan_carry(equation)

    def run_loop(*arguments: np.ndarray) -> Sequence[np.ndarray]:
        carry: Sequence[np.ndarray] = arguments[start : start + count]
        rows = []
        for index in range(length)[::direction]:
            slices = [array[index, ...] for array in arguments[start + count :]]
            outputs = body.function(*arguments[:start], *carry, *slices)
            carry = outputs[:count]
            rows.append(outputs[count:])
        return [*carry, *map(np.stack, zip(*rows[::direction], strict=True))]

    return Plan(run_loop, body.seconds if length else math.inf)


CONTROL_FLOW = {"cond": _plan_cond, "while": _plan_while, "scan": _plan_scan}
