"""Encoders trained to predict lasso codes: LISTA, and predictive sparse decomposition."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from sufl_jax import encoders
from sufl_jax.coding.lasso import Atoms, build_lasso_problem, solve_rows
from sufl_jax.coding.proximal import Lasso, compute_step_size, take_accelerated_step
from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.progress import Progress, ignore_progress
from sufl_jax.core.tiling import get_rows_per_tile, map_tiles
from sufl_jax.core.validation import AnyArray
from sufl_jax.learners.minibatch import run_adam
from sufl_jax.learners.result import Encoder, Result, init_learner
from sufl_jax.learners.traits import declares
from sufl_jax.optimize.callbacks import Callback, accepts_callback
from sufl_jax.preprocessing.normalization import normalize_rows

INFERENCE_STEPS = 12


@accepts_callback
def train_lista(
    key: Array,
    dictionary: Atoms,
    patches: Float[AnyArray, "N D"],
    *,
    steps: int = 2,
    l1_weight: float | None = None,
    nonnegative: bool | None = None,
    learning_rate: float = 0.05,
    max_steps: int = 20,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Train a `lista` encoder of `steps + 1` layers to predict the lasso codes of `patches`.

    `patches` has shape `[N, D]`. `dictionary`, `l1_weight` and `nonnegative` are as in
    `sparse_code`. Each of the `max_steps` steps processes 100 minibatches with Adam. Returns a
    `Result` with the unchanged atoms and the trained encoder.
    """
    problem = build_lasso_problem(dictionary, l1_weight, nonnegative)
    atoms, layers = problem.dictionary, validation.check_integer(steps, "steps", 0) + 1
    rows = jnp.asarray(validation.check_matrix(patches, "the patches"), jnp.float32)
    targets = map_tiles(
        lambda tile: solve_rows(tile, problem, 1e-4)[0], rows, get_rows_per_tile(len(atoms))
    )
    loss, params = bind(_compute_code_error, problem=problem), _init_lista(atoms, layers)
    rate = learning_rate / rows.shape[1] ** 0.5  # proportional to the entries of a unit row
    solution = run_adam(key, loss, params, (rows, targets), rate, max_steps, progress)
    params, history, status, *_ = solution
    return Result(atoms, _build_encoder(params, problem), history, status)


@partial(jax.jit, static_argnums=1)
def _init_lista(atoms: Array, layers: int) -> tuple[Array, Array]:
    """Return `layers` copies of the unit-norm `atoms`, and thresholds equal to 1.

    This parameterization makes the learning rate independent of the scale of `atoms`.
    """
    return jnp.stack([normalize_rows(atoms)] * layers), jnp.ones((layers, len(atoms)), jnp.float32)


@jax.jit
def _build_encoder(params: PyTree, problem: Lasso) -> Encoder:
    directions, thresholds = params
    norms = jnp.sqrt(jnp.sum(problem.dictionary**2, axis=1) + 1e-12)[None]
    gain = 0.5 * min(1.0, directions.shape[2] / directions.shape[1]) ** 0.5 / norms
    return bind(
        encoders.lista,
        matrices=directions * gain[..., None],
        thresholds=thresholds * gain / norms,
        l1_weight=problem.l1_weight,
        nonnegative=problem.nonnegative,
    )


def _compute_code_error(params: PyTree, key: Array, batch: PyTree, *, problem: Lasso) -> Array:
    rows, targets = batch
    codes = _build_encoder(params, problem)(problem.dictionary, rows)
    return jnp.sum((codes - targets) ** 2) / len(rows)


@declares(whiten=True, encoder=encoders.lista, in_layer=bind(encoders.lista, split=True))
@accepts_callback
def learn_psd(
    key: Array,
    patches: Float[AnyArray, "N D"],
    num_filters: int,
    *,
    l1_weight: float = 1.0,
    nonnegative: bool = False,
    prediction_weight: float = 0.5,
    steps: int = 0,
    learning_rate: float = 0.01,
    max_steps: int = 10,
    callback: Callback | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Learn unit-norm atoms D and an encoder f from `patches` by predictive sparse decomposition.

    The loss is `½‖x - hD‖² + l1_weight ‖h‖₁ + ½ prediction_weight ‖h - f(x)‖²` at the optimal codes
    h. f is `lista` with `steps + 1` layers. Each of the `max_steps` steps processes 100
    minibatches with Adam. The `Result` has atoms `[num_filters, D]` and f as its encoder.
    """
    validation.check_positive(prediction_weight, "prediction_weight")
    atoms, rows = init_learner(key, patches, num_filters)
    problem = build_lasso_problem(normalize_rows(atoms), l1_weight, nonnegative)
    loss = bind(_compute_psd_loss, problem=problem, coupling=1.0 * prediction_weight)
    params = _init_lista(atoms, validation.check_integer(steps, "steps", 0) + 1)
    (atoms, params), history, status, *_ = run_adam(
        key, loss, (problem.dictionary, params), rows, learning_rate, max_steps, progress
    )
    problem = Lasso(normalize_rows(atoms), problem.l1_weight, problem.nonnegative)
    return Result(problem.dictionary, _build_encoder(params, problem), history, status)


def _compute_psd_loss(
    params: PyTree, key: Array, batch: Array, *, problem: Lasso, coupling: Array
) -> Array:
    problem = Lasso(normalize_rows(params[0]), problem.l1_weight, problem.nonnegative)
    fixed = lax.stop_gradient(problem)
    predicted = _build_encoder(params[1], fixed)(fixed.dictionary, batch)
    # The loss is stationary in the optimal codes, so their solver needs no gradient.
    codes = _infer_codes(fixed, batch, lax.stop_gradient(predicted), coupling)
    mismatch = 0.5 * coupling * jnp.sum((codes - predicted) ** 2, axis=1)
    return jnp.mean(problem.compute_loss(batch, codes) + mismatch)


def _infer_codes(problem: Lasso, batch: Array, predicted: Array, coupling: Array) -> Array:
    """Return the codes of `batch` that minimize the PSD loss, by FISTA from `predicted`."""
    size = 1 / (1 / compute_step_size(problem.dictionary) + coupling)
    root = jnp.sqrt(size * coupling)

    def update_codes(codes: Array) -> Array:
        correlation = problem.compute_correlation(batch, codes) + coupling * (predicted - codes)
        return problem.shrink_codes(codes + size * correlation, size)

    def take_step(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return take_accelerated_step(update_codes, *pair, (1 - root) / (1 + root))[0], pair[0]

    return lax.fori_loop(0, INFERENCE_STEPS, take_step, (predicted, predicted))[0]
