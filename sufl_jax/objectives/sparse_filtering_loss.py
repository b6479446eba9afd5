"""The sparse filtering objective, and a tiled form that never stores all N×K features."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from sufl_jax.core import validation
from sufl_jax.core.binding import bind, unwrap_function
from sufl_jax.core.devices import CPU, get_profile
from sufl_jax.core.products import (
    THREE_PASSES,
    matmul,
    multiply_transposed,
    round_to_float16,
)
from sufl_jax.core.sharding import ShardedRows, pad_rows, unpad_shards
from sufl_jax.core.tiling import compute_gram, get_rows_per_tile, sum_losses, sum_tiles
from sufl_jax.core.tracing import Compiled
from sufl_jax.core.validation import AnyArray
from sufl_jax.objectives.components import EPSILON, l1_over_l2, l2_penalty, soft_absolute

MAX_GRAM_WIDTH = 4096  # above this D, a pass over the patches is cheaper than the Gram matrix
MAX_RESPONSE = 32.0  # normalized responses are below 1, unless the Gram matrix is ill-conditioned

Objective = Callable[..., PyTree]
Component = Callable[[Array], Array]


def compute_objective(
    filters: Float[Array, "K D"],
    patches: Float[Array, "N D"],
    weight_decay: float | Array,
    activation: Component = soft_absolute,
    sparsity: Component = l1_over_l2,
    penalty: Component = l2_penalty,
) -> Float[Array, ""]:
    """Return the sparse filtering loss of `filters` on `patches`, computed without tiling."""
    features = activation(matmul(patches, filters.T))
    # Normalize each feature over the patches.
    features *= lax.rsqrt(jnp.sum(features * features, axis=0, keepdims=True) + EPSILON)
    # `l1_over_l2` normalizes each row and takes its L1 norm.
    return sparsity(features).sum() + weight_decay * penalty(filters)


def compute_tiled_objective(
    filters: Float[Array, "K D"],
    patches: Float[Array, "N D"] | ShardedRows,
    weight_decay: float | Array,
    activation: Component = soft_absolute,
    sparsity: Component = l1_over_l2,
    penalty: Component = l2_penalty,
    *,
    tile_size: int,
    gram: Float[Array, "D D"] | None = None,
) -> Float[Array, ""]:
    """Return `compute_objective`, accumulated over tiles of `tile_size` rows of `patches`."""
    if unwrap_function(activation) is soft_absolute and filters.shape[1] <= MAX_GRAM_WIDTH:
        # Σ (x·w)² + ε is a quadratic form in w, so the norms need no pass over the features.
        gram = compute_gram(patches) if gram is None else gram
        squares = jnp.maximum(jnp.sum(matmul(filters, gram) * filters, axis=1), 0.0)
        squares += len(patches) * EPSILON
    else:
        squares = sum_tiles(partial(_sum_squares, filters, activation), patches, tile_size)
    scale = lax.rsqrt(squares + EPSILON)
    if unwrap_function(activation) is soft_absolute and unwrap_function(sparsity) is l1_over_l2:
        params: PyTree = filters.T * scale[None], EPSILON * scale * scale
        if get_profile().shares_host_memory:
            params = tuple(jnp.stack([array, array]) for array in params)
        total = sum_losses(
            _compute_l1_l2_losses, params, patches, 2 * tile_size, _differentiate_tile
        )
    else:
        row_params = filters, scale, activation, sparsity
        total = sum_losses(_compute_row_losses, row_params, patches, tile_size)
    return total + weight_decay * penalty(filters)


def sparse_filtering(
    filters: Float[AnyArray, "K D"],
    patches: Float[AnyArray, "N D"],
    *,
    weight_decay: float = 0.01,
    activation: Component = soft_absolute,
    sparsity: Component = l1_over_l2,
    penalty: Component = l2_penalty,
    gram: Float[Array, "D D"] | None = None,
    tile_size: int | None = None,
) -> Float[Array, ""]:
    """Return the scalar `Σ sparsity(F) + weight_decay * penalty(filters)`, summed over patches.

    F is `activation(patches @ filters.T)` with each column normalized to unit length, for `filters`
    `[K, D]` and `patches` `[N, D]`. Raises ValueError if they are not finite or differ in D.

    Args:
        activation: An elementwise function.
        sparsity: A row-wise function from `[n, K]` to `[n]`.
        gram: A precomputed `patches.T @ patches`, for repeated calls with the same patches.
        tile_size: The number of patches per tile. The default depends on the device.

    >>> round(float(sparse_filtering(jnp.eye(2), jnp.eye(2), weight_decay=1.0)), 2)
    3.0
    """
    filters = validation.check_matrix(filters, "the filters")
    if not isinstance(patches, ShardedRows):
        patches = validation.check_matrix(patches, "the patches")
    validation.check_same_width(filters, patches)
    validation.check_positive(weight_decay, "weight_decay", or_zero=True)
    if tile_size is None:
        tile_size = _get_default_tile_size(len(patches), *filters.shape)
    components = bind(activation), bind(sparsity), bind(penalty)
    size = validation.check_integer(tile_size, "tile_size")
    return _evaluate_objective(filters, patches, weight_decay, components, gram, tile_size=size)


def needs_gram(shape: tuple[int, ...], num_filters: int, tile_size: int | None) -> bool:
    """Return whether the default objective uses the Gram matrix for patches of this `shape`."""
    tile_size = tile_size or _get_default_tile_size(shape[0], num_filters, shape[1])
    return shape[0] > tile_size and shape[1] <= MAX_GRAM_WIDTH


def _get_default_tile_size(row_count: int, num_filters: int, width: int) -> int:
    """Return `row_count` for a small problem, which selects the plain formula, or else less."""
    if row_count * num_filters <= min(get_profile().tile_floats, CPU.tile_floats):
        return row_count
    return max(256, min(row_count - 1, get_rows_per_tile(4 * max(num_filters, width))))


@Compiled
def _evaluate_objective(
    filters: Array,
    patches: Array | ShardedRows,
    weight_decay: Array,
    components: tuple[Component, Component, Component],
    gram: Array | None,
    *,
    tile_size: int,
) -> Array:
    filters, patches = jax.tree.map(lambda array: array.astype(jnp.float32), (filters, patches))
    if tile_size >= len(patches):
        return compute_objective(filters, unpad_shards(patches), weight_decay, *components)
    return compute_tiled_objective(
        filters, patches, weight_decay, *components, tile_size=tile_size, gram=gram
    )


def _sum_squares(
    filters: Array, activation: Component, tile: Array, weights: Array
) -> Float[Array, " K"]:
    return matmul(weights, activation(matmul(tile, filters.T)) ** 2)


def _compute_row_losses(params: PyTree, tile: Float[Array, "n D"]) -> Float[Array, " n"]:
    filters, scale, activation, sparsity = params
    return sparsity(activation(matmul(tile, filters.T)) * scale[None])


def _split_halves(rows: Array) -> Array:
    """Split `rows` into two halves, one per filter copy, to avoid false sharing between cores."""
    return pad_rows(rows, len(rows) + len(rows) % 2, "constant").reshape(2, -1, *rows.shape[1:])


def _map_halves(function: Callable[..., PyTree], params: PyTree, *arrays: Array) -> PyTree:
    """Call `function` on `arrays`, or on their halves if `params` contains two filter copies."""
    if params[0].ndim == 2:
        return function(params, *arrays)
    return jax.vmap(function)(params, *map(_split_halves, arrays))


def _compute_l1_l2_terms(
    params: PyTree, rows: Float[Array, "n D"]
) -> tuple[Array, Array, Array, Array]:
    """Return the responses, reciprocal features, L1 norms and reciprocal L2 norms of `rows`."""
    filters, floor = params
    responses = matmul(rows, filters)
    if get_profile().tensor_cores:  # the rounding errors cancel in the sum over N×K terms
        responses = round_to_float16(responses, MAX_RESPONSE)
    squares = responses * responses + floor[None]
    inverses = lax.rsqrt(squares)
    l1 = jnp.sum(squares * inverses, axis=1)
    return responses, inverses, l1, lax.rsqrt(squares.sum(axis=1) + EPSILON)


def _compute_l1_l2_losses(params: PyTree, tile: Float[Array, "n D"]) -> Float[Array, " n"]:
    """Return the default loss per row of `tile`; `params` includes the feature normalization."""
    _, _, l1, inverse_l2 = _map_halves(_compute_l1_l2_terms, params, tile)
    return (l1 * inverse_l2).ravel()[: len(tile)]


def _differentiate_tile(params: PyTree, tile: Array, weights: Array) -> tuple[Array, PyTree]:
    losses, gradient = _map_halves(_differentiate_rows, params, tile, weights)
    return losses.sum(), gradient


def _differentiate_rows(params: PyTree, rows: Array, weights: Array) -> tuple[Array, PyTree]:
    responses, inverses, l1, inverse_l2 = _compute_l1_l2_terms(params, rows)
    l1_factor = weights * inverse_l2  # per-row coefficients of the two norms' gradients
    l2_factor = l1_factor * l1 * inverse_l2 * inverse_l2
    response_grad = responses * (l1_factor[:, None] * inverses - l2_factor[:, None])
    if get_profile().tensor_cores:
        bound = (1 + responses.shape[1] ** 0.5) / EPSILON**0.5
        response_grad = round_to_float16(response_grad, bound)
    filter_grad = multiply_transposed(rows, response_grad, THREE_PASSES)
    floor_grad = 0.5 * (jnp.sum(l1_factor[:, None] * inverses, axis=0) - l2_factor.sum())
    return jnp.sum(l1_factor * l1), (filter_grad, floor_grad)
