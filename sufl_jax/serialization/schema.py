"""Mapping from the immutable stored names of the file format to Python classes and functions."""

import functools
from pkgutil import resolve_name
from typing import Any, NamedTuple

VERSION = 4
# Stored name: the class, then its stored fields. `stored=attribute` marks one that differs.
RECORDS = {
    "Adjustment": "preprocessing.scaling:InputScaling floor ceiling offset scale",
    "Advice": "extractors.base:Advice C standardize tolerance dtype may_mirror may_choose "
    "damping modest recipe",
    "BandMaxima": "extractors.hmax:BandMaxima cells",
    "Branch": "extractors.branches:Branch name view inner weight turns",
    "Branches": "extractors.branches:Branches inputs branches advice",
    "Counting": "extractors.counting:Counting kind grid power levels lag thresholds",
    "Custom": "extractors.custom:Custom function inputs squeeze",
    "Cutting": "core.windowing:Windowing hop clip padded rate variable columns ignore keep "
    "has_parsed_rate",
    "Dilated": "extractors.dilated:Dilated inputs sources reading filters thresholds spectral "
    "advice",
    "Embedding": "classifiers.kernel.gaussian:KernelEmbedding scaling center unit signs columns",
    "GradientDirections": "extractors.gradient:GradientDirections inputs patch_size",
    "Inputs": "inputs.spec:InputSpec shape low high faintest=min_amplitude adjustment columns "
    "pictures recordings ignored_columns holds_samples",
    "KernelRidge": "classifiers.kernel.kernel_ridge:KernelRidge embedding support coefs bias "
    "classes gamma alpha status adjustment sharpness linear log_prior",
    "Labelled": "classifiers.predictors:CustomClassifier predictor classes width sharpness "
    "log_prior",
    "Layer": "extractors.layer:Layer filters encoder preprocessing pooling inputs patch_size "
    "stride history status with_columns dilation padding snapshots",
    "Likeness": "extractors.hmax:RBFEncoder",
    "Mirrored": "extractors.mirror:Mirrored inner",
    "Model": "pipeline.model:Model extractor svm columns neighbours recipe label",
    "Neighbours": "classifiers.novelty:NoveltyDetector sketch known=centroids blanks limit "
    "blank_limit axes",
    "PCANet": "extractors.pcanet:PCANet filters second_filters inputs patch_size block_size "
    "block_stride pyramid",
    "Points": "classifiers.kernel.gaussian:Points values scales squares sketched",
    "Pooling": "extractors.pooling:Pooling kind grid power half",
    "Preprocessing": "preprocessing.whitening:Preprocessing contrast_eps standardization whitening",
    "Projection": "extractors.embedding:Embedding inner scaling matrix offset advice",
    "Result": "learners.result:Result filters encoder history status snapshots params aux",
    "Ridge": "classifiers.ridge:Ridge weights bias scaling classes alpha status adjustment "
    "sharpness log_prior",
    "SVM": "classifiers.svm:SVM weights bias scaling classes C status adjustment sharpness "
    "log_prior",
    "Scattering": "extractors.scattering:Scattering inputs scales angles order yuv pooling",
    "Sketch": "classifiers.novelty:Sketch adjustment scaling center signs width",
    "Sources": "extractors.dilated:Sources scaling length padded",
    "Stack": "extractors.stack:Stack layers advice summaries",
    "Standardization": "preprocessing.normalization:Standardization mean scale",
    "View": "extractors.branches:View crop size",
    "Whitening": "preprocessing.whitening:Whitening mean matrix",
}  # `Layer.aux` is not stored, since it may hold per-sample values
ENCODERS = (
    "absolute arm convolutional_arm hard_assignment lasso leaky linear lista rectifier sigmoid "
    "split_threshold triangle"
)
FUNCTIONS = {name: f"encoders:{name}" for name in ENCODERS.split()} | {
    "unit_rows": "preprocessing.normalization:normalize_rows",
    "unchanged": "extractors.custom:identity",
}


class Record(NamedTuple):
    """A stored class, with a mapping from stored field names to attribute names."""

    name: str
    cls: type
    attributes: dict[str, str]


@functools.cache
def resolve_record(name: str) -> Record:
    """Import the class that is stored as `name`. Raises KeyError if `name` is unknown."""
    reference, *fields = RECORDS[name].split()
    attributes = {field.partition("=")[0]: field.rpartition("=")[2] for field in fields}
    return Record(name, resolve_name(f"sufl_jax.{reference}"), attributes)


def find_record(value: object) -> Record | None:
    """Return the record that stores `value`, or None if its class is not in the table."""
    return _index_records().get(type(value))


@functools.cache
def _index_records() -> dict[type, Record]:
    return {record.cls: record for record in map(resolve_record, RECORDS)}


@functools.cache
def resolve_functions() -> dict[str, Any]:
    """Import the functions in `FUNCTIONS` and return them keyed by stored name."""
    return {name: resolve_name(f"sufl_jax.{reference}") for name, reference in FUNCTIONS.items()}


def find_function_name(value: object) -> str | None:
    """Return the stored name of `value`, or None if it is not a built-in function."""
    return next((name for name, function in resolve_functions().items() if function is value), None)
