"""Tests that an export reproduces its model's probabilities and describes its input."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import sufl_jax as sufl

RANDOM_LAYER = {"learner": "random", "num_filters": 4, "C": 0.1}
LOADERS = {
    "m.jax": """
import jax
run = jax.export.deserialize(bytearray(open("m.jax", "rb").read())).call
""",
    "m.onnx": """
import onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
run = lambda x: session.run(None, {"samples": x})[0]
""",
}
SERVER_SCRIPT = """
import sys, numpy as np
sys.modules["sufl_jax"] = None
{}
x = np.load("x.npy")
np.save("result", np.concatenate([run(x[:1]), run(x[1:])]))
"""


def load_export(path):
    return jax.export.deserialize(bytearray(Path(path).read_bytes()))


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.slow
def test_exported_models_run_without_the_library(key, digits, command, python, tmp_path, name):
    if name == "m.onnx":
        pytest.importorskip("onnxruntime")
    small = {"num_filters": 6, "components": 14, "num_patches": 500, "learner": "random"}
    x = 1e6 + digits.x_train[:200].astype("f")  # the offset must be exported too
    model = sufl.fit_model(key, x[:150], digits.y_train[:150], recipe="auto", mirror=True, **small)
    sufl.save(tmp_path / "m", model)
    np.save(tmp_path / "x", x[150:])
    status, out, err = command("export", tmp_path / "m", "--out", tmp_path / name)
    assert (status, err) == (0, "")
    assert '"input": ["n", 8, 8, 1], "output": "probabilities"' in out
    assert '"classes": [0, 1, 2,' in out
    python("-c", SERVER_SCRIPT.format(LOADERS[name]), cwd=tmp_path)
    jax.clear_caches()  # retrace, to detect state that the converter left in JAX
    assert np.allclose(np.load(tmp_path / "result.npy"), model.predict_proba(x[150:]), atol=2e-3)


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 10), (0, 1e60), (0, 1e-60)])
def test_column_beyond_float32_precision_is_rejected(key, rng, tmp_path, name, offset, scale):
    table = pd.DataFrame(rng.normal(size=(60, 2)) * [1, scale] + [0, offset], columns=["a", "big"])
    model = sufl.fit_model(key, table, table["big"] > offset, recipe="raw")
    with pytest.raises(ValueError, match="float32.*'big'"):
        sufl.export(tmp_path / name, model)
    assert not list(tmp_path.iterdir())


def test_the_description_gives_labels_under_class_imbalance(key, rng, tmp_path):
    y = (np.arange(300) % 10 == 0).astype(int)
    x = (rng.normal(size=(300, 3)) + y[:, None]).astype("f")
    model = sufl.fit_model(key, x, y, recipe="auto", learner="random")
    description = sufl.export(tmp_path / "m.jax", model)
    probabilities = load_export(tmp_path / "m.jax").call(x)
    assert np.allclose(probabilities, model.predict_proba(x), atol=1e-4)
    labels = np.argmax(probabilities * np.array(description["decision_weights"]), axis=1)
    assert np.array_equal(labels, model.predict(x))
    assert description["jax_version"] == jax.__version__
    assert description["loadable_until"][:4].isdigit()


def test_the_description_has_the_sampling_rate_and_the_resize_method(key, rng, tmp_path):
    for index in range(12):
        for kind in ("audio", "images"):
            (tmp_path / kind / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        name = f"{'ab'[index % 2]}/{index}"
        soundfile.write(tmp_path / "audio" / f"{name}.wav", rng.uniform(-1, 1, (64, 2)), 8000)
        Image.fromarray(rng.integers(256, size=(9, 9, 3), dtype="u1")).save(
            tmp_path / "images" / f"{name}.png"
        )
    audio, images = (
        sufl.export(tmp_path / "m.jax", sufl.evaluate(key, tmp_path / kind, recipe="raw").model)
        for kind in ("audio", "images")
    )
    assert (audio["kind"], audio["sampling_rate_hz"], audio["hop"]) == ("signal", 8000, 32)
    assert (images["channels"], images["axes"]) == ("RGB", "n, height, width, channel")
    assert "antialiasing" in images["resize"]


def test_products_in_a_custom_encoder_have_float32_precision(key, digits, tmp_path):
    options = RANDOM_LAYER | {"encoder": lambda filters, patches: abs(patches @ filters.T)}
    model = sufl.fit_model(key, digits.x_train[:60], digits.y_train[:60], **options)
    sufl.export(tmp_path / "m.jax", model)
    lines = load_export(tmp_path / "m.jax").mlir_module().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_max_pooling_converts_to_onnx(key, digits, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x = digits.x_train[:90].astype("f")
    model = sufl.fit_model(key, x[:60], digits.y_train[:60], pooling="max", **RANDOM_LAYER)
    description = sufl.export(tmp_path / "m.onnx", model)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert np.allclose(session.run(None, {"samples": x})[0], model.predict_proba(x), atol=1e-3)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["sufl_jax"])
    assert metadata["input"] == description["input"]


def test_a_model_without_a_novelty_detector_exports(key, rng, tmp_path):
    x = rng.normal(size=(60, 3)).astype("f")
    model = sufl.fit_model(key, x, x[:, 0] > 0, recipe="raw")
    sufl.export(tmp_path / "m.jax", replace(model, neighbours=None))
    _, expected, novelty = model.answers(x)
    actual = load_export(tmp_path / "m.jax").call(x)
    assert np.allclose(actual[novelty <= 1], expected[novelty <= 1], atol=1e-5)


def test_accelerators_get_a_batched_program_without_scatters(
    key, digits, tmp_path, monkeypatch, float32_responses
):
    x, options = digits.x_train[:150].astype("f"), RANDOM_LAYER | {"pooling": "max"}
    model = sufl.fit_model(key, x, digits.y_train[:150], **options)
    sufl.export(tmp_path / "m.jax", model)
    exported = load_export(tmp_path / "m.jax")
    assert "stablehlo.scatter" in exported.mlir_module()  # for the CPU
    is_batched = "f32[128," in jax.jit(exported.call).lower(x).compile().as_text()
    assert is_batched == (jax.default_backend() != "cpu")

    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, cpu, default: default(x))
    sufl.export(tmp_path / "m.jax", model)
    module = load_export(tmp_path / "m.jax").mlir_module()
    assert ("stablehlo.scatter" in module, "tensor<128x" in module) == (False, True)
    for count in 1, 150:  # less than one tile, and a partial second tile
        actual = load_export(tmp_path / "m.jax").call(x[:count])
        assert np.allclose(actual, model.predict_proba(x[:count]), atol=1e-3)
