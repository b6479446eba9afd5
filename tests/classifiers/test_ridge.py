import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import sufl_jax as sufl
from sufl_jax import sklearn as estimators
from sufl_jax.classifiers import centered_rows, linear, ridge, ridge_solver
from sufl_jax.core.splits import sample_stratified

WIDE, TALL = 50, 250  # row counts for 64 features


@pytest.fixture(scope="module")
def pixels(digits):
    return digits.x_train.reshape(-1, 64).astype(float), digits.y_train


def compute_sklearn_scores(x, y, test, alpha, weights=None, class_weight=None):
    scale = StandardScaler().fit(x, sample_weight=weights).transform
    baseline = RidgeClassifier(alpha, class_weight=class_weight).fit(scale(x), y, weights)
    return baseline.decision_function(scale(test))


@pytest.mark.parametrize("count", [WIDE, TALL])
@pytest.mark.parametrize("solver", ["closed", "descent"])
def test_scores_match_scikit_learn(pixels, rng, count, solver, monkeypatch):
    monkeypatch.setattr(ridge, "_is_closed_form_cheaper", lambda *_: solver == "closed")
    x, y = (item[:count] for item in pixels)
    for weights, class_weight in [(None, None), (rng.uniform(0.2, 3, count), {3: 4.0, 5: 0.5})]:
        fit = sufl.fit_ridge(x, y, alpha=7, sample_weight=weights, class_weight=class_weight)
        expected = compute_sklearn_scores(x, y, x, 7, weights, class_weight)
        error = reference.relative_error(sufl.decision_function(fit, x), expected)
        assert error < (1e-4 if solver == "closed" else 0.01)


def test_row_blocks_match_scikit_learn(rng, monkeypatch):
    monkeypatch.setattr(centered_rows, "get_rows_per_block", lambda _: 1)
    for shape in [(300, 320), (300, 20)]:
        x, y = rng.normal(size=shape), np.arange(300) % 3
        scores = sufl.decision_function(sufl.fit_ridge(x, y, alpha=30), x)
        assert reference.relative_error(scores, compute_sklearn_scores(x, y, x, 30)) < 1e-4


@pytest.mark.parametrize("count", [WIDE, TALL])
@pytest.mark.parametrize("grouped", [False, True])
def test_alpha_and_validation_scores_match_refits(pixels, rng, count, grouped, monkeypatch):
    monkeypatch.setattr(ridge_solver, "ALPHAS", 10.0 ** np.arange(-6, 0, 1.5))
    monkeypatch.setattr(
        linear, "calibrate_classifier", lambda fit, problem, validation: (fit, validation)
    )
    x, y = pixels[0][:count], pixels[1][:count] % 3
    groups, weights = rng.integers(12, size=count), rng.uniform(0.5, 2, count)
    groups = groups if grouped else np.arange(count)
    fit, validation = sufl.fit_ridge(
        x, y, standardize=False, groups=groups, sample_weight=weights, calibrate=True
    )
    rows, signs = reference.normalize_rows(x), 2 * np.eye(3)[y] - 1

    def compute_refit_scores(alpha):
        scores = np.zeros(signs.shape)
        for mask in (groups == group for group in set(groups)):
            baseline = Ridge(alpha).fit(rows[~mask], signs[~mask], weights[~mask])
            scores[mask] = rows[mask] @ baseline.coef_.T + baseline.intercept_
        return scores

    scores = [compute_refit_scores(fit.alpha * factor) for factor in (1, 10**-1.5, 10**1.5)]
    assert reference.relative_error(validation.scores, scores[0][validation.rows]) < 1e-3
    assert np.argmin([weights @ ((item - signs) ** 2).sum(1) for item in scores]) == 0


def test_large_problem_selects_alpha_on_subset(pixels, monkeypatch):
    x, y = pixels
    full_fit = sufl.fit_ridge(x, y, calibrate=True)
    monkeypatch.setattr(ridge, "MAX_SEARCH_ROWS", 60)
    for order in (6000, 0):
        monkeypatch.setattr(ridge, "MAX_CLOSED_FORM_ORDER", order)
        monkeypatch.setattr(ridge, "ORDER_PER_CLASS", 0)
        fit = sufl.fit_ridge(x, y, calibrate=True)
        assert np.mean(sufl.predict(fit, x) == sufl.predict(full_fit, x)) > 0.96
        assert fit.sharpness == pytest.approx(full_fit.sharpness, rel=0.3)


@pytest.mark.parametrize("fraction", [4e-7, 1e-4])
def test_many_wide_rows_of_low_rank_are_solved_accurately(rng, monkeypatch, fraction):
    x = rng.normal(size=(400, 3)) @ rng.normal(size=(3, 500))
    y, alpha = np.arange(400) % 2 + (x[:, 0] > 0), fraction * x.size
    monkeypatch.setattr(ridge, "MAX_SEARCH_ROWS", 100)
    scores = sufl.decision_function(sufl.fit_ridge(x, y, alpha=alpha), x)
    assert np.abs(scores - compute_sklearn_scores(x, y, x, alpha)).max() < 0.02


