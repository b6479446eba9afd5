import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.io
import soundfile

import sufl_jax as sufl
from sufl_jax.core.windowing import Windowing
from sufl_jax.data import load
from sufl_jax.data.signals.recording import Recording, read_recording, resample_recording
from sufl_jax.inputs.preparation import build_dataset
from sufl_jax.inputs.recordings import read_model_recording
from sufl_jax.inputs.spec import InputSpec

pytestmark = pytest.mark.filterwarnings("ignore:.* is a time column")
STEPS = np.arange(400)
NOISE = np.random.default_rng(0).normal(0, 0.1, 400)
DATES = pd.date_range("2024-03-01 23:59:56.3", periods=400, freq="20ms")
INPUTS = InputSpec((50, 1), 0.0, 1.0, recordings=Windowing(25, rate=50, has_parsed_rate=True))


def write_csv(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def write_clips(directory, count=8, extension="wav", rate=8000):
    for number in range(count):
        (path := directory / "ab"[number % 2] / f"{number}.{extension}").parent.mkdir(exist_ok=True)
        soundfile.write(path, np.roll(NOISE, number), rate)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("Time (msec)", 20 * STEPS),
        ("Time (mS)", 20 * STEPS),
        ("Time (hours)", STEPS / 50 / 3600),
        ("time [μs]", 20_000 * STEPS),
        ("time [µs]", 20_000 * STEPS),
        ("timestamps", 1_700_000_000_000 + 20 * STEPS),
        ("time", 1_700_000_000 * 10**9 + 20_000_000 * STEPS),
        ("time", 1_700_000_000 + (STEPS + 13) // 50),
        ("when", DATES.strftime("%Y-%m-%dT%H:%M:%S.%fZ")),
        ("", DATES),
        ("when", DATES.strftime("%H:%M:%S.%f")),
        ("when", DATES.strftime("%Y-%m-%d %H:%M:%S")),
    ],
)
def test_time_column_spellings_give_50_hz(tmp_path, name, times):
    recording = read_recording(write_csv(tmp_path / "a.csv", **{name: times, "x": NOISE}))
    assert recording.rate == 50
    np.testing.assert_allclose(recording.values, NOISE[:, None], atol=1e-12)


@pytest.mark.parametrize("name", ["time", "Time (ticks)"])
def test_ambiguous_unit_raises_without_explicit_rate(tmp_path, name):
    for label in "ab":
        path = write_csv(tmp_path / label / "1.csv", **{name: 20 * STEPS, "x": NOISE})
    with pytest.raises(ValueError, match=f"{re.escape(name)}' is ambiguous; pass --rate"):
        load(tmp_path, split=False)
    data = load(tmp_path, split=False, rate=50)
    assert (data.recordings.rate, data.x_train.shape) == (50, (2, 400, 1))
    assert len(read_model_recording(INPUTS, path, path)) == 400


def test_explicit_rate_overrides_a_wrong_unit(tmp_path):
    recording = read_recording(write_csv(tmp_path / "a.csv", time_s=20 * STEPS, x=NOISE))
    assert len(resample_recording(recording, 50, "a", requested_rate=50)) == 400


def test_model_that_read_milliseconds_as_seconds_still_reads_its_files(tmp_path):
    path = write_csv(tmp_path / "a.csv", time_msec=20 * STEPS, x=NOISE)
    inputs = replace(INPUTS, recordings=Windowing(25, rate=0.05))
    assert len(read_model_recording(inputs, path, path)) == 400


def test_slightly_lower_rate_is_resampled():
    assert len(resample_recording(Recording(NOISE[:, None], 49.5), 50, "a")) == 404


def test_mat_rate_candidates(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"b": {"gs": NOISE, "sr": 48_828, "rate": 25}})
    assert read_recording(path).rate == 48_828
    scipy.io.savemat(path, {"x": NOISE, "freq": 50})
    with pytest.raises(ValueError, match="freq = 50 is ambiguous"):
        resample_recording(read_recording(path), None, path)


def test_mat_struct_array_beside_a_time_vector(tmp_path):
    runs = np.array([(NOISE,), (-NOISE,)], [("x", object)])
    scipy.io.savemat(path := tmp_path / "a.mat", {"run": runs, "t": STEPS / 50})
    with pytest.raises(ValueError, match=r"--variable 'run\(1\).x'"):
        read_recording(path)
    recording = read_recording(path, variable="run(2).x")
    assert (recording.rate, recording.values[:, 0].tolist()) == (50, (-NOISE).tolist())


def test_mat_table_raises(tmp_path, monkeypatch):
    fields = [(name, object) for name in ("_TypeSystem", "_Class", "_ObjectMetadata")]
    content = {  # as loadmat returns it; savemat cannot write objects
        "data": scipy.io.matlab.MatlabOpaque(np.array([("MCOS", "table", None)], fields)),
        "__function_workspace__": np.ones(900, np.uint8),
    }
    monkeypatch.setattr(scipy.io, "loadmat", lambda *_, **__: content)
    (path := tmp_path / "a.mat").touch()
    with pytest.raises(ValueError, match="data is a MATLAB table"):
        read_recording(path)


def test_suggested_variable_pattern_matches_every_file(tmp_path):
    scipy.io.savemat(first := tmp_path / "a.mat", {"X1_DE_time": NOISE, "X2_DE_time": NOISE[:99]})
    scipy.io.savemat(second := tmp_path / "b.mat", {"X3_DE_time": NOISE})
    with pytest.raises(ValueError, match="as in --variable") as error:
        read_recording(first, variable="*DE_time")
    pattern = str(error.value).split("'")[-2]
    assert [len(read_recording(p, variable=pattern).values) for p in (first, second)] == [400, 400]


