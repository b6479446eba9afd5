import numpy as np
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.preprocessing.normalization import fit_standardization


def test_contrast_matches_float64_and_blank_patches_are_zero(rng):
    patches = rng.integers(0, 256, (20, 108)).astype(np.uint8)
    assert np.allclose(
        sufl.normalize_contrast(patches), reference.normalize_contrast(patches), atol=1e-5
    )
    assert not np.any(sufl.normalize_contrast(np.full((2, 108), 0.7), eps=0.0))


def test_whitening_is_symmetric_and_gives_unit_covariance(rng):
    x = rng.normal(size=(3000, 6)) @ (np.eye(6) + rng.random((6, 6))) + 5
    whitening = sufl.fit_whitening(x, eps=1e-9)
    assert np.allclose(np.cov(whitening(x).T, bias=True), np.eye(6), atol=1e-3)
    assert np.allclose(whitening.matrix, whitening.matrix.T, atol=1e-6)
    reduced = sufl.fit_whitening(x, eps=1e-9, components=2)(x)
    assert np.allclose(np.cov(reduced.T, bias=True), np.eye(2), atol=1e-3)


@pytest.mark.parametrize("num_rows", [5, 500])
def test_whitening_of_rank_deficient_patches_follows_its_formula(rng, num_rows):
    x = reference.normalize_contrast(rng.integers(0, 256, (num_rows, 36)))
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    expected = (x - x.mean(0)) @ (vectors / np.sqrt(values + 0.1)) @ vectors.T
    assert np.allclose(sufl.fit_whitening(x)(x), expected, atol=1e-4)


def test_standardization_handles_offsets_and_constant_columns(rng):
    x = (rng.normal(size=(5003, 3)) * [1e-6, 1, 0] + [0, 1e4, 0.1]).astype(np.float32)
    scaled = np.asarray(fit_standardization(x)(x))
    assert np.allclose(scaled.mean(0), 0, atol=2e-3)
    assert np.allclose(scaled.std(0), [1, 1, 0], atol=1e-3)
