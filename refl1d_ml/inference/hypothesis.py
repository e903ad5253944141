"""One model of the data with its own noise, and the comparison of several by their evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import SolverStage
from refl1d_ml.inference.evidence import Evidence, estimate_evidence
from refl1d_ml.inference.laplace import approximate_log_volumes
from refl1d_ml.inference.modes import Modes
from refl1d_ml.inference.noise_model import NoiseModel
from refl1d_ml.inference.normalization import UNIFORM, NormalizedLikelihood, ScalePrior, estimate_log_prior_mass
from refl1d_ml.numerics.parallel import map_chunks
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch
from refl1d_ml.optimize.minima_archive import MinimaArchive

GOOD_MODEL_WINDOW = 3.0  # in log probability below the highest: odds of 20 to 1
_REFINEMENT_WINDOW = 8.0  # a hypothesis beyond it keeps its first estimate
_PRUNING_WINDOW = 12.0  # beyond it by Laplace's approximation, a hypothesis is not sampled
_LAPLACE_ERROR = 3.0  # of the log evidence
_TARGET_ERROR = 0.25  # of the highest log evidence; it grows with the gap below that
_MAX_ROUND_COUNT = 6
_MAX_MINIMA = 48
_REFITTED_MINIMUM_COUNT = 8
_MAX_NOISE_UPDATES = 3


@dataclass(frozen=True)
class Term:
    """Parameters that keep their nominal values unless the evidence calls for them, such as a Q offset."""

    name: str
    indices: tuple[int, ...]  # of their coordinates
    nominal: tuple[float, ...]  # normalized
    probability: float  # a priori, that they differ from it


class _Mode(NamedTuple):
    log_evidence: float  # by Laplace's approximation
    point: FloatArray
    noise: NoiseModel


class Hypothesis:
    """The costs in `archive` are those of `noise`, which follows the best minimum."""

    def __init__(
        self,
        name: str,
        evaluator: Evaluator,
        noise: NoiseModel,
        log_prior: float = 0.0,
        scales: ScalePrior = UNIFORM,
        terms: Sequence[Term] = (),
    ) -> None:
        """`noise` is a first guess for the same data."""
        self.name, self.evaluator, self.noise, self.log_prior, self.terms = name, evaluator, noise, log_prior, terms
        self.archive = MinimaArchive(evaluator.space.coordinate_count, _MAX_MINIMA)
        self.fixed_terms: list[Term] = []
        self.log_evidence = -np.inf  # by Laplace's approximation at the best minimum
        self._scales, self._tried_cost = scales, np.inf
        self.best_point = center = evaluator.space.get_center()
        self._log_prior_mass = estimate_log_prior_mass(evaluator, center, np.random.default_rng(0), scales)[0]

    @property
    def score(self) -> float:
        """The approximate log probability, up to a constant."""
        return self.log_evidence + self.log_prior

    @property
    def log_term_prior(self) -> float:
        return sum(
            np.log(1 - item.probability if item in self.fixed_terms else item.probability) for item in self.terms
        )

    def get_bounds(self) -> FloatArray:
        bounds = self.evaluator.space.get_bounds()
        for term in self.fixed_terms:
            bounds[:, term.indices] = term.nominal
        return bounds

    def minimize(self, starts: FloatArray, max_steps: int = 30) -> tuple[FloatArray, FloatArray]:
        stage = SolverStage(self.noise.transform, max_steps, tolerance=1e-3, damping=0.03)
        return minimize_batch(self.evaluator, starts, [stage], self.get_bounds())

    def fit_from(self, starts: FloatArray) -> None:
        self.archive.add_minima(*self.minimize(starts))
        if self.archive.best_cost < self._tried_cost - 0.5:
            self._tried_cost = self.archive.best_cost
            self.try_minima(self.archive.points[:1])

    def try_minima(self, points: FloatArray) -> None:
        """Let each of `points` find its own noise, and adopt the one with the highest evidence so far."""
        best = max(map(self._fit_with_noise, points), key=lambda mode: mode.log_evidence)
        if best.log_evidence > self.log_evidence:
            self.log_evidence, self.best_point, self.noise = best
            self._refit_archive(self.best_point[None])

    def restart_with_noise(self, noise: NoiseModel) -> None:
        """The next fit replaces the best minimum."""
        self.noise, self.log_evidence = noise, -np.inf
        if len(self.archive):
            self._refit_archive(self.best_point[None])
        self._tried_cost = np.inf

    def select_terms(self) -> None:
        """Fix each term at its nominal values where that is more probable, the least probable a priori first."""
        parents = np.vstack([self.best_point, self.archive.get_distinct_minima(3)])
        for term in sorted(self.terms, key=lambda term: term.probability):
            self.fixed_terms.append(term)
            points, _ = self.minimize(parents)
            log_evidences = self._approximate_log_evidences(points, self.noise)
            if log_evidences.max() > self.log_evidence:
                self.log_evidence, parents = float(log_evidences.max()), points[np.argsort(-log_evidences)]
            else:
                self.fixed_terms.pop()
        self.log_evidence = -np.inf
        self.try_minima(parents[:1])

    def _refit_archive(self, starts: FloatArray) -> None:
        others = self.archive.get_distinct_minima(_REFITTED_MINIMUM_COUNT) if len(self.archive) else starts[:0]
        points, costs = self.minimize(np.vstack([starts, others]))
        self.archive.replace_minima(points, costs)
        self._tried_cost = float(costs[0])

    def _fit_with_noise(self, point: FloatArray) -> _Mode:
        noise, bounds = self.noise, self.get_bounds()
        for _ in range(_MAX_NOISE_UPDATES):
            noise = NoiseModel.from_fit(self.evaluator, point, bounds, noise)
            (previous_cost,) = self.evaluator.compute_cost(point[None], noise.transform, constrained=False)
            stages = make_refinement_stages(noise.transform)
            (point,), (cost,) = minimize_batch(self.evaluator, point[None], stages, bounds)
            if cost > previous_cost - 1:
                break
        return _Mode(float(self._approximate_log_evidences(point[None], noise)[0]), point, noise)

    def _build_likelihood(self, noise: NoiseModel) -> NormalizedLikelihood:
        log_normalization = noise.log_normalization - self.log_term_prior
        return NormalizedLikelihood(self.evaluator, noise.transform, log_normalization=log_normalization)

    def _get_free_scales(self) -> ScalePrior:
        is_free = np.ptp(self.get_bounds(), axis=0)[self._scales.indices] > 0
        return ScalePrior(self._scales.indices[is_free], self._scales.offsets[is_free])

    def _approximate_log_evidences(self, points: FloatArray, noise: NoiseModel) -> FloatArray:
        likelihood, bounds = self._build_likelihood(noise), np.repeat(self.get_bounds()[:, None], len(points), axis=1)
        log_volumes = approximate_log_volumes(
            likelihood, points, bounds, self._get_free_scales().compute_densities(points)
        )
        costs = likelihood.compute_cost(points) + self.evaluator.prior.compute_cost(points, constrained=False)
        return np.nan_to_num(log_volumes - costs - self._log_prior_mass, nan=-np.inf)

    def integrate(self, max_rounds: int, target_error: float, rng: np.random.Generator) -> Evidence:
        """The sampler may reach a better minimum than the search did, which then needs its own noise."""
        evidence, previous = self._sample(max_rounds, target_error, rng), self.log_evidence
        self.fit_from(evidence.samples[:2])
        return self._sample(max_rounds, target_error, rng) if self.log_evidence > previous + 2 else evidence

    def _sample(self, max_rounds: int, target_error: float, rng: np.random.Generator) -> Evidence:
        likelihood, bounds = self._build_likelihood(self.noise), self.get_bounds()
        modes = Modes.from_minima(likelihood, np.vstack([self.best_point, self.archive.points]), bounds)
        return estimate_evidence(
            likelihood,
            modes,
            bounds,
            rng,
            max_rounds=max_rounds,
            target_error=target_error,
            scales=self._get_free_scales(),
        )


def compare_hypotheses(hypotheses: Sequence[Hypothesis], rng: np.random.Generator) -> list[Evidence]:
    """The evidence of each, by importance sampling. Only those near the most probable get an accurate one."""

    def integrate(accuracies: dict[Hypothesis, tuple[int, float]]) -> dict[Hypothesis, Evidence]:
        """Each has its own generator, so that the result does not depend on the order of the threads."""
        tasks = list(zip(accuracies, rng.spawn(len(accuracies)), strict=True))

        def run_task(chunk: slice) -> Evidence:
            hypothesis, task_rng = tasks[chunk.start]
            return hypothesis.integrate(*accuracies[hypothesis], task_rng)

        thread_count = min(hypothesis.evaluator.thread_count for hypothesis in hypotheses)
        return dict(zip(accuracies, map_chunks(run_task, len(tasks), 1, thread_count), strict=True))

    highest = max(hypothesis.score for hypothesis in hypotheses)
    evidences = integrate({item: (2, 0.0) for item in hypotheses if item.score > highest - _PRUNING_WINDOW})
    highest, accuracies = max(item.log_evidence + key.log_prior for key, item in evidences.items()), {}
    # Laplace's approximation may have overrated the best.
    unsampled = [item for item in hypotheses if item not in evidences]
    evidences |= integrate({item: (2, 0.0) for item in unsampled if item.score > highest - _REFINEMENT_WINDOW})
    for hypothesis, evidence in evidences.items():
        gap = max(highest - evidence.log_evidence - hypothesis.log_prior - min(evidence.error, 3), 0)
        if gap < _REFINEMENT_WINDOW and evidence.error > (target_error := _TARGET_ERROR * (1 + gap)):
            accuracies[hypothesis] = (
                _MAX_ROUND_COUNT if gap < GOOD_MODEL_WINDOW else _MAX_ROUND_COUNT // 2,
                target_error,
            )
    evidences |= integrate(accuracies)
    return [
        evidences.get(item) or Evidence(item.log_evidence, _LAPLACE_ERROR, item.best_point[None]) for item in hypotheses
    ]
