"""Time learning from unlabeled images through each interface, and on ten times the samples.

`--data-dir` contains Fashion-MNIST. An interface runs in a new process with an empty compilation
cache, on crops of an odd size.
"""

import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

import sufl_jax as sufl
from experiments.benchmarks.interfaces import run_python
from experiments.benchmarks.timing import round_values, time_call, write_benchmark
from experiments.common import build_parser, log_message

COUNTS, LABEL_COUNT, SCALING_COUNT = (211, 2003), 50, 6000
HEADER = """
import sys, jax, numpy as np, sufl_jax as sufl
key, x, labeled = jax.random.key(0), np.load(sys.argv[1]), np.load(sys.argv[2])
"""
ESTIMATOR = """
from sufl_jax.sklearn import PatchFeatures
PatchFeatures(recipe="fast", random_state=0, {}).fit(x)
"""
# The options of the function, the estimator and the command.
EXTRACTORS = {
    "info-nce": (
        "objective='info-nce'",
        "options={'objective': 'info-nce'}",
        "--objective=info-nce",
    ),
    "embedding": ("embedding=True", "embedding=True", "--embedding"),
}
FEW_LABELS = "sufl.fit_model(key, labeled['x_train'], labeled['y_train'], unlabeled=x)"


def compare_interfaces(data, count, directory):
    """Return the seconds of each job and interface on `count` images of `data`."""
    crops, out = data.x_train[:, 3:24, 2:25], f"--out={directory}/model"
    np.save(images := directory / "images.npy", crops[:count])
    labeled = directory / "labeled.npz"
    x, y = crops[-LABEL_COUNT:], data.y_train[-LABEL_COUNT:]
    np.savez(labeled, x_train=x, y_train=y, x_unlabeled=crops[:count])

    def make_script(code):
        return ["-c", HEADER + code, images, labeled]

    fit, cluster = (["-m", "sufl_jax", name] for name in ("fit", "cluster"))
    jobs = {
        name: {
            "function": make_script(f"sufl.fit_extractor(key, x, recipe='fast', {options})"),
            "estimator": make_script(ESTIMATOR.format(parameters)),
            "command": [*fit, images, "--no-labels", "--recipe=fast", flag, out],
        }
        for name, (options, parameters, flag) in EXTRACTORS.items()
    }
    jobs["few labels"] = {
        "function": make_script(FEW_LABELS),
        "command": [*fit, labeled, out],
    }
    jobs["clusters"] = {
        "function": make_script("sufl.cluster_samples(key, x, 10)"),
        "command": [*cluster, images, "--clusters=10", f"--out={directory}/clusters"],
    }
    results = {}
    for name, commands in jobs.items():
        seconds = {n: time_call(partial(run_python, *c))[0] for n, c in commands.items()}
        results[f"{name}, {count} images"] = round_values(seconds)
        log_message(f"{name}, {count}: {seconds}")
    return results


def measure_scaling(data, count):
    """Time each job on a narrow layer, whose cheap features leave the neighbor search exposed."""
    key, x = jax.random.key(0), data.x_train
    layer = sufl.fit_layer(key, x, num_filters=32, num_patches=10_000, max_steps=20)
    labeled = x[-LABEL_COUNT:], data.y_train[-LABEL_COUNT:]
    jobs = {
        "embedding": lambda n: sufl.fit_embedding(key, layer, x[:n]),
        "few labels": lambda n: sufl.fit_model(key, *labeled, recipe=layer, unlabeled=x[:n]),
        "clusters": lambda n: sufl.cluster_samples(key, x[:n], 10, recipe=layer),
    }
    results = {}
    for name, run in jobs.items():
        counts = {"first call": count, "second call": count, "ten times, first call": 10 * count}
        seconds = {label: time_call(partial(run, n))[0] for label, n in counts.items()}
        results[f"{name}, from {count} images"] = round_values(seconds)
        log_message(f"{name}: {seconds}")
    return results


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    data, results = sufl.data.load("fashion-mnist", args.data_dir), {}
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            results |= compare_interfaces(data, count, Path(directory))
    write_benchmark(args.results, "unlabeled", results | measure_scaling(data, SCALING_COUNT))
