"""With default options, typical data gives a correct result or an error."""

import formats
import jax
import numpy as np
import pandas as pd
import pytest
import reference
from PIL import Image, ImageDraw
from sklearn.datasets import load_iris, load_wine, make_circles

import sufl_jax as sufl
from sufl_jax.data.images import resize
from sufl_jax.inputs.training_rows import TrainingRows
from sufl_jax.recipes.model_selection import LeaveOneGroupOutScorer
from sufl_jax.sklearn import PatchFeatures, SparseFiltering

FAST = {"recipe": "fast", "num_filters": 8, "components": 12, "num_patches": 2000, "max_steps": 3}
RANDOM = {"learner": "random", "num_filters": 16, "C": 0.1}


def make_table(name, rng):
    y = np.arange(150) % 2
    if name == "clusters":
        return rng.normal(size=(150, 4)) + 3 * y[:, None], y
    if name == "rings":
        x, y = make_circles(150, noise=0.1, factor=0.4, random_state=0)
        return np.c_[x, x], y
    return load_iris(return_X_y=True)


@pytest.mark.parametrize(("name", "gain"), [("clusters", -0.02), ("iris", -0.02), ("rings", 0.2)])
def test_table_accuracy_matches_raw_columns(key, rng, name, gain):
    x, y = make_table(name, rng)
    correct = np.zeros(2)
    for fold in range(3):
        train, test = (np.arange(150) % 3 == fold) == [[False], [True]]
        baseline = sufl.predict(sufl.fit_svm(x[train], y[train]), x[test])
        correct += np.sum(
            [baseline, sufl.fit_model(key, x[train], y[train]).predict(x[test])] == y[test], 1
        )
    assert correct[1] >= correct[0] + gain * 150


def test_table_features_preserve_sign(rng):
    x = rng.normal(size=(50, 4))
    features = SparseFiltering(8, max_steps=0, random_state=0).fit_transform(np.r_[x, -x])
    assert np.abs(features[:50] - features[50:]).max(1).min() > 0.1


def test_columns_are_matched_by_name_in_every_interface(key, tmp_path):
    x, y = load_wine(return_X_y=True, as_frame=True)
    with pytest.warns(UserWarning, match="'id' is a row index"):
        sufl.save(tmp_path / "m", sufl.fit_model(key, x.assign(id=range(len(x))), y, **RANDOM))
    model, other = sufl.load(tmp_path / "m"), x.iloc[:, ::-1].rename(columns=str.upper).assign(a="")
    assert model.columns == tuple(x)
    assert np.array_equal(model.predict(other), model.predict(x.to_numpy()))
    assert np.array_equal(*(sufl.extract_features(model.extractor, each) for each in (other, x)))
    estimator = SparseFiltering(3, max_steps=0).fit(x)
    assert np.array_equal(estimator.transform(x.iloc[:, ::-1]), estimator.transform(x))
    with pytest.raises(ValueError, match="one column named 'hue'"):
        model.predict(x.drop(columns="hue"))
    with_id = sufl.fit_model(key, x.assign(id=range(len(x))), y, keep=["id"], **RANDOM)
    assert with_id.columns[-1] == "id"


def make_arrows(rng, rotations):
    """Return 100 noisy right-pointing arrows, each rotated by `rotations[label]` times 90°."""
    y, images = np.arange(100) % len(rotations), []
    for label in y:
        image, (left, top) = Image.new("L", (16, 16)), rng.integers(1, 4, 2)
        strokes = np.array([(0, 5), (10, 5), (6, 1), (10, 5), (6, 9)]) + np.array([left, top])
        ImageDraw.Draw(image).line(strokes.ravel().tolist(), 200)
        images.append(np.rot90(image, rotations[label]) + rng.normal(0, 10, (16, 16)))
    return np.array(images), y


@pytest.mark.parametrize(
    ("rotations", "expected"),
    [((0, 2), False), ((0, 1, 2, 3), False), ((1, 3), True), ((1, 1), False)],
)
def test_mirroring_is_selected_only_for_flip_invariant_labels(key, rng, rotations, expected):
    model = sufl.fit_model(key, *make_arrows(rng, rotations), **FAST)
    assert isinstance(model.extractor, sufl.Mirrored) == expected
    x, y = make_arrows(rng, rotations)
    assert (np.mean(model.predict(x) == y) > 0.95) == (len(set(rotations)) > 1)


