"""The recipe `auto`: unsupervised fitting of candidate branches, then supervised selection."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from sufl_jax.core.binding import bind
from sufl_jax.core.patches import Shape
from sufl_jax.core.progress import Progress, ignore_progress, resolve_progress
from sufl_jax.core.random import derive_key, split_key
from sufl_jax.core.sample_kind import resolve_kind
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.extractors.branches import Branch, Branches, View
from sufl_jax.extractors.layer_fit import Defaults, fit_layer
from sufl_jax.extractors.stack import Stack
from sufl_jax.inputs.preparation import prepare_training
from sufl_jax.inputs.sampling import draw_samples
from sufl_jax.inputs.training_rows import TrainingRows
from sufl_jax.recipes.branch_selection import LARGE_SAMPLE_COUNT, select_branches
from sufl_jax.recipes.fast import MOMENTS_ADVICE, fit_second_order
from sufl_jax.recipes.model_selection import Selection
from sufl_jax.recipes.signal import fit_signal, select_spectra
from sufl_jax.recipes.table_selection import select_table_features
from sufl_jax.registry import Recipe, RecipeDefaults
from sufl_jax.runtime.streaming import map_rows


class FitSize(NamedTuple):
    """The maximum number of images that a branch is fitted to, and each layer's patch count."""

    images: int
    patches: int


class Candidate(NamedTuple):
    """A branch configuration: a central crop resized to `side`, for image sides >= `min_side`.

    `side` and `min_side` are the square root of the pixel count.
    """

    side: int
    cells: int  # the side of the map between the layers
    options: Mapping[str, Any]
    min_side: int = 0
    crop_fraction: float = 1.0


SMALL_FIT, LARGE_FIT = FitSize(500, 8000), FitSize(1500, 30_000)
MAX_FIT_PIXELS = 2**22  # a quarter of this, 64 large images, loses accuracy on photographs
# An image with a smaller side has too few windows for more components, or for a second branch.
TINY_SIDE, TINY_OPTIONS = 12, {"num_filters": 64, "components": 47}
# The moments append a constant to the components, which makes each count a multiple of 16.
CANDIDATES = {
    "texture": Candidate(128, 20, {"grid": 1, "components": 191}, min_side=48),
    "centre": Candidate(64, 14, {"grid": 1, "components": 159}, 96, 0.6),
    "layout": Candidate(32, 9, {"grid": 2, "components": 111}, min_side=TINY_SIDE),
    # Whitening emphasizes the edge noise of a stroke over its direction.
    "strokes": Candidate(32, 9, {"grid": 3, "components": 63, "whiten": False}),
}
COMMON_OPTIONS: dict[str, Any] = {"num_filters": 128, "threshold": 0.25, "whiten_eps": 0.1}
MIN_BLOCKED_CELL_HEIGHT = 6  # in pixels; in lower cells, blocks of rows lose accuracy
TABLE_DEFAULTS = Defaults(learner_options={"max_steps": 50})


def fit_auto(
    key: Array,
    samples: Shaped[AnyArray, "n ..."],
    *,
    mirror: bool | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Extractor:
    """Return an extractor fitted to `samples`, with the fit function selected by sample kind.

    `options` are passed to `fit_second_order` (images, once per candidate branch), `fit_signal`
    (signals) or `fit_layer` (tables). `mirror` enables averaging over horizontal flips.
    """
    kind = resolve_kind(np.shape(samples), None, options.get("patch_size"), strict=True)
    if kind == "signal":
        banks = fit_signal(key, samples, progress=progress, **options)
        return replace(banks, advice=replace(banks.advice, recipe="auto"))
    if kind == "table":
        options.setdefault("defaults", TABLE_DEFAULTS)
        layer = fit_layer(key, samples, progress=progress, **options)
        return Stack((layer,), Advice(may_choose=True, recipe="auto"))
    images, inputs = prepare_training(samples, (2, 2))
    space, branches = inputs.shape[:2], []
    candidates = {n: c for n, c in CANDIDATES.items() if math.prod(space) >= c.min_side**2}
    size = SMALL_FIT if len(images) < LARGE_SAMPLE_COUNT else LARGE_FIT
    for index, (name, candidate) in enumerate(candidates.items()):
        resolve_progress(progress)("learning branches", index, len(candidates))
        subset_key, branch_key = split_key(derive_key(key, index))
        view = _make_view(space, candidate)
        count = min(size.images, MAX_FIT_PIXELS // math.prod(view.size))
        subset = draw_samples(subset_key, images, count)
        if view.size != space:
            subset = map_rows(bind(_apply_view, view=view), subset, tile_size=8, on_host=True)
        merged = _make_branch_options(candidate, size, view.size) | options
        merged |= {"mirror": bool(mirror), "progress": _suppress_progress}
        branches.append(Branch(name, view, fit_second_order(branch_key, subset, **merged)))
    advice = replace(MOMENTS_ADVICE, may_choose=True, may_mirror=mirror is None, recipe="auto")
    return Branches(inputs, tuple(branches), advice)


def _make_branch_options(candidate: Candidate, size: FitSize, space: Shape) -> dict[str, Any]:
    """Return the options of `fit_second_order` for `candidate`, on images of size `space`."""
    height, width = space
    patch = min(5, max(3, min(height, width) // 5), height, width)
    options = COMMON_OPTIONS | {"patch_size": patch, "stride": 1, "cells": candidate.cells}
    options |= {"num_patches": size.patches, "window_count": size.patches, **candidate.options}
    if height >= MIN_BLOCKED_CELL_HEIGHT * candidate.cells:
        options["between"] = {"pooling": "block-gaussian"}
    return options | (TINY_OPTIONS if height * width < TINY_SIDE**2 else {})


def _make_view(space: Shape, candidate: Candidate) -> View:
    crop = tuple(side - 2 * int(side * (1 - candidate.crop_fraction) / 2) for side in space)
    factor = candidate.side / math.sqrt(math.prod(crop))
    if factor > 0.9:  # downsampling by less than 10% costs more time than it saves
        return View(crop, crop)
    return View(crop, tuple(max(min(side, 8), round(side * factor)) for side in crop))


def _apply_view(tile: Shaped[Array, "n H W C"], *, view: View) -> Float[Array, "n h w C"]:
    return jax.vmap(view)(tile.astype(jnp.float32))


def _suppress_progress(stage: str, done: int, total: int) -> None:
    """Discard a progress event. Unlike `ignore_progress`, this overrides an outer callback."""


SELECTORS: dict[str, Any] = {
    "image": select_branches,
    "signal": select_spectra,
    "table": select_table_features,
}
MAX_RIDGE_IMAGES = 5000  # above this image count, the SVM is more accurate than ridge


def _get_defaults(shape: Shape, kind: str | None, options: Mapping[str, Any]) -> RecipeDefaults:
    kind = resolve_kind(shape, kind, options.get("patch_size"), strict=True) if shape else None
    is_ridge = kind == "signal" or (kind == "image" and shape[0] <= MAX_RIDGE_IMAGES)
    classifier = "ridge" if is_ridge or "alpha" in options else "svm"
    return RecipeDefaults(classifier, "auto", reported_name="signal" if kind == "signal" else None)


def _select_extractor_by_kind(
    extractor: Extractor, rows: TrainingRows, progress: Progress
) -> Selection:
    return SELECTORS[extractor.inputs.kind](extractor, rows, progress)


RECIPE = Recipe(fit_auto, _select_extractor_by_kind, _get_defaults, detailed=True)
