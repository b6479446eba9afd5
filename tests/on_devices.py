"""Print multi-device results as JSON. Arguments: DEVICE_COUNT [PORT PROCESS_INDEX DIRECTORY]."""

import json
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sufl_jax as sufl
from sufl_jax.classifiers.kernel import gram, kernel_fit
from sufl_jax.core import sharding
from sufl_jax.optimize import solvers
from sufl_jax.runtime import streaming

NUM_ROWS = 1009  # a prime


def make_problem():
    rng = np.random.default_rng(0)
    return rng.normal(size=(5, 7)).astype("f"), rng.laplace(size=(NUM_ROWS, 7)).astype("f")


def opaque_objective(filters, x, xp=jnp):
    """Return a loss that changes if `x` is a single shard or contains padding."""
    z = (x - x.mean(0)) @ filters.T
    return xp.log(1 + (z * z).mean(0)).sum() + xp.log(1 + z[-1] ** 2).sum() + len(x) / 1000


OBJECTIVES = {
    "untiled": sufl.objectives.sparse_filtering,
    "tiled": sufl.bind(sufl.objectives.sparse_filtering, tile_size=50),
    "custom activation": sufl.bind(
        sufl.objectives.sparse_filtering, tile_size=50, activation=sufl.objectives.log_activation
    ),
    "opaque": opaque_objective,
}


def compute_value_and_gradient(objective, filters, x):
    """Recover the gradient from one SGD step of `learn_filters` at learning rate 1."""
    options = {"objective": objective, "init": filters, "optimizer": optax.sgd(1.0), "max_steps": 1}
    result = sufl.learn_filters(jax.random.key(0), x, len(filters), **options)
    return result.history[0], (filters - result.filters).tolist()


def measure_memory(objective):
    """Return per-device argument and temporary memory in shards, and whether rows are gathered."""
    x = np.ones((100_003, 16), np.float32)
    spy = mock.Mock(wraps=solvers._evaluate_loss.jitted)
    with mock.patch.multiple(solvers._evaluate_loss, jitted=spy, usage=None):  # always compiled
        sufl.learn_filters(jax.random.key(0), x, 2, objective=objective, max_steps=0)
    compiled = solvers._evaluate_loss.jitted.lower(*spy.call_args.args).compile()
    memory, shard_bytes = compiled.memory_analysis(), x.nbytes / jax.device_count()
    gathers = "all-gather" in compiled.as_text()
    return (
        memory.argument_size_in_bytes / shard_bytes,
        memory.temp_size_in_bytes / shard_bytes,
        gathers,
    )


def collect_results():
    filters, x = make_problem()
    key, digits = jax.random.key(0), sufl.data.load("digits")
    results = {
        name: compute_value_and_gradient(objective, filters, x)
        for name, objective in OBJECTIVES.items()
    }
    results["memory"] = [measure_memory(OBJECTIVES[name]) for name in ("tiled", "opaque")]
    block = streaming.Blocks(np.ones((3000, 4), np.float32))._get_block(0)
    results["block rows"] = [len(shard.data) for shard in block.addressable_shards]
    results["omp"] = sufl.learners.learn_omp(key, x, 5, init=filters, max_steps=2).filters.tolist()
    results["accuracy"] = sufl.evaluate(key, digits, num_filters=32, max_steps=5, C=0.1).accuracy
    with (
        mock.patch.multiple(kernel_fit, MAX_EXACT_ROWS=100, RANK=50),
        mock.patch.object(gram, "MAX_BLOCK_SIZE", 1),
    ):
        fit = sufl.fit_kernel(x, x[:, 0] * x[:, 1] > 0, alpha=0.5, gamma=1.0)
        results["kernel"] = sufl.decision_function(fit, x[:20]).tolist()
        with mock.patch.object(kernel_fit, "SKETCH_WIDTH", 3):
            fit = sufl.fit_kernel(x, x[:, 0] * x[:, 1] > 0, alpha=0.5, gamma=1.0)
        results["kernel"] += sufl.decision_function(fit, x[:20]).tolist()
    return results


def get_mismatch_error():
    try:
        sufl.learn_filters(jax.random.key(0), make_problem()[1] + jax.process_index(), 5)
    except ValueError as error:
        return str(error)


def fit_on_local_rows(directory):
    """Fit twice on process-local rows; the second fit restores the first one's checkpoint."""
    filters, x = make_problem()
    local_rows = x[:1008][sharding.get_local_slice(1008)]
    rows = jax.make_array_from_process_local_data(
        sharding.make_row_sharding(jax.devices()), local_rows
    )
    steps = []
    options = {"init": filters, "max_steps": 3, "progress": lambda *_: steps.append(1)}
    with sufl.resources(checkpoints=directory):
        fits = [sufl.learn_filters(jax.random.key(0), rows, 5, **options) for _ in range(2)]
    return fits[0].history[0], len(steps), np.array_equal(fits[0].filters, fits[1].filters)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
    extra = {}
    if len(sys.argv) > 2:
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(
            address,
            2,
            int(sys.argv[3]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        extra = {
            "mismatch error": get_mismatch_error(),
            "local rows": fit_on_local_rows(sys.argv[4]),
        }
    print(json.dumps(collect_results() | extra))
