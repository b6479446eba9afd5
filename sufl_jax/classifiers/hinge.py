"""Per-class loss and gradient of the squared hinge and of least squares, summed over rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Shaped

from sufl_jax.classifiers.column_tiles import ColumnTiles
from sufl_jax.classifiers.lbfgs import Point, dot_rows
from sufl_jax.core.products import matmul
from sufl_jax.core.tiling import get_rows_per_tile
from sufl_jax.core.validation import AnyArray, Scalar

Coefficients = tuple[Float[AnyArray, "c F"], Float[AnyArray, " c"]]  # weights and biases


class Loss(NamedTuple):
    """The loss `max(min_slack, 1 - y · score)²`, and the L2 penalty factor of the bias."""

    min_slack: float
    bias_penalty: float


SQUARED_HINGE, LEAST_SQUARES = Loss(0.0, 1.0), Loss(-np.inf, 0.0)


class Sums(NamedTuple):
    """Per-class sums over rows. The last column of `gradient` is the bias gradient."""

    loss: Float[AnyArray, "c 1"]
    gradient: Float[AnyArray, "c F+1"]
    active: Float[AnyArray, "c 1"]  # total weight of the rows with nonzero curvature


def get_tile_size(width: int) -> int:
    """Return the number of rows per tile for `width` features."""
    return max(16, get_rows_per_tile(width))


def compute_linear_scores(
    features: Shaped[AnyArray, "n F"], *, coefs: Coefficients, scaling: Callable[[Array], Array]
) -> Float[Array, "n c"]:
    """Return `scaling(features) @ weights.T + bias`, where `coefs` is `(weights, bias)`."""
    return matmul(scaling(jnp.asarray(features, jnp.float32)), coefs[0].T) + coefs[1][None]


def sum_hinge_terms(
    params: PyTree, features: Shaped[Array, "n F"], mask: Array, targets: Array, weights: Array
) -> Sums:
    """Sum the loss and gradient over the tile `features`; `mask` is 0 for padding rows."""
    (coefs, bias), scaling, min_slack = params
    weights, rows = (mask * weights)[:, None], ColumnTiles(features, scaling)
    products, row_scale = rows.multiply(coefs)
    signs = jnp.where(targets[:, None] == jnp.arange(len(coefs))[None], 1.0, -1.0)
    slack = jnp.maximum(1 - signs * (products + bias[None]), min_slack)
    totals = (jnp.stack([slack * slack, slack > min_slack]) * weights[None]).sum(1)[..., None]
    gradient = rows.multiply_transposed(-2 * signs * slack * weights, row_scale)
    return Sums(totals[0], gradient, totals[1])


def add_penalty(loss: Loss, C: Scalar, params: Float[AnyArray, "c F+1"], sums: Sums) -> Point:
    """Return the objective `‖params‖² / 2 + C * sums.loss` and its gradient as a `Point`.

    `Point.aux` is the coefficient of the second-moment matrix in the Hessian.
    """
    penalized = params * np.r_[np.ones(params.shape[1] - 1), loss.bias_penalty].astype("f")[None]
    value = C * sums.loss + dot_rows(penalized, params) / 2
    return Point(params, value, C * sums.gradient + penalized, 2 * C * sums.active)
