"""Settings of an extractor that are chosen without labels: feature scaling and flip averaging."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from sufl_jax.core.binding import bind
from sufl_jax.core.patches import add_channel_axis
from sufl_jax.core.progress import ignore_progress
from sufl_jax.core.sharding import broadcast_decision
from sufl_jax.core.validation import AnyArray, get_array_module, is_tracing
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.extractors.mirror import mirrored
from sufl_jax.preprocessing.normalization import (
    Standardization,
    is_constant_column,
    normalize_rows,
    scale_to_unit_norm,
)
from sufl_jax.runtime import memory

MAX_SCALING_ROWS = 1000
FLIP_SAMPLE_COUNT, MIN_MATCH_FRACTION = 128, 0.8


def fit_feature_scaling(
    extractor: Extractor, features: Float[AnyArray, "m F"]
) -> Callable[[Array], Array]:
    """Return the scaling of `features` that a classifier would use under `extractor.advice`."""
    if not extractor.advice.standardize:
        return bind(normalize_rows)
    xp, dtype = get_array_module(features), np.float32 if is_tracing() else np.float64
    rows = xp.asarray(features[:: len(features) // MAX_SCALING_ROWS + 1])
    deviations, means = rows.std(axis=0, dtype=dtype), rows.mean(axis=0, dtype=dtype)
    # A column that is constant in these samples must remain sensitive to new values.
    is_constant, unit = is_constant_column(means, deviations), deviations.mean()
    deviations += xp.where(is_constant, 1, extractor.advice.damping) * (unit + (unit == 0))
    weights = extractor.compute_feature_weights(rows.shape[1])
    scale = (1 if weights is None else weights) / deviations
    return Standardization(*(jax.device_put(each.astype(np.float32)) for each in (means, scale)))


def select_mirroring_without_labels(extractor: Extractor, images: AnyArray) -> Extractor:
    """Return `extractor`, with flip averaging if `mirror` is unset and flips change little.

    That holds if most `images` are closer to their own flip than to any other image of a subset,
    as photographs are, and characters or objects that all face one way are not.
    """
    if not extractor.advice.may_mirror:
        return extractor
    if is_tracing():
        raise ValueError("mirror=None cannot be resolved under jit or vmap; pass True or False")
    count = min(FLIP_SAMPLE_COUNT, len(images))
    subset = memory.take_rows(images, np.arange(count) * len(images) // count)
    subset = add_channel_axis(subset, (1, 1))
    both = np.concatenate([subset, subset[:, :, ::-1]])
    features = np.asarray(
        extract_in_batches(extractor, both, None, ignore_progress, any_scale=True, on_host=True)
    )
    rows = np.asarray(fit_feature_scaling(extractor, features)(jax.numpy.asarray(features)))
    originals, flips = np.split(scale_to_unit_norm(rows - rows.mean(axis=0)), 2)
    is_match = (flips @ originals.T).argmax(axis=1) == np.arange(count)
    is_invariant = broadcast_decision(bool(is_match.mean() >= MIN_MATCH_FRACTION))
    if is_invariant:
        return mirrored(extractor)
    return replace(cast(Any, extractor), advice=replace(extractor.advice, may_mirror=False))
