"""Convolutional sparse codes: maps z that minimize `½‖x - Σ fₘ ∗ zₘ‖² + λ Σ ‖zₘ‖₁`."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Complex, Float

from sufl_jax.coding.admm import RELAXATION
from sufl_jax.coding.proximal import is_gap_within_tolerance, soft_threshold
from sufl_jax.coding.unrolled import split_signs
from sufl_jax.core import validation
from sufl_jax.core.patches import Shape, extract_windows, get_span
from sufl_jax.core.products import matmul

CHECK_INTERVAL = 10
RHO = 1.4


class Layout(NamedTuple):
    """The geometry of a patch map. An empty `window` means that the patches do not overlap."""

    window: Shape = ()
    stride: Shape = ()
    dilation: Shape = ()


def convolutional_arm(
    filters: Float[Array, "K D"],
    patches: Float[Array, "*map D"],
    *,
    map_layout: Layout = Layout(),  # noqa: B008 (it is a tuple)
    steps: int = 2,
    l1_weight: float = 1.0,
    nonnegative: bool = False,
    split: bool = False,
    step_size: float | None = None,
) -> Float[Array, "*map F"]:
    """Encode a map of overlapping `patches` `[*map, D]` jointly into codes `[*map, F]`.

    Runs `steps + 1` ISTA steps on `½‖x - Σ fₘ ∗ zₘ‖² + l1_weight ‖z‖₁`, with one code per window
    position. A layer supplies `map_layout`; the other options are those of `arm`. The patches may
    be whitened, but dimensionality reduction raises ValueError.
    """
    validation.check_same_width(filters, patches)
    window, stride, dilation = map_layout
    size = compute_convolutional_step_size(filters, window) if step_size is None else step_size

    def overlap_add(patches: Float[Array, "*map D"]) -> Float[Array, "*map D"]:
        """Overlap-add `patches` into one sample and extract its windows again."""
        if not window:
            return patches
        extents = zip(patches.shape, stride, get_span(window, dilation), strict=False)
        shape = (*((n - 1) * step + w for n, step, w in extents), _count_channels(filters, window))
        zeros = jnp.zeros(shape, patches.dtype)
        _, scatter_add = jax.vjp(lambda x: extract_windows(x, *map_layout), zeros)
        return extract_windows(scatter_add(patches)[0], *map_layout)

    shrink = partial(soft_threshold, nonnegative=nonnegative)
    codes = shrink(size * matmul(patches, filters.T), size * l1_weight)
    for _ in range(validation.check_integer(steps, "steps", 0)):
        updated = codes + size * matmul(patches - overlap_add(matmul(codes, filters)), filters.T)
        codes = shrink(updated, size * l1_weight)
    return split_signs(codes) if split and not nonnegative else codes


def _count_channels(filters: Float[Array, "K D"], window: Shape) -> int:
    if filters.shape[1] % math.prod(window):
        raise ValueError(
            f"convolutional codes require full patches, but filter dimension {filters.shape[1]} "
            f"is not a multiple of the size of window {window}; do not set components"
        )
    return filters.shape[1] // math.prod(window)


@partial(jax.jit, static_argnums=1)
def compute_convolutional_step_size(
    filters: Float[Array, "K D"], window: Shape
) -> Float[Array, ""]:
    """Return 1 / the maximum squared gain of `filters`, at 4 frequencies per `window` tap."""
    bank = filters.reshape(len(filters), *window, _count_channels(filters, window))
    grid = tuple(4 * w for w in window)
    spectra = _compute_spectra(bank, grid) if window else bank.swapaxes(0, 1)
    spectra = spectra.reshape(*spectra.shape[:2], -1).T
    narrow = spectra if spectra.shape[1] < spectra.shape[2] else spectra.swapaxes(1, 2)
    gains = jnp.linalg.eigvalsh(matmul(narrow, narrow.conj().swapaxes(1, 2)))
    return 1 / (gains.max() + 1e-30)


def _compute_spectra(bank: Float[Array, "K *taps C"], space: Shape) -> Complex[Array, "C K *freq"]:
    return jnp.fft.rfftn(jnp.moveaxis(bank, -1, 0), space, range(2, bank.ndim))


class Bank(NamedTuple):
    """Filter spectra, rotated so that the channels are orthogonal at each frequency."""

    spectra: Complex[Array, "C K *freq"]
    rotation: Complex[Array, "C C *freq"]
    gains: Float[Array, " C *freq"]
    norms: Float[Array, "K ..."]


def build_bank(filters: Float[Array, "K *window C"], space: Shape) -> Bank:
    """Return the spectra of the normalized `filters` for samples of shape `space`."""
    norms = jnp.sqrt(jnp.sum(filters**2, range(1, filters.ndim), keepdims=True) + 1e-30)
    spectra = _compute_spectra(filters / norms, space)
    gram = jnp.einsum("ak...,bk...->...ab", spectra, spectra.conj(), precision="highest")
    gains, axes = jnp.linalg.eigh(gram)
    rotation = jnp.moveaxis(axes.conj(), (-1, -2), (0, 1))
    spectra = jnp.einsum("ab...,bk...->ak...", rotation, spectra, precision="highest")
    return Bank(spectra, rotation, jnp.moveaxis(jnp.maximum(gains, 0), -1, 0), norms[..., 0])


def solve_sample(
    sample: Float[Array, "*space C"],
    bank: Bank,
    l1_weight: float,
    nonnegative: bool,
    tolerance: float,
    max_steps: int,
) -> tuple[Float[Array, "*space K"], Bool[Array, ""]]:
    """Return the codes of `sample` and a convergence flag, by ADMM in the frequency domain."""
    space, axes = sample.shape[:-1], tuple(range(1, sample.ndim))
    weights = l1_weight / bank.norms
    fft = partial(jnp.fft.rfftn, axes=axes)
    inverse_fft = partial(jnp.fft.irfftn, s=space, axes=axes)

    def compute_residual(codes: Float[Array, " K *space"]) -> Complex[Array, " C *freq"]:
        return target - jnp.sum(bank.spectra * fft(codes)[None], axis=1)

    def correlate_filters(spectra: Complex[Array, " C *freq"]) -> Float[Array, " K *space"]:
        terms = [f.conj() * r[None] for f, r in zip(bank.spectra, spectra, strict=True)]
        return inverse_fft(sum(terms[1:], terms[0]))

    def compute_max_ratio(correlations: Array) -> Array:
        return ((correlations if nonnegative else jnp.abs(correlations)) / weights).max()

    def convert_to_spatial(spectra: Complex[Array, " C *freq"]) -> Float[Array, " size"]:
        return inverse_fft(jnp.sum(bank.rotation.conj() * spectra[:, None], axis=0)).ravel()

    x = jnp.moveaxis(sample.astype(np.float32), -1, 0)
    target = jnp.sum(bank.rotation * fft(x)[None], axis=1)
    ratio = jnp.maximum(compute_max_ratio(correlate_filters(target)), 1)
    rho = RHO * math.sqrt(len(weights) / len(x)) * lax.rsqrt(ratio)

    def shrink_codes(state: Array) -> Array:
        return soft_threshold(state, weights / rho, nonnegative=nonnegative)

    def take_step(state: Array) -> tuple[Array, Array, Array]:
        codes = shrink_codes(state)
        residual = compute_residual(2 * codes - state) / (bank.gains + rho)
        correlation = correlate_filters(residual)
        return state + RELAXATION * (correlation + codes - state), residual, correlation

    def run_chunk(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        state, done, _ = carry
        count = jnp.minimum(CHECK_INTERVAL, max_steps - done)
        state = lax.fori_loop(1, count, lambda _, s: take_step(s)[0], state)
        state, residual, correlation = take_step(state)
        codes = shrink_codes(state)
        error = convert_to_spatial(compute_residual(codes))
        loss = 0.5 * jnp.sum(error**2) + jnp.sum(weights * abs(codes))
        dual_point = convert_to_spatial(residual) / jnp.maximum(
            1 / rho, compute_max_ratio(correlation)
        )
        return state, done + count, is_gap_within_tolerance(x.ravel(), loss, dual_point, tolerance)

    start = jnp.zeros((len(weights), *space), np.float32), jnp.int32(0), jnp.bool_(False)
    state, _, solved = lax.while_loop(lambda c: ~c[2] & (c[1] < max_steps), run_chunk, start)
    return jnp.moveaxis(shrink_codes(state) / bank.norms, 0, -1), solved
