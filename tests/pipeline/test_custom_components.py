"""Every stage accepts a plain callable, and wrapping a component preserves its behavior."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from sklearn.linear_model import RidgeClassifier

import sufl_jax as sufl
from sufl_jax import learners, registry
from sufl_jax.ablation import scores

SMALL = {"num_filters": 4, "num_patches": 300}
FAST = SMALL | {"recipe": "fast", "components": 3}


@pytest.fixture(scope="module")
def images(digits):
    return digits.x_train[:64]


def is_tree_equal(first, second):
    structures = jax.tree.structure(first) == jax.tree.structure(second)
    return structures and jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.parametrize("name", ["kmeans", "dictionary", "patches", "pca"])
def test_wrapped_learner_preserves_whitening_encoder_and_control(key, images, name):
    steps = {"max_steps": 2} if name in ("kmeans", "dictionary") else {}
    learn = partial(registry.find_component("learner", name), **steps)
    unwrapped = sufl.make_method(learner=name, **SMALL, **steps)
    for wrapped in (learn, lambda key, x, count: learn(key, x, count)):
        method = sufl.make_method(learner=wrapped, **SMALL)
        assert is_tree_equal(method.extractor(key, images), unwrapped.extractor(key, images))
        assert is_tree_equal(method.control(key, images), unwrapped.control(key, images))


def test_jit_preserves_learner_traits(key, images):
    learner = jax.jit(lambda key, x, count: learners.learn_omp(key, x, count), static_argnums=2)
    method = sufl.make_method(learner=learner, **SMALL)
    for _ in range(2):
        layer, control = method.extractor(key, images), method.control(key, images)
        assert layer.preprocessing.whitening is not None
        assert (len(layer.history) > 0, len(control.history)) == (True, 0)


def test_component_annotations_may_be_unresolvable(key, images):
    def objective(filters: Unimported, patches: Unimported) -> Unimported:  # noqa: F821
        return sufl.objectives.sparse_filtering(filters, patches)

    def encoder(filters: Unimported, patches: Unimported, power: Unimported = 2):  # noqa: F821
        return (patches @ filters.T) ** power

    def score(true: Unimported, predicted: Unimported):  # noqa: F821
        return np.mean(true == predicted)

    layer = sufl.fit_layer(key, images, objective=objective, encoder=encoder, max_steps=1, **SMALL)
    assert sufl.extract_features(layer, images).shape == (64, 16)
    assert scores.count_arguments(score) == 2


def encode_squared(filters, patches):
    return (patches @ filters.T) ** 2


def learn_first_rows(key, patches, count):
    return sufl.Result(patches[:count], encode_squared)


def test_custom_learner_declares_traits_and_keeps_its_encoder(key, images):
    for learner, whitens in [
        (learn_first_rows, False),
        (sufl.declares(whiten=True)(learn_first_rows), True),
    ]:
        method = sufl.make_method(learner=learner, **SMALL)
        layer, control = method.extractor(key, images), method.control(key, images)
        assert (layer.preprocessing.whitening is not None) == whitens
        assert np.allclose(*(np.linalg.norm(each.filters, axis=1) for each in (layer, control)))
        assert not np.allclose(layer.filters, control.filters)
    fast = sufl.fit_extractor(key, images, learner=learn_first_rows, **FAST)
    assert fast.layers[0].encoder.function is encode_squared


def test_fast_accepts_an_objective_and_last_layer_pooling(key, images):
    options = {
        "objective": lambda w, x: ((w - np.eye(*w.shape)) ** 2).sum(),
        "pooling": "max",
        "grid": 3,
    }
    first, last = sufl.fit_extractor(key, images, between={"power": 1.0}, **options, **FAST).layers
    assert np.allclose(first.filters, np.eye(4, 9), atol=1e-3)
    assert (first.pooling.kind, first.pooling.power) == ("gaussian", 1)
    assert (last.pooling.kind, last.pooling.grid) == ("max", (3, 3))


def test_a_wrapped_recipe_keeps_its_classifier_and_its_control(key, images, digits):
    def fit_wrapped(key, x):
        return sufl.fit_second_order(key, x, components=3, **SMALL)

    y = digits.y_train[:64]
    model = replace(sufl.fit_model(key, images, y, recipe=fit_wrapped), recipe="fast")
    assert is_tree_equal(model, sufl.fit_model(key, images, y, **FAST))
    control = sufl.make_method(fit_wrapped).control(key, images)
    assert is_tree_equal(control, sufl.fit_extractor(key, images, learner="random", **FAST))


def test_custom_pooling_receives_rows_in_order(key, photos):
    options = {"learner": "random", "num_filters": 64, "num_patches": 300}
    unpooled = sufl.fit_layer(key, photos, pooling=None, **options)
    corners = sufl.fit_layer(key, photos, pooling=lambda codes: codes[::13, ::26], **options)
    expected = np.stack([unpooled(jnp.float32(photo))[::13, ::26] for photo in photos[:2]])
    features = sufl.extract_features(corners, photos[:2], flatten=False)
    assert np.allclose(features, expected, atol=2e-3)


def test_custom_pooling_is_replaced_by_the_result_of_fitted(key, photos):
    class CenteredPooling:
        def fitted(self, codes):
            assert codes.shape[1:] == (8,)
            return lambda code_map: code_map.mean((0, 1)) - 1000

    options = {"learner": "random", "num_filters": 8, "num_patches": 300}
    layers = [
        sufl.fit_layer(key, photos, pooling=pooling, **options)
        for pooling in (CenteredPooling(), lambda code_map: code_map.mean((0, 1)))
    ]
    actual, means = (sufl.extract_features(layer, photos[:2]) for layer in layers)
    assert np.allclose(actual, means - 1000, atol=1e-2)


def fit_sklearn_ridge(features, labels, *, alpha=1.0):
    return RidgeClassifier(alpha).fit(features, labels).decision_function


@pytest.mark.parametrize("count", [2, 10])
def test_custom_classifier_with_a_function_recipe(key, digits, count):
    x, y = digits.x_train, np.char.add("digit ", (digits.y_train % count).astype(str))
    options = {"recipe": lambda key, x: jnp.ravel, "classifier": fit_sklearn_ridge, "alpha": 1e4}
    model, rows = sufl.fit_model(key, x, y, **options), x.reshape(len(x), -1).astype("f")
    assert np.array_equal(model.predict(x), RidgeClassifier(1e4).fit(rows, y).predict(rows))
    assert model.classes.tolist() == sorted(set(y))


class Means(NamedTuple):
    centers: np.ndarray

    def __call__(self, features):
        return -((features[:, None] - self.centers) ** 2).sum(2)


def fit_nearest_mean(features, labels):
    return Means(np.stack([features[labels == k].mean(0) for k in range(labels.max() + 1)]))


def test_custom_named_tuple_is_saved_by_name(key, images, digits, tmp_path):
    model = sufl.fit_model(
        key, images, digits.y_train[:64], classifier=fit_nearest_mean, max_steps=0
    )
    sufl.save(tmp_path / "m", model, functions={"Means": Means})
    loaded = sufl.load(tmp_path / "m", functions={"Means": Means})
    assert np.array_equal(loaded.predict(images), model.predict(images))
    for functions in ({}, {"Means": pytest.fail}):  # loading must never call a function
        with pytest.raises(ValueError, match="the file requires"):
            sufl.load(tmp_path / "m", functions=functions)


def test_set_flag_sets_any_option(command, tmp_path):
    settings = ["contrast_eps=99", "encoder.threshold=0.5", "standardize=off", "patch-size=2x3"]
    options = ["--learner", "random", "--encoder", "split-threshold", "--filters", 4, "-C", 1]
    options += [f"--set={setting}" for setting in [*settings, "classifier.max_steps=1"]]
    assert command("fit", "digits", *options, "--out", tmp_path / "m")[0] == 0
    model = sufl.load(tmp_path / "m")
    assert model.extractor.preprocessing.contrast_eps == pytest.approx(99 * (16 / 255) ** 2)
    assert (model.extractor.encoder.options, model.extractor.patch_size) == (
        {"threshold": 0.5},
        (2, 3),
    )
    assert (model.svm.scaling.function.__name__, model.svm.status) == (
        "normalize_rows",
        "step limit",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classifier": fit_nearest_mean, "C": 1}, "no option C"),
        ({"classifier": lambda x, y: lambda x: x}, r"scores of shape \(\d+, 10\)"),
        ({"classifier": lambda x, y: 3}, "must return a function"),
        ({"pooling": jnp.ravel, "grid": 3}, "has a custom pooling"),
        ({"encoder.threshold": 1}, "requires the option encoder"),
        ({"encoder": "linear", "encoder.threshold": 1}, "no option threshold"),
    ],
)
def test_incompatible_components_raise(key, images, digits, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_model(key, images, digits.y_train[:64], learner="random", **options).predict(
            images
        )


def test_a_learner_that_starts_from_a_built_in_one_has_an_untrained_control(key, images):
    def learn_by_power_iteration(key, patches, count, max_steps=5):
        filters = learners.random_filters(key, patches, count).filters
        for _ in range(max_steps):
            filters = jnp.linalg.qr((filters @ patches.T @ patches).T)[0].T
        return sufl.Result(filters, sufl.encoders.absolute)

    random = sufl.fit_layer(key, images, learner="random", **SMALL).filters
    for learner in (
        learn_by_power_iteration,
        lambda *arguments: learn_by_power_iteration(*arguments),
    ):
        control = sufl.make_method(learner=learner, **SMALL).control(key, images)
        assert np.allclose(
            *(reference.normalize_rows(np.asarray(f)) for f in (control.filters, random)), atol=1e-5
        )


def test_probabilities_are_rejected_as_margins(key, images):
    options = {"recipe": "raw", "classifier": lambda x, y: lambda x: jax.nn.sigmoid(x[:, 20] - 8)}
    with pytest.raises(ValueError, match="signed margins"):
        sufl.fit_model(key, images, np.arange(64) % 2, **options)


@dataclass
class Weighted:
    gains: np.ndarray

    def __call__(self, filters, patches):
        return abs(patches @ filters.T) * self.gains


def test_instances_that_hold_arrays_can_be_swept_and_saved(key, images, tmp_path):
    features = []
    for gain in (1.0, 2.0):
        layer = sufl.fit_layer(
            key, images, learner="random", encoder=Weighted(np.full(4, gain)), **SMALL
        )
        sufl.save(tmp_path / "m", layer, functions={"Weighted": Weighted})
        loaded = sufl.load(tmp_path / "m", functions={"Weighted": Weighted})
        features.append(sufl.extract_features(loaded, images))
    assert np.allclose(features[1], 2 * features[0])


def test_same_function_name_in_two_files_with_a_static_option(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("e.py").write_text("def f(w, x): return abs(x @ w.T)")
    Path("p.py").write_text("def f(c, q=0.0): return c.max((0, 1)) if q > 50 else c.sum(0)")
    options = "--learner random --filters 4 --encoder e.py:f --pooling p.py:f --set pooling.q=90.5"
    assert command("fit", "digits", *options.split(), "--no-labels", "--out", "m")[0] == 0
    output = command("transform", "m", "digits", "--functions", "p.py", "--functions", "e.py")[1]
    assert output.splitlines()[0].endswith('"feature3"')


def test_custom_pooling_applies_to_table_codes(key, rng):
    x, y = rng.normal(size=(30, 3)), np.arange(30) % 2
    model = sufl.fit_model(key, x, y, learner="random", pooling=lambda codes: codes[:2], C=1.0)
    assert sufl.extract_features(model.extractor, x).shape == (30, 3 + 2)
