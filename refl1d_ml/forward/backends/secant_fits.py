"""Local fits that spend few evaluations, for evaluators that call the user's Python or refl1d.

A trial point gets derivatives only if it lowers the cost. Those are secant updates, as accurate as the stage needs.
"""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.backends.base import BaseEvaluator
from refl1d_ml.forward.local_fits import LocalFits, SolverStage
from refl1d_ml.forward.tape.black_box import BlackBox, SecantEntries
from refl1d_ml.numerics.forking import MAX_TASK_COUNT
from refl1d_ml.numerics.lm_step import DAMPING, MERIT, STATE_SIZE, get_workspace_shapes, update_lm_batch
from refl1d_ml.numerics.processes import ProcessPool

MIN_SEARCH_TOLERANCE = 2e-3  # stages with a lower tolerance converge a minimum
# `BlackBox.max_secant_error`. A continuation stage only has to reach a basin.
CONTINUATION_SECANT_ERROR, FINAL_SECANT_ERROR = 2.0, 1.0
STEP_FACTOR = 1.5  # on the step limit of a search, since secant steps converge more slowly
# The fits of a chunk share NumPy's overhead, and small chunks balance the processes.
FITS_PER_CHUNK_MEMBER, MAX_CHUNK_SIZE = 20, 4


def run_secant_fits(evaluator: BaseEvaluator, black_boxes: Sequence[BlackBox], fits: LocalFits) -> None:
    """A chunk of fits sees the Jacobians of earlier calls only, so its result is the same in any process."""
    if not (count := len(fits.points)):
        return
    chunk_size = min(1 + count // FITS_PER_CHUNK_MEMBER, MAX_CHUNK_SIZE, evaluator.preferred_batch_size)
    chunks, process_id = np.array_split(np.arange(count), min(-(-count // chunk_size), MAX_TASK_COUNT)), os.getpid()
    # The user's callback may take a lock, so a fork does not call it.
    own_fits = replace(fits, should_stop=lambda: os.getpid() == process_id and fits.should_stop())

    def run_chunk(index: int) -> tuple[FloatArray, FloatArray, tuple[float, FloatArray], list[list[SecantEntries]]]:
        with ExitStack() as stack:
            entries = [stack.enter_context(black_box.remember_results()) for black_box in black_boxes]
            _run_stages(evaluator, black_boxes, own_fits, chunks[index])
        return fits.points[chunks[index]], fits.costs[chunks[index]], evaluator.best_reference, entries

    pool = black_boxes[0].pool or ProcessPool([], 1)
    for index, (points, costs, best, entries) in sorted(
        pool.map_tasks(run_chunk, len(chunks), fits.should_stop).items()
    ):
        fits.points[chunks[index]], fits.costs[chunks[index]] = points, costs
        evaluator.best_reference = min(evaluator.best_reference, best, key=lambda item: item[0])
        for black_box, items in zip(black_boxes, entries, strict=True):
            for item in items:
                black_box.archive_entries(item)


def _run_stages(evaluator: BaseEvaluator, black_boxes: Sequence[BlackBox], fits: LocalFits, chunk: IntArray) -> None:
    for stage, is_selected in zip(fits.stages, fits.stage_mask[chunk].T, strict=True):
        if not len(indices := chunk[is_selected]) or fits.should_stop():
            continue
        is_search = stage.tolerance >= MIN_SEARCH_TOLERANCE
        max_error = FINAL_SECANT_ERROR if stage is fits.stages[-1] else CONTINUATION_SECANT_ERROR
        # A Jacobian with the relative error e leaves about e² × parameters / data of the cost.
        max_error = max_error if is_search else 3 * math.sqrt(stage.tolerance)
        for black_box in black_boxes:
            black_box.max_secant_error = max_error
        points = fits.points[indices]
        merits = _run_stage(evaluator, points, stage, fits, STEP_FACTOR if is_search else 1.0)
        fits.points[indices] = points
        if stage is fits.stages[-1]:
            fits.costs[indices] = merits


def _run_stage(
    evaluator: BaseEvaluator, points: FloatArray, stage: SolverStage, fits: LocalFits, step_factor: float
) -> FloatArray:
    """Move `points`, and return their merits."""
    count, coordinate_count = points.shape
    states = np.zeros((count, STATE_SIZE))
    states[:, MERIT], states[:, DAMPING] = np.inf, stage.damping
    active_indices, trials = np.arange(count), points.copy()
    normals, slacks = evaluator.compute_normal_equations(trials, stage.transform)
    accepted = points, np.empty_like(normals), np.empty_like(slacks)
    matrix_shape, index_shape = get_workspace_shapes(coordinate_count, slacks.shape[1])
    workspaces = np.empty(matrix_shape), np.empty(index_shape, np.int64)
    for remaining_count in range(int(step_factor * stage.max_steps), -1, -1):
        trial = trials, normals[:count], slacks[:count]
        count = update_lm_batch(active_indices, trial, accepted, states, fits.bounds, stage.tolerance, workspaces)
        if not (count and remaining_count) or fits.should_stop():
            break
        # The step rejects a trial by its cost alone, which is a lower limit of its merit.
        costs = evaluator.compute_cost(trials[:count], stage.transform, constrained=False)
        normals[:count, 0, 0], slacks[:count] = np.inf, 0.0
        if len(lower := np.flatnonzero(costs < states[active_indices[:count], MERIT])):
            normals[lower], slacks[lower] = evaluator.compute_normal_equations(trials[lower], stage.transform)
    return states[:, MERIT]
