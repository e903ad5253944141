"""Parameter expressions as a differentiable function of a batch of points."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.forward.parameter_space import ParameterSpace
from refl1d_ml.forward.tape.program import Program
from refl1d_ml.forward.translate.expressions import ExpressionTranslator


class ExpressionMap:
    """A *slot* is the index of one expression. Equal expressions share a slot, and slot 0 is the constant zero."""

    def __init__(self, program: Program, space: ParameterSpace) -> None:
        self._program, self._space = program, space
        self._tangent_indices: dict[bytes, IntArray] = {}

    def evaluate(self, points: FloatArray, slots: IntArray) -> FloatArray:
        """(batch, *slots.shape)"""
        return self._program.run(points, slots=slots)[0][:, slots]

    def compute_jacobian(
        self, points: FloatArray, slots: IntArray, coordinates: IntArray | slice = slice(None)
    ) -> tuple[FloatArray, FloatArray]:
        """Values (batch, slot) and their derivatives (batch, slot, coordinate) with respect to `coordinates`."""
        values, (tangents, _, _) = self._program.run(points, True, slots)
        return values[:, slots], tangents.take(self._find_tangents(slots)[:, coordinates], axis=1)

    def find_dependencies(self, slots: IntArray) -> BoolArray:
        """(slot, coordinate)"""
        return self._find_tangents(slots) != 0

    def get_parameter_indices(self, slots: IntArray) -> IntArray:
        """The free parameters that any of `slots` depends on."""
        return np.flatnonzero(self.find_dependencies(np.ravel(slots))[:, self._space.parameter_slice].any(axis=0))

    def _find_tangents(self, slots: IntArray) -> IntArray:
        if (key := np.asarray(slots, int).tobytes()) not in self._tangent_indices:
            self._tangent_indices[key] = self._program.find_tangents(slots, self._space.coordinate_count)
        return self._tangent_indices[key]

    def get_bounds(self, slots: IntArray) -> tuple[FloatArray, FloatArray]:
        """The minimum and maximum (slot, 2) over the ranges, and gradients (slot, coordinate) scaled to span them.

        An expression that is monotonic in each parameter has its extrema in the corners that its gradient points to.
        """
        center = self._space.get_center()
        (values,), (gradients,) = self.compute_jacobian(center[None], slots)
        gradients = self._space.with_q_shift(gradients, 0.0)
        corners = np.vstack([center + side * np.sign(gradients) for side in (-0.5, 0.5)])
        extrema = self.evaluate(corners, slots).reshape(2, len(slots), -1).diagonal(axis1=1, axis2=2)
        extrema = np.vstack([np.where(np.isfinite(extrema), extrema, values), values])
        bounds = np.stack([extrema.min(axis=0), extrema.max(axis=0)], axis=1)
        return bounds, gradients * (np.ptp(bounds, axis=1) / (np.abs(gradients).sum(axis=1) + 1e-300))[:, None]


def compile_expressions(
    problem: Any, space: ParameterSpace, expressions: Iterable[tuple[int, Any]]
) -> tuple[ExpressionMap, IntArray]:
    """The map and the slots of bumps expressions, each given with the index of the model that evaluates it."""
    translator, slots = ExpressionTranslator(problem, space), []
    for model_index, expression in expressions:
        translator.select_model(model_index)
        slots.append(translator.tape.get_slot(translator(expression)))
    return ExpressionMap(translator.tape.build_program(), space), np.array(slots)
