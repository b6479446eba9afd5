"""Progress callbacks, and the context variable that propagates them to nested calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Progress = Callable[[str, int, int], None]
"""A callback that receives the stage name, the completed count and the maximum count."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Ignore `stage`, `done` and `total`; this is the default no-op progress callback."""


PROGRESS: ContextVar[Progress] = ContextVar("progress", default=ignore_progress)


@contextmanager
def set_context[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` to `value` for the duration of a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def resolve_progress(progress: Progress) -> Progress:
    """Return `progress`, or the enclosing call's `PROGRESS` if it is `ignore_progress`."""
    return PROGRESS.get() if progress is ignore_progress else progress
