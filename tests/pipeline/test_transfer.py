import json

import jax
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image
from sklearn.base import clone

import sufl_jax as sufl
from sufl_jax.sklearn import PatchFeatures

QUICK = {"learner": "random", "num_filters": 4}


def write_images(directory, images, labels, size):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        resized = Image.fromarray(15 * image[..., 0]).resize((size, size))
        resized.save(directory / str(label) / f"{index:02}.png")
    paths = sorted(directory.glob("*/*.png"))
    return paths, [path.parent.name for path in paths]


@pytest.fixture(scope="module")
def data(digits):
    return digits.only(digits.y_train < 2).subset(per_class=10)


@pytest.fixture(scope="module")
def source(data, tmp_path_factory):
    """Return a model that was fitted on image files of 8×8 pixels, without labels."""
    paths, _ = write_images(tmp_path_factory.mktemp("source"), data.x_train, data.y_train, 8)
    return sufl.fit_model(jax.random.key(5), paths, None, **QUICK)


def test_transfer_equals_a_classifier_on_the_extracted_features(key, data, source):
    x, y = 15 * data.x_train, data.y_train
    features = sufl.extract_features(source.extractor, x)
    expected = sufl.fit_ridge(features, y, alpha=1.0)
    for recipe in (source, source.extractor):
        model = sufl.fit_model(key, x, y, recipe=recipe, alpha=1.0)
        assert model.recipe == "transfer"
        np.testing.assert_array_equal(model.extractor.filters, source.extractor.filters)
        np.testing.assert_allclose(model.svm.weights, expected.weights, atol=1e-4)
    transformer = clone(PatchFeatures(recipe=source))
    np.testing.assert_allclose(transformer.fit_transform(x), features, rtol=1e-5)


def test_transfer_reads_files_at_the_extractors_size(key, data, source, tmp_path, command):
    paths, labels = write_images(directory := tmp_path / "data", data.x_train, data.y_train, 20)
    model = sufl.fit_model(key, paths, labels, recipe=source, alpha=1.0)
    assert model.extractor.inputs.shape == (8, 8, 1)
    assert model.predict(paths).tolist() == labels
    assert sufl.evaluate(key, directory, recipe=source, alpha=1.0).accuracy == 1

    sufl.save(saved := tmp_path / "source.sufl", source)
    flags = ["--recipe", saved, "--set", "alpha=1.0", "--out"]
    assert command("fit", directory, *flags, tmp_path / "new.sufl")[0] == 0
    np.testing.assert_allclose(sufl.load(tmp_path / "new.sufl").svm.weights, model.svm.weights)
    assert "one of the inputs" in command("fit", directory, *flags, saved)[2]
    assert "requires shape" in command("run", directory, "--recipe", saved, "--image-size", 9)[2]
    assert json.loads(command("run", directory, *flags[:-1], "--json")[1])["recipe"] == "transfer"


def test_ablation_distinguishes_fitted_extractors(key, data, source, tmp_path):
    other = sufl.fit_extractor(key, 15 * data.x_train, **QUICK)
    variants = {"a": {"recipe": source}, "b": {"recipe": other}}
    scores = {"mean": lambda x_train, y_train, x, y: x.mean()}
    scaled = data._replace(x_train=15 * data.x_train)
    table = sufl.ablate(scaled, variants, scores=scores, seeds=1, alpha=1.0, cache=tmp_path)
    means = {name: cells[0]["mean"] for name, cells in table.cells.items()}
    assert len({means["a"], means["b"], means["random"]}) == 3


def test_transfer_applies_the_defaults_of_the_recipe(key, rng, tmp_path):
    signals = rng.normal(size=(12, 64)).astype("f")
    extractor = sufl.fit_extractor(key, signals, recipe="signal", banks=2, **QUICK)
    model = sufl.fit_model(key, signals, np.arange(12) % 2, recipe=extractor)
    assert isinstance(model.svm, sufl.Ridge)
    expected = sufl.fit_model(key, signals, np.arange(12) % 2, recipe="signal", banks=2, **QUICK)
    np.testing.assert_allclose(model.svm.weights, expected.svm.weights, atol=1e-6)


def test_transfer_windows_and_resamples_recordings(key, rng, tmp_path):
    for rate in (1000, 2000):
        for index in range(4):
            noise = rng.normal(0, 0.1, (rate, rate // 1000))  # stereo at the higher rate
            soundfile.write(tmp_path / f"{rate}-{index}.wav", noise, rate)
    source = sufl.fit_model(key, sorted(tmp_path.glob("1000*"))[:2], None, **QUICK)
    paths = sorted(tmp_path.glob("2000*"))
    inputs = sufl.fit_model(key, paths, [0, 0, 1, 1], recipe=source, alpha=1.0).extractor.inputs
    assert (inputs.shape, inputs.recordings.rate) == (source.extractor.inputs.shape, 1000)


def test_transfer_selects_table_columns_by_name(key, rng):
    frame = pd.DataFrame(rng.normal(size=(20, 3)), columns=["a", "b", "c"])
    source, labels = sufl.fit_extractor(key, frame, **QUICK), frame["a"] > 0
    expected = sufl.fit_model(key, frame, labels, recipe=source, alpha=1.0)
    model = sufl.fit_model(key, frame[["c", "a", "b"]], labels, recipe=source, alpha=1.0)
    np.testing.assert_array_equal(model.svm.weights, expected.svm.weights)
    data = sufl.Dataset.from_training_set(frame.to_numpy(), labels.to_numpy())
    with pytest.raises(ValueError, match="fitted on the columns"):
        sufl.cross_validate(key, data._replace(columns=("c", "a", "b")), recipe=source)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 8, 1), {"num_filters": 3}, "a fitted extractor has no option num_filters"),
        ((8, 8, 1), {"recipe": None, "extractor": 1}, "as recipe="),
        ((8, 8, 1), {"recipe": "model.sufl"}, "sufl.load"),
        ((8, 8, 3), {}, "fitted on 1 channels"),
        ((64,), {}, "of kind 'table'"),
        ((64, 1), {}, "of kind 'signal'"),
        ((300, 2), {}, "of kind 'signal'"),
    ],
)
def test_transfer_rejects_mismatches(key, rng, source, shape, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_model(key, rng.random((6, *shape)), [0, 1] * 3, **{"recipe": source} | options)
