"""Encoders: `encoder(filters[K, D], patches[..., D]) -> codes[..., F]`.

Each encoder raises ValueError if `filters` and `patches` differ in D. Set encoder options with
`bind`, as in `bind(split_threshold, threshold=0.5)`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sufl_jax.coding.convolutional import convolutional_arm
from sufl_jax.coding.lasso import lasso
from sufl_jax.coding.unrolled import arm, lista
from sufl_jax.core import validation
from sufl_jax.core.products import matmul
from sufl_jax.objectives import components
from sufl_jax.preprocessing.normalization import broadcast_columns, normalize_rows

__all__ = [
    "absolute",
    "arm",
    "convolutional_arm",
    "hard_assignment",
    "lasso",
    "leaky",
    "linear",
    "lista",
    "rectifier",
    "sigmoid",
    "split_threshold",
    "triangle",
]

THRESHOLD = 0.25

Filters = Float[Array, "K D"]
Patches = Float[Array, "... D"]
Codes = Float[Array, "... K"]
Affine = tuple[Float[Array, "R D"], Float[Array, " R"] | None]  # rows and their biases


def linear(filters: Filters, patches: Patches) -> Codes:
    """Return the responses `z = patches @ filters.T`, of shape `[..., K]`."""
    validation.check_same_width(filters, patches)
    return matmul(patches, filters.T)


def absolute(filters: Filters, patches: Patches) -> Codes:
    """Return `max(|z|, 1e-4)`, of shape `[..., K]`, for `z = patches @ filters.T`.

    It approximates `soft_absolute` to within 5e-5 without a square root.
    """
    return _apply_absolute(linear(filters, patches))


def rectifier(filters: Filters, patches: Patches) -> Codes:
    """Return `max(z, 0)`, of shape `[..., K]`, for `z = patches @ filters.T`."""
    return components.rectifier(linear(filters, patches))


def leaky(filters: Filters, patches: Patches) -> Codes:
    """Return the invertible `max(z, z / 2)`, of shape `[..., K]`, for `z = patches @ filters.T`."""
    return _apply_leaky(linear(filters, patches))


def split_threshold(
    filters: Filters, patches: Patches, *, threshold: float = THRESHOLD
) -> Float[Array, "... 2*K"]:
    """Return `max(z - threshold, 0)` and `max(-z - threshold, 0)`, concatenated to `[..., 2K]`.

    z is the product of `patches` with `filters` normalized to unit length.

    >>> split_threshold(jnp.eye(1), jnp.array([[1.0], [-2.0]])).tolist()
    [[0.75, 0.0], [0.0, 1.75]]
    """
    responses = linear(normalize_rows(filters), patches)
    return jnp.concatenate(_apply_split_threshold(responses, threshold), -1)


def compute_squared_distances(filters: Filters, patches: Patches) -> Codes:
    """Return `‖x - w‖²` for each row x of `patches` and each row w of `filters`."""
    validation.check_same_width(filters, patches)
    center = filters.mean(axis=0)  # centering avoids cancellation far from the origin
    filters, patches = filters - center[None], patches - broadcast_columns(center, patches)
    products = linear(filters, patches)
    squares = jnp.sum(patches * patches, axis=-1, keepdims=True) - 2 * products
    return jnp.maximum(squares + broadcast_columns(jnp.sum(filters**2, 1), products), 1e-12)


def triangle(filters: Filters, patches: Patches) -> Codes:
    """Return `max(mean(d) - d, 0)`, where d `[..., K]` is each patch's distance to `filters`."""
    return _rectify_distances(compute_squared_distances(filters, patches))


def find_maximum(scores: Codes) -> tuple[Int[Array, "..."], Float[Array, "..."]]:
    """Return the index and value of the first maximum along the last axis of `scores`.

    Two reductions are faster than `argmax`. XLA computes `scores` twice, so `scores` must be at
    most one rounding step from a materialized array.
    """
    best = scores.max(axis=-1, keepdims=True)
    indices = jax.lax.broadcasted_iota(jnp.float32, scores.shape, scores.ndim - 1)
    first = jnp.where(scores == best, indices, scores.shape[-1] - 1).min(axis=-1)
    return first.astype(jnp.int32), best[..., 0]


