from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.core import devices


@pytest.fixture(scope="module")
def layer(photos):
    return sufl.fit_layer(jax.random.key(0), photos, num_filters=8, num_patches=500, max_steps=5)


def compute_reference_codes(layer, image):
    patches = reference.extract_windows(image, layer.patch_size, layer.stride)
    patches = reference.normalize_contrast(patches, layer.preprocessing.contrast_eps)
    if whitening := layer.preprocessing.whitening:
        patches = (patches - np.array(whitening.mean)) @ np.array(whitening.matrix)
    return np.sqrt((patches @ np.array(layer.filters).T) ** 2 + 1e-8)


def test_features_match_float64_on_real_images(layer, photos):
    expected = [
        reference.pool_quadrants(compute_reference_codes(layer, image)) for image in photos[-8:]
    ]
    assert np.allclose(sufl.extract_features(layer, photos[-8:]), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("in_bands", [False, True])
@pytest.mark.parametrize("kind", ["sum", "mean", "max"])
def test_pooling_of_a_strided_whitened_layer(key, photos, kind, in_bands, monkeypatch):
    options = {"patch_size": (3, 4), "stride": (2, 3), "whiten": True, "pooling": kind}
    layer = sufl.fit_layer(key, photos, num_filters=5, learner="random", **options)
    if in_bands:  # as for an image too large for one tile: 15 rows in overlapping bands of 4
        monkeypatch.setattr(devices, "CPU", devices.CPU._replace(tile_floats=4 * 10 * 144))
    expected = reference.pool_quadrants(
        compute_reference_codes(layer, photos[0]), getattr(np, kind)
    )
    assert np.allclose(layer(jnp.asarray(photos[0], jnp.float32)).ravel(), expected, rtol=1e-4)


def test_features_are_independent_of_batch_and_tile_size(layer, photos):
    batch = np.asarray(sufl.extract_features(layer, photos))
    single = sufl.extract_features(layer, photos[3:4])
    assert single.shape == (1, 32)
    assert np.allclose(single, batch[3:4], rtol=1e-5, atol=0)
    for size in (1, 3, 7):
        tiled = jax.jit(lambda x, size=size: sufl.extract_features(layer, x, tile_size=size))
        assert np.allclose(tiled(photos[:7]), batch[:7], rtol=1e-5, atol=0)
    assert np.allclose(sufl.extract_features(layer, photos, tile_size=1), batch, rtol=1e-5, atol=0)


def test_pooling_covers_every_row(layer, photos):
    ones = replace(layer, encoder=lambda filters, patches: jnp.ones((len(patches), 1)))
    assert sufl.extract_features(ones, photos[:1]).tolist() == [[196, 182, 182, 169]]


def test_split_codes_give_twice_the_features(key, photos):
    layer = sufl.fit_layer(key, photos, num_filters=3, learner="random", encoder="split-threshold")
    features = sufl.extract_features(layer, photos[:2])
    assert (features.shape, features.dtype) == ((2, 24), np.float32)


def test_jit_vmap_and_grad(layer, photos):
    images = jnp.asarray(photos[:2], jnp.float32)
    expected = sufl.extract_features(layer, images)
    assert np.allclose(jax.jit(sufl.extract_features)(layer, images), expected, rtol=1e-5)
    assert np.allclose(
        jax.jit(lambda: sufl.extract_features(layer, photos[:2]))(), expected, rtol=1e-5
    )
    mapped = jax.vmap(lambda image: sufl.extract_features(layer, image[None])[0])(images)
    assert np.allclose(mapped, expected, rtol=1e-5)
    grad = jax.grad(lambda x: sufl.extract_features(layer, x).sum())(images)
    delta = np.zeros((32, 32, 3))
    delta[9, 9, 0] = 1e-4
    slope = (
        compute_reference_codes(layer, photos[0] + delta)
        - compute_reference_codes(layer, photos[0] - delta)
    ).sum()
    assert grad[0, 9, 9, 0] == pytest.approx(slope / 2e-4, rel=0.01)


def test_fit_and_predict_need_no_rank_promotion(key, photos):
    with jax.numpy_rank_promotion("raise"):
        model = sufl.fit_model(
            key, photos, np.arange(50) % 2, num_filters=3, max_steps=2, whiten=True
        )
        assert model.predict(photos).shape == (50,)


@pytest.mark.usefixtures("xla_optimizations")
def test_accuracy_is_invariant_to_pixel_scale_and_channel_axis(key, digits):
    def compute_accuracy(convert):
        x_train, x_test = (convert(15 * x) for x in (digits.x_train, digits.x_test))
        data = digits._replace(x_train=x_train, x_test=x_test)
        return sufl.evaluate(key, data, max_steps=20).accuracy

    conversions = [
        lambda x: x,
        lambda x: 1.0 * x[..., 0],
        lambda x: x / 255,
        lambda x: x * np.uint16(257),
    ]
    assert np.ptp([compute_accuracy(convert) for convert in conversions]) <= 0.005


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: x / 255, r"0\.\.255, but this batch is in .*rescale"),
        (lambda x: x * np.uint16(257), "rescale"),
        (lambda x: x[..., 0], "3 channels.*has 1"),
        (lambda x: x.transpose(0, 3, 1, 2), "moveaxis"),
        (lambda x: x[:, :6, :6], r"shape \(32, 32, 3\), not \(6, 6, 3\)"),
        (lambda x: x * np.nan, "NaN"),
    ],
)
def test_mismatched_samples_raise(layer, photos, transform, message):
    with pytest.raises(ValueError, match=message):
        sufl.extract_features(layer, transform(photos))


