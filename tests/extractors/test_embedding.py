"""`fit_embedding` against a float64 eigenproblem, and as an extractor like the others."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import sufl_jax as sufl
from sufl_jax.core.progress import ignore_progress
from sufl_jax.extractors import embedding_fit, reduced_views
from sufl_jax.extractors.label_free import select_mirroring_without_labels
from sufl_jax.inputs.training_rows import Copies, append_copies
from sufl_jax.preprocessing.views import swap_columns
from sufl_jax.sklearn import PatchFeatures

SMALL = {"num_filters": 8, "patch_size": 3, "max_steps": 0}


def redraw_nuisance(key, row):
    return row.at[3:].set(jax.random.normal(key, (len(row) - 3,)))


@pytest.fixture(scope="module")
def images(digits):
    return digits.x_train[:60]


@pytest.fixture(scope="module")
def layer(images):
    return sufl.fit_layer(jax.random.key(0), images, **SMALL)


@pytest.fixture(scope="module")
def embedding(layer, images):
    return sufl.fit_embedding(jax.random.key(0), layer, images, dimension=12)


def test_axes_solve_the_generalized_eigenproblem(rng):
    views = rng.normal(size=(1, 200, 6)) * np.linspace(2, 0.5, 6) + rng.normal(size=(3, 200, 6))
    reduced = reduced_views.ReducedViews(None, np.split(np.float32(views), [130], axis=1))
    actual = embedding_fit.solve_invariant_axes(reduced, 4, 0.1, 2.0)
    products = np.einsum("vnd,wne->vwde", views, views) / 200
    total, between = np.trace(products) / 3, (products.sum((0, 1)) - np.trace(products)) / 6
    values, axes = scipy.linalg.eigh(between, total + 0.1 * np.trace(total) / 6 * np.eye(6))
    expected = (axes * values**2)[:, :1:-1]
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-5)


@pytest.mark.parametrize("objective", [None, "info-nce"])
def test_nuisance_columns_are_projected_out(key, rng, objective, monkeypatch):
    monkeypatch.setattr(reduced_views, "BLOCK_ROW_COUNT", 900)  # several blocks
    rows = rng.normal(size=(1000, 12)).astype("f")
    options = {"objective": objective, "max_steps": 20} if objective else {}
    raw = sufl.fit_extractor(key, rows, recipe="raw")
    fitted = sufl.fit_embedding(key, raw, rows, dimension=3, views=redraw_nuisance, **options)
    features, signal = np.asarray(sufl.extract_features(fitted, rows)), rows[:, :3]
    signal = signal / np.linalg.norm(signal, axis=1, keepdims=True)
    assert np.corrcoef((features @ features.T).ravel(), (signal @ signal.T).ravel())[0, 1] > 0.95


def test_subspace_contains_the_principal_axes_of_wide_features(rng):
    axes = np.linalg.qr(rng.normal(size=(300, 10)))[0]
    features = 5 + rng.normal(size=(120, 10)) @ axes.T + 0.01 * rng.normal(size=(120, 300))
    basis, offset = reduced_views._fit_subspace(np.float32(features), sufl.bind(jnp.asarray))
    np.testing.assert_allclose(basis.T @ basis, np.eye(22), atol=0.01)
    np.testing.assert_allclose(np.linalg.norm(axes.T @ basis, axis=1), 1, atol=0.01)
    np.testing.assert_allclose(offset, features.mean(axis=0) @ basis, atol=1e-3)


def test_features_follow_the_formula_in_any_batch(embedding, layer, images):
    scaling, inner = embedding.scaling, np.float64(sufl.extract_features(layer, images))
    expected = ((inner - scaling.mean) * scaling.scale) @ embedding.matrix - embedding.offset
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert expected.shape == (60, 12)
    np.testing.assert_allclose(sufl.extract_features(embedding, images), expected, atol=1e-3)
    single = jax.jit(lambda pytree, image: pytree(image))(embedding, np.float32(images[7]))
    np.testing.assert_allclose(single, expected[7], atol=1e-3)


def test_traced_fit_gives_the_same_similarities(embedding, layer, images):
    images = np.float32(images)  # integer views are rounded outside a trace

    def compute_similarities(key):
        features = sufl.extract_features(sufl.fit_embedding(key, layer, images), images)
        return features @ features.T

    key = jax.random.key(0)
    traced, eager = jax.jit(compute_similarities)(key), compute_similarities(key)
    np.testing.assert_allclose(traced, eager, atol=0.01)


def test_parameters_include_the_projection_and_have_gradients(embedding, images):
    def compute_loss(parameters):
        return sufl.extract_features(sufl.set_parameters(embedding, parameters), images[:4]).sum()

    gradients = jax.jit(jax.grad(compute_loss))(sufl.get_parameters(embedding))
    assert gradients.keys() == {"inner.filters", "matrix", "offset"}
    assert all(np.isfinite(each).all() and np.any(each) for each in gradients.values())


def test_models_save_and_export(key, images, digits, tmp_path):
    options = SMALL | {"embedding": {"dimension": 12}, "classifier": "ridge"}
    model = sufl.fit_model(key, images, digits.y_train[:60], **options)
    assert model.describe_settings()["embedding"] == "12 dimensions"
    sufl.save(tmp_path / "model.sufl", model)
    expected = model.predict_proba(images)
    np.testing.assert_array_equal(
        sufl.load(tmp_path / "model.sufl").predict_proba(images), expected
    )
    sufl.export(tmp_path / "model.jax", model)
    program = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    np.testing.assert_allclose(program.call(np.float32(images)), expected, atol=1e-3)


def test_every_interface_gives_the_same_embedding(key, embedding, images, command, tmp_path):
    expected = sufl.extract_features(embedding, images)
    options = SMALL | {"embedding.dimension": 12}
    labeled = sufl.fit_extractor(key, images, labels=np.arange(60) % 2, **options)
    np.testing.assert_array_equal(sufl.extract_features(labeled, images), expected)
    estimator = PatchFeatures(8, patch_size=3, max_steps=0, random_state=0)
    features = estimator.set_params(embedding={"dimension": 12}).fit_transform(images)
    np.testing.assert_array_equal(features, expected)
    np.savez(tmp_path / "data.npz", x=images, y=np.arange(60) % 2)
    flags = "--filters=8", "--patch-size=3", "--set=max_steps=0", "--embedding", "--no-labels"
    assert command("fit", tmp_path / "data.npz", *flags, "--out", tmp_path / "model")[0] == 0
    assert isinstance(sufl.load(tmp_path / "model").extractor, sufl.Embedding)


def test_the_control_embeds_random_filters(key, images):
    method = sufl.make_method(embedding=True, **SMALL | {"max_steps": 2})
    control = method.control(key, images)
    untrained = sufl.fit_layer(key, images, **SMALL)
    np.testing.assert_array_equal(control.inner.filters, untrained.filters)


def test_signals_and_large_offsets(key, rng):
    signals = 1e6 + np.sin(np.arange(64) * rng.uniform(0.2, 1, (40, 1)))[..., None]
    options = {"recipe": "signal", "banks": 2, "num_filters": 4, "learner": "random"}
    extractor = sufl.fit_extractor(key, signals, embedding=True, **options)
    features = np.asarray(sufl.extract_features(extractor, signals))
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-4)
    assert abs(features.mean(axis=0)).max() < 0.5


def test_flips_are_averaged_only_if_they_change_little(key, photos, digits):
    options = {"num_filters": 8, "components": 16, "num_patches": 500, "learner": "random"}
    photos = 0.55 * photos + 0.45 * photos[:, :, ::-1]
    fitted = sufl.fit_second_order(key, photos, grid=1, **options)
    assert isinstance(select_mirroring_without_labels(fitted, photos), sufl.Mirrored)
    fitted = sufl.fit_second_order(key, digits.x_train[:128], **options)
    selected = select_mirroring_without_labels(fitted, digits.x_train[:128])
    assert isinstance(selected, sufl.Stack)
    assert not selected.advice.may_mirror


def test_an_embedding_can_be_mirrored(embedding, images):
    features = [sufl.extract_features(embedding, each) for each in (images, images[:, :, ::-1])]
    actual = sufl.extract_features(sufl.mirrored(embedding), images)
    np.testing.assert_allclose(actual, np.mean(features, axis=0), atol=1e-3)


def test_table_views_of_large_values_stay_in_range(key, rng):
    rows = np.float32(rng.uniform(1e5, 2e5, (50, 3)))
    views = append_copies(key, rows, Copies(sufl.bind(swap_columns, donors=rows), 1))
    assert np.isin(views, rows).all()


def test_ablation_compares_an_embedding_with_its_control(digits):
    variants = {"embedded": {"embedding": {"dimension": 16}}}
    table = sufl.ablate(digits.subset(12), variants, seeds=1, **SMALL | {"max_steps": 2})
    accuracies = [each["cells"][0]["accuracy"] for each in table.to_dict()["variants"].values()]
    assert len(accuracies) == 2
    assert min(accuracies) > 0.5


MEMORY_SCRIPT = r"""
import re, numpy as np, jax, sufl_jax as sufl
images = np.random.default_rng(0).integers(256, size=(12_000, 16, 16), dtype="u1")
key, options = jax.random.key(0), {"num_filters": 150, "patch_size": 3, "grid": 7}
with sufl.resources(memory="1.5GB"):
    layer = sufl.fit_layer(key, images, learner="random", num_patches=1000, **options)
    print(*sufl.fit_embedding(key, layer, images).matrix.shape)
