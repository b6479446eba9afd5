"""Filter learning with sparse filtering or a custom objective, and an untrained baseline."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from sufl_jax import encoders, registry
from sufl_jax.core import validation
from sufl_jax.core.binding import bind, check_options, get_default, unwrap_function
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.random import derive_key
from sufl_jax.core.sharding import shard_rows, unpad_shards
from sufl_jax.core.tiling import compute_gram
from sufl_jax.core.validation import AnyArray
from sufl_jax.learners.result import Result, init_filters
from sufl_jax.learners.traits import declares
from sufl_jax.objectives.multiview import get_filters
from sufl_jax.objectives.sparse_filtering_loss import Objective, needs_gram, sparse_filtering
from sufl_jax.optimize.callbacks import Callback, accepts_callback
from sufl_jax.optimize.solvers import accepts_key, minimize

if TYPE_CHECKING:
    import optax


Init = Float[AnyArray, "K D"] | Mapping[str, PyTree] | Result | Callable[[Array, Array], PyTree]


def _init_params(key: Array, patches: AnyArray, num_filters: int, init: Init | None) -> PyTree:
    """Return `num_filters` initial filters from `init`, in a dict if `init` specifies a dict."""
    start: PyTree = init
    if callable(init):
        start = init(derive_key(key, 2), init_filters(key, patches, num_filters))
    if isinstance(start, Result) and start.params is not None:
        start = start.params
    if not isinstance(start, Mapping):
        return init_filters(key, patches, num_filters, start)
    others = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), dict(start))
    return others | {"filters": init_filters(key, patches, num_filters, start.get("filters"))}


def _check_patches(patches: AnyArray) -> AnyArray:
    """Return `patches` as a finite array `[N, D]` or `[V, N, D]`."""
    check = validation.check_finite_array if np.ndim(patches) == 3 else validation.check_matrix
    return check(patches, "the patches")


def _build_untrained_baseline(
    key: Array, patches: AnyArray, num_filters: int, init: Init | None = None, **_: object
) -> Result:
    filters = init_filters(key, patches, num_filters)
    params = filters if init is None else _init_params(key, patches, num_filters, init)
    params = params | {"filters": filters} if isinstance(params, dict) else filters
    return Result(filters, bind(encoders.absolute), params=params)


@declares(encoder=encoders.absolute, control=_build_untrained_baseline)
def random_filters(key: Array, patches: Float[AnyArray, "*V N D"], num_filters: int) -> Result:
    """Return N(0, 1) filters `[num_filters, D]` for `patches` `[N, D]` as an untrained `Result`.

    They equal the initial filters of `learn_filters` with the same `key`.
    """
    return _build_untrained_baseline(key, _check_patches(patches), num_filters)


@declares(encoder=encoders.absolute, control=_build_untrained_baseline)
@accepts_callback
def learn_filters(
    key: Array,
    patches: Float[AnyArray, "*V N D"],
    num_filters: int,
    *,
    objective: str | Objective = sparse_filtering,
    weight_decay: float | None = None,
    max_steps: int = 200,
    tolerance: float = 1e-6,
    optimizer: "optax.GradientTransformation | None" = None,  # quoted, since jit reads it
    batch_size: int | None = None,
    init: Init | None = None,
    snapshots: Sequence[int] = (),
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Minimize `objective(params, patches)`, by default L2-regularized sparse filtering.

    Args:
        patches: The training rows `[N, D]`, or V views of them, `[V, N, D]`, for an objective on
            views. Minibatches and shards divide N.
        objective: A function, or a name such as `"info-nce"`.
        weight_decay: The penalty coefficient, which is passed to `objective` unless it is None.
        init: Initial filters `[num_filters, D]` (by default N(0, 1)), a `Result`, or a dict. With a
            dict, `params` is that dict with the filters under `"filters"`. A function of `key`
            and the N(0, 1) filters may build the dict.

    The other options are those of `minimize`. Returns a `Result` with the `absolute` encoder.
    Raises ValueError if `patches` is not finite, or if it or `init` has the wrong shape.
    """
    patches = _check_patches(patches)
    params = _init_params(key, patches, num_filters, init)
    rows = patches.swapaxes(0, 1) if patches.ndim == 3 else patches
    rows = jnp.asarray(rows, jnp.float32) if batch_size else shard_rows(rows)
    objective = bind(registry.find_component("objective", objective))
    if weight_decay is not None:
        validation.check_positive(weight_decay, "weight_decay", or_zero=True)
        check_options(objective, ["weight_decay"], "the objective")
        objective = bind(objective, weight_decay=1.0 * weight_decay)
    is_builtin = unwrap_function(objective) is sparse_filtering
    if is_builtin and patches.ndim == 3:
        raise ValueError(
            f"sparse_filtering requires patches [N, D], got views of shape {patches.shape}; "
            "pass an objective on views, such as objective='multiview-sparse-filtering'"
        )
    tile_size = get_default(objective, "tile_size") if is_builtin else None
    if not is_builtin:
        wrapper = _call_objective_with_key if accepts_key(objective) else _call_with_unpadded_rows
        objective = bind(wrapper, objective=objective)
    elif not batch_size and needs_gram(rows.shape, num_filters, tile_size):
        objective = bind(objective, gram=compute_gram(rows))  # once, not in every step
    params, history, status, saved, aux = minimize(
        objective,
        params,
        rows,
        optimizer=optimizer,
        max_steps=max_steps,
        tolerance=tolerance,
        key=derive_key(key, 1) if batch_size or accepts_key(objective) else None,
        batch_size=batch_size,
        snapshots=snapshots,
        progress=progress,
    )
    saved = {step: get_filters(value) for step, value in saved.items()}
    filters = get_filters(params)
    return Result(filters, bind(encoders.absolute), history, status, saved, params, aux)


def _call_with_unpadded_rows(params: PyTree, rows: Array, *, objective: Objective) -> PyTree:
    """Call `objective(params, rows)` with the shards of `rows` merged into one unpadded array."""
    return objective(params, _restore_layout(rows))


def _call_objective_with_key(
    params: PyTree, rows: Array, *, key: Array, objective: Objective
) -> PyTree:
    return objective(params, _restore_layout(rows), key=key)


def _restore_layout(rows: Float[Array, "N *V D"]) -> Float[Array, "*V N D"]:
    return jnp.moveaxis(unpad_shards(rows), 0, -2)