def test_constant_images_give_finite_features(key, layer):
    assert np.allclose(sufl.extract_features(layer, np.zeros((1, 32, 32, 3)))[0, 0], 196e-4)
    blank = np.full((3, 8, 8), 255)
    assert np.isfinite(
        sufl.extract_features(sufl.fit_layer(key, blank, num_filters=3), blank)
    ).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": 28}, "28×28 pooling grid exceeds the 27×27 map"),
        ({"patch_size": 33}, "33×33 patch exceeds the 32×32"),
        ({"pooling": "median"}, "unknown pooling"),
        ({"learner": "magic"}, "unknown learner"),
        ({"encoder": "magic"}, "unknown encoder"),
        ({"learner": "random", "max_steps": 3}, "no option max_steps"),
        ({"stride": 0}, "stride"),
    ],
)
def test_invalid_options_raise(key, photos, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_layer(key, photos, **options)


def test_signals_keep_amplitude_and_pool_by_segment(key, rng):
    signals = rng.normal(size=(6, 100, 2)) * [1e-3, 50] + [0, 300]
    layer = sufl.fit_layer(key, signals, num_filters=4, patch_size=(21,), grid=2, learner="random")
    scaling = layer.preprocessing.standardization
    assert np.allclose(scaling.scale[:2], [1e3, 0.02], rtol=0.15)
    patches = reference.extract_windows(signals[0][:, None], (21, 1))[:, 0]
    codes = np.abs(np.array((patches - scaling.mean) * scaling.scale) @ np.array(layer.filters).T)
    expected = codes.reshape(2, 40, 4).sum(1).ravel()
    assert np.allclose(sufl.extract_features(layer, signals)[0], expected, rtol=1e-4)


def test_table_standardization_uses_training_statistics(key, rng):
    table = rng.normal(size=(40, 3)) * [1e-3, 1, 1e3] + 7
    layer = sufl.fit_layer(key, table, num_filters=4, learner="random", encoder="linear")
    expected = (table - table.mean(0)) / table.std(0) @ np.array(layer.filters).T
    assert np.allclose(sufl.extract_features(layer, table[:2]), expected[:2], atol=2e-3)
    with pytest.raises(ValueError, match="3 columns"):
        sufl.extract_features(layer, table[:, :2])


@pytest.mark.parametrize("dtype", ["int64", ">f8"])
def test_int64_and_big_endian_inputs_preserve_values(key, rng, dtype):
    table = rng.integers(0, 10**12, (40, 3))
    layer = sufl.fit_layer(key, 1.0 * table, num_filters=4, learner="random")
    expected = sufl.extract_features(layer, 1.0 * table)
    assert np.array_equal(sufl.extract_features(layer, table.astype(dtype)), expected)


def test_channels_first_raises_with_the_default_patch_size(key):
    with pytest.raises(ValueError, match="moveaxis"):
        sufl.fit_layer(key, np.ones((2, 3, 32, 48)))


def test_history_length_causes_no_recompilation(key, layer, photos):
    sufl.extract_features(layer, photos)
    shorter = replace(layer, history=layer.history[:2], status=sufl.Status.NO_PROGRESS)
    with reference.record_compilations() as compiled:
        sufl.extract_features(shorter, photos)
    assert not compiled
