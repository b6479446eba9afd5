import jax
import numpy as np
import pytest
import reference
import scipy.linalg

import sufl_jax as sufl
from sufl_jax.extractors.pooling import Pooling

SMALL = {"num_filters": 8, "components": 12, "num_patches": 2000, "max_steps": 3}


def compute_reference_weights(length, cells):
    centers = (np.arange(cells)[:, None] + 0.5) * length / cells - 0.5
    weights = np.exp(-2 * ((np.arange(length) - centers) * cells / length) ** 2)
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("power", [1.0, 0.5, 0.3])
def test_gaussian_pooling_and_signed_powers(power, rng):
    codes = rng.normal(size=(11, 7, 4)).astype("f")
    means = np.einsum(
        "ih,jw,hwf->ijf", compute_reference_weights(11, 3), compute_reference_weights(7, 2), codes
    )
    pooled = jax.jit(Pooling("gaussian", (3, 2), power))(codes)
    assert np.allclose(pooled, np.sign(means) * np.abs(means) ** power, atol=1e-4)


@pytest.mark.parametrize("width", [3, 20])  # fewer and more codes than positions
@pytest.mark.parametrize("power", [1.0, 0.5])
def test_moments_and_their_matrix_root(width, power, rng):
    codes = rng.normal(size=(4, 3, width)).astype("f")
    rows = np.c_[codes.reshape(12, -1), np.full(12, np.sqrt(width) / 2)]
    pooled = jax.jit(lambda codes: Pooling("moments", (2, 1), power)(codes))(codes)
    for cell, weights in enumerate(
        np.kron(compute_reference_weights(4, 2), compute_reference_weights(3, 1))
    ):
        values, vectors = scipy.linalg.eigh(rows.T @ (weights[:, None] * rows))
        size, inverse_root = np.linalg.norm(values) / 2, 1.0
        for _ in range(3):
            inverse_root *= 1.5 - 0.5 * values / size * inverse_root**2
        roots = values * inverse_root / size**0.5
        assert roots[-1] == pytest.approx(values[-1] ** 0.5, rel=0.2)
        matrix = (vectors * (values if power == 1 else roots)) @ vectors.T
        matrix[np.diag_indices(width + 1)] *= np.sqrt(0.5)
        assert reference.relative_error(pooled[cell, 0], matrix[np.triu_indices(width + 1)]) < 1e-5


@pytest.fixture(scope="module")
def fast(photos):
    return sufl.fit_extractor(jax.random.key(0), photos, recipe="fast", mirror=True, **SMALL)


