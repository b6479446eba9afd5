"""Plots of filters, losses, confusion matrices and timelines.

Each function returns a Matplotlib `Figure`, which a notebook displays. No display is required.
"""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sufl_jax.core.patches import Shape, Size, expand_size
from sufl_jax.core.validation import check_integer
from sufl_jax.evaluation.outcome import Outcome
from sufl_jax.extractors.dilated import TAPS, Dilated
from sufl_jax.extractors.layer import Layer
from sufl_jax.extractors.pcanet import PCANet
from sufl_jax.learners.result import Result
from sufl_jax.optimize.callbacks import name_aux_values
from sufl_jax.optimize.loop import Solution
from sufl_jax.pipeline.timeline import Timeline
from sufl_jax.runtime.atomic_files import atomic_write

__all__ = ["plot_confusion", "plot_filters", "plot_loss", "plot_timelines", "save_figure"]

MAX_FILTERS = 1600
MAX_CURVES = 64
MAX_RECORDINGS = 6
MAX_TICK_LABELS = 40


class _NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()


def save_figure(figure: Figure, path: str | Path) -> bytes:
    """Write `figure` to `path`, whose extension selects the format; return the written bytes."""
    figure.savefig(content := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=110)
    with atomic_write(path) as file:
        file.write(content.getvalue())
    return content.getvalue()


def create_figure(width: float = 6, height: float = 4) -> tuple[Figure, Axes]:
    """Return a figure of `width` by `height` inches and its single axes."""
    figure = _NotebookFigure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots()


def find_layers(item: Any) -> list[Any]:
    """Return the parts with filters of a model, extractor, result or fitted transformer `item`."""

    def has_filters(node: object) -> bool:
        return isinstance(node, Layer | PCANet | Dilated | Result)

    nodes = jax.tree.leaves(getattr(item, "extractor_", item), is_leaf=has_filters)
    return [*filter(has_filters, nodes)]


def _describe_item(item: Any) -> str:
    inner = getattr(item, "extractor", None)
    return f"this {type(item).__name__}" + (f"'s {type(inner).__name__} extractor" if inner else "")


