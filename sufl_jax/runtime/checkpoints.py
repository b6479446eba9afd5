"""The checkpoint store, and the `resources` context manager that enables it."""

import functools
import hashlib
import io
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from sufl_jax.core.progress import set_context
from sufl_jax.core.sharding import all_gather
from sufl_jax.core.tracing import OPAQUE, unwrap_key
from sufl_jax.optimize.driver import STORE
from sufl_jax.runtime import memory
from sufl_jax.runtime.atomic_files import atomic_write
from sufl_jax.runtime.resource_limits import BUDGET, format_bytes, get_memory_usage, parse_bytes

MIN_SAVE_INTERVAL = 1.0  # seconds between saves


class Store:
    """A directory of results, each named by a digest of all of its inputs."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).expanduser().resolve()
        self.directory.mkdir(parents=True, exist_ok=True)

    def get_path(self, name: str, *identity: PyTree) -> Path:
        """Return the path of `name` for `identity`: `fit.npz` becomes `fit-DIGEST.npz`."""
        return self.directory / name.replace(".", f"-{compute_digest(identity)}.")

    def open_checkpoint(self, *identity: PyTree) -> Checkpoint:
        """Return the `Checkpoint` keyed on the digests of `identity` from all processes."""
        local_digest = np.frombuffer(compute_digest(identity).encode(), np.uint8)
        return Checkpoint(self.get_path("fit.npz", all_gather(local_digest)))


def compute_digest(identity: PyTree, *, with_backend: bool = True) -> str:
    """Hash the leaves of `identity`, this library's source code, and JAX's version and backend."""
    hasher = hashlib.sha256(_hash_library() + jax.default_backend().encode() * with_backend)
    for leaf in map(unwrap_key, jax.tree.leaves(identity)):
        if isinstance(leaf, str) and leaf.startswith(OPAQUE):  # unhashable inputs never match
            leaf = secrets.token_hex()
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = np.stack([shard.data for shard in leaf.addressable_shards])
        array = np.atleast_1d(np.asarray(leaf))
        array = array.astype(str) if array.dtype == object else array
        hasher.update(f"{array.dtype} {array.shape}".encode())
        for chunk in memory.iterate_chunks(array):
            hasher.update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()[:32]


@functools.cache
def _hash_library() -> bytes:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources + jax.__version__.encode()).digest()


class SaveThrottle:
    """A rate limiter that allows the first save, then limits saving to 5% of the run time."""

    next_save_time = 0.0

    def save_if_due(self, save: Callable[[], None], force: bool = False) -> None:
        start = time.monotonic()
        if force or start >= self.next_save_time:
            save()
            self.next_save_time = start + max(MIN_SAVE_INTERVAL, 20 * (time.monotonic() - start))


class Checkpoint:
    """The state of an optimization loop, stored in the file `path`."""

    def __init__(self, path: Path) -> None:
        self.path, self.throttle = path, SaveThrottle()

    def restore(self, state: PyTree) -> PyTree:
        """Return the state that process 0 saved, or `state` if there is no checkpoint."""
        exists = jax.process_index() == 0 and self.path.exists()
        content = np.frombuffer(self.path.read_bytes() if exists else b"", np.uint8)
        if not (size := all_gather(np.int32(len(content)))[0]):
            return state
        leaves, structure = jax.tree.flatten(state)
        with np.load(io.BytesIO(all_gather(np.resize(content, size))[0].tobytes())) as file:
            restored = map(_restore_leaf, file.values(), leaves, strict=True)
            return jax.tree.unflatten(structure, restored)

    def save(self, state: PyTree, *, is_last: bool) -> None:
        """Write `state` if the throttle allows it, or unconditionally if `is_last`."""

        def write_state() -> None:
            with atomic_write(self.path) as file:
                np.savez(file, *map(unwrap_key, jax.tree.leaves(state)))

        if jax.process_index() == 0:
            self.throttle.save_if_due(write_state, force=is_last)


def _restore_leaf(stored: np.ndarray, leaf: PyTree) -> PyTree:
    if unwrap_key(leaf) is not leaf:
        return jax.random.wrap_key_data(jax.device_put(stored), impl=jax.random.key_impl(leaf))
    return jax.device_put(stored.view(leaf.dtype)) if isinstance(leaf, jax.Array) else stored


@contextmanager
def resources(
    *, memory: int | str | None = None, checkpoints: str | Path | None = None
) -> Iterator[None]:
    """Set a memory budget and a checkpoint directory within a `with` block.

    Args:
        memory: The budget of the process, in bytes or like `"4GB"`. The default is 75% of the limit
            of the machine, container or Slurm job. Features that exceed it are written to a file,
            which the SVM reads in blocks.
        checkpoints: A directory. A repeated fit or extraction on the same data resumes from it.

    Raises:
        ValueError: If `memory` is not a size of at least 1 MB.
    """
    budget = BUDGET.get() if memory is None else parse_bytes(memory)
    if memory is not None and budget is not None and (used := get_memory_usage()) > budget:
        warnings.warn(
            f"the process already takes {format_bytes(used)} of resident memory, "
            f"which exceeds its memory budget of {format_bytes(budget)}",
            stacklevel=3,
        )
    store = STORE.get() if checkpoints is None else Store(checkpoints)
    with set_context(BUDGET, budget), set_context(STORE, store):
        yield
