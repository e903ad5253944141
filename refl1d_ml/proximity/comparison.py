"""The posterior odds that the layer is magnetic, summed over every subset of the imperfections."""

from collections import defaultdict

import numpy as np
from scipy.special import expit

from refl1d_ml.arrays import FloatArray
from refl1d_ml.inference.importance_sampling import ImportanceSampler
from refl1d_ml.inference.laplace import approximate_log_volumes
from refl1d_ml.proximity.branches import Branch, BranchSearch
from refl1d_ml.proximity.hypotheses import MIN_THICKNESS
from refl1d_ml.proximity.imperfections import Imperfection

LOG_ODDS_TOLERANCE = 0.2  # 1σ, near even odds
MIN_EFFECTIVE_SAMPLES = 100  # behind the layer's intervals
MAX_ROUNDS = 40
FIRST_ROUND_SIZE = 250  # likelihood evaluations
ROUND_SIZE = 600
_EXPANDED_BRANCH_COUNT = 2  # for each hypothesis
_EXPANSION_WINDOW = 2.0  # in log probability
_MINIMUM_WINDOW = 10.0  # in cost, in units of the residual variance
_MIN_RELIABLE_SAMPLES = 3
_MAX_RELIABLE_ERROR = 0.4  # of the log odds
_MAX_LAPLACE_ERROR = 5.0  # relative, of an evidence
_PRIOR_SAMPLE_COUNT = 2048


