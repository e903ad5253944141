"""A Pawley fit of the rings of both phases in many azimuthal sectors, with optional censored (saturated) points.

Each ring is a pseudo-Voigt peak with a free height in each sector. Its position (with two azimuthal harmonics), width
and Lorentzian fraction are common to the sectors, as is a piecewise-linear background. A Gaussian prior ties the
positions to the lattice constants, and the shapes to each other. Gauss-Newton steps eliminate the heights sector by
sector, so the cost is linear in the number of points.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import uniform_filter1d

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.numerics.jit import compiled
from refl1d_ml.xrd.cake import Grid, compute_harmonics
from refl1d_ml.xrd.crystallography import Alloy, Lattice, list_rings
from refl1d_ml.xrd.indexing import Indexing
from refl1d_ml.xrd.peaks import INDEXED_BIN_COUNT
from refl1d_ml.xrd.wilson import ALPHA, BETA, IMPURITY, RingIntensities

_WINDOW_HALF_WIDTH = 0.11  # Å⁻¹.
_PEAK_CUTOFF = 0.16  # Å⁻¹. Tails beyond it are part of the background.
_KNOT_SPACING = 0.12  # Å⁻¹.
_INITIAL_SIGMA, _INITIAL_LORENTZIAN_FRACTION = 0.012, 0.25
_LORENTZIAN_SCALE = 1 / (2 * math.log(2))  # Gives the Lorentzian the FWHM of the Gaussian.
_INITIAL_VARIANCE = 0.05
_RADIAL_ERROR_RATIO = 0.75  # The model's error in position, in units of σ, over its relative error in height.
_BACKGROUND_ERROR = 0.1  # Relative. Polarization and absorption make the background vary with azimuth.
_HUBER_THRESHOLD = 4.0
# The parameters of a ring: position, its four harmonics, ln σ, Lorentzian fraction.
_POSITION_COUNT, _LOG_SIGMA, _LORENTZIAN, _RING_PARAMETER_COUNT = 5, 5, 6, 7
_LATTICE_STD = 3e-3


@dataclass(frozen=True)
class Points:
    """Arrays are (point,), sorted by sector and then by q. `values` are scaled to a maximum of about 1."""

    sectors: IntArray
    q: FloatArray
    values: FloatArray
    weights: FloatArray
    """Inversely proportional to the variance of the background."""
    is_censored: BoolArray
    """Whether the value is a lower bound."""

    def select(self, is_selected: BoolArray) -> Points:
        return Points(*(array[is_selected] for array in vars(self).values()))


class RingFit:
    """The state of a fit. Ring arrays list α, β and the impurity, and omit a phase that was not indexed."""

    def __init__(self, alloy: Alloy, indexing: Indexing, grid: Grid, sector_count: int) -> None:
        self._lattice = lattice = indexing.candidate
        columns = []
        for phase, crystal, a, c in (
            (ALPHA, alloy.alpha, lattice.alpha_a, lattice.alpha_c),
            (BETA, alloy.beta, lattice.beta_a, lattice.beta_a),
        ):
            if a and c:
                rings = list_rings(crystal, float(grid.edges[INDEXED_BIN_COUNT]))
                q, intensities = rings.compute_q(a, c), rings.compute_intensities(a, c, 0.0)
                columns.append([q, np.full(len(q), phase), rings.axial_fraction, rings.multiplicity, intensities])
        columns.append(list(np.broadcast_arrays(indexing.impurity.q, IMPURITY, 0.0, 1.0, 1.0)))
        self.q, phases, axial_fraction, self._multiplicity, self._powder_intensities = np.hstack(columns)
        self._is_phase = phases == np.c_[[ALPHA, BETA, IMPURITY]]
        is_alpha, is_beta, _ = self._is_phase
        self._lattice_jacobian = -self.q * [is_alpha * (1 - axial_fraction), axial_fraction, is_beta]
        self._q_start = self.q.min() - _PEAK_CUTOFF
        self._harmonics = np.column_stack([np.ones(sector_count), compute_harmonics(sector_count)])
        self._precision = self._build_precision()
        self._initial = np.zeros((len(self.q), _RING_PARAMETER_COUNT))
        self._initial[:, 0] = self.q
        self._initial[:, _LOG_SIGMA:] = math.log(_INITIAL_SIGMA), _INITIAL_LORENTZIAN_FRACTION
        self._rings = self._initial.copy()
        self._background = np.zeros(int((self.q.max() + _PEAK_CUTOFF - self._q_start) / _KNOT_SPACING) + 2)
        self._heights = np.zeros((sector_count, len(self.q)))
        self._unbounded_heights = self._heights  # May be negative, so that sums over overlapping rings have no bias.
        self._support = np.zeros_like(self._heights)  # The sum of each Gaussian over the weighted points.
        # The background's variance, the signal that doubles it, and the relative error of the peak model.
        self._noise = np.array([1.0, 1.0, 0.15])

    def find_ring_bins(self, q: FloatArray) -> BoolArray:
        """Which values of `q` are in the window of a ring."""
        return np.asarray((np.abs(q[:, None] - self.q) < _WINDOW_HALF_WIDTH).any(axis=1))

    def find_peak_points(self, points: Points) -> BoolArray:
        """The points that determine the heights, once the shapes and the background are known."""
        is_peak = np.zeros(len(points.q), bool)
        centers = self._harmonics @ self._rings[:, :_POSITION_COUNT].T
        for ring, sigma in enumerate(self.sigmas):
            is_peak |= np.abs(points.q - centers[:, ring].take(points.sectors)) < 4 * sigma
        return is_peak | points.is_censored

    def _initialize(self, points: Points) -> None:
        """Estimates the noise, the background and the heights."""
        squared_differences = np.sort(np.diff(points.values) ** 2 * points.weights[1:])
        # The lower 70% of the differences are between rings, and have 0.31 of the mean square of a normal variable.
        variance = squared_differences[: int(0.7 * len(squared_differences)) + 1].mean() / (2 * 0.31) + 1e-9
        level = float(np.quantile(points.values, 0.25))
        self._background[:] = level
        self._noise[:2] = variance, max(level, math.sqrt(variance), 1e-3)
        self.fit_heights(points, 0)

    def compute_expected_values(self, points: Points) -> FloatArray:
        """For a censored point, the mean of the model's distribution above the bound; for others, the value."""
        return self._linearize(points, self._noise, False)[2]

    def fit_heights(self, points: Points, iteration_count: int) -> None:
        # An unweighted first step does not depend on the initial heights.
        for noise in [np.array([_INITIAL_VARIANCE, np.inf, 0.0])] + [self._noise] * iteration_count:
            self._update_heights(self._linearize(points, noise, False)[1][..., -1])

    def fit(self, points: Points, max_iteration_count: int, tolerance: float) -> None:
        """Fits all parameters, until ln σ changes by less than `tolerance`, and the positions by as many σ."""
        self._initialize(points)
        size = self._rings.size
        for _ in range(max_iteration_count):
            normal, height_steps, _, misfit = self._linearize(points, self._noise, True)
            normal[np.diag_indices_from(normal)] += 1e-6
            hessian, gradient = normal[:-1, :-1], normal[:-1, -1]
            hessian[:size, :size] += self._precision
            gradient[:size] -= self._precision @ (self._rings - self._initial).ravel()
            step = np.linalg.solve(hessian, gradient)
            ring_steps = step[:size].reshape(self._rings.shape)
            position_steps = self._harmonics @ ring_steps[:, :_POSITION_COUNT].T
            changes = np.maximum(
                np.abs(ring_steps[:, _LOG_SIGMA:]).max(axis=1), np.abs(position_steps).max(axis=0) / (2 * self.sigmas)
            )
            scale = min(1.0, 0.4 / (changes.max() + 1e-12))
            shape_steps = np.append(ring_steps[:, _LOG_SIGMA:].T, step[size:])
            local_steps = np.hstack(
                [position_steps, np.broadcast_to(shape_steps, (len(position_steps), len(shape_steps)))]
            )
            self._update_heights(
                height_steps[..., -1] - scale * (height_steps[..., :-1] @ local_steps[..., None])[..., 0]
            )
            self._rings += scale * ring_steps
            self._rings[:, _LOG_SIGMA:] = self._rings[:, _LOG_SIGMA:].clip((math.log(1e-3), 0), (math.log(0.08), 1))
            self._background += scale * step[size:]
            self._noise[2] = np.clip(self._noise[2] * misfit**0.5, 0.02, 0.4)
            if np.average(changes, weights=self._heights.mean(axis=0) + 1e-9) < tolerance:
                break

    @property
    def sigmas(self) -> FloatArray:
        return np.exp(self._rings[:, _LOG_SIGMA])

    def get_lattice(self) -> Lattice:
        """The posterior mean of the lattice constants."""
        residuals = (self._precision @ (self._rings - self._initial).ravel())[::_RING_PARAMETER_COUNT]
        factors = np.exp(_LATTICE_STD**2 * self._lattice_jacobian @ residuals).tolist()
        constants = vars(self._lattice).values()
        return Lattice(*(constant and constant * factor for constant, factor in zip(constants, factors, strict=True)))

    def get_intensities(self) -> RingIntensities:
        is_measured = self._support > 0.25 * self._support.max(axis=0).clip(1e-9, 1)
        # The Lorentzian has 1.475 times the area of the Gaussian, of which about 10% is beyond the cutoff.
        area_factors = np.where(is_measured, self.sigmas * (1 + 0.33 * self._rings[:, _LORENTZIAN]), np.nan)
        return RingIntensities(
            self.q,
            self.sigmas,
            self._is_phase,
            self._multiplicity,
            self._powder_intensities,
            self._unbounded_heights * area_factors,
            4 * self._noise[0] / (self._support + 1e-12) * area_factors**2,
        )

    def _build_precision(self) -> FloatArray:
        """The inverse covariance of the ring parameters. Each block is common modes plus a term for each ring."""
        q, ones = self.q, np.ones(len(self.q))
        *phases, is_impurity = self._is_phase * 1.0
        position = _LATTICE_STD * self._lattice_jacobian, (1.5e-4 + 1e-3 * is_impurity) * q
        center_offset = [0.02 * ones, 2e-4 * q**2], 1e-4 * q  # The second mode is a tilt of the detector.
        strain = [3e-3 * q, 3e-3 * q * is_impurity, *(1e-3 * q * phase for phase in phases)], 1.5e-4 * q
        log_sigma = (
            [ones, 0.5 * np.log(q / q.min()), 0.5 * is_impurity, *(0.15 * phase for phase in phases)],
            0.04 * ones,
        )
        lorentzian = [0.3 * ones], 0.02 * ones
        blocks = position, center_offset, center_offset, strain, strain, log_sigma, lorentzian
        covariances = [np.transpose(modes) @ modes + np.diag(stds**2) for modes, stds in blocks]
        precision = np.zeros((len(q), len(blocks), len(q), len(blocks)))
        precision[:, range(len(blocks)), :, range(len(blocks))] = np.linalg.inv(covariances)
        return precision.reshape(len(q) * len(blocks), -1)

    def _update_heights(self, steps: FloatArray) -> None:
        self._unbounded_heights = self._heights + steps
        self._heights = np.maximum(self._unbounded_heights, 0.2 * self._heights)

    def _linearize(
        self, points: Points, noise: FloatArray, has_shape: bool
    ) -> tuple[FloatArray, FloatArray, FloatArray, float]:
        sector_count, ring_count = self._heights.shape
        size = self._rings.size + len(self._background) + 1
        normal, expected = np.zeros((size, size)), np.empty(len(points.q))
        height_steps = np.zeros((sector_count, ring_count, has_shape * (3 * ring_count + len(self._background)) + 1))
        # A weak prior around the mean of the nearby sectors bounds the heights that have only censored points.
        is_used = np.bincount(points.sectors, minlength=sector_count) > 0
        prior_heights = np.zeros_like(self._heights)
        prior_heights[is_used] = uniform_filter1d(self._heights[is_used], 15, axis=0, mode="wrap")
        misfit = _build_normal_equations(
            normal,
            height_steps,
            expected,
            np.searchsorted(points.sectors, np.arange(sector_count + 1)),
            (points.q - self._q_start) / _KNOT_SPACING,
            points.q,
            points.values,
            points.weights,
            points.is_censored,
            self._harmonics,
            self._rings,
            self._background,
            self._heights,
            prior_heights,
            self._support,
            noise,
        )
        return normal, height_steps, expected, misfit


