"""The modes of a posterior: the distinct minima that hold a noticeable fraction of its mass."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.local_fits import SolverStage
from refl1d_ml.forward.parameter_space import UNIFORM_PRECISION
from refl1d_ml.inference.laplace import approximate_log_volumes
from refl1d_ml.inference.likelihood import Likelihood
from refl1d_ml.optimize import continuation
from refl1d_ml.optimize.levenberg_marquardt import minimize_batch
from refl1d_ml.optimize.multistart import MultistartSearch

MAX_MODES = 96
COST_WINDOW = 16.0  # above the lowest cost; a mode beyond it would need e¹⁶ times the volume to matter
MAX_INTEGER_DISTANCE = 32
_MAX_CANDIDATES = 512
_MIN_SEPARATION = 2.0  # between modes, in standard deviations
_MAX_BATCH_COUNT = 8
_MAX_BATCH_SIZE = 96
_MAX_BATCH_OPERATIONS = 3e4  # for one step of all local fits
_NEGLIGIBLE_GAIN = 0.05  # in the log evidence


@dataclass(frozen=True, eq=False)
class Modes:
    points: FloatArray  # (mode, coordinate), the lowest cost first
    log_masses: FloatArray  # (mode,): Laplace's approximation of ∫ exp(−cost), with an error of order 1

    @classmethod
    def from_minima(cls, likelihood: Likelihood, minima: FloatArray, bounds: FloatArray) -> Self:
        """Drops the duplicates and the negligible among `minima` (minimum, coordinate)."""
        evaluator = likelihood.evaluator
        costs = likelihood.compute_cost(minima) + evaluator.prior.compute_cost(minima, constrained=False)
        order = np.argsort(costs, kind="stable")[: min(np.sum(costs <= costs.min() + COST_WINDOW), _MAX_CANDIDATES)]
        candidates, costs = minima[order], costs[order]
        integers = evaluator.space.denormalize(candidates)[:, evaluator.space.discrete]
        is_remaining = np.ones(len(candidates), bool)
        indices: list[int] = []
        while is_remaining.any() and len(indices) < MAX_MODES:
            indices.append(index := int(np.argmax(is_remaining)))
            hessian = likelihood.compute_normal_equations(candidates[[index]])[0, 1:, 1:]
            offsets = candidates - candidates[index]
            distances = np.sum(offsets @ hessian * offsets + UNIFORM_PRECISION * offsets**2, axis=1)
            # An unconverged fit in the same basin is as far away as its cost implies.
            is_distant = distances > _MIN_SEPARATION**2 + 4 * (costs - costs[index])
            is_remaining &= is_distant | (integers != integers[index]).any(axis=1)
            is_remaining[index] = False
        points = candidates[indices]
        log_volumes = approximate_log_volumes(likelihood, points, np.repeat(bounds[:, None], len(points), axis=1))
        return cls(points, log_volumes - costs[indices])

    @property
    def log_mass(self) -> float:
        return float(np.logaddexp.reduce(self.log_masses))


def find_modes(search: MultistartSearch, likelihood: Likelihood, minima: FloatArray) -> Modes:
    """Run further local fits until a batch adds no mass. A search for the best fit stops before it has every mode."""
    evaluator, rng, bounds = likelihood.evaluator, search.rng, likelihood.evaluator.space.get_bounds()
    modes = Modes.from_minima(likelihood, np.vstack([minima, search.points]), bounds)
    stages = [*search.schedules.stages[:-1], SolverStage(likelihood.transform, 40, tolerance=1e-4, damping=0.1)]
    count = int(np.clip(_MAX_BATCH_OPERATIONS / evaluator.operation_count, 8, _MAX_BATCH_SIZE)) // 2
    mask = np.vstack(
        [
            search.schedules.get_stage_mask(schedules, count)
            for schedules in (continuation.RANDOM_START_SCHEDULES, continuation.MUTATION_SCHEDULES)
        ]
    )
    for _ in range(_MAX_BATCH_COUNT):
        random_starts = search.mutations.random_starts.generate_starts(count, rng)
        starts = np.vstack([random_starts, search.mutations.generate_mutations(modes.points, count, rng)])
        found = [modes.points, minimize_batch(evaluator, starts, stages, bounds, search.should_stop, mask)[0]]
        for starts in _vary_integers(likelihood, modes.points[0]):
            found.append(minimize_batch(evaluator, starts, stages[-1:], bounds, search.should_stop)[0])
        previous, modes = modes, Modes.from_minima(likelihood, np.vstack(found), bounds)
        if modes.log_mass < previous.log_mass + _NEGLIGIBLE_GAIN or search.should_stop():
            break
    return modes


def _vary_integers(likelihood: Likelihood, point: FloatArray) -> list[FloatArray]:
    """For each integer parameter, copies of `point` with its neighboring values."""
    space, groups = likelihood.evaluator.space, []
    for index in np.flatnonzero(space.discrete):
        values = np.tile(space.denormalize(point), (2 * MAX_INTEGER_DISTANCE + 1, 1))
        values[:, index] += np.arange(-MAX_INTEGER_DISTANCE, MAX_INTEGER_DISTANCE + 1)
        low, high = space.limits[:, index]
        groups.append(space.normalize(values[(low <= values[:, index]) & (values[:, index] <= high)]))
    return groups