class Comparison:
    """The constructor estimates the evidence of every branch of `search`."""

    def __init__(self, search: BranchSearch, sample_factor: float, rng: np.random.Generator) -> None:
        self.search, self.branches, self._rng = search, search.branches, rng
        self._log_thick_fraction = self._estimate_log_thick_fraction()
        self._fit_probable_branches()
        self._integrate(sample_factor)

    def get_most_probable_branch(self, is_present: bool) -> Branch:
        return self.branches[np.argmax(self._log_masses[int(is_present)])]

    def _integrate(self, sample_factor: float) -> None:
        """Start from Laplace approximations, and give each round to the branch that adds most variance to the odds."""
        self._update_log_masses()
        for is_present in True, False:
            self._run_round(self.get_most_probable_branch(is_present))
        is_present_branch = np.array([branch.is_present for branch in self.branches])
        for _ in range(int(MAX_ROUNDS * sample_factor)):
            variances, probability = self._get_variance_terms(), expit(self.log_odds)
            # Far from even odds, the same error in the probability allows a larger one in the log odds.
            tolerance = LOG_ODDS_TOLERANCE**2 / sample_factor / max(4 * probability * (1 - probability), 1e-3)
            if variances.sum() <= tolerance and self.has_converged:
                # The intervals come from the sampled branches, so the others need only have little weight.
                variances = np.where(self._get_round_counts() > 0, variances, variances / 4) * is_present_branch
                if variances.sum() <= 1 / (MIN_EFFECTIVE_SAMPLES * sample_factor):
                    break
            self._run_round(self.branches[np.argmax(variances / np.maximum(self._get_round_counts(), 1))])

    def _fit_probable_branches(self) -> None:
        """A stepwise search: fit the neighbors of each hypothesis's most probable branches, until those are stable.

        The other branches take the minima of their best nested branch.
        """
        expanded_costs = {branch: branch.best_cost for branch in self.branches if not branch.imperfections}
        self._approximate_evidences([branch for branch in self.branches if branch.is_fitted])
        for _ in range(len(self.search.kinds)):
            starts: dict[Branch, list[FloatArray]] = defaultdict(list)
            for parent in self._list_probable_branches():
                if parent.best_cost < expanded_costs.get(parent, np.inf) - self.search.noise.error_scale**2:
                    expanded_costs[parent] = parent.best_cost
                    for branch, points in self.search.iter_neighbor_starts(parent):
                        starts[branch] += list(points)
            for branch, branch_starts in starts.items():
                self.search.fit_branch(branch, np.array(branch_starts), is_coarse=True)
            self._approximate_evidences(list(starts))
        unfitted = [branch for branch in self.branches if not branch.is_fitted]
        for branch in unfitted:
            nested = min(self.search.list_nested_branches(branch), key=lambda other: other.best_cost)
            branch.archive = nested.archive
        self._approximate_evidences(unfitted)

    def _list_probable_branches(self) -> list[Branch]:
        branches = []
        for is_present in True, False:
            log_masses = self._compute_log_masses(is_present)
            indices = np.argsort(-log_masses)[:_EXPANDED_BRANCH_COUNT]
            branches += [self.branches[i] for i in indices if log_masses[i] > log_masses.max() - _EXPANSION_WINDOW]
        return branches

    def _estimate_log_thick_fraction(self) -> float:
        """The prior mass above MIN_THICKNESS. The rest of the prior's normalization cancels between hypotheses."""
        bounds = self.branches[0].bounds
        points = np.where(
            bounds[0] < bounds[1], self.search.evaluator.space.sample_uniform(_PRIOR_SAMPLE_COUNT, self._rng), bounds[0]
        )
        weights = np.exp(-self.search.evaluator.prior.compute_cost(points))
        is_thick = self.search.layer.evaluate(points)[0] >= MIN_THICKNESS
        return float(np.log(weights @ is_thick / weights.sum() if weights @ is_thick else max(is_thick.mean(), 1e-3)))

    def _compute_log_prior(self, points: FloatArray) -> FloatArray:
        log_prior = -self.search.evaluator.prior.compute_cost(points)
        if not points[:, self.search.switch_index].any():
            return log_prior
        return np.where(
            self.search.layer.evaluate(points)[0] >= MIN_THICKNESS, log_prior - self._log_thick_fraction, -np.inf
        )

    def _approximate_evidences(self, selection: list[Branch]) -> None:
        for has_leakage in {Imperfection.LEAKAGE in branch.imperfections for branch in selection}:
            branches = [b for b in selection if (Imperfection.LEAKAGE in b.imperfections) == has_leakage]
            points, likelihood = (
                np.array([branch.best_point for branch in branches]),
                self.search.get_likelihood(has_leakage),
            )
            costs = likelihood.compute_cost(points) + self.search.evaluator.prior.compute_cost(
                points, constrained=False
            )
            bounds = np.stack([branch.bounds for branch in branches], axis=1)
            log_evidences = approximate_log_volumes(likelihood, points, bounds) - np.minimum(costs, 1e12)
            occam_factors = self.search.instruments[has_leakage].compute_log_occam_factors(points, likelihood.transform)
            for branch, log_evidence, occam_factor in zip(branches, log_evidences, occam_factors, strict=True):
                branch.laplace_log_evidence, branch.log_occam_factor = log_evidence, np.nan_to_num(occam_factor)

    def _run_round(self, branch: Branch) -> None:
        if branch.sampler is None:
            minima = branch.archive.points[
                branch.archive.costs <= branch.best_cost + _MINIMUM_WINDOW * self.search.noise.error_scale**2
            ]
            likelihood = self.search.get_likelihood(Imperfection.LEAKAGE in branch.imperfections)
            branch.sampler = ImportanceSampler(likelihood, self._compute_log_prior, branch.bounds, minima, self._rng)
        branch.sampler.run_round(ROUND_SIZE if branch.sampler.round_count else FIRST_ROUND_SIZE)
        branch.log_evidence, branch.effective_sample_size = branch.sampler.estimate_evidence()
        self._update_log_masses()

    def _update_log_masses(self) -> None:
        self._log_masses = np.array([self._compute_log_masses(is_present) for is_present in (False, True)])

    def _get_round_counts(self) -> FloatArray:
        return np.array([branch.sampler.round_count if branch.sampler else 0 for branch in self.branches])

    def _estimate_laplace_bias(self, is_present: bool) -> float:
        """The mean of the sampled less the approximate log evidence, over one hypothesis's well-sampled branches."""
        differences = [
            branch.log_evidence - branch.laplace_log_evidence
            for branch in self.branches
            if branch.is_present == is_present and branch.effective_sample_size >= _MIN_RELIABLE_SAMPLES
        ]
        return sum(differences) / max(len(differences), 1)

    def _compute_log_masses(self, is_present: bool) -> FloatArray:
        """(branch,): the log of prior × evidence, and -inf for the branches of the other hypothesis."""
        bias, log_masses = self._estimate_laplace_bias(is_present), np.full(len(self.branches), -np.inf)
        for index, branch in enumerate(self.branches):
            if branch.is_present == is_present:
                log_evidence = branch.log_evidence
                if branch.effective_sample_size < _MIN_RELIABLE_SAMPLES:  # the sampler may have missed the mode
                    log_evidence = max(log_evidence, branch.laplace_log_evidence + bias)
                log_masses[index] = branch.log_prior + branch.log_occam_factor + log_evidence
        return log_masses

    def get_branch_weights(self) -> FloatArray:
        """(branch,): the posterior probability of each, given its hypothesis."""
        return np.exp(self._log_masses - np.logaddexp.reduce(self._log_masses, axis=1, keepdims=True)).sum(axis=0)

    def _get_variance_terms(self) -> FloatArray:
        """(branch,): the contributions to the variance of the log odds."""
        weights, round_counts = self.get_branch_weights(), self._get_round_counts()
        # An estimate from a first round, or from few samples, may be far too low.
        sizes = np.array([branch.effective_sample_size for branch in self.branches])
        sizes = np.maximum(sizes / np.where(round_counts == 1, 2, 1), 1)
        sampled = np.minimum(weights * (1 + 10 / sizes), 1) ** 2 / sizes
        # Laplace's approximation is good to a factor of about e, unless a constraint gives it a large bias.
        errors = [
            np.clip(abs(self._estimate_laplace_bias(is_present)) - 1, 1, _MAX_LAPLACE_ERROR)
            for is_present in (False, True)
        ]
        return np.where(round_counts > 0, sampled, (weights * [errors[b.is_present] for b in self.branches]) ** 2)

    @property
    def log_odds(self) -> float:
        absent, present = np.logaddexp.reduce(self._log_masses, axis=1)
        return float(present - absent)

    @property
    def log_odds_error(self) -> float:
        """1σ, from sampling."""
        return float(np.sqrt(self._get_variance_terms().sum()))

    @property
    def has_converged(self) -> bool:
        """A large error estimate rests on few samples and may itself be too small, so it needs extreme odds."""
        return self.log_odds_error < max(_MAX_RELIABLE_ERROR, (abs(self.log_odds) - 3) / 10)

    def get_imperfection_probability(self, kind: Imperfection) -> float:
        probability = expit(self.log_odds)
        priors = [(probability if b.is_present else 1 - probability) * (kind in b.imperfections) for b in self.branches]
        return float(self.get_branch_weights() @ priors)

    def sample_posterior(self, is_present: bool, count: int) -> FloatArray:
        """(count, coordinate), under one hypothesis. If no draw has any weight, copies of its best fit."""
        samples = [
            (b.log_prior + b.log_occam_factor, *b.sampler.get_samples())
            for b in self.branches
            if b.is_present == is_present and b.sampler
        ]
        log_weights = np.concatenate([log_prior + weights for log_prior, _, weights in samples])
        if not np.isfinite(log_weights).any():
            return np.tile(self.search.get_best_branch(is_present).best_point, (count, 1))
        cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
        indices = np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])
        return np.concatenate([points for _, points, _ in samples])[self._rng.permutation(indices)]
