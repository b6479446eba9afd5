"""Fit an `Embedding`: the projection of features that changes least between views of a sample."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from sufl_jax.core.binding import OptionError, bind, check_options, forwards_options, list_options
from sufl_jax.core.products import auto_matmul, matmul
from sufl_jax.core.progress import Progress, ignore_progress, resolve_progress
from sufl_jax.core.random import draw_permutation, split_key
from sufl_jax.core.sharding import broadcast_tree
from sufl_jax.core.spelling import format_suggestion
from sufl_jax.core.validation import AnyArray, check_integer, get_array_module, is_tracing
from sufl_jax.data.samples import Paths
from sufl_jax.extractors.base import Extractor, check_extractor
from sufl_jax.extractors.embedding import Embedding
from sufl_jax.extractors.label_free import select_mirroring_without_labels
from sufl_jax.extractors.patch_views import ViewsOption, resolve_views
from sufl_jax.extractors.reduced_views import (
    MAX_SAMPLE_COUNT,
    ReducedViews,
    Scaling,
    extract_reduced_views,
)
from sufl_jax.inputs.preparation import prepare_samples, read_model_input, replace_inputs
from sufl_jax.learners.filtering import learn_filters
from sufl_jax.objectives.sparse_filtering_loss import Objective
from sufl_jax.optimize.callbacks import accepts_callback
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.augmentation import augment_image
from sufl_jax.preprocessing.normalization import normalize_rows
from sufl_jax.preprocessing.scaling import InputScaling

REGULARIZATION, POWER, MIN_AREA = 0.015, 2.5, 0.55  # selected on a CIFAR-10 validation set
MAX_FLOATS_PER_VIEW = 2**31  # from this many features in all, the default is two views
MAX_TRAINING_FLOATS = 2**27  # of the views that an objective receives
TRAINING_STEPS, BATCH_SIZE, LEARNING_RATE = 500, 512, 1e-3


@accepts_callback
@forwards_options
def fit_embedding(
    key: Array,
    extractor: Extractor,
    samples: Shaped[AnyArray, "n ..."] | Paths,
    *,
    dimension: int = 512,
    num_views: int | None = None,
    views: ViewsOption = None,
    objective: str | Objective | None = None,
    progress: Progress = ignore_progress,
    **learner_options: Any,
) -> Embedding:
    """Return `extractor` followed by a linear projection that is invariant to augmentations.

    The result's features have length 1. At most 65,536 of `samples` are used. An unset `mirror`
    of `extractor` is resolved without labels. Raises ValueError for invalid samples or options.

    Args:
        dimension: The maximum number of features; at most 3,072, and a sixth of all views.
        num_views: The views per sample, the first of which is the sample itself. The default is 3,
            up to 6 below 1,000 samples, and 2 if the samples have over 2³¹ features in all.
        views: An augmentation or its name. By default, images are cropped to at least 55% of their
            area and color-jittered, signals are shifted and get noise, and tables swap values.
        objective: A loss `objective(matrix[K, D], features[V, N, D])` or its name, which is
            minimized from the closed-form solution. By default, that solution is the result.
        learner_options: Options of `learn_filters` for `objective`; by default 500 Adam steps.
    """
    check_extractor(extractor)
    check_integer(dimension, "dimension")
    if objective is None and learner_options:
        names = ", ".join(learner_options)
        hint = format_suggestion(learner_options, list_options(fit_embedding))
        raise OptionError(f"the closed-form embedding has no option {names}{hint}")
    check_options(learn_filters, learner_options, "the embedding")
    if views is None and extractor.inputs.kind == "image":
        views = bind(augment_image, min_area=MIN_AREA)
    progress, (view_key, learner_key) = resolve_progress(progress), split_key(key)
    samples = read_model_input(extractor.inputs, samples, ())
    reduced, _ = extract_views(view_key, extractor, samples, progress, views, num_views)
    count = dimension if objective is None else 2 * dimension
    axes = solve_invariant_axes(reduced, count, REGULARIZATION, POWER)
    if objective is not None:
        options = {"objective": objective, "progress": progress} | learner_options
        axes = _minimize_objective(learner_key, reduced, axes, dimension, options)
    return broadcast_tree(reduced.reducer.project_axes(axes))


def extract_views(
    key: Array,
    extractor: Extractor,
    samples: AnyArray,
    progress: Progress,
    views: ViewsOption = None,
    num_views: int | None = None,
    scaling: Scaling | None = None,
    max_count: int = MAX_SAMPLE_COUNT,
) -> tuple[ReducedViews, AnyArray]:
    """Return the reduced views of a shuffled subset of `samples`, and the subset's indices."""
    samples = prepare_samples(extractor.inputs, samples, extractor.patch_size)
    if len(samples) < 2:
        raise ValueError(f"an embedding requires at least 2 samples, got {len(samples)}")
    inputs = extractor.inputs
    unscaled = replace_inputs(extractor, adjustment=InputScaling(), pictures=None)
    unscaled = select_mirroring_without_labels(unscaled, samples)
    sample = jax.ShapeDtypeStruct(samples.shape[1:], np.float32)
    feature_count = jax.eval_shape(lambda values: unscaled(values), sample).size
    if num_views is None:
        is_large = min(len(samples), max_count) * feature_count > MAX_FLOATS_PER_VIEW
        num_views = 2 if is_large else min(6, max(3, math.ceil(3000 / len(samples))))
    resolved = resolve_views(views, num_views, None, samples)
    assert resolved is not None
    order_key, view_key = split_key(key)
    indices = draw_permutation(order_key, count=len(samples))
    indices = get_array_module(indices).asarray(indices)[:max_count]
    reduced = extract_reduced_views(
        view_key, unscaled, feature_count, samples, indices, resolved, progress, scaling
    )
    reducer = replace_inputs(
        reduced.reducer, adjustment=inputs.adjustment, pictures=inputs.pictures
    )
    return reduced._replace(reducer=reducer), indices


