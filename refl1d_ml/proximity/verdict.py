"""`proximity`: from the user's problem to the verdict on one layer."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from refl1d_ml.arrays import FloatArray
from refl1d_ml.errors import InputError
from refl1d_ml.fitting.diagnostics import DiagnosticCode
from refl1d_ml.fitting.misfit import locate_misfit
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.inference.channel_terms import Efficiencies
from refl1d_ml.numerics.parallel import limit_blas_threads
from refl1d_ml.optimize.residual_statistics import NoiseEstimate
from refl1d_ml.plots.proximity import CrossSection, HypothesisFits
from refl1d_ml.proximity import notes
from refl1d_ml.proximity.branches import Branch, BranchSearch
from refl1d_ml.proximity.comparison import Comparison
from refl1d_ml.proximity.detection_limit import compute_detection_limit
from refl1d_ml.proximity.hypotheses import MIN_THICKNESS, LayerMap, find_model_indices
from refl1d_ml.proximity.imperfections import AugmentedProblem, augment_problem
from refl1d_ml.proximity.odds import ABSENT_THRESHOLD, PRESENT_THRESHOLD, Odds, estimate_odds
from refl1d_ml.proximity.result import Interval, ProximityResult, Verdict, format_probability
from refl1d_ml.proximity.script_fit import ScriptFit

MIN_EFFORT, MAX_EFFORT = 0.1, 1000.0
MIN_DOF = 10
OPPOSITE_TEST_PROBABILITY = 0.25  # below it, and after a misfit, the layer is also tested with the opposite sign
MAX_CORRELATION = 0.5  # of neighboring residuals: at this value the misfit is as large as the noise
MAX_CHISQ = 100.0  # above it, a wrong model that is sampled too coarsely to look smooth is likelier than noise
STRUCTURE_SIGNIFICANCE = 0.005
MIN_SIGNAL_TO_STRUCTURE = 10.0  # in χ²: a layer that explains this much more than is left is no artifact of the misfit
# The many terms of a gross instrument error can hide another misfit, so the prior alone must not decide beside them.
MIN_GAIN_WITH_GROSS_ERROR = 16.0  # in χ², of the best fit with the layer over the best without
_POSTERIOR_SAMPLE_COUNT = 2000
_LIMIT_SAMPLE_COUNT = 24
_MAX_CHISQ_RATIO = 0.99  # below it, the whole fit has found another basin than the limited search
_MISFIT_CAUSES = (
    DiagnosticCode.UNDERSAMPLED,
    DiagnosticCode.UNSETTLED,
    DiagnosticCode.RESOLUTION_WIDTH,
    DiagnosticCode.Q_SHIFT,
)
_MISFIT_ADVICE = (
    "Look for a missing layer, a range that is too narrow, or a wrong resolution or alignment; "
    "or exclude data that the model is not meant to describe."
)


@limit_blas_threads()
def proximity(
    problem: Any,
    layer: str,
    *,
    model: int | None = None,
    effort: float = 1.0,
    seed: int = 0,
    polarizer_efficiency: float | None = None,
    flipper_efficiency: float | None = None,
) -> ProximityResult:
    """Fit a polarized `FitProblem`, and compare "`layer` is magnetic" with "it is not". The problem is not modified.

    The script's ranges are the prior. Under both hypotheses, the nearest magnet may be graded, smeared, partly dead,
    behind an interlayer or of another absorption; the host may be graded; each cross-section has its own scale,
    background, spin leakage and Q offset; the resolution, the alignment and the footprint may be wrong; and the error
    bars may be too small.

    model: the index of the one model whose layer is tested. By default all models are tested together.
    effort: scales the number of samples, and of independent replicates near a threshold.
    polarizer_efficiency, flipper_efficiency: the beam's polarization, and the fraction of spins that the flipper
        reverses, if they are known. Give 1 for corrected data.

    Raises InputError for unpolarized data, or a layer that is unknown or not magnetic.
    """
    model_indices = find_model_indices(problem, layer)
    if model is not None and model not in model_indices:
        raise InputError(f"model must be one of {model_indices}, which measure {layer!r}; got {model!r}.")
    check_effort(effort)
    efficiencies = Efficiencies(polarizer_efficiency, flipper_efficiency)
    problem = deepcopy(problem)
    script_fit = ScriptFit(problem, seed)

    def test_layer(sign: int) -> ProximityResult:
        augmented = augment_problem(problem, layer, model_indices if model is None else [model], sign)
        return _compare_layer(layer, problem, augmented, script_fit, efficiencies, effort, seed)

    result = test_layer(1)
    if result.probability < OPPOSITE_TEST_PROBABILITY or result.reason.endswith(_MISFIT_ADVICE):
        return _add_opposite_sign(result, test_layer(-1))
    return result


def _add_opposite_sign(result: ProximityResult, opposite: ProximityResult) -> ProximityResult:
    """A layer of the opposite sign makes every layer within the script's ranges improbable, but is not absent."""
    probability = format_probability(opposite.probability)
    if opposite.product and opposite.probability > 1 - OPPOSITE_TEST_PROBABILITY:
        product = Interval(-opposite.product.value, -opposite.product.high, -opposite.product.low)
        reason = (
            f"The data prefer a layer of the opposite sign (probability {probability}, product {product} "
            "emu/cm^3 A). Give its magnetization a range that includes both signs."
        )
        return replace(result, verdict=Verdict.UNDECIDED, reason=reason)
    log_odds = np.logaddexp(result.log_odds, opposite.log_odds) - np.log(2)
    if result.verdict == Verdict.ABSENT and expit(log_odds) > ABSENT_THRESHOLD:
        reason = (
            f"The data rule out a layer of the script's sign, but not of the opposite one (probability {probability})."
        )
        return replace(result, verdict=Verdict.UNDECIDED, reason=reason)
    return result


