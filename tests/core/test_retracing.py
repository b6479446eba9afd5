"""Caches are invalidated when the user's code, or a value that it reads, changes."""

import importlib
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.ablation import study
from sufl_jax.core.tracing import hash_trace
from sufl_jax.runtime.checkpoints import compute_digest

SMALL = {"num_filters": 4, "C": 0.1}


def execute_source(source, **names):
    scope = {"__name__": "__main__", "jax": jax, "np": np, "optax": optax, "sufl": sufl} | names
    exec(source, scope)
    return scope


@pytest.mark.parametrize(
    "objective",
    [
        "f = lambda w, x: ((w - GAIN) ** 2).sum()",
        "f = lambda w, x: ((w - np.full((2, 3), GAIN)) ** 2).sum()",
        "f = sufl.bind(sufl.objectives.sparse_filtering, penalty=lambda w: GAIN * w.sum())",
    ],
)
def test_objective_recompiles_only_when_a_global_changes(key, rng, objective):
    scope, x = execute_source(objective, GAIN=1.0), rng.normal(size=(20, 3))
    first = sufl.learn_filters(key, x, 2, objective=scope["f"], max_steps=2)
    with reference.record_compilations() as compilations:
        sufl.learn_filters(key, x, 2, objective=scope["f"], max_steps=2)
    assert not compilations
    scope["GAIN"] = 50.0
    second = sufl.learn_filters(key, x, 2, objective=scope["f"], max_steps=2)
    assert not np.allclose(first.filters, second.filters)
    assert second.history[-1] == pytest.approx(float(scope["f"](second.filters, x)), 1e-4, 1e-4)


def test_changed_schedule_updates_the_optimizer():
    scope = execute_source("sgd = optax.sgd(lambda step: RATE)", RATE=0.1)
    for scope["RATE"] in (0.1, 0.3):
        params = sufl.minimize(jnp.sum, jnp.zeros(1), optimizer=scope["sgd"], max_steps=1).params
        assert params == pytest.approx(-scope["RATE"])


@pytest.mark.parametrize("component", ["encoder", "pooling"])
def test_changed_component_invalidates_feature_checkpoints(key, digits, tmp_path, component):
    scope = execute_source(
        "encoder = lambda w, x: GAIN * abs(x @ w.T)\npooling = lambda c: GAIN * c.sum(0)", GAIN=1.0
    )
    layer = sufl.fit_layer(
        key, digits.x_train, num_filters=2, max_steps=0, **{component: scope[component]}
    )
    features = []
    for scope["GAIN"] in (1.0, 2.0, 1.0):
        with sufl.resources(checkpoints=tmp_path):
            features.append(sufl.extract_features(layer, digits.x_train, tile_size=4))
    assert np.allclose(features[1], 2 * features[0])
    assert np.array_equal(features[2], features[0])
    assert len(list(tmp_path.glob("features-*.npy"))) == 2


@pytest.mark.parametrize(
    "source",
    [
        "def f(w, gain=VALUE): return w * gain",
        "@jax.jit\ndef helper(w): return w * np.full(5000, VALUE)\ndef f(w): return helper(w)",
        "f = lambda w: jax.lax.scan(lambda c, _: (c * np.full(5000, VALUE), 0), w, length=2)[0]",
        "class F:\n def __call__(self, w): return w * VALUE\nf = F()",
        "custom.gain = VALUE\ndef f(w): return w * getattr(custom, 'ga' + 'in')",
        "f = jax.custom_vjp(lambda w: w)\nf.defvjp(lambda w: (w, 0), lambda _, g: (g * VALUE,))",
    ],
)
def test_trace_hash_depends_on_all_constants(source):
    def compute_hash(value):
        f = execute_source(source.replace("VALUE", value), custom=types.ModuleType("custom"))["f"]
        return hash_trace(jax.value_and_grad(lambda w: f(w).sum()), jnp.ones(5000))

    assert compute_hash("0.5") == compute_hash("0.5") != compute_hash("0.5000001")


@pytest.fixture
def count_computed(monkeypatch, digits, tmp_path):
    """Return a function that runs an ablation and counts the cells that were not cached."""
    runs, run = [], study.run_cell
    monkeypatch.setattr(study, "run_cell", lambda *arguments: runs.append(1) or run(*arguments))

    def count_cells(data=digits, seeds=1, **options):
        runs.clear()
        sufl.ablate(data, {"a": SMALL | options}, seeds=seeds, cache=tmp_path / "cells")
        return len(runs)

    return count_cells


def test_a_cell_is_reused_only_for_the_same_data_settings_and_seed(digits, count_computed):
    changed = digits._replace(x_train=digits.x_train[::-1])
    assert [count_computed(seeds=n, learner="random") for n in (1, 1, 2)] == [1, 0, 1]
    assert count_computed(C=0.2, learner="random") == count_computed(changed, learner="random") == 1
    assert count_computed(learner=lambda *arguments: sufl.learners.random_filters(*arguments)) == 0


CUSTOM_MODULE = """
import numpy as np, sufl_jax as sufl
def encoder(filters, patches):
    import package.gains
    return abs(patches @ filters.T) ** package.gains.GAIN
def learner(key, patches, count):
    rows = np.asarray(patches)  # which cannot be traced
    import package.gains
    return sufl.Result(rows[:count] + package.gains.GAIN, sufl.encoders.absolute)
"""


@pytest.mark.parametrize("component", ["encoder", "learner"])
def test_changed_local_import_invalidates_the_cache(
    component, count_computed, tmp_path, monkeypatch
):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "custom.py").write_text(CUSTOM_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def reimport_component(gain):
        (tmp_path / "package" / "gains.py").write_text(f"GAIN = {gain}")
        for name in ("package", "package.custom", "package.gains"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return {
            "learner": "random",
            component: getattr(importlib.import_module("package.custom"), component),
        }

    options = reimport_component(1.0)
    assert count_computed(**options) > 0
    count_computed(**options)  # a run that imported new modules may not have written to the cache
    assert count_computed(**options) == 0
    sys.modules["package.gains"].GAIN = 1.5
    assert count_computed(**options) > 0
    assert count_computed(**reimport_component(2.0)) > 0


def test_trace_with_a_host_callback_has_a_unique_digest():
    trace = hash_trace(lambda w: jax.pure_callback(np.abs, w, w), jnp.ones(2))
    assert compute_digest(trace) != compute_digest(trace)


SCRIPT = """
import multiprocessing, numpy as np, sufl_jax as sufl
from sufl_jax.ablation import study
import settings
def recipe(key, x):
    gain = float(np.asarray(x).max()) * __import__("settings").CONFIG.gain
    return lambda sample: gain * sample
def late(true, predicted):
    import metric
    return metric.VALUE
run, runs = study.run_cell, []
study.run_cell = lambda *arguments: runs.append(1) or run(*arguments)
def run_ablation(**options):
    runs.clear()
    table = sufl.ablate("digits", recipe=recipe, C=0.1, seeds=1, cache="cells", **options)
    return len(runs), table
print(run_ablation()[0])
settings.CONFIG.gain = np.random.rand()
print(run_ablation()[0] > 0, run_ablation(scores=[late])[1].values("default", "late")[0])
"""


@pytest.mark.slow
def test_untraceable_code_is_cached_across_processes(python, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "settings.py").write_text("import types\nCONFIG = types.SimpleNamespace(gain=1.0)")
    for value, cell_count in [("0.25", "2"), ("0.75", "0")]:
        (tmp_path / "metric.py").write_text(f"VALUE = {value}")
        assert python("script.py", cwd=tmp_path).split() == [cell_count, "True", value]
