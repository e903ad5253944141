"""The bundled film network, on curves that refl1d simulates and on real ones."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from real_films import iter_real_curves, predict_curves
from refl1d.names import SLD, Experiment, FitProblem, Material, Parameter, ProbeSet, XrayProbe, air
from seeding_models import build_serial_evaluator, simulate_experiment

import refl1d_ml
from refl1d_ml.cli.main import main
from refl1d_ml.learning import registry
from refl1d_ml.seeding.discovery import find_seeder
from refl1d_ml.seeding.film import seeder as film
from refl1d_ml.seeding.film.simulation import NATIVE_OXIDE, FilmSimulator

ROOT = Path(__file__).parents[2]
Q = np.linspace(0.015, 0.16, 120)


def build_sample(thickness=340.0, roughness=12.0, rho=11.0, oxide=(10, 2.5, 17.77), silicon=20.07):
    substrate = SLD("Si", rho=silicon, irho=0.46)(0, 1) | SLD("SiOx", rho=oxide[2], irho=0.4)(*oxide[:2])
    return substrate | SLD("film", rho=rho)(thickness, roughness) | air


def build_problem(sample, q=Q, thickness=(20, 1000), shift=0.0, edit=lambda experiment: None):
    experiment = simulate_experiment(sample, q, 0.002 * q, refl1d_ml.LogExperiment, shift)
    layer = sample["film"]
    layer.thickness.range(*thickness).value = 500
    layer.interface.range(0, 100).value = 30
    layer.material.rho.range(1, 14).value = 5
    edit(experiment)
    return FitProblem(experiment, constraints=[layer.interface <= layer.thickness / 2])


def predict_film(problem, layer):
    """The thickness, roughness and SLD of the network's point estimate."""
    evaluator = build_serial_evaluator(problem)
    seeder = find_seeder(evaluator)
    assert seeder.name == "film"
    problem.setp(evaluator.space.denormalize(seeder.generate_starts(1, np.random.default_rng(0))[0]))
    return np.array(
        [layer.thickness.value, layer.interface.value, layer.material.sld(problem.active_model.probe)[0]], float
    )


def test_training_curves_match_refl1d():
    expected = simulate_experiment(build_sample(), film.Q, 0 * film.Q, error=1e-9).probe.R
    np.testing.assert_allclose(
        FilmSimulator(film.Q).compute_reflectivity(np.array([[340, 12, 11, *NATIVE_OXIDE]]))[0], expected, rtol=1e-3
    )


def test_point_estimate_is_accurate_on_random_substrates_and_q_points():
    rng, errors = np.random.default_rng(0), []
    for _ in range(20):
        true_values = rng.uniform([60, 2, 4], [900, 25, 14])
        sample = build_sample(*true_values, oxide=rng.uniform([5, 1, 15], [30, 6, 19]), silicon=rng.uniform(19.5, 20.5))
        q = np.linspace(rng.uniform(0.005, 0.025), rng.uniform(0.13, 0.3), rng.integers(120, 600))
        errors.append(np.abs(predict_film(build_problem(sample, q), sample["film"]) - true_values))
    assert (np.median(errors, axis=0) < [5, 2, 0.7]).all()


def test_slabs_may_be_expressions():
    molecule = Material("C22H14", density=1.3)
    sample = build_sample()[:2] | molecule(340, 12) | air
    probe = XrayProbe(T=np.linspace(0.1, 1.1, 130), dT=0.002, L=1.54, dL=1e-4)
    experiment = Experiment(sample=sample, probe=probe)
    np.random.seed(0)
    experiment.simulate_data(noise=2)
    sample[2].thickness = 15.4 * Parameter(10, name="monolayers").range(2, 60)
    sample[2].interface = sample[2].thickness * Parameter(0.1, name="relative roughness").range(0, 0.1)
    molecule.density.range(0.5, 1.5).value = 0.6
    sample[1].thickness.range(5, 15)
    probe.intensity.range(0.9, 1.1)
    errors = predict_film(FitProblem(experiment), sample[2]) - [340, 12, 11.4]
    assert (np.abs(errors) < [8, 3, 1]).all()


