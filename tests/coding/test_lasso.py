import jax
import numpy as np
import pytest
import reference
from sklearn.linear_model import Lasso

import sufl_jax as sufl
from sufl_jax import encoders

METHODS = ["auto", "admm", "fista", "ista", "descent"]


@pytest.fixture(scope="module")
def problem():
    return reference.make_sparse_data(np.random.default_rng(0), 24, 12, 41)


def compute_suboptimality(atoms, x, codes, weight, positive=False):
    solver = Lasso(
        weight / x.shape[1], fit_intercept=False, positive=positive, tol=1e-10, max_iter=10**6
    )
    best = reference.lasso_loss(atoms, x, solver.fit(atoms.T, x.T.astype(float)).coef_, weight)
    return (reference.lasso_loss(atoms, x, codes, weight) / best - 1).max()


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_every_row_is_within_the_tolerance_of_the_optimum(problem, method, nonnegative):
    codes = sufl.sparse_code(*problem, l1_weight=0.5, method=method, nonnegative=nonnegative)
    assert compute_suboptimality(*problem, codes, 0.5, nonnegative) < 1e-4
    assert np.mean(codes == 0) > 0.5
    assert (codes.min() >= 0) == nonnegative


@pytest.mark.parametrize("method", METHODS)
def test_solvers_converge_for_a_dictionary_scaled_by_100(problem, method):
    atoms, x = problem
    assert (
        compute_suboptimality(
            100 * atoms, x, sufl.sparse_code(100 * atoms, x, l1_weight=10, method=method), 10
        )
        < 1e-4
    )


@pytest.mark.parametrize("seed", range(5))
def test_degenerate_atoms_and_zero_rows_converge(problem, seed):
    rng = np.random.default_rng(seed)
    atoms, x = problem[0] * rng.lognormal(size=(24, 1)), problem[1] * rng.lognormal(size=(41, 1))
    atoms[0], atoms[1], x[0] = 0, atoms[2], 0
    codes = sufl.sparse_code(atoms, x)
    assert not codes[0].any()
    assert compute_suboptimality(atoms, x[1:], codes[1:], 1.0) < 1e-4


def test_codes_do_not_depend_on_the_batch():
    atoms, x = reference.make_sparse_data(np.random.default_rng(0), 400, 12, 1031)
    codes = sufl.sparse_code(atoms, x)
    for row in (0, 700, 1030):
        assert np.allclose(sufl.sparse_code(atoms, x[row : row + 1]), codes[row], atol=1e-4)


def test_rows_with_dense_codes_are_solved_beside_sparse_ones(rng):
    atoms = reference.normalize_rows(rng.normal(size=(150, 80)))
    x = rng.normal(size=(100, 80)) * np.geomspace(0.5, 10, 100)[:, None]
    codes = np.asarray(sufl.sparse_code(atoms, x))
    assert np.count_nonzero(codes[0]) < 20 < 60 < np.count_nonzero(codes[-1])
    assert compute_suboptimality(atoms, x, codes, 1.0) < 1e-4


def test_the_k_arm_is_k_plus_one_ista_steps(problem):
    atoms, x = problem
    step, codes = 1 / np.linalg.norm(atoms, 2) ** 2, np.zeros((41, 24))
    for k in range(3):
        updated = codes + step * (x - codes @ atoms) @ atoms.T
        codes = np.sign(updated) * np.maximum(np.abs(updated) - step, 0)
        assert np.allclose(encoders.arm(atoms, x, steps=k), codes, atol=1e-5)
    assert np.allclose(sufl.sparse_code(atoms, x, method="ista", max_steps=3), codes, atol=1e-5)


def test_arm_gradient_matches_finite_differences(problem):
    atoms, x = problem
    direction = np.random.default_rng(1).normal(size=atoms.shape)

    def compute_energy(atoms):
        return (encoders.arm(atoms, x) ** 2).sum()

    slope = (
        compute_energy(atoms + 1e-3 * direction) - compute_energy(atoms - 1e-3 * direction)
    ) / 2e-3
    assert np.vdot(jax.grad(compute_energy)(atoms), direction) == pytest.approx(
        float(slope), rel=0.02
    )


def test_result_supplies_the_default_penalty(problem):
    atoms, x = problem
    result = sufl.Result(atoms, sufl.bind(encoders.lasso, l1_weight=0.5, nonnegative=True))
    assert compute_suboptimality(atoms, x, sufl.sparse_code(result, x), 0.5, True) < 1e-4
    assert compute_suboptimality(atoms, x, result.encoder(atoms, x), 0.5, True) < 1e-4


def test_transposed_dictionary_error_reports_both_shapes(problem):
    with pytest.raises(ValueError, match=r"\(12, 24\).*\(41, 12\)"):
        sufl.sparse_code(problem[0].T, problem[1])
