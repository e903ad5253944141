"""Checks that a cake has the rings of an alloy, and finds approximate lattice constants."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from refl1d_ml.arrays import BoolArray, FloatArray
from refl1d_ml.xrd.cake import BIN_COUNT, LOG_STEP, Cake, Grid, PatternRejectedError, compute_harmonics
from refl1d_ml.xrd.crystallography import Alloy, Lattice, Rings, list_rings
from refl1d_ml.xrd.impurities import Impurity, identify_impurity
from refl1d_ml.xrd.peaks import INDEXED_BIN_COUNT, Peaks, locate_peaks

MAX_SCALE_ERROR = 0.02
"""The accepted relative error in the scale of q, which is that of the distance or the wavelength."""

# α (100) to (101) with β (110); α (102) with β (200).
_REQUIRED_BINS = (slice(25, 100), slice(185, 235))
_MAX_UNINDEXED_FRACTION = 0.1
_MAX_IMPURITY_FRACTION = 0.25  # With the rings of an identified cubic phase.
_LOG_LATTICE_STEP, _LOG_LATTICE_MARGIN = 1e-3, 2e-3
_ALPHA_CANDIDATE_COUNT = 64
_MAX_CENTER_OFFSET, _MAX_ELLIPTICITY = 0.027, 0.035  # Å⁻¹; slightly more than in training.
_MIN_SECTOR_CORRELATION = 0.45
_Q_STEP, _MAX_LAG = 0.005, 60


@dataclass(frozen=True)
class Indexing:
    """Lattice constants on a grid of 0.1%."""

    candidate: Lattice
    """Has each phase that explains a peak which the other phase does not."""
    confirmed: Lattice
    """Has each phase with enough such peaks to report its constants."""
    impurity: Impurity


@dataclass(frozen=True)
class _Match:
    """The lattice of one phase, the bin positions (ring,) of its rings, and which peaks (peak,) they explain."""

    rings: Rings
    a: float
    c: float
    bins: FloatArray
    is_peak: BoolArray


def index_rings(cake: Cake, alloy: Alloy) -> Indexing:
    """The lattice constants that explain the cake's peaks. Raises `PatternRejectedError` if none do."""
    _check_coverage(cake)
    peaks = locate_peaks(cake)
    if not len(peaks.positions):
        raise PatternRejectedError("No ring exceeds the noise. Check that the beam hit the sample, and the geometry.")
    _check_roundness(cake)

    beta_range = np.multiply(alloy.get_lattice_ranges()["beta_a"], (1 - MAX_SCALE_ERROR, 1 + MAX_SCALE_ERROR))
    alpha, beta = _search_lattices(peaks, alloy, cake.grid, np.zeros(len(peaks.positions), bool))
    impurity = identify_impurity(cake, peaks, np.append(alpha.bins, beta.bins), beta_range)
    if impurity.is_cubic_peak.any():  # α or β may have been matched to its rings.
        alpha, beta = _search_lattices(peaks, alloy, cake.grid, impurity.is_cubic_peak)
        impurity = identify_impurity(cake, peaks, np.append(alpha.bins, beta.bins), beta_range)

    unindexed = peaks.fractions * ~(alpha.is_peak | beta.is_peak)
    remedy = "Check the wavelength, the geometry and the flips, or train a network with `refl1d-ml xrd train`."
    is_identified = unindexed @ ~impurity.is_cubic_peak <= _MAX_UNINDEXED_FRACTION
    if not is_identified or unindexed.sum() > _MAX_IMPURITY_FRACTION:
        structures = impurity.format_structures() if is_identified else ""
        strongest_q = cake.grid.compute_q(peaks.positions[unindexed.argmax()])
        raise PatternRejectedError(
            f"{unindexed.sum():.0%} of the ring intensity, with the strongest peak at q = {strongest_q:.2f} 1/Å, "
            f"belongs to neither α nor β of {alloy.composition}{structures}. {remedy}"
        )
    if not any(_has_main_rings(cake, peaks, phase.rings, phase.bins) for phase in (alpha, beta)):
        raise PatternRejectedError(f"Neither α nor β of {alloy.composition} has its main rings. {remedy}")

    def make_lattice(has_alpha: bool, has_beta: bool) -> Lattice:
        alpha_a, alpha_c = (alpha.a, alpha.c) if has_alpha else (None, None)
        return Lattice(alpha_a, alpha_c, beta.a if has_beta else None)

    is_alpha, is_beta = (phase.is_peak & ~impurity.is_cubic_peak for phase in (alpha, beta))
    alpha_count, beta_count = int((is_alpha & ~is_beta).sum()), int((is_beta & ~is_alpha).sum())
    return Indexing(
        make_lattice(alpha_count > 0 or beta_count == 0, beta_count > 0),
        make_lattice(alpha_count >= 3, beta_count > 0 and bool(is_beta.sum() >= 2)),
        impurity,
    )


