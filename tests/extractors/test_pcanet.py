from dataclasses import replace

import jax
import numpy as np
import pytest
import reference

import sufl_jax as sufl


def compute_responses(filters, image, size):
    patches = reference.extract_windows(
        np.pad(image, [(size // 2,) * 2] * 2 + [(0, 0)]), (size, size)
    )
    return (patches - patches.mean(-1, keepdims=True)) @ np.array(filters, float).T


def compute_block_counts(net, image):
    size, bits = net.patch_size[0], len(net.second_filters)
    maps = compute_responses(net.filters, image, size)
    signs = [
        compute_responses(net.second_filters, m[..., None], size) > 2.55e-3
        for m in maps.transpose(2, 0, 1)
    ]
    codes = np.array(signs) @ 2 ** np.arange(bits)[::-1]
    blocks = [
        reference.extract_windows(c, (net.block_size,) * 2, (net.block_stride,) * 2) for c in codes
    ]
    counts = np.apply_along_axis(np.bincount, -1, np.array(blocks, int), minlength=2**bits)
    return counts.transpose(1, 2, 0, 3)


@pytest.fixture(scope="module")
def net(photos):
    return sufl.fit_pcanet(
        jax.random.key(0), photos, num_filters=3, second_filters=9, num_patches=2000
    )


def test_histograms_and_pyramid_match_loops(net, photos):
    counts = compute_block_counts(net, photos[-1])
    features = sufl.extract_features(replace(net, pyramid=()), photos[-1:])
    assert features.dtype == np.uint8
    assert np.array_equal(features[0], counts.ravel())
    spans = [[(0, 2), (2, 4), (4, 6), (6, 7)], [(0, 4), (4, 7)], [(0, 7)]]
    cells = [counts[a:b, c:d].max((0, 1)) for level in spans for a, b in level for c, d in level]
    assert np.array_equal(sufl.extract_features(net, photos[-1:])[0], np.ravel(cells))


def test_nine_filters_reach_code_511(net, photos):
    assert np.any(sufl.extract_features(net, photos, flatten=False)[..., 511])


def test_constant_image_hashes_to_zero_at_any_brightness(net):
    for brightness in (77, 255):
        assert not np.any(net.hash_codes(np.full((32, 32, 3), brightness, np.float32))[4:-4, 4:-4])


def test_defaults_give_the_published_numbers_of_features(key, photos):
    for images, width in [(photos[:4], 215_040), (photos[:4, :28, :28, 0], 73_728)]:
        net = sufl.fit_pcanet(key, images, num_patches=2000)
        assert jax.eval_shape(sufl.extract_features, net, images).shape == (4, width)


def test_oversized_histogram_raises(key, photos):
    with pytest.raises(ValueError, match=r"2\^24 bins"):
        sufl.fit_pcanet(key, photos, second_filters=24)
