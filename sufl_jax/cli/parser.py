"""The command-line parser. It imports neither JAX nor NumPy, so that `--help` is fast."""

import argparse
from collections.abc import Callable
from os.path import expanduser
from pathlib import Path
from typing import Any, NoReturn

from sufl_jax.core.spelling import format_suggestion
from sufl_jax.registry import COMPONENTS

DATA_HELP = (
    "digits, cifar10, mnist, fashion-mnist, smallnorb, casia, tfds:NAME, "
    "class directories of images or recordings, an .npz, a .ts or a CSV file"
)
METHOD_HELP = "The default recipe is auto; it is paper if any of these is set, and in ablate."
INPUT_HELP = "an image, a recording, a directory, an .npy, .npz, .gnt or CSV file, or a dataset"
SCORE_HELP = (
    "balanced-accuracy, nearest-neighbours, clustering, population-sparsity, lifetime-sparsity, "
    "dispersal, or FILE.py:NAME"
)
JOB_HELP = "compute only shard I of N of the cells; a last run without --job assembles the table"
READER_OPTIONS = (
    "label", "ignore", "keep", "unlabeled", "decimal", "encoding", "image_size", "classes",
    "stereo", "folders_are_classes", "groups", "variable", "window", "hop", "rate",
)  # fmt: skip


class Parser(argparse.ArgumentParser):
    """An argument parser that raises ValueError on usage errors and omits unset options."""

    def __init__(self, **options: Any) -> None:
        options |= {"allow_abbrev": False, "suggest_on_error": True}
        super().__init__(argument_default=argparse.SUPPRESS, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Reject unknown arguments here, where a command's own options can be suggested."""
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flags = [flag[2:] for flag in self._option_string_actions if flag.startswith("--")]
            names = [a.partition("=")[0].lstrip("-") for a in unknown if a.startswith("-")]
            hint = format_suggestion(names, flags, prefix="--")
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return namespace, unknown

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse_path(text: str) -> Path:
    """Parse `text` as a path and expand a leading `~`, which shells keep in `--out=~/file`."""
    return Path(expanduser(text))


def parse_size(text: str) -> int | tuple[int, ...]:
    """Parse `text`, such as `6` or `3x4`, as an integer or a tuple of dimensions."""
    sides = tuple(map(int, text.lower().replace("×", "x").split("x")))
    return sides if len(sides) > 1 else sides[0]


def parse_unsigned_integer(text: str) -> int:
    """Parse `text` as an unsigned 32-bit integer."""
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"expected an integer in 0..{2**32 - 1}, got {text}")
    return int(text)


