"""The Pallas kernels in interpret mode, against float64 references."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
import reference
from jax.experimental.pallas import mosaic_gpu as plgpu

import sufl_jax as sufl
from experiments.kernels import extraction, objective
from sufl_jax import encoders
from sufl_jax.extractors.pooling import Pooling
from sufl_jax.preprocessing.whitening import Preprocessing

extract_features = jax.jit(partial(extraction.extract_features, interpret=True))


@pytest.fixture(scope="module")
def images(photos):
    """Return three 24×19 images; the last one has constant patches."""
    return photos[-3:, :24, :19]


@pytest.fixture(scope="module")
def layer(images):
    options = {"num_filters": 131, "learner": "random", "num_patches": 200}
    return sufl.fit_layer(jax.random.key(0), images, **options)


@pytest.fixture
def race_detection(monkeypatch):
    """Make interpret mode raise an error on a data race."""
    parameters = partial(plgpu.InterpretGPUParams, detect_races=True)
    monkeypatch.setattr(plgpu, "InterpretGPUParams", parameters)


def check_objective(function, filters, patches):
    value, gradient = function(filters, patches, weight_decay=0.02)
    compute_loss = partial(reference.objective, x=patches, weight_decay=0.02)
    assert float(value) == pytest.approx(compute_loss(filters.astype(float)), rel=1e-6)
    expected = reference.compute_complex_step_gradient(compute_loss, filters)
    assert reference.relative_error(gradient, expected) < 1e-5


def test_objective_matches_reference_with_uneven_shards(rng, monkeypatch, race_detection):
    monkeypatch.setattr(objective, "MAX_PROGRAM_COUNT", 4)  # two shards, of four and three tiles
    function = jax.jit(partial(objective.compute_value_and_grad, interpret=True))
    # With larger filters, float32 rounding of the few responses near zero dominates the error.
    filters = rng.normal(scale=0.01, size=(67, 5)).astype(np.float32)
    patches = rng.normal(size=(389, 5)).astype(np.float32)
    patches[::7] = 0  # constant patches after contrast normalization
    check_objective(function, filters, patches)
    check_objective(function, filters * 1e-6, patches * 1e6)  # outside the range of float16
    check_objective(function, filters * 0.01, patches)  # responses near the ε floor


def test_objective_matches_reference_with_few_filters_and_a_gram_matrix(rng):
    filters = rng.normal(size=(3, 70)).astype(np.float32)
    patches = rng.normal(size=(45, 70)).astype(np.float32)
    filters[1] = 0  # this feature equals the ε floor
    function = partial(objective.compute_value_and_grad, gram=patches.T @ patches, interpret=True)
    check_objective(jax.jit(function), filters, patches)


@pytest.mark.parametrize(
    ("filter_width", "patch_width", "message"), [(257, 257, "D=257.*256"), (4, 5, "4.*5|5.*4")]
)
def test_objective_rejects_unsupported_widths(filter_width, patch_width, message):
    with pytest.raises(ValueError, match=message):
        objective.compute_value_and_grad(np.ones((2, filter_width)), np.ones((3, patch_width)))


def compute_responses(layer, filters, image):
    patches = reference.extract_windows(image, layer.patch_size, layer.stride)
    return reference.normalize_contrast(patches, layer.preprocessing.contrast_eps) @ filters.T


def test_extraction_matches_reference_in_batches(layer, images, monkeypatch, race_detection):
    monkeypatch.setattr(extraction, "MAX_BATCH_ELEMENTS", 2 * 19 * 14 * 108)  # two images
    features = np.asarray(extract_features(layer, images))
    responses = [compute_responses(layer, np.asarray(layer.filters), image) for image in images]
    expected = np.array([reference.pool_quadrants(np.sqrt(r * r + 1e-8)) for r in responses])
    np.testing.assert_allclose(features, expected, rtol=1e-3)


def test_extraction_applies_encoder_options_and_pooling_power(layer, images, rng):
    layer = replace(
        layer,
        filters=rng.normal(size=(5, 147)).astype(np.float32),
        patch_size=(7, 7),
        stride=(2, 1),
        encoder=sufl.bind(encoders.split_threshold, threshold=0.4),
        pooling=Pooling("mean", power=0.5),
    )
    filters = reference.normalize_rows(layer.filters.astype(float))
    responses = np.array([compute_responses(layer, filters, image) for image in images])
    codes = np.maximum(np.concatenate([responses, -responses], -1) - 0.4, 0)
    expected = np.sqrt([reference.pool_quadrants(code_map, np.mean) for code_map in codes])
    assert reference.relative_error(extract_features(layer, images), expected) < 1e-3


def test_extraction_matches_library_with_gaussian_pooling_and_large_filters(layer, images):
    pooling = Pooling("gaussian", (3, 3))
    layer = replace(layer, filters=layer.filters[:9] * 1e6, pooling=pooling, padding=True)
    expected = np.asarray(sufl.extract_features(layer, images))
    assert reference.relative_error(extract_features(layer, images), expected) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder": encoders.triangle}, "encoder must be.*not triangle"),
        ({"encoder": sufl.bind(encoders.sigmoid, bias=np.ones(131))}, "must be scalars"),
        ({"pooling": Pooling("max")}, "pooling must be.*max"),
        ({"pooling": None}, "pooling must be.*None"),
        ({"pooling": Pooling("sum", (9, 9))}, "81 cells"),
        ({"preprocessing": Preprocessing()}, "contrast normalization or standardization"),
        ({"filters": np.ones((2, 588)), "patch_size": (14, 14)}, "D=588.*512"),
        ({"patch_size": ()}, "images or signals"),
    ],
)
def test_extraction_rejects_unsupported_layers(layer, images, changes, message):
    with pytest.raises(ValueError, match=message):
        extraction.extract_features(replace(layer, **changes), images)
