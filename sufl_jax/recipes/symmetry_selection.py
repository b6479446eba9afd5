"""Selection of the flips and rotations over which `auto` averages its features."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sufl_jax.core.sharding import broadcast_decision
from sufl_jax.extractors.branches import Branch
from sufl_jax.recipes.branch_features import (
    BranchFeatures,
    concatenate_branches,
    concatenate_sampled_columns,
)
from sufl_jax.recipes.model_selection import Rows, get_column_step

MAX_PIXEL_COUNT = 3e7  # rotations are tried only if all views of all images stay below this


class SymmetrySearch:
    """A greedy search over views for `branches`, whose unaveraged features are `originals`.

    `sums` holds each branch's features, summed over the views that `is_mirrored` and `turns` give.
    """

    def __init__(
        self,
        features: BranchFeatures,
        branches: Sequence[Branch],
        weights: Sequence[float],
        originals: list[Rows],
    ) -> None:
        self.extract_rows, self.scorer = features.extract_rows, features.scorer
        self.branches, self.weights = branches, weights
        self.originals = self.sums = originals
        self.views, self.is_mirrored, self.turns = [self.scorer.samples], False, 1

    @cached_property
    def min_error(self) -> float:
        """The validation error of `sums`; most searches end before they need it."""
        return self._compute_error(self.sums)

    def select_views(self) -> None:
        """Try the horizontal flip, then half turns, and then quarter turns of square images."""
        samples = self.scorer.samples
        self.is_mirrored = self._try_add_views([samples[:, :, ::-1]])
        pixel_count = sum(np.prod(branch.inner.inputs.shape[:2]) for branch in self.branches)
        for quarters in (2, 1)[: 1 + (samples.shape[1] == samples.shape[2])]:
            if 2 * len(self.views) * self.scorer.total_count * pixel_count > MAX_PIXEL_COUNT:
                return
            if not self._try_add_views([np.rot90(view, quarters, (1, 2)) for view in self.views]):
                return
            self.turns *= 2

    def _try_add_views(self, views: list[np.ndarray]) -> bool:
        """Add `views` if the labels are invariant to them and the error decreases."""
        if (blocks := self._extract_if_invariant(views[0])) is None:
            return False
        sums = [
            sum((self.extract_rows(branch, view) for view in views[1:]), old + new)
            for branch, old, new in zip(self.branches, self.sums, blocks, strict=True)
        ]
        error = self._compute_error(sums)
        if is_better := broadcast_decision(error < self.min_error):
            self.sums, self.min_error, self.views = sums, error, self.views + views
        return is_better

    def _extract_if_invariant(self, view: np.ndarray) -> list[Rows] | None:
        """Return each branch's features of `view`, or None if the view harms a class."""
        main = int(np.argmax(self.weights))  # this branch alone rejects most views, at less cost
        first = self.extract_rows(self.branches[main], view)
        if not self._is_invariant([self.originals[main]], [first], [1]):
            return None
        blocks = [
            first if index == main else self.extract_rows(branch, view)
            for index, branch in enumerate(self.branches)
        ]
        is_invariant = len(blocks) == 1 or self._is_invariant(self.originals, blocks, self.weights)
        return blocks if is_invariant else None

    def _is_invariant(
        self, before: list[Rows], after: list[Rows], weights: Sequence[float]
    ) -> bool:
        step = get_column_step(sum(rows.shape[1] for rows in before))  # before the copies
        pair = (
            concatenate_branches([rows[:, step - 1 :: step] for rows in blocks], weights)
            for blocks in (before, after)
        )
        return broadcast_decision(self.scorer.is_invariant_to_transform(*pair))

    def _compute_error(self, blocks: list[Rows]) -> float:
        rows = concatenate_sampled_columns(blocks, self.weights)
        return self.scorer.compute_error(self.scorer.compute_kernel(rows))
