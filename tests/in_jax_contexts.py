"""A script that checks the library on four CPU devices, under JAX contexts and explicit axes."""

import jax
import numpy as np

import sufl_jax as sufl
from sufl_jax.core.sharding import shard_rows
from sufl_jax.runtime import streaming

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
KEY, LABELS = jax.random.key(0), np.arange(64) % 2
ROWS = np.random.default_rng(0).laplace(size=(64, 4)).astype(np.float32)
IMAGES = np.random.default_rng(0).random((64, 4, 4), np.float32)
SMALL = {"num_filters": 3, "patch_size": 2, "learner": "random"}
LAYER = sufl.fit_layer(KEY, IMAGES, **SMALL)
objective = sufl.objectives.sparse_filtering
CALLS = {
    "learn_filters": lambda x, _: sufl.learn_filters(KEY, x, 3, max_steps=0).history,
    "learn_omp": lambda x, _: sufl.learners.learn_omp(KEY, x, 3, max_steps=1).filters,
    "fit_layer": lambda _, images: sufl.fit_layer(KEY, images, **SMALL).filters,
    "extract_features": lambda _, images: sufl.extract_features(LAYER, images),
    "fit_svm": lambda x, _: sufl.fit_svm(x, LABELS, C=0.1).weights,
    "sparse_code": lambda x, _: sufl.sparse_code(ROWS[:3], x, method="ista", max_steps=5),
    "objective": lambda x, _: objective(ROWS[:3], x),
    "gradient": lambda x, _: jax.jit(jax.grad(objective))(ROWS[:3], x),
}


def check_explicit_axes():
    sharded = jax.device_put(
        (ROWS, IMAGES), jax.NamedSharding(jax.make_mesh((4,), ("a",)), jax.P("a"))
    )
    for name, call in CALLS.items():
        assert np.allclose(call(*sharded), call(ROWS, IMAGES), atol=1e-3), name


def check_default_device():
    device, used_devices = jax.devices()[2], set()

    def record_devices(function):
        def call_and_record(*arguments):
            result = function(*arguments)
            used_devices.update(*(leaf.devices() for leaf in jax.tree.leaves(result)))
            return result

        call_and_record.eval_shape, call_and_record.trace = function.eval_shape, function.trace
        return call_and_record

    streaming._map_chunk.jitted = record_devices(streaming._map_chunk.jitted)
    streaming._sum_block.jitted = record_devices(streaming._sum_block.jitted)
    with jax.default_device(device):
        for name in ("extract_features", "fit_svm"):
            used_devices |= CALLS[name](ROWS, IMAGES).devices()
        used_devices |= shard_rows(ROWS).devices()
    assert used_devices == {device}, used_devices


if __name__ == "__main__":
    check_explicit_axes()
    check_default_device()
