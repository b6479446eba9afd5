"""Time lasso coding of whitened CIFAR-10 patches on 400 atoms, against SPAMS and scikit-learn."""

import warnings
from functools import partial

import jax
import numpy as np
import spams
from sklearn.decomposition import sparse_encode

import sufl_jax as sufl
from experiments.benchmarks.timing import compare_timings, round_values, time_call, write_benchmark
from experiments.common import build_parser, sample_whitened_patches


def compute_losses(atoms, x, codes):
    codes = np.asarray(codes, float)
    return 0.5 * ((x - codes @ atoms) ** 2).sum(1) + np.abs(codes).sum(1)


def encode_with_spams(atoms, x):
    return spams.lasso(x.T, D=atoms.T, lambda1=1.0, numThreads=-1).T


def make_sklearn_solvers(atoms, x):
    return {
        f"{algorithm}, n_jobs={jobs}": partial(
            sparse_encode, x, atoms, algorithm=algorithm, alpha=1.0, n_jobs=jobs
        )
        for algorithm in ("lasso_cd", "lasso_lars")
        for jobs in (1, -1)
    }


def compare_solvers(atoms, x, sklearn_solver, rounds):
    result = compare_timings(
        {"sufl": lambda: sufl.sparse_code(atoms, x), "SPAMS": lambda: encode_with_spams(atoms, x)},
        rounds,
    )
    seconds, _ = time_call(make_sklearn_solvers(atoms, x)[sklearn_solver])
    result["seconds"]["scikit-learn"] = round(seconds, 3)
    result["speedup"]["scikit-learn"] = round(seconds / result["seconds"]["sufl"], 1)
    best = compute_losses(
        atoms, x, encode_with_spams(atoms.astype(float), x.astype(float)).toarray()
    )
    excess = compute_losses(atoms, x, sufl.sparse_code(atoms, x)) / np.maximum(best, 1e-30) - 1
    return result | {"largest_excess_loss": float(excess.max())}


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scikit-learn warns about convergence row by row
    args = build_parser(__doc__).parse_args()
    x = sample_whitened_patches(args, 100_000)
    atoms, small = np.array(sufl.learn_dictionary(jax.random.key(0), x, 400).filters), x[:2000]
    sklearn_seconds = {
        name: min(time_call(f)[0] for _ in range(2))
        for name, f in make_sklearn_solvers(atoms, small).items()
    }
    fastest = min(sklearn_seconds, key=sklearn_seconds.get)
    methods = {
        "sufl" if method == "auto" else method: partial(
            sufl.sparse_code, atoms, small, method=method
        )
        for method in ("auto", "admm", "fista", "ista", "descent")
    }
    results = {
        "scikit-learn's solvers, N=2000": round_values(sklearn_seconds),
        "our methods, N=2000": compare_timings(methods, 1)["seconds"],
        "N=2000": compare_solvers(atoms, small, fastest, 9),
        "N=100000": compare_solvers(atoms, x, fastest, 3),
    }
    write_benchmark(args.results, "lasso", results)
