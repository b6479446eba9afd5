"""Batched feature extraction for any extractor."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from sufl_jax.core.binding import Bound
from sufl_jax.core.devices import is_single_accelerator
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.tiling import plan_tiles
from sufl_jax.core.tracing import compile_if_on_device
from sufl_jax.core.validation import AnyArray, check_integer, get_array_module, is_tracing
from sufl_jax.extractors.base import Advice, Extractor, check_extractor
from sufl_jax.extractors.convolution import fold_layer
from sufl_jax.extractors.layer import Layer, is_layer
from sufl_jax.inputs.preparation import prepare_samples, replace_inputs
from sufl_jax.inputs.training_rows import select_rows
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.runtime.row_file import check_not_mapped_from
from sufl_jax.runtime.streaming import get_rows_per_block, map_rows

MIN_DEVICE_BYTES = 2**25  # fewer features are transferred in less time than one compilation takes


def extract_features(
    extractor: Extractor,
    images: Shaped[AnyArray, "n ..."],
    *,
    flatten: bool = True,
    tile_size: int | None = None,
    dtype: DTypeLike | None = None,
    out: str | Path | None = None,
    progress: Progress = ignore_progress,
) -> Shaped[AnyArray, "n F"]:
    """Return the features `[n, F]` of `images`: n images, signals or table rows.

    A layer's features are ordered by cell. Under `jit`, `vmap` and `grad`, only shapes are checked.
    Raises ValueError if the shape or value range of `images` differs from the training samples'.

    Args:
        flatten: If False, return `[n, *grid, F]` and accept samples of any size.
        tile_size: The number of samples per tile.
        dtype: The result's dtype; `np.float16` halves its size.
        out: An `.npy` file to write; repeating an interrupted call resumes it. The result is then
            an `np.memmap`, as it is with checkpoints or above the memory budget (see `resources`).
    """
    check_not_mapped_from(out, images)
    extract, samples = _prepare_extraction(extractor, images, dtype, flatten, tile_size)
    return extract(samples, out=out, checkpointed=True, progress=partial(progress, "extracting"))


def extract_in_batches(
    extractor: Extractor,
    images: AnyArray,
    dtype: DTypeLike | None,
    progress: Progress,
    any_scale: bool = False,
    on_host: bool = False,
) -> Shaped[AnyArray, "n F"]:
    """Return the features of `images` as `dtype`, computed in batches of a fixed shape.

    The result is a host array, unless it fits on the only accelerator and `on_host` is False.
    """
    extract, samples = _prepare_extraction(extractor, images, dtype, any_scale=any_scale)
    report = partial(progress, "extracting")
    return _map_batches(extract, samples, on_host, checkpointed=True, progress=report)


def _map_batches(
    extract: Callable[..., AnyArray], samples: AnyArray, on_host: bool = False, **options: object
) -> Shaped[AnyArray, "n F"]:
    """Call `extract` in fixed-shape batches; only a single accelerator may keep the result."""
    on_host = on_host or not is_single_accelerator()
    return extract(samples, on_host=on_host, fixed_shape=True, **options)


def iterate_features(
    extractor: Extractor, images: AnyArray, width: int, any_scale: bool = False
) -> Iterator[AnyArray]:
    """Return an iterator over the features of chunks of `images`, sized for `width` columns.

    Large chunks stay on an accelerator. Small ones are copied to the host, where a new batch size
    needs no compilation.
    """
    extract, samples = _prepare_extraction(extractor, images, None, any_scale=any_scale)
    max_size = len(samples) if is_tracing() else 2 * get_rows_per_block(4 * width)
    _, size = plan_tiles(len(samples), max_size)
    chunks = (samples[start : start + size] for start in range(0, len(samples), size))
    is_small = 4 * width * size < MIN_DEVICE_BYTES
    return (_map_batches(extract, chunk, on_host=is_small) for chunk in chunks)


def extract_reference_features(
    extractor: Extractor, dtype: DTypeLike
) -> Float[AnyArray, "b F"] | None:
    """Return `extractor`'s features of 5 constant samples and of noise samples of `dtype`.

    The features of uniform noise and of normal noise are each averaged. Non-finite rows are
    dropped. Returns None for a table, an unbounded input range, or if no row is finite.
    """
    inputs = extractor.inputs
    if inputs.kind == "table" or not inputs.has_range:
        return None
    rng, shape = np.random.default_rng(0), (3, *inputs.shape)
    levels = [np.full(inputs.shape, level) for level in np.linspace(0, 1, 5)]
    fractions = np.array([*levels, *rng.random(shape), *rng.normal(0.5, 0.15, shape)])
    samples = inputs.interpolate_range(fractions.clip(0, 1)).astype(dtype)
    extract, prepared = _prepare_extraction(extractor, samples, None, any_scale=True)
    features, is_finite = _average_noise_features(_map_batches(extract, prepared))
    is_finite = np.asarray(is_finite)
    return select_rows(features, is_finite) if is_finite.any() else None


@compile_if_on_device
def _average_noise_features(features: AnyArray) -> tuple[AnyArray, AnyArray]:
    xp = get_array_module(features)
    constants, uniform, normal = xp.split(features.astype(np.float32), [5, 8])
    features = xp.vstack([constants, uniform.mean(axis=0), normal.mean(axis=0)])
    return features, xp.isfinite(features).all(axis=1)


def _prepare_extraction(
    extractor: Extractor,
    images: AnyArray,
    dtype: DTypeLike | None,
    flatten: bool = True,
    tile_size: int | None = None,
    any_scale: bool = False,
) -> tuple[Callable[..., AnyArray], AnyArray]:
    """Return `map_rows` bound to `extractor`, and `images` as validated samples."""
    check_extractor(extractor)
    samples = prepare_samples(
        extractor.inputs, images, extractor.patch_size, any_size=not flatten, any_scale=any_scale
    )
    # An extractor with a buffer stores the signal length, and ignores later time steps.
    length = extractor.buffer_length
    if length and samples.shape[1] != extractor.inputs.shape[0]:
        raise ValueError(
            f"expected signals of {extractor.inputs.shape[0]} steps, got {samples.shape[1]}"
        )
    shape = (length, *samples.shape[2:]) if length else samples.shape[1:]
    if tile_size is None:
        tile_size = extractor.estimate_tile_size(shape)
    # Fields that do not affect the computation are reset, so that they cause no recompilation.
    stripped = {"adjustment": InputScaling(), "columns": (), "pictures": None, "recordings": None}
    stripped |= {"ignored_columns": (), "holds_samples": False}
    extractor = replace_inputs(extractor, **stripped, **({"shape": shape} if length else {}))
    extractor = jax.tree.map(_reset_advice, extractor, is_leaf=_is_advice)
    function = Bound(_extract_tile, (("flatten", flatten),), {"extractor": fold_layers(extractor)})
    size = check_integer(tile_size, "tile_size")
    return partial(map_rows, function, tile_size=size, dtype=dtype, length=length), samples


def _is_advice(node: object) -> bool:
    return isinstance(node, Advice)


def _reset_advice(node: object) -> object:
    return Advice() if _is_advice(node) else node


def fold_layers(extractor: Extractor) -> Extractor:
    """Return `extractor` with `fold_layer` applied to each of its layers."""
    return jax.tree.map(_fold_node, extractor, is_leaf=is_layer)


def _fold_node(node: object) -> object:
    if not isinstance(node, Layer):
        return node
    # The length of the training history must not cause recompilation.
    return fold_layer(replace(node, history=node.history[:0], snapshots={}, aux=None))


def _extract_tile(tile: Array, *, extractor: Extractor, flatten: bool) -> Array:
    maps = extractor.extract_batch(tile.astype(jnp.float32))
    return maps.reshape(len(tile), -1) if flatten else maps
