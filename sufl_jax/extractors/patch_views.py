"""Views of a layer's patches: windows of the same content in augmented samples, or neighbors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from sufl_jax import registry
from sufl_jax.core.binding import bind, unwrap_function
from sufl_jax.core.patches import Shape, get_map_shape, get_span
from sufl_jax.core.random import derive_key, split_key
from sufl_jax.core.tiling import get_rows_per_tile
from sufl_jax.core.tracing import Compiled
from sufl_jax.core.validation import AnyArray, check_integer
from sufl_jax.extractors.extraction import fold_layers
from sufl_jax.extractors.layer import Layer
from sufl_jax.inputs.sampling import draw_device_samples
from sufl_jax.objectives.multiview import requires_views
from sufl_jax.preprocessing.views import Views, match_positions, swap_columns
from sufl_jax.runtime import memory

ViewsOption = str | Callable[[Array, Array], Array] | None
MAX_PATCHES_PER_SAMPLE = 256
MAX_POSITION_PAIRS = 2**21  # patches times positions of one sample; bounds the matching's memory
CANDIDATES_PER_PATCH = 4  # most candidates may lie outside another view's crop


class Source(NamedTuple):
    """A network's prepared input `samples`, and the fitted `layers` that precede a new layer."""

    samples: Shaped[AnyArray, "n *space C"]
    layers: tuple[Layer, ...] = ()


