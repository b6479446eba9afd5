"""Label encoding, and stratified group-wise validation splits."""

import jax
import numpy as np
from jaxtyping import Bool, Int, Shaped
from numpy.typing import ArrayLike

from sufl_jax.core import validation
from sufl_jax.core.validation import AnyArray

Labels = Shaped[np.ndarray, " n"]
Groups = Int[np.ndarray, " n"] | None  # group indices; a split never divides a group


def rank_within_class(labels: Labels, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rank in its class of `labels`, shuffled by `seed`, and the class size."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), classes))
    rank: Int[np.ndarray, " n"] = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[classes[order]]
    return rank, sizes[classes]


def make_validation_mask(
    labels: Labels, seed: int, groups: Groups = None, *, max_count: float = np.inf
) -> Bool[np.ndarray, " n"]:
    """Return a mask of 20% of the rows or `groups` per class in `labels`, shuffled by `seed`.

    The fraction is reduced to select about `max_count` rows at most. A class with at most two rows
    or with one group is assigned entirely to the training set.

    >>> int(make_validation_mask(np.repeat(["a", "b", "c"], [10, 5, 2]), seed=0).sum())
    3
    """
    strata, groups = _compute_strata(labels, groups)
    rank, size = (values[groups] for values in rank_within_class(strata, seed))
    row_count = np.bincount(strata[groups])[strata[groups]]
    min_count = (size > 1) & (row_count > 2)
    validation_count = np.maximum(np.round(size / max(5, len(labels) / max_count)), min_count)
    mask = rank < validation_count
    is_absent_from_training = ~np.isin(labels, labels[~mask])
    return mask & ~np.isin(groups, groups[is_absent_from_training])


def assign_folds(
    labels: Labels, count: int, seed: int, groups: Groups = None
) -> Int[np.ndarray, " n"]:
    """Assign the rows or `groups` of each class in `labels` round-robin to `count` folds.

    >>> np.bincount(assign_folds(np.repeat(["a", "b"], [7, 5]), 3, seed=0)).tolist()
    [4, 4, 4]
    """
    strata, groups = _compute_strata(labels, groups)
    order = np.lexsort((rank_within_class(strata, seed)[0], strata))
    return (np.argsort(order) % count)[groups]


def _compute_strata(labels: Labels, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Return the rarest class in `labels` for each of `groups`, and each row's group index."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if groups is None:
        return classes, np.arange(len(labels))
    order = np.lexsort((classes, sizes[classes]))
    names, first = np.unique(groups[order], return_index=True)
    return classes[order][first], np.searchsorted(names, groups)


def sample_stratified(labels: Labels, max_count: int, min_count: int = 1) -> Int[np.ndarray, " m"]:
    """Return up to `max_count` class-balanced indices into `labels`.

    A class contributes up to `min_count` rows before the next class is sampled.
    """
    classes = np.unique(labels, return_inverse=True)[1]
    class_order = np.random.default_rng(0).permutation(classes.max() + 1)[classes]
    rank = np.maximum(rank_within_class(labels, 0)[0], min_count - 1)
    return np.sort(np.lexsort((class_order, rank))[:max_count])


def is_class_in_other_groups(
    targets: Int[np.ndarray, " n"], groups: Groups
) -> Bool[np.ndarray, " n"]:
    """Return for each row whether its class in `targets` occurs in more than one of `groups`."""
    indices = np.arange(len(targets)) if groups is None else groups
    pairs = np.unique(indices.astype(np.int64) * (targets.max() + 1) + targets)
    return np.bincount(pairs % (targets.max() + 1))[targets] > 1


def encode_groups(groups: ArrayLike | None, num_rows: int) -> Groups:
    """Convert the `num_rows` names in `groups` to consecutive indices; return None for None."""
    if groups is None:
        return None
    names = validation.check_labels(groups, num_rows, "groups").astype(str)
    return np.unique(names, return_inverse=True)[1]


def encode_labels(
    labels: ArrayLike, num_rows: int, num_classes: int | None = None
) -> tuple[np.ndarray, Int[AnyArray, " n"]]:
    """Return the sorted classes of the `num_rows` values in `labels`, and their class indices.

    Traced `labels` must be class indices below `num_classes`.
    """
    if isinstance(labels, jax.core.Tracer) and labels.shape == (num_rows,):
        if num_classes is None:
            raise ValueError("traced labels require num_classes; pass it, or use concrete labels")
        class_count = validation.check_integer(num_classes, "num_classes", 2)
        return np.arange(class_count), labels.astype(np.int32)
    try:
        classes, targets = np.unique(validation.check_labels(labels, num_rows), return_inverse=True)
    except TypeError as error:
        raise ValueError(
            "labels must have one type, but contain both strings and numbers"
        ) from error
    if len(classes) < 2:
        raise ValueError(f"the labels contain only one class, {classes[0]}; expected at least 2")
    if _is_continuous_target(classes, np.bincount(targets)):
        raise ValueError(
            f"the labels are detected as continuous targets: {len(classes):,} distinct numbers in "
            f"{num_rows:,} samples. For regression, combine a transformer from sufl_jax.sklearn, "
            "such as PatchFeatures, with a scikit-learn regressor. For classification, convert "
            f"the labels to non-numeric strings, such as 'class {classes[0]}'"
        )
    return classes, targets.astype(np.int32)


def _is_continuous_target(classes: np.ndarray, sizes: Int[np.ndarray, " c"]) -> bool:
    """Return whether the unique labels `classes` with counts `sizes` are a continuous target."""
    try:
        values = np.char.replace(classes.astype(str), ",", ".").astype(float)
    except ValueError:
        return False
    count, singleton_fraction = len(values), np.mean(sizes == 1)
    if np.any(values != values.round()):
        return bool((count > 20 and sizes.min() <= 2) or (count > 7 and singleton_fraction > 0.5))
    # Integers are usually class indices, which are nearly consecutive.
    return bool(count > 50 and singleton_fraction > 1 / 3 and np.ptp(values) > 1.2 * count)
