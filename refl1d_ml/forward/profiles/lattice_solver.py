"""The Scheutjens-Fleer equations of refl1d's EndTetheredPolymer, by Newton's method with the analytic Jacobian.

The volume fraction φ gives the field u = ln((1 - φ) / (1 - φ_b)) + 2 χ (⟨φ⟩ - φ_b), plus χ_s in the first layer, where
⟨φ⟩ is the mean over the neighboring sites. The density of the chains in that field must equal φ. Every solution starts
from the same estimate, so it depends only on its arguments.
"""

import math
from typing import NamedTuple

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.forward.profiles import lattice_chains as chains
from refl1d_ml.forward.profiles.lattice_chains import BY_DISPERSITY, BY_MEAN, PROBABILITY
from refl1d_ml.numerics.jit import compiled, inlined
from refl1d_ml.numerics.simd import SIMD_WIDTH, load, store

# The arguments, in lattice units: GRAFTING is chains per site, and LENGTH the mean number of segments.
ARGUMENT_COUNT = 6
CHI, SURFACE_CHI, DISPERSITY, GRAFTING, BULK, LENGTH = range(ARGUMENT_COUNT)
# refl1d's lattice has 5 to 10 layers within this tolerance of φ_b, depending on its earlier solutions.
BULK_TOLERANCE, BULK_LAYER_COUNT = 1e-6, 7
MIN_LAYER_COUNT = 30  # of refl1d's lattice in a new process, which derives it from a solution for 50 segments
MAX_LAYER_COUNT = 2000
MAX_PROPAGATOR_SIZE = 5_000_000  # layers × segments; five such arrays take 200 MB
TOLERANCE = 1e-9
NEGLIGIBLE_FRACTION = 1e-8  # beyond the last layer with more, the Jacobian is the identity
DAMPINGS = (0.0, 30.0, 300.0)  # of successive attempts
MAX_ITERATIONS, MAX_DAMPED_ITERATIONS = 60, 400
WALL_ENTROPY = math.log(6 / 5)  # the χ_s above which chains adsorb
FRACTION, DENSITY, FACTORS, STEP, PREVIOUS = range(5)  # rows of `Lattice.rows`
GRAFTED, FREE = range(2)


class Lattice(NamedTuple):
    size: int
    rows: FloatArray  # (row, padded layer)
    forward: FloatArray  # (kind of chain, segment, padded layer)
    backward: FloatArray
    scales: FloatArray  # (kind of chain, segment)
    weights: FloatArray
    response: FloatArray  # (layer, layer): d density / du
    matrix: FloatArray  # the LU factors of the Jacobian
    pivots: IntArray


@inlined
def _allocate_lattice(size: int, arguments: FloatArray, probabilities: FloatArray) -> Lattice:
    count, width, kind_count = len(probabilities), size + SIMD_WIDTH + 2, 2 if arguments[BULK] > 0 else 1
    weights = np.zeros((2, count))
    for n in range(count):
        weights[GRAFTED, n] = arguments[GRAFTING] * probabilities[n]
        weights[FREE, n] = arguments[BULK] * probabilities[n] / (n + 1)
    forward, backward = np.zeros((kind_count, count, width)), np.zeros((kind_count, count + 2, width))
    rows, scales, matrix = np.zeros((5, width)), np.zeros((2, count + 1)), np.zeros((size, width))
    return Lattice(
        size, rows, forward, backward, scales, weights, np.zeros((size, width)), matrix, np.zeros(size, np.int64)
    )


@inlined
def _average_fraction(lattice: Lattice, z: int) -> float:
    fractions = lattice.rows[FRACTION]
    return (fractions[z - 1] + 4 * fractions[z] + fractions[min(z + 1, lattice.size)]) / 6


