"""The classifier's training rows, and their augmentation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from sufl_jax.core import validation
from sufl_jax.core.patches import Shape, add_channel_axis
from sufl_jax.core.splits import Groups
from sufl_jax.core.tracing import Compiled
from sufl_jax.core.validation import AnyArray, check_sample_weight, get_array_module
from sufl_jax.runtime import memory


class Copies(NamedTuple):
    """The `number` of augmented copies per sample, each from `augmentation(key, sample)`."""

    augmentation: Callable[[Array, Array], Array]
    number: int


class TrainingRows(NamedTuple):
    """A classifier's training samples with their targets, groups and weights."""

    samples: Any  # [n, ...], or None once their features are extracted
    targets: Int[AnyArray, " n"]
    groups: Groups
    sample_weight: ArrayLike | None = None

    def select(self, mask: Bool[np.ndarray, " n"]) -> TrainingRows:
        """Return the rows where `mask` is true."""
        fields: list[Any] = [None if field is None else select_rows(field, mask) for field in self]
        return TrainingRows(*fields)


class KnownFeatures(NamedTuple):
    """The `features` of the training samples at the ascending `indices`."""

    indices: Int[np.ndarray, " m"]
    features: Float[np.ndarray, "m F"]


def select_rows(array: Any, mask: Bool[np.ndarray, " n"]) -> Any:
    """Return `array[mask]` within the memory budget, and without a copy if `mask` is all true."""
    if mask.all():
        return array
    if validation.is_on_device(array):
        return memory.take_stored_rows(array, np.flatnonzero(mask))
    return memory.concatenate_rows([np.asarray(array)], mask)


def augment_samples(
    key: Array, rows: TrainingRows, copies: Copies | None, patch_size: Shape
) -> TrainingRows:
    """Return `rows` and their augmented `copies`, memory-mapped if over the memory budget.

    A sample's weight is divided among it and its copies, which preserves the meaning of `C` and
    `alpha`. A sample and its copies form one group, so they are always in the same split.
    """
    if copies is None:
        return rows
    if not patch_size:
        raise ValueError("augmentation requires images or signals, but the samples are table rows")
    count, repeats = len(rows.samples), copies.number + 1
    weights = check_sample_weight(rows.sample_weight, count)
    return TrainingRows(
        append_copies(key, add_channel_axis(rows.samples, patch_size), copies),
        get_array_module(rows.targets).tile(rows.targets, repeats),
        np.tile(np.arange(count) if rows.groups is None else rows.groups, repeats),
        get_array_module(weights).tile(weights / repeats, repeats),
    )


def append_copies(key: Array, samples: AnyArray, copies: Copies) -> AnyArray:
    """Return `samples`, followed by each set of their augmented `copies`."""
    if validation.is_tracing():
        indices = np.arange(len(samples) * copies.number)
        originals = jnp.asarray(samples)[indices % len(samples)]
        augmented = _augment_batch(copies.augmentation, key, indices, originals)
        return jnp.concatenate([samples, augmented], dtype=np.float32)
    # Validate the options here, because they are tracers inside the compiled function.
    jax.eval_shape(lambda: copies.augmentation(key, jnp.zeros(samples.shape[1:], np.float32)))
    shape = ((copies.number + 1) * len(samples), *samples.shape[1:])
    output = memory.allocate_array(shape, samples.dtype)
    _write_copies(output, key, np.asarray(samples), copies)
    return output


def _write_copies(output: np.ndarray, key: Array, samples: np.ndarray, copies: Copies) -> None:
    start, count = 0, len(samples)
    for chunk in memory.iterate_chunks(samples):
        output[start : start + len(chunk)] = chunk
        # Subtract a large offset, which would cost precision in float32. A table row has none.
        offset = chunk.min(axis=tuple(range(1, chunk.ndim)), keepdims=True).astype(float)
        offset *= (abs(offset) > 2**16) & (chunk.ndim > 2)
        for first in range(start, start + copies.number * count, count):
            indices = np.arange(first, first + len(chunk))
            augmented = _augment_batch(copies.augmentation, key, indices, chunk - offset)
            augmented = offset + np.asarray(augmented)
            memory.check_finite(augmented, "the augmented samples")
            if chunk.dtype.kind != "f":
                limits = np.iinfo(np.uint8 if chunk.dtype == bool else chunk.dtype)
                augmented = augmented.round().clip(limits.min, limits.max)
            output[count + first : count + first + len(chunk)] = augmented
            memory.release_pages(output)
        start += len(chunk)


@Compiled
def _augment_batch(
    augmentation: Callable[[Array, Array], Array], key: Array, indices: Array, samples: Array
) -> Float[Array, "n *space C"]:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, 7), indices)
    augmented = jax.vmap(augmentation)(keys, samples.astype(np.float32))
    if augmented.shape != samples.shape:
        raise ValueError(
            f"augmentation must preserve the shape {samples.shape[1:]}, got {augmented.shape[1:]}"
        )
    return augmented
