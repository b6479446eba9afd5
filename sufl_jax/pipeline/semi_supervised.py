"""Improve a linear classifier with unlabeled samples, as `auto` does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sufl_jax.classifiers import linear
from sufl_jax.classifiers.calibration import ValidationScores
from sufl_jax.classifiers.neighbor_graph import NeighborGraph, fit_neighbor_graph
from sufl_jax.classifiers.prediction import decision_function
from sufl_jax.classifiers.predictors import FittedClassifier
from sufl_jax.classifiers.propagation import Regression, propagate_labels, select_mixture
from sufl_jax.core.binding import bind, get_default
from sufl_jax.core.products import auto_matmul
from sufl_jax.core.progress import Progress
from sufl_jax.core.random import draw_permutation, split_key
from sufl_jax.core.sharding import all_gather, broadcast_tree
from sufl_jax.core.splits import assign_folds, sample_stratified
from sufl_jax.core.validation import AnyArray, check_sample_weight, is_tracing
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.embedding import Embedding
from sufl_jax.extractors.embedding_fit import extract_views, solve_invariant_axes
from sufl_jax.extractors.reduced_views import MAX_SAMPLE_COUNT, ReducedViews
from sufl_jax.inputs.training_rows import TrainingRows
from sufl_jax.pipeline.options import Method
from sufl_jax.pipeline.transfer import RECIPE_NAME
from sufl_jax.preprocessing.scaling import InputScaling
from sufl_jax.recipes.branch_selection import select_branches_without_labels
from sufl_jax.recipes.model_selection import MIN_ROW_COUNT
from sufl_jax.registry import resolve_classifier
from sufl_jax.runtime import memory
from sufl_jax.runtime.resource_limits import get_memory_budget

MIN_UNLABELED_COUNT, MIN_UNLABELED_FRACTION = 50, 0.25  # fewer give too small a gain for the time
GRAPH_WIDTH, GRAPH_REGULARIZATION, GRAPH_POWER = 512, 0.05, 3.0
REGULARIZATION = 0.03  # of the regression, relative to the mean variance
NODE_BYTES, SCORE_BYTES = 24_000, 24  # per node, and per node and class
FOLD_COUNT, VALIDATION_ROW_COUNT = 8, 500  # folds run until this many rows are scored


class Supervised(NamedTuple):
    """A `classifier` of `features`, which start with those of `rows`, or are None if sharded.

    `refit(mask)` fits the classifier to a subset of `rows`.
    """

    extractor: Extractor
    features: Any
    rows: TrainingRows
    classifier: Any
    refit: Callable[[Bool[np.ndarray, " n"]], FittedClassifier]


class SampleGraph(NamedTuple):
    """The `graph` whose node i is sample `indices[i]`; `regress` fits the output of `reducer`."""

    graph: NeighborGraph
    indices: Int[np.ndarray, " n"]
    reducer: Embedding
    regress: Regression


def uses_unlabeled(
    method: Method, extractor: Extractor, rows: TrainingRows, unlabeled: Any
) -> bool:
    """Return whether the classifier of `method` learns from `unlabeled`, which may be None."""
    min_count = max(MIN_UNLABELED_COUNT, MIN_UNLABELED_FRACTION * len(rows.samples))
    if unlabeled is None or len(unlabeled) < min_count or is_tracing():
        return False
    is_auto = extractor.advice.recipe == "auto" or method.name in ("auto", RECIPE_NAME)
    return is_auto and bool(resolve_classifier(method.classifier).is_linear)


def select_for_few_labels(extractor: Extractor, rows: TrainingRows, unlabeled: Any) -> Extractor:
    """Return `extractor`; if `rows` are too few to select its branches, select without labels."""
    if len(rows.samples) >= MIN_ROW_COUNT:
        return extractor
    return select_branches_without_labels(extractor, np.asarray(unlabeled))


def get_max_node_count(class_count: int = 0) -> int:
    """Return the number of nodes whose graph and scores fit into a third of the memory budget."""
    max_count = get_memory_budget() // 3 // (NODE_BYTES + SCORE_BYTES * class_count)
    return min(MAX_SAMPLE_COUNT, int(all_gather(max_count).min()))


def build_sample_graph(
    key: Array, extractor: Extractor, samples: AnyArray, progress: Progress, scaling: Any = None
) -> SampleGraph:
    """Return the graph of at most `get_max_node_count()` of `samples`, without any label."""
    view_key, graph_key = split_key(key)
    reduced, indices = extract_views(
        view_key, extractor, samples, progress, scaling=scaling, max_count=get_max_node_count()
    )
    views = reduced.project_rows(
        solve_invariant_axes(reduced, GRAPH_WIDTH, GRAPH_REGULARIZATION, GRAPH_POWER)
    )
    graph = fit_neighbor_graph(graph_key, np.asarray(views), progress)
    return SampleGraph(graph, np.asarray(indices), reduced.reducer, _make_regression(reduced))


def fit_semi_supervised(
    key: Array, method: Method, supervised: Supervised, unlabeled: Any, progress: Progress
) -> FittedClassifier:
    """Return the `supervised` classifier, mixed with one that is fitted to propagated labels."""
    (order_key, graph_key), rows = split_key(key), supervised.rows
    max_count = get_max_node_count(len(supervised.classifier.classes))
    labeled = np.flatnonzero(check_sample_weight(rows.sample_weight, len(rows.samples)))
    labeled = labeled[sample_stratified(np.asarray(rows.targets)[labeled], max_count // 4)]
    order = np.asarray(draw_permutation(order_key, count=len(unlabeled)))
    subsets = (rows.samples, labeled), (unlabeled, order[: max(0, max_count - len(labeled))])
    masks = [np.isin(np.arange(len(samples)), indices) for samples, indices in subsets]
    arrays = [np.asarray(rows.samples), np.asarray(unlabeled)]
    samples = memory.concatenate_rows(arrays, np.concatenate(masks))
    fitted, labeled = supervised.classifier, np.sort(labeled)
    scaling = bind(_scale_features, adjustment=fitted.adjustment, scaling=fitted.scaling)
    graph = build_sample_graph(graph_key, supervised.extractor, samples, progress, scaling)
    nodes = np.argsort(graph.indices)[: len(labeled)]
    return broadcast_tree(mix_classifiers(method, supervised, graph, labeled, nodes, progress))


def mix_classifiers(
    method: Method,
    supervised: Supervised,
    graph: SampleGraph,
    labeled: Int[np.ndarray, " m"],
    nodes: Int[np.ndarray, " m"],
    progress: Progress,
) -> FittedClassifier:
    """Mix `supervised` with label propagation from its rows `labeled`, the `nodes` of `graph`.

    Cross-validation on those rows selects the mixture and calibrates it.
    """
    _, features, rows, classifier, refit = supervised
    targets, eye = np.asarray(rows.targets), np.eye(len(classifier.classes), dtype=np.float32)
    class_weight = get_default(method.classifier, "class_weight")
    labels, weights = np.array(classifier.classes)[targets], rows.sample_weight
    problem = linear.build_problem(  # for its class weights; the rows are placeholders
        eye[targets, :1], labels, False, 0.0, None, class_weight, weights, None, None
    )

    def fit_propagated(mask: Bool[np.ndarray, " m"]) -> Any:
        used = labeled[mask]
        one_hot, weights = eye[targets[used]], np.asarray(problem.sample_weights)[used]
        coefs = propagate_labels(graph.graph, nodes[mask], one_hot, weights, graph.regress)
        matrix, offset = (
            np.asarray(a) @ coefs for a in (graph.reducer.matrix, graph.reducer.offset)
        )
        return replace(classifier, weights=matrix.T, bias=-offset)

    def score_rows(pair: tuple[Any, Any], indices: np.ndarray) -> Float[np.ndarray, "2 v c"]:
        return np.stack(
            [decision_function(each, memory.take_stored_rows(features, indices)) for each in pair]
        )

    groups = None if rows.groups is None else rows.groups[labeled]
    fold, scored, blocks = assign_folds(targets[labeled], FOLD_COUNT, 0, groups), labeled[:0], []
    for index in range(FOLD_COUNT):
        progress("propagating labels", index, FOLD_COUNT)
        # The only samples of a class are never held out.
        is_validation = (fold == index) & np.isin(targets[labeled], targets[labeled[fold != index]])
        if is_validation.any() and len(scored) < VALIDATION_ROW_COUNT:
            is_training = ~np.isin(np.arange(len(targets)), labeled[is_validation])
            pair = refit(is_training), fit_propagated(~is_validation)
            blocks.append(score_rows(pair, labeled[is_validation]))
            scored = np.append(scored, labeled[is_validation])
    progress("propagating labels", FOLD_COUNT, FOLD_COUNT)
    pair = classifier, fit_propagated(np.ones(len(labeled), bool))
    scores = np.concatenate(blocks or [score_rows(pair, labeled)], axis=1)
    factors = 1 / (np.sqrt(scores.var(axis=2).mean(axis=1)) + 1e-30)
    scores = factors[:, None, None] * scores[:, : len(scored)]
    mixture = select_mixture(scores, targets[scored], np.asarray(problem.weights)[scored])
    coefs = {
        name: jax.device_put(np.tensordot(mixture * factors, [getattr(c, name) for c in pair], 1))
        for name in ("weights", "bias")
    }
    validation = ValidationScores(scored, np.tensordot(mixture, scores, 1))
    return linear.calibrate_classifier(
        replace(classifier, **coefs, log_prior=None), problem, validation
    )


def _scale_features(features: Array, *, adjustment: InputScaling, scaling: Any) -> Array:
    return scaling(features if adjustment.is_identity else adjustment(features))


def _make_regression(reduced: ReducedViews) -> Regression:
    """Return the ridge regression on the unaugmented rows of `reduced`."""
    gram = np.asarray(sum(auto_matmul(b[0].T, b[0]) for b in reduced.iterate_blocks()))
    ridge = REGULARIZATION * np.trace(gram) / len(gram) + 1e-12
    inverse = np.float32(np.linalg.inv(gram + ridge * np.eye(len(gram))))
    boundaries = np.cumsum([block.shape[1] for block in reduced.blocks])[:-1]

    def regress(targets: Float[np.ndarray, "n c"]) -> tuple[np.ndarray, np.ndarray]:
        pairs = zip(reduced.iterate_blocks(), np.split(targets, boundaries), strict=True)
        coefs = np.matmul(inverse, sum(auto_matmul(block[0].T, values) for block, values in pairs))
        return coefs, np.concatenate([auto_matmul(b[0], coefs) for b in reduced.iterate_blocks()])

    return regress
