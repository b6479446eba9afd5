import jax
import numpy as np
import pytest
import reference
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

import sufl_jax as sufl
from sufl_jax import encoders, learners
from sufl_jax.registry import COMPONENTS


@pytest.fixture(scope="module")
def planted():
    return reference.make_sparse_data(np.random.default_rng(0), 24, 16, 4000)


def test_kmeans_matches_scikit_learn_from_the_same_init(key, planted):
    x = planted[1] + 100
    result = learners.learn_kmeans(key, x, 24, init=x[:24], max_steps=5)
    expected = KMeans(24, init=x[:24], max_iter=5, tol=0).fit(x.astype(float))
    assert np.allclose(result.filters, expected.cluster_centers_, atol=0.02)
    assert np.all(np.diff(result.history) < 0)


def test_omp_recovers_single_atoms(key, rng):
    atoms, x = reference.make_sparse_data(rng, 6, 16, 4000, active=1)
    assert (
        reference.compute_best_cosines(atoms, learners.learn_omp(key, x, 24).filters).min() > 0.99
    )


def test_pca_matches_scikit_learn_and_stops_at_the_rank(key, planted):
    x = planted[1] + 3
    assert np.allclose(learners.learn_pca(key, x, 4).filters, PCA(4).fit(x).components_, atol=1e-3)
    with pytest.warns(UserWarning, match="15 filters, not 24"):
        learners.learn_pca(key, x - x.mean(1, keepdims=True), 24)


def test_ica_unmixes_sources(key, rng):
    sources = rng.laplace(size=(4000, 5))
    x = sources @ rng.normal(size=(5, 5))
    recovered = x @ np.array(learners.learn_ica(key, x, 5).filters).T
    assert reference.compute_best_cosines(sources.T, recovered.T).min() > 0.99


def test_reconstruction_ica_keeps_unit_rows_that_reconstruct(key, planted):
    x = sufl.fit_whitening(planted[1])(planted[1])
    result = learners.learn_ica(key, x, 32)
    assert np.allclose(np.linalg.norm(result.filters, axis=1), 1, atol=1e-4)
    assert reference.relative_error(x @ result.filters.T @ result.filters / 2, x) < 0.2


@pytest.mark.parametrize(("method", "steps"), [("minibatch", 30), ("gradient", 150)])
@pytest.mark.usefixtures("xla_optimizations")
def test_dictionary_learning_recovers_planted_atoms(key, planted, method, steps):
    atoms, x = planted
    result = sufl.learn_dictionary(key, x[:1500], 24, l1_weight=0.8, method=method, max_steps=steps)
    assert reference.compute_best_cosines(atoms, result.filters).min() > 0.98
    assert np.allclose(np.linalg.norm(result.filters, axis=1), 1, atol=1e-5)
    expected = sufl.sparse_code(result.filters, x[:9], l1_weight=0.8)
    assert np.array_equal(sufl.sparse_code(result, x[:9]), expected)


@pytest.mark.parametrize(
    "learn", [learners.learn_kmeans, learners.learn_omp, sufl.learn_dictionary]
)
def test_unused_atoms_are_redrawn_from_the_data(key, planted, learn):
    x = np.zeros((100, 16), np.float32)
    x[:10, :8] = planted[1][:10, :8]
    unusable = np.tile(100 * np.eye(16)[-1], (24, 1))
    filters = np.asarray(learn(key, x, 24, init=unusable, max_steps=2).filters)
    assert np.isfinite(filters).all()
    assert np.abs(filters[:, -1]).max() < 1e-3


def test_lista_halves_the_error_of_three_steps(key, planted):
    atoms, x = planted
    lista, validation = sufl.train_lista(key, atoms, x[:3500], max_steps=5), x[3500:]
    exact = np.asarray(sufl.sparse_code(atoms, validation))
    error = reference.relative_error(lista.encoder(lista.filters, validation), exact)
    for method in ("ista", "fista"):
        approximate = sufl.sparse_code(atoms, validation, method=method, max_steps=3)
        assert error < 0.5 * reference.relative_error(approximate, exact)


