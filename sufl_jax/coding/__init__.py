"""Sparse coding: exact lasso solvers, and encoders that unroll a few solver steps."""

from sufl_jax.coding.lasso import lasso_loss
from sufl_jax.coding.proximal import soft_threshold

__all__ = ["lasso_loss", "soft_threshold"]
