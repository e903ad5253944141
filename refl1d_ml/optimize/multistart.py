"""The global search: batches of local fits from random starts, networks' starts, and mutations of the best minima."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.optimize import continuation
from refl1d_ml.optimize.defect_correction import Minimum, evaluate_reference
from refl1d_ml.optimize.discrete import iter_discrete_profiles
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch
from refl1d_ml.optimize.minima_archive import MinimaArchive
from refl1d_ml.optimize.mutations import MutationOperators
from refl1d_ml.optimize.population import FITS_PER_PARAMETER, MAX_ARCHIVE_SIZE, MIN_FIT_COUNT, Population

INITIAL_BATCH_SIZE = 64
BATCH_GROWTH = 1 / 4  # the size of a late batch, as a fraction of all earlier fits
NETWORK_FRACTIONS = (0.88, 0.4)  # of the first batch, and of later ones
CORRELATED_NETWORK_FACTOR = 0.6  # on those fractions, for networks with one point estimate
MUTATION_FRACTION = 3 / 4  # of the remaining starts, after the first batch
MIN_UNGUIDED_BATCH_COUNT = 1.4  # so that every search without the general network tries mutations
STEPS_PER_FIT = 35
# Budgets count `Evaluator.operation_count` and not time, so that a seed repeats a fit.
MAX_POPULATION_OPERATIONS = 20e6
MAX_BATCH_OPERATIONS = 1e6  # so that a slow model reports progress about once a second
SECANT_BATCH_FACTOR = 4  # most secant steps take one evaluation, and processes need many fits to share
MIN_BINNED_OPERATIONS = 700  # for one step of each fit so far; a shorter search does not repay setting up the bins
TRANSFERRED_MINIMUM_COUNT = 6
MAX_POPULATIONS = 3  # besides those that a severe misfit or interchangeable layers require


class StartGenerator(Protocol):
    @property
    def draws_independent_samples(self) -> bool:
        """Whether its starts cover all plausible minima, unlike a point estimate's, so that each hit counts."""

    def generate_starts(self, count: int, rng: np.random.Generator) -> FloatArray:
        """(count, coordinate), within the ranges."""


