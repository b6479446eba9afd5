import jax
import numpy as np
import pytest
import reference

import sufl_jax as sufl


@pytest.mark.parametrize("seed", range(4))
def test_dense_patches_match_loops(seed):
    rng = np.random.default_rng(seed)
    window, stride = rng.integers(1, 20, 2), rng.integers(1, 4, 2)
    images = rng.integers(0, 256, (2, *(window + rng.integers(0, 6, 2)), rng.integers(1, 5)))
    expected = [reference.extract_windows(image, window, stride) for image in images]
    assert np.array_equal(sufl.dense_patches(images, patch_size=window, stride=stride), expected)


@pytest.mark.parametrize("width", [5, 40])
def test_signal_patches_match_single_column_images(rng, width):
    signals = rng.normal(size=(2, 64, 3)).astype(np.float32)
    expected = [reference.extract_windows(s[:, None], (width, 1), (2, 1))[:, 0] for s in signals]
    assert np.array_equal(sufl.dense_patches(signals, patch_size=(width,), stride=2), expected)


def test_sampled_patches_cover_exactly_the_dense_windows(key):
    images = np.arange(2 * 5 * 6 * 2).reshape(2, 5, 6, 2)
    patches = sufl.sample_patches(key, images, patch_size=(3, 4), num_patches=500)
    all_windows = np.concatenate(
        [reference.extract_windows(i, (3, 4)).reshape(-1, 24) for i in images]
    )
    assert np.array_equal(np.unique(patches, axis=0), all_windows)
    draw = jax.jit(lambda k, x: sufl.sample_patches(k, x, patch_size=(3, 4), num_patches=500))
    assert np.array_equal(draw(key, images), patches)


def test_one_window_is_drawn_with_replacement(key):
    image = np.arange(36).reshape(1, 6, 6)
    patches = sufl.sample_patches(key, image, patch_size=6, num_patches=50)
    assert np.array_equal(patches, np.tile(np.arange(36), (50, 1)))


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.ones((1, 6, 6)), {"num_patches": 0}, "num_patches"),
        (np.ones((1, 5, 8)), {}, "6×6 patch exceeds the 5×8"),
        (np.ones((2, 3, 32, 32)), {}, "channels come first"),
        (np.ones((2, 3, 32, 32)), {"patch_size": 2}, "channels come first"),
        (np.ones((8, 8)), {}, "batch axis"),
        (np.ones((0, 8, 8)), {}, "empty"),
        (np.full((1, 8, 8), np.nan), {}, "NaN"),
        (np.full((1, 8, 8), np.inf), {}, "infinity"),
        (np.ones((1, 8, 8), complex), {}, "complex"),
        (np.ones((1, 8, 8)), {"patch_size": 2.5}, "must be an integer"),
    ],
)
def test_invalid_input_raises(key, images, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.sample_patches(key, images, **{"patch_size": 6, "num_patches": 5} | options)
