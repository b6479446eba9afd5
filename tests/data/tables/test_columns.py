import numpy as np
import pandas as pd
import pytest
import scipy.io

import sufl_jax as sufl
from sufl_jax.data import load
from sufl_jax.data.tables.columns import classify_column
from sufl_jax.inputs.preparation import build_dataset

RNG = np.random.default_rng(0)
ROWS = np.arange(200)
JITTERED_TIMES = np.cumsum(RNG.uniform(14, 26, 200))
IRREGULAR = np.cumsum(RNG.exponential(30, 200))
SORTED = np.sort(RNG.normal(400, 50, 200))
NOISE = RNG.normal(size=(200, 2))
DATES = pd.date_range("2024-03-01", periods=200, freq="20ms")


@pytest.mark.parametrize(
    ("names", "values", "is_series", "expected"),
    [
        (["millis", "seconds_elapsed", "0", "Time (s)"], JITTERED_TIMES, False, "time"),
        (["millis", "seconds_elapsed", "0", "SampleTimeFine"], JITTERED_TIMES, True, "time"),
        (["timestamp", "Time", "elapsed_ms"], IRREGULAR, False, "time"),
        (["0", "logged"], 1.7e12 + IRREGULAR, False, "time"),
        (["timestamp", "createdAt"], RNG.permutation(IRREGULAR), False, "time"),
        (["when"], DATES.to_numpy(), False, "time"),
        (["when"], 45_366 + ROWS / 24, False, "time"),
        (["0"], ROWS // 25, True, "time"),
        (["subject", "patient_id", "machineID"], ROWS // 20, False, "identifier"),
        (["subject", "store_id"], ROWS * 7 % 30, False, "identifier"),
        (["subject"], np.full(200, 3), True, "identifier"),
        (["weight", "reaction_time", "duration", "hours", "T", "0"], SORTED, False, "feature"),
        (["time", "seconds", "0"], RNG.permutation(SORTED), False, "feature"),
        (["rooms", "0", "NO"], ROWS // 40, False, "feature"),
        (["color_id", "patient"], ROWS % 2, False, "feature"),
        (["temperature", "0", "X097_DE_time"], ROWS / 10 + NOISE[:, 0], True, "feature"),
        (["T", "temperature"], np.round(SORTED / 30), True, "feature"),
    ],
)
def test_column_roles(names, values, is_series, expected):
    roles = {name: classify_column(name, values, is_series) for name in names}
    assert roles == dict.fromkeys(names, expected)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("timestamp", IRREGULAR, "is a time column"),
        ("when", DATES, "is a time column"),
        ("when", DATES.tz_localize("Europe/Berlin"), "is a time column"),
        ("when", DATES.strftime("%d %b %Y %H:%M:%S"), "is a time column"),
        ("subject", ROWS // 20, "is an identifier .--groups"),
    ],
)
def test_csv_and_data_frame_drop_the_same_columns(tmp_path, name, values, message):
    frame, labels = pd.DataFrame({name: values, "a": NOISE[:, 0]}), ROWS // 100
    frame.assign(y=labels).to_csv(path := tmp_path / "t.csv", index=False)
    results = []
    for read in (
        lambda **options: load(path, label="y", split=False, **options),
        lambda **options: build_dataset(frame, labels, **options)[0],
    ):
        with pytest.warns(UserWarning, match=f"'{name}' {message}.*--keep {name}"):
            assert read().columns == ("a",)
        results.append(read(keep=[name]).x_train)
    assert results[0].shape == (200, 2)
    np.testing.assert_allclose(*results)


def test_command_predicts_with_a_kept_column(tmp_path, command):
    frame = pd.DataFrame({"when": DATES, "n": ROWS, "a": NOISE[:, 0], "y": ROWS // 100})
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    options = ["--label", "y", "--keep", "when", "--keep", "n", "--recipe", "raw"]
    model_path = tmp_path / "m.sufl"
    assert command("fit", path, *options, "--out", model_path)[0] == 0
    model = sufl.load(model_path)
    assert model.columns == ("when", "n", "a")
    assert np.array_equal(model.predict(path), model.predict(frame))


@pytest.mark.parametrize("file_format", ["npy", "mat", "vectors.mat", "csv"])
def test_time_column_is_dropped_in_every_format(tmp_path, file_format):
    for number in range(6):
        values = np.c_[5000 * number + JITTERED_TIMES, NOISE + number]
        (path := tmp_path / "ab"[number // 3] / f"{number}.{file_format}").parent.mkdir(
            exist_ok=True
        )
        if file_format == "npy":
            np.save(path, values)
        elif file_format == "csv":
            np.savetxt(path, values, "%.9f", ",")
        else:
            vectors = dict(zip(["millis", "x", "y"], values.T, strict=True))
            scipy.io.savemat(path, {"data": values} if file_format == "mat" else vectors)
    options = {"variable": "*"} if file_format == "vectors.mat" else {}
    with pytest.warns(UserWarning, match="is a time column"):
        data = load(tmp_path, split=False, **options)
    np.testing.assert_allclose(data.x_train[0], NOISE, atol=1e-8)
    keep = [{"csv": "1", "vectors.mat": "millis"}.get(file_format, "0")]
    assert load(tmp_path, split=False, keep=keep, **options).x_train.shape == (6, 200, 3)


def test_array_time_column_is_dropped_at_fit_and_at_prediction(key):
    x, labels = np.c_[NOISE, JITTERED_TIMES], ROWS // 100
    with pytest.warns(UserWarning, match=r"column 2 is a time column.*keep=\[2\]"):
        model = sufl.fit_model(key, x, labels, recipe="raw")
    assert np.array_equal(model.predict(x), model.predict(NOISE))
    assert np.mean(model.predict(x) == labels) < 0.7
    assert build_dataset(x, labels, keep=[2])[0].x_train.shape == (200, 3)
    assert build_dataset(x, labels, kind="signal")[0].x_train.shape == (200, 3)


def test_time_channel_must_be_linear_in_most_series():
    x = np.stack([np.c_[JITTERED_TIMES + 5000 * number, NOISE] for number in range(4)])
    with pytest.warns(UserWarning, match="column 0 is a time column"):
        data, _ = build_dataset(x, None, unlabeled=x)
    assert (data.ignored_columns, data.x_unlabeled.shape) == ((0,), (4, 200, 2))
    x[2:, :, 0] = NOISE[:, 0]
    assert build_dataset(x, None)[0].ignored_columns == ()
