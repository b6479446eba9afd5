from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.objectives import sparse_filtering


@pytest.fixture(scope="module")
def x():
    return reference.make_sparse_data(np.random.default_rng(0), 8, 8, 300)[1]


def rosenbrock(w):
    return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2


def test_lbfgs_finds_the_rosenbrock_minimum():
    solution = sufl.minimize(rosenbrock, jnp.array([-1.2, 1.0]))
    assert np.allclose(solution.params, 1, atol=1e-3)
    assert np.all(np.diff(solution.history) < 0)
    assert solution.status != "step limit"


def test_step_limit_and_warm_start(key, x):
    first = sufl.learn_filters(key, x, 8, max_steps=3)
    assert (first.status, len(first.history)) == ("step limit", 4)
    assert first.history[-1] == pytest.approx(float(sparse_filtering(first.filters, x)), rel=1e-5)
    second = sufl.learn_filters(key, x, 8, max_steps=3, init=first.filters)
    assert second.history[0] == pytest.approx(first.history[-1], rel=1e-5)
    assert second.history[-1] < first.history[-1]


def test_relative_decrease_rule(key, x):
    result = sufl.learn_filters(key, x, 8, tolerance=1e-3)
    decreases = -np.diff(result.history) / result.history[1:]
    assert result.status == "converged"
    assert decreases[-3:].max() <= 1e-3 < decreases[-4]


def test_snapshots_equal_fits_with_fewer_steps(key, x):
    result = sufl.learn_filters(key, x, 8, max_steps=14, snapshots=[0, 3, 12])
    for step, filters in result.snapshots.items():
        assert np.array_equal(filters, sufl.learn_filters(key, x, 8, max_steps=step).filters)
    assert np.array_equal(result.snapshots[0], sufl.learners.random_filters(key, x, 8).filters)


def scaled_objective(filters, x, *, factor):
    return factor * sparse_filtering(filters, x)


@pytest.mark.parametrize("factor", [2.0**-20, 1e-6, 1e6])
def test_lbfgs_is_invariant_to_the_objective_scale(key, x, factor):
    """Compare only the first steps, since rounding leads later steps to different minima."""
    unscaled, other = (
        sufl.learn_filters(
            key, x, 8, objective=sufl.bind(scaled_objective, factor=f), max_steps=20
        ).history
        for f in (1.0, factor)
    )
    assert len(other) == len(unscaled) == 21
    assert (other[0] - other[1:4]) / factor == pytest.approx(unscaled[0] - unscaled[1:4], rel=0.01)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.1)])
def test_nan_objective_returns_the_last_finite_point(optimizer):
    def partial_loss(w):
        return jnp.where(w[0] < 2, jnp.sum((w - 5) ** 2), jnp.nan)

    solution = sufl.minimize(partial_loss, jnp.ones(2), optimizer=optimizer)
    assert solution.status == "not finite"
    assert solution.history[-1] == pytest.approx(float(partial_loss(solution.params)), rel=1e-5)


def test_zero_filters_are_reported(key, x):
    result = sufl.learn_filters(key, x, 8, init=np.zeros((8, 8)))
    assert result.status == "zero gradient"
    assert not np.any(result.filters)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()])
def test_optax_optimizers_reach_the_minimum(optimizer):
    solution = sufl.minimize(lambda w: 1 + jnp.sum((w - 2) ** 2), jnp.zeros(3), optimizer=optimizer)
    assert np.allclose(solution.params, 2, atol=0.02)


@pytest.mark.parametrize("wrap", [None, sufl.bind, partial, jax.tree_util.Partial])
def test_ten_values_of_lambda_compile_once(key, x, wrap):
    def fit(value):
        options = {"weight_decay": value}
        options = {"objective": wrap(sparse_filtering, **options)} if wrap else options
        return sufl.learn_filters(key, x, 8, max_steps=12, **options).history[0]

    starts = [fit(0.5)]
    with reference.record_compilations() as compilations:
        starts += [fit(value) for value in range(1, 10)]
    assert not compilations
    assert np.all(np.diff(starts) > 0)


