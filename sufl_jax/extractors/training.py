"""Training of an extractor on a loss of its pooled features of views, through a discarded head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree, Shaped

from sufl_jax import registry
from sufl_jax.core import binding
from sufl_jax.core.binding import bind, has_parameter, unwrap_function
from sufl_jax.core.products import matmul
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.tiling import map_tiles
from sufl_jax.core.tracing import Compiled
from sufl_jax.core.validation import AnyArray, check_integer, check_positive, is_tracing
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import fold_layers
from sufl_jax.extractors.layer import get_layers, is_layer
from sufl_jax.extractors.parameters import get_parameters, set_parameters
from sufl_jax.extractors.patch_views import ViewsOption, resolve_views
from sufl_jax.extractors.pooling import Pooling
from sufl_jax.inputs.preparation import PreparedSamples, prepare_samples
from sufl_jax.inputs.sampling import draw_device_samples
from sufl_jax.learners.traits import CONTROL_RESULTS
from sufl_jax.objectives.sparse_filtering_loss import Objective, sparse_filtering
from sufl_jax.optimize.callbacks import Callback, accepts_callback
from sufl_jax.optimize.loop import Solution
from sufl_jax.optimize.solvers import accepts_key, minimize
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.views import Views
from sufl_jax.preprocessing.whitening import Preprocessing
from sufl_jax.runtime import memory

if TYPE_CHECKING:
    import optax

HEAD_OUTPUT_SIZE = 128


@accepts_callback
def train_extractor[E: Extractor](
    key: Array,
    extractor: E,
    samples: Shaped[AnyArray, "n ..."] | PreparedSamples,
    *,
    objective: str | Objective = "info-nce",
    views: ViewsOption = None,
    num_views: int | None = None,
    cached_views: int | None = None,
    max_steps: int = 1000,
    batch_size: int = 128,
    learning_rate: float | None = None,
    optimizer: "optax.GradientTransformation | None" = None,  # quoted, since jit reads it
    head_size: int = 256,
    head_grid: int = 2,
    trainable: Sequence[str] | None = None,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> E:
    """Return `extractor` with its parameters trained on views of `samples`, without labels.

    Each step passes new views of `batch_size` samples through `extractor` and a hidden layer, and
    minimizes `objective(filters[128, head_size], hidden[V, batch_size, head_size])`. That head is
    then discarded. The last layer's `history`, `status` and `aux` describe the training. Raises
    ValueError if there is no parameter to train, or if the loss is not finite.

    Args:
        objective: An objective on views, or its name.
        views: A name or a function `views(key, sample)`; by default that of the sample kind.
        cached_views: Pass this many views of each sample through a stack's untrained first layers
            once, and draw each step's views from those, which is several times faster.
        learning_rate: The peak rate of AdamW's cosine schedule, by default 0.1. Each array is
            optimized in units of its initial root mean square, so the rate is relative.
        optimizer: An optax optimizer instead of AdamW.
        head_size: The width of the hidden layer, whose inputs and outputs are batch-normalized.
        head_grid: A feature map is averaged onto at most this many cells per axis.
        trainable: The names in `get_parameters(extractor)` to train; by default all.
    """
    parameters = get_parameters(extractor)
    names = sorted(parameters if trainable is None else trainable)
    if not (names and parameters.keys() >= {*names}):
        raise ValueError(f"trainable must be one or more of {[*parameters]}, got {names}")
    loss = bind(registry.find_component("objective", objective))
    if unwrap_function(loss) is sparse_filtering:
        raise ValueError("pooled features require an objective on views, not sparse_filtering")
    if optimizer is None:
        optimizer = _build_optimizer(0.1 if learning_rate is None else learning_rate, max_steps)
    elif learning_rate is not None:
        raise ValueError("pass either learning_rate or optimizer, not both")
    if not isinstance(samples, PreparedSamples):
        inputs = extractor.inputs
        samples = PreparedSamples(prepare_samples(inputs, samples, extractor.patch_size), inputs)
    augment = resolve_views(views, 2 if num_views is None else num_views, None, samples.samples)
    assert augment is not None
    size, grid = check_integer(head_size, "head_size"), check_integer(head_grid, "head_grid")
    batch_size = min(check_integer(batch_size, "batch_size", 2), len(samples.samples))
    depth = _count_frozen_layers(extractor, names)
    if cached_views is not None:
        check_integer(cached_views, "cached_views", augment.number)
        if not depth:
            raise ValueError("cached_views requires a stack whose first layer is not trained")
    if CONTROL_RESULTS.get() is not None:
        return extractor

    subset_key, view_key, hidden_key, output_key, step_key = jax.random.split(key, 5)
    frozen, rest = _split_layers(extractor, depth)
    batch = jax.ShapeDtypeStruct((1, *samples.samples.shape[1:]), np.float32)
    encoded = jax.eval_shape(partial(_apply_in_tiles, frozen), batch)
    width = jax.eval_shape(partial(_apply_in_tiles, rest, grid=grid), encoded).shape[1]
    view_size = batch.size + encoded.size + width
    floats = 4 * augment.number * batch_size * view_size + 8 * width * size
    memory.require_capacity(4 * floats, "training on pooled features", "reduce batch_size")
    stored_size = cached_views * encoded.size if cached_views else None
    rows = draw_device_samples(subset_key, samples.samples, len(samples.samples), stored_size)
    if cached_views:
        rows = _cache_views(view_key, rows, frozen, replace(augment, number=cached_views))
    scales = {name: jnp.sqrt(jnp.mean(parameters[name] ** 2)) for name in names}
    scales = {name: jnp.where(scale > 0, scale, 1) for name, scale in scales.items()}
    initial = (
        {name: parameters[name] / scales[name] for name in names},
        jax.random.normal(hidden_key, (width, size), np.float32),
        jax.random.normal(output_key, (HEAD_OUTPUT_SIZE, size), np.float32),
    )
    options: dict[str, Any] = {
        "extractor": extractor,
        "scales": scales,
        "views": augment,
        "grid": grid,
    }
    options |= {"objective": loss, "depth": depth, "is_cached": bool(cached_views)}
    solution = minimize(
        bind(_compute_pooled_loss, **options),
        initial,
        rows,
        optimizer=optimizer,
        max_steps=max_steps,
        tolerance=0.0,
        key=step_key,
        batch_size=batch_size,
        progress=progress,
    )
    if not is_tracing():
        _check_solution(solution, initial[0])
    trained = set_parameters(extractor, jax.tree.map(jnp.multiply, solution.params[0], scales))
    return _record_solution(trained, solution)


def pop_training_options(pooled: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """If `pooled` is set, remove and return those `options` that `train_extractor` takes."""
    if pooled not in (False, True, "stack"):
        raise ValueError(f"pooled must be True, False or 'stack', not {pooled!r}")
    names = binding.get_parameters(train_extractor).keys() - {"callback", "progress", "trainable"}
    return {name: options.pop(name) for name in sorted(names & options.keys())} if pooled else None


def _build_optimizer(learning_rate: float, max_steps: int) -> optax.GradientTransformation:
    import optax

    check_positive(learning_rate, "learning_rate")
    steps = max(2, check_integer(max_steps, "max_steps", 0))
    schedule = optax.warmup_cosine_decay_schedule(0.0, learning_rate, steps // 20, steps)
    return optax.adamw(schedule, weight_decay=0.01)


def _check_solution(solution: Solution, initial: dict[str, Array]) -> None:
    if solution.status in (Status.NOT_FINITE, Status.ZERO_GRADIENT):
        raise ValueError(f"training failed with status '{solution.status}'; check objective")
    old, new = (
        np.concatenate([*map(np.ravel, tree.values())]) for tree in (initial, solution.params[0])
    )
    rescaled = new * np.linalg.norm(old) / np.linalg.norm(new)  # undoes the weight decay
    if len(solution.history) > 1 and np.allclose(rescaled, old, atol=1e-5):
        raise ValueError(
            "training did not change the parameters; the encoder or pooling is not "
            "differentiable, or learning_rate is too small"
        )


def _record_solution[E](extractor: E, solution: Solution) -> E:
    """Return `extractor` with the history, status and aux of `solution` in its last layer."""
    aux = jax.tree.map(lambda values: 1.0 * values, solution.aux)
    records: Any = {"history": solution.history, "status": solution.status, "aux": aux}
    last: Any = (None, *get_layers(extractor))[-1]
    return jax.tree.map(
        lambda node: replace(node, **records) if node is last else node, extractor, is_leaf=is_layer
    )


def _count_frozen_layers(extractor: Any, names: Sequence[str]) -> int:
    """Return the number of leading layers of a plain stack that have no parameter in `names`."""
    is_sequential = hasattr(extractor, "layers") and not extractor.summaries
    return min(int(name.split(".")[1]) for name in names) if is_sequential else 0


def _split_layers(extractor: Any, depth: int) -> tuple[Extractor | None, Extractor]:
    """Split a stack before the filters of layer `depth`, so that gradients skip the first part."""
    if not depth:
        return None, fold_layers(extractor)
    layer, layers = extractor.layers[depth], tuple(map(fold_layers, extractor.layers))
    before, after = layers[:depth], layers[depth:]
    if not has_parameter(layer.encoder, "map_layout"):
        ones = (1,) * len(layer.patch_size)
        pointwise = replace(layer, patch_size=ones, stride=ones, dilation=(), padding=False)
        before = (*before, replace(layer, encoder=_return_patches, pooling=None))
        after = (replace(pointwise, preprocessing=Preprocessing()), *after[1:])
    return replace(extractor, layers=before), replace(extractor, layers=after)


def _return_patches(filters: Array, patches: Array) -> Array:
    return patches


def _apply_in_tiles(extractor: Extractor | None, samples: Array, grid: int | None = None) -> Array:
    """Return the maps of `samples`, or if `grid` is set, their flattened means in such cells."""
    if extractor is None:
        return samples

    @jax.checkpoint
    def apply_to_tile(tile: Array) -> Array:
        maps = extractor.extract_batch(tile.astype(jnp.float32))
        if grid and 2 < maps.ndim < 5:
            maps = jax.vmap(Pooling("mean", tuple(min(grid, n) for n in maps.shape[1:-1])))(maps)
        return maps.reshape(len(tile), -1) if grid else maps

    tile_size = extractor.estimate_tile_size(samples.shape[1:]) // 8  # gradients need more memory
    return map_tiles(apply_to_tile, samples, max(1, tile_size))


def _encode_views(
    keys: Array, samples: Array, frozen: Extractor | None, views: Views
) -> Float[Array, "N V ..."]:
    copies = jax.vmap(views.draw)(keys, samples.astype(jnp.float32))
    encoded = _apply_in_tiles(frozen, copies.reshape(-1, *samples.shape[1:]))
    return encoded.reshape(*copies.shape[:2], *encoded.shape[1:])


@Compiled
def _cache_views(key: Array, samples: Array, frozen: Extractor, views: Views) -> Array:
    def encode_tile(indices: Array) -> Array:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
        return _encode_views(keys, samples[indices], frozen, views).astype(jnp.float16)

    return map_tiles(
        encode_tile, jnp.arange(len(samples)), frozen.estimate_tile_size(samples.shape[1:])
    )


def _compute_pooled_loss(
    params: PyTree,
    batch: Shaped[Array, "N ..."],
    *,
    key: Array,
    extractor: Extractor,
    scales: dict[str, Array],
    views: Views,
    grid: int,
    depth: int,
    is_cached: bool,
    objective: Objective,
) -> PyTree:
    parameters, hidden_weights, filters = params
    trained = set_parameters(extractor, jax.tree.map(jnp.multiply, parameters, scales))
    keys = jax.random.split(key, len(batch) + 1)
    if is_cached:
        batch = jax.vmap(partial(jax.random.choice, shape=(views.number,), replace=False))(
            keys[1:], batch
        )
    else:
        batch = _encode_views(keys[1:], batch, _split_layers(extractor, depth)[0], views)
    rest = _split_layers(trained, depth)[1]
    features = _apply_in_tiles(rest, batch.reshape(-1, *batch.shape[2:]), grid)
    hidden = jax.nn.relu(_normalize_batch(matmul(_normalize_batch(features), hidden_weights)))
    hidden = _normalize_batch(hidden).reshape(*batch.shape[:2], -1).swapaxes(0, 1)
    options = {"key": keys[0]} if accepts_key(objective) else {}
    return objective(filters, hidden / filters.shape[1] ** 0.5, **options)


def _normalize_batch(rows: Float[Array, "N F"]) -> Float[Array, "N F"]:
    variances = rows.var(axis=0, keepdims=True)
    floor = 1e-3 * variances.mean() + 1e-12
    return (rows - rows.mean(axis=0, keepdims=True)) * lax.rsqrt(variances + floor)
