"""The search for the joint minimum of many curves, from their separate minima."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
from scipy.special import chdtrc

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.forward.subproblem import map_evaluators
from refl1d_ml.optimize.block_solver import (
    JointMinimum,
    SubproblemState,
    compute_total_cost,
    minimize_jointly,
    minimize_locals,
)
from refl1d_ml.optimize.defect_correction import evaluate_reference, project_to_feasible
from refl1d_ml.optimize.distinct_minima import CONFIDENCE, get_cost_window
from refl1d_ml.optimize.minima_archive import get_cost_tolerance
from refl1d_ml.optimize.multistart import MultistartSearch, StartGenerator

CANDIDATE_COUNT = 6  # Starting values of the shared parameters.
TRIAL_CURVE_COUNT = 10  # Each candidate is minimized on this many curves,
RANKING_CURVE_COUNT = 48  # and the results are compared on this many.
EXPECTED_SEARCH_COUNT = 32  # New global searches of single curves, if the curves agree.
MAX_STARTS = 3  # Of the whole series.
MAX_ROUNDS = 4
MAX_DEFECT_CORRECTIONS = 4
SIGNIFICANCE = 0.01
_SEARCH_BATCH_SIZE = 256  # Global searches that are in memory at once.
_PROJECTION_PASSES = 20
_MIN_IMPROVEMENT = 0.05  # Of one curve's cost; less is rounding, not another minimum.
_DISTINCT_DISTANCE = 0.01
_MAX_EXCESS_COST = 25.0  # Of a start over the best one, before the curves are searched again.

type GeneratorFinder = Callable[[Evaluator], Sequence[StartGenerator]]


@dataclass(frozen=True, eq=False)
class SeparateFit:
    state: SubproblemState  # At its best minimum.
    minima: FloatArray  # (minimum, coordinate): the best one, and those that fit about as well
    variance: float  # The square of its error scale.
    has_settled: bool

    def compute_p_value(self, state: SubproblemState) -> float:
        """The probability of `state`'s cost, or a higher one, if the true values of the shared parameters are its."""
        excess = max(state.cost - self.state.cost, 0)
        return float(chdtrc(max(len(state.subproblem.shared_indices), 1), 2 * excess / self.variance))


