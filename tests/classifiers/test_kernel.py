import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles

import sufl_jax as sufl
from sufl_jax.classifiers import linear
from sufl_jax.classifiers.kernel import conjugate_gradient, gaussian, gram, kernel_fit


@pytest.fixture(scope="module")
def pixels(digits):
    return digits.x_train[:300].reshape(-1, 64).astype(float), digits.y_train[:300]


@pytest.fixture
def iterative_solver(monkeypatch):
    monkeypatch.setattr(kernel_fit, "MAX_EXACT_ROWS", 100)
    monkeypatch.setattr(kernel_fit, "RANK", 80)
    monkeypatch.setattr(gram, "MAX_BLOCK_SIZE", 64)
    monkeypatch.setattr(conjugate_gradient, "TOLERANCE", 1e-5)


def compute_reference_kernel(x, gamma, weights):
    rows = reference.normalize_rows(x)
    rows = rows - np.average(rows, 0, weights)
    rows /= np.average((rows * rows).sum(1), 0, weights) ** 0.5
    return np.exp(-gamma / 2 * cdist(rows, rows, "sqeuclidean"))


def compute_reference_scores(matrix, y, alpha, weights):
    """Score all rows by solving the bordered system of the rows with positive weight."""
    used, signs = weights > 0, 2.0 * (y[:, None] == np.unique(y)) - 1
    system = np.pad(
        matrix[used][:, used] + np.diag(alpha / weights[used]), (0, 1), constant_values=1
    )
    system[-1, -1] = 0
    solution = np.linalg.solve(system, np.pad(signs[used], [(0, 1), (0, 0)]))
    return matrix[:, used] @ solution[:-1] + solution[-1]


@pytest.mark.parametrize("solver", ["closed", "blocks"])
def test_scores_match_float64(pixels, rng, solver, request):
    if solver == "blocks":
        request.getfixturevalue("iterative_solver")
    (x, y), weights = pixels, rng.uniform(0.2, 3, 300) * (np.arange(300) % 7 > 0)
    fit = sufl.fit_kernel(x, y, alpha=0.2, gamma=1.5, standardize=False, sample_weight=weights)
    expected = compute_reference_scores(compute_reference_kernel(x, 1.5, weights), y, 0.2, weights)
    assert fit.status == sufl.Status.CONVERGED
    assert reference.relative_error(sufl.decision_function(fit, x), expected) < 1e-3
    assert reference.relative_error(jax.jit(lambda fit: fit(x))(fit), expected) < 1e-3


def test_landmarks_match_nystrom_fit_on_all_rows(pixels, iterative_solver):
    x, y = pixels
    fit = sufl.fit_kernel(x, y, alpha=0.2, gamma=1.0, standardize=False, landmarks=90)
    support_indices = cdist(fit.support.values, fit.embedding(x).values).argmin(1)
    assert (len(set(support_indices)), len(set(y[support_indices]))) == (90, 10)
    full_kernel = compute_reference_kernel(x, 1.0, np.ones(300))
    low_rank = full_kernel[:, support_indices] @ np.linalg.solve(
        full_kernel[support_indices][:, support_indices], full_kernel[support_indices]
    )
    expected = compute_reference_scores(low_rank, y, 0.2, np.ones(300))
    assert reference.relative_error(sufl.decision_function(fit, x), expected) < 0.01


@pytest.mark.parametrize("solver", ["closed", "blocks"])
def test_validation_scores_match_refits(pixels, solver, request, monkeypatch):
    if solver == "blocks":
        request.getfixturevalue("iterative_solver")
    monkeypatch.setattr(linear, "calibrate_classifier", lambda fit, problem, scores: scores)
    (x, y), groups = pixels, np.arange(300) // 10
    options = {"alpha": 0.1, "gamma": 1.0, "standardize": False}
    rows, scores = sufl.fit_kernel(x, y, groups=groups, calibrate=True, **options)
    mask = np.isin(groups, groups[rows if solver == "blocks" else rows[:1]])
    expected = compute_reference_scores(
        compute_reference_kernel(x, 1.0, np.ones(300)), y, 0.1, 1.0 * ~mask
    )
    assert reference.relative_error(scores[mask[rows]], expected[rows[mask[rows]]]) < 1e-3


def test_wide_rows_are_quantized_and_independent_of_product_dtype(rng, monkeypatch):
    x = rng.laplace(size=(40, 6)) @ rng.laplace(size=(6, gaussian.MIN_QUANTIZED_WIDTH)) + 1
    support = sufl.fit_kernel(x, np.arange(40) % 2, gamma=1.0, standardize=False).support
    assert support.values.dtype == np.int8
    monkeypatch.setattr(gaussian, "MAX_TERM_COUNT", 3000)
    dtypes = np.float32, np.int8, jnp.bfloat16
    first, *others = (gaussian.compute_kernel(support, support, 1.0, dtype) for dtype in dtypes)
    assert np.abs(first - compute_reference_kernel(x, 1.0, np.ones(40))).max() < 2e-3
    assert np.allclose(others, first, atol=1e-5)


