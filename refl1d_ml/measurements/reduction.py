"""Reduces intensity against angle to reflectivity against Q.

A point is its counts and its exposure, the relative number of photons that reached the sample. Every correction
changes only the exposure, so the counts keep their Poisson uncertainty.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import erf

from refl1d_ml.arrays import FloatArray
from refl1d_ml.errors import InputError
from refl1d_ml.measurements.dataset import MIN_NEUTRON_WAVELENGTH, Dataset, Scan, ScanAxis, parse_radiation
from refl1d_ml.measurements.options import ANGLE_AXES, LoadOptions
from refl1d_ml.measurements.units import FWHM_PER_SIGMA

MAX_POINT_COUNT = 20_000  # in one scan
MAX_SEGMENT_COUNT = 2000
COPPER_WAVELENGTH = 1.5406  # Å, Kα1
_ANGLE_TOLERANCE = 5e-4  # degrees; more than an encoder's jitter. Finer scans reduce it.
_ATTENUATION_RTOL = 0.01
_STITCH_THRESHOLD = 3.0  # σ
_MAX_DIRECT_BEAM_Q = 0.01  # Å⁻¹. Even water reflects X-rays totally up to 0.02.
_DIRECT_BEAM_RATIO = 1.2
_TAIL_STEP_RATIO = 1.05
_MAX_NORMALIZATION_Q = 0.035  # Å⁻¹. A scan that starts later misses the total reflection of silicon.


@dataclass(frozen=True)
class Reduction:
    dataset: Dataset
    theta: FloatArray  # (point,) degrees
    wavelength: float  # Å
    corrections: list[str]


def reduce_scans(scans: Sequence[Scan], options: LoadOptions) -> Reduction:
    """Apply the attenuator and monitor, stitch, correct the footprint, drop the direct beam and normalize."""
    for name, allowed in {"Q_unit": [], "axis": [*ANGLE_AXES], "spin": ["unpolarized"]}.items():
        if (value := getattr(options, name)) not in (None, *allowed):
            raise InputError(f"{name}={value!r} applies to R(Q), and this file holds an angle scan.")
    assumptions = [message for scan in scans for message in scan.assumptions]
    warnings = ["FWHM= has no effect on an angle scan."] * (options.FWHM is not None and not options.replaces_dQ)
    corrections = ["attenuation and monitor"]
    wavelength = _resolve_wavelength(scans, options.wavelength, assumptions)
    radiation = parse_radiation(options.radiation) or ("xray" if wavelength < MIN_NEUTRON_WAVELENGTH else "neutron")
    tables = [_get_valid_points(scan, _resolve_theta(scan, options.axis, assumptions), warnings) for scan in scans]
    if all(scan.errors is None for scan in scans):
        (theta, counts, exposure), factors = _stitch_scans(tables)
        errors = np.sqrt(np.maximum(counts, 1))
        if factors:
            corrections.append("stitched with factors " + ", ".join(f"{factor:.4g}" for factor in factors))
    else:
        points = np.hstack(tables)
        theta, counts, exposure, _, errors = points[:, np.argsort(points[0], kind="stable")]
    if not (counts > 0).any():
        raise InputError("Every point has 0 counts. Check the column of counts.")

    q_scale = 4 * np.pi / wavelength
    Q = q_scale * np.sin(np.radians(theta))
    is_normalized = all(scan.is_normalized for scan in scans) and options.beam_width is None
    illuminated = np.ones_like(theta)
    if options.beam_width is not None and options.sample_length is not None:
        illuminated = compute_footprint(theta, options.beam_width, options.sample_length)
        corrections.append(f"footprint: Gaussian beam {options.beam_width} mm FWHM, sample {options.sample_length} mm")
    elif not is_normalized:
        assumptions.append("No footprint correction was made. Give beam_width= and sample_length= in mm.")
    start = 0 if is_normalized or radiation != "xray" else _count_direct_beam(Q, counts / exposure, illuminated)
    if start:
        warnings.append(f"{start} points in the direct beam were dropped.")
    theta, Q, counts, errors, exposure = np.stack([theta, Q, counts, errors, exposure * illuminated])[:, start:]
    if not is_normalized:
        exposure *= np.max(counts / exposure)
        corrections.append("normalised to the highest point")
        if Q[0] > _MAX_NORMALIZATION_Q:
            assumptions.append(
                f"R is normalized to its highest point, but the scan starts at Q = {Q[0]:.3g} 1/Å and may have no "
                "total reflection. Fit probe.intensity."
            )
    if options.divergence is None and not options.replaces_dQ:
        assumptions.append("The angular resolution is assumed to be 0. Give divergence= as a FWHM in degrees.")
    dQ = q_scale * np.cos(np.radians(theta)) * np.radians(options.divergence or 0) / FWHM_PER_SIGMA
    dataset = Dataset(
        Q,
        counts / exposure,
        errors / exposure,
        dQ,
        stated_q_unit=1.0,
        stated_width=FWHM_PER_SIGMA if options.FWHM else 1.0,  # agrees with the option, which must not rescale dQ
        radiation=radiation,
        wavelength=np.full(len(Q), wavelength),
        assumptions=tuple(dict.fromkeys(assumptions)),
        warnings=tuple(warnings),
    )
    return Reduction(dataset, theta, wavelength, corrections)


def compute_footprint(theta: FloatArray, beam_width: float, sample_length: float) -> FloatArray:
    """The fraction of a Gaussian beam of FWHM `beam_width` that falls on a flat sample centered in it."""
    return erf(math.sqrt(math.log(2)) * sample_length * np.sin(np.radians(theta)) / beam_width)


def _resolve_wavelength(scans: Sequence[Scan], requested: float | None, assumptions: list[str]) -> float:
    stated = sorted({scan.wavelength for scan in scans if scan.wavelength})
    if requested is not None:
        if not np.allclose(stated, requested, rtol=1e-3):
            assumptions.append(f"wavelength={requested:g} overrides the file's {stated[0]:g} Å.")
        return requested
    if not stated:
        assumptions.append(f"The wavelength is assumed to be Cu Kα1, {COPPER_WAVELENGTH} Å. Give wavelength=.")
        return COPPER_WAVELENGTH
    if not np.allclose(stated, stated[0], rtol=1e-3) or not 0.05 < stated[0] < 1000:
        raise InputError(f"The file states the wavelengths {stated} Å. Give wavelength=, or select with data_set=.")
    return stated[0]


def _resolve_theta(scan: Scan, axis_option: str | None, assumptions: list[str]) -> FloatArray:
    axis = scan.axis
    if axis_option is not None:
        axis = ANGLE_AXES[axis_option]
        if scan.axis not in (axis, ScanAxis.DETECTOR if axis is ScanAxis.TWO_THETA else axis):
            assumptions.append(f"axis={axis_option!r} overrides the file's scan axis {scan.name}.")
    elif axis is ScanAxis.OTHER:
        raise InputError(f"The scan axis is {scan.name}, not a coupled θ-2θ scan. If that is wrong, give axis=.")
    elif axis is ScanAxis.DETECTOR:
        assumptions.append(
            f"The scan axis {scan.name} moves only the detector, and the scan is assumed to be specular nevertheless. "
            'Give axis="2theta" to confirm.'
        )
    return scan.angle if axis is ScanAxis.THETA else scan.angle / 2


def _get_valid_points(scan: Scan, theta: FloatArray, warnings: list[str]) -> FloatArray:
    """(5, point): theta, counts, exposure, attenuation and the errors of a scan that states them."""
    label = f"Scan {scan.name}" if scan.name else "The scan"
    if len(theta) > MAX_POINT_COUNT:
        raise InputError(f"{label} has {len(theta)} points, and the limit is {MAX_POINT_COUNT}.")
    with np.errstate(all="ignore"):
        exposure = np.divide(scan.monitor, scan.attenuation)
    errors = np.nan if scan.errors is None else scan.errors
    points = np.stack(np.broadcast_arrays(theta, scan.counts, exposure, scan.attenuation, errors))
    is_valid = np.isfinite(points[:4]).all(axis=0) & (points[[0, 2, 3]] > 0).all(axis=0)
    if scan.errors is None:
        is_valid &= scan.counts >= 0
    if len(np.unique(theta[is_valid])) < 2:
        raise InputError(f"{label} has fewer than two valid points at different angles above 0.")
    if theta[is_valid].max() > 90:
        raise InputError(f"{label} reaches θ = {theta[is_valid].max():g}°. Expected angles in degrees, up to 90.")
    if not is_valid.all():
        warnings.append(
            f"{label}: {np.sum(~is_valid)} of {len(is_valid)} points were dropped, because a value is missing, "
            "the counts are negative, or the angle or monitor is not positive."
        )
    return points[:, is_valid]


def _count_direct_beam(Q: FloatArray, intensity: FloatArray, illuminated: FloatArray) -> int:
    """The number of leading points that include the direct beam, which would set the wrong normalization."""
    low_q_count = int(np.searchsorted(Q, _MAX_DIRECT_BEAM_Q))
    if low_q_count in (0, len(Q)):
        return 0
    corrected = intensity / illuminated
    above_plateau = np.flatnonzero(corrected > _DIRECT_BEAM_RATIO * corrected[low_q_count:].max())
    # Total reflection rises with the illuminated fraction, so a decrease before it is the direct beam's tail.
    minimum_index = int(np.argmin(intensity[: low_q_count + 1]))
    has_tail = intensity[: minimum_index + 1].max() > _DIRECT_BEAM_RATIO * intensity[minimum_index]
    count = min(low_q_count, max(minimum_index * bool(has_tail), int(above_plateau.max(initial=-1)) + 1))
    while 0 < count < low_q_count and corrected[count] > _TAIL_STEP_RATIO * corrected[count + 1]:
        count += 1
    return count


def _stitch_scans(tables: list[FloatArray]) -> tuple[FloatArray, list[float]]:
    """(3, point): theta, counts and exposure, sorted by theta; and the factors other than 1 that were applied."""
    angles = np.concatenate([table[0] for table in tables])
    tolerance = min(_ANGLE_TOLERANCE, 0.05 * float(np.ptp(angles)) / len(angles))
    curve, *segments = [segment for table in tables for segment in _split_segments(table, tolerance)]
    if len(segments) >= MAX_SEGMENT_COUNT:
        raise InputError(f"The curve has {len(segments) + 1} segments to stitch, and the limit is {MAX_SEGMENT_COUNT}.")
    factors: list[float] = []
    for segment in segments:
        segment[2] /= math.prod(factors)
        factors.append(_compute_stitch_factor(curve, segment, tolerance))
        segment[2] /= factors[-1]
        curve = _merge_equal_angles(np.hstack([curve, segment]), tolerance)
    return _merge_equal_angles(curve, tolerance), [factor for factor in factors if factor != 1]


def _split_segments(table: FloatArray, tolerance: float) -> list[FloatArray]:
    """Runs with one attenuator. A repeated angle or a step backwards also marks a change of attenuator."""
    steps = np.diff(table[0])
    direction = 1 if np.sum(steps > tolerance) >= np.sum(steps < -tolerance) else -1
    has_changed = np.abs(np.diff(np.log(table[3]))) > _ATTENUATION_RTOL
    return np.split(table[:3].copy(), np.flatnonzero(has_changed | (direction * steps <= tolerance)) + 1, axis=1)


def _compute_stitch_factor(curve: FloatArray, segment: FloatArray, tolerance: float) -> float:
    """The factor that scales `segment` to `curve` where they overlap.

    It is 1 unless the difference is significant, so that a noisy overlap does not degrade a calibrated attenuator.
    """
    theta, counts, exposure = curve[:, np.argsort(curve[0])]
    overlap = segment[:, (segment[0] >= theta[0] - tolerance) & (segment[0] <= theta[-1] + tolerance)]
    observed = overlap[1].sum()
    if observed == 0:
        return 1.0
    counts = np.maximum(counts, 0.5)
    expected = overlap[2] * np.exp(np.interp(overlap[0], theta, np.log(counts / exposure)))
    factor = float(expected.sum() / observed)
    variance = 1 / observed + np.sum(expected**2 / np.interp(overlap[0], theta, counts)) / expected.sum() ** 2
    return factor if math.log(factor) ** 2 > _STITCH_THRESHOLD**2 * variance else 1.0


def _merge_equal_angles(points: FloatArray, tolerance: float) -> FloatArray:
    """Sort by angle, and sum the counts and exposures at each angle."""
    points = points[:, np.argsort(points[0], kind="stable")]
    starts = np.flatnonzero(np.diff(points[0], prepend=-np.inf) > tolerance)
    merged = np.add.reduceat(points, starts, axis=1)
    merged[0] /= np.diff(starts, append=points.shape[1])
    return merged
