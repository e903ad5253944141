"""Small problems for the tests of the networks. refl1d simulates their data."""

import numpy as np
from refl1d.names import SLD, Experiment, FitProblem, QProbe, air

from refl1d_ml.forward.factory import build_evaluator

# Its argument is the upper layer's true thickness.
SCRIPT = """
import sys
from seeding_models import build_bilayer
problem = build_bilayer(upper_thickness=float(sys.argv[1]))
"""


def simulate_experiment(sample, q, dq, experiment_type=Experiment, shift=0.0, error=0.03):
    """An experiment whose data are the sample's reflectivity at `q + shift`, with relative noise `error`."""
    r = Experiment(sample=sample, probe=QProbe(q + shift, dq)).reflectivity()[1]
    noisy_r = r * (1 + error * np.random.default_rng(1).standard_normal(len(q)))
    return experiment_type(sample=sample, probe=QProbe(q, dq, R=noisy_r, dR=error * r))


def build_bilayer(upper_thickness=310.0, upper_range=(100, 500), q=None, name="upper", silicon=2.07, shift=0.0):
    """The free parameters are the lower layer's thickness, and the upper layer's SLD and thickness."""
    q = np.geomspace(0.01, 0.15, 100) if q is None else q
    sample = SLD("Si", rho=silicon)(0, 3) | SLD("lower", rho=6)(60, 4) | SLD(name, rho=3.5)(upper_thickness, 5) | air
    experiment = simulate_experiment(sample, q, 0.01 * q, shift=shift)
    sample[1].thickness.range(20, 100).value = 30
    sample[2].thickness.range(*upper_range).value = upper_range[0]
    sample[2].material.rho.range(2.5, 5).value = 4.5
    return FitProblem(experiment)


def build_edited_bilayer(edit):
    """`edit` modifies the experiment, or returns a replacement."""
    experiment = build_bilayer().active_model
    replacement = edit(experiment)
    return FitProblem(replacement if hasattr(replacement, "reflectivity") else experiment)


def build_serial_evaluator(problem):
    return build_evaluator(problem, threads=1)
