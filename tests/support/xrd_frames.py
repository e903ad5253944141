"""Simulated frames for the XRD tests."""

import functools
import subprocess
import sys
from dataclasses import replace

import numpy as np

from refl1d_ml.xrd import Alloy
from refl1d_ml.xrd.crystallography import Crystal
from refl1d_ml.xrd.simulation.detector import Detector, simulate_frame
from refl1d_ml.xrd.simulation.parameters import Beam, Phase, SimulationParameters

TI64 = Alloy()
WAVELENGTH = 0.15
DETECTOR = replace(
    Detector.from_q_max(6.5, WAVELENGTH, 800), poni=(0.19, 0.22), module_counts=(6, 3), gap_fraction=0.04
)


def make_fcc(a, atoms):
    return Crystal(a, a, False, ((atoms, ((0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0))),))


def make_parameters(beta_fraction=0.3, beta_a=3.23):
    phases = Phase(TI64.alpha, 1 - beta_fraction, 2.93, 4.68), Phase(TI64.beta, beta_fraction, beta_a, beta_a)
    return SimulationParameters(phases, Beam(WAVELENGTH))


@functools.cache
def make_frame(beta_fraction=0.3, beta_a=3.23):
    frame = simulate_frame(make_parameters(beta_fraction, beta_a), DETECTOR, np.random.default_rng(0))
    frame.flags.writeable = False
    return frame


def write_poni(directory, distance_factor=1.0, wavelength_factor=1.0):
    path = directory / f"{distance_factor}-{wavelength_factor}.poni"
    detector = replace(DETECTOR, distance=DETECTOR.distance * distance_factor)
    path.write_text(detector.format_poni(WAVELENGTH * wavelength_factor))
    return path


def run_xrd_command(*arguments):
    """In a subprocess, because workers are forked only where TensorFlow is not loaded."""
    script = "import sys; from refl1d_ml.cli.main import main; status = main(); assert 'keras' not in sys.modules; "
    command = [sys.executable, "-c", script + "sys.exit(status)", "xrd", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
