"""The pipeline: learn features without labels, extract them, and fit the classifier.

`fit_model`, `fit_extractor`, `evaluate`, `ablate`, the CLI and the estimators call this module.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Shaped
from numpy.typing import ArrayLike

from sufl_jax.classifiers.predictors import Classifier
from sufl_jax.classifiers.weights import ClassWeight
from sufl_jax.core.binding import UNSET, drop_unset, forwards_options
from sufl_jax.core.patches import Size
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.splits import encode_groups
from sufl_jax.core.validation import (
    AnyArray,
    check_sample_weight,
    is_tracing,
)
from sufl_jax.data.dataset import Dataset
from sufl_jax.data.duplicates import group_duplicates
from sufl_jax.data.samples import Paths
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.layer import get_layers
from sufl_jax.extractors.pooling import Pool
from sufl_jax.inputs.preparation import build_dataset
from sufl_jax.inputs.training_rows import TrainingRows
from sufl_jax.learners.result import Encoder, Learner
from sufl_jax.objectives.sparse_filtering_loss import Objective
from sufl_jax.optimize.callbacks import Callback
from sufl_jax.pipeline.classification import fit_novelty
from sufl_jax.pipeline.model import Model
from sufl_jax.pipeline.options import (
    get_declared_kind,
    requires_high_resolution,
)
from sufl_jax.pipeline.semi_supervised import (
    fit_semi_supervised,
    select_for_few_labels,
    uses_unlabeled,
)
from sufl_jax.pipeline.stages import (
    attach_reader_metadata,
    configure_method,
    configure_unsupervised_method,
    fit_supervised,
    learn_extractor,
    prepare_rows,
    select_features,
    select_hyperparameters,
)
from sufl_jax.pipeline.transfer import RecipeArgument, get_target_format

Samples = Shaped[AnyArray, "n ..."] | Paths


@forwards_options
def fit_extractor(
    key: Array,
    samples: Samples,
    *,
    recipe: RecipeArgument = "paper",
    labels: ArrayLike | None = None,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Extractor:
    """Return the extractor that `recipe` fits to `samples`, which are as in `fit_model`.

    Args:
        recipe: A name, or a function `recipe(key, samples)`. `"paper"` is `fit_layer`.
        labels: `labels[i]` labels `samples[i]`; later samples are unlabeled. They only select
            `mirror`, unless it is given, and the hyperparameters of `auto`; no filter uses them.
        callback: As in `fit_model`.
        options: The recipe's options, and `embedding`, `kind` and `keep` as in `fit_model`.
    """
    options |= {"recipe": recipe, "callback": callback}
    data, source_indices = convert_arguments(samples, None, options)
    extractor = learn_extractor(key, configure_method(data, options), data, progress)[0]
    advice = extractor.advice
    if labels is not None and (advice.may_choose or advice.may_mirror):
        labels = np.asarray(labels)
        if source_indices is not None:
            labels = labels[source_indices[source_indices < len(labels)]]
        x, groups = data.x_train[: len(labels)], data.train_groups
        groups = None if groups is None else groups[: len(x)]
        groups = None if is_tracing() else group_duplicates(x, groups)
        extractor, _ = select_hyperparameters(extractor, TrainingRows(x, labels, groups), progress)
    return attach_reader_metadata(extractor, data)


@forwards_options
def fit_model(
    key: Array,
    samples: Samples,
    labels: ArrayLike | None,
    *,
    unlabeled: Samples | None = None,
    recipe: RecipeArgument | None = None,
    classifier: str | Classifier | None = None,
    C: float | None = None,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    keep: Sequence[str | int] = (),
    kind: str | None = None,
    num_filters: int = UNSET,
    patch_size: Size | None = UNSET,
    stride: Size = UNSET,
    num_patches: int | None = UNSET,
    learner: str | Learner = UNSET,
    objective: str | Objective = UNSET,
    weight_decay: float | None = UNSET,
    max_steps: int = UNSET,
    whiten: bool | None = UNSET,
    encoder: str | Encoder | None = UNSET,
    pooling: str | Pool | None = UNSET,
    grid: Size | None = UNSET,
    num_views: int | None = UNSET,
    mirror: bool | None = UNSET,
    embedding: bool | Mapping[str, Any] | None = UNSET,
    copies: int | None = UNSET,
    class_weight: ClassWeight = UNSET,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Model:
    """Return a `Model`: features learned from `samples` and `unlabeled`, then a classifier.

    Raises ValueError for invalid samples, labels or options, or if learning fails.

    Args:
        samples: An array `[n, ...]`, a DataFrame, or a list of paths or of series.
        labels: The class of each of the n `samples`. With None, all `samples` count as normal, and
            the model has no classifier: it gives only `novelty`.
        unlabeled: Further samples. Under `auto` or a fitted extractor, the classifier learns from
            them too, by label propagation.
        recipe: By default `auto`, or `paper` if any method option is given; see `fit_layer`.
            A fitted extractor or `Model` is reused with its filters unchanged (transfer learning).
        classifier: `"svm"`, `"ridge"`, `"kernel"`, or `classifier(features, labels) -> predictor`,
            which receives the labels as 0, 1, 2, ... For the default, see `make_method`.
        groups: A group, such as a patient, for each sample. No validation split divides a group,
            or a sample and its duplicates.
        sample_weight: The weight of each sample in the classifier's loss.
        keep: Columns to use although they are detected as a timestamp or an identifier.
        kind: `"image"`, `"signal"` or `"table"`; by default it is inferred from the shape.
        embedding: True, or a dict of options, to append `fit_embedding` to the recipe.
        callback: Called as `callback(step, metrics)` with the loss of each step of each layer,
            but not of the classifier; see `minimize`.
        options: Options of the classifier, or else of the recipe. Those from `num_filters` to
            `class_weight` are among them if they are set; see `fit_layer` and `make_method`.
    """
    options |= drop_unset(num_filters=num_filters, patch_size=patch_size, stride=stride)
    options |= drop_unset(num_patches=num_patches, learner=learner, objective=objective)
    options |= drop_unset(weight_decay=weight_decay, max_steps=max_steps, whiten=whiten)
    options |= drop_unset(encoder=encoder, pooling=pooling, grid=grid, num_views=num_views)
    options |= drop_unset(mirror=mirror, embedding=embedding, copies=copies)
    options |= drop_unset(class_weight=class_weight, callback=callback)
    options |= {"recipe": recipe, "classifier": classifier, "C": C, "keep": keep, "kind": kind}
    options |= {"unlabeled": unlabeled, "groups": groups}
    data, source_indices = convert_arguments(samples, labels, options)
    if labels is not None and source_indices is not None and sample_weight is not None:
        sample_weight = check_sample_weight(sample_weight, np.size(labels))[source_indices]
    return fit_dataset(key, data, progress, options | {"sample_weight": sample_weight})


def convert_arguments(
    samples: Samples, labels: ArrayLike | None, options: dict[str, Any]
) -> tuple[Dataset, np.ndarray | None]:
    """Call `build_dataset` on `samples` and `labels`, popping its arguments from `options`."""
    detailed, kind = requires_high_resolution(options), get_declared_kind(options)
    arguments: dict[str, Any] = {
        n: options.pop(n) for n in ("unlabeled", "groups", "keep") if n in options
    }
    arguments["target"] = get_target_format(options.get("recipe"))
    data, indices = build_dataset(samples, labels, kind=kind, detailed=detailed, **arguments)
    return data._replace(kind=None), indices


def fit_dataset(key: Array, data: Dataset, progress: Progress, options: Mapping[str, Any]) -> Model:
    """Run the pipeline on the training split of `data`, with `fit_model`'s `options`."""
    if data.y_train is None:
        return _fit_novelty_model(key, data, progress, options)
    method = configure_method(data, options)
    data, rows, classes = prepare_rows(method, data, options)
    extractor, method = learn_extractor(key, method, data, progress)
    if is_semi_supervised := uses_unlabeled(method, extractor, rows, data.x_unlabeled):
        extractor = select_for_few_labels(extractor, rows, data.x_unlabeled)
    selection = select_features(extractor, rows, progress)
    supervised = fit_supervised(key, method, selection, rows, classes, progress, is_semi_supervised)
    extractor, fitted = supervised.extractor, supervised.classifier
    if is_semi_supervised:
        fitted = fit_semi_supervised(key, method, supervised, data.x_unlabeled, progress)
    novelty = None
    if not is_tracing():
        novelty = fit_novelty(fitted, extractor, rows, supervised.features)
    extractor = attach_reader_metadata(extractor, data)
    return Model(extractor, fitted, extractor.inputs.columns, novelty, method.name)


def _fit_novelty_model(
    key: Array, data: Dataset, progress: Progress, options: Mapping[str, Any]
) -> Model:
    """Return a `Model` without a classifier, whose normal samples are `data.x_train`."""
    method, samples = configure_unsupervised_method(data, options), data.x_train
    normal = data._replace(y_train=np.zeros(len(samples), int)).in_stretches()
    groups = encode_groups(normal.train_groups, len(normal.x_train))
    extractor, method = learn_extractor(key, method, data, progress)
    novelty = None
    if not is_tracing():
        rows = TrainingRows(
            normal.x_train, normal.y_train, group_duplicates(normal.x_train, groups)
        )
        novelty = fit_novelty(None, extractor, rows, None, progress)
        inputs = extractor.inputs
        if inputs.kind == "table" and get_layers(extractor) and np.any(inputs.low == inputs.high):
            message = "novelty ignores the constant columns; use the recipe raw to monitor them"
            warnings.warn(message, stacklevel=2)
    extractor = attach_reader_metadata(extractor, data)
    return Model(extractor, None, extractor.inputs.columns, novelty, method.name)