def _compare_layer(
    layer: str,
    problem: Any,
    augmented: AugmentedProblem,
    script_fit: ScriptFit,
    efficiencies: Efficiencies,
    effort: float,
    seed: int,
) -> ProximityResult:
    # The batches are too small for a second thread.
    evaluator, rng = build_evaluator(augmented.problem, threads=1), np.random.default_rng(seed)
    if not evaluator.datasets:
        raise InputError("A proximity verdict needs a cost that is the sum of squared residuals of the model's curves.")
    thicknesses = LayerMap(evaluator, augmented.layers).evaluate(evaluator.space.sample_uniform(256, rng))[0]
    if thicknesses.max() < MIN_THICKNESS:
        raise InputError(
            f"The thickness of {layer!r} is always under {MIN_THICKNESS:g} Å, which counts as absent. Widen its range."
        )

    def search_branches() -> BranchSearch:
        return BranchSearch(evaluator, augmented, efficiencies, _embed_minima(evaluator, problem, script_fit), rng)

    search, parameter_count = search_branches(), len(problem.labels())
    is_underdetermined = search.noise.point_count - parameter_count < MIN_DOF
    if _is_misfit(search.noise) and not is_underdetermined:
        limited_chisq = script_fit.chisq
        script_fit.run_full_fit()
        if script_fit.chisq < _MAX_CHISQ_RATIO * limited_chisq:
            search = search_branches()
    noise, fits = search.noise, _collect_fits(search.get_best_branch, augmented)
    result = ProximityResult(
        layer, Verdict.UNDECIDED, 0.5, "", script_fit, fits, notes=notes.describe_inputs(evaluator)
    )
    if is_underdetermined:
        reason = f"{noise.point_count} points are too few for {parameter_count} free parameters. Fix some of them."
        return replace(result, reason=reason)
    if _is_misfit(noise):
        return _report_misfit(result, search, "The model does not describe the data")
    comparison = Comparison(search, effort, rng)
    if _has_unexplained_structure(noise, 2 * search.get_cost_gain()):
        result = _add_estimates(result, comparison, Odds(0.0, 0.0, has_converged=False), augmented)
        return _report_misfit(result, search, "The residuals have a structure that neither hypothesis explains")
    odds = estimate_odds(comparison, lambda: Comparison(search_branches(), effort, rng), effort)
    return _add_estimates(result, comparison, odds, augmented)


def check_effort(effort: float) -> None:
    if not MIN_EFFORT <= effort <= MAX_EFFORT:
        raise InputError(f"effort must be from {MIN_EFFORT:g} to {MAX_EFFORT:g}; got {effort}.")


def _embed_minima(evaluator: Evaluator, problem: Any, script_fit: ScriptFit) -> FloatArray:
    """The minima of the script's `problem`, as points of the augmented problem's `evaluator`."""
    indices = {parameter.id: index for index, parameter in enumerate(evaluator.problem.parameters)}
    values = np.tile(evaluator.problem.getp(), (len(script_fit.values), 1))
    values[:, [indices[parameter.id] for parameter in problem.parameters]] = script_fit.values
    return evaluator.space.normalize(values)


def _is_misfit(noise: NoiseEstimate) -> bool:
    return noise.chisq > MAX_CHISQ or (noise.correlation > MAX_CORRELATION and noise.chisq > 1.5)


def _has_unexplained_structure(noise: NoiseEstimate, layer_chisq: float) -> bool:
    is_significant = noise.structure_p_value < STRUCTURE_SIGNIFICANCE
    return is_significant and layer_chisq < MIN_SIGNAL_TO_STRUCTURE * noise.structure_chisq


