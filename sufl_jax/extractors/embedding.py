"""The `Embedding` extractor: a linear projection of another extractor's features."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
from jaxtyping import Array, Float

from sufl_jax.core.patches import Shape
from sufl_jax.core.products import matmul
from sufl_jax.core.tiling import map_tiles
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.preprocessing.normalization import normalize_rows

EMBEDDING_ADVICE = Advice(standardize=False)  # standardization would undo the weights of the axes
MAX_TILE_SIZE = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Embedding(Extractor):
    """An extractor that returns `scaling(inner(sample)) @ matrix - offset`, scaled to length 1."""

    inner: Extractor
    scaling: Callable[[Array], Array]
    matrix: Float[Array, "F d"]
    offset: Float[Array, " d"]
    advice: Advice = EMBEDDING_ADVICE

    trainable_fields = ("matrix", "offset")

    @property
    def inputs(self) -> InputSpec:
        return self.inner.inputs

    @property
    def patch_size(self) -> Shape:
        return self.inner.patch_size

    @property
    def buffer_length(self) -> int | None:
        return self.inner.buffer_length

    def get_workload(self, shape: Shape) -> int:
        return self.inner.get_workload(shape)

    def estimate_tile_size(self, shape: Shape) -> int:
        # Each tile reads the whole matrix, which must cost less than the tile's extraction.
        size = self.inner.estimate_tile_size(shape)
        min_size = min(MAX_TILE_SIZE, 2 * self.matrix.size // self.get_workload(shape))
        return size * max(1, min_size // size)

    def describe_settings(self) -> dict[str, str]:
        return self.inner.describe_settings() | {"embedding": f"{len(self.offset)} dimensions"}

    def project_axes(self, axes: Float[AnyArray, "d k"]) -> Embedding:
        """Return the embedding whose features are the normalized coordinates along `axes`."""
        return replace(self, matrix=matmul(self.matrix, axes), offset=matmul(self.offset, axes))

    def _project(self, features: Float[Array, "n ..."]) -> Float[Array, "n d"]:
        rows = self.scaling(features.reshape(len(features), -1).astype("float32"))
        return normalize_rows(matmul(rows, self.matrix) - self.offset[None])

    def __call__(self, sample: Float[Array, "*space C"]) -> Float[Array, " d"]:
        return self._project(self.inner(sample)[None])[0]

    def extract_batch(self, samples: Float[Array, "n *space C"]) -> Float[Array, "n d"]:
        size = self.inner.estimate_tile_size(samples.shape[1:])
        return self._project(map_tiles(self.inner.extract_batch, samples, size))
