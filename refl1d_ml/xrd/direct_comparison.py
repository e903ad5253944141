"""The β fraction from fitted ring areas, for patterns with large spots or other rings, which the network misreads.

Each ring is a noisy measure of its phase's amount. The number of spots on a ring is proportional to its multiplicity,
so for coarse grains the weak rings of high multiplicity count as much as the strong ones. The variance from the spots
is measured between opposite sectors: texture is almost centrosymmetric, but a grain diffracts to only one side.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from refl1d_ml.arrays import FloatArray
from refl1d_ml.xrd.cake import PatternRejectedError
from refl1d_ml.xrd.impurities import Impurity
from refl1d_ml.xrd.wilson import IMPURITY, RingIntensities

# In units of the sum of both σ. Of closer rings, only the total area is used, and none if one is the impurity's.
_MIN_SEPARATION, _MIN_IMPURITY_SEPARATION = 1.2, 1.5
_MAX_ITERATION_COUNT, _TOLERANCE = 8, 0.003
# The prior of the coefficients: ln(amount) of α and of β, B, and the difference of B between the phases.
_PRIOR_DEBYE_WALLER = 2.5
_PRIOR_STDS = np.array([5.0, 5.0, 1.5, 0.5])
_GRAIN_VARIANCE_FACTOR = 2.0  # Most samples of a few spots lack the largest grains, and so underestimate the variance.
_HIDDEN_AREA_STD = 0.5  # Of the area that any ring may hide, relative to the strongest unidentified peak.
_DETECTION_LIMIT = 0.025  # The fraction of a phase that has no peak of its own.
_COVERAGE_SIGMAS = 1.96
# At either of these, the network and the direct comparison have about equal weights.
_EQUAL_WEIGHT_LOG_STD, _EQUAL_WEIGHT_IMPURITY_FRACTION = 0.12, 0.015
_MAX_WEIGHT = 0.9  # Below 1, so that a gross disagreement, as from a wrong indexing, enters the uncertainty.
_MAX_STD = 0.15


@dataclass(frozen=True)
class DirectEstimate:
    beta_fraction: float
    std: float
    """The interval is symmetric in ln(β / α). This is 1σ of its longer side."""
    phase_variances: FloatArray
    """(2,) the relative variances of the amounts of α and β from grain statistics: 1 / effective number of spots."""
    ring_variances: FloatArray
    """(ring,) likewise, of each ring's area."""
    hidden_spot_std: float = 0.0
    """If a phase has no peak of its own, the uncertainty of the fraction if all spots on the other's rings are its."""


@dataclass(frozen=True)
class _Groups:
    """The blends and single rings that were measured and are clear of the impurity. Arrays are (group,)."""

    members: FloatArray
    """(group, ring) 1 for a member, otherwise 0."""
    areas: FloatArray
    sector_counts: FloatArray
    noise_variances: FloatArray
    """Of the area in one sector."""
    sector_variances: FloatArray
    """Likewise, from the differences between opposite sectors, or between adjacent ones on a short arc."""


def compare_ring_intensities(rings: RingIntensities, sector_count: int, impurity: Impurity) -> DirectEstimate:
    """Fits the amounts and Debye-Waller factors of both phases, by iteratively reweighted least squares.

    `sector_count` is that of the pattern before binning. With one sector, the residuals measure the grain statistics.
    """
    is_phase, groups = rings.is_phase[:IMPURITY], _group_rings(rings)
    members, noise = groups.members, groups.noise_variances
    independent_counts = np.maximum(groups.sector_counts * min(1, sector_count / len(rings.sector_areas)), 1)
    # Fractions of the intensity are of area times q.
    hidden_areas = _HIDDEN_AREA_STD * impurity.unidentified_fraction * (rings.areas @ rings.q) / rings.q
    fixed_variances = noise / groups.sector_counts + members @ hidden_areas**2
    leakage = members @ np.exp(-2 * rings.separations**2) * (1 - members)
    multiplicities = is_phase * rings.multiplicity @ members.T  # (phase, group)

    damping = -2 * (rings.q / (4 * np.pi)) ** 2
    design = np.column_stack([*is_phase, damping, damping * (is_phase[1] - 0.5)])
    intensities = rings.powder_intensities * is_phase.any(axis=0)
    log_amount = math.log(rings.areas.sum() / (intensities @ np.exp(_PRIOR_DEBYE_WALLER * damping)))
    prior = np.array([log_amount, log_amount, _PRIOR_DEBYE_WALLER, 0])
    # A phase's spottiness is the relative variance of a ring in one sector, times the ring's multiplicity.
    coefficients, spottiness = prior.copy(), np.ones(2)
    for iteration in range(_MAX_ITERATION_COUNT):
        expected = intensities * np.exp(design @ coefficients)
        residuals, jacobian = groups.areas - members @ expected, members * expected @ design
        variances = fixed_variances + members @ (expected**2 * rings.texture_variances) + (leakage @ expected) ** 2
        unit_variances = is_phase * expected**2 / rings.multiplicity @ members.T  # (phase, group)
        # An EM step, which divides the variance of a blend between its phases.
        measured = groups.sector_variances - noise if sector_count > 1 else 2 * residuals**2 - variances
        model = spottiness @ unit_variances + 1e-30
        weights = multiplicities * groups.sector_counts * spottiness[:, None] * unit_variances / (model + noise)
        spottiness = np.clip(spottiness * (weights @ (measured / model)) / (weights.sum(axis=1) + 1e-30), 1e-3, 1e3)
        variances += _GRAIN_VARIANCE_FACTOR * spottiness @ unit_variances / independent_counts
        covariance = np.linalg.inv(jacobian.T / variances @ jacobian + np.diag(_PRIOR_STDS**-2))
        step = covariance @ (jacobian.T / variances @ residuals + (prior - coefficients) / _PRIOR_STDS**2)
        coefficients += step / max(1, np.abs(step[:2]).max())
        if iteration and np.abs(step[:2]).max() < _TOLERANCE:
            break

    sample_counts = multiplicities @ independent_counts
    phase_variances = spottiness * (sample_counts > 0) / sample_counts.clip(1)
    ring_variances = spottiness @ is_phase / (rings.multiplicity * independent_counts.max(initial=1))
    if not is_phase.any(axis=1).all():
        std = math.hypot(_DETECTION_LIMIT, 2 * impurity.unidentified_fraction)
        spot_variance = _GRAIN_VARIANCE_FACTOR * np.sum((groups.sector_variances - noise).clip(0) / independent_counts)
        hidden_spot_std = float(spot_variance**0.5 / rings.areas.sum())
        return DirectEstimate(float(is_phase[1].any()), std, phase_variances, ring_variances, hidden_spot_std)
    variance_scale = max(1, (np.sum(residuals**2 / variances) + 2) / max(len(residuals) - 0.5, 2))
    log_std = math.sqrt(variance_scale * (covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1]))
    low, fraction, high = expit(coefficients[1] - coefficients[0] + _COVERAGE_SIGMAS * log_std * np.arange(-1, 2))
    std = float(max(fraction - low, high - fraction)) / _COVERAGE_SIGMAS
    return DirectEstimate(float(fraction), std, phase_variances, ring_variances)


