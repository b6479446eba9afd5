"""The sparse restricted Boltzmann machine, with Gaussian visible and binary hidden units."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from sufl_jax import encoders
from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.products import matmul
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.validation import AnyArray
from sufl_jax.learners.autoencoder import (
    compute_activation_divergence,
    init_sparse_biases,
    make_hidden_encoder,
    needs_sign_split,
)
from sufl_jax.learners.minibatch import run_adam
from sufl_jax.learners.result import Result, init_learner
from sufl_jax.learners.traits import declares
from sufl_jax.optimize.callbacks import Callback, accepts_callback


@declares(whiten=True, encoder=encoders.sigmoid)
@accepts_callback
def learn_rbm(
    key: Array,
    patches: Float[AnyArray, "N D"],
    num_filters: int,
    *,
    target_activation: float | None = None,
    sparsity_weight: float = 5.0,
    noise: float = 1.3,
    learning_rate: float = 0.005,
    max_steps: int = 30,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Train a sparse Gaussian RBM on `patches` `[N, D]` by one-step contrastive divergence.

    Args:
        target_activation: The mean hidden activation, enforced with `sparsity_weight`. The default
            is 0.02, or 0.05 if `num_filters` < 2D, where the encoder is also sign-split.
        noise: The standard deviation of the visible units, relative to that of `patches`.

    Each of the `max_steps` steps processes 100 minibatches with Adam. In the `Result`, the encoder
    returns the hidden probabilities and `history` is the squared reconstruction error.
    """
    validation.check_positive(noise, "noise")
    validation.check_positive(sparsity_weight, "sparsity_weight", or_zero=True)
    start, rows = init_learner(key, patches, num_filters)
    if target_activation is None:
        target_activation = 0.05 if needs_sign_split(start) else 0.02
    deviation, rows, (filters, offset) = _init_scaled_filters(start, rows, noise)
    biases = init_sparse_biases(num_filters, target_activation)
    loss = bind(_compute_cd_loss, target=target_activation, weight=1.0 * sparsity_weight)
    (filters, bias, _), history, status, *_ = run_adam(
        key, loss, (filters, biases, offset), rows, learning_rate, max_steps, progress
    )
    return Result(filters / deviation, make_hidden_encoder(filters, bias), history, status)


@jax.jit
def _init_scaled_filters(start: Array, rows: Array, noise: Array) -> tuple[Array, Array, PyTree]:
    deviation = noise * jnp.sqrt(rows.var(axis=0).mean() + 1e-12)
    rows /= deviation
    return deviation, rows, (0.3 * start / math.sqrt(rows.shape[1]), rows.mean(axis=0))


def _compute_cd_loss(
    params: PyTree, key: Array, batch: Array, *, target: Array, weight: Array
) -> Array:
    """Return the reconstruction error of `batch`, with the contrastive divergence gradient."""
    filters, bias, offset = lax.stop_gradient(params)
    hidden = encoders.sigmoid(filters, batch, bias=params[1])
    sample = jax.random.bernoulli(key, lax.stop_gradient(hidden)).astype(batch.dtype)
    reconstruction = matmul(sample, filters) + offset[None]

    def compute_energy(visible: Array, hidden: Array) -> Array:
        hidden = lax.stop_gradient(hidden)
        coupling = jnp.sum(matmul(hidden.T, visible) * params[0])
        coupling += jnp.sum(hidden * params[1][None])
        return (0.5 * jnp.sum((visible - params[2][None]) ** 2) - coupling) / len(batch)

    surrogate = compute_energy(batch, hidden)
    reconstructed_hidden = encoders.sigmoid(filters, reconstruction, bias=bias)
    surrogate -= compute_energy(reconstruction, reconstructed_hidden)
    surrogate += weight * compute_activation_divergence(hidden, target)
    error = jnp.sum((batch - reconstruction) ** 2) / len(batch)
    return error + (surrogate - lax.stop_gradient(surrogate))
