"""Compare the Pallas kernels with the library's XLA programs, for accuracy and speed.

The kernels need a Hopper GPU. On a CPU they are interpreted, which only shows their accuracy.
"""

from functools import partial

import jax
import numpy as np

import sufl_jax as sufl
from experiments.benchmarks.timing import compare_timings, write_benchmark
from experiments.common import build_image_parser, compute_relative_error, load_images
from experiments.kernels import extraction, objective
from sufl_jax.core.tiling import compute_gram


def compare_calls(library, kernel, *arguments, **options):
    """Time both functions on device arrays, and compare each with the library in full precision."""
    on_cpu, arguments = jax.default_backend() == "cpu", jax.device_put(arguments)
    functions = {"sufl": library, "Pallas": partial(kernel, interpret=on_cpu)}
    calls = {name: partial(jax.jit(f), *arguments, **options) for name, f in functions.items()}
    with jax.default_matmul_precision("highest"):
        expected = jax.tree.leaves(calls["sufl"]())[-1]
    outputs = {name: jax.tree.leaves(call())[-1] for name, call in calls.items()}
    errors = {name: compute_relative_error(output, expected) for name, output in outputs.items()}
    return {"error": errors} | ({} if on_cpu else compare_timings(calls))


if __name__ == "__main__":
    args, key = build_image_parser(__doc__).parse_args(), jax.random.key(0)
    images = load_images(args).x_train[: 2 if args.small else 16_384]
    num_patches, num_filters = (200, 16) if args.small else (100_000, 800)
    layer = sufl.fit_layer(key, images, num_filters=num_filters, learner="random")
    x = layer.preprocessing(sufl.sample_patches(key, images, patch_size=6, num_patches=num_patches))
    differentiate = jax.value_and_grad(sufl.objectives.sparse_filtering)
    results = {
        "objective": compare_calls(
            differentiate, objective.compute_value_and_grad, layer.filters, x, gram=compute_gram(x)
        ),
        "extraction": compare_calls(
            sufl.extract_features, extraction.extract_features, layer, np.asarray(images)
        ),
    }
    write_benchmark(args.results, "kernels", results)
