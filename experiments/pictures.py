"""Evaluate ``auto`` on photographs and textures, and its novelty scores on Fashion-MNIST.

``--data-dir`` contains the directories ``flowers`` and ``steel``. Completed runs stay in the result
file, so a rerun resumes; delete the file and `--cells` to start again.
"""

import json
import tempfile
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import sufl_jax as sufl
from experiments.benchmarks.whole_run import measure_run
from experiments.common import build_study_parser, run_missing
from sufl_jax.core.splits import rank_within_class

METHODS = {
    "auto": {},
    "auto, random filters": {"recipe": "auto", "learner": "random"},
}
IMBALANCED_COUNTS = np.array([40, 400, 70, 300, 150])


def cross_validate_method(directory, options, seed):
    outcome = sufl.cross_validate(jax.random.key(seed), directory, seed=seed, **options)
    return {"accuracy": outcome.accuracy.value, "calibration_error": outcome.calibration_error}


@cache
def extract_resnet_features(directory):
    from experiments import resnet

    data = sufl.data.load(directory, split=False)
    return data, resnet.extract_features(data.train_names), resnet.make_classifier()


def cross_validate_resnet(directory, seed):
    """Cross-validate ResNet-18 features on the same folds as `cross_validate_method`."""
    data, rows, classifier = extract_resnet_features(directory)
    correct_count = 0
    for fold in data._replace(train_names=np.arange(len(rows))).folds(5, seed):
        classifier.fit(rows[fold.train_names], fold.y_train)
        correct_count += int(np.sum(classifier.predict(rows[fold.test_names]) == fold.y_test))
    return {"accuracy": correct_count / len(rows)}


def evaluate_imbalanced(directory, options, seed):
    data = sufl.data.load(directory, split=False)
    paths, y = data.train_names, data.y_train
    train = rank_within_class(y, seed)[0] < IMBALANCED_COUNTS[np.unique(y, return_inverse=True)[1]]
    model = sufl.fit_model(jax.random.key(seed), paths[train], y[train], **options)
    return {"balanced_accuracy": balanced_accuracy_score(y[~train], model.predict(paths[~train]))}


def measure_command(source, data_dir, seed):
    """Return the scores and sizes of `sufl run`, but no time, since a study may share the CPU."""
    with tempfile.TemporaryDirectory() as out:
        run = measure_run(source, data_dir, "--seed", seed, "--out", out)
        del run["seconds"]
        metrics = json.loads(Path(out, "metrics.json").read_bytes())
        run["model_mb"] = round(Path(out, "model.sufl").stat().st_size / 1e6, 1)
    return run | {name: metrics[name] for name in ("calibration_error", "choices")}


def evaluate_novelty(data_dir, label):
    """Measure novelty detection of class `label`, after training on 500 images per other class."""
    data = sufl.data.load("fashion-mnist", data_dir).subset(500)
    is_seen = data.y_train != label
    model = sufl.fit_model(jax.random.key(label), data.x_train[is_seen], data.y_train[is_seen])
    novelty, unseen = model.novelty(data.x_test), data.y_test == label
    flagged = {"flagged": np.mean(novelty[unseen] > 1), "false": np.mean(novelty[~unseen] > 1)}
    return {"auroc": roc_auc_score(unseen, novelty)} | flagged


def plan_runs(args):
    """Map each run's name to a function of the seed or class index, and its number of calls."""
    runs = {}
    for name in ("flowers", "steel"):
        directory = Path(args.data_dir, name)
        runs[f"{name}: ResNet-18"] = partial(cross_validate_resnet, directory), args.seeds
        for method, options in METHODS.items():
            seeds = 1 if "random" in method else args.seeds
            runs[f"{name}: {method}"] = partial(cross_validate_method, directory, options), seeds
    for method in METHODS:
        run = partial(evaluate_imbalanced, Path(args.data_dir, "flowers"), METHODS[method])
        runs[f"lopsided: {method}"] = run, args.seeds
    runs["fashion: command"] = partial(measure_command, "fashion-mnist", args.fashion_dir), 1
    runs["fashion: left out"] = partial(evaluate_novelty, args.fashion_dir), 10
    runs["cifar10: command"] = partial(measure_command, "cifar10", args.cifar_dir), 1
    return runs


if __name__ == "__main__":
    parser = build_study_parser(__doc__)
    parser.add_argument("--fashion-dir", help="a local copy of Fashion-MNIST")
    parser.add_argument("--cifar-dir", help="a local copy of CIFAR-10")
    parser.add_argument("--only", default="", help="only runs whose name contains this text")
    args = parser.parse_args()
    run_missing(plan_runs(args), args, "pictures")
