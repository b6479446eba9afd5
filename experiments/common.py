"""Shared code of the experiment scripts: arguments, machine description and result files."""

import argparse
import inspect
import json
import os
import platform
import sys
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import jax
import numpy as np

import sufl_jax as sufl
from sufl_jax.ablation.jobs import load_or_compute, select_cells
from sufl_jax.ablation.provenance import describe_environment
from sufl_jax.cli.parser import JOB_HELP, parse_job, parse_unsigned_integer
from sufl_jax.runtime.atomic_files import atomic_write, lock_path
from sufl_jax.runtime.checkpoints import compute_digest

RESULTS = Path(__file__).parent / "results"


def build_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-dir", help="a local copy of the data; otherwise it is downloaded")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the output directory")
    return parser


def build_study_parser(description, seeds=3):
    """Add the options of cluster jobs and, unless `seeds` is None, the seed count."""
    parser = build_parser(description)
    if seeds:
        parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--cells", default="runs/cells", help="cache directory for completed cells")
    parser.add_argument("--job", type=parse_job, metavar="I/N", help=JOB_HELP)
    seed_help = "compute only the cells of the I-th seed; a last run assembles the table"
    index = {"dest": "seed_index", "type": parse_unsigned_integer, "metavar": "I"}
    parser.add_argument("--seed", **index, help=seed_help)
    return parser


def build_image_parser(description):
    parser = build_parser(description)
    parser.add_argument("--generated", action="store_true", help="synthetic images, not CIFAR-10")
    parser.add_argument("--main-size", action="store_true", help="only the size with 800 filters")
    parser.add_argument("--small", action="store_true", help="small sizes, as a smoke test")
    return parser


def load_images(args):
    if args.generated:
        return generate_images(600 if args.small else 60_000)
    return sufl.data.load("cifar10", args.data_dir)


def generate_images(count):
    """Generate CIFAR-10-shaped data for timing: block noise plus a weak pattern per class."""
    rng = np.random.default_rng(0)
    labels, patterns = np.arange(count) % 10, rng.integers(8, size=(10, 32, 32, 3), dtype="u1")
    blocks = rng.integers(200, size=(len(labels), 8, 8, 3), dtype="u1").repeat(4, 1).repeat(4, 2)
    images = blocks + rng.integers(48, size=blocks.shape, dtype="u1") + patterns[labels]
    train_count = count * 5 // 6
    return sufl.Dataset(
        images[:train_count], labels[:train_count], images[train_count:], labels[train_count:]
    )


def compute_relative_error(actual, expected):
    return float(np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected))


def describe_machine():
    import cpuinfo

    cpu = cpuinfo.get_cpu_info()
    return {
        "cpu": f"{cpu['brand_raw']}, family {cpu.get('family')} model {cpu.get('model')}",
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "python": platform.python_version(),
    }


def write_results(directory, name, results, show=True):
    """Write `results`, the machine, the commit and the versions to `name.json` in `directory`."""
    environment = {n: v for n, v in describe_environment().items() if n in ("commit", "versions")}
    content = {"machine": describe_machine()} | environment | {"results": results}
    text = json.dumps(content, indent=1, ensure_ascii=False)
    with atomic_write(directory / f"{name}.json") as file:
        file.write(f"{text}\n".encode())
    if show:
        print(text)


def is_job(args):
    """Return whether this run only fills `args.cells`, and leaves the results to a last run."""
    return args.job is not None or args.seed_index is not None


def compute_runs(runs, args, name, published=()):
    """Return the results by title of each `(function, count)` in `runs`, or None in a job.

    `function` is called with 0, 1, ..., `count - 1`, except for the `(title, index)` pairs in
    `published`. Each result has its own file in `args.cells`, so jobs may run concurrently. The
    title, the index and the source code identify it.
    """
    cells = [(title, index) for title, (_, count) in runs.items() for index in range(count)]
    cells = [cell for cell in cells if args.seed_index in (None, cell[1])]
    results = {}
    for title, group in groupby(select_cells(cells, args.job), lambda cell: cell[0]):
        function = runs[title][0]
        script = Path(inspect.getfile(getattr(function, "func", function))).read_bytes().hex()
        for index in [cell[1] for cell in group if cell not in published]:
            digest = compute_digest((script, name, title, index), with_backend=False)
            path = Path(args.cells, f"cell-{digest}.json")
            identity = {"study": name, "title": title, "seed": index, "options": function}
            cell = load_or_compute(partial(Path, path), partial(function, index), identity)
            log_message(f"{title}, {index}: {cell['result']}")
            provenance = {"options": shorten_paths(cell["options"]), "on": cell["environment"]}
            results.setdefault(title, []).append(cell["result"] | provenance)
        jax.clear_caches()
    return None if is_job(args) else results


