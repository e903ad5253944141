"""A finished tape. `interpreter` describes its slots and tangents."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray, RecordArray
from refl1d_ml.forward.tape.black_box import BlackBox
from refl1d_ml.forward.tape.interpreter import CALL, SparseTangents, run_operations
from refl1d_ml.numerics.processes import BatchFunction, ProcessPool


@dataclass(frozen=True)
class Call:
    """A function between two operations of the tape. Its derivatives are forward differences in float64."""

    function: BatchFunction
    argument_slots: IntArray
    columns: IntArray  # the coordinates that the arguments depend on
    step: float  # as a fraction of a parameter's range
    start: int  # the slots of the results
    stop: int
    # The part of the model, if the function sets the user's parameters, which confines the program to one thread.
    callback_name: str


@dataclass(frozen=True)
class Program:
    operations: RecordArray
    offsets: IntArray
    columns: IntArray
    operand_tangents: IntArray
    calls: tuple[Call, ...]
    depends_on_profile: BoolArray  # (slot,): whether it depends on a call or a block
    kernel_cost: float  # of its slow kernels, as in `Evaluator.operation_count`

    def run(
        self, points: FloatArray, derivatives: bool = False, slots: IntArray | None = None
    ) -> tuple[FloatArray, SparseTangents]:
        """Values (batch, slot) and tangents at `points` (batch, coordinate). Only `slots`, if given, are valid."""
        points = np.ascontiguousarray(points, float)
        values = np.empty((len(points), len(self.operations)))
        tangents = np.empty((len(points), len(self.columns) if derivatives else 1))
        tangents[:, 0] = 0
        arrays = self.offsets, self.operand_tangents, points, values, tangents
        start, needs_profiles = 0, slots is None or self.depends_on_profile[slots].any()
        operations = self.operations if needs_profiles else self._operations_without_profiles
        for call, black_box in zip(self.calls, self.black_boxes, strict=True) if needs_profiles else ():
            run_operations(operations, start, call.start, *arrays)
            arguments = values.take(call.argument_slots, axis=1)
            if derivatives:
                argument_tangents = tangents[:, self._argument_tangents[call.start]]
                results, jacobians = black_box.differentiate(points[:, call.columns], arguments, argument_tangents)
                tangent_range = slice(self.offsets[call.start], self.offsets[call.stop])
                tangents[:, tangent_range] = jacobians.transpose(0, 2, 1).reshape(len(values), -1)
            else:
                results = black_box.evaluate(arguments)
            values[:, call.start : call.stop] = results
            start = call.stop
        run_operations(operations, start, len(operations), *arrays)
        return values, (tangents, self.offsets, self.columns)

    @cached_property
    def _operations_without_profiles(self) -> RecordArray:
        operations = self.operations.copy()
        operations["code"][self.depends_on_profile] = CALL
        return operations

    @cached_property
    def _argument_tangents(self) -> dict[int, IntArray]:
        """By `Call.start`, (column, argument); tangent 0 where there is no dependence."""
        count = int(self.columns.max()) + 1
        return {call.start: self.find_tangents(call.argument_slots, count).T[call.columns] for call in self.calls}

    @cached_property
    def black_boxes(self) -> list[BlackBox]:
        """One for each call."""
        return [BlackBox(call.function, call.step) for call in self.calls]

    def use_processes(self, count: int) -> None:
        """Let up to `count` processes share the rows of each call."""
        pool = ProcessPool([call.function for call in self.calls], count)
        for index, black_box in enumerate(self.black_boxes):
            black_box.function, black_box.pool = partial(pool.map_rows, index), pool

    def get_columns(self, slots: IntArray) -> set[int]:
        """The coordinates that any of `slots` depends on."""
        is_selected = np.zeros(len(self.operations), bool)
        is_selected[slots] = True
        return set(self.columns[1:][np.repeat(is_selected, np.diff(self.offsets))].tolist())

    def find_tangents(self, slots: IntArray, coordinate_count: int) -> IntArray:
        """(slot, coordinate): the index of the tangent that holds each derivative of `slots`."""
        indices = np.zeros((len(slots), coordinate_count), int)
        for row, slot in zip(indices, slots, strict=True):
            slot_indices = np.arange(self.offsets[slot], self.offsets[slot + 1])
            row[self.columns[slot_indices]] = slot_indices
        return indices
