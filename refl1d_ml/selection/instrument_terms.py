"""The instrument's parameters for one file, with priors that follow from what the file and the user state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refl1d_ml.forward.datasets import get_component_probes
from refl1d_ml.inference.noise_model import has_relative_errors
from refl1d_ml.measurements.instrument import MAX_FOOTPRINT_Q, MAX_Q_OFFSET, RESOLUTION_SCALE_RANGE
from refl1d_ml.measurements.load import load
from refl1d_ml.selection.curve_limits import CurveLimits
from refl1d_ml.selection.materials import Radiation
from refl1d_ml.selection.ranges import read_curves
from refl1d_ml.selection.template import Layer, Measurement, Range, make_range

# Where the file has no dQ, these options of `load` give the width that `resolution_scale` multiplies.
_TYPICAL_RESOLUTIONS = {"neutron": {"relative_dQ": 0.04, "FWHM": True}, "xray": {"absolute_dQ": 0.0015, "FWHM": True}}
_MIN_STATED_WIDTH_SCALE = 0.3  # a FWHM that was read as σ needs 0.42
_MAX_RELATIVE_WIDTH = 0.06  # σ / Q
_MIN_INTENSITY = 0.05
# A priori, that a term differs from its nominal value.
_Q_OFFSET_PROBABILITY, _STATED_WIDTH_PROBABILITY, _UNLABELED_WIDTH_PROBABILITY = 0.2, 0.1, 0.6
_FOOTPRINT_PROBABILITIES = {"neutron": 0.03, "xray": 0.3}
_UNNORMALIZED_PROBABILITY = 0.4


def build_measurement(
    path: Path, options: Mapping[str, Any], medium: Layer, contrast: float, radiation: Radiation
) -> Measurement:
    """`contrast` is the difference in SLD between the media, in 1e-6/Å². What `options` state is not fitted."""
    curves = read_curves(probe := load(path, **options))
    assumptions = " ".join(text for _, part in get_component_probes(probe) for text in part.assumptions)
    terms, options = {}, dict(options)
    if "theta_offset" not in options:
        terms["q_offset"] = Range(-MAX_Q_OFFSET, MAX_Q_OFFSET, 0, probability=_Q_OFFSET_PROBABILITY)
    if not options.keys() & {"relative_dQ", "absolute_dQ", "divergence", "sample_broadening"}:
        low, high = RESOLUTION_SCALE_RANGE
        if "Give relative_dQ=" in assumptions or not any(curve.dq.any() for curve in curves):
            options |= _TYPICAL_RESOLUTIONS[radiation.kind]
            curves = read_curves(probe := load(path, **options))
            terms["resolution_scale"] = Range(low, high, 1, scale=0)
        else:
            probability = _UNLABELED_WIDTH_PROBABILITY if "FWHM=" in assumptions else _STATED_WIDTH_PROBABILITY
            width = np.median(curves[0].dq / np.maximum(curves[0].q, 1e-4))
            high = np.clip(_MAX_RELATIVE_WIDTH / max(width, 1e-6), 1.25, high)
            terms["resolution_scale"] = make_range(_MIN_STATED_WIDTH_SCALE, high, 1, 0, probability)
    # At this value, the footprint changes no point by more than 0.1%.
    if "beam_width" not in options and (none := max(curves[0].q[0], 1e-3) / 4) < MAX_FOOTPRINT_Q / 4:
        terms["footprint_q"] = make_range(none, MAX_FOOTPRINT_Q, none, 0, _FOOTPRINT_PROBABILITIES[radiation.kind])
    beams = [
        {name: bounds for name, bounds in beam.items() if name not in options}
        for beam in _derive_beams(curves, probe.polarized, contrast)
    ]
    return Measurement(path, options, probe, medium, beams, terms, all(map(has_relative_errors, curves)))


def _derive_intensity(curves: Sequence[CurveLimits], contrast: float) -> Range:
    if plateaus := [curve.plateau for curve in curves if curve.plateau]:
        # Absorption, the footprint and a poor reduction can keep a plateau below total reflection.
        return make_range(0.8 * max(plateaus), 2.5 * max(plateaus), max(plateaus), 0)
    curve = max(curves, key=lambda curve: curve.r.max())
    # R may have been divided by its highest value. The bare substrate reflects this much there, and a film less.
    inverse_q = min(np.sqrt(16e-6 * np.pi * max(contrast, 1)) / curve.q[np.argmax(curve.r)], 1)  # Qc / Q
    fresnel = (inverse_q / (1 + np.sqrt(1 - inverse_q**2))) ** 4
    high = 4 * curve.intensity / fresnel if curve.r.max() > 0.5 else 2.0
    return make_range(
        max(_MIN_INTENSITY, 0.8 * float(curve.r.max())), high, curve.intensity, 0, _UNNORMALIZED_PROBABILITY
    )


def _derive_beams(curves: Sequence[CurveLimits], is_polarized: bool, contrast: float) -> list[dict[str, Range]]:
    beams = []
    for group in [curves] if is_polarized else [[curve] for curve in curves]:
        tail = max(curve.tail_level for curve in group)
        # An oversubtracted background is negative, which a logarithmic residual does not allow.
        background = make_range(0 if has_relative_errors(group[0]) else -tail, 1.5 * tail, 0.1 * tail)
        beams.append({"intensity": _derive_intensity(group, contrast), "background": background})
    return beams
