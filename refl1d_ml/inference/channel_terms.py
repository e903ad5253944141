"""The scale, the background and the spin leakage of each cross-section.

The measured curve is linear in all three. They can be too large to linearize at one curve, so they are eliminated at
each point by variable projection.
"""

import math
from dataclasses import dataclass, fields
from numbers import Real

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.errors import InputError
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.numerics.jit import compiled, inlined

SCALE_STD = 0.05
# Of the fraction of a beam that has the opposite spin. Efficiencies of 95% give 0.025 with the flipper off and 0.07
# with it on; an overcorrection gives a negative fraction.
UNKNOWN_LEAKAGE_MEAN, UNKNOWN_LEAKAGE_STD = 0.025, 0.035
KNOWN_LEAKAGE_STD = 0.001
BACKGROUND_QUANTILE = 0.05  # of a curve's R: the standard deviation of its additional background
_INCIDENT_SPIN, _REFLECTED_SPIN = 2, 1  # bits of a cross-section's index into mm, mp, pm, pp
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


class ChannelTerms:
    def __init__(self, datasets: list[Dataset], efficiencies: Efficiencies) -> None:
        self._data_count = datasets[-1].data_slice.stop
        # For sources on another Q grid: (2, datum) indices and weights of their linear interpolation.
        self._resampled_indices, self._resampled_weights = np.empty((2, 0), int), np.empty((2, 0))
        terms: list[tuple[float, float, float, float]] = []
        source_starts: list[int] = []
        channels = []
        for dataset in datasets:
            start, first_term = dataset.data_slice.start, len(terms)
            background_std = np.quantile(np.hypot(dataset.r, dataset.dr), BACKGROUND_QUANTILE)
            terms += [(SCALE_STD, 0, 0, 0), (0, 0, background_std, 0)]
            source_starts += [start, start]
            for source, is_spin_up in _find_leakage_sources(dataset, datasets):
                mean, std = efficiencies.get_leakage_prior(is_spin_up)
                terms.append((-std, std * dataset.probe.intensity.value / source.probe.intensity.value, 0, mean / std))
                source_starts.append(self._align_source(dataset, source))
            channels.append((start, dataset.data_slice.stop, first_term, len(terms)))
        self._tables = np.array(channels), np.array(terms), np.array(source_starts)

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

    def project(self, theory: FloatArray, transform: ResidualTransform) -> tuple[FloatArray, FloatArray]:
        """From reflectivity rows (batch, row, datum) to residual rows (batch, row, datum + term), and the log
        determinants (batch,) of the coefficients' precision.
        """
        log_determinants = np.zeros(len(theory))
        if self._resampled_indices.size:
            resampled = (theory[:, :, self._resampled_indices] * self._resampled_weights).sum(axis=2)
            theory = np.concatenate([theory, resampled], axis=2)
        rows = np.empty((*theory.shape[:2], self._data_count + len(self._tables[1])))
        _project_terms(
            np.ascontiguousarray(theory, float), transform.stack_arrays(), *self._tables, rows, log_determinants
        )
        return rows, log_determinants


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
