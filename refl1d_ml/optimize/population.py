"""One independent run within a search, and its termination rule.

For P parameters, a population runs max(m × max(a P, b P² / hit count), 2.5 × fit count at the last improvement) local
fits, where a grows with the fringe count and m with the misfit. Repeated hits only lower the count to the floor a P,
because a wide wrong basin is also hit repeatedly. The exception is a model with so many parameters that unrelated
starts fit to the noise.
"""

import math

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.optimize.minima_archive import MinimaArchive
from refl1d_ml.optimize.residual_statistics import ResidualStatistics

FITS_PER_PARAMETER, FITS_PER_SQUARED_PARAMETER = 8, 5  # a and b, for random starts
# The floor guards against narrow basins that random starts rarely enter. The general network aims at those, so it
# divides the count by this. A misfit or wide ranges, in which it is less reliable, make m at least the second value.
NETWORK_GAIN, MIN_UNRELIABLE_NETWORK_FACTOR = 6.4, 3
MIN_FIT_COUNT = 16
REFERENCE_FRINGE_COUNT, MAX_FRINGE_FACTOR = 50, 8  # above this many possible fringe orders, a grows in proportion
STAGNATION_FACTOR = 2.5
DEGENERATE_HIT_COUNT = 8  # of equivalent minima, which replace the floor
MAX_CORRELATED_HITS = 4  # from a network with one point estimate, which can be confidently wrong
MAX_NONFINITE_FITS = 256  # before a model whose cost is nowhere finite is abandoned
MAX_ARCHIVE_SIZE, MAX_PARENTS = 256, 16


class Population:
    def __init__(
        self, evaluator: Evaluator, fringe_count: float, is_guided: bool, has_wide_ranges: bool = False
    ) -> None:
        """`is_guided` says that the general network supplies starts."""
        self._evaluator, self.is_guided, self._has_wide_ranges = evaluator, is_guided, has_wide_ranges
        self._fringe_factor = min(max(fringe_count / REFERENCE_FRINGE_COUNT, 1), MAX_FRINGE_FACTOR)
        self.gain = NETWORK_GAIN if is_guided else 1
        self.archive = MinimaArchive(evaluator.space.coordinate_count, MAX_ARCHIVE_SIZE)
        self.statistics: ResidualStatistics | None = None  # at the best minimum
        self.fit_count = 0
        self._last_improvement = 0
        self._independent_costs, self._correlated_costs = np.empty(0), np.empty(0)

    @property
    def cost_tolerance(self) -> float:
        return self.statistics.get_cost_tolerance(self.archive.best_cost) if self.statistics else 0.0

    def add_minima(self, points: FloatArray, costs: FloatArray, independent_count: int, correlated_count: int) -> None:
        """Add the results of a batch whose starts were independent, then correlated, and then mutations."""
        self.fit_count += len(points)
        self._independent_costs = np.append(self._independent_costs, costs[:independent_count])
        self._correlated_costs = np.append(self._correlated_costs, costs[independent_count:][:correlated_count])
        if costs.min() < self.archive.best_cost - self.cost_tolerance:
            self._last_improvement = self.fit_count if self.statistics else 0
            self.statistics = ResidualStatistics.from_point(self._evaluator, points[np.argmin(costs)])
        self.archive.add_minima(points[is_finite := np.isfinite(costs)], costs[is_finite])

    def get_parents(self) -> FloatArray:
        """(minimum, coordinate), for mutations."""
        return self.archive.get_distinct_minima(MAX_PARENTS, 2 * self.cost_tolerance)

    def _count_hits(self, costs: FloatArray) -> int:
        return int(np.sum(costs < self.archive.best_cost + self.cost_tolerance))

    @property
    def hit_count(self) -> int:
        """The number of starts, other than mutations, that reached the best minimum."""
        correlated_count = min(self._count_hits(self._correlated_costs), MAX_CORRELATED_HITS)
        return self._count_hits(self._independent_costs) + correlated_count

    @property
    def hit_fraction(self) -> float:
        """Of the independent starts."""
        return self._count_hits(self._independent_costs) / max(len(self._independent_costs), 1)

    @property
    def required_fit_count(self) -> float:
        if (statistics := self.statistics) is None:
            return MAX_NONFINITE_FITS
        stagnation_count = STAGNATION_FACTOR * self._last_improvement
        if statistics.is_degenerate and self.hit_count >= DEGENERATE_HIT_COUNT:
            return stagnation_count
        factor = 1 + min(math.log2(max(statistics.misfit, 1.0)), 8) / 2
        if self.is_guided and (statistics.suggests_misfit or self._has_wide_ranges):
            factor = max(factor, MIN_UNRELIABLE_NETWORK_FACTOR)
        parameter_count = self._evaluator.space.parameter_count
        count = parameter_count * max(
            FITS_PER_PARAMETER * self._fringe_factor,
            FITS_PER_SQUARED_PARAMETER * parameter_count / max(self.hit_count, 1),
        )
        return max(factor * max(count / self.gain, MIN_FIT_COUNT), stagnation_count)

    @property
    def has_converged(self) -> bool:
        """Whether it has stagnated at a minimum that was hit twice, or whose residuals are noise."""
        has_stagnated = self.fit_count >= STAGNATION_FACTOR * self._last_improvement
        return self.statistics is not None and has_stagnated and (self.hit_count > 1 or self.statistics.is_noise)