def parse_job(text: str) -> tuple[int, int]:
    """Parse `text`, such as `0/8`, as a job's index and the number of jobs."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"expected I/N with 0 <= I < N, such as 0/8, got {text}")
    return int(index), int(count)


def parse_classes(text: str) -> int | list[str]:
    """Parse `text` as a class count, or as a list of single-character class names."""
    return int(text) if text.isascii() and text.isdigit() else [c for c in text if c not in ", "]


def build_method_parser() -> Parser:
    """Build the parser of method options, for a command or for one variant of an ablation."""
    parser = Parser(add_help=False)
    add = parser.add_argument_group("method", METHOD_HELP).add_argument
    switch = argparse.BooleanOptionalAction
    for kind, components in COMPONENTS.items():
        saved = "a saved model whose filters are reused, " * (kind == "recipe")
        add(f"--{kind}", metavar="NAME", help=f"{', '.join(components)}, {saved}or FILE.py:NAME")
    add("--filters", dest="num_filters", type=int, metavar="K", help="filter count; default 100")
    add("--patch-size", type=parse_size, metavar="W", help="W or HxW; default 6, 12 from 48 pixels")
    add("--stride", type=parse_size, metavar="S", help="window stride; default 1")
    add("--dilation", type=parse_size, metavar="D", help="spacing of filter taps; default 1")
    add("--padding", action=switch, help="pad the edges so that every position has a window")
    add("--patches", dest="num_patches", type=int, metavar="N", help="patch count; default 100,000")
    add("--steps", dest="max_steps", type=int, metavar="N", help="the learner's step limit")
    add("--weight-decay", type=float, metavar="LAMBDA", help="L2 penalty weight; default 0.01")
    add("--l1-weight", type=float, metavar="LAMBDA", help="for dictionary and psd; default 1")
    add("--contrast", action=switch, help="contrast normalization; default on for images")
    add("--whiten", action=switch, help="ZCA whitening; the default depends on the learner")
    add("--grid", type=parse_size, metavar="G", help="pooling grid size; default 2, for signals 1")
    add("--power", type=float, metavar="P", help="exponent applied to the pooled values")
    add("--components", type=int, metavar="D", help="maximum number of whitening axes")
    add("--num-views", type=int, metavar="V", help="views of each patch, for the objective")
    add("--embedding", action=switch, help="append a view-invariant projection")
    add("--mirror", action=switch, help="flip averaging in auto, fast, best; default: automatic")
    add(
        "--copies",
        type=parse_unsigned_integer,
        metavar="N",
        help="augmentations per sample; default 0",
    )
    add("--depth", type=int, metavar="N", help="layers of the sarm recipe; default 2")
    add("--arm-steps", type=int, metavar="K", help="k of the sarm recipe; default 2")
    add("-C", "--C", type=float, help="the SVM's C; default: selected on a validation set")
    add("--class-weight", choices=["balanced"], help="weight classes equally, as auto does")
    add("--set", action="append", metavar="NAME=VALUE", help="Python option or COMPONENT.NAME")
    return parser


def _add_data_arguments(parser: argparse.ArgumentParser, description: str) -> Callable[..., object]:
    parser.add_argument("data", type=expanduser, metavar="DATA", help=description)
    add = parser.add_argument_group("data").add_argument
    add("--data-dir", type=parse_path, default=None, metavar="DIR", help="a dataset's local copy")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a CSV file's decimal mark")
    add("--encoding", metavar="NAME", help="a CSV file's text encoding")
    add("--variable", metavar="PATTERN", help="a .mat file's arrays, as in '*DE_time'")
    add("--rate", type=float, metavar="HZ", help="sampling rate if unstated; a fit resamples to it")
    add("--folders-are-classes", action="store_true", help="no subdirectory is a split, like train")
    limit = parser.add_argument_group("resources").add_argument
    limit("--memory", metavar="SIZE", help="budget, such as 4GB; default 3/4 of the limit")
    limit("--checkpoints", type=parse_path, metavar="DIR", help="resume a killed run from DIR")
    return add


def _add_model_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument
    add("model", type=parse_path, metavar="MODEL")
    add("--functions", action="append", default=[], metavar="FILE.py", help="custom functions")
    return parser


def _build_training_parser() -> Parser:
    parser = Parser(add_help=False, parents=[build_method_parser()])
    add = _add_data_arguments(parser, DATA_HELP)
    add("--kind", choices=["image", "signal", "table"], default=None, help="default: by shape")
    add("--label", metavar="COLUMN", help="the CSV column with the labels")
    groups_help = "keep each group in one split; NAME is a column, an .npz array, or subfolders"
    add("--groups", nargs="?", const="subfolders", metavar="NAME", help=groups_help)
    add("--ignore", action="append", metavar="COLUMN", help="a CSV column to exclude")
    add("--keep", action="append", metavar="COLUMN", help="use a timestamp, ID or row number")
    unlabeled_help = "a directory of unlabeled files; for a CSV file, the label of unlabeled rows"
    add("--unlabeled", metavar="DIR|TEXT", help=unlabeled_help)
    functions_help = "the custom functions of a saved model that is the --recipe"
    add("--functions", action="append", default=[], metavar="FILE.py", help=functions_help)
    add("--window", type=int, metavar="N", help="window length for recordings, in time steps")
    add("--hop", type=int, metavar="N", help="window offset; default half a window")
    add("--image-size", type=int, metavar="S", help="resize a directory's images to SxS")
    add("--classes", type=parse_classes, help="CASIA: a class count, or the class characters")
    add("--stereo", action="store_true", help="small NORB: the two views as channels")
    add(
        "--seed", type=parse_unsigned_integer, default=0, metavar="S", help="random seed; default 0"
    )
    return parser


def build_parser() -> Parser:
    """Build the parser of all commands."""
    parser = Parser(prog="sufl", description="Learn image and signal features without labels.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, *parents: Parser) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=parents)

    training = _build_training_parser()
    as_json: dict[str, Any] = {"action": "store_true", "default": False, "help": "print JSON"}
    optional_path: dict[str, Any] = {"type": parse_path, "default": None}

    add = add_command("run", "fit a model and report test accuracy", training).add_argument
    add("--out", **optional_path, metavar="DIR", help="write report.html, predictions, the model")
    add("--cv", type=int, default=None, metavar="K", help="cross-validate on the training set")
    add("--json", **as_json)

    add = add_command("ablate", "compare variants over seeds", training).add_argument
    variant_help = "a name, then method options without dashes: --variant big filters=400 whiten"
    metavar = ("NAME", "OPTION=VALUE")
    add("--variant", nargs="+", action="append", default=[], metavar=metavar, help=variant_help)
    steps_help = "step counts at which to evaluate the filters"
    add(
        "--at-steps",
        type=parse_unsigned_integer,
        nargs="+",
        default=None,
        metavar="N",
        help=steps_help,
    )
    repeated: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--sweep", **repeated, metavar="OPTION=A,B", help="cross the variants with these values")
    add("--labels-per-class", **repeated, type=int, metavar="N", help="label budgets to evaluate")
    add("--scores", **repeated, metavar="NAME", help=SCORE_HELP)
    add("--raw", action="store_true", default=False, help="add the classifier on the raw samples")
    add("--seeds", type=int, default=3, metavar="N", help="seed count, from --seed on; default 3")
    add("--job", type=parse_job, default=None, metavar="I/N", help=JOB_HELP)
    add("--on-test", action="store_true", default=False, help="evaluate on the test set")
    add("--out", type=parse_path, default="runs/ablation", metavar="DIR", help="output directory")
    add("--json", **as_json)

    add = add_command("fit", "fit a model on all training data", training).add_argument
    add("--out", type=parse_path, required=True, metavar="MODEL", help="the file to write")
    add("--no-labels", action="store_true", default=False, help="features and novelty only")

    add = add_command("cluster", "group unlabeled samples or recordings", training).add_argument
    add("--clusters", type=int, required=True, metavar="K", help="the number of clusters")
    add("--out", type=parse_path, required=True, metavar="DIR", help="for clusters.csv and .html")

    for name, summary, out_help in [
        ("transform", "write the features of new samples", "an .npy or CSV file; default: print"),
        ("predict", "write labels, probabilities and novelty", "a CSV file; default: print"),
    ]:
        subparser = _add_model_arguments(add_command(name, summary))
        _add_data_arguments(subparser, INPUT_HELP)
        add = subparser.add_argument
        add("--out", **optional_path, metavar="FILE", help=out_help)
    add("--label", metavar="COLUMN", help="a CSV file's true labels, to score")
    add("--timeline", **optional_path, metavar="FILE", help="recordings: a CSV of windows")
    add("--plot", **optional_path, metavar="IMAGE", help="recordings: plot the timeline")

    add = _add_model_arguments(
        add_command("export", "write a model that runs without sufl_jax")
    ).add_argument
    add("--out", type=parse_path, required=True, metavar="FILE", help=".onnx, or else jax.export")

    add = _add_model_arguments(add_command("inspect", "show a saved model's settings")).add_argument
    add("--out", **optional_path, metavar="IMAGE", help="plot the filters to this file")
    add("--json", **as_json)
    return parser
