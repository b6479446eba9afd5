"""Fits under `jit` and `vmap` match eager calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference

import sufl_jax as sufl
from sufl_jax import registry
from sufl_jax.classifiers import preconditioner

KEYS = jax.random.split(jax.random.key(0), 2)
TINY = {"num_filters": 4, "num_patches": 300, "max_steps": 2}


@pytest.fixture(scope="module")
def x():
    return reference.make_sparse_data(np.random.default_rng(0), 8, 6, 300)[1] * np.arange(
        1, 7, dtype="f"
    )


def assert_close(actual, expected, tolerance=2e-3):
    assert np.shape(actual) == np.shape(expected)
    assert reference.relative_error(actual, np.asarray(expected)) < tolerance


@pytest.mark.parametrize(
    ("name", "count"), [*((n, 4) for n in registry.COMPONENTS["learner"]), ("ica", 8)]
)
def test_every_jitted_learner_matches_eager(name, count, key, x):
    steps = {} if name in ("random", "patches", "pca") else {"max_steps": 2}
    learn = partial(registry.find_component("learner", name), num_filters=count, **steps)
    eager, jitted = learn(key, x), jax.jit(learn)(key, x)
    assert jitted.status is eager.status
    assert_close(jitted.filters, eager.filters)
    assert np.allclose(jitted.history, eager.history, rtol=2e-3)


def test_rank_deficiency_is_detected_under_jit(key, x):
    flat = x - x.mean(1, keepdims=True)
    ica = partial(sufl.learners.learn_ica, num_filters=6, max_steps=2)
    assert_close(jax.jit(ica)(key, flat).filters, ica(key, flat).filters)
    pca = jax.jit(partial(sufl.learners.learn_pca, num_filters=9))(key, flat)
    assert np.allclose(np.linalg.norm(pca.filters, axis=1), [1, 1, 1, 1, 1, 0])


def test_vmap_over_seeds_and_lambda(x):
    def fit(key, weight_decay):
        return sufl.learn_filters(key, x, 4, weight_decay=weight_decay, max_steps=3, snapshots=[1])

    lambdas = jnp.array([0.01, 10.0])
    swept = jax.vmap(jax.vmap(fit, (None, 0)), (0, None))(KEYS, lambdas)
    assert (swept.status == "step limit").tolist() == [[True, True]] * 2
    for i, j in np.ndindex(2, 2):
        eager = fit(KEYS[i], float(lambdas[j]))
        assert_close(swept.filters[i, j], eager.filters)
        assert_close(swept.snapshots[1][i, j], eager.snapshots[1])


def test_vmap_over_captured_values():
    def solve(target, rate):
        options = {"optimizer": optax.sgd(rate), "max_steps": 1}
        return sufl.minimize(lambda w: jnp.sum((w - target) ** 2), jnp.zeros(1), **options).params

    values = jnp.array([0.1, 0.2])
    assert np.allclose(jax.vmap(solve, (0, None))(values, 0.5).ravel(), values)
    assert np.allclose(jax.vmap(solve, (None, 0))(0.5, values).ravel(), values)


def test_each_batch_element_has_an_independent_status():
    def solve(start):
        return sufl.minimize(lambda w: 1 + jnp.sum(jnp.sqrt(w + 2) * w**2), start, max_steps=30)

    solutions = jax.jit(jax.vmap(solve))(jnp.array([[1.0], [0.0], [-3.0]]))
    statuses = [sufl.Status.from_code(code) for code in solutions.status.code]
    assert statuses == ["converged", "zero gradient", "not finite"]
    assert solutions.history.shape == (3, 31)
    assert solutions.history[0, -1] == pytest.approx(1, abs=1e-5)


def test_optax_and_whitening_under_jit(key, x):
    learn = partial(sufl.learn_filters, num_filters=4, optimizer=optax.adam(0.1), max_steps=12)
    assert_close(jax.jit(learn)(key, x).history, learn(key, x).history)
    whiten = partial(sufl.fit_whitening, components=3)
    assert_close(jax.jit(whiten)(x).matrix, whiten(x).matrix)


@pytest.mark.parametrize(
    "fit",
    [
        partial(sufl.fit_layer, **TINY),
        partial(sufl.fit_stack, layers=[{"patch_size": 3}, {}], learner="omp", **TINY),
        partial(sufl.fit_second_order, components=3, mirror=True, **TINY),
        partial(sufl.fit_pcanet, num_filters=2, second_filters=2),
    ],
    ids=lambda fit: fit.func.__name__,
)
def test_jitted_extractors_match_eager_with_an_outlier(fit, key, digits):
    images = digits.x_train[:40].astype("f")
    images[3, 4, 4] = 65535
    eager, jitted = fit(key, images), jax.jit(fit)(key, images)
    assert jax.tree.structure(eager) == jax.tree.structure(jitted)
    features = (
        np.float32(sufl.extract_features(extractor, images)) for extractor in (jitted, eager)
    )
    assert_close(*features, tolerance=0.02)


def fit_and_predict(key, samples, labels, test):
    model = sufl.fit_model(key, samples, labels, C=0.1, num_classes=10, **TINY)
    scores = sufl.decision_function(model.svm, sufl.extract_features(model.extractor, test))
    return scores, model.predict(test)


def test_fit_and_predict_lower_to_one_accelerator_program(key, digits, float32_responses):
    arguments = key, digits.x_train[:200], digits.y_train[:200], digits.x_test[:50]
    (scores, labels), (eager, eager_labels) = (
        jax.jit(fit_and_predict)(*arguments),
        fit_and_predict(*arguments),
    )
    assert_close(scores, eager, tolerance=0.02)
    assert np.mean(labels == eager_labels) >= 0.96
    text = jax.export.export(jax.jit(fit_and_predict), platforms=["cuda", "tpu"])(
        *arguments
    ).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    operations = [line for line in text.splitlines() if not line.startswith("#loc")]
    assert [line for line in operations if "callback" in line] == []
    assert len(products) > 10
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []


def test_the_sketched_svm_under_vmap_over_c(digits, monkeypatch):
    monkeypatch.setattr(preconditioner, "MAX_RANK", 16)
    rows, labels = digits.x_train[:300].reshape(300, -1), digits.y_train[:300].astype(str)
    swept = jax.vmap(lambda C: sufl.fit_svm(rows, labels, C=C))(jnp.array([0.001, 0.03]))
    for weights, C in zip(swept.weights, (0.001, 0.03), strict=True):
        assert_close(weights, sufl.fit_svm(rows, labels, C=C).weights, tolerance=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "C is required"), ({"recipe": "fast", "components": 3}, "pass mirror")],
)
def test_model_selection_under_a_trace_raises(options, message, key, digits):
    def fit(x):
        return sufl.fit_model(key, x, digits.y_train[:40], learner="random", **options)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(fit, digits.x_train[:40])