def solve_invariant_axes(
    reduced: ReducedViews, count: int, regularization: float, power: float
) -> Float[AnyArray, "d k"]:
    """Return the leading `count` solutions v of `B v = λ (T + r I) v`, each scaled by `λ**power`.

    T is the covariance of all views, and B the covariance between different views of a sample.
    r is `regularization` times the mean variance.
    """
    total: Any = 0
    of_sums, view_count = total, len(reduced.blocks[0])
    for block in reduced.iterate_blocks():
        rows, sums = block.reshape(-1, block.shape[2]), block.sum(axis=0)
        total, of_sums = total + auto_matmul(rows.T, rows), of_sums + auto_matmul(sums.T, sums)
    row_count = view_count * sum(block.shape[1] for block in reduced.blocks)
    between = (of_sums - total) / (view_count - 1)
    axes = _solve_eigenproblem(between / row_count, total / row_count, regularization, power)
    return get_array_module(axes).asarray(axes)[:, :count]


@jax.jit
def _solve_eigenproblem(
    between: Array, total: Array, regularization: float, power: float
) -> Float[Array, "d d"]:
    eye = jnp.eye(len(total), dtype=total.dtype)
    factor = jnp.linalg.cholesky(total + (regularization * jnp.diag(total).mean() + 1e-12) * eye)
    whitening = jax.scipy.linalg.solve_triangular(factor, eye, lower=True)
    values, axes = jnp.linalg.eigh(matmul(matmul(whitening, between), whitening.T))
    return matmul(whitening.T, axes * jnp.maximum(values, 1e-3)[None] ** power)[:, ::-1]


def _minimize_objective(
    key: Array,
    reduced: ReducedViews,
    axes: Float[AnyArray, "d k"],
    dimension: int,
    options: dict[str, Any],
) -> Float[AnyArray, "d dimension"]:
    """Return the combinations of `axes` that minimize `options["objective"]`."""
    import optax  # imported lazily: it takes 0.3 s

    view_count, block_size = reduced.blocks[0].shape[:2]
    width, dimension = axes.shape[1], min(dimension, axes.shape[1])
    block_count = max(1, MAX_TRAINING_FLOATS // (view_count * block_size * width))
    rows = reduced._replace(blocks=reduced.blocks[:block_count]).project_rows(axes)
    defaults: dict[str, Any] = {"init": np.eye(dimension, width, dtype=np.float32)}
    if "optimizer" not in options:
        defaults |= {"optimizer": optax.adam(LEARNING_RATE), "max_steps": TRAINING_STEPS}
        defaults |= {"batch_size": min(BATCH_SIZE, rows.shape[1])}
    result = learn_filters(key, width**0.5 * normalize_rows(rows), dimension, **defaults | options)
    if not is_tracing() and result.status == Status.NOT_FINITE:
        raise ValueError(f"learning failed with status '{result.status}'; check objective")
    return auto_matmul(axes, result.filters.T)