def _search_lattices(peaks: Peaks, alloy: Alloy, grid: Grid, is_ignored: BoolArray) -> tuple[_Match, _Match]:
    """The lattices of α and β that together match the peaks best."""
    ranges = alloy.get_lattice_ranges()
    (alpha, a, c, alpha_bins), (beta, beta_a, _, beta_bins) = _list_candidates(alloy, grid)
    alpha_match, beta_match = peaks.match_rings(alpha_bins), peaks.match_rings(beta_bins)
    # An unusually wide peak is a blend, whose position is that of no single ring.
    weights = np.sqrt(peaks.fractions) * np.minimum(1, 1.1 / peaks.relative_widths) ** 3
    weights[is_ignored] *= 0.01
    # A minor α is ranked by the peaks that the best β leaves unexplained.
    residual_weights = weights * (1.01 - beta_match[np.argmax(beta_match @ weights)])
    ranking = np.argpartition(alpha_match @ np.column_stack([weights, residual_weights]), -_ALPHA_CANDIDATE_COUNT, 0)
    candidates = np.unique(ranking[-_ALPHA_CANDIDATE_COUNT:])
    # Where β's rings could replace some of α's, the small terms for each phase alone break the tie.
    scores = np.maximum(alpha_match[candidates, None], beta_match) @ weights
    scores += 0.01 * ((alpha_match[candidates] @ weights)[:, None] + beta_match @ weights)
    # A scale error changes both phases alike, so their ratio keeps its range.
    beta_to_alpha = beta_a.T / a[candidates]
    low, high = np.divide(ranges["beta_a"], ranges["alpha_a"][::-1])
    scores[(beta_to_alpha < low) | (beta_to_alpha > high)] = 0
    candidate_index, beta_index = np.unravel_index(np.argmax(scores), scores.shape)
    alpha_index = candidates[candidate_index]
    alpha_constants, beta_constant = (a[alpha_index].item(), c[alpha_index].item()), beta_a[beta_index].item()
    return (
        _Match(alpha, *alpha_constants, alpha_bins[alpha_index], alpha_match[alpha_index] > 0.2),
        _Match(beta, beta_constant, beta_constant, beta_bins[beta_index], beta_match[beta_index] > 0.2),
    )


def list_log_scales(lattice: Lattice, alloy: Alloy) -> list[float]:
    """ln of the factor on q that moves `lattice` to the center of the training ranges.

    The network sees the cake after this scaling, so that its output does not depend on the scale of q. A trace of α
    without peaks of its own gives several factors, of which one moves it into its range.
    """
    alpha_range, beta_range = (np.log(alloy.get_lattice_ranges()[name]) for name in ("alpha_a", "beta_a"))
    if lattice.alpha_a is None:
        assert lattice.beta_a
        low, high = np.log(lattice.beta_a) - beta_range[::-1]
        return np.unique(np.clip(MAX_SCALE_ERROR * np.linspace(-1, 1, 5), low, high)).tolist()
    alpha_offset = np.log(lattice.alpha_a) - alpha_range.mean()
    beta_offset = np.log(lattice.beta_a) - beta_range.mean() if lattice.beta_a else alpha_offset
    return [float(0.8 * alpha_offset + 0.2 * beta_offset)]  # α has the narrower range.


def compute_scale_error(lattice: Lattice, alloy: Alloy) -> float:
    """The relative distance of the a constants from the alloy's ranges; 0 within them."""
    ranges = alloy.get_lattice_ranges()
    constants = {name: value for name, value in vars(lattice).items() if value and name in ranges}
    return max((abs(value / float(np.clip(value, *ranges[name])) - 1) for name, value in constants.items()), default=0)


@lru_cache(maxsize=8)
def _list_candidates(alloy: Alloy, grid: Grid) -> list[tuple[Rings, FloatArray, FloatArray, FloatArray]]:
    """For α and β: the rings, a and c (lattice, 1) on a grid, and the bin positions (lattice, ring) of the rings."""
    ranges = alloy.get_lattice_ranges()
    a_grid, ratio_grid = _make_grid(ranges["alpha_a"], MAX_SCALE_ERROR), _make_grid(ranges["alpha_c_over_a"], 0.0)
    alpha_a, ratio = (values.reshape(-1, 1) for values in np.meshgrid(a_grid, ratio_grid))
    beta_a = _make_grid(ranges["beta_a"], MAX_SCALE_ERROR)[:, None]
    candidates = []
    for crystal, a, c in ((alloy.alpha, alpha_a, alpha_a * ratio), (alloy.beta, beta_a, beta_a)):
        rings = list_rings(crystal, float(grid.edges[INDEXED_BIN_COUNT + 10]))
        positions = grid.compute_bin_positions(rings.compute_q(a, c))
        candidates.append((rings, a, c, np.asfortranarray(positions, np.float32)))
    return candidates


