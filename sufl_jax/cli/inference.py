"""The commands that apply a saved model to new samples or recordings."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sufl_jax.cli.arguments import get_reader_options
from sufl_jax.cli.output import write_csv
from sufl_jax.data.samples import Samples, read_samples
from sufl_jax.data.signals.windows import take_windows
from sufl_jax.data.sources import resolve_path
from sufl_jax.evaluation.outcome import estimate_proportion
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.extraction import extract_features
from sufl_jax.inputs.recordings import get_windowing, is_recording_path, read_model_recordings
from sufl_jax.pipeline.model import REFIT_MESSAGE, Answers, Model, aggregate_timelines
from sufl_jax.pipeline.timeline import Timeline
from sufl_jax.reporting.summary import NOVELTY_COLUMNS, PREDICTION_COLUMNS, format_predictions
from sufl_jax.runtime import memory
from sufl_jax.serialization import model_file


def transform(args: Namespace) -> None:
    """Write the features of `args.data` to `args.out` (`.npy` or CSV), or to stdout."""
    model = _load_model(args, ".csv", ".npy")
    samples = (_read_windows if _find_recordings(args, model) else _read_samples)(args, model)
    out = args.out if args.out and args.out.suffix.lower() == ".npy" else None
    features = np.asarray(
        extract_features(model.extractor, samples.x, out=out, progress=args.progress)
    )
    if out is None:
        header = ["sample", *(f"feature{i}" for i in range(features.shape[1]))]
        values = (row for chunk in memory.iterate_chunks(features) for row in chunk)
        rows = ([name, *row] for name, row in zip(samples.names, values, strict=True))
        write_csv(args.out, header, rows)


def predict(args: Namespace) -> None:
    """Write the label, probability and novelty score of each sample or recording in `args.data`."""
    model, progress = _load_model(args, ".csv"), args.progress
    if _find_recordings(args, model):
        return _predict_recordings(args, model)
    if args.timeline or args.plot:
        raise ValueError(
            f"--timeline and --plot require a signal model and recordings as DATA, got {args.data}"
        )
    samples = _read_samples(args, model)
    if model.svm is None:
        novelty, labels = model.novelty(samples.x, progress=progress), np.zeros(0)
        rows = format_predictions(samples.names, Answers(labels, labels, novelty), model.classes)
        write_csv(args.out, NOVELTY_COLUMNS, rows)
        return _print_novel_count(args, novelty, "samples")
    if model.is_calibrated:
        answers = model.answers(samples.x, progress=progress)
        labels = answers.labels
        rows = format_predictions(samples.names, answers, model.classes)
        write_csv(args.out, PREDICTION_COLUMNS, rows)
    else:
        labels = model.predict(samples.x, progress=progress)
        warnings.warn(REFIT_MESSAGE, stacklevel=1)
        write_csv(args.out, PREDICTION_COLUMNS[:2], zip(samples.names, labels, strict=True))
    if samples.labels is not None:
        _print_accuracy(args, model, labels, samples.labels, "samples")


def _predict_recordings(args: Namespace, model: Model) -> None:
    true_labels = []

    def iterate_recordings() -> Iterator[tuple[str, np.ndarray]]:
        for name, values, label in _read_recordings(args, model):
            true_labels.append(label)
            yield name, values

    timelines = model.timelines(iterate_recordings(), args.progress)
    columns = PREDICTION_COLUMNS if model.svm else NOVELTY_COLUMNS
    if args.plot:
        from sufl_jax import plots

        plots.save_figure(plots.plot_timelines(timelines, model.classes.tolist()), args.plot)
    if args.timeline:
        rows = (row for t in timelines for row in _format_window_rows(t, model.classes))
        write_csv(args.timeline, ["sample", "start", "seconds", *columns[1:]], rows)
    answers = aggregate_timelines(timelines)
    predictions = format_predictions([t.name for t in timelines], answers, model.classes)
    pairs = zip(predictions, timelines, strict=True)
    rows = ([*row, len(t.starts), int(np.sum(t.novelty > 1))] for row, t in pairs)
    write_csv(args.out, [*columns, "windows", "novel_windows"], rows)
    if model.svm is None:
        return _print_novel_count(args, answers.novelty, "recordings")
    _print_accuracy(args, model, answers.labels, true_labels, "recordings")


def _format_window_rows(timeline: Timeline, classes: np.ndarray) -> Iterator[list[object]]:
    answers = Answers(timeline.labels, timeline.probabilities, timeline.novelty)
    rows = format_predictions(timeline.starts, answers, classes)
    for start, row in zip(timeline.starts.tolist(), rows, strict=True):
        seconds = round(start / timeline.rate, 6) if timeline.rate else ""
        yield [timeline.name, start, seconds, *row[1:]]


def _print_novel_count(args: Namespace, novelty: Any, unit: str) -> None:
    summary = f"{np.sum(novelty > 1):,} of {len(novelty):,} {unit} are novel"
    print(summary, file=sys.stdout if args.out else sys.stderr)


def _print_accuracy(
    args: Namespace, model: Model, labels: np.ndarray, expected: ArrayLike, unit: str
) -> None:
    if (is_known := np.isin(expected, model.classes.astype(str))).any():
        accuracy = estimate_proportion((labels.astype(str) == expected)[is_known])
        scope = f"{is_known.sum():,} of {len(is_known):,} {unit} whose class the model knows"
        print(f"accuracy {accuracy} on the {scope}", file=sys.stdout if args.out else sys.stderr)


def load_saved_object(args: Namespace) -> Any:
    """Deserialize the file `args.model`, with the custom functions in `args.functions`."""
    for file in args.functions:
        args.files.run_file(file)
    return model_file.load(args.model, functions=args.files.functions)


def _load_model(args: Namespace, *extensions: str) -> Model:
    if args.out and args.out.suffix.lower() not in extensions:
        raise ValueError(f"--out must end in {' or '.join(extensions)}, got {args.out}")
    item = load_saved_object(args)
    model = item if isinstance(item, Model) else Model(item, None)
    if not isinstance(model.extractor, Extractor):
        raise ValueError(f"{args.model} contains a {type(item).__name__}, not a model or extractor")
    return model


def _read_samples(args: Namespace, model: Model) -> Samples:
    inputs = model.extractor.inputs
    layout: dict[str, Any] = {"shape": inputs.shape, "columns": model.columns or inputs.columns}
    layout |= {"pictures": inputs.pictures, "default_label": model.label}
    return read_samples(args.data, args.data_dir, **layout, **get_reader_options(args))


def _find_recordings(args: Namespace, model: Model) -> Path | None:
    inputs = model.extractor.inputs
    path = resolve_path(args.data, args.data_dir) if len(inputs.shape) == 2 else None
    return path if path and is_recording_path(path, inputs.shape, inputs.recordings) else None


def _read_recordings(args: Namespace, model: Model) -> Iterator[tuple[str, np.ndarray, str]]:
    paths = [path] if (path := _find_recordings(args, model)) else []
    options = get_reader_options(args)
    return read_model_recordings(
        paths, model.extractor.inputs, default_label=model.label, **options
    )


def _read_windows(args: Namespace, model: Model) -> Samples:
    window, windowing = model.extractor.inputs.shape[0], get_windowing(model.extractor.inputs)
    windows, names = [], []
    for name, values, _ in _read_recordings(args, model):
        starts = windowing.compute_starts(values, window)
        windows.append(take_windows(windowing.pad_to_window(values, window), starts, window))
        names += [f"{name}@{start}" for start in starts]
    return Samples(memory.concatenate_rows(windows), names)
