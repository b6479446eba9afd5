"""Conversion of scikit-learn's argument conventions."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from sufl_jax.core.validation import check_no_missing

FLOATS = [np.float64, np.float32]  # other dtypes are converted to the first
Seed = int | np.random.RandomState | None


def get_seed(random_state: Seed) -> int:
    """Return `random_state` if it is an integer, otherwise a seed sampled from that generator."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)  # the same as jax.random.key(random_state) in the functions
    return int(check_random_state(random_state).randint(2**31))


def check_unmasked(values: ArrayLike) -> ArrayLike:
    """Return `values`; raise ValueError on masked entries, since scikit-learn ignores masks."""
    return check_no_missing(values, "the inputs") if np.ma.isMaskedArray(values) else values
