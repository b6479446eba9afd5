"""Tests that a fit under the accelerator's profile keeps its large arrays on the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.classifiers.kernel import gram, kernel_fit
from sufl_jax.core import devices
from sufl_jax.extractors import extraction
from sufl_jax.runtime import streaming

PROFILE = devices.ACCELERATOR._replace(tile_floats=2**20, fixed_tile_size=64)
FAST = {"recipe": "fast", "num_filters": 8, "components": 16, "num_patches": 2000}


class Transfers(NamedTuple):
    upload_count: int
    download_shapes: list


@pytest.fixture(autouse=True)
def accelerator_profile():
    with devices.use_profile(PROFILE):
        yield


@pytest.fixture
def record_transfers(monkeypatch, capfd):
    """Return a function that calls `function` and returns its result and its `Transfers`.

    A transfer guard does not see downloads from a CPU, so the ways to read an array are patched.
    """
    shapes, array_type = [], type(jnp.zeros(1))

    def wrap_reader(read):
        return lambda array, *arguments: shapes.append(array.shape) or read(array, *arguments)

    monkeypatch.setattr(array_type, "__buffer__", wrap_reader(array_type.__buffer__))
    monkeypatch.setattr(array_type, "_value", property(wrap_reader(array_type._value.fget)))

    def call_and_record(function):
        function()  # compiling reads constants
        shapes.clear()
        capfd.readouterr()
        with jax.transfer_guard_host_to_device("log_explicit"):
            result = function()
        return result, Transfers(capfd.readouterr().err.count("host-to-device"), [*shapes])

    return call_and_record


def assert_no_feature_rows(transfers, width):
    assert [
        s for s in transfers.download_shapes if len(s) > 1 and s[-1] == width and s[0] > 10
    ] == []


def test_recorder_sees_both_directions(record_transfers):
    _, transfers = record_transfers(lambda: np.asarray(jax.device_put(np.ones((11, 3), "f"))))
    assert (transfers.upload_count, set(transfers.download_shapes)) == (1, {(11, 3)})


def test_fast_fit_never_downloads_features(key, digits, record_transfers, monkeypatch):
    x, y = digits.x_train[:600], digits.y_train[:600]
    model, transfers = record_transfers(lambda: sufl.fit_model(key, x, y, **FAST))
    assert len(transfers.download_shapes) > 0
    assert model.svm.width > 512  # the width of the novelty detector's sketches, which are read
    assert_no_feature_rows(transfers, model.svm.width)
    assert [shape for shape in transfers.download_shapes if len(shape) > 3] == []  # feature maps
    monkeypatch.setattr(extraction, "MIN_DEVICE_BYTES", 0)
    predicted, transfers = record_transfers(lambda: model.predict(digits.x_test))
    assert_no_feature_rows(transfers, model.svm.width)
    assert np.mean(predicted == digits.y_test) > 0.93


def test_transfer_count_is_independent_of_solver_steps(key, digits, record_transfers):
    """The features span several blocks, so a transfer per step and block would multiply."""
    x, y = digits.x_train[:600], digits.y_train[:600]

    def fit_model(step_count):
        classifier = sufl.bind(sufl.fit_svm, max_steps=step_count, tolerance=0.0)
        return sufl.fit_model(key, x, y, **FAST, classifier=classifier, mirror=False)

    with devices.use_profile(PROFILE._replace(block_bytes=2**17)):
        (short, few), (long, many) = (record_transfers(partial(fit_model, n)) for n in (2, 20))
        assert streaming.get_rows_per_block(2 * long.svm.width) < len(x) / 2
    assert reference.relative_error(short.svm.weights, long.svm.weights) > 0.01
    assert (few.upload_count, len(few.download_shapes)) == (
        many.upload_count,
        len(many.download_shapes),
    )


def test_embedding_never_downloads_features(key, digits, record_transfers):
    extractor = sufl.fit_extractor(key, digits.x_train, **FAST, mirror=False, learner="random")
    _, transfers = record_transfers(lambda: sufl.fit_embedding(key, extractor, digits.x_train[:90]))
    assert_no_feature_rows(transfers, extractor(digits.x_train[0, ..., :1].astype("f")).size)


@pytest.mark.parametrize(
    ("fit", "width"),
    [
        (partial(sufl.fit_svm, C=0.1, tolerance=1e-7), 20),
        (partial(sufl.fit_ridge, alpha=1.0), 20),
        (partial(sufl.fit_ridge, alpha=1.0), 400),
        (partial(sufl.fit_kernel, alpha=0.5, gamma=1.0), 20),
        (partial(sufl.fit_kernel, alpha=0.5, gamma=1.0, landmarks=150), 20),
    ],
    ids=["svm", "primal ridge", "dual ridge", "kernel", "landmarks"],
)
def test_classifiers_on_the_device_match_the_host(rng, monkeypatch, fit, width):
    monkeypatch.setattr(kernel_fit, "MAX_EXACT_ROWS", 100)
    monkeypatch.setattr(gram, "MAX_BLOCK_SIZE", 64)
    x = rng.normal(size=(301, width)).astype("f")
    labels = (x[:, 0] > 0) + 1 * (x[:, 1] > 1)
    actual = sufl.decision_function(fit(jnp.asarray(x), labels), x)
    with devices.use_profile(devices.CPU):
        expected = sufl.decision_function(fit(x, labels), x)
    assert reference.relative_error(actual, np.asarray(expected)) < 5e-3


def test_custom_classifier_receives_numpy_features(key, digits, monkeypatch):
    monkeypatch.setattr(extraction, "MIN_DEVICE_BYTES", 0)

    def fit_means(features, labels):
        means = np.stack([features[labels == label].mean(axis=0) for label in range(10)])
        types.add(type(features))
        return lambda rows: types.add(type(rows)) or -((rows[:, None] - means) ** 2).sum(axis=2)

    types, options = set(), {"learner": "random", "num_filters": 4, "classifier": fit_means}
    sufl.fit_model(key, digits.x_train[:200], digits.y_train[:200], **options).predict(
        digits.x_test
    )
    assert types == {np.ndarray}


def test_prediction_of_small_batches_compiles_once(key, digits):
    model = sufl.fit_model(key, digits.x_train, digits.y_train, learner="random", num_filters=4)
    expected = model.predict_proba(digits.x_test[:60])
    with reference.record_compilations() as compilations:
        for count in 1, 17:
            assert np.allclose(model.predict_proba(digits.x_test[:count]), expected[:count])
    assert compilations == []


@pytest.mark.parametrize("shape", [(8, 8, 1), (64, 1), (64,)], ids=["image", "signal", "table"])
@pytest.mark.slow
def test_device_samples_give_the_predictions_of_numpy_samples(key, digits, shape):
    x, y = np.float32(digits.x_train[:300]).reshape(-1, *shape), digits.y_train[:200]
    expected, actual = (
        sufl.fit_model(key, each[:200], y, recipe="auto", learner="random").predict(each[200:])
        for each in (x, jnp.asarray(x))
    )
    assert np.array_equal(actual, expected)
