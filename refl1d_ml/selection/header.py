"""The radiation and the sample stack that an ORSO file states, in ORSO's model language."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orsopy import fileio
from orsopy.fileio.model_building_blocks import CACHED_MATERIALS, DENSITY_RESOLVERS
from orsopy.utils.density_resolver import MaterialResolver
from periodictable.constants import avogadro_number
from periodictable.xsf import xray_energy

from refl1d_ml.measurements.dataset import parse_radiation
from refl1d_ml.measurements.formats.orso import is_orso
from refl1d_ml.measurements.formats.source import open_source
from refl1d_ml.selection.materials import Material, Radiation, parse_formula

MAX_SLABS = 200
_MAX_REPETITIONS = 10_000  # the product of all repeat counts, checked before orsopy expands them
_NONMETALS = {1, 5, 6, 7, 8, 9, 15, 16, 17, 34, 35, 53}  # atomic numbers; their compounds are up to twice as dense

type Slab = tuple[Material, float]  # with its thickness in Å


def read_data_source(path: Path) -> Any:
    """The `data_source` of the first data set, or None for another format or a header that orsopy cannot read."""
    if not is_orso(source := open_source(path)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            load = fileio.load_nexus if source.content.startswith(b"\x89HDF") else fileio.load_orso
            return load(str(path))[0].info.data_source
    except Exception:  # orsopy does not validate, so a damaged header can raise anything.
        return None


def get_stated_radiation(data_source: Any) -> str | None:
    return parse_radiation(getattr(getattr(data_source, "experiment", None), "probe", None))


def resolve_stack(data_source: Any, radiation: Radiation) -> list[Slab]:
    """From the incident medium to the backing; empty if there is none. A repeated layer is one object.

    Raises ValueError if the stack is invalid.
    """
    if (model := getattr(getattr(data_source, "sample", None), "model", None)) is None:
        return []
    energy = float(xray_energy(radiation.wavelength)) if radiation.kind == "xray" else None  # keV
    try:
        counts = re.findall(r"\d+(?=\s*\()|(?<='repetitions': )\d+", str(model.to_dict()))
        if math.prod(map(int, counts)) > _MAX_REPETITIONS:
            raise ValueError(f"its repeat counts multiply to more than {_MAX_REPETITIONS}")
        with _use_local_densities(), warnings.catch_warnings(action="ignore"):
            layers = model.resolve_to_layers()
            if not 2 <= len(layers) <= MAX_SLABS:
                raise ValueError(f"it has {len(layers)} entries; expected 2 to {MAX_SLABS}")
            slabs = {id(layer): _convert_layer(layer, energy) for layer in layers}
    except ImportError:  # orsopy imports pint here
        raise
    except Exception as error:
        raise ValueError(str(error)) from None
    return [slabs[id(layer)] for layer in layers]


def _convert_layer(layer: Any, energy: float | None) -> Slab:
    material = layer.material
    name = str(layer.original_name or material.original_name or getattr(material, "formula", None) or "layer")
    thickness = float(layer.thickness.as_unit("angstrom"))
    if not 0 <= thickness < math.inf:
        raise ValueError(f"the thickness of {name!r} is {thickness}")
    if getattr(getattr(material, "number_density", None), "magnitude", None) == 0:  # orsopy does not know the name
        return Material(name, math.nan), thickness
    sld = 1e6 * complex(material.get_sld(xray_energy=energy))
    return Material(name, sld.real, abs(sld.imag)), thickness


class _LocalResolver(MaterialResolver):
    """Number densities in 1/nm³."""

    def resolve_formula(self, formula: Any) -> float:
        parsed = parse_formula(str(formula))
        if parsed is None or not parsed.density:
            raise ValueError(f"{formula} has no known density")
        return float(parsed.density / parsed.mass * avogadro_number * 1e-21)

    def resolve_elemental(self, formula: Any) -> float:
        """Adds the atoms' volumes, which suits alloys. The ranges of a stated layer allow for the error."""
        parsed = parse_formula(str(formula))
        if parsed is None or any(not atom.density or atom.number in _NONMETALS for atom in parsed.atoms):
            raise ValueError(f"{formula} is not an alloy of elements of known density")
        volume = sum(count * atom.mass / atom.density for atom, count in parsed.atoms.items())
        return float(avogadro_number * 1e-21 / volume)


@contextmanager
def _use_local_densities() -> Iterator[None]:
    """By default orsopy sends each formula to ORSO's web service, so a fit would depend on the network."""
    resolvers, cache = DENSITY_RESOLVERS[:], CACHED_MATERIALS.copy()
    DENSITY_RESOLVERS[:] = [_LocalResolver()]
    try:
        yield
    finally:
        DENSITY_RESOLVERS[:] = resolvers
        CACHED_MATERIALS.clear()
        CACHED_MATERIALS.update(cache)