@inlined
def _compute_residual(lattice: Lattice, arguments: FloatArray) -> float:
    """Fill the density, and return the norm of its difference from φ."""
    size, rows, bulk = lattice.size, lattice.rows, arguments[BULK]
    for z in range(1, size + 1):
        energy = 2 * arguments[CHI] * (_average_fraction(lattice, z) - bulk) + (z == 1) * arguments[SURFACE_CHI]
        rows[FACTORS, z], rows[DENSITY, z] = (1 - rows[FRACTION, z]) / (1 - bulk) * math.exp(energy), 0
    for kind in range(len(lattice.forward)):
        forward, scales = lattice.forward[kind], lattice.scales[kind]
        chains.propagate_forward(rows[FACTORS], size, kind == GRAFTED, forward, scales)
        weights, backward = lattice.weights[kind], lattice.backward[kind]
        chains.add_density(rows[FACTORS], size, forward, scales, weights, backward, rows[DENSITY])
    total = 0.0
    for z in range(1, size + 1):
        total += (rows[DENSITY, z] - rows[FRACTION, z]) ** 2
    return math.sqrt(total)


@inlined
def _factor_jacobian(lattice: Lattice, arguments: FloatArray, shift: float, threshold: float) -> int:
    """Of (1 + shift) φ - density, up to the last layer with a density above `threshold`. Returns their count."""
    size, rows, response, matrix = lattice.size, lattice.rows, lattice.response, lattice.matrix
    while size > 2 and arguments[BULK] == 0 and rows[DENSITY, size] < threshold:
        size -= 1
    for i in range(size):
        for j in range(response.shape[1]):
            response[i, j] = 0
    for kind in range(len(lattice.forward)):
        forward, backward = lattice.forward[kind], lattice.backward[kind]
        scales, weights = lattice.scales[kind], lattice.weights[kind]
        chains.add_response(rows[FACTORS], size, kind == GRAFTED, forward, backward, scales, weights, response)
    for i in range(size):
        for j in range(i + 1):
            response[i, j] = response[j, i] = response[i, j] + response[j, i]
        response[i, i] += rows[DENSITY, i + 1]
    for i in range(size):
        for j in range(size):
            neighbors = (response[i, j - 1] if j else 0.0) + 4 * response[i, j] + response[i, min(j + 1, size - 1)]
            matrix[i, j] = response[i, j] / (1 - rows[FRACTION, j + 1]) - arguments[CHI] / 3 * neighbors
        matrix[i, i] += 1 + shift
        for j in range(size, matrix.shape[1]):
            matrix[i, j] = 0
    for j in range(size):
        pivot = j
        for i in range(j + 1, size):
            pivot = i if abs(matrix[i, j]) > abs(matrix[pivot, j]) else pivot
        lattice.pivots[j] = pivot
        for k in range(j, size if pivot != j else j):
            matrix[j, k], matrix[pivot, k] = matrix[pivot, k], matrix[j, k]
        for i in range(j + 1, size):
            factor = matrix[i, j] = matrix[i, j] / matrix[j, j]
            for k in range(j + 1, size, SIMD_WIDTH):
                store(matrix, (i, k), load(matrix, (i, k)) - load(matrix, (j, k)) * factor)
    return size


@inlined
def _solve_factored(lattice: Lattice, size: int) -> None:
    """In place, in the row STEP."""
    vector, matrix = lattice.rows[STEP, 1:], lattice.matrix
    for j in range(size):
        vector[j], vector[lattice.pivots[j]] = vector[lattice.pivots[j]], vector[j]
        for i in range(j + 1, size):
            vector[np.uint32(i)] -= matrix[np.uint32(i), j] * vector[j]
    for i in range(size - 1, -1, -1):
        total = vector[i]
        for j in range(i + 1, size):
            total -= matrix[i, np.uint32(j)] * vector[np.uint32(j)]
        vector[i] = total / matrix[i, i]