def plot_filters(item: Any, *, layer: int = 0, patch_size: Size | None = None) -> Figure:
    """Plot filters as tiles for images, curves for signals, or a heat map for tables.

    Args:
        item: A `Model`, an extractor, a fitted scikit-learn transformer, or a learner's `Result`.
        layer: The layer's index, counted through all branches. Tiles show three channels as
            colors, and otherwise the first channel.
        patch_size: For a `Result` only: the patches' size, `(w,)` for signals or `()` for a table.
            By default it is a gray or color square if the filters' length allows, or else `()`.

    Raises:
        ValueError: `item` has no such layer, or `patch_size` does not match its filters.
    """
    if not (layers := find_layers(item)):
        raise ValueError(
            f"{_describe_item(item)} has no filters to plot; "
            "pass a model or extractor with learned filters, or a learner's Result"
        )
    if check_integer(layer, "layer", 0) >= len(layers):
        raise ValueError(f"layer must be below the layer count {len(layers)}, got {layer}")
    part = layers[layer]
    if np.ndim(part.filters) != 2 + isinstance(part, Dilated):
        raise ValueError(f"filters of shape {np.shape(part.filters)} are a batch; select one fit")
    weights = np.asarray(part.filters).reshape(-1, part.filters.shape[-1])[:MAX_FILTERS]
    window = _get_window(part, patch_size)
    whitening = part.preprocessing.whitening if isinstance(part, Layer) else None
    if whitening is not None and whitening.matrix.shape[0] != whitening.matrix.shape[1]:
        weights = weights @ np.asarray(whitening.matrix).T  # back from principal axes to pixels
    weights = weights / (np.abs(weights).max(axis=1, keepdims=True) + 1e-30)
    weights = weights.reshape(len(weights), *window, -1)
    figure, axes = create_figure(6, 6)
    if not window:
        axes.imshow(weights, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        axes.set(xlabel="column", ylabel="filter")
        return figure
    if len(window) == 1:
        side = math.ceil(math.sqrt(len(weights[:MAX_CURVES])))
        for index, curves in enumerate(weights[:MAX_CURVES]):
            axes.set_prop_cycle(None)
            positions = np.linspace(0, 0.9, len(curves)) + index % side
            axes.plot(positions, 0.45 * curves - index // side, linewidth=0.8)
    else:
        tiles = weights if weights.shape[-1] == 3 else weights[..., :1]
        mosaic = _build_mosaic(tiles / 2 + 0.5)
        axes.imshow(mosaic, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()
    return figure


def _get_window(part: Any, patch_size: Size | None) -> Shape:
    """Return the shape of a filter of `part` without channels; a `Result` does not store it."""
    if not isinstance(part, Result):
        if patch_size is not None:
            raise ValueError(f"patch_size applies only to a Result, not a {type(part).__name__}")
        return (TAPS,) if isinstance(part, Dilated) else part.patch_size
    width = part.filters.shape[-1]
    if patch_size is None:
        sides = {channels: math.isqrt(width // channels) for channels in (1, 3)}
        return next(((s, s) for c, s in sides.items() if s > 2 and c * s * s == width), ())
    if len(window := expand_size(patch_size, "patch_size")) > 2 or width % math.prod(window):
        raise ValueError(f"patch_size {window} does not match filters of length {width}")
    return window


def _build_mosaic(tiles: Float[np.ndarray, "K h w C"]) -> Float[np.ndarray, "H W C"]:
    columns = math.ceil(math.sqrt(len(tiles)))
    padded = np.pad(tiles, [(0, -len(tiles) % columns), (1, 0), (1, 0), (0, 0)])
    grid = padded.reshape(-1, columns, *padded.shape[1:]).swapaxes(1, 2)
    image = grid.reshape(grid.shape[0] * grid.shape[1], -1, tiles.shape[-1])
    return np.pad(image, [(0, 1), (0, 1), (0, 0)])


def plot_loss(item: Any) -> Figure:
    """Plot the loss against the step, with one panel for it and for each scalar aux value.

    `item` is as in `plot_filters`, or the result of `minimize`. Each layer that took steps has one
    curve. Raises ValueError if there is none, as for PCA, random filters and the recipe `signal`.
    """
    panels: dict[str, dict[int, np.ndarray]] = {}
    for index, part in enumerate([item] if isinstance(item, Solution) else find_layers(item)):
        if np.size(history := getattr(part, "history", ())):
            for name, values in ({"loss": history} | name_aux_values(part.aux)).items():
                if np.ndim(values) == np.ndim(history):  # a batch from `vmap` has several curves
                    rows = np.reshape(values, (-1, np.shape(history)[-1]))
                    panels.setdefault(name, {})[index] = rows.T
    if not panels:
        raise ValueError(f"{_describe_item(item)} has no loss history to plot")
    figure = _NotebookFigure(figsize=(6, 2 + 2 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (name, curves) in zip(column, panels.items(), strict=True):
        for index, values in curves.items():
            axes.plot(values, marker=".", color=f"C{index}")[0].set_label(f"layer {index}")
        axes.set_ylabel(escape_label(name), parse_math=False)
    column[-1].set_xlabel("step")
    if len(panels["loss"]) > 1:
        column[0].legend()
    return figure


def plot_confusion(outcome: Outcome) -> Figure:
    """Plot the confusion matrix of `outcome` from `cross_validate`, with true classes as rows."""
    if not isinstance(outcome, Outcome):
        raise ValueError(f"outcome must be a sufl.Outcome, not a {type(outcome).__name__}")
    classes, counts = outcome.confusion()
    figure, axes = create_figure(7, 6)
    figure.colorbar(axes.imshow(counts, cmap="Blues"))
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= MAX_TICK_LABELS:
        names = [escape_label(name) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
    return figure


def plot_timelines(timelines: Timeline | Sequence[Timeline], classes: Sequence[object]) -> Figure:
    """Plot the probabilities and novelty of up to six `timelines` of a model with `classes`."""
    timelines = [timelines] if isinstance(timelines, Timeline) else timelines[:MAX_RECORDINGS]
    count, height = len(timelines), 0.16 * min(len(classes), MAX_TICK_LABELS)
    figure = _NotebookFigure(figsize=(9, count * (1.8 + height)), layout="constrained")
    ratios = [0.6 + height, 0.8] if len(classes) else [1.0]  # no classes: only the novelty panel
    panels = figure.subplots(len(ratios) * count, squeeze=False, height_ratios=ratios * count)
    for timeline, axes in zip(timelines, panels.reshape(count, -1), strict=True):
        upper, lower, novelty = axes[0], axes[-1], timeline.novelty
        times = timeline.starts / (timeline.rate or 1)
        edges = np.append(times, times[-1] + (np.diff(times).max() if len(times) > 1 else 1))
        title = escape_label(timeline.name[-40:])
        if len(classes):
            rows, probabilities = np.arange(len(classes) + 1) - 0.5, timeline.probabilities
            mesh = upper.pcolorfast(edges, rows, probabilities.T, cmap="Blues", vmin=0, vmax=1)
            figure.colorbar(mesh, ax=upper, label="probability", pad=0.01)
            title += f": {escape_label(timeline.verdict)}"
            lower.sharex(upper)
            upper.tick_params(labelbottom=False)
        upper.set_title(title, parse_math=False)
        if 0 < len(classes) <= MAX_TICK_LABELS:
            upper.set_yticks(range(len(classes)), [*map(escape_label, classes)], parse_math=False)
        lower.stairs(novelty, edges, color="black", baseline=None)
        lower.stairs(novelty * (novelty > 1), edges, color="C3", alpha=0.4, fill=True)
        lower.axhline(1, color="C3", linewidth=0.8)
        unit = "seconds" if timeline.rate else "time steps"
        lower.set(ylabel="novelty", xlabel=f"window start ({unit})")
    return figure


def escape_label(name: object) -> str:
    """Truncate `name`, and replace characters missing from the bundled font with code points."""
    return "".join(c if ord(c) < 0x0530 else f"U+{ord(c):X} " for c in str(name)[:40]).strip()