def _make_grid(bounds: tuple[float, float], log_margin: float) -> FloatArray:
    margin = log_margin + _LOG_LATTICE_MARGIN
    return np.exp(np.arange(np.log(bounds[0]) - margin, np.log(bounds[1]) + margin, _LOG_LATTICE_STEP))


def _check_coverage(cake: Cake) -> None:
    first, second = (cake.coverage[bins] >= 0.2 for bins in _REQUIRED_BINS)
    if first.mean() < 0.6 or second.mean() < 0.2:
        low, high = cake.grid.q[_REQUIRED_BINS[0].start], cake.grid.q[_REQUIRED_BINS[1].stop]
        raise PatternRejectedError(
            f"The pattern must have counts on a quarter of each ring from q = {low:.1f} to {high:.1f} 1/Å. "
            "Check that it is not blank, and check the mask, the wavelength and the geometry."
        )


def _has_main_rings(cake: Cake, peaks: Peaks, rings: Rings, ring_bins: FloatArray) -> bool:
    """Whether the phase's strongest ring and half of its major rings in the measured range lie on peaks."""
    is_on_peak = np.asarray(peaks.find_overlaps(ring_bins).any(axis=1))
    intensities = rings.compute_intensities(rings.crystal.a, rings.crystal.c, 3.0)
    is_expected = (cake.coverage[ring_bins.round().astype(int)] > 0) & (intensities > 0.05 * intensities.max())
    min_count = max(2, 0.5 * is_expected.sum())
    return bool(is_on_peak[intensities.argmax()] and (is_on_peak & is_expected).sum() >= min_count)


def _check_roundness(cake: Cake) -> None:
    """Rejects rings whose radius varies with azimuth by more than a usable calibration and elastic strain allow."""
    grid = cake.grid
    sectors = np.flatnonzero(np.isfinite(cake.intensity[:, _REQUIRED_BINS[0]]).mean(axis=1) > 0.5)
    if len(sectors) < 3:
        return
    q = np.arange(grid.q[0], grid.q[INDEXED_BIN_COUNT], _Q_STEP)
    net = np.nan_to_num(cake.intensity - cake.background) * np.exp(2 * LOG_STEP * np.arange(BIN_COUNT))
    rows = np.array([np.interp(q, grid.q, row) for row in net], np.float32)
    rows = np.arcsinh(rows / (2 * np.abs(rows).mean() + 1e-30))
    rows -= uniform_filter1d(uniform_filter1d(rows, 61), 61)
    spectra = fft.rfft(rows, 2 * fft.next_fast_len((len(q) + _MAX_LAG) // 2 + 1))
    lags = np.arange(-_MAX_LAG, _MAX_LAG + 1)
    first, second = (sectors[indices] for indices in np.triu_indices(len(sectors), 1))
    correlation = fft.irfft(spectra[first] * spectra[second].conj())[:, lags]
    norms = np.linalg.norm(rows, axis=1) + 1e-30
    if np.median(correlation.max(axis=1) / (norms[first] * norms[second])) < _MIN_SECTOR_CORRELATION:
        raise PatternRejectedError(
            "The azimuthal sectors have different rings: the geometry is wrong, or there are too few counts or "
            "grains. Check the .poni file, and whether the frame must be flipped."
        )
    shifts = lags[correlation.argmax(axis=1)] * _Q_STEP
    harmonics = compute_harmonics(grid.sector_count)
    design = harmonics[first] - harmonics[second]
    # Reweighting suppresses pairs that matched neighboring rings. The ridge term regularizes a short arc.
    weights = np.ones(len(shifts))
    for _ in range(5):
        amplitudes = np.linalg.solve(design.T * weights @ design + 0.5 * np.eye(4), design.T * weights @ shifts)
        weights = 1 / np.maximum(1, np.abs(shifts - design @ amplitudes) / 0.01)
    center_offset, ellipticity = np.hypot(amplitudes[::2], amplitudes[1::2])
    if center_offset > _MAX_CENTER_OFFSET or ellipticity > _MAX_ELLIPTICITY:
        raise PatternRejectedError(
            f"The ring radii vary by {max(center_offset, ellipticity):.2f} 1/Å with azimuth, so the geometry is "
            "wrong. Check the .poni file, and whether the frame must be flipped."
        )
