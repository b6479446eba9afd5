"""Tile sizes, algorithms and precision for each kind of device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import get_abstract_mesh
from jax.typing import DTypeLike

# Accelerators round float32 products by default, which would mislead a line search.
PRECISION = lax.Precision.HIGHEST
DEVICE_BYTES = 2**31  # assumed for an accelerator that reports no memory limit
BYTES_PER_TILE_FLOAT = 64  # of device memory; a tile has several temporary arrays


class Profile(NamedTuple):
    """Tile sizes and algorithm choices for one kind of device."""

    tile_floats: int  # element count of a tile's largest temporary array
    unbatched_workload: float  # samples of at least this cost run unbatched, to avoid transposes
    tiles_per_chunk: int  # tiles per compiled call
    fixed_tile_size: int  # maximum rows per tile when one program serves every batch size
    block_bytes: int  # bytes of features per compiled call
    host_threads: int  # maximum thread count; XLA runs a small tile mainly on one core
    winograd: bool = False  # whether fewer multiplications outweigh extra passes over memory
    scatters: bool = False  # whether scatters to repeated indices are fast; GPUs serialize them
    shares_host_memory: bool = False
    tensor_cores: bool = False  # whether products use bfloat16 passes, and responses float16


CPU = Profile(
    1_600_000, 20_000, 32, 256, 2**26, 16, winograd=True, scatters=True, shares_host_memory=True
)
ACCELERATOR = Profile(2**29, math.inf, 16, 1024, 2**30, 2, tensor_cores=True)

use_profile = jax.make_user_context(None)  # part of JAX's cache key, so a change retraces


def get_profile() -> Profile:
    """Return the `Profile` set by `use_profile`, or else the default device's `Profile`."""
    device = get_local_devices()[0]
    if use_profile.value or device.platform == "cpu":
        return use_profile.value or CPU
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return build_accelerator_profile(device, precision in ("highest", "float32"))


@cache
def build_accelerator_profile(device: Any, full_precision: bool) -> Profile:
    """Return `ACCELERATOR`, limited to the memory and the arithmetic units of `device`.

    XLA has the bfloat16 algorithms from CUDA compute capability 8.0. On a TPU, `PRECISION` already
    uses the matrix unit, and float16 is emulated.
    """
    limit = (device.memory_stats() or {}).get("bytes_limit", DEVICE_BYTES)
    is_cuda = "cuda" in device.client.platform_version.lower()
    return ACCELERATOR._replace(
        tile_floats=min(ACCELERATOR.tile_floats, limit // BYTES_PER_TILE_FLOAT),
        tensor_cores=is_cuda and float(device.compute_capability) >= 8 and not full_precision,
    )


def is_single_cpu() -> bool:
    """Return whether the only local device is a CPU, so host threads provide the parallelism."""
    return get_profile().shares_host_memory and len(get_local_devices()) == 1


def is_single_cpu_process() -> bool:
    """Return whether one CPU device, in one process, runs the whole fit."""
    return get_profile().shares_host_memory and len(get_all_devices()) == 1


def is_single_accelerator() -> bool:
    """Return whether one accelerator runs the whole fit, so that arrays can stay in its memory."""
    return not get_profile().shares_host_memory and len(get_all_devices()) == 1


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Set `jax_default_matmul_precision` to "highest" if it is unset; the profile is unchanged."""
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    with use_profile(get_profile()), jax.default_matmul_precision(precision or "highest"):
        yield


def get_byte_dtype() -> DTypeLike:
    """Return the dtype in which the default device multiplies 8-bit matrices fastest."""
    if not get_profile().shares_host_memory:
        return jnp.bfloat16
    simd = np.show_config("dicts")["SIMD Extensions"].get("found", ())
    return np.int8 if {"AVX2", "X86_V3"} & {*simd} else np.float32  # the name varies with NumPy


def get_local_devices() -> list[jax.Device]:
    """Return `jax.default_device` if it is set, or else all devices of this process."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if isinstance(default, str):  # a platform name selects its first device
        return jax.local_devices(backend=default)[:1]
    if default is None and get_abstract_mesh().explicit_axes:  # `jax.set_mesh` forbids other meshes
        return jax.local_devices()[:1]
    return jax.local_devices() if default is None else [default]


def get_all_devices() -> list[jax.Device]:
    """Return the devices of all processes that participate in a fit."""
    return get_local_devices() if jax.process_count() == 1 else jax.devices()
