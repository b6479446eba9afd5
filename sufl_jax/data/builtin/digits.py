"""Read the 8×8 digits dataset bundled with scikit-learn."""

from importlib.metadata import distribution

import numpy as np

from sufl_jax.data.dataset import Dataset


def read_digits() -> Dataset:
    """Return 1,797 training images with values in 0..16, and no test set."""
    # Importing scikit-learn would take longer than a run on this dataset.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), delimiter=",")
    return Dataset.from_training_set(
        rows[:, :-1].reshape(-1, 8, 8, 1).astype("u1"), rows[:, -1].astype(int)
    )