def _report_misfit(result: ProximityResult, search: BranchSearch, finding: str) -> ProximityResult:
    # The best branch may have used its imperfections to follow the misfit, so two that have none start too.
    branches = [search.get_best_branch(), *(branch for branch in search.branches[:2] if branch.is_fitted)]
    starts = np.array([branch.best_point for branch in branches])
    q_range, description = locate_misfit(search.evaluator, search.transform, starts, search.branches[-2].bounds)
    diagnostics = (item.message for item in result.fit.diagnostics if item.code in _MISFIT_CAUSES)
    reason = (
        f"{finding}: even with an imperfect sample and instrument allowed for, chisq is {search.noise.chisq:.3g}. "
        f"{description} {_MISFIT_ADVICE}"
    )
    return replace(result, reason=reason, misfit_q_range=q_range, notes=(*result.notes, *diagnostics))


def _collect_fits(get_branch: Callable[[bool], Branch], augmented: AugmentedProblem) -> HypothesisFits:
    """The tested models' data, with the fit of the branch that `get_branch(is_present)` selects."""
    branches = [get_branch(is_present) for is_present in (True, False)]
    theory = np.vstack([branch.evaluator.compute_reflectivity(branch.archive.points[:1]) for branch in branches])
    cross_sections = (
        CrossSection(d.model_index, d.cross_section, d.q, d.r, d.dr, theory[:, d.data_slice])
        for d in branches[0].evaluator.datasets
        if d.model_index in augmented.layers and d.cross_section is not None
    )
    return HypothesisFits(tuple(map(notes.format_branch_label, branches)), tuple(cross_sections))


def _add_estimates(
    result: ProximityResult, comparison: Comparison, odds: Odds, augmented: AugmentedProblem
) -> ProximityResult:
    search, probability = comparison.search, float(expit(odds.log_odds))
    present, absent = (comparison.sample_posterior(flag, _POSTERIOR_SAMPLE_COUNT) for flag in (True, False))

    def mix_hypotheses(count: int) -> FloatArray:
        present_count = round(probability * count)
        return np.vstack([present[:present_count], absent[present_count:count]])

    def summarize(samples: FloatArray | None) -> Interval | None:
        return None if samples is None else Interval.from_samples(samples)

    points = mix_hypotheses(_POSTERIOR_SAMPLE_COUNT)
    if augmented.magnets:
        magnet = LayerMap(search.evaluator, augmented.magnets)
        result = replace(
            result,
            magnet=magnet.name,
            magnet_magnetization=summarize(magnet.evaluate(points)[1]),
            magnet_moment=summarize(magnet.compute_moment(points)),
        )
    thickness, magnetization = search.layer.evaluate(present)
    product = Interval.from_samples(thickness * magnetization)
    limit = compute_detection_limit(search, mix_hypotheses(_LIMIT_SAMPLE_COUNT))
    verdict, reason = _choose_verdict(odds, search, is_below_limit=max(-product.low, product.high) < limit)
    return replace(
        result,
        verdict=verdict,
        probability=probability,
        reason=reason,
        fits=_collect_fits(comparison.get_most_probable_branch, augmented),
        thickness=summarize(thickness),
        magnetization=summarize(magnetization),
        moment=summarize(search.layer.compute_moment(present)),
        product=product,
        detection_limit=limit,
        error_scale=search.noise.error_scale,
        log_odds=odds.log_odds,
        log_odds_error=odds.error,
        notes=(
            *notes.describe_margin(odds),
            *notes.describe_bounds(comparison),
            *notes.describe_nuisances(comparison, verdict == Verdict.PRESENT),
            *notes.describe_q_shift(search.evaluator, points),
            *result.notes,
        ),
        samples=np.column_stack([thickness, magnetization]),
    )


def _choose_verdict(odds: Odds, search: BranchSearch, is_below_limit: bool) -> tuple[Verdict, str]:
    probability = expit(odds.log_odds)
    if not odds.has_converged:
        return Verdict.UNDECIDED, "The sampling has not converged. Raise the effort, or fix some parameters."
    if probability >= PRESENT_THRESHOLD:
        if (errors := list(search.instrument.gross_changes)) and 2 * search.get_cost_gain() < MIN_GAIN_WITH_GROSS_ERROR:
            reason = f"The layer is probable, but a fit without it is almost as good, and the data have {errors[0]}"
            return Verdict.UNDECIDED, f"{reason} or a similar misfit. Correct that first."
        return Verdict.PRESENT, "The layer is a far more probable explanation than the modeled imperfections."
    if probability <= ABSENT_THRESHOLD:
        return Verdict.ABSENT, "The data rule out all but the weakest of the layers that the script's ranges allow."
    if is_below_limit and probability < 0.75:
        return Verdict.UNDECIDED, "No layer is detected, but the script allows one below the detection limit."
    advice = "Count longer or to higher Q, or narrow the ranges with an X-ray curve."
    return Verdict.UNDECIDED, f"The data can be explained with and without the layer. {advice}"
