import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.extractors.layer import get_layers
from sufl_jax.sklearn import SparseFiltering

SMALL = {"num_filters": 3, "num_patches": 200, "patch_size": 3}


class Log(list):
    """A callback that stores each call as one dict."""

    def __call__(self, step, metrics):
        self.append({"step": step} | metrics)

    def get_column(self, name):
        return [row[name] for row in self]

    def check_histories(self, *histories):
        """Assert that the calls are the entries of `histories`, one stage each."""
        assert self.get_column("loss") == np.concatenate(histories).tolist() != []
        assert self.get_column("step") == [*range(len(self))]
        assert self.get_column("stage") == [i for i, each in enumerate(histories) for _ in each]


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def images(digits):
    return digits.x_train[:60]


def compute_quadratic(w):
    value = jnp.sum(jnp.arange(1.0, 4.0) * (w - 2) ** 2)
    return value, {"norm": jnp.linalg.norm(w), "parts": {"w": w}, "loss": 2 * value}


@pytest.mark.parametrize("options", [{}, {"optimizer": optax.sgd(0.01)}])
def test_minimize_reports_its_history_and_aux(log, options):
    solve = partial(sufl.minimize, compute_quadratic, jnp.ones(3), max_steps=25, **options)
    expected = solve()
    with reference.record_compilations() as compilations:
        actual = solve(callback=log)
    assert not compilations
    assert np.array_equal(actual.params, expected.params)
    log.check_histories(expected.history)
    assert set(log[0]) == {"step", "stage", "loss", "norm", "parts/w", "aux/loss"}
    assert (type(log[0]["loss"]), type(log[0]["norm"])) == (float, float)
    assert np.array_equal(log.get_column("parts/w"), expected.aux["parts"]["w"])


def test_steps_arrive_during_the_fit(log):
    counts = []
    options = {"optimizer": optax.sgd(0.01), "progress": lambda *_: counts.append(len(log))}
    sufl.minimize(compute_quadratic, jnp.ones(3), max_steps=25, callback=log, **options)
    assert counts == [11, 21, 26]


@pytest.mark.parametrize("learner", ["kmeans", "omp", "dictionary", "ica", "rbm"])
def test_learner_reports_its_history(key, rng, log, learner):
    learn = sufl.registry.find_component("learner", learner)
    log.check_histories(learn(key, rng.normal(size=(40, 4)), 3, max_steps=3, callback=log).history)


def test_stack_counts_steps_across_layers_and_pooled_training(key, images, log):
    layers = [{"max_steps": 2}, {"learner": "kmeans", "max_steps": 3}]
    stack = sufl.fit_stack(key, images, layers, callback=log, **SMALL)
    log.check_histories(*(layer.history for layer in stack.layers))
    log.clear()
    options = {"pooled": True, "max_steps": 2, "batch_size": 4, "head_size": 4, "learner": "kmeans"}
    layer = sufl.fit_layer(key, images, callback=log, **options, **SMALL)
    first = sufl.fit_layer(key, images, learner="kmeans", **SMALL)
    log.check_histories(first.history, layer.history)


def test_callback_keeps_the_default_recipe_and_stays_out_of_the_model(key, rng, log, tmp_path):
    x, y = rng.normal(size=(30, 3)), np.arange(30) % 2
    model = sufl.fit_model(key, x, y, callback=lambda step, metrics: log(step, metrics))
    assert (model.recipe, len(log) > 1) == ("auto", True)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(x), model.predict(x))
    sufl.save(tmp_path / "model.sufl", model)


def test_branches_and_embedding_are_stages_of_one_fit(key, images, log):
    options = {"recipe": "branches", "branches": [{}, {}], "max_steps": 2, "callback": log}
    options["embedding"] = {"objective": "info-nce", "max_steps": 1, "dimension": 4}
    layers = get_layers(sufl.fit_extractor(key, images, **options, **SMALL))
    log.check_histories(*(layer.history for layer in layers), log.get_column("loss")[-2:])


