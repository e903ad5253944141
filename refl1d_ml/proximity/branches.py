"""The local minima of each hypothesis with each subset of the imperfections."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from scipy.special import betaln, chdtri, logit

from refl1d_ml.arrays import FloatArray
from refl1d_ml.fitting.smearing import compute_smeared_curves
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import SolverStage
from refl1d_ml.forward.parameter_space import MAX_Q_SHIFT
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.inference.channel_terms import Efficiencies
from refl1d_ml.inference.importance_sampling import ImportanceSampler
from refl1d_ml.inference.instrument_model import (
    GrossError,
    InstrumentEvaluator,
    InstrumentModel,
    list_subsets,
)
from refl1d_ml.inference.likelihood import Likelihood
from refl1d_ml.optimize.continuation import RANDOM_START_SCHEDULES, ContinuationSchedules
from refl1d_ml.optimize.levenberg_marquardt import minimize_batch
from refl1d_ml.optimize.minima_archive import MinimaArchive
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.proximity.hypotheses import LayerMap
from refl1d_ml.proximity.imperfections import AugmentedProblem, Imperfection

ERROR_FLOOR = 1e-3  # of R, added in quadrature: the accuracy limit of slab models and of reflectometers
# A sample has each imperfection with one probability, drawn from this beta distribution. So they tend to co-occur.
IMPERFECTION_RATE_PRIOR = (1.0, 2.0)
ABSORPTION_PROBABILITY = 0.15  # an error of the script, so it is independent of those
_RANDOM_START_COUNT = 4  # for the branches with no and with all imperfections; half as many for those with one
_START_AMPLITUDE = 0.4  # of an imperfection's range
_NULL_SEARCH_FIT_COUNT = 24
_MAX_SEARCH_FIT_COUNT = 256
_MAX_MINIMA = 8
_MAX_EXCHANGES = 4
_MAX_BASIS_UPDATES = 2
_GROSS_ERROR_SIGNIFICANCE = 0.05
_MAX_CHISQ = 1.3  # above it, a better fit is sought
# These often have a local minimum at zero, and another one far from it.
_MULTIMODAL_IMPERFECTIONS = {Imperfection.SMEARED, Imperfection.INTERLAYER}
_NEGLIGIBLE_GAIN = 2.0  # in cost, in units of the residual variance


@dataclass(eq=False)
class Branch:
    """One hypothesis with one set of imperfections."""

    is_present: bool
    imperfections: frozenset[Imperfection]
    log_prior: float  # up to a constant
    evaluator: Evaluator
    bounds: FloatArray  # (2, coordinate)
    archive: MinimaArchive
    log_occam_factor: float = 0.0  # of the instrument terms; the two evidences below exclude it
    laplace_log_evidence: float = -np.inf
    sampler: ImportanceSampler | None = None
    log_evidence: float = -np.inf  # from the sampler
    effective_sample_size: float = 0.0

    @property
    def best_point(self) -> FloatArray:
        return self.archive.points[0]

    @property
    def best_cost(self) -> float:
        return self.archive.best_cost

    @property
    def is_fitted(self) -> bool:
        return self.best_cost < np.inf


class BranchSearch:
    """The constructor finds each hypothesis's best fit and the noise."""

    def __init__(
        self,
        evaluator: Evaluator,
        augmented: AugmentedProblem,
        efficiencies: Efficiencies,
        starts: FloatArray,
        rng: np.random.Generator,
    ) -> None:
        """`evaluator` is that of `augmented.problem`. `starts` (start, coordinate) are the script's own minima."""
        self._sample_evaluator, self._rng = evaluator, rng
        self.layer = LayerMap(evaluator, augmented.layers)
        indices = {id(parameter): index for index, parameter in enumerate(augmented.problem.parameters)}
        self.switch_index = indices[id(augmented.switch)]
        self.amplitude_indices = {kind: [indices[id(p)] for p in group] for kind, group in augmented.amplitudes.items()}
        self.kinds = [*self.amplitude_indices, *[Imperfection.LEAKAGE] * (not efficiencies.is_complete)]
        self.origin = evaluator.space.normalize(np.zeros(evaluator.space.parameter_count))  # no imperfection
        self._bounds = evaluator.space.get_bounds(0.0 if evaluator.fallback_reason else MAX_Q_SHIFT)
        self._present_bounds = self.layer.exclude_thin_layers(self._bounds)
        self.transform = self._build_transform(ERROR_FLOOR)
        self.instrument, starts = self._select_instrument(efficiencies, starts)
        self.instruments = [  # by whether the branch has LEAKAGE
            replace(self.instrument, efficiencies=item).wrap_evaluator(evaluator)
            for item in (efficiencies.assume_ideal(), efficiencies)
        ]
        self.evaluator = cast(Evaluator, self.instruments[True])
        self.branches = [
            self._build_branch(is_present, frozenset(kinds))
            for kinds in list_subsets(self.kinds)
            for is_present in (True, False)
        ]
        self._fit_outer_branches(starts)
        if self.noise.structure_p_value < 0.01 or self.noise.chisq > _MAX_CHISQ:
            # The script's best fit may lie in another basin than that of the imperfect sample.
            search: MultistartSearch = MultistartSearch(
                evaluator, rng, lambda: search.fit_count >= _MAX_SEARCH_FIT_COUNT
            )
            search.run(starts)
            self._try_starts(search.points[:_MAX_MINIMA], self.branches[-2])
        if self.get_cost_gain() > _NEGLIGIBLE_GAIN:
            self._try_starts(self._search_null_hypothesis(), self.branches[-1])
        self._scaled_transform = self.transform.scale_errors(self.noise.error_scale)

    def get_best_branch(self, is_present: bool | None = None) -> Branch:
        """The branch with the lowest cost, by default of either hypothesis."""
        candidates = (branch for branch in self.branches if is_present in (None, branch.is_present))
        return min(candidates, key=lambda branch: branch.best_cost)

    def get_likelihood(self, has_leakage: bool) -> Likelihood:
        return Likelihood(cast(Evaluator, self.instruments[has_leakage]), self._scaled_transform, self.noise)

    def get_cost_gain(self) -> float:
        """By how much the layer lowers the best cost, with scaled error bars."""
        return (
            self.get_best_branch(False).best_cost - self.get_best_branch(True).best_cost
        ) / self.noise.error_scale**2

    def _select_instrument(self, efficiencies: Efficiencies, starts: FloatArray) -> tuple[InstrumentModel, FloatArray]:
        """The model and `starts`. If those misfit, a better fit precedes them, and selects the gross errors."""
        evaluator, point = self._sample_evaluator, starts[0]
        model = InstrumentModel.from_point(evaluator, point, efficiencies, compute_smeared_curves)
        max_cost = _MAX_CHISQ * len(evaluator.data) / 2
        if evaluator.compute_cost(point[None], self.transform)[0] < max_cost:
            return model.select_gross_errors([]), starts
        for _ in range(_MAX_BASIS_UPDATES):
            wrapped, stage = model.wrap_evaluator(evaluator), self._build_stage(is_coarse=False)
            (point,), (cost,) = minimize_batch(cast(Evaluator, wrapped), point[None], [stage], self._bounds)
            model = InstrumentModel.from_point(evaluator, point, efficiencies, compute_smeared_curves)
            if cost < max_cost:
                break
        noise = wrapped.estimate_noise(point, self.transform)
        tests = model.compute_score_tests(evaluator, point, self.transform.scale_errors(noise.error_scale))
        if not noise.correlation:  # The error bars are too small, and their factor must not multiply the floor.
            self.transform = self._build_transform(ERROR_FLOOR / noise.error_scale)

        def compute_excess(kinds: tuple[GrossError, ...]) -> float:
            limits = (chdtri(len(model.gross_changes[kind]), _GROSS_ERROR_SIGNIFICANCE) for kind in kinds)
            return tests[kinds].reduction - sum(limits)

        return model.select_gross_errors(max(tests, key=compute_excess)), np.vstack([point, starts])

    def _build_transform(self, error_floor: float) -> ResidualTransform:
        evaluator = self._sample_evaluator
        return evaluator.residual_transform.scale_errors(np.hypot(1, error_floor * evaluator.data * evaluator.weight))

    def _build_stage(self, is_coarse: bool) -> SolverStage:
        max_steps, tolerance = (10, 5e-3) if is_coarse else (30, 1.5e-3)
        return SolverStage(self.transform, max_steps, tolerance, damping=0.01)

    def _build_branch(self, is_present: bool, imperfections: frozenset[Imperfection]) -> Branch:
        bounds = (self._present_bounds if is_present else self._bounds).copy()
        bounds[:, self.switch_index] = is_present
        for kind, indices in self.amplitude_indices.items():
            if kind not in imperfections:
                bounds[:, indices] = self.origin[indices]
        alpha, beta = IMPERFECTION_RATE_PRIOR
        flags = [kind in imperfections for kind in self.kinds if kind != Imperfection.ABSORPTION]
        log_prior = betaln(alpha + flags.count(True), beta + flags.count(False))
        log_prior += logit(ABSORPTION_PROBABILITY) * (Imperfection.ABSORPTION in imperfections)
        evaluator = cast(Evaluator, self.instruments[Imperfection.LEAKAGE in imperfections])
        archive = MinimaArchive(len(self.origin), _MAX_MINIMA)
        return Branch(is_present, imperfections, float(log_prior), evaluator, bounds, archive)

    def _fit_outer_branches(self, starts: FloatArray) -> None:
        """Fit the branches with no, one and all imperfections from `starts`, and estimate the noise."""
        branches = [branch for branch in self.branches if len(branch.imperfections) in (0, 1, len(self.kinds))]
        for branch in branches:
            count = _RANDOM_START_COUNT // (2 if len(branch.imperfections) == 1 else 1)
            self.fit_branch(branch, np.vstack([starts, self._select_starts(branch), self._randomize(starts, count)]))
        self._exchange_minima(branches)
        best = self.get_best_branch()
        self.noise = cast(InstrumentEvaluator, best.evaluator).estimate_noise(best.best_point, self.transform)

    def iter_neighbor_starts(self, parent: Branch) -> Iterator[tuple[Branch, FloatArray]]:
        """The branches that differ from `parent` by the layer or by one imperfection, each with its starts."""
        for branch in self.branches:
            difference = branch.imperfections ^ parent.imperfections
            if len(difference) + (branch.is_present != parent.is_present) == 1:
                added = difference & branch.imperfections & _MULTIMODAL_IMPERFECTIONS
                points = np.repeat(parent.archive.points[:1], 1 + len(added), axis=0)
                for kind in added:
                    points[-1, self.amplitude_indices[kind]] += _START_AMPLITUDE
                yield branch, points

    def list_nested_branches(self, branch: Branch) -> list[Branch]:
        return [
            b for b in self.branches if b.is_present == branch.is_present and b.imperfections < branch.imperfections
        ]

    def _select_starts(self, branch: Branch) -> FloatArray:
        """The best minima of the nested branches and of the other hypothesis, if they have been fitted."""
        groups = (
            self.list_nested_branches(branch),
            [b for b in self.branches if b.imperfections == branch.imperfections],
        )
        best = [min(group, key=lambda other: other.best_cost) for group in groups if group]
        return np.array([b.best_point for b in best if b.is_fitted]).reshape(-1, len(self.origin))

    def _randomize(self, starts: FloatArray, count: int) -> FloatArray:
        """`count` copies of `starts`, with a random layer and small random imperfections."""
        points = np.resize(starts, (count, starts.shape[1]))
        draws = self._rng.random(points.shape)
        points[:, self.layer.parameter_indices] = draws[:, self.layer.parameter_indices]
        for indices in self.amplitude_indices.values():
            points[:, indices] = (self.origin + _START_AMPLITUDE * (draws - self.origin))[:, indices]
        return points

    def fit_branch(self, branch: Branch, starts: FloatArray, is_coarse: bool = False) -> None:
        """Add the minima that local fits reach from `starts`."""
        stages = [self._build_stage(is_coarse)]
        branch.archive.add_minima(*minimize_batch(branch.evaluator, starts, stages, branch.bounds))

    def _exchange_minima(self, branches: list[Branch]) -> None:
        """Restart each branch from the hypotheses' best minima: one that is left in a local minimum biases the odds."""
        previous_costs = np.full(2, np.inf)
        for _ in range(_MAX_EXCHANGES):
            best = [self.get_best_branch(is_present) for is_present in (True, False)]
            costs = np.array([branch.best_cost for branch in best])
            if (costs > previous_costs - 1).all():
                break
            for branch in branches:
                if starts := [
                    other.best_point for other in best if other.best_cost < branch.best_cost - _NEGLIGIBLE_GAIN
                ]:
                    self.fit_branch(branch, np.array(starts), is_coarse=True)
            previous_costs = costs

    def _try_starts(self, starts: FloatArray, branch: Branch) -> None:
        """Fit `branch` from `starts`. If that finds a better basin, refit every branch there."""
        previous_cost = self.get_best_branch(branch.is_present).best_cost
        self.fit_branch(branch, starts)
        if branch.best_cost < previous_cost - _NEGLIGIBLE_GAIN * self.noise.error_scale**2:
            self._fit_outer_branches(branch.archive.points[:1])

    def _search_null_hypothesis(self) -> FloatArray:
        """The best minima without the layer that random starts reach."""
        evaluator, count = self._sample_evaluator, _NULL_SEARCH_FIT_COUNT
        schedules = ContinuationSchedules(evaluator)
        points, costs = minimize_batch(
            evaluator,
            self._randomize(evaluator.space.sample_uniform(count, self._rng), count),
            schedules.stages,
            self.branches[-1].bounds,
            stage_mask=schedules.get_stage_mask(RANDOM_START_SCHEDULES, count),
        )
        return points[np.argsort(costs)[:3]]
