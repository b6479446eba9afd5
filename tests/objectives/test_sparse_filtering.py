from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

from sufl_jax import bind, objectives
from sufl_jax.objectives import sparse_filtering
from sufl_jax.objectives.sparse_filtering_loss import compute_objective, compute_tiled_objective


def make_problem(scale=1.0, blank=0):
    rng = np.random.default_rng(0)
    x = reference.normalize_contrast(rng.integers(0, 256, (101, 6))).astype(np.float32)
    x[:blank] = 0
    return (scale * rng.normal(size=(5, 6))).astype(np.float32), x


def assert_matches(filters, x, options, reference_options):
    value, grad = jax.value_and_grad(sparse_filtering)(filters, x, **options)
    exact = partial(reference.objective, x=x, **reference_options)
    assert value == pytest.approx(exact(filters.astype(float)), rel=1e-5)
    assert (
        reference.relative_error(grad, reference.compute_complex_step_gradient(exact, filters))
        < 1e-3
    )


@pytest.mark.parametrize("tile_size", [None, 1, 7])
@pytest.mark.parametrize("scale", [1.0, 1e-4, 1e-5])
@pytest.mark.parametrize("blank", [0, 91])
def test_value_and_gradient_match_float64(tile_size, scale, blank):
    assert_matches(*make_problem(scale, blank), {"tile_size": tile_size}, {})


@pytest.mark.parametrize(
    ("options", "reference_options"),
    [
        ({"activation": objectives.rectifier}, {"activation": lambda z: z * (z.real > 0)}),
        ({"activation": objectives.log_activation}, {"activation": lambda z: np.log(1 + z * z)}),
        ({"sparsity": bind(objectives.lp_over_lq, p=0.5, q=4)}, {"p": 0.5, "q": 4}),
        ({"sparsity": objectives.lp_over_lq}, {}),
        ({"penalty": objectives.l1_penalty}, {"penalty": lambda w: (w * np.sign(w.real)).sum()}),
        ({"penalty": objectives.no_penalty}, {"penalty": lambda w: 0}),
    ],
)
def test_custom_components_match_float64(options, reference_options):
    decay = {"weight_decay": 0.5}
    assert_matches(
        *make_problem(blank=10), options | decay | {"tile_size": 16}, reference_options | decay
    )


@pytest.mark.parametrize("tile_size", [7, 50])
@pytest.mark.parametrize(
    "components",
    [
        {},
        {"activation": objectives.log_activation},
        {"sparsity": objectives.lp_over_lq, "penalty": objectives.l1_penalty},
    ],
)
def test_tiled_objective_matches_the_papers_value_and_gradient(
    components, tile_size, float32_responses
):
    arguments = *map(jnp.asarray, make_problem(blank=10)), 0.5
    defaults = {"activation": objectives.soft_absolute, "sparsity": objectives.l1_over_l2}
    options = {name: bind(function) for name, function in (defaults | components).items()}
    expected, expected_gradient = jax.value_and_grad(compute_objective)(*arguments, **options)
    tiled = partial(compute_tiled_objective, tile_size=tile_size, **options)
    value, gradient = jax.value_and_grad(tiled)(*arguments)
    assert [value, tiled(*arguments)] == pytest.approx([float(expected)] * 2, rel=1e-5)
    assert reference.relative_error(gradient, expected_gradient) < 1e-4


def test_rectifier_with_a_low_power_has_a_finite_gradient():
    components = {
        "activation": objectives.rectifier,
        "sparsity": bind(objectives.lp_over_lq, p=0.5),
    }
    assert np.isfinite(jax.grad(sparse_filtering)(*make_problem(blank=10), **components)).all()


def test_tiles_keep_gradients_for_patches_and_second_derivatives():
    filters, x = make_problem()

    def compute_derivatives(tile_size):
        loss = partial(sparse_filtering, tile_size=tile_size)
        return jax.grad(loss, 1)(filters, x), jax.jvp(
            jax.grad(lambda w: loss(w, x)), (filters,), (filters[::-1],)
        )[1]

    for tiled, untiled in zip(compute_derivatives(16), compute_derivatives(101), strict=True):
        assert reference.relative_error(tiled, untiled) < 1e-3


@pytest.mark.parametrize("activation", [objectives.soft_absolute, objectives.log_activation])
def test_temporaries_stay_small_at_full_size(activation):
    if jax.default_backend() != "cpu":
        pytest.skip("accelerators use large tiles")
    shapes = [jax.ShapeDtypeStruct((rows, 108), jnp.float32) for rows in (800, 100_003)]
    loss = jax.jit(jax.value_and_grad(partial(sparse_filtering, activation=activation)))
    assert loss.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 150e6


def test_width_mismatch_error_reports_both_shapes():
    filters, x = make_problem()
    with pytest.raises(ValueError, match=r"\(6, 5\).*\(101, 6\)"):
        sparse_filtering(filters.T, x)
