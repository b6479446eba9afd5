"""Operand preparation and launch code shared by the kernels.

Each program (thread block) has one warpgroup and synchronizes only with its own asynchronous
copies. Computation overlaps with memory transfers across the programs on a multiprocessor.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, PyTree

BLOCK = 64  # the row count of a `wgmma` instruction, and the float16 count of a 128-byte swizzle
OPERAND_TRANSFORMS = plgpu.TilingTransform((8, BLOCK)), plgpu.SwizzleTransform(128)
REDUCTION_BYTES = 8192  # shared memory to sum a 64×64 tile across warps in one round


def pad_to_multiples(array: Array, *multiples: int) -> Array:
    """Pad each axis of `array` with zeros to a multiple of the corresponding `multiples` entry."""
    sizes = zip(array.shape, multiples, strict=True)
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in sizes])


def compute_scale(values: Array, limit: float) -> Float[Array, ""]:
    """Return the factor that scales the largest magnitude in `values` to `limit`.

    Magnitudes below 2⁻¹⁶ count as 2⁻¹⁶, so the result is finite if all `values` are zero.
    """
    return limit / jnp.maximum(jnp.abs(values).max(), 2.0**-16)


def make_operand_spec(shape: tuple[int, int], index_map: Callable) -> plgpu.BlockSpec:
    """Return the pipeline specification of float16 tiles of `shape` that `wgmma` reads."""
    return plgpu.BlockSpec(shape, index_map, transforms=OPERAND_TRANSFORMS)


def multiply_tiles(*pairs: tuple[PyTree, PyTree]) -> Array:
    """Return the float32 sum of `left @ right` over `pairs`, accumulated in order on tensor cores.

    `left` is an array in registers or a shared-memory reference; `right` is a reference.
    """

    def accumulate_products(accumulator: PyTree) -> Array:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right)
        return accumulator[...]  # waits for the products

    shape = pairs[0][0].shape[0], pairs[0][1].shape[1]
    return pl.run_scoped(accumulate_products, plgpu.ACC(shape, jnp.float32))


def build_kernel(
    body: Callable, out_type: PyTree, grid: dict[str, int], interpret: bool, scratch: Sequence = ()
) -> Callable:
    """Return a function that runs `body(*inputs, *outputs, *scratch)` at each index of `grid`.

    `grid` maps axis names to sizes. If `interpret`, the kernel is simulated on any device.
    """
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=REDUCTION_BYTES
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )
