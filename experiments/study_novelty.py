"""Measure novelty detection without labels: one class is normal, and all others are anomalies.

`--data-dir` contains Fashion-MNIST. `--steel` names the NEU surface defect images, and `--bearings`
the CWRU recordings, each with one directory per class; the recordings are named `loadN.mat`.
"""

from functools import partial

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import pairwise_distances_argmin_min, roc_auc_score

import sufl_jax as sufl
from experiments.common import build_study_parser, compute_runs, write_results


def iterate_tasks(args):
    """Yield a name, a dataset with a test set, and its normal classes; run i uses seed i."""
    for name, load, classes in [
        ("breast cancer", load_breast_cancer, [1, 1, 1]),
        ("digits as a table", load_digits, [1, 4, 9]),
    ]:
        x, y = load(return_X_y=True)
        yield name, sufl.Dataset(x[::2], y[::2], x[1::2], y[1::2]), classes
    x, y, x_test, y_test, *_ = sufl.data.load("fashion-mnist", args.data_dir)
    yield "Fashion-MNIST", sufl.Dataset(x[:5000], y[:5000], x_test[:1000], y_test[:1000]), [1, 4, 7]
    if args.bearings:
        data = sufl.data.load(args.bearings, split=False, variable="*DE_time", hop=4096)
        data = data.split(np.strings.find(data.train_groups, "load2") >= 0)
        yield "bearings, a new load", data, ["B021", "IR014", "OR007"]
    if args.steel:
        data = sufl.data.load(args.steel, detailed=True)
        yield "steel", data, ["crazing", "inclusion", "patches"]


def score_task(data, normal_classes, seed):
    normal_class = normal_classes[seed]
    normal, is_anomaly = data.only(data.y_train == normal_class), data.y_test != normal_class
    scores = {}
    for name, options in [("auto", {}), ("random filters", {"learner": "random"})]:
        options |= {"recipe": "auto", "groups": normal.train_groups}
        model = sufl.fit_model(jax.random.key(seed), normal.x_train, None, **options)
        scores[name] = model.novelty(data.x_test)
    train, test = (np.float32(x).reshape(len(x), -1) for x in (normal.x_train, data.x_test))
    scale = train.std(axis=0) if data.x_test.ndim == 2 else 1
    scale = np.where(scale > 0, scale, 1)
    scores["nearest neighbor"] = pairwise_distances_argmin_min(test / scale, train / scale)[1]
    return {name: round(roc_auc_score(is_anomaly, s), 3) for name, s in scores.items()} | {
        "normal class": normal_class,
        "training samples": len(train),
        "normal test samples": int(np.sum(~is_anomaly)),
        "flagged": int(np.sum(scores["auto"][~is_anomaly] > 1)),
    }


if __name__ == "__main__":
    parser = build_study_parser(__doc__, seeds=None)
    parser.add_argument("--steel")
    parser.add_argument("--bearings")
    args = parser.parse_args()
    runs = {
        name: (partial(score_task, data, classes), len(classes))
        for name, data, classes in iterate_tasks(args)
    }
    if results := compute_runs(runs, args, "novelty"):
        write_results(args.results, "novelty", results)
