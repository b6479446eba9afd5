"""The sparse filtering loss and gradient, with the N×K features held only in registers.

Let W be the filters divided by their features' norms, and f the equally scaled ε. The reciprocal
L2 norm of the features of patch x is `a = (x·WᵀWx + Σf + ε)^-½`, which needs no N×K matrix. With
Y the patches multiplied by a, the kernel computes

    R = WYᵀ,   U = sqrt(R² + f a²ᵀ),   S = R / U,

and returns SY and the sums of U along both axes. The loss is ΣU. With l the sum of U per patch,
the gradient with respect to W is `SY - W Yᵀ diag(l) Y`. A second, smaller launch with the identity
matrix as W computes `Yᵀ diag(l) Y`.

W, Y and S are each split into two float16 terms, which together have 22 significant bits, so each
product takes three tensor-core passes and has nearly the accuracy of float32.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, PyTree

from experiments.kernels import common
from experiments.kernels.common import BLOCK, multiply_tiles, pad_to_multiples
from sufl_jax.core import validation
from sufl_jax.core.products import matmul
from sufl_jax.core.tiling import compute_gram
from sufl_jax.objectives.components import EPSILON, l2_penalty

MAX_WIDTH = 256  # the largest D that fits in shared memory; above 128, many registers spill
MAX_PROGRAM_COUNT = 2 * 132  # two resident programs on each multiprocessor of an H100
STAGE_COUNT = 3  # the number of patch tiles in shared memory
MAX_OPERAND = 2.0**14  # operands are scaled to this, so that their low terms do not underflow
MIN_SQUARE = 1e-30  # keeps the reciprocal square root finite in padded rows and columns

Terms = tuple[Array, ...]  # float16 arrays that sum to one operand, in descending magnitude


def compute_value_and_grad(
    filters: Float[Array, "K D"],
    patches: Float[Array, "N D"],
    gram: Float[Array, "D D"] | None = None,
    *,
    weight_decay: float = 0.01,
    interpret: bool = False,
) -> tuple[Float[Array, ""], Float[Array, "K D"]]:
    """Return `sufl.objectives.sparse_filtering` and its gradient with respect to `filters`.

    `gram` is a precomputed `patches.T @ patches`. `interpret` simulates the kernel on any device.
    Raises ValueError if `filters` and `patches` differ in D, or if D exceeds `MAX_WIDTH`.
    """
    filters = jnp.asarray(validation.check_matrix(filters, "the filters"), jnp.float32)
    patches = jnp.asarray(validation.check_matrix(patches, "the patches"), jnp.float32)
    validation.check_same_width(filters, patches)
    validation.check_positive(weight_decay, "weight_decay", or_zero=True)
    if (width := filters.shape[1]) > MAX_WIDTH:
        raise ValueError(
            f"the patches have D={width} columns, but shared memory allows at most {MAX_WIDTH}"
        )
    projected = matmul(filters, compute_gram(patches) if gram is None else gram)
    squares = jnp.maximum(jnp.sum(projected * filters, axis=1), 0.0)
    scale = lax.rsqrt(squares + (len(patches) + 1) * EPSILON)[:, None]
    loss, scaled_grad, log_scale_grad = _differentiate_scaled_loss(
        filters * scale, EPSILON * scale[:, 0] ** 2, patches, interpret
    )
    gradient = scale * (scaled_grad - log_scale_grad[:, None] * scale * projected)
    return loss + weight_decay * l2_penalty(filters), gradient + weight_decay * filters


def _differentiate_scaled_loss(
    filters: Float[Array, "K D"],
    floor: Float[Array, " K"],
    patches: Float[Array, "N D"],
    interpret: bool,
) -> tuple[Float[Array, ""], Float[Array, "K D"], Float[Array, " K"]]:
    """Return the loss, and its gradients in `filters` and in the log scale of each feature."""
    (filter_count, width), row_count = filters.shape, len(patches)
    if filter_count <= 2 * width:  # WᵀW is singular or ill-conditioned
        squares = jnp.sum(matmul(patches, filters.T) ** 2, axis=1)
    else:
        squares = jnp.sum(matmul(patches, matmul(filters.T, filters)) * patches, axis=1)
    inverse_l2 = lax.rsqrt(jnp.maximum(squares, 0.0) + floor.sum() + EPSILON)
    filter_scale = common.compute_scale(filters, MAX_OPERAND)
    row_scale = common.compute_scale(inverse_l2 * jnp.abs(patches).max(axis=1), MAX_OPERAND)
    row_factors = pad_to_multiples(inverse_l2 * row_scale, BLOCK)
    rows = _split_float16(pad_to_multiples(patches, BLOCK, BLOCK) * row_factors[:, None])
    l1_grad, filter_sums, row_sums = _run_kernel(
        _compute_signs_and_features,
        _split_float16(pad_to_multiples(filters * filter_scale, BLOCK, BLOCK)),
        pad_to_multiples(floor * filter_scale**2, BLOCK),
        rows,
        row_factors**2,
        interpret,
    )
    filter_sums, row_losses = (s / (filter_scale * row_scale) for s in (filter_sums, row_sums))
    max_loss = filter_count**0.5  # the bound of a row's loss; dividing by it avoids overflow
    identity = jnp.eye(rows[0].shape[1], dtype=jnp.float16)
    factors = jnp.full(len(identity), 1 / max_loss, jnp.float32)
    weighted_gram, _, _ = _run_kernel(
        _weight_rows, (identity,), factors, rows, row_losses, interpret
    )
    l2_grad = matmul(filters, weighted_gram[:width, :width]) * (max_loss / row_scale**2)
    floor_term = floor * jnp.sum(row_losses[:row_count] * inverse_l2**2)
    log_scale_grad = filter_sums[:filter_count] - jnp.sum(l2_grad * filters, axis=1) - floor_term
    return row_losses.sum(), l1_grad[:filter_count, :width] / row_scale - l2_grad, log_scale_grad


def _compute_signs_and_features(responses: Array, floors: Array) -> tuple[Array, Array]:
    """Return S and U for a tile of `responses` R and of `floors` f a²ᵀ."""
    squares = floors + MIN_SQUARE + responses * responses
    inverses = lax.rsqrt(squares)
    return responses * inverses, squares * inverses


def _weight_rows(responses: Array, weights: Array) -> tuple[Array, None]:
    """Return `responses * weights`, and no features to sum."""
    return responses * weights, None


def _split_float16(values: Array) -> Terms:
    """Return float16 arrays `(high, low)` whose sum is float32 `values` to 22 significant bits."""
    # Round off the last 13 bits as an integer, since XLA may remove a round trip through float16.
    bits = lax.bitcast_convert_type(values, jnp.int32)
    high = lax.bitcast_convert_type((bits + 2**12) & -(2**13), jnp.float32)
    return high.astype(jnp.float16), (values - high).astype(jnp.float16)


def _multiply_terms(lefts: PyTree, rights: PyTree) -> Array:
    """Return `sum(lefts) @ sum(rights)` without the product of the two low terms."""
    low_pairs = [(low, rights[0]) for low in lefts[1:]] + [(lefts[0], low) for low in rights[1:]]
    return multiply_tiles(*low_pairs, (lefts[0], rights[0]))


def _run_kernel(
    transform: Callable[[Array, Array], tuple[Array, Array | None]],
    filters: Terms,
    filter_factors: Float[Array, " K"],
    rows: Terms,
    row_factors: Float[Array, " N"],
    interpret: bool,
) -> tuple[Float[Array, "K D"], Float[Array, " K"], Float[Array, " N"]]:
    """Return `S @ rows`, and the sums of U per filter and per row (undefined if U is None).

    `S, U = transform(filters @ rows.T, outer(filter_factors, row_factors))` is elementwise. K, N
    and D are multiples of `BLOCK`. Each program processes one block of filters and one shard of
    the rows, tile by tile.
    """
    (filter_count, width), row_count = filters[0].shape, len(row_factors)
    block_count, tile_count = filter_count // BLOCK, row_count // BLOCK
    shard_count = min(tile_count, max(1, MAX_PROGRAM_COUNT // block_count))
    tiles_per_shard, remainder = divmod(tile_count, shard_count)

    def process_shard(filter_refs, factors_ref, row_refs, product_ref, sums_ref, row_sums_ref):
        shard, block = lax.axis_index("shard"), lax.axis_index("block")
        block_slice = pl.ds(block * BLOCK, BLOCK)
        layout, vector_layout = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)
        load = partial(plgpu.load, optimized=False)
        block_terms = [load(ref.at[block_slice], layout=layout) for ref in filter_refs]
        block_factors = load(factors_ref.at[block_slice], layout=vector_layout)

        def get_tile_index(step):
            return step * shard_count + shard

        def process_tile(indices, high_ref, low_ref, tile_factors_ref, carry):
            product, sums = carry
            columns = [ref.transpose((1, 0)) for ref in (high_ref, low_ref)]
            responses = _multiply_terms(block_terms, columns)
            factors = lax.broadcast_in_dim(block_factors, responses.shape, [0])
            factors *= lax.broadcast_in_dim(tile_factors_ref[...], responses.shape, [1])
            plgpu.commit_smem()  # orders this read before the copy that refills the tile
            coefficients, features = transform(responses, factors)
            if features is not None:
                tile_slice = pl.ds(get_tile_index(*indices) * BLOCK, BLOCK)
                row_sums_ref[block, tile_slice] = features.sum(axis=0)
                sums += features.sum(axis=1)
            # Tensor cores truncate their sums, so the tiles' products are added outside them.
            product += _multiply_terms(_split_float16(coefficients), (high_ref, low_ref))
            return product, sums

        tile_spec = common.make_operand_spec((BLOCK, width), lambda i: (get_tile_index(i), 0))
        vector_spec = plgpu.BlockSpec((BLOCK,), lambda i: (get_tile_index(i),))
        product_ref[shard, block_slice], sums_ref[shard, block_slice] = plgpu.emit_pipeline(
            process_tile,
            grid=(tiles_per_shard + (shard < remainder).astype(jnp.int32),),
            in_specs=[tile_spec, tile_spec, vector_spec],
            max_concurrent_steps=STAGE_COUNT,
            init_carry=(
                plgpu.layout_cast(jnp.zeros((BLOCK, width), jnp.float32), layout),
                plgpu.layout_cast(jnp.zeros(BLOCK, jnp.float32), vector_layout),
            ),
        )(*row_refs)

    shapes = (
        (shard_count, filter_count, width),
        (shard_count, filter_count),
        (block_count, row_count),
    )
    out_type = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    grid = {"shard": shard_count, "block": block_count}
    kernel = common.build_kernel(process_shard, out_type, grid, interpret)
    return tuple(sums.sum(axis=0) for sums in kernel(filters, filter_factors, (*rows, row_factors)))
