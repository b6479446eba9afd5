import json
import re
import socket
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import on_devices
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.classifiers.hinge import sum_hinge_terms
from sufl_jax.core import devices
from sufl_jax.preprocessing.normalization import normalize_rows
from sufl_jax.runtime import streaming

FORMULAS = {
    "untiled": reference.objective,
    "tiled": reference.objective,
    "custom activation": partial(reference.objective, activation=lambda z: np.log(1 + z * z)),
    "opaque": lambda filters, x: on_devices.opaque_objective(filters, x.astype(float), np),
}


@pytest.fixture(scope="module")
def baseline():
    with devices.use_profile(devices.get_profile()._replace(tensor_cores=False)):
        return on_devices.collect_results()


def assert_matches_baseline(results, baseline, num_devices):
    assert_matches_formulas(results, num_devices)
    assert results["accuracy"] == pytest.approx(baseline["accuracy"], abs=0.005)
    assert np.allclose(results["kernel"], baseline["kernel"], atol=0.01)


def assert_matches_formulas(results, num_devices):
    filters, x = on_devices.make_problem()
    for name, formula in FORMULAS.items():
        value, gradient = results[name]
        assert value == pytest.approx(formula(filters.astype(float), x), rel=1e-5), name
        exact = reference.compute_complex_step_gradient(partial(formula, x=x), filters)
        assert reference.relative_error(gradient, exact) < 1e-5, name
    atoms = reference.normalize_rows(filters.astype(float))
    for _ in range(2):
        gains = x @ atoms.T
        atoms = reference.normalize_rows(
            (gains * (abs(gains) == abs(gains).max(1, keepdims=True))).T @ x
        )
    assert reference.relative_error(results["omp"], atoms) < 1e-5
    assert results["accuracy"] > 0.95
    for arguments, _, gathers in results["memory"]:
        assert arguments < 1.01
        assert not gathers
    assert results["memory"][0][1] < 0.1  # only the built-in objective bounds its temporaries
    assert max(results["block rows"]) < 3000 / len(results["block rows"]) + 64
    assert len(results["block rows"]) == num_devices


@pytest.mark.slow
def test_default_devices_match_the_formulas(baseline):
    assert_matches_formulas(baseline, jax.local_device_count())


