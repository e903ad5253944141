"""From the theory and its derivatives to the residuals and the normal equations."""

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.forward.backends.kernels.convolution import ROW_GROUP_SIZE
from refl1d_ml.forward.tape.interpreter import SparseTangents
from refl1d_ml.numerics.jit import compiled_without_allocation
from refl1d_ml.numerics.simd import SIMD_WIDTH, asinh, broadcast, load, reduce_sum, sqrt, store

OFFSET, LINEAR_WEIGHT, LOG_WEIGHT, LOG_GAIN, FIRST_VECTOR = range(5)  # rows of a packed `ResidualTransform`


@compiled_without_allocation
def add_normal_equations(
    curves: RecordArray, rows: IntArray, transform: FloatArray, theory: FloatArray, normal: FloatArray
) -> None:
    """Convert `theory` (batch, row, padded datum) to residuals in place, and add the products of its rows to the lower
    triangle of `normal` (batch, row, row). `curves` and `rows` are those of `apply_resolution`.
    """
    for batch_index in range(len(normal)):
        for curve in curves:
            row_stop = curve.row_stop if theory.shape[1] > 1 else curve.row_start + 1
            for datum in range(curve.start, curve.stop, SIMD_WIDTH):
                value, slope = load(theory, (batch_index, 0, datum)), load(transform, (LINEAR_WEIGHT, datum))
                log_weight, gain = load(transform, (LOG_WEIGHT, datum)), load(transform, (LOG_GAIN, datum))
                residual = load(transform, (OFFSET, datum)) + slope * value
                if reduce_sum(log_weight) != 0:
                    residual += log_weight * asinh(gain * value)
                    slope += log_weight * gain / sqrt(1 + (gain * value) * (gain * value))
                store(theory, (batch_index, 0, datum), residual)
                for i in range(curve.row_start + 1, row_stop):
                    store(theory, (batch_index, rows[i], datum), slope * load(theory, (batch_index, rows[i], datum)))
            last = row_stop - 1
            for j in range(curve.row_start, row_stop, ROW_GROUP_SIZE):
                r0, r1, r2, r3 = rows[j], rows[min(j + 1, last)], rows[min(j + 2, last)], rows[min(j + 3, last)]
                for vector in range(FIRST_VECTOR, len(transform)):
                    s0 = s1 = s2 = s3 = broadcast(load(transform, (0, 0)), 0)
                    for datum in range(curve.start, curve.stop, SIMD_WIDTH):
                        value = load(transform, (vector, datum))
                        s0 += value * load(theory, (batch_index, r0, datum))
                        s1 += value * load(theory, (batch_index, r1, datum))
                        s2 += value * load(theory, (batch_index, r2, datum))
                        s3 += value * load(theory, (batch_index, r3, datum))
                    c0, c1, c2, c3 = reduce_sum(s0), reduce_sum(s1), reduce_sum(s2), reduce_sum(s3)
                    for datum in range(curve.start, curve.stop, SIMD_WIDTH):
                        value = load(transform, (vector, datum))
                        # All loads precede the stores, since the last group may repeat a row.
                        s0 = load(theory, (batch_index, r0, datum)) - c0 * value
                        s1 = load(theory, (batch_index, r1, datum)) - c1 * value
                        s2 = load(theory, (batch_index, r2, datum)) - c2 * value
                        s3 = load(theory, (batch_index, r3, datum)) - c3 * value
                        store(theory, (batch_index, r0, datum), s0)
                        store(theory, (batch_index, r1, datum), s1)
                        store(theory, (batch_index, r2, datum), s2)
                        store(theory, (batch_index, r3, datum), s3)
            for j in range(curve.row_start, row_stop, ROW_GROUP_SIZE):  # these rows stay in the L1 cache
                others = rows[j], rows[min(j + 1, last)], rows[min(j + 2, last)], rows[min(j + 3, last)]
                for i in range(j, row_stop):
                    row = rows[i]
                    s0 = s1 = s2 = s3 = broadcast(load(transform, (0, 0)), 0)
                    for datum in range(curve.start, curve.stop, SIMD_WIDTH):
                        value = load(theory, (batch_index, row, datum))
                        s0 += value * load(theory, (batch_index, others[0], datum))
                        s1 += value * load(theory, (batch_index, others[1], datum))
                        s2 += value * load(theory, (batch_index, others[2], datum))
                        s3 += value * load(theory, (batch_index, others[3], datum))
                    sums = reduce_sum(s0), reduce_sum(s1), reduce_sum(s2), reduce_sum(s3)
                    for n in range(min(ROW_GROUP_SIZE, i + 1 - j)):
                        normal[batch_index, max(row, others[n]), min(row, others[n])] += sums[n]


@compiled_without_allocation
def set_prior_terms(
    values: FloatArray,
    tangents: SparseTangents,
    slots: tuple[IntArray, IntArray],
    normal: FloatArray,
    slacks: FloatArray,
) -> None:
    """Fill the lower triangle of `normal` from the priors' residuals, and `slacks` (batch, constraint, row).

    `slots` are those of the residuals and of the slacks.
    """
    derivatives, offsets, columns = tangents
    residual_slots, slack_slots = slots
    row_count = normal.shape[1]
    for batch_index in range(len(values)):
        for row in range(row_count):
            for other in range(row + 1):
                normal[batch_index, row, other] = 0
            for constraint in range(len(slack_slots)):
                slacks[batch_index, constraint, row] = 0 if row else values[batch_index, slack_slots[constraint]]
        for index in range(len(residual_slots)):
            slot = residual_slots[index]
            normal[batch_index, 0, 0] += values[batch_index, slot] * values[batch_index, slot]
            for entry in range(offsets[slot], offsets[slot + (row_count > 1)]):
                row, derivative = 1 + columns[entry], derivatives[batch_index, entry]
                normal[batch_index, row, 0] += derivative * values[batch_index, slot]
                for other in range(offsets[slot], offsets[slot + 1]):
                    if columns[other] < row:
                        normal[batch_index, row, 1 + columns[other]] += derivative * derivatives[batch_index, other]
        for constraint in range(len(slack_slots)):
            slot = slack_slots[constraint]
            for entry in range(offsets[slot], offsets[slot + (row_count > 1)]):
                slacks[batch_index, constraint, 1 + columns[entry]] = derivatives[batch_index, entry]
