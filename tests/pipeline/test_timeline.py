import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import sufl_jax as sufl
from sufl_jax.cli import main
from sufl_jax.inputs.preparation import replace_inputs
from sufl_jax.runtime import memory

SMALL = ["--recipe", "auto", "--filters", "8", "--set", "banks=4", "--learner", "random"]


def make_tone(frequency, seconds, rate=1000):
    rng, time = np.random.default_rng(frequency + rate), np.arange(int(seconds * rate)) / rate
    phase_noise = 0.002 * rng.normal(size=(len(time), 2)).cumsum(0) * (1000 / rate) ** 0.5
    return 0.3 * np.sin(2 * np.pi * frequency * (time[:, None] + phase_noise))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with one two-channel recording per class, and the `sufl run` report."""
    directory = tmp_path_factory.mktemp("tones")
    for name, frequency in [("low", 30), ("high", 120)]:
        (directory / "data" / name).mkdir(parents=True)
        soundfile.write(directory / "data" / name / "a.wav", make_tone(frequency, 12), 1000)
    assert (
        main(["run", str(directory / "data"), "--window", "200", *SMALL, "--out", str(directory)])
        == 0
    )
    return directory


def test_report_flags_classes_with_one_recording(directory):
    metrics = json.loads((directory / "metrics.json").read_text())
    assert (metrics["recipe"], metrics["test_accuracy"]) == ("signal", 1)
    assert metrics["from_one_recording"] == ["high", "low"]
    assert "one recording" in (directory / "report.html").read_text()


def test_memory_mapped_recording_is_streamed(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CHUNK_BYTES", 2**18)
    model = sufl.load(directory / "model.sufl")
    windowing = replace(model.extractor.inputs.recordings, hop=8000)  # few windows, for speed
    model = replace(model, extractor=replace_inputs(model.extractor, recordings=windowing))
    np.save(tmp_path / "long.npy", np.tile(make_tone(30, 10), (800, 1)))
    recording = np.load(tmp_path / "long.npy", "r")
    model.timeline(recording[:800_000])  # compiles
    tracemalloc.start()
    verdict, peak = model.timeline(recording).verdict, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert verdict == "low"
    assert peak < recording.nbytes / 4


def test_timeline_labels_windows_and_flags_faulty_sensors(directory, rng, monkeypatch):
    model = sufl.load(directory / "model.sufl")
    faulty = [
        np.zeros((400, 2)),
        rng.normal(0, 1e-7, (400, 2)),
        make_tone(30, 0.4) * [1, 0],
        np.full((400, 2), 99),
    ]
    recording = np.concatenate([make_tone(31, 1), make_tone(119, 3), *faulty])
    timeline = model.timeline(recording)
    assert (timeline.verdict, timeline.rate, timeline.starts[-1]) == (
        "high",
        1000,
        len(recording) - 200,
    )
    assert (
        timeline.labels[:9].tolist() + timeline.labels[10:39].tolist()
        == ["low"] * 9 + ["high"] * 29
    )
    assert np.mean(timeline.novelty[:39] > 1) < 0.3
    assert timeline.novelty[40::4].min() > 1
    monkeypatch.setattr(memory, "CHUNK_BYTES", 20_000)  # six windows at a time
    assert np.allclose(model.timeline(recording).probabilities, timeline.probabilities, atol=1e-6)


def test_predict_accepts_any_length_and_a_higher_sampling_rate(directory, command, tmp_path):
    model = sufl.load(directory / "model.sufl")
    assert model.predict([make_tone(30, 0.1), make_tone(120, 2), make_tone(30, 0.2)]).tolist() == [
        "low",
        "high",
        "low",
    ]
    for rate in (4000, 500):
        soundfile.write(tmp_path / f"{rate}.flac", make_tone(120, 2, rate), rate)
    assert model.predict(tmp_path / "4000.flac").tolist() == ["high"]  # "low" without resampling
    assert (
        "below the model's"
        in command("predict", directory / "model.sufl", tmp_path / "500.flac")[2]
    )

    outputs = [
        "--timeline",
        tmp_path / "t.csv",
        "--plot",
        tmp_path / "t.png",
        "--out",
        tmp_path / "v.csv",
    ]
    out = command("predict", directory / "model.sufl", directory / "data", *outputs)[1]
    assert out.startswith("accuracy 100.00%")
    assert pd.read_csv(tmp_path / "v.csv")[["label", "windows"]].to_numpy().tolist() == [
        ["high", 119],
        ["low", 119],
    ]
    assert pd.read_csv(tmp_path / "t.csv")["seconds"][:3].tolist() == [0, 0.1, 0.2]
    assert np.ptp(Image.open(tmp_path / "t.png").convert("L")) > 200
    command(
        "transform", directory / "model.sufl", tmp_path / "4000.flac", "--out", tmp_path / "f.npy"
    )
    assert np.load(tmp_path / "f.npy").shape == (19, model.svm.width)


def test_plot_does_not_overwrite_an_existing_file(directory, command, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    status, _, _ = command(
        "predict", directory / "model.sufl", directory / "data", "--plot", tmp_path / "mine.png"
    )
    assert (status, (tmp_path / "mine.png").read_text()) == (1, "mine")
