from dataclasses import replace

import jax
import numpy as np
import pytest

import sufl_jax as sufl
from sufl_jax.extractors import codes as codes_module

STATISTICS = sufl.population_sparsity, sufl.lifetime_sparsity, sufl.dispersal
SMALL = {"num_filters": 4, "patch_size": 3, "learner": "random", "num_patches": 200}


def compute_sparseness(vector):
    root = np.sqrt(len(vector))
    return (root - np.linalg.norm(vector, 1) / np.linalg.norm(vector)) / (root - 1)


def compute_expected(codes):
    codes = np.asarray(codes, np.float64)
    means = [np.mean([compute_sparseness(v) for v in m if v.any()]) for m in (codes, codes.T)]
    return [*means, 1 - compute_sparseness(np.sqrt(np.mean(codes**2, axis=0)))]


def compute_statistics(codes):
    return [statistic(codes) for statistic in STATISTICS]


@pytest.fixture
def codes(rng):
    """Return signed, sparse codes with one zero row and one zero column."""
    codes = rng.laplace(size=(60, 7)) * (rng.random((60, 7)) < 0.6) * np.arange(7)
    codes[3] = 0
    return codes.astype(np.float32)


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_statistics_match_float64_at_any_scale(codes, scale):
    actual = compute_statistics(codes.reshape(6, 10, 7) * np.float32(scale))
    assert np.allclose(actual, compute_expected(codes), atol=1e-5)


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [(np.eye(4, dtype=bool), [1, 1, 1]), (np.ones((4, 4), "u1"), [0, 0, 1]), (np.zeros((4, 4)), 0)],
)
def test_extreme_codes_reach_the_bounds(matrix, expected):
    assert np.allclose(compute_statistics(matrix), expected, atol=1e-6)


def test_statistics_support_jit_vmap_and_grad(codes, rng):
    batch = codes.reshape(2, 30, 7)
    actual = jax.jit(jax.vmap(compute_statistics))(batch)
    assert np.allclose(np.transpose(actual), [*map(compute_expected, batch)], atol=1e-5)
    direction = rng.normal(size=codes.shape) * (codes != 0)
    after, before = (compute_expected(codes + step * direction) for step in (1e-6, -1e-6))
    slopes = [np.sum(jax.grad(statistic)(codes) * direction) for statistic in STATISTICS]
    assert np.allclose(slopes, np.subtract(after, before) / 2e-6, atol=1e-5)


@pytest.mark.parametrize("matrix", [np.ones(5), np.ones((5, 1)), np.full((2, 2), np.nan)])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_invalid_codes_are_rejected(statistic, matrix):
    with pytest.raises(ValueError, match="codes"):
        statistic(matrix)


def test_codes_are_those_of_the_selected_layer(key, digits, monkeypatch):
    x = digits.x_train[:10]
    network = sufl.fit_branches(key, x, [{}, {"recipe": "fast", "mirror": True}], **SMALL)
    paper, (first, second) = network.branches[0].inner, network.branches[1].inner.inner.layers
    expected = [
        jax.vmap(paper.codes)(np.float32(x)),
        jax.vmap(first.codes)(np.float32(x)),
        jax.vmap(lambda sample: second.codes(first(sample)))(np.float32(x)),
    ]
    for index, maps in enumerate(expected):
        actual = sufl.extract_codes(sufl.Model(network, None), x, layer=index)
        assert np.allclose(actual, maps.reshape(-1, maps.shape[-1]), atol=1e-3)
    with pytest.raises(ValueError, match="layer must be below 3"):
        sufl.extract_codes(network, x, layer=3)
    monkeypatch.setattr(codes_module, "MAX_CODE_VALUES", 5 * expected[0][0].size)
    assert np.allclose(sufl.extract_codes(paper, x), expected[0][::2].reshape(-1, 4), atol=1e-3)


def test_ablate_scores_the_codes_of_the_validation_set(digits):
    scores = ["population-sparsity", "lifetime-sparsity", sufl.dispersal]
    table = sufl.ablate(digits, {"a": {}}, scores=scores, seeds=1, raw=True, C=0.1, **SMALL)
    data = digits.hold_out()
    layer = replace(sufl.fit_layer(jax.random.key(0), data.x_train, **SMALL), pooling=None)
    maps = sufl.extract_features(layer, data.x_test).reshape(-1, 4)
    for name, matrix in {"a": maps, "raw input": data.x_test.reshape(-1, 64)}.items():
        actual = [table.accuracy(name, score).mean for score in table.scores[1:]]
        assert np.allclose(actual, compute_expected(matrix), atol=1e-4)