def test_estimator_forwards_the_callback(rng, log):
    estimator = SparseFiltering(3, max_steps=2, options={"callback": log})
    log.check_histories(estimator.fit(rng.normal(size=(30, 3))).extractor_.history)


def learn_with_numpy(key, patches, num_filters):
    filters = np.asarray(patches)[:num_filters]
    return sufl.Result(filters, sufl.encoders.absolute, np.arange(3.0), aux={"rank": 2})


def learn_with_callback(key, patches, num_filters, callback):
    for step in range(3):
        callback(step, {"loss": float(step), "stage": 0})
    return learn_with_numpy(key, patches, num_filters)


JITTED = jax.jit(partial(sufl.learn_filters, max_steps=2), static_argnums=2)


@pytest.mark.parametrize("learner", [learn_with_numpy, learn_with_callback, JITTED])
def test_custom_learner_reports_each_step_once(key, images, learner):
    logs = Log(), Log()
    layers = [sufl.fit_layer(key, images, learner=learner, callback=log, **SMALL) for log in logs]
    for log, layer in zip(logs, layers, strict=True):
        log.check_histories(layer.history)


def test_learner_without_steps_reports_nothing(key, images, log):
    sufl.fit_layer(key, images, learner="random", callback=log, **SMALL)
    assert not log


@pytest.mark.parametrize("learner", ["sparse-filtering", "ica"])
def test_each_call_of_a_jitted_fit_reports_its_history(key, images, log, learner):
    fit = jax.jit(partial(sufl.fit_layer, learner=learner, max_steps=2, callback=log, **SMALL))
    for samples in (images, images[::-1]):
        log.clear()
        history = fit(key, samples).history
        jax.effects_barrier()
        log.check_histories(history)


def test_vmap_reports_each_fit_from_step_zero(log):
    solve = partial(sufl.minimize, compute_quadratic, max_steps=2, callback=log)
    histories = jax.vmap(solve)(jnp.arange(6.0).reshape(2, 3)).history
    jax.effects_barrier()
    assert log.get_column("step") == [0, 1, 2] * 2
    assert log.get_column("loss") == np.ravel(histories).tolist()


def test_resumed_fit_replays_the_restored_steps(log, tmp_path):
    def interrupt(step, metrics):
        if step == 5:
            raise InterruptedError

    options = {"optimizer": optax.sgd(0.01), "max_steps": 25}
    solve, progress = partial(sufl.minimize, compute_quadratic, jnp.ones(3), **options), []
    with sufl.resources(checkpoints=tmp_path):
        with pytest.raises(InterruptedError):
            solve(callback=interrupt)
        solve(callback=log, progress=lambda stage, done, total: progress.append(done))
    assert progress == [20, 25]
    log.check_histories(solve().history)


def test_ablate_names_the_cell_and_ignores_the_callback_in_its_cache(digits, log, tmp_path):
    options = SMALL | {"seeds": [4], "max_steps": 2, "C": 0.1, "cache": tmp_path}
    sufl.ablate(digits, {"a": {}}, callback=log, **options)
    assert [(row["variant"], row["seed"], row["step"]) for row in log] == [
        ("a", 4, step) for step in range(3)
    ]
    sufl.ablate(digits, {"a": {}}, callback=lambda *_: pytest.fail("recomputed"), **options)
    assert len([*tmp_path.iterdir()]) == 2


def test_callback_must_be_callable(key, images):
    with pytest.raises(ValueError, match="callback must be a function"):
        sufl.fit_layer(key, images, callback=[print])


def test_branches_and_embedding_number_their_steps(key, digits):
    calls, x = [], digits.x_train[:40]
    options = {"max_steps": 2, "callback": lambda step, m: calls.append((step, m["stage"]))}
    branches = sufl.fit_branches(key, x, [{}, {}], num_filters=3, num_patches=200, **options)
    assert calls == [(step, step // 3) for step in range(6)]
    calls.clear()
    sufl.fit_embedding(key, branches, x, objective="info-nce", **options)
    assert calls == [(step, 0) for step in range(len(calls))] != []
    with pytest.raises(ValueError, match="did you mean dimension"):
        sufl.fit_embedding(key, branches, x, dimensions=4)
