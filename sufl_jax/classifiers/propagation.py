"""Label propagation on a `NeighborGraph`, distilled into a linear classifier."""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from sufl_jax.classifiers.calibration import ValidationScores, compute_softmax, fit_softmax
from sufl_jax.classifiers.neighbor_graph import NeighborGraph

# Selected on validation images of CIFAR-10, Fashion-MNIST, small NORB and digits.
DIFFUSION_STEPS, LABEL_MASS = 30, 5.0
INVERSE_TEMPERATURE, PROPAGATED_INVERSE_TEMPERATURE = 4.0, 2.0
LABELS_PER_ROUND, MAX_ROUNDS = 12, 3
MIXTURES = np.linspace([1, 0], [0, 1], 11)
MIXTURE_PRIOR = np.array([0.3, 0.1, 0.1, 0.2, 0.5, 1, 1, 1, 1, 1, 1])

Scores = Float[np.ndarray, "n c"]
Regression = Callable[[Scores], tuple[Float[np.ndarray, "d c"], Scores]]


def propagate_labels(
    graph: NeighborGraph,
    nodes: Int[np.ndarray, " m"],
    one_hot: Float[np.ndarray, "m c"],
    weights: Float[np.ndarray, " m"],
    regress: Regression,
) -> Float[np.ndarray, "d c"]:
    """Return linear coefficients fitted to soft labels of all nodes of `graph`.

    `one_hot` labels the `nodes`, and `regress(targets)` returns coefficients and fitted values.
    Each round smooths the soft labels over the graph and refits them. Fewer labels per class get
    more rounds and more smoothing. No step constrains the class sizes.
    """
    rounds = min(MAX_ROUNDS, math.ceil(LABELS_PER_ROUND * one_hot.shape[1] / len(nodes)))
    scores = initial = _compute_initial_scores(graph, nodes, one_hot, weights)
    log_prior = np.where(one_hot.any(axis=0), 0, -np.inf).astype(np.float32)
    for _ in range(rounds):
        targets = compute_softmax(INVERSE_TEMPERATURE * (2 * scores + initial) / 3 + log_prior)
        targets[nodes] = LABEL_MASS * one_hot
        for _ in range(2 * rounds - 1):
            targets = graph.transitions @ targets
        targets = compute_softmax(
            PROPAGATED_INVERSE_TEMPERATURE * _standardize(targets) + log_prior
        )
        targets[nodes] = one_hot
        coefs, fitted = regress(targets - targets.mean(axis=0))
        scores = _standardize(fitted)
    return coefs


def _compute_initial_scores(
    graph: NeighborGraph, nodes: np.ndarray, one_hot: np.ndarray, weights: np.ndarray
) -> Scores:
    """Return the sum of ridge regression, and of the diffusion of Poisson learning."""
    weights = weights / (one_hot @ (weights @ one_hot))  # every class has the same total
    weights = np.float32(weights / weights.mean())[:, None]
    targets = weights * (one_hot - (weights * one_hot).mean(axis=0))
    rows = graph.rows[nodes] - (weights * graph.rows[nodes]).mean(axis=0)
    eye = np.eye(rows.shape[1], dtype=np.float32)
    ridge = graph.rows @ np.linalg.solve(rows.T @ (weights * rows) + eye, rows.T @ targets)
    sources, diffused = np.zeros_like(ridge), np.zeros_like(ridge)
    sources[nodes] = targets
    for _ in range(DIFFUSION_STEPS):
        sources = graph.transitions @ sources
        diffused += sources
    diffused = _standardize(diffused)
    diffused = np.sign(diffused) * abs(diffused) ** 0.5  # flattens the peaks at the labeled nodes
    return _standardize(_standardize(ridge) + _standardize(diffused))


def select_mixture(
    scores: Float[np.ndarray, "2 n c"], targets: Int[np.ndarray, " n"], weights: np.ndarray
) -> Float[np.ndarray, " 2"]:
    """Return the posterior mean of the convex weights of the validation `scores` of two models.

    The likelihood is that of a calibrated softmax for `targets`. The prior favors the second model.
    """
    indices, losses = np.arange(len(targets)), np.zeros(len(MIXTURES))
    for index, mixture in enumerate(MIXTURES if len(targets) else ()):
        mixed = np.tensordot(mixture, scores, 1)
        sharpness, _ = fit_softmax(ValidationScores(indices, mixed), targets, weights)
        probabilities = compute_softmax(sharpness * mixed)[indices, targets]
        losses[index] = -np.log(probabilities + 1e-6) @ weights / (weights.mean() + 1e-30)
    posterior = MIXTURE_PRIOR * np.exp(losses.min() - losses)
    return (posterior @ MIXTURES / posterior.sum()).astype(np.float32)


def _standardize(scores: Scores) -> Scores:
    centered = scores - scores.mean(axis=0)
    return centered / (centered.std() + 1e-30)
