"""The factor on the error bars with which intervals account for the scatter of the residuals.

For white residuals of one variance it is √χ². Where their variance changes along Q, or neighbors are correlated, the
sandwich estimator gives each parameter's variance, and the factor makes 95% intervals cover 95% on average.
"""

import numpy as np
from scipy.fft import next_fast_len
from scipy.special import chdtrc, erf, stdtrit

from refl1d_ml.arrays import FloatArray
from refl1d_ml.optimize.residual_statistics import estimate_autocorrelation

_BLOCK_SIZE = 16  # consecutive residuals that estimate one variance
_SIGNIFICANCE = 1e-3  # of Bartlett's test for unequal variances
_Z_95 = 1.959964


def estimate_error_scale(residuals: FloatArray, sensitivities: FloatArray, curve_slices: list[slice]) -> float:
    """At least 1. `sensitivities` (parameter, datum) is the derivative of the best fit with respect to each datum."""
    count, dof = len(residuals), len(residuals) - len(sensitivities)
    if dof < 1 or not 0 < residuals @ residuals < np.inf:
        return 1.0
    chisq = float(residuals @ residuals) / dof
    deviations = np.sqrt(_estimate_variances(residuals, curve_slices) * count / dof)
    norms = np.linalg.norm(sensitivities, axis=1)
    terms = sensitivities[norms > 0] / norms[norms > 0, None] * deviations
    variances = np.sum(terms**2, axis=1)
    standardized = residuals / deviations
    if len(terms) and (correlations := estimate_autocorrelation([standardized[part] for part in curve_slices])):
        lag_count = 2 * len(correlations) + 2
        autocovariance = _estimate_noise_autocovariance(standardized, terms, curve_slices, lag_count)
        variances = _sum_lagged_products(terms, curve_slices, lag_count) @ autocovariance
        # The estimate is itself uncertain, as a variance from this many independent blocks would be.
        variances *= (stdtrit(max(count / (2 * lag_count), 4), 0.975) / _Z_95) ** 2
    if not len(variances):
        return float(np.sqrt(max(chisq, 1.0)))
    ratios = np.sqrt(np.maximum(variances, 1e-3 * chisq))
    factors = np.linspace(ratios.min(), ratios.max(), 64)
    coverage = erf(_Z_95 / np.sqrt(2) * factors[:, None] / ratios).mean(axis=1)
    return float(max(np.interp(0.95, coverage, factors), np.sqrt(chisq), 1.0))


def _sum_lagged_products(rows: FloatArray, curve_slices: list[slice], lag_count: int) -> FloatArray:
    """(row, lag): Σ x[i] x[i + lag] within each curve."""
    products = np.zeros((len(rows), lag_count))
    for part in curve_slices:
        size = next_fast_len(part.stop - part.start + lag_count, real=True)
        products += np.fft.irfft(np.abs(np.fft.rfft(rows[:, part], size)) ** 2, size)[:, :lag_count]
    return products


def _estimate_noise_autocovariance(
    residuals: FloatArray, sensitivities: FloatArray, curve_slices: list[slice], lag_count: int
) -> FloatArray:
    """(lag,), doubled for both signs of a lag. It restores the part of the noise that the fit has absorbed."""
    multiplicity = np.where(np.arange(lag_count), 2, 1)
    observed = _sum_lagged_products(residuals[None], curve_slices, lag_count)[0] / len(residuals)
    basis_products = _sum_lagged_products(np.linalg.qr(sensitivities.T)[0].T, curve_slices, lag_count)
    autocovariance = observed
    for _ in range(3):
        absorbed = np.maximum(basis_products @ (multiplicity * autocovariance), 0)
        autocovariance = observed + absorbed @ basis_products / len(residuals)
    return multiplicity * autocovariance


def _estimate_variances(residuals: FloatArray, curve_slices: list[slice]) -> FloatArray:
    """(datum,): the mean square of each block, or of all residuals unless the blocks differ significantly."""
    squares = residuals**2
    starts = np.concatenate(
        [np.arange(part.start, max(part.stop - _BLOCK_SIZE, part.start) + 1, _BLOCK_SIZE) for part in curve_slices]
    )
    sizes = np.diff(starts, append=len(squares))
    means = np.add.reduceat(squares, starts) / sizes + 1e-12 * squares.mean()
    is_unequal = len(sizes) > 1 and chdtrc(len(sizes) - 1, sizes @ np.log(squares.mean() / means)) < _SIGNIFICANCE
    return np.repeat(means, sizes) if is_unequal else np.full(len(squares), squares.mean())
