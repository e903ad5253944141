"""A fit as an ORSO file: the data, the fitted curve, and the sample in ORSO's model language."""

import io
from collections.abc import Mapping
from importlib.metadata import version

import numpy as np
from orsopy import fileio
from orsopy.fileio.model_language import Layer, Material, SampleModel

from refl1d_ml.fitting.snapshot import Snapshot
from refl1d_ml.plots.records import SlabStack

_PROBES = {"neutron": "neutron", "xray": "x-ray"}
_POLARIZATIONS = {None: "unpolarized", 0: "mm", 1: "mp", 2: "pm", 3: "pp"}


def format_fit_as_orso(snapshot: Snapshot, analysis: Mapping[str, object]) -> str:
    """One data set for each curve. `analysis` goes into every header under that key."""
    models = {stack.model_index: _build_sample_model(stack) for stack in snapshot.stacks}
    datasets = []
    for index, curve in enumerate(snapshot.curves):
        info = fileio.Orso.empty()
        info.data_set = index
        info.analysis = dict(analysis)
        info.data_source.experiment.probe = _PROBES.get(curve.radiation)
        info.data_source.sample = fileio.Sample(curve.name, model=models.get(curve.model_index))
        settings = info.data_source.measurement.instrument_settings
        settings.incident_angle = settings.wavelength = None  # refl1d's load4 fails on orsopy's empty values.
        settings.polarization = fileio.data_source.Polarization(_POLARIZATIONS[curve.cross_section])
        info.reduction.software = fileio.Software("refl1d-ml", version("refl1d-ml"))
        info.columns = [
            fileio.Column("Qz", "1/angstrom", "wavevector transfer, with any fitted offset"),
            fileio.Column("R", physical_quantity="reflectivity"),
            fileio.ErrorColumn("R", "uncertainty", "sigma"),
            fileio.ErrorColumn("Qz", "resolution", "sigma"),
            fileio.Column("R_fit", physical_quantity="fitted reflectivity"),
        ]
        datasets.append(fileio.OrsoDataset(info, np.column_stack([curve.q, curve.r, curve.dr, curve.dq, curve.theory])))
    text = io.StringIO()
    fileio.save_orso(datasets, text)
    return text.getvalue()


def _build_sample_model(stack: SlabStack) -> SampleModel:
    layers = {}
    for index, (thickness, roughness, rho, irho, rho_m, theta_m) in enumerate(stack.slabs.tolist()):
        # The model language has a moment for each formula unit, but no magnetic SLD.
        comment = f"magnetic SLD {rho_m * 1e-6:.6g} 1/angstrom^2 at {theta_m:.5g} deg" if rho_m else None
        material = Material(sld=fileio.ComplexValue(rho * 1e-6, irho * 1e-6, "1/angstrom^2"), comment=comment)
        layers[f"layer{index}"] = Layer(
            fileio.Value(thickness, "angstrom"), fileio.Value(roughness, "angstrom"), material
        )
    return SampleModel(" | ".join(layers), origin="refl1d-ml fit", layers=layers)
