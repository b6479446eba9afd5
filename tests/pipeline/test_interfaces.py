"""Every interface runs the same pipeline."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.pipeline import make_pipeline

import sufl_jax as sufl
from sufl_jax import sklearn as estimators
from sufl_jax.ablation import study
from sufl_jax.recipes.best import fit_best

SMALL_LAYER = {"learner": "random", "num_filters": 4}
SMALL_SIGNAL = SMALL_LAYER | {"banks": 2}
SMALL_MOMENTS = SMALL_LAYER | {"components": 4, "num_patches": 300}
ESTIMATORS = {"svm": estimators.LinearSVM, "ridge": estimators.RidgeClassifier}


def make_dataset(rng, shape, minority_fraction=0.5, train_count=100):
    """Return two overlapping classes, so that any difference between fits changes a label."""
    y = np.arange(train_count + 200) % 20 < 20 * minority_fraction
    x = rng.normal(size=(len(y), *shape)) * (1 + 0.15 * y).reshape(-1, *[1] * len(shape))
    x, y = x.astype("f"), y.astype(int)
    return sufl.Dataset(x[:train_count], y[:train_count], x[train_count:], y[train_count:])


@pytest.mark.parametrize("seed", range(6))
def test_all_interfaces_give_the_same_predictions(seed, command, tmp_path):
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    shape, options = [
        ((6, 6), SMALL_LAYER | {"recipe": "paper"}),
        ((40, 2), SMALL_SIGNAL | {"recipe": "auto"}),
        ((5,), SMALL_LAYER | {"recipe": "auto"}),
    ][seed % 3]
    options = options | {"classifier": ["ridge", "svm"][seed % 2]}
    options |= {"class_weight": "balanced"} if seed in (0, 3, 4) else {}
    data = make_dataset(rng, shape, rng.choice([0.1, 0.25]), int(rng.integers(90, 120)))
    expected = sufl.fit_model(key, data.x_train, data.y_train, **options).predict(data.x_test)
    assert 0 < expected.mean() < 1

    assert np.array_equal(sufl.evaluate(key, data, **options).predictions, expected)
    scores = {"label": lambda true, predicted: predicted}
    table = sufl.ablate(data, {"a": options}, seeds=[seed], on_test=True, scores=scores)
    assert np.array_equal(table.cells["a"][0]["samples"]["label"], expected)
    np.savez(path := tmp_path / "d.npz", **dict(zip(data._fields[:4], data, strict=False)))
    flags = [f"--set={name}={value}" for name, value in options.items()] + [f"--seed={seed}"]
    assert command("run", path, *flags, "--out", tmp_path / "report")[0] == 0
    assert np.array_equal(pd.read_csv(tmp_path / "report/predictions.csv")["label"], expected)
    assert command("fit", path, *flags, "--out", tmp_path / "m")[0] == 0
    assert np.array_equal(sufl.load(tmp_path / "m").predict(data.x_test), expected)
    if options["recipe"] == "paper":
        pipeline = make_pipeline(
            estimators.PatchFeatures(4, learner="random", random_state=seed),
            ESTIMATORS[options["classifier"]](class_weight="balanced"),
        )
        assert np.array_equal(pipeline.fit(*data[:2]).predict(data.x_test), expected)


@pytest.mark.parametrize(
    ("shape", "kind", "expected"),
    [((100, 3), None, "signal"), ((30, 1), None, "signal"), ((100, 3), "image", "image")],
)
@pytest.mark.parametrize("recipe", ["paper", "raw", "auto"])
def test_all_interfaces_infer_the_same_sample_kind(
    key, rng, command, tmp_path, shape, kind, expected, recipe
):
    data = make_dataset(rng, shape, train_count=30)
    options = {"recipe": recipe} | ({} if recipe == "raw" else SMALL_LAYER)
    if recipe == "auto":
        options |= SMALL_SIGNAL if expected == "signal" else SMALL_MOMENTS | {"mirror": False}
    options |= {"kind": kind} if kind else {}
    np.savez(tmp_path / "d.npz", x=data.x_train, y=data.y_train)
    flags = [f"--{'' if n == 'kind' else 'set='}{n}={v}" for n, v in options.items()]
    assert command("fit", tmp_path / "d.npz", *flags, "--out", tmp_path / "m")[0] == 0
    extractors = [
        sufl.load(tmp_path / "m").extractor,
        sufl.fit_model(key, *data[:2], **options).extractor,
        sufl.fit_extractor(key, data.x_train, **options),
    ]
    assert [each.inputs.kind for each in extractors] == [expected] * 3


def test_an_ambiguous_shape_is_an_error_in_python_too(key, rng):
    with pytest.raises(ValueError, match="ambiguous.*kind='image'"):
        sufl.fit_model(key, rng.normal(size=(20, 3, 100)), np.arange(20) % 2)


def test_custom_extractor_receives_gray_images_without_a_channel_axis(key, rng):
    data = make_dataset(rng, (6, 7), train_count=30)
    model = sufl.fit_model(key, *data[:2], recipe=lambda key, x: lambda image: image @ image.T)
    assert model.extractor.inputs.kind == "image"
    assert sufl.extract_features(model.extractor, data.x_test).shape == (200, 36)


def assert_same_model(first, second, x):
    assert type(first.svm) is type(second.svm)
    assert np.allclose(first.predict_proba(x), second.predict_proba(x), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "function", "shape", "options"),
    [
        ("signal", sufl.fit_signal, (40,), SMALL_SIGNAL),
        ("paper", sufl.fit_layer, (40, 2), SMALL_LAYER),
        pytest.param("best", fit_best, (8, 8), SMALL_MOMENTS, marks=pytest.mark.slow),
    ],
)
def test_a_recipe_is_the_same_by_name_as_a_function_and_in_a_lambda(
    key, rng, name, function, shape, options
):
    data = make_dataset(rng, shape, train_count=40)
    expected = sufl.fit_model(key, *data[:2], recipe=name, **options)
    as_function = sufl.fit_model(key, *data[:2], recipe=function, **options)
    wrappers = {"recipe": lambda key, x: function(key, x, **options)}
    if name == "best":
        wrappers["classifier"] = lambda features, labels: sufl.fit_svm(features, labels)
    for model in (as_function, sufl.fit_model(key, *data[:2], **wrappers)):
        assert_same_model(model, expected, data.x_test)


@pytest.mark.parametrize("name", ["svm", "ridge", "kernel"])
def test_a_classifier_is_the_same_by_name_as_a_function_and_in_a_lambda(key, rng, name):
    data, function = make_dataset(rng, (6, 6), 0.25, 60), getattr(sufl, f"fit_{name}")
    options = SMALL_MOMENTS | {"recipe": "auto", "mirror": False, "groups": np.arange(60) // 2}
    options["sample_weight"] = rng.uniform(0.5, 2, 60)
    expected = sufl.fit_model(key, *data[:2], classifier=name, **options)
    for classifier in (function, lambda features, labels: function(features, labels)):
        model = sufl.fit_model(key, *data[:2], classifier=classifier, **options)
        assert_same_model(model, expected, data.x_test)


def test_ablation_cell_is_independent_of_other_seeds(command, rng, tmp_path):
    np.savez(tmp_path / "d.npz", x=rng.normal(size=(200, 5)), y=np.arange(200) % 2)
    arguments = ["ablate", tmp_path / "d.npz", "--learner=random", "--filters=4", "--json"]
    cells = [
        json.loads(command(*arguments, *seeds, "--out", tmp_path)[1])["variants"]["default"][
            "cells"
        ]
        for seeds in (["--seed=0", "--seeds=2"], ["--seed=1", "--seeds=1"])
    ]
    assert cells[1] == cells[0][1:]
    assert len(list((tmp_path / "cells").glob("*.json"))) == 2


def test_a_layer_keeps_snapshots_and_auxiliary_values(key, digits, tmp_path):
    def objective(filters, patches):
        return sufl.objectives.sparse_filtering(filters, patches), {"positive": (filters > 0).sum()}

    x, options = digits.x_train[:20], {"num_filters": 3, "max_steps": 3, "snapshots": [0, 3]}
    layer = sufl.fit_layer(key, x, objective=objective, **options)
    assert np.array_equal(layer.snapshots[3], layer.filters)
    assert layer.aux["positive"].tolist()[::3] == [(layer.snapshots[n] > 0).sum() for n in (0, 3)]
    sufl.save(tmp_path / "layer", layer)
    loaded = sufl.load(tmp_path / "layer")
    assert (list(loaded.snapshots), loaded.aux) == ([0, 3], None)
    with pytest.raises(ValueError, match="does not support snapshots"):
        sufl.fit_signal(key, x.reshape(20, -1), **options)


def test_each_variant_of_an_ablation_reads_images_as_evaluate_does(rng, tmp_path):
    for index in range(10):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(10, 20 + index), dtype="u1"))
        image.save(tmp_path / "ab"[index % 2] / f"{index}.png")
    datasets = study._load_datasets(tmp_path, {"auto": {}, "raw": {"recipe": "raw"}}, on_test=True)
    assert np.array_equal(datasets["auto"].x_test, sufl.data.load(tmp_path, detailed=True).x_test)
    assert np.array_equal(datasets["raw"].x_test, sufl.data.load(tmp_path).x_test)


def test_timestamp_column_is_dropped_by_every_interface(key, rng, command, tmp_path):
    x = np.column_stack([rng.normal(size=(200, 3)), 1.7e9 + 60 * np.arange(200)])
    y, frame = np.arange(200) // 100, pd.DataFrame(x, columns=["a", "b", "c", "timestamp"])
    np.savez(path := tmp_path / "d.npz", x=x, y=y)
    with pytest.warns(UserWarning, match="is a time column"):
        widths = [
            sufl.fit_model(key, x, y, recipe="raw").svm.width,
            sufl.fit_model(key, frame, y, recipe="raw").svm.width,
            sufl.evaluate(key, path, recipe="raw").model.svm.width,
            sufl.evaluate(key, sufl.Dataset(x, y, x, y), recipe="raw").model.svm.width,
            estimators.RandomFilters(2).fit(frame.assign(subject=y)).components_.shape[1],
        ]
        accuracy = sufl.cross_validate(
            key, sufl.Dataset.from_training_set(x, y), recipe="raw"
        ).accuracy
    assert (widths, accuracy.value < 0.65) == ([3] * 5, True)
    assert (
        "is a time column"
        in command("fit", path, "--no-labels", "--recipe=raw", "--out", tmp_path / "m")[2]
    )
    assert sufl.evaluate(key, path, recipe="raw", keep=[3]).accuracy > 0.95


def test_the_reported_probability_is_that_of_the_label(command, rng, tmp_path):
    y = (np.arange(400) % 20 == 0).astype(int)
    np.savez(path := tmp_path / "d.npz", x=(x := rng.normal(size=(400, 2)) + y[:, None]), y=y)
    command("fit", path, "--recipe=auto", "--learner=random", "--out", tmp_path / "m")
    command("predict", tmp_path / "m", path, "--out", tmp_path / "p.csv")
    table, probabilities = (
        pd.read_csv(tmp_path / "p.csv"),
        sufl.load(tmp_path / "m").predict_proba(x),
    )
    assert np.allclose(table["probability"], probabilities[range(400), table["label"]], atol=1e-4)
    assert table["probability"].min() < 0.3
