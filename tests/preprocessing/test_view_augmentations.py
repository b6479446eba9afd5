"""The augmentations that views use by default."""

import jax
import numpy as np
import pytest

from sufl_jax.preprocessing import augmentation


def draw_copies(augment, sample, **options):
    keys = jax.random.split(jax.random.key(0), 200)
    return np.asarray(jax.vmap(lambda key: augment(key, np.float32(sample), **options))(keys))


def test_resized_crop_covers_the_range_of_areas():
    copies = draw_copies(augmentation.resized_crop, np.dstack(np.mgrid[:64, :64]), min_area=0.3)
    heights, widths = ((copies[:, 48, 48] - copies[:, 16, 16]) / 32).T
    assert 0.29 < min(heights * widths) < 0.35 < 0.9 < max(heights * widths) < 1.01
    assert 0.74 < min(heights / widths) < max(heights / widths) < 1.35


def test_color_jitter_commutes_with_the_value_range(photos):
    copies = draw_copies(augmentation.color_jitter, photos[25])
    rescaled = draw_copies(augmentation.color_jitter, photos[25] / 255 - 0.5)
    np.testing.assert_allclose(rescaled, copies / 255 - 0.5, atol=1e-4)
    assert np.mean(np.ptp(copies, axis=3).max(axis=(1, 2)) < 1e-3) == pytest.approx(0.2, abs=0.08)


def test_signal_views_keep_the_padding(rng):
    signal = np.pad(np.float32(rng.normal(size=(40, 2))), [(0, 24), (0, 0)], mode="edge")
    copies = draw_copies(augmentation.augment_signal, signal)
    assert (copies[:, 40:] == signal[40:]).all()
    assert (copies[:, :40] != signal[:40]).all()
