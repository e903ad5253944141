"""The layer under test: the models that measure it, and its quantities as functions of the parameters."""

from typing import Any

import numpy as np
from bumps.parameter import unique
from refl1d.sample.magnetism import Magnetism

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.compat import get_models
from refl1d_ml.errors import InputError
from refl1d_ml.forward.datasets import get_component_experiments, get_component_probes, is_reflectometry
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.expression_map import compile_expressions
from refl1d_ml.forward.parameter_space import ParameterSpace
from refl1d_ml.proximity.layers import find_layer_index, get_formula
from refl1d_ml.proximity.units import magnetization_of_sld, moment_of_magnetization

MIN_THICKNESS = 2.0  # Å: a thinner layer counts as absent


class LayerMap:
    """Evaluates a magnetic layer for a batch of points. Of several models, the one with the largest |M t| counts."""

    def __init__(self, evaluator: Evaluator, layers: dict[int, Any]) -> None:
        """`layers` is by model index."""
        self.name = str(next(iter(layers.values())))
        self._formulas = [get_formula(layer) for layer in layers.values()]
        expressions = [
            (model_index, expression)
            for (model_index, layer), formula in zip(layers.items(), self._formulas, strict=True)
            for expression in (layer.thickness, layer.magnetism.rhoM, layer.material.density if formula else 0.0)
        ]
        self._expressions, slots = compile_expressions(evaluator.problem, evaluator.space, expressions)
        self._slots = slots.reshape(-1, 3)
        self._thickness_indices = self._expressions.get_parameter_indices(self._slots[:, 0])
        # Of the thickness and the magnetic SLD. The density belongs to the host.
        self.parameter_indices = np.setdiff1d(
            self._expressions.get_parameter_indices(self._slots[:, :2]),
            self._expressions.get_parameter_indices(self._slots[:, 2]),
        )

    def evaluate(self, points: FloatArray) -> FloatArray:
        """(2, batch): the thickness in Å and the magnetization in emu/cm³."""
        return self._evaluate_strongest(points)[0][:2]

    def compute_moment(self, points: FloatArray) -> FloatArray | None:
        """(batch,) in μB per formula unit; None unless the layer is a `Material`."""
        if not all(self._formulas):
            return None
        (_, magnetization, density), indices = self._evaluate_strongest(points)
        factors = np.array([moment_of_magnetization(1.0, formula, 1.0) for formula in self._formulas])
        return magnetization / density * factors[indices]

    def _evaluate_strongest(self, points: FloatArray) -> tuple[FloatArray, IntArray]:
        values = self._expressions.evaluate(points, self._slots) * [1, magnetization_of_sld(1.0), 1]
        indices = np.abs(values[:, :, 0] * values[:, :, 1]).argmax(axis=1)
        return values[np.arange(len(points)), indices].T, indices

    def exclude_thin_layers(self, bounds: FloatArray) -> FloatArray:
        """`bounds` (2, coordinate), starting at MIN_THICKNESS if the thickness is linear in one coordinate."""
        bounds = bounds.copy()
        if len(self._thickness_indices) == 1:
            (index,) = self._thickness_indices
            points = np.full((3, bounds.shape[1]), 0.5)
            points[:, index] = 0, 0.5, 1
            low, middle, high = self.evaluate(points)[0]
            if low < MIN_THICKNESS < high and np.isclose(middle, (low + high) / 2):
                bounds[0, index] = (MIN_THICKNESS - low) / (high - low)
        return bounds


def find_model_indices(problem: Any, name: str) -> list[int]:
    """The models that measure the layer with polarized neutrons. Raises InputError with the choices if none does."""
    if not is_reflectometry(problem):
        raise InputError(
            f"The {type(problem).__name__} is not a refl1d problem. A proximity verdict needs a FitProblem of "
            "polarized neutron reflectometry."
        )
    stacks = [_list_stacks(model) for model in get_models(problem)]
    all_layers = [layer for model_stacks in stacks for layers in model_stacks for layer in layers]
    magnetic_names = ", ".join(dict.fromkeys(str(layer) for layer in all_layers if is_testable(problem, layer)))
    choices = (
        f"The magnetic layers are: {magnetic_names}."
        if magnetic_names
        else f"None of the layers is magnetic: {', '.join(dict.fromkeys(map(str, all_layers)))}. "
        "refl1d_ml.add_proximity_layer inserts one."
    )
    polarized = [index for index, model in enumerate(get_models(problem)) if len(_list_cross_sections(model.probe)) > 1]
    if not polarized:
        raise InputError(
            f"The data are unpolarized, or have one spin state only. Load both R++ and R-- into the probe. {choices}"
        )
    if name not in map(str, all_layers):
        raise InputError(f"There is no layer named {name!r}. {choices}")
    indices = [index for index in polarized if any(contains_layer(problem, layers, name) for layers in stacks[index])]
    if not indices:
        raise InputError(f"The layer {name!r} is not magnetic: it needs a Magnetism with a range for rhoM. {choices}")
    return indices


def find_separate_models(problem: Any, name: str) -> list[int]:
    """The models that measure the layer if they give it different magnetizations, as in a series; otherwise none."""
    indices = find_model_indices(problem, name)
    expressions = [(index, find_layer(problem, index, name).magnetism.rhoM) for index in indices]
    _, slots = compile_expressions(problem, ParameterSpace.from_problem(problem), expressions)
    return indices if len(set(slots)) > 1 else []


def find_layer(problem: Any, model_index: int, name: str) -> Any:
    """The layer in one of the models that `find_model_indices` returns."""
    stacks = _list_stacks(get_models(problem)[model_index])
    return next(layers[find_layer_index(layers, name)] for layers in stacks if contains_layer(problem, layers, name))


def is_fitted(problem: Any, parameter: Any) -> bool:
    """Whether a parameter, an expression or None depends on a free parameter."""
    sources = [] if parameter is None else unique([parameter])
    return any(not getattr(source, "fixed", True) or problem.freevars.isfree(source) for source in sources)


def is_testable(problem: Any, layer: Any) -> bool:
    """Whether the layer has a uniform magnetization that can be non-zero."""
    magnetism = layer.magnetism
    return type(magnetism) is Magnetism and (is_fitted(problem, magnetism.rhoM) or magnetism.rhoM.value != 0)


def contains_layer(problem: Any, layers: list[Any], name: str) -> bool:
    return any(str(layer) == name and is_testable(problem, layer) for layer in layers)


def _list_stacks(model: Any) -> list[list[Any]]:
    return [getattr(experiment.sample, "layers", []) for experiment in get_component_experiments(model)]


def _list_cross_sections(probe: Any) -> list[int]:
    return [cross_section for cross_section, _ in get_component_probes(probe) if cross_section is not None]