class MultistartSearch:
    """Archives its lowest local minima in `points` (minimum, coordinate) and `costs`, the best first."""

    def __init__(
        self,
        evaluator: Evaluator,
        rng: np.random.Generator,
        should_stop: StopCallback = lambda: False,
        on_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self.evaluator, self.rng, self.should_stop, self._on_batch = evaluator, rng, should_stop, on_batch
        self.schedules, self.mutations = continuation.ContinuationSchedules(evaluator), MutationOperators(evaluator)
        self.archive = MinimaArchive(evaluator.space.coordinate_count, MAX_ARCHIVE_SIZE)
        self.fit_count = 0
        self._bounds = evaluator.space.get_bounds()
        self._reference_minima: dict[bytes, Minimum] = {}

    @property
    def points(self) -> FloatArray:
        return self.archive.points

    @property
    def costs(self) -> FloatArray:
        return self.archive.costs

    def run(self, starts: FloatArray, generators: Sequence[StartGenerator] = ()) -> bool:
        """Search until the best minimum is confirmed or the budget is spent. Returns whether it was confirmed.

        A minimum is confirmed if its population has converged, or if two populations reach it. The general network
        can agree with itself on a wrong minimum, so interchangeable layers need a population without it. A severe
        misfit needs two more of those, and counts only the ones that reach the minimum.
        """
        best_cost, is_confirmed, has_severe_misfit = np.inf, False, False
        unguided_costs: list[float] = []
        for population_count in itertools.count(1):
            population = self._run_population(starts, generators)
            if population.statistics is None or self.should_stop():
                return False
            cost, tolerance = population.archive.best_cost, population.cost_tolerance
            if cost < best_cost - tolerance:
                best_cost, is_confirmed = cost, population.has_converged
                has_severe_misfit = population.statistics.has_severe_misfit(self.mutations.has_wide_ranges)
            elif cost <= best_cost + tolerance:
                is_confirmed = True
            unguided_costs += [] if population.is_guided else [cost]
            required_count = 2 * has_severe_misfit + self.mutations.has_interchangeable_layers
            max_cost = best_cost + tolerance if has_severe_misfit else np.inf
            if is_confirmed and sum(cost <= max_cost for cost in unguided_costs) >= required_count:
                break
            is_too_slow = population.fit_count < population.required_fit_count
            if is_too_slow or population_count >= MAX_POPULATIONS + required_count:
                break
            if required_count:
                generators = [generator for generator in generators if not generator.draws_independent_samples]
            starts = starts[:0]
        return is_confirmed

    def run_local_fits(self, starts: FloatArray, schedules: continuation.ScheduleSequence) -> FloatArray:
        """Archive the minima from `starts`, outside any population, and return their costs."""
        if not len(starts):
            return np.empty(0)
        stages, mask = self.schedules.stages, self.schedules.get_stage_mask(schedules, len(starts))
        points, costs = minimize_batch(self.evaluator, starts, stages, self._bounds, self.should_stop, mask)
        if costs[best := [int(np.argmin(costs))]] < self.archive.best_cost - 0.1:
            points[best], costs[best] = self._refine_point(points[best])
        self._update_archive(points, costs)
        if len(self.costs):
            self._on_batch()
        return costs

    def transfer_to(self, evaluator: Evaluator) -> MultistartSearch:
        """A search on another evaluator of the same problem, whose archive has the best minima of this one."""
        search = MultistartSearch(evaluator, self.rng, self.should_stop, self._on_batch)
        search.fit_count, stages = self.fit_count, make_refinement_stages(evaluator.residual_transform)
        starts = self.archive.get_distinct_minima(TRANSFERRED_MINIMUM_COUNT)
        if self.evaluator.callback_names:  # converging a poor minimum takes hundreds of drawings
            starts = starts[self.evaluator.compute_cost(starts, constrained=False) <= 2 * self.costs[0] + 1]
        search._update_archive(*minimize_batch(evaluator, starts, stages, self._bounds, self.should_stop))
        return search

    def evaluate_reference(self, point: FloatArray) -> Minimum:
        """Cached, since one evaluation by refl1d costs as much as several local fits."""
        if (key := point.tobytes()) not in self._reference_minima:
            self._reference_minima[key] = evaluate_reference(self.evaluator, point)
        return self._reference_minima[key]

    def _run_population(self, starts: FloatArray, generators: Sequence[StartGenerator]) -> Population:
        evaluator = self.evaluator
        is_guided = any(generator.draws_independent_samples for generator in generators)
        population = Population(evaluator, self.mutations.fringe_count, is_guided, self.mutations.has_wide_ranges)
        base_size = FITS_PER_PARAMETER * evaluator.space.coordinate_count / population.gain if generators else np.inf
        base_size = int(np.clip(base_size, MIN_FIT_COUNT, INITIAL_BATCH_SIZE))
        min_fit_count = base_size * (1 if is_guided else MIN_UNGUIDED_BATCH_COUNT)
        fit_operations = STEPS_PER_FIT * evaluator.operation_count
        max_size = max(MAX_BATCH_OPERATIONS / fit_operations, 4)
        max_size *= SECANT_BATCH_FACTOR if evaluator.fallback_reason or evaluator.callback_names else 1
        max_fit_count = max(int(MAX_POPULATION_OPERATIONS / fit_operations), MIN_FIT_COUNT)
        while True:
            required_count = max(population.required_fit_count, min_fit_count)
            if (remaining_count := min(required_count, max_fit_count) - population.fit_count) <= 0:
                return population
            # Small batches cost more for each fit, and are worth it only while the next may end the search.
            size = max(
                base_size, BATCH_GROWTH * population.fit_count, INITIAL_BATCH_SIZE * min(3 * population.hit_fraction, 1)
            )
            size = max(remaining_count, base_size / 2) if remaining_count < 1.5 * size else size
            self._run_batch(population, int(min(size, max_size)), starts, generators)
            starts = starts[:0]
            if self.should_stop():
                return population

    def _run_batch(
        self, population: Population, count: int, user_starts: FloatArray, generators: Sequence[StartGenerator]
    ) -> None:
        evaluator, rng = self.evaluator, self.rng
        # Where a network's starts agree, more of them add no information, and only mutations can refute them.
        network_fraction = NETWORK_FRACTIONS[population.fit_count > 0] * (1 - population.hit_fraction) ** 2
        network_fraction *= 1 if population.is_guided else CORRELATED_NETWORK_FACTOR
        network_count = int(network_fraction * count / len(generators)) if generators else 0
        other_count = count - network_count * len(generators)
        mutation_count = int(other_count * MUTATION_FRACTION) if len(population.archive) else 0
        groups: list[tuple[FloatArray, continuation.ScheduleSequence]] = [
            (
                self.mutations.random_starts.generate_starts(other_count - mutation_count, rng),
                continuation.RANDOM_START_SCHEDULES,
            )
        ]
        groups += [
            (generator.generate_starts(network_count, rng), continuation.GENERAL_NETWORK_SCHEDULES)
            for generator in generators
            if generator.draws_independent_samples and network_count
        ]
        independent_count = sum(len(points) for points, _ in groups)
        groups += [
            (generator.generate_starts(network_count, rng), continuation.TRAINED_NETWORK_SCHEDULES)
            for generator in generators
            if not generator.draws_independent_samples
        ]
        if mutation_count:
            mutations = self.mutations.generate_mutations(population.get_parents(), mutation_count, rng)
            groups.append((mutations, continuation.MUTATION_SCHEDULES))
        schedules = continuation.USER_START_SCHEDULES
        groups.append((np.repeat(user_starts, len(schedules), axis=0), schedules))
        starts = np.vstack([points for points, _ in groups])
        mask = np.vstack([self.schedules.get_stage_mask(sequence, len(points)) for points, sequence in groups])
        may_bin = continuation.select_binned_fits(len(starts))
        may_bin &= (self.fit_count + len(starts)) * evaluator.operation_count > MIN_BINNED_OPERATIONS
        may_bin[len(starts) - len(groups[-1][0]) :] = False  # binning could move a user's start out of a narrow basin
        points, costs = minimize_batch(
            evaluator, starts, self.schedules.stages, self._bounds, self.should_stop, mask, may_bin
        )

        best = [int(np.argmin(costs))]
        if costs[best] < population.archive.best_cost - population.cost_tolerance / 10:
            points[best], costs[best] = self._refine_point(points[best])
        population.add_minima(points, costs, independent_count, count - mutation_count - independent_count)
        self._update_archive(points, costs)
        if len(self.costs):
            self._on_batch()

    def _refine_point(self, start: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Converge `start` (1, coordinate), over its integer parameters too."""
        evaluator, transform = self.evaluator, self.evaluator.residual_transform
        point, cost = minimize_batch(
            evaluator, start, make_refinement_stages(transform), self._bounds, self.should_stop
        )
        for _, points, costs in iter_discrete_profiles(evaluator, point[0], transform, self.should_stop):
            if costs.min() < cost[0] - 1e-3 * (1 + abs(cost[0])):
                return self._refine_point(points[[np.argmin(costs)]])
        return point, cost

    def _update_archive(self, points: FloatArray, costs: FloatArray) -> None:
        self.fit_count += len(points)
        self.archive.add_minima(points[is_finite := np.isfinite(costs)], costs[is_finite])
