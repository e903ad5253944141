"""A polynomial in a layer's few parameters that stands in for its Python during the search."""

import math
from itertools import product

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.tape.blocks import dot
from refl1d_ml.forward.tape.recorder import Tape, Value
from refl1d_ml.numerics.processes import BatchFunction

DEGREES = {1: 14, 2: 11, 3: 8, 4: 6}  # by the number of arguments: up to 210 terms
POINTS_PER_TERM = 2
# The leave-one-out errors, relative to the spread of all values. Coarse slices have similar ones.
MAX_RMS_ERROR, MAX_ERROR = 2e-3, 0.05
RANK_TOLERANCE = 5e-5  # the rms of a principal component that is omitted, on the same scale


def record_surrogate(
    tape: Tape, function: BatchFunction, arguments: list[Value], bounds: FloatArray
) -> list[Value] | None:
    """The results of `function` within `bounds` (2, argument), or None if no polynomial is accurate."""
    if not (degree := DEGREES.get(len(arguments))) or not (bounds[0] < bounds[1]).all():
        return None
    orders = np.array([item for item in product(range(degree + 1), repeat=len(arguments)) if sum(item) <= degree])
    # An additive recurrence covers the ranges evenly. The cosines concentrate it at the bounds, as polynomials need.
    increments = np.sqrt([2, 3, 5, 7][: len(arguments)])
    angles = _sort_by_proximity(math.pi * ((np.arange(POINTS_PER_TERM * len(orders))[:, None] * increments + 0.5) % 1))
    middle, radius = bounds.mean(axis=0), (bounds[1] - bounds[0]) / 2
    results = function(middle + radius * np.cos(angles))
    if not (np.isfinite(results).all() and (spread := np.ptp(results))):
        return None
    basis = np.cos(angles[:, None] * orders).prod(axis=2)
    inverse = np.linalg.pinv(basis)
    coefficients = inverse @ results
    errors = (results - basis @ coefficients) / (1 - np.einsum("ij,ji->i", basis, inverse))[:, None] / spread
    if np.sqrt(np.mean(errors**2)) > MAX_RMS_ERROR or np.abs(errors).max() > MAX_ERROR:
        return None

    polynomials = []
    for argument, offset, scale in zip(tape.isolate(arguments), middle.tolist(), radius.tolist(), strict=True):
        row: list[Value] = [1.0, (argument - offset) / scale]
        while len(row) <= degree:
            row.append(2 * row[1] * row[-1] - row[-2])
        polynomials.append(row)
    terms = [math.prod(row[order] for row, order in zip(polynomials, item, strict=True)) for item in orders.tolist()]
    left, singular_values, right = np.linalg.svd(coefficients, full_matrices=False)
    rank = max(np.sum(singular_values > RANK_TOLERANCE * spread * math.sqrt(results.shape[1])), 1)
    components = [dot(tape, terms, column) for column in (left * singular_values).T[:rank].tolist()]
    return [dot(tape, components, column) for column in right[:rank].T.tolist()]


def _sort_by_proximity(points: FloatArray) -> FloatArray:
    """A path of nearest neighbors, since a function with an iterative solver may start from its previous solution."""
    distances, order = np.linalg.norm(points[:, None] - points, axis=2), [0]
    while len(order) < len(points):
        distances[:, order[-1]] = np.inf
        order.append(int(np.argmin(distances[order[-1]])))
    return points[order]
