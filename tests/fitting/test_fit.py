"""`refl1d_ml.fit` on problems whose answer is known."""

import json

import bumps.names as bp
import numpy as np
import pytest
from bumps.fitproblem import load_problem
from model_catalog import MODEL_CATALOG, make_q_probe, simulate_problem
from refl1d.names import SLD, Experiment, FitProblem, Material, Parameter, air
from scipy.optimize import minimize

import refl1d_ml
from refl1d_ml.fitting.driver import FitCallbacks
from refl1d_ml.forward.parameter_space import ParameterSpace
from refl1d_ml.optimize import multistart


def randomize_parameters(problem, seed=0):
    space = ParameterSpace.from_problem(problem)
    problem.setp(space.denormalize(space.sample_uniform(1, np.random.default_rng(seed))[0]))
    return problem


def simulate_noisy_problem(experiment, noise=3):
    problem = FitProblem(experiment)
    np.random.seed(2)
    problem.simulate_data(noise)
    problem.model_update()
    return problem


@pytest.mark.parametrize("name", MODEL_CATALOG)
@pytest.mark.slow
def test_fit_reaches_minimum_from_random_start(name):
    problem = simulate_problem(name)
    # refl1d's own local fit from the true values is the answer to match.
    truth = problem.nllf()
    expected = min(truth, bp.fit(problem, method="lm", steps=20).fun) if name != "fitted_repeat_count" else truth
    result = refl1d_ml.fit(randomize_parameters(problem), seed=1, train=False)
    assert result.nllf <= expected + 0.1
    assert result.status == "settled"
    assert "with_q_offset" not in result.message
    assert result.on_kernel == (MODEL_CATALOG[name][1] != "reference") == ("slow_evaluator" not in result.message)
    np.testing.assert_array_equal(problem.getp(), result.x)
    assert result.chisq == pytest.approx(problem.chisq(), rel=1e-12)


@pytest.mark.parametrize(
    "name", ["polymer_film", "three_contrasts", "bilayer", "metal_stack", "four_angles", "brush", "spin_valve"]
)
@pytest.mark.slow
def test_real_problems_are_solved(shared, name):
    problem = load_problem(shared / "problems" / f"{name}.py")
    result = refl1d_ml.fit(randomize_parameters(problem), seed=3)
    assert problem.chisq() <= 1.01 * json.loads((shared / "problems" / "best.json").read_text())[name]
    assert result.on_kernel
    assert result.status == "settled"


def test_unscaled_stderr_matches_bumps_covariance():
    problem = simulate_problem("film")
    result = refl1d_ml.fit(problem, seed=0, error_scale=1)
    np.testing.assert_allclose(result.stderr, np.sqrt(np.diag(problem.cov(result.x))), rtol=0.01)


def test_unconstrained_parameter_has_stderr_of_its_range():
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("twin", rho=5)(10, 4) | SLD("film", rho=5)(200, 4) | air
    sample["twin"].thickness.range(5, 17)
    sample["film"].thickness.range(20, 1000)
    result = refl1d_ml.fit(simulate_noisy_problem(Experiment(sample=sample, probe=make_q_probe())), seed=0)
    np.testing.assert_allclose(result.stderr, 12 / np.sqrt(12), rtol=0.01)


def test_nonlinear_constraint_matches_slsqp():
    problem = simulate_problem("film")
    sample = problem.active_model.sample
    problem.constraints = [sample["film"].interface * sample["cap"].thickness <= 200]
    result = refl1d_ml.fit(randomize_parameters(problem), seed=0)
    assert 200 - 1e-3 < sample["film"].interface.value * sample["cap"].thickness.value <= 200
    space = ParameterSpace.from_problem(problem)

    def evaluate_at(u, read):
        problem.setp(space.low + u * space.span)
        return read()

    slack = {"type": "ineq", "fun": lambda u: evaluate_at(u, lambda: 200 - float(problem.constraints[0].a))}
    start = space.normalize(result.x)[:-1] * 0.999
    expected = minimize(
        lambda u: evaluate_at(u, problem.model_nllf) / 100, start, bounds=[(0, 1)] * len(start), constraints=slack
    )
    assert result.nllf <= 100 * expected.fun + 0.01


