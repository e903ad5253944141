"""The Levenberg-Marquardt solver against SciPy, the termination criteria, and the search's handling of hard cases."""

import signal
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from model_catalog import simulate_problem
from refl1d.names import SLD, Experiment, FitProblem, QProbe, air
from scipy.optimize import least_squares
from simulated_data import make_film, make_film_problem, simulate_probe

import refl1d_ml
from refl1d_ml.fitting import driver
from refl1d_ml.forward.backends.kernels import binning
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.numerics import lm_step
from refl1d_ml.optimize import multistart
from refl1d_ml.optimize.continuation import RANDOM_START_SCHEDULES, ContinuationSchedules
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch
from refl1d_ml.optimize.population import Population
from refl1d_ml.optimize.residual_statistics import ResidualStatistics

NOISE = ResidualStatistics(chisq=1.0, misfit=1.0, misfit_std=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_lm_step_matches_least_squares_within_bounds(seed):
    rng, x = np.random.default_rng(seed), np.linspace(0, 3, 40)
    data = rng.uniform(-0.3, 1.3, 4)  # some of the minima lie on a bound

    def compute_rows(point):
        decay = np.exp(-point[1] * x)
        value = point[0] * decay + point[2] * np.sin(3 * x) + point[3] * np.cos(5 * x)
        return 30 * np.array([value, decay, -x * point[0] * decay, np.sin(3 * x), np.cos(5 * x)])

    data = compute_rows(data + np.array([0.5, 0, 0, 0]))[0] + rng.standard_normal(len(x))
    points, bounds = rng.random((1, 4)), np.array([np.zeros(4), np.ones(4)])
    expected = least_squares(
        lambda point: compute_rows(point)[0] - data, points[0], bounds=bounds, xtol=1e-14, ftol=1e-14
    )
    trials, normals, slacks = points.copy(), np.zeros((1, 5, 5)), np.zeros((1, 0, 5))
    states = np.zeros((1, lm_step.STATE_SIZE))
    states[0, lm_step.MERIT], states[0, lm_step.DAMPING] = np.inf, 1.0
    matrix_shape, index_shape = lm_step.get_workspace_shapes(4, 0)
    workspaces = np.empty(matrix_shape), np.empty(index_shape, int)
    for _ in range(100):
        rows = compute_rows(trials[0])
        rows[0] -= data
        terms = (trials, (rows @ rows.T)[None], slacks), (points, normals, slacks)
        if not lm_step.update_lm_batch(np.arange(1), *terms, states, bounds, 1e-12, workspaces):
            break
    np.testing.assert_allclose(points[0], expected.x, atol=1e-5)
    assert states[0, lm_step.MERIT] == pytest.approx(expected.cost, rel=1e-8)


def test_minimize_batch_matches_least_squares_on_refl1d():
    problem = make_film_problem()
    evaluator, start = build_evaluator(problem), problem.getp() * 1.02

    def compute_residuals(values):
        problem.setp(values)
        return problem.residuals()

    expected = least_squares(compute_residuals, start, bounds=problem.bounds())
    stages, space = make_refinement_stages(evaluator.residual_transform), evaluator.space
    points, costs = minimize_batch(evaluator, space.normalize(start[None]), stages, space.get_bounds())
    np.testing.assert_allclose(space.denormalize(points[0]), expected.x, rtol=1e-4)
    assert costs[0] == pytest.approx(expected.cost, rel=1e-4)


GRID_CASES = ["film", "oversampled", "back_reflection", "probe_set", "patches", "collinear", "canted"]


@pytest.mark.parametrize("name", GRID_CASES)
def test_fits_on_binned_data_end_at_the_minimum_of_all_data(name, monkeypatch):
    monkeypatch.setattr(binning, "MAX_NODE_FRACTION", np.inf)
    problem = simulate_problem(name)
    evaluator = build_evaluator(problem)
    space, stage = evaluator.space, ContinuationSchedules(evaluator).stages[-1]
    stage, bounds = replace(stage, tolerance=1e-5), space.get_bounds()
    true_point = space.normalize(problem.getp())[None]
    starts = np.vstack([true_point, space.sample_uniform(15, np.random.default_rng(0))])
    points, costs = minimize_batch(evaluator, starts, [stage], bounds, may_bin=True)
    expected = minimize_batch(evaluator, true_point, [stage], bounds)[1]
    assert evaluator._binned_model.runner.packed.data_indices.size < evaluator.data.size
    assert costs[0] == pytest.approx(expected[0], abs=0.1)
    np.testing.assert_allclose(costs, evaluator.compute_cost(points), rtol=1e-5)


def test_binning_keeps_the_hits_for_precise_data_at_a_critical_edge():
    film, q = SLD("film", rho=102.2, irho=1.04)(102, 3), np.linspace(0.008, 0.5, 1200)
    film.thickness.range(40, 105.1)
    film.material.rho.range(90, 122)
    experiment = Experiment(sample=SLD("substrate", rho=20)(0, 3.7) | film | air, probe=QProbe(q, 3e-4 + 0 * q))
    for parameter in film.interface, experiment.sample[0].interface:
        parameter.range(0.5, 12)
    experiment.probe.intensity.range(0.8, 1.2)
    experiment.probe.R = experiment.reflectivity()[1]
    experiment.probe.dR = 0.002 * experiment.probe.R
    evaluator = build_evaluator(FitProblem(experiment))
    schedules, space = ContinuationSchedules(evaluator), evaluator.space
    arguments = evaluator, space.sample_uniform(70, np.random.default_rng(0)), schedules.stages, space.get_bounds()
    mask = schedules.get_stage_mask(RANDOM_START_SCHEDULES, 70)
    expected, actual = (np.sum(minimize_batch(*arguments, stage_mask=mask, may_bin=b)[1] < 1) for b in (False, True))
    assert evaluator._binned_model
    assert actual > 0.8 * expected > 10


@pytest.mark.parametrize("name", GRID_CASES)
def test_probe_residuals_follow_oversampling(name):
    problem = simulate_problem(name)
    evaluator = build_evaluator(problem)
    point = evaluator.space.normalize(problem.getp())
    for model in problem.models:
        refl1d_ml.oversample_probe(model.probe, 2000)
    actual = evaluator.compute_probe_residuals(point)
    np.testing.assert_allclose(actual, evaluator.compute_reference_residuals(), atol=0.01)


def make_population(parameter_count, statistics, hit_count, last_improvement=0, cost=100.0, **options):
    """After `hit_count` starts have reached `cost`, and mutations have filled the count to `last_improvement`."""
    evaluator = SimpleNamespace(space=SimpleNamespace(parameter_count=parameter_count, coordinate_count=1))
    population = Population(evaluator, **{"fringe_count": 0, "is_guided": False} | options)
    batches = [(last_improvement - 1, 9 * cost, 0), (1, cost, 0)] if last_improvement else []
    with patch.object(ResidualStatistics, "from_point", return_value=statistics):
        for count, batch_cost, independent_count in [*batches, (hit_count, cost, hit_count)]:
            population.add_minima(np.zeros((count, 1)), np.full(count, batch_cost), independent_count, 0)
    return population


@pytest.mark.parametrize(
    ("fringe_count", "misfit", "hit_count", "last_improvement", "expected"),
    [
        (10, 1, 1, 0, 5 * 10**2),  # a minimum that was hit once
        (10, 1, 1000, 0, 8 * 10),  # hits do not lower the floor
        (150, 1, 1000, 0, 3 * 8 * 10),
        (10**6, 1, 1000, 0, 8 * 8 * 10),
        (10, 4, 1000, 0, 2 * 8 * 10),
        (10, 1e9, 1000, 0, 5 * 8 * 10),
        (10, 1, 1000, 400, 2.5 * 400),
    ],
)
def test_required_fit_count(fringe_count, misfit, hit_count, last_improvement, expected):
    population = make_population(
        10, replace(NOISE, misfit=misfit), hit_count, last_improvement, fringe_count=fringe_count
    )
    assert population.required_fit_count == expected


@pytest.mark.parametrize(("misfit", "has_wide_ranges", "expected"), [(1, False, 25), (1.2, False, 75), (1, True, 75)])
def test_misfit_or_wide_ranges_lengthen_a_search_with_the_general_network(misfit, has_wide_ranges, expected):
    population = make_population(20, replace(NOISE, misfit=misfit), 99, is_guided=True, has_wide_ranges=has_wide_ranges)
    assert population.required_fit_count == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parameter_count", "scale", "hit_count", "expected"),
    [(200, 1.0, 8, 125), (200, 1.0, 5, 40_000), (200, 2.0, 200, 3200), (40, 1.0, 200, 320)],
)
def test_repeated_fits_to_the_noise_end_a_search_only_with_many_parameters(parameter_count, scale, hit_count, expected):
    residuals = np.random.default_rng(1).standard_normal(500)
    residuals *= scale * np.sqrt((500 - parameter_count) / (residuals @ residuals))
    statistics = ResidualStatistics.from_residuals(residuals, parameter_count)
    count = make_population(parameter_count, statistics, hit_count, 50).required_fit_count
    assert count == pytest.approx(expected, rel=0.05)


