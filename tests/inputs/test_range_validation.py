"""Results are invariant to the data's unit and offset, and robust to a single outlier."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from sklearn.datasets import load_iris, load_wine

import sufl_jax as sufl
from sufl_jax.sklearn import LinearSVM, RandomFilters

SEEDS = range(3)
FAST = {"recipe": "fast", "num_filters": 8, "components": 12, "num_patches": 2000, "max_steps": 3}
RANDOM = {"learner": "random", "num_filters": 16, "C": 0.1}


def make_sinusoids(rng):
    y = np.arange(200) % 2
    x = np.sin(np.arange(64) * (0.5 + 0.2 * y[:, None]) + rng.uniform(0, 7, (200, 1)))
    return x + 0.3 * rng.normal(size=x.shape), y


def make_problem(kind, digits, rng):
    """Return the samples, labels and fit options for `kind`."""
    images = 15.0 * digits.x_train[:600], digits.y_train[:600]
    return {
        "fast": (*images, FAST | {"mirror": False}),
        "gradient": (*images, {"recipe": "gradient", "C": 0.01}),
        "signals": (*make_sinusoids(rng), RANDOM | {"patch_size": (8,)}),
        "table": (*load_wine(return_X_y=True), RANDOM),
    }[kind]


def compute_accuracy(x, y, options, corrupt=lambda train: None):
    train = x[::2].copy()
    corrupt(train)
    model = sufl.fit_model(jax.random.key(0), train, y[::2], **options)
    return np.mean(model.predict(x[1::2]) == y[1::2])


@pytest.mark.parametrize("kind", ["fast", "gradient", "signals", "table"])
def test_accuracy_is_invariant_to_unit_offset_and_single_outlier(kind, digits, rng):
    x, y, options = make_problem(kind, digits, rng)
    x, y = (data[np.random.default_rng(0).permutation(len(y))] for data in (x, y))
    clean = compute_accuracy(x, y, options)
    assert clean > 0.85
    expected = pytest.approx(clean, abs=max(0.0101, 1.01 / len(y[1::2])))
    for unit, offset in [(1e-20, 0), (1e45, 0), (1, 1e7), (1e-3, -1.7e9)]:
        assert compute_accuracy(x * unit + offset, y, options) == expected, (unit, offset)
    for outlier in (65535, -1e9, 9.97e36):
        index = rng.integers(x[::2].size)
        corrupt = partial(np.put, ind=index, v=outlier)
        assert compute_accuracy(x, y, options, corrupt) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_results_are_invariant_to_per_column_unit_and_offset(key, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(80, 5)), np.arange(80) % 2
    rescaled = (x + rng.choice([0, 1e3, -1e9], 5)) * 10.0 ** rng.integers(-30, 30, 5)
    features = [RandomFilters(4, random_state=0).fit_transform(data) for data in (x, rescaled)]
    assert np.allclose(*features, atol=1e-3)
    scores = [LinearSVM(C=0.1).fit(data, y).decision_function(data) for data in (x, rescaled)]
    assert np.allclose(*scores, atol=1e-2)


def test_svm_handles_outlier_and_integer_timestamps():
    x, y = load_iris(return_X_y=True)
    corrupted = x.copy()
    corrupted[7, 3] = 99999
    clean, other = (
        np.mean(sufl.predict(sufl.fit_svm(data, y, C=1), x) == y) for data in (x, corrupted)
    )
    assert other >= clean - 0.021
    seconds = 1_700_000_000 + np.arange(60)[:, None]
    is_late = np.arange(60) >= 30
    assert np.array_equal(sufl.predict(sufl.fit_svm(seconds, is_late, C=100), seconds), is_late)


@pytest.fixture(scope="module")
def layer(photos):
    return sufl.fit_layer(jax.random.key(0), photos, num_filters=4, learner="random")


def test_stuck_pixel_does_not_change_contrast_epsilon(key, layer, photos):
    stuck = photos.astype(np.uint16)
    stuck[:, 5, 7] = 65535
    other = sufl.fit_layer(key, stuck, num_filters=4, learner="random")
    assert other.preprocessing.contrast_eps == pytest.approx(layer.preprocessing.contrast_eps, 0.1)
    assert layer.inputs.adjustment.is_identity


@pytest.mark.parametrize("count", [1, 50])
def test_hot_pixels_and_dark_or_blank_images_pass(layer, photos, count):
    hot = photos[:count].astype(float)
    hot[0, 3, 3] = 65535
    for batch in (hot, 0 * hot, 0 * hot + 255, photos[:1] // 20, photos[:count] / 2):
        assert np.isfinite(sufl.extract_features(layer, batch)).all()


SCALES = {
    "bytes": lambda x: x,
    "unit": lambda x: x / 255,
    "signed": lambda x: x / 127.5 - 1,
    "standard": lambda x: (x - 120.0) / 64,
    "ten bits": lambda x: x * np.uint16(4),
    "deep": lambda x: x * np.uint16(257),
}


@pytest.mark.parametrize("fitted", SCALES)
def test_image_scale_mismatch_raises(key, photos, fitted):
    layer = sufl.fit_layer(key, SCALES[fitted](photos), num_filters=4, learner="random")
    for image in SCALES[fitted](photos):
        sufl.extract_features(layer, image[None])
    sufl.extract_features(layer, np.zeros_like(photos))
    for other_scale in set(SCALES) - {fitted}:
        if {other_scale, fitted} != {"signed", "standard"}:  # these differ only in contrast
            with pytest.raises(ValueError, match=r"pixels in \S+\.\.\S+, but this batch is in \S+"):
                sufl.extract_features(layer, SCALES[other_scale](photos))


def test_sparse_image_scale_mismatch_raises(key, rng):
    sparse = rng.random((20, 32, 32)) * (rng.random((20, 32, 32)) < 0.01)
    layer = sufl.fit_layer(key, sparse, num_filters=4, learner="random")
    with pytest.raises(ValueError, match="but this batch is in"):
        sufl.extract_features(layer, 255 * sparse)
    sparse[0] = 0
    sparse[:, 5, 5] = 65535
    assert [len(sufl.extract_features(layer, sparse[:n])) for n in (1, 20)] == [1, 20]


@pytest.mark.parametrize("kind", ["signals", "table"])
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_signal_and_table_unit_mismatch_raises(key, digits, rng, kind, unit):
    x, y, options = make_problem(kind, digits, rng)
    model = sufl.fit_model(key, x, y, **options)
    with pytest.raises(ValueError, match="but this batch is in"):
        model.predict(x * unit)
    x[3, 2] = 99999
    assert np.mean(model.predict(x) == y) > 0.9
    assert len(model.predict(3 * x)) == len(x)


def test_larger_images_require_flatten_false(layer, photos):
    larger = photos.repeat(2, 1).repeat(2, 2)
    with pytest.raises(ValueError, match=r"\(32, 32, 3\), not \(64, 64, 3\)"):
        sufl.extract_features(layer, larger)
    assert sufl.extract_features(layer, larger[:2], flatten=False).shape == (2, 2, 2, 4)


@pytest.mark.parametrize("seed", SEEDS)
def test_distance_codes_ignore_an_offset(seed):
    rng = np.random.default_rng(seed)
    centroids, x = (rng.integers(-64, 64, (n, 6)).astype("f") / 32 for n in (9, 200))
    distances = np.linalg.norm(x[:, None] - centroids, axis=2)
    hard = np.asarray(sufl.encoders.hard_assignment(centroids + 1e4, x + 1e4))
    assert np.allclose(distances[hard > 0], distances.min(1))
    expected = np.maximum(distances.mean(1, keepdims=True) - distances, 0)
    triangle = sufl.encoders.triangle(centroids + 1e4, x + 1e4)
    assert reference.relative_error(triangle, expected) < 1e-4


ROWS = np.arange(12.0).reshape(6, 2)


@pytest.mark.parametrize(
    "rows",
    [
        np.ma.masked_equal(ROWS, 7),
        list(np.ma.masked_equal(ROWS, 7)),
        np.where(ROWS == 7, None, ROWS),
        np.where(ROWS == 7, np.nan, ROWS),
        pd.DataFrame(ROWS, dtype="Int64").replace(7, pd.NA),
    ],
)
def test_missing_value_error_reports_index(key, rows):
    for fit in (sufl.fit_svm, lambda x, y: sufl.fit_model(key, x, y)):
        with pytest.raises(ValueError, match="index 3, 1"):
            fit(rows, [0, 1] * 3)


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", np.nan, "a", "b", "a"],
        ["a", "b", "", "a", "b", "a"],
        pd.array(["a", "b", None, "a", "b", "a"], "string"),
        pd.array([0, 1, None, 0, 1, 0], "Int64"),
        pd.Categorical(["a", "b", None, "a", "b", "a"]),
        np.ma.masked_equal([0, 1, 9, 0, 1, 0], 9),
        np.array(["2020", "2021", "NaT", "2020", "2021", "2020"], "datetime64[Y]"),
    ],
)
def test_missing_label_raises(labels):
    with pytest.raises(ValueError, match="index 2"):
        sufl.fit_svm(ROWS, labels)


def test_estimators_reject_masked_values():
    for estimator in (RandomFilters(2), LinearSVM()):
        with pytest.raises(ValueError, match="index 3, 1"):
            estimator.fit(np.ma.masked_equal(ROWS, 7), [0, 1] * 3)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((20, 3, 128), "moveaxis"),
        ((20, 12, 5000), "moveaxis"),
        ((500, 1), "split a long recording"),
    ],
)
def test_implausible_time_axis_raises(key, shape, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_layer(key, np.ones(shape), patch_size=(1,))


def test_long_recording_is_rejected_as_signal_rows(command, tmp_path, rng):
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("xyz"))
    frame.assign(state=np.arange(300) // 100).to_csv(tmp_path / "long.csv", index=False)
    status, _, error = command("run", tmp_path / "long.csv", "--label", "state", "--kind", "signal")
    assert status == 1
    assert "split a long recording" in error
