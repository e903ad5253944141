"""The description of a batch of local fits, for an evaluator that runs them itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from refl1d_ml.arrays import BoolArray, FloatArray
from refl1d_ml.forward.residual_transform import ResidualTransform

type StopCallback = Callable[[], bool]


@dataclass(frozen=True)
class SolverStage:
    transform: ResidualTransform
    max_steps: int
    tolerance: float  # the relative reduction of the cost below which a fit terminates
    damping: float = 1.0  # at the first step, in units of the cost


@dataclass(frozen=True, eq=False)
class LocalFits:
    """A solver moves `points` to their minima, and fills the `costs` of those that complete the last stage."""

    points: FloatArray  # (fit, coordinate), within `bounds`
    costs: FloatArray  # (fit,), NaN at first
    stages: Sequence[SolverStage]
    stage_mask: BoolArray  # (fit, stage)
    bounds: FloatArray  # (2, coordinate)
    should_stop: StopCallback
    # (fit,): whether it may run on binned data. The last stage is then repeated on all data, unless the cost is poor.
    may_bin: BoolArray


@runtime_checkable
class LocalSolver(Protocol):
    """An evaluator that runs whole local fits in compiled code. A wrapper that changes the residuals is not one."""

    def run_local_fits(self, fits: LocalFits) -> bool:
        """False if it leaves them to the Python loop."""