def test_features_are_flip_invariant_and_finite_for_constant_images(fast, photos):
    features = np.asarray(sufl.extract_features(fast, photos))
    assert features.shape == (50, 2 * 13 * 14 // 2)
    assert np.allclose(sufl.extract_features(fast, photos[:, :, ::-1]), features, atol=1e-5)
    assert not np.allclose(sufl.extract_features(fast, photos[:, ::-1]), features, atol=1e-2)
    assert np.isfinite(sufl.extract_features(fast, 0 * photos)).all()


def test_mirroring_averages_the_left_cells(key, photos):
    layer = sufl.fit_layer(key, photos, num_filters=4, learner="random", num_patches=500, grid=3)
    features = [
        sufl.extract_features(layer, x, flatten=False) for x in (photos, photos[:, :, ::-1])
    ]
    halved = sufl.extract_features(sufl.mirrored(layer), photos, flatten=False)
    assert np.allclose(halved, np.mean(features, axis=0)[:, :, :2], rtol=1e-5)


def test_save_and_load_preserve_features(fast, photos, tmp_path, command):
    sufl.save(tmp_path / "m", fast)
    loaded = sufl.load(tmp_path / "m")
    assert np.array_equal(*(sufl.extract_features(each, photos) for each in (fast, loaded)))
    status, output, _ = command("inspect", tmp_path / "m", "--out", tmp_path / "filters.png")
    assert status == 0
    assert "kind: moments" in output


def test_ablation_on_small_gray_images_includes_the_control(digits):
    variants = {"fast": {"recipe": "fast", "mirror": False, **SMALL, "components": 24}}
    table = sufl.ablate(digits, variants, seeds=1)
    assert list(table.cells) == ["fast", "random"]
    assert table.accuracy("fast").mean > 0.97


@pytest.mark.parametrize(
    ("shape", "window", "stride"), [((96, 70, 3), 10, 2), ((3, 5, 1), 3, 1), ((28, 28), 4, 1)]
)
def test_patch_size_and_stride_depend_on_image_size(shape, window, stride, key, rng):
    images = rng.random((6, *shape))
    options = SMALL | {"max_steps": 0}
    extractor = sufl.fit_extractor(key, images, recipe="fast", **options)
    assert (extractor.patch_size[0], extractor.layers[0].stride[0]) == (window, stride)
    assert np.isfinite(sufl.extract_features(extractor, images)).all()


@pytest.mark.slow
def test_best_uses_a_custom_objective_in_every_learned_layer(key, photos, monkeypatch):
    monkeypatch.setattr("sufl_jax.recipes.fast.MAX_PATCH_COUNT", 300)
    widths = set()

    def objective(filters, patches):
        widths.add(patches.shape[1])
        return ((filters - 1) ** 2).sum()

    options = {"num_filters": 4, "components": 6, "num_patches": 300, "objective": objective}
    best = sufl.mirrored(
        sufl.fit_extractor(key, photos[:8, :9, :9], recipe="best", max_steps=1, **options)
    )
    assert widths == {27, 32, 72}
    assert [len(each.inner.inner.layers) for each in best.branches] == [3, 3, 2, 2]
    images = np.concatenate([photos[20:21, :9, :9], photos[20:21, :9, 8::-1]])
    original, flipped = np.asarray(sufl.extract_features(best, images))
    assert np.allclose(original, flipped, atol=1e-5)
    assert original @ original == pytest.approx(4, rel=1e-4)


def test_best_augments_only_for_a_linear_classifier():
    assert sufl.make_method("best").copies.number == 1
    assert (
        sufl.make_method("best", "kernel").copies
        is sufl.make_method("best", copies=0).copies
        is None
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "moments", "power": 0.3}, "0.5 or 1"),
        ({"pooling": None, "power": 0.5}, "pooling=None"),
        ({"power": 0}, "power must"),
        ({"recipe": "fast", "patch_size": 40}, "exceeds"),
        ({"recipe": "fast", "patch_size": (4,)}, "each axis"),
        ({"recipe": "fast", "depth": 3}, "no option depth"),
    ],
)
def test_invalid_options_raise(options, message, key, photos):
    with pytest.raises(ValueError, match=message):
        sufl.fit_extractor(key, photos, **options)


@pytest.mark.parametrize("width", [3, 20])
def test_matrix_root_matches_three_newton_schulz_steps(width, rng):
    """Each eigenvalue undergoes three Newton steps toward its inverse square root."""
    codes = (rng.normal(size=(4, 3, width)) * np.linspace(0.1, 3, width)).astype("f")
    rows = np.c_[codes.reshape(12, -1), np.full(12, np.sqrt(width) / 2)]
    weights = np.kron(compute_reference_weights(4, 1), compute_reference_weights(3, 1))[0]
    values, vectors = scipy.linalg.eigh(rows.T @ (weights[:, None] * rows))
    inverse_roots = np.full(width + 1, (np.linalg.norm(values) / 2) ** -0.5)
    for _ in range(3):
        inverse_roots *= 1.5 - 0.5 * values * inverse_roots**2
    assert (values * inverse_roots)[-1] == pytest.approx(values[-1] ** 0.5, rel=0.03)
    matrix = (vectors * values * inverse_roots) @ vectors.T
    matrix[np.diag_indices(width + 1)] *= np.sqrt(0.5)
    pooled = Pooling("moments", (1, 1), 0.5)(codes)[0, 0]
    assert reference.relative_error(pooled, matrix[np.triu_indices(width + 1)]) < 1e-4
