"""From data files and materials to a model template: the radiation, the media and the side of the beam."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from refl1d_ml.errors import InputError
from refl1d_ml.forward.datasets import get_component_probes
from refl1d_ml.measurements.dataset import parse_radiation
from refl1d_ml.measurements.load import load
from refl1d_ml.selection import header, ranges
from refl1d_ml.selection.curve_limits import CurveLimits
from refl1d_ml.selection.header import Slab
from refl1d_ml.selection.instrument_terms import build_measurement
from refl1d_ml.selection.materials import DEFAULT_WAVELENGTHS, Material, Radiation, parse_material
from refl1d_ml.selection.template import Layer, Range, Template

MIN_POINT_COUNT = 20
_MAX_NEUTRON_CRITICAL_Q = 0.027  # 1/Å; nickel has 0.022, and X-rays on silicon 0.032
_SPIN_SUFFIXES = ("u", "d"), ("uu", "dd"), ("up", "down"), ("up", "dn"), ("p", "m"), ("pp", "mm")

type MaterialName = str | float


@dataclass(frozen=True, eq=False)
class SampleSpecification:
    template: Template
    radiation: Radiation
    stated_layers: Sequence[Layer]  # the stack in the file's header, as a rival of the template's unknown layers
    has_native_oxide: bool  # whether the substrate is expected to have one
    solvent: Material | None  # the ambient medium of the first file, unless it is a gas
    assumptions: tuple[str, ...]


def derive_specification(
    paths: Sequence[Path],
    substrates: Sequence[MaterialName],
    ambients: Sequence[MaterialName],
    radiation_name: str | None,
    known_layers: Sequence[tuple[MaterialName, float]],
    load_options: Sequence[Mapping[str, Any]],
) -> SampleSpecification:
    """`substrates` and `ambients` have no entry, one, or one for each path. `load_options` are for each path."""
    assumptions: list[str] = []
    if radiation_name is not None and not parse_radiation(radiation_name):
        raise InputError(f'radiation={radiation_name!r} is invalid. Expected "neutron" or "xray".')
    file_options = [_limit_q_range(*item, assumptions) for item in zip(paths, load_options, strict=True)]
    probes = [load(path, **options) for path, options in zip(paths, file_options, strict=True)]
    curves = [ranges.read_curves(probe) for probe in probes]
    for path, parts in zip(paths, curves, strict=True):
        if (count := len(np.unique(np.hstack([part.q for part in parts])))) < MIN_POINT_COUNT:
            raise InputError(f"{path} has {count} values of Q. Choosing a model needs at least {MIN_POINT_COUNT}.")
    all_curves = [part for parts in curves for part in parts]
    data_sources = [header.read_data_source(path) for path in paths]
    radiation = _find_radiation(radiation_name, probes, data_sources, all_curves, substrates, assumptions)
    if (
        radiation.kind == "neutron"
        and max(len(substrates), len(ambients)) <= 1
        and (spins := _pair_spins(paths, probes, file_options))
    ):
        assumptions.append(
            f"{paths[0].name} is assumed to be spin {spins[0]}, and {paths[1].name} spin {spins[1]}. "
            "Give spin= to state them."
        )
        file_options = [options | {"spin": spin} for options, spin in zip(file_options, spins, strict=True)]
        probes = [load(path, **options) for path, options in zip(paths, file_options, strict=True)]
    stacks, is_stated_reversed = zip(*(_read_stack(item, radiation, assumptions) for item in data_sources), strict=True)
    media = {
        "substrate": _find_media("substrate", substrates, [stack[:1] for stack in stacks], radiation, assumptions),
        "ambient": _find_media("ambient", ambients, [stack[-1:] for stack in stacks], radiation, assumptions),
    }
    is_cell = radiation.kind == "neutron" and not media["ambient"][0].is_gas
    if "back_reflectivity" not in load_options[0] and (is_cell or is_stated_reversed[0]):
        # The incident medium becomes the substrate, so that z and the known layers start at the solid.
        if not is_stated_reversed[0] and not _enters_through_substrate(media, curves[0][0], assumptions):
            media = {"substrate": media["ambient"], "ambient": media["substrate"]}
        file_options = [options | {"back_reflectivity": True} for options in file_options]
    substrate, ambient = media["substrate"][0], media["ambient"][0]
    if all(len(set(materials)) > 1 for materials in media.values()):
        raise InputError("Both substrate= and ambient= differ between the files. Fit each sample separately.")
    varying, fixed = ("ambient", "substrate")
    if len(set(media["substrate"])) > 1 or (substrate.is_water and not ambient.is_water):
        varying, fixed = fixed, varying
    solvents = ranges.build_solvents(media[varying], radiation, is_liquid=not ambient.is_gas or substrate.is_water)
    measurements = [
        build_measurement(path, options, solvent, abs(substrate.rho - ambient.rho), radiation)
        for path, options, solvent in zip(paths, file_options, solvents, strict=True)
    ]
    free_layer = ranges.derive_free_layer(all_curves, radiation, [*media["substrate"], *media["ambient"]], probes)
    if len(set(solvents)) > 1:
        free_layer["solvent"] = Range(0, 1, 0.1)
    slabs = [_parse_known_layer(entry, radiation) for entry in known_layers]
    roughness = ranges.derive_substrate_roughness(all_curves)
    fixed_medium = ranges.build_solid(media[fixed][0])
    known = ranges.build_known_layers(slabs, free_layer)
    template = Template(measurements, varying, fixed_medium, roughness, Layer("layer", free_layer), known)
    stated = [] if known_layers else ranges.build_known_layers(stacks[0][1:-1], free_layer)
    has_oxide = substrate.name in ("Si", "silicon") and not known
    return SampleSpecification(
        template, radiation, stated, has_oxide, None if ambient.is_gas else ambient, tuple(dict.fromkeys(assumptions))
    )


def _pair_spins(paths: Sequence[Path], probes: Sequence[Any], options: Sequence[Mapping[str, Any]]) -> list[str]:
    """The states of two files that state none, and whose names differ only in a usual spin suffix. Otherwise empty."""
    matches = [match for path in paths if (match := re.fullmatch(r"(.*[-_. ])([a-z+]+)", path.stem.lower()))]
    if len(matches) != len(paths) or any(probe.polarized for probe in probes) or "spin" in options[0]:
        return []
    prefixes, suffixes = zip(*(match.groups() for match in matches), strict=True)
    if len(set(prefixes)) == 1 and (suffixes in _SPIN_SUFFIXES or suffixes[::-1] in _SPIN_SUFFIXES):
        return ["up", "down"] if suffixes in _SPIN_SUFFIXES else ["down", "up"]
    return []


def _limit_q_range(path: Path, options: Mapping[str, Any], assumptions: list[str]) -> dict[str, Any]:
    """`options`, with a Q_range that omits a rise of R at the lowest Q."""
    if "Q_range" in options or not (min_q := max(c.first_valid_q for c in ranges.read_curves(load(path, **options)))):
        return dict(options)
    min_q = math.floor(1e5 * min_q) / 1e5
    assumptions.append(
        f"In {path.name}, R rises up to Q = {min_q:g} 1/Å, as when the beam overfills the sample. The points below "
        "that are omitted. Correct the footprint, or give Q_range= to choose the points."
    )
    return {**options, "Q_range": (min_q, None)}


def _find_radiation(
    name: str | None,
    probes: Sequence[Any],
    data_sources: Sequence[Any],
    curves: Sequence[CurveLimits],
    substrates: Sequence[MaterialName],
    assumptions: list[str],
) -> Radiation:
    components = [component for probe in probes for _, component in get_component_probes(probe)]
    stated = {header.get_stated_radiation(source) for source in data_sources}
    stated |= {getattr(component, "radiation", None) for component in components}
    stated = (stated | {"neutron" for probe in probes if probe.polarized}) - {None}
    kind = parse_radiation(name)
    if kind is None and len(stated) > 1:
        raise InputError("The files mix neutrons and X-rays, whose SLDs differ. Fit them separately.")
    if kind is None and not (kind := next(iter(stated), None)):
        has_large_sld = any(str(value).replace(".", "", 1).isdecimal() and float(value) > 12 for value in substrates)
        is_xray = has_large_sld or any(curve.critical_q > _MAX_NEUTRON_CRITICAL_Q for curve in curves)
        kind, label = ("xray", "X-rays") if is_xray else ("neutron", "neutrons")
        assumptions.append(f"The file does not state its radiation, and the curve suggests {label}. Give radiation=.")
    wavelengths = getattr(components[0], "L", None)
    return Radiation(kind, DEFAULT_WAVELENGTHS[kind] if wavelengths is None else float(np.median(wavelengths)))


def _read_stack(data_source: Any, radiation: Radiation, assumptions: list[str]) -> tuple[list[Slab], bool]:
    """From the substrate to the ambient medium, and whether the header has neutrons enter through a solid."""
    try:
        stack = header.resolve_stack(data_source, radiation)
    except ValueError as error:
        assumptions.append(f"The sample model in the file's header is invalid, and was not used: {error}.")
        return [], False
    if stack and radiation.kind == "neutron" and not (stack[0][0].is_gas or stack[0][0].is_water):
        return stack, True
    return stack[::-1], False


def _find_media(
    role: str, names: Sequence[MaterialName], stated: list[list[Slab]], radiation: Radiation, assumptions: list[str]
) -> list[Material]:
    """One for each file. `stated` has the medium in each file's header, if it has one."""
    if len(names) not in (0, 1, len(stated)):
        raise InputError(f"{role}= has {len(names)} materials for {len(stated)} file(s). Give one, or one for each.")
    if names:
        return [parse_material(name, radiation, role) for name in names] * (len(stated) // len(names))
    if all(slabs and math.isfinite(slabs[0][0].rho) for slabs in stated):
        return [replace(slabs[0][0], rho=0, irho=0) if slabs[0][0].is_gas else slabs[0][0] for slabs in stated]
    if role == "substrate":
        raise InputError(
            "The file does not state its substrate, or its density is unknown. "
            "Give substrate=, such as Si, SiO2@2.2 or an SLD."
        )
    if any(stated):
        assumptions.append("The ambient medium is assumed to be air. Give ambient= to state it.")
    return [Material("air", 0.0)] * len(stated)


def _enters_through_substrate(media: Mapping[str, list[Material]], curve: CurveLimits, assumptions: list[str]) -> bool:
    """Neutrons enter a cell through the solid. Only a beam from the medium of lower SLD has a critical edge."""
    substrate, ambient = media["substrate"][0], media["ambient"][0]
    if substrate.is_water or ambient.is_water:
        return ambient.is_water
    is_edge_hidden = np.sqrt(16e-6 * np.pi * abs(substrate.rho - ambient.rho)) < 1.1 * curve.q[0]
    is_substrate = bool(is_edge_hidden or (curve.critical_q > 0) == (substrate.rho < ambient.rho))
    name = (substrate if is_substrate else ambient).name
    assumptions.append(f"The beam is assumed to enter through {name}. Give back_reflectivity= to state the side.")
    return is_substrate


def _parse_known_layer(entry: Any, radiation: Radiation) -> Slab:
    try:
        name, thickness = entry
        is_valid = 0 < float(thickness) < 1e5
    except TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"known_layers= has {entry!r}. Expected a material and its positive thickness in Å.")
    return parse_material(name, radiation, "known_layers"), float(thickness)
