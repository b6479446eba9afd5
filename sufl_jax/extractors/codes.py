"""The unpooled codes of one layer of an extractor."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Shaped

from sufl_jax.core.validation import AnyArray, check_integer
from sufl_jax.data.samples import Paths
from sufl_jax.extractors.base import Extractor, check_extractor
from sufl_jax.extractors.branches import Branches
from sufl_jax.extractors.extraction import extract_features
from sufl_jax.extractors.layer import Layer, get_layers
from sufl_jax.extractors.stack import Stack
from sufl_jax.inputs.preparation import read_model_input

MAX_CODE_VALUES = 2**24


def extract_codes(
    item: Any, samples: Shaped[AnyArray, "n ..."] | Paths, *, layer: int = 0
) -> Float[AnyArray, "N K"]:
    """Return the unpooled codes of a layer of the model or extractor `item`, one row per patch.

    Evenly spaced `samples` are used, up to about 2²⁴ values in all. An extractor without a `Layer`,
    such as that of `raw`, `signal` or `pcanet`, gives its features instead.

    Args:
        layer: The layer's index, counted through all branches.

    Raises:
        ValueError: `item` has no such layer, or `samples` do not match its training samples.
    """
    check_extractor(extractor := getattr(item, "extractor", item))
    layers = get_layers(extractor)
    if check_integer(layer, "layer", 0) >= max(1, len(layers)):
        raise ValueError(f"layer must be below {max(1, len(layers))}, got {layer}")
    samples = read_model_input(extractor.inputs, samples, getattr(item, "columns", ()))
    truncated = _truncate_extractor(extractor, layer)
    if truncated is None:
        shape = jax.eval_shape(lambda: extract_features(extractor, samples[:1])).shape
    else:
        sample = jax.ShapeDtypeStruct(layers[layer].inputs.shape, np.float32)
        extractor, shape = truncated, jax.eval_shape(Layer.codes, layers[layer], sample).shape
    step = math.ceil(len(samples) / max(2, MAX_CODE_VALUES // math.prod(shape)))
    return extract_features(extractor, samples[:: max(1, step)]).reshape(-1, shape[-1])


def _truncate_extractor(extractor: Any, index: int) -> Extractor | None:
    """Return the part of `extractor` that ends with the codes of its layer `index`, if any."""
    if isinstance(extractor, Layer):
        return replace(extractor, pooling=None, with_columns=False)
    if isinstance(extractor, Stack):
        last = _truncate_extractor(extractor.layers[index], 0)
        return Stack((*extractor.layers[:index], last))  # type: ignore[arg-type]
    if isinstance(extractor, Branches):
        for branch in extractor.branches:
            if index < (count := len(get_layers(branch))):
                if (inner := _truncate_extractor(branch.inner, index)) is None:
                    return None
                only = replace(branch, inner=inner, weight=None, turns=1)
                return replace(extractor, branches=(only,))
            index -= count
    return _truncate_extractor(extractor.inner, index) if hasattr(extractor, "inner") else None
