"""The kernel's resolution against refl1d's, on dense grids and with fitted widths."""

import numpy as np
import pytest
from reference_curves import compute_jacobian_errors, compute_relative_errors
from refl1d.names import SLD, Experiment, FitProblem, NeutronProbe, QProbe, air

from refl1d_ml import oversample_probe
from refl1d_ml.forward.factory import build_evaluator

Q = np.geomspace(0.008, 0.2, 120)
ERROR_BAR = 0.02


def simulate_film(probe, max_thickness=300, substrate_range=None):
    sample = SLD("substrate", rho=4)(0, 3) | SLD("film", rho=5, irho=0.01)(0.6 * max_thickness, 5) | air
    sample["film"].thickness.range(max_thickness / 30, max_thickness)
    sample["film"].material.rho.range(2.5, 7)
    sample["film"].interface.range(1, 20)
    if substrate_range:
        sample[0].material.rho.range(*substrate_range)
    problem = FitProblem(Experiment(sample=sample, probe=probe))
    np.random.seed(0)
    problem.simulate_data(100 * ERROR_BAR)
    problem.model_update()
    return problem


def make_dense_probe(kind):
    if kind == "unsmeared":
        return QProbe(np.linspace(0.009, 0.05, 1000), np.zeros(1000), background=1e-6)
    probe = QProbe(Q, 0.02 * Q, background=1e-7, resolution="uniform" if kind == "uniform" else "normal")
    if kind == "random":
        probe.oversample(30)
    else:
        oversample_probe(probe)
    return probe


def make_time_of_flight_probe(angles=(0.4,)):
    q = np.geomspace(0.011, 0.13, 130)
    angle = np.repeat(angles, len(q) // len(angles))
    return NeutronProbe(T=angle, dT=0.048 * angle, L=4 * np.pi * np.sin(np.radians(angle)) / q, dL=0 * q)


def sample_errors(evaluator, count=20):
    return compute_relative_errors(evaluator, evaluator.space.sample_uniform(count, np.random.default_rng(7)))


@pytest.mark.parametrize("kind", ["normal", "uniform", "random", "unsmeared"])
@pytest.mark.parametrize(("max_thickness", "substrate_range"), [(300, None), (300, (-0.5, 6.4)), (3000, (3.5, 4.5))])
def test_decimated_grid_is_accurate_over_the_ranges(kind, max_thickness, substrate_range):
    evaluator = build_evaluator(simulate_film(make_dense_probe(kind), max_thickness, substrate_range))
    errors = sample_errors(evaluator) / ERROR_BAR
    assert evaluator.fallback_reason is None
    assert np.percentile(errors, 99) < 0.1
    assert errors.max() < 0.5


def test_thin_film_on_a_dense_grid_needs_about_as_many_nodes_as_data():
    evaluator = build_evaluator(simulate_film(make_dense_probe("normal")))
    assert len(evaluator.problem.active_model.probe.calc_Q) > 10 * len(Q)
    assert evaluator.packed.passes.nodes.shape[1] <= 1.4 * len(Q)


def test_refinement_reduces_the_error():
    problem = simulate_film(make_dense_probe("normal"), 1000)
    coarse, fine = (sample_errors(build_evaluator(problem, refinement=level)).max() for level in (0, 2))
    assert fine < coarse / 4


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("bounds", [(0, 0.005), (-0.005, 0.06), (-0.03, 0.03)])
def test_fitted_broadening_is_accurate_over_its_range(bounds, is_dense):
    probe = make_time_of_flight_probe((0.337, 1.335))
    probe.sample_broadening.range(*bounds)
    if is_dense:
        oversample_probe(probe)
    evaluator = build_evaluator(simulate_film(probe))
    assert evaluator.fallback_reason is None
    assert evaluator.is_exact
    errors = sample_errors(evaluator) / ERROR_BAR
    assert np.percentile(errors, 99) < 0.1
    assert errors.max() < 0.5


def test_angle_offset_scales_the_resolution_of_time_of_flight_data():
    probe = make_time_of_flight_probe()
    probe.theta_offset.range(-0.03, 0.03)
    probe.sample_broadening.range(0, 0.04)
    evaluator = build_evaluator(simulate_film(probe))
    assert sample_errors(evaluator).max() < 0.1 * ERROR_BAR
    errors = compute_jacobian_errors(evaluator, evaluator.space.sample_uniform(1, np.random.default_rng(1))[0])
    assert np.max(list(errors.values())) < 0.01, errors


def test_center_makes_an_offset_of_several_angles_exact():
    probe = make_time_of_flight_probe((0.337, 1.335))
    probe.theta_offset.range(-0.03, 0.03)
    problem = simulate_film(probe)
    probe.theta_offset.value = 0.025
    values = problem.getp()
    errors = []
    for center in None, values:
        evaluator = build_evaluator(problem, center=center)
        errors.append(compute_relative_errors(evaluator, evaluator.space.normalize(values[None])).max())
    assert errors[1] < 1e-3 < errors[0]
