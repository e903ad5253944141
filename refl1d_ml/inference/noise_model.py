"""The covariance of the residuals: the error bars, and the discrepancy that remains between any model and a real curve.

With white noise alone, further layers absorb every smooth error of the instrument or of the slab approximation. So the
residuals in ln R are a sum of *components*, each with an unknown amplitude under a log-normal prior. The amplitudes
maximize the likelihood that is marginalized over the linearized parameters, and Laplace's approximation integrates
over them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.ndimage import gaussian_filter1d

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import Q_SHIFT_UNIT, UNIFORM_PRECISION
from refl1d_ml.forward.residual_transform import Correlation, ResidualTransform

WHITE_PROBABILITY = 0.1  # a priori, that the error bars account for all residuals up to a common factor
BAND_COUNT = 4  # ranges of Q with their own amplitudes, so that a Bragg peak or a critical edge discounts only its own
# Each amplitude's median, the standard deviation of its logarithm, and its maximum. Only the uncorrelated components
# have none: a smooth error of any size would make every model fit.
MEASURED_ERROR_SCALE, ASSUMED_ERROR_SCALE = (1.0, 0.3, np.inf), (0.3, 1.0, np.inf)  # the factor on dR
_DISCREPANCY_PRIORS = (
    *[(0.01, 1.2, np.inf)] * BAND_COUNT,  # of R, uncorrelated
    *[(0.025, 0.8, 0.12)] * BAND_COUNT,  # of R, correlated over a few points: attenuators, overlaps and fine structure
    (0.015, 0.8, 0.12),  # of R, the same on a finer scale, which only dense data show
    (0.05, 0.5, 0.12),  # of R, smooth: normalization, footprint and detector efficiency
    (
        0.15,
        0.6,
        0.4,
    ),  # of the fringes' amplitude: a thickness that varies across the sample, and the resolution's shape
    (0.1, 0.6, 0.3),  # of R at total reflection, falling as R²: dead time, the direct beam and absorption
    (0.003, 0.6, 0.01),  # of Q: angles and wavelengths
)
# Of R, where dR is assumed. A smooth curve would otherwise call for layers to follow its last percent.
_ERROR_FLOOR = 0.06
_FINE = 1 + BAND_COUNT  # the index of the first correlated component
_MAX_MINIMUM_DEPTH = 8.0
_SMOOTH_SPACING = 0.5  # in ln Q
_FINE_BASIS_SIZE, _FINEST_BASIS_SIZE = 24, 80
_LINEAR_SIGMAS = 2.0  # the residual is logarithmic in R above this many error bars, and linear below
_MIN_VARIANCE = 0.05  # of a direction that is whitened, relative to the uncorrelated noise
_MEDIAN_SQUARE = 0.455  # of a standard normal variable
_SMOOTHING_WIDTH = 3.0  # points
_MIN_Q = 0.004  # 1/Å
_MAX_ITERATIONS = 25
_TOLERANCE = 0.02  # in the log likelihood


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The probability density of the data is exp(−log_normalization − Σ residual² / 2), with those of `transform`."""

    transform: ResidualTransform
    log_normalization: float  # includes the integral over the amplitudes
    log_amplitudes: FloatArray  # (component,) with a discrepancy, even if white noise is more probable
    is_white: bool
    has_q_error: bool
    error_scale: float  # the factor on dR
    discrepancy: float  # the typical deviation of ln R beyond the scaled error bars, where R is well above them

    @classmethod
    def from_fit(
        cls,
        evaluator: Evaluator,
        point: FloatArray,
        bounds: FloatArray,
        previous: Self | None = None,
        has_q_error: bool = True,
    ) -> Self:
        """`point` is near a minimum within `bounds` (2, coordinate). The iteration starts from `previous`.

        The error of Q needs a derivative that refl1d's evaluator lacks, so its rivals must omit that component too.
        """
        has_q_error = previous.has_q_error if previous else has_q_error
        dr, gain = (
            1 / np.maximum(np.abs(evaluator.weight), 1e-30),
            np.hstack([_compute_gain(item) for item in evaluator.datasets]),
        )
        data = np.arcsinh(gain * evaluator.data)
        errors = dr * gain / np.cosh(data)
        unweighted = ResidualTransform(data, 0 * dr, 0 * dr - 1, gain)
        rows = np.nan_to_num(evaluator.compute_jacobian(point[None], unweighted)[0], posinf=0, neginf=0)
        is_free = (bounds[0] < point) & (point < bounds[1])
        columns = np.column_stack([rows[0], rows[1:][is_free].T / np.sqrt(UNIFORM_PRECISION)])
        slopes = rows[1 + evaluator.space.q_shift_index] / Q_SHIFT_UNIT * has_q_error
        q_range = np.maximum(np.percentile(np.hstack([item.q for item in evaluator.datasets]), [0, 100]), _MIN_Q)
        curves = [
            _build_curve(
                item, np.array([gain, data, errors, slopes])[:, item.data_slice], columns[item.data_slice], q_range
            )
            for item in evaluator.datasets
        ]
        is_assumed = all(map(has_relative_errors, evaluator.datasets))
        priors = np.array([ASSUMED_ERROR_SCALE if is_assumed else MEASURED_ERROR_SCALE, *_DISCREPANCY_PRIORS])
        full = _fit_amplitudes(curves, priors, np.log(priors[:, 0]) if previous is None else previous.log_amplitudes)
        white_curves = [
            _Curve(item.columns, item.variances[:, :1], 0.0, item.basis[:, :0], item.groups[:0]) for item in curves
        ]
        white = _fit_amplitudes(white_curves, priors[:1], full.log_amplitudes[:1])
        is_white = white.log_evidence + np.log(WHITE_PROBABILITY) > full.log_evidence + np.log1p(-WHITE_PROBABILITY)
        is_white &= not is_assumed
        best, probability = (white, WHITE_PROBABILITY) if is_white else (full, 1 - WHITE_PROBABILITY)

        amplitudes, weights, correlations, log_determinant = np.exp(best.log_amplitudes), [], [], 0.0
        for dataset, curve in zip(evaluator.datasets, white_curves if is_white else curves, strict=True):
            weight, basis = curve.scale_basis(amplitudes)
            variances, directions = np.linalg.eigh(basis.T @ basis)
            directions, variances = directions[:, variances > _MIN_VARIANCE], variances[variances > _MIN_VARIANCE]
            # Subtracting these projections shrinks each direction by 1 / √(1 + variance).
            vectors = basis @ directions * np.sqrt((1 - (1 + variances) ** -0.5) / variances)
            correlations.append(Correlation(dataset.data_slice, vectors.T))
            weights.append(weight)
            log_determinant += np.log1p(variances).sum()
        weight = np.concatenate(weights)
        log_densities = np.log(weight * gain / np.cosh(data) / np.sqrt(2 * np.pi))
        is_signal = data >= min(2.0, data.max())
        excess = np.median((rows[0] ** 2 / _MEDIAN_SQUARE - (amplitudes[0] * errors) ** 2)[is_signal])
        return cls(
            ResidualTransform(weight * data, 0 * dr, -weight, gain, tuple(correlations)),
            float(log_determinant / 2 - log_densities.sum() - best.log_occam_factor - np.log(probability)),
            full.log_amplitudes,
            bool(is_white),
            has_q_error,
            float(amplitudes[0]),
            0.0 if is_white else float(np.sqrt(max(excess, 0))),
        )


