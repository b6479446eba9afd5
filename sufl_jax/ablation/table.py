"""Scores by variant and seed, summarized as means and paired differences."""

import io
import itertools
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit
from tabulate import tabulate

from sufl_jax.ablation import latex
from sufl_jax.core.validation import lookup_option
from sufl_jax.reporting.csv_writer import write_rows
from sufl_jax.runtime.atomic_files import atomic_write, replace_files_atomically

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

LOWER_IS_BETTER = re.compile(r"(?<![a-z])(loss|error)(?![a-z])", re.IGNORECASE)


class Estimate(NamedTuple):
    """A mean, and the half-width of its 95% confidence interval (None for a single seed)."""

    mean: float
    margin: float | None

    @classmethod
    def from_samples(cls, *series: Sequence[float] | Float[np.ndarray, " n"]) -> Estimate:
        """Return the mean of `series[0]`, with the t margins of `series` summed in quadrature."""
        if len(series[0]) < 2:
            return cls(float(np.mean(series[0])), None)
        usable = [v for v in series if len(v) > 1]
        margins = [stdtrit(len(v) - 1, 0.975) * np.std(v, ddof=1) / len(v) ** 0.5 for v in usable]
        return cls(float(np.mean(series[0])), float(np.linalg.norm(margins)))

    def format_percent(self, sign: str = "") -> str:
        """Format as percentage points, like `62.10 ± 0.31`, omitting a zero margin."""
        has_margin = self.margin is not None and self.margin > 1e-9
        margin = f" ± {max(0.01, 100 * (self.margin or 0)):.2f}" if has_margin else ""
        return f"{100 * self.mean:{sign}.2f}{margin}"


