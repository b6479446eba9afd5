"""Every registered component implements its protocol."""

import jax
import numpy as np
import pytest

import sufl_jax as sufl
from sufl_jax import registry
from sufl_jax.classifiers.predictors import FittedClassifier
from sufl_jax.core.progress import ignore_progress
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.inputs.training_rows import TrainingRows

RANDOM = {"learner": "random", "num_filters": 4}
MOMENTS = RANDOM | {"components": 4, "num_patches": 200}
SMALL_OPTIONS = {
    "auto": MOMENTS,
    "best": MOMENTS,
    "fast": MOMENTS,
    "paper": RANDOM,
    "sarm": RANDOM,
    "signal": RANDOM | {"banks": 2},
    "branches": RANDOM | {"branches": [{"patch_size": 3}]},
    "hmax": {"num_filters": 4, "cells": 4},
    "pcanet": {"num_filters": 2, "second_filters": 2},
    "scattering": {"angles": 2},
}


@pytest.mark.parametrize("name", registry.COMPONENTS["recipe"])
@pytest.mark.filterwarnings("ignore:.*contains training data")
def test_recipes_and_extractors_implement_the_protocols(key, digits, tmp_path, name):
    recipe, x, y = registry.resolve_recipe(name), digits.x_train[:24], np.arange(24) % 2
    assert registry.resolve_recipe(recipe.fit) == recipe
    assert recipe.name == name
    x = x.reshape(24, 64, 1) if recipe.kind == "signal" else x
    assert (
        recipe.get_defaults(x.shape, recipe.kind, {}).classifier
        in registry.COMPONENTS["classifier"]
    )

    extractor = recipe.fit(key, x, **SMALL_OPTIONS.get(name, {}))
    if extractor.advice.may_choose:
        extractor, _ = recipe.select(extractor, TrainingRows(x, y, None), ignore_progress)
    assert isinstance(extractor, Extractor)
    assert isinstance(extractor.advice, Advice)
    assert (extractor.inputs.shape, extractor.inputs.kind) == (x.shape[1:], recipe.kind or "image")
    assert extractor.estimate_tile_size(x.shape[1:]) >= 1
    assert all(isinstance(value, str) for value in extractor.describe_settings().values())

    sufl.save(tmp_path / "extractor", extractor)
    features = sufl.extract_features(sufl.load(tmp_path / "extractor"), x[:2])
    as_argument = jax.jit(lambda pytree, sample: pytree(sample))(extractor, np.float32(x[1]))
    assert np.allclose(as_argument.ravel(), features[1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", registry.COMPONENTS["classifier"])
def test_classifiers_implement_the_protocol(rng, name):
    spec, x = registry.resolve_classifier(name), rng.normal(size=(40, 3)).astype("f")
    assert registry.resolve_classifier(sufl.bind(spec.fit, damping=0.1)) == spec
    spec.check_size(len(x), spec.fit)
    fitted = spec.fit(x, np.where(x[:, 0] > 0, "a", "b"), calibrate=spec.calibrates)
    assert isinstance(fitted, FittedClassifier)
    assert (fitted.classes, fitted.width, fitted.sharpness > 0) == (("a", "b"), 3, True)
    assert np.allclose(
        jax.jit(lambda pytree: pytree(x))(fitted), fitted.compute_scores(x), atol=1e-4
    )
    assert name in fitted.describe_settings()["classifier"].lower()


@pytest.mark.parametrize("name", registry.COMPONENTS["pooling"])
def test_poolings_map_a_code_map_to_a_grid(rng, name):
    pooling = registry.find_component("pooling", name)(grid=(2, 3), power=1.0)
    codes = rng.normal(size=(8, 9, 8)).astype("f")
    if hasattr(pooling, "fitted"):
        pooling = pooling.fitted(codes.reshape(-1, 8))
    assert pooling(codes).shape[:2] == (2, 3)


@pytest.mark.parametrize("name", registry.COMPONENTS["augmentation"])
def test_augmentations_keep_the_shape(key, name):
    augment = registry.find_component("augmentation", name)
    assert jax.eval_shape(augment, key, np.ones((8, 9, 2), "f")).shape == (8, 9, 2)


def test_a_plain_callable_gets_the_default_spec():
    def fit(*arguments):
        raise AssertionError

    assert registry.resolve_recipe(fit) == registry.Recipe(fit)
    assert registry.resolve_classifier(fit) == registry.ClassifierSpec(fit)
