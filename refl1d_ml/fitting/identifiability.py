"""Detects parameters that a bound or a range determines, instead of the data."""

from collections import defaultdict

import numpy as np
from bumps.fitproblem import FitProblem

from refl1d_ml.arrays import BoolArray
from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode, diagnose_range_bounds, format_list
from refl1d_ml.fitting.estimate import Estimate
from refl1d_ml.forward.parameter_space import UNIFORM_PRECISION

MIN_LIMIT_SIGMAS = 3.0  # by which the data must pull beyond a physical limit for it to be reported
MAX_INERT_COST = 0.5  # its change between the ends of a range, below which the data do not determine a parameter
MIN_COMPONENT = 0.1  # of a parameter's squared length, within the directions that the data do not constrain


def _find_limited_parameters(estimate: Estimate) -> BoolArray:
    """(parameter,): those on a bound, except any that drifted there because it has no effect on the cost."""
    evaluator, minimum, is_limited = estimate.evaluator, estimate.minimum, estimate.is_at_bound
    # The Hessian alone does not show that, since it also vanishes for a roughness of zero.
    if len(indices := np.flatnonzero(is_limited & (np.diag(estimate.hessian) < UNIFORM_PRECISION))):
        points = np.tile(minimum.point, (1 + len(indices), 1))
        points[1 + np.arange(len(indices)), indices] = minimum.point[indices] < 0.5
        costs = evaluator.compute_cost(points, minimum.transform, constrained=False)
        is_limited[indices] = ~(np.abs(costs[1:] - costs[0]) < MAX_INERT_COST * estimate.error_scale**2)
    return is_limited


def diagnose_bounds(estimate: Estimate) -> list[Diagnostic]:
    """A bound that the user chose can be widened. A physical limit matters only if the data pull beyond it."""
    problem, space, x = estimate.evaluator.problem, estimate.evaluator.space, estimate.x
    pulls = np.abs(estimate.gradient) * np.sqrt(np.diag(estimate.covariance))
    at_range, beyond_limit = [], defaultdict(list)
    for index in np.flatnonzero(_find_limited_parameters(estimate)).tolist():
        label = space.labels[index]
        limits = problem.parameters[index].limits if isinstance(problem, FitProblem) else ()
        if not any(np.isclose(x[index], limit, rtol=0, atol=1e-5 * space.span[index]) for limit in limits):
            at_range.append(f"{label} = {x[index]:.5g}")
        elif pulls[index] > MIN_LIMIT_SIGMAS and _compute_conditional_pull(estimate, index) > 1:
            remedy = (
                "If too much background was subtracted, read the data with refl1d_ml.load and give it a negative range."
                if label.startswith("background")
                else "Fix it there, and check whether the model needs that layer, or another one."
            )
            beyond_limit[f"{x[index]:.3g}", remedy].append(label)
    messages = [
        f"The data pull {format_list(labels)} beyond {'their' if len(labels) > 1 else 'its'} limit of {limit}, "
        f"which no range can widen. {remedy}"
        for (limit, remedy), labels in beyond_limit.items()
    ]
    return diagnose_range_bounds(at_range) + [Diagnostic(DiagnosticCode.AT_BOUND, message) for message in messages]


def _compute_conditional_pull(estimate: Estimate, index: int) -> float:
    """In σ, with all other parameters fixed. Unlike the marginal pull, it ignores other bounds and degeneracies."""
    return float(abs(estimate.gradient[index]) / np.sqrt(estimate.hessian[index, index] + UNIFORM_PRECISION))


def diagnose_unconstrained(estimate: Estimate) -> list[Diagnostic]:
    """Directions in which the data allow a wider distribution than the ranges do."""
    space = estimate.evaluator.space
    free = np.flatnonzero(~_find_limited_parameters(estimate) & ~space.discrete)
    eigenvalues, eigenvectors = np.linalg.eigh(estimate.hessian[np.ix_(free, free)])
    components = np.sum(eigenvectors[:, eigenvalues < UNIFORM_PRECISION] ** 2, axis=1)
    is_single = np.diag(estimate.hessian)[free] < UNIFORM_PRECISION
    combined = free[~is_single & (components > min(MIN_COMPONENT, 0.5 / max(len(free), 1)))]
    is_uniform = space.discrete & (np.diag(estimate.covariance) > 0.75 / UNIFORM_PRECISION)
    single = [*free[is_single], *np.flatnonzero(is_uniform)]
    if len(combined) == 1:
        single, combined = [*single, *combined], combined[:0]
    messages = []
    if single:
        names = format_list(space.labels[index] for index in single)
        messages.append(f"The data do not determine {names} within the range. Use a known value or a prior.")
    if len(combined):
        names = format_list(space.labels[index] for index in combined)
        messages.append(f"The data determine only combinations of {names}. Fix one, or add another contrast.")
    return [Diagnostic(DiagnosticCode.UNCONSTRAINED, message) for message in messages]