def test_correlated_residuals_are_not_noise_at_any_scale():
    residuals = np.random.default_rng(0).standard_normal(400)
    assert ResidualStatistics.from_residuals(residuals, 3).is_noise
    assert not ResidualStatistics.from_residuals(0.1 * np.convolve(residuals, np.ones(5)), 3).is_noise


def test_population_needs_a_second_hit_to_confirm_a_misfit():
    evaluator = build_evaluator(make_film_problem())
    population, points = Population(evaluator, 0, is_guided=False), np.tile(evaluator.space.get_bounds()[1], (3, 1))
    population.add_minima(points, np.array([100.0, 200.0, 100.0]), independent_count=2, correlated_count=0)
    assert population.hit_count == 1
    assert not population.has_converged
    population.add_minima(points, np.array([100.1, 300.0, 300.0]), independent_count=2, correlated_count=0)
    assert population.hit_count == 2
    assert population.has_converged


class ConstantGenerator:
    draws_independent_samples = True

    def __init__(self, point):
        self.point = point

    def generate_starts(self, count, rng):
        return np.tile(self.point, (count, 1))


@pytest.mark.parametrize(
    ("misfit", "has_interchangeable_layers", "costs"),
    [
        (2, False, [100]),
        (2, True, [100, 120]),
        (20, False, [100, 100, 100]),
        (20, True, [100, 100, 100, 100]),
        (20, False, [100, 100, 120, 90, 90]),  # the general network's population is no evidence
        (20, False, [100, 100, 101.4, 100]),  # 101.4 is another minimum
    ],
)
def test_search_runs_populations_until_enough_of_them_agree(misfit, has_interchangeable_layers, costs):
    search = multistart.MultistartSearch(build_evaluator(make_film_problem()), np.random.default_rng(0))
    search.mutations.has_wide_ranges, search.mutations.has_interchangeable_layers = False, has_interchangeable_layers
    remaining_costs, statistics = list(costs), replace(NOISE, misfit=misfit)
    search._run_population = lambda _, generators: make_population(
        1, statistics, 999, cost=float(remaining_costs.pop(0)), is_guided=bool(generators)
    )
    assert search.run(search.points, [ConstantGenerator(None)])
    assert not remaining_costs


