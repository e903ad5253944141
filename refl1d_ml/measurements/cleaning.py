"""Applies the options of `load` to a data set, drops invalid rows, and fills in what the file does not state."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from refl1d.probe.resolution import QL2T, QT2L, dTdL2dQ

from refl1d_ml.errors import InputError
from refl1d_ml.measurements.dataset import MIN_NEUTRON_WAVELENGTH, Dataset, parse_radiation
from refl1d_ml.measurements.options import LoadOptions
from refl1d_ml.measurements.systematic_errors import add_systematic_errors
from refl1d_ml.measurements.units import FWHM_PER_SIGMA, parse_q_unit

ASSUMED_RELATIVE_DR = 0.1
ASSUMED_RELATIVE_DQ = 0.01  # FWHM
_REFERENCE_Q = 0.15  # Å⁻¹. Even platinum reflects only about 1% of X-rays here.
_MAX_WEAK_R = 1e-4  # at _REFERENCE_Q. Even a monolayer on null water reflects more at 0.15 nm⁻¹.
_MAX_RELATIVE_DQ = 0.5  # 1σ. A constant dQ may exceed it at the smallest Q, so a tenth of the rows may.


def clean_dataset(dataset: Dataset, options: LoadOptions) -> Dataset:
    """A data set that is sorted by Q and has finite Q, R, dR > 0 and dQ. `Q_range` may leave it empty."""
    dataset = _drop_invalid_rows(dataset, options)
    dataset = _resolve_q_sign(dataset, options.back_reflectivity)
    # The other columns break ties in Q, so that the order of the rows has no effect.
    dataset = dataset.select_rows(np.lexsort(list(dataset.get_arrays().values())[::-1]))
    dataset = _resolve_q_unit(dataset, options.Q_unit)
    dataset = _resolve_geometry(dataset, options)
    dataset = _resolve_dq(dataset, options)
    if not options.replaces_dQ and options.divergence is None:
        _check_dq(dataset)
    dataset = _resolve_dr(dataset, options.relative_dR)
    if options.systematic_errors:
        dataset = replace(dataset, dR=add_systematic_errors(dataset.Q, dataset.R, np.asarray(dataset.dR)))
    if 2 * len(np.unique(dataset.Q)) <= len(dataset.Q):
        dataset = dataset.add_assumption(
            "The Q values repeat, and are read as one curve. Split the file if it has more."
        )
    lower, upper = (None, None) if options.Q_range is None else options.Q_range
    is_above = np.greater_equal(dataset.Q, -math.inf if lower is None else lower)
    return dataset.select_rows(is_above & np.less_equal(dataset.Q, math.inf if upper is None else upper))


def _drop_invalid_rows(dataset: Dataset, options: LoadOptions) -> Dataset:
    """An optional column that has no number counts as absent. One that an option replaces is not validated."""
    is_empty = (dataset.R == 0) & (True if dataset.dR is None else ~(dataset.dR > 0)) | (dataset.Q == 0)
    absent: dict[str, Any] = {
        field: None
        for field, values in dataset.get_arrays().items()
        if field not in ("Q", "R")
        and (not np.isfinite(values).any() or getattr(options, f"relative_{field}", None) is not None)
    }
    dataset = replace(dataset, **absent)
    arrays = dataset.get_arrays()
    is_valid = np.isfinite(list(arrays.values())).all(axis=0)
    for field in arrays.keys() & {"dR", "dQ"}:
        is_valid &= arrays[field] >= 0
    reasons = {
        "a cell is missing or not a finite number, or an uncertainty is negative": ~is_valid,
        "they are empty bins or padding (Q = 0, or R = 0 with no uncertainty)": is_valid & is_empty,
    }
    counts = [
        f"{rows.sum()} of {len(rows)} rows were dropped, the first at data row {rows.argmax() + 1}: {reason}."
        for reason, rows in reasons.items()
        if rows.any()
    ]
    if not dataset.R[is_valid & ~is_empty].any():
        raise InputError(f"No valid row has a nonzero R. {' '.join(counts)} Check the columns.".replace("  ", " "))
    prefix = f"Data set {dataset.name or dataset.spin}: " if dataset.name or dataset.spin else ""
    warnings = (*dataset.warnings, *(prefix + message for message in counts))
    return replace(dataset.select_rows(is_valid & ~is_empty), warnings=warnings)


def _resolve_q_sign(dataset: Dataset, back_reflectivity: bool | None) -> Dataset:
    """refl1d reads negative Q as incidence through the substrate, which equals |Q| with `back_reflectivity`."""
    if (dataset.Q < 0).all():
        dataset = replace(dataset, Q=-dataset.Q, angle=None if dataset.angle is None else np.abs(dataset.angle))
        if back_reflectivity is None:
            return dataset.add_assumption(
                "Q is negative in every row, so the beam is assumed to enter through the substrate, as in refl1d. "
                "Give back_reflectivity=False if it enters from the ambient medium, or True to confirm.",
                back_reflectivity=True,
            )
    return replace(dataset, back_reflectivity=bool(back_reflectivity))


def _resolve_q_unit(dataset: Dataset, unit_option: str | None) -> Dataset:
    stated = dataset.stated_q_unit
    if requested := parse_q_unit(unit_option or ""):
        dataset = dataset.scale_arrays(("Q", "dQ"), requested / (stated or 1))
        if stated and not math.isclose(stated, requested):
            return dataset.add_assumption(f"Q_unit={unit_option!r} overrides the file's unit of {stated:g} 1/Å.")
        return dataset
    q_max = dataset.Q[-1]
    if stated or q_max <= 0.5:
        return dataset
    # In degrees or nm⁻¹, the curve is still near total reflection at this value.
    reference_r = np.median(dataset.R[dataset.Q >= _REFERENCE_Q][:3])
    relative_r = reference_r / dataset.R.max()
    # A weak contrast has no total reflection, and is as flat as one because of the background.
    is_weak = q_max <= 1 and dataset.Q[0] < _REFERENCE_Q and reference_r < _MAX_WEAK_R
    if q_max > 20 or (relative_r > (0.001 if q_max > 1 else 0.1) and not is_weak):
        raise InputError(
            f"The first column runs from {dataset.Q[0]:.3g} to {q_max:.3g} with no unit, and could be Q or an angle. "
            'Give Q_unit="1/nm" or "1/A", or axis="2theta" or "theta", or name the columns, as in columns="- Q R dR".'
        )
    if q_max > 1 or relative_r > 0.001:
        return dataset.add_assumption(
            f'Q reaches {q_max:.3g}, and is assumed to be in 1/Å. Give Q_unit="1/A" or "1/nm".'
        )
    return dataset


def _resolve_geometry(dataset: Dataset, options: LoadOptions) -> Dataset:
    """Set both angle and wavelength from Q and one of them, or else neither, and then the radiation."""
    if options.wavelength is not None:
        if dataset.angle is not None and dataset.wavelength is None:
            dataset = dataset.add_assumption(f"wavelength={options.wavelength:g} overrides the file's angle.")
        elif dataset.wavelength is not None and not np.allclose(dataset.wavelength, options.wavelength, rtol=1e-3):
            stated = np.median(dataset.wavelength)
            dataset = dataset.add_assumption(f"wavelength={options.wavelength:g} overrides the file's {stated:g} Å.")
        dataset = replace(dataset, wavelength=np.full(len(dataset.Q), float(options.wavelength)))
    is_monochromatic = dataset.wavelength is not None
    angle, wavelength = dataset.angle, dataset.wavelength
    with np.errstate(all="ignore"):
        if wavelength is not None:
            angle = QL2T(dataset.Q, wavelength) * np.sign(dataset.Q)
        elif angle is not None:
            wavelength = QT2L(dataset.Q, angle)
    radiation = parse_radiation(options.radiation)
    if angle is None or wavelength is None or not (np.isfinite(angle + wavelength) & (wavelength > 0)).all():
        if options.wavelength is not None:
            raise InputError(
                f"wavelength={options.wavelength:g} Å cannot give Q = {dataset.Q[-1]:.3g} 1/Å at any angle."
            )
        dataset = replace(dataset, angle=None, wavelength=None)
        return dataset.add_warning("radiation= has no effect without wavelength=.") if radiation else dataset
    if radiation and dataset.radiation not in (None, radiation):
        dataset = dataset.add_assumption(f"radiation={options.radiation!r} overrides the file's {dataset.radiation}.")
    radiation = radiation or dataset.radiation
    if radiation is None and wavelength.max() < MIN_NEUTRON_WAVELENGTH:
        message = f"A wavelength of {wavelength.max():g} Å is assumed to be X-rays. Give radiation= to state it."
        dataset, radiation = dataset.add_assumption(message), "xray"
    return replace(dataset, angle=angle, wavelength=wavelength, radiation=radiation, is_monochromatic=is_monochromatic)


def _resolve_dq(dataset: Dataset, options: LoadOptions) -> Dataset:
    if options.resolution is not None:
        if dataset.resolution not in ("normal", options.resolution):
            message = f"resolution={options.resolution!r} overrides the file's {dataset.resolution} distribution."
            dataset = dataset.add_assumption(message)
    elif dataset.resolution == "lorentzian" and not options.replaces_dQ:
        dataset = dataset.add_assumption(
            "The resolution is Lorentzian, which refl1d cannot model, so a Gaussian of the same FWHM is used. "
            "Give relative_dQ= or fit sample_broadening for another width."
        )
    fwhm_per_sigma = math.sqrt(12) if dataset.resolution == "uniform" else FWHM_PER_SIGMA
    dataset = replace(dataset, resolution=options.resolution or dataset.resolution.replace("lorentzian", "normal"))
    if options.replaces_dQ:
        widths = (options.relative_dQ or 0) * np.abs(dataset.Q) + (options.absolute_dQ or 0)
        return replace(dataset, dQ=widths / (FWHM_PER_SIGMA if options.FWHM else 1))
    spreads = dataset.angle_spread, dataset.wavelength_spread
    if dataset.dQ is None and dataset.angle is not None and spreads[0] is not None and spreads[1] is not None:
        dQ = dTdL2dQ(dataset.angle, spreads[0] * FWHM_PER_SIGMA, dataset.wavelength, spreads[1] * FWHM_PER_SIGMA)
        dataset = replace(dataset, dQ=dQ)
    if dataset.dQ is None:
        if options.FWHM is not None:
            dataset = dataset.add_warning("FWHM= has no effect, because the file has no dQ.")
        return dataset.add_assumption(
            f"The file has no dQ, so dQ is assumed to be {ASSUMED_RELATIVE_DQ:.0%} of Q (FWHM). Give relative_dQ=.",
            dQ=ASSUMED_RELATIVE_DQ / FWHM_PER_SIGMA * np.abs(dataset.Q),
        )
    stated = dataset.stated_width
    if options.FWHM is None:
        if stated or not dataset.dQ.any():
            return dataset
        return dataset.add_assumption(
            "The file does not state the width convention of dQ, so it is assumed to be 1σ. "
            "Give FWHM=True if it is a FWHM, or FWHM=False to confirm.",
            alternative_dQ_factor=1 / fwhm_per_sigma,
        )
    if stated:
        stated_name = "1σ" if stated == 1 else "HWHM" if stated < 2 else "FWHM"
        if stated_name == ("FWHM" if options.FWHM else "1σ"):
            return dataset
        dataset = dataset.add_assumption(f"FWHM={options.FWHM} overrides the file, which gives dQ as {stated_name}.")
    factor = (stated or 1) / (fwhm_per_sigma if options.FWHM else 1)
    return dataset.scale_arrays(("dQ", "angle_spread", "wavelength_spread"), factor)


def _check_dq(dataset: Dataset) -> None:
    ratios = np.asarray(dataset.dQ) / np.abs(dataset.Q)
    if np.mean(is_wide := ratios > _MAX_RELATIVE_DQ) > 0.1:
        raise InputError(
            f"dQ is {np.median(ratios[is_wide]):.3g} Q (median) in {is_wide.sum()} of {len(ratios)} rows, which is too "
            'wide for a resolution. Replace it with relative_dQ=, or name the columns, as in columns="Q R dR dQ/Q".'
        )


def _resolve_dr(dataset: Dataset, relative_dR: float | None) -> Dataset:
    dR = dataset.dR if relative_dR is None else relative_dR * np.abs(dataset.R)
    if dR is None or not dR.any():
        dR = ASSUMED_RELATIVE_DR * np.abs(dataset.R)
        dataset = dataset.add_assumption(
            f"The file has no dR, so dR is assumed to be {ASSUMED_RELATIVE_DR:.0%} of R. Give relative_dR=, "
            "and fit with LogExperiment."
        )
    if not dR.all():
        # load4 substitutes the smallest dR in the file, which lets one such point dominate the fit.
        dataset = dataset.add_warning(f"dR is 0 in {np.sum(dR == 0)} row(s), and is interpolated from adjacent rows.")
        dR = np.where(dR > 0, dR, np.interp(dataset.Q, dataset.Q[dR > 0], dR[dR > 0]))
    return replace(dataset, dR=dR)
