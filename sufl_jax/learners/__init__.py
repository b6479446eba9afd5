"""Learners: `learner(key, patches[N, D], num_filters) -> Result`, with filters `[K, D]`.

Each learner raises ValueError if `patches` is not a finite matrix or an option is out of range.
"""

from sufl_jax.learners.autoencoder import learn_autoencoder
from sufl_jax.learners.clustering import learn_kmeans, learn_omp
from sufl_jax.learners.dictionary import learn_dictionary
from sufl_jax.learners.filtering import learn_filters, random_filters
from sufl_jax.learners.ica import learn_ica
from sufl_jax.learners.patches import random_patches
from sufl_jax.learners.pca import learn_pca
from sufl_jax.learners.predictive import learn_psd
from sufl_jax.learners.rbm import learn_rbm

__all__ = [
    "learn_autoencoder",
    "learn_dictionary",
    "learn_filters",
    "learn_ica",
    "learn_kmeans",
    "learn_omp",
    "learn_pca",
    "learn_psd",
    "learn_rbm",
    "random_filters",
    "random_patches",
]
