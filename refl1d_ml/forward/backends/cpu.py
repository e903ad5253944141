"""The evaluator on the compiled SIMD kernels."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem

from refl1d_ml.arrays import BoolArray, FloatArray
from refl1d_ml.compat import get_models
from refl1d_ml.forward.backends.base import BaseEvaluator
from refl1d_ml.forward.backends.kernels.binning import BinnedModel
from refl1d_ml.forward.backends.kernels.grid import Grid
from refl1d_ml.forward.backends.kernels.passes import compute_beam_outputs
from refl1d_ml.forward.backends.kernels.runner import KernelRunner
from refl1d_ml.forward.backends.secant_fits import run_secant_fits
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.local_fits import LocalFits
from refl1d_ml.forward.parameter_space import ParameterSpace
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.tables import ModelTables

BATCH_BYTES = 1 << 21  # large enough to amortize a Python call, and small enough for the L2 cache
# Local fits, in units of `operation_count` for one step. Slower ones use the Python loop, which can stop mid-fit.
MAX_COMPILED_LOOP_OPERATIONS = 5000
# A fit on binned data is finished on all data if its cost may fall below ratio × the lowest of its batch + margin.
FINISHED_COST_RATIO, FINISHED_COST_MARGIN = 1.5, 10.0


class CpuEvaluator(BaseEvaluator):
    """Computes in float32."""

    def __init__(
        self,
        problem: FitProblem,
        space: ParameterSpace,
        datasets: list[Dataset],
        tables: ModelTables,
        thread_count: int,
        refinement: int = 0,
    ) -> None:
        super().__init__(problem, space, datasets, sum(len(dataset.q) for dataset in datasets), tables.prior)
        self._tables, self._runner = tables, KernelRunner(tables, Grid.from_tables(tables, refinement))
        self.program, self.packed = tables.program, self._runner.packed
        self.is_exact, self.is_discontinuous = tables.is_exact, tables.is_discontinuous
        callback_count = sum(1 + len(call.columns) for call in self.program.calls if call.callback_name)
        self.thread_count, self.core_count = 1 if callback_count else thread_count, thread_count
        self.callback_names = tuple(dict.fromkeys(filter(None, (call.callback_name for call in self.program.calls))))
        if callback_count:
            self.program.use_processes(thread_count)
        self.operation_count = self._runner.operation_count + 100 * callback_count

    def _get_batch_size(self, row_count: int) -> int:
        tape_bytes = 8 * (len(self.program.columns) * (row_count > 1) + len(self.program.offsets))
        point_bytes = 4 * row_count * (self.packed.passes.output_length + self.packed.padded_length) + tape_bytes
        return int(np.clip(BATCH_BYTES // point_bytes, 1, 256 if row_count == 1 else 32))

    def _compute_theory(self, points: FloatArray) -> FloatArray:
        return self._runner.compute_theory(points)

    def _compute_residual_rows(self, points: FloatArray, transform: ResidualTransform, row_count: int) -> FloatArray:
        return self._runner.unpack(self._runner.run_kernels(points, row_count, transform).theory).astype(float)

    def _compute_terms(
        self, points: FloatArray, transform: ResidualTransform, row_count: int
    ) -> tuple[FloatArray, FloatArray]:
        buffers = self._runner.run_kernels(points, row_count, transform)
        return buffers.normal, buffers.slacks

    def compute_probe_residuals(self, point: FloatArray) -> FloatArray:
        self.problem.setp(self.space.denormalize(point))
        return self.residual_transform.apply(_compute_probe_theory(self.problem, self._tables, point)[None, None])[0, 0]

    def run_local_fits(self, fits: LocalFits) -> bool:
        if self.callback_names:
            run_secant_fits(self, self.program.black_boxes, fits)
            return True
        if self.program.calls or self.operation_count > MAX_COMPILED_LOOP_OPERATIONS:
            return False
        if fits.may_bin.any() and self._binned_model:
            fits = replace(fits, stage_mask=self._run_binned_fits(fits, self._binned_model))
        self._runner.run_local_fits(fits, self.thread_count)
        return True

    @cached_property
    def _binned_model(self) -> BinnedModel | None:
        return BinnedModel.from_runner(self._tables, self._runner)

    def _run_binned_fits(self, fits: LocalFits, model: BinnedModel) -> BoolArray:
        """Move the points that may be binned, and return the mask of the stages that remain for all data."""
        stages = [replace(stage, transform=model.bin_transform(stage.transform)) for stage in fits.stages]
        binned_mask, indices = fits.stage_mask & fits.may_bin[:, None], np.flatnonzero(fits.may_bin)
        binned_fits = replace(fits, costs=fits.costs.copy(), stages=stages, stage_mask=binned_mask)
        model.runner.run_local_fits(binned_fits, self.thread_count)
        estimate_costs = partial(model.estimate_costs, transform=fits.stages[-1].transform)
        fits.costs[indices], lowest_costs = self._map_batches(estimate_costs, fits.points[indices], None).T
        mask = fits.stage_mask & ~binned_mask
        mask[indices, -1] = ~(lowest_costs > FINISHED_COST_RATIO * np.fmin.reduce(fits.costs) + FINISHED_COST_MARGIN)
        fits.costs[mask[:, -1]] = np.nan
        return mask


def _compute_probe_theory(problem: Any, tables: ModelTables, point: FloatArray) -> FloatArray:
    """(datum,): refl1d's own resolution, applied to the kernels' R at the nodes that the probes have now.

    The problem's parameters must be at `point`, since they move the nodes.
    """
    values, tangents = tables.program.run(point[None])
    signs = [-1 if model.probe.back_reflectivity else 1 for model in get_models(problem)]
    # Iterating over `problem.models` sets each model's free variables.
    nodes = [np.unique(sign * model.probe.calc_Q) for sign, model in zip(signs, problem.models, strict=True)]
    owners = [beam.detectors[0].dataset.model_index for beam in tables.beams]
    beams = [
        replace(beam, nodes=nodes[owner] - values[0, beam.shift], slopes=np.zeros(len(nodes[owner])))
        for beam, owner in zip(tables.beams, owners, strict=True)
    ]
    outputs = compute_beam_outputs(tables, beams, values, tangents)
    theory = np.empty(sum(len(detector.q) for beam in beams for detector in beam.detectors))
    for model_index, _ in enumerate(problem.models):
        for beam, owner, curves in zip(beams, owners, outputs, strict=True):
            for detector in beam.detectors if owner == model_index else ():
                dataset, reflectivity = detector.dataset, curves[detector.output, :, 0]
                theory[dataset.data_slice] = dataset.probe.apply_beam(signs[owner] * nodes[owner], reflectivity)[1][
                    dataset.reference_indices - dataset.reference_indices.min()
                ]
    return theory
