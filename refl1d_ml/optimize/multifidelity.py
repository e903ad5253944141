"""A search that runs most of its local fits on a low-fidelity model, for evaluators that need Python for every point.

This is output space mapping. The model is calibrated at the best accurate minimum and searched completely, and those
of its minima that may be better are fitted on the accurate evaluator. That repeats until the best minimum stays the
same. Only accurate local fits enter the archive.
"""

from collections.abc import Callable, Sequence

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.low_fidelity import LowFidelityModel
from refl1d_ml.optimize import continuation
from refl1d_ml.optimize.distinct_minima import filter_by_barrier
from refl1d_ml.optimize.multistart import MultistartSearch, StartGenerator
from refl1d_ml.optimize.mutations import MutationOperators
from refl1d_ml.optimize.residual_statistics import ResidualStatistics

# Limits of `LowFidelityModel.error`: of a model that can rank minima, and of one that can confirm any.
SMALL_ERROR, LARGE_ERROR = 0.03, 1.0
MIN_CONTROL_HITS = 2  # by random starts; one more if that takes a second batch
RIVAL_COST_RATIO = 2.0
MAX_COST_MISMATCH = 0.1  # relative, between the accurate cost and the model's at a misfit
MAX_CALIBRATIONS = 4
DEFECT_FACTOR = 2.0  # the defect at an accurate minimum, relative to that at the model's minimum nearby
MAX_START_COST_RATIO = 10.0  # a start of the user's whose cost is higher is fitted only on the model
FITS_PER_HIDDEN_PARAMETER = 4
MAX_HIDDEN_SPREAD = 0.25  # of a parameter's range


