"""PCANet (Chan et al., 2015): two banks of PCA filters, binary hashing, block histograms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped, UInt8

from sufl_jax.core.binding import STATIC, forwards_options
from sufl_jax.core.devices import get_profile
from sufl_jax.core.patches import Shape, add_channel_axis, extract_windows, get_map_shape
from sufl_jax.core.products import matmul
from sufl_jax.core.random import derive_key, split_key
from sufl_jax.core.validation import AnyArray, check_integer
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.extractors.learner_call import call_learner, resolve_learner
from sufl_jax.inputs.preparation import prepare_training
from sufl_jax.inputs.sampling import draw_samples, get_max_patch_count, sample_patches
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.learners.result import Learner
from sufl_jax.optimize.callbacks import accepts_callback
from sufl_jax.preprocessing.normalization import normalize_rows

SIGN_TOLERANCE = 1e-5  # relative to the largest pixel; a smaller response is rounding noise
MAX_BINS = 2**24  # the total over all histograms of one image
MAX_BLOCK = 15  # a block's 225 pixels still fit a uint8 count
MAP_PIXELS = 2**23  # the number of first-stage responses that the second stage samples from


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PCANet(Extractor):
    """Two filter banks, binary hashing and block histograms, as fitted by `fit_pcanet`.

    The features are uint8 counts, ordered by block or pyramid cell, first filter, and bin.
    """

    filters: Float[Array, "L1 D"]
    second_filters: Float[Array, "L2 d"]
    inputs: InputSpec
    patch_size: Shape = field(metadata=STATIC)
    block_size: int = field(metadata=STATIC)
    block_stride: int = field(metadata=STATIC)
    pyramid: tuple[int, ...] = field(metadata=STATIC)

    trainable_fields = ("filters", "second_filters")

    @property
    def advice(self) -> Advice:  # the published classifier
        return Advice(C=10.0 if self.pyramid else 1.0, standardize=False, tolerance=1e-3)

    def get_workload(self, shape: Shape) -> int:
        return shape[0] * shape[1] * len(self.filters) * math.prod(self.patch_size)

    def __call__(self, image: Float[Array, "H W C"]) -> UInt8[Array, "cells L1 bins"]:
        counts = self._compute_histograms(self.hash_codes(image))
        if not self.pyramid:
            return counts.reshape(-1, *counts.shape[2:])
        cells = []
        for level in self.pyramid:
            rows, columns = (self._slice_cells(length, level) for length in image.shape[:2])
            bands = [_compute_max_counts(counts[blocks]) for blocks in rows]
            cells += [_compute_max_counts(band[blocks]) for band in bands for blocks in columns]
        return jnp.stack(cells)

    def hash_codes(self, image: Float[Array, "H W C"]) -> Int[Array, "H W L1"]:
        """Return the second-stage signs of `image` as integers `[H, W, L1]`, highest bit first."""
        maps = compute_responses(self.filters, image, self.patch_size)
        padded, (height, width, _) = _pad_zeros(maps, self.patch_size), maps.shape
        shifts = [padded[i : i + height, j : j + width] for i, j in np.ndindex(self.patch_size)]
        second = matmul(self.second_filters, jnp.stack(shifts).reshape(len(shifts), -1))
        noise = SIGN_TOLERANCE * jnp.abs(jnp.array([self.inputs.low, self.inputs.high])).max()
        bits = [(row > noise).astype(jnp.int32) << i for i, row in enumerate(second[::-1])]
        return sum(bits[1:], bits[0]).reshape(maps.shape)

    def _compute_histograms(
        self, codes: Int[Array, "H W L1"]
    ) -> UInt8[Array, "rows columns L1 bins"]:
        bins, banks = 2 ** len(self.second_filters), codes.shape[-1]
        codes += bins * jnp.arange(banks)[None, None]
        blocks = extract_windows(codes, (self.block_size,) * 2, (self.block_stride,) * 2)
        rows, columns, _ = blocks.shape
        indices = blocks + banks * bins * jnp.arange(rows * columns).reshape(rows, columns, 1)
        dtype = jnp.uint8 if get_profile().scatters else jnp.int32  # GPUs lack atomic byte adds
        counts = jnp.zeros(rows * columns * banks * bins, dtype)
        targets = counts.at[indices.ravel()]
        counts = targets.add(1, mode="promise_in_bounds", wrap_negative_indices=False)
        return counts.astype(jnp.uint8).reshape(rows, columns, banks, bins)

    def _slice_cells(self, length: int, cells: int) -> list[slice]:
        starts = np.arange(0, length - self.block_size + 1, self.block_stride)
        centers = starts + (self.block_size - 1) / 2
        edges = np.searchsorted(centers, np.linspace(0, length, cells + 1)).tolist()
        return [slice(*pair) for pair in pairwise(edges)]


def _compute_max_counts(counts: UInt8[Array, "n ..."]) -> UInt8[Array, "..."]:
    """Return `counts.max(axis=0)` by elementwise ops; XLA does not vectorize uint8 reductions."""
    result = jnp.zeros(counts.shape[1:], counts.dtype)
    for row in counts:
        result = jnp.maximum(result, row)
    return result


def _pad_zeros(image: Array, window: Shape) -> Array:
    return jnp.pad(image, [*(((w - 1) // 2, w // 2) for w in window), (0, 0)])


def compute_responses(filters: Array, image: Array, window: Shape) -> Float[Array, "H W L"]:
    """Return the responses of `filters` at every pixel of the zero-padded `image`."""
    return matmul(extract_windows(_pad_zeros(image, window), window, (1, 1)), filters.T)


@accepts_callback
@forwards_options
def fit_pcanet(
    key: Array,
    images: Shaped[AnyArray, "n H W ..."],
    *,
    num_filters: int | None = None,
    second_filters: int = 8,
    patch_size: int | None = None,
    block_size: int | None = None,
    block_stride: int | None = None,
    pyramid: Sequence[int] | None = None,
    num_patches: int = 400_000,
    learner: str | Learner = "pca",
    **learner_options: Any,
) -> PCANet:
    """Return a `PCANet` fitted to `images`, `[n, H, W]` or `[n, H, W, C]`.

    The defaults are as published for MNIST (grayscale) and CIFAR-10 (color). Raises ValueError if
    a block exceeds the image or 15 pixels, or the histograms exceed 2²⁴ bins per image.

    Args:
        num_filters: The first stage's filter count: 8 of 7×7 for grayscale, 40 of 5×5 for color.
        second_filters: The second stage's filter count, which is the number of bits per code.
        block_size: By default a quarter of the image side, from 4 to 15, with 50% overlap.
        pyramid: The cell count per side at each level: `()` for grayscale, `(4, 2, 1)` for color.
    """
    samples, inputs = prepare_training(images, (2, 2))
    side, is_gray = min(samples.shape[1:3]), samples.shape[-1] == 1

    def resolve_option(value: int | None, name: str, default: int) -> int:
        return default if value is None else check_integer(value, name)

    default_size = min(7 if is_gray else 5, max(3, side // 2))
    window = (resolve_option(patch_size, "patch_size", default_size),) * 2
    first_count = resolve_option(num_filters, "num_filters", 8 if is_gray else 40)
    block = resolve_option(block_size, "block_size", min(max(4, side // 4), MAX_BLOCK, side))
    stride = resolve_option(block_stride, "block_stride", (block + 1) // 2)
    levels = (() if is_gray else (4, 2, 1)) if pyramid is None else tuple(pyramid)
    add_channel_axis(samples, window)
    if block > min(side, MAX_BLOCK):
        raise ValueError(f"block_size {block} exceeds {MAX_BLOCK} or the image side length {side}")
    blocks = math.prod(get_map_shape(samples.shape[1:3], (block, block), (stride, stride)))
    cells = max(blocks, sum(check_integer(n, "a pyramid level") ** 2 for n in levels))
    if check_integer(second_filters, "second_filters") > math.log2(MAX_BINS / cells / first_count):
        raise ValueError(
            f"{cells} histograms of {first_count}×2^{second_filters} bins exceed {MAX_BINS} counts "
            "per image; reduce num_filters or second_filters, or increase block_stride"
        )

    learn = resolve_learner(learner, learner_options)

    def fit_filter_bank(stage: int, maps: AnyArray, count: int) -> tuple[Array, bool]:
        patch_key, learner_key = split_key(derive_key(key, stage))
        available = len(maps) * math.prod(get_map_shape(maps.shape[1:3], window, (1, 1)))
        max_count = get_max_patch_count(math.prod(window) * maps.shape[-1])
        patch_count = min(num_patches, 4 * available, max_count)
        patches = sample_patches(patch_key, maps, patch_size=window, num_patches=patch_count)
        patches -= patches.mean(axis=1, keepdims=True)
        output = call_learner(learn, learner_key, lambda _: patches, count, {"center": False})
        filters = output.result.filters
        # A zero-sum filter implicitly subtracts each patch's mean.
        return normalize_rows(filters - filters.mean(axis=1, keepdims=True)), output.copies_samples

    first, holds_samples = fit_filter_bank(0, samples, first_count)
    inputs = replace(inputs, holds_samples=holds_samples)
    image_count = max(1, MAP_PIXELS // (math.prod(samples.shape[1:3]) * first_count))
    subset = draw_samples(key, samples, image_count)
    subset = subset.astype(np.float32)
    maps = jax.lax.map(lambda image: compute_responses(first, image, window), subset)
    planes = maps.transpose(0, 3, 1, 2).reshape(-1, *samples.shape[1:3], 1)
    second, _ = fit_filter_bank(1, planes, second_filters)
    return PCANet(first, second, inputs, window, block, stride, levels)
