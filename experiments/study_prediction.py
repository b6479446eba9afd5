"""Measure the relative error of fast encoders against exact lasso codes of held-out patches."""

from functools import partial

import jax
import numpy as np

import sufl_jax as sufl
from experiments.common import (
    build_study_parser,
    compute_runs,
    sample_whitened_patches,
    write_results,
)


def compare_encoders(train, test, seed):
    def compute_error(codes, dictionary):
        exact = sufl.sparse_code(dictionary, test)
        return round(float(np.sum((codes - exact) ** 2) / np.sum(exact**2)), 4)

    key = jax.random.key(seed)
    atoms = sufl.learn_dictionary(key, train, 400, max_steps=15)
    lista = sufl.train_lista(key, atoms, train, steps=2)
    psd = sufl.learners.learn_psd(key, train, 400)
    return {
        "ISTA": compute_error(sufl.sparse_code(atoms, test, method="ista", max_steps=3), atoms),
        "FISTA": compute_error(sufl.sparse_code(atoms, test, method="fista", max_steps=3), atoms),
        "LISTA": compute_error(lista.encoder(lista.filters, test), atoms),
        "0-ARM on PSD's atoms": compute_error(sufl.encoders.arm(psd.filters, test, steps=0), psd),
        "PSD": compute_error(psd.encoder(psd.filters, test), psd),
    }


if __name__ == "__main__":
    args = build_study_parser(__doc__).parse_args()
    x = sample_whitened_patches(args, 102_000)
    runs = {"errors": (partial(compare_encoders, x[:100_000], x[100_000:]), args.seeds)}
    if results := compute_runs(runs, args, "prediction"):
        by_seed = results["errors"]
        write_results(args.results, "prediction", {n: [r[n] for r in by_seed] for n in by_seed[0]})
