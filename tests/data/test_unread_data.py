"""No class or sample of a directory is dropped silently, and outputs are never read as data."""

import formats
import pytest

from sufl_jax.data import load
from sufl_jax.data.files import check_no_unread_data, list_files
from sufl_jax.data.samples import read_samples
from sufl_jax.runtime.outputs import REPORTS, record_output


def write_files(directory, names):
    for name in names:
        formats.write_file(directory / name, name.encode())


@pytest.mark.parametrize(
    "names",
    [
        ["c/0.txt"],
        ["c/0.dcm", "c/README.md"],
        ["c/patient/IM0001"],
        ["c/x.json"],
        ["a/scan.DCM"],
        ["a/clip.mp4"],
        ["a/voice.wav"],
        ["a/volume.nii.gz"],
        ["a/IM1", "a/IM2", "a/IM3"],
    ],
)
def test_unreadable_class_or_sample_raises(tmp_path, names):
    formats.write_images(tmp_path, ["a", "b"])
    write_files(tmp_path, names)
    expected = rf"{names[0][0]}(.patient)?: \d file.*{names[0].rpartition('/')[2]}"
    with pytest.raises(ValueError, match=expected):
        load(tmp_path)
    with pytest.raises(ValueError, match=expected):
        read_samples(str(tmp_path), shape=(4, 4, 1))


def test_documentation_and_metadata_are_ignored(tmp_path):
    samples = [f"train/{name}/{name}.{index}.jpg" for name in "ab" for index in range(4)]
    write_files(tmp_path, samples)
    write_files(tmp_path, ["LICENSE.txt", "labels.mat", "demo.mp4", "train/targets.npy"])
    write_files(tmp_path, ["train/a/Thumbs.db", "train/a/notes.txt", "train/a/README"])
    write_files(tmp_path, ["Annotations/a/0.xml", "train/labels/0.txt", "tools/convert.py"])
    for suffix in (".txt", ".MOV", ".jpg.json", ".jpg.aux.xml", "_boxes.json"):
        write_files(tmp_path, [name.replace(".jpg", suffix) for name in samples])
    files = list_files(tmp_path, [".jpg"])
    check_no_unread_data(tmp_path, files)
    assert files == [tmp_path / name for name in samples]


def test_outputs_are_not_listed(tmp_path):
    write_files(tmp_path, ["a/loss.png", "a/1.csv", "a/result.csv", "timelines/plot.png"])
    write_files(tmp_path, [f"report/{name}" for names in REPORTS.values() for name in names])
    write_files(tmp_path, [f"report/cells/cell-{'0' * 32}.json", f"c/features-{'a' * 32}.npy"])
    for path in (tmp_path / "a/result.csv", tmp_path / "timelines/plot.png"):
        record_output(path, path.parent)
    assert list_files(tmp_path) == [tmp_path / "a/1.csv", tmp_path / "a/loss.png"]
