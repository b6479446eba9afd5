"""The plain formulas, without tiles or folding, to compare with the library's programs."""

import jax
import jax.numpy as jnp

import sufl_jax as sufl
from experiments.benchmarks.baseline import split_quadrants


def compute_loss(xp, filters, x):
    """Return the L2-regularized sparse filtering loss; `xp` is `jax.numpy` or `torch`."""
    a = xp.sqrt((x @ filters.T) ** 2 + 1e-8)
    a = a / xp.sqrt((a * a).sum(0) + 1e-8)
    return (a / xp.sqrt((a * a).sum(1) + 1e-8)[:, None]).sum() + 0.005 * (filters**2).sum()


@jax.jit
@jax.default_matmul_precision("highest")
def compute_value_and_grad(filters, x):
    return jax.value_and_grad(compute_loss, 1)(jnp, filters, x)


@jax.jit(static_argnums=2)
@jax.default_matmul_precision("highest")
def extract_features(filters, images, patch_size):
    patches = sufl.normalize_contrast(sufl.dense_patches(images, patch_size=patch_size))
    maps = jnp.abs(patches @ filters.T)
    return jnp.hstack([quadrant.sum((1, 2)) for quadrant in split_quadrants(maps)])


def compute_hinge_loss(coefs, features, signs):
    rows = features.astype(jnp.float32)
    rows /= jnp.linalg.norm(rows, axis=1, keepdims=True)
    return jnp.sum(jnp.maximum(1 - signs * (rows @ coefs[0].T + coefs[1]), 0) ** 2)


def compute_moments(features):
    centered = features - features.mean(axis=0)
    return centered.T @ centered


def compute_gaussian_kernel(left, right):
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1)
    return jnp.exp(left @ right.T - squares / 2)
