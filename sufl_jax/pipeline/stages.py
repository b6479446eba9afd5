"""The stages of a fit, which `fit_model`, `ablate` and clustering compose."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Shaped

from sufl_jax.classifiers.predictors import FittedClassifier
from sufl_jax.classifiers.weights import compute_weights
from sufl_jax.core.binding import OptionError, get_default
from sufl_jax.core.patches import add_channel_axis
from sufl_jax.core.progress import PROGRESS, Progress, ignore_progress, set_context
from sufl_jax.core.sample_kind import SampleLayout
from sufl_jax.core.sharding import broadcast_tree, get_local_slice
from sufl_jax.core.splits import encode_groups, encode_labels
from sufl_jax.core.validation import (
    AnyArray,
    check_positive,
    check_real,
    is_traced,
    is_tracing,
)
from sufl_jax.data.dataset import Dataset
from sufl_jax.data.duplicates import group_duplicates
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.extractors.layer import Layer
from sufl_jax.inputs.preparation import replace_inputs, resize_images
from sufl_jax.inputs.training_rows import KnownFeatures, TrainingRows, augment_samples, select_rows
from sufl_jax.pipeline.classification import fit_classifier
from sufl_jax.pipeline.options import (
    DATA_OPTIONS,
    Method,
    make_method,
    select_recipe,
)
from sufl_jax.pipeline.semi_supervised import (
    Supervised,
)
from sufl_jax.pipeline.transfer import check_metadata
from sufl_jax.recipes.model_selection import Selection, select_mirroring
from sufl_jax.registry import resolve_classifier, resolve_recipe
from sufl_jax.runtime import memory


def configure_unsupervised_method(data: Dataset, options: Mapping[str, Any]) -> Method:
    """Return `configure_method`'s result; raise ValueError for an option of the classifier."""
    method = configure_method(data, options)
    supervised = {"classifier", "sample_weight", *getattr(method.classifier, "options", ())}
    supervised |= {"copies", "augmentation"} if method.copies else set()
    if names := [n for n, v in options.items() if n.split(".")[0] in supervised and v is not None]:
        raise OptionError(f"{', '.join(names)} applies to a classifier, which requires labels")
    return method


def configure_method(data: Dataset, options: Mapping[str, Any]) -> Method:
    """Return the `Method` for `data`, configured by the `options` of `fit_model`."""
    recipe, windowing = select_recipe(options), data.recordings
    check_metadata(recipe, data)
    kind = options.get("kind") or data.kind or ("signal" if windowing else None)
    layout = SampleLayout(kind=kind, padded=bool(windowing and windowing.padded))
    excluded = (*DATA_OPTIONS, "recipe", *(["C"] if options.get("C") is None else []))
    remaining = {name: value for name, value in options.items() if name not in excluded}
    if "C" in remaining:
        check_positive(remaining["C"], "C")
    return make_method(recipe, shape=np.shape(data.x_train), layout=layout, **remaining)


def prepare_rows(
    method: Method, data: Dataset, options: Mapping[str, Any]
) -> tuple[Dataset, TrainingRows, np.ndarray]:
    """Return `data` updated by `options`, its `TrainingRows`, and the class labels.

    Labels, weights and sizes are checked here, so that errors are raised before the fit.
    """
    sample_weight, groups = options.get("sample_weight"), options.get("groups")
    if options.get("unlabeled") is not None:
        data = data._replace(x_unlabeled=options["unlabeled"])
    if groups is not None:
        data = data._replace(train_groups=np.asarray(groups))
    elif sample_weight is None:
        data = data.in_stretches()  # so that validation rows cover every class
    samples: Any = check_real(data.x_train, "the samples")
    classifier = method.classifier
    class_count = get_default(classifier, "num_classes")
    classes, targets = encode_labels(data.y_train, len(samples), class_count)
    class_weight = get_default(classifier, "class_weight")
    class_weight = None if class_weight == "auto" else class_weight
    compute_weights(classes, targets, class_weight, sample_weight)
    row_count = len(samples) * (1 + (method.copies.number if method.copies else 0))
    resolve_classifier(classifier).check_size(row_count, classifier)
    if is_tracing():
        groups = encode_groups(data.train_groups, len(samples))
    else:
        groups = group_duplicates(samples, data.train_groups)
    rows = TrainingRows(samples, targets, groups, sample_weight)
    return data._replace(x_train=samples), rows, classes


def learn_extractor(
    key: Array, method: Method, data: Dataset, progress: Progress = ignore_progress
) -> tuple[Extractor, Method]:
    """Return the extractor fitted to all samples of `data`, and `method` adapted to it."""
    samples: Any = data.x_train
    if data.x_unlabeled is not None and len(data.x_unlabeled):
        unlabeled = check_real(data.x_unlabeled, "the unlabeled samples")
        check_same_shape(samples, unlabeled, "unlabeled")
        if is_traced((samples, unlabeled)):
            samples = jax.numpy.concatenate([samples, unlabeled])
        else:
            samples = memory.concatenate_rows([np.asarray(samples), np.asarray(unlabeled)])
    with set_context(PROGRESS, progress):
        extractor = broadcast_tree(method.extractor(key, samples))
    return extractor, method.apply_recipe_defaults(extractor)


