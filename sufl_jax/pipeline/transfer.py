"""Transfer learning: a fitted extractor or `Model` as the recipe of another fit."""

from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
from jaxtyping import Array

from sufl_jax import registry
from sufl_jax.core.sample_kind import get_declared_layout, resolve_kind
from sufl_jax.core.validation import AnyArray
from sufl_jax.data.dataset import Dataset, TargetFormat
from sufl_jax.data.signals.recording import is_same_rate
from sufl_jax.extractors.base import Extractor
from sufl_jax.inputs.preparation import prepare_samples
from sufl_jax.pipeline.model import Model
from sufl_jax.registry import Recipe, RecipeDefaults

RecipeArgument = str | Callable[..., Any] | Model
RECIPE_NAME = "transfer"


def _get_extractor(recipe: object) -> Extractor | None:
    extractor = recipe.extractor if isinstance(recipe, Model) else recipe
    return extractor if isinstance(extractor, Extractor) else None


def get_target_format(recipe: object) -> TargetFormat | None:
    """Return the input format of `recipe` if it is a fitted extractor or `Model`, else None."""
    if (extractor := _get_extractor(recipe)) is None:
        return None
    inputs = extractor.inputs
    columns = inputs.columns or (recipe.columns if isinstance(recipe, Model) else ())
    return TargetFormat(inputs.shape, inputs.pictures, columns, inputs.recordings)


def resolve_recipe(recipe: Any) -> Recipe:
    """Return the `Recipe` for `recipe`. A fitted extractor has the defaults of its own recipe."""
    if isinstance(recipe, PathLike) or (isinstance(recipe, str) and recipe.endswith(".sufl")):
        raise ValueError(f"recipe is a path; pass recipe=sufl.load({str(recipe)!r})")
    if (extractor := _get_extractor(recipe)) is None:
        return registry.resolve_recipe(recipe)
    name = extractor.advice.recipe or (recipe.recipe if isinstance(recipe, Model) else None)
    original = registry.resolve_recipe(name if name in registry.COMPONENTS["recipe"] else "paper")

    def get_defaults(
        shape: tuple[int, ...], kind: str | None, options: Mapping[str, Any]
    ) -> RecipeDefaults:
        if shape:
            _check_kind(extractor, shape, kind)
        defaults = original.get_defaults(shape, extractor.inputs.kind, options)
        return defaults._replace(reported_name=None)

    fit = partial(_reuse_extractor, extractor)
    return Recipe(fit, None, get_defaults, extractor.inputs.kind, original.detailed, RECIPE_NAME)


def _reuse_extractor(fitted: Extractor, key: Array, samples: AnyArray) -> Extractor:
    """Return `fitted`; raise ValueError if it cannot read `samples`."""
    shape = np.shape(samples)
    _check_kind(fitted, shape, get_declared_layout(shape).kind)
    prepare_samples(fitted.inputs, samples[:1], fitted.patch_size, any_scale=True)
    return fitted


def _check_kind(extractor: Extractor, batch_shape: tuple[int, ...], kind: str | None) -> None:
    inputs = extractor.inputs
    if kind or inputs.shape not in (batch_shape[1:], (*batch_shape[1:], 1)):
        TargetFormat(inputs.shape).check_kind(kind or resolve_kind(batch_shape))


def check_metadata(recipe: object, data: Dataset) -> None:
    """Raise ValueError if the column names or sampling rate of `data` differ from `recipe`'s."""
    if (target := get_target_format(recipe)) is None:
        return
    if data.columns and target.columns and data.columns != target.columns:
        raise ValueError(
            f"the extractor was fitted on the columns {target.columns}, not {data.columns}"
        )
    rate, expected = (each.recordings and each.recordings.rate for each in (data, target))
    if rate and expected and not is_same_rate(rate, expected):
        raise ValueError(
            f"the extractor was fitted at {expected:g} Hz, but the samples have {rate:g} Hz; "
            f"load them with rate={expected:g}"
        )
