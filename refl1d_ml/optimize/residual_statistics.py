"""Whether the residuals at a minimum are noise, and how large that noise is.

Underestimated error bars leave large but independent residuals. A wrong model leaves residuals that are smooth in Q.
`ResidualStatistics` screens each new minimum of a search. `NoiseEstimate` gives a p value for the final one, for which
it needs the Jacobian.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.fft import dct
from scipy.special import fdtrc

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import UNIFORM_PRECISION
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.optimize.minima_archive import COST_ATOL, COST_RTOL

MAX_IDENTIFIABLE_PARAMETERS = 48  # beyond it, a model that fits to the noise has countless minima that do so
SEVERE_MISFIT, WIDE_RANGE_MISFIT = 8.0, 1.4
SMOOTH_FRACTIONS = (1 / 8, 1 / 3)  # of a data set's cosine modes: the low-frequency bands that are tested
_NAN_RESIDUAL = 100.0
_CORRELATION_SIGMAS = 3.0


def estimate_autocorrelation(curves: list[FloatArray]) -> list[float]:
    """The residuals' autocorrelation at lags from 1, while it is significant. Empty if the first is not."""
    count, sum_squares = sum(map(len, curves)), max(sum(float(curve @ curve) for curve in curves), 1e-30)
    correlations: list[float] = []
    for lag in range(1, min(max(map(len, curves)) // 4, 500)):
        correlation = sum(float(curve[lag:] @ curve[:-lag]) for curve in curves) / sum_squares
        if not correlation >= (1.0 if correlations else _CORRELATION_SIGMAS) / np.sqrt(count):
            break
        correlations.append(correlation)
    return correlations


@dataclass(frozen=True)
class ResidualStatistics:
    chisq: float  # per degree of freedom
    # The larger of `chisq` and the inverse von Neumann ratio, which detects correlation at any scale. 1 for noise.
    misfit: float
    misfit_std: float  # for noise
    excess_parameter_count: int = 0  # beyond MAX_IDENTIFIABLE_PARAMETERS

    @classmethod
    def from_point(cls, evaluator: Evaluator, point: FloatArray) -> Self:
        if len(evaluator.data) == 0:
            return cls(1.0, 1.0, math.inf)
        return cls.from_residuals(evaluator.compute_residuals(point), evaluator.space.parameter_count)

    @classmethod
    def from_residuals(cls, residuals: FloatArray, parameter_count: int) -> Self:
        dof, sum_squares = max(len(residuals) - parameter_count, 1), float(residuals @ residuals)
        uncorrelated_sum = float(np.sum(np.diff(residuals) ** 2)) / 2
        misfit = max(sum_squares / dof, sum_squares / (uncorrelated_sum + 1e-3))
        excess_count = max(parameter_count - MAX_IDENTIFIABLE_PARAMETERS, 0)
        return cls(sum_squares / dof, misfit, math.sqrt(2 / dof), excess_count)

    @property
    def is_noise(self) -> bool:
        return self.misfit < 1 + 3 * self.misfit_std < math.inf

    @property
    def suggests_misfit(self) -> bool:
        return self.misfit > 1 + 1.5 * self.misfit_std

    @property
    def is_degenerate(self) -> bool:
        """Whether lower minima can be expected to differ from this one only in how they fit the noise."""
        return self.excess_parameter_count > 0 and self.is_noise and not self.suggests_misfit

    def has_severe_misfit(self, has_wide_ranges: bool) -> bool:
        """Whether the model misfits badly, or misfits with wide ranges. Its best minimum is then often a rare one."""
        return self.suggests_misfit and self.misfit > (WIDE_RANGE_MISFIT if has_wide_ranges else SEVERE_MISFIT)

    def get_cost_tolerance(self, cost: float) -> float:
        """The difference in cost below which two local fits count as the same minimum."""
        # Within one basin, the posterior's cost has a standard deviation of √(parameter count / 2).
        scatter = COST_ATOL + math.sqrt(self.excess_parameter_count / 2) * self.is_degenerate
        return min(self.chisq, 1.0) * scatter + COST_RTOL * abs(cost) * math.isfinite(self.misfit_std) + 1e-6


@dataclass(frozen=True)
class NoiseEstimate:
    point_count: int
    dof: float  # the points less the number of parameters that the data constrain
    chisq: float  # per degree of freedom
    correlation: float  # at lag 1; zero unless it is significant
    autocorrelation_time: float  # in points
    structure_p_value: float  # of the residuals' low-frequency power, if they are white noise of any variance
    structure_chisq: float  # the excess of that power, in units of the white noise's variance

    @classmethod
    def from_fit(
        cls, evaluator: Evaluator, point: FloatArray, transform: ResidualTransform, eliminated: FloatArray
    ) -> Self:
        """`eliminated` (datum, direction) is like `basis` below, for linear terms that `evaluator` fits internally."""
        (rows,) = evaluator.compute_jacobian(point[None], transform)
        slices = [dataset.data_slice for dataset in evaluator.datasets]
        curves = [np.nan_to_num(rows[0, indices], nan=_NAN_RESIDUAL) for indices in slices]
        # An orthonormal basis of the directions that the fit has removed from the residuals, shrunk by the ranges.
        left, singular_values, _ = np.linalg.svd(
            np.nan_to_num(rows[1:][evaluator.space.parameter_slice]).T, full_matrices=False
        )
        basis = left * singular_values / np.sqrt(singular_values**2 + UNIFORM_PRECISION)
        basis = np.hstack([basis[: len(eliminated)], eliminated])
        powers = [dct(curve, norm="ortho") ** 2 for curve in curves]
        mode_dofs = [1 - (dct(basis[indices], axis=0, norm="ortho") ** 2).sum(axis=1) for indices in slices]
        dof = max(float(sum(map(np.sum, mode_dofs))), 1.0)
        correlations = estimate_autocorrelation(curves)
        tests = [_test_band(powers, mode_dofs, fraction) for fraction in SMOOTH_FRACTIONS]
        return cls(
            point_count=sum(map(len, curves)),
            dof=dof,
            chisq=float(sum(map(np.sum, powers))) / dof,
            correlation=max(correlations[:1], default=0.0),
            autocorrelation_time=1 + 2 * sum(correlations),
            structure_p_value=min(1.0, len(tests) * min(p_value for p_value, _ in tests)),
            structure_chisq=max(excess for _, excess in tests),
        )

    @property
    def error_scale(self) -> float:
        """The factor on the error bars, at least 1."""
        return float(np.sqrt(max(self.chisq * self.autocorrelation_time, 1.0)))


def _test_band(powers: list[FloatArray], mode_dofs: list[FloatArray], fraction: float) -> tuple[float, float]:
    """An F test of the lowest `fraction` of the modes against the others: its p value, and the excess χ²."""
    is_low = np.concatenate([np.arange(len(power)) < fraction * len(power) for power in powers])
    power, dof = np.concatenate(powers), np.concatenate(mode_dofs)
    low_dof, high_dof = max(dof[is_low].sum(), 1), max(dof[~is_low].sum(), 1)
    low_chisq = power[is_low].sum() / max(power[~is_low].sum() / high_dof, 1e-30)
    return float(fdtrc(low_dof, high_dof, low_chisq / low_dof)), float(low_chisq - low_dof)
