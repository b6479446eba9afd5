"""The views that layers and recipes pass to an objective."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sufl_jax as sufl
from sufl_jax.extractors.layer import get_layers
from sufl_jax.preprocessing import augmentation
from sufl_jax.preprocessing.views import Views
from sufl_jax.sklearn import SparseFiltering

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(12, 12, 12, 3), dtype=np.uint8)
SIGNALS = RNG.normal(size=(12, 40, 1)).astype(np.float32)
TABLE = RNG.normal(size=(200, 6)).astype(np.float32)
SMALL = {"num_filters": 4, "num_patches": 200}


def capture_patches(captured):
    """Return a learner that appends its patches to `captured`."""

    def learn(key, patches, num_filters):
        captured.append(np.asarray(patches))
        return sufl.learners.random_filters(key, patches, num_filters)

    return lambda key, patches, num_filters: learn(key, patches, num_filters)


def roll_sample(key, sample):
    """Translate cyclically by an even offset of up to 4 along the first axis."""
    return jnp.roll(sample, 2 * jax.random.randint(key, (), 0, 3), 0)


def flip_and_invert(key, sample):
    return 255 - augmentation.add_noise(key, sample[::-1])


@pytest.mark.parametrize(
    ("augment", "rows"),
    [
        (augmentation.color_jitter, np.arange(12)),
        (flip_and_invert, np.arange(12)[::-1]),
        (lambda key, sample: sample.at[:4].set(0), np.arange(12)),
    ],
)
def test_positions_are_located_despite_changes_of_value(key, augment, rows):
    actual = jax.jit(Views(augment, 2).locate)(key, IMAGES[0].astype("f"))
    expected = np.stack(np.meshgrid(rows, np.arange(12), indexing="ij"), -1)
    np.testing.assert_allclose(actual, [expected] * 2, atol=0.01)


def test_positions_are_located_in_a_resized_crop(key):
    views, ramps = Views(augmentation.resized_crop, 3), np.indices((12, 12), "f").transpose(1, 2, 0)
    expected = jax.jit(views.draw)(key, ramps)
    assert np.abs(expected - ramps[None]).max() > 1
    np.testing.assert_allclose(jax.jit(views.locate)(key, ramps), expected, atol=0.15)


def test_views_of_a_translated_image_show_the_same_pixels_preprocessed_alike(key):
    options = {"learner": capture_patches(seen := []), "patch_size": 3, "whiten": True} | SMALL
    layer = sufl.fit_layer(key, IMAGES, views=roll_sample, num_views=3, **options)
    views = seen[-1]
    assert views.shape == (3, 200, 27)
    assert np.mean(np.ptp(views, axis=0).max(axis=1) < 1e-4) > 0.85  # the others wrap around
    windows = layer.preprocessing(sufl.dense_patches(IMAGES, patch_size=3)).reshape(-1, 27)
    distances = np.abs(views[0, :, None] - np.asarray(windows)[None]).max(axis=2).min(axis=1)
    assert np.mean(distances < 1e-3) > 0.85


def test_deep_views_pass_through_the_earlier_layers(key):
    first = {"learner": "random", "patch_size": 3, "pooling": "mean", "grid": 5}
    second = {"learner": capture_patches(seen := []), "patch_size": 1, "views": roll_sample}
    stack = sufl.fit_stack(key, IMAGES, [first, second], **SMALL)
    maps = sufl.extract_features(stack.layers[0], IMAGES, flatten=False)
    cells = np.asarray(stack.layers[1].preprocessing(maps.reshape(-1, 4)))
    views = seen[-1]
    assert np.mean(np.abs(views[0] - views[1]).max(axis=1) < 1e-3) > 0.7
    assert np.mean(np.abs(views[0, :, None] - cells[None]).max(axis=2).min(axis=1) < 1e-3) > 0.7


def test_neighbors_are_adjacent_windows(key):
    ramps = np.tile(np.indices((9, 9), "f").transpose(1, 2, 0), (4, 1, 1, 1))
    options = {"learner": capture_patches(seen := []), "patch_size": 1, "contrast": False} | SMALL
    layer = sufl.fit_layer(key, ramps, views="neighbors", **options)
    offsets = (seen[-1][1] - seen[-1][0]) / np.asarray(layer.preprocessing.standardization.scale)
    assert {*map(tuple, offsets.round(2).tolist())} == {
        (row, column) for row in (-1, 0, 1) for column in (-1, 0, 1) if row or column
    }


def test_default_views_of_a_table_swap_values_within_columns(key):
    layer = sufl.fit_layer(key, TABLE, num_views=2, learner=capture_patches(seen := []))
    rows = np.asarray(layer.preprocessing(TABLE))
    assert np.isclose(seen[-1], rows[None], atol=1e-5).mean() == pytest.approx(0.7, abs=0.05)
    assert np.abs(seen[-1][:, :, None] - rows[None, None]).min(axis=2).max() < 1e-5


def test_signal_views_show_the_same_time_steps(key):
    options = {"banks": 2, "num_filters": 2, "learner": capture_patches(seen := [])}
    sufl.fit_signal(key, SIGNALS, views=roll_sample, **options)
    assert seen[-1].shape == (2, 512, 9)
    assert 0.6 < np.mean(np.ptp(seen[-1], axis=0).max(axis=1) < 1e-4) < 1  # edges differ


def measure_distance(filters, patches):
    first, second, _ = patches
    return jnp.mean(((first - second) @ filters.T) ** 2) / jnp.mean((first @ filters.T) ** 2)


@pytest.mark.parametrize(
    ("recipe", "samples", "options"),
    [
        ("paper", SIGNALS, {"patch_size": 5, "dilation": 2, "kind": "signal"} | SMALL),
        ("auto", TABLE, SMALL),
        ("signal", SIGNALS, {"banks": 2, "num_filters": 2, "views": "neighbors"}),
        ("fast", IMAGES, {"middle": {"num_filters": 4}, "components": 4} | SMALL),
        *(
            pytest.param(recipe, IMAGES, options | SMALL, marks=pytest.mark.slow)
            for recipe, options in [
                ("auto", {}),
                ("best", {"components": 4}),
                ("sarm", {"learner": "l2-sparse-filtering"}),
                ("branches", {"branches": [{"patch_size": 3}, {"patch_size": 4, "stride": 2}]}),
            ]
        ),
    ],
)
def test_recipes_pass_views_to_every_learned_layer(key, recipe, samples, options):
    options = options | {"objective": measure_distance, "num_views": 3, "max_steps": 3}
    extractor = sufl.fit_extractor(key, samples, recipe=recipe, **options)
    histories = [layer.history for layer in get_layers(extractor) if len(layer.history)]
    assert len(histories) >= {"signal": 0, "fast": 2, "sarm": 2, "best": 6}.get(recipe, 1)
    assert all(0 < history[-1] < history[0] for history in histories)
    assert np.isfinite(sufl.extract_features(extractor, samples)).all()


def test_views_are_equal_under_jit_and_the_control_is_untrained(key):
    options = {"objective": "slowness", "max_steps": 2, "patch_size": 3} | SMALL
    method = sufl.make_method(**options)
    eager, traced = method.extractor(key, IMAGES), jax.jit(method.extractor)(key, IMAGES)
    np.testing.assert_allclose(traced.history, eager.history, rtol=1e-2)
    expected = sufl.fit_layer(key, IMAGES, learner="random", patch_size=3, **SMALL).filters
    np.testing.assert_array_equal(method.control(key, IMAGES).filters, expected)


def test_variants_with_and_without_views_share_one_control():
    data = sufl.Dataset.from_training_set(TABLE, TABLE[:, 0] > 0)
    variants = {"plain": {}, "views": {"objective": "vicreg"}}
    table = sufl.ablate(data, variants, seeds=1, max_steps=2, classifier="ridge", num_filters=4)
    assert table.controls == dict.fromkeys(["plain", "views", "random"], "random")


def test_estimator_passes_view_options():
    options = {"objective": measure_distance, "max_steps": 3, "options": {"num_views": 3}}
    history = SparseFiltering(4, **options, random_state=0).fit(TABLE).extractor_.history
    assert history[-1] < history[0]


def test_middle_options_apply_to_the_deep_branches_of_best(key):
    method = sufl.make_method("best", middle_options={"num_filters": 5}, num_filters=4)
    shapes = jax.eval_shape(lambda: sufl.get_parameters(method.extractor(key, IMAGES)))
    assert [name for name, array in shapes.items() if len(array) == 5] == [
        f"branches.{index}.inner.layers.1.filters" for index in (0, 1)
    ]


@pytest.mark.slow
def test_views_give_the_same_losses_on_several_devices(python):
    code = """if True:
        import sys, jax, numpy as np, sufl_jax as sufl
        jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
        images = np.random.default_rng(0).random((9, 8, 8))
        options = {"objective": "info-nce", "num_patches": 1030, "num_filters": 4, "max_steps": 2}
        print(*sufl.fit_layer(jax.random.key(0), images, **options).history)"""
    one, three = (np.float64(python("-c", code, count).split()) for count in (1, 3))
    np.testing.assert_allclose(three, one, rtol=1e-3)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (IMAGES, {"objective": "vicreg", "num_views": 1}, "num_views must be .* at least 2"),
        (IMAGES, {"views": "blur"}, "unknown views 'blur'"),
        (IMAGES, {"views": lambda key, image: image[1:]}, "must preserve the shape"),
        (IMAGES, {"num_views": 2, "learner": "kmeans"}, "learner with an objective"),
        (TABLE, {"num_views": 2}, "multiview-sparse-filtering"),
        (TABLE, {"views": "noise"}, "requires images or signals"),
        (TABLE, {"views": lambda key, row: row / 0}, "the views contain NaN"),
    ],
)
def test_invalid_view_options_are_rejected(key, samples, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_layer(key, samples, **SMALL, **options)
