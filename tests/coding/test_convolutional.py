import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
import reference
from sklearn.linear_model import Lasso

import sufl_jax as sufl
from sufl_jax.coding.convolutional import Layout, compute_convolutional_step_size
from sufl_jax.core import devices


def build_dense_dictionary(filters, space, positions):
    """Return one row for each filter at each of `positions`, with circular boundaries."""
    padding = [
        (0, 0),
        *((0, s - w) for s, w in zip(space, filters.shape[1:], strict=False)),
        (0, 0),
    ]
    padded, axes = np.pad(filters, padding), tuple(range(1, len(space) + 1))
    return np.concatenate(
        [np.roll(padded, position, axes).reshape(len(filters), -1) for position in positions]
    )


@pytest.mark.parametrize(
    ("window", "space", "channels", "nonnegative"),
    [((3, 2), (6, 7), 2, False), ((4,), (20,), 1, True)],
)
def test_codes_reach_the_loss_of_a_dense_lasso(rng, window, space, channels, nonnegative):
    filters = rng.normal(size=(3, *window, channels)) * rng.uniform(
        0.3, 3, (3, *[1] * (len(window) + 1))
    )
    samples = rng.normal(size=(3, *space, channels))
    samples[2] = 0
    codes = sufl.convolutional_code(filters, samples, l1_weight=0.5, nonnegative=nonnegative)
    atoms = build_dense_dictionary(filters, space, np.ndindex(*space))
    assert codes.shape == (3, *space, 3)
    assert not codes[2].any()
    for x, actual in zip(
        samples.reshape(3, -1)[:2], np.asarray(codes).reshape(3, -1), strict=False
    ):
        solver = Lasso(
            0.5 / len(x), fit_intercept=False, positive=nonnegative, tol=1e-8, max_iter=10**5
        )
        loss, optimum = (
            0.5 * ((x - h @ atoms) ** 2).sum() + 0.5 * np.abs(h).sum()
            for h in (actual, solver.fit(atoms.T, x).coef_)
        )
        assert loss == pytest.approx(optimum, rel=1e-3)
        assert actual.min() >= 0 or not nonnegative


@pytest.mark.parametrize("stride", [1, 2])
def test_convolutional_arm_matches_dense_ista(rng, stride):
    filters, image = (
        rng.normal(size=(4, 3, 3, 2)).astype("f"),
        rng.normal(size=(7, 9, 2)).astype("f"),
    )
    atoms = build_dense_dictionary(
        filters, (7, 9), itertools.product(range(0, 5, stride), range(0, 7, stride))
    )
    rows, codes = filters.reshape(4, -1), np.zeros(len(atoms))
    size = float(compute_convolutional_step_size(rows, (3, 3)))
    assert 0.2 < size * np.linalg.norm(atoms, 2) ** 2 <= 1
    for _ in range(4):
        updated = codes + size * atoms @ (image.ravel() - codes @ atoms)
        codes = np.sign(updated) * np.maximum(np.abs(updated) - size, 0)
    patches = sufl.dense_patches(image[None], patch_size=3, stride=stride)[0]
    layout = Layout((3, 3), (stride, stride))
    actual = sufl.encoders.convolutional_arm(rows, patches, map_layout=layout, steps=3)
    assert reference.relative_error(actual.ravel(), codes) < 1e-5


def test_layer_encodes_patches_jointly_when_the_map_exceeds_a_tile(
    key, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(devices, "CPU", devices.CPU._replace(tile_floats=20_000))
    layer = sufl.fit_layer(
        key, photos, num_filters=4, learner="patches", encoder="convolutional-arm", num_patches=500
    )
    sufl.save(tmp_path / "m", layer)
    unpooled = replace(sufl.load(tmp_path / "m"), pooling=None)
    maps = np.asarray(sufl.extract_features(unpooled, photos[20:22], flatten=False))
    pooled = sufl.extract_features(layer, photos[20:22], flatten=False)
    assert np.allclose(pooled[:, 0, 0], maps[:, :14, :14].sum((1, 2)), rtol=1e-4)
    gradient = jax.grad(lambda x: unpooled(x)[0, 0].sum())(photos[20].astype("f"))
    assert np.abs(gradient[6:]).max() > 0  # beyond the first patch


@pytest.mark.parametrize(
    ("filters", "samples", "message"),
    [((2, 3, 3), (1, 8, 8, 1), "expected filters"), ((2, 9, 1), (1, 8, 1), "exceeds")],
)
def test_invalid_shapes_raise(filters, samples, message):
    with pytest.raises(ValueError, match=message):
        sufl.convolutional_code(np.ones(filters), np.ones(samples))
