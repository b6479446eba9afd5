"""A nearest-neighbor graph of samples, sharpened by a contrastive network on their views."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sufl_jax.core.binding import bind
from sufl_jax.core.products import matmul
from sufl_jax.core.progress import Progress
from sufl_jax.core.random import draw_normal, split_key
from sufl_jax.objectives.multiview import info_nce_loss
from sufl_jax.optimize.solvers import minimize
from sufl_jax.preprocessing.normalization import normalize_rows
from sufl_jax.runtime.streaming import map_rows

# Selected on validation images of CIFAR-10 and Fashion-MNIST.
HIDDEN_WIDTH, OUTPUT_WIDTH, BATCH_SIZE = 768, 128, 512
EPOCH_COUNT, MIN_STEP_COUNT = 24, 200
LEARNING_RATE, WEIGHT_DECAY, TEMPERATURE = 5e-3, 1.0, 0.25
POSITIVE_COUNT, NEIGHBOR_COUNT = 3, 10
TILE_SIZE = 256

Weights = tuple[Float[Array, "d hidden"], Float[Array, "hidden k"]]


class NeighborGraph(NamedTuple):
    """Each node's coordinates and codes, side by side, and the random walk's sparse matrix."""

    rows: Float[np.ndarray, "n d+k"]
    transitions: Any  # [n, n]

    @property
    def codes(self) -> Float[np.ndarray, "n k"]:
        return self.rows[:, -OUTPUT_WIDTH:]


def fit_neighbor_graph(
    key: Array, views: Float[np.ndarray, "V n d"], progress: Progress
) -> NeighborGraph:
    """Return the graph of n samples, given the invariant coordinates `views` of their views.

    A two-layer network learns equal codes for views of nearest neighbors. The graph then connects
    the samples that are nearest in both the coordinates and the codes.
    """
    import optax  # imported lazily, as is SciPy: they take 0.5 s
    import scipy.sparse

    views, (_, count, width) = normalize_rows(views), views.shape
    inputs, (hidden_key, output_key, batch_key) = np.asarray(views[0]), split_key(key, count=3)
    positives = find_neighbors(inputs, POSITIVE_COUNT, progress)
    weights = (
        draw_normal(hidden_key, (width, HIDDEN_WIDTH)) / width**0.5,
        draw_normal(output_key, (HIDDEN_WIDTH, OUTPUT_WIDTH)) / HIDDEN_WIDTH**0.5,
    )
    size = min(BATCH_SIZE, count)
    steps = max(MIN_STEP_COUNT, EPOCH_COUNT * count // size)
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, steps)
    weights = minimize(
        bind(_compute_batch_loss, size=size),
        weights,
        views,
        jnp.asarray(positives),
        optimizer=optax.adamw(schedule, weight_decay=WEIGHT_DECAY),
        max_steps=steps,
        tolerance=0,
        key=batch_key,
        progress=lambda _, done, total: progress("learning neighbors", done, total),
    ).params
    codes = map_rows(bind(_encode, weights=weights), inputs, tile_size=TILE_SIZE, on_host=True)
    rows = np.hstack([inputs, codes])
    neighbors = find_neighbors(rows, NEIGHBOR_COUNT, progress)
    sources = np.arange(count).repeat(neighbors.shape[1])
    edges = np.ones(len(sources), np.float32), (sources, neighbors.ravel())
    adjacency = scipy.sparse.csr_array(edges, (count, count))
    adjacency += adjacency.T
    return NeighborGraph(rows, (adjacency / adjacency.sum(1)[:, None]).tocsr())


def find_neighbors(
    rows: Float[np.ndarray, "n d"], count: int, progress: Progress
) -> Int[np.ndarray, "n count"]:
    """Return the `count` nearest other rows of each of `rows`, which have equal lengths."""
    search = bind(
        _search_rows, columns=np.ascontiguousarray(rows.T), count=min(count + 1, len(rows))
    )
    nearest = map_rows(
        search,
        rows,
        tile_size=TILE_SIZE,
        tiles_per_chunk=4,
        on_host=True,
        progress=lambda done, total: progress("finding neighbors", done, total),
    )
    return np.asarray(nearest)[:, 1:]


def _search_rows(tile: Float[Array, "m d"], *, columns: Float[Array, "d n"], count: int) -> Array:
    return jax.lax.top_k(matmul(tile, columns), count)[1]


def _encode(rows: Float[Array, "... d"], *, weights: Weights) -> Float[Array, "... k"]:
    return normalize_rows(matmul(jax.nn.relu(matmul(rows, weights[0])), weights[1]))


def _compute_batch_loss(
    weights: Weights,
    views: Float[Array, "V n d"],
    positives: Int[Array, "n p"],
    *,
    key: Array,
    size: int,
) -> Float[Array, ""]:
    """Return InfoNCE between random views of `size` samples and of one of their `positives`."""
    bounds = np.int32([*positives.shape, len(views), len(views)])[:, None]
    anchors, ranks, *view_indices = jax.random.randint(key, (4, size), 0, bounds, np.int32)
    pairs = views[jnp.stack(view_indices), jnp.stack([anchors, positives[anchors, ranks]])]
    codes = _encode(pairs.reshape(2 * size, -1), weights=weights).reshape(2, size, -1)
    return info_nce_loss(codes, temperature=TEMPERATURE)
