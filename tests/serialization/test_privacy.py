"""Default files contain no training samples, and novelty does not reveal which were used."""

import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from released import write
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

import sufl_jax as sufl

FORMAT_3 = Path(write.__file__).with_name("format3")


def compute_membership_auroc(model, training, unseen):
    is_unseen = np.arange(len(training) + len(unseen)) >= len(training)
    return roc_auc_score(is_unseen, model.novelty(np.concatenate([training, unseen])))


def test_a_default_table_model_holds_none_of_its_rows(key, tmp_path):
    x, y = load_breast_cancer(return_X_y=True)
    with warnings.catch_warnings(action="error"):
        sufl.save(tmp_path / "m", model := sufl.fit_model(key, x[::2], y[::2]))
    centroids, axes = model.neighbours.centroids, np.float64(model.neighbours.axes)
    assert len(centroids) <= len(x[::2]) / 10
    centroids = centroids @ np.linalg.inv(np.eye(30) - axes.T @ axes)
    assert cdist(centroids, model.neighbours.sketch(x[::2])).min() > 0.5
    assert max(len(a) for a in np.load(tmp_path / "m").values() if a.ndim) <= 30
    assert compute_membership_auroc(model, x[::2], x[1::2]) < 0.6


@pytest.mark.parametrize(("row_count", "class_count"), [(30, 3), (100, 10), (120, 2), (900, 3)])
def test_novelty_does_not_reveal_membership_among_wide_rows(key, rng, row_count, class_count):
    y = np.arange(row_count + 600) % class_count
    x = rng.normal(size=(len(y), 600)) + 0.3 * rng.normal(size=(class_count, 600))[y]
    model = sufl.fit_model(key, x[:row_count], y[:row_count], recipe="raw", classifier="ridge")
    assert compute_membership_auroc(model, x[:row_count], x[row_count:]) < 0.75
    assert np.mean(model.novelty(x[row_count:]) > 1) < 0.25


def test_copies_of_one_row_do_not_become_a_centroid(key, rng):
    x = np.concatenate([rng.normal(size=(100, 6)), np.tile(rng.normal(9, 1, 6), (40, 1))])
    detector = sufl.fit_model(key, x, np.arange(140) >= 100, recipe="raw").neighbours
    axes = np.float64(detector.axes)
    centroids = detector.centroids @ np.linalg.inv(np.eye(6) - axes.T @ axes)
    assert cdist(centroids, detector.sketch(x[-1:])).min() > 1


def test_discrete_rows_are_not_novel(key, rng):
    x = rng.integers(0, 2, (400, 3))
    model = sufl.fit_model(key, x, x.sum(1) > 1, recipe="raw")
    assert model.novelty(x).max() <= 1 < model.novelty(np.array([[3, 3, -2]]))[0]


def test_noise_is_novel_although_its_features_are_central(key, rng):
    """Each class has one orientation; noise has both, so it lies between them."""
    y, phases = np.arange(120) % 2, rng.uniform(0, 6, (120, 1, 1))
    stripes = 127 + 127 * np.sin(np.arange(12) + phases) * rng.uniform(0, 1, (120, 12, 1))
    x = np.where(y[:, None, None], stripes, stripes.swapaxes(1, 2)).astype("u1")
    options = {"recipe": "fast", "learner": "random", "num_filters": 8, "components": 8}
    model = sufl.fit_model(key, x, y, mirror=False, **options)
    assert np.mean(model.novelty(rng.integers(256, size=(40, 12, 12), dtype="u1")) > 1) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "raw", "--classifier", "kernel"], "kernel classifier's 60 training rows"),
        (["--learner", "patches", "--filters", 4], "copies of training patches or rows"),
        (["--learner", "kmeans", "--filters", 40], "copies of training patches or rows"),
        (["--learner", "random", "--filters", 4], ""),
    ],
)
def test_commands_warn_about_stored_samples(command, rng, tmp_path, options, message):
    np.savez(tmp_path / "d.npz", x=rng.normal(size=(60, 5)), y=np.arange(60) % 2)
    _, _, fit_stderr = command("fit", tmp_path / "d.npz", *options, "--out", tmp_path / "m")
    _, _, export_stderr = command("export", tmp_path / "m", "--out", tmp_path / "m.jax")
    for output in (fit_stderr, export_stderr):
        assert ("contains training data" in output) == bool(message)
        assert message in output


@pytest.mark.parametrize("name", ["m.jax", "m.onnx"])
def test_exporting_a_format_3_model_omits_its_rows(tmp_path, name):
    if name == "m.onnx":
        pytest.importorskip("onnxruntime")
    model = sufl.load(FORMAT_3 / "table.sufl")
    assert not sufl.export(tmp_path / name, model)["flattens_novel_samples"]
    content = (tmp_path / name).read_bytes()
    for stored in (model.neighbours.centroids[0], model.neighbours.centroids[:, 0]):
        assert not any(stored[:4].astype(dtype).tobytes() in content for dtype in ("f2", "f4"))
    if name == "m.jax":
        x = write.make_samples("table")[0].astype("f")
        _, expected, novelty = model.answers(x)
        actual = jax.export.deserialize(bytearray(content)).call(x)
        assert np.allclose(actual[novelty <= 1], expected[novelty <= 1], atol=1e-4)
        assert np.array_equal(actual.argmax(1), expected.argmax(1))
    with pytest.warns(UserWarning, match="60 training rows for novelty"):
        sufl.save(tmp_path / "again", model)
