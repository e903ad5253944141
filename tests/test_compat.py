"""Each private name of refl1d and bumps that the package uses, against their public behavior."""

import numpy as np
import pytest
from bumps.dream.state import MCMCDraw
from bumps.parameter import Calculation, Parameter
from periodictable import formula
from refl1d import names as r
from refl1d.probe.probe import OversampledRegion
from refl1d.profile import Microslabs
from refl1d.sample import polymer

from refl1d_ml import compat, with_q_offset

Q = np.linspace(0.01, 0.1, 12)


def make_probe(is_polarized=False):
    probes = [r.QProbe(Q, 0.01 * Q, R=0 * Q + 1, dR=0 * Q + 1) for _ in range(4)]
    return r.PolarizedQProbe(probes) if is_polarized else probes[0]


def make_sample(magnetism=None):
    return r.SLD("Si", rho=2)(0, 3) | r.SLD("film", rho=4, irho=0.1)(100, 5, magnetism) | r.air


def make_experiment():
    return r.Experiment(sample=make_sample(), probe=make_probe())


@pytest.fixture
def problem():
    models = [make_experiment(), make_experiment()]
    models[0].sample[1].thickness.range(50, 150)
    return r.FitProblem(models)


def test_get_models(problem):
    assert list(map(id, compat.get_models(problem))) == list(map(id, problem.models))


def test_get_active_model_index(problem):
    problem.set_active_model(1)
    assert compat.get_active_model_index(problem) == 1


def test_get_bounded_parameters(problem):
    assert any(item is problem.parameters[0] for item in compat.get_bounded_parameters(problem))


def test_get_calculation_function():
    calculation = Calculation("seven")
    calculation.set_function(lambda: 7.0)
    assert compat.get_calculation_function(calculation)() == 7


def test_get_expression_function():
    assert compat.get_expression_function(Parameter(1) - Parameter(1))(5, 3) == 2


def test_get_probe_cache():
    experiment = r.Experiment(sample=make_sample(), probe=r.NeutronProbe(T=[1.0, 2.0], dT=0.01, L=4.75, dL=0.05))
    assert r.Material("Si").sld(compat.get_probe_cache(experiment))[0] == pytest.approx(2.07, abs=0.01)


def test_render_sample_and_get_rendered_slabs():
    slabs = compat.get_rendered_slabs(compat.render_sample(make_experiment()))
    np.testing.assert_array_equal(slabs, [[0, 100, 0], [3, 5, 0], [2, 4, 0], [0, 0.1, 0]])


def test_get_rendered_magnetism():
    slabs = Microslabs(1)
    slabs.add_magnetism(anchor=0, w=[10, 20], rhoM=[1, 2], thetaM=[270, 260])
    np.testing.assert_array_equal(compat.get_rendered_magnetism(slabs), [[10, 20], [1, 2], [270, 260]])


def test_set_amplitude_function():
    experiment = make_experiment()
    expected = experiment.reflectivity()[1]
    compat.set_amplitude_function(experiment, lambda _: (Q, 0 * Q + 0.5))
    experiment.update()
    np.testing.assert_allclose(experiment.reflectivity()[1], 0.25)
    compat.set_amplitude_function(experiment, None)
    experiment.update()
    np.testing.assert_array_equal(experiment.reflectivity()[1], expected)


@pytest.mark.parametrize("is_coherent", [None, False, True])  # None for a single sample
@pytest.mark.parametrize(("is_magnetic", "is_polarized"), [(False, False), (False, True), (True, True)])
def test_compute_unsmeared_reflectivity(is_coherent, is_magnetic, is_polarized):
    sample, probe = make_sample(r.Magnetism(rhoM=1, thetaM=240) if is_magnetic else None), make_probe(is_polarized)
    model = r.Experiment(sample=sample, probe=probe)
    if is_coherent is not None:
        samples = [sample, r.SLD("Si", rho=2)(0, 3) | r.air]
        model = r.MixedExperiment(samples=samples, ratio=[2, 1], probe=probe, coherent=is_coherent)
    np.testing.assert_allclose(probe.apply_beam(*compat.compute_unsmeared_reflectivity(model)), model.reflectivity())


@pytest.mark.parametrize("is_polarized", [False, True])
def test_update_calculation_grid(is_polarized):
    probe = make_probe(is_polarized)
    probe.oversampled_regions = [OversampledRegion(0.2, 0.3, 5)]
    compat.update_calculation_grid(probe)
    np.testing.assert_allclose(probe.calc_Q, [*Q, 0.2, 0.225, 0.25, 0.275, 0.3])


def test_set_calculation_grid():
    compat.set_calculation_grid(probe := make_probe(), 2 * Q)
    np.testing.assert_array_equal(probe.calc_Q, 2 * Q)


@pytest.mark.parametrize("is_polarized", [False, True])
def test_refl1d_calls_the_methods_that_shifted_probes_override(is_polarized):
    probe, expected = with_q_offset(make_probe(is_polarized)), make_probe()
    probe.q_offset.value = 5e-4
    for item in probe, expected:
        item.oversample(3)
    np.testing.assert_allclose(probe.calc_Q, expected.calc_Q + 5e-4)
    probe.q_offset.value = 0
    np.testing.assert_allclose(probe.calc_Q, expected.calc_Q)


def test_clear_polymer_solutions():
    arguments = 0.2, 0, 1, 0.05, 0, 20
    compat.clear_polymer_solutions()
    expected = polymer.SCFcache(*arguments)
    assert polymer.SCFcache(*arguments) is expected
    compat.clear_polymer_solutions()
    actual = polymer.SCFcache(*arguments)
    assert actual is not expected
    np.testing.assert_array_equal(actual, expected)


def test_get_formula():
    assert compat.get_formula(r.Material("SiO2", density=2.2)).atoms == formula("SiO2").atoms


@pytest.mark.parametrize(("build_mixture", "expected"), [(r.Mixture.bymass, True), (r.Mixture.byvolume, False)])
def test_has_mass_fractions(build_mixture, expected):
    assert compat.has_mass_fractions(build_mixture("Si", "Ni", 20)) is expected


@pytest.mark.parametrize("name", compat.COST_METHOD_NAMES)
def test_cost_calls_each_cost_method(name, monkeypatch):
    experiment = make_experiment()
    monkeypatch.setattr(experiment if hasattr(experiment, name) else experiment.probe, name, None)
    with pytest.raises(TypeError, match="not callable"):
        experiment.nllf()


def test_append_generations():
    values = np.random.default_rng(0).normal(size=(3, 4, 2))
    state = MCMCDraw(3, 3, 1, 2, 4, Ncr=3, thinning=1)
    compat.append_generations(state, values, -(values**2).sum(axis=2))
    _, points, log_probabilities = state.chains()
    np.testing.assert_array_equal(points, values)
    np.testing.assert_array_equal(log_probabilities, -(values**2).sum(axis=2))
