import jax
import numpy as np
import pytest
import reference
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import sufl_jax as sufl
from sufl_jax.classifiers import preconditioner
from sufl_jax.core import devices


@pytest.fixture(scope="module")
def pixels(digits):
    return digits.x_train.reshape(-1, 64), digits.y_train, digits.x_test.reshape(-1, 64)


@pytest.mark.parametrize(("C", "standardize"), [(0.002, True), (0.1, True), (10, False)])
def test_scores_match_linear_svc(pixels, C, standardize):
    x, y, test = pixels
    scale = (
        StandardScaler().fit(x).transform
        if standardize
        else lambda r: reference.normalize_rows(1.0 * r)
    )
    baseline = LinearSVC(C=C, dual=False, tol=1e-8).fit(scale(x), y)
    svm = sufl.fit_svm(x, y, C=C, standardize=standardize)
    scores = sufl.decision_function(svm, test)
    assert reference.relative_error(scores, baseline.decision_function(scale(test))) < 0.01
    assert np.mean(sufl.predict(svm, test) == baseline.predict(scale(test))) > 0.995


def test_imbalanced_classes_converge_in_few_steps(rng):
    y = rng.choice(30, 1500, p=np.geomspace(1, 20, 30) / np.geomspace(1, 20, 30).sum())
    x = 1 + rng.normal(size=(30, 80))[y] / 3 + rng.normal(size=(1500, 80))
    steps, signs = [], 2 * (y[:, None] == np.arange(30)) - 1
    svm = sufl.fit_svm(x, y, C=2, standardize=False, progress=lambda *report: steps.append(report))
    baseline = LinearSVC(C=2, dual=False, tol=1e-8).fit(reference.normalize_rows(x), y)

    def compute_loss(weights, bias):
        slack = np.maximum(1 - signs * (reference.normalize_rows(x) @ weights.T + bias), 0)
        return 2 * (slack**2).sum() + ((weights**2).sum() + (bias**2).sum()) / 2

    assert compute_loss(*map(np.array, (svm.weights, svm.bias))) < 1.0001 * compute_loss(
        baseline.coef_, baseline.intercept_
    )
    assert len(steps) < 30


def test_sketched_preconditioner_matches_exact_solution(pixels, monkeypatch):
    x, y, _ = pixels
    exact = sufl.fit_svm(x, y, C=0.01)
    monkeypatch.setattr(preconditioner, "MAX_RANK", 16)
    assert reference.relative_error(sufl.fit_svm(x, y, C=0.01).weights, exact.weights) < 0.02


@pytest.mark.parametrize(("C", "standardize"), [(0.002, True), (1, False)])
def test_column_tiles_match_untiled_solution(pixels, C, standardize, monkeypatch):
    x, y = pixels[0][:100, :61], pixels[1][:100]
    untiled = sufl.fit_svm(x, y, C=C, standardize=standardize)
    monkeypatch.setattr(devices, "CPU", devices.CPU._replace(tile_floats=3600))  # 9 tiles of 7
    tiled = sufl.fit_svm(x.astype(np.float16), y, C=C, standardize=standardize)
    assert reference.relative_error(tiled.weights, untiled.weights) < 2e-3


def test_selected_c_is_accurate_and_refitted_on_all_rows(pixels, digits):
    x, y, test = pixels
    svm = sufl.fit_svm(x, y)
    assert np.mean(sufl.predict(svm, test) == digits.y_test) > 0.94
    assert reference.relative_error(svm.weights, sufl.fit_svm(x, y, C=svm.C).weights) < 0.03


@pytest.mark.parametrize(
    "classes",
    [
        np.array([42, 3, 7]),
        np.array(["cat", "猫", "=1"]),
        np.array(["x", "y", "z"], object),
        np.array([0.5, -1.0, 2**60]),
        np.array(["2020", "2021", "2022"], "datetime64[ns]"),
    ],
)
def test_predictions_preserve_label_values(classes):
    x, labels = np.tile(np.eye(3), (2, 1)), np.tile(classes, 2)
    assert np.array_equal(sufl.predict(sufl.fit_svm(x, labels), x), labels)


def test_constant_features_predict_majority_class():
    svm = sufl.fit_svm(np.ones((6, 3)), [1, 1, 1, 1, 2, 2])
    assert sufl.predict(svm, np.ones((1, 3))).tolist() == [1]


def test_scores_are_differentiable(pixels):
    x, y, _ = pixels
    svm = sufl.fit_svm(x, y, C=0.002)
    grad = jax.grad(lambda row: sufl.decision_function(svm, row[None])[0, 3])(np.ones(64))
    assert np.allclose(grad, svm.weights[3] * svm.scaling.scale)


@pytest.mark.parametrize(
    ("x", "y", "C", "message"),
    [
        (np.eye(3), [1, 1, 1], 1, "one class"),
        (np.eye(3), [1, 2], 1, "expected 3 labels"),
        (np.eye(3), [1, 2, np.nan], 1, "NaN"),
        (np.eye(3), ["a", "b", None], 1, "None"),
        (np.eye(3), [1, 2, 3], 0, "C must"),
        (np.full((2, 2), np.nan), [1, 2], 1, "NaN"),
        (np.ones((0, 2)), [], 1, "empty"),
        (np.eye(2) * 1j, [1, 2], 1, "complex"),
    ],
)
def test_invalid_input_raises(x, y, C, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_svm(x, y, C=C)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("unit", [1e-300, 1e300])
def test_values_outside_float32_range_are_fitted(unit, standardize):
    x = unit * np.array([[1.0, 0], [0, 1]])
    assert sufl.predict(sufl.fit_svm(x, [1, 2], C=1, standardize=standardize), x).tolist() == [1, 2]
