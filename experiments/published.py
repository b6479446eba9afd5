"""Reproduce the CIFAR-10 accuracies of Coates et al. (K = 1600) and PCANet, one run each.

A method whose result file exists is skipped, so a rerun resumes.
"""

from functools import partial

from experiments.benchmarks.whole_run import measure_run
from experiments.common import build_study_parser, compute_runs, write_results

WIDE = ["--filters", 1600, "-C", 0.002]
METHODS = {
    "kmeans": (77.9, ["--learner", "kmeans", "--patches", 400_000, "--steps", 15, *WIDE]),
    "patches": (79.1, ["--learner", "patches", *WIDE]),
    "omp": (80.0, ["--learner", "omp", "--patches", 400_000, "--steps", 15, *WIDE]),
    "autoencoder": (73.4, ["--learner", "autoencoder", *WIDE]),
    "rbm": (72.4, ["--learner", "rbm", *WIDE]),
    "pcanet": (77.14, ["--recipe", "pcanet"]),
}


def measure_method(data_dir, options, seed):
    run = measure_run("cifar10", data_dir, *options, "--seed", seed)
    return {name: run[name] for name in ("test_accuracy", "peak_gb")}


if __name__ == "__main__":
    parser = build_study_parser(__doc__, seeds=None)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    runs = {n: (partial(measure_method, args.data_dir, METHODS[n][1]), 1) for n in args.methods}
    published = {(n, 0) for n in runs if (args.results / f"published-{n}.json").exists()}
    for name, [result] in (compute_runs(runs, args, "published", published) or {}).items():
        result |= {"published_percent": METHODS[name][0]}
        write_results(args.results, f"published-{name}", result)