def test_invariance_test_leaves_out_entire_groups(rng):
    y, groups = np.arange(120) // 2 % 2, np.arange(120) // 2
    duplicates = rng.normal(size=(60, 200))[groups] + 0.01 * rng.normal(size=(120, 200))
    for row_groups, expected in [(None, True), (groups, False)]:
        scorer = LeaveOneGroupOutScorer(TrainingRows(duplicates, y, row_groups), np.arange(120))
        assert scorer.is_invariant_to_transform(duplicates, duplicates) == expected


def test_mirroring_is_off_by_default_without_labels(key, rng):
    x, _ = make_arrows(rng, (1, 3))
    assert not isinstance(sufl.fit_extractor(key, x, **FAST), sufl.Mirrored)
    assert isinstance(sufl.fit_extractor(key, x, mirror=True, **FAST), sufl.Mirrored)


def test_gnt_model_preprocesses_scans_like_training_data(key, command, tmp_path, rng):
    x, y = make_arrows(rng, (0, 1, 2))
    bitmaps = np.where(x[:24] > 100, 40, 255).astype(np.uint8).repeat(3, 1).repeat(3, 2)
    names = np.array(list("右上左"))[y[:24]]
    gnt = formats.write_file(
        tmp_path / "a.gnt", b"".join(map(formats.encode_gnt, names, bitmaps, strict=True))
    )
    options = ["--learner", "random", "--filters", 8, "-C", 1]
    assert command("fit", gnt, *options, "--out", tmp_path / "m")[0] == 0
    pages = np.pad(bitmaps, [(0, 0), (30, 5), (2, 60)], constant_values=255)
    gray = (0.9 * pages + rng.normal(0, 2, pages.shape)).astype(np.uint8)
    for name, scans in {"white": pages, "inverted": 255 - pages, "gray": gray}.items():
        (tmp_path / name).mkdir()
        for index, scan in enumerate(scans):
            Image.fromarray(scan).convert("RGB").save(tmp_path / name / f"{index:02}.png")
        output = command("predict", tmp_path / "m", tmp_path / name)[1]
        assert [line.split(",")[1][1] for line in output.splitlines()[1:]] == names.tolist(), name
    data = sufl.data.load(gnt, split=False)
    in_python = sufl.fit_model(key, data.x_train, data.y_train, **RANDOM | {"num_filters": 8})
    for model in (sufl.load(tmp_path / "m"), in_python):
        features = (sufl.extract_features(model.extractor, x) for x in (pages, data.x_train))
        assert np.array_equal(*features)


def test_arrays_are_resized_like_training_images(key, tmp_path, rng):
    images = np.array([formats.draw_stripes(rng, 5 * (n % 2), (40, 60)) for n in range(10)])
    for index, image in enumerate(images):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    model = sufl.evaluate(key, sufl.data.load(tmp_path, image_size=18), **RANDOM).model
    loaded = sufl.data.load(tmp_path, image_size=18, split=False).x_train[:5]
    assert np.array_equal(
        *(sufl.extract_features(model.extractor, x) for x in (images[::2], loaded))
    )


def nan_objective(filters, patches):
    return filters.sum() * np.nan


def constant_objective(filters, patches):
    return 0 * filters.sum()


@pytest.mark.parametrize("objective", [nan_objective, constant_objective])
def test_failed_fit_raises_at_every_learner_call_site(key, digits, objective):
    x, options = digits.x_train[:40], {"objective": objective, "learner": "l2-sparse-filtering"}
    for fit in [
        lambda: sufl.fit_layer(key, x, **options),
        lambda: sufl.fit_pcanet(key, x, **options),
        lambda: sufl.fit_stack(key, x, [options, {}]),
        lambda: SparseFiltering(objective=objective).fit(x.reshape(40, -1)),
        lambda: PatchFeatures(options=options).fit(x),
    ]:
        with pytest.raises(ValueError, match="learning failed"):
            fit()


@pytest.mark.parametrize(("learner", "steps"), [("dictionary", 2), ("dictionary", 0), ("psd", 1)])
def test_codes_that_are_all_zero_are_an_error(key, digits, learner, steps):
    options = {"learner": learner, "num_filters": 6, "max_steps": steps, "l1_weight": 1000}
    with pytest.raises(ValueError, match="l1_weight"):
        sufl.fit_layer(key, digits.x_train[:64], **options)


