"""The instrument's errors, as terms that are linear in R and have normal priors.

Each cross-section has its `ChannelTerms` and a Q offset. Each model has errors of its resolution, its Q scale and its
footprint. Every curve of a posterior lies within the noise of the data, so the change that an error of Q, the
resolution or the footprint makes is nearly the same for all of them, and is computed once. All coefficients are
marginalized in closed form, and add no dimension to the optimizer or the sampler.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import combinations
from typing import Any, NamedTuple, Self, cast

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import UNIFORM_PRECISION
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.inference.channel_terms import ChannelTerms, Efficiencies
from refl1d_ml.optimize.residual_statistics import NoiseEstimate

# From a point, factors on dQ, and whether the resolution integral is converged, to R (factor, datum).
type Smearing = Callable[[Evaluator, FloatArray, Iterable[float], bool], FloatArray]

_COST_BATCH_SIZE = 64
RESOLUTION_FACTORS = (1.0, 0.8, 1.25)  # on dQ
GROSS_RESOLUTION_FACTORS = (1 / 2.355, 1.7, 2.355)  # 2.355 confuses σ with the FWHM
Q_OFFSET_STD = 1e-4  # 1/Å, of each cross-section
MODEL_Q_OFFSET_STD = 3e-4
Q_SCALE_STD = 0.005  # relative: a misaligned sample in time of flight, or a wrong wavelength
# A sample intercepts the fraction min(Q / Q0, 1) of the beam, so a wrong correction changes ln R by ramps in ln Q.
FOOTPRINT_RAMP_EDGES = np.geomspace(0.005, 0.05, 3)  # 1/Å
GROSS_FOOTPRINT_RAMP_EDGES = np.geomspace(0.005, 0.05, 60)
FOOTPRINT_STD = 0.03  # the height of each ramp


class GrossError(StrEnum):
    """Errors with so many terms that they are included only if the data indicate them."""

    RESOLUTION = "a resolution that is far from the stated one"
    FOOTPRINT = "a wrong footprint correction"


class TermTest(NamedTuple):
    """The linear prediction of a refit in which further terms are free."""

    reduction: float  # of the total χ²
    covariance: FloatArray  # (term, term) of their coefficients
    response: FloatArray  # (parameter, term): the derivative of the best parameters by each coefficient


def compute_score_test(
    residuals: FloatArray, changes: FloatArray, couplings: FloatArray, covariance: FloatArray, prior_precision: float
) -> TermTest:
    """At a minimum with these `residuals` (datum,) and this `covariance` of the parameters.

    `changes` (term, datum) are the residuals' derivatives by the terms, and `couplings` (parameter, term) their
    products with the derivatives by the parameters.
    """
    response, scores = -covariance @ couplings, changes @ residuals
    term_covariance = np.linalg.inv(
        changes @ changes.T + couplings.T @ response + prior_precision * np.eye(len(scores))
    )
    return TermTest(float(scores @ term_covariance @ scores), term_covariance, response)


@dataclass(frozen=True, eq=False)
class InstrumentModel:
    """A *change* (term, datum) is that of R for a coefficient of 1. The coefficients are standard normal."""

    efficiencies: Efficiencies
    reflectivity: FloatArray  # (datum,) at which the changes were computed
    ordinary_changes: FloatArray  # of the errors in Q, the resolution and the footprint
    gross_changes: dict[GrossError, FloatArray]

    @classmethod
    def from_point(cls, evaluator: Evaluator, point: FloatArray, efficiencies: Efficiencies, smear: Smearing) -> Self:
        """With every gross error. `point` should fit the data."""
        datasets = evaluator.datasets
        q = np.concatenate([dataset.q for dataset in datasets])
        log_q = np.log(np.maximum(np.abs(q), 1e-4))
        dataset_indices = np.repeat(np.arange(len(datasets)), [len(dataset.q) for dataset in datasets])
        model_indices = np.array([dataset.model_index for dataset in datasets])[dataset_indices]
        below, r, above = _compute_shifted_curves(evaluator, point, np.array([-1, 0, 1]) * Q_OFFSET_STD)
        slope = (above - below) / (2 * Q_OFFSET_STD)
        nominal, narrower, wider = smear(evaluator, point, RESOLUTION_FACTORS, False)
        factors = RESOLUTION_FACTORS + GROSS_RESOLUTION_FACTORS
        # The first is the error of refl1d's integral, which by default has nodes only at the measured Q.
        integration_error, *gross = smear(evaluator, point, factors, True) - r

        def compute_ramps(edges: FloatArray) -> FloatArray:
            widths = np.diff(np.log(edges))[:, None]
            ramps = np.clip((np.log(edges[1:, None]) - log_q) / widths, 0, 1)
            return FOOTPRINT_STD * r * ramps

        def split_terms(terms: Iterable[FloatArray], indices: IntArray) -> FloatArray:
            """A copy of each term for each value of `indices` (datum,), unless it is zero there."""
            copies = np.nan_to_num([term * (indices == index) for term in terms for index in np.unique(indices)])
            return copies[copies.any(axis=1)]

        ordinary = [narrower - nominal, wider - nominal, integration_error, Q_SCALE_STD * q * slope]
        if evaluator.fallback_reason or model_indices.any():  # otherwise the Q shift coordinate is the model's offset
            ordinary.append(MODEL_Q_OFFSET_STD * slope)
        tilt = (log_q - np.median(log_q)) * (wider - nominal)  # a wrong dependence of the resolution on Q
        changes = [
            split_terms([*ordinary, *compute_ramps(FOOTPRINT_RAMP_EDGES)], model_indices),
            split_terms([(below - r) / np.sqrt(2), (above - r) / np.sqrt(2)], dataset_indices),
        ]
        gross_changes = {
            GrossError.RESOLUTION: split_terms([*gross, tilt], model_indices),
            GrossError.FOOTPRINT: split_terms(compute_ramps(GROSS_FOOTPRINT_RAMP_EDGES), model_indices),
        }
        gross_changes = {kind: terms for kind, terms in gross_changes.items() if len(terms)}
        return cls(efficiencies, np.nan_to_num(r), np.vstack(changes), gross_changes)

    def select_gross_errors(self, kinds: Collection[GrossError]) -> Self:
        return replace(self, gross_changes={kind: self.gross_changes[kind] for kind in kinds})

    def wrap_evaluator(self, evaluator: Evaluator) -> InstrumentEvaluator:
        return InstrumentEvaluator(evaluator, self)

    def compute_score_tests(
        self, evaluator: Evaluator, point: FloatArray, transform: ResidualTransform
    ) -> dict[tuple[GrossError, ...], TermTest]:
        """Of each subset of the gross errors against none. The parameters have normal priors as wide as the ranges."""
        plain = self.select_gross_errors([]).wrap_evaluator(evaluator)
        (rows,), tests = plain.compute_jacobian(point[None], transform), {}
        jacobian = rows[1:]
        covariance = np.linalg.inv(jacobian @ jacobian.T + UNIFORM_PRECISION * np.eye(len(point)))
        residuals = rows[0] - covariance @ (jacobian @ rows[0]) @ jacobian
        for kinds in list_subsets(list(self.gross_changes)):
            theory = np.vstack([self.reflectivity, *(self.gross_changes[kind] for kind in kinds)])
            changes = plain.project(theory[None], transform)[0, 1:]
            tests[kinds] = compute_score_test(residuals, changes, jacobian @ changes.T, covariance, 1.0)
        return tests


def list_subsets[T](items: list[T]) -> list[tuple[T, ...]]:
    """By increasing size."""
    return [subset for size in range(len(items) + 1) for subset in combinations(items, size)]


def _compute_shifted_curves(evaluator: Evaluator, point: FloatArray, shifts: FloatArray) -> FloatArray:
    """(shift, datum): R at Q + shift."""
    space = evaluator.space
    if not evaluator.fallback_reason:
        points = space.with_q_shift(np.tile(point, (len(shifts), 1)), space.get_q_shift(point) + shifts)
        return evaluator.compute_reflectivity(points).astype(float)
    (r,) = evaluator.compute_reflectivity(point[None])  # refl1d's evaluator has no Q shift
    return np.hstack([np.interp(d.q + shifts[:, None], d.q, r[d.data_slice]) for d in evaluator.datasets])


class _Elimination(NamedTuple):
    """The shared terms for one transform. The axis `residual` has the data and then the cross-sections' terms."""

    rows: FloatArray  # (term, residual): the derivatives of the residuals
    gain: FloatArray  # (residual, term): from the residuals to the best coefficients
    log_determinant: float


