import csv
import io
import json

import formats
import numpy as np
import pytest
from PIL import Image

import sufl_jax as sufl
from sufl_jax import registry
from sufl_jax.cli import parser
from sufl_jax.cli.output import get_object_settings
from sufl_jax.serialization.schema import resolve_functions

QUICK_FLAGS = ["--learner", "random", "--filters", "8"]


def parse_csv(text):
    return list(csv.reader(io.StringIO(text)))


@pytest.mark.usefixtures("xla_optimizations")
def test_run_writes_report_for_digits(command, tmp_path):
    status, out, err = command("run", "digits", "--recipe", "paper", "--json", "--out", tmp_path)
    metrics = json.loads(out)
    assert (status, metrics["devices"]) == (0, 1)
    assert metrics["test_accuracy"] >= 0.95
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert "learning" in err
    assert json.loads((tmp_path / "settings.json").read_text())["features"]["filters"] == 100
    counts = np.array(parse_csv((tmp_path / "confusion.csv").read_text()))[1:, 1:].astype(int)
    assert counts.trace() / counts.sum() == pytest.approx(metrics["test_accuracy"])
    for name in ("filters", "loss", "confusion"):
        assert np.ptp(Image.open(tmp_path / f"{name}.png").convert("L")) > 200


@pytest.mark.parametrize("recipe", ["gradient", "pcanet", "sarm"])
@pytest.mark.usefixtures("xla_optimizations")
def test_recipes_reach_accuracy_with_defaults(command, tmp_path, recipe):
    quick = ["--steps", "1", "--patches", "2000", "--filters", "32"] if recipe == "sarm" else []
    _, out, _ = command("run", "digits", "--recipe", recipe, "--json", "--out", tmp_path, *quick)
    assert json.loads(out)["test_accuracy"] >= 0.95
    assert command("inspect", tmp_path / "model.sufl")[0] == 0


