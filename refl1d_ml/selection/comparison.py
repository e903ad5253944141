"""Ranks users' models of the same data."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.errors import InputError
from refl1d_ml.fitting.diagnostics import DiagnosticCode, sort_diagnostics
from refl1d_ml.fitting.driver import fit
from refl1d_ml.fitting.evidence import diagnose_evidence, integrate_posterior
from refl1d_ml.fitting.result import FitResult, Status
from refl1d_ml.forward.datasets import get_probe_array
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import MAX_REFINEMENT, build_evaluator
from refl1d_ml.inference.evidence import Evidence
from refl1d_ml.inference.hypothesis import GOOD_MODEL_WINDOW, Hypothesis, compare_hypotheses
from refl1d_ml.inference.noise_model import NoiseModel
from refl1d_ml.optimize.defect_correction import evaluate_reference
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.optimize.residual_statistics import estimate_autocorrelation
from refl1d_ml.options import check_is_problem
from refl1d_ml.selection.ranking import FittedModel, ModelComparison

_DATA_TOLERANCE = 1e-6  # relative
_Q_TOLERANCE = 1e-4
# These can lower a model's evidence, so they matter for the losers too.
_SEARCH_CODES = (DiagnosticCode.UNDERSAMPLED, DiagnosticCode.UNSETTLED)
_DISCREPANCY_WARNING = "Even the closest fit has correlated residuals, so each evidence allows for systematic errors."


def compare_models(
    problems: Iterable[Any] | Mapping[str, Any],
    *,
    error_scale: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
) -> ModelComparison:
    """Fit each `FitProblem`, leave it at its best fit, and rank them by their evidence.

    problems: two or more with the same data. A mapping gives their names.
    error_scale: the factor on the error bars. By default each evidence is integrated over it, and over a smooth
        discrepancy too if the residuals of the closest fit are correlated.
    seed, threads: as for `fit`.

    Raises InputError if the data differ.
    """
    named = _name_problems(problems)
    evaluators = {name: _build_named_evaluator(name, problem, threads) for name, problem in named.items()}
    _check_same_data(evaluators)
    results = {}
    for name, problem in named.items():
        results[name] = result = fit(problem, seed=seed, threads=threads, train=False, error_scale=error_scale)
        if result.status is Status.STOPPED:
            raise KeyboardInterrupt
        if not evaluators[name].is_exact:
            evaluators[name] = build_evaluator(problem, threads, refinement=MAX_REFINEMENT, center=result.x)
    closest = min(results.values(), key=lambda result: sum(np.nansum(c.residuals**2) for c in result.snapshot.curves))
    curves = [np.nan_to_num(curve.residuals) for curve in closest.snapshot.curves]
    if has_discrepancy := error_scale is None and bool(estimate_autocorrelation(curves)):
        has_q_error = not any(evaluator.fallback_reason for evaluator in evaluators.values())
        hypotheses = [
            _build_hypothesis(name, evaluators[name], result, has_q_error) for name, result in results.items()
        ]
        evidences = compare_hypotheses(hypotheses, np.random.default_rng(closest.seed))
    else:
        evidences = [_integrate(evaluators[name], result, error_scale) for name, result in results.items()]
    entries = [
        _add_evidence(name, evaluators[name], result, evidence)
        for (name, result), evidence in zip(results.items(), evidences, strict=True)
    ]
    for problem, result in zip(named.values(), results.values(), strict=True):
        problem.setp(result.x)
    best = max(entries, key=lambda entry: entry.evidence.log_evidence)
    warnings = [
        f"{entry.name}: {diagnostic}"
        for entry in entries
        for diagnostic in (entry.result.diagnostics if entry.result else ())
        if entry.evidence.log_evidence >= best.evidence.log_evidence - GOOD_MODEL_WINDOW
        or diagnostic.code in _SEARCH_CODES
    ]
    return ModelComparison.from_models(entries, best, error_scale, [_DISCREPANCY_WARNING] * has_discrepancy + warnings)


def _build_hypothesis(name: str, evaluator: Evaluator, result: FitResult, has_q_error: bool) -> Hypothesis:
    minima = evaluator.space.normalize(np.array([item.x for item in result.solutions]))
    noise = NoiseModel.from_fit(evaluator, minima[0], evaluator.space.get_bounds(), has_q_error=has_q_error)
    hypothesis = Hypothesis(name, evaluator, noise)
    hypothesis.fit_from(minima)
    return hypothesis


def _name_problems(problems: Any) -> dict[str, Any]:
    if isinstance(problems, str | Path) or not isinstance(problems, Iterable):
        raise InputError(f"problems must be a list of FitProblems; got {type(problems).__name__}.")
    if not isinstance(problems, Mapping):
        problems = list(problems)
        names = [getattr(problem, "name", None) for problem in problems]
        if not all(names) or len(set(names)) < len(names):
            names = [f"model {index + 1}" for index in range(len(problems))]
        problems = dict(zip(names, problems, strict=True))
    if len(problems) < 2:
        raise InputError(f"A comparison needs at least 2 models; got {len(problems)}.")
    return {str(name): problem for name, problem in problems.items()}


def _build_named_evaluator(name: str, problem: Any, threads: int | None) -> Evaluator:
    try:
        check_is_problem(problem)
        evaluator = build_evaluator(problem, threads)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if not evaluator.datasets or not len(evaluator.data):
        raise InputError(f"{name} is not a reflectometry model with one squared residual for each point.")
    return evaluator


def _read_data(evaluator: Evaluator) -> FloatArray:
    """(3, datum): R, dR and the measured |Q|, in an order that does not depend on the script."""
    q = np.concatenate(
        [
            get_probe_array(dataset.probe, "Qo" if hasattr(dataset.probe, "Qo") else "Q")[
                dataset.reference_indices - dataset.data_slice.start
            ]
            for dataset in evaluator.datasets
        ]
    )
    is_used = evaluator.weight != 0
    table = np.array([evaluator.data[is_used], 1 / np.abs(evaluator.weight[is_used]), np.abs(q[is_used])])
    return table[:, np.lexsort(table[::-1])]


def _check_same_data(evaluators: Mapping[str, Evaluator]) -> None:
    (first_name, first), *others = ((name, _read_data(evaluator)) for name, evaluator in evaluators.items())
    for name, table in others:
        if table.shape != first.shape:
            difference = f"they have {first.shape[1]} and {table.shape[1]} points"
        else:
            tolerances = np.array([[_DATA_TOLERANCE], [_DATA_TOLERANCE], [_Q_TOLERANCE]])
            is_different = ~np.isclose(table, first, rtol=tolerances, atol=0).all(axis=1)
            if not is_different.any():
                continue
            difference = (
                f"their {('values of R', 'error bars or weights', 'values of Q')[is_different.argmax()]} differ"
            )
        raise InputError(
            f"{first_name} and {name} do not fit the same data: {difference}. Evidences of different data cannot be "
            "compared. Load the same files with the same options in both."
        )


def _integrate(evaluator: Evaluator, result: FitResult, error_scale: float | None) -> Evidence:
    """With independent errors."""
    search = MultistartSearch(evaluator, np.random.default_rng(result.seed))
    minima = [evaluate_reference(evaluator, evaluator.space.normalize(item.x)) for item in result.solutions]
    evidence = integrate_posterior(search, minima, error_scale)
    assert evidence is not None
    return evidence


def _add_evidence(name: str, evaluator: Evaluator, result: FitResult, evidence: Evidence) -> FittedModel:
    result = replace(
        result,
        log_evidence=evidence.log_evidence,
        log_evidence_error=evidence.error,
        diagnostics=sort_diagnostics([*result.diagnostics, *diagnose_evidence(evidence)]),
    )
    return FittedModel(
        name, evaluator, evaluator.space.normalize(result.x), len(result.x), result.chisq, evidence, result=result
    )
