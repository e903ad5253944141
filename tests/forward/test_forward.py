"""The evaluator against refl1d itself."""

import json
import logging

import numpy as np
import pytest
from model_catalog import MODEL_CATALOG, make_film_stack, make_q_probe, simulate_problem
from reference_curves import compute_jacobian_errors, compute_reference_theory, compute_relative_errors
from refl1d.names import SLD, Experiment, FitProblem, Magnetism, PolarizedQProbe, QProbe, Stack, air

import refl1d_ml
from refl1d_ml.forward.backends.kernels.runner import KernelRunner
from refl1d_ml.forward.factory import MAX_REFINEMENT, build_evaluator
from refl1d_ml.optimize.defect_correction import project_to_feasible

COMPILED_MODELS = [name for name, (_, kind) in MODEL_CATALOG.items() if kind != "reference"]


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_each_model_gets_the_expected_evaluator(name):
    problem = simulate_problem(name)
    original_values = problem.getp()
    evaluator = build_evaluator(problem)
    kind = "reference" if evaluator.fallback_reason else "exact" if evaluator.is_exact else "approximate"
    assert kind == MODEL_CATALOG[name][1]
    np.testing.assert_array_equal(problem.getp(), original_values)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("coherent_patches", "model 1 has a MixedExperiment with coherent=True"),
        ("overridden_residuals", "model 1 has the overridden method MaskedExperiment.residuals()"),
        ("negative_q", "model 1 has data at negative Q, down to -0.03 1/Å"),
    ],
)
def test_fallback_reason_names_the_cause(name, reason):
    assert build_evaluator(simulate_problem(name)).fallback_reason == reason


def test_failed_validation_falls_back_with_the_measured_agreement():
    problem = simulate_problem("film")
    film = problem.active_model.sample["film"].material
    film.sld = lambda probe: (1.0, 0.0)  # the translator looks up methods on the class
    assert "failed validation (it agrees with refl1d at " in build_evaluator(problem).fallback_reason


def draw_slab_problem(probe, rng):
    """Up to six slabs with wide ranges, for X-rays or neutrons."""
    max_thickness, max_roughness, max_rho = rng.choice([100, 1700, 5000]), rng.choice([10, 30]), rng.choice([9, 140])
    slabs = [SLD(f"slab {index}", rho=max_rho / 7)(50, 3) for index in range(rng.integers(2, 8))]
    for slab in slabs:
        slab.interface.range(1, max_roughness)
    for slab in slabs[1:]:
        slab.thickness.range(1, max_thickness)
        slab.material.rho.range(0, max_rho)
    probe = refl1d_ml.with_q_offset(probe, 2e-3) if rng.random() < 0.5 else probe
    probe.intensity.range(0.1, 2.5)
    probe.background.range(-1e-6, 1e-6)
    return FitProblem(Experiment(sample=Stack([*slabs, air(0, 0)]), probe=probe))


def test_random_slab_models_stay_on_the_kernel_for_simulated_grids():
    rng = np.random.default_rng(0)
    for _ in range(40):
        q = rng.choice([np.linspace, np.geomspace])(0.008, rng.uniform(0.15, 0.9), rng.integers(50, 600))
        reflectivity = np.minimum((0.02 / q) ** 4, 1) * np.exp(-((4 * q) ** 2))
        probe = QProbe(q, rng.uniform(0.005, 0.04) * q, R=reflectivity, dR=rng.uniform(0.002, 0.1) * reflectivity)
        refl1d_ml.oversample_probe(probe)
        assert build_evaluator(draw_slab_problem(probe, rng), threads=1).fallback_reason is None


def test_random_slab_models_stay_on_the_kernel_for_real_grids(shared):
    rng = np.random.default_rng(0)
    for sample in json.loads((shared / "samples/samples.json").read_bytes()):
        if "--load" not in sample["arguments"]:
            path = shared / "samples" / sample["files"][0]
            for options in {}, {"relative_dQ": 0.02, "FWHM": True}:
                problem = draw_slab_problem(refl1d_ml.load(path, **options), rng)
                assert build_evaluator(problem, threads=1).fallback_reason is None, sample["name"]


@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_validation_detects_a_small_change_of_an_sld(factor):
    problem = simulate_problem("film")
    film = problem.active_model.sample["film"].material
    film.sld = lambda probe: (factor * film.rho.value, film.irho.value)
    assert "failed validation" in build_evaluator(problem).fallback_reason


