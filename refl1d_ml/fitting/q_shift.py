"""Whether the data fit better at a shifted Q, as after a slight misalignment."""

from dataclasses import dataclass

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode, format_list
from refl1d_ml.fitting.estimate import Estimate
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import SolverStage
from refl1d_ml.forward.parameter_space import MAX_Q_SHIFT
from refl1d_ml.optimize.continuation import MUTATION_SCHEDULES
from refl1d_ml.optimize.defect_correction import Minimum
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.seeding.protocol import Seeder

MIN_SIGNIFICANCE = 9.0  # the reduction of total χ², in units of the remaining χ² per point: three standard deviations
LARGE_REDUCTION = 0.15  # of χ²
CHISQ_ATOL = 0.01  # in total χ², so that data without noise do not call for a shift
TRIED_MINIMUM_COUNT = 3
MUTATION_COUNT = 24
SCAN_POINT_COUNT = 41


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
        return QShiftEstimate(offset, _scan_shifts(evaluator, best, best.point) + np.array([[offset], [0]]))

    cost = float(evaluator.compute_cost(best.point[None], best.transform, constrained=False)[0])
    point, shifted_cost = _fit_with_shift(search, best, cost, seeder)
    if not 2 * (cost - shifted_cost) > MIN_SIGNIFICANCE * 2 * shifted_cost / len(evaluator.data) + CHISQ_ATOL:
        return QShiftEstimate(0.0, _scan_shifts(evaluator, best, point))
    bounds = evaluator.space.get_bounds(MAX_Q_SHIFT)
    (point,), (shifted_cost,) = minimize_batch(evaluator, point[None], make_refinement_stages(best.transform), bounds)
    shift, diagnostics = float(evaluator.space.get_q_shift(point)), []
    shifted = Estimate.from_minimum(evaluator, Minimum(point, shifted_cost, best.transform), None, search.should_stop)
    moved = shifted.list_moved_parameters(estimate)
    if moved or shifted_cost < (1 - LARGE_REDUCTION) * cost:
        limit = "" if abs(shift) < 0.95 * MAX_Q_SHIFT else f", limit={3 * MAX_Q_SHIFT:g}"
        message = (
            f"A shift of {shift:+.2e} 1/A in Q lowers chisq from {estimate.chisq:.4g} to {shifted.chisq:.4g}"
            + (f", and gives {format_list(moved)}" if moved else "")
            + f". If the sample may be misaligned, fit it: probe = refl1d_ml.with_q_offset(probe{limit})."
        )
        diagnostics.append(Diagnostic(DiagnosticCode.Q_SHIFT, message))
    return QShiftEstimate(shift, _scan_shifts(evaluator, best, point), tuple(diagnostics))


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
    evaluator, bounds = search.evaluator, search.evaluator.space.get_bounds(MAX_Q_SHIFT)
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


def _scan_shifts(evaluator: Evaluator, best: Minimum, shifted_point: FloatArray) -> FloatArray:
    """The cost along the line through the best fits without and with a shift, on which the parameters compensate."""
    space, best_shift = evaluator.space, evaluator.space.get_q_shift(shifted_point)
    shifts = np.unique(np.append(np.linspace(-MAX_Q_SHIFT, MAX_Q_SHIFT, SCAN_POINT_COUNT), best_shift))
    gradient = (shifted_point - best.point) / best_shift * (abs(best_shift) > 1e-3 * MAX_Q_SHIFT) if best_shift else 0
    points = space.with_q_shift(np.clip(best.point + shifts[:, None] * gradient, *space.get_bounds()), shifts)
    return np.array([shifts, evaluator.compute_cost(points, best.transform, constrained=False)])
