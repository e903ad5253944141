"""The normalized log evidence of a model, summed over the modes of its posterior.

Two importance samplers adapt independently. Each reports the variance of its own weights, which cannot show a region
that it has not reached, so the error also includes their disagreement.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.inference.importance_sampling import EvidenceEstimate, ImportanceSampler
from refl1d_ml.inference.likelihood import Likelihood
from refl1d_ml.inference.modes import Modes
from refl1d_ml.inference.normalization import UNIFORM, NormalizedLikelihood, ScalePrior, estimate_log_prior_mass

TARGET_ERROR = 0.08
MAX_RELIABLE_ERROR = 0.5
MAX_ERROR = 100.0  # of an estimate without usable draws
MIN_ROUNDS, MAX_ROUNDS = 4, 26
MAX_OPERATIONS = 60e6  # in units of `Evaluator.operation_count`
SAMPLE_COUNT = 200
_REPLICATE_COUNT = 2
_NEGLIGIBLE_LOG_MASS = 10.0  # below the largest mode's
# Heavy-tailed weights make the estimate low and its sample variance too small. This many effective samples double it.
_SMALL_SAMPLE_SIZE = 100
# Redundant layers give branching valleys, listed as many modes, whose ends both samplers reach late. The variance
# grows by this fraction for each further mode, which matches the deviations from much longer runs on such models.
_MODE_VARIANCE = 0.3


@dataclass(frozen=True, eq=False)
class Evidence:
    log_evidence: float  # natural logarithm of the probability density of the data
    error: float  # 1σ
    samples: FloatArray  # (SAMPLE_COUNT, coordinate) from the posterior, with repeats


def estimate_evidence(
    likelihood: NormalizedLikelihood,
    modes: Modes,
    bounds: FloatArray,
    rng: np.random.Generator,
    should_stop: StopCallback = lambda: False,
    max_rounds: int = MAX_ROUNDS,
    target_error: float = TARGET_ERROR,
    scales: ScalePrior = UNIFORM,
) -> Evidence:
    """`bounds` (2, coordinate) may free the Q shift, whose prior is then uniform."""
    space = likelihood.evaluator.space
    log_prior_mass, prior_error = estimate_log_prior_mass(likelihood.evaluator, modes.points[0], rng, scales)
    log_prior_mass += np.log(np.ptp(bounds[:, space.q_shift_index]) or 1.0)

    samplers = [build_sampler(likelihood, modes, bounds, rng, scales) for _ in range(_REPLICATE_COUNT)]
    for round_count in range(1, max_rounds + 1):
        for sampler in samplers:
            sampler.run_round()
        error = _estimate_error([sampler.estimate_evidence() for sampler in samplers], len(modes.points))
        operations = likelihood.operation_count * sum(sampler.evaluation_count for sampler in samplers)
        if (round_count >= MIN_ROUNDS and (error < target_error or operations > MAX_OPERATIONS)) or should_stop():
            break
    points, log_weights = map(np.concatenate, zip(*(sampler.get_samples() for sampler in samplers), strict=True))
    if not len(points):  # no draw was feasible
        return Evidence(modes.log_mass - log_prior_mass, MAX_ERROR, np.tile(modes.points[0], (SAMPLE_COUNT, 1)))
    return Evidence(
        float(logsumexp(log_weights) - np.log(len(samplers)) - log_prior_mass),
        float(np.hypot(error, prior_error)),
        points[rng.choice(len(points), SAMPLE_COUNT, p=softmax(log_weights))],
    )


def build_sampler(
    likelihood: Likelihood, modes: Modes, bounds: FloatArray, rng: np.random.Generator, scales: ScalePrior = UNIFORM
) -> ImportanceSampler:
    """For the posterior under the problem's own priors."""
    prior = likelihood.evaluator.prior
    minima = modes.points[modes.log_masses > modes.log_masses.max() - _NEGLIGIBLE_LOG_MASS]
    return ImportanceSampler(
        likelihood, lambda points: scales.compute_log_density(points) - prior.compute_cost(points), bounds, minima, rng
    )


def _estimate_error(estimates: list[EvidenceEstimate], mode_count: int) -> float:
    """The standard error of the logarithm of the mean evidence."""
    log_evidences, sample_sizes = np.array(estimates).T
    if not sample_sizes.all():
        return MAX_ERROR
    sample_size = 1 / np.sum(softmax(log_evidences) ** 2 / sample_sizes)
    variance = (1 + _MODE_VARIANCE * (mode_count - 1) + 3 * _SMALL_SAMPLE_SIZE / sample_size) / sample_size
    return min(float(np.sqrt(variance + log_evidences.var(ddof=1) / len(estimates))), MAX_ERROR)
