"""Warnings about files that contain training data."""

import warnings
from pathlib import Path

import jax

from sufl_jax.classifiers.kernel.kernel_ridge import KernelRidge
from sufl_jax.classifiers.novelty import NoveltyDetector
from sufl_jax.extractors.hmax import RBFEncoder
from sufl_jax.inputs.spec import InputSpec


def list_stored_samples(item: object) -> list[str]:
    """Describe each kind of per-sample data in `item`, a model, extractor or classifier."""
    records = InputSpec | KernelRidge | NoveltyDetector | RBFEncoder
    descriptions = set()
    for node in jax.tree.leaves(item, is_leaf=lambda node: isinstance(node, records)):
        match node:
            case KernelRidge():
                descriptions.add(f"the kernel classifier's {len(node.support):,} training rows")
            case InputSpec(holds_samples=True) | RBFEncoder():
                descriptions.add("filters that are copies of training patches or rows")
            case NoveltyDetector(axes=None):
                descriptions.add(
                    f"{len(node.centroids):,} training rows for novelty, until a refit"
                )
    return sorted(descriptions)


def warn_of_stored_samples(path: str | Path, item: object) -> None:
    """Warn if the file at `path`, written from `item`, contains per-sample data."""
    if descriptions := list_stored_samples(item):
        warnings.warn(f"{path} contains training data: {'; '.join(descriptions)}", stacklevel=3)
