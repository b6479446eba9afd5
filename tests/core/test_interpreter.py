"""The NumPy interpreter, with XLA as the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

import sufl_jax as sufl
from sufl_jax.core import interpreter, numpy_rules
from sufl_jax.core.interpreter import Usage
from sufl_jax.core.tracing import Compiled, compile_or_interpret, unwrap_key
from sufl_jax.preprocessing.normalization import normalize_rows
from sufl_jax.runtime import streaming

pytestmark = [
    pytest.mark.usefixtures("cpu_profile"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU interprets"),
]
RNG = np.random.default_rng(0)
FLOATS = RNG.normal(size=(2, 3, 4, 5)).astype(np.float32)
SPECIAL = np.float32([0, -0.0, 1, -2.5, np.inf, -np.inf, np.nan])
INTEGERS = np.int32([-7, -6, -1, 0, 1, 5, 9])
KEYS = jax.random.split(jax.random.key(3), (2, 3))


def apply_arithmetic(x, y):
    compared = x == y, x != y, x < y, x <= y, x > y, x >= y
    return x + y, x - y, x * y, lax.max(x, y), lax.min(x, y), -x, abs(x), lax.sign(x), *compared


def apply_float_functions(x, y):
    roots = lax.sqrt(x), lax.rsqrt(x), abs(x) ** 0.3
    return x / y, x**3, x**-2, lax.square(x), lax.is_finite(x), *roots


def apply_integer_functions(x, y):
    bitwise = x & y, x | y, ~x, lax.shift_right_logical(x, jnp.full_like(x, 3))
    selected = lax.select_n(abs(x) % 3, x, y, -y), jnp.where(x > 0, x, y)
    return lax.div(x, y), lax.rem(x, y), x // y, x.astype(np.float32), *bitwise, *selected


def reduce_axes(x, _):
    extremes = x.max(1), x.min((0, 2)), x.argmax(1), (x > -1).all(0), (x > 1).any()
    return x.sum(), x.sum((0, 1)), (x > 0).sum(2), *extremes


def change_shapes(x, y):
    joined = jnp.concatenate([x, y], 1), jnp.stack([x, y], 2), jnp.tile(x, (2, 1, 2))
    sliced = x[1:, ::2, 1], x[::-1], jnp.unstack(x, axis=1), jnp.unstack(x[0, 0])
    padded = [lax.pad(x[0], 2.0, [each, (0, 1, 0)]) for each in ((1, 2, 0), (-1, 0, 0), (0, 0, 1))]
    barrier = lax.optimization_barrier((lax.stop_gradient(x), y.copy()))
    others = x.transpose(2, 0, 1).reshape(10, 6), x[:, :1] + y, lax.broadcasted_iota(int, (2, 3), 1)
    return joined, sliced, padded, barrier, others, x.view(np.int32), x.view(np.uint8)


def multiply_tensors(x, y):
    patterns = "abc,abd->acd", "abc,dbc->da", "abc,abc->b", "abc,def->fa"
    bytes_ = (40 * x[0]).astype(np.int8)
    widened = jnp.matmul(bytes_, bytes_.T, preferred_element_type=np.int32)
    gradient = jax.grad(lambda x: jnp.sum(x * x * y))(x)
    return [jnp.einsum(pattern, x, y) for pattern in patterns], widened, gradient


def index_dynamically(x, index):
    window = lax.dynamic_slice(x, (index, 1, index), (2, 2, 3))
    updates = x.at[index].set(x[0] + 1), x.at[:, index].set(2.0), x.at[index].add(1.0)
    return window, lax.dynamic_update_slice(x, -window, (1, index, index)), x[index], updates


def run_loops(x, y):
    def accumulate(total, row):
        return total * y[0] + row, total.sum()

    scans = [lax.scan(accumulate, y[1], x, reverse=reverse) for reverse in (False, True)]
    halved = lax.while_loop(lambda a: abs(a).max() > abs(y).min(), lambda a: a * y.max() / 9, x)
    branches = [lax.cond(sign * x.sum() > 0, lambda: x, lambda: y) for sign in (1, -1)]
    return scans, halved, branches, jax.checkpoint(jax.nn.relu)(x)


def draw_numbers(keys, index):
    def draw_from_key(key):
        bits = [jax.random.bits(key, (3, 2), dtype) for dtype in (np.uint8, np.uint32)]
        derived = jax.random.split(key, 3), jax.random.fold_in(key, index)
        return bits, derived, jax.random.randint(key, (7,), 0, 1000), jax.random.normal(key, (99,))

    return draw_from_key(keys[1, 2]), jax.vmap(jax.vmap(draw_from_key))(keys)


CASES = [
    (apply_arithmetic, SPECIAL[:, None], SPECIAL[None]),
    (apply_arithmetic, INTEGERS[:, None], INTEGERS[None]),
    (apply_float_functions, SPECIAL[:, None], SPECIAL[None]),
    (apply_integer_functions, INTEGERS, np.int32([2, -3, 4, 7, -1, -5, 2])),
    *(
        (function, *FLOATS)
        for function in (reduce_axes, change_shapes, multiply_tensors, run_loops)
    ),
    *((index_dynamically, FLOATS[0], np.int32(index)) for index in (-9, -1, 1, 7)),
    (draw_numbers, KEYS, np.int32(5)),
]


@pytest.fixture
def compiled_names():
    """Return a list that receives the name of each program that XLA compiles."""
    names = []

    def record_event(event, duration, fun_name=None, **_):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize(("function", "first", "second"), CASES)
def test_numpy_matches_xla(function, first, second, compiled_names, monkeypatch):
    monkeypatch.setattr(interpreter, "COMPILE_OPERATION", 1.0)
    jitted = jax.jit(function)
    actual = interpreter.call_or_interpret(jitted, Usage(1, 1), (), (first, second))
    assert f"jit({function.__name__})" not in compiled_names
    expected = jitted(first, second)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for value, reference in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert isinstance(value, jax.Array) and value.dtype == reference.dtype
        tolerance = 3e-6 if jnp.issubdtype(value.dtype, jnp.floating) else 0
        value, reference = (np.asarray(unwrap_key(each), float) for each in (value, reference))
        np.testing.assert_allclose(value, reference, tolerance, tolerance, strict=True)


def test_the_cases_use_every_rule():
    def list_rules(jaxpr):
        for equation in jaxpr.eqns:
            yield interpreter._bind_rule(equation) and equation.primitive.name
            for inner in jaxprs_in_params(equation.params):
                yield from list_rules(inner)

    used = {name for f, *arguments in CASES for name in list_rules(jax.make_jaxpr(f)(*arguments))}
    assert used - {None} == set(numpy_rules.RULES)


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("is_partitionable", [True, False])
@pytest.mark.parametrize("x64", [False, True])
def test_random_numbers_are_exactly_those_of_jax(implementation, is_partitionable, x64):
    def draw_values(key):
        return jax.random.normal(key, (1000,), np.float32), jax.random.bits(key, (5,))

    with jax.threefry_partitionable(is_partitionable), jax.enable_x64(x64):
        key = jax.random.key(1, impl=implementation)
        pairs = zip(compile_or_interpret(draw_values)(key), draw_values(key), strict=True)
        assert all(np.array_equal(*pair) for pair in pairs)


def test_only_a_small_program_is_interpreted(compiled_names):
    def scale_rows(rows):
        return rows / (1 + abs(rows).sum(axis=1, keepdims=True))

    function = Compiled(scale_rows, usage=Usage(100))
    for row_count, expected in [(10, []), (100_000, ["jit(scale_rows)"])]:
        assert np.allclose(function(np.ones((row_count, 9), np.float32)), 0.1)
        assert compiled_names == expected


def test_a_result_does_not_alias_an_argument():
    values = np.zeros(64, np.float32)
    result = compile_or_interpret(lambda x: x[None])(values)
    values[:] = 1
    assert not np.asarray(result).any()


def test_effects_and_debugging_checks_still_apply():
    calls = []
    compile_or_interpret(lambda x: jax.debug.callback(calls.append, x))(2.0)
    jax.effects_barrier()
    assert calls == [2.0]
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        compile_or_interpret(lambda x: x / x)(jnp.zeros(()))


def test_interpreted_steps_follow_the_compiled_ones(key, rng, compiled_names, monkeypatch):
    patches = rng.laplace(size=(300, 7))
    interpreted = sufl.learn_filters(key, patches, 9, max_steps=8)
    assert "jit(advance_loop)" not in compiled_names
    monkeypatch.setattr(interpreter, "_select_function", lambda jaxpr, usage: None)
    compiled = sufl.learn_filters(key, patches, 9, max_steps=8)
    assert "jit(advance_loop)" in compiled_names
    np.testing.assert_allclose(interpreted.history, compiled.history, rtol=1e-4)


@pytest.mark.usefixtures("cpu_profile")
def test_a_map_over_many_rows_is_compiled(rng, compiled_names):
    rows = rng.normal(size=(streaming.MAX_INTERPRETED_ROWS + 1, 13)).astype("f")
    scaling = sufl.bind(normalize_rows)
    few = streaming.score_rows(scaling, rows[:-1], 256)
    assert "jit(_map_chunk)" not in compiled_names
    many = streaming.score_rows(scaling, rows, 256)
    assert compiled_names.count("jit(_map_chunk)") == 1
    np.testing.assert_allclose(np.asarray(many)[:-1], few, atol=1e-6)


def test_a_small_table_compiles_almost_nothing(key, rng, compiled_names):
    x = rng.normal(size=(203, 11))
    model = sufl.fit_model(key, x, x[:, 0] > 0)
    assert np.mean(model.answers(x).labels == (x[:, 0] > 0)) > 0.95
    assert len(compiled_names) <= 4, compiled_names
