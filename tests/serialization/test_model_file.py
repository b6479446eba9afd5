import json
import signal
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from released import write

import sufl_jax as sufl
from sufl_jax.serialization import schema

RELEASED = Path(write.__file__).parent
RECIPES = {
    "paper": {"learner": "patches", "num_filters": 6, "encoder": "arm"},
    "sarm": {"learner": "random", "num_filters": 8},
    "pcanet": {"num_filters": 2, "second_filters": 3},
    "gradient": {},
}


@pytest.fixture(scope="module")
def layer(digits):
    return sufl.fit_layer(jax.random.key(0), digits.x_train[:64], num_filters=6, learner="random")


def test_a_new_process_gives_identical_features_and_predictions(key, digits, tmp_path, python):
    x, y, expected = digits.x_train[:64], np.char.add("=", digits.y_train[:64].astype(str)), []
    for recipe, options in RECIPES.items():
        model = sufl.fit_model(key, x, y, recipe=recipe, C=1.0, **options)
        sufl.save(tmp_path / recipe, model)
        expected.append(
            [sufl.extract_features(model.extractor, x).tolist(), model.predict(x).tolist()]
        )
    np.save(tmp_path / "x.npy", x)
    script = f"""
import json, numpy as np, sufl_jax as sufl
x, models = np.load("x.npy"), map(sufl.load, {list(RECIPES)})
results = [[sufl.extract_features(m.extractor, x), m.predict(x)] for m in models]
print(json.dumps([[array.tolist() for array in pair] for pair in results]))
"""
    assert json.loads(python("-c", script, cwd=tmp_path)) == expected


def test_a_kill_while_saving_leaves_the_old_file(layer, tmp_path):
    sufl.save(tmp_path / "layer", layer)
    before = (tmp_path / "layer").read_bytes()
    script = """
import os, signal, numpy as np, sufl_jax as sufl
def kill_process(stream, *arguments, **options):
    stream.write(b"half an array")
    os.kill(os.getpid(), signal.SIGKILL)
layer = sufl.load("layer")
np.lib.format.write_array = kill_process
sufl.save("layer", layer)
"""
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    assert (tmp_path / "layer").read_bytes() == before


def test_truncated_foreign_and_newer_files_are_rejected(layer, tmp_path, rng):
    path = tmp_path / "layer.npz"
    sufl.save(path, layer)
    content = path.read_bytes()
    for corrupt in [b"<html>", *(content[:n] for n in rng.integers(len(content), size=20))]:
        path.write_bytes(corrupt)
        with pytest.raises(ValueError, match="truncated"):
            sufl.load(path)
    np.savez(path, x=np.ones(3))
    with pytest.raises(ValueError, match="not a file of sufl_jax"):
        sufl.load(path)
    np.savez(path, manifest=json.dumps({"format": "sufl_jax", "version": 99}))
    with pytest.raises(ValueError, match="format 99.*upgrade"):
        sufl.load(path)


def encode_squared(filters, patches):
    return (patches @ filters.T) ** 2


def test_custom_encoder_requires_functions_argument(layer, digits, tmp_path):
    custom, path = replace(layer, encoder=encode_squared), tmp_path / "mine"
    with pytest.raises(ValueError, match="callable encode_squared.*functions="):
        sufl.save(path, custom)
    assert not list(tmp_path.iterdir())
    sufl.save(path, custom, functions={"squared": encode_squared})
    with pytest.raises(ValueError, match='functions={"squared"'):
        sufl.load(path)
    loaded = sufl.load(path, functions={"squared": encode_squared})
    assert np.array_equal(
        *(sufl.extract_features(item, digits.x_test) for item in (custom, loaded))
    )


def make_record(kind, /, **fields):
    return {"type": kind, "fields": fields}


def make_array_node(name):
    return {"type": "array", "name": name}


def write_and_load(path, content, **arrays):
    """Write and load a format-1 file as in docs/file-format.md. These tests must never change."""
    manifest = {"format": "sufl_jax", "version": 1, "content": content}
    np.savez(path, manifest=json.dumps(manifest), **arrays)
    return sufl.load(path)


INPUTS = make_record("Inputs", shape=[4, 4, 1], low=0.0, high=255.0)
CONVERGED = {"type": "status", "value": "converged"}


def test_handwritten_format_1_model_loads(tmp_path, rng, float32_responses):
    shapes = {"w": (3, 4), "m": (4,), "s": (4,), "z": (4, 4), "b": (3,), "v": (2, 12), "c": (2,)}
    a = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    layer = make_record(
        "Layer",
        filters=make_array_node("w"),
        encoder={"type": "function", "name": "sigmoid", "options": {"bias": make_array_node("b")}},
        preprocessing=make_record(
            "Preprocessing",
            contrast_eps=10.0,
            standardization=make_record(
                "Standardization", mean=make_array_node("m"), scale=make_array_node("s")
            ),
            whitening=make_record(
                "Whitening", mean=make_array_node("m"), matrix=make_array_node("z")
            ),
        ),
        pooling=make_record("Pooling", kind="sum", grid=[2, 2]),
        inputs=INPUTS,
        patch_size=[2, 2],
        stride=[1, 1],
        history=make_array_node("c"),
        status=CONVERGED,
    )
    svm = make_record(
        "SVM",
        weights=make_array_node("v"),
        bias=make_array_node("c"),
        scaling={"type": "function", "name": "unit_rows", "options": {}},
        classes={"type": "labels", "name": "names"},
        C=1.0,
        status=CONVERGED,
    )
    content = make_record(
        "Model", extractor=make_record("Stack", layers=[layer]), svm=svm, columns=[]
    )
    model = write_and_load(tmp_path / "model.npz", content, names=["cat", "dog"], **a)

    image = rng.integers(0, 256, (4, 4, 1))
    patches = (reference.normalize_contrast(reference.extract_windows(image, (2, 2))) - a["m"]) * a[
        "s"
    ]
    features = reference.pool_quadrants(
        1 / (1 + np.exp(-(patches - a["m"]) @ a["z"] @ a["w"].T - a["b"]))
    )
    scores = a["v"] @ reference.normalize_rows(features) + a["c"]
    assert np.allclose(sufl.extract_features(model.extractor, image[None]), features, rtol=1e-4)
    assert np.allclose(sufl.decision_function(model.svm, features[None]), scores, rtol=1e-4)
    assert model.predict(image[None]).tolist() == [["cat", "dog"][scores.argmax()]]


