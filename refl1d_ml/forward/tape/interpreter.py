"""Runs a tape of scalar operations on a batch, with sparse forward-mode derivatives.

A *slot* is the index of an operation, and of its result in `values` (batch, slot). The derivatives of slot s are
`tangents[:, offsets[s]:offsets[s + 1]]`, with respect to the coordinates `columns[offsets[s]:offsets[s + 1]]`.
A *block* is a range of slots that have the same columns, so that their tangents are equally spaced.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.numerics.indirect_call import get_address, invoke
from refl1d_ml.numerics.jit import compiled_without_allocation, inlined

type SparseTangents = tuple[FloatArray, IntArray, IntArray]  # tangents, offsets, columns

CALL, CONSTANT, INPUT, AFFINE, ADD, MULTIPLY, DIVIDE, POWER, ARCTAN2, MAXIMUM, MINIMUM = range(11)
EXP, LOG, SIN, ERFC, ERFCX, FLOOR, STEP, FIND, GATHER, DOT, PIECEWISE, KERNEL = range(11, 23)
TWO_OVER_SQRT_PI = 2 / math.sqrt(math.pi)

# An operation applies `code` to the slots `a` and `b`. The caller fills the CALL slots.
#   INPUT      offset + scale × coordinate a
#   AFFINE     offset + scale × a
#   ADD        a + scale × b
#   STEP       1 if a is positive, and otherwise 0
# For the others, `a` is the first slot of a block.
#   FIND       how many of its `offset` slots are within b of the first; from `a` downwards if `scale` is -1
#   GATHER     its slot number b, of `offset` slots
#   DOT        the scalar product of `offset` slots with those of the block at `b`
#   PIECEWISE  a polynomial at b. Each of `offset` segments has its start, and `scale` coefficients in b - start
#   KERNEL     calls the compiled function at the address `offset`, which fills the next `scale` slots. Those are CALL
#              slots with the same `a` and `b`, and have its further arguments in their `offset` and `scale`
OPERATION = np.dtype([("code", "i4"), ("a", "u4"), ("b", "u4"), ("offset", "f8"), ("scale", "f8")], align=True)


@cache
def get_kernel_address(kernel: Any) -> int:
    """For KERNEL. A kernel is compiled only when a tape records it."""
    arrays = np.zeros(1, np.int32), np.zeros((1, 2), np.uint32), np.zeros(1), np.zeros(1)
    return get_address(kernel, (np.zeros(1, OPERATION), 0, *arrays))


@inlined
def apply_operation(code: int, a: float, b: float, offset: float, scale: float) -> tuple[float, float, float]:
    """For the codes from AFFINE to STEP: the value, and its derivatives by `a` and `b`."""
    grad_b = 0.0
    if code == AFFINE:
        value, grad_a = offset + scale * a, scale
    elif code == ADD:
        value, grad_a, grad_b = a + scale * b, 1.0, scale
    elif code == MULTIPLY:
        value, grad_a, grad_b = a * b, b, a
    elif code == DIVIDE:
        value, grad_a, grad_b = a / b, 1 / b, -a / (b * b)
    elif code == POWER:
        value = a**b
        grad_a = b * value / a if a != 0 else 1.0 if b == 1 else 0.0
        grad_b = value * math.log(a) if a > 0 else 0.0
    elif code == ARCTAN2:
        value, grad_a, grad_b = math.atan2(a, b), b / (a * a + b * b), -a / (a * a + b * b)
    elif code == MAXIMUM:
        value, grad_a, grad_b = (a, 1.0, 0.0) if a >= b else (b, 0.0, 1.0)
    elif code == MINIMUM:
        value, grad_a, grad_b = (a, 1.0, 0.0) if a <= b else (b, 0.0, 1.0)
    elif code == EXP:
        value = grad_a = math.exp(a)
    elif code == LOG:
        value, grad_a = math.log(a), 1 / a
    elif code == SIN:
        value, grad_a = math.sin(a), math.cos(a)
    elif code == ERFC:
        value, grad_a = math.erfc(a), -TWO_OVER_SQRT_PI * math.exp(-a * a)
    elif code == ERFCX:
        if a < 25:
            value = math.exp(a * a) * math.erfc(a)
        else:  # the asymptotic series, since the factors overflow
            y = 0.5 / (a * a)
            value = (1 - y * (1 - 3 * y * (1 - 5 * y * (1 - 7 * y)))) * (0.5 * TWO_OVER_SQRT_PI / a)
        grad_a = 2 * a * value - TWO_OVER_SQRT_PI
    elif code == FLOOR:
        value, grad_a = np.floor(a), 0.0
    else:
        value, grad_a = 1.0 if a > 0 else 0.0, 0.0
    return value, grad_a, grad_b


@compiled_without_allocation
def run_operations(
    operations: RecordArray,
    start: int,
    stop: int,
    offsets: IntArray,
    operand_tangents: IntArray,
    points: FloatArray,
    values: FloatArray,
    tangents: FloatArray,
) -> None:
    """Fill the slots from `start` to `stop`, and their tangents unless `tangents` has only tangent 0, which is zero.

    `operand_tangents` (tangent, 2) has the tangents of both operands with respect to the same coordinate.
    """
    has_derivatives = tangents.shape[1] > 1
    for batch_index in range(len(points)):
        row_values, row_tangents = values[batch_index], tangents[batch_index]
        for slot in range(np.uint32(start), np.uint32(stop)):  # unsigned indices need no check for a negative value
            operation = operations[slot]
            code = operation.code
            if code == CALL:
                continue
            if code <= INPUT:
                row_values[slot] = operation.offset
                if code == INPUT:
                    row_values[slot] += operation.scale * points[batch_index, operation.a]
                    if has_derivatives:
                        row_tangents[offsets[slot]] = operation.scale
                continue
            if code == KERNEL:
                arguments = operations, np.int64(slot), offsets, operand_tangents, row_values, row_tangents
                invoke(int(operation.offset), arguments)  # type: ignore[arg-type]
                row_values[slot] = 0
                continue
            a, b, grad_b = row_values[operation.a], row_values[operation.b], 0.0
            if code >= GATHER:
                count, first = int(operation.offset), np.int64(operation.a)
                stride = offsets[first + 1] - offsets[first]
                tangent_stop = offsets[slot + 1] if has_derivatives else offsets[slot]
                value = 0.0
                if code == GATHER:
                    position = int(b) if b >= 0 and b < count else 0
                    value = row_values[first + position]
                    for index in range(offsets[slot], tangent_stop):
                        source = operand_tangents[index, 0]
                        row_tangents[index] = row_tangents[source + position * stride if source else 0]
                elif code == DOT:
                    second = np.int64(operation.b)
                    second_stride = offsets[second + 1] - offsets[second]
                    for term in range(count):
                        value += row_values[first + term] * row_values[second + term]
                    for index in range(offsets[slot], tangent_stop):
                        total, source = 0.0, operand_tangents[index, 0]
                        for term in range(count if source else 0):
                            total += row_tangents[source + term * stride] * row_values[second + term]
                        source = operand_tangents[index, 1]
                        for term in range(count if source else 0):
                            factor = row_values[first + term]
                            total += row_tangents[source + term * second_stride] * factor
                        row_tangents[index] = total
                else:
                    term_count, position = int(operation.scale), 0
                    for segment in range(1, count):
                        if row_values[first + segment * (term_count + 1)] < b:
                            position = segment * (term_count + 1)
                    distance = b - row_values[first + position]
                    for term in range(term_count):
                        grad_b = grad_b * distance + value
                        value = value * distance + row_values[first + position + term_count - term]
                    for index in range(offsets[slot], tangent_stop):
                        total, source = 0.0, operand_tangents[index, 0]
                        if source:
                            row = source + position * stride
                            for term in range(term_count):
                                total = total * distance + row_tangents[row + (term_count - term) * stride]
                            total -= grad_b * row_tangents[row]
                        row_tangents[index] = total + grad_b * row_tangents[operand_tangents[index, 1]]
                row_values[slot] = value
                continue
            if code != FIND:
                value, grad_a, grad_b = apply_operation(code, a, b, operation.offset, operation.scale)
            else:
                value, grad_a = 0.0, 0.0
                for term in range(int(operation.offset)):
                    if abs(row_values[operation.a + term * int(operation.scale)] - a) > b:
                        break
                    value += 1.0
            row_values[slot] = value
            if has_derivatives:
                for index in range(np.uint32(offsets[slot]), np.uint32(offsets[slot + 1])):
                    tangent_a = row_tangents[operand_tangents[index, 0]]
                    tangent_b = row_tangents[operand_tangents[index, 1]]
                    row_tangents[index] = grad_a * tangent_a + grad_b * tangent_b