def select_features(
    extractor: Extractor, rows: TrainingRows, progress: Progress = ignore_progress
) -> Selection:
    """Add raw columns to a tabular `extractor`, and select its hyperparameters on `rows`."""
    if isinstance(extractor, Layer) and not extractor.patch_size:
        extractor = replace(extractor, with_columns=True)  # codes alone lose linear information
    return select_hyperparameters(extractor, rows, progress)


def select_hyperparameters(
    extractor: Extractor, rows: TrainingRows, progress: Progress
) -> Selection:
    """Select the branches, flip averaging or spectra of `extractor` by cross-validation on `rows`.

    The filters are not refitted.
    """
    advice = extractor.advice
    if not (advice.may_choose or advice.may_mirror):
        return Selection(extractor)
    if is_tracing():
        remedy = "mirror=True or False"
        if advice.may_choose:
            remedy = "spectral=, or a recipe other than auto"
        raise ValueError(f"cross-validation cannot run under jit or vmap; pass {remedy}")
    if extractor.inputs.pictures:  # a transferred extractor resizes its input
        images = np.asarray(add_channel_axis(rows.samples, (1, 1)))
        rows = rows._replace(samples=resize_images(extractor.inputs, images))
    # The ranks are those of the labels as text, which fixes the order of tied classes.
    targets = np.unique(np.asarray(rows.targets).astype(str), return_inverse=True)[1]
    select = resolve_recipe(advice.recipe or "auto").select if advice.may_choose else None
    return (select or select_mirroring)(extractor, rows._replace(targets=targets), progress)


def extract_training_features(
    key: Array,
    method: Method,
    extractor: Extractor,
    rows: TrainingRows,
    progress: Progress = ignore_progress,
    *,
    allow_shards: bool = True,
    known: KnownFeatures | None = None,
) -> tuple[Shaped[AnyArray, "m F"], TrainingRows]:
    """Return the features of `rows` and their augmented copies, and those rows without samples."""
    rows = augment_samples(key, rows, method.copies, extractor.patch_size)
    spec = resolve_classifier(method.classifier)
    is_sharded = allow_shards and spec.accepts_shards
    dtype = extractor.advice.dtype if spec.calibrates else None
    samples = rows.samples[get_local_slice(len(rows.samples))] if is_sharded else rows.samples
    extract = partial(extract_in_batches, extractor, dtype=dtype, progress=progress)
    if known is None or method.copies:
        return extract(samples, on_host=not spec.calibrates), rows._replace(samples=None)
    shape = len(samples), known.features.shape[1]
    features = memory.allocate_array(shape, np.dtype(dtype or known.features.dtype))
    features[known.indices] = known.features
    if len(missing := np.setdiff1d(np.arange(len(samples)), known.indices)):
        features[missing] = extract(memory.take_rows(np.asarray(samples), missing), any_scale=True)
    return features, rows._replace(samples=None)


def fit_supervised(
    key: Array,
    method: Method,
    selection: Selection,
    rows: TrainingRows,
    classes: np.ndarray,
    progress: Progress,
    needs_refit: bool,
) -> Supervised:
    """Extract the features of `rows` and fit the classifier; `needs_refit` prevents sharding."""
    extractor, known = selection
    features, augmented = extract_training_features(
        key, method, extractor, rows, progress, allow_shards=not needs_refit, known=known
    )
    fit = partial(fit_classifier, method.classifier, extractor, class_weight=method.class_weight)

    def refit(mask: np.ndarray) -> FittedClassifier:
        mask = np.resize(mask, len(features))  # augmented copies follow their samples
        return fit(select_rows(features, mask), augmented.select(mask), classes)

    fitted = fit(features, augmented, classes, progress=progress)
    is_complete = len(features) == len(augmented.targets)
    return Supervised(extractor, features if is_complete else None, rows, fitted, refit)


def attach_reader_metadata(extractor: Extractor, data: Dataset) -> Extractor:
    """Return `extractor` with the preprocessing metadata that the reader stored in `data`."""
    inputs = extractor.inputs
    return replace_inputs(
        extractor,
        columns=data.columns or inputs.columns,
        pictures=(inputs.pictures or data.pictures) if inputs.kind == "image" else None,
        recordings=data.recordings or inputs.recordings,
        ignored_columns=data.ignored_columns or inputs.ignored_columns,
    )


def check_same_shape(samples: AnyArray, other_samples: AnyArray, name: str) -> None:
    """Raise ValueError unless `other_samples` has the sample shape of `samples`."""
    if np.shape(other_samples)[1:] != np.shape(samples)[1:]:
        raise ValueError(
            f"the {name} samples have shape {np.shape(other_samples)[1:]}, "
            f"but the training samples have shape {np.shape(samples)[1:]}"
        )
