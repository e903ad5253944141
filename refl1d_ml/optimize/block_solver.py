"""Least squares for many curves that share a few parameters, in time and memory linear in the number of curves.

The Hessian is block-arrow shaped: each curve couples its local parameters only to the shared ones. The solver uses
variable projection. It minimizes each curve's local parameters at fixed shared values, and takes Levenberg-Marquardt
steps in the shared values with the Schur complement of the local blocks. All values are normalized coordinates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.forward.partitioned_evaluator import PartitionedEvaluator, symmetrize
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.subproblem import Subproblem, map_evaluators
from refl1d_ml.optimize.defect_correction import Minimum
from refl1d_ml.optimize.levenberg_marquardt import StagePreset, minimize_batch

MAX_STEPS = 40
COST_TOLERANCE = 5e-5  # The predicted reduction that ends the iteration, for one curve with χ² of 1.
_MAX_REJECTED_STEPS = 5
_ACTIVE_DISTANCE = 1e-6  # From a constraint's boundary.
_CONSTRAINT_STIFFNESS = 1e6  # Relative to the largest curvature.
_RIDGE = 1e-6
_ROUNDING_ERROR = 1e-7  # Of the normal equations, which are summed in float32.


@dataclass(frozen=True, eq=False)
class SubproblemState:
    """A subproblem at its current point."""

    subproblem: Subproblem
    point: FloatArray  # (coordinate,)
    transform: ResidualTransform
    cost: float = np.inf  # At `point`, including all its priors.

    @classmethod
    def from_minimum(cls, subproblem: Subproblem, minimum: Minimum) -> Self:
        return cls(subproblem, minimum.point, minimum.transform, minimum.nllf)

    @property
    def evaluator(self) -> Evaluator:
        return self.subproblem.evaluator

    def compute_prior_rows(self, weights: FloatArray) -> FloatArray:
        """(row, residual): the priors, each with that weight in the cost."""
        return np.nan_to_num(self.evaluator.prior.compute_jacobian(self.point[None])[0]) * np.sqrt(weights)


@dataclass(frozen=True, eq=False)
class JointMinimum:
    states: list[SubproblemState]
    shared: FloatArray  # (shared,)
    cost: float
    has_converged: bool = False


@dataclass(frozen=True, eq=False)
class _Reduction:
    """The quadratic model in the shared parameters, with the free local parameters eliminated."""

    gradient: FloatArray  # (shared,)
    hessian: FloatArray  # (shared, shared)
    responses: FloatArray  # (subproblem, padded coordinate, shared): the derivative of each local minimum
    constraints: FloatArray  # (constraint, 1 + shared): the slacks that no free local parameter affects


def split_point(
    evaluator: PartitionedEvaluator, point: FloatArray, transform: ResidualTransform
) -> list[SubproblemState]:
    """The states, without their costs."""
    items = zip(evaluator.subproblems, evaluator.coordinate_indices, evaluator.split_transform(transform), strict=True)
    return [
        SubproblemState(subproblem, point[indices], local_transform) for subproblem, indices, local_transform in items
    ]


def compute_total_cost(states: Sequence[SubproblemState]) -> float:
    """A prior that several subproblems have counts once, as it does in one problem with tied parameters."""
    sharing = [state for state in states if state.subproblem.has_shared_priors]
    duplicates = [state.compute_prior_rows(1 - state.subproblem.prior_weights)[0] for state in sharing]
    return sum(state.cost for state in states) - sum(float(residuals @ residuals) / 2 for residuals in duplicates)


def minimize_locals(
    states: Sequence[SubproblemState], shared: FloatArray, starts: Sequence[FloatArray], should_stop: StopCallback
) -> list[SubproblemState]:
    """For each subproblem, the best local minimum from its `starts` (start, coordinate), with `shared` fixed."""

    def find_minimum(index: int) -> SubproblemState:
        state = states[index]
        stage = StagePreset.SUBPROBLEM.make_stage(state.transform)
        bounds = state.subproblem.get_local_bounds(shared)
        points, costs = minimize_batch(state.evaluator, starts[index], [stage], bounds, should_stop)
        costs = np.fmin(costs, np.inf)  # Replaces NaN.
        return SubproblemState(state.subproblem, points[costs.argmin()], state.transform, float(costs.min()))

    return map_evaluators(find_minimum, [state.evaluator for state in states])


def minimize_jointly(states: Sequence[SubproblemState], shared: FloatArray, should_stop: StopCallback) -> JointMinimum:
    """Minimizes from `shared` and each subproblem's local values."""
    states = minimize_locals(states, shared, [state.point[None] for state in states], should_stop)
    cost, damping = compute_total_cost(states), 1e-6
    if not (np.isfinite(cost) and len(shared)):
        return JointMinimum(states, shared, cost, bool(np.isfinite(cost)))
    bounds = np.array([shared, shared])  # A parameter that none of these subproblems has stays fixed.
    for subproblem in (state.subproblem for state in states):
        bounds[:, subproblem.shared_columns] = subproblem.bounds[:, subproblem.shared_indices]
    mean_square = 2 * cost / max(1, sum(len(state.evaluator.data) for state in states))
    # The rounding errors of the curves' costs add in quadrature.
    tolerance = COST_TOLERANCE * max(1, mean_square) * np.sqrt(len(states))
    previous: tuple[FloatArray, FloatArray] | None = None  # The shared values and the gradient before the last step.
    for _ in range(MAX_STEPS):
        model = _eliminate_locals(states)
        gradient, hessian = model.gradient, model.hessian
        if previous:
            hessian = _apply_secant_update(hessian, shared - previous[0], gradient - previous[1])
        previous = shared, gradient
        for _ in range(_MAX_REJECTED_STEPS):
            if should_stop():
                return JointMinimum(states, shared, cost)
            damped_hessian = hessian + np.diag(damping * np.abs(np.diag(hessian)) + _RIDGE)
            step = _solve_step(gradient, damped_hessian, bounds - shared, model.constraints)
            is_feasible = bool((model.constraints[:, 0] >= -_ACTIVE_DISTANCE).all())
            if is_feasible and -step @ (gradient + hessian @ step / 2) < tolerance:
                return JointMinimum(states, shared, cost, True)
            trial_shared = np.clip(shared + step, *bounds)
            # The linear prediction can overshoot, so the current point is a start too.
            starts = [
                np.array([state.point + change[: len(state.point)], state.point])
                for state, change in zip(states, model.responses @ step, strict=True)
            ]
            trials = minimize_locals(states, trial_shared, starts, should_stop)
            if (trial_cost := compute_total_cost(trials)) < cost:
                states, shared, cost, damping = trials, trial_shared, trial_cost, damping / 10
                break
            damping = max(10 * damping, 1.0)
        else:  # No step reduces the cost beyond its rounding error.
            return JointMinimum(states, shared, cost, True)
    return JointMinimum(states, shared, cost)


