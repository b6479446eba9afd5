"""Time each stage on ten times the samples, and a run with 4 GB of features in 1 GB of memory."""

from functools import partial

import jax
import numpy as np

import sufl_jax as sufl
from experiments.benchmarks.timing import compare_timings, write_benchmark
from experiments.benchmarks.whole_run import measure_run
from experiments.common import build_parser


def measure_scaling(function, count):
    return compare_timings(
        {"sufl": partial(function, count), "ten times": partial(function, 10 * count)}, 3
    )


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    # First, since a child process inherits this one's peak memory.
    wide = ["--learner", "random", "--filters", 250, "--grid", 9, "-C", 1e-4, "--memory", "1GB"]
    results = {"4 GB of features in 1 GB": measure_run("cifar10", args.data_dir, *wide)}
    key, data = jax.random.key(0), sufl.data.load("cifar10", args.data_dir)
    patches = sufl.sample_patches(key, data.x_train, patch_size=6, num_patches=1_000_000)
    patches = np.asarray(sufl.normalize_contrast(patches))
    layer = sufl.fit_layer(key, data.x_train, learner="random")
    features = np.asarray(sufl.extract_features(layer, data.x_train))
    x, y, rng = data.x_train, data.y_train, np.random.default_rng(0)
    second_order = sufl.fit_extractor(key, x, recipe="fast", mirror=True)
    moments = np.asarray(sufl.extract_features(second_order, x[:20_000], dtype=np.float16))
    drifts = np.arange(5000) % 5
    walks, longer = (
        rng.normal(0.02 * drifts[:, None, None], 1, (5000, steps, 1)).cumsum(1)
        for steps in (256, 1024)
    )
    stages = {
        "patches": (lambda n: sufl.learn_filters(key, patches[:n], 100, max_steps=5), 100_000),
        "images": (lambda n: sufl.extract_features(layer, data.x_train[:n]), 2_000),
        "rows": (lambda n: sufl.fit_svm(features[:n], data.y_train[:n], C=0.002), 5_000),
        "rows of 400, ridge": (lambda n: sufl.fit_ridge(features[:n], y[:n]), 5_000),
        "rows of 9,506, ridge": (lambda n: sufl.fit_ridge(moments[:n], y[:n]), 2_000),
        "images, auto": (lambda n: sufl.fit_model(key, x[:n], y[:n]), 500),
        "signals": (lambda n: sufl.fit_model(key, walks[:n], drifts[:n]), 500),
        "signals of 1,024": (lambda n: sufl.fit_model(key, longer[:n], drifts[:n]), 500),
    }
    results |= {
        f"{count:,} {name}": measure_scaling(run, count) for name, (run, count) in stages.items()
    }
    write_benchmark(args.results, "scaling", results)
