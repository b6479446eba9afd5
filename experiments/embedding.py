"""Measure the embedding, few-label learning and clustering. A rerun resumes.

`--data-dir` contains CIFAR-10, `--fashion-dir` Fashion-MNIST, and `--flowers` names a directory of
flower photographs with one subdirectory per class.
"""

import time
from functools import partial

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics.cluster import contingency_matrix

import sufl_jax as sufl
from experiments.common import build_study_parser, run_missing
from sufl_jax.core.progress import ignore_progress
from sufl_jax.core.splits import rank_within_class
from sufl_jax.pipeline import semi_supervised, stages
from sufl_jax.pipeline.unlabeled import smooth_codes
from sufl_jax.preprocessing.normalization import normalize_rows
from sufl_jax.recipes.branch_selection import select_branches_without_labels
from sufl_jax.recipes.model_selection import Selection

NEIGHBOR_COUNT, TEMPERATURE = 20, 0.1


def compute_accuracy(predicted, labels):
    return round(100 * float(np.mean(predicted == labels)), 2)


def score_clusters(clusters, labels):
    counts = contingency_matrix(labels, clusters)
    return round(100 * float(counts[linear_sum_assignment(-counts)].sum()) / len(labels), 2)


def score_neighbors(data, options, seed):
    """Return the accuracy of weighted and of uniform votes of the nearest training images."""
    start = time.perf_counter()
    extractor = sufl.fit_extractor(jax.random.key(seed), data.x_train, embedding=True, **options)
    train, test = (sufl.extract_features(extractor, x) for x in (data.x_train, data.x_test))
    seconds = round(time.perf_counter() - start)
    tiles = (jax.lax.top_k(tile @ train.T, NEIGHBOR_COUNT) for tile in np.array_split(test, 20))
    similarities, indices = map(np.concatenate, zip(*tiles, strict=True))
    classes, targets = np.unique(data.y_train, return_inverse=True)
    votes = np.eye(len(classes))[targets[indices]]
    weights = {"weighted": np.exp(similarities / TEMPERATURE), "uniform": np.ones(indices.shape)}
    return {
        name: compute_accuracy(classes[np.vecmat(each, votes).argmax(1)], data.y_test)
        for name, each in weights.items()
    } | {"seconds": seconds}


def score_shared_graph(data, budgets, draws, options, seed):
    """Score `draws` draws of the labels, on one label-free graph of all training images.

    These are the stages of `fit_model` below 500 labels. Classes that the test set lacks stay
    unlabeled. The baseline is `fit_model` on the labeled images alone.
    """
    start, key, x, y = time.perf_counter(), jax.random.key(seed), data.x_train, data.y_train
    extractor = sufl.fit_extractor(key, x, recipe="auto", **options)
    extractor = select_branches_without_labels(extractor, x)
    graph = semi_supervised.build_sample_graph(key, extractor, x, ignore_progress)
    result = {"graph seconds": round(time.perf_counter() - start)}
    count = len(np.unique(y))
    codes = normalize_rows(smooth_codes(graph.graph, count))
    kmeans = KMeans(count, n_init=10, random_state=seed).fit(codes)
    result["clusters"] = score_clusters(kmeans.labels_, y[graph.indices])
    test = sufl.extract_features(extractor, data.x_test)
    for budget in budgets:
        scores = result[f"{budget} labels"] = {"with": [], "without": []}
        for draw in range(draws):
            is_labeled = (rank_within_class(y, draw)[0] < budget) & np.isin(y, data.y_test)
            subset = sufl.Dataset(x[is_labeled], y[is_labeled], data.x_test, data.y_test)
            method = stages.configure_method(subset, {})
            _, rows, classes = stages.prepare_rows(method, subset, {})
            base = stages.fit_supervised(
                key, method, Selection(extractor), rows, classes, ignore_progress, True
            )
            nodes = np.argsort(graph.indices)[is_labeled]
            arguments = graph, np.arange(len(nodes)), nodes, ignore_progress
            mixed = semi_supervised.mix_classifiers(method, base, *arguments)
            scores["with"].append(compute_accuracy(sufl.predict(mixed, test), data.y_test))
            scores["without"].append(score_model(key, subset, None, options)["accuracy"])
    return result


def score_model(key, data, unlabeled, options):
    start = time.perf_counter()
    model = sufl.fit_model(
        key, data.x_train, data.y_train, unlabeled=unlabeled, recipe="auto", **options
    )
    accuracy = compute_accuracy(model.predict(data.x_test), data.y_test)
    return {"accuracy": accuracy, "seconds": round(time.perf_counter() - start)}


def score_fit_model(data, budget, seed):
    """Score `fit_model` on `budget` labels per class, with and without the other images."""
    key, is_labeled = jax.random.key(seed), rank_within_class(data.y_train, seed)[0] < budget
    subset = data._replace(x_train=data.x_train[is_labeled], y_train=data.y_train[is_labeled])
    unlabeled = {"with": data.x_train[~is_labeled], "without": None}
    return {name: score_model(key, subset, each, {}) for name, each in unlabeled.items()}


def select_images(data, count, fractions=1.0, classes=range(10)):
    """Keep `fractions[c]` of class c among `count` training images, and test on `classes`."""
    sets = []
    for x, y, size in (data.x_train, data.y_train, count), (data.x_test, data.y_test, count // 3):
        x, y = x[-size:], np.unique(y, return_inverse=True)[1][-size:]
        mask = np.random.default_rng(0).random(size) < np.broadcast_to(fractions, 10)[y]
        sets += [x[mask], y[mask]]
    is_known = np.isin(sets[3], classes)
    return sufl.Dataset(*sets[:2], sets[2][is_known], sets[3][is_known])


def build_runs(args):
    cifar, random = sufl.data.load("cifar10", args.data_dir), {"learner": "random"}
    runs = {
        "kNN, fast": (partial(score_neighbors, cifar, {"recipe": "fast"}), args.seeds),
        "kNN, random": (partial(score_neighbors, cifar, {"recipe": "fast"} | random), 1),
        "kNN, best": (partial(score_neighbors, cifar, {"recipe": "best"}), 1),
        "CIFAR-10, graph": (partial(score_shared_graph, cifar, (4, 25), 5, {}), 1),
        "CIFAR-10, fit_model": (partial(score_fit_model, cifar, 4), 1),
    }
    subsets = {}
    if args.fashion_dir:
        fashion = sufl.data.load("fashion-mnist", args.fashion_dir)
        subsets["Fashion-MNIST"] = plain = select_images(fashion, 4000)
        subsets["imbalanced"] = select_images(fashion, 8000, np.geomspace(1, 0.1, 10))
        subsets["other classes"] = select_images(fashion, 4000, classes=range(0, 10, 2))
        runs["subset, random"] = partial(score_shared_graph, plain, (4,), 3, random), 1
        runs["subset, Fashion-MNIST, 100 labels"] = partial(score_fit_model, plain, 100), 1
    if args.flowers:
        subsets["flowers"] = flowers = sufl.data.load(args.flowers, detailed=True)
        runs["subset, flowers, 120 labels"] = partial(score_fit_model, flowers, 120), 1
    for name, data in subsets.items():
        runs[f"subset, {name}"] = partial(score_shared_graph, data, (4, 25), 3, {}), 1
    return runs


if __name__ == "__main__":
    parser = build_study_parser(__doc__, seeds=1)
    parser.add_argument("--fashion-dir")
    parser.add_argument("--flowers")
    parser.add_argument("--only", default="", help="run only the titles that contain this text")
    args = parser.parse_args()
    run_missing(build_runs(args), args, "embedding")
