"""Time the objective and extraction against the plain formula, at sizes that no tile divides."""

import jax
import numpy as np

import sufl_jax as sufl
from experiments.benchmarks import plain
from experiments.benchmarks.timing import compare_timings, write_benchmark
from experiments.common import build_parser

OBJECTIVE_SHAPES = (20_011, 75, 133), (50_021, 147, 317)  # N, D, K
# Image count, height, width, channels, patch side and filter count.
EXTRACTION_SHAPES = (381, 37, 45, 3, 7, 133), (381, 61, 47, 1, 9, 77), (1143, 29, 23, 1, 5, 51)
BATCH_SIZE = 127  # of the plain formula; it divides each image count


def compare_objectives(patch_count, dimension, filter_count):
    x = jax.random.normal(jax.random.key(0), (patch_count, dimension))
    filters = jax.random.normal(jax.random.key(1), (filter_count, dimension))
    tiled = jax.jit(jax.value_and_grad(sufl.objectives.sparse_filtering))
    functions = {"sufl": tiled, "plain jit": plain.compute_value_and_grad}
    return compare_timings({name: lambda f=f: f(filters, x) for name, f in functions.items()})


def compare_extractors(count, height, width, channels, patch_size, filter_count):
    images = np.random.default_rng(0).integers(
        256, size=(count, height, width, channels), dtype="u1"
    )
    options = {"num_filters": filter_count, "patch_size": patch_size, "num_patches": 1000}
    layer = sufl.fit_layer(jax.random.key(0), images, learner="random", **options)
    batches = np.split(images, count // BATCH_SIZE)
    functions = {
        "sufl": lambda: sufl.extract_features(layer, images),
        "plain vmap": lambda: [
            plain.extract_features(layer.filters, b, patch_size) for b in batches
        ],
    }
    return compare_timings(functions)


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    results = {"N={} D={} K={}".format(*s): compare_objectives(*s) for s in OBJECTIVE_SHAPES}
    for shape in EXTRACTION_SHAPES:
        results["n={} {}×{}×{}, patch side {}, K={}".format(*shape)] = compare_extractors(*shape)
    write_benchmark(args.results, "odd-sizes", results)
