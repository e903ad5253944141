"""Whether the data fit better at a shifted Q, as after a slight misalignment."""

from dataclasses import dataclass, replace

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode, format_list
from refl1d_ml.fitting.estimate import Estimate
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import SolverStage
from refl1d_ml.forward.parameter_space import MAX_Q_SHIFT
from refl1d_ml.measurements.instrument import MAX_Q_OFFSET
from refl1d_ml.optimize.continuation import MUTATION_SCHEDULES
from refl1d_ml.optimize.defect_correction import Minimum
from refl1d_ml.optimize.levenberg_marquardt import minimize_batch
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.seeding.protocol import Seeder

MIN_SIGNIFICANCE = 9.0  # the reduction of total χ², in units of the remaining χ² per point: three standard deviations
LARGE_REDUCTION = 0.15  # of χ²
CHISQ_ATOL = 0.01  # in total χ², so that data without noise do not call for a shift
TRIED_MINIMUM_COUNT = 3
MUTATION_COUNT = 24
SCAN_POINT_COUNT = 41
# 1/Å, added to the best shift. The cost has a local minimum wherever a critical edge crosses a calculated Q.
RESTART_SHIFTS = np.array([0, -5e-5, 5e-5])


@dataclass(frozen=True)
class QShiftEstimate:
    shift: float = 0.0  # 1/Å: true Q = measured Q + shift
    scan: FloatArray | None = None  # (2, shift): shifts in 1/Å, and the cost at each
    diagnostics: tuple[Diagnostic, ...] = ()


def estimate_q_shift(search: MultistartSearch, estimate: Estimate, seeder: Seeder | None) -> QShiftEstimate:
    """The mean shift of the model's own offsets, if it fits any. Otherwise the shift that the data call for, or 0."""
    evaluator, best = estimate.evaluator, estimate.minimum
    offset = get_fitted_offset(evaluator, best.point)
    if evaluator.fallback_reason or search.should_stop():
        return QShiftEstimate(offset or 0.0)
    if offset is not None:
        return QShiftEstimate(offset, _scan_shifts(evaluator, best) + np.array([[offset], [0]]))

    space, test = evaluator.space, estimate.compute_score_test(MAX_Q_OFFSET * estimate.q_slopes)
    if not estimate.needs_refit(test):
        step = space.with_q_shift(np.append(test.response, 0), MAX_Q_OFFSET)
        return QShiftEstimate(0.0, _scan_shifts(evaluator, best, step))
    cost = float(evaluator.compute_cost(best.point[None], best.transform, constrained=False)[0])
    point, shifted_cost = _fit_with_shift(search, best, cost, seeder)
    if not 2 * (cost - shifted_cost) > MIN_SIGNIFICANCE * 2 * shifted_cost / len(evaluator.data) + CHISQ_ATOL:
        return QShiftEstimate(0.0, _scan_shifts(evaluator, best, point - best.point))

    starts = space.with_q_shift(np.tile(point, (len(RESTART_SHIFTS), 1)), space.get_q_shift(point) + RESTART_SHIFTS)
    stage = SolverStage(best.transform, max_steps=80, tolerance=1e-5, damping=100)  # short steps stay in their basin
    points, costs = minimize_batch(evaluator, starts, [stage], space.get_bounds(MAX_Q_OFFSET), search.should_stop)
    minimum = Minimum(points[np.argmin(costs)], float(costs.min()), best.transform)
    shifted = Estimate.from_minimum(evaluator, minimum, None, search.should_stop)
    test = shifted.compute_score_test(MAX_Q_OFFSET * shifted.q_slopes)
    shifted = replace(shifted, covariance=shifted.covariance + test.response @ test.covariance @ test.response.T)
    shift, moved, diagnostics = float(space.get_q_shift(minimum.point)), shifted.list_moved_parameters(estimate), []
    if moved or minimum.nllf < (1 - LARGE_REDUCTION) * cost:
        chisq = shifted.chisq * (1 + 1 / max(evaluator.problem.dof - 1, 1))  # the shift takes a degree of freedom
        limit = "" if abs(shift) < 0.95 * MAX_Q_SHIFT else f", limit={3 * MAX_Q_SHIFT:g}"
        message = (
            f"A shift of {shift:+.3e} +/- {MAX_Q_OFFSET * np.sqrt(test.covariance.item()):.1e} 1/A in Q lowers chisq "
            f"from {estimate.chisq:.4g} to {chisq:.4g}"
            + (f", and gives {format_list(moved)}" if moved else "")
            + f". If the sample may be misaligned, fit it: probe = refl1d_ml.with_q_offset(probe{limit})."
        )
        diagnostics.append(Diagnostic(DiagnosticCode.Q_SHIFT, message))
    return QShiftEstimate(shift, _scan_shifts(evaluator, best, minimum.point - best.point), tuple(diagnostics))


