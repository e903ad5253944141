"""Simulated measurements whose resolution is integrated by quadrature, independently of refl1d's convolution."""

import numpy as np
from refl1d.names import SLD, Experiment, FitProblem, QProbe, air

Q = np.geomspace(0.008, 0.2, 120)


def make_film(thickness=150.0):
    return SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=5)(thickness, 5) | air


def integrate_resolution(sample, q, dq):
    offsets = np.linspace(-3.72, 3.72, 801)
    nodes, inverse = np.unique(q[:, None] + dq[:, None] * offsets, return_inverse=True)
    ideal = Experiment(sample=sample, probe=QProbe(nodes, 0 * nodes)).reflectivity(resolution=False)[1]
    return np.average(ideal[inverse], axis=1, weights=np.exp(-(offsets**2) / 2))


def simulate_probe(sample, relative_dq=0.0, relative_dr=0.02, noise=1.0, seed=0, q=Q):
    """`noise` scales the scatter, and not the error bars."""
    r = integrate_resolution(sample, q, relative_dq * q)
    scatter = noise * np.random.default_rng(seed).standard_normal(len(q))
    return QProbe(q, relative_dq * q, R=r * (1 + relative_dr * scatter), dR=relative_dr * r)


def make_problem(sample, probe):
    """Free: the film's interface, rho and thickness, in that order."""
    thickness = sample["film"].thickness
    thickness.range(0.3 * thickness.value, 1.7 * thickness.value)
    sample["film"].material.rho.range(2.5, 7)
    sample["film"].interface.range(1, 20)
    return FitProblem(Experiment(sample=sample, probe=probe))


def make_film_problem(thickness=150.0, **options):
    sample = make_film(thickness)
    return make_problem(sample, simulate_probe(sample, **options))
