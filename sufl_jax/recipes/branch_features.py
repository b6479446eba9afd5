"""The features of single branches, on which `auto` validates its choices."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sufl_jax.core.progress import ignore_progress
from sufl_jax.extractors.branches import Branch, Branches
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.preprocessing.normalization import compute_inverse_norm
from sufl_jax.recipes.model_selection import LeaveOneGroupOutScorer, Rows

MAX_FLOAT_COUNT = 10_000_000  # per branch, for the validation features; columns are subsampled


class BranchFeatures:
    """Extracts the features of one branch of `extractor` at a time, for the rows of `scorer`.

    If the classifier can reuse them, they are unscaled and keep all columns.
    """

    def __init__(self, extractor: Branches, scorer: LeaveOneGroupOutScorer) -> None:
        self.extractor, self.scorer = extractor, scorer
        # A sole branch is scaled as in the final extractor, which then needs no compilation.
        self.weight = 1.0 if len(extractor.branches) == 1 else None
        self.is_reusable = None if self.weight is None else False  # None until the width is known

    def extract_rows(self, branch: Branch, images: np.ndarray) -> Rows:
        single = replace(self.extractor, branches=(replace(branch, weight=self.weight),))
        rows = np.asarray(extract_in_batches(single, images, None, ignore_progress, on_host=True))
        if self.is_reusable is None:
            self.is_reusable = self.scorer.can_reuse(len(self.extractor.branches) * rows.shape[1])
        return rows if self.is_reusable else sample_columns(rows).copy()


def sample_columns(rows: Rows) -> Rows:
    """Return evenly spaced columns of `rows`, with at most `MAX_FLOAT_COUNT` values."""
    return rows[:, :: -(-rows.shape[1] // (MAX_FLOAT_COUNT // len(rows)))]


def concatenate_branches(blocks: Sequence[Rows], weights: Sequence[float]) -> Rows:
    """Scale the rows of each of `blocks` to its weight, as a `Branch` does, and join them."""
    ends = np.cumsum([rows.shape[1] for rows in blocks])
    result = np.empty((len(blocks[0]), ends[-1]), blocks[0].dtype)
    for rows, weight, out in zip(blocks, weights, np.hsplit(result, ends[:-1]), strict=True):
        np.multiply(rows, weight * compute_inverse_norm(np.vecdot(rows, rows))[:, None], out=out)
    return result


def concatenate_sampled_columns(blocks: Sequence[Rows], weights: Sequence[float]) -> Rows:
    """Return the validation features: `concatenate_branches` of the sampled columns."""
    return concatenate_branches([*map(sample_columns, blocks)], weights)
