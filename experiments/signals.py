"""Compare the ``signal`` recipe with baselines on UCR, UEA, bearing and spoken-digit data.

``--data-dir`` contains ``ucr`` and ``uea`` with one ``.npz`` per dataset,
``bearings/FAULT/loadN.mat``, and ``spoken`` with ``train`` and ``test``. A rerun resumes.
"""

import itertools
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

import sufl_jax as sufl
from experiments.benchmarks.timing import compare_timings, make_cache_environment
from experiments.common import build_study_parser, run_missing
from sufl_jax.core.progress import ignore_progress
from sufl_jax.core.splits import assign_folds
from sufl_jax.pipeline.fit import fit_dataset

LIGHT = {"banks": 12, "num_filters": 16}
METHODS = {
    "signal": {},
    "random filters": {"learner": "random"},
    "light": LIGHT,
}
BASELINES = {
    "MiniRocket": "MiniRocketClassifier",
    "MultiRocket-Hydra": "MultiRocketHydraClassifier",
}
SMALL = {"banks": 12, "num_filters": 8}
LEARNING = {
    "48 banks of 32, random": {"learner": "random"},
    "48 banks of 32, sparse filtering": {},
    "12 banks of 8, random": SMALL | {"learner": "random"},
    "12 banks of 8, sparse filtering": SMALL,
    "12 banks of 8, sparse filtering, 50 steps": SMALL | {"max_steps": 50},
    "12 banks of 8, OMP-1": SMALL | {"learner": "omp"},
    "12 banks of 8, ICA": SMALL | {"learner": "ica"},
    "12 banks of 8, random windows": SMALL | {"learner": "patches"},
    "12 banks of 8, InfoNCE": SMALL | {"objective": "info-nce"},
    "12 banks of 8, InfoNCE on neighbors": SMALL | {"objective": "info-nce", "views": "neighbors"},
}
POOLED_LEARNING = {  # on every fifth dataset, since the training compiles for each one
    "random": SMALL | {"learner": "random"},
    "sparse filtering": SMALL,
    "InfoNCE, pooled": SMALL
    | {"pooled": True, "max_steps": 100, "batch_size": 32, "head_size": 64},
}


def fit_predictor(name, x, y, seed):
    """Fit the method or baseline `name`, and return its function from signals to labels."""
    if name in METHODS:
        return sufl.fit_model(jax.random.key(seed), x, y, recipe="signal", **METHODS[name]).predict
    from aeon.classification import convolution_based

    baseline = getattr(convolution_based, BASELINES[name])(n_jobs=-1, random_state=seed)
    baseline.fit(x.swapaxes(1, 2), y)
    return lambda test: baseline.predict(test.swapaxes(1, 2))


def evaluate_archive(directory, name, seed):
    def compute_accuracy(path):
        data = np.load(path)
        labels = fit_predictor(name, data["x_train"], data["y_train"], int(seed))(data["x_test"])
        return round(float(np.mean(labels == data["y_test"])), 4)

    paths = sorted(Path(directory).glob("*.npz"))
    if name in BASELINES:  # warm up, to exclude Numba's compilation, which is cached on disk
        compute_accuracy(paths[0])
    start = time.perf_counter()
    scores = {path.stem: compute_accuracy(path) for path in paths}
    seconds = round(time.perf_counter() - start, 1)
    return {"accuracy": float(np.mean([*scores.values()])), "seconds": seconds, "sets": scores}


def evaluate_in_subprocess(*arguments):
    """Run `evaluate_archive` in a new process without a compilation cache."""
    code = "import sys, json; from experiments.signals import evaluate_archive; "
    code += "print(json.dumps(evaluate_archive(*sys.argv[1:])))"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=make_cache_environment("")))


def time_large_dataset(seed):
    """Time a compiled fit and prediction on 5,000 random walks of 500 time steps."""
    rng = np.random.default_rng(seed)
    y = np.arange(5000) % 5
    x, test = (rng.normal(0.02 * y[:, None, None], 1, (5000, 500, 1)).cumsum(1) for _ in "xt")

    def fit_and_predict(name):
        return fit_predictor(name, x, y, seed)(test)

    return compare_timings(
        {
            "sufl": partial(fit_and_predict, "light"),
            "MiniRocket": partial(fit_and_predict, "MiniRocket"),
        },
        1,
    )


