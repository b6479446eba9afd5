"""The `fit`, `export` and `inspect` commands. Each function is named after its command."""

import json
from argparse import Namespace
from dataclasses import replace

import jax

from sufl_jax.cli.arguments import (
    load_data,
    load_unlabeled_data,
    parse_method_options,
)
from sufl_jax.cli.inference import load_saved_object
from sufl_jax.cli.output import format_settings_tree, get_object_settings
from sufl_jax.pipeline.fit import fit_dataset
from sufl_jax.reporting.summary import format_hyperparameters
from sufl_jax.serialization import model_file


def fit(args: Namespace) -> None:
    key, progress = jax.random.key(args.seed), args.progress
    data = load_unlabeled_data(args) if args.no_labels else load_data(args, split=False)
    model = fit_dataset(key, data, progress, parse_method_options(args, data))
    model = replace(model, label=vars(args).get("label"))
    model_file.save(args.out, model, functions=args.files.functions)
    print(f"saved {args.out}", *format_hyperparameters(model), sep="\n")


def export(args: Namespace) -> None:
    from sufl_jax.serialization import export

    print(
        json.dumps(
            export.export(args.out, load_saved_object(args)), ensure_ascii=False, default=str
        )
    )


def inspect(args: Namespace) -> None:
    item = load_saved_object(args)
    if args.out:
        from sufl_jax import plots

        if not plots.find_layers(item):
            raise ValueError(f"{args.model} contains no layer with filters to plot")
        plots.save_figure(plots.plot_filters(item), args.out)
    description = get_object_settings(item)
    print(
        json.dumps(description, default=str)
        if args.json
        else format_settings_tree(description).rstrip()
    )
