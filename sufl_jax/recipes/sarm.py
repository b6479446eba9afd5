"""SARM: a stack of unrolled sparse codes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Array, Shaped

from sufl_jax import encoders
from sufl_jax.core.binding import bind
from sufl_jax.core.patches import (
    Size,
    add_channel_axis,
    expand_size,
    get_default_patch_size,
    get_map_shape,
)
from sufl_jax.core.validation import AnyArray, check_integer
from sufl_jax.extractors.layer_fit import Defaults
from sufl_jax.extractors.pooling import Pooling
from sufl_jax.extractors.stack import Stack, fit_stack
from sufl_jax.learners.result import Learner

LEARNER_OPTIONS = {"nonnegative": True, "max_steps": 10}


def fit_sarm(
    key: Array,
    images: Shaped[AnyArray, "n ..."],
    *,
    depth: int = 2,
    arm_steps: int = 2,
    convolutional: bool = False,
    all_layers: bool = True,
    num_filters: int = 128,
    patch_size: Size | None = None,
    window: Size = 2,
    learner: str | Learner = "dictionary",
    **options: Any,
) -> Stack:
    """Fit `depth` nonnegative k-ARM layers (k = `arm_steps`, overcomplete) to `images`.

    The filter count starts at `num_filters` and doubles per layer. Gaussian pooling with a square
    root scales the map side by 1/3 in the first layer and by 3/4 in later layers. A later layer
    with K filters whitens each `window` onto K/4 principal components. `pooling`, `grid` and
    `power` apply to the last layer.

    Args:
        convolutional: Use convolutional sparse coding in the first layer.
        all_layers: Also output the earlier layers' maps, pooled on the last layer's grid.
    """
    size = get_default_patch_size(np.shape(images)) if patch_size is None else patch_size
    patch = expand_size(size, "patch_size")
    space, rank = add_channel_axis(images, patch).shape[1:-1], len(patch)
    stride = expand_size(options.get("stride", 1), "stride", rank)
    steps = check_integer(arm_steps, "arm_steps", 0)
    layers: list[dict[str, Any]] = []
    for level in range(check_integer(depth, "depth")):
        filters = check_integer(num_filters, "num_filters") * 2**level
        is_convolutional = convolutional and not level
        encoder = encoders.convolutional_arm if is_convolutional else encoders.arm
        positions = get_map_shape(space, patch, stride)
        space = tuple(max(math.ceil(n * (0.75 if level else 1 / 3)), min(n, 4)) for n in positions)
        layer: dict[str, Any] = {"num_filters": filters, "patch_size": patch, "stride": stride}
        layer["defaults"] = Defaults(bind(encoder, steps=steps, nonnegative=True), LEARNER_OPTIONS)
        if not is_convolutional:
            layer["components"] = options.get("components", max(1, filters // (4 if level else 2)))
        if rank:
            layer |= {"pooling": "gaussian", "grid": space, "power": 0.5}
        layers.append(layer)
        patch = tuple(map(min, expand_size(window, "window", rank), space, strict=True))
        stride = (1,) * rank
    last: dict[str, Any] = {n: options.pop(n) for n in ("pooling", "grid", "power") if n in options}
    if rank and isinstance(last.get("pooling", ""), str):
        layers[-1]["grid"] = tuple(min(3 if rank == 2 else 1, n) for n in positions)
    else:
        layers[-1] |= {"grid": None, "power": 1.0}
    layers[-1] |= last
    stack = fit_stack(key, images, layers, learner=learner, **options)
    cells = getattr(stack.layers[-1].pooling, "grid", None)
    if not (all_layers and cells):
        return stack
    return replace(stack, summaries=(Pooling("gaussian", cells),) * (depth - 1))
