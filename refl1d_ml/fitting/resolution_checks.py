"""Repeats the end of a fit with another resolution: a converged integral, or the other reading of an unlabelled dQ."""

from functools import partial

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode, format_list
from refl1d_ml.fitting.estimate import Estimate
from refl1d_ml.fitting.smearing import oversample_problem, preserve_probes
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.partitioned_evaluator import rebuild_evaluator
from refl1d_ml.measurements.oversampling import DEFAULT_MAX_THICKNESS
from refl1d_ml.optimize.defect_correction import (
    Minimum,
    apply_defect_correction,
    evaluate_reference,
    project_to_feasible,
)
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.optimize.partitioned_search import find_best_minimum

MAX_LOCAL_DEFECT = 0.15  # rms, relative to R; beyond it the best minimum may lie in another basin
SIGNIFICANT_REDUCTION = 16.0  # in total χ², in units of the variance of the remaining residuals
MIN_RELATIVE_REDUCTION = 0.1
CORRECTION_SIGMAS = 0.05  # the accuracy of the corrected values that a diagnostic gives


def _is_reduction_significant(candidate: Estimate, original: Estimate) -> bool:
    reduction = original.minimum.nllf - candidate.minimum.nllf
    return 2 * reduction > SIGNIFICANT_REDUCTION * max(candidate.chisq, 1.0)


def _is_negligible(defect: FloatArray, estimate: Estimate) -> bool:
    """Whether one Gauss-Newton step puts the effect of this change of the residuals well below both thresholds."""
    residuals, step = estimate.residuals + defect, estimate.compute_score_test(defect).response[:, 0]
    for parameter_indices, data_indices, jacobian in estimate.jacobian_blocks:
        residuals[data_indices] += step[parameter_indices] @ jacobian
    is_chisq_close = residuals @ residuals >= (1 - MIN_RELATIVE_REDUCTION / 2) * estimate.residuals @ estimate.residuals
    return bool(is_chisq_close and (step**2 <= 0.6**2 * np.diag(estimate.covariance)).all())


def _evaluate_on_probes(evaluator: Evaluator, point: FloatArray, offset: FloatArray | float) -> Minimum:
    """As `evaluate_reference`, where `offset` (datum,) is the defect of the kernel's slices."""
    point = project_to_feasible(evaluator, point)
    residuals = evaluator.compute_probe_residuals(point) + offset
    nllf = float(residuals @ residuals / 2 + evaluator.prior.compute_cost(point[None])[0])
    return Minimum(point, nllf, evaluator.residual_transform.add_offset(residuals - evaluator.compute_residuals(point)))


def check_q_oversampling(search: MultistartSearch, estimate: Estimate) -> tuple[Diagnostic, Estimate] | None:
    """If the probes' Q grids are too coarse for this fit: the diagnostic, and the fit with a converged integral."""
    evaluator, best, should_stop = estimate.evaluator, estimate.minimum, search.should_stop
    evaluate = evaluate_reference
    if not evaluator.fallback_reason:  # refl1d is up to 50 times slower than the kernel on the many further nodes
        offset = 0.0 if evaluator.is_exact else estimate.residuals - evaluator.compute_probe_residuals(best.point)
        evaluate = partial(_evaluate_on_probes, offset=offset)
    with preserve_probes(evaluator.problem):
        has_grown, max_thickness = oversample_problem(evaluator.problem, estimate.x)
        if not has_grown:
            return None
        start = evaluate(evaluator, best.point)
        defect = evaluator.compute_residuals(best.point, start.transform) - estimate.residuals
        relative_defect = defect / np.hypot(evaluator.data * evaluator.weight, 3)
        is_local = np.sqrt(np.mean(relative_defect**2)) <= MAX_LOCAL_DEFECT
        if is_local and _is_negligible(defect, estimate):
            return None
        if is_local or estimate.is_noise or evaluator.fallback_reason:
            min_reduction = (CORRECTION_SIGMAS * estimate.error_scale) ** 2 / 2
            minimum = apply_defect_correction(evaluator, start, should_stop, min_reduction, evaluate)
        else:
            evaluator = rebuild_evaluator(evaluator)
            minimum = find_best_minimum(search, evaluator, best.point)
        corrected = Estimate.from_minimum(evaluator, minimum, None, should_stop)
    if estimate.is_noise and _is_reduction_significant(estimate, corrected):
        return None  # only data that refl1d simulated on these Q points fit the coarse integral and no other
    moved = corrected.list_moved_parameters(estimate)
    is_better = _is_reduction_significant(corrected, estimate)
    if not (moved or (is_better and corrected.chisq < (1 - MIN_RELATIVE_REDUCTION) * estimate.chisq)):
        return None
    argument = f", max_thickness={2 * max_thickness:.0f}" if max_thickness > DEFAULT_MAX_THICKNESS else ""
    message = (
        f"The probe's Q points are too few to integrate its resolution. With a converged integral, chisq is "
        f"{corrected.chisq:.4g} (not {estimate.chisq:.4g})"
        + (f", and {format_list(moved)}" if moved else "")
        + f". For each probe, add the line refl1d_ml.oversample_probe(probe{argument}), and fit again."
    )
    return Diagnostic(DiagnosticCode.UNDERSAMPLED, message), corrected


def check_resolution_width(search: MultistartSearch, estimate: Estimate) -> list[Diagnostic]:
    """Where `load` assumed that dQ is σ or a FWHM, report if the other reading fits decisively better."""
    problem, should_stop = estimate.evaluator.problem, search.should_stop
    all_probes = {id(dataset.probe): dataset.probe for dataset in estimate.evaluator.datasets}.values()
    if not (probes := [probe for probe in all_probes if hasattr(probe, "alternative_dQ_factor")]):
        return []
    residuals = estimate.evaluator.compute_probe_residuals(estimate.minimum.point)
    with preserve_probes(problem):
        for probe in probes:
            probe.dQ = getattr(probe, "dQo", probe.dQ) * probe.alternative_dQ_factor
        problem.model_update()
        change = estimate.evaluator.compute_probe_residuals(estimate.minimum.point) - residuals
        if not estimate.needs_refit(estimate.compute_score_test(change)):
            return []
        oversample_problem(problem, estimate.x)
        evaluator = rebuild_evaluator(estimate.evaluator)
        starts = np.vstack([estimate.minimum.point, search.points[:3]])
        stages = make_refinement_stages(evaluator.residual_transform)
        points, costs = minimize_batch(evaluator, starts, stages, evaluator.space.get_bounds(), should_stop)
        minimum = evaluate_reference(evaluator, points[np.argmin(costs)])
        alternative = Estimate.from_minimum(evaluator, minimum, None, should_stop)
    if not _is_reduction_significant(alternative, estimate):
        return []
    is_fwhm, moved = probes[0].alternative_dQ_factor < 1, alternative.list_moved_parameters(estimate)
    message = (
        f"The file does not say how dQ is defined, and reading it as {'a FWHM' if is_fwhm else '1 sigma'} fits "
        f"decisively better: chisq is {alternative.chisq:.4g} (not {estimate.chisq:.4g})"
        + (f", and {format_list(moved)}" if moved else "")
        + f". Pass FWHM={is_fwhm} to refl1d_ml.load, and fit again."
    )
    return [Diagnostic(DiagnosticCode.RESOLUTION_WIDTH, message)]
