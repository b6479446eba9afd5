import numpy as np
from scipy import ndimage

import sufl_jax as sufl
from sufl_jax.extractors.gradient import compute_direction_planes

ANGLES = np.arange(8) * np.pi / 4


def test_direction_planes_sum_to_the_gradient(rng):
    gx, gy = rng.integers(-3, 4, (2, 20, 20)).astype(np.float32)
    planes = np.asarray(compute_direction_planes(gx, gy))
    assert np.allclose(np.tensordot(np.cos(ANGLES), planes, 1), gx, atol=1e-5)
    assert np.allclose(np.tensordot(np.sin(ANGLES), planes, 1), gy, atol=1e-5)
    assert (planes > 0).sum(0).max() == 2


def test_features_match_a_direct_computation(rng):
    image = np.pad(rng.integers(0, 256, (60, 60)), 2).astype(float)
    gx, gy = ndimage.sobel(image, 1), ndimage.sobel(image, 0)
    angle, length = np.arctan2(gy, gx), np.hypot(gx, gy)
    offsets = np.abs((angle - ANGLES[:, None, None] + np.pi) % (2 * np.pi) - np.pi)
    planes = length * np.maximum(np.sin(np.pi / 4 - offsets), 0) / np.sin(np.pi / 4)
    variance, expected = 128 / np.pi**2, np.zeros((8, 8, 8))
    for i, j in np.ndindex(8, 8):
        squares = np.add.outer(
            (np.arange(64) - 8 * i - 3.5) ** 2, (np.arange(64) - 8 * j - 3.5) ** 2
        )
        weights = np.exp(-squares / (2 * variance)) / (2 * np.pi * variance)
        expected[i, j] = np.sqrt((planes * weights).sum((1, 2)))
    assert np.allclose(sufl.gradient_features(image[None])[0], expected.ravel(), rtol=1e-4)