def test_fit_can_end_far_outside_normal_prior():
    problem = simulate_problem("film")
    rho = problem.active_model.sample["film"].material.rho
    rho.dev(0.1, mean=5)
    problem.model_reset()
    refl1d_ml.fit(problem, seed=0)
    assert rho.value == pytest.approx(6, abs=0.1)


def test_parameters_on_a_bound_are_named():
    problem = simulate_problem("uniform_resolution")
    problem.active_model.sample["film"].interface.range(1, 5).value = 3
    problem.model_reset()
    result = refl1d_ml.fit(problem, seed=0)
    assert result.at_bounds == ("film interface",)
    assert "film interface" in result.message


def test_small_value_in_wide_range_is_not_at_bound():
    problem = simulate_problem("film")
    problem.active_model.probe.background.range(0, 1)
    problem.model_reset()
    result = refl1d_ml.fit(problem, seed=0)
    assert result.x[0] > 2 * result.stderr[0]
    assert "background curve" not in result.at_bounds


def test_experiment_without_fit_problem_is_refused():
    for call in (refl1d_ml.fit, refl1d_ml.use):
        with pytest.raises(refl1d_ml.InputError, match="Pass FitProblem"):
            call(simulate_problem("film").active_model)


def test_stopped_sampling_keeps_status_settled(monkeypatch):
    monkeypatch.setattr("refl1d_ml.progress.MESSAGE_INTERVAL", 0)
    messages = []
    callbacks = FitCallbacks(lambda: any("Sampling" in message for message in messages), on_message=messages.append)
    result = refl1d_ml.fit(simulate_problem("film"), samples=10**6, seed=0, callbacks=callbacks)
    assert result.status == "settled"
    assert result.samples is None
    assert "Sampling was stopped" in result.message
    assert any(message.startswith("Searching: chisq") for message in messages)


def test_degenerate_minima_are_listed_and_sampled():
    root = Parameter(12, name="root").range(-20, 20)
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=5)(root**2, 4) | air
    sample[1].material.rho.range(3, 7)
    result = refl1d_ml.fit(
        simulate_noisy_problem(Experiment(sample=sample, probe=make_q_probe())), seed=0, samples=4000
    )
    index = result.labels.index("root")
    assert sorted(round(solution.x[index]) for solution in result.solutions) == [-12, 12]
    assert 0.3 < np.mean(result.samples.draw().points[:, index] > 0) < 0.7


def test_unique_minimum_is_listed_once():
    assert len(refl1d_ml.fit(simulate_problem("film"), seed=0).solutions) == 1


def test_fit_finds_narrow_global_minimum():
    x = np.linspace(0, 1, 200)
    curve = bp.Curve(lambda x, f, a: a * np.sin(f * x), x, np.sin(130 * x), np.full(200, 0.1), f=3, a=0.5)
    curve.f.range(0, 150)
    curve.a.range(0, 2)
    result = refl1d_ml.fit(bp.FitProblem(curve), seed=0)
    assert dict(zip(result.labels, result.x, strict=True)) == pytest.approx({"f": 130, "a": 1}, abs=1e-3)
    assert not result.on_kernel
    assert not result.has_curves


def test_fit_minimizes_scalar_costs():
    counts = np.random.default_rng(0).poisson(4.0, 50)
    curve = bp.PoissonCurve(lambda x, rate: rate + 0 * x, np.arange(50.0), counts, rate=1)
    curve.rate.range(0.1, 20)
    result = refl1d_ml.fit(bp.FitProblem(curve), seed=0)
    assert result.x[0] == pytest.approx(counts.mean(), rel=1e-3)
    assert result.stderr[0] == pytest.approx(np.sqrt(counts.mean() / 50), rel=0.02)

    rosenbrock = bp.PDF(lambda a, b: (1 - a) ** 2 + 20 * (b - a**2) ** 2 - 5, a=0, b=0)
    for parameter in (rosenbrock.a, rosenbrock.b):
        parameter.range(-2, 2)
    np.testing.assert_allclose(refl1d_ml.fit(bp.FitProblem(rosenbrock), seed=0).x, [1, 1], atol=5e-3)