def test_thick_canted_layer_stays_on_the_kernel_which_conserves_flux():
    thick, cap = (
        SLD("magnet", rho=rho)(d, 0, Magnetism(rhoM=3, thetaM=angle))
        for rho, d, angle in [(4, 4000, 240), (6, 200, 200)]
    )
    thick.thickness.range(3000, 6000)
    q = np.geomspace(0.004, 0.05, 100)
    probe = PolarizedQProbe([QProbe(q, 0 * q) for _ in range(4)])
    problem = FitProblem(Experiment(sample=SLD("Si", rho=2.07) | thick | cap | air, probe=probe))
    evaluator = build_evaluator(problem, needs_data=False)
    assert evaluator.fallback_reason is None
    reflectivity = evaluator.compute_reflectivity(evaluator.space.get_center()[None]).reshape(4, -1)
    np.testing.assert_allclose(reflectivity.sum(axis=0)[q < 0.01], 2, rtol=2e-3)  # total reflection


def test_exception_in_the_kernel_propagates(monkeypatch):
    monkeypatch.setattr(KernelRunner, "run_kernels", lambda *_: [][0])
    with pytest.raises(IndexError, match="bug in refl1d-ml"):
        build_evaluator(simulate_problem("film"))


@pytest.mark.parametrize("name", COMPILED_MODELS)
def test_theory_matches_refl1d_at_random_points(name):
    evaluator = build_evaluator(simulate_problem(name))
    points = evaluator.space.sample_uniform(12, np.random.default_rng(5))
    points = points[np.isfinite(evaluator.prior.compute_cost(points))]
    errors = compute_relative_errors(evaluator, points)
    assert len(points) >= 3
    if evaluator.is_exact:
        assert np.median(errors) < 1e-5
        assert errors.max() < 2e-3
    else:
        assert np.median(errors) < 5e-3
        assert np.percentile(errors, 90) < 0.06


@pytest.mark.parametrize("name", [name for name, (_, kind) in MODEL_CATALOG.items() if kind != "approximate"])
def test_cost_matches_refl1d_with_priors_and_constraints(name):
    problem = simulate_problem(name)
    evaluator = build_evaluator(problem)
    points = evaluator.space.sample_uniform(10, np.random.default_rng(6))
    expected = np.array([problem.nllf(values) for values in evaluator.space.denormalize(points)])
    expected[expected >= problem.penalty_nllf] = np.inf
    np.testing.assert_allclose(evaluator.compute_cost(points), expected, rtol=2e-3)


@pytest.mark.parametrize("name", [name for name, (_, kind) in MODEL_CATALOG.items() if kind == "exact"])
def test_jacobian_matches_finite_differences_of_refl1d(name):
    """test_layers.py and test_resolution.py check the approximated models."""
    problem = simulate_problem(name)
    evaluator = build_evaluator(problem)
    errors = compute_jacobian_errors(evaluator, evaluator.space.normalize(problem.getp() * 1.003))
    assert np.max(list(errors.values())) < 1e-3, errors


def test_q_shift_coordinate_shifts_q():
    problem = simulate_problem("film")
    evaluator = build_evaluator(problem)
    point = evaluator.space.normalize(problem.getp(), 7e-4)
    probe = problem.active_model.probe
    probe.Q, probe._calc_Q = probe.Q + 7e-4, probe.calc_Q + 7e-4
    actual = evaluator.compute_reflectivity(point[None])[0, evaluator.reference_order]
    np.testing.assert_allclose(actual, compute_reference_theory(problem, problem.getp()), rtol=3e-4)


@pytest.mark.parametrize("name", ["canted", "brush", "angle_offset_and_broadening"])
def test_results_do_not_depend_on_threads_or_batch_size(name):
    evaluator = build_evaluator(simulate_problem(name), threads=3)
    points = evaluator.space.sample_uniform(1000, np.random.default_rng(0))
    curves = evaluator.compute_reflectivity(points)
    np.testing.assert_array_equal(curves, evaluator.compute_reflectivity(points, thread_count=1))
    np.testing.assert_array_equal(curves[777], evaluator.compute_reflectivity(points[777:778])[0])


@pytest.mark.parametrize("name", ["film", "probe_set", "canted"])
def test_model_without_data_can_be_simulated(name):
    evaluator = build_evaluator(FitProblem(MODEL_CATALOG[name][0]()), needs_data=False)
    assert evaluator.fallback_reason is None
    assert all(dataset.probe.R is None for dataset in evaluator.datasets)


def test_refinement_is_validated():
    with pytest.raises(ValueError, match=f"refinement must be from 0 to {MAX_REFINEMENT}; got -1"):
        build_evaluator(simulate_problem("film"), refinement=-1)


def test_zero_thickness_with_slice_merging_is_infeasible_and_logs_nothing(caplog):
    sample = make_film_stack()
    sample["cap"].thickness.range(0, 80)
    problem = FitProblem(Experiment(sample=sample, probe=make_q_probe(), dA=1))
    problem.simulate_data(3)
    evaluator = build_evaluator(problem)
    sample["cap"].thickness.value = 0
    point = evaluator.space.normalize(problem.getp())
    with caplog.at_level(logging.ERROR):
        assert evaluator.compute_reference_nllf(point) == np.inf
    assert not caplog.records
    assert np.isfinite(evaluator.compute_reference_nllf(project_to_feasible(evaluator, point)))
