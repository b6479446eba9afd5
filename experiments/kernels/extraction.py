"""Feature extraction with the product, the activation and the pooling in one kernel.

XLA forms the preprocessed patches of a batch of images, in float16. Each program multiplies one
image's patches by one block of filters, applies the activation in registers, and pools the codes
by a second product with the cell weights. Both products accumulate in float32.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Shaped

from experiments.kernels import common
from experiments.kernels.common import BLOCK, multiply_tiles, pad_to_multiples
from sufl_jax import encoders
from sufl_jax.core.binding import Bound, unwrap_function
from sufl_jax.core.tiling import map_tiles
from sufl_jax.extractors.layer import Layer
from sufl_jax.extractors.pooling import Pooling
from sufl_jax.inputs.preparation import prepare_samples

ENCODER_NAMES = "absolute", "leaky", "linear", "rectifier", "sigmoid", "split_threshold"
POOLING_KINDS = "sum", "mean", "gaussian"
MAX_WIDTH = 512  # the largest D for which a filter block and two patch tiles fit in shared memory
MAX_CELL_COUNT = 64
MAX_BATCH_ELEMENTS = 2**26  # the number of patch values in device memory at a time
STAGE_COUNT = 2  # the number of patch tiles in shared memory


def extract_features(
    layer: Layer, images: Shaped[Array, "n ..."], *, interpret: bool = False
) -> Float[Array, "n F"]:
    """Return `sufl.extract_features(layer, images)`, to within 1e-3, relative in norm.

    `interpret` simulates the kernel on any device. Raises ValueError unless `layer` is a `Layer`
    with normalized patches, an encoder in `ENCODER_NAMES` and a pooling in `POOLING_KINDS`, within
    `MAX_WIDTH` and `MAX_CELL_COUNT`.
    """
    _check_layer(layer)
    samples = jnp.asarray(prepare_samples(layer.inputs, images, layer.patch_size))
    form_patches = replace(layer, encoder=lambda _, patches: patches).codes
    sample_spec = jax.ShapeDtypeStruct(samples.shape[1:], jnp.float32)
    *positions, _ = jax.eval_shape(form_patches, sample_spec).shape
    # Without its exponent, the pooling is linear, so its Jacobian holds the cell weights.
    pool_linearly = replace(layer.pooling, power=1.0)
    weights = jax.jacrev(pool_linearly)(jnp.ones((*positions, 1), jnp.float32))
    weights = weights.reshape(-1, math.prod(positions))

    folded = encoders.FOLDED_ENCODERS[unwrap_function(layer.encoder)]
    encoder = layer.encoder if isinstance(layer.encoder, Bound) else Bound(layer.encoder, ())
    activation = Bound(folded.activation, encoder.fixed, encoder.traced)
    filters, _ = folded.affine(jnp.asarray(layer.filters, jnp.float32))

    def extract_batch(batch: Array) -> Array:
        patches = jax.vmap(form_patches)(batch.astype(jnp.float32))
        patches = patches.reshape(len(batch), weights.shape[1], -1)
        return _run_kernel(filters, patches, weights, activation, interpret)

    image_elements = max(2 * BLOCK, weights.shape[1]) * max(BLOCK, filters.shape[1])
    pooled = map_tiles(extract_batch, samples, max(1, MAX_BATCH_ELEMENTS // image_elements))
    if layer.pooling.power != 1:  # a pooling with one position per cell applies only the exponent
        pooled = jax.vmap(Pooling("sum", (len(weights),), layer.pooling.power))(pooled)
    return pooled.reshape(len(samples), -1)


def _check_layer(layer: Layer) -> None:
    """Raise ValueError if the kernel does not support `layer`."""
    if type(layer) is not Layer or not layer.patch_size:
        raise ValueError(f"layer must be a Layer for images or signals, got {type(layer).__name__}")
    encoder, pooling, steps = unwrap_function(layer.encoder), layer.pooling, layer.preprocessing
    if not any(encoder is getattr(encoders, name) for name in ENCODER_NAMES):
        name = getattr(encoder, "__name__", type(encoder).__name__)
        raise ValueError(f"layer.encoder must be one of {ENCODER_NAMES}, not {name}")
    if shapes := [jnp.shape(leaf) for leaf in jax.tree.leaves(layer.encoder) if jnp.ndim(leaf)]:
        raise ValueError(f"the options of layer.encoder must be scalars, got shape {shapes[0]}")
    if not isinstance(pooling, Pooling) or pooling.kind not in POOLING_KINDS:
        raise ValueError(f"layer.pooling must be one of {POOLING_KINDS}, not {pooling}")
    if (cell_count := math.prod(pooling.grid)) > MAX_CELL_COUNT:
        raise ValueError(f"layer.pooling has {cell_count} cells; the maximum is {MAX_CELL_COUNT}")
    if steps.contrast_eps is None and steps.standardization is None:
        raise ValueError(
            "layer.preprocessing must include contrast normalization or standardization, "
            "which keeps the patches within the range of float16"
        )
    if (width := layer.filters.shape[1]) > MAX_WIDTH:
        raise ValueError(
            f"the filters have D={width} columns, but shared memory allows at most {MAX_WIDTH}"
        )


def _run_kernel(
    filters: Float[Array, "K D"],
    patches: Float[Array, "n P D"],
    weights: Float[Array, "cells P"],
    activation: Callable[[Array], Array | list[Array]],
    interpret: bool,
) -> Float[Array, "n cells F"]:
    """Return `weights @ activation(patches @ filters.T)`; a list of codes is concatenated."""
    filter_count, cell_count = len(filters), len(weights)
    # The number of filters per program, and of patches per step.
    tile_size = 2 * BLOCK if filters.shape[1] <= 2 * BLOCK else BLOCK
    # The scales keep the filters and codes within the range of float16, and uniform weights exact.
    filter_scale, max_weights = common.compute_scale(filters, 1.0), weights.max(axis=1)
    filters = pad_to_multiples(filters * filter_scale, tile_size, BLOCK)
    patches = pad_to_multiples(patches, 1, tile_size, BLOCK)
    weights = pad_to_multiples(weights / max_weights[:, None], 8, tile_size)
    image_count, position_count, width = patches.shape
    step_count = position_count // tile_size
    options, structure = jax.tree.flatten(activation)
    side_count = len(jax.tree.leaves(jax.eval_shape(activation, filters)))

    def process_image(scalars_ref, filters_ref, patches_ref, weights_ref, pooled_ref, *scratch):
        image = lax.axis_index("image")
        block_slice = pl.ds(lax.axis_index("block") * tile_size, tile_size)
        block_ref, barrier = scratch
        plgpu.copy_gmem_to_smem(filters_ref.at[block_slice], block_ref, barrier)
        scale, inverse_scale, *values = (scalars_ref[i] for i in range(scalars_ref.shape[0]))
        activate = jax.tree.unflatten(structure, values)
        plgpu.barrier_wait(barrier)

        def process_tile(_, tile_ref, tile_weights_ref, totals):
            responses = multiply_tiles((block_ref, tile_ref.transpose((1, 0)))) * inverse_scale
            sides = [(s * scale).astype(jnp.float16) for s in jax.tree.leaves(activate(responses))]
            return [
                total + multiply_tiles((codes, tile_weights_ref.transpose((1, 0))))
                for total, codes in zip(totals, sides, strict=True)
            ]

        zeros = jnp.zeros((tile_size, len(weights)), jnp.float32)
        totals = plgpu.emit_pipeline(
            process_tile,
            grid=(step_count,),
            in_specs=[
                common.make_operand_spec((tile_size, width), lambda step: (step, 0)),
                common.make_operand_spec((len(weights), tile_size), lambda step: (0, step)),
            ],
            max_concurrent_steps=STAGE_COUNT,
            init_carry=[plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)] * side_count,
        )(patches_ref.at[image], weights_ref)
        for side, total in enumerate(totals):
            pooled_ref[image, side, block_slice] = total

    block_type = plgpu.SMEM((tile_size, width), jnp.float16, transforms=common.OPERAND_TRANSFORMS)
    kernel = common.build_kernel(
        process_image,
        jax.ShapeDtypeStruct((image_count, side_count, len(filters), len(weights)), jnp.float32),
        {"image": image_count, "block": len(filters) // tile_size},
        interpret,
        scratch=[block_type, plgpu.Barrier()],
    )
    scalars = jnp.array([filter_scale, 1 / filter_scale, *options], jnp.float32)
    pooled = kernel(scalars, *(array.astype(jnp.float16) for array in (filters, patches, weights)))
    pooled = pooled[:, :, :filter_count, :cell_count].reshape(image_count, -1, cell_count)
    return pooled.swapaxes(1, 2) * (max_weights / filter_scale)[None, :, None]
