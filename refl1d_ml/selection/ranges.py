"""The range of each parameter, from the curves and from physics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refl1d_ml.errors import InputError
from refl1d_ml.forward.datasets import get_component_probes
from refl1d_ml.selection.curve_limits import CurveLimits
from refl1d_ml.selection.header import Slab
from refl1d_ml.selection.materials import UNKNOWN_WATER, Material, Radiation, parse_material
from refl1d_ml.selection.template import NATIVE_OXIDE, TAIL, Layer, Range, make_range

MIN_ROUGHNESS = 0.2  # Å; R has no derivative with respect to a roughness of 0
MAX_ROUGHNESS = 40.0  # Å, until it is widened; such an interface shows only at the critical edge, like the instrument
MIN_THICKNESS_BOUND = 400.0  # Å
MAX_SUBSTRATE_ROUGHNESS = 15.0  # Å; a wider range admits the mirror image of a rough film
NEUTRON_SLD_RANGE = (-3.0, 10.0)  # titanium to nickel and beryllium
XRAY_SLD_LIMITS = (25.0, 160.0)  # of the upper bound: above silicon, and above osmium
MAX_SLDS = {"neutron": 16.0, "xray": 200.0}  # to which a range may widen; nickel-58 has 13
WATER_SLD_RANGE = (-0.6, 6.4)
MAX_MAGNETIC_SLD = 6.0  # iron has 5
# Å. The blocks of liquid cells are cleaned by oxidation, and have more than a wafer.
WAFER_OXIDE_THICKNESS, BLOCK_OXIDE_THICKNESS = Range(6, 15, 10, scale=0), Range(6, 22, 12, scale=0)
TAIL_THICKNESS = Range(100, 3000, 500, scale=0)  # Å
# Below these values in Å, a prior is uniform. Above them, each order of magnitude is equally probable.
THICKNESS_SCALE, ROUGHNESS_SCALE = 10.0, 3.0
_SOLID_SLD_TOLERANCE = 0.15
_MIN_OXIDE_DENSITY = 0.85  # of fused silica
_MAX_OXIDE_POROSITY = 0.35
_MAX_ABSORPTION_RATIO = 0.12  # irho / rho of metals for Cu Kα
_LIQUID_SLD_TOLERANCE = 0.6  # neutrons: 9% of hydrogen exchange
_KNOWN_SLD_TOLERANCE = 0.2
_SPIN_FLIP = (1, 2)


def read_curves(probe: Any) -> list[CurveLimits]:
    components = get_component_probes(probe)
    components = [entry for entry in components if entry[0] not in _SPIN_FLIP] or components
    return [CurveLimits.from_probe(component) for _, component in components]


def get_absorption(material: Material) -> float:
    return material.irho if material.irho > 1e-3 else 0.0


def build_solvents(materials: Sequence[Material], radiation: Radiation, is_liquid: bool) -> list[Layer]:
    """One object for each contrast. For neutrons, a liquid's SLD depends on its hydrogen content, so it is free."""
    layers: dict[object, Layer] = {}
    keys = [index if material.name == UNKNOWN_WATER else material for index, material in enumerate(materials)]
    for key, material in zip(keys, materials, strict=True):
        rho: Range | float = material.rho
        if is_liquid and radiation.kind == "neutron":
            tolerance = math.inf if material.name == UNKNOWN_WATER else _LIQUID_SLD_TOLERANCE
            low, high = material.rho - tolerance, material.rho + tolerance
            if material.is_water and WATER_SLD_RANGE[0] < material.rho < WATER_SLD_RANGE[1]:
                low, high = max(low, WATER_SLD_RANGE[0]), min(high, WATER_SLD_RANGE[1])
            rho = make_range(low, high, material.rho)
        is_unique = len({other for other, item in zip(keys, materials, strict=True) if item.name == material.name}) == 1
        name = material.name if is_unique else f"{material.name} {len(layers) + 1}"
        layers.setdefault(key, Layer(name, {"rho": rho, "irho": get_absorption(material)}))
    return [layers[key] for key in keys]


def build_solid(material: Material) -> Layer:
    """A real solid may differ from its table: by its density, its composition or the wavelength."""
    rho: Range | float = material.rho
    if not material.is_gas:
        tolerance = max(_SOLID_SLD_TOLERANCE * abs(material.rho), 0.2)
        rho = make_range(material.rho - tolerance, material.rho + tolerance, material.rho, probability=0.1)
    return Layer(material.name, {"rho": rho, "irho": get_absorption(material)})