def shorten_paths(value):
    """Return the JSON `value` with each absolute path replaced by its last component."""
    if isinstance(value, dict):
        return {name: shorten_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(shorten_paths, value)]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def run_missing(runs, args, name):
    """Add the results of `runs` that the result file lacks; return them all, or None in a job.

    Only runs whose title contains `args.only` are computed.
    """
    path = args.results / f"{name}.json"

    def read_results():
        return json.loads(path.read_bytes())["results"] if path.exists() else {}

    runs = {title: run for title, run in runs.items() if vars(args).get("only", "") in title}
    previous = read_results()
    published = {(title, index) for title in previous for index in range(len(previous[title]))}
    if (computed := compute_runs(runs, args, name, published)) is None:
        return None
    with lock_path(path):  # a run with another `--only` may have added its titles
        results = read_results() | {t: previous.get(t, []) + new for t, new in computed.items()}
        if computed:
            write_results(args.results, name, results, show=False)
    return results


def log_message(message):
    print(message, file=sys.stderr, flush=True)


def show_progress(stage, done, total):
    log_message(f"{stage} {done}/{total}")


def get_study_options(args, first_seed=0):
    """Return the options of `ablate` for `args`. In a job, `ablate` then returns None."""
    indices = range(args.seeds) if args.seed_index is None else [args.seed_index]
    options = {"seeds": [first_seed + index for index in indices], "cache": args.cells}
    job = (args.job or (0, 1)) if is_job(args) else None
    return options | {"job": job, "progress": show_progress}


def publish_table(table, directory, name):
    """Save `table` as text, JSON and a plot without timings, and print it. A job passes None."""
    if table is None:
        return
    table = replace(table, over_samples=False)  # the docs compare methods on one fixed split
    table.plot(directory / f"{name}.png")
    (directory / f"{name}.txt").write_text(f"{table}\n", encoding="utf-8")
    numbers = table.to_dict()
    for variant in numbers["variants"].values():
        variant["cells"] = [{n: c[n] for n in (*table.scores, "C")} for c in variant["cells"]]
    write_results(directory, name, numbers, show=False)
    print(table)


def load_study_data(args, per_class=2000):
    """Load a fixed subset of CIFAR-10's training images; `ablate` validates on 20% of it."""
    return sufl.data.load("cifar10", args.data_dir).subset(per_class)


def load_view_study_data(args):
    """Split CIFAR-10's training images 20,000 to 39,999; the earlier ones chose the settings.

    3,000 are labeled, 2,000 others are the validation set in `x_test`, and 15,000 are unlabeled.
    """
    data = sufl.data.load("cifar10", args.data_dir)
    x, y = data.x_train[20_000:40_000], data.y_train[20_000:40_000]
    return sufl.Dataset(x[:3000], y[:3000], x[3000:5000], y[3000:5000], x[5000:])


def sample_whitened_patches(args, count):
    """Sample `count` contrast-normalized, whitened 6×6 patches from CIFAR-10."""
    images = sufl.data.load("cifar10", args.data_dir).x_train
    patches = sufl.sample_patches(jax.random.key(0), images, patch_size=6, num_patches=count)
    x = sufl.normalize_contrast(patches)
    return np.array(sufl.fit_whitening(x)(x))


def make_paper_variants(sizes):
    """Return variants with L2, plain and random filters for each filter count in `sizes`."""
    learners = {"L2": "l2-sparse-filtering", "plain": "sparse-filtering", "random": "random"}
    return {
        f"{label} K={size}": {"learner": learner, "num_filters": size}
        for size in sizes
        for label, learner in learners.items()
    }