@pytest.mark.parametrize("standardize, landmarks", [(False, None), (True, None), (False, 150)])
def test_sketched_kernel_has_exact_first_order_term(
    pixels, iterative_solver, monkeypatch, tmp_path, standardize, landmarks
):
    monkeypatch.setattr(kernel_fit, "SKETCH_WIDTH", 20)
    (x, y), weights = pixels, 1.0 * (np.arange(300) % 7 > 0)
    options = {"standardize": standardize, "landmarks": landmarks, "sample_weight": weights}
    fit = sufl.fit_kernel(x, y, alpha=0.2, gamma=1.5, **options)
    rows = np.float64(fit.scaling(x))
    rows -= np.average(rows, 0, weights)
    rows /= np.average((rows * rows).sum(1), 0, weights) ** 0.5
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    sums = (rows * fit.embedding.signs) @ (np.arange(64)[:, None] % 20 == np.arange(20))
    sketches, origin_kernel = lengths * reference.normalize_rows(sums), np.exp(-0.75 * lengths**2)
    higher_order = np.exp(1.5 * sketches @ sketches.T) - 1.5 * sketches @ sketches.T
    support_indices = cdist(fit.support.values, sketches).argmin(1)
    assert fit.support.values.shape == (landmarks or weights.sum(), 20)
    if landmarks:
        higher_order = higher_order[:, support_indices] @ np.linalg.solve(
            higher_order[support_indices][:, support_indices], higher_order[support_indices]
        )
    expected = compute_reference_scores(
        origin_kernel * (higher_order + 1.5 * rows @ rows.T) * origin_kernel.T, y, 0.2, weights
    )
    sufl.save(tmp_path / "m", fit)
    for scores in sufl.decision_function(sufl.load(tmp_path / "m"), x), jax.jit(fit.__call__)(x):
        assert reference.relative_error(scores, expected) < (0.01 if landmarks else 1e-3)


def test_default_options_classify_circles_and_round_trip(key, tmp_path, command):
    x, y = make_circles(400, noise=0.05, factor=0.7, random_state=0)
    model = sufl.fit_model(key, x[:200], y[:200], recipe="raw", classifier="kernel")
    assert np.mean(model.predict(x[200:]) == y[200:]) > 0.97
    assert model.predict_proba(x[200:])[np.arange(200), y[200:]].mean() > 0.85
    sufl.save(tmp_path / "m", model)
    assert np.array_equal(sufl.load(tmp_path / "m").predict_proba(x), model.predict_proba(x))
    assert "kept rows: 200" in command("inspect", tmp_path / "m")[1]
    sufl.export(tmp_path / "m.jax", model)
    exported = jax.export.deserialize(bytearray((tmp_path / "m.jax").read_bytes()))
    assert np.allclose(exported.call(np.float32(x)), model.predict_proba(x), atol=2e-3)


def test_matrix_above_memory_budget_is_memory_mapped(
    pixels, iterative_solver, monkeypatch, cpu_profile
):
    expected = sufl.fit_kernel(*pixels, alpha=0.1, gamma=1.0).coefs
    monkeypatch.setattr(gram.memory, "has_memory_capacity", lambda _: False)
    actual = sufl.fit_kernel(*pixels, alpha=0.1, gamma=1.0)
    assert isinstance(actual.support.values, np.memmap)
    assert reference.relative_error(actual.coefs, expected) < 1e-3


def test_vmap_over_gamma_matches_single_fit(pixels):
    x, y = pixels
    fits = jax.vmap(lambda gamma: sufl.fit_kernel(x, y, gamma=gamma, alpha=0.1))(
        jnp.array([1, 2.0])
    )
    expected = sufl.fit_kernel(x, y, gamma=2, alpha=0.1).coefs
    assert reference.relative_error(fits.coefs[1], expected) < 1e-3


@pytest.mark.parametrize("x", [np.eye(3), np.ones((3, 2))])
def test_one_row_per_class_is_fitted(x):
    scores = sufl.decision_function(sufl.fit_kernel(x, [1, 2, 3], calibrate=True), x)
    assert np.array_equal(scores > scores.max() - 1e-3, x @ x.T > 0)


def test_row_limit_is_checked_before_feature_learning(key):
    rows = np.zeros((200_001, 1), np.uint8)
    with pytest.raises(ValueError, match="landmarks is at most 99,999"):
        sufl.fit_model(key, rows, np.arange(len(rows)) % 2, recipe=print, classifier="kernel")


@pytest.mark.parametrize("option", ["alpha", "gamma", "landmarks"])
def test_invalid_options_raise(option):
    with pytest.raises(ValueError, match=f"{option} must"):
        sufl.fit_kernel(np.eye(4), list("aabb"), **{option: 0})
