"""The division of a study's cells among jobs, and their files in a shared directory."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax

from sufl_jax.ablation.provenance import describe_environment, describe_option
from sufl_jax.core.validation import check_integer
from sufl_jax.runtime.atomic_files import atomic_write, lock_path

Job = tuple[int, int]  # this job's index, and the number of jobs


def check_job(job: Job) -> Job:
    """Return `job` as `(index, count)`; raise ValueError unless `0 <= index < count`."""
    if not (isinstance(job, tuple | list) and len(job) == 2):
        raise ValueError(f"job must be a pair (index, count), got {job!r}")
    index, count = check_integer(job[0], "the job index", 0), check_integer(job[1], "the job count")
    if index >= count:
        raise ValueError(f"the job index must be in 0..{count - 1} for {count} jobs, got {index}")
    return index, count


def select_cells[T](cells: Sequence[T], job: Job | None) -> Sequence[T]:
    """Return every `count`-th of `cells` from `index` on, or all `cells` if `job` is None."""
    return cells if job is None else cells[job[0] :: job[1]]


def load_or_compute(
    get_path: Callable[[], Path | None], compute: Callable[[], Any], identity: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the cell at `get_path()`; if it is missing, compute it and store it there.

    A cell has the items of `identity`, the `environment`, and the `result` of `compute()`. A
    process that needs a cell that another is computing waits for it. Nothing is stored if the
    path is None, or if `compute` changes it.
    """
    path = get_path()
    # The processes of one distributed run compute each cell together.
    needs_lock = path and not path.exists() and jax.process_count() == 1
    with lock_path(path) if path and needs_lock else nullcontext():
        if path and path.exists():
            return json.loads(path.read_bytes())
        cell = describe_option(identity) | {"environment": describe_environment()}
        cell["result"] = compute()
        if path and get_path() == path:
            with atomic_write(path) as file:
                file.write(json.dumps(cell, ensure_ascii=False).encode())
        return cell
