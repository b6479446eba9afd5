import jax
import numpy as np
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.core import devices
from sufl_jax.extractors import winograd
from sufl_jax.extractors.convolution import Convolution, fold_layer


@pytest.mark.parametrize("height", [2, 5, 12])
def test_every_plan_matches_direct_correlation(height, rng):
    rows, filters = rng.normal(size=(19, 2, 3)), rng.normal(size=(4, height, 3))
    spans = np.lib.stride_tricks.sliding_window_view(rows, height, axis=0)
    expected = np.einsum("hpwt,ktw->hpk", spans, filters)

    @jax.jit
    def correlate_all_plans(rows, filters):
        return [
            winograd.compute_cross_correlation(
                plan, winograd.transform_filters(plan, filters, 3), rows, 1, zero_sum=False
            )
            for plan in winograd.list_plans(height, 1)
        ]

    for responses in correlate_all_plans(rows, filters.reshape(4, -1)):
        in_order = np.asarray(responses).swapaxes(0, 1).reshape(-1, 2, 4)[: len(expected)]
        assert reference.relative_error(in_order, expected) < 1e-5


@pytest.mark.parametrize("size", [6, 12])
def test_many_filters_match_float64_on_real_images(size, key, photos, cpu_profile):
    options = {"num_filters": 256, "patch_size": size, "learner": "random", "num_patches": 500}
    layer = sufl.fit_layer(key, photos, **options)
    assert fold_layer(layer).plan.points > 1
    patches = [reference.extract_windows(image, (size, size)) for image in photos[-6:]]
    codes = np.abs(reference.normalize_contrast(np.array(patches)) @ np.array(layer.filters).T)
    expected = [reference.pool_quadrants(np.maximum(each, 1e-4)) for each in codes]
    assert np.allclose(sufl.extract_features(layer, photos[-6:]), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"whiten": True, "encoder": "split-threshold", "pooling": None},
        {"contrast": False, "encoder": "sigmoid", "stride": (3, 2), "pooling": "max"},
        {"whiten": True, "encoder": "triangle"},
        {"patch_size": (20,), "components": 30, "encoder": "rectifier", "pooling": "gaussian"},
        {"patch_size": (7,), "contrast": True, "encoder": "linear", "pooling": "max", "grid": 3},
    ],
)
def test_folding_preserves_features(options, key, photos, float32_responses):
    samples = 1000.0 + (photos.reshape(50, -1, 3)[:, :99] if "patch_size" in options else photos)
    layer = sufl.fit_layer(
        key, samples, num_filters=40, learner="random", num_patches=500, **options
    )
    assert isinstance(fold_layer(layer), Convolution)
    from_patches = jax.jit(jax.vmap(layer))(samples[-3:])
    folded = sufl.extract_features(layer, samples[-3:], flatten=False)
    assert reference.relative_error(folded, from_patches) < 1e-5


@pytest.mark.parametrize("tile_floats", [10_000, 10**7])
@pytest.mark.parametrize(
    ("cells", "stride", "filter_count"), [(6, 1, 99), (9, (1, 2), 99), (12, 2, 5)]
)
def test_block_gaussian_pooling_matches_float64(
    cells, stride, filter_count, tile_floats, key, photos
):
    images = photos[:4, 1:]  # 27 rows at stride 1, so that the last block is incomplete
    options = {"num_filters": filter_count, "patch_size": 5, "stride": stride, "num_patches": 500}
    options |= {"learner": "random", "encoder": "split-threshold", "whiten": True}
    layer = sufl.fit_layer(
        key, images, pooling="block-gaussian", grid=(cells // np.ravel(stride)[0], 3), **options
    )
    codes = np.array([layer.codes(image.astype("f")) for image in images], float)

    def compute_weights(length, cell_count):
        size = min(4, length // cell_count) if cell_count > 3 else 1
        blocks = np.split(np.arange(length) + 0.5, range(size, length, size))
        centers = np.concatenate([np.full(len(block), block.mean()) for block in blocks])
        distances = centers * cell_count / length - np.arange(cell_count)[:, None] - 0.5
        weights = np.exp(-2 * distances**2)
        return weights / weights.sum(axis=1, keepdims=True)

    weights = map(compute_weights, codes.shape[1:3], layer.pooling.grid, strict=True)
    expected = np.einsum("ah,bw,nhwf->nabf", *weights, codes)
    with devices.use_profile(devices.CPU._replace(tile_floats=tile_floats)):
        actual = sufl.extract_features(layer, images, flatten=False)
    assert reference.relative_error(actual, expected) < 2e-5


def test_folded_hard_assignment_selects_the_nearest_filter(key, photos):
    options = {"num_filters": 40, "learner": "kmeans", "max_steps": 2, "num_patches": 500}
    layer = sufl.fit_layer(key, photos, encoder="hard", pooling=None, **options)
    assert isinstance(fold_layer(layer), Convolution)
    patches = np.array(layer.preprocessing(sufl.dense_patches(photos[-2:], patch_size=6)), float)
    distances = np.linalg.norm(patches[..., None, :] - np.array(layer.filters), axis=-1)
    codes = np.asarray(sufl.extract_features(layer, photos[-2:], flatten=False))
    assert (codes.sum(axis=-1) == 1).all()
    assert np.allclose((codes * distances).sum(axis=-1), distances.min(axis=-1), rtol=1e-4)


def test_folding_preserves_gradients_on_constant_patches(key, photos):
    options = {"num_filters": 40, "learner": "random", "encoder": "sigmoid", "num_patches": 500}
    layer, half_blank = sufl.fit_layer(key, photos, **options), 1.0 * photos[-1]
    folded = jax.jit(jax.grad(lambda image: sufl.extract_features(layer, image[None]).sum()))
    from_patches = jax.jit(jax.grad(lambda image: layer(image).sum()))
    assert reference.relative_error(folded(half_blank), from_patches(half_blank)) < 1e-4
