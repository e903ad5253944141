"""Compares measured ring intensities with those of an untextured powder (a Wilson plot for two phases)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray

ALPHA, BETA, IMPURITY = range(3)

_TEXTURE_STD = 0.2  # The typical scatter of ln(intensity), for a ring of multiplicity 12.
# The prior of the coefficients: ln(amount) of α and of β, B, the difference of B between the phases, and the exponent.
_PRIOR_MEANS = np.array([0.0, 0.0, 2.5, 0.0, 1.0])
_PRIOR_STDS = np.array([1e2, 1e2, 3.0, 0.4, 10.0])
_PRIOR_DEGREES_OF_FREEDOM = 1.0  # Of the scatter.


@dataclass(frozen=True)
class WilsonFit:
    exponent: float
    """The slope of ln(measured intensity) against ln(calculated intensity): 1 for a linear detector."""
    exponent_std: float
    scatter: float
    """Of the rings around the fit, relative to that of a typical texture."""

    def get_excess_deviation(self, std_count: float) -> float:
        """The distance of `exponent` from 1 beyond `std_count` standard deviations."""
        return max(0.0, abs(self.exponent - 1) - std_count * self.exponent_std)


@dataclass(frozen=True)
class RingIntensities:
    """Arrays are (ring,) unless stated."""

    q: FloatArray
    sigmas: FloatArray
    is_phase: BoolArray
    """(phase, ring) for `ALPHA`, `BETA` and `IMPURITY`."""
    multiplicity: FloatArray
    powder_intensities: FloatArray
    """Of a unit volume of the ring's phase, at B = 0. Like `multiplicity`, 1 for the impurity."""
    sector_areas: FloatArray
    """(sector, ring); NaN where not measured."""
    noise_variances: FloatArray
    """(sector, ring) of `sector_areas`."""

    @cached_property
    def areas(self) -> FloatArray:
        """The mean over the measured sectors; positive."""
        return np.nansum(self.sector_areas.clip(0), axis=0) / np.isfinite(self.sector_areas).sum(axis=0).clip(1) + 1e-14

    @cached_property
    def separations(self) -> FloatArray:
        """(ring, ring) distances in units of the sum of both σ."""
        return np.abs(self.q[:, None] - self.q) / (self.sigmas[:, None] + self.sigmas)

    @cached_property
    def texture_variances(self) -> FloatArray:
        """Of ln(intensity), for a typical texture."""
        return _TEXTURE_STD**2 * (12 / self.multiplicity) ** 0.6

    def fit_wilson_plot(self, grain_variances: FloatArray) -> WilsonFit:
        """`grain_variances` are the relative variances of the rings from the finite number of grains."""
        areas, sector_counts = self.areas, np.isfinite(self.sector_areas).sum(axis=0)
        noise_variances = np.nansum(self.noise_variances, axis=0) / (sector_counts.clip(1) * areas) ** 2
        # The division of intensity between overlapping rings is uncertain.
        is_same_phase = self.is_phase.T @ self.is_phase
        expected = self.powder_intensities * (is_same_phase @ areas) / (is_same_phase @ self.powder_intensities)
        overlaps = np.exp(-2 * self.separations**2) * expected / expected[:, None] * ~np.eye(len(areas), dtype=bool)
        log_variances = np.minimum(noise_variances, 1e6) + (2 * overlaps.sum(axis=1)) ** 2
        log_variances += 3 * grain_variances  # The logarithm of a sum of few spots has a long lower tail.
        is_alpha, is_beta, is_impurity = self.is_phase
        log_variances[is_impurity | (sector_counts == 0)] = 1e6

        weights = 1 / (self.texture_variances + log_variances)
        damping = -2 * (self.q / (4 * np.pi)) ** 2
        design = np.column_stack(
            [is_alpha, is_beta, damping, damping * (is_beta - 0.5), np.log(self.powder_intensities)]
        )
        residuals = np.log(areas) - design @ _PRIOR_MEANS
        covariance = np.linalg.inv(design.T * weights @ design + np.diag(_PRIOR_STDS**-2))
        step = covariance @ (design.T * weights @ residuals)
        leverages = weights * np.sum(design @ covariance * design, axis=1)
        is_used = log_variances < 0.5
        chisq = np.sum((weights * (residuals - design @ step) ** 2)[is_used]) + _PRIOR_DEGREES_OF_FREEDOM
        scatter = float(np.sqrt(chisq / (np.sum(1 - leverages[is_used]) + _PRIOR_DEGREES_OF_FREEDOM)))
        return WilsonFit(float(1 + step[-1]), scatter * float(np.sqrt(covariance[-1, -1])), scatter)
