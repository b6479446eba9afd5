"""Measure each component of ``fast`` and ``best`` on a CIFAR-10 validation set.

Each variant of ``fast`` changes one option. The features of ``best`` are extracted once per seed,
and its classifiers use subsets of the branches. A rerun resumes.
"""

from functools import partial

import jax
import numpy as np

import sufl_jax as sufl
from experiments.common import (
    build_study_parser,
    get_study_options,
    load_study_data,
    publish_table,
    run_missing,
)

FAST = {"recipe": "fast", "mirror": True}
ONE_LAYER = {"num_filters": 512, "patch_size": 5, "whiten": True, "encoder": "split-threshold"}
ONE_LAYER |= {"max_steps": 20, "num_patches": 30_000, "pooling": "gaussian", "power": 0.5}
VARIANTS = {
    "fast": FAST,
    "no mirror": FAST | {"mirror": False},
    "no matrix root": FAST | {"matrix_root": False},
    "no square root between layers": FAST | {"between": {"power": 1.0}},
    "plain means between layers": FAST | {"between": {"pooling": "mean"}},
    "no whitening": FAST | {"whiten": False},
    "one layer": ONE_LAYER | {"grid": 3, "classifier": "ridge"},
}


def ablate_branches(data, seed):
    network = sufl.fit_extractor(jax.random.key(seed), data.x_train, recipe="best", mirror=True)
    names, sample = [branch.name for branch in network.branches], np.float32(data.x_train[0])
    widths = [
        jax.eval_shape(lambda apply: apply(sample), branch).size for branch in network.branches
    ]
    column_branches = np.repeat(names, widths)
    train, test = (
        np.asarray(sufl.extract_features(network, x, dtype=np.float16))
        for x in (data.x_train, data.x_test)
    )

    def compute_accuracy(fit, mask):
        fitted = fit(train.compress(mask, axis=1), data.y_train, standardize=False)
        return float(np.mean(sufl.predict(fitted, test.compress(mask, axis=1)) == data.y_test))

    svm, all_columns = (
        partial(sufl.fit_svm, C=network.advice.C, tolerance=1e-3),
        column_branches != "",
    )
    results = {
        "all": compute_accuracy(svm, all_columns),
        "all, kernel": compute_accuracy(sufl.fit_kernel, all_columns),
    }
    return results | {
        f"without {name}": compute_accuracy(svm, column_branches != name) for name in names
    }


if __name__ == "__main__":
    args = build_study_parser(__doc__).parse_args()
    data = load_study_data(args, 500)
    table = sufl.ablate(data, VARIANTS, **get_study_options(args))
    publish_table(table, args.results, "search-ingredients")
    runs = {"best": (partial(ablate_branches, data.hold_out()), args.seeds)}
    run_missing(runs, args, "search-branches")