def hard_assignment(filters: Filters, patches: Patches) -> Codes:
    """Return a one-hot code `[..., K]` of the nearest of `filters` for each of `patches`."""
    return _encode_argmax(-compute_squared_distances(filters, patches))


def sigmoid(
    filters: Filters, patches: Patches, *, bias: Array | float = 0.0, split: bool = False
) -> Codes:
    """Return `1 / (1 + exp(-z - bias))`, of shape `[..., K]`, for `z = patches @ filters.T`.

    `bias` is a scalar or has shape `[K]`. `split` appends the codes of -z, for shape `[..., 2K]`.
    """
    return jnp.concatenate(_apply_sigmoid(linear(filters, patches), bias, split), -1)


def _apply_absolute(responses: Codes) -> Codes:
    return jnp.maximum(jnp.abs(responses), components.EPSILON**0.5)


def _apply_leaky(responses: Codes) -> Codes:
    return jnp.maximum(responses, responses / 2)


def _apply_split_threshold(responses: Codes, threshold: float = THRESHOLD) -> list[Codes]:
    return [jnp.maximum(side - threshold, 0.0) for side in (responses, -responses)]


def _apply_sigmoid(responses: Codes, bias: Array | float = 0.0, split: bool = False) -> list[Codes]:
    sides = (responses, -responses)[: 1 + split]
    bias = broadcast_columns(jnp.asarray(bias), responses)
    return [jax.nn.sigmoid(side + bias) for side in sides]


def _rectify_distances(squares: Codes) -> Codes:
    distances = jnp.sqrt(squares)
    return jnp.maximum(distances.mean(axis=-1, keepdims=True) - distances, 0.0)


def _encode_argmax(scores: Codes) -> Codes:
    # Avoid `find_maximum`: even behind a barrier, XLA may round these scores in two ways.
    return jax.nn.one_hot(scores.argmax(axis=-1), scores.shape[-1], dtype=jnp.float32)


def _build_similarity_map(filters: Filters) -> Affine:
    """Return the affine map from x to `‖x - c‖² - ‖x - w‖²` for `filters` w with mean c."""
    shifted = filters - (center := filters.mean(axis=0))[None]
    return 2 * shifted, -2 * matmul(shifted, center) - jnp.sum(shifted**2, axis=1)


def _build_triangle_map(filters: Filters) -> Affine:
    centering = jnp.eye(filters.shape[1], dtype=filters.dtype), -filters.mean(axis=0)
    similarity = _build_similarity_map(filters)
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), similarity, centering)


def _apply_triangle(similarity: Codes, centered: Patches) -> Codes:
    squared_norms = jnp.sum(centered * centered, axis=-1, keepdims=True)
    return _rectify_distances(jnp.maximum(squared_norms - similarity, 1e-12))


class FoldedEncoder(NamedTuple):
    """An encoder expressed as an `activation` of an `affine` map that is built from the filters.

    If `needs_patch`, the map also outputs the patch, which is the activation's second argument.
    Sign-split codes are returned as a list, so that each half is pooled before concatenation.
    `compares_filters` means that codes depend on small differences between responses.
    """

    activation: Callable[..., Codes | list[Codes]]
    affine: Callable[[Filters], Affine] = lambda filters: (filters, None)
    needs_patch: bool = False
    compares_filters: bool = False


# These encoders can be computed by a convolution, without extracting patches.
FOLDED_ENCODERS: dict[Callable, FoldedEncoder] = {
    linear: FoldedEncoder(lambda responses: responses),
    absolute: FoldedEncoder(_apply_absolute),
    rectifier: FoldedEncoder(components.rectifier),
    split_threshold: FoldedEncoder(
        _apply_split_threshold, lambda filters: (normalize_rows(filters), None)
    ),
    leaky: FoldedEncoder(_apply_leaky),
    sigmoid: FoldedEncoder(_apply_sigmoid),
    hard_assignment: FoldedEncoder(_encode_argmax, _build_similarity_map, compares_filters=True),
    triangle: FoldedEncoder(
        _apply_triangle, _build_triangle_map, needs_patch=True, compares_filters=True
    ),
}