def test_probe_set_curves_are_merged():
    sample = build_sample()
    angles = (np.linspace(0.1, 0.6, 60), np.linspace(0.5, 1.1, 60))
    probes = [XrayProbe(T=T, dT=0.002, L=1.54, dL=1e-4, intensity=10.0**i) for i, T in enumerate(angles)]
    for probe in probes:
        probe.R = Experiment(sample=sample, probe=probe).reflectivity()[1]
        probe.dR = 0.02 * probe.R
    experiment = Experiment(sample=sample, probe=ProbeSet(probes))
    sample["film"].thickness.range(20, 1000).value = 800
    assert predict_film(FitProblem(experiment), sample["film"])[0] == pytest.approx(340, abs=8)


INCOMPATIBLE_PROBLEMS = {
    "thicker": lambda: build_problem(build_sample(), thickness=(20, 1100)),
    "thinner": lambda: build_problem(build_sample(), thickness=(10, 1000)),
    "denser": lambda: build_problem(build_sample(), edit=lambda e: e.sample["film"].material.rho.range(1, 15)),
    "neutrons": lambda: build_problem(build_sample(rho=4, oxide=(10, 3, 3.47), silicon=2.07)),
    "a thermal oxide": lambda: build_problem(build_sample(oxide=(1000, 3, 18.8))),
    "two films": lambda: build_problem(build_sample()[:3] | SLD("cap", rho=5)(30, 3) | air),
    "under water": lambda: build_problem(build_sample()[:3] | SLD("water", rho=9.4)),
    "a short curve": lambda: build_problem(build_sample(), q=np.linspace(0.01, 0.08, 100)),
    "few points": lambda: build_problem(build_sample(), q=np.linspace(0.02, 0.15, 10)),
}


@pytest.mark.parametrize("case", INCOMPATIBLE_PROBLEMS)
def test_incompatible_problem_has_no_seeder(case):
    assert find_seeder(build_serial_evaluator(INCOMPATIBLE_PROBLEMS[case]())) is None


def test_failing_network_is_logged_and_skipped(caplog):
    bundled = registry.get_entry("film")
    registry.register(replace(bundled.card, name="corrupt", recipe={}), bundled.read_weights())
    assert find_seeder(build_serial_evaluator(build_problem(build_sample()))).name == "film"
    assert "corrupt cannot be used" in caplog.text


def test_nonpositive_counts_are_ignored():
    def set_nonpositive_counts(experiment):
        experiment.probe.R[[70, 90, 91]] = 0, -1e-7, 0

    sample = build_sample()
    problem = build_problem(sample, edit=set_nonpositive_counts)
    assert predict_film(problem, sample["film"])[0] == pytest.approx(340, abs=8)


@pytest.mark.parametrize("shift", [-9e-4, 6e-4])
def test_fit_finds_fringe_order_and_shift_of_thick_film(shift):
    sample = build_sample(thickness=830)
    result = refl1d_ml.fit(build_problem(sample, shift=shift), seed=0)
    assert result.network == "film"
    assert sample["film"].thickness.value == pytest.approx(830, abs=20)  # a fringe order is 74 Å
    assert result.q_shift == pytest.approx(shift, abs=5e-5)


@pytest.mark.slow
def test_point_estimate_beats_published_mlreflect_errors_on_real_curves(shared):
    curves = list(iter_real_curves())
    errors = np.abs(predict_curves(curves, registry.get_entry("film"))[:, :3] - [curve.true_values for curve in curves])
    assert len(errors) == 150
    assert (np.median(errors, axis=0) < [7.5, 1.8, 1.0]).all()


@pytest.mark.slow
def test_paper_recipe_trains_and_seeds_fit(capsys):
    assert main(["train", "--film", "paper-fourier", "--steps", "48"]) == 0
    assert capsys.readouterr().out.endswith("Registered film-paper-fourier.\n")
    errors = registry.get_entry("film-paper-fourier").card.scores["median errors"]
    assert errors["film SLD"] < 2.5  # the center of the range has a median error of 3.25
    assert refl1d_ml.fit(build_problem(build_sample()), seed=0).network == "film-paper-fourier"


def test_example_recovers_film_thickness():
    example = runpy.run_path(str(ROOT / "examples/film.py"))
    assert refl1d_ml.fit(example["problem"], seed=0).network == "film"
    assert example["film"].thickness.value == pytest.approx(690, abs=1)
