"""Builds refl1d probes from cleaned data sets."""

from pathlib import Path
from typing import Any

import numpy as np
from bumps.parameter import Parameter
from refl1d.probe import NeutronProbe, PolarizedNeutronProbe, PolarizedQProbe, ProbeSet, QProbe, XrayProbe
from refl1d.probe.resolution import dTdL2dQ

from refl1d_ml.arrays import FloatArray
from refl1d_ml.errors import InputError
from refl1d_ml.measurements.dataset import CROSS_SECTIONS, Dataset
from refl1d_ml.measurements.options import ANGLE_OPTIONS, FIELD_OPTIONS, LoadOptions
from refl1d_ml.measurements.oversampling import oversample_probe
from refl1d_ml.measurements.single_state import SingleStateProbe
from refl1d_ml.measurements.units import FWHM_PER_SIGMA
from refl1d_ml.storage import escape_undecodable

_SPIN_SIGNS = str.maketrans("pm", "+-")


def build_probe(datasets: list[Dataset], filename: str, options: LoadOptions) -> Any:
    """`datasets` are all unpolarized, or each has a different cross-section as its `spin`."""
    name = options.probe_options.get("name") or escape_undecodable(Path(filename).stem)
    curve_options = {key: value for key, value in options.probe_options.items() if key not in FIELD_OPTIONS}
    components = []
    for index, dataset in enumerate(datasets):
        suffix = dataset.spin.translate(_SPIN_SIGNS) if dataset.spin else dataset.name or index
        component_name = f"{name} {suffix}" if len(datasets) > 1 else name
        components.append(_build_component(dataset, {**curve_options, "name": component_name, "filename": filename}))
    if datasets[0].spin is None:
        probe = components[0] if len(components) == 1 else ProbeSet(components, name=name)
    else:
        by_spin = {dataset.spin: component for dataset, component in zip(datasets, components, strict=True)}
        has_angles = all(dataset.angle is not None for dataset in datasets)
        probe_class = (
            SingleStateProbe if len(by_spin) == 1 else PolarizedNeutronProbe if has_angles else PolarizedQProbe
        )
        field_options = {key: value for key, value in options.probe_options.items() if key in FIELD_OPTIONS}
        probe = probe_class([by_spin.get(spin) for spin in CROSS_SECTIONS], name=name, **field_options)
    oversample_probe(probe)
    return probe


def _build_component(dataset: Dataset, options: dict[str, Any]) -> Any:
    options |= {"resolution": dataset.resolution, "back_reflectivity": dataset.back_reflectivity}
    # QProbe's own background has a hard limit of 0, which an oversubtracted curve has to pass.
    options["background"] = Parameter.default(options.get("background", 0), name=f"background {options['name']}")
    if dataset.angle is not None:
        dT, dL = _compute_spreads(dataset)
        probe_class = XrayProbe if dataset.radiation == "xray" else NeutronProbe
        data = (dataset.R, dataset.dR)
        probe = probe_class(T=dataset.angle, dT=dT, L=dataset.wavelength, dL=dL, data=data, dQo=dataset.dQ, **options)
    elif unsupported := ANGLE_OPTIONS & options.keys():
        raise InputError(
            f"{min(unsupported)}= requires angles. Give wavelength=, or fit a shift with refl1d_ml.with_q_offset."
        )
    else:
        probe = QProbe(dataset.Q, dataset.dQ, R=dataset.R, dR=dataset.dR, **options)
    probe.assumptions = dataset.assumptions
    if dataset.alternative_dQ_factor is not None:
        probe.alternative_dQ_factor = dataset.alternative_dQ_factor
    return probe


def _compute_spreads(dataset: Dataset) -> tuple[FloatArray, FloatArray]:
    """refl1d's dT and dL, as FWHM. A spread that the file omits accounts for the remainder of dQ."""
    angle, wavelength = dataset.angle, dataset.wavelength
    dT, dL = (
        np.zeros(len(dataset.Q)) if spread is None else spread * FWHM_PER_SIGMA
        for spread in (dataset.angle_spread, dataset.wavelength_spread)
    )
    remainder = np.sqrt(np.maximum(np.square(np.asarray(dataset.dQ)) - dTdL2dQ(angle, dT, wavelength, dL) ** 2, 0))
    if dataset.angle_spread is None and (dataset.is_monochromatic or dataset.wavelength_spread is not None):
        dT = remainder / dTdL2dQ(angle, 1, wavelength, 0)
    elif dataset.wavelength_spread is None:
        dL = remainder / dTdL2dQ(angle, 0, wavelength, 1)
    return dT, dL
