"""Stacked layers, and their greedy layer-wise training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from sufl_jax.core.binding import forwards_options
from sufl_jax.core.patches import Shape
from sufl_jax.core.progress import ignore_progress
from sufl_jax.core.random import derive_key, split_key
from sufl_jax.core.validation import AnyArray, compute_finite_min_max
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.extractors.extraction import extract_features
from sufl_jax.extractors.layer import Layer
from sufl_jax.extractors.layer_fit import fit_layer
from sufl_jax.extractors.parameters import get_parameters
from sufl_jax.extractors.patch_views import Source
from sufl_jax.extractors.pooling import Pooling
from sufl_jax.extractors.training import pop_training_options, train_extractor
from sufl_jax.inputs.preparation import PreparedSamples, prepare_samples
from sufl_jax.inputs.sampling import draw_samples
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.optimize.callbacks import accepts_callback
from sufl_jax.runtime import memory


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack(Extractor):
    """An extractor that applies `layers` in sequence, and returns the last layer's features.

    `summaries` optionally contains one pooling per non-final layer; their outputs then precede
    the last layer's features in one flat vector. `advice` contains the classifier defaults.
    """

    layers: tuple[Layer, ...]
    advice: Advice = Advice()  # noqa: RUF009 (it is frozen)
    summaries: tuple[Pooling, ...] = ()

    @property
    def inputs(self) -> InputSpec:
        return self.layers[0].inputs

    @property
    def patch_size(self) -> Shape:
        return self.layers[0].patch_size

    def get_workload(self, shape: Shape) -> int:
        workloads = (layer.get_workload(layer.inputs.shape) for layer in self.layers[1:])
        return max([self.layers[0].get_workload(shape), *workloads])

    def __call__(self, sample: Float[Array, "*space C"]) -> Float[Array, "*grid F"]:
        maps = [sample := layer(sample) for layer in self.layers]
        if not self.summaries:
            return sample
        lower = [pool(each) for pool, each in zip(self.summaries, maps[:-1], strict=True)]
        return jnp.concatenate([each.ravel() for each in (*lower, sample)])


MAX_MAP_FLOATS = 2**25  # limits the maps that patches are drawn from, for any sample count


@accepts_callback
@forwards_options
def fit_stack(
    key: Array,
    images: Shaped[AnyArray, "n ..."],
    layers: Sequence[Mapping[str, Any]],
    **shared: Any,
) -> Stack:
    """Return a `Stack` fitted greedily to `images`, with one layer per dict in `layers`.

    Each dict contains `fit_layer` options overriding `shared`. Only the last layer and layers with
    a `grid` are pooled. After the first layer, channels are standardized and contrast is not
    normalized. A layer's views are of `images`, and pass through the earlier layers.
    Raises ValueError if `layers` is empty.
    """
    if not layers:
        raise ValueError(f"layers must contain at least one layer, got {layers!r}")
    fitted: tuple[Layer, ...] = ()
    maps, previous = images, fitted  # `previous` are the layers that `maps` has yet to pass
    for depth, overrides in enumerate(layers):
        layer_key, subset_key = split_key(derive_key(key, depth))
        options: dict[str, Any] = {"images": images, **shared, **overrides}
        if depth + 1 < len(layers) and "grid" not in options:
            options.setdefault("pooling", None)
        if not fitted:
            fitted = previous = (fit_layer(layer_key, **options),)
            inputs, window = fitted[0].inputs, fitted[0].patch_size
            continue
        for layer in previous:
            maps = _sample_maps(subset_key, layer, maps)
        bounds = compute_finite_min_max(memory.iterate_chunks(maps), "a layer's codes")
        options["images"] = PreparedSamples(maps, InputSpec(maps.shape[1:], *bounds))  # unscaled
        options = {"contrast": False, "patch_size": (3,) * len(window), **options}
        training = pop_training_options(pooled := options.pop("pooled", False), options)
        if options.keys() & {"views", "num_views", "objective"}:
            options["source"] = Source(prepare_samples(inputs, images, window), fitted)
        fitted += (previous := (fit_layer(layer_key, **options),))
        if training is not None:
            names = get_parameters(stack := Stack(fitted))
            own_names = [name for name in names if name.startswith(f"layers.{depth}.")]
            training["trainable"] = None if pooled == "stack" else own_names
            training["progress"] = options.get("progress", ignore_progress)
            training["callback"] = options.get("callback")
            training_key = derive_key(layer_key, 2)
            fitted = train_extractor(training_key, stack, images, **training).layers
            maps, previous = (images, fitted) if pooled == "stack" else (maps, fitted[-1:])
    return Stack(fitted)


def _sample_maps(key: Array, layer: Layer, samples: AnyArray) -> AnyArray:
    one_map = jax.eval_shape(lambda: layer(jnp.zeros(layer.inputs.shape, jnp.float32)))
    subset = draw_samples(key, samples, max(16, MAX_MAP_FLOATS // math.prod(one_map.shape)))
    return extract_features(layer, subset, flatten=False)