@pytest.mark.slow
def test_seed_repeats_fit_for_any_thread_count():
    first, second = (
        refl1d_ml.fit(randomize_parameters(simulate_problem("canted")), seed=7, samples=500, threads=n) for n in (1, 3)
    )
    np.testing.assert_array_equal(first.x, second.x)
    np.testing.assert_array_equal(first.samples.draw().points, second.samples.draw().points)


@pytest.mark.parametrize("check_count", [0, 3, 6])
def test_stopped_fit_does_not_increase_cost(check_count):
    problem = simulate_problem("repeats")
    refl1d_ml.fit(problem, seed=0)
    for start in (problem.getp(), randomize_parameters(problem).getp()):
        before, remaining_checks = problem.nllf(start), iter(range(check_count))
        result = refl1d_ml.fit(
            problem,
            seed=1,
            callbacks=FitCallbacks(
                should_stop=lambda remaining_checks=remaining_checks: next(remaining_checks, None) is None
            ),
        )
        assert result.status == "stopped"
        assert problem.nllf() == result.nllf <= before


def test_ctrl_c_keeps_the_best_point():
    problem, reported_costs = randomize_parameters(simulate_problem("film")), []

    def interrupt(fits, x, nllf):
        reported_costs.append(nllf)
        raise KeyboardInterrupt

    result = refl1d_ml.fit(problem, seed=0, callbacks=FitCallbacks(on_progress=interrupt))
    assert result.status == "stopped"
    assert result.nllf <= reported_costs[0]


def make_misspecified_problem():
    """One layer for the data of a superlattice: many minima, none of which fits."""
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=5)(100, 4) | air
    sample[1].thickness.range(20, 5000)
    sample[1].material.rho.range(-2, 10)
    return FitProblem(Experiment(sample=sample, probe=simulate_problem("repeats").active_model.probe))


def test_exhausted_budget_gives_status_unsettled_and_no_training(monkeypatch, registry_home):
    monkeypatch.setattr(multistart, "MAX_POPULATION_OPERATIONS", 1)
    result = refl1d_ml.fit(make_misspecified_problem(), net="none", seed=0)
    assert result.status == "unsettled" == result.diagnostics[0].code
    assert "refl1d-ml train" in result.message
    assert not registry_home.exists()


@pytest.mark.parametrize("shift", [0, 6e-4, -9e-4])
def test_q_shift_is_reported_but_not_fitted(shift):
    problem = simulate_problem("film")
    probe = problem.active_model.probe
    probe.Q = probe.Q - shift
    probe._apply_oversamplings()
    result = refl1d_ml.fit(problem, seed=0)
    assert result.q_shift == pytest.approx(shift, abs=5e-5)
    assert ("with_q_offset" in result.message) == bool(shift)
    assert result.chisq == pytest.approx(problem.chisq())


def test_fitted_offset_is_reported_as_q_shift():
    problem = simulate_problem("q_offset_in_log")
    result = refl1d_ml.fit(randomize_parameters(problem), seed=0)
    assert result.q_shift == pytest.approx(problem.active_model.probe.q_offset.value)
    assert result.q_shift == pytest.approx(4e-4, abs=1e-4)


def test_samples_follow_the_closed_form_posterior_of_a_linear_parameter():
    probe = make_q_probe()
    probe.intensity.range(0.5, 1.5)
    probe.background.dev(2e-8)
    problem = simulate_noisy_problem(Experiment(sample=SLD("Si", rho=2.07)(0, 3) | air, probe=probe))
    probe.intensity.value, probe.background.value = 1, 0
    problem.model_update()
    design = np.vstack(
        [np.column_stack([1 + 0 * probe.Q, problem.active_model.reflectivity()[1]]) / probe.dR[:, None], [5e7, 0]]
    )
    mean = np.linalg.lstsq(design, np.append(probe.R / probe.dR, 5), rcond=None)[0]
    sigma = np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    result = refl1d_ml.fit(problem, seed=0, samples=20000, error_scale=1)
    points = result.samples.draw().points
    assert len(points) >= 20000
    np.testing.assert_allclose((points.mean(axis=0) - mean) / sigma, 0, atol=0.1)
    np.testing.assert_allclose(result.stderr, sigma, rtol=0.08)


