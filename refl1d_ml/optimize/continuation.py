"""Continuation schedules for local fits.

Kiessig fringes give χ² many narrow local minima. A schedule first minimizes asinh(R / dR) residuals below an
increasing Q cutoff, which widens the basin of the global minimum, and then the exact residuals. No schedule suits every
sample, so the starting points of each source cycle through several.
"""

import numpy as np

from refl1d_ml.arrays import BoolArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.optimize.levenberg_marquardt import StagePreset

ERROR_FLOOR = 0.1  # in ln R: keeps the precise points near the critical edge from outweighing the fringes
Q_CUTOFF_EXPONENT = 10
MAX_RELATIVE_Q = 1.5  # of the cutoff. The weight falls from 2% to zero there, so that the kernels can omit those data.
Q_CUTOFF_FRACTIONS = (0.1, 0.2, 0.3, 0.45, 0.6)  # of the highest Q

type ScheduleSequence = tuple[tuple[float, ...], ...]  # each schedule lists its cutoff fractions

_FROM_LOWEST_Q, _FROM_LOW_Q = (0.1, 0.2, 0.45, np.inf), (0.2, 0.3, 0.6, np.inf)
_FROM_MIDDLE_Q, _FULL_RANGE, _DIRECT = (0.45, np.inf), (np.inf,), ()
DIRECT_SCHEDULES = (_DIRECT,)
USER_START_SCHEDULES = (_DIRECT, _FROM_LOW_Q)
RANDOM_START_SCHEDULES = (_FROM_LOWEST_Q, _FROM_LOW_Q, _DIRECT, _FROM_LOWEST_Q, _FROM_LOW_Q, _FROM_MIDDLE_Q, _DIRECT)
MUTATION_SCHEDULES = (_FROM_LOW_Q, _FROM_MIDDLE_Q, _DIRECT, _FROM_LOW_Q, _FULL_RANGE)
GENERAL_NETWORK_SCHEDULES = ((0.45,), _DIRECT, (0.3,), (0.6,), (0.2,))  # short: the fringe order is already set
TRAINED_NETWORK_SCHEDULES = (_DIRECT, _FROM_LOW_Q, _FULL_RANGE, _FROM_MIDDLE_Q)


def make_log_transform(evaluator: Evaluator, q_cutoff_fraction: float = np.inf) -> ResidualTransform:
    """Residuals in asinh(R / dR), a logarithm that is defined for R ≤ 0, with weights that vanish above the cutoff."""
    q, r, dr = np.hstack([(dataset.q, dataset.r, np.abs(dataset.dr)) for dataset in evaluator.datasets])
    weight = np.abs(evaluator.weight) * dr / np.hypot(dr / np.hypot(r, dr), ERROR_FLOOR)
    relative_q = np.abs(q) / (q_cutoff_fraction * np.abs(q).max())
    weight *= (relative_q < MAX_RELATIVE_Q) / (1 + relative_q**Q_CUTOFF_EXPONENT)
    return ResidualTransform(weight * np.arcsinh(r / dr), 0 * weight, -weight, 1 / dr)


def select_binned_fits(count: int) -> BoolArray:
    """(fit,): all but every eighth, so that no minimum is out of reach if binning hides it."""
    return np.arange(count) % 8 != 7


class ContinuationSchedules:
    """The solver stages that all schedules select from. The last has the exact residuals."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.stages = [StagePreset.SEARCH.make_stage(evaluator.residual_transform)]
        if evaluator.datasets:
            self.stages[:0] = [
                *(StagePreset.LOW_Q.make_stage(make_log_transform(evaluator, cutoff)) for cutoff in Q_CUTOFF_FRACTIONS),
                StagePreset.FULL_RANGE.make_stage(make_log_transform(evaluator)),
            ]

    def get_stage_mask(self, schedules: ScheduleSequence, count: int) -> BoolArray:
        """(start, stage) for `count` starts that cycle through `schedules`."""
        cutoffs = (*Q_CUTOFF_FRACTIONS, np.inf)
        table = np.array([[*(cutoff in schedule for cutoff in cutoffs), True] for schedule in schedules])
        return table[np.arange(count) % len(schedules), -len(self.stages) :]
