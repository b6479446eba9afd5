"""Memory and CPU core limits of the machine, container or batch job, and the memory budget."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath

import platformdirs
import psutil
from tqdm import tqdm

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
TASK_COUNT_VARIABLES = (  # set by Open MPI, MPICH, srun and sbatch --ntasks-per-node
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
)


@functools.cache
def get_memory_limit() -> int:
    """Return the minimum of the machine, cgroup and Slurm memory limits, in bytes."""
    return min([psutil.virtual_memory().total, *_read_cgroup_limits(), *_read_slurm_limits()])


@functools.cache
def get_core_limit() -> int:
    """Return the number of cores that the CPU affinity and the container quota allow."""
    import joblib  # imported lazily: it imports NumPy, which would slow down --help

    return joblib.cpu_count()


def count_local_processes() -> int:
    """Count the job's processes that share this node's memory."""
    from sufl_jax.core.jax_compat import count_loopback_processes

    value = next(filter(None, map(os.environ.get, TASK_COUNT_VARIABLES)), "")
    counts = [int(count) for count in re.findall(r"(?:^|,)(\d+)", value)]  # as in "8(x2),4"
    return max([count_loopback_processes(), *counts])


def _read_cgroup_limits() -> Iterator[int]:
    for file in _list_cgroup_files():
        with suppress(OSError, ValueError):  # the cgroup does not exist, or its limit is "max"
            yield int(file.read_text())


def _list_cgroup_files() -> Iterator[Path]:
    """Yield the memory limit files of this process's cgroup and its ancestors, up to the root."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        path = PurePosixPath(name.lstrip("/"))
        for group in (path, *path.parents):
            if not controllers:  # version 2
                yield from (CGROUPS / group / file for file in ("memory.max", "memory.high"))
            elif "memory" in controllers.split(","):
                yield CGROUPS / controllers / group / "memory.limit_in_bytes"


def _read_slurm_limits() -> list[int]:
    def read_integer(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    mebibytes = (
        read_integer("MEM_PER_NODE"),
        read_integer("MEM_PER_CPU") * read_integer("CPUS_ON_NODE"),
        read_integer("MEM_PER_GPU") * read_integer("GPUS_ON_NODE"),
    )
    return [size * 2**20 for size in mebibytes if size]  # --mem=0 requests all of the node's memory


UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}

BUDGET: ContextVar[int | None] = ContextVar("memory", default=None)


def parse_bytes(size: int | float | str) -> int:
    """Parse `size` into a byte count; raise ValueError below 1 MB, which implies a missing unit.

    >>> parse_bytes("1.5 GB"), parse_bytes("2MiB")
    (1500000000, 2097152)
    """
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *([kmgt]?)(i?)b?", str(size).strip().lower())
    number = match and float(match[1]) * (1024 if match[3] else 1000) ** UNITS[match[2]]
    if not number or not 1e6 <= number < 1e18:
        raise ValueError(f"memory must be a size of at least 1MB, like 4GB or 500MB, not {size!r}")
    return int(number)


def format_bytes(size: float) -> str:
    """Format the byte count `size` with a decimal unit.

    >>> format_bytes(40_960), format_bytes(1_500_000_000)
    ('41.0kB', '1.50GB')
    """
    return tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size:.0f}B"


def get_memory_budget() -> int:
    """Return `BUDGET` in bytes, or 75% of the memory limit divided by the local process count."""
    return BUDGET.get() or get_memory_limit() * 3 // (4 * count_local_processes())


def get_memory_usage() -> int:
    """Return the resident set size of the process, in bytes."""
    return psutil.Process().memory_info().rss


def trim_heap() -> None:
    """Return freed heap memory to the OS, if memory is limited or half of the budget is used."""
    is_limited = BUDGET.get() or get_memory_limit() < psutil.virtual_memory().total
    if (is_limited or 2 * get_memory_usage() > get_memory_budget()) and hasattr(
        psutil, "heap_trim"
    ):
        psutil.heap_trim()  # unavailable with musl


def get_cache_directory() -> Path:
    """Return the user cache directory, which unlike the temporary directory is never a tmpfs."""
    return platformdirs.user_cache_path("sufl_jax")
