"""Kernels that fill a whole block of the tape at once. `interpreter` describes their arguments."""

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.numerics.jit import compiled, compiled_without_allocation
from refl1d_ml.numerics.simd import SIMD_WIDTH, broadcast, load, store

SEGMENT_SIZE = 5  # the start, and the coefficients of a cubic


@compiled_without_allocation
def compute_segment_means(
    operations: RecordArray,
    slot: int,
    offsets: IntArray,
    operand_tangents: IntArray,
    values: FloatArray,
    tangents: FloatArray,
) -> None:
    """The means over equal slices from 0 to 1 of the `offset` cubic segments at `a`, which are as in PIECEWISE."""
    count, operation = int(operations[slot].scale), operations[slot + 1]
    segment = np.int64(operation.a)
    last_segment = segment + SEGMENT_SIZE * (int(operation.offset) - 1)
    stride = np.uint64(offsets[slot + 1] - offsets[slot] if len(tangents) > 1 else 0)
    position = 0.0
    for result in range(slot + 1, slot + 1 + count):
        edge, total, target = (result - slot) / count, 0.0, np.uint64(offsets[result])
        for column in range(stride):
            tangents[target + column] = 0
        while True:
            is_last_part = segment == last_segment or not values[segment + SEGMENT_SIZE] < edge
            stop = edge if is_last_part else max(values[segment + SEGMENT_SIZE], position)
            lower, upper = position - values[segment], stop - values[segment]
            c0, c1, c2, c3 = values[segment + 1], values[segment + 2], values[segment + 3], values[segment + 4]
            w0 = count * (stop - position)
            w1, squares = w0 * 0.5 * (upper + lower), upper * upper + lower * lower
            w2, w3 = w0 * (squares + upper * lower) * (1 / 3), w1 * 0.5 * squares
            total += c0 * w0 + c1 * w1 + c2 * w2 + c3 * w3
            grad_start = -(c1 * w0 + 2 * c2 * w1 + 3 * c3 * w2)
            t0 = np.uint64(offsets[segment])
            t1 = t0 + stride
            t2 = t1 + stride
            t3 = t2 + stride
            t4 = t3 + stride
            for column in range(stride):
                tangents[target + column] += (
                    grad_start * tangents[t0 + column]
                    + w0 * tangents[t1 + column]
                    + w1 * tangents[t2 + column]
                    + w2 * tangents[t3 + column]
                    + w3 * tangents[t4 + column]
                )
            if is_last_part:
                break
            segment += SEGMENT_SIZE
            if stop > 0:  # moving the next start moves the step between the two segments
                step = count * (c0 + upper * (c1 + upper * (c2 + upper * c3)) - values[segment + 1])
                for column in range(stride):
                    tangents[target + column] += step * tangents[t4 + stride + column]
            position = stop
        values[result], position = total, edge


@compiled
def convolve_block(
    operations: RecordArray,
    slot: int,
    offsets: IntArray,
    operand_tangents: IntArray,
    values: FloatArray,
    tangents: FloatArray,
) -> None:
    """The block at `a`, extended by its ends, with the `offset` weights at `b`. If `scale`, first clipped to [0, 1]."""
    count, operation = int(operations[slot].scale), operations[slot + 1]
    first, weights, weight_count = np.int64(operation.a), np.int64(operation.b), int(operation.offset)
    stride, weight_stride = offsets[first + 1] - offsets[first], offsets[weights + 1] - offsets[weights]
    column_count, radius = offsets[slot + 1] - offsets[slot] if len(tangents) > 1 else 0, weight_count // 2
    # The padded values, the padded tangents of one column, and the results.
    rows = np.empty((3, count + weight_count + SIMD_WIDTH))
    for row in range(2):
        for index in range(count + weight_count - 1, rows.shape[1]):
            rows[row, index] = 0
    for column in range(-1, column_count):
        row, source, weight_source = 0, 1, 0
        if column < 0:
            for index in range(count):
                value = values[first + index]
                rows[0, radius + index] = (
                    value if not operation.scale else 0 if value < 0 else 1 if value > 1 else value
                )
        else:
            row, source = 1, operand_tangents[offsets[slot] + column, 0]
            weight_source = operand_tangents[offsets[slot] + column, 1]
            for index in range(count if source else 0):
                rows[1, np.uint64(radius + index)] = tangents[np.uint64(source + index * stride)]
            for index in range(count if source and operation.scale else 0):
                if rows[0, radius + index] != values[first + index]:
                    rows[1, radius + index] = 0
        for index in range(radius):
            rows[row, index], rows[row, radius + count + index] = rows[row, radius], rows[row, radius + count - 1]
        for index in range(0, count, SIMD_WIDTH):
            total = broadcast(load(rows, (0, 0)), 0)
            for term in range(weight_count if source else 0):
                total += load(rows, (row, index + term)) * values[weights + term]
            for term in range(weight_count if weight_source else 0):
                total += load(rows, (0, index + term)) * tangents[weight_source + term * weight_stride]
            store(rows, (2, index), total)
        if column < 0:
            for index in range(count):
                values[slot + 1 + index] = rows[2, index]
        else:
            target = offsets[slot + 1] + column
            for index in range(count):
                tangents[np.uint64(target + index * column_count)] = rows[2, np.uint64(index)]
