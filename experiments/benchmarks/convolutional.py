"""Compare convolutional sparse coding with SPORCO's ``ConvBPDN`` on a high-passed photograph.

SPORCO is timed with its default stopping rule, and stopped when its loss is within 1e-3.
"""

from functools import partial

import jax
import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d
from sporco.admm.cbpdn import ConvBPDN

import sufl_jax as sufl
from experiments.benchmarks.timing import compare_timings, write_benchmark
from experiments.common import build_parser

L1_WEIGHT = 0.05


def solve_with_sporco(filters, images, **options):
    settings = ConvBPDN.Options({"AuxVarObj": True, "MaxMainIter": 2000} | options)
    atoms, x = (np.moveaxis(array, 0, -1) for array in (filters, images))
    atoms, x = (atoms, x) if x.shape[2] > 1 else (atoms[:, :, 0], x[:, :, 0])
    solver = ConvBPDN(atoms, x, L1_WEIGHT, settings, dimK=1)
    return np.moveaxis(solver.solve()[:, :, 0], 2, 0), solver


def compute_loss(filters, images, codes):
    space, codes = images.shape[1:3], np.asarray(codes, float)
    spectra = np.fft.rfft2(codes, axes=(1, 2)), np.fft.rfft2(filters, space, (1, 2))
    reconstruction = np.fft.irfft2(np.einsum("nhwk,khwc->nhwc", *spectra), space, (1, 2))
    return 0.5 * ((images - reconstruction) ** 2).sum() + L1_WEIGHT * np.abs(codes).sum()


def compare_solvers(count, side, channels, num_filters):
    photo = load_sample_image("china.jpg")[..., :channels] / np.float32(255)
    photo -= gaussian_filter(photo, (2, 2, 0))
    patches = sufl.sample_patches(jax.random.key(0), photo[None], patch_size=8, num_patches=20_000)
    atoms = sufl.learn_dictionary(jax.random.key(0), patches, num_filters, l1_weight=0.1).filters
    filters = np.array(atoms).reshape(-1, 8, 8, channels)
    images = extract_patches_2d(photo, (side, side), max_patches=count, random_state=0)
    images = images.reshape(count, side, side, channels)
    codes, solver = solve_with_sporco(filters, images)
    history = np.array(solver.getitstat().ObjFun)
    step_count = int(np.argmax(history <= 1.001 * history[-1])) + 1
    encode = partial(sufl.convolutional_code, filters, images, l1_weight=L1_WEIGHT)
    functions = {
        "sufl": encode,
        "SPORCO": lambda: solve_with_sporco(filters, images)[0],
        "SPORCO, stopped": lambda: solve_with_sporco(
            filters, images, MaxMainIter=step_count, FastSolve=True
        )[0],
    }
    excess = compute_loss(filters, images, encode()) / compute_loss(filters, images, codes) - 1
    return compare_timings(functions, 1) | {
        "excess_loss": float(excess),
        "its_steps": [len(history), step_count],
    }


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    results = {
        "8 grey of 64×64, K=32": compare_solvers(8, 64, 1, 32),
        "16 colour of 32×32, K=64": compare_solvers(16, 32, 3, 64),
    }
    write_benchmark(args.results, "convolutional", results)
