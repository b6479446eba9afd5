"""Time dictionary learners until they reach MiniBatchDictionaryLearning's validation loss."""

import warnings
from functools import partial

import jax
import numpy as np
import spams
from sklearn.decomposition import MiniBatchDictionaryLearning

import sufl_jax as sufl
from experiments.benchmarks.timing import compare_timings, time_call, write_benchmark
from experiments.common import build_parser, sample_whitened_patches


def compare_learners(train, validation, num_atoms):
    def compute_loss(atoms):
        return float(sufl.lasso_loss(atoms, validation, sufl.sparse_code(atoms, validation)).mean())

    def find_min_budget(target, fit, budgets):
        budget = next((size for size in budgets if compute_loss(fit(size)) <= target), budgets[-1])
        return partial(fit, budget), {"budget": budget, "held_out_loss": compute_loss(fit(budget))}

    def fit_sufl(steps):
        return sufl.learn_dictionary(jax.random.key(0), train, num_atoms, max_steps=steps).filters

    def fit_spams(batches):
        return spams.trainDL(train.T, K=num_atoms, lambda1=1.0, iter=batches, verbose=False).T

    estimator = MiniBatchDictionaryLearning(
        num_atoms, alpha=1.0, fit_algorithm="cd", random_state=0
    )
    seconds, _ = time_call(lambda: estimator.fit(train).components_)
    target = compute_loss(np.array(estimator.components_))
    fit, sufl_result = find_min_budget(target, fit_sufl, range(1, 61))
    spams_fit, spams_result = find_min_budget(target, fit_spams, range(2, 601, 2))
    results = compare_timings({"sufl": fit, "SPAMS": spams_fit})
    jax.clear_caches()
    return results | {
        "scikit-learn": {"budget": estimator.n_steps_, "seconds": seconds, "held_out_loss": target},
        "sufl": sufl_result | {"seconds_with_compilation": round(time_call(fit)[0], 2)},
        "SPAMS": spams_result,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    args = build_parser(__doc__).parse_args()
    x = sample_whitened_patches(args, 105_000)
    results = {
        f"N={n} K={k}": compare_learners(x[:n], x[-5000:], k)
        for n, k in [(5000, 64), (100_000, 400)]
    }
    write_benchmark(args.results, "dictionary", results)
