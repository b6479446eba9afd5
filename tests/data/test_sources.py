import formats
import pytest

from sufl_jax.data.sources import detect_format


@pytest.mark.parametrize(
    ("file", "source", "options", "expected"),
    [
        ("a.csv", "builtin:CIFAR-10", {}, "cifar10"),
        ("a.csv", "tfds:mnist", {}, "tfds"),
        ("a.CSV", "a.CSV", {}, "table"),
        ("a.csv", "a.csv", {"has_window": True}, "long_table"),
        ("a.npz", "a.npz", {}, "npz"),
        ("a.npy", "a.npy", {}, "npy"),
        ("a.png", "a.png", {}, "image"),
        ("d/a/1.png", "d", {}, "images"),
        ("d/a/1.wav", "d", {}, "recordings"),
        ("d/a/1.wav", "d", {"signals": False}, "images"),
        ("d/X_TRAIN.ts", "d", {}, "ucr"),
        ("d/a/1.gnt", "d", {}, "casia"),
    ],
)
def test_detect_format(tmp_path, file, source, options, expected):
    formats.write_file(tmp_path / file, b"")
    assert detect_format(source, tmp_path, **options)[0] == expected
