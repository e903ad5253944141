"""Rejects problems that cannot be fitted, for which bumps would return a plausible-looking result."""

from typing import Any

import numpy as np
from bumps.bounds import SoftBounded
from bumps.fitproblem import FitProblem
from refl1d.experiment import ExperimentBase
from refl1d.sample.layers import Repeat, Stack

from refl1d_ml import compat
from refl1d_ml.errors import InputError
from refl1d_ml.forward.datasets import get_component_experiments, get_component_probes, get_probe_array
from refl1d_ml.options import check_is_problem

MAX_DATA_COUNT = 200_000
MAX_PARAMETERS = 1_000
MAX_SLABS = 20_000
MAX_DERIVATIVES = 30_000_000  # data × parameters


def check_problem(problem: Any, needs_data: bool = True, needs_jacobian: bool = True) -> None:
    """Raise InputError, naming the first fault and its remedy. `needs_jacobian` refers to the whole problem's."""
    check_is_problem(problem)
    parameter_count = len(problem.getp())
    if parameter_count == 0:
        raise InputError("The model has no free parameter. Give one a range, as in layer.thickness.range(10, 100).")
    if parameter_count > MAX_PARAMETERS:
        raise InputError(
            f"The model has {parameter_count} free parameters, and the limit is {MAX_PARAMETERS}. Fix or tie some, "
            "or fit a longer series of curves with refl1d-ml batch --share."
        )
    if not isinstance(problem, FitProblem):
        return
    data_count = problem.model_points()
    max_count = min(MAX_DATA_COUNT, MAX_DERIVATIVES // parameter_count) if needs_jacobian else MAX_DATA_COUNT
    if data_count > max_count:
        raise InputError(f"The data have {data_count} points, and the limit for this model is {max_count}. Rebin them.")
    for number, model in enumerate(problem.models, 1):
        if isinstance(model, ExperimentBase):
            slab_count = max(_count_slabs(getattr(part, "sample", None)) for part in get_component_experiments(model))
            if slab_count > MAX_SLABS:
                raise InputError(
                    f"Model {number} has {slab_count:.0f} slabs, and the limit is {MAX_SLABS}. Use fewer repeats."
                )
            for _, probe in get_component_probes(model.probe):
                _check_probe(probe, f"model {number}" + (f" ({probe.name})" if probe.name else ""), needs_data)
    for parameter in problem.parameters:
        if not np.isfinite(parameter.value):
            raise InputError(f"The parameter {parameter.name!r} starts at {parameter.value}. Give it a finite value.")
    for parameter in compat.get_bounded_parameters(problem):
        if isinstance(parameter.prior, SoftBounded):
            raise InputError(
                f"The parameter {parameter.name!r} has a soft_range, which the ml fitter does not support. "
                "Use .range(low, high) or .dev(sigma)."
            )


def check_degrees_of_freedom(problem: Any) -> None:
    """Separate from `check_problem`, since one curve of a larger problem may have fewer points than parameters."""
    parameter_count = len(problem.getp())
    if isinstance(problem, FitProblem) and (data_count := problem.model_points()) <= parameter_count:
        raise InputError(
            f"The data have only {data_count} points for {parameter_count} free parameters, so they determine no fit. "
            "Check that the data file is complete, or fix some parameters."
        )


def _count_slabs(layer: Any) -> float:
    if isinstance(layer, Repeat):
        max_count = layer.repeat.value if layer.repeat.fixed else layer.repeat.prior.limits[1]
        return max_count * _count_slabs(layer.stack)
    return sum(map(_count_slabs, layer.layers)) if isinstance(layer, Stack) else 1


def _check_probe(probe: Any, name: str, needs_data: bool) -> None:
    if np.size(probe.Q) == 0 or (needs_data and probe.R is None):
        raise InputError(f"There are no data in {name}. Load a measured curve into its probe, or use --simulate.")
    if probe.dQ is None:
        raise InputError(f"There is no resolution dQ in {name}. Give the probe one, or read it with refl1d_ml.load.")
    if probe.R is not None and (probe.dR is None or np.asarray(probe.dR).dtype == object):
        raise InputError(f"There are no error bars dR in {name}. Give the probe some, or read it with refl1d_ml.load.")
    for field in ("Q", "dQ") if probe.R is None else ("Q", "dQ", "R", "dR"):
        if np.shape(getattr(probe, field)) not in ((), np.shape(probe.Q)):
            raise InputError(f"In {name}, {field} and Q differ in length. Give each point one value of each.")
        values = get_probe_array(probe, field)
        is_invalid = ~np.isfinite(values) | ((values == 0) & (field == "dR")) | ((values < 0) & (field == "dQ"))
        if is_invalid.any():
            index, other_count = int(np.argmax(is_invalid)), int(is_invalid.sum()) - 1
            value = "NaN" if np.isnan(values[index]) else f"{values[index]:g}"
            raise InputError(
                f"In {name}, {field} is {value} at point {index + 1} (Q = {probe.Q[index]:.5g} 1/Å)"
                + (f", and unusable at {other_count} more" if other_count else "")
                + f". Remove such points or give them a {'positive' if field in ('dR', 'dQ') else 'finite'} {field}; "
                "refl1d_ml.load does that for a file."
            )