def derive_free_layer(
    curves: Sequence[CurveLimits], radiation: Radiation, media: Sequence[Material], probes: Sequence[Any]
) -> dict[str, Range | float]:
    max_q = max(curve.q[-1] for curve in curves)
    max_thickness = max(1.25 * curve.find_thickest_fringes() for curve in curves) + 30 / max_q
    # The fringes of a faint or rough film may not be significant by themselves.
    max_thickness = max(max_thickness, min(MIN_THICKNESS_BOUND, max(curve.resolvable_thickness for curve in curves)))
    max_roughness = max(MAX_ROUGHNESS, 3 / max_q)
    quantities: dict[str, Range | float] = {
        "thickness": make_range(1 / max_q, max_thickness, max_thickness / 3, THICKNESS_SCALE),
        "roughness": make_range(MIN_ROUGHNESS, max_roughness, 0.5 / max_q, ROUGHNESS_SCALE),
    }
    slds = [material.rho for material in media]
    if radiation.kind == "xray":
        high = float(np.clip(1.5 * max(*slds, *(curve.max_sld_step for curve in curves)), *XRAY_SLD_LIMITS))
        quantities["rho"] = make_range(0, high, high / 2)
        quantities["irho"] = make_range(0, _MAX_ABSORPTION_RATIO * high, 0.01 * high, scale=0.005 * high)
    else:
        edge_sld = 1e6 * max(curve.critical_q for curve in curves) ** 2 / (16 * np.pi)
        quantities |= {
            "rho": make_range(min(NEUTRON_SLD_RANGE[0], *slds), max(NEUTRON_SLD_RANGE[1], 1.2 * edge_sld, *slds), 3),
            "irho": 0,
        }
    if len({probe.polarized for probe in probes}) > 1:
        raise InputError("The files mix polarized and unpolarized data. Give spin= for all, or fit them separately.")
    spins = {spin for probe in probes for spin, _ in get_component_probes(probe)}
    if spins & set(_SPIN_FLIP):
        quantities |= {"rhoM": Range(-MAX_MAGNETIC_SLD, MAX_MAGNETIC_SLD, 0.5), "thetaM": Range(180, 360, 280)}
    elif len(spins) > 1:  # With one spin state, the magnetic SLD cannot be told from the nuclear.
        quantities["rhoM"] = Range(-MAX_MAGNETIC_SLD, MAX_MAGNETIC_SLD, 0)
    return quantities


def build_native_oxide(
    radiation: Radiation, free_layer: Mapping[str, Range | float], solvent: Material | None
) -> Layer:
    silica = parse_material("SiO2", radiation, "substrate")
    slds = [_MIN_OXIDE_DENSITY * silica.rho, silica.rho]
    if solvent and "solvent" not in free_layer:  # With one contrast, its pores are part of its SLD.
        slds.append(silica.rho + _MAX_OXIDE_POROSITY * (solvent.rho - silica.rho))
    quantities: dict[str, Range | float] = {
        "thickness": (thickness := BLOCK_OXIDE_THICKNESS if solvent else WAFER_OXIDE_THICKNESS),
        "roughness": Range(MIN_ROUGHNESS, thickness.high / 2, 3, ROUGHNESS_SCALE),
        "rho": Range(round(min(slds), 1), round(max(slds), 1), 0.95 * silica.rho),
        "irho": get_absorption(silica),
    }
    return Layer(
        NATIVE_OXIDE,
        quantities | ({"solvent": Range(0, _MAX_OXIDE_POROSITY, 0.05)} if "solvent" in free_layer else {}),
    )


def build_period(free_layer: Mapping[str, Range | float], period: float) -> list[Layer]:
    """`period` is in Å."""
    thickness, roughness = (
        make_range(0.1 * period, 0.9 * period, period / 2),
        make_range(MIN_ROUGHNESS, period / 4, period / 10),
    )
    return [
        Layer(f"period layer {index}", {**free_layer, "thickness": thickness, "roughness": roughness})
        for index in (1, 2)
    ]


def build_tail(free_layer: Mapping[str, Range | float]) -> Layer:
    """The swollen part of a polymer brush: thick, and with a roughness of the same order."""
    roughness = Range(TAIL_THICKNESS.low / 4, TAIL_THICKNESS.high / 2, TAIL_THICKNESS.start / 3, scale=0)
    quantities = {name: bounds for name, bounds in free_layer.items() if name not in ("rhoM", "thetaM")}
    return Layer(TAIL, quantities | {"thickness": TAIL_THICKNESS, "roughness": roughness})


def build_known_layers(slabs: Sequence[Slab], free_layer: Mapping[str, Range | float]) -> list[Layer]:
    """Each has ranges around its nominal values, and the ranges of `free_layer` for the rest."""
    layers: dict[int, Layer] = {}
    for slab in slabs:
        material, thickness = slab
        quantities = dict(free_layer)
        if thickness:
            quantities["thickness"] = make_range(max(0.5 * thickness, 1), 1.5 * thickness + 5, max(thickness, 1))
        if math.isfinite(material.rho):
            tolerance = max(_KNOWN_SLD_TOLERANCE * abs(material.rho), 0.5)
            quantities["rho"] = make_range(material.rho - tolerance, material.rho + tolerance, material.rho)
            quantities["irho"] = get_absorption(material)
        layers.setdefault(id(slab), Layer(f"{material.name} ({len(layers) + 1})", quantities))
    return [layers[id(slab)] for slab in slabs]


def derive_substrate_roughness(curves: Sequence[CurveLimits]) -> Range:
    max_q = max(curve.q[-1] for curve in curves)
    return make_range(MIN_ROUGHNESS, max(MAX_SUBSTRATE_ROUGHNESS, 1.5 / max_q), 0.5 / max_q, ROUGHNESS_SCALE)
