"""Verify a GPU in ten minutes: run the tests, time complete runs, and compare with PyTorch.

This needs the extras ``cuda``, ``test`` and ``peers``, but no data and no network. With --offline,
it needs no GPU: it compiles for an H100 and reports estimates.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from experiments.benchmarks.timing import JAX_SERIES, make_cache_environment, write_benchmark
from experiments.common import build_parser, generate_images, log_message, write_results

# The flags of each run, and its target in seconds on an H100 with a warm compilation cache.
RUNS = {
    "K=800": (["--filters", 800], 8),
    "fast": (["--recipe", "fast"], 5),
    "best with the kernel": (["--recipe", "best", "--classifier", "kernel"], 60),
}
SMALLER = ["--filters", 8, "--steps", 2, "--patches", 2000]
MIN_SPEEDUP = 2  # over the fastest variant of compiled PyTorch
MAX_ERROR = 1e-3  # relative to float64
ERROR_NAMES = {"objective": "gradient_error", "extraction": "largest_relative_error"}
INTERRUPT_SECONDS = 15  # between the interrupt of a step and its kill
UNTIMED_FRACTION = 0.55  # of the time limit, for the tests and to fill the compilation cache


def detect_backend():
    """Query JAX's backend in a subprocess, since JAX would preallocate most of the GPU memory."""
    code = "import jax; print(jax.default_backend())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def run_module(deadline, cache, *arguments):
    """Run `python -m` with `arguments`; return its seconds, or None if it fails or times out."""
    environment = make_cache_environment(cache) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    start = time.monotonic()
    child = psutil.Popen([sys.executable, "-m", *map(str, arguments)], env=environment)
    try:
        status = child.wait(max(0, deadline - start))
    except psutil.TimeoutExpired:
        log_message(f"timeout: {arguments}")
        processes = [child, *child.children(recursive=True)]
        child.send_signal(signal.SIGINT)  # pytest then reports its failures so far
        for process in psutil.wait_procs(processes, INTERRUPT_SECONDS)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return None
    return None if status else round(time.monotonic() - start, 1)


def check_benchmark(path, error_name):
    """Return whether the benchmark at `path` shows `MIN_SPEEDUP` over PyTorch and `MAX_ERROR`."""
    *_, result = json.loads(path.read_bytes())["results"].values()
    speedups = [speedup for name, speedup in result["speedup"].items() if name.startswith("torch")]
    return min(speedups) >= MIN_SPEEDUP and result[error_name] <= MAX_ERROR


def verify_device(args, backend, directory):
    """Return whether each check passed, and the seconds of the complete runs."""
    start, has_targets = time.monotonic(), backend != "cpu" and not args.small
    untimed_deadline, deadline = (start + 60 * args.minutes * f for f in (UNTIMED_FRACTION, 1))
    data, path, cache = (
        generate_images(600 if args.small else 60_000),
        directory / "data.npz",
        str(directory),
    )
    np.savez(path, **dict(zip(data._fields[:4], data, strict=False)))
    runs = {name: ["sufl_jax", "run", path, *flags] for name, (flags, _) in RUNS.items()}
    tests = ["--numprocesses", max(1, os.process_cpu_count() - len(runs)), "-m", ""]
    if args.small:
        runs, tests = {"K=800": runs["K=800"] + SMALLER}, ["tests/core/test_products.py"]
    untimed = {"tests": ["pytest", "--quiet", *tests]} | runs
    with ThreadPoolExecutor(len(untimed)) as pool:
        seconds = pool.map(
            lambda call: run_module(untimed_deadline, cache, *call), untimed.values()
        )
        passed = {name: each is not None for name, each in zip(untimed, seconds, strict=True)}

    warm = {name: run_module(deadline, cache, *call) for name, call in runs.items()}
    for name, seconds in warm.items():
        passed[name] &= seconds is not None and (not has_targets or seconds < RUNS[name][1])
    options = ["--generated", "--results", args.results, "--small" if args.small else "--main-size"]
    for name in "objective", "extraction", "kernels":  # the kernels are last, since one may hang
        module = f"experiments.benchmarks.{name}"
        passed[name] = run_module(deadline, cache, module, *options) is not None
        if passed[name] and has_targets and name in ERROR_NAMES:
            result_path = args.results / f"benchmark-{name}-{backend}-jax{JAX_SERIES}.json"
            passed[name] = check_benchmark(result_path, ERROR_NAMES[name])
    return {
        "passed": passed,
        "warm_seconds": warm,
        "total_seconds": round(time.monotonic() - start),
    }


def report_offline(args):
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # which would look for a driver
    from experiments.benchmarks import offline

    results = offline.estimate_programs(args.small)
    write_results(args.results, f"benchmark-offline-h100-jax{JAX_SERIES}", results, show=False)
    print(offline.format_estimates(results))
    if missed := offline.list_missed_targets(results):
        sys.exit(f"too much memory traffic, or too few products on tensor cores, in {missed}")


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--offline", action="store_true", help="compile for an H100 and estimate")
    parser.add_argument("--allow-cpu", action="store_true", help="run without an accelerator")
    parser.add_argument("--small", action="store_true", help="small sizes, as a smoke test")
    parser.add_argument("--minutes", type=float, default=9.5, help="steps beyond this time fail")
    args = parser.parse_args()
    if args.offline:
        report_offline(args)
        sys.exit()
    if (backend := detect_backend()) == "cpu" and not args.allow_cpu:
        sys.exit("JAX sees only the CPU. Install the extra cuda, or pass --offline or --allow-cpu")
    with tempfile.TemporaryDirectory() as directory:
        results = verify_device(args, backend, Path(directory))
    write_benchmark(args.results, "accelerator", results)
    sys.exit(not all(results["passed"].values()))