class JointSearch:
    """Keeps the joint minima that it has found in `minima`, the best first."""

    def __init__(
        self,
        fits: Sequence[SeparateFit],
        find_generators: GeneratorFinder,
        rng: np.random.Generator,
        should_stop: StopCallback = lambda: False,
        expected_search_count: float = EXPECTED_SEARCH_COUNT,
    ) -> None:
        self.fits, self._find_generators, self._rng, self._should_stop = fits, find_generators, rng, should_stop
        self.minima: list[JointMinimum] = []
        self.fit_count = 0  # The local fits of its global searches.
        self._is_confirmed: dict[JointMinimum, bool] = {}
        # A separate fit bounds its curve's cost from below, so a long series searches only the curves far above it.
        self._search_level = max(SIGNIFICANCE, expected_search_count / len(fits))

    @property
    def has_confirmed_locals(self) -> bool:
        """Whether the best minimum has converged, and each curve is in its best minimum at those shared values."""
        return self.minima[0].has_converged and self._is_confirmed[self.minima[0]]

    def run(self, user_candidates: Sequence[FloatArray] = ()) -> None:
        fits, candidates = self.fits, [*_list_candidates(self.fits), *user_candidates]
        for start in self._select_starts(candidates):
            self._add_distinct_minimum(start)
        p_values = [fit.compute_p_value(state) for fit, state in zip(fits, self.minima[0].states, strict=True)]
        if len(candidates) > 1 and np.mean(np.less(p_values, SIGNIFICANCE)) > 5 * SIGNIFICANCE:
            # Either the curves disagree, or local minima misled `_select_starts`. Compare again, now with searches.
            subset = _select_evenly(fits, TRIAL_CURVE_COUNT)
            trials = [self._minimize_with_search(subset, shared, SIGNIFICANCE)[0] for shared in candidates]
            self._add_distinct_minimum(min(trials, key=lambda trial: trial.cost).shared)

    def add_minimum(self, shared: FloatArray) -> JointMinimum:
        """Minimizes from these shared values."""
        minimum, self._is_confirmed[minimum] = self._minimize_with_search(self.fits, shared, self._search_level)
        self.minima = sorted([*self.minima, minimum], key=lambda minimum: minimum.cost)
        return minimum

    def list_other_minima(self, variance: float, confidence: float = CONFIDENCE) -> list[JointMinimum]:
        """Those within the joint confidence region of the best minimum's shared values."""
        best, *others = self.minima
        max_cost = best.cost + get_cost_window(len(best.shared), variance, confidence)
        return [minimum for minimum in others if minimum.cost < max_cost]

    def _add_distinct_minimum(self, shared: FloatArray) -> None:
        if all(_is_distinct(shared, minimum.shared) for minimum in self.minima):
            self.add_minimum(shared)

    def _minimize_from_separate(self, fits: Sequence[SeparateFit], shared: FloatArray) -> list[SubproblemState]:
        return minimize_locals([fit.state for fit in fits], shared, [fit.minima for fit in fits], self._should_stop)

    def _select_starts(self, candidates: Sequence[FloatArray]) -> list[FloatArray]:
        """The minima of a few curves that fit a larger sample best, or almost as well."""
        trial_fits, fits = (_select_evenly(self.fits, count) for count in (TRIAL_CURVE_COUNT, RANKING_CURVE_COUNT))
        starts: list[FloatArray] = []
        for candidate in candidates:
            states = self._minimize_from_separate(trial_fits, candidate)
            shared = minimize_jointly(states, candidate, self._should_stop).shared
            if all(_is_distinct(shared, other) for other in starts):
                starts.append(shared)
        if len(starts) == 1:
            return starts
        weights = [1 / fit.variance for fit in fits]
        costs = np.array([[state.cost for state in self._minimize_from_separate(fits, x)] for x in starts]) @ weights
        return [starts[i] for i in np.argsort(costs)[:MAX_STARTS] if costs[i] <= costs.min() + _MAX_EXCESS_COST]

    def _minimize_with_search(
        self, fits: Sequence[SeparateFit], shared: FloatArray, search_level: float
    ) -> tuple[JointMinimum, bool]:
        """With other shared values, a curve's best local minimum may be another one than in its separate fit.

        A curve gets a global search if its p-value is below `search_level`, and again if the shared values have moved
        and it is below SIGNIFICANCE. Also returns whether the minimum of every curve has been confirmed.
        """
        minimum = JointMinimum(self._minimize_from_separate(fits, shared), shared, np.inf)
        is_confirmed = np.array([fit.has_settled for fit in fits])
        searched_values = np.tile(shared, (len(fits), 1))  # The shared values of each subproblem's last search.
        for round_index in range(MAX_ROUNDS):
            states, shared, starts = minimum.states, minimum.shared, []
            for index, (fit, state) in enumerate(zip(fits, states, strict=True)):
                neighbors = [other.point for other in states[max(index - 1, 0) : index + 2]]
                own_minima = list(fit.minima) if round_index else []
                starts.append(np.array([*own_minima, *(item for item in neighbors if len(item) == len(state.point))]))
            trials = minimize_locals(states, shared, starts, self._should_stop)
            p_values = np.array([fit.compute_p_value(trial) for fit, trial in zip(fits, trials, strict=True)])
            has_moved = (np.abs(searched_values - shared) > _DISTINCT_DISTANCE).any(axis=1)
            is_searched = ~is_confirmed | (
                has_moved & (p_values < SIGNIFICANCE) if round_index else p_values < search_level
            )
            searched_values[is_searched] = shared
            indices = np.flatnonzero(is_searched).tolist()
            items = [(fits[i], trials[i], rng) for i, rng in zip(indices, self._rng.spawn(len(indices)), strict=True)]
            results = _search_locals(items, shared, self._find_generators, self._should_stop)
            for index, result in zip(indices, results, strict=True):
                trials[index], is_confirmed[index], fit_count = result
                self.fit_count += fit_count
            reductions = [state.cost - trial.cost for state, trial in zip(states, trials, strict=True)]
            if round_index and not max(reductions) > _MIN_IMPROVEMENT:
                break
            minimum = minimize_jointly(trials, shared, self._should_stop)
        return minimum, bool(is_confirmed.all())


def _search_locals(
    items: Sequence[tuple[SeparateFit, SubproblemState, np.random.Generator]],
    shared: FloatArray,
    find_generators: GeneratorFinder,
    should_stop: StopCallback,
) -> list[tuple[SubproblemState, bool, int]]:
    """For each subproblem at `shared`: its lowest minimum, whether that is confirmed, and the fit count."""
    if len(items) > _SEARCH_BATCH_SIZE:
        batches = batched(items, _SEARCH_BATCH_SIZE, strict=False)
        return [result for batch in batches for result in _search_locals(batch, shared, find_generators, should_stop)]
    states = [state for _, state, _ in items]
    if should_stop():
        return [(state, False, 0) for state in states]
    generators = [find_generators(state.evaluator) for state in states]
    searches = [MultistartSearch(_fix_shared_parameters(state), rng, should_stop) for _, state, rng in items]

    def run_search(index: int) -> bool:
        search = searches[index]
        return not len(states[index].subproblem.local_indices) or search.run(search.points[:0], generators[index])

    has_settled = map_evaluators(run_search, [search.evaluator for search in searches])
    starts = [np.vstack([search.points[:1], state.point])[:1] for search, state in zip(searches, states, strict=True)]
    results = []
    for index, found in enumerate(minimize_locals(states, shared, starts, should_stop)):
        fit, state, _ = items[index]
        tolerance = get_cost_tolerance(fit.state.cost)
        if found.cost > state.cost + tolerance:  # The search has missed a known minimum.
            is_confirmed = fit.has_settled and fit.compute_p_value(state) > SIGNIFICANCE
        else:
            is_confirmed = has_settled[index] or found.cost > state.cost - tolerance
        results.append((found if found.cost < state.cost else state, is_confirmed, searches[index].fit_count))
    return results


