"""Evaluate the final recipes on the test set, and plot accuracy against time.

Each time covers a complete ``sufl run``. The second seed of ``best`` extracts its features
once for both classifiers. A rerun resumes; delete the result file and `--cells` to start again.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import sufl_jax as sufl
from experiments.benchmarks.whole_run import measure_run
from experiments.common import build_study_parser, run_missing, show_progress
from sufl_jax import plots
from sufl_jax.inputs.training_rows import TrainingRows, augment_samples
from sufl_jax.pipeline.classification import fit_classifier

FAST, BEST, KERNEL = ["--recipe", "fast"], ["--recipe", "best"], ["--classifier", "kernel"]
COMMANDS = {
    "fast": (FAST, 3),
    "fast, random filters": ([*FAST, "--learner", "random"], 1),
    "best, linear": (BEST, 1),
    "best, with the kernel": ([*BEST, *KERNEL], 1),
}
CLASSIFIER_LABELS = {"svm": "best, linear", "kernel": "best, with the kernel"}
PUBLISHED = {
    "SoftHebb": 80.3,
    "kernel network, Mairal 2016": 85.8,
    "Myrtle-10 kernel": 89.8,
    "SimCLR, ResNet-18": 90.7,
    "Myrtle kernel, 20-fold augmented": 91.2,
    "BYOL, ResNet-18": 92.6,
}
THIRY = 79 * 3600, 86.9


def measure_command(directory, options, seed):
    return measure_run("cifar10", directory, *options, "--seed", seed)


def evaluate_control(directory, seed):
    run = measure_command(directory, [*BEST, "--learner", "random"], seed)
    return {"test_accuracy": run["test_accuracy"]}


def evaluate_best(directory, seed, _run_index):
    """Return the test accuracy of both classifiers of `best`, from one extraction."""
    data, key = sufl.data.load("cifar10", directory), jax.random.key(seed)
    method = sufl.make_method("best", mirror=True)
    classes, targets = np.unique(data.y_train, return_inverse=True)
    network, plain = method.extractor(key, data.x_train), TrainingRows(data.x_train, targets, None)
    augmented = augment_samples(key, plain, method.copies, network.patch_size)
    extract, results = partial(sufl.extract_features, network, dtype=np.float16), {}
    with tempfile.TemporaryDirectory() as temporary:
        train = extract(augmented.samples, out=Path(temporary, "train.npy"))
        test = extract(data.x_test, out=Path(temporary, "test.npy"))
        for name, rows in {"svm": augmented, "kernel": plain}.items():
            classifier = sufl.make_method("best", name).classifier
            features = train[: len(rows.targets)]
            fit = fit_classifier(
                classifier, network, features, rows, classes, progress=show_progress
            )
            accuracy = np.mean(sufl.predict(fit, test) == data.y_test)
            results[name] = {"test_accuracy": float(accuracy)}
    return results


def plan_runs(directory):
    runs = {
        name: (partial(measure_command, directory, options), count)
        for name, (options, count) in COMMANDS.items()
    }
    runs["best, random filters"] = partial(evaluate_control, directory), 1
    runs["best, seed 1"] = partial(evaluate_best, directory, 1), 1
    return runs


def plot_accuracy_against_time(results):
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, accuracy in PUBLISHED.items():
        axes.axhline(accuracy, color="gray", linewidth=0.6, linestyle=":")
        axes.annotate(name, (8e5, accuracy), color="gray", size=8, ha="right", va="bottom")
    axes.plot(*THIRY, "s", color="gray")
    axes.annotate("Thiry 2021, 4 GPUs", THIRY, (0, 6), textcoords="offset points", ha="center")
    plotted = {name: results.get(name, []) for name in COMMANDS}
    for run in results.get("best, seed 1", []):
        for key, name in CLASSIFIER_LABELS.items():
            plotted[name] = [*plotted[name], run[key]]
    plotted = {name: runs for name, runs in plotted.items() if runs}
    for name, runs in plotted.items():
        point = runs[0]["seconds"], 100 * statistics.mean(run["test_accuracy"] for run in runs)
        axes.plot(*point, "o", color="C1" if "random" in name else "C0")
        side = {"ha": "right", "xytext": (-6, -3)} if "best" in name else {"xytext": (6, -3)}
        axes.annotate(name, point, textcoords="offset points", **side)
    axes.set(xscale="log", xlim=(10, 1e6), ylabel="CIFAR-10 test accuracy (%)")
    axes.set_xticks([60, 600, 3600, 36_000, 360_000], ["1 min", "10 min", "1 h", "10 h", "100 h"])
    axes.set_xlabel("total run time; dotted lines are published results without a timing")
    return figure


if __name__ == "__main__":
    parser = build_study_parser(__doc__)
    parser.add_argument("--only", default="", help="only runs whose name contains this text")
    args = parser.parse_args()
    if results := run_missing(plan_runs(args.data_dir), args, "recipes"):
        plots.save_figure(plot_accuracy_against_time(results), args.results / "recipes.png")
