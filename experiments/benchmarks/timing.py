"""Timing helpers for the benchmarks."""

import os
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp

from experiments.common import write_results
from sufl_jax.core.products import matmul

JAX_SERIES = ".".join(jax.__version__.split(".")[:2])
PRODUCT_FLOPS = 2 * 2560**3


def make_reference_matmul():
    """Return a function that runs one large float32 matmul, to measure the machine's FLOP rate."""
    matrix = jnp.ones((2560, 2560))
    return partial(jax.jit(matmul), matrix, matrix)


def make_cache_environment(directory):
    """Return environment variables that cache compiled code in `directory`; "" disables it."""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": directory,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    # This process's import of `sufl_jax` set the timeout, which a user's shell does not have.
    return {n: v for n, v in os.environ.items() if n != "OPENBLAS_THREAD_TIMEOUT"} | cache


def time_call(function):
    start = time.perf_counter()
    value = jax.block_until_ready(function())
    return time.perf_counter() - start, value


def compare_timings(functions, rounds=5):
    """Return the median seconds of each function. Calls are interleaved to spread system noise."""
    first = {name: time_call(function)[0] for name, function in functions.items()}
    times = {name: [] for name in functions}
    on_cpu = jax.default_backend() == "cpu"
    for _ in range(rounds if on_cpu else 3 * rounds):
        for name, function in functions.items():
            time.sleep(0.2 * on_cpu)  # wait for the previous call's threads to stop spinning
            times[name].append(time_call(function)[0])
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {
        "seconds": round_values(medians),
        "first_call": round_values(first),
        "speedup": compute_speedups(medians),
    }


def compute_speedups(seconds):
    return {name: round(s / seconds["sufl"], 2) for name, s in seconds.items() if name != "sufl"}


def round_values(values):
    return {name: float(f"{value:.4g}") for name, value in values.items()}


def get_benchmark_path(directory, stage):
    return directory / f"benchmark-{stage}-{jax.default_backend()}-jax{JAX_SERIES}.json"


def write_benchmark(directory, stage, results):
    write_results(directory, get_benchmark_path(directory, stage).stem, results)
