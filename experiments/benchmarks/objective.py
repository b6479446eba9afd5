"""Time the objective's value and gradient on the raw patch matrix, against baselines."""

from functools import partial

import jax
import numpy as np
import torch

import sufl_jax as sufl
from experiments.benchmarks import baseline, peers, plain
from experiments.benchmarks.timing import (
    PRODUCT_FLOPS,
    compare_timings,
    make_reference_matmul,
    time_call,
    write_benchmark,
)
from experiments.common import build_image_parser, compute_relative_error, load_images
from sufl_jax.core.tiling import compute_gram


def measure_utilization(functions, flops, rounds=7):
    """Measure the FLOP rate of a step's two products as a fraction of a large matmul's rate."""
    step, large = functions["sufl in a fit"], functions["one large product"]
    times = np.array([(time_call(step)[0], time_call(large)[0]) for _ in range(rounds)])
    fractions = (flops / times[:, 0]) / (PRODUCT_FLOPS / times[:, 1])
    quartiles = np.percentile(fractions, [25, 50, 75]).round(2).tolist()
    return {"gflops": round(PRODUCT_FLOPS / np.median(times[:, 1]) / 1e9), "quartiles": quartiles}


def compare_objectives(images, num_patches, num_filters):
    key = jax.random.key(0)
    x = sufl.normalize_contrast(
        sufl.sample_patches(key, images, patch_size=6, num_patches=num_patches)
    )
    filters = jax.random.normal(key, (num_filters, x.shape[1]))
    tiled = jax.jit(jax.value_and_grad(sufl.objectives.sparse_filtering))
    filters64, x64 = np.asarray(filters, float), np.asarray(x, float)
    filters_torch, x_torch = peers.to_tensor(filters).requires_grad_(), peers.to_tensor(x)
    torch_loss, gram = peers.compile_on_gpu(partial(plain.compute_loss, torch)), compute_gram(x)
    functions = {
        "sufl": lambda: tiled(filters, x),
        "sufl in a fit": lambda: tiled(filters, x, gram=gram),
        "one large product": make_reference_matmul(),
        "plain jit": lambda: plain.compute_value_and_grad(filters, x),
        "torch": lambda: (torch_loss(filters_torch, x_torch).backward(), peers.synchronize()),
    }
    if not peers.ON_GPU:
        functions["numpy float64"] = lambda: baseline.value_and_grad(filters64, x64)
    result = compare_timings(functions, 3 if num_filters > 100 else 15)
    result["rate"] = measure_utilization(functions, 4 * x.size * num_filters)
    grad, exact = tiled(filters, x)[1], baseline.value_and_grad(filters64, x64)[1]
    result["gradient_error"] = compute_relative_error(grad, exact)
    result["temporaries_mb"] = {
        name: round(function.lower(filters, x).compile().memory_analysis().temp_size_in_bytes / 1e6)
        for name, function in [("sufl", tiled), ("plain jit", plain.compute_value_and_grad)]
    }
    return result


if __name__ == "__main__":
    args = build_image_parser(__doc__).parse_args()
    images = load_images(args).x_train
    shapes = [(2000, 16)] if args.small else [(10_000, 64), (100_000, 800)]
    shapes = shapes[-1:] if args.main_size else shapes
    write_benchmark(
        args.results,
        "objective",
        {f"N={n} K={k}": compare_objectives(images, n, k) for n, k in shapes},
    )
