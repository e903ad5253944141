"""The log evidence against closed forms and quadrature."""

import json
import math
from itertools import pairwise

import numpy as np
import pytest
from bumps.names import Curve, FitProblem
from refl1d.names import SLD, Experiment, QProbe, air
from scipy.integrate import quad
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import refl1d_ml
from refl1d_ml.fitting.driver import FitCallbacks
from refl1d_ml.fitting.serialization import deserialize_result, serialize_result
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.inference.normalization import _integrate_scale, estimate_log_prior_mass

X = np.linspace(-1, 1, 30)
SIGMA = 0.05
DESIGN = np.column_stack([X, np.ones(len(X))])


def build_curve(function, noise=SIGMA, **values):
    y = np.random.default_rng(0).normal(function(X, **values), noise)
    return Curve(function, X, y, np.full(len(X), SIGMA), **values)


def integrate_line(y, sigma=SIGMA):
    """ln ∫ N(y; a x + b, sigma) da db over the plane."""
    _, (sum_squares,), *_ = np.linalg.lstsq(DESIGN, y)
    log_peak = -sum_squares / sigma**2 / 2 - len(y) * np.log(np.sqrt(2 * np.pi) * sigma)
    return log_peak + np.log(2 * np.pi * sigma**2) - np.linalg.slogdet(DESIGN.T @ DESIGN)[1] / 2


def check_evidence(problem, expected, error_scale=1.0):
    result = refl1d_ml.fit(problem, seed=0, evidence=True, error_scale=error_scale)
    assert 0 < result.log_evidence_error < 0.1
    assert result.log_evidence == pytest.approx(expected, abs=0.01 + 4 * result.log_evidence_error)
    return result


@pytest.mark.parametrize("error_scale", [1.0, 2.5])
def test_evidence_of_line_with_uniform_priors(error_scale):
    model = build_curve(lambda x, a, b: a * x + b, a=1, b=2)
    model.a.range(-5, 5), model.b.range(0, 30)
    check_evidence(FitProblem(model), integrate_line(model.y, SIGMA * error_scale) - np.log(300), error_scale)


def test_evidence_of_line_with_normal_priors():
    model = build_curve(lambda x, a, b: a * x + b, a=1, b=2)
    model.a.dev(0.5, mean=0.7), model.b.dev(0.01, mean=2.02)
    covariance = SIGMA**2 * np.eye(len(X)) + DESIGN @ np.diag([0.5**2, 0.01**2]) @ DESIGN.T
    check_evidence(FitProblem(model), multivariate_normal.logpdf(model.y, DESIGN @ [0.7, 2.02], covariance))


def test_constraint_renormalizes_prior():
    model = build_curve(lambda x, a, b: a * x + b, a=0.5, b=8)
    model.a.range(0, 10), model.b.range(0, 10)
    check_evidence(FitProblem(model, constraints=[model.a < model.b / 10]), integrate_line(model.y) - np.log(5))


def test_prior_mass_of_ordering_constraints_too_tight_for_plain_sampling():
    names = "abcdefghi"
    model = Curve(lambda x, a, b, c, d, e, f, g, h, i: a * x, X, X, np.ones(len(X)))
    parameters = [getattr(model, name).range(0, 1) for name in names]
    constraints = [lower < upper for lower, upper in pairwise(parameters)]
    evaluator = build_evaluator(FitProblem(model, constraints=constraints))
    point = evaluator.space.normalize(np.linspace(0.1, 0.9, len(names)))
    log_mass, error = estimate_log_prior_mass(evaluator, point, np.random.default_rng(0))
    assert error < 0.1
    assert log_mass == pytest.approx(-math.log(math.factorial(len(names))), abs=3 * error)


@pytest.mark.parametrize("noise", [0.2 * SIGMA, SIGMA, 4 * SIGMA])
def test_default_evidence_integrates_over_error_scale(noise):
    model = build_curve(lambda x, a, b: a * x + b, noise, a=1, b=2)
    model.a.range(-5, 5), model.b.range(0, 30)
    log_scales = np.linspace(0, 4, 4001)
    log_terms = [integrate_line(model.y, SIGMA * np.exp(value)) - value for value in log_scales]
    expected = logsumexp(log_terms, b=np.r_[0.5, np.ones(4000)] * 1e-3) - np.log(300)
    check_evidence(FitProblem(model), expected, None)


@pytest.mark.parametrize(("data_count", "cost"), [(5, 0.0), (5, 40.0), (5000, 3.0), (5000, 2499.0), (5000, 9000.0)])
def test_scale_integral_matches_quadrature(data_count, cost):
    def compute_log_term(scale):
        return -(data_count + 2) * np.log(scale) - cost / scale**2

    peak = max(1, np.sqrt(2 * cost / data_count))
    edges = [peak * (1 + 30 / data_count**0.5), peak, peak * (1 + 1 / data_count)]
    integral = quad(lambda s: np.exp(compute_log_term(s) - compute_log_term(peak)), 1, 1e3, points=edges, limit=500)[0]
    expected = np.log(integral) + compute_log_term(peak)
    assert _integrate_scale(np.array([cost]), data_count)[0] == pytest.approx(expected, abs=1e-3)


