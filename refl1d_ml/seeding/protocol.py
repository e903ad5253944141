"""The interface between the networks and the search."""

from typing import NamedTuple, Protocol

from refl1d_ml.arrays import FloatArray
from refl1d_ml.optimize.multistart import StartGenerator


class QShiftScan(NamedTuple):
    """The cost of a network's prediction as a function of the Q shift: true Q = measured Q + shift."""

    shifts: FloatArray  # (shift,) 1/Å, ascending
    costs: FloatArray  # (shift,) the nllf at the prediction for each shift


class Seeder(StartGenerator, Protocol):
    """A network applied to the data of one problem. Each start has the Q shift that it was predicted for."""

    @property
    def name(self) -> str:
        """The network's name in the registry."""

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages for the user, as complete sentences."""

    @property
    def q_shift_scan(self) -> QShiftScan | None:
        """Computed on first use. None if the network or the evaluator does not support a Q shift."""
