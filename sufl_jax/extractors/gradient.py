"""Non-learned gradient direction features for handwriting recognition."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from sufl_jax.core.binding import STATIC
from sufl_jax.core.patches import Shape, add_channel_axis
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import extract_features
from sufl_jax.inputs.preparation import prepare_training
from sufl_jax.inputs.spec import InputSpec

GRID_SIDE = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientDirections(Extractor):
    """Square roots of Sobel gradients in 8 direction planes, sampled on an 8×8 grid."""

    inputs: InputSpec
    patch_size: Shape = field(default=(3, 3), metadata=STATIC)

    def get_workload(self, shape: Shape) -> int:
        return 8 * shape[0] * shape[1]

    def __call__(self, image: Float[Array, "H W C"]) -> Float[Array, "8 8 8"]:
        planes = compute_direction_planes(*apply_sobel(image.mean(axis=-1)))
        rows, columns = (_compute_sampling_weights(length) for length in image.shape[:2])
        sampled = jnp.einsum("ih,dhw,jw->ijd", rows, planes, columns, precision="highest")
        return jnp.sqrt(sampled + 1e-12)  # the offset keeps the gradient finite at zero


def apply_sobel(image: Float[Array, "H W"]) -> tuple[Float[Array, "H W"], Float[Array, "H W"]]:
    """Return the horizontal and vertical Sobel gradients of the edge-padded `image`."""
    padded = jnp.pad(image, 1, mode="edge")
    dx, dy = padded[:, 2:] - padded[:, :-2], padded[2:] - padded[:-2]
    return dx[:-2] + 2 * dx[1:-1] + dx[2:], dy[:, :-2] + 2 * dy[:, 1:-1] + dy[:, 2:]


def compute_direction_planes(
    gx: Float[Array, "H W"], gy: Float[Array, "H W"]
) -> Float[Array, "8 H W"]:
    """Decompose each gradient (`gx`, `gy`) into the 2 nearest directions of 0°, 45°, ..., 315°."""
    planes = []
    for _ in range(4):
        planes += [gx - jnp.abs(gy), math.sqrt(2) * jnp.minimum(gx, gy)]
        gx, gy = gy, -gx
    return jnp.maximum(jnp.stack(planes), 0.0)


def _compute_sampling_weights(length: int) -> Float[np.ndarray, "8 length"]:
    spacing = length / GRID_SIDE
    sigma = math.sqrt(2) * spacing / math.pi
    distances = np.arange(length) + 0.5 - spacing * (np.arange(GRID_SIDE)[:, None] + 0.5)
    density = np.exp(-0.5 * (distances / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
    return np.where(density > 1e-12, density, 0).astype(np.float32)


def fit_gradient(key: Array, images: Shaped[AnyArray, "n H W ..."]) -> GradientDirections:
    """Return a `GradientDirections` extractor for the shape and value range of `images`."""
    return GradientDirections(prepare_training(images, (3, 3)).inputs)


def gradient_features(images: Shaped[AnyArray, "n H W ..."]) -> Float[AnyArray, "n 512"]:
    """Return the gradient direction features `[n, 512]` of `images`, `[n, H, W]` or `[n, H, W, C]`.

    The features are ordered by cell. Color channels are averaged.

    >>> import numpy as np
    >>> gradient_features(np.zeros((2, 64, 64))).shape
    (2, 512)
    """
    samples = add_channel_axis(images, (3, 3))
    inputs = InputSpec(samples.shape[1:], -math.inf, math.inf)
    return extract_features(GradientDirections(inputs), samples)
