"""From the minima of a search to a result: uncertainties, samples and diagnostics."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refl1d_ml.fitting import diagnostics
from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode, format_list
from refl1d_ml.fitting.estimate import Estimate, get_chisq_per_nllf
from refl1d_ml.fitting.evidence import diagnose_evidence, integrate_posterior
from refl1d_ml.fitting.identifiability import diagnose_bounds, diagnose_unconstrained
from refl1d_ml.fitting.misfit import diagnose_misfit
from refl1d_ml.fitting.posterior import PosteriorSummary
from refl1d_ml.fitting.q_shift import LARGE_REDUCTION, QShiftEstimate, estimate_q_shift
from refl1d_ml.fitting.resolution_checks import check_q_oversampling, check_resolution_width
from refl1d_ml.fitting.result import FitResult, Solution, Status
from refl1d_ml.fitting.settings import FitSettings
from refl1d_ml.fitting.snapshot import add_bands, take_snapshot
from refl1d_ml.inference.likelihood import Likelihood
from refl1d_ml.inference.modes import find_modes
from refl1d_ml.inference.posterior_sampling import MAX_R_HAT, MIN_EFFECTIVE_SAMPLES, PosteriorSampler
from refl1d_ml.optimize.defect_correction import Minimum
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.seeding.protocol import Seeder


def assess_fit(
    search: MultistartSearch,
    minima: list[Minimum],
    status: Status,
    settings: FitSettings,
    seeder: Seeder | None,
    notes: list[str],
    on_message: Callable[[str], None],
) -> FitResult:
    evaluator, space = search.evaluator, search.evaluator.space
    estimate = Estimate.from_minimum(evaluator, minima[0], settings.error_scale, search.should_stop)
    chisq_per_nllf = get_chisq_per_nllf(evaluator.problem)
    solutions = tuple(Solution(space.denormalize(item.point), chisq_per_nllf * item.nllf) for item in minima)
    findings, q_shift = _diagnose_fit(search, estimate, seeder)
    findings += diagnostics.diagnose_status(status)
    findings += diagnostics.diagnose_other_minima([solution.chisq for solution in solutions[1:]])

    state, sampling, posterior = None, None, PosteriorSummary.from_hessian(estimate, search.rng)
    if settings.samples:
        state, sampling = _draw_samples(search, minima, estimate.error_scale, settings.samples, on_message, findings)
    if state is not None:
        values = state.chains()[1].reshape(-1, space.parameter_count)
        posterior = PosteriorSummary.from_samples(estimate, values, search.rng)
    evidence = integrate_posterior(search, minima, settings.error_scale) if settings.evidence else None
    findings += diagnose_evidence(evidence) if settings.evidence else []
    snapshot = take_snapshot(evaluator.problem, [solution.x for solution in solutions])
    return FitResult(
        labels=space.labels,
        x=estimate.x,
        stderr=posterior.stderr,
        chisq=estimate.chisq,
        nllf=minima[0].nllf,
        status=status,
        diagnostics=diagnostics.sort_diagnostics(findings),
        error_scale=float(estimate.error_scale),
        solutions=solutions,
        on_bound=tuple(estimate.is_at_bound.tolist()),
        q_shift=q_shift.shift,
        network=seeder.name if seeder else None,
        on_kernel=not evaluator.fallback_reason,
        local_fits=search.fit_count,
        seed=int(settings.seed),
        net=settings.net,
        snapshot=snapshot if search.should_stop() else add_bands(snapshot, evaluator, estimate.x, posterior),
        notes=(*notes, *(seeder.notes if seeder else ())),
        covariance=posterior.covariance,
        quantiles=posterior.quantiles,
        sampling=sampling,
        q_scan=None if q_shift.scan is None else q_shift.scan * [[1], [chisq_per_nllf]],
        samples=state,
        log_evidence=evidence.log_evidence if evidence else None,
        log_evidence_error=evidence.error if evidence else None,
    )


def _diagnose_fit(
    search: MultistartSearch, estimate: Estimate, seeder: Seeder | None
) -> tuple[list[Diagnostic], QShiftEstimate]:
    evaluator = estimate.evaluator
    findings = [
        Diagnostic(DiagnosticCode.ASSUMED_INPUT, assumption)
        for dataset in evaluator.datasets
        for assumption in getattr(dataset.probe, "assumptions", ())
    ]
    if evaluator.fallback_reason and evaluator.datasets:
        message = (
            f"refl1d evaluated this model, because {evaluator.fallback_reason}. The result is the same, but the "
            "compiled kernel is much faster if you can write the model without that."
        )
        findings.append(Diagnostic(DiagnosticCode.SLOW_EVALUATOR, message))
    elif evaluator.callback_names:
        message = (
            f"The compiled kernel evaluated this model, but called Python for {format_list(evaluator.callback_names)}. "
            "The result is the same, but refl1d's own layer types and plain NumPy formulas are much faster."
        )
        findings.append(Diagnostic(DiagnosticCode.SLOW_EVALUATOR, message))
    q_shift = estimate_q_shift(search, estimate, seeder)
    if search.should_stop():  # the checks below assume a minimum
        return findings, q_shift

    secondary_diagnostics = list(q_shift.diagnostics)
    if evaluator.datasets and (undersampled := check_q_oversampling(search, estimate)):
        diagnostic, corrected = undersampled
        findings.append(diagnostic)
        if corrected.chisq < (1 - LARGE_REDUCTION) * estimate.chisq:
            # Aliasing also causes misfits, shifts and values on bounds, so diagnose the corrected fit.
            estimate, secondary_diagnostics = corrected, []
    else:
        findings += check_resolution_width(search, estimate)
    secondary_diagnostics += [*diagnose_misfit(estimate), *diagnose_bounds(estimate), *diagnose_unconstrained(estimate)]
    return findings + secondary_diagnostics, q_shift


def _draw_samples(
    search: MultistartSearch,
    minima: list[Minimum],
    error_scale: float,
    count: int,
    on_message: Callable[[str], None],
    findings: list[Diagnostic],
) -> tuple[Any, dict[str, float] | None]:
    """bumps' MCMCDraw and the sampler's statistics, or None if sampling was stopped. Appends to `findings`."""
    from refl1d_ml.inference.mcmc_state import make_mcmc_state  # importing bumps' DREAM takes longer than a small fit

    evaluator, samples = search.evaluator, None
    if not search.should_stop():
        likelihood = Likelihood(evaluator, minima[0].transform.scale_errors(error_scale))
        modes = find_modes(search, likelihood, np.array([minimum.point for minimum in minima]))
        sampler = PosteriorSampler(likelihood, error_scale, search.rng, search.should_stop, on_message)
        samples = sampler.sample(modes, count)
    if samples is None:
        message = (
            "Sampling was stopped, so the uncertainties come from the Hessian. Fit again for samples."
            if search.should_stop()
            else "No draw satisfied the constraints, so there are no samples and the uncertainties come from the "
            "Hessian. Write an equality as an expression, as in b.thickness = a.thickness."
        )
        findings.append(Diagnostic(DiagnosticCode.NOT_CONVERGED, message))
        return None, None
    message = (
        f"The samples have not converged: split R-hat is {samples.r_hat:.3g} (limit {MAX_R_HAT}), and the "
        f"effective sample size is {samples.effective_sample_size:.0f} (limit {MIN_EFFECTIVE_SAMPLES}). Do not "
        "rely on the intervals. Fix parameters that the data do not determine, or narrow the ranges to one solution."
    )
    if not samples.has_converged:
        findings.append(Diagnostic(DiagnosticCode.NOT_CONVERGED, message))
    length, chain_count, _ = samples.points.shape
    statistics = {
        "sample_count": length * chain_count,
        "chain_count": chain_count,
        "r_hat": samples.r_hat,
        "effective_sample_size": samples.effective_sample_size,
    }
    return make_mcmc_state(evaluator, samples, minima[0]), statistics
