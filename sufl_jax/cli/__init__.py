"""The ``sufl`` command."""

import atexit
import gc
import io
import os
import re
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sufl_jax.cli.parser import build_parser
from sufl_jax.cli.user_files import UserFiles

OUT_OF_MEMORY_PATTERN = re.compile(
    "RESOURCE_EXHAUSTED|out of memory|Unable to allocate|bad_alloc", re.I
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit status. Print input errors to stderr."""
    args = Namespace(started=time.perf_counter(), files=UserFiles())
    try:
        with _use_utf8_output(), _increase_gc_threshold():
            _run_command(build_parser().parse_args(argv, args))
    except BrokenPipeError:  # the reading process, such as `head`, closed the pipe
        for stream in (sys.stdout, sys.stderr):  # or the flush at exit would raise again
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except Exception as error:
        message = _format_memory_error(error) or args.files.format_user_error(error)
        if not (message or isinstance(error, ValueError | OSError | MemoryError)):
            raise
        _print_diagnostic("error", message or error)
        return 1
    except KeyboardInterrupt:
        return 130
    if argv is None and not args.files.scopes:  # no user code has a file left to flush
        atexit.register(gc.freeze)  # the garbage collections at exit take most of a second
    return 0


def _run_command(args: Namespace) -> None:
    _limit_xla_threads()
    # These imports are deferred so that --help does not import JAX.
    from sufl_jax.cli import commands, inference, model_commands
    from sufl_jax.cli.compilation_cache import enable_compilation_cache
    from sufl_jax.cli.overwrite_policy import guard_outputs
    from sufl_jax.cli.progress_display import display_progress
    from sufl_jax.runtime.checkpoints import resources

    limits = {name: vars(args).get(name) for name in ("memory", "checkpoints")}
    interval = 0 if args.command == "ablate" else 2  # seconds between plain lines
    with warnings.catch_warnings(), display_progress(args.started, interval) as args.progress:
        warnings.showwarning = lambda message, *_, **__: _print_diagnostic("warning", message)
        with guard_outputs(args), enable_compilation_cache(), resources(**limits):
            (vars(commands) | vars(model_commands) | vars(inference))[args.command](args)


def _limit_xla_threads() -> None:
    """Limit XLA to the container's CPU quota; by default it starts a thread per visible core."""
    from sufl_jax.runtime.resource_limits import get_core_limit

    if get_core_limit() < (os.cpu_count() or 1) and "NPROC" not in os.environ:
        os.environ.setdefault("PJRT_NPROC", str(get_core_limit()))


@contextmanager
def _use_utf8_output() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        print(end="", flush=True)  # raise BrokenPipeError here, not at interpreter exit


@contextmanager
def _increase_gc_threshold() -> Iterator[None]:
    """Increase the GC threshold, since imports and traces allocate many long-lived objects."""
    previous = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*previous)


def _format_memory_error(error: Exception) -> str | None:
    """Return a one-line message if `error` is a failed allocation, otherwise None."""
    text = str(error)
    if not (OUT_OF_MEMORY_PATTERN.search(text) or (isinstance(error, MemoryError) and not text)):
        return None
    detail = f" ({text.splitlines()[0][:120]})" if text else ""
    return f"out of memory{detail}; try fewer --filters or --patches, or a lower --memory"


def _print_diagnostic(severity: str, message: object) -> None:
    print(f"sufl: {severity}: {' '.join(str(message).split())}", file=sys.stderr)