def resolve_views(
    views: ViewsOption, num_views: int | None, objective: Any, samples: AnyArray
) -> Views | None:
    """Return the `Views` of prepared `samples` that the options specify or `objective` implies.

    The defaults are two views, by the augmentation for the sample kind. Raises ValueError if
    `num_views` is below 2, or if a table gets an augmentation for images or signals.
    """
    is_implied = objective and requires_views(registry.find_component("objective", objective))
    if views is None and num_views is None and not is_implied:
        return None
    number = check_integer(2 if num_views is None else num_views, "num_views", 2)
    if samples.ndim == 2 and views is None:
        donors = jnp.asarray(samples[:: len(samples) // 4096 + 1], jnp.float32)
        return Views(bind(swap_columns, donors=donors), number)
    default = "signal" if samples.ndim == 3 else "image"
    augment = bind(registry.find_component("views", default if views is None else views))
    function = unwrap_function(augment)
    is_builtin = getattr(function, "__module__", "").startswith("sufl_jax.")
    if samples.ndim == 2 and is_builtin and function is not swap_columns:
        raise ValueError(
            f"views={function.__name__} requires images or signals; for a table, omit views or "
            "pass a function views(key, row)"
        )
    # Validate the options here, because they are tracers inside the compiled functions.
    sample = jax.ShapeDtypeStruct(samples.shape[1:], np.float32)
    jax.eval_shape(lambda values: augment(jax.random.key(0), values), sample)
    return Views(augment, number)


def sample_patch_views(
    key: Array, source: Source, views: Views, window: Shape, dilation: Shape, count: int
) -> Float[Array, "V count D"]:
    """Sample `count` windows of the output of `source.layers`, each in all `views`."""
    layers = tuple(map(fold_layers, source.layers))
    sample = jax.ShapeDtypeStruct(source.samples.shape[1:], np.float32)
    shapes = sample.shape, *(out.shape for out in jax.eval_shape(_compute_maps, layers, sample))
    byte_count = 12 * views.number * count * math.prod(window) * shapes[-1][-1]
    memory.require_capacity(byte_count, f"views of {count:,} patches", "reduce num_patches")
    area = math.prod(shapes[-1][:-1])
    per_sample = math.ceil(min(MAX_PATCHES_PER_SAMPLE, area / 16, MAX_POSITION_PAIRS / area))
    subset_key, view_key = split_key(key)
    samples = draw_device_samples(subset_key, source.samples, math.ceil(count / per_sample))
    patches = _draw_patch_views(
        view_key, samples, layers, views, layout=(shapes, window, dilation, per_sample, count)
    )
    memory.check_finite(patches, "the views")
    return patches


def _compute_maps(layers: tuple[Layer, ...], sample: Array) -> list[Array]:
    return [sample := layer(sample) for layer in layers]


@Compiled
def _draw_patch_views(
    key: Array, samples: Array, layers: tuple[Layer, ...], views: Views, *, layout: tuple
) -> Float[Array, "V count D"]:
    shapes, window, dilation, per_sample, count = layout
    span, rank = get_span(window, dilation), len(window)
    positions = get_map_shape(shapes[-1][:-1], span, (1,) * rank)
    taps: Any = tuple(slice(None, None, step) for step in dilation)

    def compute_map(sample: Array) -> Array:
        return [sample, *_compute_maps(layers, sample)][-1]

    def read_window(codes: Array, corner: Array) -> Float[Array, " D"]:
        return lax.dynamic_slice(codes, (*corner, np.int32(0)), (*span, codes.shape[-1]))[taps]

    def draw_windows(index: Array) -> Float[Array, "V per_sample *window C"]:
        view_key, position_key = split_key(derive_key(key, index))
        sample = samples[index % len(samples)].astype(jnp.float32)
        if not rank:
            return jax.vmap(compute_map)(views.draw(view_key, sample))[:, None]
        size = CANDIDATES_PER_PATCH * per_sample
        anchors = jax.random.randint(position_key, (size,), 0, math.prod(positions), np.int32)
        if views.distance is not None:
            maps = jnp.stack([compute_map(sample)] * views.number)
            corners = jnp.stack(jnp.unravel_index(anchors[:per_sample], positions), -1)[None]
            offsets = views.draw_offsets(view_key, per_sample, rank)
            is_inside = (corners + offsets >= 0) & (corners + offsets < np.int32([[positions]]))
            corners = (corners + jnp.where(is_inside, offsets, -offsets)).clip(0)
        else:
            maps = jax.vmap(compute_map)(views.draw(view_key, sample))
            sources, centers = views.locate(view_key, sample), _locate_centers(layers, shapes, span)
            lower, upper = (
                sources[:, *np.ix_(*(to_integer(axis).astype(int) for axis in centers))]
                for to_integer in (np.floor, np.ceil)
            )
            sources = (lower + upper).reshape(views.number, -1, rank) / 2
            matches, squares = match_positions(sources[0, anchors], sources)
            _, best = lax.top_k(-squares.max(axis=0).round(), per_sample)
            corners = jnp.stack(jnp.unravel_index(matches[:, best], positions), -1)
        return jax.vmap(jax.vmap(read_window, (None, 0)))(maps, corners.astype(np.int32))

    floats = max(8 * math.prod(shapes[0]), CANDIDATES_PER_PATCH * per_sample * math.prod(positions))
    floats = max([floats, *(layer.get_workload(layer.inputs.shape) for layer in layers)])
    indices = jnp.arange(math.ceil(count / per_sample))
    tile_size = min(len(indices), get_rows_per_tile(views.number * floats))
    indices = jnp.resize(indices, (math.ceil(len(indices) / tile_size), tile_size))
    windows = lax.map(jax.vmap(draw_windows), indices)
    windows = windows.reshape(indices.size, views.number, per_sample, -1)
    # Consecutive rows come from different samples, since a loss may contrast adjacent rows.
    windows = windows[: math.ceil(count / per_sample)].transpose(1, 2, 0, 3)
    return windows.reshape(views.number, -1, windows.shape[-1])[:, :count]


def _locate_centers(
    layers: tuple[Layer, ...], shapes: tuple[Shape, ...], span: Shape
) -> list[Float[np.ndarray, " P"]]:
    """Return, for each axis, the input coordinates of the centers of the last map's windows."""
    centers = []
    for axis, size in enumerate(span):
        values = np.arange(shapes[-1][axis] - size + 1) + (size - 1) / 2
        for layer, before, after in reversed([*zip(layers, shapes, shapes[1:], strict=False)]):
            extent, stride = 1 if layer.padding else layer.span[axis], layer.stride[axis]
            cell_width = ((before[axis] - extent) // stride + 1) / after[axis]
            values = ((values + 0.5) * cell_width - 0.5) * stride + (extent - 1) / 2
        centers.append(values.clip(0, shapes[0][axis] - 1))
    return centers
