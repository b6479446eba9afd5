"""The result type and the initialization that all learners use."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from sufl_jax.core import random, validation
from sufl_jax.core.binding import convert_to_pytree
from sufl_jax.core.sharding import shard_rows
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.validation import AnyArray
from sufl_jax.optimize.status import Status

Encoder = Callable[..., Array]


@set_summary_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Result:
    """Learned `filters` `[K, D]` and their `encoder`, called as `encoder(filters, patches)`.

    The encoder's bound options contain any other learned values. `history` is the loss per step,
    `status` is the termination status, and `snapshots` maps selected steps to their filters.
    `params` contains all optimized parameters, and `aux` the objective's auxiliary outputs per
    step.
    """

    filters: Float[Array, "K D"]
    encoder: Encoder
    history: Float[AnyArray, " steps"] = field(default_factory=lambda: np.zeros(0))
    status: Status = Status.CONVERGED
    snapshots: dict[int, Float[Array, "K D"]] = field(default_factory=dict)
    params: PyTree = None
    aux: PyTree = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "encoder", convert_to_pytree(self.encoder))
        if type(self.status) is str:
            object.__setattr__(self, "status", Status(self.status))


Learner = Callable[..., Result]


def init_learner(
    key: Array,
    patches: Float[AnyArray, "N D"],
    num_filters: int,
    init: Float[AnyArray, "K D"] | Result | None = None,
    *,
    sharded: bool = False,
) -> tuple[Float[Array, "K D"], Float[Array, "N D"]]:
    """Return `num_filters` initial filters from `init` or `key`, and `patches` as float32.

    If `sharded`, `patches` is sharded across all devices, for `minimize` or `run_updates`.
    """
    patches = validation.check_matrix(patches, "the patches")
    rows = shard_rows(patches) if sharded else jnp.asarray(patches, jnp.float32)
    return init_filters(key, patches, num_filters, init), rows


def init_filters(
    key: Array, patches: AnyArray, num_filters: int, init: AnyArray | Result | None = None
) -> Float[Array, "K D"]:
    """Return `init` as validated float32 filters, or N(0, 1) filters if it is None."""
    shape = validation.check_integer(num_filters, "num_filters"), patches.shape[-1]
    if init is None:
        return random.draw_normal(key, shape)
    filters = init.filters if isinstance(init, Result) else init
    filters = validation.check_matrix(filters, "the initial filters")
    if filters.shape != shape:
        raise ValueError(
            f"init: the initial filters have shape {filters.shape}, "
            f"expected (num_filters, D) = {shape}"
        )
    return jnp.asarray(filters, jnp.float32)
