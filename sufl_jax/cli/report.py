"""The files that ``sufl run --out`` writes."""

import warnings
from argparse import Namespace
from pathlib import Path

import jax
import numpy as np

from sufl_jax.cli.output import get_object_settings, write_csv, write_json
from sufl_jax.evaluation.outcome import Outcome
from sufl_jax.pipeline.model import Model
from sufl_jax.reporting.summary import PREDICTION_COLUMNS, format_predictions
from sufl_jax.serialization import model_file


def write_report(
    directory: Path,
    args: Namespace,
    model: Model,
    outcome: Outcome,
    samples: np.ndarray,
    title: str,
) -> None:
    """Write the report for `outcome` on `samples` to `directory`, except `metrics.json`."""
    from sufl_jax import plots
    from sufl_jax.reporting.page import write_page

    arguments = {k: v for k, v in vars(args).items() if k not in ("started", "files", "progress")}
    settings = {"arguments": arguments, "jax": jax.__version__} | get_object_settings(model)
    write_json(directory / "settings.json", settings)

    predictions = format_predictions(outcome.names, outcome.answers, model.classes)
    rows = ([*row, true] for row, true in zip(predictions, outcome.true, strict=True))
    write_csv(directory / "predictions.csv", [*PREDICTION_COLUMNS, "true"], rows)
    classes, counts = outcome.confusion()
    rows = ([name, *row] for name, row in zip(classes, counts, strict=True))
    write_csv(directory / "confusion.csv", ["true \\ predicted", *classes], rows)

    figures, layers = {"confusion": plots.plot_confusion(outcome)}, plots.find_layers(model)
    if layers:
        figures["filters"] = plots.plot_filters(model)
    if layers and len(getattr(layers[0], "history", ())):
        figures["loss"] = plots.plot_loss(layers[0])
    images = {name: plots.save_figure(figures[name], directory / f"{name}.png") for name in figures}
    write_page(directory / "report.html", title, model, outcome, samples, images)
    try:
        model_file.save(directory / "model.sufl", model, functions=args.files.functions)
    except ValueError as error:  # the other report files are useful without the model
        warnings.warn(f"model.sufl was not saved: {error}", stacklevel=1)
