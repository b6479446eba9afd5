"""The provenance of a stored result: its options, commit, package versions and device."""

import functools
import platform
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sufl_jax.core.binding import Bound
from sufl_jax.core.devices import get_all_devices
from sufl_jax.runtime.resource_limits import get_core_limit, get_memory_budget

PACKAGES = ("sufl_jax", "jax", "jaxlib", "jaxopt", "optax", "numpy", "scipy", "scikit-learn")
LIBRARY_ROOT = Path(__file__).parents[2]


def describe_environment() -> dict[str, Any]:
    """Return the Git commits, package versions and device of this process, as JSON values.

    `commit` is that of the working directory, and `library_commit` that of a checkout of sufl_jax.
    """
    devices, has_checkout = get_all_devices(), (LIBRARY_ROOT / ".git").exists()
    return {
        "commit": _read_commit(Path.cwd()),
        "library_commit": _read_commit(LIBRARY_ROOT) if has_checkout else None,
        "versions": _read_versions(),
        "device": {
            "kind": devices[0].device_kind,
            "count": len(devices),
            "cpu": _read_cpu_name(),
            "cores": get_core_limit(),
            "memory_budget": get_memory_budget(),
        },
    }


def _read_commit(directory: Path) -> str | None:
    """Return the commit of `directory`, with `-dirty` if a tracked file is modified, or None."""
    git = ["git", "--no-optional-locks", "-C", str(directory)]  # concurrent jobs share the index
    command = [*git, "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):  # no Git, or no repository
        status = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
        if match := re.match(rb"# branch\.oid (\w+)", status):
            return match[1].decode() + "-dirty" * bool(re.search(rb"(?m)^[^#]", status))
    return None


@functools.cache
def _read_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # imported from a path, not installed
            versions[name] = metadata.version(name)
    return versions


def _read_cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", path.read_text()) if path.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def describe_option(value: Any) -> Any:
    """Return `value` as JSON values: a function becomes its name, and an array its shape."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Path():
            return str(value)
        case np.ndarray() | np.generic() | jax.Array():
            is_number = not value.ndim and getattr(value.dtype, "kind", "O") in "biuf"
            return value.item() if is_number else f"{value.dtype}{list(value.shape)}"
        case Mapping():
            return {str(name): describe_option(item) for name, item in value.items()}
        case Bound():
            return describe_option({"function": value.function} | value.options)
        case functools.partial():
            arguments = {"arguments": value.args} if value.args else {}
            return describe_option({"function": value.func} | arguments | value.keywords)
        case list() | tuple() | range() if not hasattr(value, "_fields"):
            return [*map(describe_option, value)]
    return getattr(value, "__qualname__", type(value).__qualname__)
