"""Features that are invariant to horizontal flips."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sufl_jax.core.patches import Shape
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.extractors.branches import Branches
from sufl_jax.extractors.embedding import Embedding
from sufl_jax.extractors.layer import get_layers
from sufl_jax.extractors.pooling import Pooling
from sufl_jax.inputs.spec import InputSpec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mirrored(Extractor):
    """An extractor that averages the features of `inner` for an image and its horizontal flip."""

    inner: Extractor

    @property
    def inputs(self) -> InputSpec:
        return self.inner.inputs

    @property
    def patch_size(self) -> Shape:
        return self.inner.patch_size

    @property
    def advice(self) -> Advice:
        return replace(self.inner.advice, may_mirror=False)

    def get_workload(self, shape: Shape) -> int:
        return self.inner.get_workload(shape)

    def describe_settings(self) -> dict[str, str]:
        return self.inner.describe_settings() | {"mirroring": "yes"}

    def __call__(self, image: Float[Array, "H W C"]) -> Float[Array, "*grid F"]:
        features = lax.map(lambda view: self.inner(view), jnp.stack([image, image[:, ::-1]]))
        return 0.5 * features[0] + 0.5 * features[1]


def mirrored(extractor: Extractor) -> Extractor:
    """Return `extractor` averaged over horizontal flips; suitable for photographs, not for text.

    The last layer keeps only its left pooling cells, since the right cells would be redundant.
    Raises ValueError if `extractor.patch_size` is not two-dimensional.
    """
    if len(extractor.patch_size) != 2:
        raise ValueError(f"only images can be mirrored, but patch_size is {extractor.patch_size}")
    if isinstance(extractor, Branches):
        branches = tuple(replace(b, inner=mirrored(b.inner)) for b in extractor.branches)
        return Branches(extractor.inputs, branches, replace(extractor.advice, may_mirror=False))
    if (last := _find_gridded_layer(extractor)) is None:
        return Mirrored(extractor)
    halved = replace(last, pooling=replace(last.pooling, half=True))

    def is_last_layer(node: object) -> bool:
        return node is last

    return Mirrored(
        jax.tree.map(lambda n: halved if is_last_layer(n) else n, extractor, is_leaf=is_last_layer)
    )


def drop_right_cells(
    extractor: Extractor, rows: Float[np.ndarray, "n F"]
) -> Float[np.ndarray, "n G"]:
    """Return the columns of `rows`, features of `extractor`, that `mirrored(extractor)` keeps."""
    if (last := _find_gridded_layer(extractor)) is None:
        return rows
    cells = rows.reshape(len(rows), *last.pooling.grid, -1)
    return cells[:, :, : replace(last.pooling, half=True).output_grid[-1]].reshape(len(rows), -1)


def _find_gridded_layer(extractor: Extractor) -> Any:
    """Return the last layer of `extractor` if it pools over a grid of cells, else None."""
    layers = [] if isinstance(extractor, Embedding) else get_layers(extractor)
    return layers[-1] if layers and isinstance(layers[-1].pooling, Pooling) else None
