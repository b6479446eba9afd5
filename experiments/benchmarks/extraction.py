"""Time feature extraction on CIFAR-10 against baselines. PyTorch skips contrast normalization."""

from functools import partial

import jax
import numpy as np
import torch

import sufl_jax as sufl
from experiments.benchmarks import baseline, peers, plain
from experiments.benchmarks.timing import compare_timings, time_call, write_benchmark
from experiments.common import build_image_parser, load_images


def convolve_with_torch(pixels, weight):
    return torch.nn.functional.conv2d(pixels, weight).permute(0, 2, 3, 1)


def extract_with_torch(pixels, weight):
    maps = convolve_with_torch(pixels, weight).abs_()
    return torch.hstack([quadrant.sum((1, 2)) for quadrant in baseline.split_quadrants(maps)])


@torch.inference_mode()
def run_torch(function, filters, images, size, batch_size, tf32=False):
    weight = peers.to_tensor(filters).reshape(-1, size, size, 3).permute(0, 3, 1, 2)
    with peers.configure_convolutions(tf32):
        for pixels in peers.to_tensor(images).float().permute(0, 3, 1, 2).split(batch_size):
            function(pixels, weight)
    peers.synchronize()


def tune_batch_size(function, batches=(1, 2, 4, 8, 16, 64)):
    """Return `function` bound to the batch size that is fastest on this machine."""
    candidates = [partial(function, batch_size=batch_size) for batch_size in batches]
    return min(candidates, key=lambda candidate: min(time_call(candidate)[0] for _ in range(2)))


def compare_extractors(images, num_filters, size):
    options = {"num_filters": num_filters, "patch_size": size, "learner": "random"}
    layer = sufl.fit_layer(jax.random.key(0), images, **options)
    filters, batches = np.array(layer.filters), np.split(images, len(images) // 128)
    functions = {"sufl": lambda: sufl.extract_features(layer, images)}
    torch.compiler.reset()  # after eight shapes it would stop compiling
    run_full = partial(run_torch, peers.compile_on_gpu(extract_with_torch), filters, images, size)
    functions["plain vmap"] = lambda: [
        plain.extract_features(layer.filters, b, size) for b in batches
    ]
    if peers.ON_GPU:
        functions["torch"] = tune_batch_size(run_full, (256, 2048))
        functions["torch in TF32"] = tune_batch_size(partial(run_full, tf32=True), (256, 2048))
    else:
        run_convolution = partial(run_torch, convolve_with_torch, filters, images, size)
        functions |= {
            "torch": tune_batch_size(run_full),
            "torch conv2d alone": tune_batch_size(run_convolution),
        }
        functions["numpy"] = tune_batch_size(
            partial(baseline.extract_features, filters, images, size), (2, 8)
        )
    result = compare_timings(functions, 3 if num_filters > 100 else 7)
    exact = baseline.extract_features(filters.astype(float), images[:64], size)
    error = np.abs(sufl.extract_features(layer, images[:64]) / exact - 1).max()
    return result | {"largest_relative_error": float(error)}


if __name__ == "__main__":
    args = build_image_parser(__doc__).parse_args()
    images, count = load_images(args).x_train, 16_384 if peers.ON_GPU else 512
    shapes = [(count // 4, 64, 6), (2 * count, 64, 6), (count, 800, 6), (count, 800, 12)]
    shapes = [(128, 8, 6)] if args.small else shapes[2:3] if args.main_size else shapes
    results = {f"n={n} K={k} {w}×{w}": compare_extractors(images[:n], k, w) for n, k, w in shapes}
    write_benchmark(args.results, "extraction", results)
