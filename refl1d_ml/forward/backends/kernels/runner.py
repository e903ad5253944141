"""Runs `pipeline` for one model on one grid, with buffers for each thread."""

import threading
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.backends.kernels import pipeline
from refl1d_ml.forward.backends.kernels.grid import Grid
from refl1d_ml.forward.backends.kernels.normal_equations import FIRST_VECTOR
from refl1d_ml.forward.backends.kernels.packing import PackedModel
from refl1d_ml.forward.backends.kernels.passes import allocate_workspace
from refl1d_ml.forward.backends.kernels.pipeline import (
    STAGE,
    Buffers,
    FitArrays,
    KernelConstants,
    KernelRanges,
    Kernels,
    LmWorkspace,
)
from refl1d_ml.forward.local_fits import LocalFits
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.tables import ModelTables
from refl1d_ml.forward.tape.interpreter import INPUT
from refl1d_ml.numerics.lm_step import STATE_SIZE, get_workspace_shapes
from refl1d_ml.numerics.parallel import map_shrinking_chunks
from refl1d_ml.numerics.simd import SIMD_WIDTH, allocate_aligned

SLICE_COST = 0.4  # of a slice in a run, relative to a slab
MAX_CHUNK_OPERATIONS = 200  # for one step of each fit in a call, so that a stop takes effect within about 20 ms
KERNELS = Kernels()


