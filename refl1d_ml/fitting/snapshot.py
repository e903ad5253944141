"""The curves, profiles and parameters of a fit, copied so that later edits of the problem change nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem
from bumps.parameter import Variable

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import clear_polymer_solutions
from refl1d_ml.fitting.posterior import PosteriorSummary
from refl1d_ml.forward.datasets import is_reflectometry
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import preserve_parameter_values
from refl1d_ml.forward.partition import list_dependencies
from refl1d_ml.plots.records import Curve, Profile, SlabStack, read_curves, read_profiles, read_slab_stacks


@dataclass(frozen=True)
class ParameterState:
    name: str
    value: float
    prior: str  # its range or distribution; empty if it is fixed

    def matches(self, other: ParameterState) -> bool:
        return (self.name, self.prior) == (other.name, other.prior) and are_values_equal(self.value, other.value)


def are_values_equal(first: FloatArray | float, second: FloatArray | float) -> bool:
    """To the 15 digits of a .par file."""
    return np.allclose(first, second, rtol=1e-14, atol=0)


@dataclass(frozen=True, eq=False)
class Snapshot:
    curves: tuple[Curve, ...] = ()
    profiles: tuple[Profile, ...] = ()
    parameters: tuple[ParameterState, ...] = ()  # free and fixed, without those that expressions define
    constraints: tuple[str, ...] = ()
    stacks: tuple[SlabStack, ...] = ()


def take_snapshot(problem: Any, solutions: Sequence[FloatArray]) -> Snapshot:
    """`solutions` are parameter values, the best first."""
    with preserve_parameter_values(problem):
        clear_polymer_solutions()
        problem.setp(solutions[0])
        snapshot = Snapshot(
            parameters=read_parameters(problem), constraints=tuple(map(str, getattr(problem, "constraints", ())))
        )
        if not is_reflectometry(problem):
            return snapshot
        snapshot = replace(snapshot, curves=tuple(read_curves(problem)), stacks=tuple(read_slab_stacks(problem)))
        profiles = []
        for index, values in enumerate(solutions):
            problem.setp(values)
            profiles += read_profiles(problem, index)
        return replace(snapshot, profiles=tuple(profiles))


def add_bands(snapshot: Snapshot, evaluator: Evaluator, x: FloatArray, posterior: PosteriorSummary) -> Snapshot:
    """With the posterior's standard deviation about each curve, and about the profiles of the best fit `x`."""
    if not evaluator.datasets:
        return snapshot
    space, problem = evaluator.space, evaluator.problem
    values = np.clip(posterior.band_values, *space.limits)
    step = 0.05 if posterior.is_linear else 1.0
    theory = evaluator.compute_reflectivity(space.normalize(x + step * (np.vstack([x, values]) - x)))
    theory_std = np.sqrt(posterior.band_weight * np.nansum((theory[1:] - theory[0]) ** 2, axis=0, dtype=float)) / step
    curves = [
        replace(curve, theory_std=theory_std[dataset.data_slice])
        for curve, dataset in zip(snapshot.curves, evaluator.datasets, strict=True)
    ]
    best = [profile for profile in snapshot.profiles if profile.solution_index == 0]
    variances = [np.zeros(len(profile.z)) for profile in best]
    with preserve_parameter_values(problem):
        for draw in values[np.isfinite(theory[1:]).all(axis=1)]:
            problem.setp(draw)
            for variance, profile, other in zip(variances, best, read_profiles(problem), strict=False):
                variance += posterior.band_weight * (np.interp(profile.z, other.z, other.sld) - profile.sld) ** 2
    best = [replace(profile, sld_std=np.sqrt(variance)) for profile, variance in zip(best, variances, strict=True)]
    return replace(snapshot, curves=tuple(curves), profiles=(*best, *snapshot.profiles[len(best) :]))


def read_parameters(problem: Any) -> tuple[ParameterState, ...]:
    if not isinstance(problem, FitProblem):
        return ()
    # The reference of a free variable holds the value of whichever model was evaluated last.
    references = {id(parameter_set.reference) for parameter_set in problem.freevars.parametersets.values()}
    return tuple(
        ParameterState(str(parameter.name), float(parameter.value), "" if parameter.fixed else _format_prior(parameter))
        for parameter in list_dependencies(problem.model_parameters())
        if isinstance(getattr(parameter, "slot", None), Variable) and id(parameter) not in references
    )


def _format_prior(parameter: Any) -> str:
    prior = parameter.prior
    bounds = "{:.8g} to {:.8g}".format(*prior.limits)
    return (
        f"normal, {prior.mean:.8g} ± {prior.std:.8g}, within {bounds}"
        if hasattr(prior, "std")
        else f"uniform, {bounds}"
    )
