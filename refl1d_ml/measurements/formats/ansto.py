"""ANSTO's reduced XML files, as SLIM and refnx write them for Platypus."""

from xml.etree.ElementTree import Element

import numpy as np

from refl1d_ml.measurements.dataset import Dataset
from refl1d_ml.measurements.formats.source import Source, parse_xml
from refl1d_ml.measurements.units import FWHM_PER_SIGMA, parse_q_unit

_WIDTHS = {"FWHM": FWHM_PER_SIGMA, "_FWHM": FWHM_PER_SIGMA, "SD": 1.0}


def is_ansto_xml(source: Source) -> bool:
    return "<REFroot" in source.text[:4000]


def read_ansto_xml(source: Source) -> list[Dataset]:
    return [_read_entry(entry) for entry in parse_xml(source.text).iter("REFdata")]


def _read_entry(entry: Element) -> Dataset:
    attributes = {element.tag: element.attrib for element in entry}
    # SLIM separates the values by spaces, and refnx by a comma and a space.
    cells = {tag: entry.findtext(tag, "").replace(", ", " ").split() for tag in ("Qz", "R", "dR", "dQz")}
    arrays = {tag: np.array(values, float) for tag, values in cells.items() if values}
    if len(lengths := {len(values) for values in arrays.values()}) > 1:
        raise ValueError(f"its arrays have the different lengths {sorted(lengths)}")
    unit = parse_q_unit(attributes["Qz"].get("units", ""))
    width = _WIDTHS.get(attributes.get("dQz", {}).get("type", ""))
    dataset = Dataset(arrays["Qz"], arrays["R"], arrays.get("dR"), arrays.get("dQz"), unit, width, radiation="neutron")
    dataset = dataset.scale_arrays(["Q", "dQ"], unit or 1).scale_arrays(["dQ"], 1 / (width or 1))
    return dataset.with_spin_label(entry.get("spin"))
