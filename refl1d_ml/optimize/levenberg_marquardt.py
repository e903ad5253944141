"""Bounded Levenberg-Marquardt minimization of a batch of points."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import LocalFits, LocalSolver, SolverStage, StopCallback, run_stage
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.numerics.parallel import map_chunks

MIN_OPERATIONS_PER_THREAD = 100  # in one step; less does not repay the thread's overhead


class StagePreset(Enum):
    """`max_steps`, `tolerance` and `damping` of a `SolverStage`."""

    LOW_Q = 7, 3e-2, 1.0  # logarithmic residuals below a Q cutoff
    FULL_RANGE = 12, 2e-2, 1.0  # logarithmic residuals of all data
    SEARCH = 30, 2e-3, 0.1  # exact residuals, converged enough to rank minima
    NEARBY = 20, 1e-4, 0.1  # after a change of the model, such as of an integer parameter
    REFINEMENT = 80, 1e-5, 0.01
    SUBPROBLEM = 60, 1e-6, 0.01  # the errors of many curves add up in the joint cost
    REFERENCE = 8, 1e-3, 0.01  # finite differences of refl1d make each step slow

    def make_stage(self, transform: ResidualTransform) -> SolverStage:
        return SolverStage(transform, *self.value)


def make_refinement_stages(transform: ResidualTransform) -> list[SolverStage]:
    """The stages that converge a point that is already near its minimum."""
    return [StagePreset.REFINEMENT.make_stage(transform)]


def minimize_batch(
    evaluator: Evaluator,
    starts: FloatArray,
    stages: Sequence[SolverStage],
    bounds: FloatArray,
    should_stop: StopCallback = lambda: False,
    stage_mask: BoolArray | None = None,
    may_bin: BoolArray | bool = False,
) -> tuple[FloatArray, FloatArray]:
    """Minimize from each start (fit, coordinate) through the stages that `stage_mask` (fit, stage) selects.

    Returns the points and their costs at the last stage. After `should_stop`, those are the points reached so far.
    `LocalFits` describes `may_bin`.
    """
    points, costs = np.ascontiguousarray(np.clip(starts, *bounds), float), np.full(len(starts), np.nan)
    mask = np.ones((len(points), len(stages)), bool) if stage_mask is None else np.ascontiguousarray(stage_mask)
    fits = LocalFits(
        points,
        costs,
        stages,
        mask,
        np.array(bounds, float, order="C"),
        should_stop,
        np.broadcast_to(may_bin, len(points)),
    )
    if not (isinstance(evaluator, LocalSolver) and evaluator.run_local_fits(fits)):
        _run_python_loop(evaluator, fits)
    if (is_unfinished := np.isnan(costs)).any():
        costs[is_unfinished] = evaluator.compute_cost(points[is_unfinished], stages[-1].transform)
    return points, costs


def _run_python_loop(evaluator: Evaluator, fits: LocalFits) -> None:
    def minimize_chunk(chunk: slice) -> None:
        for index, stage in enumerate(fits.stages):
            if fits.should_stop():
                return
            if not len(indices := np.arange(chunk.start, chunk.stop)[fits.stage_mask[chunk, index]]):
                continue
            merits = run_stage(evaluator, fits, indices, stage)
            if stage is fits.stages[-1]:
                fits.costs[indices] = merits

    count = len(fits.points)
    max_threads = np.clip(count * evaluator.operation_count / MIN_OPERATIONS_PER_THREAD, 1, evaluator.thread_count)
    map_chunks(minimize_chunk, count, evaluator.preferred_batch_size, int(max_threads))
