"""Random walks on a cubic lattice in a field u(z), for `lattice_solver`: their density and its derivative by u.

Layer z is at index 1 + z of a padded row. The wall at index 0 absorbs, and the far side reflects, as bulk solution
does. `factors` is exp(u), and zero in the padding. `weights[n]` is the number of chains with n + 1 segments.
"""

import math

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.numerics.jit import inlined
from refl1d_ml.numerics.simd import SIMD_WIDTH, SimdVector, broadcast, load, reduce_sum, store

MIN_CHAIN_PROBABILITY = 1e-6  # at which refl1d truncates the distribution of lengths
# Rows of a distribution of chain lengths.
PROBABILITY, BY_DISPERSITY, BY_MEAN = range(3)


@inlined
def compute_length_distribution(dispersity: float, mean: float, is_rounded: bool) -> FloatArray:
    """(row, length - 1): Schulz-Zimm probabilities, and their derivatives.

    Uniform chains have the rounded `mean` if `is_rounded`, as in refl1d, and otherwise the two adjacent lengths.
    """
    shape = 1 / (dispersity - 1)
    if not shape < 2 * math.pi * mean * mean:  # narrower than one segment
        length = max(int(np.rint(mean) if is_rounded else mean), 1)
        rows = np.zeros((3, length + 1))
        fraction = 0.0 if is_rounded else mean - length
        rows[PROBABILITY, length - 1], rows[PROBABILITY, length] = 1 - fraction, fraction
        if not is_rounded:
            rows[BY_MEAN, length - 1], rows[BY_MEAN, length] = -1, 1
        if length > 1:  # the variance is (dispersity - 1) mean²
            rows[BY_DISPERSITY, length - 2] = rows[BY_DISPERSITY, length] = 0.5 * mean * mean
            rows[BY_DISPERSITY, length - 1] = -mean * mean
        return rows
    count, offset = int(mean), shape * math.log(shape) - math.lgamma(shape)
    while count < 100 * mean:
        ratio = (count + 1) / mean
        if offset + shape * (math.log(ratio) - ratio) < math.log(MIN_CHAIN_PROBABILITY * (count + 1)):
            break
        count += 1
    rows, total, dispersity_mean, ratio_mean = np.zeros((3, count)), 0.0, 0.0, 0.0
    for n in range(count):
        ratio = (n + 1) / mean
        exponent = math.log(ratio) - ratio
        probability = math.exp(offset + shape * exponent) / (n + 1)
        rows[PROBABILITY, n], rows[BY_DISPERSITY, n], rows[BY_MEAN, n] = probability, exponent, ratio
        total += probability
        dispersity_mean += probability * exponent
        ratio_mean += probability * ratio
    for n in range(count):
        rows[PROBABILITY, n] /= total
        rows[BY_DISPERSITY, n] = rows[PROBABILITY, n] * shape**2 * (dispersity_mean / total - rows[BY_DISPERSITY, n])
        rows[BY_MEAN, n] = rows[PROBABILITY, n] * shape / mean * (rows[BY_MEAN, n] - ratio_mean / total)
    return rows


@inlined
def _average_neighbors(rows: FloatArray, row: int, index: int) -> SimdVector:
    return (load(rows, (row, index - 1)) + load(rows, (row, index + 1))) * (1 / 6) + load(rows, (row, index)) * (2 / 3)


@inlined
def propagate_forward(
    factors: FloatArray, size: int, is_grafted: bool, forward: FloatArray, scales: FloatArray
) -> None:
    """`forward[n]` is the weight of walks whose segment n is in each layer, divided by the product of `scales` so far.

    For grafted chains, `scales[n + 1]` is the sum of `forward[n]`, which prevents an underflow.
    """
    for z in range(1, size + 1):
        forward[0, z] = factors[z] if z == 1 or not is_grafted else 0.0
    scales[0], scales[1] = 1.0, factors[1] if is_grafted else 1.0
    for n in range(1, len(forward)):
        forward[n - 1, size + 1], scale, total = forward[n - 1, size], 1 / scales[n], broadcast(load(factors, (0,)), 0)
        for z in range(1, (min(n + 1, size) if is_grafted else size) + 1, SIMD_WIDTH):
            weight = _average_neighbors(forward, n - 1, z) * (load(factors, (z,)) * scale)
            store(forward, (n, z), weight)
            total += weight
        scales[n + 1] = reduce_sum(total) if is_grafted else 1.0


@inlined
def add_density(
    factors: FloatArray,
    size: int,
    forward: FloatArray,
    scales: FloatArray,
    weights: FloatArray,
    backward: FloatArray,
    density: FloatArray,
) -> None:
    """`backward[n]` becomes the weight of the rest of all chains after segment n. Its last two rows are a workspace."""
    count = len(forward)
    for z in range(backward.shape[1]):
        backward[count + (count & 1), z] = 0
    for n in range(count - 1, -1, -1):
        source, target, scale = count + (~n & 1), count + (n & 1), 1 / scales[n + 1]
        backward[source, size + 1] = backward[source, size]
        for z in range(1, size + 1, SIMD_WIDTH):
            weight = (_average_neighbors(backward, source, z) + weights[n]) * scale
            store(backward, (n, z), weight)
            store(backward, (target, z), weight * load(factors, (z,)))
            store(density, (z,), load(density, (z,)) + weight * load(forward, (n, z)))


@inlined
def add_response(
    factors: FloatArray,
    size: int,
    is_grafted: bool,
    forward: FloatArray,
    backward: FloatArray,
    scales: FloatArray,
    weights: FloatArray,
    response: FloatArray,
) -> None:
    """Add H, where H + Hᵀ + diag(density) is the derivative of the density by u in the first `size` layers.

    That derivative is the covariance of the numbers of segments in two layers. `response` is not padded at the wall.
    """
    pairs = np.empty((size + 2, SIMD_WIDTH))  # `forward`, weighted by the earlier segments in each of some layers
    means = np.zeros((len(forward), response.shape[1]))
    for start in range(0, size, SIMD_WIDTH):
        zero = broadcast(load(factors, (0,)), 0)
        for z in range(size + 2):
            store(pairs, (z, 0), zero)
        for n in range(start if is_grafted else 0, len(forward)):
            stop, scale = np.uint64(min(n + 1, size) if is_grafted else size), 1 / (6 * scales[n])
            store(pairs, (size + 1, 0), load(pairs, (size, 0)))
            below, total = zero, zero
            for z in range(stop):
                middle = load(pairs, (z + 1, 0))
                weight = (middle * 4 + below + load(pairs, (z + 2, 0))) * (factors[np.uint32(z + 1)] * scale)
                store(pairs, (z + 1, 0), weight)
                store(response, (z, start), load(response, (z, start)) + weight * backward[n, np.uint32(z + 1)])
                below, total = middle, total + weight
            for lane in range(min(SIMD_WIDTH, size - start)):
                pairs[1 + start + lane, lane] += forward[n, 1 + start + lane]
            if is_grafted and weights[n] != 0:
                # The number of grafted chains is fixed, which subtracts the square of each one's mean.
                store(means, (n, start), (total + load(forward, (n, 1 + start))) * (1 / scales[n + 1]))
    for n in range(len(forward) if is_grafted else 0):
        for z in range(size if weights[n] != 0 else 0):
            factor = 0.5 * weights[n] * means[n, z]
            for start in range(0, size, SIMD_WIDTH):
                store(response, (z, start), load(response, (z, start)) - load(means, (n, start)) * factor)
