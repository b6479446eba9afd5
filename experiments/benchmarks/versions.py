"""Compare this checkout with another one, in alternating runs, each in a new process."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans

import sufl_jax as sufl
from experiments.benchmarks.loading import write_pngs
from experiments.benchmarks.timing import write_benchmark
from experiments.benchmarks.whole_run import measure_run
from experiments.common import build_parser

# This runs in the other checkout, so it may import only names that every release has.
LOAD_SCRIPT = """
import sys, time
from sufl_jax.data import load
start = time.perf_counter()
load(sys.argv[1])
print(time.perf_counter() - start)
"""


def write_100_classes(data, path):
    """Write 10,000 training and 2,000 test images, with each class split into 10 by color."""
    x, (_, y) = data.x_train[:12_000], np.unique(data.y_train[:12_000], return_inverse=True)
    colors, y = x.reshape(-1, 4, 8, 4, 8, 3).mean(axis=(2, 4)).reshape(len(x), -1), 10 * y
    for members in y == np.unique(y)[:, None]:
        y[members] += KMeans(10, random_state=0).fit_predict(colors[members])
    np.savez(path, x_train=x[:10_000], y_train=y[:10_000], x_test=x[10_000:], y_test=y[10_000:])
    return path


def time_loading(directory, checkout):
    output = subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT, directory], cwd=checkout)
    return {"seconds": round(float(output), 1)}


def compare_checkouts(run, other, rounds):
    pairs = [(run(checkout=None), run(checkout=other)) for _ in range(rounds)]
    current, previous = (
        sorted(results, key=lambda run: run["seconds"])[rounds // 2]
        for results in zip(*pairs, strict=True)
    )
    return {
        "sufl": current,
        "other": previous,
        "speedup": round(previous["seconds"] / current["seconds"], 2),
    }


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    args = parser.parse_args()
    cifar, fast = sufl.data.load("cifar10", args.data_dir), ("--recipe", "fast")
    with tempfile.TemporaryDirectory() as directory:
        dataset_path = write_100_classes(cifar, Path(directory, "hundred.npz"))
        runs = {
            "digits, paper": (partial(measure_run, "digits", None, "--recipe", "paper"), 3),
            "cifar10, fast": (partial(measure_run, "cifar10", args.data_dir, *fast), 1),
            "100 classes, fast": (partial(measure_run, dataset_path, None, *fast, "--mirror"), 1),
            "50,000 PNGs": (partial(time_loading, write_pngs(Path(directory), cifar)), 1),
        }
        results = {name: compare_checkouts(run, args.other, n) for name, (run, n) in runs.items()}
    write_benchmark(args.results, "versions", results)
