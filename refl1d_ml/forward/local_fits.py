"""A batch of local fits, and the Python loop over their steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.numerics.lm_step import DAMPING, MERIT, STATE_SIZE, get_workspace_shapes, update_lm_batch

type StopCallback = Callable[[], bool]


@dataclass(frozen=True)
class SolverStage:
    transform: ResidualTransform
    max_steps: int
    tolerance: float  # the relative reduction of the cost below which a fit terminates
    damping: float = 1.0  # at the first step, in units of the cost


@dataclass(frozen=True, eq=False)
class LocalFits:
    """A solver moves `points` to their minima, and fills the `costs` of those that complete the last stage."""

    points: FloatArray  # (fit, coordinate), within `bounds`
    costs: FloatArray  # (fit,), NaN at first
    stages: Sequence[SolverStage]
    stage_mask: BoolArray  # (fit, stage)
    bounds: FloatArray  # (2, coordinate)
    should_stop: StopCallback
    # (fit,): whether it may run on binned data. The last stage is then repeated on all data, unless the cost is poor.
    may_bin: BoolArray


@runtime_checkable
class LocalSolver(Protocol):
    """An evaluator that runs whole local fits in compiled code. A wrapper that changes the residuals is not one."""

    def run_local_fits(self, fits: LocalFits) -> bool:
        """False if it leaves them to the Python loop."""


def run_stage(
    evaluator: Evaluator, fits: LocalFits, indices: IntArray, stage: SolverStage, has_lazy_derivatives: bool = False
) -> FloatArray:
    """Move the points of `fits` with these `indices`, and return their merits.

    With `has_lazy_derivatives`, a trial point gets derivatives only if its cost, a lower limit of its merit, is lower.
    """
    points, count = fits.points[indices], len(indices)
    states = np.zeros((count, STATE_SIZE))
    states[:, MERIT], states[:, DAMPING] = np.inf, stage.damping
    active_indices, trials = np.arange(count), points.copy()
    normals, slacks = evaluator.compute_normal_equations(trials, stage.transform)
    accepted = points, np.empty_like(normals), np.empty_like(slacks)
    matrix_shape, index_shape = get_workspace_shapes(points.shape[1], slacks.shape[1])
    workspaces = np.empty(matrix_shape), np.empty(index_shape, np.int64)
    for remaining_count in range(stage.max_steps, -1, -1):
        trial = trials, normals[:count], slacks[:count]
        count = update_lm_batch(active_indices, trial, accepted, states, fits.bounds, stage.tolerance, workspaces)
        if not (count and remaining_count) or fits.should_stop():
            break
        if not has_lazy_derivatives:
            normals, slacks = evaluator.compute_normal_equations(trials[:count], stage.transform)
            continue
        costs = evaluator.compute_cost(trials[:count], stage.transform, constrained=False)
        normals[:count, 0, 0], slacks[:count] = np.inf, 0.0
        if len(lower := np.flatnonzero(costs < states[active_indices[:count], MERIT])):
            normals[lower], slacks[lower] = evaluator.compute_normal_equations(trials[lower], stage.transform)
    fits.points[indices] = points
    return states[:, MERIT]
