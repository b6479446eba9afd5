"""Compare scattering coefficients and their timing with Kymatio's, on crops of a photograph."""

from functools import partial

import jax
import numpy as np
import torch
from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

import sufl_jax as sufl
from experiments.benchmarks.timing import compare_timings, time_call, write_benchmark
from experiments.common import build_parser


def run_kymatio(network, images, batch_size):
    with torch.inference_mode():
        outputs = torch.cat([network(chunk.contiguous()) for chunk in images.split(batch_size)])
    return outputs.flatten(1, 2).permute(0, 2, 3, 1).numpy()


def compare_transforms(count, shape, scales):
    photo = load_sample_image("china.jpg")
    images = np.float32(extract_patches_2d(photo, shape, max_patches=count, random_state=0))
    options = {"recipe": "scattering", "scales": scales, "yuv": False, "pooling": None}
    extractor = sufl.fit_extractor(jax.random.key(0), images, **options)
    extract = partial(sufl.extract_features, extractor, images, flatten=False)
    baseline = partial(
        run_kymatio, ScatteringTorch2D(scales, shape), torch.tensor(images).movedim(3, 1)
    )
    baseline = partial(
        baseline, min((count // 16, count // 4), key=lambda n: time_call(partial(baseline, n))[0])
    )
    result, expected = compare_timings({"sufl": extract, "Kymatio": baseline}, 3), baseline()
    errors = np.abs(extract() - expected).max(axis=(0, 1, 2)) / np.abs(expected).max(axis=(0, 1, 2))
    return result | {"largest_error_of_a_path": float(errors.max())}


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    results = {
        "512 of 32×32, J=2": compare_transforms(512, (32, 32), 2),
        "32 of 100×75, J=3": compare_transforms(32, (100, 75), 3),
    }
    write_benchmark(args.results, "scattering", results)