def _fix_shared_parameters(state: SubproblemState) -> Evaluator:
    """The subproblem's evaluator, with limits that fix the shared parameters. Its coordinates are unchanged."""
    evaluator, space, indices = copy.copy(state.evaluator), state.evaluator.space, state.subproblem.shared_indices
    limits = space.limits.copy()
    # Shared values that violate a constraint even slightly would leave the search no feasible point.
    limits[:, indices] = space.denormalize(project_to_feasible(evaluator, state.point))[indices]
    evaluator.space = replace(space, limits=limits)
    return evaluator


def _is_distinct(shared: FloatArray, other: FloatArray) -> bool:
    return bool((np.abs(shared - other) > _DISTINCT_DISTANCE).any())


def _select_evenly(fits: Sequence[SeparateFit], count: int) -> list[SeparateFit]:
    return [fits[index] for index in np.unique(np.linspace(0, len(fits) - 1, count).round().astype(int))]


def _list_candidates(fits: Sequence[SeparateFit]) -> list[FloatArray]:
    """Starting values for the shared parameters: the median of the separate values, and some that are far from it."""
    tables = []  # For each fit, (minimum, shared), with NaN for the parameters that its curve does not have.
    for fit in fits:
        subproblem = fit.state.subproblem
        tables.append(np.full((len(fit.minima), subproblem.shared_count), np.nan))
        tables[-1][:, subproblem.shared_columns] = fit.minima[:, subproblem.shared_indices]
    candidates = [np.nanmedian([table[0] for table in tables], axis=0)]
    values = np.where(np.isnan(values := np.vstack(tables)), candidates[0], values)
    while len(candidates) < CANDIDATE_COUNT:
        distances = np.min([np.abs(values - candidate).max(axis=1, initial=0) for candidate in candidates], axis=0)
        if distances.max() < _DISTINCT_DISTANCE:
            break
        # The weighted median favors clusters of values over single outliers.
        order = np.argsort(distances)
        candidates.append(values[order[np.searchsorted(np.cumsum(distances[order]), distances.sum() / 2)]])
    return candidates


def apply_joint_defect_correction(minimum: JointMinimum, should_stop: StopCallback = lambda: False) -> JointMinimum:
    """As for one curve: the kernel's residuals get the offset that makes them the reference's at the current point."""
    best = _evaluate_references(minimum)
    for _ in range(MAX_DEFECT_CORRECTIONS):
        trial = _evaluate_references(minimize_jointly(best.states, best.shared, should_stop))
        reduction = best.cost - trial.cost
        best = trial if reduction > 0 else best
        if not reduction > 1e-3 * len(best.states):
            break
    return replace(best, has_converged=minimum.has_converged)


def _evaluate_references(minimum: JointMinimum) -> JointMinimum:
    """Alternating projections make every subproblem feasible at common shared values.

    The first passes move only local parameters, which costs least; the later ones also move the shared values.
    """
    shared, points = minimum.shared.copy(), [state.point.copy() for state in minimum.states]
    subproblems = [state.subproblem for state in minimum.states]
    for pass_index in range(2 * _PROJECTION_PASSES):
        for subproblem, point in zip(subproblems, points, strict=True):
            point[subproblem.shared_indices] = shared[subproblem.shared_columns]
            point[:] = project_to_feasible(subproblem.evaluator, point)
        distances = [
            np.abs(point[subproblem.shared_indices] - shared[subproblem.shared_columns]).sum()
            for subproblem, point in zip(subproblems, points, strict=True)
        ]
        if not distances[farthest := int(np.argmax(distances))] > 0:
            break
        if pass_index >= _PROJECTION_PASSES:
            shared[subproblems[farthest].shared_columns] = points[farthest][subproblems[farthest].shared_indices]
    states = [
        SubproblemState.from_minimum(subproblem, evaluate_reference(subproblem.evaluator, point))
        for subproblem, point in zip(subproblems, points, strict=True)
    ]
    return JointMinimum(states, shared, compute_total_cost(states))
