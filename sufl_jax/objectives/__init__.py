"""Objectives, `objective(filters[K, D], patches[N, D]) -> scalar`, and their components.

An objective on views takes `patches[V, N, D]`, and its `*_loss` function takes `codes[V, N, K]`.
"""

from sufl_jax.objectives.components import (
    l1_over_l2,
    l1_penalty,
    l2_penalty,
    log_activation,
    lp_over_lq,
    no_penalty,
    rectifier,
    soft_absolute,
)
from sufl_jax.objectives.multiview import (
    info_nce,
    info_nce_loss,
    multiview_sparse_filtering,
    multiview_sparsity_loss,
    slowness,
    slowness_loss,
    vicreg,
    vicreg_loss,
)
from sufl_jax.objectives.sparse_filtering_loss import sparse_filtering

__all__ = [
    "info_nce",
    "info_nce_loss",
    "l1_over_l2",
    "l1_penalty",
    "l2_penalty",
    "log_activation",
    "lp_over_lq",
    "multiview_sparse_filtering",
    "multiview_sparsity_loss",
    "no_penalty",
    "rectifier",
    "slowness",
    "slowness_loss",
    "soft_absolute",
    "sparse_filtering",
    "vicreg",
    "vicreg_loss",
]