class MultifidelitySearch:
    def __init__(self, search: MultistartSearch, model: LowFidelityModel, on_batch: Callable[[], None]) -> None:
        self._search, self._model, self._on_batch = search, model, on_batch
        search.mutations = MutationOperators(model.kernel)  # refl1d's evaluator does not know the slabs
        self._statistics = ResidualStatistics(1.0, 1.0, np.inf)  # at the last calibration point

    def run(self, starts: FloatArray, generators: Sequence[StartGenerator]) -> bool:
        """Whether the best minimum is confirmed. If not, the accurate evaluator needs a search of its own."""
        search, model = self._search, self._model
        first = MultistartSearch(model.kernel, search.rng, lambda: first.fit_count > 0 or search.should_stop())
        first.run(starts, generators)
        search.run_local_fits(first.points[:1], continuation.DIRECT_SCHEDULES)
        for _ in range(MAX_CALIBRATIONS):
            if not len(search.costs) or search.should_stop():
                return False
            best_point, best_cost = search.points[0], search.costs[0]
            calibrated = model.calibrate_at(best_point)
            self._statistics = ResidualStatistics.from_point(calibrated, best_point)
            (model_cost,) = calibrated.compute_cost(best_point[None], constrained=False)
            coarse = MultistartSearch(calibrated, search.rng, search.should_stop, self._on_batch)
            has_settled = coarse.run(np.vstack([best_point, starts]), generators)
            search.run_local_fits(self._select_minima(coarse, model_cost), continuation.DIRECT_SCHEDULES)
            if not self._has_improved(best_cost):
                return has_settled and self._confirm_minimum(starts, model_cost)
        return False

    def _has_improved(self, cost: float) -> bool:
        return bool(self._search.costs[0] < cost - 2 * self._statistics.get_cost_tolerance(cost))

    def _select_minima(self, coarse: MultistartSearch, model_cost: float) -> FloatArray:
        """The distinct minima of `coarse`, except those whose residuals are too large for the model's error there."""
        search, model, calibrated = self._search, self._model, coarse.evaluator
        variance = max(self._statistics.chisq, 1.0)
        if not len(coarse.costs) or search.should_stop():
            return coarse.points[:0]
        points = filter_by_barrier(calibrated, coarse.points, coarse.costs, variance)
        points[:, model.hidden_indices] = search.points[0, model.hidden_indices]
        norms = np.sqrt(2 * calibrated.compute_cost(points, constrained=False))
        actual = (calibrated.data - calibrated.compute_reflectivity(points)) * calibrated.weight
        expected = (model.kernel.data - model.compute_accurate_theory(points)) * model.kernel.weight
        lower_costs = np.fmax(norms - DEFECT_FACTOR * np.linalg.norm(actual - expected, axis=1), 0) ** 2 / 2
        # The margin keeps the minima that the result lists as other solutions.
        margin = variance * (calibrated.space.parameter_count + 5)
        # A penalty in `nllf` only adds to the cost. A robust loss lowers it, and may change the order of the minima.
        limit = search.costs[0] if search.costs[0] > 0.9 * model_cost else 3 * model_cost
        return points[lower_costs < limit + margin]

    def _confirm_minimum(self, starts: FloatArray, model_cost: float) -> bool:
        """Whether accurate local fits that do not depend on the model agree with its best minimum."""
        search, error, statistics = self._search, self._model.error, self._statistics
        # A severe misfit has many minima of similar cost, which only a nearly exact model can rank.
        if not error < (SMALL_ERROR if statistics.has_severe_misfit(has_wide_ranges=False) else LARGE_ERROR):
            return False
        best_cost, rng, hidden_indices = search.costs[0], search.rng, self._model.hidden_indices
        # An override that drops or reweights residuals may exist to ignore the very data that the model fails to fit.
        if statistics.suggests_misfit and not np.isclose(best_cost, model_cost, rtol=MAX_COST_MISMATCH):
            return False
        max_hit_cost = best_cost + 4 * statistics.get_cost_tolerance(best_cost)
        hidden_starts = np.tile(search.points[0], (FITS_PER_HIDDEN_PARAMETER * len(hidden_indices), 1))
        hidden_starts[:, hidden_indices] = rng.random((len(hidden_starts), len(hidden_indices)))
        starts = starts[search.evaluator.compute_cost(starts) < best_cost + MAX_START_COST_RATIO * model_cost]
        costs = search.run_local_fits(np.vstack([hidden_starts, starts]), continuation.DIRECT_SCHEDULES)
        # Other minima or a plateau along the hidden parameters may conceal a lower one, which the model cannot find.
        spreads = np.ptp(search.points[search.costs <= max_hit_cost][:, hidden_indices], axis=0)
        if (costs[: len(hidden_starts)] > max_hit_cost).any() or (spreads > MAX_HIDDEN_SPREAD).any():
            return False

        has_other_cost = not 0.9 * model_cost - 1 < best_cost < 2 * model_cost + 1
        fits_per_parameter = statistics.suggests_misfit / 2 + has_other_cost + 2 * error * (error > SMALL_ERROR)
        count = round(search.evaluator.space.parameter_count * fits_per_parameter / 2)
        mutations = search.mutations.generate_mutations(search.points[:1], count, rng)
        hit_count = self._count_random_hits(count, mutations, max_hit_cost)
        # The calibration favors its own point. That hides other minima unless the fit is decisive or the cost simple.
        has_rivals = ((search.costs > max_hit_cost) & (search.costs < RIVAL_COST_RATIO * best_cost)).any()
        if error > SMALL_ERROR and (statistics.suggests_misfit or has_rivals) and hit_count < MIN_CONTROL_HITS:
            hit_count += self._count_random_hits(search.evaluator.space.parameter_count, mutations[:0], max_hit_cost)
            return hit_count > MIN_CONTROL_HITS and not self._has_improved(best_cost)
        return not self._has_improved(best_cost)

    def _count_random_hits(self, count: int, other_starts: FloatArray, max_hit_cost: float) -> int:
        """Fit from `count` random starts and from `other_starts`."""
        search = self._search
        starts = np.vstack([search.mutations.random_starts.generate_starts(count, search.rng), other_starts])
        return int(np.sum(search.run_local_fits(starts, continuation.MUTATION_SCHEDULES)[:count] < max_hit_cost))
