import jax
import numpy as np
import pytest
import reference
from scipy import ndimage

import sufl_jax as sufl
from sufl_jax.extractors import hmax


def compute_coefficients(images, **options):
    network = sufl.fit_extractor(
        jax.random.key(0), images, recipe="scattering", pooling=None, **options
    )
    return np.asarray(sufl.extract_features(network, images, flatten=False))


def compute_reference_scattering(image, angles):
    """Return two-scale scattering coefficients in float64, by spatial convolution."""
    rows, columns = np.indices((25, 25)) - 12

    def make_envelope(width, angle=0.0, slant=1.0):
        position = (rows + 1j * columns) * np.exp(-1j * angle)
        values = np.exp(-(position.real**2 + (slant * position.imag) ** 2) / 2 / width**2)
        return values * slant / (2 * np.pi * width**2), position.real

    def compute_moduli(x, scale):
        for index in range(angles):
            envelope, along = make_envelope(
                0.8 * 2**scale, (angles // 2 - 1 - index) * np.pi / angles, 4 / angles
            )
            wave = envelope * np.exp(0.75j * np.pi * along / 2**scale)
            wave -= envelope * wave.sum() / envelope.sum()
            yield np.abs(ndimage.convolve(x + 0j, wave, mode="wrap"))

    def smooth_map(x, step):
        spectrum = np.fft.fft2(
            np.fft.ifftshift(np.pad(make_envelope(1.6)[0], [(4, 3), (4, 3)]))
        ).real
        low = np.fft.fftfreq(32 // step, step / 32).astype(int)
        filtered = np.fft.ifft2(np.fft.fft2(x[::step, ::step]) * spectrum[low][:, low]).real
        return filtered[:: 4 // step, :: 4 // step][1:-1, 1:-1]

    x = np.pad(image.astype(float), 4, mode="reflect")
    fine = list(compute_moduli(x, 0))
    coarse = [each for source in (x, *fine) for each in compute_moduli(source, 1)]
    return np.dstack(
        [*(smooth_map(each, 1) for each in (x, *fine)), *(smooth_map(e, 2) for e in coarse)]
    )


def test_scattering_matches_float64(photos):
    gray = photos[20:22, :24, :24, 0]
    actual, expected = (
        compute_coefficients(gray, angles=4)[0],
        compute_reference_scattering(gray[0], 4),
    )
    assert actual.shape == (6, 6, 1 + 2 * 4 + 16)
    assert np.allclose(compute_coefficients(gray, angles=4, order=1)[0], actual[..., :9], atol=1e-3)
    assert (np.abs(actual - expected).max((0, 1)) < 1e-3 * expected.max((0, 1))).all()


def test_scattering_is_stable_and_shift_equivariant(rng):
    images = np.zeros((4, 48, 48))
    images[0, 16:28, 16:28] = rng.normal(size=(12, 12))
    images[1:] = np.roll(images[0], 4, axis=1), np.roll(images[0], 1, axis=1), 0 * images[0] + 0.5
    unshifted, by_cell, by_pixel, flat = compute_coefficients(images, scales=2)
    assert np.allclose(np.roll(unshifted, 1, axis=1), by_cell, atol=1e-4)
    assert reference.relative_error(by_pixel, unshifted) < 0.3 * reference.relative_error(
        *images[2::-2]
    )
    assert 4 * np.linalg.norm(unshifted) < np.linalg.norm(images[0])  # nonexpansive
    assert np.allclose(flat, 0.5 * (np.arange(81) == 0), atol=1e-4)


def test_scattering_has_a_gradient_and_can_be_saved(key, photos, tmp_path):
    images = photos[-3:, :17, :21].astype("f")
    network = sufl.fit_extractor(key, images, recipe="scattering", scales=2, angles=2)
    sufl.save(tmp_path / "m", network)
    total = jax.jit(lambda x: sufl.extract_features(sufl.load(tmp_path / "m"), x).sum())
    gradient = np.asarray(jax.grad(total)(images))
    assert np.isfinite(gradient).all()
    # Every feature is the root of a function that is homogeneous in the image.
    assert np.vdot(gradient[:2], images[:2]) == pytest.approx(
        float(total(images[:2])) / 2, rel=1e-3
    )


def test_hmax_matches_float64_and_can_be_saved(key, photos, tmp_path):
    network = sufl.fit_extractor(key, photos, recipe="hmax", num_filters=5, cells=8, grid=2)
    sufl.save(tmp_path / "m", network)
    actual = sufl.extract_features(sufl.load(tmp_path / "m"), photos)[20]

    def extract_patches(maps, side):
        view = np.lib.stride_tricks.sliding_window_view(maps, (side, side, maps.shape[2]))
        return view.reshape(*view.shape[:2], -1)

    first, second = network.layers
    x = extract_patches(np.pad(photos[20].astype(float), [(4, 4), (4, 4), (0, 0)], mode="edge"), 9)
    x = (x - x.mean(2, keepdims=True)) / np.sqrt(
        x.var(2, keepdims=True) + first.preprocessing.contrast_eps
    )
    c1 = np.abs(x @ hmax.make_gabor_filters(4, 3).T).reshape(8, 4, 8, 4, 2, 8).max((1, 3, 4))
    scaling = second.preprocessing.standardization
    rows = (extract_patches(c1, 3) - np.asarray(scaling.mean)) * np.asarray(scaling.scale)
    s2 = np.exp(-((rows[:, :, None] - np.asarray(second.filters)) ** 2).mean(3) / 2)
    assert np.allclose(actual, s2.reshape(2, 3, 2, 3, 5).max((1, 3)).ravel(), atol=1e-3)


def test_each_gabor_filter_responds_most_at_its_angle():
    rows, columns = np.indices((9, 9)) - 4
    angles = np.arange(4)[:, None, None] * np.pi / 4
    gratings = np.cos((columns * np.cos(angles) + rows * np.sin(angles)) * 2 * np.pi / 5.6)
    responses = hmax.make_gabor_filters(4, 1)[4:8] @ gratings.reshape(4, -1).T  # those of size 7
    assert responses.argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("recipe", ["scattering", "hmax"])
def test_fixed_networks_classify_digits(key, digits, recipe):
    assert sufl.evaluate(key, digits, recipe=recipe, classifier="ridge").accuracy > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "scattering", "scales": 6}, "require 64 pixels"),
        ({"recipe": "scattering", "grid": 9}, "exceeds"),
        ({"recipe": "scattering", "pooling": "shares"}, "thresholds"),
        ({"recipe": "hmax", "angles": 0}, "angles must"),
        ({"recipe": "hmax", "patch_size": 11}, "exceeds"),
    ],
)
def test_invalid_options_raise(key, photos, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_extractor(key, photos, **options)
