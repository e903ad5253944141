"""Probes from `load`, through refl1d's own residuals and through `refl1d_ml.fit`."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from bumps.serialize import deserialize, serialize
from data_files import format_rows, load_content
from refl1d.names import SLD, Experiment, FitProblem, Magnetism, QProbe, air

import refl1d_ml

Q = np.geomspace(0.008, 0.2, 120)
LABELS = "# Q R dR dQ(sigma)\n"


def build_sample(thickness=210, rho=5.2, **layer_options):
    return SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=rho)(thickness, 5, **layer_options) | air


def simulate_rows(sample, sign=1, background=0):
    """Integrates a 2% resolution by quadrature, independently of refl1d's convolution."""
    fine_q, offsets = np.linspace(0.005, 0.23, 20000), np.linspace(-4, 4, 201)
    probe = QProbe(fine_q, 0 * fine_q, back_reflectivity=sign < 0)
    fine_r = Experiment(sample=sample, probe=probe).reflectivity(resolution=False)[1]
    weights = np.exp(-(offsets**2) / 2)
    r = np.interp(Q[:, None] * (1 + 0.02 * offsets), fine_q, fine_r) @ weights / weights.sum()
    return format_rows(sign * Q, r + background, 0.02 * r, 0.02 * Q)


def fit_thickness(sample, probe, upper=600):
    """Checks that the true sample has small residuals in stock refl1d, and that the fit recovers its thickness."""
    experiment, expected = Experiment(sample=sample, probe=probe), sample[1].thickness.value
    assert np.sqrt(np.mean(experiment.residuals() ** 2)) < 0.3
    sample[1].thickness.range(100, upper).value = 400
    problem = FitProblem(experiment)
    result = refl1d_ml.fit(problem, net="none", seed=0)
    values = dict(zip(result.labels, result.x, strict=True))
    assert values["film thickness"] == pytest.approx(expected, abs=0.5)
    return values, problem


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"wavelength": 4.75}, {"spin": "++"}], ids=str)
@pytest.mark.parametrize("has_offset", [False, True])
def test_thick_film_is_oversampled(tmp_path, options, has_offset):
    probe = load_content(tmp_path, LABELS + simulate_rows(build_sample(2000)), **options)
    fit_thickness(build_sample(2000), refl1d_ml.with_q_offset(probe) if has_offset else probe, upper=3500)


@pytest.mark.slow
@pytest.mark.parametrize(("label", "rho"), [("++", 6.2), ("--", 4.2)])
def test_single_spin_state_fits_under_a_magnetic_sample(tmp_path, label, rho):
    probe = load_content(tmp_path, f"# polarization: {label}\n{LABELS}{simulate_rows(build_sample(rho=rho))}")
    sample = build_sample(magnetism=Magnetism(rhoM=1))
    sample[1].magnetism.rhoM.range(-2, 2)
    values, problem = fit_thickness(sample, probe)
    assert values["film rhoM"] == pytest.approx(1, abs=0.01)
    restored = deserialize(json.loads(json.dumps(serialize(problem))))
    np.testing.assert_allclose(restored.residuals(), problem.residuals(), atol=1e-6)


@pytest.mark.slow
def test_negative_q_is_back_reflection(tmp_path):
    probe = load_content(tmp_path, LABELS + simulate_rows(build_sample(), sign=-1))
    assert "back_reflectivity=False" in probe.assumptions[0]
    fit_thickness(build_sample(), probe)


@pytest.mark.slow
def test_negative_q_from_the_ambient_side(tmp_path):
    rows = "".join(f"-{row}\n" for row in simulate_rows(build_sample()).splitlines())
    probe = load_content(tmp_path, LABELS + rows, back_reflectivity=False)
    assert probe.assumptions == ()
    fit_thickness(build_sample(), probe)


@pytest.mark.slow
def test_background_can_be_negative(tmp_path):
    probe = load_content(tmp_path, LABELS + simulate_rows(build_sample(), background=-1.5e-6), background=-1.5e-6)
    probe.background.range(-1e-5, 1e-5)
    values, problem = fit_thickness(build_sample(), probe)
    assert values["background curve"] == pytest.approx(-1.5e-6, rel=0.01)
    assert np.isfinite(problem.nllf())


@pytest.mark.slow
def test_example_recovers_the_film_from_a_raw_scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples/fit_laboratory_scan.py"))["result"]
    values = dict(zip(result.labels, result.x, strict=True))
    assert values["TiO2 thickness"] == pytest.approx(230, abs=0.5)
    assert values["TiO2 density"] == pytest.approx(3.8, abs=0.05)
