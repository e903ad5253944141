"""Records arithmetic on the free parameters as a tape of scalar operations."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, reduce
from itertools import chain
from typing import Any

import numpy as np
from scipy import special

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.tape import interpreter as opcodes
from refl1d_ml.forward.tape.program import Call, Program
from refl1d_ml.numerics.processes import BatchFunction

type Operation = tuple[int, int, int, float, float]  # the fields of `interpreter.OPERATION`
type _Columns = tuple[int, ...]  # the coordinates that a slot depends on, in increasing order


class Node:
    """A number that depends on the free parameters. Constants stay floats, and equal expressions are one object."""

    __slots__ = ("slot", "tape")
    __array_ufunc__ = None  # makes NumPy's scalars defer to the operators here

    def __init__(self, tape: Tape, slot: int) -> None:
        self.tape, self.slot = tape, slot

    def __add__(self, other: Value) -> Value:
        if isinstance(other, Node):
            return self.tape.record(opcodes.ADD, self.slot, other.slot, 0.0, 1.0)
        return self.tape.record_affine(self, other, 1.0)

    def __mul__(self, other: Value) -> Value:
        if isinstance(other, Node):
            return self.tape.record(opcodes.MULTIPLY, self.slot, other.slot)
        return self.tape.record_affine(self, 0.0, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return self * -1.0

    def __sub__(self, other: Value) -> Value:
        if isinstance(other, Node):
            return self.tape.record(opcodes.ADD, self.slot, other.slot, 0.0, -1.0)
        return self + -other

    def __rsub__(self, other: float) -> Value:
        return self.tape.record_affine(self, other, -1.0)

    def __truediv__(self, other: Value) -> Value:
        return _record_binary(opcodes.DIVIDE, self, other) if isinstance(other, Node) else self * (1 / other)

    def __rtruediv__(self, other: float) -> Value:
        return _record_binary(opcodes.DIVIDE, other, self) if other else 0.0

    def __pow__(self, other: Value) -> Value:
        return _record_binary(opcodes.POWER, self, other)

    def __rpow__(self, other: float) -> Value:
        return _record_binary(opcodes.POWER, other, self)

    def __abs__(self) -> Value:
        return maximum(self, -self)


type Value = Node | float


def _record_binary(code: int, a: Value, b: Value) -> Node:
    tape = a.tape if isinstance(a, Node) else b.tape  # type: ignore[union-attr]
    return tape.record(code, tape.get_slot(a), tape.get_slot(b))


def _define_function(code: int, float_function: Callable[..., float]) -> Callable[..., Value]:
    def function(*operands: Value) -> Value:
        if isinstance(operands[0], Node) or isinstance(operands[-1], Node):
            return _record_binary(code, operands[0], operands[-1])
        return float(float_function(*operands))

    return function


exp = _define_function(opcodes.EXP, math.exp)
log = _define_function(opcodes.LOG, math.log)
sin = _define_function(opcodes.SIN, math.sin)
floor = _define_function(opcodes.FLOOR, math.floor)
arctan2 = _define_function(opcodes.ARCTAN2, math.atan2)
maximum = _define_function(opcodes.MAXIMUM, max)
minimum = _define_function(opcodes.MINIMUM, min)
erfc = _define_function(opcodes.ERFC, math.erfc)
erfcx = _define_function(opcodes.ERFCX, special.erfcx)
is_positive = _define_function(opcodes.STEP, lambda value: value > 0)


def ceil(value: Value) -> Value:
    return -floor(-value)


def cos(angle: Value) -> Value:
    return sin(angle + math.pi / 2)


def sign(value: Value) -> Value:
    """-1 below zero, and otherwise 1."""
    return 1 - 2 * is_positive(-value)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """`condition` is 0 or 1."""
    return if_true if if_true == if_false else condition * if_true + (1 - condition) * if_false


class Tape:
    def __init__(self) -> None:
        self._operations: list[Operation] = []
        self._nodes: list[Node] = []
        self._columns: list[_Columns] = []  # for each slot
        self._depends_on_profile: list[bool] = []
        self._recorded_nodes: dict[Operation, Node] = {}
        self._recorded_results: dict[Hashable, Any] = {}
        self._calls: list[Call] = []
        self.kernel_costs: dict[Hashable, float] = {}  # of each slow kernel, as in `Evaluator.operation_count`
        self.decide: Callable[[Node], bool] | None = None  # which way a traced function branches on a condition
        self.get_slot(0.0)  # so that a table of zeros means constants of zero

    def get_slot(self, value: Value) -> int:
        return (value if isinstance(value, Node) else self.record(opcodes.CONSTANT, offset=float(value))).slot

    def record_input(self, column: int, offset: float, scale: float) -> Node:
        return self._append((opcodes.INPUT, column, 0, offset, scale), (column,), False)

    def record_affine(self, node: Node, offset: float, scale: float) -> Value:
        if scale == 0 or (offset == 0 and scale == 1):
            return node if scale else float(offset)
        code, operand, _, inner_offset, inner_scale = self._operations[node.slot]
        if code == opcodes.AFFINE and (inner_offset, inner_scale) != (0, 1) and operand:  # not a copy in a block
            return self.record_affine(self._nodes[operand], offset + scale * inner_offset, scale * inner_scale)
        return self.record(opcodes.AFFINE, node.slot, 0, offset, scale)

    def record(self, code: int, a: int = 0, b: int = 0, offset: float = 0.0, scale: float = 0.0) -> Node:
        operation = (code, a, b, offset, scale)
        if (node := self._recorded_nodes.get(operation)) is None:
            columns: _Columns = ()
            is_dependent = False
            if code != opcodes.CONSTANT:
                is_dependent = self._depends_on_profile[a] or self._depends_on_profile[b]
                if code != opcodes.STEP and code != opcodes.FIND:
                    columns = _unite_columns(self._columns[a], self._columns[b])
            node = self._recorded_nodes[operation] = self._append(operation, columns, is_dependent)
        return node

    def record_block(self, values: Sequence[Value]) -> list[Node]:
        """Copies of `values` in consecutive slots with the same columns. They count as part of a profile."""
        if (key := tuple(values)) not in self._recorded_results:
            operations: list[Operation] = [
                (opcodes.AFFINE, item.slot, 0, 0.0, 1.0)
                if isinstance(item, Node)
                else (opcodes.AFFINE, 0, 0, item, 0.0)
                for item in values
            ]
            columns = reduce(_unite_columns, {self._columns[operation[1]] for operation in operations})
            if not any(isinstance(item, Node) for item in values):  # which is faster to run
                operations = [(opcodes.CONSTANT, *operation[1:]) for operation in operations]
            self._recorded_results[key] = [self._append(operation, columns, True) for operation in operations]
        return list(self._recorded_results[key])

    def record_kernel(
        self, kernel: Any, a: Sequence[Value], b: Sequence[Value], count: int, offset: float = 0.0, scale: float = 0.0
    ) -> list[Value]:
        """The `count` results of a compiled function of the blocks `a` and `b`, as `interpreter` describes it."""
        first, second = self.record_block(a)[0].slot, self.record_block(b)[0].slot if b else 0
        if (key := (kernel, first, second, count, offset, scale)) not in self._recorded_results:
            columns = _unite_columns(self._columns[first], self._columns[second])
            self._append((opcodes.KERNEL, first, second, opcodes.get_kernel_address(kernel), count), columns, True)
            results = [self._append((opcodes.CALL, first, second, offset, scale), columns, True) for _ in range(count)]
            # The results are a block, so another kernel needs no copy of them.
            self._recorded_results[key] = self._recorded_results[tuple(results)] = results
        return list(self._recorded_results[key])

    def record_once(self, key: Hashable, record: Callable[[], list[Value]]) -> list[Value]:
        """The results of `record`, or of an earlier one with an equal `key`."""
        if key not in self._recorded_results:
            self._recorded_results[key] = record()
        return list(self._recorded_results[key])

    def isolate(self, values: Sequence[Value]) -> list[Value]:
        """Equal values that count as part of a profile, so that a run for other slots skips what depends on them."""
        return [self.record_block([value])[0] if isinstance(value, Node) else value for value in values]

    def record_call(
        self,
        function: BatchFunction,
        arguments: Sequence[Value],
        result_count: int,
        step: float,
        callback_name: str = "",
    ) -> list[Value]:
        """The results of `function`. Equal functions of equal arguments are called once; `Call` describes the rest."""
        if not any(isinstance(argument, Node) for argument in arguments):
            return list(function(np.array([arguments], float))[0].tolist())
        slots = [self.get_slot(argument) for argument in arguments]
        key = function, *slots
        if key not in self._recorded_results:
            columns, start = reduce(_unite_columns, (self._columns[slot] for slot in slots)), len(self._operations)
            arrays = np.array(slots), np.array(columns, int)
            self._calls.append(Call(function, *arrays, step, start, start + result_count, callback_name))
            self._recorded_results[key] = [
                self._append((opcodes.CALL, 0, 0, 0.0, 0.0), columns, True) for _ in range(result_count)
            ]
        return list(self._recorded_results[key])

    def _append(self, operation: Operation, columns: _Columns, depends_on_profile: bool) -> Node:
        node = Node(self, len(self._operations))
        self._nodes.append(node)
        self._operations.append(operation)
        self._columns.append(columns)
        self._depends_on_profile.append(depends_on_profile)
        return node

    def list_operations(self) -> list[Operation]:
        return list(self._operations)

    def evaluate(self, points: FloatArray, values: Sequence[Value]) -> FloatArray:
        """(point, value)"""
        slots = np.array([self.get_slot(value) for value in values])
        return self.build_program(int(slots.max()) + 1).run(points, slots=slots)[0][:, slots]

    def build_program(self, slot_count: int | None = None) -> Program:
        """The operations that are recorded so far, or at least the first `slot_count` of them."""
        calls = tuple(call for call in self._calls if slot_count is None or call.start < slot_count)
        stop = slot_count or len(self._operations)
        while stop < len(self._operations) and self._operations[stop][0] == opcodes.CALL:
            stop += 1
        operations, slot_columns = np.array(self._operations[:stop], opcodes.OPERATION), self._columns[:stop]
        counts = np.fromiter(map(len, slot_columns), int)
        offsets = np.cumsum(np.append(1, counts), dtype=np.int32)
        columns = np.fromiter(chain([0], *slot_columns), np.int32)
        # The tangents are sorted by slot and then by column, so a binary search finds those of the operands.
        slots, stride = np.repeat(np.arange(len(counts)), counts), int(columns.max()) + 1
        keys = np.append(-1, slots * stride + columns[1:])
        operand_keys = (
            np.column_stack([operations["a"], operations["b"]]).astype(int)[slots] * stride + columns[1:, None]
        )
        indices = keys.searchsorted(operand_keys).clip(max=len(keys) - 1)
        operand_tangents = np.vstack([[0, 0], np.where(keys[indices] == operand_keys, indices, 0)]).astype(np.uint32)
        depends_on_profile, cost = np.array(self._depends_on_profile[:stop]), sum(self.kernel_costs.values())
        return Program(operations, offsets, columns, operand_tangents, calls, depends_on_profile, cost)


@lru_cache(4096)
def _unite_columns(first: _Columns, second: _Columns) -> _Columns:
    return tuple(sorted({*first, *second}))
