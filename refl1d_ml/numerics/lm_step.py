"""One Levenberg-Marquardt step for each of a batch of local fits, within bounds and constraints."""

import math

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.numerics.jit import compiled_without_allocation, inlined

# Columns of a fit's `state`.
MERIT, DAMPING, DAMPING_FACTOR, PREDICTED_REDUCTION, SMALL_STEP_COUNT = range(5)
STATE_SIZE = 5
# A constraint violation of 1% of the ranges multiplies the cost by 11.
PENALTY_WEIGHT = 1e5
ACTIVE_SET_PASSES = 4
MIN_DAMPING = 1e-9
MAX_DAMPING = 1e7
DIAGONAL_JITTER = 1e-7  # the rounding error of the normal equations, which are summed in float32

# Points (fit, coordinate), their normal equations (fit, row, row), and their slacks (fit, constraint, row).
type Terms = tuple[FloatArray, FloatArray, FloatArray]


def get_workspace_shapes(coordinate_count: int, constraint_count: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of a float64 and an integer array."""
    return (coordinate_count + 2, coordinate_count), (3, max(coordinate_count, constraint_count))


@inlined
def _compute_squared_gradient(slack: FloatArray, constraint_index: int) -> float:
    total = 1e-300
    for i in range(1, slack.shape[1]):
        total += slack[constraint_index, i] ** 2
    return total


@inlined
def _solve_cholesky(matrix: FloatArray, vector: FloatArray, count: int) -> bool:
    """Solve in place from the lower triangle. False if `matrix` is not positive definite."""
    last = count - 1
    for j in range(count):
        diagonal, total = matrix[j, j], vector[j]
        for k in range(j):
            diagonal -= matrix[j, k] * matrix[j, k]
            total -= matrix[j, k] * vector[k]
        if not diagonal > 0:
            return False
        scale = 1 / math.sqrt(diagonal)
        matrix[j, j], vector[j] = scale, total * scale  # the diagonal is kept inverted
        for r0 in range(j + 1, count, 4):  # four rows share the loads of row j
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            s0, s1, s2, s3 = matrix[r0, j], matrix[r1, j], matrix[r2, j], matrix[r3, j]
            for k in range(j):
                factor = matrix[j, k]
                s0 -= factor * matrix[r0, k]
                s1 -= factor * matrix[r1, k]
                s2 -= factor * matrix[r2, k]
                s3 -= factor * matrix[r3, k]
            matrix[r0, j], matrix[r1, j], matrix[r2, j], matrix[r3, j] = s0 * scale, s1 * scale, s2 * scale, s3 * scale
    for i in range(count - 1, -1, -1):
        vector[i] *= matrix[i, i]
        for k in range(i):
            vector[k] -= matrix[i, k] * vector[i]
    return True


@inlined
def _compute_step(
    point: FloatArray,
    normal: FloatArray,
    slack: FloatArray,
    damping: float,
    bounds: FloatArray,
    step: FloatArray,
    workspace: FloatArray,
    index_workspace: IntArray,
) -> float:
    """Fill `step`, and return the predicted reduction of the merit; NaN if the damped matrix is indefinite."""
    coordinate_count, constraint_count = len(point), len(slack)
    free_indices, active_bounds, active_constraints = index_workspace[0], index_workspace[1], index_workspace[2]
    vector, matrix = workspace[coordinate_count], workspace
    penalty = 2 * PENALTY_WEIGHT * (abs(normal[0, 0]) / 2 + 1)
    for i in range(coordinate_count):
        step[i] = 0
        gradient = normal[1 + i, 0]
        points_outward = (point[i] <= bounds[0, i] and gradient > 0) or (point[i] >= bounds[1, i] and gradient < 0)
        active_bounds[i] = bounds[0, i] >= bounds[1, i] or (points_outward and constraint_count == 0)
    # Isotropic damping keeps insensitive coordinates from moving to their bounds.
    ridge = damping * max(abs(normal[0, 0]), 1.0)
    for c in range(constraint_count):
        active_constraints[c] = slack[c, 0] < 0

    for _ in range(ACTIVE_SET_PASSES):
        count = 0
        for i in range(coordinate_count):
            if not active_bounds[i]:
                free_indices[count] = i
                count += 1
                step[i] = 0
        for a in range(count):
            i = free_indices[a]
            vector[a] = -normal[1 + i, 0]
            for b in range(a + 1):
                matrix[a, b] = normal[1 + i, 1 + free_indices[b]]
            matrix[a, a] += ridge + DIAGONAL_JITTER * matrix[a, a]
        for j in range(coordinate_count):
            if step[j] != 0:
                for a in range(count):
                    vector[a] -= normal[1 + max(free_indices[a], j), 1 + min(free_indices[a], j)] * step[j]
        for c in range(constraint_count):
            if active_constraints[c]:
                weight, predicted_slack = penalty / _compute_squared_gradient(slack, c), slack[c, 0]
                for j in range(coordinate_count):
                    predicted_slack += slack[c, 1 + j] * step[j]
                for a in range(count):
                    vector[a] -= weight * predicted_slack * slack[c, 1 + free_indices[a]]
                    for b in range(a + 1):
                        matrix[a, b] += weight * slack[c, 1 + free_indices[a]] * slack[c, 1 + free_indices[b]]
        if not _solve_cholesky(matrix, vector, count):
            return np.nan

        has_changed = False
        for a in range(count):
            i = free_indices[a]
            step[i] = min(max(vector[a], bounds[0, i] - point[i]), bounds[1, i] - point[i])
            if step[i] != vector[a]:
                active_bounds[i] = has_changed = True
        for c in range(constraint_count):
            predicted_slack = slack[c, 0]
            for j in range(coordinate_count):
                predicted_slack += slack[c, 1 + j] * step[j]
            if (predicted_slack < 0) != active_constraints[c]:
                active_constraints[c], has_changed = predicted_slack < 0, True
        if not has_changed:
            break

    predicted_reduction = 0.0
    for i in range(coordinate_count):
        curvature = 0.5 * normal[1 + i, 1 + i] * step[i]
        for j in range(i):
            curvature += normal[1 + i, 1 + j] * step[j]
        predicted_reduction -= step[i] * (normal[1 + i, 0] + curvature)
    for c in range(constraint_count):
        predicted_slack = slack[c, 0]
        for j in range(coordinate_count):
            predicted_slack += slack[c, 1 + j] * step[j]
        predicted_reduction += (
            0.5
            * penalty
            / _compute_squared_gradient(slack, c)
            * (min(slack[c, 0], 0) ** 2 - min(predicted_slack, 0) ** 2)
        )
    return predicted_reduction


@compiled_without_allocation
def update_lm_batch(
    active_indices: IntArray,
    trial_terms: Terms,
    best_terms: Terms,
    states: FloatArray,
    bounds: FloatArray,
    tolerance: float,
    workspaces: tuple[FloatArray, IntArray],
) -> int:
    """Accept or reject the trial points, write the next ones in place of the first, and return their count.

    Trial i belongs to fit `active_indices[i]`. `best_terms` and `states` hold each fit's best point. The merit is the
    cost plus the constraint penalty. A fit terminates when two consecutive steps reduce it by less than the fraction
    `tolerance`. `workspaces` have the shapes of `get_workspace_shapes`.
    """
    trials, trial_normals, trial_slacks = trial_terms
    points, normals, slacks = best_terms
    workspace, index_workspace = workspaces
    coordinate_count, constraint_count = points.shape[1], slacks.shape[1]
    step = workspace[coordinate_count + 1]
    active_count = 0
    for trial_index in range(len(trial_normals)):
        fit_index = active_indices[trial_index]
        state = states[fit_index]
        merit = cost = trial_normals[trial_index, 0, 0] / 2
        for c in range(constraint_count):
            if not trial_slacks[trial_index, c, 0] >= 0:
                violation = trial_slacks[trial_index, c, 0] ** 2 / _compute_squared_gradient(
                    trial_slacks[trial_index], c
                )
                merit += PENALTY_WEIGHT * (abs(cost) + 1) * violation
        reduction = state[MERIT] - merit
        if reduction > 0:
            if state[MERIT] < np.inf:
                state[DAMPING] = max(
                    state[DAMPING] * max(0.2, 1 - (2 * reduction / state[PREDICTED_REDUCTION] - 1) ** 3), MIN_DAMPING
                )
            is_small = reduction < tolerance * (abs(merit) + 1)
            state[SMALL_STEP_COUNT] = state[SMALL_STEP_COUNT] + 1 if is_small else 0
            state[MERIT], state[DAMPING_FACTOR] = merit, 3
            for i in range(coordinate_count + 1):
                for j in range(i + 1):
                    normals[fit_index, i, j] = trial_normals[trial_index, i, j]
                for c in range(constraint_count):
                    slacks[fit_index, c, i] = trial_slacks[trial_index, c, i]
                if i < coordinate_count:
                    points[fit_index, i] = trials[trial_index, i]
        elif state[MERIT] == np.inf:
            continue
        else:
            state[DAMPING] *= state[DAMPING_FACTOR]
            state[DAMPING_FACTOR] *= 2
        while state[SMALL_STEP_COUNT] < 2 and state[DAMPING] < MAX_DAMPING:
            state[PREDICTED_REDUCTION] = _compute_step(
                points[fit_index],
                normals[fit_index],
                slacks[fit_index],
                state[DAMPING],
                bounds,
                step,
                workspace,
                index_workspace,
            )
            if state[PREDICTED_REDUCTION] > 0.01 * tolerance * (abs(state[MERIT]) + 1):
                for i in range(coordinate_count):
                    trials[active_count, i] = min(max(points[fit_index, i] + step[i], bounds[0, i]), bounds[1, i])
                active_indices[active_count] = fit_index
                active_count += 1
                break
            if state[PREDICTED_REDUCTION] >= 0:
                break
            state[DAMPING] *= 8
    return active_count