def test_compilation_counter_records_one_compilation():
    with reference.record_compilations() as compilations:
        jax.jit(lambda x: x + 1)(1)
    assert len(compilations) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_filters": 0}, "num_filters"),
        ({"max_steps": -1}, "max_steps"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"init": np.ones((3, 3))}, "initial filters"),
        ({"objective": lambda filters, x: filters}, "scalar"),
        ({"objective": lambda filters, x: 0.0, "weight_decay": 1}, "no option weight_decay"),
    ],
)
def test_invalid_options_raise(key, x, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.learn_filters(key, x, **{"num_filters": 8} | options)


def affine_objective(params, x):
    errors = x @ params["filters"].T + params["bias"] - (2 * x[:, :2] + 5)
    return (errors**2).mean(), {"worst": abs(errors).max(), "bias": params["bias"]}


def test_a_pytree_of_parameters_with_auxiliary_values(key, x, tmp_path):
    result = sufl.learn_filters(key, x, 2, objective=affine_objective, init={"bias": np.zeros(2)})
    assert np.allclose(result.filters, 2 * np.eye(2, 8), atol=1e-2)
    assert np.allclose(result.params["bias"], 5, atol=1e-2)
    assert result.aux["bias"].shape == (len(result.history), 2)
    assert np.array_equal(result.aux["bias"][[0, -1]], [[0, 0], result.params["bias"]])
    sufl.save(tmp_path / "result", result)
    resumed = sufl.learn_filters(
        key, x, 2, objective=affine_objective, init=sufl.load(tmp_path / "result"), max_steps=0
    )
    assert np.array_equal(resumed.params["bias"], result.params["bias"])


def test_learned_parameters_are_bound_to_the_encoder_by_name(key, x):
    def init_params(key, filters):
        return {"filters": filters, "bias": jnp.ones(len(filters))}

    method = sufl.make_method(
        objective=affine_objective, init=init_params, encoder="sigmoid", num_filters=2
    )
    assert np.allclose(method.extractor(key, x).encoder.options["bias"], 5, atol=1e-2)
    assert np.array_equal(method.control(key, x).encoder.options["bias"], [1, 1])


@pytest.mark.parametrize(("optimizer", "draws"), [(None, 1), (optax.sgd(1e-3), 4)])
def test_key_is_constant_for_lbfgs_and_resampled_for_optax(key, x, optimizer, draws):
    def noisy_objective(filters, x, *, key):
        noise = jax.random.normal(key)
        return ((filters - noise) ** 4).sum(), noise

    result = sufl.learn_filters(
        key, x, 2, objective=noisy_objective, optimizer=optimizer, max_steps=3
    )
    assert (len(result.aux), len(set(result.aux.tolist()))) == (4, draws)


def test_optax_minibatches_reduce_the_full_batch_loss(key, x):
    def objective_with_batch_info(filters, batch):
        return sparse_filtering(filters, batch), (len(batch), batch.sum())

    options = {"optimizer": optax.adam(0.1), "batch_size": 64, "max_steps": 500}
    result = sufl.learn_filters(
        key, x, 8, objective=objective_with_batch_info, snapshots=[0], **options
    )
    assert (set(result.aux[0].tolist()), len(set(result.aux[1][:20].tolist()))) == ({64}, 20)
    best = sufl.learn_filters(key, x, 8).history
    assert best[0] - sparse_filtering(result.filters, x) > 0.6 * (best[0] - best[-1])
    assert sufl.learn_filters(key, x, 8, **options).history[0] == pytest.approx(result.history[0])
    with pytest.raises(ValueError, match="L-BFGS uses all rows"):
        sufl.learn_filters(key, x, 8, batch_size=64)
