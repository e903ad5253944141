"""The joint fit of a series in which some parameters are common to all curves."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.special import chdtrc

from refl1d_ml.arrays import FloatArray
from refl1d_ml.errors import InputError
from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode, format_list, sort_diagnostics
from refl1d_ml.fitting.estimate import Estimate
from refl1d_ml.fitting.identifiability import diagnose_bounds, diagnose_unconstrained
from refl1d_ml.fitting.misfit import diagnose_misfit
from refl1d_ml.fitting.q_shift import get_fitted_offset
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.optimize.block_search import SIGNIFICANCE, JointSearch, SeparateFit, apply_joint_defect_correction
from refl1d_ml.optimize.block_solver import SubproblemState
from refl1d_ml.scripts.separate_fits import SeriesItem, load_separate_fits
from refl1d_ml.scripts.series_job import (
    STDERR_SUFFIX,
    SeriesJob,
    compute_plot_data,
    format_fit_values,
    format_parameter_values,
)
from refl1d_ml.seeding.discovery import find_seeders
from refl1d_ml.seeding.protocol import Seeder

_RECOMPUTED_CODES = (DiagnosticCode.MISFIT, DiagnosticCode.AT_BOUND, DiagnosticCode.UNCONSTRAINED)
_OTHER_SOLUTIONS = Diagnostic(DiagnosticCode.MULTIMODAL, "Other shared values fit about as well. See shared.json.")


@dataclass(frozen=True, eq=False)
class SharedFit:
    """The shared parameters of a co-refinement, and what sharing them costs."""

    labels: tuple[str, ...]
    x: FloatArray  # (shared,)
    stderr: FloatArray
    covariance: FloatArray  # (shared, shared); like `stderr`, it includes `error_scale`
    at_bounds: tuple[str, ...]  # The labels of those that are on a bound.
    error_scale: float
    curve_count: int
    chisq: float  # Per degree of freedom, as refl1d gives it for one problem with tied parameters.
    separate_chisq: float  # The same for the separate fits.
    delta_chisq: float  # The increase of the total χ², not divided by the degrees of freedom.
    scaled_delta_chisq: float  # The same, with the error scale of each separate fit.
    constraint_count: int  # The number of parameters that sharing removes.
    p_value: float  # Of so large an increase, if the true values are equal.
    disagreeing_files: tuple[str, ...]  # The largest increase first.
    other_solutions: tuple[FloatArray, ...]  # Other values of `x` that fit about as well.
    has_converged: bool

    def list_messages(self) -> list[str]:
        values = ", ".join(
            f"{label} = {x:.6g} +/- {stderr:.2g}" + " (on a bound)" * (label in self.at_bounds)
            for label, x, stderr in zip(self.labels, self.x, self.stderr, strict=True)
        )
        verdict = "The data agree with that."
        if self.p_value < SIGNIFICANCE:
            verdict = "The data do not agree with that: check the model, or share fewer parameters."
        messages = [
            f"Shared by {self.curve_count} curves: {values}.",
            f"Sharing changes chisq from {self.separate_chisq:.5g} to {self.chisq:.5g}: the total rises by "
            f"{self.delta_chisq:.4g}, or {self.scaled_delta_chisq:.4g} with each curve's error scale, for "
            f"{self.constraint_count} fewer parameters (p = {self.p_value:.2g}). {verdict}",
        ]
        if self.disagreeing_files:
            messages.append(f"Curves that disagree with the shared values: {format_list(self.disagreeing_files)}.")
        if self.other_solutions:
            solutions = "; ".join(", ".join(f"{value:.6g}" for value in x) for x in self.other_solutions)
            messages.append(
                f"Other shared values fit about as well: {solutions}. The uncertainties leave those out. "
                "Exclude them by narrower ranges."
            )
        if not self.has_converged:
            messages.append("The co-refinement has not converged: a better fit may exist. Narrow the ranges.")
        return messages


def corefine_series(
    job: SeriesJob, items: Sequence[SeriesItem], labels: Sequence[str], argument_name: str, cpu_count: int | None
) -> tuple[SharedFit, list[SeriesItem]]:
    """Returns the shared parameters, and `items` with the co-refined rows. All of `items` must have been fitted."""
    with load_separate_fits(job, items, labels, argument_name, cpu_count) as fits:
        _check_shared_ranges([fit.state for fit in fits], items, argument_name)
        return _corefine_fits(job, items, labels, fits)


def search_joint_minimum(fits: Sequence[SeparateFit], net: str | None) -> JointSearch:
    search = JointSearch(fits, functools.partial(_find_seeders, net), np.random.default_rng(0))
    search.run()
    return search


def _find_seeders(net: str | None, evaluator: Evaluator) -> list[Seeder]:
    return find_seeders(evaluator, net or str(getattr(evaluator.problem, "ml_net", "auto")))


def _corefine_fits(
    job: SeriesJob, items: Sequence[SeriesItem], labels: Sequence[str], fits: Sequence[SeparateFit]
) -> tuple[SharedFit, list[SeriesItem]]:
    search = search_joint_minimum(fits, job.net)
    minimum = apply_joint_defect_correction(search.minima[0])
    states = minimum.states
    separate, variances = [fit.state for fit in fits], np.array([fit.variance for fit in fits])
    cost = minimum.cost
    if not cost < states[0].evaluator.problem.penalty_nllf:
        raise InputError(f"no common values of {format_list(labels)} satisfy the constraints of every curve")
    estimates = Estimate.from_blocks(states, job.error_scale)
    # Where the joint search found a lower cost for a curve, its separate search had missed that minimum.
    separate_costs = np.minimum([state.cost for state in separate], [state.cost for state in states])
    increases = 2 * ([state.cost for state in states] - separate_costs)
    is_disagreeing = [
        fit.compute_p_value(state) < SIGNIFICANCE / len(fits) for fit, state in zip(fits, states, strict=True)
    ]

    first, indices = estimates[0], states[0].subproblem.shared_indices
    span = first.evaluator.space.span[indices]
    constraint_count = len(labels) * (len(states) - 1)
    scaled_delta_chisq = float(np.sum(increases / variances))
    separate_dof = sum(state.evaluator.problem.dof for state in states)
    # refl1d counts each prior as a datum.
    duplicate_prior_count = round(sum(np.sum(1 - state.subproblem.prior_weights) for state in states))
    shared_fit = SharedFit(
        labels=tuple(labels),
        x=first.x[indices],
        stderr=first.stderr[indices],
        covariance=first.covariance[np.ix_(indices, indices)] * np.outer(span, span),
        at_bounds=tuple(compress(labels, first.is_at_bound[indices])),
        error_scale=first.error_scale,
        curve_count=len(states),
        chisq=2 * cost / max(separate_dof + constraint_count - duplicate_prior_count, 1),
        separate_chisq=2 * float(separate_costs.sum()) / max(separate_dof, 1),
        delta_chisq=float(increases.sum()),
        scaled_delta_chisq=scaled_delta_chisq,
        constraint_count=constraint_count,
        p_value=float(chdtrc(constraint_count, scaled_delta_chisq)) if constraint_count else 1.0,
        disagreeing_files=tuple(items[i][0].path.name for i in np.argsort(-increases / variances) if is_disagreeing[i]),
        other_solutions=_list_other_solutions(search, first),
        has_converged=minimum.has_converged,
    )
    arguments = zip(items, estimates, increases.tolist(), is_disagreeing, strict=True)
    return shared_fit, [_format_item(job, shared_fit, *values) for values in arguments]


def _list_other_solutions(search: JointSearch, estimate: Estimate) -> tuple[FloatArray, ...]:
    """The minima that the data do not exclude, and that the uncertainties do not cover."""
    space, indices = estimate.evaluator.space, search.fits[0].state.subproblem.shared_indices
    solutions = [estimate.x[indices]]
    for minimum in search.list_other_minima(estimate.error_scale**2, 1 - SIGNIFICANCE):
        x = space.low[indices] + minimum.shared * space.span[indices]
        if all((np.abs(x - other) > 3 * estimate.stderr[indices]).any() for other in solutions):
            solutions.append(x)
    return tuple(solutions[1:])


def _check_shared_ranges(states: Sequence[SubproblemState], items: Sequence[SeriesItem], argument_name: str) -> None:
    def get_ranges(state: SubproblemState) -> FloatArray:
        space = state.evaluator.space
        return np.array([space.low, space.high, *space.limits])[:, state.subproblem.shared_indices]

    space, indices = states[0].evaluator.space, states[0].subproblem.shared_indices
    for index in indices[space.discrete[indices]]:
        raise InputError(f"{argument_name} cannot have the integer {space.labels[index]!r}. Fix it in the script")
    ranges = np.array(list(map(get_ranges, states)))
    for curve_index, column in np.argwhere(~np.isclose(ranges, ranges[0], atol=0).all(axis=1)):
        raise InputError(
            f"{argument_name} has {space.labels[indices[column]]!r}, whose range or prior differs between "
            f"{items[0][0].path.name} and {items[curve_index][0].path.name}. Make it the same for every file"
        )


def _format_item(
    job: SeriesJob, shared_fit: SharedFit, item: SeriesItem, estimate: Estimate, increase: float, is_disagreeing: bool
) -> SeriesItem:
    task, row, details = item
    problem = estimate.evaluator.problem
    columns = job.get_stored_columns(problem, task, details)
    inherited = [Diagnostic(DiagnosticCode(code), message) for code, message in details.get("diagnostics", ())]
    diagnostics = sort_diagnostics(
        [
            *(item for item in inherited if item.code not in _RECOMPUTED_CODES),
            *[_OTHER_SOLUTIONS] * bool(shared_fit.other_solutions),
            *diagnose_misfit(estimate),
            *diagnose_bounds(estimate),
            *diagnose_unconstrained(estimate),
        ]
    )
    separate_stderr = np.array([row[column + STDERR_SUFFIX] for column in columns], float)
    stderr = np.where(estimate.evaluator.space.discrete, separate_stderr, estimate.stderr)
    values = format_fit_values(diagnostics, estimate.error_scale, estimate.chisq) | {"delta_chisq": float(increase)}
    values |= format_parameter_values(columns, estimate.x, stderr)
    values |= format_parameter_values(shared_fit.labels, shared_fit.x, shared_fit.stderr)
    if (q_shift := get_fitted_offset(estimate.evaluator, estimate.minimum.point)) is not None:
        values["q_shift"] = q_shift
    messages = list(map(str, diagnostics))
    if is_disagreeing:
        values["diagnostics"] = f"disagrees {values['diagnostics']}".strip()
        preferred = format_list(f"{label} = {row[label]:.5g}" for label in shared_fit.labels)
        messages.insert(
            0, f"disagrees: Sharing raises this curve's total chisq by {increase:.4g}; alone it has {preferred}."
        )
    if not shared_fit.has_converged:
        values["status"] = "unsettled"
    plot_data = compute_plot_data(problem, estimate.x)
    return task, row | values | {"message": " ".join(messages)}, details | {"plot": plot_data}
