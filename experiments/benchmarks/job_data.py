"""Write the inputs of the benchmark `small_jobs`."""

from pathlib import Path

import numpy as np
import scipy.ndimage
import soundfile
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_breast_cancer

import sufl_jax as sufl

FIRST_CODE_POINT = 0x6C60  # the next hundred ideographs share a radical, so they are confusable


def write_table(path):
    """Write scikit-learn's breast cancer table, of 569 rows and 30 columns, as a CSV file."""
    load_breast_cancer(as_frame=True).frame.rename(columns={"target": "label"}).to_csv(
        path, index=False
    )
    return path


def write_recordings(directory, count=40, rate=8000):
    """Write `count` WAV files of about half a second: noisy chirps of four classes."""
    rng = np.random.default_rng(0)
    for index in range(count):
        time = np.arange(int(rate * rng.uniform(0.4, 0.6))) / rate
        frequency = rng.uniform(300, 500) + (index % 4 - 1.5) * 400 * time
        values = 0.2 * np.sin(2 * np.pi * frequency * time) + rng.normal(0, 0.1, len(time))
        (class_directory := Path(directory, f"slope{index % 4}")).mkdir(parents=True, exist_ok=True)
        soundfile.write(class_directory / f"{index}.wav", values, rate)
    return directory


def write_subset(path, name, data_dir, train_count=4000, test_count=1000):
    """Write the first training images of the built-in dataset `name`, split in two."""
    data = sufl.data.load(name, data_dir)
    return _write_splits(path, data.x_train, data.y_train, train_count, test_count)


def write_glyphs(path, font_paths, class_count=100, train_count=4000, test_count=1000):
    """Write 64×64 ideographs of the CJK fonts at `font_paths`, elastically distorted."""
    rng, fonts = np.random.default_rng(0), [ImageFont.truetype(each, 46) for each in font_paths]
    labels = np.arange(train_count + test_count) % class_count
    images = [_draw_glyph(rng, fonts[rng.integers(len(fonts))], label) for label in labels]
    return _write_splits(path, np.stack(images), labels, train_count, test_count)


def _draw_glyph(rng, font, label):
    canvas = Image.new("L", (64, 64), 255)
    ImageDraw.Draw(canvas).text((32, 32), chr(FIRST_CODE_POINT + label), 0, font, "mm")
    elastic = scipy.ndimage.gaussian_filter(rng.normal(0, 36, (2, 64, 64)), (0, 4, 4))
    matrix = np.eye(2) + rng.normal(0, 0.12, (2, 2))
    grid = np.einsum("ij,jhw->ihw", matrix, np.indices((64, 64)) - 32) + 32 + elastic
    return scipy.ndimage.map_coordinates(np.asarray(canvas), grid, order=1, cval=255)


def _write_splits(path, images, labels, train_count, test_count):
    train, test = slice(train_count), slice(train_count, train_count + test_count)
    np.savez(
        path, x_train=images[train], y_train=labels[train], x_test=images[test], y_test=labels[test]
    )
    return path
