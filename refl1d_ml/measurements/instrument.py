"""Probes whose resolution width and footprint can be fitted.

Saved sessions and exports name the classes here, so their names and fields must stay.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from bumps.parameter import Parameter
from refl1d.probe import NeutronProbe, XrayProbe

from refl1d_ml.arrays import FloatArray
from refl1d_ml.errors import InputError
from refl1d_ml.measurements.oversampling import list_components, oversample_probe
from refl1d_ml.measurements.q_offset import (
    ShiftedNeutronProbe,
    ShiftedProbe,
    ShiftedQProbe,
    ShiftedXrayProbe,
    attach_offset,
)

MAX_Q_OFFSET = 2e-3  # 1/Å
RESOLUTION_SCALE_RANGE = (0.25, 3.0)
MAX_FOOTPRINT_Q = 0.12  # 1/Å: a beam of 0.15 mm on a sample of 10 mm, for Cu Kα
_NOMINAL_VALUES = {"q_offset": 0.0, "resolution_scale": 1.0, "footprint_q": 0.0}
_BEAM_TERMS = ("intensity", "background")
_NO_BROADENING = Parameter(0.0)


def with_instrument(probe: Any, terms: Collection[str] | Mapping[str, Parameter | float] | None = None) -> Any:
    """A copy of any refl1d probe whose instrument `terms` are free; by default, all that it does not fit already.

    intensity, background: refl1d's own, for each curve.
    q_offset: in Å⁻¹, as from `with_q_offset`.
    resolution_scale: a factor on dQ.
    footprint_q: the Q in Å⁻¹ below which the beam overfills the sample. R is multiplied by (1 + (footprint_q / Q)⁴)^−¼.

    The curves of a probe share the last three. A mapping gives each term's value, or its `Parameter`.
    """
    probe = attach_offset(probe, getattr(probe, "q_offset", Parameter(0.0, name="q_offset")))
    components = list_components(probe)
    if terms is None:
        terms = [name for name in (*_BEAM_TERMS, *_NOMINAL_VALUES) if all(_can_fit(item, name) for item in components)]
    if isinstance(terms, str) or not set(terms) <= {*_BEAM_TERMS, *_NOMINAL_VALUES}:
        raise InputError(f"terms={terms!r} is invalid. Expected a list with any of {(*_BEAM_TERMS, *_NOMINAL_VALUES)}.")
    for component in components:
        component.__class__ = _INSTRUMENT_CLASSES.get(type(component), type(component))
    for name in (*_BEAM_TERMS, *_NOMINAL_VALUES):
        for group in [[item] for item in components] if name in _BEAM_TERMS else [components]:
            if name in terms:
                parameter = (
                    Parameter.default(terms[name], name=name)
                    if isinstance(terms, Mapping)
                    else _make_free_parameter(name, group)
                )
            elif hasattr(group[0], name):
                continue
            else:
                parameter = Parameter(_NOMINAL_VALUES[name], name=name)
            for component in group:
                setattr(component, name, parameter)
    if "resolution_scale" in terms:
        oversample_probe(probe)
    return probe


def _can_fit(component: Any, name: str) -> bool:
    equivalent = {"q_offset": "theta_offset", "resolution_scale": "sample_broadening"}.get(name, name)
    parameters = [getattr(component, key) for key in (name, equivalent) if hasattr(component, key)]
    is_fitted = any(not item.fixed for parameter in parameters for item in parameter.parameters())
    return not is_fitted and (name != "resolution_scale" or bool(np.any(component.dQ)))


def _make_free_parameter(name: str, components: list[Any]) -> Parameter:
    probe = components[0]
    if name == "intensity":
        value = probe.intensity.value
        low, high = 0.5 * value, 1.5 * value
    elif name == "background":
        if probe.R is None:
            raise InputError("The range of the background follows from the data, and the probe has none.")
        value, tail = probe.background.value, float(np.quantile(np.hypot(probe.R, probe.dR), 0.05))
        low, high = min(value, 0), value + 2 * tail
    elif name == "footprint_q":
        value, low, high = np.abs(probe.Q).min() / 3, 0.0, MAX_FOOTPRINT_Q
    else:
        value = _NOMINAL_VALUES[name]
        low, high = (-MAX_Q_OFFSET, MAX_Q_OFFSET) if name == "q_offset" else RESOLUTION_SCALE_RANGE
    return Parameter(min(value, high), name=f"{name} {probe.name}" if probe.name else name).range(low, high)


class _InstrumentComponent:
    """Mixin for a probe with one curve. `dQ` stays the file's own."""

    resolution_scale: Parameter
    footprint_q: Parameter

    @classmethod
    def from_dict(cls, *_: Any, **fields: Any) -> Any:
        resolution_scale, footprint_q = fields.pop("resolution_scale"), fields.pop("footprint_q")
        probe = super().from_dict(**fields)  # type: ignore[misc]
        probe.__class__ = _INSTRUMENT_CLASSES[type(probe)]
        probe.resolution_scale, probe.footprint_q = resolution_scale, footprint_q
        return probe

    def parameters(self) -> dict[str, Parameter]:
        own = {"resolution_scale": self.resolution_scale, "footprint_q": self.footprint_q}
        return {**super().parameters(), **own}  # type: ignore[misc]

    def apply_beam(self: Any, *arguments: Any, **options: Any) -> tuple[FloatArray, FloatArray]:
        scaled = copy.copy(self)
        scaled.dQ, scaled.sample_broadening = self.resolution_scale.value * self.dQ, _NO_BROADENING
        q, r = super(_InstrumentComponent, scaled).apply_beam(*arguments, **options)  # type: ignore[misc]
        ratios, background = (
            self.footprint_q.value / np.maximum(abs(q - self.q_offset.value), 1e-6),
            self.background.value,
        )
        return q, (r - background) * (1 + ratios**4) ** -0.25 + background


@dataclass(init=False)
class InstrumentQProbe(_InstrumentComponent, ShiftedQProbe):
    resolution_scale: Parameter
    footprint_q: Parameter


@dataclass(init=False)
class InstrumentProbe(_InstrumentComponent, ShiftedProbe):
    resolution_scale: Parameter
    footprint_q: Parameter


class InstrumentNeutronProbe(InstrumentProbe, NeutronProbe):
    pass


class InstrumentXrayProbe(InstrumentProbe, XrayProbe):
    pass


_INSTRUMENT_CLASSES: dict[type, type] = {
    ShiftedQProbe: InstrumentQProbe,
    ShiftedProbe: InstrumentProbe,
    ShiftedNeutronProbe: InstrumentNeutronProbe,
    ShiftedXrayProbe: InstrumentXrayProbe,
}
