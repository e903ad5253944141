"""Each of refl1d's layer and magnetism types against refl1d, over wide ranges."""

import copy

import numpy as np
import pytest
import refl1d
from layer_models import LAYER_MODELS, simulate_problem
from model_catalog import make_polarized_probe, make_q_probe
from packaging.version import Version
from reference_curves import compute_jacobian_errors, compute_relative_errors
from refl1d import names as r
from refl1d.sample import polymer

import refl1d_ml
from refl1d_ml.forward.factory import MAX_REFINEMENT, accelerate_reference, build_evaluator, build_reference_evaluator
from refl1d_ml.forward.parameter_space import Q_SHIFT_UNIT
from refl1d_ml.forward.profiles.tethered import compute_solutions
from refl1d_ml.optimize import defect_correction

RENDERED_MODELS = ["rendered_volume_profile", "rendered_functional_layers"]


@pytest.fixture(autouse=True)
def fix_lattice_size(monkeypatch):
    """refl1d's solution for EndTetheredPolymer, on the kernel's lattice. Its own size depends on earlier solutions."""

    def solve_on_kernel_lattice(*arguments):
        solution, bulk = compute_solutions(np.array([arguments[:6]]))[0], arguments[4]
        count, brush_size = round(1 / solution[0]), np.flatnonzero(np.abs(solution[1:] - bulk) > 1e-6)[-1] + 1
        # refl1d removes layers of the brush from a lattice that ends with over 10 empty ones.
        fractions = solve(*arguments) if bulk else polymer.SCFsolve(*arguments, phi0=solution[1 : 8 + brush_size])
        return np.append(fractions[: brush_size + 4], [bulk] * (count - 2 - brush_size))

    solve = polymer.SCFcache
    monkeypatch.setattr(polymer, "SCFcache", solve_on_kernel_lattice)


@pytest.mark.parametrize("name", LAYER_MODELS)
def test_coarse_slices_approximate_refl1d(name):
    evaluator = build_evaluator(simulate_problem(LAYER_MODELS[name]()), threads=2)
    assert evaluator.fallback_reason is None
    errors = compute_relative_errors(evaluator, evaluator.space.sample_uniform(30, np.random.default_rng(5)), 1e-9)
    if evaluator.is_exact:
        assert errors.max() < 2e-3
    else:
        assert np.median(errors) < 5e-3
        assert np.percentile(errors, 90) < 0.06


@pytest.mark.parametrize("name", LAYER_MODELS)
def test_refined_theory_and_jacobian_match_refl1d(name):
    evaluator = build_evaluator(simulate_problem(LAYER_MODELS[name]()), refinement=MAX_REFINEMENT)
    assert bool(evaluator.program.calls) == (name in RENDERED_MODELS)
    points = evaluator.space.sample_uniform(8, np.random.default_rng(5))
    assert compute_relative_errors(evaluator, points, 1e-9).max() < 2e-3
    for point in points[:3]:
        errors = compute_jacobian_errors(evaluator, point)
        assert np.max(list(errors.values())) < 1e-3, errors


@pytest.mark.parametrize("name", ["free_layer", "twist", "twist_in_a_tilted_field"])
def test_runs_of_slices_give_the_derivative_by_the_q_shift(name):
    evaluator = build_evaluator(simulate_problem(LAYER_MODELS[name]()))
    point, index = evaluator.space.get_center(), evaluator.space.q_shift_index
    step = 1e-5 / Q_SHIFT_UNIT * np.eye(len(point))[index]
    expected = (evaluator.compute_residuals(point + step) - evaluator.compute_residuals(point - step)) / (
        2 * step[index]
    )
    is_smooth = np.hstack([dataset.q for dataset in evaluator.datasets]) > 0.03  # above the critical edges
    errors = evaluator.compute_jacobian(point[None])[0, 1 + index] - expected
    assert evaluator.packed.passes.slices is not None
    assert np.linalg.norm(errors[is_smooth]) < 2e-3 * np.linalg.norm(expected[is_smooth])


def test_search_prints_nothing_where_a_thickness_is_zero(caplog, capfd):
    """With `dA`, refl1d divides by the thickness of a slab between two rough interfaces."""
    experiment = LAYER_MODELS["brush"]()
    experiment.dA, thickness = 1.0, experiment.sample[1].thickness
    thickness.range(0, 40).value = 1e-6
    problem = simulate_problem(experiment)
    thickness.value = 0
    result = refl1d_ml.fit(problem, seed=0, threads=1)
    assert result.chisq < 1.5
    assert thickness.value < 2
    assert "ZeroDivisionError" not in caplog.text + capfd.readouterr().err


