"""The global search: batches of local fits from random starts, networks' starts, and mutations of the best minima."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.optimize import continuation, termination
from refl1d_ml.optimize.defect_correction import Minimum, evaluate_reference
from refl1d_ml.optimize.discrete import iter_discrete_profiles
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch
from refl1d_ml.optimize.mutations import MutationOperators
from refl1d_ml.optimize.population import Population

INITIAL_BATCH_SIZE = 64
MAX_BATCH_OPERATIONS = 1e6  # so that a slow model reports progress about once a second
SECANT_BATCH_FACTOR = 4  # most secant steps take one evaluation, and processes need many fits to share
MIN_BINNED_OPERATIONS = 700  # for one step of each fit so far; a shorter search does not repay setting up the bins
MAX_ARCHIVE_SIZE = 256
TRANSFERRED_MINIMUM_COUNT = 6
MAX_POPULATIONS = 3
MAX_MISFIT_POPULATIONS = 4


class StartGenerator(Protocol):
    @property
    def draws_independent_samples(self) -> bool:
        """Whether its starts cover all plausible minima, so that each hit counts."""

    def generate_starts(self, count: int, rng: np.random.Generator) -> FloatArray:
        """(count, coordinate)"""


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
        self.points: FloatArray = np.empty((0, evaluator.space.coordinate_count))
        self.costs: FloatArray = np.empty(0)
        self.fit_count = 0
        self._bounds = evaluator.space.get_bounds()
        self._reference_minima: dict[bytes, Minimum] = {}

    def run(self, starts: FloatArray, generators: Sequence[StartGenerator] = ()) -> bool:
        """Search until the best minimum is confirmed or the budget is spent. Returns whether it was confirmed.

        A population confirms its minimum if it hit it twice or its residuals are noise. A minimum is also confirmed
        when two populations reach it. The general network can agree with itself on a wrong minimum, so
        interchangeable layers need a population without it, and a severe misfit two, and two that agree.
        """
        best_cost, hit_count, is_confirmed, unguided_count = np.inf, 0, False, 0
        for index in range(MAX_MISFIT_POPULATIONS):
            population = self._run_population(starts, generators)
            if population.statistics is None or self.should_stop():
                return False
            unguided_count += population.config is termination.RANDOM_START_CONFIG
            if population.best_cost < best_cost - 2 * population.cost_tolerance:
                best_cost, hit_count, is_confirmed = population.best_cost, 1, population.has_converged
                has_severe_misfit = termination.has_severe_misfit(population.statistics, self.mutations.has_wide_ranges)
            elif population.best_cost <= best_cost + 2 * population.cost_tolerance:
                hit_count, is_confirmed = hit_count + 1, True
            is_last = index + 1 >= (MAX_MISFIT_POPULATIONS if has_severe_misfit else MAX_POPULATIONS)
            is_last |= population.fit_count < population.required_fit_count  # too slow for a complete population
            required_count = 2 if has_severe_misfit else int(self.mutations.has_interchangeable_layers)
            if required_count:
                generators = [generator for generator in generators if not generator.draws_independent_samples]
            if is_last or (is_confirmed and min(hit_count, unguided_count) >= required_count):
                break
            starts = starts[:0]
        return is_confirmed

    def run_local_fits(self, starts: FloatArray, schedules: continuation.ScheduleSequence) -> FloatArray:
        """Archive the minima from `starts`, outside any population, and return their costs."""
        if not len(starts):
            return np.empty(0)
        stages, mask = self.schedules.stages, self.schedules.get_stage_mask(schedules, len(starts))
        points, costs = minimize_batch(self.evaluator, starts, stages, self._bounds, self.should_stop, mask)
        if costs[best := [int(np.argmin(costs))]] < self.costs.min(initial=np.inf) - 0.1:
            points[best], costs[best] = self._refine_point(points[best])
        self._update_archive(points, costs)
        if len(self.costs):
            self._on_batch()
        return costs

    def transfer_to(self, evaluator: Evaluator) -> MultistartSearch:
        """A search on another evaluator of the same problem, whose archive has the best minima of this one."""
        search = MultistartSearch(evaluator, self.rng, self.should_stop, self._on_batch)
        search.fit_count, stages = self.fit_count, make_refinement_stages(evaluator.residual_transform)
        starts = self.get_distinct_points(TRANSFERRED_MINIMUM_COUNT)
        if self.evaluator.callback_names:  # converging a poor minimum takes hundreds of drawings
            starts = starts[self.evaluator.compute_cost(starts, constrained=False) <= 2 * self.costs[0] + 1]
        search._update_archive(*minimize_batch(evaluator, starts, stages, self._bounds, self.should_stop))
        return search

    def evaluate_reference(self, point: FloatArray) -> Minimum:
        """Cached, since one evaluation by refl1d costs as much as several local fits."""
        if (key := point.tobytes()) not in self._reference_minima:
            self._reference_minima[key] = evaluate_reference(self.evaluator, point)
        return self._reference_minima[key]

    def get_distinct_points(self, max_count: int) -> FloatArray:
        """The best archived point of each 1% interval of the cost, since equal costs usually mean one minimum."""
        levels = (self.costs - self.costs[0]) // (0.01 * abs(self.costs[0]) + 0.1)
        return self.points[np.unique(levels, return_index=True)[1][:max_count]]

    def _run_population(self, starts: FloatArray, generators: Sequence[StartGenerator]) -> Population:
        evaluator = self.evaluator
        is_guided = any(generator.draws_independent_samples for generator in generators)
        config = termination.NETWORK_START_CONFIG if is_guided else termination.RANDOM_START_CONFIG
        population = Population(evaluator, self.mutations.fringe_count, config, self.mutations.has_wide_ranges)
        base_size = config.fits_per_parameter * evaluator.space.coordinate_count if generators else INITIAL_BATCH_SIZE
        base_size = int(np.clip(base_size, config.min_batch_size, INITIAL_BATCH_SIZE))
        max_size = max(MAX_BATCH_OPERATIONS / (termination.STEPS_PER_FIT * evaluator.operation_count), 4)
        max_size *= SECANT_BATCH_FACTOR if evaluator.fallback_reason or evaluator.callback_names else 1
        max_fit_count = termination.get_max_fit_count(evaluator.operation_count)
        while True:
            required_count = max(population.required_fit_count, config.min_batch_count * base_size)
            if (remaining_count := min(required_count, max_fit_count) - population.fit_count) <= 0:
                return population
            # Small batches cost more for each fit, and are worth it only while the next may end the search.
            size = max(
                base_size,
                config.batch_growth * population.fit_count,
                INITIAL_BATCH_SIZE * min(3 * population.hit_fraction, 1),
            )
            size = max(remaining_count, base_size / 2) if remaining_count < 1.5 * size else size
            self._run_batch(population, int(min(size, max_size)), starts, generators)
            starts = starts[:0]
            if self.should_stop():
                return population

    def _run_batch(
        self, population: Population, count: int, user_starts: FloatArray, generators: Sequence[StartGenerator]
    ) -> None:
        evaluator, config, rng = self.evaluator, population.config, self.rng
        # Where a network's starts agree, more of them add no information, and only mutations can refute them.
        network_fraction = config.network_fractions[population.fit_count > 0] * (1 - population.hit_fraction) ** 2
        network_count = int(network_fraction * count / len(generators)) if generators else 0
        other_count = count - network_count * len(generators)
        mutation_count = int(other_count * config.mutation_fraction + 1e-9) if len(population.parents) else 0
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
            mutations = self.mutations.generate_mutations(population.parents, mutation_count, rng)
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
        if costs[best] < population.best_cost - population.cost_tolerance / 10:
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
        points, costs = np.vstack([self.points, points]), np.append(self.costs, costs)
        order = np.argsort(costs, kind="stable")
        order = order[np.isfinite(costs[order])]
        # One point for each grid cell, so that duplicates of one minimum do not evict the others.
        cell_hashes = np.round(points[order] * 20) @ np.sqrt(np.arange(2, 2 + points.shape[1]))
        order = order[np.sort(np.unique(cell_hashes, return_index=True)[1])][:MAX_ARCHIVE_SIZE]
        self.points, self.costs = points[order], costs[order]
