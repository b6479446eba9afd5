"""Matrix products, and the precision in which each kind of device computes them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from sufl_jax.core.devices import PRECISION, get_profile
from sufl_jax.core.validation import AnyArray, is_on_device

# Tensor cores multiply sums of bfloat16 terms: 6 passes keep 24 significand bits, and 3 keep 16.
SIX_PASSES = lax.DotAlgorithmPreset.BF16_BF16_F32_X6
THREE_PASSES = lax.DotAlgorithmPreset.BF16_BF16_F32_X3
MIN_TENSOR_CORE_SIDE = 16  # a narrower product is limited by memory traffic


def select_precision(left: AnyArray, right: AnyArray) -> lax.PrecisionLike:
    """Return the fastest precision that keeps float32 accuracy in `left @ right`."""
    sides = [side for array in (left, right) for side in (1, *np.shape(array))[-2:]]
    is_large = min(sides) >= MIN_TENSOR_CORE_SIDE and jnp.result_type(left, right) == np.float32
    return SIX_PASSES if is_large and get_profile().tensor_cores else PRECISION


def matmul(left: AnyArray, right: AnyArray) -> Array:
    """Return `left @ right` with float32 accuracy on any device."""
    return jnp.matmul(left, right, precision=select_precision(left, right))


def auto_matmul(left: AnyArray, right: AnyArray) -> AnyArray:
    """Return `left @ right`, with JAX if either `is_on_device`, else with NumPy."""
    return matmul(left, right) if is_on_device((left, right)) else np.matmul(left, right)


def materialize_operand(operand: Array) -> Array:
    """Return `operand`, which a CPU multiplies faster once stored; an accelerator fuses it."""
    return lax.optimization_barrier(operand) if get_profile().shares_host_memory else operand


def multiply_transposed(
    left: Float[Array, "n a"], right: Float[Array, "n b"], precision: lax.PrecisionLike = None
) -> Float[Array, "a b"]:
    """Return `left.T @ right`; `precision` replaces that of `matmul` on tensor cores."""
    if not get_profile().tensor_cores:
        return matmul(materialize_operand(left.T), right)
    return jnp.tensordot(left, right, (0, 0), precision=precision or select_precision(left, right))


def round_to_float16(values: Array, bound: float) -> Array:
    """Return float32 `values` after storage in float16, which halves their memory traffic.

    Magnitudes must not exceed `bound`. Above 4e-9 of it, the relative error is at most 2⁻¹¹.
    """
    gain = 2.0 ** math.floor(15 - math.log2(bound))
    return _store_in_float16(gain * values) / gain


@jax.custom_jvp
def _store_in_float16(values: Array) -> Array:
    return lax.optimization_barrier(values.astype(np.float16)).astype(np.float32)


@_store_in_float16.defjvp
def _store_in_float16_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    return _store_in_float16(*primals), tangents[0]  # derivatives have no known bound
