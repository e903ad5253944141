"""Instrument errors that mimic a spin asymmetry: a scale, a background and spin leakage in each cross-section.

The measured curve is linear in all three, and their priors are normal. They are therefore eliminated at each point by
variable projection, and add no dimension to the optimizer or the sampler. Marginalization adds a determinant,
which is nearly constant over a posterior: see `compute_log_occam_factors`. The terms of an `ErrorBasis` are eliminated
after them.
"""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, NamedTuple, cast

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.errors import InputError
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import UNIFORM_PRECISION
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.numerics.jit import compiled, inlined
from refl1d_ml.optimize.residual_statistics import NoiseEstimate
from refl1d_ml.proximity.shared_errors import ErrorBasis

SCALE_STD = 0.05
# Of the fraction of a beam that has the opposite spin. Efficiencies of 95% give 0.025 with the flipper off and 0.07
# with it on; an overcorrection gives a negative fraction.
UNKNOWN_LEAKAGE_MEAN, UNKNOWN_LEAKAGE_STD = 0.025, 0.035
KNOWN_LEAKAGE_STD = 0.001
BACKGROUND_QUANTILE = 0.05  # of a curve's R: the standard deviation of its additional background
_INCIDENT_SPIN, _REFLECTED_SPIN = 2, 1  # bits of a cross-section's index into mm, mp, pm, pp
_COST_BATCH_SIZE = 64
# Columns of the table of terms. A term adds c × (OWN × theory + SOURCE × source theory + CONSTANT), c ~ N(MEAN, 1).
_OWN, _SOURCE, _CONSTANT, _MEAN = range(4)


@dataclass(frozen=True)
class Efficiencies:
    """The efficiencies that the data have not been corrected for. None is unknown; corrected data have 1."""

    polarizer_efficiency: float | None = None  # the polarization (n₊ − n₋) / (n₊ + n₋) with the flipper off
    flipper_efficiency: float | None = None  # the fraction of spins that it reverses; it is on for spin down

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if (value := getattr(self, name)) is not None and not (isinstance(value, Real) and 0.5 < float(value) <= 1):
                raise InputError(f"{name} must be a fraction above 0.5 and at most 1; got {value!r}.")

    @property
    def is_complete(self) -> bool:
        return None not in (self.polarizer_efficiency, self.flipper_efficiency)

    def assume_ideal(self) -> Efficiencies:
        """With 1 for each unknown efficiency."""
        return Efficiencies(self.polarizer_efficiency or 1.0, self.flipper_efficiency or 1.0)

    def get_leakage_prior(self, is_spin_up: bool) -> tuple[float, float]:
        """The mean and standard deviation of the fraction of the beam that has the opposite spin."""
        polarizer, flipper = self.polarizer_efficiency, 1.0 if is_spin_up else self.flipper_efficiency
        leakage = (1 - (polarizer or 1.0) * (2 * (flipper or 1.0) - 1)) / 2
        if polarizer and flipper:
            return leakage, KNOWN_LEAKAGE_STD
        return leakage + UNKNOWN_LEAKAGE_MEAN, UNKNOWN_LEAKAGE_STD


class _Elimination(NamedTuple):
    """The shared terms for one transform. The axis `residual` has the data and then the cross-sections' terms."""

    rows: FloatArray  # (term, residual): the derivatives of the residuals
    gain: FloatArray  # (residual, term): from the residuals to the best coefficients
    log_determinant: float