@dataclass(frozen=True)
class Table:
    """The result of `ablate`. ``print`` and notebooks display it as a table.

    ``cells[name]`` contains one record per seed, and ``controls[name]`` names the random control.
    The reference is the first variant at the same label budget. The 95% intervals cover the
    variation over seeds and, with ``over_samples``, over the scored samples. ``options[name]``
    describes a variant, and ``environments`` lists the distinct commits, versions and devices that
    computed the cells.
    """

    cells: dict[str, list[dict[str, Any]]]
    controls: dict[str, str]
    seeds: tuple[int, ...]
    scored_on: str
    steps: tuple[int, ...] = ()
    scores: tuple[str, ...] = ("accuracy",)
    settings: dict[str, dict[str, object]] = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)
    over_samples: bool = True
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    environments: list[dict[str, Any]] = field(default_factory=list)

    @property
    def reference(self) -> str:
        return next(iter(self.cells))

    def values(self, name: str, field: str = "accuracy") -> np.ndarray:
        """Return the score, ``seconds`` or ``C`` of the variant ``name`` for each seed."""
        return np.array([cell[field] for cell in self.cells[name]])

    def accuracy(self, name: str, score: str = "accuracy") -> Estimate:
        """Return the ``mean`` and ``margin`` of ``score`` for ``name``, as fractions."""
        return Estimate.from_samples(*self._collect_series(name, score))

    def difference(self, name: str, other: str | None = None, score: str = "accuracy") -> Estimate:
        """Return the paired difference of ``name`` minus ``other``, by default the reference."""
        other = other or self.references.get(name, self.reference)
        series = self._collect_series(name, score), self._collect_series(other, score)
        # Either variant may lack per-sample values.
        return Estimate.from_samples(*map(np.subtract, *series, strict=False))

    def _collect_series(self, name: str, score: str) -> list[np.ndarray]:
        """Return `score` of the variant `name` per seed and, if available, its per-sample means."""
        by_sample = [cell.get("samples", {}).get(score) for cell in self.cells[name]]
        has_samples = self.over_samples and all(values is not None for values in by_sample)
        return [self.values(name, score), *([np.mean(by_sample, axis=0)] if has_samples else [])]

    def _compute_estimates(self, name: str) -> dict[str, Estimate]:
        return {score: self.accuracy(name, score) for score in self.scores} | {
            "minus_reference": self.difference(name),
            "minus_control": self.difference(name, self.controls[name]),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return all results except the per-sample values, as a JSON-serializable dict."""
        variants = {
            name: {label: value._asdict() for label, value in self._compute_estimates(name).items()}
            | {"control": self.controls[name], "options": self.options.get(name, {})}
            | {"cells": [{n: v for n, v in cell.items() if n != "samples"} for cell in cells]}
            for name, cells in self.cells.items()
        }
        header = {"scored_on": self.scored_on, "seeds": self.seeds, "reference": self.reference}
        return header | {"variants": variants, "environments": self.environments}

    def to_frame(self, *, by_seed: bool = False) -> "pd.DataFrame":
        """Return a DataFrame with a row per variant or, with ``by_seed``, per variant and seed."""
        import pandas as pd

        rows = []
        for name, variant in self.to_dict()["variants"].items():
            row = {"name": name, **self.settings.get(name, {}), "control": variant["control"]}
            if by_seed:
                pairs = zip(self.seeds, variant["cells"], strict=True)
                rows += [row | {"seed": seed} | cell for seed, cell in pairs]
                continue
            for label, (mean, margin) in self._compute_estimates(name).items():
                row |= {label: mean, f"{label}_margin": margin}
            rows.append(row)
        return pd.DataFrame(rows).set_index("name")

    def to_csv(self) -> str:
        """Return `to_frame` as CSV text, with spreadsheet formulas escaped."""
        frame = self.to_frame().reset_index().astype(object)
        write_rows(text := io.StringIO(), [*frame], frame.where(frame.notna(), "").values.tolist())
        return text.getvalue()

    def to_latex(self, *, lower_is_better: Collection[str] | None = None) -> str:
        """Return a ``tabular`` for the booktabs package, with each budget's best scores in bold.

        A control is omitted if its results equal those of an earlier control.

        Args:
            lower_is_better: The names of the scores whose best value is the lowest. By default,
                those with the word ``loss`` or ``error``, as in scikit-learn's metrics.

        Raises:
            ValueError: A name in ``lower_is_better`` is not one of ``scores``.
        """
        if lower_is_better is None:
            lower_is_better = [*filter(LOWER_IS_BETTER.search, self.scores)]
        minimized = [lower_is_better] if isinstance(lower_is_better, str) else lower_is_better
        for score in minimized:
            lookup_option(score, dict.fromkeys(self.scores), "score")
        groups = self._group_distinct_rows()
        rows = {name: self._format_numbers(name) for group in groups for name in group}
        best: set[tuple[str, int]] = set()
        for group, (index, score) in itertools.product(groups, enumerate(self.scores)):
            means = {name: float(rows[name][index].split()[0]) for name in group}  # as displayed
            optimum = (min if score in minimized else max)(means.values())
            best |= {(name, index) for name in group if means[name] == optimum}
        columns = [
            latex.format_column(texts, [(name, index) in best for name in rows])
            for index, texts in enumerate(zip(*rows.values(), strict=True))
        ]
        cells = dict(zip(rows, zip(*columns, strict=True), strict=True))
        names = [f"{score} (%)" for score in self.scores]
        names = ["variant", *names, f"Δ {self._get_reference_variant()}", "Δ control"]
        body = [[[latex.escape_latex(name), *cells[name]] for name in group] for group in groups]
        return latex.format_tabular([*map(latex.escape_latex, names)], body)

    def _group_distinct_rows(self) -> list[list[str]]:
        """Return the row names for each label budget, without the controls that repeat another."""
        groups: dict[object, dict[object, str]] = {}
        for name, cells in self.cells.items():
            results = [[cell.get(field) for field in (*self.scores, "samples")] for cell in cells]
            identity = (str(results),) if self.controls[name] == name else name
            budget = self.settings.get(name, {}).get("labels_per_class")
            groups.setdefault(budget, {}).setdefault(identity, name)
        return [[*group.values()] for group in groups.values()]

    def _format_numbers(self, name: str) -> list[str]:
        """Format the scores of `name`, then its differences from its reference and its control."""
        others = self.references.get(name, self.reference), self.controls[name]
        row = [self.accuracy(name, score).format_percent() for score in self.scores]
        return row + [
            "" if name == o else self.difference(name, o).format_percent("+") for o in others
        ]

    def _get_reference_variant(self) -> object:
        return self.settings.get(self.reference, {}).get("variant", self.reference)

    def _format_table(self, style: str) -> str:
        rows = [[name, *self._format_numbers(name)] for name in self.cells]
        headers = ["variant", *(f"{score} %" for score in self.scores)]
        headers += [f"minus {self._get_reference_variant()}", "minus its random control"]
        return tabulate(rows, headers, tablefmt=style, disable_numparse=True)

    def _format_caption(self) -> str:
        sources = "seeds and samples" if self.over_samples else "seeds"
        seeds = ", ".join(map(str, self.seeds))
        return f"Means and 95% intervals over {sources}, on {self.scored_on} data; seeds {seeds}."

    def __str__(self) -> str:
        return f"{self._format_table('github')}\n\n{self._format_caption()}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"{self._format_table('html')}<p>{self._format_caption()}</p>"

    def plot(
        self, path: str | Path | None = None, *, ax: "Axes | None" = None, score: str = "accuracy"
    ) -> "Axes":
        """Plot ``score`` on ``ax`` or new axes and return them; save to ``path`` if it is set."""
        from sufl_jax import plots
        from sufl_jax.ablation import figures

        label = f"{plots.escape_label(score)} on {self.scored_on} data (%)"
        scores = {name: self.accuracy(name, score) for name in self.cells}
        budgets = [self.settings.get(name, {}).get("labels_per_class") for name in self.cells]
        if self.steps or any(budgets):
            curves: dict[object, list[tuple[object, Estimate]]] = {}
            for name, x in zip(self.cells, self.steps or budgets, strict=True):
                curve = "learned" if self.steps else self.settings[name]["variant"]
                curves.setdefault(curve, []).append((x, scores[name]))
            ax = figures.plot_curves(curves, label, ax, by_step=bool(self.steps))
        else:
            colors = ["gray" if self.controls[name] == name else "C0" for name in self.cells]
            if ax is None:
                differences = [self.difference(name, None, score) for name in self.cells]
                ax = figures.create_difference_figure(differences, colors, self.reference)
            figures.plot_scores(scores, colors, label, ax)
        if path is not None:
            plots.save_figure(ax.figure.figure, path)
        return ax

    def save(self, folder: str | Path, name: str = "ablation") -> None:
        """Write ``name.txt``, ``.json``, ``.csv``, ``.tex`` and ``.png`` to ``folder``."""
        as_json = json.dumps(self.to_dict(), indent=1, ensure_ascii=False)
        texts = {"txt": str(self), "json": as_json, "csv": self.to_csv(), "tex": self.to_latex()}
        base = Path(folder, name)
        names = [f"{base.name}.{extension}" for extension in (*texts, "png")]
        with replace_files_atomically(base.parent, names) as directory:
            for extension, text in texts.items():
                with atomic_write(directory / f"{base.name}.{extension}") as file:
                    file.write(f"{text.rstrip()}\n".encode())
            self.plot(directory / names[-1])
