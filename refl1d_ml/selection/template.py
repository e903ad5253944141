"""A family of slab models as refl1d scripts. Each candidate is built by running its script, so both always agree."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context
from pathlib import Path
from textwrap import fill
from typing import Any, NamedTuple, Self

from refl1d import names

from refl1d_ml.forward.datasets import get_component_probes
from refl1d_ml.measurements.instrument import with_instrument
from refl1d_ml.measurements.load import load
from refl1d_ml.measurements.log_experiment import LogExperiment

NATIVE_OXIDE, TAIL = "native oxide", "diffuse tail"  # names of layers
_DOCSTRING = '''"""Written by refl1d-ml fit. Lengths are in Å, and SLDs in 1e-6/Å².

To fit it again: refl1d model.py --fit=ml --batch --export=results
"""
'''
_FREE = """
def free(name, value, low, high):
    return Parameter(value, name=name).range(low, high)

"""
_SOLVATE = """
def solvate(layer, fraction, solvent):
    rho = (1 - fraction) * layer.material.rho + fraction * solvent.rho
    return SLD(layer.name, rho=rho, irho=layer.material.irho)(layer.thickness, layer.interface, layer.magnetism)

"""
_CONSTRAINTS = """# A layer's roughness on either side is at most half its thickness.
constraints = []
for below, layer in zip([substrate, *layers], layers):
    constraints += [below.interface <= layer.thickness / 2, layer.interface <= layer.thickness / 2]"""
_ABSORPTION_CONSTRAINTS = """# Only matter absorbs.
constraints += [layer.material.irho <= 0.2 * layer.material.rho + 0.05 for layer in [{}]]"""
# Rounding in these directions keeps the constraints satisfied.
_ROUNDING = {"thickness": ROUND_CEILING, "roughness": ROUND_FLOOR, "irho": ROUND_FLOOR}


class Range(NamedTuple):
    low: float
    high: float
    start: float
    scale: float = math.inf  # the prior density is ∝ 1 / (value + scale)
    probability: float = 1.0  # a priori, that the value differs from `start`


def make_range(low: float, high: float, start: float, scale: float = math.inf, probability: float = 1.0) -> Range:
    """With bounds rounded outwards to two significant digits."""
    return Range(_round(low, 2, ROUND_FLOOR), _round(high, 2, ROUND_CEILING), start, scale, probability)


def _round(value: float, digit_count: int, rounding: str = ROUND_HALF_EVEN) -> float:
    return float(Context(digit_count, rounding).create_decimal(repr(float(value))))


@dataclass(frozen=True, eq=False)
class Layer:
    """`quantities` has thickness, roughness, rho and irho, and may have solvent, rhoM and thetaM. A float is fixed."""

    name: str
    quantities: Mapping[str, Range | float]


@dataclass(frozen=True, eq=False)
class Measurement:
    path: Path
    options: Mapping[str, Any]  # of `load`
    probe: Any  # as loaded with `options`
    medium: Layer  # the one that is named by `Template.varying_medium`; it has only rho and irho
    beams: Sequence[Mapping[str, Range]]  # intensity and background: for each probe of a set, else one
    terms: Mapping[str, Range]  # the further ones of `with_instrument`
    is_logarithmic: bool

    def reload(self, **options: Any) -> Self:
        """With further options of `load`."""
        options = {**self.options, **options}
        return replace(self, options=options, probe=load(self.path, **options))


@dataclass(frozen=True, eq=False)
class Template:
    measurements: Sequence[Measurement]
    varying_medium: str  # "ambient" or "substrate": the solvent, if there are several contrasts
    fixed_medium: Layer
    substrate_roughness: Range
    free_layer: Layer  # the ranges of each unknown layer
    known_layers: Sequence[Layer] = ()  # from the substrate up; a repeated layer is one object
    layer_count: int = 0  # of the unknown layers, above those
    top_layers: Sequence[Layer] = ()  # above the unknown layers
    overrides: Mapping[str, Range | float | None] = field(default_factory=dict)  # by name; None omits a term

    def has_layer(self, name: str) -> bool:
        return any(layer.name == name for layer in self.list_layers())

    def list_layers(self) -> list[Layer]:
        free_layers = (Layer(f"layer {index + 1}", self.free_layer.quantities) for index in range(self.layer_count))
        return [*self.known_layers, *free_layers, *self.top_layers]

    def list_ranges(self) -> dict[str, Range]:
        """By parameter name."""
        (writer := _ScriptWriter(self, {})).format_body([""] * len(self.measurements))
        return writer.ranges

    def build_problem(self, values: Mapping[str, float] | None = None) -> Any:
        probes = iter(measurement.probe for measurement in self.measurements)
        namespace = vars(names) | {"LogExperiment": LogExperiment, "with_instrument": with_instrument}
        namespace["load"] = lambda *_, **__: copy.deepcopy(next(probes))
        paths = [str(measurement.path) for measurement in self.measurements]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsatisfied constraints")  # The values are only a start.
            exec(_ScriptWriter(self, values or {}).format_body(paths), namespace)
        return namespace["problem"]

    def format_script(self, values: Mapping[str, float], paths: Sequence[str]) -> str:
        """`values` are by parameter name. `paths` are those of the data files, as the script should give them."""
        body = (writer := _ScriptWriter(self, values)).format_body(paths)
        is_logarithmic = {measurement.is_logarithmic for measurement in self.measurements}
        stock_names = ["SLD", *["Experiment"] * (False in is_logarithmic), "FitProblem"]
        stock_names += [*["Magnetism"] * ("rhoM" in self.free_layer.quantities), "Parameter", "Stack"]
        own_names = [*["LogExperiment"] * (True in is_logarithmic), "load", *["with_instrument"] * writer.has_terms]
        imports = f"from refl1d.names import {', '.join(stock_names)}\n\nfrom refl1d_ml import {', '.join(own_names)}"
        return f"{_DOCSTRING}\n{imports}\n\n{body}"


class _ScriptWriter:
    """Text from the user or a file enters the script only through `repr`."""

    def __init__(self, template: Template, values: Mapping[str, float]) -> None:
        self._template, self._values = template, values
        self.ranges: dict[str, Range] = {}  # of the free parameters that have been written
        self.has_terms = False

    def format_body(self, paths: Sequence[str]) -> str:
        template = self._template
        layers, has_solvent = template.list_layers(), "solvent" in template.free_layer.quantities
        variables = {layer: f"known{index + 1}" for index, layer in enumerate(dict.fromkeys(template.known_layers))}
        variables |= {layer: layer.name.replace(" ", "") for layer in layers[len(template.known_layers) :]}
        media = {measurement.medium: "" for measurement in template.measurements}
        media = {
            medium: f"{template.varying_medium}{index + 1 if has_solvent else ''}" for index, medium in enumerate(media)
        }
        is_ambient = template.varying_medium == "ambient"
        lines = [
            _FREE + _SOLVATE * has_solvent,
            "# From the substrate up. `interface` is the roughness of the upper side.",
        ]
        roughness = self._format_value("substrate roughness", template.substrate_roughness)
        first_medium = template.measurements[0].medium
        substrate = self._format_material(template.fixed_medium if is_ambient else first_medium)
        lines.append(f"substrate = {substrate}(interface={roughness})")
        lines += [f"{variable} = {self._format_layer(layer)}" for layer, variable in variables.items()]
        lines.append(fill(f"layers = [{', '.join(map(variables.__getitem__, layers))}]", 116, subsequent_indent="    "))
        if has_solvent:
            fractions = (self._format_quantity(layer, "solvent") for layer in variables)
            entries = "".join(
                f"    {layer.name!r}: {text},\n" for layer, text in zip(variables, fractions, strict=True)
            )
            lines.append(f"solvent_fractions = {{\n{entries}}}")
        if not is_ambient:
            lines.append(f"ambient = {self._format_material(template.fixed_medium)}")
        for medium, variable in media.items():
            if is_ambient or medium is not first_medium:
                lines.append(f"{variable} = {self._format_material(medium)}")
            elif has_solvent:
                lines.append(f"{variable} = substrate.material")
        lines.append("experiments = []")
        for index, (measurement, path) in enumerate(zip(template.measurements, paths, strict=True)):
            suffix = f" {index + 1}" if len(paths) > 1 else ""
            lines += ["", *self._format_probe(measurement, path, suffix)]
            stack = "substrate, *layers, ambient"
            if has_solvent:
                solvent = media[measurement.medium]
                lines.append(f"film = [solvate(layer, solvent_fractions[layer.name], {solvent}) for layer in layers]")
                stack = (
                    f"substrate, *film, {solvent}"
                    if is_ambient
                    else f"{solvent}(0, substrate.interface), *film, ambient"
                )
            experiment = "LogExperiment" if measurement.is_logarithmic else "Experiment"
            lines.append(f"experiments.append({experiment}(sample=Stack([{stack}]), probe=probe, name=probe.name))")
        lines += ["", _CONSTRAINTS]
        if absorbers := [name for layer, name in variables.items() if isinstance(layer.quantities["irho"], Range)]:
            lines.append(_ABSORPTION_CONSTRAINTS.format(", ".join(absorbers)))
        return "\n".join([*lines, "problem = FitProblem(experiments, constraints=constraints)", ""])

    def _format_probe(self, measurement: Measurement, path: str, suffix: str) -> list[str]:
        options = "".join(f", {name}={value!r}" for name, value in measurement.options.items())
        lines = [f"probe = load({path!r}{options})"]
        if terms := [
            f"    {name!r}: {self._format_value(name + suffix, bounds)},"
            for name, bounds in measurement.terms.items()
            if self._template.overrides.get(name + suffix, bounds) is not None
        ]:
            lines += ["terms = {", *terms, "}", "probe = with_instrument(probe, terms)"]
            self.has_terms = True
        probe = measurement.probe
        for index, beam in enumerate(measurement.beams):
            owners, part = ["probe"], ""
            if probe.polarized:
                owners = [f"probe.{('mm', 'mp', 'pm', 'pp')[spin or 0]}" for spin, _ in get_component_probes(probe)]
            elif hasattr(probe, "probes"):
                owners, part = [f"probe.probes[{index}]"], f" part {index + 1}"
            for name, bounds in beam.items():
                targets = " = ".join(f"{owner}.{name}" for owner in owners)
                lines.append(f"{targets} = {self._format_value(name + suffix + part, bounds)}")
        return lines

    def _format_layer(self, layer: Layer) -> str:
        lines = [f"thickness={self._format_quantity(layer, 'thickness')}"]
        lines.append(f"interface={self._format_quantity(layer, 'roughness')}")
        if "rhoM" in layer.quantities:
            lines.append(f"magnetism=Magnetism({self._format_keywords(layer, 'rhoM', 'thetaM')})")
        return f"{self._format_material(layer)}(\n" + "".join(f"    {line},\n" for line in lines) + ")"

    def _format_material(self, layer: Layer) -> str:
        return f"SLD({layer.name!r}, {self._format_keywords(layer, 'rho', *['irho'] * bool(layer.quantities['irho']))})"

    def _format_keywords(self, layer: Layer, *quantities: str) -> str:
        return ", ".join(f"{key}={self._format_quantity(layer, key)}" for key in quantities if key in layer.quantities)

    def _format_quantity(self, layer: Layer, quantity: str) -> str:
        return self._format_value(f"{layer.name} {quantity}", layer.quantities[quantity])

    def _format_value(self, name: str, default: Range | float) -> str:
        if not isinstance(bounds := self._template.overrides.get(name, default), Range):
            return f"{bounds:.5g}"
        self.ranges[name] = bounds
        value = _round(self._values.get(name, bounds.start), 6, _ROUNDING.get(name.split()[-1], ROUND_HALF_EVEN))
        value = min(max(value, bounds.low), bounds.high) if math.isfinite(value) else bounds.low
        return f"free({name!r}, {value:.6g}, {bounds.low:g}, {bounds.high:g})"