def test_low_rate_file_raises_without_explicit_rate(tmp_path):
    write_clips(tmp_path, rate=44_100)
    soundfile.write(tmp_path / "a" / "phone.wav", NOISE[:72], 8000)
    with pytest.raises(ValueError, match="phone.wav: sampling rate 8000 Hz .* --rate"):
        load(tmp_path)
    for rate, length in [(44_100, 400), (8000, 73)]:
        data = load(tmp_path, split=False, rate=rate)
        assert (data.recordings.rate, data.x_train.shape) == (rate, (9, length, 1))


def test_other_sound_formats_are_read_and_an_unreadable_class_is_an_error(tmp_path):
    for extension in ("wav", "mp3", "ogg", "aiff"):
        write_clips(tmp_path, 2, extension)
    assert len(load(tmp_path, split=False).x_train) == 8
    write_csv(tmp_path / "c" / "1.txt", x=NOISE)
    with pytest.raises(ValueError, match="1.txt cannot be read"):
        load(tmp_path)


def test_streamed_and_corrupt_sound_headers(tmp_path):
    for path in (flac := tmp_path / "a.flac", wav := tmp_path / "a.wav"):
        soundfile.write(path, NOISE, 8000)
    flac.write_bytes((content := flac.read_bytes())[:22] + bytes(4) + content[26:])
    wav.write_bytes((content := wav.read_bytes())[:40] + b"\xff" * 4 + content[44:])
    for path in (flac, wav):
        np.testing.assert_allclose(read_recording(path).values[:, 0], NOISE, atol=1e-4)
    for corrupt, message in [
        (content[:40] + bytes(4) + content[44:], "declares 0 frames"),
        (content[: len(content) // 8], "truncated"),
    ]:
        wav.write_bytes(corrupt)
        with pytest.raises(ValueError, match=message):
            read_recording(wav)


def test_stereo_and_long_files_among_mono_clips(tmp_path):
    write_clips(tmp_path)
    soundfile.write(stereo := tmp_path / "a" / "stereo.wav", np.c_[NOISE, 0 * NOISE], 8000)
    soundfile.write(tmp_path / "b" / "long.wav", np.tile(NOISE, 100), 8000)
    with pytest.warns(UserWarning, match="downmixing|long.wav has .* times the median clip length"):
        data = load(tmp_path, split=False)
    assert data.x_train.shape == (10, 400, 1)
    inputs = replace(INPUTS, recordings=data.recordings)
    for values in (data.x_train[4], read_model_recording(inputs, stereo, stereo)):
        np.testing.assert_allclose(values[:, 0], NOISE / 2, atol=1e-4)


@pytest.mark.parametrize("other", [{}, {"y": NOISE}])
def test_mostly_empty_channel_is_an_error(tmp_path, other):
    path = write_csv(tmp_path / "a.csv", x=np.where(STEPS % 12, np.nan, NOISE), **other)
    with pytest.raises(ValueError, match="channel 'x' has 34 values"):
        read_recording(path)


def test_one_row_csv_is_one_channel(tmp_path):
    np.savetxt(path := tmp_path / "a.csv", NOISE[None], delimiter=",")
    np.testing.assert_allclose(read_recording(path).values, NOISE[:, None])


def test_long_csv_of_mostly_short_runs_is_an_error(tmp_path):
    labels = np.repeat(list("ab" * 8), [60, 60] + [20] * 14)
    path = write_csv(tmp_path / "a.csv", x=NOISE, y=labels)
    with pytest.raises(ValueError, match="280 of 400 labeled rows .* 20 rows"):
        load(path, label="y", window=50)


def test_ignored_columns_are_saved(tmp_path):
    for label in "ab":
        path = write_csv(tmp_path / label / "1.csv", time=STEPS % 90, note="1b", x=NOISE)
    data = load(tmp_path, split=False, ignore=["time", "note"])
    inputs = replace(INPUTS, recordings=data.recordings)
    for source in (path, write_csv(tmp_path / "bare.csv", x=NOISE)):
        np.testing.assert_allclose(read_model_recording(inputs, source, source), data.x_train[0])


def test_lists_of_unequal_series_and_of_paths(tmp_path):
    series = [np.tile(NOISE, 3), np.tile(NOISE, 2)]
    data, indices = build_dataset(series, ["a", "b"])
    assert data.y_train.tolist() == np.array(["a", "b"])[indices].tolist()
    assert len(indices) > len(set(data.train_groups)) == 2
    write_clips(tmp_path)
    data, indices = build_dataset(sorted(tmp_path.glob("*/*.wav")), None)
    assert (data.recordings.rate, data.y_train, indices.tolist()) == (8000, None, [*range(8)])


def test_signal_model_reads_data_frames_by_name_and_time_column(key, rng):
    def make_frame(label, rate=50):
        values = rng.normal(0, 0.05, (rate, 2)) + np.sin(np.arange(rate) * 20 / rate)[:, None] * [
            label,
            1 - label,
        ]
        return pd.DataFrame(values, columns=["x", "y"]).assign(time=np.arange(rate) / rate)

    labels = [0, 1] * 8
    model = sufl.fit_model(key, [*map(make_frame, labels)], labels, learner="random", num_filters=8)
    frames = [make_frame(0)[["y", "time", "x"]], make_frame(1, 200)[["y", "x", "time"]]]
    assert model.predict(frames).tolist() == [0, 1]
    assert model.predict(frames[1]).tolist() == [1]
    assert model.timeline(frames[0]).verdict == 0
    with pytest.raises(ValueError, match="one column named 'x'"):
        model.predict(frames[0].drop(columns="x"))
