import jax
import numpy as np
import pytest

import sufl_jax as sufl
from sufl_jax.inputs import training_rows
from sufl_jax.inputs.training_rows import Copies, TrainingRows, augment_samples
from sufl_jax.preprocessing.augmentation import crop, shift

KEYS = jax.random.split(jax.random.key(0), 200)


def test_shifts_are_the_windows_of_a_reflected_sample(rng):
    image = rng.random((8, 16, 2)).astype("f")
    padded = np.pad(image, [(1, 1), (2, 2), (0, 0)], mode="reflect")
    windows = {padded[i : i + 8, j : j + 16].tobytes() for i in range(3) for j in range(5)}
    assert {
        array.tobytes() for array in np.array(jax.vmap(shift, (0, None))(KEYS, image))
    } == windows


def test_crop_reduces_the_slope_of_a_ramp():
    crops = np.array(jax.vmap(crop, (0, None))(KEYS, np.arange(50, dtype="f")[:, None]))[..., 0]
    slopes = np.diff(crops[:, 3:-3])
    assert np.ptp(slopes, axis=1).max() < 1e-3
    assert (slopes.min(), slopes.max()) == pytest.approx((0.8, 1), abs=0.01)
    assert (crops[:, 0].max(), crops[:, -1].min()) == pytest.approx((9, 40), abs=1.5)


@pytest.mark.parametrize(("dtype", "level"), [(np.uint8, 0), (np.float64, 1e9)])
def test_memory_mapped_copies_preserve_groups_and_total_weight(key, rng, dtype, level, monkeypatch):
    x = (rng.integers(256, size=(6, 8, 8, 1)) + level).astype(dtype)
    raw = sufl.fit_extractor(key, x, recipe="raw")
    monkeypatch.setattr(training_rows.memory, "has_memory_capacity", lambda _: False)
    monkeypatch.setattr(training_rows.memory, "CHUNK_BYTES", 4 * x[0].nbytes)
    flips = Copies(sufl.bind(lambda key, image: image[::-1]), 2)
    originals = TrainingRows(x, np.arange(6) % 2, None, np.arange(6))
    rows = augment_samples(key, originals, flips, raw.patch_size)
    assert isinstance(rows.samples, np.memmap)
    assert np.array_equal(rows.samples, np.concatenate([x, x[:, ::-1], x[:, ::-1]]))
    assert np.array_equal(rows.targets, rows.groups % 2)
    assert np.allclose(np.bincount(rows.groups, rows.sample_weight), np.arange(6))


def test_shift_augmentation_improves_accuracy_on_shifted_images(key, digits):
    x, test = (np.pad(array, [(0, 0), (1, 1), (1, 1), (0, 0)]) for array in digits[:3:2])
    data = sufl.Dataset(x, digits.y_train, np.roll(test, 1, axis=2), digits.y_test)
    variants = {"plain": {}, "shifted": {"copies": 4}}
    table = sufl.ablate(data, variants, seeds=1, on_test=True, recipe="raw", classifier="ridge")
    assert table.accuracy("shifted").mean > table.accuracy("plain").mean + 0.15
    model = sufl.fit_model(key, x, data.y_train, recipe="raw", classifier="ridge", copies=4)
    assert np.mean(model.predict(data.x_test) == data.y_test) > table.accuracy("plain").mean + 0.15


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 3), {"copies": 1}, "samples are table rows"),
        ((4, 8, 8), {"copies": -1}, "copies must"),
        ((4, 8, 8), {"augmentation": "blur"}, "shift, crop"),
        ((4, 8, 8), {"augmentation": "crop", "augmentation.share": 1.5}, "between 0 and 1"),
        ((4, 8, 8), {"augmentation": lambda key, image: image[1:]}, "preserve the shape"),
        ((4, 8, 8), {"augmentation": lambda key, image: image / 0}, "augmented samples"),
    ],
)
def test_invalid_options_raise(key, rng, shape, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_model(key, rng.random(shape), [0, 0, 1, 1], recipe="raw", **options)
