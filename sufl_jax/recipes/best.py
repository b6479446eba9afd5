"""The recipe `best`: four second-order networks with different patch sizes and depths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxtyping import Array, Shaped

from sufl_jax.core.patches import add_channel_axis
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors.branches import Branches, fit_branches
from sufl_jax.registry import Recipe, RecipeDefaults

C = 4.0  # the SVM's C for pooled moments
# Patch sizes are for images of 32 pixels.
BRANCHES: dict[str, dict[str, Any]] = {
    "deep": {"patch_size": 5, "cells": 14, "middle": {"patch_size": 2, "components": 64}},
    "deep and fine": {"patch_size": 3, "cells": 15, "middle": {"patch_size": 3, "components": 96}},
    "coarse": {"patch_size": 7, "num_filters": 256, "window": 1},
    "texture": {
        "patch_size": 3, "num_filters": 256, "window": 1, "cells": 12, "components": 192, "grid": 1,
    },
}  # fmt: skip


def fit_best(
    key: Array,
    images: Shaped[AnyArray, "n H W ..."],
    *,
    middle_options: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Branches:
    """Fit each entry of `BRANCHES` to `images`; `options` override every branch's defaults.

    `middle_options` are `fit_layer` options for the middle layers of the branches that have one.
    """
    side = min(add_channel_axis(images, (2, 2)).shape[1:3])
    branches: dict[str, dict[str, Any]] = {}
    for name, defaults in BRANCHES.items():
        size = min(defaults["patch_size"] * max(1, round(side / 32)), max(3, side // 3), side)
        branches[name] = {"components": 128} | defaults | {"patch_size": size} | options
        if middle_options and branches[name].get("middle") is not None:
            branches[name]["middle"] = {**branches[name]["middle"], **middle_options}
    fitted = fit_branches(key, images, branches, recipe="fast", progress=progress)
    return replace(fitted, advice=replace(fitted.advice, C=fitted.advice.C and C, recipe="best"))


# An augmented copy would quadruple the fit time of a kernel classifier.
RECIPE = Recipe(fit_best, get_defaults=lambda shape, kind, options: RecipeDefaults(linear_copies=1))
