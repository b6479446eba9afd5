"""Fold a layer's preprocessing into its filters, so that no patch is materialized."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from sufl_jax import encoders
from sufl_jax.core.binding import STATIC, Bound, unwrap_function
from sufl_jax.core.devices import get_profile
from sufl_jax.core.patches import Shape, get_map_shape
from sufl_jax.core.products import matmul
from sufl_jax.core.sharding import pad_rows
from sufl_jax.core.tracing import compile_or_interpret
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors import winograd
from sufl_jax.extractors.layer import Layer
from sufl_jax.extractors.pooling import Pooling
from sufl_jax.preprocessing.normalization import broadcast_columns
from sufl_jax.preprocessing.whitening import Preprocessing

MAX_UNROLLED_SIDE = 64  # the longest window side for which the variance sums are unrolled


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Convolution(Layer):
    """An equivalent `Layer` that computes `(sample - offset) ∗ kernel * contrast + bias`."""

    kernel: Float[Array, "points inner K"]
    offset: Float[Array, " C"]
    bias: Float[Array, " K"] | None
    plan: winograd.Plan = field(metadata=STATIC)

    def codes(self, sample: Float[Array, "*space C"]) -> Float[Array, "*map F"]:
        sample = self._pad_edges(sample) if self.padding else sample
        code_maps, order = self._encode_permuted_patches(sample, is_pooled=False)
        codes = jnp.concatenate(code_maps, -1)
        is_sorted = np.array_equal(order, np.arange(len(order)))
        return codes if is_sorted else codes[np.argsort(order)[np.sum(order < 0) :]]

    def _get_band_unit(self, pooling: Pooling, num_rows: int) -> int:
        return math.lcm(self.plan.outputs, pooling.get_block_size(num_rows))

    def _pool_band(self, pooling: Pooling, band: Array, rows: AnyArray, num_rows: int) -> Array:
        # The rows are not sorted, which saves a transpose.
        code_maps, order = self._encode_permuted_patches(band, is_pooled=True)
        rows = (rows[order] + 1) * (order >= 0) - 1
        if (size := pooling.get_block_size(num_rows)) > 1 and self.plan.outputs in (1, size):
            code_maps = [self._sum_blocks(codes, rows >= 0, size) for codes in code_maps]
            rows = rows[self._slice_block_rows(len(rows), size)[0]]
        return jnp.concatenate([pooling.pool_band(c, rows, num_rows) for c in code_maps], -1)

    def _slice_block_rows(self, row_count: int, size: int) -> list[slice]:
        """Return the slices of a permuted map that select each block's first, second, ... row."""
        if self.plan.outputs == 1:
            return [slice(index, None, size) for index in range(size)]
        return [slice(i * row_count // size, (i + 1) * row_count // size) for i in range(size)]

    def _sum_blocks(self, codes: Array, is_valid: AnyArray, size: int) -> Array:
        """Add the valid rows of each block of `size`; XLA fuses the sum with the activation."""
        mask = jnp.expand_dims(is_valid, range(1, codes.ndim))
        first, *others = (codes[s] * mask[s] for s in self._slice_block_rows(len(codes), size))
        return sum((pad_rows(each, len(first), "constant") for each in others), first)

    def _encode_permuted_patches(
        self, sample: Float[Array, "*space C"], is_pooled: bool
    ) -> tuple[list[Array], np.ndarray]:
        """Return the code maps of `sample` in Winograd row order, and row indices (-1: padding)."""
        positions = get_map_shape(sample.shape[:-1], self.patch_size, self.stride)
        sample = sample - broadcast_columns(self.offset, sample)
        image = sample.reshape(len(sample), -1, sample.shape[-1])
        window, stride = (*self.patch_size, 1)[:2], (*self.stride, 1)[:2]
        eps = self.preprocessing.contrast_eps
        folded = encoders.FOLDED_ENCODERS[unwrap_function(self.encoder)]
        may_round = is_pooled and self.plan.points == 1 and not folded.compares_filters
        in_float16 = may_round and get_profile().tensor_cores
        responses = winograd.compute_cross_correlation(
            self.plan,
            self.kernel,
            image,
            stride[1],
            zero_sum=eps is not None,
            in_float16=in_float16,
        )
        outputs, tiles = responses.shape[:2]
        order = np.arange(tiles * outputs).reshape(tiles, outputs).T.ravel()
        responses = responses.reshape(len(order), *positions[1:], -1)
        if eps is not None:
            variance = pad_rows(_compute_variances(image, window, stride), len(order), "constant")
            variance = variance.reshape(tiles, outputs, -1).swapaxes(0, 1)
            variance = variance.reshape(*responses.shape[:-1], 1)
            scale = lax.rsqrt(variance + jnp.maximum(eps, 1e-30))
            masked_scale = lax.optimization_barrier(scale * (variance > 0))
            responses = _scale_responses(responses, masked_scale, scale)
        if self.bias is not None:
            responses += broadcast_columns(self.bias, responses)
        options = self.encoder.options if isinstance(self.encoder, Bound) else {}
        arguments = [responses]
        if folded.needs_patch:
            arguments = jnp.split(responses, [len(self.filters)], -1)
        code_maps = jax.tree.leaves(folded.activation(*arguments, **options))
        return code_maps, np.where(order < positions[0], order, -1)


@jax.custom_jvp
def _scale_responses(responses: Array, masked_scale: Array, scale: Array) -> Array:
    """Return `responses * masked_scale`; the derivative in `responses` is the unmasked `scale`."""
    return responses * masked_scale


@_scale_responses.defjvp
def _scale_responses_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    responses, _, scale = primals
    return _scale_responses(*primals), tangents[0] * scale + responses * tangents[1]


def _compute_variances(
    image: Float[Array, "H W C"], window: Shape, stride: Shape
) -> Float[Array, "h P"]:
    """Return the variance of each `window` of `image` at `stride`; exactly 0 if it is constant."""

    def merge_moments(means: Sequence[Array], within: Sequence[Array]) -> Float[Array, "2 h w"]:
        shifted = [each - means[0] for each in means]
        mean = sum(shifted[1:], shifted[0]) / len(means)
        squares = [*within, *((each - mean) ** 2 for each in shifted)]
        stacked = jnp.stack([means[0] + mean, sum(squares[1:], squares[0]) / len(means)])
        return lax.optimization_barrier(stacked)  # prevents XLA from recomputing them for each use

    moments = merge_moments(list(jnp.moveaxis(image, -1, 0)), ())
    for axis in (1, 0):
        span = image.shape[axis] - window[axis] + 1
        slice_axis = partial(lax.slice_in_dim, stride=stride[axis], axis=axis)
        starts = range(window[axis])
        moments = merge_moments(*([slice_axis(m, i, i + span) for i in starts] for m in moments))
    return moments[1]


def fold_layer(layer: Layer) -> Layer:
    """Return `layer` as a minimum-cost `Convolution`, or unchanged if unsupported or slower."""
    is_foldable = any(
        unwrap_function(layer.encoder) is encoder for encoder in encoders.FOLDED_ENCODERS
    )
    if not (is_foldable and layer.patch_size and type(layer) is Layer) or layer.dilation:
        return layer
    if layer.preprocessing.contrast_eps is not None and max(layer.patch_size) > MAX_UNROLLED_SIDE:
        return layer
    (num_filters, dimension), channels = layer.filters.shape, layer.inputs.shape[-1]
    height, row_width = layer.patch_size[0], math.prod(layer.patch_size[1:]) * channels
    num_rows = get_map_shape(layer.inputs.shape[:-1], layer.patch_size, layer.stride)[0]
    plans = winograd.list_plans(height, layer.stride[0])[: None if get_profile().winograd else 1]
    if isinstance(pooling := layer.pooling, Pooling) and pooling.get_block_size(num_rows) > 1:
        plans = [plan for plan in plans if plan.outputs in (1, pooling.get_block_size(num_rows))]
    _, affine, needs_patch, _ = encoders.FOLDED_ENCODERS[unwrap_function(layer.encoder)]
    responses = num_filters + dimension * needs_patch
    plan = min(plans, key=lambda plan: plan.estimate_cost(num_rows, row_width, responses))
    patch_cost = num_rows * dimension * (height * row_width + num_filters)
    if patch_cost < plan.estimate_cost(num_rows, row_width, responses):
        return layer
    kernel, offset, bias = _fold_filters(
        layer.filters, layer.preprocessing, plan=plan, channels=channels, affine=affine
    )
    return Convolution(**vars(layer), kernel=kernel, offset=offset, bias=bias, plan=plan)


@compile_or_interpret
def _fold_filters(
    filters: Array, steps: Preprocessing, *, plan: winograd.Plan, channels: int, affine: Callable
) -> tuple[Array, Array, Array | None]:
    filters, encoder_bias = affine(filters)
    offset, biases = jnp.zeros(channels, "f"), [] if encoder_bias is None else [encoder_bias]
    if (whitening := steps.whitening) is not None:
        filters = matmul(filters, whitening.matrix.T)
        biases.append(-matmul(filters, whitening.mean))
    if steps.standardization is not None:
        mean, filters = steps.standardization.mean, filters * steps.standardization.scale[None]
        if steps.contrast_eps is None:  # a large mean would lose precision in the product
            offset = mean[:channels]
        biases.append(-matmul(filters, mean - jnp.tile(offset, len(mean) // channels)))
    if steps.contrast_eps is not None:
        filters -= filters.mean(axis=1, keepdims=True)
    bias = sum(biases[1:], biases[0]) if biases else None
    return winograd.transform_filters(plan, filters, channels), offset, bias
