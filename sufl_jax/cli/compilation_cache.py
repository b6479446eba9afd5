"""The command's JAX compilation cache, with a size limit and removal of corrupt entries."""

import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from sufl_jax.core import jax_compat
from sufl_jax.runtime.resource_limits import get_cache_directory

MAX_CACHE_BYTES = 256_000_000


@contextmanager
def enable_compilation_cache() -> Iterator[None]:
    """Enable the persistent cache, unless the user has configured a directory for it."""
    with warnings.catch_warnings():
        if directory := _create_cache_directory():
            _evict_oldest_entries(directory.parent)
            _install_eviction_handler(directory)
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        yield


def _create_cache_directory() -> Path | None:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return None
    # Code compiled for one CPU may crash another host that shares the home directory.
    directory = get_cache_directory() / "compiled" / platform.node()
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    return directory if os.access(directory, os.W_OK) else None


def _evict_oldest_entries(root: Path) -> None:
    """Delete the oldest entries under `root` to limit its size to `MAX_CACHE_BYTES`."""
    with suppress(OSError):  # a concurrent run may delete the same entries
        entries = {path: path.stat() for path in root.glob(f"*/{jax_compat.CACHE_ENTRY_PATTERN}")}
        total_bytes = 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            if (total_bytes := total_bytes + entries[path].st_size) > MAX_CACHE_BYTES:
                path.unlink(missing_ok=True)


def _install_eviction_handler(directory: Path) -> None:
    """Install a warning handler that evicts entries of `directory` on a read or write error.

    JAX never replaces an entry. Its warning names only the function, so all entries of that
    function are deleted and then recompiled.
    """
    previous_handler = warnings.showwarning

    def handle_warning(message: Any, *args: Any, **kwargs: Any) -> None:
        if not (pattern := jax_compat.parse_cache_failure(str(message))):
            return previous_handler(message, *args, **kwargs)
        for entry in directory.glob(pattern):
            with suppress(OSError):
                entry.unlink()

    warnings.filterwarnings("always", jax_compat.CACHE_FAILURE)
    warnings.showwarning = handle_warning