@pytest.mark.parametrize("count", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_sharded_results_match_and_each_device_stores_one_shard(count, baseline, python):
    assert_matches_baseline(json.loads(python(on_devices.__file__, count)), baseline, count)


@pytest.mark.slow
def test_two_processes_return_identical_results(baseline, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    commands = [[on_devices.__file__, "2", port, index, tmp_path / index] for index in "01"]
    children = [subprocess.Popen([sys.executable, *c], stdout=subprocess.PIPE) for c in commands]
    try:
        outputs = [child.communicate(timeout=280)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    first, second = (json.loads(text.splitlines()[-1]) for text in outputs)
    assert first == second
    assert_matches_baseline(first, baseline, 2)
    assert "different rows" in first["mismatch error"]
    filters, x = on_devices.make_problem()
    assert first["local rows"] == [pytest.approx(reference.objective(filters, x[:1008])), 1, True]


def test_the_command_counts_the_devices(python, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "3")
    options = ["--filters", 32, "--steps", 5, "-C", 0.1, "--json"]
    assert json.loads(python("-m", "sufl_jax", "run", "digits", *options))["devices"] == 3


def build_fit_call(photos):
    loss = sufl.bind(sufl.objectives.sparse_filtering, tile_size=1000)
    learn = partial(sufl.learn_filters, num_filters=4, objective=loss)
    return learn, jax.random.key(0), jnp.ones((3000, 12))


def build_extraction_call(photos):
    options = {"learner": "random", "num_filters": 4, "components": 6, "num_patches": 500}
    options["mirror"] = True
    extractor = sufl.fit_extractor(jax.random.key(0), photos, recipe="fast", **options)
    return sufl.extract_features, extractor, photos


def build_svm_call(photos):
    params = (jnp.ones((3, 8)), jnp.ones(3)), sufl.bind(normalize_rows), 0.0
    columns = [jnp.ones(64), jnp.ones(64, int), jnp.ones(64)]
    return (
        partial(streaming._sum_block, term=sum_hinge_terms, tile_size=16),
        params,
        jnp.ones((64, 8)),
        columns,
    )


def build_encoder_call(photos):
    options = {"learner": "random", "num_filters": 4, "num_patches": 500}
    layer = sufl.fit_layer(jax.random.key(0), photos, encoder=lambda w, x: x @ w.T, **options)
    return sufl.extract_features, layer, photos


def build_kmeans_call(photos):
    return partial(sufl.learners.learn_kmeans, num_filters=4), jax.random.key(0), jnp.ones((99, 3))


@pytest.mark.parametrize(
    "build_call",
    [build_fit_call, build_extraction_call, build_svm_call, build_encoder_call, build_kmeans_call],
)
def test_stages_lower_for_accelerators_in_full_precision(build_call, photos):
    function, *arguments = build_call(photos)
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
    with devices.use_profile(devices.ACCELERATOR._replace(tensor_cores=False)):
        exported = jax.export.export(flat, platforms=["cuda", "tpu"])(*leaves)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", exported.mlir_module())
    assert exported.platforms == ("cuda", "tpu")
    assert len(products) >= 2
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []


def test_accelerator_profile_matches_cpu_results(key, digits):
    def compute_results():
        x, y = digits.x_train[:200], digits.y_train[:200]
        options = {"learner": "kmeans", "max_steps": 2, "num_patches": 500, "pooling": "max"}
        features = sufl.extract_features(sufl.fit_layer(key, x, num_filters=8, **options), x)
        counts = sufl.extract_features(sufl.fit_pcanet(key, x, num_patches=500), x[:4])
        svm = sufl.fit_svm(features, y, C=0.1)
        return features, 1.0 * counts, svm.weights

    with devices.use_profile(devices.CPU):
        cpu_results = compute_results()
    with devices.use_profile(devices.ACCELERATOR._replace(block_bytes=8192)):
        results = compute_results()
    for actual, expected in zip(results, cpu_results, strict=True):
        assert reference.relative_error(actual, expected) < 0.02


def test_features_exceeding_device_memory_stay_on_the_host(key, digits, monkeypatch):
    layer = sufl.fit_layer(key, digits.x_train, num_filters=4, learner="random", num_patches=500)
    small = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 10_000, "bytes_in_use": 0})
    monkeypatch.setattr(streaming, "get_local_devices", lambda: [small] * jax.local_device_count())
    assert isinstance(sufl.extract_features(layer, digits.x_train[:10]), jax.Array)
    assert isinstance(sufl.extract_features(layer, digits.x_train), np.ndarray)


OPTIMIZED_SCRIPT = """
import json, jax, sufl_jax as sufl
jax.config.update("jax_disable_most_optimizations", False)
key, data = jax.random.key(0), sufl.data.load("digits")
small = {"num_filters": 8, "max_steps": 2, "num_patches": 4000}
for options in (small | {"C": 0.1}, small | {"recipe": "fast", "components": 8, "mirror": True}):
    model = sufl.fit_model(key, data.x_train, data.y_train, **options)
    sufl.save(options.get("recipe", "paper"), model)
    features = sufl.extract_features(model.extractor, data.x_test)
    print(json.dumps(sufl.decision_function(model.svm, features).tolist()))
"""


def test_optimized_programs_match_unoptimized_programs(python, digits, tmp_path, monkeypatch):
    """Other tests disable XLA's optimizations to compile faster."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    monkeypatch.setenv("XLA_FLAGS", "")
    outputs = python("-c", OPTIMIZED_SCRIPT, cwd=tmp_path).splitlines()
    for name, scores in zip(["paper", "fast"], map(json.loads, outputs), strict=True):
        model = sufl.load(tmp_path / name)
        features = sufl.extract_features(model.extractor, digits.x_test)
        assert reference.relative_error(sufl.decision_function(model.svm, features), scores) < 1e-3
        assert np.mean(np.argmax(scores, 1) == digits.y_test) > 0.7
