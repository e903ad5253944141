"""Detects a model that bumps' server cannot copy.

The server fits a deep copy, in which functions still refer to the original's parameters. Examples are
`FunctionalProfile.end`, and a function of the user's that reads a parameter from the script's globals.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem

from refl1d_ml.forward.parameter_space import ParameterSpace, preserve_parameter_values
from refl1d_ml.forward.validation import check_problem


def depends_on_original(copy: Any, original: Any) -> bool:
    """Whether the cost of `copy` changes with the parameters of `original`."""
    if copy is original or not isinstance(original, FitProblem):
        return False
    check_problem(copy, needs_jacobian=False)
    space, costs = ParameterSpace.from_problem(copy), np.full(2, np.nan)
    values = space.denormalize(space.sample_uniform(2, np.random.default_rng(0)))
    with preserve_parameter_values(copy), preserve_parameter_values(original):
        for index, original_values in enumerate(values):
            original.setp(original_values)
            copy.setp(values[0])
            with suppress(Exception), np.errstate(all="ignore"):  # the fit reports a model that always raises
                costs[index] = copy.model_nllf()
    return not np.array_equal(costs[0], costs[1], equal_nan=True)
