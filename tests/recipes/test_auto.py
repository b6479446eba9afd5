"""Model selection of `auto`, on synthetic data with a known best candidate."""

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.signal import lfilter, welch
from sklearn.datasets import make_circles
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import sufl_jax as sufl
from sufl_jax.core.progress import ignore_progress
from sufl_jax.data.images import image_directory, resize
from sufl_jax.extractors.branches import View
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.extractors.layer import get_layers
from sufl_jax.inputs.preparation import build_dataset
from sufl_jax.inputs.training_rows import TrainingRows
from sufl_jax.pipeline import stages
from sufl_jax.pipeline.options import make_method, select_recipe
from sufl_jax.recipes import auto, branch_features, branch_selection
from sufl_jax.runtime import streaming

SMALL = {"recipe": "auto", "num_filters": 6, "num_patches": 1000, "learner": "random"}


@pytest.fixture(autouse=True)
def small_candidates(monkeypatch):
    """Replace the candidates with ones for 16×16 images."""
    one_cell, four_cells = ({"grid": grid, "components": 6} for grid in (1, 2))
    candidates = {
        "texture": auto.Candidate(16, 4, one_cell),
        "layout": auto.Candidate(8, 4, four_cells),
    }
    monkeypatch.setattr(auto, "CANDIDATES", candidates)


def make_gratings(rng, y):
    """Return randomly oriented gratings whose wavelength, lost in downsampling, is the class."""
    angles, positions = rng.uniform(0, 7, (len(y), 1, 1)), np.indices((16, 16))
    along = np.cos(angles) * positions[0] + np.sin(angles) * positions[1]
    return (
        100
        + 20 * np.sin(along * (2.0 + 0.5 * y[:, None, None]) + 9 * angles)
        + rng.normal(0, 15, along.shape)
    )


def make_blobs(rng, y):
    """Return noise with a low-contrast patch whose side, left or right, is the class."""
    x = rng.normal(100, 15, (len(y), 16, 16))
    x[y == 0, 5:11, 1:6] += 30
    x[y == 1, 5:11, 10:15] += 30
    return x


@pytest.mark.parametrize(
    ("make_images", "branch", "mirroring"),
    [(make_gratings, "texture", "yes"), (make_blobs, "layout", "no")],
)
def test_validation_selects_the_branch_and_symmetries(key, rng, make_images, branch, mirroring):
    y = np.arange(100) % 2
    model = sufl.fit_model(key, make_images(rng, y), y, **SMALL)
    description = model.describe_settings()
    assert f"branch {branch}" in description
    assert (description["mirroring"], description["classifier"][:5]) == (mirroring, "ridge")
    assert (description["augmentation"] == "none") == (make_images is make_blobs)
    assert np.mean(model.predict(make_images(rng, y)) == y) > 0.85


@pytest.mark.parametrize(("make_images", "grid"), [(make_gratings, 3), (make_blobs, 2)])
@pytest.mark.usefixtures("cpu_profile")
def test_training_reuses_the_features_of_the_selection(key, rng, make_images, grid, monkeypatch):
    monkeypatch.setattr(branch_selection, "MIN_ROW_COUNT", 80)
    y = np.arange(100) % 2
    rows, options = TrainingRows(make_images(rng, y), y, None), SMALL | {"grid": grid}
    extractor = sufl.fit_extractor(key, rows.samples, **options)
    extractor, known = stages.select_features(extractor, rows)
    is_averaged = extractor.describe_settings()["augmentation"] != "none"
    assert (len(known.indices), is_averaged) == (80, make_images is make_gratings)
    method = make_method("auto", shape=rows.samples.shape)
    features, _ = stages.extract_training_features(key, method, extractor, rows, known=known)
    expected = np.asarray(sufl.extract_features(extractor, rows.samples))
    np.testing.assert_allclose(known.features, expected[known.indices], atol=1e-5)
    np.testing.assert_allclose(features, expected, atol=1e-3)  # stored in float16


def test_the_selection_is_the_same_without_memory_for_reuse(key, rng, monkeypatch):
    monkeypatch.setattr(branch_features, "MAX_FLOAT_COUNT", 1500)
    y = np.arange(100) % 2
    rows = TrainingRows(make_gratings(rng, y), y, None)
    extractor = sufl.fit_extractor(key, rows.samples, **SMALL)
    expected = stages.select_features(extractor, rows).extractor.describe_settings()
    monkeypatch.setattr(branch_selection.LeaveOneGroupOutScorer, "can_reuse", lambda *_: False)
    selected, known = stages.select_features(extractor, rows)
    assert (selected.describe_settings(), known) == (expected, None)


@pytest.mark.usefixtures("cpu_profile")
def test_a_sole_branch_is_compiled_once_for_selection_and_training(key, rng, monkeypatch, caplog):
    monkeypatch.delitem(auto.CANDIDATES, "texture")
    monkeypatch.setattr(streaming, "MAX_INTERPRETED_ROWS", 0)
    y = np.arange(100) % 2
    rows = TrainingRows(make_blobs(rng, y).astype("f"), y, None)
    extractor = sufl.fit_extractor(key, rows.samples, **SMALL)
    selected, known = stages.select_features(extractor, rows)
    with jax.log_compiles():
        features = extract_in_batches(selected, rows.samples, None, ignore_progress)
    assert known is None
    assert "_map_chunk" not in caplog.text
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(("space", "has_blocks"), [((109, 150), False), ((150, 109), True)])
def test_only_tall_cells_pool_blocks_of_rows(space, has_blocks):
    options = auto._make_branch_options(auto.Candidate(128, 20, {}), auto.SMALL_FIT, space)
    assert ("between" in options) == has_blocks


