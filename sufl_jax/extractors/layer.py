"""The `Layer` extractor: patch extraction, preprocessing, encoding and pooling."""

import math
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from sufl_jax.coding.convolutional import Layout
from sufl_jax.core.binding import STATIC, convert_to_pytree, has_parameter
from sufl_jax.core.patches import Shape, extract_windows, format_shape, get_map_shape, get_span
from sufl_jax.core.sharding import pad_rows
from sufl_jax.core.tiling import get_rows_per_tile, locate_tile, plan_tiles
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.pooling import Pool, Pooling
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.learners.result import Encoder
from sufl_jax.optimize.status import Status
from sufl_jax.preprocessing.whitening import Preprocessing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layer(Extractor):
    """One layer: patch extraction, `preprocessing`, `encoder(filters, patches)` and `pooling`.

    Calling it maps one sample `[*space, C]` to `[*grid, F]`. Change a field with
    `dataclasses.replace`. `with_columns` prepends a table's standardized columns to the codes.
    `dilation` is the spacing of a window's taps. `padding` applies edge padding, so that every
    position has a window. `history`, `status`, `snapshots` and `aux` come from the `Result`.
    """

    filters: Float[Array, "K D"]
    encoder: Encoder
    preprocessing: Preprocessing
    pooling: Pool | None
    inputs: InputSpec
    patch_size: Shape = field(metadata=STATIC)
    stride: Shape = field(metadata=STATIC)
    history: Float[AnyArray, " steps"]
    status: Status
    with_columns: bool = field(default=False, metadata=STATIC)
    dilation: Shape = field(default=(), metadata=STATIC)
    padding: bool = field(default=False, metadata=STATIC)
    snapshots: dict[int, Float[Array, "K D"]] = field(default_factory=dict)
    aux: PyTree = None

    trainable_fields = ("filters", "encoder")

    def __post_init__(self) -> None:
        for name in ("encoder", "pooling"):
            object.__setattr__(self, name, convert_to_pytree(getattr(self, name)))

    @property
    def span(self) -> Shape:
        return get_span(self.patch_size, self.dilation)

    @property
    def _needs_full_map(self) -> bool:
        """Whether `encoder` depends on adjacent patches, which prevents tiling of the code map."""
        return has_parameter(self.encoder, "map_layout")

    def get_workload(self, shape: Shape) -> int:
        span = (1,) * len(self.span) if self.padding else self.span
        positions = get_map_shape(shape[:-1], span, self.stride)
        return max(1, math.prod(positions)) * self._get_row_width(shape)

    def compute_feature_weights(self, feature_count: int) -> Float[np.ndarray, " F"] | None:
        if not self.with_columns:
            return None
        # Codes get a quarter of the columns' variance, or they would dominate with few labels.
        columns = self.inputs.shape[0]
        factor = min(1, (columns / (feature_count - columns)) ** 0.5 / 2)
        return np.where(np.arange(feature_count) < columns, 1, factor)

    def describe_settings(self) -> dict[str, str]:
        return {"features": "the columns and learned ones"} if self.with_columns else {}

    def _pad_edges(self, sample: Float[Array, "*space C"]) -> Array:
        return jnp.pad(sample, [((s - 1) // 2, s // 2) for s in (*self.span, 1)], mode="edge")

    def __call__(self, sample: Float[Array, "*space C"]) -> Float[Array, "*grid F"]:
        if self.padding:
            return replace(self, padding=False)(self._pad_edges(sample))
        positions = get_map_shape(sample.shape[:-1], self.span, self.stride)
        if min(positions, default=1) < 1:
            raise ValueError(
                f"the window span {format_shape(self.span)} exceeds the sample size "
                f"{format_shape(sample.shape[:-1])}"
            )
        if self.with_columns:
            columns = (self.preprocessing.standardization or jnp.asarray)(sample)
            return jnp.append(columns, replace(self, with_columns=False)(sample))
        if (pooling := self.pooling) is None:
            return self.codes(sample)
        if not isinstance(pooling, Pooling) or pooling.kind == "moments" or self._needs_full_map:
            return pooling(self.codes(sample))
        pooling.check_grid(positions)
        rows = positions[0]
        unit = self._get_band_unit(pooling, rows)
        width = max(2 * len(self.filters), self._get_row_width(sample.shape))  # responses and codes
        unit_floats = unit * math.prod(positions[1:]) * width
        num_bands, unit_count = plan_tiles(-(-rows // unit), get_rows_per_tile(unit_floats))
        if num_bands == 1:
            pooled = self._pool_band(pooling, sample, np.arange(rows), rows)
            return pooling.merge_bands(pooled[None])
        size, padding = unit * unit_count, -rows % unit
        sample = pad_rows(sample, len(sample) + padding * self.stride[0])

        def pool_band(index: Array) -> Array:  # avoids materializing a large map
            start, is_new = locate_tile(index, size, rows + padding)
            span = (size - 1) * self.stride[0] + self.span[0]
            band = lax.dynamic_slice_in_dim(sample, start * self.stride[0], span)
            indices = start + jnp.arange(size)
            indices = jnp.where(is_new & (indices < rows), indices, -1)
            return self._pool_band(pooling, band, indices, rows)

        return pooling.merge_bands(lax.map(pool_band, jnp.arange(num_bands)))

    def _get_band_unit(self, pooling: Pooling, num_rows: int) -> int:
        """Return the row count that divides the start and the size of each band."""
        return 1

    def _pool_band(self, pooling: Pooling, band: Array, rows: AnyArray, num_rows: int) -> Array:
        return pooling.pool_band(self.codes(band), rows, num_rows)

    def _get_row_width(self, shape: Shape) -> int:
        return max(len(self.filters), 4 * math.prod(self.patch_size) * shape[-1])

    def codes(self, sample: Float[Array, "*space C"]) -> Float[Array, "*map F"]:
        """Return the codes `[*map, F]` of every window of one prepared `sample`, `[*space, C]`."""
        sample = self._pad_edges(sample) if self.padding else sample
        patches = extract_windows(sample, self.patch_size, self.stride, self.dilation)
        rows = self.preprocessing(patches.reshape(-1, patches.shape[-1]))
        if self._needs_full_map:
            layout = Layout(self.patch_size, self.stride, self.dilation)
            patch_map = rows.reshape(*patches.shape[:-1], -1)
            return self.encoder(self.filters, patch_map, map_layout=layout)
        return self.encoder(self.filters, rows).reshape(*patches.shape[:-1], -1)


def get_layers(tree: object) -> list[Layer]:
    """Return the `Layer` nodes of `tree` (an extractor or a model), input layer first."""
    return [node for node in jax.tree.leaves(tree, is_leaf=is_layer) if is_layer(node)]


def is_layer(node: object) -> bool:
    return isinstance(node, Layer)
