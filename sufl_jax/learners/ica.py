"""Independent component analysis, and reconstruction ICA for more filters than dimensions."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sufl_jax import encoders
from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.products import matmul
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.sharding import shard_rows
from sufl_jax.core.tiling import compute_gram, get_rows_per_tile, sum_losses
from sufl_jax.core.validation import AnyArray
from sufl_jax.learners.pca import compute_axes_and_rank
from sufl_jax.learners.result import Result, init_learner
from sufl_jax.learners.traits import declares
from sufl_jax.optimize.callbacks import Callback, accepts_callback
from sufl_jax.optimize.solvers import Status, minimize
from sufl_jax.preprocessing.normalization import normalize_rows


@declares(whiten=True, encoder=encoders.absolute)
@accepts_callback
def learn_ica(
    key: Array,
    patches: Float[AnyArray, "N D"],
    num_filters: int,
    *,
    sparsity_weight: float = 0.1,
    max_steps: int = 100,
    tolerance: float = 1e-6,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Minimize the mean `Σ log cosh(x Wᵀ)` over `patches` `[N, D]` to find heavy-tailed sources.

    If K = `num_filters` is at most the rank r of the patches, W is orthonormal on the K leading
    whitened axes. Otherwise its rows have unit length and the loss is `½‖(r/K) x WᵀW - x‖² +
    sparsity_weight Σ log cosh`, where r/K compensates for overcompleteness. `max_steps` and
    `tolerance` are as in `minimize`. The `Result` has the `absolute` encoder.
    """
    validation.check_positive(sparsity_weight, "sparsity_weight")
    start, rows = init_learner(key, patches, num_filters)
    variances, axes, rank = compute_axes_and_rank(rows)
    rows -= rows.mean(axis=0)[None]
    solve = partial(minimize, max_steps=max_steps, tolerance=tolerance, progress=progress)

    def fit_filters_in_basis(
        basis: Array, loss: Callable[..., Array], constrain: Callable[[Array], Array]
    ) -> Result:
        initial, rotated = constrain(matmul(start, normalize_rows(basis).T)), matmul(rows, basis.T)
        weights, history, status, *_ = solve(loss, initial, shard_rows(rotated))
        status = Status.CONVERGED if len(basis) == 1 else status  # no rotation exists in 1-D
        return Result(matmul(constrain(weights), basis), bind(encoders.absolute), history, status)

    def fit_orthonormal_ica() -> Result:
        basis = (axes / (variances[:, None] + 1e-12) ** 0.5)[:num_filters]
        return fit_filters_in_basis(
            jnp.asarray(basis), _compute_orthonormal_loss, _orthonormalize_rows
        )

    def fit_overcomplete_ica() -> Result:
        moment = compute_gram(matmul(rows, axes.T)) / len(rows)
        loss = bind(_compute_rica_loss, moment=moment, rank=1.0 * rank, weight=sparsity_weight)
        return fit_filters_in_basis(jnp.asarray(axes), loss, normalize_rows)

    if validation.is_traced(rank) and num_filters <= len(axes):
        return lax.cond(num_filters <= rank, fit_orthonormal_ica, fit_overcomplete_ica)
    is_overcomplete = num_filters > len(axes) or num_filters > rank
    return fit_overcomplete_ica() if is_overcomplete else fit_orthonormal_ica()


@jax.jit
def _orthonormalize_rows(rows: Float[Array, "K K"]) -> Float[Array, "K K"]:
    q, r = jnp.linalg.qr(rows.T)
    return (q * jnp.sign(jnp.diag(r))[None]).T


def _compute_log_cosh(filters: Array, tile: Array) -> Float[Array, " n"]:
    magnitudes = jnp.abs(matmul(tile, filters.T))
    return jnp.sum(magnitudes + jnp.log(0.5 + 0.5 * jnp.exp(-2 * magnitudes)), axis=1)


def _compute_mean_log_cosh(filters: Array, rows: Array) -> Array:
    return sum_losses(_compute_log_cosh, filters, rows, get_rows_per_tile(2 * len(filters))) / len(
        rows
    )


def _compute_orthonormal_loss(weights: Array, rows: Array) -> Array:
    return _compute_mean_log_cosh(_orthonormalize_rows(weights), rows)


def _compute_rica_loss(
    weights: Array, rows: Array, *, moment: Array, rank: Array, weight: Array
) -> Array:
    filters = normalize_rows(weights)
    error = rank / len(filters) * matmul(filters.T, filters) - jnp.eye(len(moment), dtype="f")
    return 0.5 * jnp.sum(matmul(error, moment) * error) + weight * _compute_mean_log_cosh(
        filters, rows
    )
