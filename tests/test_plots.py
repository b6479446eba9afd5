from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sufl_jax as sufl
from sufl_jax.sklearn import RandomFilters

RELEASED = Path(__file__).parent / "released"


def load_released(name):
    return sufl.load(RELEASED / f"{name}.sufl")


@pytest.mark.parametrize("name", ["3/auto", "3/pcanet", "3/recordings", "3/table", "4/embedding"])
def test_model_and_its_extractor_give_the_same_plot(name, tmp_path):
    model = load_released(f"format{name}")
    figures = [sufl.plots.plot_filters(item) for item in (model, model.extractor)]
    first, second = (sufl.plots.save_figure(each, tmp_path / "filters.png") for each in figures)
    assert first == second
    assert figures[0].axes[0].has_data()
    assert figures[0]._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("width", "patch_size", "shape"),
    [(16, None, (11, 11)), (27, None, (9, 9, 3)), (5, None, (4, 5)), (16, (2, 8), (7, 19))],
)
def test_result_is_drawn_in_its_patch_shape(rng, width, patch_size, shape):
    result = sufl.Result(rng.normal(size=(4, width)), sufl.encoders.absolute)
    [image] = sufl.plots.plot_filters(result, patch_size=patch_size).axes[0].images
    assert image.get_array().shape == shape


def test_transformer_is_drawn_as_its_normalized_filters(rng):
    transformer = RandomFilters(4).fit(rng.normal(size=(20, 3)))
    [image] = sufl.plots.plot_filters(transformer).axes[0].images
    filters = transformer.components_
    assert np.allclose(image.get_array(), filters / abs(filters).max(axis=1, keepdims=True))


def test_loss_plot_has_each_scalar_aux_value_and_each_layer():
    solution = sufl.minimize(lambda w: (jnp.sum(w**4), {"first": w[0], "all": w}), jnp.ones(2))
    panels = {a.get_ylabel(): a.lines[0].get_ydata() for a in sufl.plots.plot_loss(solution).axes}
    assert list(panels) == ["loss", "first"]
    assert np.array_equal([*panels.values()], [solution.history, solution.aux["first"]])
    stack = load_released("format3/sarm").extractor
    for line, layer in zip(sufl.plots.plot_loss(stack).axes[0].lines, stack.layers, strict=True):
        assert np.array_equal(line.get_ydata(), layer.history)


@pytest.mark.parametrize(
    ("function", "name", "options", "message"),
    [
        ("plot_filters", "scattering", {}, "Scattering extractor has no filters"),
        ("plot_filters", "fast", {"layer": 2}, "layer must be below the layer count 2"),
        ("plot_filters", "paper", {"patch_size": 5}, "applies only to a Result"),
        ("plot_loss", "pcanet", {}, "no loss history"),
        ("plot_confusion", "paper", {}, "must be a sufl.Outcome"),
    ],
)
def test_nothing_to_draw_is_an_error(function, name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(sufl.plots, function)(load_released(f"format3/{name}"), **options)


def test_batched_or_mismatched_result_is_rejected():
    result = sufl.Result(np.ones((4, 16)), sufl.encoders.absolute)
    with pytest.raises(ValueError, match="does not match filters of length 16"):
        sufl.plots.plot_filters(result, patch_size=3)
    with pytest.raises(ValueError, match="are a batch"):
        sufl.plots.plot_filters(jax.tree.map(lambda leaf: np.stack([leaf] * 2), result))
