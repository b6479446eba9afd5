"""k-means and OMP-1, which alternate between assigning patches to filters and refitting."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sufl_jax import encoders
from sufl_jax.core.binding import bind
from sufl_jax.core.devices import get_profile
from sufl_jax.core.products import matmul
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.sharding import shard_rows
from sufl_jax.core.tiling import get_rows_per_tile, sum_tiles
from sufl_jax.core.validation import AnyArray
from sufl_jax.learners.minibatch import run_updates, sample_nonzero_rows
from sufl_jax.learners.result import Result, init_learner
from sufl_jax.learners.traits import declares
from sufl_jax.optimize.callbacks import Callback, accepts_callback
from sufl_jax.preprocessing.normalization import normalize_rows


@declares(whiten=True, encoder=encoders.triangle)
@accepts_callback
def learn_kmeans(
    key: Array,
    patches: Float[AnyArray, "N D"],
    num_filters: int,
    *,
    max_steps: int = 50,
    tolerance: float = 1e-4,
    init: Float[AnyArray, "K D"] | Result | None = None,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Fit `num_filters` centroids to `patches` `[N, D]` by Lloyd's algorithm.

    `init` sets the initial centroids. The iteration stops after `max_steps` or at a relative loss
    change of `tolerance`. Empty clusters are resampled from `patches`. The `Result` has the
    `triangle` encoder.
    """
    centroids, rows = init_learner(key, patches, num_filters, init)
    if init is None:
        centroids = _init_centroids(rows, centroids)
    centroids, history, status, *_ = run_updates(
        key, _update_centroids, centroids, shard_rows(rows), max_steps, progress, tolerance
    )
    return Result(centroids, bind(encoders.triangle), history, status)


@declares(whiten=True, encoder=encoders.split_threshold)
@accepts_callback
def learn_omp(
    key: Array,
    patches: Float[AnyArray, "N D"],
    num_filters: int,
    *,
    max_steps: int = 50,
    tolerance: float = 1e-4,
    init: Float[AnyArray, "K D"] | Result | None = None,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Fit `num_filters` unit-length atoms to `patches` `[N, D]` by OMP-1.

    `max_steps`, `tolerance` and `init` are as in `learn_kmeans`. Unused atoms are resampled from
    `patches`. The `Result` has the `split_threshold` encoder.
    """
    atoms, rows = init_learner(key, patches, num_filters, init, sharded=True)
    atoms, history, status, *_ = run_updates(
        key, _update_atoms, normalize_rows(atoms), rows, max_steps, progress, tolerance
    )
    return Result(atoms, bind(encoders.split_threshold), history, status)


@jax.jit
def _init_centroids(rows: Array, noise: Array) -> Array:
    return rows.mean(axis=0)[None] + 0.1 * rows.std(axis=0).mean() * noise


def _update_centroids(key: Array, centroids: Array, rows: Array) -> tuple[Array, Array]:
    center = rows.mean(axis=0)[None]  # centering avoids cancellation far from the origin
    shifted = centroids - center

    def assign_rows(tile: Array) -> tuple[Array, Array, Array]:
        tile -= center
        similarity = 2 * matmul(tile, shifted.T) - jnp.sum(shifted**2, axis=1)[None]
        assignment, best = encoders.find_maximum(similarity)
        return assignment, jnp.ones_like(best), jnp.sum(tile * tile, axis=1) - best

    sums, counts, loss = _sum_clusters(assign_rows, rows, len(centroids))
    return jnp.where(
        counts > 0, sums / counts, sample_nonzero_rows(key, rows, len(centroids))
    ), loss


def _update_atoms(key: Array, atoms: Array, rows: Array) -> tuple[Array, Array]:
    def assign_rows(tile: Array) -> tuple[Array, Array, Array]:
        assignment, _ = encoders.find_maximum(jnp.abs(matmul(tile, atoms.T)))
        gain = jnp.sum(tile * atoms[assignment], axis=1)
        return assignment, gain, jnp.sum(tile * tile, axis=1) - gain**2

    sums, _, loss = _sum_clusters(assign_rows, rows, len(atoms))
    used = jnp.any(sums != 0, axis=1, keepdims=True)
    return normalize_rows(jnp.where(used, sums, sample_nonzero_rows(key, rows, len(atoms)))), loss


def _sum_clusters(
    assign_rows: Callable[[Array], tuple[Array, Array, Array]], rows: Array, num_filters: int
) -> tuple[Float[Array, "K D"], Float[Array, "K 1"], Float[Array, ""]]:
    """Return the gain-weighted sum and count of `rows` per cluster, and the mean squared error.

    `assign_rows(tile)` returns each row's cluster index below `num_filters`, gain and error.
    """

    def sum_tile(tile: Array, weights: Array) -> tuple[Array, Array, Array]:
        assignment, gain, errors = assign_rows(tile)
        sums = _sum_rows_by_cluster(tile * (gain * weights)[:, None], assignment, num_filters)
        counts = _sum_rows_by_cluster(weights[:, None], assignment, num_filters)
        return sums, counts, jnp.sum(errors * weights) / len(rows)

    return sum_tiles(sum_tile, rows, get_rows_per_tile(max(num_filters, rows.shape[1])))


def _sum_rows_by_cluster(
    rows: Float[Array, "n D"], assignment: Int[Array, " n"], count: int
) -> Array:
    if get_profile().scatters:
        return jax.ops.segment_sum(rows, assignment, count)
    return matmul(jax.nn.one_hot(assignment, count, dtype=rows.dtype, axis=0), rows)
