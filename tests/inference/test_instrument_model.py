"""The instrument's linear terms, against explicit least squares and refl1d's own curves."""

from dataclasses import replace

import numpy as np
import pytest
from magnetic_films import build_stack, get_probes
from refl1d.names import SLD, Experiment, FitProblem, NeutronProbe, PolarizedQProbe, ProbeSet, QProbe
from scipy.stats import multivariate_normal

from refl1d_ml.fitting.smearing import compute_smeared_curves
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.inference.channel_terms import (
    BACKGROUND_QUANTILE,
    SCALE_STD,
    UNKNOWN_LEAKAGE_MEAN,
    UNKNOWN_LEAKAGE_STD,
    Efficiencies,
)
from refl1d_ml.inference.instrument_model import (
    GrossError,
    InstrumentModel,
    compute_score_test,
)
from refl1d_ml.proximity.simulation import measure, polarized_probe


def build_model(evaluator, point):
    return InstrumentModel.from_point(evaluator, point, Efficiencies(), compute_smeared_curves)


def simulate_measurement(compute_factor=np.ones_like):
    """The evaluator of data that are multiplied by a function of Q, and the true point."""
    problem = FitProblem(Experiment(sample=build_stack(), probe=polarized_probe(1e-6)))
    values = problem.getp()
    measure(problem, seed=0)
    for probe in get_probes(problem):
        probe.R = probe.R * compute_factor(probe.Q)
    problem.model_update()
    evaluator = build_evaluator(problem)
    return evaluator, evaluator.space.normalize(values)


