"""Minimization of the reference's cost, with the kernel's derivatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import accelerate_reference, build_reference_evaluator
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.optimize.levenberg_marquardt import StagePreset, make_refinement_stages, minimize_batch
from refl1d_ml.optimize.residual_statistics import ResidualStatistics

MAX_CORRECTIONS = 8
FEASIBILITY_MARGIN = 1e-10  # of the ranges
DEFECT_TOLERANCE = 1e-3  # the squared norm of the defect, as a fraction of the cost
MAX_REFERENCE_DATA = 5000  # refl1d's convolution is quadratic in the number of points
RANDOM_TRIALS_PER_PARAMETER = 15
STAGNANT_TRIALS_PER_PARAMETER = 4
RANDOM_BATCH_SIZE = 4
STEP_PROBE_SIGMAS, MIN_STEP_COST = 0.3, 0.5
PROBE_COUNT = 6
PROBE_RADIUS = 1.5  # in σ


@dataclass(frozen=True)
class Minimum:
    point: FloatArray  # (coordinate,)
    nllf: float  # the reference's
    transform: ResidualTransform  # with which the evaluator has the reference's residuals at `point`


def select_best(*minima: Minimum) -> Minimum:
    return min(minima, key=lambda minimum: minimum.nllf)


def project_to_feasible(evaluator: Evaluator, point: FloatArray) -> FloatArray:
    """The nearest feasible point. The solver's penalty permits a small violation, and the reference permits none."""
    low, high = evaluator.space.get_bounds()
    for iteration in range(20 if evaluator.prior.constraint_count else 0):
        rows = evaluator.prior.evaluate_constraints(point[None])[0]
        slacks, gradients = rows[:, 0], rows[:, 1:]
        norms = np.linalg.norm(gradients, axis=1)
        if not np.isfinite(rows).all() or (slacks >= FEASIBILITY_MARGIN / 2 * norms).all():
            break
        is_active = slacks < (FEASIBILITY_MARGIN if iteration else 1e-6) * 2 * norms
        direction = gradients[is_active & (slacks < FEASIBILITY_MARGIN * norms)].sum(axis=0)
        is_free = ~(((point <= low) & (direction <= 0)) | ((point >= high) & (direction >= 0)))
        deficits = FEASIBILITY_MARGIN * norms[is_active] - slacks[is_active]
        point = np.clip(point + np.linalg.lstsq(gradients[is_active] * is_free, deficits, rcond=None)[0], low, high)
    return point


def evaluate_reference(evaluator: Evaluator, point: FloatArray) -> Minimum:
    point = project_to_feasible(evaluator, point)
    nllf, transform = evaluator.compute_reference_nllf(point), evaluator.residual_transform
    if not evaluator.fallback_reason and nllf < evaluator.problem.penalty_nllf:
        transform = transform.add_offset(evaluator.compute_reference_residuals() - evaluator.compute_residuals(point))
    return Minimum(point, nllf, transform)


def get_squared_defect(evaluator: Evaluator, minimum: Minimum) -> float:
    """The squared norm of the reference's residuals minus the evaluator's."""
    return float(np.sum((minimum.transform.offset - evaluator.residual_transform.offset) ** 2))


def apply_defect_correction(
    evaluator: Evaluator,
    best: Minimum,
    should_stop: StopCallback,
    min_reduction: float = 0.0,
    evaluate: Callable[[Evaluator, FloatArray], Minimum] = evaluate_reference,
) -> Minimum:
    """Add the defect to the kernel's residuals and minimize, until the reference's cost stops falling.

    A step is not evaluated if the kernel predicts that it lowers the cost by less than `min_reduction`.
    """
    bounds = evaluator.space.get_bounds()
    for _ in range(MAX_CORRECTIONS):
        if should_stop():
            break
        stages = make_refinement_stages(best.transform)
        (point,), (predicted_cost,) = minimize_batch(evaluator, best.point[None], stages, bounds, should_stop)
        if np.array_equal(point, best.point) or abs(best.nllf - predicted_cost) < min_reduction:
            break
        trial = evaluate(evaluator, point)
        if trial.nllf > best.nllf and not evaluator.is_exact and predicted_cost < best.nllf:
            trial = evaluate(evaluator, (point + best.point) / 2)
        reduction, best = best.nllf - trial.nllf, select_best(best, trial)
        if not reduction > 1e-5 * (abs(best.nllf) + 1):
            break
    return best


