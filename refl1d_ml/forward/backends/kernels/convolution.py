"""From R at the nodes to the theory at the data: resolution, intensity and background."""

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.forward.backends.kernels.parratt_common import add_derivative
from refl1d_ml.forward.tape.interpreter import SparseTangents
from refl1d_ml.numerics.jit import compiled_without_allocation, inlined
from refl1d_ml.numerics.simd import SIMD_WIDTH, SimdVector, asinh, broadcast, load, sqrt, store

ROW_GROUP_SIZE = 4  # rows whose sums are interleaved, to hide the latency of an addition

# One data set.
CURVE = np.dtype(
    [
        ("start", "i4"),  # its range along the padded datum axis
        ("stop", "i4"),
        # Its range in `rows`: row 0, the rows on which R depends, and the rows on which only the detector depends.
        ("row_start", "i4"),
        ("reflectivity_row_stop", "i4"),
        ("row_stop", "i4"),
        ("intensity", "i4"),  # slots
        ("background", "i4"),
        ("broadening", "i4"),
        ("footprint", "i4"),
        ("angle", "i4"),
        ("term_count", "i4"),
    ]
)
# The resolution of SIMD_WIDTH consecutive data. Lane i is the sum over diagonals d < count and Chebyshev terms k of
# weights[start + d × term_count + k, i] × T_k(t_i) × R[node + d + i], where t_i encodes the σ of datum i.
BAND = np.dtype([("node", "i4"), ("start", "i4"), ("count", "i4")])
# Rows of `width_table`. With x² = |Σ VARIANCE[n] broadeningⁿ| / (1 + STRETCH × angle)², t = (asinh x - CENTER) × GAIN.
VARIANCE, STRETCH, CENTER, GAIN, INVERSE_Q = 0, 3, 4, 5, 6
WIDTH_ROW_COUNT = 7


@inlined
def _evaluate_polynomials(
    width_table: FloatArray, datum: int, broadening: float, angle: float, term_count: int, workspace: FloatArray
) -> tuple[SimdVector, SimdVector]:
    """Store T_k(t) and dT_k/dt in `workspace[1:, k]`. Return dt/d(broadening) and dt/d(angle)."""
    linear, quadratic = load(width_table, (VARIANCE + 1, datum)), load(width_table, (VARIANCE + 2, datum))
    variance = load(width_table, (VARIANCE, datum)) + broadening * (linear + broadening * quadratic)
    stretch, gain = load(width_table, (STRETCH, datum)), load(width_table, (GAIN, datum))
    spacing = 0.25 + 0.5 * (abs(0.75 + angle * stretch) + 0.75 + angle * stretch)  # 1 + stretch × angle, at least 1/4
    x = sqrt(abs(variance)) / spacing
    t = (asinh(x) - load(width_table, (CENTER, datum))) * gain
    t = 0.5 * (abs(t + 1.1) - abs(t - 1.1))  # clipped, since a normal prior has no bounds
    previous, current, previous_slope, slope = t, broadcast(t, 1), broadcast(t, 1), broadcast(t, 0)
    for term in range(term_count):
        store(workspace, (1, term, 0), current)
        store(workspace, (2, term, 0), slope)
        previous_slope, slope = slope, 2 * (current + t * slope) - previous_slope
        previous, current = current, 2 * t * current - previous
    grad_log_x = gain * x / sqrt(1 + x * x)
    grad_log_variance = (linear + 2 * broadening * quadratic) * variance / (variance * variance + 1e-12)
    return 0.5 * grad_log_x * grad_log_variance, -grad_log_x * stretch / spacing


