"""Plots of ablation results."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sufl_jax.plots import create_figure, escape_label

Interval = tuple[float, float | None]  # a mean and its margin, as fractions
Curves = Mapping[object, Sequence[tuple[object, Interval]]]


def plot_curves(curves: Curves, label: str, axes: Axes | None, *, by_step: bool) -> Axes:
    """Plot `curves` on `axes` against the step count if `by_step`, else the label budget."""
    axes = axes or create_figure()[1]
    for name, points in curves.items():
        rows = [(x, 100 * mean, 100 * (margin or 0)) for x, (mean, margin) in points]
        ticks, means, margins = np.array(rows).T
        axes.errorbar(ticks, means, margins, marker="o", label=escape_label(name))
    if by_step:
        axes.axhline(means[0], color="gray", linestyle="--", label="random filters (step 0)")
    axes.set_xscale("symlog", linthresh=5)
    axes.set_xticks(ticks, [f"{tick:.0f}" for tick in ticks])
    axes.set_xlabel("step" if by_step else "labels per class")
    axes.set_ylabel(label, parse_math=False)
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    return axes


def create_difference_figure(
    differences: Sequence[Interval], colors: Sequence[str], reference: str
) -> Axes:
    """Plot `differences` in the right panel of a new figure, and return the empty left panel."""
    figure = Figure(figsize=(9, 1.2 + 0.32 * len(differences)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    _plot_intervals(differences, colors, f"minus {escape_label(reference)} (points)", right)
    right.axvline(0, color="black", linewidth=0.6)
    return left


def plot_scores(
    scores: Mapping[str, Interval], colors: Sequence[str], label: str, axes: Axes
) -> None:
    """Plot the mean and confidence interval of each variant in `scores` on `axes`."""
    _plot_intervals(scores.values(), colors, label, axes)
    axes.set_yticks(range(len(scores)), map(escape_label, scores), parse_math=False)
    axes.set_ylim(len(scores) - 0.5, -0.5)


def _plot_intervals(
    intervals: Iterable[Interval], colors: Sequence[str], label: str, axes: Axes
) -> None:
    for row, (mean, margin) in enumerate(intervals):
        axes.errorbar(100 * mean, row, xerr=100 * (margin or 0), fmt="o", color=colors[row])
    axes.set_xlabel(label, parse_math=False)
