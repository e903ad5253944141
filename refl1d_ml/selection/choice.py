"""From the searched candidates to the chosen one: its script, its fit, and whether it can be trusted."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode, sort_diagnostics
from refl1d_ml.fitting.driver import fit
from refl1d_ml.fitting.evidence import diagnose_evidence
from refl1d_ml.fitting.result import FitResult, Status
from refl1d_ml.fitting.settings import FitSettings
from refl1d_ml.forward.parameter_space import UNIFORM_PRECISION
from refl1d_ml.inference.evidence import Evidence
from refl1d_ml.inference.hypothesis import compare_hypotheses
from refl1d_ml.selection.built_model import BuiltModel
from refl1d_ml.selection.candidate import Candidate
from refl1d_ml.selection.ranking import FittedModel, ModelComparison
from refl1d_ml.selection.search import ModelSearch
from refl1d_ml.selection.template import NATIVE_OXIDE, Range, Template, make_range

TIE_WINDOW = 1.0  # in log probability: within it, the model with fewer parameters is chosen
MIN_AGREEMENT = 0.6  # of the good models on the total thickness
MAX_DISCREPANCY = 0.3  # in ln R
_MAX_LOCAL_FITS = 1500  # of the final fit, which would run many thousands for a misfit
# The script's ranges: this many σ, plus this fraction of the value, or for an SLD of its prior range.
_MARGIN_SIGMAS, _MARGIN = 3.0, 0.03
# Of its range. A nuisance parameter that is less certain would end on a bound, so the script fixes it at its median.
_MAX_NUISANCE_STD = 0.16
_NUISANCE_NAMES = NATIVE_OXIDE, "resolution_scale"


def choose_model(
    search: ModelSearch, candidates: Sequence[Candidate], settings: FitSettings, load_warnings: Sequence[str]
) -> BuiltModel:
    evidences = compare_hypotheses(candidates, np.random.default_rng([settings.seed, 1]))
    models = {item: _summarize(item, evidence) for item, evidence in zip(candidates, evidences, strict=True)}
    threshold = max(model.log_probability for model in models.values()) - TIE_WINDOW
    ties = (item for item, model in models.items() if model.log_probability >= threshold)
    chosen = min(ties, key=lambda item: (models[item].parameter_count, -models[item].log_probability))
    evidence = models[chosen].evidence

    template = _build_script_template(chosen, evidence)
    problem = template.build_problem(
        {name: float(value) for name, value in chosen.read_values(chosen.best_point).items()}
    )
    result = fit(
        problem, "auto", settings.samples, seed=settings.seed, threads=settings.threads, max_local_fits=_MAX_LOCAL_FITS
    )
    if result.status is Status.STOPPED:
        raise KeyboardInterrupt
    result = _add_findings(result, search, chosen, template, evidence, load_warnings)
    models[chosen] = replace(models[chosen], result=result)
    thickness = next(iter(problem.models)).sample.thickness.value
    comparison = ModelComparison.from_models([*models.values()], models[chosen], None, reported_thicknesses=[thickness])
    reasons = _list_unresolved_reasons(search, chosen, comparison)
    return BuiltModel(result, replace(comparison, warnings=tuple(reasons)), not reasons, problem, template)


def _summarize(candidate: Candidate, evidence: Evidence) -> FittedModel:
    """Its χ² has the file's error bars, at the minimum under its own noise."""
    evaluator, point = candidate.evaluator, candidate.best_point
    count = int(np.count_nonzero(np.ptp(candidate.get_bounds(), axis=0)))
    chisq = float(np.sum(evaluator.compute_residuals(point) ** 2)) / max(len(evaluator.data) - count, 1)
    return FittedModel(candidate.name, evaluator, point, count, chisq, evidence, candidate.log_prior)


