import numpy as np
import pytest
import reference
from scipy.spatial.distance import cdist
from scipy.special import expit

from sufl_jax import bind, encoders

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(5, 4)), RNG.normal(size=(6, 4))
Z, UNIT_Z, DISTANCES = X @ W.T, X @ reference.normalize_rows(W).T, cdist(X, W)


@pytest.mark.parametrize(
    ("encoder", "expected"),
    [
        (encoders.absolute, np.abs(Z)),
        (encoders.rectifier, Z.clip(0)),
        (encoders.split_threshold, np.hstack([UNIT_Z - 0.25, -UNIT_Z - 0.25]).clip(0)),
        (encoders.triangle, (DISTANCES.mean(1, keepdims=True) - DISTANCES).clip(0)),
        (encoders.hard_assignment, np.eye(5)[DISTANCES.argmin(1)]),
        (bind(encoders.sigmoid, bias=W[:, 0]), expit(Z + W[:, 0])),
    ],
)
def test_formulas_hold_for_any_leading_axes(encoder, expected):
    assert np.allclose(encoder(W, X.reshape(2, 3, 4)), expected.reshape(2, 3, -1), atol=1e-5)
    assert np.allclose(encoder(W, X[0]), expected[0], atol=1e-5)


def test_hard_assignment_breaks_ties_by_lowest_index():
    assert encoders.hard_assignment(np.ones((3, 2)), np.zeros(2)).tolist() == [1, 0, 0]
