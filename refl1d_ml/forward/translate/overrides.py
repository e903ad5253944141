"""Detects subclasses that change refl1d's calculation, which the kernel cannot reproduce."""

from typing import Any

from refl1d.experiment import Experiment, MixedExperiment

from refl1d_ml.compat import COST_METHOD_NAMES
from refl1d_ml.forward.datasets import get_component_experiments, get_component_probes
from refl1d_ml.forward.translate.expressions import UnsupportedModelError


def check_no_overrides(model: Any, is_approximate: bool = False) -> None:
    """Raise UnsupportedModelError unless the experiment and its probes compute their cost as refl1d does.

    The validation at random points can miss a change that affects few of the data, such as a mask. With
    `is_approximate`, any experiment that has a sample passes.
    """
    if not isinstance(model, Experiment | MixedExperiment):
        raise UnsupportedModelError(f"the type {type(model).__name__}, which is not an Experiment or MixedExperiment")
    if is_approximate:
        return
    if getattr(model, "coherent", False):
        raise UnsupportedModelError("a MixedExperiment with coherent=True")
    probes = [probe for _, probe in get_component_probes(model.probe)]
    for item in (model, *get_component_experiments(model), model.probe, *probes):
        for name in COST_METHOD_NAMES:
            module_name = getattr(getattr(item, name, None), "__module__", "")
            if hasattr(item, name) and not str(module_name).startswith(("refl1d.", "refl1d_ml.")):
                raise UnsupportedModelError(f"the overridden method {type(item).__name__}.{name}()")