def test_evidence_sums_modes_of_unequal_width():
    """The slope sin(a) has six roots in the range of a, and the intercept b² or (10 b)² has two."""

    def function(x, a, b):
        return np.sin(a) * x + (b * (10 if b < 0 else 1)) ** 2

    model = build_curve(function, a=0.3, b=1.0)
    model.a.range(-1, 6 * np.pi - 1), model.b.range(-2, 2)
    slope, intercept = np.linalg.lstsq(DESIGN, model.y)[0]
    jacobian = 6 / np.sqrt(1 - slope**2) * 1.1 / (2 * np.sqrt(intercept))
    check_evidence(FitProblem(model), integrate_line(model.y) + np.log(jacobian / (24 * np.pi)))


def test_evidence_of_curved_degenerate_posterior():
    """Only a × b is determined. Its prior density is −ln(a b) on the unit square."""
    model = build_curve(lambda x, a, b, c: a * b * x + c, a=0.5, b=0.4, c=1)
    model.a.range(0, 1), model.b.range(0, 1), model.c.range(0, 2)
    slope = np.linalg.lstsq(DESIGN, model.y)[0][0]
    check_evidence(FitProblem(model), integrate_line(model.y) + np.log(-np.log(slope) / 2))


def simulate_probe(sample, relative_error):
    q = np.linspace(0.01, 0.08, 30)
    theory = Experiment(sample=sample, probe=QProbe(q, 0 * q)).reflectivity()[1]
    dr = relative_error * theory
    return QProbe(q, 0 * q, R=np.random.default_rng(0).normal(theory, dr), dR=dr)


def compute_log_likelihood(problem, values):
    problem.setp(np.array(values, float))
    (model,) = problem.models
    return norm.logpdf(model.probe.R, model.reflectivity()[1], model.probe.dR).sum()


def test_evidence_of_film_matches_quadrature_on_refl1d():
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=4)(150, 3) | air
    probe = simulate_probe(sample, 0.6)
    sample[1].thickness.range(10, 800)
    problem = FitProblem(Experiment(sample=sample, probe=probe))
    log_terms = [compute_log_likelihood(problem, [value]) for value in np.linspace(10, 800, 800)]
    result = check_evidence(problem, logsumexp(log_terms) - np.log(800))

    assert f"log evidence is {result.log_evidence:.2f}" in result.summary
    restored = deserialize_result(json.loads(json.dumps(serialize_result(result))), problem)
    assert (restored.log_evidence, restored.log_evidence_error) == (result.log_evidence, result.log_evidence_error)
    assert refl1d_ml.fit(problem, seed=0).log_evidence is None


def test_evidence_includes_hundreds_of_modes_of_weak_layer():
    """The thickness has a mode at every fringe. The search lists at most 96."""
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("weak", rho=2.12)(700, 3) | SLD("film", rho=4)(120, 4) | air
    probe = simulate_probe(sample, 0.15)
    sample[1].thickness.range(10, 20000)
    problem = FitProblem(Experiment(sample=sample, probe=probe))
    evaluator = build_evaluator(problem)
    costs = evaluator.compute_cost(evaluator.space.normalize(np.linspace(10, 20000, 20000)[:, None]))
    check_evidence(problem, logsumexp(-costs, b=1 / len(costs)) - np.log(np.sqrt(2 * np.pi) * probe.dR).sum())


def test_evidence_sums_over_repeat_count():
    bilayer = SLD("a", rho=2.5)(20, 1) | SLD("b", rho=1.8)(20, 1)
    sample = SLD("Si", rho=2.07)(0, 3) | bilayer * 4 | air
    probe = simulate_probe(sample, 0.4)
    sample[1].repeat.range(1, 8), probe.intensity.range(0.5, 1.5)
    problem = FitProblem(Experiment(sample=sample, probe=probe))
    assert problem.labels()[0].startswith("intensity")
    log_terms = [compute_log_likelihood(problem, [x, n]) for n in range(1, 9) for x in np.linspace(0.505, 1.495, 100)]
    check_evidence(problem, logsumexp(log_terms) - np.log(800))


def test_stopped_fit_has_no_evidence_and_says_so():
    model = build_curve(lambda x, a, b: a * x + b, a=1, b=2)
    model.a.range(-5, 5)
    result = refl1d_ml.fit(FitProblem(model), evidence=True, callbacks=FitCallbacks(should_stop=lambda: True))
    assert result.log_evidence is None
    assert "has no evidence" in result.summary
    with pytest.raises(refl1d_ml.InputError, match="evidence must be True or False; got 'yes'"):
        refl1d_ml.fit(FitProblem(model), evidence="yes")