def combine_estimates(
    fraction: float, std: float, direct: DirectEstimate, impurity: Impurity, has_sectors: bool
) -> tuple[float, float, list[str]]:
    """The mean and σ of a mixture of the network's `fraction` ± `std` and `direct`, and notes for the user.

    The weight of `direct` is 0 for a pattern like those of the network's training. Raises `PatternRejectedError` if
    spots or other rings leave the fraction undetermined.
    """
    difference, grain_log_std = direct.beta_fraction - fraction, math.sqrt(direct.phase_variances.sum())
    std = math.hypot(std, np.clip(abs(difference) - _DETECTION_LIMIT, 0, direct.hidden_spot_std))
    if not has_sectors:  # Spots cannot be told from texture, which the network reads better.
        std = max(std, direct.std)
    grain_odds = has_sectors * (grain_log_std / _EQUAL_WEIGHT_LOG_STD) ** 6
    odds = grain_odds + (impurity.fraction / _EQUAL_WEIGHT_IMPURITY_FRACTION) ** 6
    weight = _MAX_WEIGHT * odds / (1 + odds)
    std = math.sqrt((1 - weight) * (std**2 + weight * difference**2) + weight * direct.std**2)
    notes = [impurity.format_note()] if impurity.fraction else []
    if grain_odds > 1:
        index = direct.phase_variances.argmax()
        spot_count = math.ceil(1 / direct.phase_variances[index])
        notes.append(f"Few grains of {'αβ'[index]} diffract: its rings amount to about {spot_count} equal spot(s).")
    if odds > 1 and std > _MAX_STD:
        remedy = "Rock the sample, or sum frames" if grain_odds > 1 else "Move the other phase out of the beam"
        raise PatternRejectedError(" ".join([*notes, f"The uncertainty would be {std:.2f}. {remedy}."]))
    return fraction + weight * difference, std, notes


def _group_rings(rings: RingIntensities) -> _Groups:
    order = np.argsort(rings.q)
    labels = np.empty(len(order), int)
    labels[order] = np.cumsum([0, *(rings.separations[order[:-1], order[1:]] > _MIN_SEPARATION)])
    members = labels == np.arange(labels.max() + 1)[:, None]
    is_measured = ~(np.isnan(rings.sector_areas) @ members.T)  # (sector, group)
    is_contaminated = members @ (rings.separations < _MIN_IMPURITY_SEPARATION) @ rings.is_phase[IMPURITY]
    is_used = is_measured.any(axis=0) & ~is_contaminated
    members, is_measured = members[is_used].astype(float), is_measured[:, is_used]
    areas, noise = (
        np.where(is_measured, np.nan_to_num(values) @ members.T, np.nan)
        for values in (rings.sector_areas, rings.noise_variances)
    )
    opposite, adjacent = ((areas - np.roll(areas, lag, axis=0)) ** 2 / 2 for lag in (len(areas) // 2, 1))
    squares = np.where(2 * np.isfinite(opposite).sum(axis=0) > np.isfinite(adjacent).sum(axis=0), opposite, adjacent)
    sector_variances = np.nansum(squares, axis=0) / np.isfinite(squares).sum(axis=0).clip(1)
    sector_counts = is_measured.sum(axis=0)
    mean_areas, mean_noise = np.nansum([areas, noise], axis=1) / sector_counts
    return _Groups(members, mean_areas, sector_counts, mean_noise, sector_variances)
