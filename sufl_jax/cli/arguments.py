"""Conversion of parsed arguments to datasets and method options."""

import ast
import re
from argparse import Namespace
from collections.abc import Container, Sequence
from typing import Any

from sufl_jax.cli.parser import READER_OPTIONS, build_method_parser, parse_path, parse_size
from sufl_jax.cli.user_files import UserFiles
from sufl_jax.core.sample_kind import resolve_kind
from sufl_jax.data import Dataset, load
from sufl_jax.data.dataset import TargetFormat
from sufl_jax.data.samples import load_unlabeled
from sufl_jax.data.tables.columns import drop_non_features
from sufl_jax.inputs.preparation import check_time_axis
from sufl_jax.pipeline.options import get_declared_kind, requires_high_resolution
from sufl_jax.pipeline.transfer import get_target_format
from sufl_jax.registry import COMPONENTS
from sufl_jax.serialization import model_file

MIN_SIGNAL_LENGTH = 8  # a row with fewer columns is one time step of several sensors
RESERVED_NAMES = re.compile(
    "key|data|samples|images|labels|unlabeled|progress|defaults|groups|shape|layout|source"
)
SWITCHES = {"true": "", "yes": "", "on": "", "false": "no-", "no": "no-", "off": "no-"}


def get_reader_options(args: Namespace) -> dict[str, Any]:
    """Return the data reader's options that are set in `args`."""
    return {name: value for name, value in vars(args).items() if name in READER_OPTIONS}


def load_data(args: Namespace, *, split: bool = True, detailed: bool | None = None) -> Dataset:
    """Load the dataset `args.data`, with a train/test split if `split` is true."""
    detailed = needs_high_resolution(args) if detailed is None else detailed
    options: dict[str, Any] = {"detailed": detailed, "target": load_target_format(args)}
    options |= get_reader_options(args)
    seed = 0 if args.command == "ablate" else args.seed  # all seeds of an ablation share a split
    return load(args.data, args.data_dir, seed=seed, split=split, **options)


def load_unlabeled_data(args: Namespace, **options: Any) -> Dataset:
    """Load `args.data` without labels, with the reader's `options` added to those in `args`."""
    target, options = load_target_format(args), get_reader_options(args) | options
    detailed = needs_high_resolution(args)
    data = load_unlabeled(args.data, args.data_dir, detailed=detailed, target=target, **options)
    data = data._replace(kind=args.kind)
    return data if target else drop_non_features(data, options.get("keep", ()), args.data)


def load_target_format(args: Namespace) -> TargetFormat | None:
    """Return the input format of the saved model `args.recipe`, or None for another recipe."""
    return get_target_format(_load_recipe(vars(args).get("recipe"), args))


def _load_recipe(recipe: Any, args: Namespace) -> Any:
    """Return the saved model or extractor if `recipe` is its path, and otherwise `recipe`."""
    is_name = not isinstance(recipe, str) or recipe in COMPONENTS["recipe"]
    if is_name or ".py:" in recipe.lower():
        return recipe
    if not ((path := parse_path(recipe)).is_file() or path.suffix):
        return recipe  # a misspelled name, for which the registry lists the alternatives
    for file in args.functions:
        args.files.run_file(file)
    item = model_file.load(path, functions=args.files.functions)
    if get_target_format(item) is None:
        raise ValueError(f"{recipe} contains a {type(item).__name__}, not a model or extractor")
    return item


def needs_high_resolution(args: Namespace) -> bool:
    """Return whether `args` selects the `auto` recipe, which uses a higher image resolution."""
    arguments = _get_method_arguments(args)
    if args.command == "ablate":
        arguments.setdefault("recipe", "paper")
    is_built_in = arguments.get("recipe", "auto") in COMPONENTS["recipe"]
    return is_built_in and requires_high_resolution(arguments)


def _get_method_arguments(args: Namespace) -> dict[str, Any]:
    names = {action.dest for action in build_method_parser()._actions}
    return {name: value for name, value in vars(args).items() if name in names}


def parse_method_options(
    args: Namespace, data: Dataset, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the `fit_model` options in `args`, updated by the `OPTION=VALUE` `overrides`."""
    parser, samples = build_method_parser(), data.x_train
    flags = parser._option_string_actions
    variant_args = parser.parse_args(
        [_convert_to_flag(assignment, flags) for assignment in overrides]
    )
    options: dict[str, Any] = {}
    for arguments in (_get_method_arguments(args), vars(variant_args)):
        settings = [setting.partition("=") for setting in arguments.pop("set", ())]
        options |= arguments
        options |= {n: parse_value(arguments[n], args.files) for n in COMPONENTS if n in arguments}
        for name, is_pair, text in settings:
            if not is_pair or RESERVED_NAMES.fullmatch(name):
                raise ValueError(f"expected NAME=VALUE for an option of the method, got {name!r}")
            options[name.replace("-", "_")] = parse_value(text, args.files)
    if args.command == "ablate":
        options.setdefault("recipe", "paper")
    if "recipe" in options:
        options["recipe"] = _load_recipe(options["recipe"], args)
    size = options.get("patch_size")
    kind = resolve_kind(samples.shape, args.kind or ("signal" if data.recordings else None), size)
    if get_target_format(options.get("recipe")):
        pass  # the extractor validates the samples
    elif not data.recordings and (kind == "signal" or get_declared_kind(options) == "signal"):
        check_time_axis(samples, min_length=MIN_SIGNAL_LENGTH)
    elif kind == "table" and size:
        raise ValueError(
            f"a table has no patches; remove --patch-size (got {size}), or add --kind signal"
        )
    return options | ({"kind": args.kind} if args.kind else {})


def parse_sweep(args: Namespace, data: Dataset) -> dict[str, list[object]]:
    """Return the values of each `OPTION=A,B` in `args.sweep`, keyed by Python parameter name."""
    sweep, flags = {}, build_method_parser()._option_string_actions
    for assignment in args.sweep:
        name, _, values = assignment.partition("=")
        flag = flags.get(f"--{name.replace('_', '-')}")
        option = flag.dest if flag else name.replace("-", "_")
        sweep[option] = [
            parse_method_options(args, data, [f"{name}={v}"])[option] for v in values.split(",")
        ]
    return sweep


def _convert_to_flag(assignment: str, flags: Container[str]) -> str:
    name, _, value = assignment.partition("=")
    name = name.replace("_", "-")
    if f"--{name}" not in flags:
        return f"--set={assignment}"
    if f"--no-{name}" in flags and value.lower() in SWITCHES:
        return f"--{SWITCHES[value.lower()]}{name}"
    return f"--{name}={value}" if value else f"--{name}"


def parse_value(text: str, files: UserFiles) -> Any:
    """Parse `text` as `FILE.py:NAME`, a size such as `3x4`, a boolean, a literal or a string."""
    if ".py:" in text.lower():
        return files.find_function(text)
    if re.fullmatch(r"\d+x\d+", text):
        return parse_size(text)
    if text.lower() in SWITCHES:
        return not SWITCHES[text.lower()]
    try:
        return None if text.lower() == "none" else ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text
