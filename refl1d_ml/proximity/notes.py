"""The sentences that qualify a verdict."""

import numpy as np
from scipy.special import logit

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.proximity.branches import Branch
from refl1d_ml.proximity.comparison import Comparison
from refl1d_ml.proximity.odds import ABSENT_THRESHOLD, PRESENT_THRESHOLD, Odds

_EQUAL_FIT_CHISQ = 4.0
_BOUND_TOLERANCE = 1e-3  # of a parameter's range
_Q_SHIFT_SIGMAS = 3.0


def format_branch_label(branch: Branch) -> str:
    kinds = ", ".join(sorted(kind.name.lower() for kind in branch.imperfections))
    return f"{'with' if branch.is_present else 'without'} the layer" + (f" ({kinds})" if kinds else "")


def describe_inputs(evaluator: Evaluator) -> tuple[str, ...]:
    notes = [text for dataset in evaluator.datasets for text in getattr(dataset.probe, "assumptions", ())]
    if evaluator.fallback_reason:
        notes.append(f"refl1d evaluated this model, which is slower, because {evaluator.fallback_reason}.")
    return tuple(dict.fromkeys(notes))


def describe_margin(odds: Odds) -> list[str]:
    if not (odds.is_marginal and odds.has_converged):
        return []
    name, threshold = ("present", PRESENT_THRESHOLD) if odds.log_odds > 0 else ("absent", ABSENT_THRESHOLD)
    return [
        f"The verdict is marginal: the log odds, {odds.log_odds:.2f} +/- {odds.error:.2f}, are close to the threshold "
        f"of '{name}', {logit(threshold):.2f}, so another seed may change it. A higher effort reduces the error."
    ]


def describe_q_shift(evaluator: Evaluator, samples: FloatArray) -> list[str]:
    """`samples` (sample, coordinate) are from the posterior."""
    shifts = evaluator.space.get_q_shift(samples)
    if abs(shifts.mean()) <= _Q_SHIFT_SIGMAS * shifts.std():
        return []
    return [f"The data indicate that the true Q is the measured Q {shifts.mean():+.1e} 1/A, which was allowed for."]


def describe_bounds(comparison: Comparison) -> list[str]:
    """Notes on the layer's parameters that a bound or a constraint holds in the best fit with the layer."""
    evaluator, branch = comparison.search.evaluator, comparison.get_most_probable_branch(True)
    point, indices = branch.best_point, comparison.search.layer.parameter_indices
    values = evaluator.space.denormalize(point)
    notes = [
        f"The best value of {evaluator.space.labels[index]} is on its {side} bound, {values[index]:.4g}."
        for index in indices
        for side, bound in zip(("lower", "upper"), branch.bounds[:, index], strict=True)
        if abs(point[index] - bound) < _BOUND_TOLERANCE
    ]
    for slack in evaluator.prior.evaluate_constraints(point[None])[0]:
        if slack[0] < _BOUND_TOLERANCE * np.linalg.norm(slack[1:]):
            notes += [
                f"The best value of {evaluator.space.labels[index]} is limited by a constraint, at {values[index]:.4g}."
                for index in indices
                if slack[1 + index]
            ]
    return list(dict.fromkeys(notes))


def describe_nuisances(comparison: Comparison, is_present: bool) -> list[str]:
    noise, notes = comparison.search.noise, []
    if noise.error_scale > 1.1:
        cause = "correlated residuals" if noise.correlation else f"chisq {noise.chisq:.3g}"
        notes.append(f"The error bars were multiplied by {noise.error_scale:.2g} to allow for {cause}.")
    for error in comparison.search.instrument.gross_changes:
        notes.append(f"The data indicate {error}, which was allowed for.")
    for kind in comparison.search.kinds:
        if (probability := comparison.get_imperfection_probability(kind)) > 0.8:
            notes.append(f"The data indicate {kind} (probability {probability:.2f}), which was allowed for.")
    if is_present:
        null, best = (comparison.get_most_probable_branch(flag) for flag in (False, True))
        if 2 * (null.best_cost - best.best_cost) < _EQUAL_FIT_CHISQ * noise.error_scale**2:
            notes.append(
                f"The fit {format_branch_label(null)} is about as good, but improbable: it needs finely tuned values. "
                "Check whether other measurements exclude it."
            )
    return notes