def _apply_secant_update(hessian: FloatArray, step: FloatArray, gradient_change: FloatArray) -> FloatArray:
    """A BFGS update, where large residuals make the true curvature along `step` exceed the Gauss-Newton one."""
    predicted_change = hessian @ step
    if not step @ gradient_change > step @ predicted_change > 0:
        return hessian
    correction = np.outer(gradient_change, gradient_change) / (step @ gradient_change)
    return hessian + correction - np.outer(predicted_change, predicted_change) / (step @ predicted_change)


def _stack_padded(arrays: Sequence[Any], shape: tuple[int, ...]) -> FloatArray:
    """(array, *shape), with zeros after the end of each axis of a smaller array."""
    stacked = np.zeros((len(arrays), *shape))
    for index, array in enumerate(arrays):
        stacked[index][tuple(map(slice, array.shape))] = array
    return stacked


def _compute_normal_equations(state: SubproblemState) -> tuple[FloatArray, FloatArray]:
    """Its terms in the joint normal equations (row, row), and its slacks (constraint, row)."""
    normals, slacks = state.evaluator.compute_normal_equations(state.point[None], state.transform)
    if state.subproblem.has_shared_priors:
        duplicates = state.compute_prior_rows(1 - state.subproblem.prior_weights)
        normals = normals - duplicates @ duplicates.T
    return normals[0], slacks[0]


