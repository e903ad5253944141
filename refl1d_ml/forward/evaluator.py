"""The interface between the forward model and everything that uses it."""

from typing import Any, Protocol

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.parameter_space import ParameterSpace
from refl1d_ml.forward.prior import Prior
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.slab_map import SlabMap


class Evaluator(Protocol):
    """A fit problem as a function of a batch of points (batch, coordinate), as `ParameterSpace` defines them.

    The data of all data sets lie along one *datum* axis. A *row* axis has a value at index 0 and then its derivative
    with respect to each coordinate. `transform=None` selects `residual_transform`, which gives the problem's own
    residuals. The *reference* is refl1d's own evaluation of the problem.
    """

    problem: Any
    space: ParameterSpace
    prior: Prior
    datasets: list[Dataset]  # empty unless the problem is reflectometry
    data: FloatArray  # (datum,) measured R
    weight: FloatArray  # (datum,) model weight / dR
    is_logarithmic: BoolArray  # (datum,)
    reference_order: IntArray  # (datum,) the index along the datum axis of each of the reference's residuals
    residual_transform: ResidualTransform
    slab_map: SlabMap | None  # None if the reference evaluates the problem
    fallback_reason: str | None  # why the reference evaluates the problem
    is_exact: bool  # whether it equals the reference at every point, to a small fraction of the error bars
    is_discontinuous: bool  # whether the reference's cost has steps where its number of slices changes
    operation_count: float  # for the normal equations of one point; the unit takes about 1 µs on a CPU core
    thread_count: int  # that may call it at once
    core_count: int  # that it may use, with threads or with processes
    callback_names: tuple[str, ...]  # the parts of the model that the user's Python computes for the kernel
    best_reference: tuple[float, FloatArray]  # the lowest nllf among the reference's evaluations, and its point

    @property
    def preferred_batch_size(self) -> int:
        """The number of points in one call of `compute_normal_equations`."""

    def compute_reflectivity(self, points: FloatArray, thread_count: int | None = None) -> FloatArray:
        """(batch, datum)"""

    def compute_cost(
        self, points: FloatArray, transform: ResidualTransform | None = None, constrained: bool = True
    ) -> FloatArray:
        """(batch,): half the sum of squares, priors included. If `constrained`, infinite at an infeasible point."""

    def compute_residuals(self, point: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        """(datum,)"""

    def compute_jacobian(self, points: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        """(batch, row, datum): the residuals and their derivatives."""

    def compute_normal_equations(
        self, points: FloatArray, transform: ResidualTransform
    ) -> tuple[FloatArray, FloatArray]:
        """The lower triangle of [r J]ᵀ[r J] (batch, row, row), and the constraints' slacks (batch, constraint, row)."""

    def compute_hessian(self, point: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        """(parameter, parameter): the Gauss-Newton Hessian of the cost, summed in float64."""

    def compute_probe_residuals(self, point: FloatArray) -> FloatArray:
        """(datum,) from R at the probes' current nodes, which may have changed since the evaluator was built."""

    def compute_reference_nllf(self, point: FloatArray) -> float:
        """Ignores the Q shift, and leaves the problem's parameters at `point`."""

    def compute_reference_residuals(self) -> FloatArray:
        """(datum,) at the problem's current parameter values; NaN if the model raises there."""
