"""Inverts parameter expressions: finds the points at which given slots have given values."""

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.expression_map import ExpressionMap
from refl1d_ml.forward.parameter_space import ParameterSpace

_MAX_STEPS = 4
_TOLERANCE = 1e-2  # of a parameter's range
_DAMPING = 1e-7  # regularizes parameters that affect the same slots equally
_PROBE_COORDINATES = (0.5, 0.07, 0.91)  # a slot whose gradient is the same at these points counts as linear


class ParameterSolver:
    """Least squares over `slots` (slot,), whose errors are weighted by 1 / `scales`. A scale of 0 omits its slot."""

    def __init__(self, expressions: ExpressionMap, space: ParameterSpace, slots: IntArray, scales: FloatArray) -> None:
        unique_slots = np.unique(slots[scales > 0])
        self._precisions = (slots[:, None] == unique_slots) / np.where(scales > 0, scales, np.inf)[:, None] ** 2
        probes = space.with_q_shift(np.outer(_PROBE_COORDINATES, np.ones(space.coordinate_count)), 0.0)
        values, jacobians = expressions.compute_jacobian(probes, unique_slots)
        depends = expressions.find_dependencies(unique_slots)

        # Most slots are a linear function of one parameter on which no other slot depends.
        is_direct = (depends @ depends.sum(axis=0) == 1) & (jacobians == jacobians[0]).all(axis=(0, 2))
        is_direct &= jacobians[0].any(axis=1)
        self._is_direct, self._direct_indices = is_direct, depends[is_direct].argmax(axis=1)
        self._slopes = jacobians[0, is_direct].sum(axis=1)
        self._intercepts = values[0, is_direct] - self._slopes * _PROBE_COORDINATES[0]

        self._expressions, self._slots = expressions, unique_slots[~is_direct]
        self._indices = np.flatnonzero(depends[~is_direct].any(axis=0))
        self._step_count = 1 if (jacobians == jacobians[0]).all() else _MAX_STEPS

    def solve(self, target_values: FloatArray, starts: FloatArray) -> FloatArray:
        """The points within the ranges, nearest to `starts` (batch, coordinate), with `target_values` (batch, slot).

        A NaN omits its target. A slot with several targets has their weighted mean.
        """
        is_given, is_direct = np.isfinite(target_values), self._is_direct
        precisions = is_given @ self._precisions
        targets = np.where(is_given, target_values, 0) @ self._precisions / np.where(precisions, precisions, 1)
        points, indices = starts.copy(), self._indices
        solutions = ((targets[:, is_direct] - self._intercepts) / self._slopes).clip(0, 1)
        points[:, self._direct_indices] = np.where(precisions[:, is_direct], solutions, starts[:, self._direct_indices])
        targets, weights, diagonal = targets[:, ~is_direct], np.sqrt(precisions[:, ~is_direct]), np.arange(len(indices))
        for _ in range(self._step_count if len(indices) else 0):
            values, jacobian = self._expressions.compute_jacobian(points, self._slots, indices)
            jacobian *= weights[:, :, None]
            transposed = np.ascontiguousarray(jacobian.transpose(0, 2, 1))
            normal, errors = transposed @ jacobian, (targets - values) * weights
            normal[:, diagonal, diagonal] += _DAMPING * (1 + normal[:, diagonal, diagonal])
            steps = np.linalg.solve(normal, transposed @ errors[:, :, None])[:, :, 0]
            previous = points[:, indices]
            points[:, indices] = current = (previous + np.where(np.isfinite(steps), steps, 0)).clip(0, 1)
            if np.abs(current - previous).max() < _TOLERANCE:
                break
        return points
