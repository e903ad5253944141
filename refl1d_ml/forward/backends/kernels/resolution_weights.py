"""Compiled loops that set up the resolution."""

import math

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.numerics.jit import compiled_without_allocation

STENCIL_SIZE = 6  # nodes of the interpolating polynomial
# A node that is closer than this fraction of the interval to its neighbour in the stencil amplifies rounding errors.
MIN_STENCIL_SPACING = 0.2
FRESNEL_Q = 0.005  # 1/Å: R is interpolated after multiplying it by (Q² + FRESNEL_Q²)², which removes its Q⁻⁴ decay


@compiled_without_allocation
def fill_weights(
    nodes: FloatArray,
    q: FloatArray,
    dq: FloatArray,
    is_uniform: bool,
    offsets: IntArray,
    indices: IntArray,
    weights: FloatArray,
) -> None:
    """Fill the zeroed `weights` of a CSR matrix (datum, node), with which refl1d integrates the linear interpolant."""
    for datum in range(len(q)):
        sigma, start, stop = dq[datum], offsets[datum], offsets[datum + 1]
        total_mass = previous_mass = previous_moment = 0.0
        for entry in range(start, stop):
            # The integrals up to this node of the resolution function, and of its product with Q - q.
            node = indices[entry]
            z = (nodes[node] - q[datum]) / sigma
            if sigma == 0:
                mass, moment = 1.0 if entry == stop - 1 else 0.0, 0.0
            elif is_uniform:
                z = min(max(z / math.sqrt(3), -1.0), 1.0)
                mass, moment = 0.5 * z, 0.25 * math.sqrt(3) * sigma * z * z
            else:
                mass = 0.5 * math.erf(z / math.sqrt(2))
                moment = -sigma / math.sqrt(2 * math.pi) * math.exp(-0.5 * z * z)
            if entry > start:
                interval_mass, lower_node = mass - previous_mass, nodes[node - 1]
                upper = (moment - previous_moment + (q[datum] - lower_node) * interval_mass) / (
                    nodes[node] - lower_node
                )
                weights[entry] += upper
                weights[entry - 1] += interval_mass - upper
                total_mass += interval_mass
            previous_mass, previous_moment = mass, moment
        for entry in range(start, stop):
            weights[entry] /= total_mass


@compiled_without_allocation
def fill_interpolation(
    nodes: FloatArray, max_steps: FloatArray, selected: IntArray, stencils: IntArray, weights: FloatArray
) -> int:
    """Fill `selected` with the fewest nodes that are at most `max_steps` (node,) apart, and return their number.

    Each node gets Lagrange's `weights` (node, STENCIL_SIZE) for the `stencils`, which are indices into `selected`.
    Both must be zeroed.
    """
    count, selected[0] = 1, 0
    for node in range(1, len(nodes)):
        previous = selected[count - 1]
        if node == len(nodes) - 1 or nodes[node + 1] - nodes[previous] > min(max_steps[previous], max_steps[node]):
            selected[count] = node
            count += 1
    for interval in range(count):
        start = selected[interval]
        for position in range(STENCIL_SIZE):
            stencils[start, position] = interval
        weights[start, 0] = 1.0
        if interval == count - 1 or selected[interval + 1] == start + 1:
            continue
        stop = selected[interval + 1]
        stencil, size, lower, upper = start + 1, 2, interval, interval + 1
        stencils[stencil, 0], stencils[stencil, 1] = lower, upper
        lowest, highest, min_spacing = nodes[start], nodes[stop], MIN_STENCIL_SPACING * (nodes[stop] - nodes[start])
        while size < STENCIL_SIZE and (lower > 0 or upper < count - 1):
            if upper == count - 1 or (lower > 0 and nodes[start] - lowest <= highest - nodes[stop]):
                lower -= 1
                if lowest - nodes[selected[lower]] > min_spacing:
                    lowest, stencils[stencil, size] = nodes[selected[lower]], lower
                    size += 1
            else:
                upper += 1
                if nodes[selected[upper]] - highest > min_spacing:
                    highest, stencils[stencil, size] = nodes[selected[upper]], upper
                    size += 1
        for position in range(STENCIL_SIZE):
            index = stencils[stencil, position if position < size else 0]
            support = nodes[selected[index]]
            for node in range(start + 1, stop):
                stencils[node, position] = index
                if position < size:
                    numerator, denominator = (support**2 + FRESNEL_Q**2) ** 2, (nodes[node] ** 2 + FRESNEL_Q**2) ** 2
                    for other in range(size):
                        if other != position:
                            other_support = nodes[selected[stencils[stencil, other]]]
                            numerator *= nodes[node] - other_support
                            denominator *= support - other_support
                    weights[node, position] = numerator / denominator
    return count
