"""The commands that evaluate a method or cluster samples, and write a report."""

import json
import time
from argparse import Namespace
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from sufl_jax.cli import report
from sufl_jax.cli.arguments import (
    load_data,
    load_unlabeled_data,
    needs_high_resolution,
    parse_method_options,
    parse_sweep,
    parse_value,
)
from sufl_jax.cli.output import write_csv, write_json
from sufl_jax.cli.overwrite_policy import CLUSTER_FILES
from sufl_jax.core.validation import check_integer
from sufl_jax.data.signals.windows import get_source_names
from sufl_jax.data.sources import detect_format
from sufl_jax.evaluation.scoring import fit_and_score_model, run_cross_validation
from sufl_jax.pipeline.clustering import cluster_dataset
from sufl_jax.pipeline.fit import fit_dataset
from sufl_jax.reporting.summary import compute_metrics, format_hyperparameters, format_outcome
from sufl_jax.runtime.atomic_files import replace_files_atomically
from sufl_jax.runtime.outputs import REPORTS


def run(args: Namespace) -> None:
    """Evaluate the method in `args` on the test set or on `args.cv` folds; report the scores."""
    data = load_data(args, split=args.cv is None)
    options = parse_method_options(args, data)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    key, progress = jax.random.key(args.seed), args.progress
    if args.cv is None:
        model, outcome = fit_and_score_model(key, data, progress, options)
    else:
        model, outcome = run_cross_validation(key, data, args.cv, args.seed, progress, options)
        model = fit_dataset(key, data, progress, options) if args.out else model
    model = replace(model, label=vars(args).get("label"))
    metrics = compute_metrics(model, outcome, len(data.x_train)) | {"folds": args.cv}
    protocol = f"{args.cv}-fold" if args.cv else "test"
    metrics["seconds"] = round(time.perf_counter() - args.started, 2)
    summary = f"{protocol} accuracy {metrics['test_accuracy']:.2%} in {metrics['seconds']:.1f} s"
    lines = [summary, *format_outcome(outcome), *format_hyperparameters(model)]
    try:
        print(json.dumps(metrics) if args.json else "\n".join(lines), flush=True)
    finally:  # write the report even if stdout is a closed pipe
        if args.out:
            test_samples = data.in_stretches(args.cv).x_train if args.cv else data.x_test
            title = f"{args.data}: {protocol} results"
            with replace_files_atomically(args.out, REPORTS["run"]) as directory:
                report.write_report(directory, args, model, outcome, test_samples, title)
                write_json(directory / "metrics.json", metrics)


def cluster(args: Namespace) -> None:
    """Group the samples of `args.data` into `args.clusters` clusters; write them to `args.out`."""
    from sufl_jax.reporting.page import write_cluster_page

    check_integer(args.clusters, "--clusters")
    is_directory = detect_format(args.data, args.data_dir)[0] in ("images", "recordings")
    data = load_unlabeled_data(args, **{"folders_are_classes": True} if is_directory else {})
    sources = get_source_names(data).tolist()
    indices = {name: index for index, name in enumerate(dict.fromkeys(sources))}
    source_indices = np.array([indices[name] for name in sources])
    key, progress = jax.random.key(args.seed), args.progress
    options = parse_method_options(args, data)
    result = cluster_dataset(key, data, source_indices, args.clusters, progress, options)
    columns = indices, result.clusters.tolist(), result.typicality.astype(float).round(4).tolist()
    args.out.mkdir(parents=True, exist_ok=True)
    with replace_files_atomically(args.out, CLUSTER_FILES) as directory:
        table, page = (directory / name for name in CLUSTER_FILES)
        write_csv(table, ["file", "cluster", "typicality"], zip(*columns, strict=True))
        write_cluster_page(page, f"{args.data}: clusters", result, [*indices], data, source_indices)
    sizes = ", ".join(map(str, np.bincount(result.clusters)))
    print(f"cluster sizes: {sizes}", *(f"saved {args.out / n}" for n in CLUSTER_FILES), sep="\n")


def ablate(args: Namespace) -> None:
    """Run the ablation study in `args`, print the result table and save it to `args.out`."""
    from sufl_jax import ablation

    load_dataset = cache(partial(load_data, args))
    data = load_dataset(detailed=needs_high_resolution(args))
    study: dict[str, Any] = {
        "seeds": range(args.seed, args.seed + args.seeds),
        "cache": args.out / "cells",
        "job": args.job,
        "scores": [parse_value(name, args.files) for name in args.scores],
        "progress": args.progress,
    }
    if args.at_steps:
        if args.variant or args.on_test or args.sweep or args.labels_per_class or args.raw:
            raise ValueError(
                "--at-steps cannot be combined with "
                "--variant, --on-test, --sweep, --labels-per-class or --raw"
            )
        options = parse_method_options(args, data)
        table = ablation.accuracy_by_step(load_dataset, args.at_steps, **study, **options)
    else:
        specs = args.variant or [["" if args.sweep else "default"]]
        variants = {spec[0]: parse_method_options(args, data, spec[1:]) for spec in specs}
        if len(variants) < len(specs) or any(len(spec) == 1 and "=" in spec[0] for spec in specs):
            raise ValueError(f"each --variant requires a unique NAME before OPTION=VALUE: {specs}")
        study |= {name: vars(args)[name] for name in ("on_test", "labels_per_class", "raw")}
        table = ablation.ablate(load_dataset, variants, sweep=parse_sweep(args, data), **study)
    if args.job:
        summary = {"job": args.job, "cells": str(study["cache"])}
        print(json.dumps(summary) if args.json else f"saved this job's cells in {study['cache']}")
        return
    try:
        print(json.dumps(table.to_dict()) if args.json else table, flush=True)
    finally:
        table.save(args.out)
