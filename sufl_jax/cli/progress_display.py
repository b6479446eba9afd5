"""The commands' progress on stderr: a bar on a terminal, and otherwise plain lines."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from sufl_jax.core.progress import Progress


class ProgressLines:
    """A progress callback that logs to stderr at stage boundaries and every `interval` seconds."""

    def __init__(self, started: float, interval: float) -> None:
        self.started, self.interval = started, interval
        self.stage, self.last_print = "", started

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.perf_counter()
        if stage != self.stage or done == total or now - self.last_print >= self.interval:
            print(f"{now - self.started:7.1f} s  {stage} {done:,}/{total:,}", file=sys.stderr)
            self.stage, self.last_print = stage, now


class ProgressBar:
    """A progress callback that draws the current stage's bar on the terminal `file`."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.bar: tqdm | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        bar = self.bar
        if bar is None or (bar.desc, bar.total) != (stage, total) or done < bar.n:
            self.close()
            options = {"file": self.file, "leave": False, "dynamic_ncols": True, "miniters": 1}
            self.bar = tqdm(desc=stage, total=total, initial=done, unit="", **options)
        else:
            bar.update(done - bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


@contextmanager
def display_progress(started: float, interval: float) -> Iterator[Progress]:
    """Yield the progress callback for stderr. Other output to the terminal appears above a bar."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield ProgressLines(started, interval)
        return
    stdout = DummyTqdmFile(sys.stdout) if sys.stdout and sys.stdout.isatty() else sys.stdout
    with (
        closing(ProgressBar(sys.stderr)) as bar,
        redirect_stderr(DummyTqdmFile(sys.stderr)),
        redirect_stdout(stdout),
    ):
        yield bar