def test_samples_obey_constraints():
    problem = simulate_problem("priors_and_constraints")
    result = refl1d_ml.fit(problem, seed=0, samples=3000)
    points = dict(zip(result.labels, result.samples.draw().points.T, strict=True))
    assert 230 < (points["film interface"] * points["cap thickness"]).max() <= 240 * (1 + 1e-6)


def test_seed_sets_starting_values_for_another_fitter():
    problem = simulate_problem("film")
    truth = problem.chisq()
    refl1d_ml.seed(randomize_parameters(problem))
    bp.fit(problem, method="amoeba", steps=5)
    assert problem.chisq() <= truth


def _remove_data(problem):
    problem.active_model.probe.R = None


def _fix_all_parameters(problem):
    for parameter in problem.parameters:
        parameter.fixed = True


def _set_probe_value(name, value):
    return lambda problem: getattr(problem.active_model.probe, name).__setitem__(11, value)


def _add_excess_repeats(problem):
    sample = problem.active_model.sample
    sample.insert(1, sample[1:3] * 10**7)


def _add_excess_points(problem):
    problem.active_model.probe.Q = np.linspace(0.01, 0.2, 300_000)


def _add_infeasible_constraint(problem):
    problem.constraints = [problem.active_model.sample["film"].thickness > 1000]


@pytest.mark.filterwarnings("ignore:Unsatisfied constraints")
@pytest.mark.parametrize(
    ("corrupt_problem", "message"),
    [
        (_remove_data, "no data in model 1"),
        (_add_excess_repeats, "slabs, and the limit is 20000"),
        (_add_excess_points, "300000 points, and the limit"),
        (lambda problem: problem.parameters[0].range(0, 0), "range of 'background curve' is empty"),
        (lambda problem: setattr(problem.active_model.sample[0], "material", Material("Si")), "need a wavelength"),
        (_fix_all_parameters, "no free parameter"),
        (_set_probe_value("dR", 0), "dR is 0 at point 12"),
        (_set_probe_value("R", np.nan), "R is NaN at point 12"),
        (_set_probe_value("dR", np.inf), "dR is inf at point 12"),
        (_set_probe_value("dQ", np.nan), "dQ is NaN at point 12"),
        (lambda problem: setattr(problem.active_model.probe, "dR", None), "no error bars"),
        (lambda problem: setattr(problem.active_model.sample[0].material.rho, "fixed", False), "'Si rho' has neither"),
        (_add_infeasible_constraint, r"satisfy: \(film thickness > 1000"),
    ],
)
def test_invalid_problem_is_refused_and_unchanged(corrupt_problem, message):
    problem = simulate_problem("film")
    corrupt_problem(problem)
    problem.model_reset()
    before = problem.getp()
    with pytest.raises(refl1d_ml.InputError, match=message):
        refl1d_ml.fit(problem)
    np.testing.assert_array_equal(problem.getp(), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("net", "cnn"), ("samples", -1), ("samples", 2.5), ("samples", 10**12), ("threads", -1), ("threads", 0)],
        *[("threads", 1.5), ("seed", -1), ("seed", "7"), ("error_scale", 0), ("error_scale", np.nan)],
    ],
)
def test_invalid_argument_is_named_with_its_value(name, value):
    with pytest.raises(refl1d_ml.InputError, match=f"{name} must be .*; got {value!r}"):
        refl1d_ml.fit(simulate_problem("film"), **{name: value})


def test_starts_of_wrong_shape_are_refused():
    with pytest.raises(refl1d_ml.InputError, match=r"starts must have shape .* got shape \(1, 2\)"):
        refl1d_ml.fit(simulate_problem("film"), starts=[1, 2])