def test_help_lists_every_name_without_importing_jax(python):
    text = "".join(parser.build_method_parser().format_help().split())
    assert all(",".join(names) in text for names in registry.COMPONENTS.values())
    script = "import sys, sufl_jax.cli as c; c.build_parser().format_help(); print(*sys.modules)"
    assert not {"jax", "numpy"} & set(python("-c", script).split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run nowhere", "neither a path"),
        ("run cifar10 --data-dir .", "contains no CIFAR-10"),
        ("run mnist --data-dir missing", "not a directory"),
        ("run casia", "--data-dir"),
        ("run digits --filters 0", "num_filters"),
        ("run digits --filters many", "--filters"),
        ("run digits --seed -1", "--seed"),
        ("run digits --patch-size 9", "9×9 patch exceeds the 8×8"),
        ("run digits --learner magic", "unknown learner"),
        ("run digits --recipe gradient --filters 3", "no option num_filters"),
        ("run digits --objective missing.py:f", "missing.py"),
        ("run digits --objective wrong.py:f", "wrong.py:f failed"),
        ("run digits --set optimizer=adam", "one of optax"),
        ("run digits --set progress=1", "an option of the method"),
        ("run digits --kind table", "--kind table"),
        ("run digits --label y", "no option label"),
        ("run digits --out nan.npz", "nan.npz"),
        ("run nan.npz", "NaN"),
        ("run single.npz", "one class"),
        ("ablate digits --variant a color=red", "no option color"),
        ("fit single.npz --out single.npz", "one of the inputs"),
        ("predict nan.npz digits", "not a file of sufl_jax"),
        ("inspect missing", "missing"),
    ],
)
def test_invalid_input_prints_one_error_line(command, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    np.savez("nan.npz", x=np.full((10, 8, 8), np.nan), y=np.arange(10) % 2)
    np.savez("single.npz", x=np.ones((10, 8, 8)), y=np.ones(10))
    (tmp_path / "wrong.py").write_text("def f(filters, x):\n    return (filters @ x).sum()\n")
    status, out, err = command(*arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1), err
    assert cause in err


def test_table_model_fits_predicts_and_transforms(command, tmp_path, rng):
    labels = np.tile(["=SUM(A1)", "@b;=1", ""], 20)
    x = rng.normal(size=(60, 2)) + 9 * (labels == "@b;=1")[:, None]
    table, new, model = tmp_path / "t.csv", tmp_path / "new.csv", tmp_path / "m"
    table.write_text(
        "a,b,y\n" + "".join(f"{a},{b},{y}\n" for (a, b), y in zip(x, labels, strict=True))
    )
    new.write_text("note;B;a\n" + "".join(f"text;{b};{a}\n" for a, b in x[:2]))
    training_arguments = [table, "--label", "y", *QUICK_FLAGS, "--encoder", "rectifier"]
    assert command("fit", *training_arguments, "--out", model)[0] == 0
    assert np.allclose(sufl.load(model).extractor.preprocessing.standardization.mean, x.mean(0))
    assert [row[:2] for row in parse_csv(command("predict", model, new)[1])[1:]] == [
        ["1", "'=SUM(A1)"],
        ["2", "'@b;=1"],
    ]

    expected = sufl.extract_features(sufl.load(model).extractor, x[:2])
    command("transform", model, new, "--out", tmp_path / "f.npy")
    assert np.array_equal(np.load(tmp_path / "f.npy"), expected)
    command("transform", model, new, "--out", tmp_path / "f.csv")
    assert np.array_equal(
        np.float32(parse_csv((tmp_path / "f.csv").read_text())[1:])[:, 1:], expected
    )

    _, out, _ = command("inspect", model, "--json", "--out", tmp_path / "filters.png")
    assert json.loads(out)["columns"] == ["a", "b"]
    command("run", *training_arguments, "--out", tmp_path)
    confusion = parse_csv((tmp_path / "confusion.csv").read_text())
    assert confusion[0][1] == confusion[1][0] == "'=SUM(A1)"


def test_predict_resizes_images_to_model_shape(command, tmp_path, rng):
    for name, kind, count in [("train/横", 0, 9), ("train/竖", 5, 9), ("new", 5, 1)]:
        (tmp_path / name).mkdir(parents=True)
        for index in range(count):
            image = Image.fromarray(formats.draw_stripes(rng, kind, rng.integers(30, 40, 2)))
            image.convert("RGB" if name == "new" else "L").save(tmp_path / name / f"{index}.png")
    command("fit", tmp_path / "train", *QUICK_FLAGS, "--out", tmp_path / "m")
    for source in ("new", "new/0.png"):
        out = command("predict", tmp_path / "m", tmp_path / source)[1]
        assert [row[:2] for row in parse_csv(out)[1:]] == [[str(tmp_path / "new" / "0.png"), "竖"]]


def test_signal_commands_run_with_and_without_labels(command, tmp_path, rng):
    y = np.arange(40) % 2
    x = np.sin(np.arange(200) * (0.3 + y[:, None]) + rng.uniform(0, 7, (40, 1)))[..., None] * [1, 2]
    data, model = tmp_path / "s.npz", tmp_path / "m"
    np.savez(data, x=x, y=y)
    assert "does not fit" in command("run", data, "--kind", "table")[2]
    assert (
        json.loads(command("run", data, "--kind", "signal", *QUICK_FLAGS, "--json")[1])[
            "test_accuracy"
        ]
        == 1
    )
    command("fit", data, "--kind", "signal", *QUICK_FLAGS, "--no-labels", "--out", model)
    assert np.shape(parse_csv(command("transform", model, data)[1])) == (41, 9)
    assert parse_csv(command("predict", model, data)[1])[0] == ["sample", "novelty", "novel"]
    assert "patch_size: (50,)" in command("inspect", model, "--out", tmp_path / "f.png")[1]


@pytest.mark.parametrize("name", ["unit_rows", "unchanged"])
def test_settings_show_stored_function_names(name):
    function = resolve_functions()[name]
    assert get_object_settings(function) == name
    assert get_object_settings(sufl.bind(function)) == {"name": name}


def test_ablate_reports_accuracy_at_steps(command, tmp_path):
    options = ["--filters", "4", "-C", "0.1", "--seeds", "2", "--out", tmp_path, "--json"]
    _, out, _ = command("ablate", "digits", "--at-steps", "2", "5", *options)
    assert list(json.loads(out)["variants"]) == ["step 0", "step 2", "step 5"]
    assert (tmp_path / "ablation.png").exists()


def test_reading_jpeg_files_does_not_import_imagecodecs(python, rng, tmp_path):
    for index in range(12):
        (directory := tmp_path / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(255, size=(9, 9), dtype="u1")).save(directory / f"{index}.jpg")
    script = "import sys, sufl_jax.cli as c; assert not c.main(sys.argv[1:]); print(*sys.modules)"
    modules = python("-c", script, "run", tmp_path / "images", "--recipe", "raw").split()
    assert "PIL" in modules and not {"imagecodecs", "tifffile", "pandas", "sklearn"} & {*modules}


@pytest.mark.parametrize(("preset", "expected"), [(None, "18"), ("26", "26")])
def test_the_blas_spin_timeout_is_set_before_numpy_loads(python, monkeypatch, preset, expected):
    monkeypatch.delenv(name := "OPENBLAS_THREAD_TIMEOUT")
    if preset:
        monkeypatch.setenv(name, preset)
    script = f"import os, sys, sufl_jax; print('numpy' in sys.modules, os.environ['{name}'])"
    assert python("-c", script).split() == ["False", expected]