print(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
"""
DEVICE_SCRIPT = """
import sys, numpy as np, jax, sufl_jax as sufl
jax.config.update("jax_num_cpu_devices", 2)
images = sufl.data.load("digits").x_train[:60]
options = {"num_filters": 8, "patch_size": 3, "max_steps": 0, "embedding.dimension": 12}
extractor = sufl.fit_extractor(jax.random.key(0), images, **options)
np.save(sys.argv[1], sufl.extract_features(extractor, images))
print(len(set(sufl.cluster_samples(jax.random.key(0), images, 3, recipe=extractor))))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_stays_within_the_budget(python):
    feature_count, dimension, peak_kilobytes = map(int, python("-c", MEMORY_SCRIPT).split())
    assert (feature_count, dimension) == (7350, 512)  # the views have 1.06 GB of features
    assert 1024 * peak_kilobytes < 1.5e9


@pytest.mark.slow
def test_two_devices_give_the_same_similarities(python, embedding, images, tmp_path):
    assert python("-c", DEVICE_SCRIPT, tmp_path / "features.npy").strip() == "3"
    actual, expected = np.load(tmp_path / "features.npy"), sufl.extract_features(embedding, images)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=0.01)


def test_only_max_count_samples_are_extracted(key, layer, images):
    reduced, indices = embedding_fit.extract_views(
        key, layer, images, ignore_progress, max_count=20
    )
    assert len(set(indices)) == sum(block.shape[1] for block in reduced.blocks) == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dimension": 0}, "dimension"),
        ({"num_views": 1}, "num_views"),
        ({"max_steps": 3}, "closed-form embedding has no option max_steps"),
        ({"objective": "info-nce", "steps": 3}, "no option steps"),
        ({"objective": lambda matrix, views: jnp.nan * matrix.sum()}, "not finite"),
    ],
)
def test_invalid_options_are_rejected(key, layer, images, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.fit_embedding(key, layer, images, **options)