class InstrumentEvaluator:
    """An `Evaluator` whose residuals are those of `inner` after the best instrument terms.

    `compute_jacobian` appends the terms' prior residuals to the datum axis, so that costs include them.
    """

    def __init__(self, inner: Evaluator, model: InstrumentModel) -> None:
        self._inner, self._model, self._channel_terms = inner, model, ChannelTerms(inner.datasets, model.efficiencies)
        self._eliminations: dict[ResidualTransform, _Elimination] = {}
        self._data_count = len(inner.data)
        zeros = np.zeros(self._data_count)
        self._identity = ResidualTransform(zeros, zeros + 1, zeros, zeros)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _get_elimination(self, transform: ResidualTransform) -> _Elimination:
        if transform not in self._eliminations:
            theory = np.vstack(
                [self._model.reflectivity, self._model.ordinary_changes, *self._model.gross_changes.values()]
            )
            rows = self._channel_terms.project(theory[None], transform)[0][0, 1:]
            precision = rows @ rows.T + np.eye(len(rows))
            gain = -np.linalg.solve(precision, rows).T
            self._eliminations[transform] = _Elimination(rows, gain, float(np.linalg.slogdet(precision)[1]))
        return self._eliminations[transform]

    def project(self, theory: FloatArray, transform: ResidualTransform | None) -> FloatArray:
        """From reflectivity rows (batch, row, datum) to residual rows (batch, row, datum + term)."""
        transform = transform or self._inner.residual_transform
        elimination = self._get_elimination(transform)
        rows = self._channel_terms.project(theory, transform)[0].reshape(-1, len(elimination.gain))
        coefficients = rows @ elimination.gain
        rows += coefficients @ elimination.rows
        return np.hstack([rows, coefficients]).reshape(*theory.shape[:2], sum(elimination.gain.shape))

    def compute_log_occam_factors(self, points: FloatArray, transform: ResidualTransform) -> FloatArray:
        """(batch,): the log of the likelihood integrated over the terms, less that at their best values."""
        _, log_determinants = self._channel_terms.project(self._inner.compute_reflectivity(points)[:, None], transform)
        return -(log_determinants + self._get_elimination(transform).log_determinant) / 2

    def estimate_noise(self, point: FloatArray, transform: ResidualTransform) -> NoiseEstimate:
        """At a best fit, less the degrees of freedom that the shared terms take."""
        left, singular_values, _ = np.linalg.svd(self._get_elimination(transform).rows.T, full_matrices=False)
        eliminated = (left * singular_values / np.hypot(singular_values, 1))[: self._data_count]
        return NoiseEstimate.from_fit(cast(Evaluator, self), point, transform, eliminated)

    def compute_jacobian(self, points: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        return self.project(self._inner.compute_jacobian(points, self._identity), transform)

    def compute_residuals(self, point: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        return self.project(self._inner.compute_reflectivity(point[None])[:, None], transform)[0, 0, : self._data_count]

    def compute_reflectivity(self, points: FloatArray, thread_count: int | None = None) -> FloatArray:
        """Includes the instrument terms that fit the data best."""
        theory = self._inner.compute_reflectivity(points, thread_count)[:, None].astype(float)
        residuals = self.project(theory, None)[:, 0, : self._data_count]
        uncorrected = self._inner.residual_transform.apply(np.concatenate([theory, np.ones_like(theory)], axis=1))
        return theory[:, 0] + (residuals - uncorrected[:, 0]) / uncorrected[:, 1]

    def compute_cost(
        self, points: FloatArray, transform: ResidualTransform | None = None, constrained: bool = True
    ) -> FloatArray:
        theory = self._inner.compute_reflectivity(points)[:, None]
        costs = self._inner.prior.compute_cost(points, constrained)
        for start in range(0, len(points), _COST_BATCH_SIZE):
            residuals = self.project(theory[start : start + _COST_BATCH_SIZE], transform)[:, 0]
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
