"""Posterior samples from Markov chains, which start from an importance sample and run until they converge."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.inference.chains import ChainState, MetropolisKernel
from refl1d_ml.inference.convergence import compute_convergence
from refl1d_ml.inference.draws import clip_log_weights
from refl1d_ml.inference.evidence import MAX_OPERATIONS, MAX_ROUNDS, MIN_ROUNDS, build_sampler
from refl1d_ml.inference.importance_sampling import ImportanceSampler
from refl1d_ml.inference.likelihood import Likelihood
from refl1d_ml.inference.modes import Modes

MIN_CHAINS, MAX_CHAINS = 128, 256
MIN_STORED_GENERATIONS = 40
MAX_R_HAT = 1.05
MIN_EFFECTIVE_SAMPLES = 400
ADAPTATION_SAMPLE_SIZE = 1000  # effective importance samples
ADAPTATION_SHARE = 0.15  # of the budget, at most
BURN_FRACTION = 0.2  # of a run's stored part
ARCHIVE_SIZE = 1024
LOCAL_STEP_THRESHOLD = 4.0  # ln(normalized posterior / proposal)
CHECKED_SAMPLE_COUNT = 24
MAX_LOG_WEIGHT_STD = 0.1  # of the reference's posterior over the kernel's; it bounds the bias of a mean, in σ


@dataclass(frozen=True)
class PosteriorSamples:
    points: FloatArray  # (generation, chain, coordinate)
    costs: FloatArray  # (generation, chain): the evaluator's nllf, with the data's own error bars
    r_hat: float
    effective_sample_size: float

    @property
    def has_converged(self) -> bool:
        return self.r_hat <= MAX_R_HAT and self.effective_sample_size >= MIN_EFFECTIVE_SAMPLES


@dataclass(frozen=True)
class PosteriorSampler:
    likelihood: Likelihood  # with error bars that are `error_scale` times the data's
    error_scale: float
    rng: np.random.Generator
    should_stop: StopCallback
    on_message: Callable[[str], None]

    def sample(self, modes: Modes, count: int) -> PosteriorSamples | None:
        """At least `count` samples; None if stopped or if no draw is feasible. An unconverged run becomes burn-in."""
        sampler = build_sampler(self.likelihood, modes, self.likelihood.evaluator.space.get_bounds(), self.rng)
        budget = MAX_OPERATIONS / self.likelihood.operation_count  # in evaluations
        self._adapt_proposal(sampler, ADAPTATION_SHARE * budget)
        efficiency = sampler.estimate_evidence().effective_sample_size / sampler.evaluation_count
        if not efficiency:
            return None
        points, log_weights = sampler.get_samples()
        indices = self.rng.choice(len(points), ARCHIVE_SIZE, p=softmax(clip_log_weights(log_weights)))
        archive = points[indices][:, sampler.free]
        chain_count = int(np.clip(count // 200, MIN_CHAINS, MAX_CHAINS))
        length = max(-(-count // chain_count), MIN_STORED_GENERATIONS)
        budget = (budget - sampler.evaluation_count) / (chain_count * length * (1 + BURN_FRACTION))  # in thinning
        # R̂ needs about 20 autocorrelation times, each of about 2 / efficiency steps.
        thinning = int(np.clip(min(40 / efficiency / length, budget / 4) + 0.5, 1, None))
        values = archive[:chain_count].copy()
        while True:
            kernel = MetropolisKernel(
                sampler.compute_log_posterior,
                sampler.bounds,
                sampler.build_proposal(),
                archive,
                log_threshold=sampler.estimate_evidence().log_evidence + LOCAL_STEP_THRESHOLD,
                oversampling=1.1 / max(sampler.acceptance_rate, 0.1),
            )
            state = kernel.evaluate(values)
            if (samples := self._run_chains(sampler, kernel, state, length, thinning)) is None:
                return None
            budget -= thinning
            if samples.has_converged or budget < 2 * thinning:
                return self._correct_to_reference(samples)
            # R̂² − 1 is about the autocorrelation time over the length of a chain.
            growth = np.clip(1.5 * (samples.r_hat**2 - 1) / (MAX_R_HAT**2 - 1), 2, 6)
            thinning = int(budget if budget < 3 * growth * thinning else growth * thinning)
            # Local steps have found what the mixture misses: the chains there are the ones that are stuck.
            sampler.choose_anchors(state.values, state.log_posteriors - state.log_densities)
            for _ in range(3):
                sampler.run_round(chain_count * length * thinning // 50)
            archive = self.rng.choice(samples.points.reshape(-1, points.shape[1]), ARCHIVE_SIZE)[:, sampler.free]

    def _adapt_proposal(self, sampler: ImportanceSampler, budget: float) -> None:
        for round_count in range(1, MAX_ROUNDS + 1):
            self.on_message(f"Sampling: adapting the proposal, round {round_count}.")
            sampler.run_round()
            is_adapted = sampler.estimate_evidence().effective_sample_size > ADAPTATION_SAMPLE_SIZE
            if self.should_stop() or (round_count >= MIN_ROUNDS and (is_adapted or sampler.evaluation_count > budget)):
                return

    def _run_chains(
        self, sampler: ImportanceSampler, kernel: MetropolisKernel, state: ChainState, length: int, thinning: int
    ) -> PosteriorSamples | None:
        evaluator, burn = self.likelihood.evaluator, int(BURN_FRACTION * length)
        points = np.empty((length, len(state.values), evaluator.space.coordinate_count))
        costs = np.empty(points.shape[:2])
        for index in range(-burn, length):
            for _ in range(thinning):
                if self.should_stop():
                    return None
                kernel.advance(state, self.rng)
            self.on_message(f"Sampling: step {(burn + index + 1) * thinning} of {(burn + length) * thinning}.")
            if index >= 0:
                points[index] = sampler.embed(state.values)
                prior_costs = evaluator.prior.compute_cost(points[index], constrained=False)
                costs[index] = prior_costs - self.error_scale**2 * (state.log_posteriors + prior_costs)
        return PosteriorSamples(points, costs, *compute_convergence(evaluator.space.denormalize(points)))

    def _correct_to_reference(self, samples: PosteriorSamples) -> PosteriorSamples | None:
        """Where the kernel's posterior differs from refl1d's, resample with importance weights."""
        if self.likelihood.evaluator.fallback_reason:
            return samples
        points, costs = samples.points.reshape(-1, samples.points.shape[2]), samples.costs.ravel()
        checked = self.rng.choice(len(points), CHECKED_SAMPLE_COUNT, replace=False)
        if np.std(np.clip(self._compute_log_weights(points[checked], costs[checked]), -1e9, 1e9)) <= MAX_LOG_WEIGHT_STD:
            return samples
        log_weights = np.empty(samples.costs.shape)
        for index, generation in enumerate(samples.points):
            if self.should_stop():
                return None
            self.on_message(f"Weighting the samples with refl1d's own likelihood: {index / len(log_weights):.0%}.")
            log_weights[index] = self._compute_log_weights(generation, samples.costs[index])
        weights = softmax(log_weights.ravel())
        indices = np.searchsorted(np.cumsum(weights)[:-1], (np.arange(len(points)) + self.rng.random()) / len(points))
        indices = indices.reshape(samples.costs.shape)
        sample_size = samples.effective_sample_size / (len(points) * weights @ weights)
        return PosteriorSamples(points[indices], costs[indices], samples.r_hat, float(sample_size))

    def _compute_log_weights(self, points: FloatArray, costs: FloatArray) -> FloatArray:
        """ln(refl1d's posterior / the kernel's). Both have the same prior, so only the data's cost remains."""
        reference = np.array([self.likelihood.evaluator.compute_reference_nllf(point) for point in points])
        return np.nan_to_num((costs - reference) / self.error_scale**2, nan=-1e30, neginf=-1e30)