@inlined
def _set_estimate(lattice: Lattice, arguments: FloatArray) -> None:
    """A strongly stretched brush, in which u is a parabola. Its height follows from its mass by bisection."""
    chi, length, bulk, edge = arguments[CHI], arguments[LENGTH], arguments[BULK], max(arguments[BULK], 1e-3)
    if chi > 0.5:  # the osmotic pressure vanishes at the edge of a collapsed brush
        edge = 1 - math.exp(-1 - chi)
        for _ in range(20):
            edge -= (math.log(1 - edge) + edge + chi * edge * edge) / (1 + 2 * chi * edge - 1 / (1 - edge))
    edge_energy, low, high = -math.log(1 - edge) - 2 * chi * edge, 0.0, float(lattice.size)
    for _ in range(10):
        height, mass, fraction = (low + high) / 2, 0.0, 0.999
        curvature = 3 / 8 * (math.pi / (length * arguments[DISPERSITY])) ** 2 / (1 - (height / (length + height)) ** 2)
        for z in range(lattice.size):
            coverage = min(max(height - z, 0.0), 1.0)
            if coverage > 0:
                energy = edge_energy + curvature * max(height * height - (z + 0.5) ** 2, 0.0)
                energy += 0.0 if z else max(arguments[SURFACE_CHI] - WALL_ENTROPY - chi * fraction / 3, 0.0)
                for _ in range(12 if z == 0 else 4 if z == 1 else 1):
                    excess = -math.log(1 - fraction) - 2 * chi * fraction - energy
                    fraction = min(fraction - excess / (1 / (1 - fraction) - 2 * chi), 0.5 + 0.5 * fraction)
            lattice.rows[FRACTION, z + 1] = bulk + coverage * (fraction - bulk)
            mass += coverage * (fraction - bulk)
        low, high = (height, high) if mass < arguments[GRAFTING] * length else (low, height)


@inlined
def _iterate_newton(lattice: Lattice, arguments: FloatArray, damping: float) -> bool:
    """Whether φ has converged. `damping` times the residual is added to the diagonal, as in a pseudo-time step."""
    rows, size, previous_error, length = lattice.rows, 0, np.inf, 1.0
    for _ in range(MAX_DAMPED_ITERATIONS if damping else MAX_ITERATIONS):
        error = _compute_residual(lattice, arguments)
        if error < TOLERANCE:
            return True
        if size and not error < previous_error * (1.5 if damping else 1.0) and length > 0.1:
            length *= 0.4
        elif not error < np.inf:
            break
        else:
            if not error < 0.3 * previous_error or not size:  # otherwise the earlier Jacobian is good enough
                size = _factor_jacobian(lattice, arguments, damping * error, max(1e-4 * error, NEGLIGIBLE_FRACTION))
            for z in range(1, lattice.size + 1):
                rows[PREVIOUS, z], rows[STEP, z] = rows[FRACTION, z], rows[DENSITY, z] - rows[FRACTION, z]
            _solve_factored(lattice, size)
            previous_error, length = error, 1.0
        for z in range(1, lattice.size + 1):
            previous = rows[PREVIOUS, z]
            rows[FRACTION, z] = min(max(previous + length * rows[STEP, z], 0.0), 0.8 + 0.2 * previous)
    return False