def get_fitted_offset(evaluator: Evaluator, point: FloatArray) -> float | None:
    datasets = [dataset for dataset in evaluator.datasets if _has_free_offset(dataset.probe)]
    if not datasets:
        return None
    evaluator.problem.setp(evaluator.space.denormalize(point))
    shifts = [
        np.mean(dataset.probe.Q - dataset.probe.Qo)
        for index, _ in enumerate(evaluator.problem.models)  # iterating sets each model's free variables
        for dataset in datasets
        if dataset.model_index == index
    ]
    return float(np.mean(shifts))


def _has_free_offset(probe: object) -> bool:
    offsets = [getattr(probe, name) for name in ("q_offset", "theta_offset") if hasattr(probe, name)]
    return any(not parameter.fixed for offset in offsets for parameter in offset.parameters())


def _fit_with_shift(
    search: MultistartSearch, best: Minimum, cost: float, seeder: Seeder | None
) -> tuple[FloatArray, float]:
    evaluator, bounds = search.evaluator, search.evaluator.space.get_bounds(MAX_Q_OFFSET)
    starts = np.vstack([best.point, search.archive.get_distinct_minima(TRIED_MINIMUM_COUNT)[1:]])
    if seeder and seeder.q_shift_scan:
        starts = np.vstack([starts, seeder.generate_starts(2, search.rng)])
    stage = SolverStage(best.transform, max_steps=15, tolerance=1e-3, damping=0.1)
    points, costs = minimize_batch(evaluator, starts, [stage], bounds, search.should_stop)
    if costs.min() < (1 - LARGE_REDUCTION) * cost:
        # Without the shift, a neighboring fringe order may have fitted best.
        count = MUTATION_COUNT // 4 if evaluator.callback_names else MUTATION_COUNT
        starts = search.mutations.generate_mutations(points[np.argsort(costs)], count, search.rng)
        stages = [*search.schedules.stages[:-1], SolverStage(best.transform, max_steps=30, tolerance=2e-3)]
        mask = search.schedules.get_stage_mask(MUTATION_SCHEDULES, count)
        mutated, mutated_costs = minimize_batch(evaluator, starts, stages, bounds, search.should_stop, mask)
        points, costs = np.vstack([points, mutated]), np.append(costs, mutated_costs)
    return points[np.argmin(costs)], float(costs.min())


def _scan_shifts(evaluator: Evaluator, best: Minimum, step: FloatArray | None = None) -> FloatArray:
    """The cost along the line through the best fit and that plus `step`, on which the parameters compensate."""
    space, step = evaluator.space, 0 * best.point if step is None else step
    step_shift = float(space.get_q_shift(step))
    shifts = np.unique(np.append(np.linspace(-MAX_Q_OFFSET, MAX_Q_OFFSET, SCAN_POINT_COUNT), step_shift))
    gradient = step / step_shift if abs(step_shift) > 1e-3 * MAX_Q_SHIFT else 0
    points = space.with_q_shift(np.clip(best.point + shifts[:, None] * gradient, *space.get_bounds()), shifts)
    return np.array([shifts, evaluator.compute_cost(points, best.transform, constrained=False)])
