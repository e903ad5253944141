"""A fittable shift of a probe's Q axis: true Q = the file's Q + `q_offset`, in Å⁻¹.

Saved sessions and exports name the classes here, so their names and fields must stay.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

from bumps.parameter import Parameter
from refl1d.probe import NeutronProbe, PolarizedNeutronProbe, PolarizedQProbe, Probe, ProbeSet, QProbe, XrayProbe

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import set_calculation_grid, update_calculation_grid
from refl1d_ml.errors import InputError
from refl1d_ml.measurements.single_state import SingleStateProbe


def with_q_offset(probe: Any, limit: float = 1e-3) -> Any:
    """A copy of any refl1d probe with the parameter `q_offset`, free within ±`limit` Å⁻¹.

    `Q` and `calc_Q` include the offset, and `dQ` does not change. The components of a probe set, and the cross-sections
    of a polarized probe, share one offset. The copy shares the original's other parameters.
    """
    if hasattr(probe, "q_offset") and not all(item.fixed for item in probe.q_offset.parameters()):
        return probe
    if not 0 < limit < 1:
        raise InputError(f"limit must be between 0 and 1, in 1/Å; got {limit}.")
    name = getattr(probe, "name", None)
    return attach_offset(probe, Parameter(0.0, name=f"q_offset {name}" if name else "q_offset").range(-limit, limit))


def attach_offset(probe: Any, offset: Parameter) -> Any:
    """A copy of `probe`, and of its components, with this `q_offset`."""
    shifted_class = type(probe) if hasattr(probe, "q_offset") else _SHIFTED_CLASSES.get(type(probe))
    if shifted_class is None:
        raise InputError(f"probe must be one of refl1d's probe classes; got {type(probe).__name__}.")
    shifted = copy.copy(probe)
    shifted.__class__ = shifted_class
    if isinstance(probe, ProbeSet):
        shifted.probes = [attach_offset(component, offset) for component in probe.probes]
    elif isinstance(probe, PolarizedNeutronProbe):
        for spin, component in zip(("mm", "mp", "pm", "pp"), probe.xs, strict=True):
            setattr(shifted, spin, None if component is None else attach_offset(component, offset))
        update_calculation_grid(shifted)
    else:
        if type(probe) is QProbe:
            shifted.Qo = vars(shifted).pop("Q")
        shifted.q_offset = offset
    return shifted


class _ShiftedComponent:
    """Mixin for a probe with one curve. refl1d negates `calc_Q` for reflection from the back."""

    q_offset: Parameter
    back_reflectivity: bool

    @property
    def calc_Q(self) -> FloatArray:
        offset = self.q_offset.value
        return super().calc_Q + (-offset if self.back_reflectivity else offset)  # type: ignore[misc]

    def parameters(self) -> dict[str, Parameter]:
        return {**super().parameters(), "q_offset": self.q_offset}  # type: ignore[misc]

    def _QdQ_key(self) -> tuple[float, ...]:
        return (*super()._QdQ_key(), self.q_offset.value)  # type: ignore[misc]


@dataclass(init=False)
class ShiftedQProbe(_ShiftedComponent, QProbe):
    Qo: FloatArray  # The file's Q.
    q_offset: Parameter

    @classmethod
    def from_dict(cls, Q: FloatArray, Qo: FloatArray, q_offset: Parameter, **fields: Any) -> Any:
        return attach_offset(QProbe(Qo, **fields), q_offset)

    @property
    def Q(self) -> FloatArray:
        return self.Qo + self.q_offset.value

    @Q.setter
    def Q(self, measured_q: FloatArray) -> None:
        self.Qo = measured_q

    def _apply_oversamplings(self) -> None:
        set_calculation_grid(self, self.Qo)


@dataclass(init=False)
class ShiftedProbe(_ShiftedComponent, Probe):
    q_offset: Parameter

    @classmethod
    def from_dict(cls, q_offset: Parameter, **fields: Any) -> Any:
        return attach_offset(Probe.from_dict(**fields), q_offset)

    @property
    def Q(self) -> FloatArray:
        return super().Q + self.q_offset.value

    @Q.setter
    def Q(self, measured_q: FloatArray) -> None:
        Probe.Q.fset(self, measured_q)


class ShiftedNeutronProbe(ShiftedProbe, NeutronProbe):
    pass


class ShiftedXrayProbe(ShiftedProbe, XrayProbe):
    pass


class _ShiftedComposite:
    """Mixin for a probe set or polarized probe, whose components share one offset."""

    def _get_components(self: Any) -> list[_ShiftedComponent]:
        return [component for component in (self.xs if self.polarized else self.probes) if component is not None]

    @property
    def q_offset(self) -> Parameter:
        return self._get_components()[0].q_offset

    @q_offset.setter
    def q_offset(self, offset: Parameter) -> None:
        for component in self._get_components():
            component.q_offset = offset


class ShiftedProbeSet(_ShiftedComposite, ProbeSet):
    pass


class ShiftedPolarizedProbe(_ShiftedComposite, PolarizedNeutronProbe):
    """refl1d caches the union of the cross-sections' Q, which has to follow the offset."""

    @property
    def Q(self) -> FloatArray:
        self._calculate_union()
        return self._union_Q

    @Q.setter
    def Q(self, union_q: FloatArray) -> None:
        self._union_Q = union_q

    def _calculate_union(self) -> None:
        """Shift the oversampled regions too, as a single curve's `calc_Q` does."""
        regions: list[Any] = self.oversampled_regions  # type: ignore[has-type]
        offset = self.q_offset.value
        self.oversampled_regions = [
            replace(region, Q_start=region.Q_start + offset, Q_end=region.Q_end + offset) for region in regions
        ]
        try:
            super()._calculate_union()
        finally:
            self.oversampled_regions = regions


class ShiftedPolarizedQProbe(ShiftedPolarizedProbe, PolarizedQProbe):
    calc_Q = PolarizedNeutronProbe.calc_Q  # PolarizedQProbe's own never updates the union.


class ShiftedSingleStateProbe(ShiftedPolarizedProbe, SingleStateProbe):
    pass


_SHIFTED_CLASSES: dict[type, type] = {
    QProbe: ShiftedQProbe,
    Probe: ShiftedProbe,
    NeutronProbe: ShiftedNeutronProbe,
    XrayProbe: ShiftedXrayProbe,
    ProbeSet: ShiftedProbeSet,
    PolarizedNeutronProbe: ShiftedPolarizedProbe,
    PolarizedQProbe: ShiftedPolarizedQProbe,
    SingleStateProbe: ShiftedSingleStateProbe,
}
