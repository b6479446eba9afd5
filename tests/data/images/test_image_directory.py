import numpy as np
import pytest
from PIL import Image

from sufl_jax.data import load


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(path, **options)


@pytest.mark.parametrize("seed", range(3))
def test_round_trip_and_truncation(tmp_path, seed):
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (4, *rng.integers(8, 100, 2), 3), np.uint8)
    names = ["Train/a/1.png", "Train/b/deeper/1.png", "TEST/b/1.png", "unlabeled/1.png"]
    for name, image in zip(names, images, strict=True):
        save_image(tmp_path / name, image)
    data = load(tmp_path)
    assert all(
        map(
            np.array_equal,
            data[:5],
            [images[:2], ["a", "b"], images[2:3], ["b"], images[3:]],
            strict=True,
        )
    )
    path = tmp_path / names[2]
    content = path.read_bytes()
    for length in rng.integers(len(content) - 30, size=10):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"TEST.b.1\.png"):
            load(tmp_path)


def test_image_loads_equally_from_every_format(tmp_path):
    upright = np.full((32, 64), 255, np.uint8)
    upright[8:16, 8:40] = 0
    directory, exif = tmp_path / "猫", Image.Exif()
    exif[0x0112] = 6
    save_image(directory / "plain.png", upright)
    save_image(directory / "photo.JPG", np.rot90(upright), exif=exif, quality=100)
    save_image(directory / "palette.gif", Image.fromarray(upright).convert("P"))
    save_image(directory / "deep.png", upright * np.uint16(257))
    save_image(directory / "deep.tiff", upright * np.uint16(257))
    save_image(directory / "clear.png", np.dstack([0 * upright] * 3 + [255 - upright]))
    save_image(directory / "large.bmp", upright.repeat(4, 0).repeat(4, 1))
    for name in (".DS_Store", "Thumbs.db", "._plain.png", "notes.txt"):
        (directory / name).write_bytes(b"not an image")
    data = load(tmp_path, split=False)
    assert data.y_train.tolist() == ["猫"] * 7
    expected = np.pad(upright, [(16, 16), (0, 0)], constant_values=255)[..., None]
    assert np.abs(1.0 * data.x_train - expected).mean((1, 2, 3)).max() < 2


def test_large_gray_image_is_downscaled_with_one_channel(tmp_path):
    save_image(tmp_path / "a" / "1.png", np.zeros((300, 600), np.uint8))
    assert load(tmp_path, split=False).x_train.shape == (1, 32, 64, 1)
    assert load(tmp_path, split=False, image_size=20).x_train.shape == (1, 10, 20, 1)


def test_test_class_missing_from_training_raises(tmp_path):
    for name in ("train/cat/1.png", "test/Cat/1.png"):
        save_image(tmp_path / name, np.zeros((8, 8), np.uint8))
    with pytest.raises(ValueError, match="class Cat"):
        load(tmp_path)


def test_directory_without_classes_raises(tmp_path):
    save_image(tmp_path / "loose.png", np.zeros((8, 8), np.uint8))
    with pytest.raises(ValueError, match="no class directories"):
        load(tmp_path)