def test_handwritten_format_1_records_load(tmp_path):
    path, blank = tmp_path / "item.npz", np.zeros((1, 4, 4))
    w, t = np.eye(4, dtype=np.float32), np.ones((1, 4), np.float32)
    sizes = {"patch_size": [2, 2], "block_size": 4, "block_stride": 2, "pyramid": [1]}
    net = make_record(
        "PCANet",
        filters=make_array_node("t"),
        second_filters=make_array_node("t"),
        inputs=INPUTS,
        **sizes,
    )
    assert sufl.extract_features(write_and_load(path, net, t=t), blank).tolist() == [[16, 0]]
    gradient = make_record("GradientDirections", inputs=INPUTS, patch_size=[3, 3])
    assert sufl.extract_features(write_and_load(path, gradient), blank).shape == (1, 512)

    penalty = {"l1_weight": 1.0, "nonnegative": False, "split": False}
    for name, options, first_code in [
        ("absolute", {}, 3),
        ("rectifier", {}, 3),
        ("linear", {}, 3),
        ("split_threshold", {"threshold": 0.5}, 2.5),
        ("triangle", {}, 0.75 * (10**0.5 - 2)),
        ("hard_assignment", {}, 1),
        ("arm", penalty | {"steps": 1, "step_size": 0.5}, 1.5),
        ("lasso", penalty | {"tolerance": 1e-6}, 2),
        (
            "lista",
            penalty | {"matrices": make_array_node("m"), "thresholds": make_array_node("t")},
            2,
        ),
    ]:
        fields = {
            "filters": make_array_node("w"),
            "history": make_array_node("t"),
            "status": CONVERGED,
        }
        fields["encoder"] = {"type": "function", "name": name, "options": options}
        fields["snapshots"] = {"type": "dict", "items": [[0, make_array_node("w")]]}
        result = write_and_load(path, make_record("Result", **fields), w=w, t=t, m=w[None])
        assert result.encoder(result.snapshots[0], 3 * w)[0, 0] == pytest.approx(
            first_code, abs=0.01
        )


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob("*/*.sufl")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
@pytest.mark.filterwarnings("ignore:.*contains training data")
def test_released_models_give_their_recorded_predictions(path, tmp_path):
    expected = np.load(path.with_name("answers.npz"))
    x = write.make_samples(write.MODELS[path.stem][0])[0][write.TRAIN_COUNT :]
    original = sufl.load(path, functions=write.FUNCTIONS)
    sufl.save(tmp_path / "resaved", original, functions=write.FUNCTIONS)
    for model in (original, sufl.load(tmp_path / "resaved", functions=write.FUNCTIONS)):
        assert np.array_equal(model.predict(x), expected[f"{path.stem} labels"])
        if path.parent.name not in ("format1", "format2"):
            _, probabilities, novelty = model.answers(x)
            assert np.allclose(probabilities, expected[f"{path.stem} probabilities"], atol=0.01)
            assert np.allclose(novelty, expected[f"{path.stem} novelty"], atol=0.02)
    scores = sufl.decision_function(model.svm, sufl.extract_features(model.extractor, x))
    assert reference.relative_error(scores, expected[f"{path.stem} scores"]) < 2e-3


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.result")), ids=lambda p: p.parent.name)
def test_released_learner_results_give_their_recorded_codes(path):
    result, rows = sufl.load(path), write.make_samples("signals")[0][:, :6, 0]
    expected = np.load(path.with_name("answers.npz"))["learner codes"]
    assert np.allclose(result.encoder(result.snapshots[1], rows), expected, atol=1e-4)


@pytest.mark.parametrize("name", schema.RECORDS)
def test_the_schema_lists_every_field_and_matches_the_manual(name):
    record = schema.resolve_record(name)
    unsaved = {"aux"} if name == "Layer" else set()
    assert set(record.attributes.values()) == {field.name for field in fields(record.cls)} - unsaved
    assert f"`{name}`" in (RELEASED.parents[1] / "docs/file-format.md").read_text(encoding="utf-8")


def test_released_files_cover_every_stored_name():
    paths = [*RELEASED.glob("*/*.sufl"), *RELEASED.glob("*/*.result")]
    manifests = " ".join(str(np.load(path)["manifest"]) for path in paths)
    assert all(f'"{name}"' in manifests for name in (*schema.RECORDS, *schema.FUNCTIONS))