class KernelRunner:
    def __init__(self, tables: ModelTables, grid: Grid) -> None:
        self.grid, self.packed = grid, (packed := PackedModel(tables, grid))
        program, prior, passes = tables.program, tables.prior, packed.passes
        self._program, self._coordinate_count = program, tables.sample_points.shape[1]
        self.constants = KernelConstants(
            program.operations,
            program.offsets,
            program.columns,
            program.operand_tangents,
            prior.residual_slots,
            prior.slack_slots,
            passes.slabs,
            passes.slices,
            passes.nodes,
            packed.rows,
            packed.bands,
            packed.weights,
            packed.width_table,
        )
        self.ranges = KernelRanges(passes.scalar_passes, passes.canted_passes, packed.curves)
        self._packed_transforms: WeakKeyDictionary[ResidualTransform, FloatArray] = WeakKeyDictionary()
        self._thread_storage = threading.local()
        slab_costs = np.cumsum(1 + SLICE_COST * (passes.slabs["slice_stop"] - passes.slabs["slice_start"]))
        scalar_count, canted_count = (
            np.sum((slab_costs[items["bottom"]] - slab_costs[items["top"]]) * (items["stop"] - items["start"]))
            for items in (passes.scalar_passes, passes.canted_passes)
        )
        size = self._coordinate_count
        product_count = size * (
            SIMD_WIDTH * (1 + packed.bands["count"].sum()) + size * packed.padded_length / 2 + size**2
        )
        self.operation_count = float(0.003 * scalar_count + 0.03 * canted_count + 2e-5 * product_count)
        self.operation_count += tables.program.kernel_cost

    def run_kernels(self, points: FloatArray, row_count: int, transform: ResidualTransform | None) -> Buffers:
        """Without `transform`, only the theory is computed. The next call on this thread overwrites the theory."""
        count = len(points)
        storage: dict[Any, list[FloatArray]] = vars(self._thread_storage)
        if row_count not in storage or len(storage[row_count][0]) < count:
            storage[row_count] = self._allocate_work_arrays(count, row_count)
        outputs, theory, *workspaces = storage[row_count]
        values, (tangents, _, _) = self._program.run(points, derivatives=row_count > 1)
        normal, slacks = np.zeros((count, row_count, row_count)), self._allocate_slacks(count, row_count)
        buffers = Buffers(points, values, tangents, normal, slacks, outputs[:count], theory[:count], *workspaces)
        try:
            if transform is None:
                pipeline.compute_theory(KERNELS, self.constants, self.ranges, buffers)
            else:
                pipeline.compute_terms(KERNELS, self.constants, self.ranges, buffers, self._pack_transform(transform))
        except KeyboardInterrupt:
            outputs[:] = 0  # an interrupted fit evaluates again, and the kernels add to this buffer
            raise
        return buffers

    def compute_theory(self, points: FloatArray) -> FloatArray:
        """(point, datum)"""
        return self.unpack(self.run_kernels(points, 1, None).theory[:, 0])

    def unpack(self, theory: FloatArray) -> FloatArray:
        """(..., datum) from (..., padded datum)."""
        return theory.take(self.packed.data_indices, axis=-1)

    def run_local_fits(self, fits: LocalFits, thread_count: int) -> None:
        stages = np.array([(stage.max_steps, stage.tolerance, stage.damping) for stage in fits.stages], STAGE)
        tables = [self._pack_transform(stage.transform) for stage in fits.stages]
        transforms = allocate_aligned((len(tables), max(map(len, tables)), self.packed.padded_length))
        for target, table in zip(transforms, tables, strict=True):
            target[: len(table)] = table
        ranges = self._omit_fixed_shift(fits.bounds)
        indices, addresses = np.flatnonzero(fits.stage_mask.any(axis=1)), self._kernel_addresses
        points, costs, mask = fits.points[indices], fits.costs[indices], fits.stage_mask[indices]

        def minimize_chunk(chunk: slice) -> None:
            if not fits.should_stop():
                chunk_fits = FitArrays(points[chunk], costs[chunk], mask[chunk], stages, transforms, fits.bounds)
                pipeline.run_local_fits(addresses, self.constants, ranges, *self._get_solver(), chunk_fits)

        max_size = max(1, round(MAX_CHUNK_OPERATIONS / self.operation_count))
        map_shrinking_chunks(minimize_chunk, len(points), max_size, thread_count)
        fits.points[indices], fits.costs[indices] = points, costs

    def _omit_fixed_shift(self, bounds: FloatArray) -> KernelRanges:
        """Without the derivative by a Q shift that is held at zero, the polarized kernel skips constant slabs."""
        passes = self.ranges.canted_passes.copy()
        for item in passes:
            operation = self.constants.operations[item["shift"]]
            if operation["code"] == INPUT and not (operation["offset"] or bounds[:, operation["a"]].any()):
                item["shift"] = 0
        return self.ranges._replace(canted_passes=passes)

    def _pack_transform(self, transform: ResidualTransform) -> FloatArray:
        """(4 + vector, padded datum), zero in the padding. The data sets share the rows of the vectors."""
        if (table := self._packed_transforms.get(transform)) is None:
            vector_count = max((len(item.vectors) for item in transform.correlations), default=0)
            table = allocate_aligned((FIRST_VECTOR + vector_count, self.packed.padded_length))
            table[:FIRST_VECTOR, self.packed.data_indices] = transform.stack_arrays()
            for data_slice, vectors in transform.correlations:
                table[FIRST_VECTOR : FIRST_VECTOR + len(vectors), self.packed.data_indices[data_slice]] = vectors
            self._packed_transforms[transform] = table
        return table

    def _allocate_slacks(self, count: int, row_count: int) -> FloatArray:
        return np.zeros((count, len(self.constants.slack_slots), row_count))

    def _allocate_work_arrays(self, count: int, row_count: int) -> list[FloatArray]:
        """The float32 fields of `Buffers`, from `outputs` on."""
        constants, ranges = self.constants, self.ranges
        diagonal_count = int(max(constants.bands["count"].max(), ranges.curves["term_count"].max()))
        return [
            allocate_aligned((count, row_count, self.packed.passes.output_length)),
            allocate_aligned((count, row_count, self.packed.padded_length)),
            allocate_workspace(len(constants.slabs) if len(ranges.scalar_passes) else 0, is_canted=False),
            allocate_workspace(len(constants.slabs) if len(ranges.canted_passes) else 0, is_canted=True),
            allocate_aligned((1 if constants.width_table is None else 3, diagonal_count, SIMD_WIDTH)),
        ]

    def _get_solver(self) -> tuple[Buffers, LmWorkspace]:
        """This thread's, for one fit."""
        storage: dict[str, Any] = vars(self._thread_storage)
        if "solver" not in storage:
            size, constants = self._coordinate_count, self.constants
            trial, best = (
                (np.zeros((1, size)), np.zeros((1, size + 1, size + 1)), self._allocate_slacks(1, size + 1))
                for _ in range(2)
            )
            tape = np.zeros((1, len(constants.operations))), np.zeros((1, len(constants.columns)))
            matrix_shape, index_shape = get_workspace_shapes(size, len(constants.slack_slots))
            workspaces = np.zeros(matrix_shape), np.zeros(index_shape, np.int64)
            storage["solver"] = (
                Buffers(trial[0], *tape, *trial[1:], *self._allocate_work_arrays(1, size + 1)),
                LmWorkspace(np.zeros(1, np.int64), *best, np.zeros((1, STATE_SIZE)), *workspaces),
            )
        return storage["solver"]

    @cached_property
    def _kernel_addresses(self) -> Kernels:
        return pipeline.find_addresses(self.constants, self.ranges, *self._get_solver())