def has_relative_errors(dataset: Any) -> bool:
    """Whether dR is a constant fraction of R, which means that it was assumed. `dataset` has `r` and `dr`."""
    return bool(np.allclose(dataset.dr * dataset.r[0], dataset.r * dataset.dr[0], rtol=1e-9, atol=0))


def _compute_gain(dataset: Dataset) -> FloatArray:
    """(datum,). It is smooth, or the residuals of a model that is far too low would lose the data's noise."""
    sigmas = _LINEAR_SIGMAS * (0.01 if has_relative_errors(dataset) else 1)
    return np.exp(-gaussian_filter1d(np.log(np.abs(dataset.dr)), _SMOOTHING_WIDTH)) / sigmas


class _Curve(NamedTuple):
    """One data set's components at amplitudes of 1, in units of asinh(gain × R)."""

    columns: FloatArray  # (datum, 1 + parameter): the residuals, and their derivatives times the prior's σ
    variances: FloatArray  # (datum, component) of the uncorrelated components, which come first
    floor: FloatArray | float  # (datum,): a further variance
    basis: FloatArray  # (datum, function) of the correlated ones, with standard normal coefficients
    groups: IntArray  # (function,): its component

    def scale_basis(self, amplitudes: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The inverse σ (datum,) of the uncorrelated components, and the basis in units of that σ."""
        weight = (self.variances @ amplitudes[: self.variances.shape[1]] ** 2 + self.floor) ** -0.5
        return weight, weight[:, None] * self.basis * amplitudes[self.groups]


def _build_bumps(x: FloatArray, count: int) -> FloatArray:
    """(datum, count): overlapping Gaussians across `x`, whose squares add up to 1 at each datum."""
    bumps = np.exp(-(((count - 1) * (x[:, None] - x.min()) / (np.ptp(x) or 1) - np.arange(count)) ** 2) / 1.5)
    return bumps / np.linalg.norm(bumps, axis=1, keepdims=True)


def _build_curve(dataset: Dataset, table: FloatArray, columns: FloatArray, q_range: FloatArray) -> _Curve:
    """`table` is (4, datum): the gain, and in units of the residuals the data, their errors and the model's slope."""
    gain, data, errors, slope = table
    q, theory = np.maximum(dataset.q, _MIN_Q), data - columns[:, 0]
    # To a relative change of R. A basis that followed the data's noise would reward a model for being too low.
    response, envelope = np.tanh(theory), np.tanh(np.maximum(gaussian_filter1d(data, _SMOOTHING_WIDTH), theory))
    smooth = _build_bumps(np.log(q), 2 + int(np.ptp(np.log(q)) / _SMOOTH_SPACING))
    fine = _build_bumps(np.sqrt(q), min(_FINE_BASIS_SIZE, 2 + len(q) // 3))
    bands = np.interp(np.sqrt(q), np.sqrt(q_range), [0, BAND_COUNT - 1e-6]).astype(int)
    log_r = np.log(np.hypot(np.sinh(theory) / gain, 1 / gain.max()))  # of the model, so that it has none of the noise
    # The mean over the fringes relative to R. Any incoherent average moves R towards that mean, most in the minima.
    mean_ratios = np.exp(np.minimum(smooth @ np.linalg.lstsq(smooth, log_r)[0] - log_r, np.log(_MAX_MINIMUM_DEPTH)))
    fringes, plateau = response * (mean_ratios - 1), response * np.exp(log_r - log_r.max())
    emphasis = np.hypot(1, np.maximum(fringes, 0))  # of the minima
    finest_count = min(_FINEST_BASIS_SIZE, len(q) // 4)
    finest = _build_bumps(q, finest_count) if finest_count > 1.5 * _FINE_BASIS_SIZE else fine[:, :0]
    blocks = [
        (response, fine),
        (response * emphasis, finest),
        (response, smooth),
        (fringes, smooth),
        (plateau, smooth),
        (q * slope, smooth),
    ]
    return _Curve(
        columns,
        np.column_stack([errors, (envelope * emphasis)[:, None] * np.eye(BAND_COUNT)[bands]]) ** 2,
        (_ERROR_FLOOR * has_relative_errors(dataset) * envelope) ** 2,
        np.hstack([factor[:, None] * bumps for factor, bumps in blocks]),
        np.hstack(
            [
                _FINE + bands[fine.argmax(axis=0)],
                np.repeat(_FINE + BAND_COUNT + np.arange(len(blocks) - 1), [item.shape[1] for _, item in blocks[1:]]),
            ]
        ),
    )


class _Amplitudes(NamedTuple):
    log_amplitudes: FloatArray  # (component,)
    log_occam_factor: float  # the integral over the amplitudes, relative to the likelihood at these
    log_evidence: float  # of the linearized model, up to a constant


def _fit_amplitudes(curves: Sequence[_Curve], priors: FloatArray, start: FloatArray) -> _Amplitudes:
    """`priors` is (component, 3), and `start` (component,) has the logarithms of the amplitudes."""
    values, means, widths, maxima = start, np.log(priors[:, 0]), priors[:, 1], np.log(priors[:, 2])
    for iteration in range(_MAX_ITERATIONS):
        log_likelihood, (observed, expected, information) = _evaluate_amplitudes(curves, np.exp(values))
        gradient = observed - expected - (values - means) / widths**2
        # This curvature exceeds the true one, so components that compete for the same residuals do not oscillate.
        step = np.minimum(gradient / (observed + expected + widths**-2), maxima - values)
        if step @ gradient < _TOLERANCE or iteration == _MAX_ITERATIONS - 1:
            break
        values = values + step
    log_occam_factor = -np.sum(((values - means) / widths) ** 2 + np.log1p(information * widths**2)) / 2
    return _Amplitudes(values, float(log_occam_factor), log_likelihood + float(log_occam_factor))


def _evaluate_amplitudes(curves: Sequence[_Curve], amplitudes: FloatArray) -> tuple[float, FloatArray]:
    """The marginal log likelihood, and (3, component): the sum of squares that each component takes, its expectation,
    and the Fisher information of its log amplitude.
    """
    size, log_likelihood, solutions = curves[0].columns.shape[1], 0.0, []
    normal = np.diag(np.arange(size) > 0).astype(float)
    for curve in curves:  # Woodbury's identity eliminates the basis of each curve, and then the parameters.
        weight, basis = curve.scale_basis(amplitudes)
        precision, columns = basis.T @ basis + np.eye(basis.shape[1]), weight[:, None] * curve.columns
        covariance = np.linalg.inv(precision)
        coefficients = (gain := covariance @ basis.T) @ columns
        remainders = columns - basis @ coefficients
        normal += columns.T @ remainders
        log_likelihood += np.log(weight).sum() - np.linalg.slogdet(precision)[1] / 2
        dofs = 1 - np.append(np.vecdot(basis, gain.T), np.diag(covariance))
        solutions.append((weight, np.vstack([remainders, coefficients]), dofs))
    covariance = np.linalg.inv(normal[1:, 1:])
    step = np.append(1, -covariance @ normal[1:, 0])
    sums = np.zeros((3, len(amplitudes)))
    for curve, (weight, rows, dofs) in zip(curves, solutions, strict=True):
        # (datum + function, component): each component's fraction of each row's variance.
        count = curve.variances.shape[1]
        fractions = np.vstack([np.zeros((len(weight), len(amplitudes))), np.eye(len(amplitudes))[curve.groups]])
        fractions[: len(weight), :count] = curve.variances * (weight[:, None] * amplitudes[:count]) ** 2
        dofs = np.maximum(dofs - np.vecdot(rows[:, 1:] @ covariance, rows[:, 1:]), 0)
        sums += [(rows @ step) ** 2 @ fractions, dofs @ fractions, 2 * dofs**2 @ fractions**2]
    return float(log_likelihood - (normal[0] @ step + np.linalg.slogdet(normal[1:, 1:])[1]) / 2), sums