def test_cost_and_occam_factor_give_the_marginal_normal_density():
    inner, point = simulate_measurement()
    model = replace(build_model(inner, point), efficiencies=Efficiencies(1, 1))
    evaluator = model.wrap_evaluator(inner)
    changes = list(np.vstack([model.ordinary_changes, *model.gross_changes.values()]))
    for index, dataset in enumerate(inner.datasets):
        mask, (down, up) = np.repeat(np.arange(2) == index, len(dataset.q)), model.reflectivity.reshape(2, -1)
        background = np.quantile(np.hypot(dataset.r, dataset.dr), BACKGROUND_QUANTILE)
        changes += [mask * term for term in (0.05 * model.reflectivity, background, 1e-3 * np.tile(up - down, 2))]
    columns, residuals = changes * inner.weight, (inner.data - model.reflectivity) * inner.weight
    expected = multivariate_normal(cov=np.eye(len(residuals)) + columns.T @ columns).logpdf(residuals)
    (log_occam_factor,) = evaluator.compute_log_occam_factors(point[None], inner.residual_transform)
    actual = log_occam_factor - evaluator.compute_cost(point[None])[0] - len(residuals) / 2 * np.log(2 * np.pi)
    assert actual == pytest.approx(expected, abs=0.05)  # the fitted scale also multiplies the other terms
    fitted = (inner.data - evaluator.compute_reflectivity(point[None])[0]) * inner.weight
    np.testing.assert_allclose(fitted, evaluator.compute_residuals(point), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_score_test_equals_the_refit_of_a_linear_model(seed):
    rng = np.random.default_rng(seed)
    design, data = rng.normal(size=(30, 6)), rng.normal(size=30)
    jacobian, changes = design[:, :4].T, design[:, 4:].T
    plain, (plain_chisq,), *_ = np.linalg.lstsq(jacobian.T, data)
    full, (full_chisq,), *_ = np.linalg.lstsq(design, data)
    covariance = np.linalg.inv(jacobian @ jacobian.T)
    test = compute_score_test(plain @ jacobian - data, changes, jacobian @ changes.T, covariance, 0.0)
    assert test.reduction == pytest.approx(plain_chisq - full_chisq)
    np.testing.assert_allclose(plain + test.response @ full[4:], full[:4])
    np.testing.assert_allclose(test.covariance, np.linalg.inv(design.T @ design)[4:, 4:])


@pytest.mark.parametrize("footprint_q", [0.001, 0.018])
def test_score_tests_detect_only_a_wrong_footprint(footprint_q):
    inner, point = simulate_measurement(lambda q: np.minimum(q / footprint_q, 1))
    tests = build_model(inner, point).compute_score_tests(inner, point, inner.residual_transform)
    assert tests[()].reduction == 0
    assert (tests[GrossError.FOOTPRINT,].reduction > 100) == (footprint_q > 0.01)


@pytest.mark.parametrize("q_offset", [0, 3e-4])
@pytest.mark.parametrize("has_spin_flip", [False, True])
def test_instrument_cost_and_gradient_match_explicit_least_squares(has_spin_flip, q_offset):
    rng, sample = np.random.default_rng(0), build_stack()
    sample["magnet"].magnetism.thetaM.value = 240
    grids = [np.linspace(0.01, 0.1, 150) + q_offset * (index == 0) for index in range(4)]
    sources = {0: [2, 1], 1: [3, 0], 2: [0, 3], 3: [1, 2]} if has_spin_flip else {0: [3], 3: [0]}
    probes = [QProbe(q, q / 100, dR=q, background=1e-6) if i in sources else None for i, q in enumerate(grids)]
    experiment = Experiment(sample=sample, probe=PolarizedQProbe(probes))
    for index in sources:
        theory = experiment.reflectivity()[index][1]
        probes[index].R, probes[index].dR = theory * rng.normal(1.03, 0.02, 150) + 1e-6, 0.02 * theory
    problem = FitProblem(experiment)
    inner = build_evaluator(problem)
    point = inner.space.normalize(problem.getp() + 0.01)
    (reflectivity,) = inner.compute_reflectivity(point[None]).astype(float)
    model = InstrumentModel(Efficiencies(), reflectivity, np.empty((0, len(reflectivity))), {})
    evaluator = model.wrap_evaluator(inner)

    def compute_expected_cost(point):
        problem.setp(inner.space.denormalize(point))
        curves, cost = experiment.reflectivity(), 0.0
        for index, source_indices in sources.items():
            probe, (q, theory) = probes[index], curves[index]
            leaked = [np.interp(q, *curves[source], left=np.nan, right=np.nan) - theory for source in source_indices]
            leaked = np.nan_to_num(leaked)
            background = np.full(150, np.quantile(np.hypot(probe.R, probe.dR), BACKGROUND_QUANTILE))
            columns = np.array([SCALE_STD * theory, background, *UNKNOWN_LEAKAGE_STD * leaked])
            residuals = (probe.R - theory - UNKNOWN_LEAKAGE_MEAN * leaked.sum(axis=0)) / probe.dR
            design = np.vstack([(columns / probe.dR).T, np.eye(len(columns))])
            cost += np.linalg.lstsq(design, np.append(residuals, np.zeros(len(columns))))[1][0] / 2
        return cost

    assert evaluator.compute_cost(point[None])[0] == pytest.approx(compute_expected_cost(point), rel=1e-4)
    steps = 1e-5 * np.eye(len(point))[inner.space.parameter_slice]
    expected = [(compute_expected_cost(point + step) - compute_expected_cost(point - step)) / 2e-5 for step in steps]
    (normal,), _ = evaluator.compute_normal_equations(point[None], inner.residual_transform)
    np.testing.assert_allclose(normal[1:, 0][inner.space.parameter_slice], expected, atol=2e-3 * np.abs(expected).max())


def test_model_matches_refl1d_with_another_resolution_and_leaves_probes_unchanged():
    def build_problem(resolution):
        return FitProblem(Experiment(sample=build_stack(), probe=polarized_probe(1e-7, resolution)))

    def compute_curve(problem):
        return np.hstack([r for _, r in problem.active_model.reflectivity()[::3]])

    problem = build_problem(5e-4)
    measure(problem, seed=0)
    evaluator, original = build_evaluator(problem), compute_curve(problem)
    model = build_model(evaluator, evaluator.space.normalize(problem.getp()))
    for change, factor in zip(model.ordinary_changes, (0.8, 1.25), strict=False):
        expected = build_problem(factor * 5e-4)
        expected.setp(problem.getp())
        np.testing.assert_allclose(original + change, compute_curve(expected), rtol=1e-6)
    problem.model_update()
    np.testing.assert_array_equal(compute_curve(problem), original)


@pytest.mark.parametrize("is_back", [False, True])
def test_model_follows_q_shift_and_separates_models(is_back):
    sample = build_stack()
    parts = [NeutronProbe(T=np.linspace(*limits, 150), dT=0.01, L=4.75, dL=0.02) for limits in ((0.2, 1.2), (1, 2.5))]
    for part in parts:
        part.back_reflectivity = is_back
    unpolarized = SLD("Si", rho=2)(0, 3) | SLD("film", rho=4)(80, 3) | SLD("D2O", rho=6.3)
    models = [Experiment(sample=sample, probe=polarized_probe(1e-7)), Experiment(unpolarized, ProbeSet(parts))]
    evaluator = build_evaluator(FitProblem(models), needs_data=False)
    point = evaluator.space.with_q_shift(evaluator.space.get_center(), 6e-4)
    model = build_model(evaluator, point)
    is_first = np.arange(len(evaluator.data)) < 512
    assert not model.ordinary_changes[0, ~is_first].any()
    assert not model.ordinary_changes[1, is_first].any()
    integration_errors = model.ordinary_changes[4:6].sum(axis=0) / model.reflectivity
    for model_errors in integration_errors[is_first], integration_errors[~is_first]:
        assert 0 < np.median(np.abs(model_errors)) < 2e-3  # an ignored shift would give about 4%


@pytest.mark.parametrize("shift", [-9e-4, 9e-4])
def test_model_is_finite_at_a_shift_far_beyond_the_resolution(shift):
    q = np.linspace(0.01, 0.1, 90)
    sample = SLD("Si", rho=2)(0, 3) | SLD("film", rho=4)(80, 3) | SLD("D2O", rho=6.3)
    sample["film"].thickness.pm(10)
    evaluator = build_evaluator(FitProblem(Experiment(sample, QProbe(q, q / 1000))), needs_data=False)
    model = build_model(evaluator, evaluator.space.with_q_shift(evaluator.space.get_center(), shift))
    assert np.abs(model.ordinary_changes / model.reflectivity).max() < 1
