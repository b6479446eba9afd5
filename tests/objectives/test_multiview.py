"""Objectives on views, against float64 references."""

import itertools

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

import sufl_jax as sufl
from sufl_jax import objectives

NAMES = ["info-nce", "vicreg", "slowness", "multiview-sparse-filtering"]
KEY, RNG = jax.random.key(0), np.random.default_rng(0)
VIEWS = RNG.normal(size=(1, 24, 5)) + 0.5 * RNG.normal(size=(3, 24, 5))
FILTERS = 0.4 * RNG.normal(size=(4, 5))


def normalize(values, axis):
    return values / np.linalg.norm(values, axis=axis, keepdims=True)


def compute_info_nce(codes):
    pairs = itertools.permutations(normalize(codes, 2), 2)
    return np.mean([-np.diag(log_softmax(a @ b.T / 0.2, axis=1)) for a, b in pairs])


def compute_pair_distance(codes):
    return np.mean([(a - b) ** 2 for a, b in itertools.combinations(codes, 2)])


def compute_vicreg(codes):
    matrices = [np.cov(view.T) for view in codes]
    hinge = np.mean([np.maximum(1 - np.sqrt(np.diag(m) + 1e-4), 0) for m in matrices])
    covariance = np.mean([2 * np.sum(np.triu(m, 1) ** 2) / len(m) for m in matrices])
    return 25 * compute_pair_distance(codes) + 25 * hinge + covariance


def compute_slowness(codes):
    matrix = np.corrcoef(np.concatenate(codes).T)
    distance = compute_pair_distance(codes / codes.std(axis=(0, 1)))
    return distance / 2 + 0.1 * 2 * np.sum(np.triu(matrix, 1) ** 2) / len(matrix)


def compute_multiview_sparsity(codes):
    features = normalize(normalize(np.concatenate(codes), 0), 1).reshape(codes.shape)
    return np.sqrt(np.mean(features**2, axis=0)).sum() + 0.005 * np.sum(FILTERS**2)


@pytest.mark.parametrize("view_count", [2, 3])
@pytest.mark.parametrize(
    ("objective", "reference"),
    [
        (objectives.info_nce, compute_info_nce),
        (objectives.vicreg, compute_vicreg),
        (objectives.slowness, compute_slowness),
        (objectives.multiview_sparse_filtering, compute_multiview_sparsity),
    ],
)
def test_objective_matches_reference(objective, reference, view_count):
    views = VIEWS[:view_count]
    value_and_grad = jax.jit(jax.value_and_grad(objective))
    assert value_and_grad(FILTERS, views)[0] == pytest.approx(reference(views @ FILTERS.T), 1e-4)
    assert np.isfinite(value_and_grad(FILTERS, 0 * views)[1]).all()
    with pytest.raises(ValueError, match="num_views=2"):
        objective(FILTERS, views[0])


def test_info_nce_draws_negatives_within_groups():
    expected = np.mean([compute_info_nce(group) for group in np.split(VIEWS[:, :21], 3, axis=1)])
    actual = jax.jit(sufl.bind(objectives.info_nce_loss, group_size=10).__call__)(VIEWS[:, :23])
    assert actual == pytest.approx(expected, 1e-4)


def test_multiview_sparse_filtering_of_identical_views_is_sparse_filtering():
    actual = jax.jit(objectives.multiview_sparse_filtering)(FILTERS, VIEWS[[0, 0]])
    assert actual == pytest.approx(float(objectives.sparse_filtering(FILTERS, VIEWS[0])), 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_learned_filters_ignore_the_axes_that_differ_between_views(name):
    rng = np.random.default_rng(1)
    shared = np.broadcast_to(rng.laplace(size=(200, 3)), (2, 200, 3))
    views = np.concatenate([shared, rng.normal(size=(2, 200, 3))], axis=2)
    init = np.hstack([np.eye(3), 0.7 * np.eye(3)])  # a third of the squared norm is on noise
    filters = np.array(sufl.learn_filters(KEY, views, 3, objective=name, init=init).filters)
    assert np.sum(filters[:, 3:] ** 2) < 0.05 * np.sum(filters**2)


def test_minibatches_keep_the_views_of_a_row_together():
    def measure_offset(filters, views):
        assert views.shape == (2, 7, 5)
        return (filters**2).sum(), abs(views[1] - views[0] - 1).max()

    options = {"optimizer": optax.sgd(0.1), "batch_size": 7, "max_steps": 3}
    views = np.stack([VIEWS[0], VIEWS[0] + 1])
    assert sufl.learn_filters(KEY, views, 2, objective=measure_offset, **options).aux.max() < 1e-5


def test_random_filters_accept_views_and_sparse_filtering_rejects_them():
    expected = sufl.learners.random_filters(KEY, VIEWS[0], 2).filters
    np.testing.assert_array_equal(sufl.learners.random_filters(KEY, VIEWS, 2).filters, expected)
    with pytest.raises(ValueError, match="multiview-sparse-filtering"):
        sufl.learn_filters(KEY, VIEWS, 2)
