"""Views of one sample, and the correspondence between their positions."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sufl_jax.core import validation
from sufl_jax.core.binding import STATIC, get_default, unwrap_function


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Views:
    """A function `augment(key, sample) -> sample`, and the number of views of each sample."""

    augment: Callable[[Array, Array], Array]
    number: int = field(metadata=STATIC)

    @property
    def distance(self) -> int | None:
        """The maximum offset if the views are neighboring positions, and otherwise None."""
        is_neighbors = unwrap_function(self.augment) is shift_to_neighbor
        return get_default(self.augment, "distance") if is_neighbors else None

    def draw(self, key: Array, sample: Float[Array, "*space C"]) -> Float[Array, "V *space C"]:
        """Return the augmented copies of `sample`; equal keys give equal transformations."""
        views = jax.vmap(self.augment, (0, None))(jax.random.split(key, self.number), sample)
        if views.shape[1:] != sample.shape:
            raise ValueError(f"views must preserve the shape {sample.shape}, got {views.shape[1:]}")
        return views.astype(jnp.float32)

    def locate(self, key: Array, sample: Float[Array, "*space C"]) -> Float[Array, "V *space rank"]:
        """Return the coordinates in `sample` that each position of `draw(key, sample)` shows.

        Along each axis, one period of a cosine and a sine is augmented with the same `key`, so the
        phase of the result is the source coordinate. Changes of color, gain or offset, and additive
        noise, cancel. This needs no description of the geometry, so `augment` is any function.
        """
        space = sample.shape[:-1]
        lengths = np.expand_dims(np.float32(space), tuple(range(1, len(space) + 1)))
        phases = 2 * np.pi * (jnp.indices(space, jnp.float32) + 0.5) / lengths
        waves = jnp.concatenate([jnp.ones((1, *space), "f"), jnp.cos(phases), jnp.sin(phases)])
        center, amplitude = (sample.max() + sample.min()) / 2, jnp.ptp(sample) / 4

        def measure_response(wave: Float[Array, "*space"]) -> Array:
            probe = amplitude * jnp.broadcast_to(wave[..., None], sample.shape)
            return (self.draw(key, center + probe) - self.draw(key, center - probe)).sum(axis=-1)

        responses = jax.vmap(measure_response, out_axes=1)(waves)
        signed = jnp.sign(responses[:, :1]) * responses[:, 1:]
        # An erased position, which has no response, keeps its own coordinates.
        cosines, sines = jnp.split(signed + (1e-6 * amplitude + 1e-30) * waves[None, 1:], 2, 1)
        turns = jnp.arctan2(sines, cosines) / (2 * np.pi) % 1
        return jnp.moveaxis(turns * lengths[None] - 0.5, 1, -1)

    def draw_offsets(self, key: Array, count: int, rank: int) -> Int[Array, "V count rank"]:
        """Return `count` offsets of neighbors along `rank` axes; zero for the first view only."""
        return _draw_offsets(key, (self.number, count), rank, self.distance).at[0].set(0)


def shift_to_neighbor(key: Array, sample: Float[Array, "*space C"], *, distance: int = 1) -> Array:
    """Translate `sample` by a random nonzero offset of at most `distance` along each axis.

    As the `views` of a layer, it selects windows at such offsets in that layer's input.
    """
    offsets = _draw_offsets(key, (), sample.ndim - 1, distance)
    for axis, length in enumerate(sample.shape[:-1]):
        sample = jnp.take(sample, (offsets[axis] + np.arange(length)).clip(0, length - 1), axis)
    return sample


def swap_columns(
    key: Array, row: Float[Array, " D"], *, donors: Float[Array, "n D"], fraction: float = 0.3
) -> Float[Array, " D"]:
    """Replace each value of `row`, with probability `fraction`, by that of a row of `donors`."""
    mask_key, donor_key = jax.random.split(key)
    indices = jax.random.randint(donor_key, (1, len(row)), 0, len(donors))
    swapped = jnp.take_along_axis(donors, indices, axis=0)[0]
    return jnp.where(jax.random.bernoulli(mask_key, fraction, row.shape), swapped, row)


def match_positions(
    anchors: Float[Array, "m rank"], sources: Float[Array, "V P rank"]
) -> tuple[Int[Array, "V m"], Float[Array, "V m"]]:
    """Return the index of each anchor's nearest source in each view, and the squared distance."""
    squares = sum(
        (anchors[None, :, None, axis] - sources[:, None, :, axis]) ** 2
        for axis in range(anchors.shape[1])
    )
    return jnp.argmin(squares, axis=2), jnp.min(squares, axis=2)


def _draw_offsets(key: Array, shape: tuple[int, ...], rank: int, distance: int | None) -> Array:
    radius = validation.check_integer(distance, "distance")
    offsets = np.indices((2 * radius + 1,) * rank, np.int32).reshape(rank, -1).T - radius
    return jax.random.choice(key, offsets[offsets.any(axis=1)], shape)
