import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import sufl_jax as sufl
from sufl_jax import sklearn as estimators
from sufl_jax.sklearn import LinearSVM, PatchFeatures, SparseFiltering

ITERATIVE_NAMES = ["KMeansFeatures", "OMP", "DictionaryLearning", "PredictiveSparseDecomposition"]
ITERATIVE_NAMES += ["ICA", "SparseAutoencoder", "SparseRBM"]
TRANSFORMERS = [
    pytest.param(getattr(estimators, name)(3, max_steps=2), marks=pytest.mark.slow)
    for name in ITERATIVE_NAMES
]
TRANSFORMERS += [
    getattr(estimators, name)(3) for name in ("RandomFilters", "RandomPatches", "PCAFeatures")
]


@pytest.mark.filterwarnings("ignore:PCA returns", "ignore:Skipping check")
@pytest.mark.parametrize(
    "estimator",
    [
        SparseFiltering(3, max_steps=2),
        LinearSVM(),
        estimators.RidgeClassifier(),
        estimators.KernelClassifier(),
        *TRANSFORMERS,
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_estimator_passes_sklearn_checks(estimator):
    statuses = [result["status"] for result in check_estimator(estimator)]
    assert statuses.count("passed") > 40


def test_estimator_matches_fit_layer(rng):
    table = pd.DataFrame(rng.normal(size=(30, 3)), columns=list("abc"))
    estimator = SparseFiltering(2, max_steps=3, random_state=7).set_output(transform="pandas")
    features = estimator.fit_transform(table)
    layer = sufl.fit_layer(jax.random.key(7), table, num_filters=2, max_steps=3)
    assert np.array_equal(features, sufl.extract_features(layer, table))
    assert list(features) == ["sparsefiltering0", "sparsefiltering1"]


def test_patch_features_support_grid_search_and_pickling(digits):
    pipeline = make_pipeline(PatchFeatures(learner="random", random_state=0), LinearSVM(C=0.1))
    search = GridSearchCV(clone(pipeline), {"patchfeatures__n_components": [1, 16]}, cv=2)
    search.fit(digits.x_train[:400], digits.y_train[:400])
    assert search.best_params_ == {"patchfeatures__n_components": 16}
    copy = pickle.loads(pickle.dumps(search.best_estimator_))
    assert np.array_equal(copy.predict(digits.x_test), search.predict(digits.x_test))
    assert len(copy[0].get_feature_names_out()) == 64


def test_patch_features_accept_signals(rng):
    features = PatchFeatures(3, patch_size=(5,), grid=2, learner="random")
    assert features.fit_transform(rng.normal(size=(4, 50))).shape == (4, 6)


def test_unlabeled_rows_train_only_the_transformer(rng):
    x, y = rng.normal(size=(60, 2)) + np.repeat([[-4], [4]], 30, 0), np.full(60, -1)
    y[:5], y[-5:] = 0, 1
    features = estimators.RandomFilters(8, encoder="rectifier", random_state=0)
    pipeline = make_pipeline(features, LinearSVM(unlabeled=-1)).fit(x, y)
    assert pipeline.classes_.tolist() == [0, 1]
    assert pipeline.score(x, y) == 1
    assert np.allclose(features.extractor_.preprocessing.standardization.mean, x.mean(0), atol=1e-5)


@pytest.mark.parametrize("class_weight", [None, {0: 1, 1: 4}])
@pytest.mark.parametrize(
    ("estimator", "fit"),
    [
        (LinearSVM, sufl.fit_svm),
        (estimators.RidgeClassifier, sufl.fit_ridge),
        (estimators.KernelClassifier, sufl.fit_kernel),
    ],
)
def test_classifiers_match_calibrated_fit_functions(rng, estimator, fit, class_weight):
    y = np.arange(300) % 2.0
    x = rng.normal(size=(300, 3)) + y[:, None]
    classifier = estimator(class_weight=class_weight).fit(x, y)
    scores = np.asarray(
        sufl.decision_function(fit(x, y, class_weight=class_weight, calibrate=True), x)
    )
    assert np.allclose(classifier.decision_function(x), np.diff(scores)[:, 0] / 2, atol=1e-4)
    assert np.array_equal(classifier.predict_proba(x).argmax(axis=1), classifier.predict(x))
    if class_weight is None:
        actual, expected = (
            cross_val_score(candidate, x, y, scoring="neg_log_loss", cv=2).mean()
            for candidate in (classifier, LogisticRegression())
        )
        assert actual == pytest.approx(expected, abs=0.08)
