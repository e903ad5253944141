"""Detects a copy of a problem whose functions still read the parameters of the original."""

from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem

from refl1d_ml.forward.parameter_space import ParameterSpace, evaluate_or_nan, preserve_parameter_values
from refl1d_ml.forward.validation import check_problem
from refl1d_ml.plugin.rebinding import list_parameters, rebind_parameters


def select_problem_to_fit(copy: Any, original: Any) -> Any:
    """Return `copy` if it is independent of `original`, else a repaired copy, or `original` if there is none."""
    if depends_on_original(copy, original):
        copy, _ = rebind_parameters(copy, list_parameters(copy))
        if depends_on_original(copy, original):
            return original
    return copy


def depends_on_original(copy: Any, original: Any) -> bool:
    """Whether the cost of `copy` changes with those free parameters of `original` that are also free in `copy`."""
    if copy is original or not (isinstance(copy, FitProblem) and isinstance(original, FitProblem)):
        return False
    check_problem(copy, needs_jacobian=False)
    space, costs = ParameterSpace.from_problem(copy), []
    points = space.sample_uniform(2, np.random.default_rng(0))
    # At the start a layer may have no thickness, and at a random point it may take seconds to evaluate.
    copy_values = space.denormalize(0.95 * space.normalize(copy.getp()) + 0.05 * points[0])
    with preserve_parameter_values(copy), preserve_parameter_values(original):
        for values in space.denormalize(points):
            values_by_id = {parameter.id: value for parameter, value in zip(copy.parameters, values, strict=True)}
            original.setp([values_by_id.get(parameter.id, parameter.value) for parameter in original.parameters])
            copy.setp(copy_values)
            costs.append(evaluate_or_nan(copy.model_nllf))  # The fit reports a model that always raises.
    return not np.array_equal(costs[0], costs[1], equal_nan=True)
