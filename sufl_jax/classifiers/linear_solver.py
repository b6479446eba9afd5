"""The iterative solver of the SVM and of large ridge problems."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from sufl_jax.classifiers import hinge, preconditioner
from sufl_jax.classifiers.calibration import ValidationScores
from sufl_jax.classifiers.column_tiles import is_wide
from sufl_jax.classifiers.hinge import Coefficients, Loss
from sufl_jax.classifiers.lbfgs import Point, run_lbfgs
from sufl_jax.classifiers.linear import Problem
from sufl_jax.core import validation
from sufl_jax.core.binding import bind
from sufl_jax.core.sharding import gather_shards
from sufl_jax.core.tiling import get_rows_per_tile
from sufl_jax.core.tracing import compile_if_on_device
from sufl_jax.core.validation import AnyArray, Scalar, get_array_module
from sufl_jax.optimize.status import Status
from sufl_jax.runtime.resource_limits import get_memory_budget
from sufl_jax.runtime.streaming import Blocks, map_selected_rows
from sufl_jax.runtime.threads import limit_blas_threads

COARSE_TOLERANCE = 1e-3  # validation scores need less accuracy than the final fit


class LinearSolver(NamedTuple):
    """Preconditioned L-BFGS on `loss` over the rows outside `validation_mask`."""

    problem: Problem
    loss: Loss
    max_steps: int
    spectrum: preconditioner.Spectrum
    validation_mask: Bool[np.ndarray, " n"]

    @classmethod
    def create(cls, problem: Problem, loss: Loss, max_steps: int, fit_count: int) -> LinearSolver:
        """Create a solver whose preconditioner is amortized over `fit_count` fits."""
        empty_mask = np.zeros(len(problem.targets), bool)
        return cls(problem, loss, max_steps, _estimate_spectrum(problem, fit_count), empty_mask)

    def exclude_rows(self, mask: Bool[np.ndarray, " n"]) -> LinearSolver:
        return self._replace(problem=self.problem.exclude_rows(mask), validation_mask=mask)

    def __call__(
        self,
        start: Coefficients,
        C: Scalar,
        tolerance: float,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> tuple[Coefficients, Status]:
        problem, weights = self.problem, self.problem.weights * ~self.validation_mask
        columns = problem.targets[problem.local_slice], weights[problem.local_slice]
        # On the device, all steps are one compiled call, which cannot report progress.
        host = {"blocks": problem.blocks, "progress": progress}
        options = {} if validation.is_on_device(problem.rows) else host
        with limit_blas_threads():
            coefs, status = _minimize_loss(
                problem.blocks.rows,
                columns,
                problem.scaling,
                get_array_module(C).float32(C),
                self.spectrum,
                start,
                tolerance,
                loss=self.loss,
                max_steps=self.max_steps,
                **options,
            )
        if not validation.is_tracing() and status == Status.NOT_FINITE:
            raise ValueError(
                "the classifier's loss overflows float32; rescale the features or lower C"
            )
        return coefs, status

    def score_validation_rows(self, coefs: Coefficients) -> ValidationScores:
        """Return the scores of `coefs` on the validation rows, gathered from all processes."""
        problem, indices = self.problem, np.flatnonzero(self.validation_mask)
        local_indices = np.flatnonzero(self.validation_mask[problem.local_slice])
        score = bind(hinge.compute_linear_scores, coefs=coefs, scaling=problem.scaling)
        scores = np.zeros((0, len(problem.classes)), np.float32)
        if len(local_indices):
            scores = map_selected_rows(score, problem.blocks.rows, local_indices)
        positions = np.searchsorted(indices, local_indices + problem.local_slice.start)
        return ValidationScores(indices, gather_shards(scores, positions, len(indices)))


@compile_if_on_device
def _minimize_loss(
    rows: Shaped[AnyArray, "n F"],
    columns: tuple[Int[AnyArray, " n"], Float[AnyArray, " n"]],
    scaling: Callable[[Array], Array],
    C: Scalar,
    spectrum: preconditioner.Spectrum,
    start: Coefficients,
    tolerance: float,
    *,
    loss: Loss,
    max_steps: int,
    blocks: Blocks | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[Coefficients, Status]:
    """Run L-BFGS on `rows`, or their cached `blocks`; `columns` are the targets and weights."""
    blocks, (class_count, width) = blocks or Blocks(rows), start[0].shape
    tile_size = blocks.size if is_wide(width) else get_rows_per_tile(max(class_count, width))

    def evaluate_objective(params: AnyArray) -> Point:
        arguments = (params[:, :-1], params[:, -1]), scaling, loss.min_slack
        sums = blocks.sum(hinge.sum_hinge_terms, arguments, *columns, tile_size=tile_size)
        return hinge.add_penalty(loss, C, params, sums)

    max_history = min(2**20, get_memory_budget() // 500) // start[0].size
    optimum, status = run_lbfgs(
        evaluate_objective,
        lambda point, vectors: spectrum.solve(vectors, point.aux),
        get_array_module(start).column_stack(start),
        history_size=min(5 if validation.is_tracing() else 20, max(5, max_history)),
        max_steps=max_steps,
        tolerance=tolerance,
        progress=progress,
    )
    return (optimum.params[:, :-1], optimum.params[:, -1]), status


def _estimate_spectrum(problem: Problem, fit_count: int) -> preconditioner.Spectrum:
    rows, row_count, width = problem.blocks.rows, len(problem.targets), problem.rows.shape[1]
    max_floats = get_memory_budget() // 256
    probes, sample_size = preconditioner.plan_sketch(width, row_count, fit_count, max_floats)
    order = np.random.default_rng(0).permutation(len(rows))
    indices = np.sort(order[: math.ceil(sample_size / jax.process_count())])
    return _sketch_spectrum(rows, indices, problem.scaling, probes)


@compile_if_on_device
def _sketch_spectrum(
    rows: Shaped[AnyArray, "n F"], indices: Any, scaling: Callable[[Array], Array], probes: Any
) -> preconditioner.Spectrum:
    sketch, row_count = Blocks(rows, indices).sum(
        preconditioner.multiply_moment,
        (scaling, probes),
        tile_size=max(256, get_rows_per_tile(rows.shape[1])),
    )
    return preconditioner.compute_spectrum(sketch / row_count, probes)
