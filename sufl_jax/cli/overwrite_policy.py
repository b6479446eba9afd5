"""The overwrite policy for `--out`: replace only files that `sufl` wrote, and never an input."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sufl_jax.registry import COMPONENTS
from sufl_jax.runtime.atomic_files import set_publish_hook
from sufl_jax.runtime.outputs import (
    REPORTS,
    check_not_model,
    is_model,
    is_recorded_output,
    record_output,
)

CLUSTER_FILES = ("clusters.csv", "clusters.html")


@contextmanager
def guard_outputs(args: Namespace) -> Iterator[None]:
    """Validate the output paths in `args` on entry, and again before each file is replaced."""
    names = (REPORTS | {"cluster": CLUSTER_FILES}).get(args.command, [""])
    paths = [args.out / name for name in names] if args.out else []
    paths += [path for path in map(vars(args).get, ("timeline", "plot")) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(
            f"--out, --timeline and --plot must be distinct paths, got {[*map(str, paths)]}"
        )
    for path in paths:
        _check_output_path(path, args)
    targets = {alias for p in paths for alias in (p.resolve(), p.parent.resolve() / p.name)}

    def check_and_record_output(temporary: Path, target: Path) -> None:
        if target in targets:
            record_output(temporary, target.parent)  # before the rename, in case of a kill
            _check_output_path(target, args)

    with set_publish_hook(check_and_record_output):
        yield


def _check_output_path(path: Path, args: Namespace) -> None:
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise ValueError(f"{path} is a symbolic link loop; choose another --out")
    directory = next(parent for parent in target.parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise ValueError(f"{directory} is not a writable directory; choose another --out")
    if not target.exists():
        return
    if not target.is_file():
        raise ValueError(f"{path} is a directory or a device; --out must name a regular file")
    if any(p.exists() and p.samefile(target) for p in _iterate_input_paths(args)):
        raise ValueError(f"{path} is one of the inputs; choose another --out")
    if args.command != "fit" and (args.command, path.name) != ("run", "model.sufl"):
        check_not_model(path)
    if not (is_model(target) or is_recorded_output(path) or is_recorded_output(target)):
        raise ValueError(
            f"{path} exists and is not an unmodified sufl output; move it, or change --out"
        )


def _iterate_input_paths(args: Namespace) -> Iterator[Path]:
    """Yield the model and data paths in `args`; Python files are never `sufl` outputs."""
    if "model" in args:
        yield args.model
    if "recipe" in args and args.recipe not in COMPONENTS["recipe"]:
        yield Path(args.recipe).expanduser()
    if "data" in args:
        yield (args.data_dir or Path()) / args.data
