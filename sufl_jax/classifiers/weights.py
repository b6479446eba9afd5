"""Sample weights and class weights for a classifier's loss."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from sufl_jax.core import validation
from sufl_jax.core.validation import AnyArray, check_sample_weight, get_array_module

ClassWeight = str | Mapping[object, float] | None


def compute_weights(
    classes: np.ndarray,
    targets: Int[AnyArray, " n"],
    class_weight: ClassWeight,
    sample_weight: ArrayLike | None,
) -> tuple[Float[AnyArray, " n"], Float[AnyArray, " c"]]:
    """Return the validated `sample_weight` and the weight of each of `classes`.

    `class_weight="balanced"` equalizes the total weight per class in `targets`.
    """
    row_weights = check_sample_weight(sample_weight, len(targets))
    xp, sums = (
        get_array_module(row_weights, targets),
        sum_by_class(targets, row_weights, len(classes)),
    )
    class_weights = xp.ones(len(classes), np.float32)
    if isinstance(class_weight, Mapping):
        class_weights = xp.array(_lookup_class_weights(classes, class_weight), np.float32)
    elif class_weight == "balanced":
        class_weights = xp.where(sums > 0, sums.sum() / len(classes) / (sums + (sums == 0)), 1)
    elif class_weight is not None:
        raise ValueError(f"class_weight must be 'balanced' or a dict, got {class_weight!r}")
    if xp is np and np.count_nonzero(sums * class_weights) < 2:
        raise ValueError(
            "sample_weight and class_weight must be nonzero in at least two classes, "
            f"got {np.count_nonzero(sums * class_weights)}"
        )
    return row_weights, class_weights


def _lookup_class_weights(classes: np.ndarray, class_weight: Mapping[object, float]) -> list[float]:
    """Return the `class_weight` value for each of `classes`, by default 1.

    Keys are compared as strings, then as numbers. As in scikit-learn, a key that matches no class
    is an error only if a class has no key.
    """
    names, weights, unmatched = [str(name) for name in classes], {}, []
    indices = {_parse_label(name): index for index, name in enumerate(names)}
    text_indices = {name: index for index, name in enumerate(names)}
    for key, weight in class_weight.items():
        validation.check_positive(weight, "a class weight", or_zero=True)
        if (index := text_indices.get(str(key), indices.get(_parse_label(str(key))))) is None:
            unmatched.append(str(key))
        else:
            weights[index] = weight
    if unmatched and len(weights) < len(names):
        validation.lookup_option(unmatched[0], text_indices, "class in class_weight,")
    return [weights.get(index, 1.0) for index in range(len(names))]


def _parse_label(text: str) -> float | str:
    try:
        return float({"true": "1", "false": "0"}.get(text.lower(), text))
    except ValueError:
        return text


def sum_by_class(
    targets: Int[AnyArray, " n"], weights: Float[AnyArray, " n"], class_count: int
) -> Float[AnyArray, " c"]:
    """Return the sum of `weights` for each class index in `targets`."""
    xp = get_array_module(weights, targets)
    lengths = {"minlength" if xp is np else "length": class_count}
    return xp.bincount(targets, weights, **lengths).astype(np.float32)