def test_paths_are_preprocessed_identically_in_fit_and_predict(key, rng, tmp_path):
    y, paths = np.arange(20) % 2, [tmp_path / f"{index:02}.png" for index in range(20)]
    for index, (path, pixels) in enumerate(zip(paths, make_blobs(rng, y), strict=True)):
        Image.fromarray(pixels.astype("u1")).resize((14 + index % 5, 18 - index % 5)).save(path)
    model = sufl.fit_model(key, paths, y, mirror=False, **SMALL)
    sufl.save(tmp_path / "m", model)
    model = sufl.load(tmp_path / "m")
    assert (model.extractor.inputs.shape, model.describe_settings()["recipe"]) == (
        (16, 16, 1),
        "auto",
    )
    training = build_dataset(paths, y, detailed=True)[0].x_train
    expected = np.asarray(model.novelty(training))
    assert np.allclose(model.novelty(paths), expected, atol=1e-3)
    assert np.allclose(
        model.novelty(np.asarray(Image.open(paths[0]))[None]), expected[0], atol=1e-3
    )


def test_custom_objective_replaces_sparse_filtering(key, rng):
    def identity_loss(filters, patches):
        return ((filters - np.eye(6, 9)) ** 2).sum()

    options = {"recipe": "auto", "num_filters": 6, "num_patches": 1000, "objective": identity_loss}
    extractor = sufl.fit_extractor(key, make_blobs(rng, np.arange(100) % 2), **options)
    assert np.allclose(get_layers(extractor)[0].filters, np.eye(6, 9), atol=1e-3)


def test_table_codes_are_selected_only_for_a_significant_gain(key, rng):
    y = np.arange(150) % 2
    x, options = (
        rng.normal(size=(150, 2)) + 1.5 * y[:, None],
        {"recipe": "auto", "learner": "random"},
    )
    model = sufl.fit_model(key, x, y, **options)
    assert model.describe_settings()["features"] == "the columns"
    assert np.array_equal(model.predict(x), sufl.predict(sufl.fit_svm(x, y), x))
    model = sufl.fit_model(
        key, *make_circles(150, noise=0.1, factor=0.4, random_state=0), **options
    )
    assert model.describe_settings()["features"] == "the columns and learned ones"


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ({}, "auto"),
        ({"groups": [1], "unlabeled": [2], "C": None}, "auto"),
        ({"classifier": "ridge"}, "paper"),
        ({"num_filters": 3}, "paper"),
        ({"pooling": None}, "paper"),
        ({"recipe": "auto", "objective": print}, "auto"),
    ],
)
def test_select_recipe_depends_on_the_options(options, recipe):
    assert select_recipe(options) == recipe


@pytest.mark.parametrize(
    ("sizes", "count", "expected_shape"),
    [
        ([(28, 28)], 5, (28, 28)),
        ([(200, 200)], 5, (128, 128)),
        ([(300, 400), (400, 300), (150, 200)], 5, (111, 148)),
        ([(200, 200)], 50_000, (64, 64)),
    ],
)
def test_target_shape_depends_on_image_sizes_and_count(sizes, count, expected_shape, monkeypatch):
    monkeypatch.setattr(image_directory, "read_image_shape", lambda size: (*size, 3))
    assert image_directory.select_target_shape(sizes * count, None, True) == (
        (*expected_shape, 3),
        "stretched",
    )


def test_stretching_preserves_edges_and_limits_distortion():
    bordered = np.pad(
        np.zeros((18, 28, 1), np.uint8), [(1, 1), (1, 1), (0, 0)], constant_values=255
    )
    assert resize.resize_with_stretch(bordered, (20, 20))[10, [0, -1]].min() > 100
    dash = np.pad(np.zeros((4, 40, 1), np.uint8), [(1, 1), (0, 0), (0, 0)], constant_values=255)
    assert (resize.resize_with_stretch(dash, (40, 40))[:, 20] < 128).sum() == 8


def test_a_view_commutes_with_a_flip(rng):
    image, view = (
        rng.normal(size=(21, 30, 2)),
        auto._make_view((21, 30), auto.Candidate(8, 4, {}, 0, 0.6)),
    )
    assert view == View((13, 18), (8, 9))
    assert np.allclose(view(image[::-1, ::-1]), view(image)[::-1, ::-1], atol=1e-6)


def test_vibration_keeps_the_spectra_that_transfer_to_another_shaft_speed(key, rng):
    """Each class has a resonance, and in training also a distinct shaft speed."""

    def generate_windows(speed):
        poles = [[1, -1.6 * np.cos(0.9 + 0.4 * label), 0.64] for label in y]
        phases = 0.1 * (1 + speed[:, None]) * np.arange(1024) + rng.uniform(0, 7, (60, 1))
        return [lfilter([1], each, rng.normal(size=1024)) for each in poles] + 1.5 * np.sin(phases)

    y, options = np.arange(60) % 3, {"num_filters": 8, "banks": 8, "learner": "random"}
    x, shifted = generate_windows(y), generate_windows((y + 1) % 3)
    default, counts_only = (
        sufl.fit_model(key, x, y, recipe="signal", spectral=spectral, **options)
        for spectral in (None, 0)
    )
    accuracies = [np.mean(model.predict(shifted) == y) for model in (default, counts_only)]
    train, test = (np.log(welch(each)[1]) for each in (x, shifted))
    baseline = make_pipeline(StandardScaler(), LinearSVC()).fit(train, y).score(test, y)
    assert accuracies[0] >= baseline - 0.03 > accuracies[1]

    smooth = np.exp(-(((np.arange(1024) - 400 - 60 * y[:, None]) / 50) ** 2))
    smooth += 1e-3 * rng.normal(size=smooth.shape).cumsum(axis=1)
    assert sufl.fit_model(key, smooth, y, recipe="signal", **options).extractor.spectral is None
