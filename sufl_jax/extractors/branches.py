"""Parallel extractors whose features are concatenated, and their fitting function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

from sufl_jax import registry
from sufl_jax.core.binding import STATIC, check_options
from sufl_jax.core.patches import Shape, format_shape
from sufl_jax.core.progress import Progress, ignore_progress, resolve_progress, set_context
from sufl_jax.core.random import derive_key
from sufl_jax.core.sample_kind import (
    DECLARED_LAYOUT,
    KINDS,
    SampleLayout,
    get_declared_layout,
    resolve_kind,
)
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.validation import AnyArray
from sufl_jax.extractors.base import Advice, Extractor
from sufl_jax.extractors.custom import as_extractor
from sufl_jax.extractors.layer import get_layers
from sufl_jax.extractors.pooling import Pooling
from sufl_jax.inputs.preparation import prepare_training
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.optimize.callbacks import accepts_callback
from sufl_jax.preprocessing.normalization import normalize_rows


@jax.tree_util.register_static
@dataclass(frozen=True)
class View:
    """A central crop of shape `crop`, downsampled to `size`; both are (height, width)."""

    crop: Shape
    size: Shape

    def __call__(self, image: Float[Array, "H W C"]) -> Float[Array, "h w C"]:
        top, left = (image.shape[0] - self.crop[0]) // 2, (image.shape[1] - self.crop[1]) // 2
        image = image[top : top + self.crop[0], left : left + self.crop[1]]
        return image if self.size == self.crop else Pooling("gaussian", self.size)(image)


@set_summary_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Branch:
    """The features of `inner` on an optional `view`, averaged over `turns` rotations (1, 2 or 4).

    The feature vector is scaled to the L2 norm `weight`, unless `weight` is None.
    """

    name: str = field(metadata=STATIC)
    view: View | None
    inner: Extractor
    weight: ArrayLike | None = 1.0
    turns: int = field(default=1, metadata=STATIC)

    def __call__(self, image: Float[Array, "*space C"]) -> Float[Array, " F"]:
        cropped = self.view(image) if self.view else image
        if self.turns == 1:
            features = self.inner(cropped)
        else:
            rotated = jnp.stack([jnp.rot90(cropped, k) for k in range(0, 4, 4 // self.turns)])
            features = lax.map(lambda rotation: self.inner(rotation), rotated).mean(axis=0)
        features = features.ravel().astype(jnp.float32)
        return features if self.weight is None else self.weight * normalize_rows(features)

    def describe_view(self, image_size: Shape) -> str:
        """Format the crop (relative to `image_size`), resolution, pooling grid and weight."""
        assert self.view is not None
        is_full = self.view.crop == image_size
        crop = "whole" if is_full else f"central {format_shape(self.view.crop)}"
        grid = getattr(get_layers(self)[-1].pooling, "grid", None)
        cells = f", {format_shape(grid)} cells" if grid else ""
        return f"{crop} at {format_shape(self.view.size)}{cells}, weight {self.weight:.2f}"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Branches(Extractor):
    """An extractor that concatenates the features of its `branches`.

    `inputs` describes the accepted samples, and `advice` contains the classifier defaults.
    """

    inputs: InputSpec
    branches: tuple[Branch, ...]
    advice: Advice = Advice()  # noqa: RUF009 (it is frozen)

    @property
    def patch_size(self) -> Shape:
        return self.inputs.shape[:-1]

    def get_workload(self, shape: Shape) -> int:
        return max(each.inner.get_workload(each.inner.inputs.shape) for each in self.branches)

    def describe_settings(self) -> dict[str, str]:
        first, space = self.branches[0], self.inputs.shape[:2]
        mirroring = {"mirroring": first.inner.describe_settings().get("mirroring", "no")}
        if first.view is None:
            names = {"branches": ", ".join(each.name for each in self.branches)}
            return names | (mirroring if mirroring["mirroring"] == "yes" else {})
        views = {f"branch {each.name}": each.describe_view(space) for each in self.branches}
        augmentation = {1: "none", 2: "half turns", 4: "quarter turns"}[first.turns]
        resolution = {"resolution": format_shape(space)}
        return resolution | views | mirroring | {"augmentation": augmentation}

    def __call__(self, image: Float[Array, "*space C"]) -> Float[Array, " F"]:
        return jnp.concatenate([branch(image) for branch in self.branches])


@accepts_callback
def fit_branches(
    key: Array,
    samples: Shaped[AnyArray, "n ..."],
    branches: Mapping[str, Mapping[str, Any]] | Sequence[Mapping[str, Any]] = (),
    *,
    progress: Progress = ignore_progress,
    **shared: Any,
) -> Branches:
    """Fit one extractor per branch to `samples`, and return their concatenation.

    `branches` is a list of option dicts, or a dict of them by name; each overrides `shared`. The
    option `recipe` is a name or a function, by default `"paper"`. If all branches pool moments,
    their features are L2-normalized per branch; otherwise the classifier standardizes them.

    Raises ValueError if `branches` is empty, an option is unknown, or the sample kinds differ.

    >>> images = np.random.default_rng(0).random((9, 8, 8))
    >>> sizes = [{"patch_size": 3}, {"patch_size": 5}]
    >>> both = fit_branches(jax.random.key(0), images, sizes, num_filters=2, learner="random")
    >>> both(images[0, ..., None]).shape
    (16,)
    """
    configs = branches if isinstance(branches, Mapping) else dict(enumerate(branches, 1))
    if not configs or not all(isinstance(overrides, Mapping) for overrides in configs.values()):
        raise ValueError(
            f"branches must be dicts of options, such as [{{'patch_size': 4}}], got {branches!r}"
        )
    recipes: list[tuple[Callable[..., Any], dict[str, Any]]] = []
    for name, overrides in configs.items():
        options = {"recipe": "paper", **shared, **overrides}
        recipes.append((registry.find_component("recipe", options.pop("recipe")), options))
        check_options(*recipes[-1], f"the branch {name}")
    padded = get_declared_layout(np.shape(samples)).padded
    kinds = {
        registry.resolve_recipe(recipe).kind
        or resolve_kind(np.shape(samples), None, options.get("patch_size"))
        for recipe, options in recipes
    }
    rank = KINDS.index("signal" if "signal" in kinds else kinds.pop())
    (samples, inputs), extractors = prepare_training(samples, (1,) * rank), []
    layout = SampleLayout(inputs.shape, inputs.kind, padded)
    for index, (recipe, options) in enumerate(recipes):
        resolve_progress(progress)("learning branches", index, len(configs))
        with set_context(DECLARED_LAYOUT, layout):
            extractor = recipe(derive_key(key, index), samples, **options)
            extractors.append(as_extractor(extractor, inputs.shape))
    if any(each.inputs.shape != inputs.shape for each in extractors):
        raise ValueError(
            f"all branches must use the same sample kind: image or signal, of shape {inputs.shape}"
        )
    advice, *others = {replace(each.advice, may_choose=False, recipe=None) for each in extractors}
    advice = Advice() if others else advice
    weight = None if advice.standardize else 1.0
    pairs = zip(configs, extractors, strict=True)
    return Branches(inputs, tuple(Branch(str(n), None, each, weight) for n, each in pairs), advice)
