"""Time one job through the function, the estimator and the command, each in a new process.

The first call compiles; the second reads JAX's compilation cache.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from experiments.benchmarks.timing import compare_timings, make_cache_environment, write_benchmark
from experiments.common import build_parser

FUNCTION = """
import json, sys, jax, numpy as np, sufl_jax as sufl
sufl.fit_extractor(jax.random.key(0), np.load(sys.argv[1]), num_filters=64, **json.loads(sys.argv[2]))
"""  # noqa: E501
ESTIMATOR = """
import json, sys, numpy as np
from sufl_jax.sklearn import PatchFeatures
PatchFeatures(64, random_state=0, **json.loads(sys.argv[2])).fit(np.load(sys.argv[1]))
"""
JOBS = {
    "table 300×20": ((300, 20), {}),
    "images 20,000×40×40×3": ((20_000, 40, 40, 3), {}),
    "kmeans, images 500×96×96×3": ((500, 96, 96, 3), {"learner": "kmeans"}),
    "fast, images 500×96×96×3": ((500, 96, 96, 3), {"recipe": "fast"}),
}


def run_python(*arguments, cache=""):
    subprocess.run(
        [sys.executable, *arguments],
        check=True,
        capture_output=True,
        env=make_cache_environment(cache),
    )


def compare_interfaces(shape, options):
    with tempfile.TemporaryDirectory() as directory:
        np.save(
            path := Path(directory, "x.npy"), np.random.default_rng(0).random(shape, np.float32)
        )
        flags = [f"--{name}={value}" for name, value in options.items()]
        flags += ["--no-labels", "--filters=64", f"--out={directory}/model"]
        commands = {
            "sufl": ["-c", FUNCTION, path, json.dumps(options)],
            "estimator": ["-c", ESTIMATOR, path, json.dumps(options)],
            "command": ["-m", "sufl_jax", "fit", path, *flags],
        }
        return compare_timings(
            {n: partial(run_python, *c, cache=f"{directory}/{n}") for n, c in commands.items()}, 1
        )


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    results = {name: compare_interfaces(*job) for name, job in JOBS.items()}
    results["--help"] = compare_timings({"sufl": partial(run_python, "-m", "sufl_jax", "--help")})[
        "seconds"
    ]
    write_benchmark(args.results, "interfaces", results)