@pytest.mark.parametrize("name", ["brush", "thick_dead_layers", "twist", "repeat_count"])
def test_slab_map_does_not_depend_on_refinement(name):
    problem = simulate_problem(LAYER_MODELS[name]())
    tables = []
    for evaluator in build_evaluator(problem), build_evaluator(problem, refinement=2, center=problem.getp()):
        points = evaluator.space.sample_uniform(2, np.random.default_rng(0))
        tables.append(evaluator.slab_map.expressions.evaluate(points, evaluator.slab_map.slabs.view(np.int32)))
    np.testing.assert_array_equal(*tables)


def test_repeat_count_from_an_expression_is_truncated():
    count = r.Parameter(4.5, name="count").range(2, 7)
    period = r.SLD("Ni", rho=9.4)(40, 4) | r.SLD("Ti", rho=-1.9)(30, 5)
    sample = r.SLD("Si", rho=2.07)(0, 3) | period * count | r.air
    evaluator = build_evaluator(simulate_problem(r.Experiment(sample=sample, probe=make_q_probe())))
    points = evaluator.space.normalize(np.array([[2.0], [3.4], [3.9], [7.0]]))
    assert evaluator.fallback_reason is None
    assert compute_relative_errors(evaluator, points).max() < 1e-3


@pytest.mark.skipif(Version(refl1d.__version__) < Version("1.0.2"), reason="refl1d raises NotImplementedError")
@pytest.mark.parametrize("case", ["bottom", "top", "top_roughness", "dead_layers", "canted", "fitted_count"])
def test_magnetic_repeat_matches_refl1d(case):
    magnetism = r.Magnetism(rhoM=2.5, thetaM=230 if case == "canted" else 270)
    magnetism.rhoM.range(1, 4)
    iron, spacer = r.SLD("Fe", rho=8)(40, 4, magnetism), r.SLD("Cr", rho=3)(30, 5)
    iron.thickness.range(32, 48)
    period = iron | spacer if case == "bottom" else spacer | iron
    sample = r.SLD("Si", rho=2.07)(0, 3) | period * 4 | r.SLD("cap", rho=4)(20, 2) | r.air
    if case in ("top_roughness", "dead_layers"):
        iron.interface.range(1, 9)
        sample[1].interface.range(1, 9)
    if case == "dead_layers":
        magnetism.dead_above.range(2, 10).value = magnetism.dead_below.range(2, 10).value = 5
    if case == "fitted_count":
        sample[1].repeat.range(1, 6)
    probe = make_polarized_probe((1, case == "canted", case == "canted", 1))
    evaluator = build_evaluator(simulate_problem(r.Experiment(sample=sample, probe=probe)), refinement=MAX_REFINEMENT)
    assert (evaluator.fallback_reason is None) == (case != "fitted_count")
    # In refl1d, rounding errors would decide the order of two coincident interfaces that differ in roughness.
    values = evaluator.space.denormalize(evaluator.space.sample_uniform(20, np.random.default_rng(5)))
    points = evaluator.space.normalize(np.round(8 * values) / 8)
    assert compute_relative_errors(evaluator, points, 1e-9).max() < 2e-3


def test_profile_is_drawn_for_its_own_parameters_and_once_for_all_contrasts():
    calls = []

    def decay(z, length):
        calls.append(float(length))
        return np.exp(-z / length)

    layer = r.VolumeProfile(200, material=r.SLD("PS", rho=1.4), solvent=r.air, profile=decay, length=30)
    layer.length.range(10, 60)
    layer.material.rho.range(1, 2)
    experiments = []
    for rho in 6.3, 2, -0.5:
        contrast = copy.copy(layer)
        contrast.solvent = r.SLD("water", rho=rho)
        contrast.solvent.rho.pm(0.2)
        sample = r.SLD("Si", rho=2.07)(0, 3) | contrast | contrast.solvent
        experiments.append(r.Experiment(sample=sample, probe=make_q_probe(back_reflectivity=True)))
    evaluator = build_evaluator(simulate_problem(experiments), refinement=1)
    calls.clear()
    evaluator.compute_jacobian(evaluator.space.get_center()[None])
    assert evaluator.fallback_reason is None
    assert len(calls) == 2


