import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import sufl_jax as sufl
from sufl_jax.data.images.decoding import decode_image, read_image_shape
from sufl_jax.data.samples import read_samples, read_training_images


@pytest.mark.parametrize("shape", [(5, 7, 3), (1, 4), (6, 1), (200, 200, 3)])
@pytest.mark.parametrize("options", [{}, {"dpi": (72, 72)}, {"icc_profile": b"none"}])
def test_png_round_trip(shape, options, rng, tmp_path):
    pixels = rng.integers(256, size=shape, dtype="u1")
    Image.fromarray(pixels).save(path := tmp_path / "a.png", **options)
    assert np.array_equal(decode_image(path), np.atleast_3d(pixels))
    assert read_image_shape(path) == np.atleast_3d(pixels).shape


def test_corrupt_small_png_error_names_the_file(rng, tmp_path):
    Image.fromarray(rng.integers(256, size=(9, 9), dtype="u1")).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    for corrupt in (content[:60], content[:50] + bytes(20) + content[70:]):
        path.write_bytes(corrupt)
        with pytest.raises(ValueError, match="a.png is not a readable"):
            decode_image(path)


@pytest.mark.parametrize(("color_directory", "channels"), [("test/b", 1), ("train/b", 3)])
def test_gray_images_saved_as_rgb_load_with_one_channel(color_directory, channels, rng, tmp_path):
    gray = rng.integers(256, size=(6, 6), dtype="u1")
    for name in ("train/a", "train/b", "test/a", "test/b"):
        (tmp_path / name).mkdir(parents=True)
        pixels = np.dstack([gray, gray, gray ^ np.uint8(name == color_directory)])
        Image.fromarray(pixels).save(tmp_path / name / "0.png")
    data, paths = sufl.data.load(tmp_path), sorted(tmp_path.glob("train/*/*"))
    assert data.x_train.shape == data.x_test.shape == (2, 6, 6, channels)
    assert np.array_equal(data.x_train[0, ..., 0], gray)
    assert np.array_equal(read_samples(tmp_path).x, data.x_train)
    assert np.array_equal(read_training_images(paths, None, False, None)[0], data.x_train)


def test_digits_match_scikit_learn():
    data, digits = sufl.data.load("digits", split=False), load_digits()
    assert np.array_equal(data.x_train[..., 0], digits.images)
    assert np.array_equal(data.y_train, digits.target)