@pytest.mark.parametrize("has_memory", [True, False])
def test_subset_alpha_matches_fit_on_subset(rng, monkeypatch, has_memory):
    y, weights = np.arange(90) % 3, rng.uniform(0.5, 2, 90)
    x = rng.normal(size=(90, 8)) @ rng.normal(size=(8, 100)) + rng.normal(size=(3, 100))[y] / 9
    x += rng.normal(size=x.shape) + 3
    options, subset = {"standardize": False}, sample_stratified(y, 48, min_count=16)
    subset_fit = sufl.fit_ridge(x[subset], y[subset], sample_weight=weights[subset], **options)
    expected = sufl.fit_ridge(x, y, alpha=subset_fit.alpha, sample_weight=weights, **options)
    monkeypatch.setattr(ridge, "MAX_SEARCH_ROWS", 48)
    monkeypatch.setattr(
        ridge.memory, "has_memory_capacity", lambda size: has_memory or size == 12 * 90**2
    )
    fit = sufl.fit_ridge(x, y, sample_weight=weights, **options)
    assert fit.alpha == pytest.approx(subset_fit.alpha, rel=1e-4)
    assert reference.relative_error(fit.weights, expected.weights) < 1e-3


@pytest.mark.parametrize("count", [WIDE, TALL])
def test_jit_and_vmap_match_eager_fit(pixels, count):
    x, y = (item[:count] for item in pixels)
    jitted = jax.jit(lambda x, y: sufl.fit_ridge(x, y, num_classes=10))(x, y)
    assert jitted.alpha == pytest.approx(sufl.fit_ridge(x, y).alpha, rel=1e-3)
    batched = jax.vmap(lambda alpha: sufl.fit_ridge(x, y, alpha=alpha))(jnp.array([1.0, 50.0]))
    assert (
        reference.relative_error(batched.weights[1], sufl.fit_ridge(x, y, alpha=50).weights) < 1e-3
    )


def test_weighted_svm_matches_linear_svc(pixels, rng):
    x, y = pixels[0][:TALL], pixels[1][:TALL] % 4 == 0
    weights = rng.uniform(0, 3, TALL)
    scaled = StandardScaler().fit(x, sample_weight=weights).transform(x)
    balance = weights.sum() / 2 / np.bincount(y, weights)
    baseline = LinearSVC(C=0.01, dual=False, tol=1e-8).fit(scaled, y, weights * balance[1 * y])
    svm = sufl.fit_svm(x, y, C=0.01, class_weight="balanced", sample_weight=weights)
    scores = sufl.decision_function(svm, x)[:, 1]
    assert reference.relative_error(scores, baseline.decision_function(scaled)) < 0.01


@pytest.mark.parametrize("kind", [estimators.LinearSVM, estimators.RidgeClassifier])
@pytest.mark.parametrize("classes", [2, 3])
def test_coefficients_apply_to_unscaled_features(rng, kind, classes):
    y = np.arange(60) % classes
    x = (rng.normal(size=(60, 3)) + y[:, None]) * [1e-9, 1, 50] + [0, 1e7, 0]
    fitted = kind(class_weight="balanced").fit(x, y)
    scores = (x @ fitted.coef_.T + fitted.intercept_).squeeze()
    assert fitted.coef_.shape == (1 if classes == 2 else 3, 3)
    assert np.allclose(scores, fitted.decision_function(x), atol=1e-4)


@pytest.mark.parametrize("fit", [sufl.fit_svm, sufl.fit_ridge])
def test_balanced_weights_improve_minority_class_accuracy(fit):
    rng = np.random.default_rng(5)

    def draw_features(y):
        return rng.normal(size=(len(y), 400)) + 0.2 * y[:, None] + 1

    y, test_labels = 1 * (np.arange(220) < 20), np.arange(600) % 2
    x, test = draw_features(y), draw_features(test_labels)
    default, balanced = fit(x, y), fit(x, y, class_weight="balanced", calibrate=True)
    accuracies = [np.mean(sufl.predict(item, test) == test_labels) for item in (default, balanced)]
    assert accuracies[1] > max(0.8, accuracies[0] + 0.05)


@pytest.mark.parametrize("x", [np.eye(3), np.ones((3, 2)), np.ones((3, 5))])
def test_one_row_per_class_is_fitted(x):
    scores = sufl.decision_function(sufl.fit_ridge(x, [1, 2, 3], calibrate=True), x)
    assert np.array_equal(np.round(scores, 4) == np.round(scores, 4).max(), x @ x.T > 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0}, "alpha must"),
        ({"sample_weight": [1, 2]}, "expected 4 sample weights"),
        ({"sample_weight": [1, 1, 1, -1]}, "negative"),
        ({"sample_weight": [1, 1, 0, 0]}, "nonzero in at least two classes"),
        ({"sample_weight": [1, 1, 1, np.nan]}, "NaN"),
        ({"class_weight": "equal"}, "'balanced' or a dict"),
        ({"class_weight": {"c": 2}}, "choose from a, b"),
        ({"groups": [1, 2]}, "expected 4 groups"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_ridge(np.eye(4), list("aabb"), **options)


def test_damping_limits_scale_of_nearly_constant_columns(rng):
    y = np.arange(400) % 2
    rare = rng.normal(size=(400, 200)) * np.where(np.arange(400) < 10, 1e-4, 0.05)[:, None]
    x = np.c_[rng.normal(size=(400, 200)) + y[:, None], rare]
    default, damped = (sufl.fit_ridge(x[:10], y[:10], damping=d, modest=True) for d in (0, 0.1))
    assert (
        np.mean(sufl.predict(default, x) == y) < 0.7 < 0.95 < np.mean(sufl.predict(damped, x) == y)
    )
    scale = x[:10].std(0) + 0.1 * x[:10].std(0).mean()
    baseline = RidgeClassifier(damped.alpha).fit(x[:10] / scale, y[:10])
    scores = sufl.decision_function(damped, x)[:, 1]
    assert reference.relative_error(scores, baseline.decision_function(x / scale)) < 1e-3
    assert default.alpha <= 400 * 1.001  # the mean squared norm of a standardized row
