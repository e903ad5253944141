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
from refl1d_ml.forward.local_fits import LocalFits, run_stage
from refl1d_ml.forward.tape.black_box import BlackBox, SecantEntries
from refl1d_ml.numerics.forking import MAX_TASK_COUNT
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
        max_steps = int(STEP_FACTOR * stage.max_steps) if is_search else stage.max_steps
        merits = run_stage(evaluator, fits, indices, replace(stage, max_steps=max_steps), has_lazy_derivatives=True)
        if stage is fits.stages[-1]:
            fits.costs[indices] = merits
