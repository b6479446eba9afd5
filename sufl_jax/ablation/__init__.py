"""Ablation studies over seeds, with random controls, paired intervals and cached results."""

from sufl_jax.ablation.study import ablate, accuracy_by_step
from sufl_jax.ablation.table import Table

__all__ = ["Table", "ablate", "accuracy_by_step"]
