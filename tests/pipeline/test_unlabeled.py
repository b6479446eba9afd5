import io

import jax
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image
from sklearn.metrics import roc_auc_score

import sufl_jax as sufl
from sufl_jax.pipeline.clustering import cluster_samples

QUICK = {"learner": "random", "num_filters": 8}
QUICK_FLAGS = ["--learner", "random", "--filters", "8"]


def write_tone(path, rng, frequency, length=1024):
    path.parent.mkdir(parents=True, exist_ok=True)
    tone = 0.3 * np.sin(frequency * np.arange(length)) + rng.normal(0, 0.03, length)
    soundfile.write(path, tone, 1000)
    return path


def write_stripes(path, rng, is_vertical):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = np.uint8(rng.integers(40, size=(12, 12)) + 200 * (np.arange(12) % 2))
    Image.fromarray(image if is_vertical else image.T).save(path)
    return path


@pytest.fixture(scope="module")
def table_model():
    rows = np.random.default_rng(1).normal(size=(600, 4))
    return sufl.fit_model(jax.random.key(0), rows, None, **QUICK)


def test_novelty_without_labels_flags_five_percent(table_model, rng):
    rows = rng.normal(size=(2000, 4))
    assert 0.02 < np.mean(table_model.novelty(rows) > 1) < 0.09
    assert table_model.novelty(rows + 8).min() > 1
    for method in (table_model.predict, table_model.predict_proba, table_model.answers):
        with pytest.raises(ValueError, match=r"no classifier.*use novelty"):
            method(rows)


@pytest.mark.filterwarnings("error:.*training data")
@pytest.mark.parametrize("name", ["m.jax", pytest.param("m.onnx", marks=pytest.mark.slow)])
def test_novelty_model_saves_and_exports(table_model, rng, tmp_path, name):
    rows = rng.normal(size=(5, 4)).astype("f")
    expected = table_model.novelty(rows)
    sufl.save(tmp_path / "m.sufl", table_model)
    np.testing.assert_allclose(sufl.load(tmp_path / "m.sufl").novelty(rows), expected, rtol=1e-5)
    runtime = pytest.importorskip("onnxruntime") if name == "m.onnx" else None
    path = tmp_path / name
    assert sufl.export(path, table_model)["output"] == "novelty"
    if runtime:
        actual = runtime.InferenceSession(path).run(["novelty"], {"samples": rows})[0]
    else:
        actual = jax.export.deserialize(bytearray(path.read_bytes())).call(rows)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_novelty_threshold_covers_new_groups(key, rng):
    def sample_groups(count):
        return rng.normal(size=(count, 1, 30)) + 0.2 * rng.normal(size=(count, 25, 30))

    rows, groups = sample_groups(30).reshape(-1, 30), np.arange(750) // 25
    model = sufl.fit_model(key, rows, None, recipe="raw", groups=groups)
    assert np.mean(model.novelty(sample_groups(200)[:, 0]) > 1) < 0.2


@pytest.mark.parametrize("row_count", [30, 120])
def test_novelty_without_labels_does_not_reveal_membership(key, rng, row_count):
    rows = rng.normal(size=(row_count + 600, 3000))
    novelty = sufl.fit_model(key, rows[:row_count], None, recipe="raw").novelty(rows)
    assert roc_auc_score(np.arange(len(rows)) >= row_count, novelty) < 0.75
    assert np.mean(novelty[row_count:] > 1) < 0.25


def test_only_raw_features_monitor_a_constant_column(key, rng):
    rows = np.column_stack([rng.normal(size=(50, 3)), np.zeros(50)])
    with pytest.warns(UserWarning, match="ignores the constant columns"):
        sufl.fit_model(key, rows, None, **QUICK)
    assert sufl.fit_model(key, rows, None, recipe="raw").novelty(9 * np.eye(4)[3:])[0] > 1


def test_fit_without_labels_validates_options_and_sample_count(key, rng):
    rows = rng.normal(size=(9, 4))
    for options in ({"classifier": "ridge"}, {"C": 1.0}, {"sample_weight": np.ones(9)}):
        with pytest.raises(ValueError, match="requires labels"):
            sufl.fit_model(key, rows, None, **options)
    with pytest.warns(UserWarning, match="10 distinct samples"):
        assert sufl.fit_model(key, rows, None, recipe="raw").neighbours is None


@pytest.mark.parametrize("source", ["normal", "normal/0.wav"])
def test_command_detects_novel_windows(rng, tmp_path, command, source):
    for index in range(3):
        write_tone(tmp_path / f"normal/{index}.wav", rng, 0.3, 4096)
    write_tone(tmp_path / "new/a.wav", rng, 0.3)
    write_tone(tmp_path / "new/b.wav", rng, 1.5)
    model, windows = tmp_path / "m", tmp_path / "windows.csv"
    flags = ["--no-labels", "--window", 64, *QUICK_FLAGS, "--out", model]
    assert command("fit", tmp_path / source, *flags)[0] == 0
    flags = ["--timeline", windows, "--plot", tmp_path / "p.png"]
    _, output, errors = command("predict", model, tmp_path / "new", *flags)
    assert pd.read_csv(io.StringIO(output))["novel"].tolist() == ["no", "yes"]
    assert "1 of 2 recordings are novel" in errors
    assert list(pd.read_csv(windows)) == ["sample", "start", "seconds", "novelty", "novel"]
    timeline = sufl.load(model).timeline(tmp_path / "new/b.wav")
    assert (timeline.verdict, timeline.probabilities.shape) == (None, (31, 0))