@compiled_without_allocation
def apply_resolution(
    values: FloatArray,
    tangents: SparseTangents,
    curves: RecordArray,
    rows: IntArray,
    bands: RecordArray,
    weights: FloatArray,
    width_table: FloatArray | None,
    workspace: FloatArray,
    reflectivity: FloatArray,
    out: FloatArray,
) -> None:
    """Fill `out` (batch, row, padded datum) from `reflectivity` (batch, row, output), and zero the latter.

    `workspace` is (3, the largest count of a band or of terms, SIMD_WIDTH). `width_table=None` omits the code for
    fitted widths and footprints, which saves compilation time.
    """
    zero = broadcast(load(weights, (0, 0)), 0)
    for batch_index in range(len(values)):
        for curve in curves:
            term_count, footprint_q = curve.term_count, values[batch_index, curve.footprint]
            last = curve.reflectivity_row_stop - 1
            for datum in range(curve.start, curve.stop, SIMD_WIDTH):
                band = bands[datum // SIMD_WIDTH]
                smeared = grad_t = broadening_rate = angle_rate = zero
                if width_table is not None and term_count > 1:
                    broadening, angle = values[batch_index, curve.broadening], values[batch_index, curve.angle]
                    broadening_rate, angle_rate = _evaluate_polynomials(
                        width_table, datum, broadening, angle, term_count, workspace
                    )
                    for d in range(band.count):
                        weight = slope = zero
                        for term in range(term_count):
                            coefficient = load(weights, (band.start + d * term_count + term, 0))
                            weight += coefficient * load(workspace, (1, term, 0))
                            slope += coefficient * load(workspace, (2, term, 0))
                        store(workspace, (0, d, 0), weight)
                        smeared += weight * load(reflectivity, (batch_index, 0, band.node + d))
                        grad_t += slope * load(reflectivity, (batch_index, 0, band.node + d))
                else:
                    for d in range(band.count):
                        weight = load(weights, (band.start + d, 0))
                        store(workspace, (0, d, 0), weight)
                        smeared += weight * load(reflectivity, (batch_index, 0, band.node + d))
                illumination, grad_footprint = zero + 1, zero
                if width_table is not None and footprint_q != 0:
                    ratio = footprint_q * load(width_table, (INVERSE_Q, datum))
                    inverse = 1 / (1 + (ratio * ratio) * (ratio * ratio))
                    illumination, grad_footprint = sqrt(sqrt(inverse)), (inverse - 1) / footprint_q
                intensity = values[batch_index, curve.intensity] * illumination
                store(out, (batch_index, 0, datum), intensity * smeared + values[batch_index, curve.background])
                if out.shape[1] == 1:
                    continue
                for i in range(curve.row_start + 1, curve.reflectivity_row_stop, ROW_GROUP_SIZE):
                    r0, r1, r2, r3 = rows[i], rows[min(i + 1, last)], rows[min(i + 2, last)], rows[min(i + 3, last)]
                    s0 = s1 = s2 = s3 = zero
                    for d in range(band.count):
                        weight = load(workspace, (0, d, 0))
                        s0 += weight * load(reflectivity, (batch_index, r0, band.node + d))
                        s1 += weight * load(reflectivity, (batch_index, r1, band.node + d))
                        s2 += weight * load(reflectivity, (batch_index, r2, band.node + d))
                        s3 += weight * load(reflectivity, (batch_index, r3, band.node + d))
                    store(out, (batch_index, r0, datum), intensity * s0)
                    store(out, (batch_index, r1, datum), intensity * s1)
                    store(out, (batch_index, r2, datum), intensity * s2)
                    store(out, (batch_index, r3, datum), intensity * s3)
                for i in range(curve.reflectivity_row_stop, curve.row_stop):
                    store(out, (batch_index, rows[i], datum), zero)
                add_derivative(out, batch_index, datum, tangents, curve.intensity, illumination * smeared)
                add_derivative(out, batch_index, datum, tangents, curve.background, zero + 1)
                if width_table is not None:
                    grad_t, grad_footprint = intensity * grad_t, intensity * smeared * grad_footprint
                    add_derivative(out, batch_index, datum, tangents, curve.footprint, grad_footprint)
                    add_derivative(out, batch_index, datum, tangents, curve.broadening, grad_t * broadening_rate)
                    add_derivative(out, batch_index, datum, tangents, curve.angle, grad_t * angle_rate)
        for row in range(reflectivity.shape[1]):
            for node in range(0, reflectivity.shape[2], SIMD_WIDTH):
                store(reflectivity, (batch_index, row, node), zero)
