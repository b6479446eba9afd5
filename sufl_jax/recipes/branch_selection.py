"""Selection of the branches of `auto` and of their weights."""

from collections import Counter
from dataclasses import replace

import numpy as np

from sufl_jax.core.progress import Progress
from sufl_jax.core.sharding import all_gather
from sufl_jax.core.splits import sample_stratified
from sufl_jax.extractors.base import Extractor
from sufl_jax.extractors.branches import Branches
from sufl_jax.extractors.label_free import select_mirroring_without_labels
from sufl_jax.extractors.mirror import drop_right_cells, mirrored
from sufl_jax.inputs.training_rows import KnownFeatures, TrainingRows
from sufl_jax.preprocessing.normalization import scale_to_unit_norm
from sufl_jax.recipes.branch_features import (
    BranchFeatures,
    concatenate_branches,
    concatenate_sampled_columns,
    sample_columns,
)
from sufl_jax.recipes.model_selection import (
    MAX_ROW_COUNT,
    MIN_ROW_COUNT,
    ROWS_PER_CLASS,
    Kernel,
    LeaveOneGroupOutScorer,
    Rows,
    Selection,
)
from sufl_jax.recipes.symmetry_selection import SymmetrySearch

VOTE_COUNT = 6  # the number of weight units that are distributed over the branches
SVM_C = 1.2  # for centered rows of mean squared norm 1
LARGE_SAMPLE_COUNT = 10_000  # from this sample count, an extra branch requires a higher `min_gain`
STAGE = "choosing branches"


def select_branches(extractor: Branches, training: TrainingRows, progress: Progress) -> Selection:
    """Select the branches, weights and symmetries of `extractor` by validation error."""
    targets = np.asarray(training.targets)
    class_count = len(np.unique(targets))
    count = min(MAX_ROW_COUNT, max(MIN_ROW_COUNT, ROWS_PER_CLASS * class_count, len(targets) // 30))
    scorer = LeaveOneGroupOutScorer(training, sample_stratified(targets, count, ROWS_PER_CLASS))
    advice = replace(extractor.advice, may_choose=False, may_mirror=False)
    if not scorer.can_score:
        return Selection(replace(extractor, advice=advice))
    features, branch_rows = BranchFeatures(extractor, scorer), list[Rows]()
    for branch in extractor.branches:
        progress(STAGE, len(branch_rows), len(extractor.branches))
        branch_rows.append(features.extract_rows(branch, scorer.samples))
    indices, weights = _select_weights(branch_rows, scorer)
    selected = [extractor.branches[index] for index in indices]
    search = SymmetrySearch(features, selected, weights, [branch_rows[i] for i in indices])
    del branch_rows
    has_all_classes = scorer.targets.max() + 1 == class_count
    if extractor.advice.may_mirror and has_all_classes:
        search.select_views()
    progress(STAGE, len(extractor.branches), len(extractor.branches))
    variance = _compute_variance_fraction(concatenate_sampled_columns(search.sums, weights))
    advice = replace(advice, C=round(float(all_gather(SVM_C / max(variance, 0.05))[0]), 1))
    branches = tuple(
        replace(branch, weight=weight, turns=search.turns)
        for branch, weight in zip(selected, weights, strict=True)
    )
    result, sums = Branches(extractor.inputs, branches, advice), search.sums
    final = mirrored(result) if search.is_mirrored else result
    if not features.is_reusable:
        return Selection(final)
    if search.is_mirrored:
        sums = [drop_right_cells(b.inner, rows) for b, rows in zip(selected, sums, strict=True)]
    return Selection(final, KnownFeatures(scorer.indices, concatenate_branches(sums, weights)))


def _select_weights(
    branch_rows: list[Rows], scorer: LeaveOneGroupOutScorer
) -> tuple[list[int], list[float]]:
    """Return the indices of the selected branches, and weights with a sum of squares of 1."""
    min_gain = 0.002 if scorer.total_count < LARGE_SAMPLE_COUNT else 0.01
    unit_rows = [scale_to_unit_norm(sample_columns(rows)) for rows in branch_rows]
    votes = _select_kernels_greedily([*map(scorer.compute_kernel, unit_rows)], scorer, min_gain)
    scales = np.array([(votes[i] / _compute_variance_fraction(unit_rows[i])) ** 0.5 for i in votes])
    return list(votes), all_gather(scales / np.linalg.norm(scales))[0].tolist()


def select_branches_without_labels(extractor: Extractor, images: np.ndarray) -> Extractor:
    """Return `extractor` with any open choice of branches and flip averaging made on `images`.

    All branches get equal weights. From `LARGE_SAMPLE_COUNT` images, `strokes` is dropped.
    """
    if isinstance(extractor, Branches) and extractor.advice.may_choose:
        is_large = len(images) >= LARGE_SAMPLE_COUNT
        branches = tuple(b for b in extractor.branches if not (is_large and b.name == "strokes"))
        extractor = Branches(
            extractor.inputs, branches, replace(extractor.advice, may_choose=False)
        )
    return select_mirroring_without_labels(extractor, images)


def _select_kernels_greedily(
    kernels: list[Kernel], scorer: LeaveOneGroupOutScorer, min_gain: float
) -> Counter[int]:
    """Greedily weight `kernels`; each distinct kernel multiplies the error by 1 + `min_gain`."""
    votes, min_error = Counter[int](), np.inf
    best = votes.copy()
    for _ in range(VOTE_COUNT):
        total = sum(count * kernels[i] for i, count in votes.items())
        errors = np.array([scorer.compute_error(total + kernel) for kernel in kernels])
        errors *= (1 + min_gain) ** np.array([len({*votes, i}) for i in range(len(kernels))])
        errors = all_gather(errors)[0]
        votes[int(errors.argmin())] += 1
        if errors.min() < min_error * (1 - 1e-6):
            best, min_error = votes.copy(), errors.min()
    return Counter(dict(sorted(best.items())))


def _compute_variance_fraction(rows: Rows) -> float:
    """Return the total variance of `rows` divided by their mean squared norm."""
    return float(rows.var(axis=0).sum() / (np.vdot(rows, rows) / len(rows) + 1e-30)) + 1e-9
