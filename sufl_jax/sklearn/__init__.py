"""scikit-learn estimators that wrap the fitting and extraction functions."""

from sufl_jax.sklearn.classifiers import KernelClassifier, LinearSVM, RidgeClassifier
from sufl_jax.sklearn.transformers import (
    ICA,
    OMP,
    DictionaryLearning,
    KMeansFeatures,
    PatchFeatures,
    PCAFeatures,
    PredictiveSparseDecomposition,
    RandomFilters,
    RandomPatches,
    SparseAutoencoder,
    SparseFiltering,
    SparseRBM,
)

__all__ = [
    "ICA",
    "OMP",
    "DictionaryLearning",
    "KMeansFeatures",
    "KernelClassifier",
    "LinearSVM",
    "PCAFeatures",
    "PatchFeatures",
    "PredictiveSparseDecomposition",
    "RandomFilters",
    "RandomPatches",
    "RidgeClassifier",
    "SparseAutoencoder",
    "SparseFiltering",
    "SparseRBM",
]