@pytest.mark.parametrize("flags", [["--groups", "unit"], ["--ignore", "unit", "--window", 8]])
def test_command_fits_novelty_on_a_csv_file(rng, tmp_path, command, flags):
    frame = pd.DataFrame(rng.normal(size=(400, 2)), columns=["a", "b"])
    frame.assign(unit=np.arange(400) // 20).to_csv(path := tmp_path / "t.csv", index=False)
    model = tmp_path / "m"
    assert command("fit", path, "--no-labels", "--recipe=raw", *flags, "--out", model)[0] == 0
    (frame + 9).to_csv(path, index=False)
    assert set(pd.read_csv(io.StringIO(command("predict", model, path)[1]))["novel"]) == {"yes"}


def test_clusters_are_numbered_by_decreasing_size(key, rng):
    expected = rng.permutation(np.repeat([0, 1, 2], [30, 20, 10]))
    rows = np.array([[-5, 0], [5, 0], [0, 9]])[expected] + rng.normal(0, 0.3, (60, 2))
    np.testing.assert_array_equal(cluster_samples(key, rows, 3), expected)
    np.testing.assert_array_equal(cluster_samples(key, pd.DataFrame(rows), 3), expected)


@pytest.mark.parametrize("count", [0, 2.5, 4])
def test_cluster_count_is_validated_before_the_fit(key, count):
    def fail_fit(key, samples):
        raise AssertionError

    with pytest.raises(ValueError, match="num_clusters"):
        cluster_samples(key, np.tile(np.eye(3), (2, 1)), count, recipe=fail_fit)


def test_each_recording_gets_one_cluster_index(key, rng, tmp_path, command):
    frequencies = [1.5, 0.3, 0.3, 1.5, 0.3]
    paths = [
        write_tone(tmp_path / f"data/{i}.wav", rng, f, 8192) for i, f in enumerate(frequencies)
    ]
    soundfile.write(silent := tmp_path / "silent.wav", np.zeros(8192), 1000)
    with pytest.warns(UserWarning, match="constant windows"):
        clusters = cluster_samples(key, [*paths, silent, paths[1]], 2, **QUICK)
    assert clusters.tolist() == [1, 0, 0, 1, 0, -1, 0]
    flags = ["--clusters", 2, *QUICK_FLAGS, "--out", out := tmp_path / "out"]
    assert command("cluster", tmp_path / "data", *flags)[0] == 0
    table = pd.read_csv(out / "clusters.csv")
    assert table["file"].tolist() == [*map(str, paths)]
    assert table["cluster"].tolist() == [1, 0, 0, 1, 0]
    assert (out / "clusters.html").read_text().count("<polyline") == 5


def test_cluster_command_ignores_directory_names(rng, tmp_path, command):
    for index in range(10):
        name = f"data/{['test', 'train'][index % 2]}/{index}<b>.png"
        write_stripes(tmp_path / name, rng, index < 6)
    arguments = ["cluster", tmp_path / "data", *QUICK_FLAGS, "--out", out := tmp_path / "out"]
    assert "only 10 distinct samples" in command(*arguments, "--clusters", 11)[2]
    assert not out.exists()
    for _ in range(2):  # the second run replaces the output
        assert "cluster sizes: 6, 4" in command(*arguments, "--clusters", 2)[1]
    table, page = pd.read_csv(out / "clusters.csv"), (out / "clusters.html").read_text()
    assert table["cluster"].tolist() == [int(name[-8] >= "6") for name in table["file"]]
    assert table["typicality"].between(0.5, 1).all()
    assert (page.count("<img"), page.count("&lt;b&gt;.png"), "<b>" in page) == (10, 10, False)
    (out / "clusters.csv").write_text("edited")
    assert "not an unmodified sufl output" in command(*arguments, "--clusters", 2)[2]


@pytest.mark.parametrize(("write", "extension"), [(write_stripes, "png"), (write_tone, "wav")])
def test_unlabeled_option_reads_a_directory(rng, tmp_path, write, extension):
    for index, name in enumerate(["data/a"] * 4 + ["data/b"] * 4 + ["more"] * 4):
        write(tmp_path / name / f"{index}.{extension}", rng, 1)
    data = sufl.data.load(tmp_path / "data", split=False, unlabeled=tmp_path / "more")
    assert (len(data.x_train), len(data.x_unlabeled)) == (8, 4)
    with pytest.raises(ValueError, match="must be outside"):
        sufl.data.load(tmp_path / "data", unlabeled=tmp_path / "data/a")
