"""A resumable `.npy` file that is written in row order."""

import glob
import math
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from sufl_jax.runtime.atomic_files import atomic_write, publish_file
from sufl_jax.runtime.checkpoints import SaveThrottle
from sufl_jax.runtime.memory import check_disk_space


class RowFile:
    """An `.npy` file that is renamed to `path` when complete, and resumed if `digest` matches.

    The caller must hold `lock_path(path)`.
    """

    def __init__(self, path: Path, digest: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} exists and is not a file")
        self.path, self.throttle = path, SaveThrottle()
        self.partial = path.with_name(f".{path.name}.{digest}.rows")
        self.counter = self.partial.with_suffix(".done")
        if self.partial.exists() and self.counter.exists():
            self.rows = np.load(self.partial, "r+")
            self.row_count = int(self.counter.read_text())
            return
        for suffix in ("done", "rows"):  # left by an abandoned job for this path
            for stale in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 32}.{suffix}"):
                stale.unlink()
        check_disk_space(path.parent, math.prod(shape) * np.dtype(dtype).itemsize)
        self.rows = np.lib.format.open_memmap(self.partial, "w+", dtype, shape)
        self.row_count = 0
        if path.exists():
            self.partial.chmod(path.stat().st_mode | 0o600)

    def record_progress(self, row_count: int) -> None:
        """Record that the first `row_count` rows are written."""
        self.throttle.save_if_due(lambda: self._save_progress(row_count))

    def finalize_array(self) -> np.ndarray:
        """Rename the file to `path` and return a read-only memory map. No view of `rows` may exist.

        If the rename fails, the counter file lets the next call finish without recomputation.
        """
        self._save_progress(len(self.rows))
        del self.rows  # Windows cannot rename a mapped file
        publish_file(self.partial, self.path)
        self.counter.unlink()
        return np.load(self.path, "r")

    def _save_progress(self, row_count: int) -> None:
        self.rows.flush()
        with atomic_write(self.counter) as file:
            file.write(b"%d" % row_count)


def check_not_mapped_from(out: str | Path | None, array: object) -> None:
    """Raise ValueError if `array` is a memory-mapped view of the file `out`."""
    target = out and Path(out).expanduser().resolve()
    while target and target.exists() and array is not None:
        source = array.filename if isinstance(array, np.memmap) else None
        if source and Path(source).exists() and target.samefile(source):
            raise ValueError(f"the samples are mapped from {out}; pass another path as out")
        array = getattr(array, "base", None)