def _eliminate_locals(states: Sequence[SubproblemState]) -> _Reduction:
    subproblems, size = [state.subproblem for state in states], max(len(state.point) for state in states)
    # One point takes less time in the kernels than in Python, so threads would gain nothing.
    results = list(map(_compute_normal_equations, states))
    normals = np.nan_to_num(symmetrize(_stack_padded([normal for normal, _ in results], (1 + size, 1 + size))))
    constraint_count = max(len(slack) for _, slack in results)
    slacks = np.nan_to_num(_stack_padded([slack for _, slack in results], (constraint_count, 1 + size)))
    points = _stack_padded([state.point for state in states], (size,))
    low, high = _stack_padded([subproblem.bounds for subproblem in subproblems], (2, size)).transpose(1, 0, 2)
    embeddings = _stack_padded(
        [subproblem.embedding for subproblem in subproblems], (size, subproblems[0].shared_count)
    )
    is_free = np.zeros(points.shape, bool)
    for subproblem, row in zip(subproblems, is_free, strict=True):
        row[subproblem.continuous_local_indices] = True
    gradients, hessians = normals[:, 1:, :1], normals[:, 1:, 1:]
    is_free &= ~(((points <= low) & (gradients[:, :, 0] > 0)) | ((points >= high) & (gradients[:, :, 0] < 0)))
    diagonals = np.abs(hessians.diagonal(axis1=1, axis2=2))

    slacks /= np.maximum(np.linalg.norm(slacks[:, :, 1:], axis=2, keepdims=True), 1e-300)
    is_local = (slacks[:, :, 1:] * is_free[:, None]).any(axis=2)
    # An active constraint makes the local parameters follow the shared ones along its boundary.
    directions = slacks[:, :, 1:] * (is_local & (slacks[:, :, 0] < _ACTIVE_DISTANCE))[:, :, None]
    hessians = (
        hessians + _CONSTRAINT_STIFFNESS * (diagonals.max(axis=1) + 1)[:, None, None] * directions.mT @ directions
    )
    jitter = np.where(is_free, _ROUNDING_ERROR * diagonals + 1e-14 * hessians.diagonal(axis1=1, axis2=2) + _RIDGE, 1)
    local_hessians = hessians * (is_free[:, :, None] & is_free[:, None]) + jitter[:, None] * np.eye(size)
    responses = embeddings - np.linalg.solve(local_hessians, hessians @ embeddings * is_free[:, :, None])
    eigenvalues, eigenvectors = np.linalg.eigh((responses.mT @ hessians @ responses).sum(axis=0))

    constraints = np.concatenate([slacks[:, :, :1], slacks[:, :, 1:] @ embeddings], axis=2)[~is_local]
    return _Reduction(
        (responses.mT @ gradients).sum(axis=0)[:, 0],
        (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T,  # Rounding can make a small one negative.
        responses,
        np.unique(constraints[constraints[:, 1:].any(axis=1)].round(12), axis=0),
    )


def _solve_step(gradient: FloatArray, hessian: FloatArray, bounds: FloatArray, constraints: FloatArray) -> FloatArray:
    """Minimizes the quadratic model within `bounds` (2, shared), where the linearized slacks are non-negative."""
    scale = 1 / np.sqrt(np.abs(hessian.diagonal()))
    gradient, hessian = gradient * scale, hessian * np.outer(scale, scale)
    norms = np.linalg.norm(constraints[:, 1:] * scale, axis=1)
    slacks, slopes = constraints[:, 0] / norms, constraints[:, 1:] * scale / norms[:, None]
    result = minimize(
        lambda step: (step @ (gradient + hessian @ step / 2), gradient + hessian @ step),
        np.zeros(len(gradient)),
        jac=True,
        method="SLSQP",
        bounds=(bounds / scale).T,
        constraints=[{"type": "ineq", "fun": lambda step: slacks + slopes @ step, "jac": lambda step: slopes}]
        * bool(len(constraints)),
        options={"ftol": 1e-10, "maxiter": 200},
    )
    return np.asarray(result.x * scale)
