"""Custom functions, which the command line references as `FILE.py:NAME`."""

import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


class UserFiles:
    """A caching loader of Python files specified on the command line, never in a model file."""

    def __init__(self) -> None:
        self.scopes: dict[str, dict[str, Any]] = {}

    def run_file(self, file: str | Path) -> dict[str, Any]:
        """Execute `file` if it has not run yet, and return its global namespace."""
        if not (path := Path(file).expanduser().resolve()).is_file():
            raise ValueError(f"the Python file {file} does not exist")
        if str(path) not in self.scopes:
            sys.path.insert(0, str(path.parent))
            self.scopes[str(path)] = {}  # so that errors during execution are attributed to it
            self.scopes[str(path)] = runpy.run_path(str(path))
        return self.scopes[str(path)]

    def find_function(self, reference: str) -> Callable[..., Any]:
        """Resolve `reference`, of the form `FILE.py:NAME`, to a function."""
        file, _, name = reference.rpartition(":")
        if not callable(function := self.run_file(file).get(name)):
            raise ValueError(f"{file} defines no function {name}")
        return function

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The callables of all files by name, or by `FILE:NAME` where names collide."""
        entries = [
            (Path(file).stem, name, value)
            for file, scope in self.scopes.items()
            for name, value in scope.items()
            if callable(value)
        ]
        by_name = {name: value for _, name, value in entries}
        collisions = {name for _, name, value in entries if value is not by_name[name]}
        return {f"{stem}:{n}" if n in collisions else n: value for stem, n, value in entries}

    def format_user_error(self, error: Exception) -> str | None:
        """Return a one-line message if `error` has a user file in its traceback, else None."""
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in self.scopes]
        if not (frames or isinstance(error, SyntaxError)):
            return None
        location = (
            f"{Path(frames[-1].filename).name}:{frames[-1].name}" if frames else "a user file"
        )
        return f"{location} failed: {type(error).__name__}: {str(error).partition('\n')[0]}"
