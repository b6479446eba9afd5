import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import sufl_jax as sufl
from sufl_jax.core import devices

collect_ignore = ["in_jax_contexts.py"]  # a script that configures JAX itself

# The tests are small, so nearly all their time is compilation.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + (
    " --xla_backend_extra_options=xla_cpu_disable_loop_unrolling,xla_cpu_disable_slp_vectorizer "
    "--xla_gpu_autotune_level=0"
)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers and subprocesses share a GPU
# Each worker has one core, so BLAS threads would busy-wait on other workers' cores. Frequent
# garbage collection would repeatedly scan cached traces that are never freed.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator-profile",
        action="store_true",
        help="run the accelerator's code paths on the CPU, with the CPU's tile sizes",
    )


@pytest.fixture(scope="session", autouse=True)
def device_profile(request):
    profile = devices.CPU._replace(
        winograd=False, scatters=False, shares_host_memory=False, tensor_cores=True
    )
    with devices.use_profile(profile if request.config.getoption("accelerator_profile") else None):
        yield


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Use one compilation cache for all workers and their subprocesses."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    for name, value in [
        ("jax_compilation_cache_dir", str(directory)),
        ("jax_persistent_cache_min_compile_time_secs", 0),
    ]:
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture(scope="module", autouse=True)
def memory_mapping_limit():
    """Clear JAX's caches before compiled programs reach Linux's limit of 65,530 memory mappings."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 15_000:
        jax.clear_caches()


@pytest.fixture
def xla_optimizations():
    """Enable XLA's optimizations, for tests whose run time exceeds their compile time."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def float32_responses():
    """Disable an accelerator's float16 storage, which `tests/core/test_products.py` covers."""
    with devices.use_profile(devices.get_profile()._replace(tensor_cores=False)):
        yield


@pytest.fixture
def cpu_profile():
    """Select the CPU's algorithms, and arrays in host memory, on any device."""
    with devices.use_profile(devices.CPU):
        yield


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def digits():
    return sufl.data.load("digits")


@pytest.fixture(scope="session")
def photos():
    """Return fifty 32×32 crops of a photograph; half of the last one is blank."""
    from sklearn.datasets import load_sample_image

    photo = load_sample_image("china.jpg")[:400]
    crops = photo.reshape(5, 80, 10, 64, 3)[:, :32, :, :32].swapaxes(1, 2).reshape(50, 32, 32, 3)
    crops = crops.copy()
    crops[-1, :16] = 255
    return crops


@pytest.fixture
def command(capsys):
    """Return a function that runs `sufl` in-process and returns `(status, stdout, stderr)`."""
    from sufl_jax.cli import main

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def python():
    """Return a function that runs Python in a subprocess and returns its stdout."""

    def run_python(*arguments, cwd=None):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_python
