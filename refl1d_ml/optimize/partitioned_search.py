"""The global search of one problem with many curves.

It searches each subproblem alone, and then the shared values with `JointSearch`. A single curve may say little about
the shared values, so an independent search of a few subproblems together must confirm them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.partitioned_evaluator import PartitionedEvaluator
from refl1d_ml.forward.subproblem import map_evaluators
from refl1d_ml.optimize.block_search import GeneratorFinder, JointSearch, SeparateFit, apply_joint_defect_correction
from refl1d_ml.optimize.block_solver import JointMinimum, SubproblemState, minimize_jointly, minimize_locals
from refl1d_ml.optimize.defect_correction import Minimum, apply_defect_correction, evaluate_reference
from refl1d_ml.optimize.distinct_minima import MAX_SOLUTIONS, filter_by_barrier, find_distinct_minima, get_cost_window
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch
from refl1d_ml.optimize.minima_archive import get_cost_tolerance
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.optimize.refinement import refine_search

SUBSET_SIZES = (2, 3, 3, 4)  # The subproblems in each attempt to confirm the shared values.


class PartitionedSearch(MultistartSearch):
    """Its archive has the best minimum and those that fit about as well, which `minima` has on the reference."""

    evaluator: PartitionedEvaluator
    minima: Sequence[Minimum] = ()

    def search_subproblems(self, starts: FloatArray, find_generators: GeneratorFinder) -> bool:
        """As `run`, with the networks of each subproblem. There must be a start."""
        fits = self._fit_separately(starts, find_generators)
        # An error in one separate fit is an error of the whole, so every subproblem is searched a second time.
        joint = JointSearch(fits, find_generators, self.rng, self.should_stop, expected_search_count=np.inf)
        joint.run(list(starts[:, self.evaluator.partition.shared_indices]))
        self._set_archive([self._join(joint.minima[0].states)])
        has_settled = self._confirm_shared_values(joint, find_generators) and joint.has_confirmed_locals
        self.fit_count += joint.fit_count
        best = apply_joint_defect_correction(joint.minima[0], self.should_stop)
        variance = _estimate_variance(self.evaluator, best.cost)
        points = self._find_distinct_points(joint, best, variance)
        if violation_count := int(np.sum(self.evaluator.prior.evaluate(points[:1])[1] < 0)):
            # No subproblem has the constraints between subproblems, so `best.cost` is a lower bound.
            self.minima = sorted(map(self._enforce_constraints, points), key=lambda minimum: minimum.nllf)
            has_settled &= self.minima[0].nllf < best.cost + get_cost_window(violation_count, variance, 0.9999)
        else:
            self.minima = sorted(map(self.evaluate_reference, points), key=lambda minimum: minimum.nllf)
        self._set_archive([minimum.point for minimum in self.minima])
        return has_settled

    def _set_archive(self, points: list[FloatArray]) -> None:
        # In the reference's order, which the kernel's costs may not have.
        self.archive.points = np.array(points)
        self.archive.costs = self.evaluator.compute_cost(self.points, constrained=False)
        self._on_batch()

    def _join(self, states: list[SubproblemState]) -> FloatArray:
        point = self.evaluator.space.get_center()
        for state, indices in zip(states, self.evaluator.coordinate_indices, strict=True):
            point[indices] = state.point
        return point

    def _fit_separately(self, starts: FloatArray, find_generators: GeneratorFinder) -> list[SeparateFit]:
        evaluators = [subproblem.evaluator for subproblem in self.evaluator.subproblems]
        local_starts = [starts.take(indices, axis=1) for indices in self.evaluator.coordinate_indices]
        generators = list(map(find_generators, evaluators))
        searches = [
            MultistartSearch(evaluator, rng, self.should_stop)
            for evaluator, rng in zip(evaluators, self.rng.spawn(len(evaluators)), strict=True)
        ]
        has_settled = map_evaluators(
            lambda index: not self.should_stop() and searches[index].run(local_starts[index], generators[index]),
            evaluators,
        )
        fits = []
        for index, subproblem in enumerate(self.evaluator.subproblems):
            search, is_settled = refine_search(searches[index], has_settled[index], generators[index])
            self.fit_count += search.fit_count
            evaluator, first_start = search.evaluator, local_starts[index][0]
            minima = find_distinct_minima(search) if len(search.costs) else [evaluate_reference(evaluator, first_start)]
            state = SubproblemState.from_minimum(replace(subproblem, evaluator=evaluator), minima[0])
            variance = _estimate_variance(evaluator, state.cost)
            fits.append(SeparateFit(state, np.array([minimum.point for minimum in minima]), variance, is_settled))
        self.evaluator.set_subproblem_evaluators([fit.state.evaluator for fit in fits])
        return fits

    def _confirm_shared_values(self, joint: JointSearch, find_generators: GeneratorFinder) -> bool:
        """Whether the search of a subset finds nothing better than the best minimum, or leads back to it."""
        if not len(joint.minima[0].shared):
            return True
        for size in SUBSET_SIZES:
            best = joint.minima[0]
            if self.should_stop() or not np.isfinite(best.cost):
                break
            # Wrong shared values show most in the subproblems that fit much better alone.
            excesses = [
                max(state.cost - fit.state.cost, 0) / fit.variance + 1
                for fit, state in zip(joint.fits, best.states, strict=True)
            ]
            indices = self.rng.choice(len(excesses), size, replace=False, p=np.divide(excesses, sum(excesses))).tolist()
            states = [best.states[index] for index in indices]
            found = self._search_subset(indices, best, find_generators)
            expected = minimize_jointly(states, best.shared, self.should_stop)
            tolerance = get_cost_tolerance(expected.cost)
            if abs(found.cost - expected.cost) < tolerance:
                return True
            if found.cost < expected.cost and abs(joint.add_minimum(found.shared).cost - best.cost) < tolerance:
                return True
        return False

    def _search_subset(self, indices: list[int], best: JointMinimum, find_generators: GeneratorFinder) -> JointMinimum:
        """The lowest minimum of these subproblems together, from a search that does not start at `best`."""
        whole = self.evaluator
        problem = whole.partition.build_subproblem(indices)
        evaluator = build_evaluator(problem, whole.core_count)
        search = MultistartSearch(evaluator, self.rng, self.should_stop)
        search.run(search.points, find_generators(evaluator))
        self.fit_count += search.fit_count
        point = self._join(best.states)
        if len(search.points):
            point[whole.partition.get_parameter_indices(problem)] = search.points[0, evaluator.space.parameter_slice]
        states = [replace(best.states[index], point=point[whole.coordinate_indices[index]]) for index in indices]
        return minimize_jointly(states, point[whole.partition.shared_indices], self.should_stop)

    def _find_distinct_points(self, joint: JointSearch, best: JointMinimum, variance: float) -> FloatArray:
        """(minimum, coordinate): `best`, and the minima of about its cost with other shared values or local ones."""
        point = self._join(best.states)
        others = [self._join(minimum.states) for minimum in joint.list_other_minima(variance)]
        points = _select_separated(self.evaluator, point, others, variance)
        for fit, state, indices in zip(joint.fits, best.states, self.evaluator.coordinate_indices, strict=True):
            if len(fit.minima) > 1 and len(points) < MAX_SOLUTIONS - 1:
                minima = minimize_locals(
                    [state] * len(fit.minima), best.shared, list(fit.minima[:, None]), self.should_stop
                )
                limit = state.cost + get_cost_window(len(state.subproblem.local_indices), variance)
                others = [minimum.point for minimum in minima if minimum.cost < limit]
                for other in _select_separated(state.evaluator, state.point, others, variance):
                    points.append(point.copy())
                    points[-1][indices] = other
        return np.array([point, *points][:MAX_SOLUTIONS])

    def _enforce_constraints(self, point: FloatArray) -> Minimum:
        evaluator = self.evaluator
        stages, bounds = make_refinement_stages(evaluator.residual_transform), evaluator.space.get_bounds()
        (point,), _ = minimize_batch(evaluator, point[None], stages, bounds, self.should_stop)
        return apply_defect_correction(evaluator, evaluate_reference(evaluator, point), self.should_stop)


def find_best_minimum(search: MultistartSearch, evaluator: Evaluator, start: FloatArray) -> Minimum:
    """A search like `search`, but without networks, on another evaluator of any kind."""
    if isinstance(evaluator, PartitionedEvaluator):
        search = PartitionedSearch(evaluator, search.rng, search.should_stop)
        search.search_subproblems(start[None], lambda _: ())
        return search.minima[0]
    search = MultistartSearch(evaluator, search.rng, search.should_stop)
    search.run(start[None])
    return find_distinct_minima(search)[0]


def _select_separated(
    evaluator: Evaluator, best: FloatArray, others: list[FloatArray], variance: float
) -> list[FloatArray]:
    """Those of `others` that a barrier in the cost separates from `best` and from each other."""
    if not others:
        return []
    points = np.array([best, *others])
    costs = evaluator.compute_cost(points, constrained=False)
    return list(filter_by_barrier(evaluator, points, np.maximum(costs, costs[0]), variance)[1:])


def _estimate_variance(evaluator: Evaluator, cost: float) -> float:
    """χ² per degree of freedom, and at least 1."""
    return max(2 * cost / max(len(evaluator.data) - evaluator.space.parameter_count, 1), 1.0)
