"""The trainable arrays of an extractor, separated from its statistics, settings and records.

A pytree dataclass lists its trainable fields in the class attribute `trainable_fields`. Their
floating-point arrays are parameters, except scalars. Its other fields are searched recursively.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors.base import Extractor, check_extractor


def get_parameters(extractor: Extractor) -> dict[str, Array]:
    """Return the trainable arrays of `extractor` by name, such as `"layers.0.filters"`.

    They are the filters, and the arrays that an encoder learned, such as biases. Preprocessing
    statistics, input ranges and thresholds are excluded. A fixed extractor gives an empty dict.
    """
    check_extractor(extractor)
    parameters: dict[str, Array] = {}
    _map_parameters(lambda name, value: parameters.setdefault(name, jnp.asarray(value)), extractor)
    return parameters


def set_parameters[E: Extractor](extractor: E, parameters: Mapping[str, AnyArray]) -> E:
    """Return `extractor` with `parameters`, which are all or some of `get_parameters(extractor)`.

    The function is pure and differentiable. Raises ValueError for an unknown name or another shape.

    >>> import sufl_jax as sufl
    >>> layer = sufl.fit_layer(jax.random.key(0), np.eye(3), num_filters=2, learner="random")
    >>> doubled = jax.tree.map(lambda array: 2 * array, get_parameters(layer))
    >>> bool((set_parameters(layer, doubled).filters == 2 * layer.filters).all())
    True
    """
    shapes = {name: array.shape for name, array in get_parameters(extractor).items()}
    if not isinstance(parameters, Mapping):
        raise ValueError(f"parameters must be a dict by name, not a {type(parameters).__name__}")
    for name, array in parameters.items():
        if np.shape(array) != shapes.get(name):
            raise ValueError(
                f"parameters has {name!r} of shape {np.shape(array)}, but the extractor's names "
                f"and shapes are {shapes}"
            )
    return _map_parameters(
        lambda name, old: jnp.asarray(parameters.get(name, old), jnp.result_type(old)), extractor
    )


def _map_parameters(
    function: Callable[[str, Any], Array], node: PyTree, names: tuple = (), trainable: bool = False
) -> PyTree:
    """Replace each parameter below `node`, whose path is `names`, by `function(name, array)`."""

    def map_child(path: KeyPath, child: PyTree) -> PyTree:
        if path:
            name = jax.tree_util.keystr(path, simple=True)
            is_trainable = trainable or name in getattr(node, "trainable_fields", ())
            is_unnamed = isinstance(path[0], jax.tree_util.FlattenedIndexKey)
            is_omitted = is_unnamed and isinstance(child, dict)  # the options of a `Bound`
            return _map_parameters(
                function, child, names + (name,) * (not is_omitted), is_trainable
            )
        is_parameter = trainable and np.ndim(child) and jnp.issubdtype(child.dtype, jnp.floating)
        return function(".".join(names), child) if is_parameter else child

    return jax.tree.map_with_path(map_child, node, is_leaf=lambda child: child is not node)