def test_sparse_code_reports_convergence_per_row(rng):
    atoms, x = reference.make_sparse_data(rng, 24, 16, 40)
    x[:5] = 0
    _, converged = sufl.sparse_code(atoms, x, method="ista", max_steps=3, return_converged=True)
    assert np.flatnonzero(converged).tolist() == [0, 1, 2, 3, 4]
    assert sufl.sparse_code(atoms, x, return_converged=True)[1].all()
    with pytest.warns(UserWarning, match="35 of 40 rows did not reach"):
        sufl.sparse_code(atoms, x, l1_weight=1e-9)


@pytest.mark.parametrize("learner", ["l2-sparse-filtering", "omp"])
def test_learning_beats_its_random_control(rng, learner):
    """Each sample is one of eight class templates with a random sign, plus noise."""
    y = np.arange(800) % 8
    shapes = reference.normalize_rows(rng.normal(size=(8, 32)))
    x = shapes[y] * rng.choice([-1, 1], (800, 1)) + 0.12 * rng.normal(size=(800, 32))
    options = {"learner": learner, "num_filters": 8, "patch_size": (32,), "whiten": False, "C": 1.0}
    table = sufl.ablate(sufl.Dataset.from_training_set(x, y), {"learned": options}, seeds=5)
    gain = table.difference("learned", "random")
    assert gain.mean - gain.margin > 0.05


@pytest.mark.parametrize(
    "option",
    [["--filters", 10**6], ["--recipe", "fast", "--filters", 10**5], ["--patches", 10**10]],
)
def test_exceeding_the_memory_budget_fails_early(command, option):
    status, _, error = command("run", "digits", *option, "--memory", "16GB")
    assert (status, error.count("\n")) == (1, 1)
    assert "memory budget has" in error


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 2},
        FAST | {"mirror": True},
        {"recipe": "pcanet", "num_filters": 2, "second_filters": 2},
        {"recipe": "gradient"},
        {"learner": "kmeans", "max_steps": 2, "pooling": "max"},
        {"learner": "dictionary", "max_steps": 1, "encoder": "lasso"},
        *({"learner": name, "max_steps": 1} for name in ("psd", "ica", "autoencoder", "rbm")),
    ],
)
def test_fit_supports_x64_mode(key, digits, options, request):
    options = options if "recipe" in options else options | {"num_filters": 6}
    x, y = digits.x_train[:64] / 16, digits.y_train[:64]
    jax.config.update("jax_enable_x64", True)
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    assert np.mean(sufl.fit_model(key, x, y, C=10, **options).predict(x) == y) > 0.6


def test_data_frames_support_nullable_integers_and_booleans(key):
    frame = pd.DataFrame({"a": pd.array([1, 5, 2, 6], "Int64"), "b": [True, False, True, False]})
    assert sufl.predict(sufl.fit_svm(frame, [0, 1, 0, 1]), frame).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("margin", [0, 9])
def test_a_character_whose_strokes_fill_its_border_keeps_its_polarity(margin):
    box = np.pad(np.full((40, 40), 255, np.uint8), 4)[..., None]
    expected = resize.crop_to_ink(255 - box, (64, 64))
    scan = np.pad(box, [(margin, margin)] * 2 + [(0, 0)], constant_values=255)
    assert np.array_equal(resize.resize_character_image(scan, (64, 64)), expected)
    assert resize.is_cropped_ink(expected[None])


def test_table_accuracy_matches_raw_columns_with_few_labels():
    x, y = load_wine(return_X_y=True)
    gains = []
    for seed in range(6):
        is_labeled = np.random.default_rng(seed).permutation(len(y)) < 30
        model = sufl.fit_model(
            jax.random.key(seed), x[is_labeled], y[is_labeled], unlabeled=x[~is_labeled], C=0.1
        )
        baseline = sufl.predict(sufl.fit_svm(x[is_labeled], y[is_labeled], C=0.1), x[~is_labeled])
        gains.append(
            np.mean(model.predict(x[~is_labeled]) == y[~is_labeled])
            - np.mean(baseline == y[~is_labeled])
        )
    assert np.mean(gains) > -0.015
