"""The normalized likelihood and the prior's normalization, which make evidences of different models comparable."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammainc, gammaln, hyp1f1

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.errors import InputError
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.inference.importance_sampling import ImportanceSampler
from refl1d_ml.inference.likelihood import Likelihood

_PRIOR_BATCH_SIZE = 4096
_PRIOR_BATCH_COUNT = 16
_PRIOR_RELATIVE_ERROR = 0.03
_PRIOR_ROUND_COUNT = 12


@dataclass(frozen=True)
class NormalizedLikelihood(Likelihood):
    """The probability density of the data, with error bars s times as large.

    `transform` includes `error_scale`. If `integrates_scale`, that value only shapes the sampler's proposal, and s is
    integrated out under the prior density 1 / s² for s ≥ 1.
    """

    error_scale: float = 1.0
    integrates_scale: bool = False
    data_count: int = 0
    log_normalization: float = 0.0  # Σ ln(√(2π) dR)

    @classmethod
    def from_minimum(
        cls, evaluator: Evaluator, transform: ResidualTransform, point: FloatArray, error_scale: float | None
    ) -> Self:
        """`error_scale=None` integrates over the scale."""
        weights = np.abs(evaluator.weight[evaluator.weight != 0])
        log_normalization = np.log(np.sqrt(2 * np.pi) / weights).sum()
        if not evaluator.datasets:  # The weights are 1, and bumps' own models keep their error bars in `dy`.
            models = getattr(evaluator.problem, "models", ())
            log_normalization += sum(np.log(getattr(model, "dy", 1.0)).sum() for model in models)
        mean_square = 2 * Likelihood(evaluator, transform).compute_cost(point[None])[0] / len(weights)
        scale = error_scale or float(np.sqrt(max(mean_square, 1.0)))
        scaled_transform = transform.scale_errors(scale)
        return cls(evaluator, scaled_transform, None, scale, not error_scale, len(weights), float(log_normalization))

    def compute_cost(self, points: FloatArray) -> FloatArray:
        costs = super().compute_cost(points)
        if self.integrates_scale:
            return self.log_normalization - _integrate_scale(costs * self.error_scale**2, self.data_count)
        return self.log_normalization + costs + self.data_count * np.log(self.error_scale)


@np.errstate(all="ignore")
def _integrate_scale(costs: FloatArray, data_count: int) -> FloatArray:
    """ln ∫₁^∞ s^−(data_count + 2) exp(−cost / s²) ds, an incomplete gamma function that underflows at a small cost."""
    shape = (data_count + 1) / 2
    below = np.log(hyp1f1(1, shape + 1, np.minimum(costs, shape)) / shape) - costs
    above = gammaln(shape) + np.log(gammainc(shape, costs)) - shape * np.log(costs)
    return np.where(costs < shape, below, above) - np.log(2)


class ScalePrior(NamedTuple):
    """The density ∝ 1 / (coordinate + offset) on [0, 1], for parameters whose order of magnitude is unknown."""

    indices: IntArray = np.empty(0, int)  # of those coordinates; the others are uniform
    offsets: FloatArray = np.empty(0)

    def compute_densities(self, points: FloatArray) -> FloatArray:
        """(batch, coordinate)"""
        densities = np.ones(points.shape)
        densities[:, self.indices] = 1 / (points[:, self.indices] + self.offsets) / np.log1p(1 / self.offsets)
        return densities

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        return np.log(self.compute_densities(points)).sum(axis=1)

    def convert_uniform(self, points: FloatArray) -> FloatArray:
        """From uniform draws to draws from this prior."""
        points = points.copy()
        points[:, self.indices] = self.offsets * np.expm1(points[:, self.indices] * np.log1p(1 / self.offsets))
        return points


UNIFORM = ScalePrior()


def estimate_log_prior_mass(
    evaluator: Evaluator, point: FloatArray, rng: np.random.Generator, scales: ScalePrior = UNIFORM
) -> tuple[float, float]:
    """ln ∫ exp(−prior cost) under `scales` over the normalized coordinates, and its error. `point` is feasible."""
    prior = evaluator.prior
    if not prior.residual_count and not prior.constraint_count:
        return 0.0, 0.0
    log_weights = np.empty(0)
    for _ in range(_PRIOR_BATCH_COUNT):
        points, log_densities = _sample_independent_priors(evaluator, rng)
        log_weights = np.append(log_weights, -prior.compute_cost(scales.convert_uniform(points)) - log_densities)
        if np.isfinite(maximum := log_weights.max()):
            weights = np.exp(log_weights - maximum)
            if (error := weights.std() / weights.mean() / np.sqrt(len(weights))) < _PRIOR_RELATIVE_ERROR:
                return float(maximum + np.log(weights.mean())), float(error)
    # The constraints leave too small a fraction of the ranges for plain Monte Carlo.
    likelihood = _FlatLikelihood(evaluator, evaluator.residual_transform)
    sampler = ImportanceSampler(
        likelihood,
        lambda points: scales.compute_log_density(points) - prior.compute_cost(points),
        evaluator.space.get_bounds(),
        point[None],
        rng,
    )
    for _ in range(_PRIOR_ROUND_COUNT):
        sampler.run_round(_PRIOR_BATCH_SIZE)
    log_mass, effective_sample_size = sampler.estimate_evidence()
    if not effective_sample_size:
        raise InputError(
            "The evidence is undefined, because the constraints leave no volume within the ranges. "
            "Write an equality as an expression, as in b.thickness = a.thickness."
        )
    return log_mass, effective_sample_size**-0.5


def _sample_independent_priors(evaluator: Evaluator, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """Points from each free parameter's own prior, and their log densities in normalized coordinates."""
    space = evaluator.space
    values = rng.uniform(space.low, space.high + space.discrete, (_PRIOR_BATCH_SIZE, space.parameter_count))
    values, log_densities = np.where(space.discrete, np.floor(values), values), np.zeros(len(values))
    for index, parameter in enumerate(evaluator.problem.parameters):
        if hasattr(prior := parameter.prior, "std") and not space.discrete[index]:
            from scipy.stats import truncnorm  # a slow import, which only normal priors need

            distribution = truncnorm(*(space.limits[:, index] - prior.mean) / prior.std, prior.mean, prior.std)
            values[:, index] = distribution.ppf(rng.random(len(values)))
            log_densities += distribution.logpdf(values[:, index]) + np.log(space.span[index])
    return space.normalize(values), log_densities


class _FlatLikelihood(Likelihood):
    """No data, so that the sampler integrates the prior."""

    def compute_cost(self, points: FloatArray) -> FloatArray:
        return np.zeros(len(points))

    def compute_normal_equations(self, points: FloatArray) -> FloatArray:
        rows = np.nan_to_num(self.evaluator.prior.compute_jacobian(points))
        return rows @ rows.transpose(0, 2, 1)
