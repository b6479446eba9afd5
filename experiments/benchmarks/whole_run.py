"""Time ``sufl run`` against a NumPy, SciPy and LinearSVC script, each in a new process."""

import json
import os
import subprocess
import sys
import tempfile
import time

from experiments.benchmarks.timing import make_cache_environment, write_benchmark
from experiments.common import build_parser


def measure_process(*arguments, cache="", checkout=None):
    """Run `python -m` with `arguments`; return its seconds, peak memory and test accuracy."""
    start, command = time.perf_counter(), [sys.executable, "-m", *map(str, arguments)]
    child = subprocess.Popen(
        command, stdout=subprocess.PIPE, env=make_cache_environment(cache), cwd=checkout
    )
    output = json.loads(child.stdout.read())
    usage = os.wait4(child.pid, 0)[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    accuracy = output["test_accuracy"] if isinstance(output, dict) else output
    seconds = round(time.perf_counter() - start, 1)
    return {"seconds": seconds, "peak_gb": round(peak / 1e9, 2), "test_accuracy": accuracy}


def measure_run(data, data_dir, *options, **process_options):
    source = [data, *(["--data-dir", data_dir] if data_dir else [])]
    return measure_process("sufl_jax", "run", *source, "--json", *options, **process_options)


def measure_cold_and_warm(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        return {state: measure_run(*arguments, cache=cache) for state in ("first", "warm")}


def compare_pipelines(data, data_dir):
    result = measure_run(data, data_dir, "--patch-size", 6, "-C", 0.002)
    baseline = measure_process(
        "experiments.benchmarks.baseline", data, data_dir or "", 100, 200, 0.002
    )
    return {
        "sufl": result,
        "numpy": baseline,
        "speedup": round(baseline["seconds"] / result["seconds"], 2),
    }


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    results = {
        "digits, defaults": measure_cold_and_warm("digits", None, "--recipe", "paper"),
        "cifar10, K=100, C=0.002": compare_pipelines("cifar10", args.data_dir),
        "cifar10, K=800": measure_run("cifar10", args.data_dir, "--filters", 800),
    }
    write_benchmark(args.results, "run", results)