def evaluate_learner(directory, options, seed, stride=1):
    """Cross-validate the classifier with 3 folds on up to 90 training series per dataset."""
    scores = []
    for path in sorted(Path(directory).glob("*.npz"))[::stride]:
        data = np.load(path)
        indices = np.random.default_rng(0).permutation(len(data["y_train"]))[:90]
        x, y, key = data["x_train"][indices], data["y_train"][indices], jax.random.key(seed)
        extractor, is_correct = sufl.fit_signal(key, x, spectral=0, **options), np.zeros(len(y))
        rows = np.asarray(sufl.extract_features(extractor, x))
        for is_test in assign_folds(y, 3, seed) == np.arange(3)[:, None]:
            ridge = sufl.fit_ridge(rows[~is_test], y[~is_test], damping=0.1, modest=True)
            is_correct[is_test] = sufl.predict(ridge, rows[is_test]) == y[is_test]
        scores.append(is_correct.mean())
    return {"accuracy": float(np.mean(scores))}


def read_load_conditions(directory):
    data = sufl.data.load(directory, split=False)
    return [data.only(np.char.find(data.train_groups, f"load{n}") >= 0) for n in range(3)]


def compute_log_spectrum(x):
    return np.log(abs(np.fft.rfft(x[..., 0] * np.hanning(x.shape[1]))) + 1e-6)


def evaluate_across_loads(directory, name, seed):
    datasets, scores = read_load_conditions(directory), {}
    for index, train in enumerate(datasets):
        if name in METHODS:
            model = fit_dataset(
                jax.random.key(seed), train, ignore_progress, {"recipe": "auto"} | METHODS[name]
            )
        else:
            svm = sufl.fit_svm(compute_log_spectrum(train.x_train), train.y_train, seed=seed)
        for other, test in enumerate(datasets):
            x = test.x_train
            labels = (
                model.predict(x) if name in METHODS else sufl.predict(svm, compute_log_spectrum(x))
            )
            scores[f"{index} to {other}"] = float(np.mean(labels == test.y_train))
        del scores[f"{index} to {index}"]
    return {"accuracy": float(np.mean([*scores.values()])), "pairs": scores}


def evaluate_unseen_faults(directory, seed):
    """Exclude each fault from load 0, and measure its novelty among the windows of load 1."""
    train, test, _ = read_load_conditions(directory)
    scores = {}
    for fault in np.unique(train.y_train).tolist():
        model = fit_dataset(
            jax.random.key(seed), train.only(train.y_train != fault), ignore_progress, {}
        )
        scores[fault] = roc_auc_score(test.y_train == fault, model.novelty(test.x_train))
    return {"auroc": float(np.mean([*scores.values()])), "faults": scores}


def evaluate_spoken_digits(directory, name, seed):
    options = {"recipe": "auto"} | METHODS[name]
    return {"accuracy": sufl.evaluate(jax.random.key(seed), directory, **options).accuracy}


def plan_runs(root, seeds):
    """Map each run's name to a function of the seed, and its number of seeds."""
    runs = {}
    for kind, name in itertools.product(("ucr", "uea"), [*METHODS, *BASELINES]):
        if kind == "ucr" or name not in ("light", "MultiRocket-Hydra"):
            count = seeds if name == "signal" or kind == "uea" else 1
            runs[f"{kind}: {name}"] = partial(evaluate_in_subprocess, root / kind, name), count
    runs["large set"] = time_large_dataset, 1
    for name in ("signal", "random filters"):
        count = seeds if name == "signal" else 1
        runs[f"bearings: {name}"] = partial(evaluate_across_loads, root / "bearings", name), count
        runs[f"spoken: {name}"] = partial(evaluate_spoken_digits, root / "spoken", name), count
    runs["bearings: log spectrum"] = (
        partial(evaluate_across_loads, root / "bearings", "spectrum"),
        1,
    )
    runs["unseen fault"] = partial(evaluate_unseen_faults, root / "bearings"), 1
    for name, options in LEARNING.items():
        runs[f"learning: {name}"] = partial(evaluate_learner, root / "ucr", options), seeds
    for name, options in POOLED_LEARNING.items():
        evaluate = partial(evaluate_learner, root / "ucr", options, stride=5)
        runs[f"eight sets: {name}"] = evaluate, min(seeds, 2)
    return runs


if __name__ == "__main__":
    parser = build_study_parser(__doc__)
    parser.add_argument("--only", default="", help="only runs whose name contains this text")
    args = parser.parse_args()
    run_missing(plan_runs(Path(args.data_dir), args.seeds), args, "signals")
