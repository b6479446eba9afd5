"""ZCA and PCA whitening, and the preprocessing sequence of a layer."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sufl_jax.core import validation
from sufl_jax.core.products import matmul
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.tiling import compute_gram
from sufl_jax.core.tracing import compile_or_interpret
from sufl_jax.core.validation import AnyArray, Scalar
from sufl_jax.preprocessing.normalization import (
    Standardization,
    _normalize_contrast,
    broadcast_columns,
    fit_standardization,
)


@set_summary_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Whitening:
    """The whitening transform `(x - mean) @ matrix`."""

    mean: Float[Array, " D"]
    matrix: Float[Array, "D d"]

    def __call__(self, patches: Float[Array, "... D"]) -> Float[Array, "... d"]:
        return matmul(patches - broadcast_columns(self.mean, patches), self.matrix)


@jax.jit
def compute_principal_axes(
    rows: Float[Array, "N D"], center: Array
) -> tuple[Array, Float[Array, "D D"]]:
    """Return the variances of `rows - center` in descending order, and the principal axes.

    Each axis is a row whose entry of maximum magnitude is positive.
    """
    variances, vectors = jnp.linalg.eigh(compute_gram(rows, center) / len(rows))
    axes = vectors.T[::-1]
    signs = jnp.sign(jnp.take_along_axis(axes, abs(axes).argmax(axis=1, keepdims=True), axis=1))
    return jnp.maximum(variances[::-1], 0.0), axes * signs


def fit_whitening(
    patches: Float[AnyArray, "N D"], *, eps: float = 0.1, components: int | None = None
) -> Whitening:
    """Fit ZCA whitening to `patches` `[N, D]`, with `eps` added to each eigenvalue.

    With `components`, fit PCA whitening onto at most that many leading axes. The result is a
    callable that whitens `[..., D]`. Raises ValueError unless `eps` > 0 and `patches` are finite.
    """
    validation.check_positive(eps, "eps")
    rows = jnp.asarray(validation.check_matrix(patches, "the patches"), jnp.float32)
    components = rows.shape[1] if components is None else components
    count = validation.check_integer(components, "components")
    return _compute_whitening(rows, eps, components=count)


@compile_or_interpret
def _compute_whitening(rows: Float[Array, "N D"], eps: Array, *, components: int) -> Whitening:
    variances, axes = compute_principal_axes(rows, mean := rows.mean(axis=0))
    matrix = axes.T * lax.rsqrt(variances + eps)[None]
    matrix = matrix[:, :components] if components < len(axes) else matmul(matrix, axes)
    return Whitening(mean, matrix)


@set_summary_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Preprocessing:
    """Contrast normalization, `standardization` and `whitening`, applied in this order.

    A field that is None disables its transform; `contrast_eps` is the contrast regularizer.
    """

    contrast_eps: Scalar | None = None
    standardization: Standardization | None = None
    whitening: Whitening | None = None

    def __call__(self, patches: Float[Array, "... D"]) -> Float[Array, "... d"]:
        if self.contrast_eps is not None:
            patches = _normalize_contrast(patches, self.contrast_eps)
        if self.standardization is not None:
            patches = self.standardization(patches)
        return patches if self.whitening is None else self.whitening(patches)


def fit_preprocessing(
    patches: Float[Array, "N D"], channels: int, contrast_eps: Scalar | None
) -> Preprocessing:
    """Fit the standardization of `patches` for each of the `channels` channels.

    If `contrast_eps` is not None, return contrast normalization instead.
    """
    if contrast_eps is not None:
        return Preprocessing(contrast_eps)
    return Preprocessing(None, _fit_channel_standardization(patches, channels=channels))


@compile_or_interpret
def _fit_channel_standardization(patches: Float[Array, "N D"], *, channels: int) -> Standardization:
    by_channel = fit_standardization(patches.reshape(-1, channels))
    return jax.tree.map(lambda values: jnp.tile(values, patches.shape[1] // channels), by_channel)