def refine_on_reference(
    evaluator: Evaluator, best: Minimum, rng: np.random.Generator, should_stop: StopCallback
) -> Minimum:
    """Continue on the reference alone, if the corrected kernel mispredicts its cost around `best`."""
    is_accurate = not get_squared_defect(evaluator, best) > DEFECT_TOLERANCE * (best.nllf + 1)
    if (is_accurate and not evaluator.is_discontinuous) or len(evaluator.data) > MAX_REFERENCE_DATA:
        return best
    if evaluator.is_discontinuous:
        best = _minimize_along_steps(evaluator, best, should_stop)
    tolerance = ResidualStatistics.from_point(evaluator, best.point).get_cost_tolerance(best.nllf)
    axes = _find_posterior_axes(evaluator, best)
    # The error at which the reduction that is left is negligible, even if all of that error comes from the gradient.
    max_error = PROBE_RADIUS * math.sqrt(tolerance / max(len(axes), 1))
    if evaluator.is_discontinuous:
        with accelerate_reference(evaluator) as reference:
            error = _measure_cost_error(evaluator, best, axes, rng, should_stop)
            if error < min(max_error, tolerance / 2):
                return best
            point = _search_neighborhood(reference, best.point, axes, min(tolerance, error), rng, should_stop)
        best = select_best(best, evaluate_reference(evaluator, point))
        if is_accurate:
            return best
    if _measure_cost_error(evaluator, best, axes, rng, should_stop) < max_error:
        return best
    reference = build_reference_evaluator(evaluator)
    stage = StagePreset.REFERENCE.make_stage(reference.residual_transform)
    (point,), _ = minimize_batch(reference, best.point[None], [stage], evaluator.space.get_bounds(), should_stop)
    return select_best(best, evaluate_reference(evaluator, point))


def _minimize_along_steps(evaluator: Evaluator, best: Minimum, should_stop: StopCallback) -> Minimum:
    """A local fit stalls at a step in the kernel's cost, so make each adjacent step a bound, and continue."""
    space, bounds = evaluator.space, evaluator.space.get_bounds()
    sigmas = (np.diag(evaluator.compute_hessian(best.point, best.transform)) + 1e4) ** -0.5
    offsets = STEP_PROBE_SIGMAS * sigmas[:, None] * np.eye(space.parameter_count, space.coordinate_count)
    points = np.clip(best.point + np.vstack([0 * offsets[:1], -offsets, offsets]), *bounds)
    costs = evaluator.compute_cost(points, best.transform, constrained=False)
    below, above = (costs[1:] - costs[0]).reshape(2, -1)
    # Without a step the sum is at most STEP_PROBE_SIGMAS², unless one side is clipped to its bound.
    indices = np.flatnonzero((below + above > MIN_STEP_COST) & (np.minimum(below, above) != 0))
    if not len(indices):
        return best
    bounds[(above > below)[indices].astype(int), indices] = best.point[indices]
    stages = make_refinement_stages(best.transform)
    (point,), (cost,) = minimize_batch(evaluator, best.point[None], stages, bounds, should_stop)
    return select_best(best, evaluate_reference(evaluator, point)) if cost < costs[0] - 0.01 else best


def _find_posterior_axes(evaluator: Evaluator, best: Minimum) -> FloatArray:
    """(axis, coordinate): the principal axes of the coordinates that are not on a bound, one σ long."""
    low, high = evaluator.space.get_bounds()
    free = np.flatnonzero((low < best.point) & (best.point < high))
    hessian = evaluator.compute_hessian(best.point, best.transform)[np.ix_(free, free)]
    eigenvalues, eigenvectors = np.linalg.eigh(hessian + 100 * np.eye(len(free)))
    axes = np.zeros((len(free), len(low)))
    axes[:, free] = (eigenvectors / np.sqrt(eigenvalues)).T
    return axes


def _draw_neighbor(
    evaluator: Evaluator, point: FloatArray, axes: FloatArray, radius: float, rng: np.random.Generator
) -> FloatArray:
    step = radius * rng.normal(size=len(axes)) @ axes / np.sqrt(max(len(axes), 1))
    return project_to_feasible(evaluator, np.clip(point + step, *evaluator.space.get_bounds()))


def _measure_cost_error(
    evaluator: Evaluator,
    best: Minimum,
    axes: FloatArray,
    rng: np.random.Generator,
    should_stop: StopCallback,
) -> float:
    """The rms difference between the reference's cost and the corrected kernel's, at random points near `best`."""
    points = np.array([_draw_neighbor(evaluator, best.point, axes, PROBE_RADIUS, rng) for _ in range(PROBE_COUNT)])
    costs = evaluator.compute_cost(np.vstack([best.point, points]), best.transform, constrained=False)
    errors = [
        0.0 if should_stop() else evaluator.compute_reference_nllf(point) - best.nllf - (cost - costs[0])
        for point, cost in zip(points, costs[1:], strict=True)
    ]
    return math.hypot(*errors) / math.sqrt(PROBE_COUNT)


def _search_neighborhood(
    reference: Evaluator,
    point: FloatArray,
    axes: FloatArray,
    tolerance: float,
    rng: np.random.Generator,
    should_stop: StopCallback,
) -> FloatArray:
    """A random search, since derivatives do not show the steps in the cost where `dA` merges slices."""
    (cost,), stagnant_count = reference.compute_cost(point[None]), 0
    for radius in np.geomspace(PROBE_RADIUS, 0.1, RANDOM_TRIALS_PER_PARAMETER * len(axes) // RANDOM_BATCH_SIZE):
        if should_stop() or stagnant_count > STAGNANT_TRIALS_PER_PARAMETER * len(axes):
            break
        trials = np.array([_draw_neighbor(reference, point, axes, radius, rng) for _ in range(RANDOM_BATCH_SIZE)])
        costs = reference.compute_cost(trials)
        stagnant_count = 0 if costs.min() < cost - tolerance / 2 else stagnant_count + len(trials)
        if costs.min() < cost:
            point, cost = trials[np.argmin(costs)], costs.min()
    return point
