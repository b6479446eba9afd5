"""Time learners, encoders and image recipes on untuned input shapes, cold and warm.

An encoder's ``share`` is the time of its plain matrix product at the machine's peak rate, divided
by the measured time. Each result file lists the slowest first.
"""

import math
import time
import warnings
from functools import partial

import jax
import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_sample_images
from sklearn.decomposition import PCA

import sufl_jax as sufl
from experiments.benchmarks.timing import (
    PRODUCT_FLOPS,
    compare_timings,
    make_reference_matmul,
    time_call,
    write_benchmark,
)
from experiments.common import build_parser, log_message
from sufl_jax import registry
from sufl_jax.core.patches import get_map_shape

KEY = jax.random.key(0)
FIXED = ("gradient", "scattering")
BASELINES = {
    "kmeans": lambda k: KMeans(k, init="random", n_init=1, max_iter=50, random_state=0),
    "pca": lambda k: PCA(min(k, 100)),
}


def sample_crops(count, height, width):
    photos = np.stack(load_sample_images().images)
    patches = sufl.sample_patches(KEY, photos, patch_size=(height, width), num_patches=count)
    return np.asarray(patches, np.uint8).reshape(count, height, width, 3)


def time_cold_and_warm(name, function):
    jax.clear_caches()
    seconds = {state: round(time_call(function)[0], 3) for state in ("cold", "warm")}
    log_message(f"{name}: {seconds}")
    return seconds


def time_learners():
    for count, size, num_filters in [(3_000, 4, 24), (40_000, 7, 200)]:
        x = sufl.normalize_contrast(sample_crops(count, size, size).reshape(count, -1))
        x = np.asarray(sufl.fit_whitening(x)(x))
        for name in registry.COMPONENTS["learner"]:
            label = f"{name}, N={count} K={num_filters}"
            row = time_cold_and_warm(
                label, partial(registry.find_component("learner", name), KEY, x, num_filters)
            )
            if name in BASELINES:
                row["scikit-learn"] = round(
                    time_call(partial(BASELINES[name](num_filters).fit, x))[0], 3
                )
                time.sleep(0.2)  # wait for scikit-learn's threads to stop spinning
            yield label, row


def time_encoders():
    rate = PRODUCT_FLOPS / compare_timings({"sufl": make_reference_matmul()})["seconds"]["sufl"]
    walks = np.random.default_rng(0).normal(size=(16, 50_000, 2)).cumsum(1).astype(np.float32)
    inputs = {
        "28×28 grey": (sample_crops(2000, 28, 28)[..., :1], (5, 5), 50),
        "32×32": (sample_crops(1000, 32, 32), (6, 6), 64),
        "96×96": (sample_crops(64, 96, 96), (12, 12), 256),
        "signals of 50,000": (walks, (64,), 128),
    }
    for kind, (samples, window, num_filters) in inputs.items():
        options = {"patch_size": window, "num_filters": num_filters, "num_patches": 5000}
        for name in registry.COMPONENTS["encoder"]:
            layer = sufl.fit_layer(KEY, samples, learner="patches", encoder=name, **options)
            subset = samples[: max(2, len(samples) // 32)] if name == "lasso" else samples
            row = time_cold_and_warm(
                f"{name}, {kind}", partial(sufl.extract_features, layer, subset)
            )
            positions = len(subset) * math.prod(
                get_map_shape(subset.shape[1:-1], window, layer.stride)
            )
            row["share"] = round(2 * positions * layer.filters.size / rate / row["warm"], 2)
            yield f"{name}, {kind}", row


def time_recipes():
    def fit_and_extract(name, images):
        options = {} if name in FIXED else {"num_patches": 10_000}
        return sufl.extract_features(
            sufl.fit_extractor(KEY, images, recipe=name, **options), images
        )

    for kind, images in [
        ("20×24 grey", sample_crops(300, 20, 24)[..., 0]),
        ("96×96", sample_crops(100, 96, 96)),
    ]:
        for name in ("paper", "fast", "sarm", "pcanet", "hmax", *FIXED):
            yield (
                f"{name}, {kind}",
                time_cold_and_warm(name, partial(fit_and_extract, name, images)),
            )


SECTIONS = {"learners": time_learners, "encoders": time_encoders, "recipes": time_recipes}

if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for section in args.parts:
        rows = sorted(SECTIONS[section](), key=lambda row: row[1].get("share", -row[1]["warm"]))
        write_benchmark(args.results, section, dict(rows))
