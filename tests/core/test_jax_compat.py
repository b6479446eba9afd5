"""One test for each assumption about private behavior of JAX, XLA and jaxopt."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sufl_jax.core import jax_compat


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_only_code_outside_transformations_is_eager(transform):
    states = []
    transform(lambda x: states.append(jax_compat.is_eager()) or x.sum())(jnp.ones(2))
    assert (states, jax_compat.is_eager()) == ([False], True)


def test_a_host_callback_shows_in_the_printed_jaxpr():
    functions = jnp.sin, lambda x: jax.pure_callback(np.sin, x, x)
    texts = [str(jax.make_jaxpr(function)(jnp.ones(2))) for function in functions]
    assert list(map(jax_compat.has_host_callback, texts)) == [False, True]


def test_constants_of_nested_jaxprs_are_found():
    table = np.array([3.5, 4.5], "f")
    jaxpr = jax.make_jaxpr(
        jax.jit(lambda x: jax.lax.cond(x > 0, lambda: table, lambda: -table)[0] * 7.25)
    )
    values = np.concatenate([np.ravel(c) for c in jax_compat.iterate_constants(jaxpr(1.0))])
    assert {3.5, 4.5, 7.25} <= set(values.tolist())


@pytest.mark.skipif(jax.default_backend() != "cpu" or os.cpu_count() < 2, reason="needs CPU cores")
def test_the_single_core_options_disable_loop_partitioning():
    if jax.default_backend() != "cpu":
        pytest.skip("the options concern XLA's CPU compiler")
    lowered = jax.jit(lambda x: jnp.tanh(x) * jnp.exp(x)).lower(jnp.ones((2048, 2048)))
    texts = [lowered.compile(options).as_text() for options in ({}, jax_compat.SINGLE_CORE_OPTIONS)]
    assert ['outer_dimension_partitions":["' in text for text in texts] == [True, False]


def test_the_fast_compile_options_exist():
    assert jax.jit(jnp.negative, compiler_options=jax_compat.FAST_COMPILE_OPTIONS)(1.0) == -1
    with pytest.raises(Exception, match="xla_no_such_option"):
        jax.jit(jnp.negative, compiler_options={"xla_no_such_option": 1})(1.0)


def test_cache_entries_and_their_warnings_have_the_expected_names(tmp_path):
    script = "import jax; jax.jit(jax.numpy.negative)(1.0)"
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    (entry,) = tmp_path.glob(jax_compat.CACHE_ENTRY_PATTERN)
    entry.write_bytes(b"corrupt")
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    pattern = jax_compat.parse_cache_failure(result.stderr.partition("UserWarning: ")[2])
    assert list(tmp_path.glob(pattern)) == [entry]


def test_the_distributed_state_shows_a_single_process():
    assert jax_compat.count_loopback_processes() == 1


def test_the_replaced_line_search_takes_jaxopts_steps():
    objective, start = jax.value_and_grad(lambda x: jnp.sum((x - 3) ** 4)), jnp.array([0.0, 1.0])
    patched = jax_compat.build_lbfgs(objective)
    original, calls, run_line_search = (
        type(patched)(objective, value_and_grad=True),
        [],
        patched.run_ls,
    )
    patched.run_ls = lambda *args, **kwargs: calls.append(1) or run_line_search(*args, **kwargs)
    steps = [
        solver.update(start, solver.init_state(start)).params for solver in (patched, original)
    ]
    assert calls
    assert np.allclose(*steps)
