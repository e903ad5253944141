"""Runs a small tape at many positions at once, with derivatives by one adjoint sweep."""

from collections.abc import Sequence

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.forward.tape.interpreter import ADD, AFFINE, CONSTANT, GATHER, INPUT, MULTIPLY, STEP, apply_operation
from refl1d_ml.forward.tape.recorder import Node, Operation, Tape, Value
from refl1d_ml.numerics.jit import compiled, inlined
from refl1d_ml.numerics.simd import SIMD_WIDTH, broadcast, load, store

# The small tape is a block of constants: three sizes, and then the fields of each operation. An INPUT is the position
# if its A is 0, and otherwise argument A - 1. A GATHER is A where B is 0, and otherwise the operation number OFFSET.
OPERATION_COUNT, POSITION_COUNT, GROUP_SIZE = range(3)
HEADER_SIZE, FIELD_COUNT = 3, 6
CODE, A, B, OFFSET, SCALE, IS_VARIABLE = range(FIELD_COUNT)
VALUE, GRAD_A, GRAD_B, ADJOINT = range(4)  # rows of each operation's registers
CHUNK_SIZE = 3 * SIMD_WIDTH  # positions, so that the registers stay in the cache


def _get_operands(operation: Operation) -> tuple[int, ...]:
    code, a, b, _, _ = operation
    return () if code in (CONSTANT, INPUT) else (a, b, a + 1) if code == GATHER else (a, b)


def _list_dependencies(result: Node) -> dict[int, Operation]:
    """By slot, in increasing order."""
    operations, slots = result.tape.list_operations(), {result.slot}
    for slot in range(result.slot, -1, -1):
        slots.update(_get_operands(operations[slot]) if slot in slots else ())
    return {slot: operations[slot] for slot in sorted(slots)}


def find_inputs(result: Node) -> set[int]:
    """The indices of the inputs that `result` depends on."""
    return {a for code, a, *_ in _list_dependencies(result).values() if code == INPUT}


def record_map(
    tape: Tape, result: Node, arguments: Sequence[Value], positions: Sequence[Value], group_size: int = 1
) -> list[Value]:
    """The means of `result` over groups of 1 or 2 `positions`. Its tape's inputs are the position and `arguments`."""
    rows: list[tuple[float, ...]] = []
    indices: dict[int, int] = {}
    for slot, operation in _list_dependencies(result).items():
        (code, a, b, offset, scale), operands = operation, [indices[item] for item in _get_operands(operation)]
        if code == AFFINE and (offset, scale) == (0, 1):  # a copy in a block
            indices[slot] = operands[0]
            continue
        is_variable = any(rows[index][IS_VARIABLE] for index in operands) or (code, a) == (INPUT, 0)
        indices[slot] = len(rows)
        rows.append((code, *(*operands, *(a, b, offset)[len(operands) :]), scale, is_variable))
    constants = [float(value) for row in [(len(rows), len(positions), group_size), *rows] for value in row]
    count, first = len(positions) // group_size, tape.record_block(constants)[0].slot
    return tape.record_kernel(run_map, arguments, positions, count, first)


