"""Features of views of many samples, reduced to their leading principal subspace."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sufl_jax.core.binding import bind
from sufl_jax.core.products import auto_matmul, matmul
from sufl_jax.core.progress import Progress
from sufl_jax.core.random import derive_key
from sufl_jax.core.sharding import pad_rows
from sufl_jax.core.tracing import call_compiled
from sufl_jax.core.validation import AnyArray, get_array_module, get_device_module
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.embedding import Embedding
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.extractors.label_free import fit_feature_scaling
from sufl_jax.inputs.training_rows import Copies, append_copies
from sufl_jax.preprocessing.normalization import scale_to_unit_norm
from sufl_jax.preprocessing.views import Views
from sufl_jax.runtime import memory
from sufl_jax.runtime.resource_limits import get_memory_budget

MAX_SAMPLE_COUNT = 2**16  # further samples are not used, which bounds time and memory
BLOCK_ROW_COUNT = 18_432  # samples times views; the first block defines the subspace
MIN_SUBSPACE_WIDTH, MAX_SUBSPACE_WIDTH, MIN_ROWS_PER_AXIS = 512, 3072, 6
TILE_SIZE = 1024

Scaling = Callable[[Array], Array]


class ReducedViews(NamedTuple):
    """The output of `reducer` for consecutive `blocks` of samples. View 0 is not augmented."""

    reducer: Embedding
    blocks: list[Float[AnyArray, "V m d"]]

    def iterate_blocks(self) -> Iterator[Any]:
        for block in self.blocks:
            yield block
            memory.release_pages(block)

    def project_rows(self, axes: Float[AnyArray, "d k"]) -> Float[AnyArray, "V n k"]:
        """Return the coordinates of all views along `axes`."""
        blocks = [auto_matmul(block, axes) for block in self.iterate_blocks()]
        return get_array_module(blocks).concatenate(blocks, axis=1)


def extract_reduced_views(
    key: Array,
    extractor: Extractor,
    feature_count: int,
    samples: Float[AnyArray, "n *space C"],
    indices: Int[AnyArray, " m"],
    views: Views,
    progress: Progress,
    scaling: Scaling | None = None,
) -> ReducedViews:
    """Extract and reduce the `views` of the prepared `samples` at the shuffled `indices`.

    `scaling` is applied to the features first; by default it follows `extractor.advice`.
    """
    row_bytes = feature_count * np.dtype(extractor.advice.dtype or np.float32).itemsize
    max_row_count = max(
        MIN_ROWS_PER_AXIS * MIN_SUBSPACE_WIDTH, get_memory_budget() // 6 // row_bytes
    )
    size = min(BLOCK_ROW_COUNT, max_row_count) // views.number + 1
    copies = Copies(views.augment, views.number - 1)
    subspace, blocks = None, []
    for start in range(0, len(indices), size):

        def report(stage: str, done: int, total: int, start: int = start) -> None:
            progress("extracting views", start + done // views.number, len(indices))

        subset = memory.take_rows(samples, indices[start : start + size])
        batch = append_copies(derive_key(key, start), subset, copies)
        features = extract_in_batches(
            extractor, batch, extractor.advice.dtype, report, any_scale=True
        )
        del batch
        scaling = scaling or fit_feature_scaling(extractor, features)
        subspace = subspace or _fit_subspace(features, scaling)
        rows = _project_features(features, scaling, *subspace)
        blocks.append(rows.reshape(views.number, len(subset), -1))
        del features
    assert subspace and scaling
    return ReducedViews(Embedding(extractor, scaling, *subspace), blocks)


def _project_features(features: AnyArray, scaling: Scaling, matrix: Array, offset: Array) -> Any:
    """Return the `Embedding` of `features`. On a CPU, BLAS is faster than XLA for this product."""
    xp = get_device_module(features)
    columns = xp.asarray(matrix)

    def project_tile(tile: AnyArray) -> AnyArray:
        return scale_to_unit_norm(auto_matmul(tile, columns) - xp.asarray(offset)[None])

    tiles = map(project_tile, _iterate_scaled_tiles(features, scaling))
    if xp is jnp:
        return jnp.concatenate([*tiles])
    rows = memory.allocate_array((len(features), len(offset)), np.float32)
    for start, tile in zip(range(0, len(rows), TILE_SIZE), tiles, strict=True):
        rows[start : start + TILE_SIZE] = tile
        memory.release_pages(rows)
    return rows


def _iterate_scaled_tiles(features: AnyArray, scaling: Scaling) -> Iterator[Any]:
    xp = get_device_module(features)
    for start in range(0, len(features), TILE_SIZE):
        tile = features[start : start + TILE_SIZE]
        padded = pad_rows(tile, min(TILE_SIZE, len(features)))  # one shape compiles once
        yield xp.asarray(call_compiled(bind(_scale_tile, scaling=scaling), padded))[: len(tile)]
        memory.release_pages(features)


def _scale_tile(tile: Array, *, scaling: Scaling) -> Array:
    return scaling(tile.astype(np.float32))


def _fit_subspace(
    features: Float[AnyArray, "m F"], scaling: Scaling
) -> tuple[Float[Array, "F d"], Float[Array, " d"]]:
    """Return an orthonormal basis of the scaled, centered `features`, and the mean's coordinates.

    The basis is one subspace iteration from the first rows, or the identity for few features.
    """
    xp, (row_count, feature_count) = get_device_module(features), features.shape
    width = min(MAX_SUBSPACE_WIDTH, row_count // MIN_ROWS_PER_AXIS + 2, feature_count)
    axis_bytes = 12 * (feature_count + row_count)
    width = min(width, max(MIN_SUBSPACE_WIDTH, get_memory_budget() // 3 // axis_bytes))
    task = f"an embedding of {feature_count:,} features"
    memory.require_capacity(axis_bytes * width, task, "use fewer features")
    mean: Any = sum(tile.sum(axis=0) for tile in _iterate_scaled_tiles(features, scaling))
    mean /= row_count
    if width == feature_count:
        return jnp.eye(width, dtype=np.float32), jnp.asarray(mean)

    def iterate_centered_tiles(count: int = row_count) -> Iterator[AnyArray]:
        return (tile - mean[None] for tile in _iterate_scaled_tiles(features[:count], scaling))

    basis = xp.concatenate([*iterate_centered_tiles(width)]).T
    scores = xp.concatenate([auto_matmul(tile, basis) for tile in iterate_centered_tiles()])
    scores, basis = xp.asarray(jnp.linalg.qr(scores)[0]), 0
    for start, tile in zip(range(0, row_count, TILE_SIZE), iterate_centered_tiles(), strict=True):
        basis += auto_matmul(tile.T, scores[start : start + TILE_SIZE])
    return _orthonormalize(basis, mean)


@jax.jit
def _orthonormalize(basis: Float[Array, "F d"], mean: Float[Array, " F"]) -> tuple[Array, Array]:
    """Return orthonormal columns that span `basis`, zero beyond its rank, and `mean` in them."""
    squares, axes = jnp.linalg.eigh(matmul(basis.T, basis))
    is_in_span = squares > 1e-6 * squares[-1]
    basis = matmul(basis, axes * jnp.where(is_in_span, jax.lax.rsqrt(squares), 0)[None])
    return basis, matmul(mean, basis)