@compiled
def _build_normal_equations(
    normal: FloatArray,
    height_steps: FloatArray,
    expected: FloatArray,
    offsets: IntArray,
    knot_positions: FloatArray,
    q: FloatArray,
    values: FloatArray,
    weights: FloatArray,
    is_censored: BoolArray,
    harmonics: FloatArray,
    rings: FloatArray,
    background: FloatArray,
    heights: FloatArray,
    prior_heights: FloatArray,
    support: FloatArray,
    noise: FloatArray,
) -> float:
    """Fills `normal` with [J r]ᵀ W [J r] of the common parameters, after elimination of the heights.

    A sector's local columns are the heights, positions, ln σ and Lorentzian fractions of the rings, the background
    knots and the residual. `height_steps` (sector, ring, column) gets the eliminated rows, without the columns of the
    heights. If it has only the residual's column, `normal` is not filled. Returns the reduced χ² on the peaks.
    """
    ring_count = len(rings)
    size = ring_count + height_steps.shape[2]
    has_shape = size > ring_count + 1
    local, pivot_row = np.empty((size, size)), np.empty(size)
    columns, row = np.empty(4 * ring_count + 3, np.uint32), np.empty(4 * ring_count + 3)
    centers, inverse_sigmas = np.empty(ring_count), np.exp(-rings[:, _LOG_SIGMA])
    tail_offsets = 1 / (1 + _LORENTZIAN_SCALE * (_PEAK_CUTOFF * inverse_sigmas) ** 2)
    # The derivative by a common parameter is that by a local column, times an azimuthal harmonic.
    local_columns, terms = np.empty(len(normal), np.uint32), np.zeros(len(normal), np.uint32)
    factors = np.empty(len(normal))
    for parameter in range(len(normal)):
        ring, term = divmod(parameter, _RING_PARAMETER_COUNT)
        if ring < ring_count:
            local_columns[parameter] = ring + ring_count * (1 if term < _POSITION_COUNT else term - _LOG_SIGMA + 2)
            terms[parameter] = term if term < _POSITION_COUNT else 0
        else:
            local_columns[parameter] = parameter - (_RING_PARAMETER_COUNT - 4) * ring_count
    squared_sum, weight_sum = 1.0, 1.0
    for sector in range(len(heights)):
        if offsets[sector] == offsets[sector + 1]:
            continue
        local.fill(0.0)
        support[sector].fill(0.0)
        for ring in range(ring_count):
            centers[ring] = 0.0
            for term in range(_POSITION_COUNT):
                centers[ring] += rings[ring, term] * harmonics[sector, term]
        for point in range(offsets[sector], offsets[sector + 1]):
            count, signal, slope = 0, 0.0, 0.0
            for ring in range(ring_count):
                if abs(q[point] - centers[ring]) < _PEAK_CUTOFF:
                    u = (q[point] - centers[ring]) * inverse_sigmas[ring]
                    gaussian = math.exp(-0.5 * u * u) if abs(u) < 5 else 0.0
                    lorentzian = 1 / (1 + _LORENTZIAN_SCALE * u * u)
                    eta, height = rings[ring, _LORENTZIAN], heights[sector, ring]
                    difference = lorentzian - tail_offsets[ring] - gaussian
                    derivative = height * u * ((1 - eta) * gaussian + 2 * _LORENTZIAN_SCALE * eta * lorentzian**2)
                    columns[count], row[count] = ring, gaussian + eta * difference
                    signal += height * row[count]
                    support[sector, ring] += weights[point] * gaussian
                    slope += derivative
                    count += 1
                    if has_shape:
                        columns[count], row[count] = ring_count + ring, derivative * inverse_sigmas[ring]
                        columns[count + 1], row[count + 1] = 2 * ring_count + ring, derivative * u
                        columns[count + 2], row[count + 2] = 3 * ring_count + ring, height * difference
                        count += 3
            knot = int(knot_positions[point])
            fraction = knot_positions[point] - knot
            model = signal + (1 - fraction) * background[knot] + fraction * background[knot + 1]
            if has_shape:
                columns[count], row[count] = 4 * ring_count + knot, 1 - fraction
                columns[count + 1], row[count + 1] = 4 * ring_count + knot + 1, fraction
                count += 2
            # Spots vary in height within a sector, and in radius with the depth of their grain.
            model_variance = noise[2] ** 2 * (signal**2 + (_RADIAL_ERROR_RATIO * slope) ** 2)
            variance = noise[0] * (1 + max(signal, 0.0) / noise[1]) / weights[point] + model_variance
            variance += (_BACKGROUND_ERROR * (model - signal)) ** 2
            std = math.sqrt(variance)
            residual = values[point] - model
            if is_censored[point]:  # Newton's method on the Tobit likelihood ln Φ(z).
                z = min(max(-residual / std, -_HUBER_THRESHOLD), 6.0)
                mills_ratio = math.sqrt(2 / math.pi) * math.exp(-0.5 * z * z) / math.erfc(-z / math.sqrt(2))
                expected[point] = max(model + std * mills_ratio, values[point])
                residual, squared = std / (mills_ratio + z), 1 - z * mills_ratio
                weight = mills_ratio * (mills_ratio + z) / variance
                information = weight * variance
            else:
                expected[point], squared, information = values[point], residual**2 / variance, 1.0
                weight = _HUBER_THRESHOLD / (std * max(abs(residual), _HUBER_THRESHOLD * std))
            information *= (model_variance / variance) ** 2
            squared_sum += information * min(squared, _HUBER_THRESHOLD**2)
            weight_sum += information
            columns[count], row[count] = size - 1, residual
            for i in range(count + 1):
                target, factor = local[columns[i]], weight * row[i]
                for j in range(i + 1):
                    target[columns[j]] += factor * row[j]
        for i in range(size):  # Each pair was added to one triangle or the other.
            for j in range(i):
                local[i, j] = local[j, i] = local[i, j] + local[j, i]
        for ring in range(ring_count):
            precision = 1 / (prior_heights[sector, ring] + 0.5) ** 2
            local[ring, ring] += precision
            local[ring, size - 1] += precision * (prior_heights[sector, ring] - heights[sector, ring])
        for ring in range(ring_count):  # Gauss-Jordan elimination.
            pivot = local[ring, ring]
            for j in range(size):
                pivot_row[j] = local[ring, j] / pivot
            for i in range(size - 1):
                factor = local[i, ring]
                if factor != 0:
                    for j in range(size):
                        local[i, j] -= factor * pivot_row[j]
            for j in range(size):
                local[ring, j] = pivot_row[j]
        for ring in range(ring_count):
            for j in range(ring_count, size):
                height_steps[sector, ring, j - ring_count] = local[ring, j]
        if has_shape:
            for i in range(len(normal)):
                factors[i] = harmonics[sector, terms[i]]
                for j in range(i + 1):
                    normal[i, j] += local[local_columns[j], local_columns[i]] * factors[i] * factors[j]
    for i in range(len(normal) * has_shape):
        for j in range(i):
            normal[j, i] = normal[i, j]
    return squared_sum / weight_sum
