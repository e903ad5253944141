"""The lowest local minima that a search has found."""

import numpy as np

from refl1d_ml.arrays import FloatArray

# Minima whose costs differ by less than this absolute plus relative amount count as the same one.
COST_ATOL, COST_RTOL = 0.5, 3e-3


def get_cost_tolerance(cost: float) -> float:
    """The difference from `cost` below which two minima count as the same one."""
    return COST_ATOL + COST_RTOL * abs(cost)


class MinimaArchive:
    """`points` (minimum, coordinate) and `costs` (minimum,), the best first."""

    def __init__(self, coordinate_count: int, max_size: int) -> None:
        self.points: FloatArray = np.empty((0, coordinate_count))
        self.costs: FloatArray = np.empty(0)
        self._max_size = max_size

    def __len__(self) -> int:
        return len(self.costs)

    @property
    def best_cost(self) -> float:
        return float(self.costs.min(initial=np.inf))

    def add_minima(self, points: FloatArray, costs: FloatArray) -> None:
        points, costs = np.vstack([self.points, points]), np.append(self.costs, costs)
        order = np.argsort(costs, kind="stable")
        # One point for each grid cell, so that duplicates of one minimum do not evict the others.
        order = order[np.sort(np.unique(np.round(points[order] * 40), axis=0, return_index=True)[1])]
        self.points, self.costs = points[order[: self._max_size]], costs[order[: self._max_size]]

    def replace_minima(self, points: FloatArray, costs: FloatArray) -> None:
        """After the cost function or the bounds have changed."""
        self.points, self.costs = self.points[:0], self.costs[:0]
        self.add_minima(points, costs)

    def get_distinct_minima(self, max_count: int, cost_tolerance: float | None = None) -> FloatArray:
        """The best points of distinct cost, since equal costs usually mean one minimum."""
        levels = (self.costs - self.costs[0]) // (cost_tolerance or get_cost_tolerance(self.costs[0]))
        return self.points[np.unique(levels, return_index=True)[1][:max_count]]
