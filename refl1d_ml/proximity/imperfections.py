"""The user's problem with a switch for the layer's magnetism, and with the sample imperfections that mimic it.

The switch multiplies the layer's magnetic SLD and changes nothing else. Both hypotheses therefore have the same nuclear
structure, ranges and constraints, and only magnetism distinguishes them.
"""

from collections import defaultdict
from copy import copy, deepcopy
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from bumps.parameter import Parameter
from refl1d.sample.layers import Slab, Stack
from refl1d.sample.magnetism import Magnetism
from refl1d.sample.material import SLD, ProbeCache
from scipy.special import eval_legendre

from refl1d_ml.compat import get_active_model_index, get_models
from refl1d_ml.forward.datasets import get_component_experiments
from refl1d_ml.proximity.hypotheses import contains_layer, find_layer, find_model_indices, is_fitted, is_testable
from refl1d_ml.proximity.layers import find_layer_index, find_magnetic_spans, get_formula

MAX_SMEARING = 15.0  # Å by which the magnetic edge may be wider than the nuclear interface
MAX_ROUGHENING = 10.0  # Å added to that interface, if the script fixes its width
MAX_DEAD_THICKNESS = 25.0  # Å, for a thick magnet; it tends to half of a thin one
MAX_GRADING = (0.2, 0.08, 0.05)  # relative amplitudes of the Legendre polynomials of degree 1, 2 and 3 in depth
MAX_HOST_GRADING = 0.2  # the relative change of its density, linear in depth
MAX_INTERLAYER_THICKNESS = 10.0  # Å
MAX_INTERLAYER_CONTRAST = 3.0  # 1e-6/Å², relative to the layer
MAX_ABSORPTION_ERROR = 0.3  # relative
MIN_ABSORPTION = 0.01  # 1e-6/Å²: the error of a weaker absorption is negligible
# Four slices with rough interfaces approximate a piecewise linear profile with nodes at these relative depths.
_SLICE_NODES = (0, 1 / 3, 2 / 3, 1)
_SLICE_FRACTIONS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)
_SLICE_ROUGHNESS = 0.1  # of the thickness: the standard deviation of a uniform distribution over one third
_HOST_SLICE_NODES, _HOST_SLICE_FRACTIONS, _HOST_SLICE_ROUGHNESS = (0, 1 / 2, 1), (1 / 4, 1 / 2, 1 / 4), 0.15
_GAP = 1e-4  # Å: refl1d ignores the width of a magnetic edge that touches another


class Imperfection(StrEnum):
    SMEARED = "a wider edge of the magnet than the script allows"
    DEAD = "a dead layer of the magnet"
    GRADED = "a magnetization of the magnet, or a density of the host, that varies with depth"
    INTERLAYER = "a non-magnetic interlayer at the magnet"
    ABSORPTION = "another absorption of the magnet than the script's"
    LEAKAGE = "imperfect polarization"  # `InstrumentModel` models this one


@dataclass(frozen=True)
class AugmentedProblem:
    problem: Any
    switch: Parameter  # 0 or 1
    amplitudes: dict[Imperfection, list[Parameter]]  # all zero for the script's own sample
    layers: dict[int, Any]  # by index of a tested model: the layer as the script defines it
    magnets: dict[int, Any]  # likewise the nearest uniform magnet, if there is one


def augment_problem(problem: Any, name: str, tested_indices: list[int], sign: int = 1) -> AugmentedProblem:
    """A copy of `problem`, whose switch acts in the models `tested_indices`. `sign` = -1 reverses the moment."""
    problem = deepcopy(problem)
    switch = Parameter(1.0, name=f"{name} switch").range(0, 1)
    builder = _ImperfectionBuilder(problem)
    magnets: dict[int, Any] = {}
    tested_layers = {index: find_layer(problem, index, name) for index in tested_indices}
    for model_index in find_model_indices(problem, name):
        model = get_models(problem)[model_index]
        problem.freevars.set_model(model_index)
        for experiment in get_component_experiments(model):
            originals = experiment.sample.layers
            if not contains_layer(problem, originals, name):
                continue
            layers = [_copy_layer(layer) for layer in originals]  # models may share their layers
            index = find_layer_index(layers, name)
            spans = _find_nearest_magnets(problem, layers, index)
            if model_index in tested_indices:
                layers[index].magnetism.rhoM = _wrap_expression(sign * switch * layers[index].magnetism.rhoM)
                candidates = [span for span in spans if is_testable(problem, layers[span.start])]
                if nearest := min(candidates, key=lambda span: _rank_magnet(layers, span, index), default=None):
                    magnets.setdefault(model_index, originals[nearest.start])
            for span in reversed(spans):  # insertions above leave the lower indices valid
                builder.add_imperfections(layers, index, span, model.probe)
            builder.grade_host(layers, find_layer_index(layers, name), model.probe)
            experiment.sample = Stack(layers)
        if hasattr(model, "parts"):
            model.samples = [experiment.sample for experiment in model.parts]
    problem.freevars.set_model(get_active_model_index(problem))
    problem.model_reset()
    problem.model_update()
    amplitudes = {kind: list(by_name.values()) for kind, by_name in builder.amplitudes.items()}
    return AugmentedProblem(problem, switch, amplitudes, tested_layers, magnets)


