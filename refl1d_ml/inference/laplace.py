"""Laplace's approximation of the marginal likelihood, within bounds."""

import numpy as np
from scipy.special import erfcx

from refl1d_ml.arrays import FloatArray
from refl1d_ml.inference.likelihood import Likelihood

# With this prior precision, a coordinate that the data do not constrain contributes the length of its range, 1.
_RANGE_PRECISION = 2 * np.pi


def approximate_log_volumes(
    likelihood: Likelihood, minima: FloatArray, bounds: FloatArray, densities: FloatArray | float = 1.0
) -> FloatArray:
    """(minimum,): the log evidence plus the cost at each of `minima`, within `bounds` (2, minimum, coordinate).

    `densities` (minimum, coordinate) are those of the prior at the minima, where it is not uniform.
    Active bounds are treated as independent, and constraints are ignored, so the error is of order 1.
    """
    is_free = bounds[0] < bounds[1]
    distinct_minima, indices = np.unique(minima, axis=0, return_inverse=True)
    rows = likelihood.compute_normal_equations(distinct_minima)[indices, 1:] * (is_free / densities)[:, :, None]
    precisions = rows[:, :, 1:] * (is_free / densities)[:, None] + _RANGE_PRECISION * np.eye(minima.shape[1])
    variances = np.abs(np.einsum("nii->ni", np.linalg.inv(precisions)))
    directions = is_free * ((minima <= bounds[0]).astype(int) - (minima >= bounds[1]))
    # The mass of a normal distribution on one side of its bound, relative to the density there.
    tail_masses = erfcx(np.maximum(directions * rows[:, :, 0], 0) * np.sqrt(variances / 2)) / 2
    is_truncated = (directions != 0) & (variances * _RANGE_PRECISION < 0.5)
    log_truncations = np.log(np.where(is_truncated, tail_masses, 1)).sum(axis=1)
    return log_truncations - np.linalg.slogdet(precisions / _RANGE_PRECISION)[1] / 2