@pytest.mark.parametrize(("area", "has_large_steps"), [(0.001, False), (3.0, True)])
def test_steps_from_merged_slices_are_searched_only_if_they_are_large(area, has_large_steps, monkeypatch):
    experiment = LAYER_MODELS["brush"]()
    experiment.dA = area
    problem = simulate_problem(experiment)
    evaluator = build_evaluator(problem, threads=1, refinement=MAX_REFINEMENT)
    start = defect_correction.evaluate_reference(evaluator, evaluator.space.normalize(problem.getp() * 1.002))
    start = defect_correction.apply_defect_correction(evaluator, start, lambda: False)
    values, set_values = [], problem.setp
    monkeypatch.setattr(problem, "setp", lambda x: values.append(x) or set_values(x))
    best = defect_correction.refine_on_reference(evaluator, start, np.random.default_rng(0), lambda: False)
    assert (len(values) > defect_correction.PROBE_COUNT) == has_large_steps == (best.nllf < start.nllf)
    assert best.nllf == pytest.approx(evaluator.compute_reference_nllf(best.point))


@pytest.mark.parametrize("name", ["brush", "twist", "free_magnetism_on_free_layer"])
def test_accelerated_reference_has_the_steps_of_refl1d(name):
    experiment = LAYER_MODELS[name]()
    experiment.dA = 3.0
    evaluator = build_evaluator(simulate_problem(experiment))
    points = evaluator.space.sample_uniform(5, np.random.default_rng(0))
    expected = build_reference_evaluator(evaluator).compute_reflectivity(points)
    with accelerate_reference(evaluator) as reference:
        actual = reference.compute_reflectivity(points)
    assert not np.allclose(evaluator.compute_reflectivity(points), expected, rtol=1e-3, atol=1e-12)
    assert np.allclose(actual, expected, rtol=1e-3, atol=1e-12)
    assert not np.array_equal(actual, expected)
    np.testing.assert_array_equal(build_reference_evaluator(evaluator).compute_reflectivity(points), expected)


def make_random_magnetic_experiment(rng):
    layers = [r.SLD("Si", rho=2.07)(0, 3)]
    while len(layers) < 5:
        group = [r.SLD("layer", rho=rng.uniform(0, 9))(50, rng.uniform(1, 8)) for _ in range(rng.integers(1, 3))]
        magnetism = r.Magnetism(rhoM=rng.uniform(0.5, 3), thetaM=rng.choice([90.0, 270.0]), extent=len(group))
        for parameter in magnetism.dead_below, magnetism.dead_above:
            if rng.random() < 0.6:
                parameter.range(0, rng.uniform(5, 80))
        for layer in group:
            layer.thickness.range(rng.uniform(1, 40), 100)
        group[0].magnetism = magnetism if rng.random() < 0.8 or len(layers) == 1 else None
        layers += group
    probe = make_polarized_probe((1, 0, 0, 1), is_back_reflection=rng.random() < 0.3)
    return r.Experiment(sample=r.Stack([*layers, r.air]), probe=probe)


@pytest.mark.parametrize("seed", range(10))
def test_random_stacks_with_dead_layers_match_refl1d(seed):
    rng = np.random.default_rng(seed)
    evaluator = build_evaluator(simulate_problem(make_random_magnetic_experiment(rng)))
    assert evaluator.fallback_reason is None
    assert not evaluator.slab_map.has_spin_flip
    assert compute_relative_errors(evaluator, evaluator.space.sample_uniform(20, rng)).max() < 2e-3


def evaluate_nominal_slabs(name, field):
    problem = simulate_problem(LAYER_MODELS[name]())
    evaluator = build_evaluator(problem)
    slab_map, point = evaluator.slab_map, evaluator.space.normalize(problem.getp())
    return slab_map.expressions.evaluate(point[None], slab_map.slabs[field])[0]


def test_slab_map_has_the_slabs_that_stored_network_cards_describe():
    expected = [0, 40, 15, 101 - 15 - 10, 10, 0]  # for each of two spin states
    np.testing.assert_allclose(evaluate_nominal_slabs("thick_dead_layers", "thickness"), 2 * expected)
    slice_count = np.ceil(1.2 * 301 / (np.pi / (5 * 0.2)))
    expected = [0, 20, *[301 / slice_count] * int(slice_count), 0]
    np.testing.assert_allclose(evaluate_nominal_slabs("brush", "thickness"), expected)


def test_layer_that_cannot_be_compiled_is_named():
    sample = (
        r.SLD("Fe", rho=8)(0, 3, r.Magnetism(rhoM=2, dead_above=5, name="iron")) | r.SLD("cap", rho=3)(40, 4) | r.air
    )
    sample["cap"].thickness.range(20, 60)
    evaluator = build_evaluator(simulate_problem(r.Experiment(sample=sample, probe=make_polarized_probe())))
    assert evaluator.fallback_reason.startswith("model 1 has the magnetism 'iron'")