def _build_script_template(chosen: Candidate, evidence: Evidence) -> Template:
    """With the terms that the evidence kept, and ranges around the posterior.

    A script has independent errors. With the prior's ranges, its fit could leave for a minimum that only follows the
    discrepancy.
    """
    template, labels = chosen.template, chosen.evaluator.space.labels
    fixed = {labels[index] for term in chosen.fixed_terms if term.name != "intensity" for index in term.indices}
    overrides: dict[str, Range | float | None] = {}
    evaluator, is_free = chosen.evaluator, np.ptp(chosen.get_bounds()[:, :-1], axis=0) > 0
    samples, is_white = chosen.read_values(evidence.samples), chosen.noise.is_white
    hessian = evaluator.compute_hessian(chosen.best_point, chosen.noise.transform) * np.outer(is_free, is_free)
    stds = np.sqrt(np.diag(np.linalg.inv(hessian + UNIFORM_PRECISION * np.eye(len(labels))))) * evaluator.space.span
    for name, value, std in zip(labels, evaluator.space.denormalize(chosen.best_point).tolist(), stds, strict=True):
        bounds = chosen.ranges[name]
        if name in fixed:
            overrides[name] = bounds.start if name.endswith("rho") else None
        elif name.startswith(_NUISANCE_NAMES) and std > _MAX_NUISANCE_STD * (bounds.high - bounds.low):
            overrides[name] = float(f"{np.median(samples[name]):.3g}")
        elif name.startswith(("intensity", "resolution_scale")) or (
            name.endswith(("thickness", "rho")) and not is_white
        ):
            margin = _MARGIN_SIGMAS * std + _MARGIN * (bounds.high - bounds.low if name.endswith("rho") else value)
            # An SLD's range keeps the other solutions of the posterior, since they do not change the thickness.
            low, high = np.quantile([value, *samples[name]] if name.endswith("rho") else [value], [0.025, 0.975])
            low, high = min(low, value - margin), max(high, value + margin)
            overrides[name] = make_range(max(low, bounds.low), min(high, bounds.high), value)
    measurements = [
        item if is_white or "systematic_errors" in item.options else item.reload(systematic_errors=True)
        for item in template.measurements
    ]
    return replace(template, measurements=measurements, overrides={**template.overrides, **overrides})


def _lacks_resolution(candidate: Candidate) -> bool:
    return any(name.startswith("resolution_scale") and item.probability == 1 for name, item in candidate.ranges.items())


def _list_unresolved_reasons(search: ModelSearch, chosen: Candidate, comparison: ModelComparison) -> list[str]:
    is_stated = chosen.template.known_layers is search.specification.stated_layers
    reasons, total = [] if is_stated else list(search.notes), comparison.total_thickness
    if chosen.noise.discrepancy > MAX_DISCREPANCY:
        reasons.append(
            f"No model describes the data: the chosen one typically misses R by {chosen.noise.discrepancy:.0%}. "
            "Check the substrate, the ambient medium and the radiation, or state layers with known_layers=."
        )
    if comparison.agreement < MIN_AGREEMENT:
        reasons.append(
            f"The data allow a total thickness from {total.low:.0f} to {total.high:.0f} Å. To narrow it, state the "
            "layers that you know with known_layers=, or their number with layers=, "
            + "give the resolution with relative_dQ=, " * _lacks_resolution(chosen)
            + "or add a curve in another contrast."
        )
    return [f"Not resolved. {reason}" for reason in reasons]


def _add_findings(
    result: FitResult,
    search: ModelSearch,
    chosen: Candidate,
    template: Template,
    evidence: Evidence,
    load_warnings: Sequence[str],
) -> FitResult:
    specification = search.specification
    assumptions = list(specification.assumptions)
    is_measured = not all(item.is_logarithmic for item in template.measurements)
    if is_measured and template.measurements != list(chosen.template.measurements):
        assumptions.append(
            f"The residuals have a systematic part, of {chosen.noise.discrepancy:.1%} of R. So in the script, dR "
            "includes typical systematic errors, and its chisq refers to that dR. Give systematic_errors=False to use "
            "the file's dR."
        )
    if template.has_layer(NATIVE_OXIDE):
        assumptions.append("The silicon is assumed to have a native oxide. Give substrate=Si@2.33 for none.")
    if _lacks_resolution(chosen):
        assumptions.append(
            "The file has no dQ, so the resolution is fitted: it is resolution_scale times the FWHM that the script "
            "gives to load. Give relative_dQ= or absolute_dQ= to state it."
        )
    if undetermined := [
        f"{name} = {value:g}"
        for name, value in template.overrides.items()
        if isinstance(value, float) and name.startswith(_NUISANCE_NAMES)
    ]:
        assumptions.append(
            f"The data hardly determine {', '.join(undetermined)}, so the script fixes those values. The interval of "
            "the total thickness includes their uncertainty, and the parameters' do not."
        )
    findings = [Diagnostic(DiagnosticCode.ASSUMED_INPUT, message) for message in assumptions]
    stated = [item.message for item in result.diagnostics]
    # The assumptions of `load` are diagnostics already. Those about the resolution have been fitted since.
    notes = [
        text
        for text in load_warnings
        if not re.search("width convention|no dQ,|angular resolution", text) and not any(map(text.endswith, stated))
    ]
    if chosen.template.layer_count == search.layer_counts[-1] != search.layer_counts[0]:
        notes.append("The model has the most layers that were tried. More may fit better: raise layers=.")
    curves = tuple(replace(curve, radiation=specification.radiation.kind) for curve in result.snapshot.curves)
    return replace(
        result,
        snapshot=replace(result.snapshot, curves=curves),  # for the ORSO file; a probe without angles has none
        log_evidence=evidence.log_evidence,
        log_evidence_error=evidence.error,
        diagnostics=sort_diagnostics([*result.diagnostics, *findings, *diagnose_evidence(evidence)]),
        notes=(*result.notes, *dict.fromkeys(notes)),
    )
