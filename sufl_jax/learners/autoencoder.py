"""The sparse autoencoder."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from sufl_jax import encoders
from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.products import matmul
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.validation import AnyArray, get_array_module
from sufl_jax.learners.minibatch import run_adam
from sufl_jax.learners.result import Encoder, Result, init_learner
from sufl_jax.learners.traits import declares
from sufl_jax.optimize.callbacks import Callback, accepts_callback


def needs_sign_split(filters: Float[Array, "K D"]) -> bool:
    """Return whether `filters` `[K, D]` has K < 2D, which is less than one filter per signed axis.

    A sparse unit responds to one sign only, so the encoder then also applies the negated filters.
    """
    return len(filters) < 2 * filters.shape[1]


def make_hidden_encoder(filters: Float[Array, "K D"], bias: Float[Array, " K"]) -> Encoder:
    """Return the sigmoid encoder with `bias`, sign-split if `needs_sign_split(filters)`."""
    return bind(encoders.sigmoid, bias=bias, split=needs_sign_split(filters))


def init_sparse_biases(num_filters: int, target: float) -> Float[Array, " K"]:
    """Return `num_filters` biases b such that `sigmoid(b)` equals the activation `target`."""
    if not validation.is_traced(target) and not 0 < target < 1:
        raise ValueError(f"target_activation must be between 0 and 1, not {target!r}")
    xp = get_array_module(target)
    return xp.full(num_filters, xp.log(target / (1 - target)), jnp.float32)


def compute_activation_divergence(
    activations: Float[Array, "n K"], target: Array
) -> Float[Array, ""]:
    """Return the summed KL divergence between `target` and the column means of `activations`."""
    mean = jnp.clip(activations.mean(axis=0), 1e-6, 1 - 1e-6)
    on, off = jnp.log(target / mean), jnp.log((1 - target) / (1 - mean))
    return jnp.sum(target * on + (1 - target) * off)


@declares(whiten=True, encoder=encoders.sigmoid)
@accepts_callback
def learn_autoencoder(
    key: Array,
    patches: Float[AnyArray, "N D"],
    num_filters: int,
    *,
    target_activation: float = 0.035,
    sparsity_weight: float = 5.0,
    weight_decay: float = 3e-3,
    learning_rate: float = 0.01,
    max_steps: int = 30,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Train a sigmoid layer and a linear decoder on `patches` `[N, D]` with Adam.

    The loss is half the squared error, plus `weight_decay / 2` times the squared weights, plus
    `sparsity_weight` times the KL divergence of the mean activations from `target_activation`. Each
    of the `max_steps` steps processes 100 minibatches. The `Result` has the sigmoid layer as its
    encoder, which also outputs the codes of the negated filters if `num_filters` < 2D.
    """
    validation.check_positive(sparsity_weight, "sparsity_weight", or_zero=True)
    validation.check_positive(weight_decay, "weight_decay", or_zero=True)
    start, rows = init_learner(key, patches, num_filters)
    filters = start / math.sqrt(rows.shape[1])
    biases = init_sparse_biases(num_filters, target_activation)
    params = filters, biases, 0 * filters, rows.mean(axis=0)
    settings = target_activation, 1.0 * sparsity_weight, 1.0 * weight_decay
    loss = bind(_compute_loss, settings=settings)
    solution = run_adam(key, loss, params, rows, learning_rate, max_steps, progress)
    (filters, bias, _, _), history, status, *_ = solution
    return Result(filters, make_hidden_encoder(filters, bias), history, status)


def _compute_loss(params: PyTree, key: Array, batch: Array, *, settings: PyTree) -> Array:
    filters, bias, decoder, offset = params
    target, sparsity_weight, weight_decay = settings
    hidden = encoders.sigmoid(filters, batch, bias=bias)
    error = jnp.sum((matmul(hidden, decoder) + offset[None] - batch) ** 2) / len(batch)
    decay = weight_decay * (jnp.sum(filters**2) + jnp.sum(decoder**2))
    return 0.5 * (error + decay) + sparsity_weight * compute_activation_divergence(hidden, target)