@inlined
def _store_means(items: FloatArray, count: int, group_size: int, out: FloatArray, stride: int) -> None:
    for index in range(count // group_size):
        first, last = np.uint32(index * group_size), np.uint32((index + 1) * group_size - 1)
        out[np.uint32(index * stride)] = 0.5 * (items[first] + items[last])


@inlined
def _run_forward(fields: FloatArray, registers: FloatArray, index: int, count: int) -> None:
    """For an operation with operands. The frequent ones are vectorized."""
    code, a, b, offset, scale = int(fields[CODE]), int(fields[A]), int(fields[B]), fields[OFFSET], fields[SCALE]
    if AFFINE <= code <= MULTIPLY:
        for i in range(0, count, SIMD_WIDTH):
            first, second = load(registers, (a, VALUE, i)), load(registers, (b, VALUE, i))
            value = (
                first * second
                if code == MULTIPLY
                else first + second * scale
                if code == ADD
                else first * scale + offset
            )
            store(registers, (index, VALUE, i), value)
    elif code == STEP:
        for i in range(np.uint32(count)):
            registers[index, VALUE, i] = 1.0 if registers[a, VALUE, i] > 0 else 0.0
    elif code == GATHER:
        for i in range(np.uint32(count)):
            is_second = registers[b, VALUE, i] != 0
            registers[index, VALUE, i] = registers[int(offset), VALUE, i] if is_second else registers[a, VALUE, i]
    else:
        for i in range(np.uint32(count)):
            value_i, grad_a, grad_b = apply_operation(
                code, registers[a, VALUE, i], registers[b, VALUE, i], offset, scale
            )
            registers[index, VALUE, i], registers[index, GRAD_A, i], registers[index, GRAD_B, i] = (
                value_i,
                grad_a,
                grad_b,
            )


@inlined
def _add_product(registers: FloatArray, source: int, factor: FloatArray, target: int) -> None:
    """A NaN in `factor` is ignored where the result does not depend on `source`."""
    adjoint, total = registers[source, ADJOINT], registers[target, ADJOINT]
    for i in range(np.uint32(len(total))):
        total[i] += adjoint[i] * factor[i] if adjoint[i] != 0 else 0.0


@inlined
def _run_adjoint(fields: FloatArray, registers: FloatArray, index: int) -> None:
    code, a, b, scale, width = int(fields[CODE]), int(fields[A]), int(fields[B]), fields[SCALE], registers.shape[2]
    if AFFINE <= code <= ADD:
        for operand in range(1 if code == AFFINE else 2):
            target, factor = b if operand else a, scale if operand or code == AFFINE else 1.0
            for i in range(0, width, SIMD_WIDTH):
                total = load(registers, (target, ADJOINT, i)) + load(registers, (index, ADJOINT, i)) * factor
                store(registers, (target, ADJOINT, i), total)
    elif code == GATHER:
        for i in range(np.uint32(width)):
            registers[int(fields[OFFSET]) if registers[b, VALUE, i] != 0 else a, ADJOINT, i] += registers[
                index, ADJOINT, i
            ]
    elif code > INPUT and code != STEP:
        for operand in range(2):
            factor_row = (
                registers[a if operand else b, VALUE] if code == MULTIPLY else registers[index, GRAD_A + operand]
            )
            _add_product(registers, index, factor_row, b if operand else a)


@inlined
def _run_chunk(program: FloatArray, arguments: FloatArray, positions: FloatArray, registers: FloatArray) -> None:
    """The values and partial derivatives at the first `positions`. What is the same at all is computed once."""
    for index in range(len(registers) - 1):
        fields = program[HEADER_SIZE + FIELD_COUNT * index :]
        is_variable = fields[IS_VARIABLE] != 0 and len(positions) > 1
        if fields[CODE] > INPUT:
            _run_forward(fields, registers, index, CHUNK_SIZE if is_variable else 1)
        elif fields[IS_VARIABLE]:
            for i in range(CHUNK_SIZE):
                registers[index, VALUE, i] = positions[min(i, len(positions) - 1)]
        else:
            registers[index, VALUE, 0] = arguments[int(fields[A]) - 1] if fields[CODE] == INPUT else fields[OFFSET]
        zero = broadcast(load(registers, (index, VALUE, 0)), 0)
        for row in range(0 if is_variable else 3 if fields[CODE] > MULTIPLY else 1):
            uniform = broadcast(zero, registers[index, row, 0])
            for i in range(0, CHUNK_SIZE, SIMD_WIDTH):
                store(registers, (index, row, i), uniform)
        for i in range(0, CHUNK_SIZE, SIMD_WIDTH):
            store(registers, (index, ADJOINT, i), zero + (1 if index == len(registers) - 2 else 0))


@compiled
def run_map(
    operations: RecordArray,
    slot: int,
    offsets: IntArray,
    operand_tangents: IntArray,
    values: FloatArray,
    tangents: FloatArray,
) -> None:
    """A kernel of the tape, with the arguments at `a`, the positions at `b`, and the small tape at `offset`."""
    arguments, positions = np.int64(operations[slot].a), np.int64(operations[slot].b)
    program = values[int(operations[slot + 1].offset) :]
    operation_count, group_size = int(program[OPERATION_COUNT]), int(program[GROUP_SIZE])
    position_count, column_count = int(program[POSITION_COUNT]), offsets[slot + 1] - offsets[slot]
    argument_stride = offsets[arguments + 1] - offsets[arguments]
    position_stride = offsets[positions + 1] - offsets[positions]
    registers = np.empty((operation_count + 1, 4, CHUNK_SIZE))
    total, has_derivatives = registers[operation_count, 0], len(tangents) > 1
    for start in range(0, position_count, CHUNK_SIZE):
        count, first = min(position_count - start, CHUNK_SIZE), slot + 1 + start // group_size
        _run_chunk(program, values[arguments:], values[positions + start : positions + start + count], registers)
        _store_means(registers[operation_count - 1, VALUE], count, group_size, values[first:], 1)
        for index in range(operation_count - 1 if has_derivatives else -1, -1, -1):
            _run_adjoint(program[HEADER_SIZE + FIELD_COUNT * index :], registers, index)
        for column in range(column_count if has_derivatives else 0):
            for i in range(CHUNK_SIZE):
                total[i] = 0
            for index in range(operation_count):
                fields = program[HEADER_SIZE + FIELD_COUNT * index :]
                if fields[CODE] != INPUT:
                    continue
                source = operand_tangents[offsets[slot] + column, 0 if fields[A] else 1]
                if source and not fields[A]:
                    for i in range(count):
                        total[i] += registers[index, ADJOINT, i] * tangents[source + (start + i) * position_stride]
                elif source:
                    tangent = tangents[source + (int(fields[A]) - 1) * argument_stride]
                    for i in range(0, CHUNK_SIZE if tangent else 0, SIMD_WIDTH):
                        store(total, (i,), load(total, (i,)) + load(registers, (index, ADJOINT, i)) * tangent)
            _store_means(total, count, group_size, tangents[offsets[first] + column :], column_count)