def test_psd_predicts_its_codes_better_than_a_0_arm(key, planted):
    result, validation = learners.learn_psd(key, planted[1][:3500], 24), planted[1][3500:]
    exact = np.asarray(sufl.sparse_code(result, validation))
    error = reference.relative_error(result.encoder(result.filters, validation), exact)
    assert error < reference.relative_error(
        encoders.arm(result.filters, validation, steps=0), exact
    )


def test_the_autoencoder_reconstructs_better_at_the_target_activation(key, planted):
    result = learners.learn_autoencoder(key, planted[1], 24, target_activation=0.1, max_steps=8)
    assert result.history[-1] < 0.8 * result.history[0]
    assert result.encoder(result.filters, planted[1]).mean() == pytest.approx(0.1, abs=0.04)


def test_the_rbm_finds_planted_atoms_at_the_target_activation(key, rng):
    atoms, x = reference.make_sparse_data(rng, 6, 16, 4000, active=1)
    result = learners.learn_rbm(key, x, 24, target_activation=0.05, max_steps=8)
    assert reference.compute_best_cosines(atoms, result.filters).min() > 0.9
    assert result.encoder(result.filters, x).mean() == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize("learn", [learners.learn_rbm, learners.learn_autoencoder])
def test_narrow_sparse_layers_encode_both_signs(key, planted, learn):
    result, x = learn(key, planted[1], 24, max_steps=2), planted[1][:50]
    codes, opposite = (result.encoder(result.filters, rows) for rows in (x, -x))
    assert np.allclose(np.roll(codes, 24, axis=1), opposite, atol=1e-5)
    assert not np.allclose(codes, opposite, atol=0.01)


@pytest.mark.filterwarnings("ignore:PCA returns")
@pytest.mark.parametrize("name", COMPONENTS["learner"])
def test_every_registered_learner_fits_and_round_trips(key, digits, name, tmp_path):
    """Each learner handles real and blank images, has a control, and can be saved and loaded."""
    images = digits.x_train[:64]
    options = {"learner": name, "num_filters": 6}
    options |= {} if name in ("random", "patches", "pca") else {"max_steps": 2}
    layer, control = (
        sufl.fit_layer(key, images, **options),
        sufl.make_method(**options).control(key, images),
    )
    features = sufl.extract_features(layer, images)
    assert np.ptp(features, axis=0).min() > 0
    assert control.encoder.function is layer.encoder.function
    assert jax.tree.structure(control.preprocessing) == jax.tree.structure(layer.preprocessing)
    assert np.allclose(control.filters, layer.filters) == (name == "random")

    sufl.save(tmp_path / "layer", layer)
    assert np.array_equal(sufl.extract_features(sufl.load(tmp_path / "layer"), images), features)
    blank = sufl.fit_layer(key, 0 * images, **options)
    assert np.isfinite(sufl.extract_features(blank, 0 * images)).all()


@pytest.mark.parametrize("encoder", COMPONENTS["encoder"])
def test_every_registered_encoder_encodes_table_rows(key, planted, encoder):
    table = planted[1][:50]
    layer = sufl.fit_layer(key, table, num_filters=6, learner="patches", encoder=encoder)
    features = sufl.extract_features(layer, table)
    assert np.ptp(features, axis=0).max() > 0
    assert np.allclose(sufl.extract_features(layer, table[7:8]), features[7], atol=1e-5)


@pytest.mark.parametrize("encoder", [None, "arm", "lasso"])
def test_a_layers_encoder_keeps_the_learned_penalty(key, planted, encoder):
    options = {"learner": "dictionary", "l1_weight": 0.3, "max_steps": 0, "encoder": encoder}
    assert sufl.fit_layer(key, planted[1], **options).encoder.options["l1_weight"] == 0.3
