"""Settings and termination criteria of the multistart search.

For P parameters, a population runs max(m × max(a P, n, b P² / hit count), 2.5 × fit count at the last improvement)
local fits. a, b and n come from `SearchConfig`; a grows with the fringe count, and m from 1 to 5 with the misfit.
Repeated hits only lower the count to the floor a P, because a wide wrong basin is also hit repeatedly. The
exception is a model with so many parameters that unrelated starts fit to the noise.
"""

import math
from dataclasses import dataclass

from refl1d_ml.optimize.residual_statistics import ResidualStatistics

REFERENCE_FRINGE_COUNT = 50  # above this many possible fringe orders, the floor grows in proportion
STAGNATION_FACTOR = 2.5
MAX_OPERATIONS = 20e6  # for one population, in units of `Evaluator.operation_count`
STEPS_PER_FIT = 35
DEGENERATE_HIT_COUNT = 8  # of equivalent minima, which replace the floor
SEVERE_MISFIT, WIDE_RANGE_MISFIT = 8.0, 1.4


@dataclass(frozen=True)
class SearchConfig:
    fits_per_parameter: float
    min_fit_count: float
    fits_per_squared_parameter: float
    max_fringe_multiplier: float
    min_misfit_multiplier: float  # with wide ranges, or a misfit 1.5 standard deviations above noise
    min_batch_size: int  # for a small problem with a network
    min_batch_count: float
    batch_growth: float  # the size of a late batch, as a fraction of all earlier fits
    network_fractions: tuple[float, float]  # of the first batch, and of later ones
    mutation_fraction: float  # of the remaining starts, after the first batch

    def get_required_fit_count(
        self,
        parameter_count: int,
        fringe_count: float,
        statistics: ResidualStatistics,
        hit_count: int,
        last_improvement: int,
        has_wide_ranges: bool = False,
    ) -> float:
        """`hit_count` independent starts reached the best minimum, which was found after `last_improvement` fits."""
        if statistics.is_degenerate and hit_count >= DEGENERATE_HIT_COUNT:
            return STAGNATION_FACTOR * last_improvement
        multiplier = 1 + min(math.log2(max(statistics.misfit, 1.0)), 8) / 2
        if statistics.suggests_misfit or has_wide_ranges:
            multiplier = max(multiplier, self.min_misfit_multiplier)
        fringe_multiplier = min(max(fringe_count / REFERENCE_FRINGE_COUNT, 1), self.max_fringe_multiplier)
        count = max(
            self.fits_per_parameter * parameter_count * fringe_multiplier,
            self.min_fit_count,
            self.fits_per_squared_parameter * parameter_count**2 / max(hit_count, 1),
        )
        return max(multiplier * count, STAGNATION_FACTOR * last_improvement)


RANDOM_START_CONFIG = SearchConfig(
    fits_per_parameter=8,
    min_fit_count=0,
    fits_per_squared_parameter=5,
    max_fringe_multiplier=8,
    min_misfit_multiplier=1,
    min_batch_size=24,
    min_batch_count=1.4,  # so that every search tries mutations
    batch_growth=1 / 8,
    network_fractions=(0.5, 0.25),
    mutation_fraction=4 / 6,
)
# The floor guards against narrow basins that random starts rarely enter. The general network aims at those.
NETWORK_START_CONFIG = SearchConfig(
    fits_per_parameter=1.25,
    min_fit_count=16,
    fits_per_squared_parameter=0.75,
    max_fringe_multiplier=3,
    min_misfit_multiplier=3,
    min_batch_size=16,
    min_batch_count=1,
    batch_growth=1 / 3,
    network_fractions=(0.88, 0.4),
    mutation_fraction=5 / 6,
)


def has_severe_misfit(statistics: ResidualStatistics, has_wide_ranges: bool) -> bool:
    """Whether the model misfits badly, or misfits with wide ranges. Its best minimum is then often a rare one."""
    return statistics.suggests_misfit and statistics.misfit > (WIDE_RANGE_MISFIT if has_wide_ranges else SEVERE_MISFIT)


def get_max_fit_count(operation_count: float) -> int:
    """For one population. It counts operations and not time, so that a seed repeats a fit."""
    return max(int(MAX_OPERATIONS / (STEPS_PER_FIT * operation_count)), 16)
