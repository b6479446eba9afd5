"""Batched computation of exact sparse codes for rows, images and signals."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sufl_jax.coding.convolutional import build_bank, solve_sample
from sufl_jax.coding.lasso import METHODS, Atoms, build_lasso_problem, solve_rows
from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.patches import Shape, add_channel_axis, format_shape
from sufl_jax.core.tiling import get_rows_per_tile
from sufl_jax.core.validation import AnyArray
from sufl_jax.runtime import memory
from sufl_jax.runtime.streaming import map_rows


def sparse_code(
    dictionary: Atoms,
    x: Float[AnyArray, "N D"],
    *,
    l1_weight: float | None = None,
    nonnegative: bool | None = None,
    method: str = "auto",
    tolerance: float = 1e-4,
    max_steps: int | None = None,
    return_converged: bool = False,
) -> Float[AnyArray, "N K"] | tuple[Float[AnyArray, "N K"], Bool[AnyArray, " N"]]:
    """Return the codes h `[N, K]` that minimize `½‖x - hD‖² + l1_weight ‖h‖₁` for `x` `[N, D]`.

    Args:
        dictionary: Atoms `[K, D]`, or a `Result`, which supplies the defaults of `l1_weight` and
            `nonnegative`. For an array they are 1 and False.
        method: `"auto"`, the fastest, is coordinate descent on a working set of atoms, then ADMM
            for rows with dense codes. Other values: `"admm"`, `"fista"`, `"ista"`, `"descent"`.
        tolerance: A row stops at this relative duality gap, or after `max_steps` (by default 1,200
            for ADMM, otherwise 20,000).
        return_converged: Return `(codes, converged)`, with one flag per row. Otherwise a warning
            reports the number of rows that reach the default step limit.

    Raises ValueError if `dictionary` or `x` is not finite, they differ in D or `method` is unknown.

    >>> sparse_code(jnp.eye(2), jnp.array([[3.0, -0.5]]), l1_weight=1.0).round(1).tolist()
    [[2.0, 0.0]]
    """
    problem = build_lasso_problem(dictionary, l1_weight, nonnegative)
    rows = validation.check_matrix(x, "the rows")
    validation.check_same_width(problem.dictionary, rows)
    validation.check_positive(tolerance, "tolerance", or_zero=True)
    validation.lookup_option(method, METHODS, "method")
    if max_steps is not None:
        validation.check_integer(max_steps, "max_steps")
    options = {"tolerance": float(tolerance), "method": method, "max_steps": max_steps}
    solve = bind(_solve_packed_rows, problem=problem, **options)
    tile_size = min(get_rows_per_tile(len(problem.dictionary)), max(512, math.ceil(len(rows) / 2)))
    packed = map_rows(solve, rows, tile_size=tile_size, tiles_per_chunk=1, on_host=True)
    shape = (len(problem.dictionary),)
    return _unpack_codes(packed, shape, return_converged, warn=max_steps is None)


def convolutional_code(
    filters: Float[AnyArray, "K *window C"],
    samples: Float[AnyArray, "n *space C"],
    *,
    l1_weight: float = 1.0,
    nonnegative: bool = False,
    tolerance: float = 1e-3,
    max_steps: int | None = None,
    return_converged: bool = False,
) -> Float[AnyArray, "n *space K"] | tuple[Float[AnyArray, "n *space K"], Bool[AnyArray, " n"]]:
    """Return the maps z `[n, *space, K]` that minimize `½‖x - Σ fₘ ∗ zₘ‖² + l1_weight Σ ‖zₘ‖₁`.

    `filters` is `[K, *window, C]`, such as a layer's `filters.reshape(K, *patch_size, C)`, and
    `samples` is `[n, *space, C]`; other shapes raise ValueError. The convolution is circular, and a
    code's index is its filter's first position. The options are those of `sparse_code`, and
    `max_steps` defaults to 2,000.

    >>> signal = np.array([0, 3, 4, 0.0]).reshape(1, 4, 1)
    >>> convolutional_code(np.array([[[0.6], [0.8]]]), signal).ravel().round(1).tolist()
    [0.0, 4.0, 0.0, 0.0]
    """
    bank = jnp.asarray(validation.check_finite_array(filters, "the filters"), np.float32)
    x = validation.check_real(samples, "the samples")
    if bank.ndim not in (3, 4) or (bank.ndim, bank.shape[-1]) != (x.ndim, x.shape[-1]):
        raise ValueError(
            "expected filters [K, h, w, C] and samples [n, H, W, C], or [K, w, C] and [n, T, C], "
            f"not {bank.shape} and {x.shape}"
        )
    memory.check_finite(add_channel_axis(x, bank.shape[1:-1]), "the samples")
    validation.check_positive(l1_weight, "l1_weight")
    validation.check_positive(tolerance, "tolerance", or_zero=True)
    shape = (*x.shape[1:-1], len(bank))
    byte_count = 4 * math.prod(shape) * (16 + 3 * x.shape[-1])
    hint = "reduce the number of filters or the spatial size of samples"
    memory.require_capacity(byte_count, f"codes of {format_shape(shape)}", hint)
    solve = bind(
        _solve_packed_maps,
        bank=_build_bank_jitted(bank, shape[:-1]),
        l1_weight=1.0 * l1_weight,
        nonnegative=bool(nonnegative),
        tolerance=1.0 * tolerance,
        max_steps=validation.check_integer(2000 if max_steps is None else max_steps, "max_steps"),
    )
    packed = map_rows(solve, x, tile_size=1, tiles_per_chunk=1, on_host=True)
    return _unpack_codes(packed, shape, return_converged, warn=max_steps is None)


def _unpack_codes(
    packed: Float[AnyArray, "n F+1"], shape: Shape, return_converged: bool, warn: bool
) -> Any:
    codes, converged = packed[:, :-1].reshape(-1, *shape), packed[:, -1] > 0
    codes = codes if isinstance(codes, np.memmap) else jax.device_put(codes)
    if return_converged:
        return codes, converged
    if warn and not validation.is_traced(converged) and not np.all(converged):
        warnings.warn(
            f"{np.sum(~converged):,} of {len(codes):,} rows did not reach the tolerance; "
            "increase l1_weight or max_steps, or pass return_converged=True to identify them",
            stacklevel=3,
        )
    return codes


def _solve_packed_rows(x: Float[Array, "N D"], **options: Any) -> Float[Array, "N K+1"]:
    return jnp.column_stack(solve_rows(x, **options))


_build_bank_jitted = jax.jit(build_bank, static_argnums=1)


def _solve_packed_maps(samples: Float[Array, "n ..."], **options: Any) -> Float[Array, "n F+1"]:
    codes, solved = jax.lax.map(lambda sample: solve_sample(sample, **options), samples)
    return jnp.column_stack([codes.reshape(len(codes), -1), solved])
