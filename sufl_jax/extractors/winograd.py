"""Winograd convolution along one axis, which reduces the multiplication count.

Filter and signal are evaluated as polynomials at `outputs + taps - 1` points, multiplied there,
and interpolated. Longer filters are split into segments. A 1-point plan is direct convolution.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sufl_jax.core.devices import PRECISION, get_profile
from sufl_jax.core.patches import extract_windows
from sufl_jax.core.products import (
    THREE_PASSES,
    materialize_operand,
    round_to_float16,
    select_precision,
)

POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # and infinity; more points lose too much float32 precision
VECTOR_WIDTH = 16  # a CPU multiplies up to twice as fast if this divides the column count
PASS_COST = 8  # the cost of writing and reading one number, in multiplications


class Plan(NamedTuple):
    """The tiling of a filter of `height` rows that is applied at every `stride`-th row."""

    outputs: int
    taps: int
    height: int
    stride: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def segments(self) -> int:
        return math.ceil(self.height / self.taps)

    def estimate_cost(self, num_rows: int, row_width: int, num_filters: int) -> float:
        """Return the multiplication count for `num_filters` filters on `num_rows` rows.

        The estimate is per output column; `row_width` is the element count of one filter row.
        """
        inner, passes = self.segments * row_width, PASS_COST * (self.points > 1)
        per_point = inner * (num_filters + 2 * passes) + num_filters * passes
        return math.ceil(num_rows / self.outputs) * self.points * per_point

    def build_vandermonde_matrix(self, degree: int) -> Float[np.ndarray, "points degree"]:
        """Return the matrix that evaluates a polynomial with `degree` coefficients at `POINTS`."""
        finite = np.vander(np.array(POINTS[: self.points - 1], float), degree, increasing=True)
        return np.vstack([finite, np.eye(degree)[-1]])


def list_plans(height: int, stride: int) -> list[Plan]:
    """Return the plans for filter `height`: direct convolution, then Winograd if `stride` is 1."""
    sizes = [(m, r) for m in (3, 4) for r in range(2, height + 1) if m + r - 2 <= len(POINTS)]
    return [Plan(m, r, height, stride) for m, r in [(1, 1), *(sizes if stride == 1 else ())]]


def transform_filters(
    plan: Plan, filters: Float[Array, "K D"], channels: int
) -> Float[Array, "points inner K"]:
    """Return `filters` evaluated at the points of `plan`."""
    rows = filters.reshape(len(filters), plan.height, -1)
    rows = jnp.pad(rows, [(0, 0), (0, plan.segments * plan.taps - plan.height), (0, 0)])
    rows = rows.reshape(len(filters), plan.segments, plan.taps, -1, channels)
    values = plan.build_vandermonde_matrix(plan.taps).astype(np.float32)
    transformed = jnp.einsum("nr,kqrwc->nwqck", values, rows, precision=PRECISION)
    return transformed.reshape(plan.points, -1, len(filters))


def compute_cross_correlation(
    plan: Plan,
    kernel: Float[Array, "points inner K"],
    image: Float[Array, "H W C"],
    stride: int,
    *,
    zero_sum: bool,
    in_float16: bool = False,
) -> Float[Array, "outputs tiles P K"]:
    """Return the cross-correlation of `image` with `kernel` under `plan`, at column `stride`.

    Element `[output, tile]` is row `tile * outputs + output`; the last tile may include padding.
    If `zero_sum` is True, a local offset is subtracted from `image` to preserve precision.
    `in_float16` stores the products in float16, whose errors only a 1-point plan does not amplify.
    """
    if in_float16:  # twice the peak also bounds the pixels minus their local offset
        peak = lax.stop_gradient(2 * jnp.abs(image).max() + 1e-30)
        norms = lax.stop_gradient(jnp.abs(kernel).sum(axis=1, keepdims=True) + 1e-30)
        image, kernel = image / peak, kernel / norms
    length, step = plan.segments * plan.taps + plan.outputs - 1, plan.outputs * plan.stride
    tiles = math.ceil(((len(image) - plan.height) // plan.stride + 1) / plan.outputs)
    missing = max(0, (tiles - 1) * step + length - len(image))
    padded = jnp.concatenate([image, *[image[-1:]] * missing])
    shifts = [
        extract_windows(padded[start:], (plan.segments, 1), (step, 1), (plan.taps, 1))[:tiles]
        for start in range(plan.points)
    ]
    if zero_sum:
        middle = padded[length // 2 :: step][:tiles, image.shape[1] // 2, :1, None]
        shifts = [each - middle for each in shifts]
    # Rows are transformed before window extraction, which would duplicate the work.
    values = _compute_linear_combinations(
        np.linalg.inv(plan.build_vandermonde_matrix(plan.points)).T, shifts
    )
    values = materialize_operand(values.reshape(-1, *values.shape[2:]))
    values = extract_windows(values, (1, kernel.shape[1] // values.shape[2]), (1, stride))
    values = materialize_operand(values).reshape(plan.points, -1, values.shape[2])
    precision = THREE_PASSES if in_float16 else select_precision(values, kernel)
    count = kernel.shape[2]
    padding = -count % VECTOR_WIDTH if get_profile().shares_host_memory else 0
    kernel = jnp.pad(kernel, [(0, 0), (0, 0), (0, padding)])
    products = jnp.einsum("npd,ndk->npk", values, kernel, precision=precision)
    products = materialize_operand(products)[..., :count] if padding else products
    if in_float16:
        products = round_to_float16(products, 1.0) * (peak * norms)
    responses = _compute_linear_combinations(
        plan.build_vandermonde_matrix(plan.outputs).T, list(products)
    )
    return responses.reshape(plan.outputs, tiles, -1, count)


def _compute_linear_combinations(
    matrix: Float[np.ndarray, "m n"], arrays: Sequence[Array]
) -> Float[Array, "m ..."]:
    """Return `matrix @ arrays` as elementwise sums, which skip zeros and fuse with later ops."""
    sums = []
    for row in matrix.round(12).tolist():
        terms = [array if c == 1 else c * array for c, array in zip(row, arrays, strict=True) if c]
        sums.append(sum(terms[1:], terms[0]))
    return jnp.stack(sums)
