"""The validated options of `load`."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from refl1d_ml.errors import InputError
from refl1d_ml.measurements.dataset import ScanAxis, parse_radiation, parse_spin_state
from refl1d_ml.measurements.units import parse_q_unit

ANGLE_AXES = {"theta": ScanAxis.THETA, "2theta": ScanAxis.TWO_THETA}
FIELD_OPTIONS = frozenset({"H", "Aguide"})
ANGLE_OPTIONS = frozenset({"theta_offset", "sample_broadening"})
_BEAM_OPTIONS = frozenset({"name", "intensity", "background", "back_absorption"})

type DatasetKey = int | str


@dataclass(frozen=True)
class LoadOptions:
    """See `load` for each field. None means that the caller did not give the option."""

    FWHM: bool | None = None
    relative_dR: float | None = None
    relative_dQ: float | None = None
    absolute_dQ: float | None = None
    systematic_errors: bool | None = None
    Q_unit: str | None = None
    Q_range: tuple[float | None, float | None] | None = None
    columns: str | None = None
    axis: str | None = None
    data_set: tuple[DatasetKey, ...] | None = None
    spin: str | None = None
    wavelength: float | None = None
    radiation: str | None = None
    beam_width: float | None = None
    sample_length: float | None = None
    divergence: float | None = None
    back_reflectivity: bool | None = None
    resolution: str | None = None
    probe_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if unknown := set(self.probe_options) - _BEAM_OPTIONS - ANGLE_OPTIONS - FIELD_OPTIONS:
            raise InputError(f"load has no option {min(unknown)}. See help(refl1d_ml.load), or use refl1d's load4.")
        for name, (is_valid, expected) in _CONSTRAINTS.items():
            if (value := getattr(self, name)) is not None and not is_valid(value):
                raise InputError(f"{name}={value!r} is invalid. Expected {expected}.")
        if (self.beam_width is None) != (self.sample_length is None):
            raise InputError("The footprint correction requires both beam_width= and sample_length=.")
        widths = [name for name in ("divergence", "relative_dQ", "absolute_dQ") if getattr(self, name) is not None]
        if len(widths) > 1:
            raise InputError(f"{widths[0]}= and {widths[1]}= both set dQ. Give one of them.")

    @property
    def replaces_dQ(self) -> bool:
        return self.relative_dQ is not None or self.absolute_dQ is not None


def _is_between(value: Any, lower: float, upper: float = math.inf, *, includes_lower: bool = False) -> bool:
    return isinstance(value, Real) and (lower < float(value) < upper or (includes_lower and value == lower))


def _is_range(value: Any) -> bool:
    try:
        lower, upper = value
        return bool((-math.inf if lower is None else lower) < (math.inf if upper is None else upper))
    except TypeError, ValueError:
        return False


_CONSTRAINTS: dict[str, tuple[Any, str]] = {
    "FWHM": (lambda value: value in (True, False), "True or False"),
    "relative_dR": (lambda value: value == 1 or _is_between(value, 0, 1), "a fraction above 0, such as 0.1 for 10%"),
    "relative_dQ": (lambda value: _is_between(value, 0, 1, includes_lower=True), "a fraction, such as 0.05 for 5%"),
    "absolute_dQ": (lambda value: _is_between(value, 0, 0.1), "a positive width in 1/Å, such as 0.001"),
    "systematic_errors": (lambda value: value in (True, False), "True or False"),
    "Q_unit": (lambda value: parse_q_unit(str(value)), '"1/A" or "1/nm"'),
    "Q_range": (_is_range, "(lower, upper) in 1/Å, with None for an open end"),
    "columns": (lambda value: isinstance(value, str), 'a string such as "Q dQ - R dR"'),
    "axis": (lambda value: value in ("Q", *ANGLE_AXES), '"Q", "theta" or "2theta"'),
    "spin": (
        lambda value: value == "unpolarized" or parse_spin_state(value),
        '"++", "+-", "-+", "--" or "unpolarized"',
    ),
    "wavelength": (lambda value: _is_between(value, 0), "a positive number in Å"),
    "radiation": (parse_radiation, '"neutron" or "xray"'),
    "beam_width": (lambda value: _is_between(value, 0), "a positive number in mm"),
    "sample_length": (lambda value: _is_between(value, 0), "a positive number in mm"),
    "divergence": (lambda value: _is_between(value, 0, includes_lower=True), "a non-negative number in degrees"),
    "resolution": (lambda value: value in ("normal", "uniform"), '"normal" or "uniform"'),
}