class InstrumentEvaluator:
    """An `Evaluator` whose residuals are those of `inner` after the best instrument terms.

    `compute_jacobian` appends the terms' prior residuals to the datum axis, so that costs include them.
    """

    def __init__(self, inner: Evaluator, efficiencies: Efficiencies, basis: ErrorBasis) -> None:
        self._inner, self._basis = inner, basis
        self._eliminations: dict[ResidualTransform | None, _Elimination] = {}
        self._data_count = len(inner.data)
        zeros = np.zeros(self._data_count)
        self._identity = ResidualTransform(zeros, zeros + 1, zeros, zeros)
        # For sources on another Q grid: (2, datum) indices and weights of their linear interpolation.
        self._resampled_indices, self._resampled_weights = np.empty((2, 0), int), np.empty((2, 0))
        terms: list[tuple[float, float, float, float]] = []
        source_starts: list[int] = []
        channels = []
        for dataset in inner.datasets:
            start, first_term = dataset.data_slice.start, len(terms)
            background_std = np.quantile(np.hypot(dataset.r, dataset.dr), BACKGROUND_QUANTILE)
            terms += [(SCALE_STD, 0, 0, 0), (0, 0, background_std, 0)]
            source_starts += [start, start]
            for source, is_spin_up in _find_leakage_sources(dataset, inner.datasets):
                mean, std = efficiencies.get_leakage_prior(is_spin_up)
                terms.append((-std, std * dataset.probe.intensity.value / source.probe.intensity.value, 0, mean / std))
                source_starts.append(self._align_source(dataset, source))
            channels.append((start, dataset.data_slice.stop, first_term, len(terms)))
        self._tables = np.array(channels), np.array(terms), np.array(source_starts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _align_source(self, dataset: Dataset, source: Dataset) -> int:
        """The index along the extended datum axis at which `source` starts on the Q grid of `dataset`."""
        if len(source.q) == len(dataset.q) and np.allclose(source.q, dataset.q, rtol=1e-4):
            return source.data_slice.start
        start = self._data_count + self._resampled_indices.shape[1]
        positions = np.interp(dataset.q, source.q, np.arange(source.data_slice.start, source.data_slice.stop))
        # Outside the source's Q range the leakage cannot be computed, so the term is zero.
        is_covered = (source.q[0] <= dataset.q) & (dataset.q <= source.q[-1])
        positions = np.where(is_covered, positions, np.arange(dataset.data_slice.start, dataset.data_slice.stop))
        indices = np.array([np.floor(positions), np.ceil(positions)], int)
        self._resampled_indices = np.hstack([self._resampled_indices, indices])
        self._resampled_weights = np.hstack([self._resampled_weights, [1 - positions % 1, positions % 1]])
        return start

    def _get_elimination(self, transform: ResidualTransform | None) -> _Elimination:
        if transform not in self._eliminations:
            theory = np.vstack([self._basis.reflectivity, *self._basis.changes.values()])
            rows = self._project_channel_terms(theory[None], transform)[0, 1:]
            precision = rows @ rows.T + np.eye(len(rows))
            gain = -np.linalg.solve(precision, rows).T
            self._eliminations[transform] = _Elimination(rows, gain, float(np.linalg.slogdet(precision)[1]))
        return self._eliminations[transform]

    def _project(self, theory: FloatArray, transform: ResidualTransform | None) -> FloatArray:
        """From reflectivity rows (batch, row, datum) to residual rows (batch, row, datum + term)."""
        elimination = self._get_elimination(transform)
        rows = self._project_channel_terms(theory, transform).reshape(-1, len(elimination.gain))
        coefficients = rows @ elimination.gain
        rows += coefficients @ elimination.rows
        return np.hstack([rows, coefficients]).reshape(*theory.shape[:2], sum(elimination.gain.shape))

    def _project_channel_terms(
        self, theory: FloatArray, transform: ResidualTransform | None, log_determinants: FloatArray | None = None
    ) -> FloatArray:
        log_determinants = np.zeros(len(theory)) if log_determinants is None else log_determinants
        transform = transform or self._inner.residual_transform
        if self._resampled_indices.size:
            resampled = (theory[:, :, self._resampled_indices] * self._resampled_weights).sum(axis=2)
            theory = np.concatenate([theory, resampled], axis=2)
        rows = np.empty((*theory.shape[:2], self._data_count + len(self._tables[1])))
        _project_terms(
            np.ascontiguousarray(theory, float), transform.stack_arrays(), *self._tables, rows, log_determinants
        )
        return rows

    def compute_log_occam_factors(self, points: FloatArray, transform: ResidualTransform) -> FloatArray:
        """(batch,): the log of the likelihood integrated over the terms, less that at their best values."""
        log_determinants = np.zeros(len(points))
        self._project_channel_terms(self._inner.compute_reflectivity(points)[:, None], transform, log_determinants)
        return -(log_determinants + self._get_elimination(transform).log_determinant) / 2

    def approximate_min_chisq(self, point: FloatArray, transform: ResidualTransform) -> float:
        """The total χ² after one Gauss-Newton step from `point`, with normal priors as wide as the ranges."""
        rows = self.compute_jacobian(point[None], transform)[0]
        gradient, precision = rows[1:] @ rows[0], rows[1:] @ rows[1:].T + UNIFORM_PRECISION * np.eye(len(point))
        return float(rows[0] @ rows[0] - gradient @ np.linalg.solve(precision, gradient))

    def estimate_noise(self, point: FloatArray, transform: ResidualTransform) -> NoiseEstimate:
        """At a best fit, less the degrees of freedom that the shared terms take."""
        left, singular_values, _ = np.linalg.svd(self._get_elimination(transform).rows.T, full_matrices=False)
        eliminated = (left * singular_values / np.hypot(singular_values, 1))[: self._data_count]
        return NoiseEstimate.from_fit(cast(Evaluator, self), point, transform, eliminated)

    def compute_jacobian(self, points: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        return self._project(self._inner.compute_jacobian(points, self._identity), transform)

    def compute_residuals(self, point: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        return self._project(self._inner.compute_reflectivity(point[None])[:, None], transform)[
            0, 0, : self._data_count
        ]

    def compute_reflectivity(self, points: FloatArray, thread_count: int | None = None) -> FloatArray:
        """Includes the instrument terms that fit the data best."""
        theory = self._inner.compute_reflectivity(points, thread_count)[:, None].astype(float)
        residuals = self._project(theory, None)[:, 0, : self._data_count]
        uncorrected = self._inner.residual_transform.apply(np.concatenate([theory, np.ones_like(theory)], axis=1))
        return theory[:, 0] + (residuals - uncorrected[:, 0]) / uncorrected[:, 1]

    def compute_cost(
        self, points: FloatArray, transform: ResidualTransform | None = None, constrained: bool = True
    ) -> FloatArray:
        theory = self._inner.compute_reflectivity(points)[:, None]
        costs = self._inner.prior.compute_cost(points, constrained)
        for start in range(0, len(points), _COST_BATCH_SIZE):
            residuals = self._project(theory[start : start + _COST_BATCH_SIZE], transform)[:, 0]
            costs[start : start + _COST_BATCH_SIZE] += np.vecdot(residuals, residuals) / 2
        return np.where(np.isfinite(costs), costs, np.inf)

    def compute_normal_equations(
        self, points: FloatArray, transform: ResidualTransform
    ) -> tuple[FloatArray, FloatArray]:
        rows = self.compute_jacobian(points, transform)
        prior_rows, slacks = self._inner.prior.evaluate(points, rows.shape[1])
        normals = rows @ rows.transpose(0, 2, 1)
        if prior_rows.size:
            normals += prior_rows.transpose(0, 2, 1) @ prior_rows
        return normals, slacks


def _find_leakage_sources(dataset: Dataset, datasets: list[Dataset]) -> list[tuple[Dataset, bool]]:
    """The cross-sections that one wrong spin mixes into `dataset`, each with whether that spin should be up."""
    if (index := dataset.cross_section) is None:
        return []
    measured = {other.cross_section: other for other in datasets if other.model_index == dataset.model_index}
    if measured.keys() == {0, 3}:  # without spin analysis, R++ and R−− stand for the two incident spins
        return [(measured[3 - index], index == 3)]
    bits = _INCIDENT_SPIN, _REFLECTED_SPIN
    return [(measured[index ^ bit], bool(index & bit)) for bit in bits if index ^ bit in measured]


@inlined
def _dot(first: FloatArray, second: FloatArray) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@inlined
def _invert_in_place(matrix: FloatArray, size: int) -> float:
    """Gauss-Jordan elimination of a positive definite matrix, without pivoting. Returns the log determinant."""
    log_determinant = 0.0
    for k in range(size):
        log_determinant += math.log(matrix[k, k])
        pivot, matrix[k, k] = 1 / matrix[k, k], 1.0
        for j in range(size):
            matrix[k, j] *= pivot
        for i in range(size):
            if i != k:
                factor, matrix[i, k] = matrix[i, k], 0.0
                for j in range(size):
                    matrix[i, j] -= factor * matrix[k, j]
    return log_determinant


@compiled
def _project_terms(
    theory: FloatArray,
    transform: FloatArray,
    channels: IntArray,
    terms: FloatArray,
    source_starts: IntArray,
    out: FloatArray,
    log_determinants: FloatArray,
) -> None:
    """Fill `out` with the residuals at the best coefficients, and with their Gauss-Newton derivatives.

    `channels` (data set, 4) has the start and stop of each one's data and terms.
    """
    data_count = transform.shape[1]
    slopes, basis = np.empty(data_count), np.empty((len(terms), data_count))
    inverse, gradient, coefficients = np.empty((len(terms), len(terms))), np.empty(len(terms)), np.empty(len(terms))
    for batch_index in range(len(theory)):
        for start, stop, first_term, stop_term in channels:
            count, term_count = stop - start, stop_term - first_term
            offset, linear_weight = transform[0, start:stop], transform[1, start:stop]
            log_weight, log_gain = transform[2, start:stop], transform[3, start:stop]
            for row in range(theory.shape[1]):
                values, residuals = theory[batch_index, row, start:stop], out[batch_index, row, start:stop]
                if row == 0:
                    for i in range(count):
                        residuals[i], slopes[i] = offset[i] + linear_weight[i] * values[i], linear_weight[i]
                    for i in range(count if _dot(log_weight, log_weight) else 0):
                        residuals[i] += log_weight[i] * math.asinh(log_gain[i] * values[i])
                        slopes[i] += log_weight[i] * log_gain[i] / math.sqrt(1 + (log_gain[i] * values[i]) ** 2)
                else:
                    for i in range(count):
                        residuals[i] = slopes[i] * values[i]
                for k in range(term_count):
                    term, column = terms[first_term + k], basis[k, :count]
                    source = theory[batch_index, row, source_starts[first_term + k] :]
                    own_factor, source_factor, constant = term[_OWN], term[_SOURCE], term[_CONSTANT]
                    if row == 0:
                        for i in range(count):
                            column[i] = slopes[i] * (own_factor * values[i] + source_factor * source[i] + constant)
                        for j in range(k + 1):
                            inverse[j, k] = inverse[k, j] = _dot(column, basis[j, :count]) + (j == k)
                    elif own_factor:
                        own_factor, source_factor = coefficients[k] * own_factor, coefficients[k] * source_factor
                        for i in range(count):
                            residuals[i] += slopes[i] * (own_factor * values[i] + source_factor * source[i])
                if row == 0:
                    log_determinants[batch_index] += _invert_in_place(inverse, term_count)
                for k in range(term_count):
                    gradient[k] = _dot(basis[k, :count], residuals) - (row == 0) * terms[first_term + k, _MEAN]
                for k in range(term_count):
                    step, column = -_dot(inverse[k, :term_count], gradient), basis[k, :count]
                    for i in range(count):
                        residuals[i] += step * column[i]
                    if row == 0:
                        coefficients[k] = step
                        step -= terms[first_term + k, _MEAN]
                    out[batch_index, row, data_count + first_term + k] = step
