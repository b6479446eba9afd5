"""Containers, batch jobs, JAX's contexts, and the compilation cache."""

import importlib
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import joblib
import numpy as np
import psutil
import pytest

import sufl_jax as sufl
from sufl_jax.ablation.cache_key import compute_source_key
from sufl_jax.cli import commands
from sufl_jax.core import devices
from sufl_jax.core.tracing import OPAQUE
from sufl_jax.runtime import resource_limits, streaming
from sufl_jax.runtime.threads import map_in_threads

GIB = 2**30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Mock a host with 64 GiB and 64 cores, whose cgroups are under `tmp_path`."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(resource_limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resource_limits, "CGROUPS", tmp_path)
    environment = {k: v for k, v in os.environ.items() if "SLURM" not in k and "NPROC" not in k}
    monkeypatch.setattr(os, "environ", environment)
    for cached_function in (
        caches := (resource_limits.get_memory_limit, resource_limits.get_core_limit)
    ):
        cached_function.cache_clear()
    yield
    for cached_function in caches:
        cached_function.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files", "gibibytes"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 4 * GIB}, 4),
        ("0::/a", {"a/memory.max": 8 * GIB, "a/memory.high": 2 * GIB}, 2),
        ("0::/", {"memory.max": GIB}, 1),
        ("0::/a", {"a/memory.max": "max", "b/memory.max": GIB}, 64),
        ("4:memory:/job:1\n0::/", {"memory/job:1/memory.limit_in_bytes": 2 * GIB}, 2),
        ("5:cpu:/x\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": GIB}, 1),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_budget_follows_cgroup_limit(host, tmp_path, membership, files, gibibytes):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert resource_limits.get_memory_budget() == 0.75 * gibibytes * GIB


@pytest.mark.parametrize(
    ("variables", "gibibytes"),
    [
        ({"MEM_PER_NODE": "4096"}, 4),
        ({"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "3"}, 3),
        ({"MEM_PER_GPU": "4096", "GPUS_ON_NODE": "2"}, 8),
        ({"MEM_PER_NODE": "0"}, 64),
        ({"MEM_PER_NODE": "16384", "STEP_TASKS_PER_NODE": "8(x12),4"}, 2),
        ({"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "16", "NTASKS_PER_NODE": "8"}, 2),
        ({"MEM_PER_NODE": "16384", "STEP_TASKS_PER_NODE": "1", "NTASKS_PER_NODE": "8"}, 16),
    ],
)
def test_budget_follows_slurm_limit(host, variables, gibibytes):
    os.environ.update({f"SLURM_{name}": value for name, value in variables.items()})
    assert resource_limits.get_memory_budget() == 0.75 * gibibytes * GIB


@pytest.mark.parametrize(("address", "gibibytes"), [("localhost:1234", 16), ("node7:1234", 64)])
def test_local_jax_processes_divide_the_budget(host, monkeypatch, address, gibibytes):
    monkeypatch.setattr(jax._src.distributed.global_state, "coordinator_address", address)
    monkeypatch.setattr(jax._src.distributed.global_state, "num_processes", 4)
    assert resource_limits.get_memory_budget() == 0.75 * gibibytes * GIB


@pytest.mark.parametrize("stats", [None, {"bytes_in_use": 0}])
def test_accelerator_without_memory_stats_has_a_finite_limit(monkeypatch, stats):
    device = SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr(streaming, "get_local_devices", lambda: [device])
    with devices.use_profile(devices.ACCELERATOR):
        assert streaming.fits_on_accelerator(GIB // 4)
        assert not streaming.fits_on_accelerator(4 * GIB)


def test_thread_count_follows_core_limit(host, monkeypatch, command):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    with map_in_threads(lambda _: threading.get_ident(), range(200)) as thread_ids:
        assert len(set(thread_ids)) == 1
    command("inspect", "missing")
    assert os.environ["PJRT_NPROC"] == "1"


@pytest.mark.parametrize(("count", "chunks"), [(8, [8]), (9, [8, 1]), (50, [32, 18])])
def test_small_batch_is_split_across_threads(monkeypatch, count, chunks):
    monkeypatch.setattr(streaming, "is_single_cpu", lambda: True)
    monkeypatch.setattr(streaming, "get_thread_count", lambda: 2)
    rows, done = np.arange(3.0 * count).reshape(-1, 3), [0]
    options = {
        "tile_size": 8,
        "fixed_shape": True,
        "progress": lambda row_count, _: done.append(row_count),
    }
    assert np.array_equal(streaming.map_rows(sufl.bind(jax.numpy.negative), rows, **options), -rows)
    assert np.diff(done).tolist() == chunks


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        MemoryError("std::bad_alloc"),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 bytes\n" + "buffer\n" * 99),
        jax.errors.JaxRuntimeError("INTERNAL: Out of memory allocating 9 bytes."),
    ],
)
def test_out_of_memory_error_is_one_line(command, monkeypatch, error):
    def raise_error(_):
        raise error

    monkeypatch.setattr(commands, "run", raise_error)
    status, _, stderr = command("run", "digits")
    assert (status, stderr.count("\n")) == (1, 1)
    assert "out of memory" in stderr
    assert "fewer --filters" in stderr
    assert len(stderr) < 250


def test_threads_inherit_caller_configuration():
    def get_settings(_):
        one = jax.numpy.ones(1)
        return (
            one.dtype,
            jax.config.jax_default_matmul_precision,
            resource_limits.get_memory_budget(),
        )

    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        sufl.resources(memory="77GB"),
        map_in_threads(get_settings, range(4)) as results,
    ):
        assert set(results) == {(np.dtype(np.float64), "highest", 77 * 10**9)}


def test_explicit_mesh_axes_and_default_device_are_supported(python):
    python(Path(__file__).parents[1] / "in_jax_contexts.py")


@pytest.mark.parametrize("directory", ["site-packages", "dist-packages"])
def test_source_key_ignores_state_of_installed_packages(tmp_path, directory, monkeypatch):
    (tmp_path / directory).mkdir()
    (tmp_path / directory / "peer.py").write_text("CACHE = []\ndef f(): return CACHE\n")
    monkeypatch.syspath_prepend(tmp_path / directory)
    function = importlib.import_module("peer").f
    before = compute_source_key(function)
    function().append(1)
    assert compute_source_key(function) == before != OPAQUE
    del sys.modules["peer"]
