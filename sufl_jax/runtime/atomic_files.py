"""Atomic file replacement, and file locks between concurrent runs."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from sufl_jax.core.progress import set_context
from sufl_jax.runtime.outputs import check_not_model, is_model

STAGING = ".sufl-staging"

Hook = Callable[[Path, Path], None]  # called with the complete temporary file and its target
_hook: ContextVar[Hook | None] = ContextVar("hook", default=None)


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary temporary file that replaces `path` if the block exits without an error."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} exists and is not a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish_file(temporary, target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def publish_file(source: Path, target: Path) -> None:
    """Rename the closed file `source` to the resolved path `target`, after the publish hook."""
    if hook := _hook.get():
        hook(source, target)
    if not is_model(source):
        check_not_model(target)
    source.replace(target)


@contextmanager
def replace_files_atomically(directory: Path, names: Collection[str]) -> Iterator[Path]:
    """Yield a staging directory whose files then replace ``names`` in ``directory`` atomically.

    Names that were not staged are deleted. Other files in ``directory`` are left unchanged.
    """
    directory = directory.expanduser().resolve()
    staged = directory / STAGING / "new"
    with lock_path(directory / "report"):
        _remove_staging_directory(directory)  # left by a killed process
        try:
            staged.mkdir(parents=True)
            yield staged
            for name in names:
                if hook := _hook.get():
                    hook(staged / name, directory / name)
                with suppress(OSError):  # either file may be absent
                    shutil.copymode(directory / name, staged / name)
            _commit_staging(directory, names)
        except OSError as error:
            if error.filename and Path(error.filename).parent == staged:
                error.filename = str(directory / Path(error.filename).name)
            raise
        finally:
            _remove_staging_directory(directory)


def _commit_staging(directory: Path, names: Collection[str]) -> None:
    """Replace `names` in `directory` atomically, by one rename of the symlink `current`."""
    old, new, current, link = (directory / STAGING / n for n in ("old", "new", "current", "link"))
    old.mkdir()
    try:
        current.symlink_to(old.name, target_is_directory=True)
        for name in names:
            if (directory / name).exists():
                (old / name).hardlink_to((directory / name).resolve())
        link.symlink_to(old.name, target_is_directory=True)
        link.replace(current)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        for name in names:  # the file system cannot create or replace links
            if (new / name).exists():
                (new / name).replace(directory / name)
            else:
                (directory / name).unlink(missing_ok=True)
        return
    for name in names:
        link.symlink_to(Path(STAGING, current.name, name))
        link.replace(directory / name)
    link.symlink_to(new.name, target_is_directory=True)
    link.replace(current)


def _remove_staging_directory(directory: Path) -> None:
    """Replace the staging symlinks in `directory` with their targets, then delete `STAGING`."""
    if not (directory / STAGING).exists():
        return
    for path in list(directory.iterdir()):
        if path.is_symlink() and path.readlink() == Path(STAGING, "current", path.name):
            if path.exists():
                (directory / path.readlink()).replace(path)
            else:
                path.unlink()
    shutil.rmtree(directory / STAGING)


def set_publish_hook(hook: Hook) -> AbstractContextManager[None]:
    """Call `hook` before each rename in this context. The hook may raise to prevent it."""
    return set_context(_hook, hook)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Acquire an exclusive inter-thread and inter-process lock on `path` for a `with` block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    with FileLock(lock):
        try:
            yield
        finally:
            # This is safe under the lock: a waiter that locks a deleted file retries.
            with suppress(OSError):  # fails on Windows, where filelock deletes the file
                lock.unlink()