@inlined
def _differentiate(
    lattice: Lattice, size: int, arguments: FloatArray, distribution: FloatArray, tangent: FloatArray
) -> None:
    """Fill the row STEP with the change of φ for the change `tangent` of the arguments, by implicit differentiation."""
    rows, bulk, weights = lattice.rows, arguments[BULK], np.empty(distribution.shape[1])
    for z in range(1, lattice.size + 1):
        rows[STEP, z] = 0
    for z in range(1, size + 1):
        field = 2 * tangent[CHI] * (_average_fraction(lattice, z) - bulk) + (z == 1) * tangent[SURFACE_CHI]
        field += tangent[BULK] * (1 / (1 - bulk) - 2 * arguments[CHI])
        for i in range(size):
            rows[STEP, i + 1] += lattice.response[z - 1, i] * field
    for kind in range(len(lattice.forward)):
        amount = BULK if kind == FREE else GRAFTING
        for n in range(len(weights)):
            change = distribution[BY_DISPERSITY, n] * tangent[DISPERSITY] + distribution[BY_MEAN, n] * tangent[LENGTH]
            weights[n] = (arguments[amount] * change + tangent[amount] * distribution[PROBABILITY, n]) / (1 + kind * n)
        forward, scales, backward = lattice.forward[kind], lattice.scales[kind], lattice.backward[kind]
        chains.add_density(rows[FACTORS], lattice.size, forward, scales, weights, backward, rows[STEP])
    _solve_factored(lattice, size)


@compiled
def solve_lattice(
    operations: RecordArray,
    slot: int,
    offsets: IntArray,
    operand_tangents: IntArray,
    values: FloatArray,
    tangents: FloatArray,
) -> None:
    """A kernel of the tape, for the arguments at `a`. If `offset`, uniform chains have a whole number of segments.

    Its results are 1 / (layer count - 1) for the layers that refl1d would use, and then φ in each layer. They are NaN
    for arguments that refl1d rejects, or without a solution.
    """
    count, first = int(operations[slot].scale), np.int64(operations[slot].a)
    arguments, column_count = values[first:], offsets[slot + 1] - offsets[slot] if len(tangents) > 1 else 0
    length, bulk, grafting, dispersity = arguments[LENGTH], arguments[BULK], arguments[GRAFTING], arguments[DISPERSITY]
    for index in range(count):
        values[slot + 1 + index] = np.nan
        for column in range(column_count):
            tangents[offsets[slot + 1 + index] + column] = 0
    if not (0 <= grafting < 1 and 0 <= bulk < 1 and dispersity >= 1 and 1 <= length < MAX_PROPAGATOR_SIZE / 100):
        return
    distribution = chains.compute_length_distribution(dispersity, length, operations[slot + 1].offset != 0)
    height = length * grafting ** (1 / 3) * (0.8 + math.sqrt(dispersity - 1))
    size, attempt = int(height + (3 if bulk > 0 else 2) * math.sqrt(length) * dispersity) + 8, 0
    while True:
        if attempt == len(DAMPINGS) or size > min(MAX_LAYER_COUNT, MAX_PROPAGATOR_SIZE / distribution.shape[1]):
            return
        lattice = _allocate_lattice(size, arguments, distribution[PROBABILITY])
        _set_estimate(lattice, arguments)
        rows = lattice.rows
        if not _iterate_newton(lattice, arguments, DAMPINGS[attempt]):
            attempt += 1
        elif max(abs(rows[DENSITY, size] - bulk), abs(rows[DENSITY, size - 4] - bulk)) > 0.3 * BULK_TOLERANCE:
            size += size // 2
        else:
            break
    layer_count = size
    while layer_count and abs(rows[DENSITY, layer_count] - bulk) < BULK_TOLERANCE:
        layer_count -= 1
    values[slot + 1] = 1 / (max(layer_count + BULK_LAYER_COUNT - 1, MIN_LAYER_COUNT) - 1)
    for z in range(1, count):
        values[slot + 1 + z] = rows[DENSITY, z] if z <= size else bulk
    factored_size = _factor_jacobian(lattice, arguments, 0.0, NEGLIGIBLE_FRACTION) if column_count else 0
    tangent = np.empty(ARGUMENT_COUNT)
    for column in range(column_count):
        for index in range(ARGUMENT_COUNT):
            tangent[index] = tangents[offsets[first + index] + column]
        _differentiate(lattice, factored_size, arguments, distribution, tangent)
        for z in range(1, count):
            tangents[offsets[slot + 1 + z] + column] = rows[STEP, z] if z <= size else tangent[BULK]
