"""Inference of the sample kind: table, signal or image."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from sufl_jax.core import validation

KINDS = ("table", "signal", "image")  # by the number of axes that a window slides along
RANKS = {"table": (2,), "signal": (2, 3), "image": (3, 4)}
MAX_ASPECT_RATIO = 8  # of an array [n, H, W] that is interpreted as gray images


class SampleLayout(NamedTuple):
    """The declared `kind` and `padded` flag of samples with the given `shape`."""

    shape: tuple[int, ...] = ()
    kind: str | None = None
    padded: bool = False


# A context variable reaches a built-in recipe inside a user's function, unlike an option.
DECLARED_LAYOUT: ContextVar[SampleLayout] = ContextVar("layout", default=SampleLayout())  # noqa: B039


def get_declared_layout(batch_shape: tuple[int, ...]) -> SampleLayout:
    """Return `DECLARED_LAYOUT` if its shape is `batch_shape[1:]`, else the default layout."""
    layout = DECLARED_LAYOUT.get()
    return layout if layout.shape == batch_shape[1:] else SampleLayout()


def resolve_kind(
    batch_shape: tuple[int, ...],
    kind: str | None = None,
    patch_size: Any = None,
    *,
    strict: bool = False,
) -> str:
    """Return `kind`, else the declared kind, else the kind from `patch_size` or `batch_shape`.

    Raises ValueError if the kind is incompatible with `batch_shape`, or if `strict` is true and
    `batch_shape` is ambiguous.
    """
    if kind := kind or get_declared_layout(batch_shape).kind:
        if len(batch_shape) not in validation.lookup_option(kind, RANKS, "kind"):
            raise ValueError(f"--kind {kind} does not fit samples of shape {batch_shape[1:]}")
        return kind
    if np.shape(patch_size) in [(1,), (2,)]:
        return KINDS[np.size(patch_size)]
    if len(batch_shape) != 3:
        return "table" if len(batch_shape) < 3 else "image"
    _, length, width = batch_shape
    if width == 1 or (length > MAX_ASPECT_RATIO * width and patch_size is None):
        return "signal"
    if strict and width > MAX_ASPECT_RATIO * length:
        raise ValueError(
            f"samples of shape {batch_shape[1:]} are ambiguous. For images, pass --kind image or "
            "kind='image'; if channels come first, use np.moveaxis(signals, 1, -1)"
        )
    return "image"
