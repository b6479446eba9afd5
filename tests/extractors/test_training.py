"""Trainable parameters, and training on pooled features."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sufl_jax as sufl
from sufl_jax.extractors import training

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(16, 12, 12, 3), dtype=np.uint8)
IMAGES[0], IMAGES[1, :7] = 0, 255  # blank regions put square roots at zero
SIGNALS = RNG.normal(size=(16, 40, 1)).astype(np.float32) * (np.arange(16) > 0)[:, None, None]
SMALL = {"num_filters": 4, "num_patches": 200, "learner": "random"}
TRAINING = {"max_steps": 30, "batch_size": 16, "head_size": 16}
LAYERS = [{"patch_size": 3, "pooling": "mean", "grid": 5}, {"patch_size": 2}]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("recipe", "options", "names"),
    [
        ("paper", SMALL | {"learner": "autoencoder", "max_steps": 0}, ["filters", "encoder.bias"]),
        (
            "fast",
            SMALL | {"components": 4, "mirror": True},
            ["inner.layers.0.filters", "inner.layers.1.filters"],
        ),
        ("signal", {"banks": 2, "num_filters": 2, "learner": "random"}, ["filters"]),
        pytest.param("auto", SMALL | {"components": 4}, None, marks=slow),
        pytest.param("best", SMALL | {"components": 4}, None, marks=slow),
        pytest.param("sarm", {"num_filters": 4, "num_patches": 200}, None, marks=slow),
        pytest.param("hmax", {"num_filters": 4}, None, marks=slow),
        pytest.param("paper", SMALL | {"learner": "kmeans"}, None, marks=slow),
        pytest.param(
            "paper", SMALL | {"learner": "psd", "max_steps": 1, "steps": 1}, None, marks=slow
        ),
    ],
)
def test_adamw_steps_keep_gradients_and_features_finite(key, recipe, options, names):
    samples = SIGNALS if recipe == "signal" else IMAGES
    extractor = sufl.make_method(recipe, **options).extractor(key, samples)
    parameters, optimizer = sufl.get_parameters(extractor), optax.adamw(0.05)
    assert names is None or list(parameters) == names

    @jax.jit
    @jax.value_and_grad
    def compute_loss(parameters):
        features = sufl.extract_features(sufl.set_parameters(extractor, parameters), samples[:3])
        return jnp.sin(features).sum()

    state = optimizer.init(parameters)
    for _ in range(3):
        loss, gradients = compute_loss(parameters)
        assert np.isfinite(loss)
        assert all(np.isfinite(each).all() and each.any() for each in gradients.values())
        updates, state = jax.jit(optimizer.update)(gradients, state, parameters)
        parameters = optax.apply_updates(parameters, updates)


def test_signal_gradient_uses_the_same_counts_as_extraction(key):
    extractor = sufl.fit_signal(key, SIGNALS, banks=2, num_filters=2, learner="random")
    parameters = sufl.get_parameters(extractor)

    def extract(parameters):
        return sufl.set_parameters(extractor, parameters).extract_batch(SIGNALS)

    actual, _ = jax.jit(lambda values: jax.jvp(extract, (values,), (values,)))(parameters)
    np.testing.assert_allclose(actual, sufl.extract_features(extractor, SIGNALS), atol=1e-4)


def test_fixed_extractors_have_no_parameters_and_pcanet_has_two(key):
    for recipe in ("raw", "scattering"):
        extractor = sufl.make_method(recipe).extractor(key, IMAGES)
        assert sufl.get_parameters(extractor) == {}
        with pytest.raises(ValueError, match="trainable must be"):
            sufl.train_extractor(key, extractor, IMAGES)
    pcanet = jax.eval_shape(lambda: sufl.get_parameters(sufl.fit_pcanet(key, IMAGES)))
    assert list(pcanet) == ["filters", "second_filters"]


def test_set_parameters_changes_only_the_named_arrays(key):
    stack = sufl.fit_stack(key, IMAGES, LAYERS, **SMALL)
    changed = sufl.set_parameters(stack, {"layers.1.filters": np.ones((4, 16))})
    pairs = zip(jax.tree.leaves(stack), jax.tree.leaves(changed), strict=True)
    assert [new.tolist() for old, new in pairs if not np.array_equal(old, new)] == [[[1] * 16] * 4]
    for parameters in ({"filters": np.ones((4, 16))}, {"layers.1.filters": np.ones(4)}):
        with pytest.raises(ValueError, match="names and shapes are"):
            sufl.set_parameters(stack, parameters)


def test_split_stack_computes_the_same_features(key):
    layers = [LAYERS[0], {"patch_size": 2, "dilation": 2, "padding": True, "components": 5}]
    stack = sufl.fit_stack(key, IMAGES, layers, **SMALL)
    frozen, rest = training._split_layers(stack, 1)
    actual = jax.jit(jax.vmap(lambda image: rest(frozen(image))))(IMAGES.astype("f"))
    expected = sufl.extract_features(stack, IMAGES, flatten=False)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "is_changed"),
    [
        ({"pooled": True, "cached_views": 3}, [False, True]),
        ({"pooled": "stack", "objective": "vicreg"}, [True, True]),
    ],
)
def test_pooled_training_lowers_the_loss_of_the_selected_layers(key, options, is_changed, tmp_path):
    layers = [LAYERS[0], LAYERS[1] | TRAINING | options]
    method = sufl.make_method(sufl.fit_stack, layers=layers, **SMALL)
    trained, control = method.extractor(key, IMAGES), method.control(key, IMAGES)
    assert (history := trained.layers[1].history)[-5:].mean() < 0.9 * history[:5].mean()
    initial = sufl.get_parameters(sufl.fit_stack(key, IMAGES, LAYERS, **SMALL))
    np.testing.assert_equal(*jax.tree.map(np.asarray, (sufl.get_parameters(control), initial)))
    sufl.save(tmp_path / "stack.sufl", trained)
    loaded = sufl.get_parameters(sufl.load(tmp_path / "stack.sufl"))
    assert [not np.allclose(loaded[name], initial[name]) for name in initial] == is_changed


def test_pooled_training_runs_under_jit_with_a_custom_objective(key):
    def measure_distance(filters, hidden, *, key):
        assert hidden.shape == (3, 16, 16)
        return sufl.objectives.slowness(filters, hidden), jax.random.uniform(key)

    options = SMALL | TRAINING | {"objective": measure_distance, "num_views": 3, "pooled": True}
    layer = jax.jit(lambda: sufl.fit_layer(key, RNG.normal(size=(16, 5)), **options))()
    assert layer.history[-5:].mean() < layer.history[:5].mean()
    assert len(np.unique(layer.aux)) == 31


@slow
def test_signal_trains_on_pooled_features(key):
    options = {"banks": 2, "num_filters": 2, "learner": "random"}
    trained = sufl.fit_signal(key, SIGNALS, pooled=True, **TRAINING, **options)
    initial = sufl.fit_signal(key, SIGNALS, **options)
    assert not np.allclose(trained.filters, initial.filters, atol=1e-2)
    assert not np.allclose(trained.thresholds, initial.thresholds, atol=1e-2)
    np.testing.assert_allclose(np.linalg.norm(trained.filters, axis=2), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooled": "all"}, "pooled must be"),
        ({"objective": "sparse-filtering"}, "require an objective on views"),
        ({"cached_views": 4}, "first layer is not trained"),
        ({"learning_rate": 0.1, "optimizer": optax.sgd(0.1)}, "not both"),
        ({"encoder": "hard", "max_steps": 2}, "not differentiable"),
        ({"batch_size": 1}, "batch_size must be"),
    ],
)
def test_invalid_training_options_are_rejected(key, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_layer(key, IMAGES, patch_size=3, **SMALL, **{"pooled": True} | options)
