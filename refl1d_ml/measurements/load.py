"""A data file as a refl1d probe."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refl1d_ml.errors import InputError
from refl1d_ml.measurements.cleaning import clean_dataset
from refl1d_ml.measurements.dataset import Dataset, Scan
from refl1d_ml.measurements.formats.readers import read_source
from refl1d_ml.measurements.formats.source import open_source
from refl1d_ml.measurements.options import DatasetKey, LoadOptions
from refl1d_ml.measurements.probes import build_probe
from refl1d_ml.measurements.reduction import reduce_scans
from refl1d_ml.measurements.selection import combine_datasets, select_datasets, select_scans

logger = logging.getLogger(__name__)


def load(
    file: str | Path,
    *,
    FWHM: bool | None = None,
    relative_dR: float | None = None,
    relative_dQ: float | None = None,
    absolute_dQ: float | None = None,
    systematic_errors: bool | None = None,
    Q_unit: str | None = None,
    Q_range: tuple[float | None, float | None] | None = None,
    columns: str | None = None,
    axis: str | None = None,
    data_set: DatasetKey | Sequence[DatasetKey] | None = None,
    spin: str | None = None,
    wavelength: float | None = None,
    radiation: str | None = None,
    beam_width: float | None = None,
    sample_length: float | None = None,
    divergence: float | None = None,
    back_reflectivity: bool | None = None,
    resolution: str | None = None,
    **probe_options: Any,
) -> Any:
    """Read a reduced curve or a laboratory X-ray scan into a refl1d probe, sorted by Q.

    Spin states give a polarized probe, and several unpolarized data sets a `ProbeSet`. An option overrides what the
    file states. Assumptions, contradictions and dropped rows are logged as warnings, and each single-curve probe
    lists in `assumptions` those that the user should check.

    Args:
        FWHM: Whether dQ, `relative_dQ` and `absolute_dQ` are full widths at half maximum (True) or 1σ (False).
        relative_dR: Replaces dR by this fraction of R.
        relative_dQ: Replaces dQ by this fraction of Q.
        absolute_dQ: Replaces dQ by this constant in Å⁻¹.
        systematic_errors: Adds typical errors of footprint, attenuators and alignment to dR.
        Q_unit: "1/A" or "1/nm".
        Q_range: The interval of Q to keep, in Å⁻¹, with None for an open end.
        columns: The columns of a text file in order, such as "Q dQ - R dR" or "2theta counts attenuator".
        axis: What the first column is: "Q", or "theta" or "2theta" in degrees.
        data_set: The data sets or scans to use, by index from 0 or by name.
        spin: "++", "+-", "-+", "--" or "unpolarized".
        wavelength: In Å. With it the probe has angles, and supports materials by formula.
        radiation: "neutron" or "xray".
        beam_width: The beam's FWHM in mm, for the footprint correction of an angle scan.
        sample_length: The sample's length along the beam in mm, for the same correction.
        divergence: The angular resolution of an angle scan, as a FWHM of θ in degrees.
        back_reflectivity: Whether the beam enters through the substrate.
        resolution: The distribution of dQ: "normal" or "uniform".
        probe_options: refl1d's name, intensity, background, back_absorption, theta_offset, sample_broadening, H
            and Aguide.
    """
    path = Path(file).expanduser()
    try:
        options = LoadOptions(
            FWHM=FWHM,
            relative_dR=relative_dR,
            relative_dQ=relative_dQ,
            absolute_dQ=absolute_dQ,
            systematic_errors=systematic_errors,
            Q_unit=Q_unit,
            Q_range=Q_range,
            columns=columns,
            axis=axis,
            data_set=None if data_set is None else tuple(np.atleast_1d(np.array(data_set, dtype=object))),
            spin=spin,
            wavelength=wavelength,
            radiation=radiation,
            beam_width=beam_width,
            sample_length=sample_length,
            divergence=divergence,
            back_reflectivity=back_reflectivity,
            resolution=resolution,
            probe_options=probe_options,
        )
        datasets = combine_datasets([clean_dataset(dataset, options) for dataset in _read(path, options)], options)
        probe = build_probe(datasets, str(file), options)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    for message in dict.fromkeys(text for dataset in datasets for text in (*dataset.warnings, *dataset.assumptions)):
        logger.warning("%s: %s", path.name, message)
    return probe


def _read(path: Path, options: LoadOptions) -> list[Dataset]:
    entries = read_source(open_source(path), options)
    if scans := [entry for entry in entries if isinstance(entry, Scan)]:
        return [reduce_scans(select_scans(scans, options), options).dataset]
    for name in "beam_width", "divergence":
        if getattr(options, name) is not None:
            raise InputError(f"{name}= applies to angle scans, and this file is already reduced to R(Q).")
    return select_datasets([entry for entry in entries if isinstance(entry, Dataset)], options)
