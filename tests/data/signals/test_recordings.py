import numpy as np
import pytest
import scipy.io
import soundfile

from sufl_jax.core.windowing import Windowing
from sufl_jax.data import load
from sufl_jax.data.signals.recording import Recording, read_recording, resample_recording

STEPS = np.arange(400)
VALUES = np.round(np.c_[np.sin(STEPS / 9), np.cos(STEPS / 5)] * 2**13) / 2**14


def make_csv_writer(header, separator=",", mark=".", clock=None):
    columns = VALUES if clock is None else np.c_[clock, VALUES]
    rows = [separator.join(f"{v:.8f}".replace(".", mark) for v in row) for row in columns]
    return lambda path: path.write_text(header + "\n".join(rows))


FORMATS = {
    "a.wav": (lambda path: soundfile.write(path, VALUES, 500, "PCM_24"), 500),
    "a.FLAC": (lambda path: soundfile.write(path, VALUES, 500), 500),
    "a.npy": (lambda path: np.save(path, VALUES.T), None),
    "a.mat": (
        lambda path: scipy.io.savemat(path, {"run": {"x": VALUES, "Fs": 500}, "rpm": 9}),
        500,
    ),
    "bare.csv": (make_csv_writer(""), None),
    "titled.csv": (make_csv_writer("Pump 4\n\nx;y\n", ";", ","), None),
    "seconds.csv": (make_csv_writer("Time (s),x,y\n", clock=7 + STEPS / 500), 500),
    "milliseconds.csv": (make_csv_writer("time_ms,x,y\n", clock=STEPS), 1000),
    "numbered.csv": (make_csv_writer("n,x,y\n", clock=STEPS), None),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_recording(tmp_path, name):
    write, rate = FORMATS[name]
    write(tmp_path / name)
    recording = read_recording(tmp_path / name)
    assert np.allclose(recording.values, VALUES, atol=1e-7)
    assert recording.rate == rate


def test_gaps_and_missing_rows_are_interpolated(tmp_path):
    times = [*range(20), *range(23, 40)]
    cells = {3: "", 4: "NaN", 39: "?"}
    rows = "".join(f"{t / 10},{cells.get(t, t * (-1) ** (t < 2))}\n" for t in times)
    (tmp_path / "a.csv").write_text("t,x\n" + rows)
    recording = read_recording(tmp_path / "a.csv")
    assert recording.values.ravel().tolist() == [0, -1, *range(2, 39), 38]
    assert recording.rate == 10


def test_numeric_first_row_is_classified_as_header_or_data(tmp_path):
    (tmp_path / "a.csv").write_text("0,1\n0.5,-1.5\n2.5,0.25\n")
    assert read_recording(tmp_path / "a.csv").values.tolist() == [[0.5, -1.5], [2.5, 0.25]]
    (tmp_path / "a.csv").write_text("".join(f"{t / 100:g},{np.cos(t):g}\n" for t in range(20)))
    actual = read_recording(tmp_path / "a.csv").values
    np.testing.assert_allclose(actual[:, 0], np.cos(np.arange(20)), atol=1e-5)


def test_csv_channels_are_selected_by_name(tmp_path):
    make_csv_writer("Y,x\n")(tmp_path / "a.csv")
    actual = read_recording(tmp_path / "a.csv", columns=("x", "y")).values
    assert np.allclose(actual, VALUES[:, ::-1])


def test_a_mat_file_with_several_arrays_needs_a_pattern(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"X1_FE": VALUES[:, 1], "X1_DE": VALUES[:, 0]})
    with pytest.raises(ValueError, match="contains X1_FE, X1_DE; select .* --variable"):
        read_recording(path)
    assert np.array_equal(read_recording(path, variable="*de").values, VALUES[:, :1])
    assert np.array_equal(read_recording(path, variable="X*").values, VALUES)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.wav", "RIFF", "not a readable sound file"),
        ("a.mat", "nothing", "not a readable .mat"),
        ("a.csv", "0,512\n0,013\n1,200\n", "decimal commas"),
        ("a.csv", "", "contains no rows"),
        ("a.csv", "0,1\n3,-2\n1,5\n", "a header or a time step"),
        ("a.csv", "x\n1\noops\n", "line 3"),
        ("a.csv", "t,x\n" + "".join(f"{t % 50},{t % 3}\n" for t in range(100)), "decreases"),
    ],
)
def test_invalid_recording_raises(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_recording(tmp_path / name)


def test_rate_mismatch_is_resampled_or_raises():
    def make_tone(rate):
        return 5 + np.sin(2 * np.pi * 50 * np.arange(7 * rate) / rate)[:, None]

    actual = resample_recording(Recording(make_tone(44_100), 44_100), 8000, "a")
    assert np.allclose(actual[100:-100], make_tone(8000)[100:-100], atol=1e-4)
    for source_rate, rate, cause in [
        (4000, 8000, "below the model's"),
        (None, 8000, "--rate"),
        (4000, None, "--rate"),
    ]:
        with pytest.raises(ValueError, match=cause):
            resample_recording(Recording(make_tone(10), source_rate), rate, "a")


def write_ramps(directory, counts, length=20_000):
    """Write recordings whose values encode the recording index and the time step."""
    for number, name in enumerate(np.repeat(list(counts), list(counts.values()))):
        (directory / name).mkdir(exist_ok=True)
        np.save(directory / name / f"{number}.npy", 1e6 * number + np.arange(length))


@pytest.mark.parametrize("seed", range(4))
def test_splits_separate_recordings_and_segment_a_single_one(tmp_path, seed):
    write_ramps(tmp_path, {"a": 3, "b": 2, "c": 1})
    data = load(tmp_path, split=False, window=200 + 77 * seed, hop=50)
    for split in [data.hold_out(seed), *data.folds(2 + seed, seed)]:
        train, test = (np.unique(x) for x in (split.x_train, split.x_test))
        assert set(train // 1e6) & set(test // 1e6) <= {5}
        window = data.x_train.shape[1]
        assert np.array_equal(*np.searchsorted(train, [test - window, test + window + 0.5]))
    assert set(data.hold_out(seed).y_test) == {"a", "b", "c"}


@pytest.mark.filterwarnings("ignore:ignoring 1 CSV")
def test_clips_give_one_window_each(tmp_path, rng):
    for number in range(8):
        (directory := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        soundfile.write(directory / f"{number}.wav", rng.normal(0, 0.1, 300 + 100 * number), 8000)
    (tmp_path / "a" / "notes.csv").write_text("who,when\nAnn,noon\n")
    data = load(tmp_path, split=False)
    assert (data.x_train.shape, data.recordings.padded, data.recordings.rate) == (
        (8, 1000, 1),
        True,
        8000,
    )
    assert np.ptp(data.x_train[0, 299:]) == 0
    np.save(tmp_path / "b" / "other.npy", rng.normal(size=500))
    with pytest.raises(ValueError, match="other.npy has no sampling rate"):
        load(tmp_path)


def test_classes_in_different_formats_are_all_read(tmp_path):
    for name in ("a/1.npy", "b/1.csv"):
        (path := tmp_path / name).parent.mkdir()
        FORMATS["a.npy" if "npy" in name else "bare.csv"][0](path)
    assert load(tmp_path, split=False).y_train.tolist() == ["a", "b"]


@pytest.mark.filterwarnings("ignore:.* is a time column")
def test_long_table_is_segmented_at_label_changes(tmp_path):
    states = np.repeat(["on", "off", "", "on", "off"], 40)
    rows = "".join(f"{n / 4};{n % 7};{state}\n" for n, state in enumerate(states))
    (tmp_path / "t.csv").write_text("time;x;state\n" + rows)
    data = load(tmp_path / "t.csv", label="state", window=20, hop=20, split=False)
    assert data.y_train.tolist() == ["on", "on", "off", "off"] * 2
    assert np.array_equal(data.x_train[4, :, 0], np.arange(120, 140) % 7)
    assert (len(set(data.train_groups)), len(data.x_unlabeled), data.recordings.rate) == (4, 2, 4)
    with pytest.raises(ValueError, match="shorter than --window 50"):
        load(tmp_path / "t.csv", label="state", window=50)


ARCHIVES = {
    "tsv": "a\t1\tNaN\t3\t4\t5\t6\t7\t9\nb\t2\t2\t0\tNaN\tNaN\tNaN\tNaN\tNaN\n",
    "ts": "# note\n@problemName X\n@classLabel true a b\n@data\n1,?,3,4,5,6,7,9:a\n2,2,0:b\n",
}


@pytest.mark.parametrize("extension", ARCHIVES)
def test_ucr_files_are_read(tmp_path, extension):
    for split in ("TRAIN", "TEST"):
        (tmp_path / f"X_{split}.{extension}").write_text(ARCHIVES[extension])
    for source in (tmp_path, tmp_path / f"X_TRAIN.{extension}"):
        data = load(source)
        assert data.x_test[..., 0].tolist() == [[1, 2, 3, 4, 5, 6, 7, 9], [2, 2, 0, 0, 0, 0, 0, 0]]
        assert data.y_train.tolist() == ["a", "b"]


def test_tsv_with_header_and_ucr_name_is_a_table(tmp_path):
    (path := tmp_path / "my_train.tsv").write_text("x\ty\n1.5\ta\n2.5\tb\n")
    assert load(path, label="y", split=False).columns == ("x",)


@pytest.mark.filterwarnings("error")
def test_long_clip_gives_its_highest_variance_window():
    values = np.zeros((100, 1), np.float32)
    values[60:70, 0] = (-1) ** np.arange(10)
    assert Windowing(hop=5, clip=200).compute_starts(values, window=10).tolist() == [60]
