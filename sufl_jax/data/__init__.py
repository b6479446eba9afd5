"""Data sources. `load` detects the format of a source and returns a `Dataset`."""

from sufl_jax.data.dataset import Dataset
from sufl_jax.data.sources import load

__all__ = ["Dataset", "load"]
