"""Built-in scores. Those of labels return one value per test sample, whose mean is the score."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike

from sufl_jax.core.binding import get_parameters
from sufl_jax.objectives.statistics import dispersal, lifetime_sparsity, population_sparsity

Score = Callable[..., ArrayLike]
"""``score(codes)``, ``score(true, predicted)``, or ``score(x_train, y_train, x, y)``."""

Labels = Shaped[np.ndarray, " n"]
Features = Float[np.ndarray, "n F"]


def score_accuracy(true: Labels, predicted: Labels) -> np.ndarray:
    return true == predicted


def score_balanced_accuracy(true: Labels, predicted: Labels) -> np.ndarray:
    """Return the mean recall of `predicted` against `true`, plus per-sample influence values."""
    _, classes, sizes = np.unique(true, return_inverse=True, return_counts=True)
    recalls = np.bincount(classes, is_correct := true == predicted) / sizes
    return recalls.mean() + (is_correct - recalls[classes]) * (sizes.mean() / sizes)[classes]


def score_nearest_neighbors(
    train: Features, train_labels: Labels, test: Features, true: Labels
) -> np.ndarray:
    """Return per-sample correctness on `test` of 5-NN on standardized, L2-normalized `train`."""
    from sklearn.neighbors import KNeighborsClassifier

    classifier = KNeighborsClassifier(min(5, len(train)), weights="distance")
    classifier.fit(_normalize_rows(train, train), train_labels)
    return classifier.predict(_normalize_rows(test, train)) == true


def score_clustering(
    train: Features, train_labels: Labels, test: Features, true: Labels
) -> np.ndarray:
    """Return per-sample correctness of k-means on `test`, with clusters matched to `true`."""
    from scipy.optimize import linear_sum_assignment
    from sklearn.cluster import KMeans
    from sklearn.metrics import confusion_matrix

    names, classes = np.unique(true, return_inverse=True)
    clusters = KMeans(len(names), n_init=5, random_state=0).fit_predict(_normalize_rows(test, test))
    _, matched = linear_sum_assignment(confusion_matrix(clusters, classes), maximize=True)
    return matched[clusters] == classes


def _normalize_rows(rows: Features, reference: Features) -> Features:
    from sklearn.preprocessing import StandardScaler, normalize

    return normalize(
        StandardScaler().fit(reference).transform(np.asarray(rows, np.float32)), copy=False
    )


SCORES: dict[str, Score] = {
    "accuracy": score_accuracy,
    "balanced-accuracy": score_balanced_accuracy,
    "nearest-neighbours": score_nearest_neighbors,
    "clustering": score_clustering,
    "population-sparsity": population_sparsity,
    "lifetime-sparsity": lifetime_sparsity,
    "dispersal": dispersal,
}


def count_arguments(score: Score) -> int:
    """Return the number of positional arguments that `score` requires."""
    parameters = get_parameters(score).values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