def _find_nearest_magnets(problem: Any, layers: list[Any], index: int) -> list[range]:
    """The layer indices of the nearest magnet on each side of `index`, the lower first."""
    spans = [
        span
        for span in find_magnetic_spans(layers)
        if type(layers[span.start].magnetism) is not Magnetism or is_testable(problem, layers[span.start])
    ]
    return [span for span in spans if span.start < index][-1:] + [span for span in spans if span.start > index][:1]


def _rank_magnet(layers: list[Any], span: range, index: int) -> tuple[int, float]:
    """Sorts by distance from `index` in layers, and then by decreasing strength."""
    return min(abs(member - index) for member in span), -abs(layers[span.start].magnetism.rhoM.value)


class _ImperfectionBuilder:
    """Models share the amplitudes of equally named magnets. A quantity that the script fits keeps its own range."""

    def __init__(self, problem: Any) -> None:
        self._problem = problem
        self.amplitudes: dict[Imperfection, dict[str, Parameter]] = defaultdict(dict)

    def _get_amplitude(self, kind: Imperfection, location: str, high: float, low: float = 0.0) -> Parameter:
        parameter = Parameter(0.0, name=f"{kind.name.lower()} {location}").range(low, high)
        return self.amplitudes[kind].setdefault(location, parameter)

    def add_imperfections(self, layers: list[Any], index: int, span: range, probe: Any) -> None:
        """Modify the magnet `span` in `layers`, which contain the tested layer at `index`."""
        is_above = span.start > index
        boundary = span.start if is_above else span.stop  # the magnet's interface that faces the layer
        is_adjacent = boundary == (index + int(layers[index].magnetism.extent) if is_above else index)
        members, lower = layers[span.start : span.stop], layers[boundary - 1]
        self._smear_edge(members[0], lower, "below" if is_above else "above")
        for member in members:
            self._free_absorption(member, probe)
        if span.start > 0 and span.stop < len(layers):  # a semi-infinite medium has no thickness
            self._add_dead_layers(members)
            if type(members[0].magnetism) is Magnetism and all(type(member) is Slab for member in members):
                members = self._grade_magnetization(members)
        if is_adjacent and isinstance(layers[index], Slab):
            interlayer = self._build_interlayer(layers[index], members[0], lower.interface, probe)
            members.insert(0 if is_above else len(members), interlayer)
        layers[span.start : span.stop] = members

    def grade_host(self, layers: list[Any], index: int, probe: Any) -> None:
        """Slice a non-magnetic neighbor of the same material as the layer at `index`, whose density it keeps there."""
        magnetic = {member for span in find_magnetic_spans(layers) for member in span}
        for host_index in index + 1, index - 1:
            if not 0 < host_index < len(layers) - 1 or host_index in magnetic:
                continue
            host, sld = layers[host_index], _get_sld_expressions(layers[index], probe)
            if not (sld and type(host) is Slab and host.material is layers[index].material):
                continue
            change = self._get_amplitude(Imperfection.GRADED, f"density {host}", MAX_HOST_GRADING, -MAX_HOST_GRADING)
            slices = []
            for node, fraction in zip(_HOST_SLICE_NODES, _HOST_SLICE_FRACTIONS, strict=True):
                factor = 1 + change * (node if host_index > index else 1 - node)
                material = SLD(str(host), *(_wrap_expression(part * factor) for part in sld))
                roughness = _wrap_expression(_HOST_SLICE_ROUGHNESS * host.thickness) if node < 1 else host.interface
                slices.append(Slab(material, _wrap_expression(fraction * host.thickness), roughness))
            layers[host_index : host_index + 1] = slices

    def _smear_edge(self, magnet: Any, lower: Any, side: str) -> None:
        """`lower` is the layer below the interface, which holds its nuclear roughness."""
        if not is_fitted(self._problem, lower.interface):
            roughening = self._get_amplitude(Imperfection.SMEARED, f"nuclear {side} {magnet}", MAX_ROUGHENING)
            lower.interface = _wrap_expression(lower.interface + roughening)
        width = getattr(magnet.magnetism, f"interface_{side}")
        if not is_fitted(self._problem, width):
            smearing = self._get_amplitude(Imperfection.SMEARED, f"{side} {magnet}", MAX_SMEARING)
            width = lower.interface if width is None else width
            setattr(magnet.magnetism, f"interface_{side}", _wrap_expression(width + smearing))

    def _free_absorption(self, layer: Any, probe: Any) -> None:
        """The absorption of Eu, Gd or Sm depends on the wavelength and the density, and scripts rarely fit it."""
        if not (sld := _get_sld_expressions(layer, probe)):
            return
        material, (rho, irho) = layer.material, sld
        if type(material) is SLD and is_fitted(self._problem, irho):
            return
        if abs(irho.value) > MIN_ABSORPTION:
            error = self._get_amplitude(
                Imperfection.ABSORPTION, str(layer), MAX_ABSORPTION_ERROR, -MAX_ABSORPTION_ERROR
            )
            layer.material = SLD(material.name, rho=_wrap_expression(rho), irho=_wrap_expression(irho * (1 + error)))

    def _add_dead_layers(self, members: list[Any]) -> None:
        magnetism = members[0].magnetism
        for side, member in ("below", members[0]), ("above", members[-1]):
            dead = getattr(magnetism, f"dead_{side}")
            if not is_fitted(self._problem, dead):
                limit = MAX_DEAD_THICKNESS * member.thickness / (member.thickness**2 + 4 * MAX_DEAD_THICKNESS**2) ** 0.5
                fraction = self._get_amplitude(Imperfection.DEAD, f"{side} {members[0]}", 1.0)
                setattr(magnetism, f"dead_{side}", _wrap_expression(dead + fraction * limit + _GAP))

    def _grade_magnetization(self, members: list[Any]) -> list[Any]:
        """Slices with the same nuclear profile and dead layers, and a magnetization that is cubic in depth."""
        magnetism, slices = members[0].magnetism, []
        amplitudes = {
            degree: self._get_amplitude(Imperfection.GRADED, f"degree {degree} {members[0]}", limit, -limit)
            for degree, limit in enumerate(MAX_GRADING, 1)
        }
        for member_index, member in enumerate(members):
            dead_below = magnetism.dead_below if member is members[0] else 0.0
            dead_above = magnetism.dead_above if member is members[-1] else 0.0
            thickness = _wrap_expression(member.thickness - dead_below - dead_above)
            roughness = _wrap_expression(_SLICE_ROUGHNESS * member.thickness)
            for node, fraction, dead in zip(
                _SLICE_NODES, _SLICE_FRACTIONS, (dead_below, 0, 0, dead_above), strict=True
            ):
                depth = 2 * (member_index + node) / len(members) - 1
                factor = sum((a * float(eval_legendre(degree, depth)) for degree, a in amplitudes.items()), 1.0)
                layer = copy(member)
                layer.thickness = _wrap_expression(fraction * thickness + dead)
                layer.interface = roughness if node < 1 else member.interface
                layer.magnetism = Magnetism(_wrap_expression(magnetism.rhoM * factor), magnetism.thetaM)
                slices.append(layer)
        for side, layer in ("below", slices[0]), ("above", slices[-1]):
            for name in f"dead_{side}", f"interface_{side}":
                setattr(layer.magnetism, name, getattr(magnetism, name))
        return slices

    def _build_interlayer(self, layer: Any, magnet: Any, roughness: Any, probe: Any) -> Any:
        rho, _ = _compute_sld(layer.material, probe)
        limit = MAX_INTERLAYER_CONTRAST
        contrast = self._get_amplitude(Imperfection.INTERLAYER, f"contrast at {magnet}", limit, -limit)
        thickness = self._get_amplitude(Imperfection.INTERLAYER, f"thickness at {magnet}", MAX_INTERLAYER_THICKNESS)
        return Slab(
            SLD("interlayer", rho=_wrap_expression(rho + contrast)), _wrap_expression(thickness + _GAP), roughness
        )


def _get_sld_expressions(layer: Any, probe: Any) -> tuple[Any, ...]:
    """The real part and the absorption of a slab of an `SLD` or a `Material`; otherwise empty."""
    material: Any = getattr(layer, "material", None)
    if get_formula(layer):
        return tuple(material.density * (sld / material.density.value) for sld in _compute_sld(material, probe))
    return (material.rho, material.irho) if type(material) is SLD else ()


def _compute_sld(material: Any, probe: Any) -> list[float]:
    """The real part and the absorption, in 1e-6/Å²."""
    return [float(np.ravel(part)[0]) for part in material.sld(ProbeCache(probe))]


def _copy_layer(layer: Any) -> Any:
    layer = copy(layer)
    layer.magnetism = copy(layer.magnetism)
    return layer


def _wrap_expression(expression: Any) -> Parameter:
    return Parameter(slot=expression, name="derived")