@pytest.mark.parametrize(("offset", "expected"), [(0, "settled"), (0.02, "unsettled")])
def test_lower_minimum_from_the_finish_needs_its_own_confirmation(offset, expected, monkeypatch):
    problem = make_film_problem()
    point = build_evaluator(problem).space.normalize(refl1d_ml.fit(problem, seed=0).x[None]) + offset

    def confirm_only_first_point(search, starts, generators):
        if len(search.archive):
            return False
        search.archive.add_minima(point, search.evaluator.compute_cost(point))
        return True

    monkeypatch.setattr(multistart.MultistartSearch, "run", confirm_only_first_point)
    assert refl1d_ml.fit(problem, seed=0).status == expected


@pytest.mark.parametrize("seed", range(4))
def test_network_that_is_sure_of_a_wrong_minimum_does_not_settle_there(seed):
    sample, truth = make_film(), SLD("Si", rho=2.07)(0, 3) | SLD("a", rho=6)(18, 2) | SLD("b", rho=1)(900, 30) | air
    sample["film"].thickness.range(0, 2000)
    sample["film"].material.rho.range(-2, 10)
    sample["film"].interface.range(0, 40)
    evaluator = build_evaluator(FitProblem(Experiment(sample=sample, probe=simulate_probe(truth))))
    unguided, guided = (multistart.MultistartSearch(evaluator, np.random.default_rng(seed)) for _ in range(2))
    unguided.run(evaluator.space.get_center()[None])
    wrong_point = unguided.archive.get_distinct_minima(2)[1]
    assert guided.run(wrong_point[None], [ConstantGenerator(wrong_point)])
    assert guided.costs[0] < 1.005 * unguided.costs[0]
    assert guided.fit_count > unguided.fit_count / 2


@pytest.mark.parametrize(("interrupt_after", "is_plain"), [(30, False), (200, True), (900, True)])
@pytest.mark.parametrize("is_signal", [True, False])
def test_interrupt_keeps_the_best_point_evaluated(interrupt_after, is_plain, is_signal, monkeypatch):
    costs = []
    if is_plain:  # a low-fidelity model leaves under 100 evaluations to refl1d
        monkeypatch.setattr(driver, "build_low_fidelity_model", lambda _: None)

    class RecordingExperiment(Experiment):
        def residuals(self):
            residuals = super().residuals()
            if len(costs) == interrupt_after:
                costs.append(np.inf)
                if not is_signal:
                    raise KeyboardInterrupt
                signal.raise_signal(signal.SIGINT)
            costs.append(residuals @ residuals / 2)
            return residuals

    model = simulate_problem("film").active_model
    problem = FitProblem(RecordingExperiment(sample=model.sample, probe=model.probe))
    problem.setp(problem.bounds()[1])
    result = refl1d_ml.fit(problem, seed=0)
    assert result.status == "stopped"
    assert result.nllf <= min(costs[:interrupt_after]) * (1 + 1e-9)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
