"""Unlabeled samples in the classifier: the graph, label propagation and the whole pipeline."""

import jax
import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

import sufl_jax as sufl
from sufl_jax.classifiers.neighbor_graph import find_neighbors
from sufl_jax.classifiers.propagation import select_mixture
from sufl_jax.core.progress import ignore_progress
from sufl_jax.core.splits import rank_within_class
from sufl_jax.pipeline import semi_supervised
from sufl_jax.serialization.privacy import list_stored_samples


def make_table(rng, sizes):
    """Return overlapping Gaussian classes of `sizes` rows, with the same means in every call."""
    means, labels = (
        np.random.default_rng(1).normal(size=(6, 40)),
        np.arange(len(sizes)).repeat(sizes),
    )
    return np.float32(means[labels] + 1.5 * rng.normal(size=(len(labels), 40))), labels


@pytest.fixture(scope="module")
def raw():
    rows, _ = make_table(np.random.default_rng(2), [100] * 6)
    return sufl.fit_extractor(jax.random.key(0), rows, recipe="raw")


def test_neighbors_match_scikit_learn(rng):
    rows = rng.normal(size=(700, 5))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    distances = NearestNeighbors(n_neighbors=4).fit(rows).kneighbors()[0]
    actual = find_neighbors(np.float32(rows), 4, ignore_progress)
    np.testing.assert_allclose(
        np.linalg.norm(rows[actual] - rows[:, None], axis=2), distances, 1e-3
    )


def test_the_mixture_follows_the_informative_scores(rng):
    targets, weights = np.arange(300) % 3, np.ones(300)
    noise = rng.normal(size=(2, 300, 3))
    scores = np.stack([2 * np.eye(3)[targets] + noise[0], noise[1]])
    assert select_mixture(scores, targets, weights)[0] > 0.85
    assert select_mixture(scores[::-1], targets, weights)[1] > 0.85
    assert 0.5 < select_mixture(scores[:, :0], targets[:0], weights[:0])[1] < 0.9


@pytest.mark.parametrize(
    ("sizes", "label_count"),
    [([200] * 4, 1), ([500, 200, 60, 40], 2), ([150] * 4 + [100] * 2, 2)],
    ids=["balanced", "imbalanced", "other classes"],
)
def test_unlabeled_rows_raise_the_accuracy(key, rng, raw, sizes, label_count):
    x, y = make_table(rng, [label_count] * 4)
    unlabeled, (test, expected) = make_table(rng, sizes)[0], make_table(rng, sizes[:4])
    accuracies = [
        np.mean(sufl.fit_model(key, x, y, unlabeled=each, recipe=raw).predict(test) == expected)
        for each in (None, unlabeled)
    ]
    assert accuracies[1] > accuracies[0] + 0.03


def test_misleading_clusters_do_not_lower_the_accuracy(key, rng, raw):
    rows = rng.permutation(make_table(rng, [400] * 6)[0])
    labels = rows[:, 0] - rows[:, 1] > np.median(rows[:, 0] - rows[:, 1])
    accuracies = [
        np.mean(model.predict(rows[1200:]) == labels[1200:])
        for each in (None, rows[400:1200])
        for model in [sufl.fit_model(key, rows[:400], labels[:400], unlabeled=each, recipe=raw)]
    ]
    assert accuracies[1] > accuracies[0] - 0.01


def test_a_class_of_zero_weight_is_not_predicted(key, rng, raw):
    (x, y), (unlabeled, _) = make_table(rng, [3] * 4), make_table(rng, [200] * 4)
    model = sufl.fit_model(key, x, y, unlabeled=unlabeled, recipe=raw, sample_weight=y != 2)
    assert set(model.predict(unlabeled)) == {0, 1, 3}


def test_the_graph_is_limited_to_the_maximum_count(key, rng, raw, digits, monkeypatch):
    monkeypatch.setattr(semi_supervised, "MAX_SAMPLE_COUNT", 400)
    (x, y), (unlabeled, expected) = make_table(rng, [2] * 4), make_table(rng, [200] * 4)
    totals = {}

    def record_total(stage, done, total):
        totals[stage] = total

    model = sufl.fit_model(key, x, y, unlabeled=unlabeled, recipe=raw, progress=record_total)
    assert totals["extracting views"] == totals["finding neighbors"] == 400
    assert np.mean(model.predict(unlabeled) == expected) > 0.9
    subset = digits.only(np.isin(digits.y_train, [0, 1, 4, 6]))
    clusters = sufl.cluster_samples(key, subset.x_train, 4, recipe="raw")
    assert len(clusters) > 400
    assert sum(np.bincount(subset.y_train[clusters == c]).max() for c in range(4)) > 0.8 * len(
        clusters
    )


def test_other_recipes_and_few_unlabeled_samples_keep_the_supervised_classifier(key, rng, raw):
    (x, y), (unlabeled, _) = make_table(rng, [3] * 4), make_table(rng, [50] * 4)
    expected = sufl.fit_model(key, x, y, recipe=raw).svm.weights
    for recipe, count in (raw, 49), ("raw", 200):
        model = sufl.fit_model(key, x, y, unlabeled=unlabeled[:count], recipe=recipe)
        np.testing.assert_allclose(model.svm.weights, expected, atol=1e-4)


@pytest.mark.slow
def test_auto_gains_on_digits_with_label_free_filters(key, digits, tmp_path, xla_optimizations):
    is_labeled = rank_within_class(digits.y_train, 0)[0] < 2
    x, y, unlabeled = (
        digits.x_train[is_labeled],
        digits.y_train[is_labeled],
        digits.x_train[~is_labeled],
    )
    options = {"recipe": "auto", "components": 24, "num_filters": 32}
    baseline = sufl.fit_model(key, x, y, **options)
    model, shuffled = (
        sufl.fit_model(key, x, labels, unlabeled=unlabeled, **options)
        for labels in (y, np.roll(y, 1))
    )
    accuracies = [
        np.mean(each.predict(digits.x_test) == digits.y_test) for each in (baseline, model)
    ]
    assert accuracies[1] > accuracies[0] + 0.04
    assert jax.tree.all(jax.tree.map(np.array_equal, model.extractor, shuffled.extractor))
    assert not list_stored_samples(model)
    sufl.save(tmp_path / "model", model)
    expected = model.predict_proba(digits.x_test)
    np.testing.assert_array_equal(
        sufl.load(tmp_path / "model").predict_proba(digits.x_test), expected
    )
