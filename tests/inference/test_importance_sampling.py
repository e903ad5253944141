import numpy as np
import pytest
from bumps.names import Curve, FitProblem
from scipy.special import softmax
from scipy.stats import kstest, multivariate_t, norm, truncnorm

from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.inference import draws
from refl1d_ml.inference.chains import MetropolisKernel
from refl1d_ml.inference.importance_sampling import ImportanceSampler
from refl1d_ml.inference.laplace import approximate_log_volumes
from refl1d_ml.inference.likelihood import Likelihood
from refl1d_ml.inference.student_mixture import StudentMixture
from refl1d_ml.optimize.residual_statistics import _test_band

X = np.linspace(0, 1, 12)


def build_line_problem(low_slope):
    """A straight line, and the mean, covariance and integral of its untruncated likelihood."""
    y, design = np.random.default_rng(0).normal(1 + 0.2 * X, 0.1), np.column_stack([X, np.ones(len(X))]) / 0.1
    model = Curve(lambda x, a, b: a * x + b, X, y, np.full(len(X), 0.1), a=1, b=1)
    mean, (chisq,), *_ = np.linalg.lstsq(design, y / 0.1)
    covariance = np.linalg.inv(design.T @ design)
    model.a.range(low_slope(mean[0]), 3)
    model.b.range(-2, 4)
    return FitProblem(model), mean, covariance, np.log(2 * np.pi * np.sqrt(np.linalg.det(covariance))) - chisq / 2


def run_sampler(problem, minimum, compute_log_prior=None, round_count=5):
    evaluator = build_evaluator(problem)
    sampler = ImportanceSampler(
        Likelihood(evaluator, evaluator.residual_transform),
        compute_log_prior or (lambda points: -evaluator.prior.compute_cost(points)),
        evaluator.space.get_bounds(),
        evaluator.space.normalize(np.array([minimum])),
        np.random.default_rng(0),
    )
    for _ in range(round_count):
        sampler.run_round(600)
    points, log_weights = sampler.get_samples()
    return sampler.estimate_evidence(), evaluator.space.denormalize(points), softmax(log_weights)


@pytest.mark.parametrize("bound_offset", [-2.0, 0.0, 0.15])
def test_evidence_and_mean_of_truncated_linear_model_match_closed_form(bound_offset):
    problem, mean, covariance, log_integral = build_line_problem(lambda slope: slope + bound_offset)
    std, volume = np.sqrt(covariance[0, 0]), np.prod(np.ptp(problem.bounds(), axis=0))
    estimate, values, weights = run_sampler(problem, [mean[0] + max(bound_offset, 0), mean[1]])
    assert estimate.effective_sample_size > 1000
    assert estimate.log_evidence == pytest.approx(log_integral + np.log(norm.sf(bound_offset / std) / volume), abs=0.05)
    expected_slope = truncnorm.mean(bound_offset / std, np.inf, mean[0], std)
    assert weights @ values[:, 0] == pytest.approx(expected_slope, abs=0.1 * std)


def test_log_prior_weights_and_excludes_points():
    problem, mean, _, log_integral = build_line_problem(lambda _: -3)
    threshold = (mean[1] + 2) / 6  # the normalized intercept
    estimate, values, _ = run_sampler(problem, mean, lambda points: np.where(points[:, 1] > threshold, 1.5, -np.inf))
    assert estimate.log_evidence == pytest.approx(log_integral + 1.5 + np.log(0.5 / 36), abs=0.07)
    assert values[:, 1].min() >= mean[1]


def test_evidence_of_curved_posterior_matches_closed_form():
    """The shear b → b − a² has unit Jacobian, so the integral is that of two independent normal distributions."""
    stds = np.array([0.7, 0.1, 1e6])
    model = Curve(lambda x, a, b: np.array([a, b - a**2, 0]), X[:3], np.zeros(3), stds, a=0, b=0)
    model.a.range(-4, 4)
    model.b.range(-1, 17)
    estimate, values, weights = run_sampler(FitProblem(model), [0, 0], round_count=10)
    assert estimate.log_evidence == pytest.approx(np.log(2 * np.pi * 0.7 * 0.1 / (8 * 18)), abs=0.05)
    assert weights @ values[:, 1] == pytest.approx(0.7**2, rel=0.2)


@pytest.mark.parametrize(("bound_offset", "fraction"), [(-2.0, 1.0), (0.0, 0.5)])
def test_laplace_volume_of_linear_model_matches_closed_form(bound_offset, fraction):
    problem, mean, covariance, _ = build_line_problem(lambda slope: slope + bound_offset)
    evaluator = build_evaluator(problem)
    likelihood, bounds = Likelihood(evaluator, evaluator.residual_transform), evaluator.space.get_bounds()
    (log_volume,) = approximate_log_volumes(likelihood, evaluator.space.normalize(mean[None]), bounds[:, None])
    expected = fraction * 2 * np.pi * np.sqrt(np.linalg.det(covariance)) / evaluator.space.span.prod()
    assert log_volume == pytest.approx(np.log(expected), abs=0.02)


def test_component_has_moments_of_normal_distribution_truncated_by_range_and_constraint():
    rng, hessian = np.random.default_rng(0), np.array([[60.0, 20], [20, 30]])
    center, slack = np.array([0.1, 0.5]), np.array([0.05, 1.0, -0.5])
    mixture = StudentMixture.from_quadratics(
        center[None], np.zeros((1, 2)), hessian[None], np.array([[0.0, 0], [1, 1]]), slack[None, None]
    )
    x = rng.multivariate_normal(center, np.linalg.inv(hessian), 200_000)
    x = x[(x >= 0).all(axis=1) & (x <= 1).all(axis=1) & (slack[0] + (x - center) @ slack[1:] >= 0)]
    np.testing.assert_allclose(mixture.means[0], x.mean(axis=0), atol=0.005)
    np.testing.assert_allclose(mixture.compute_covariances()[0], np.cov(x.T), rtol=0.2)


def build_mixture(scale=1.0):
    covariances = scale**2 * np.array([[[1.0, 0.6], [0.6, 0.5]], [[0.3, 0.0], [0.0, 2.0]]])
    return StudentMixture.from_moments(np.array([[-1.0, 0.5], [1.5, 0.0]]), covariances)


@pytest.mark.parametrize("scale", [1.0, 1e-7])
def test_mixture_density_matches_scipy_for_wide_and_narrow_components(scale):
    mixture, weights = build_mixture(scale), np.array([0.3, 0.7])
    arrays = mixture.build_arrays(weights)
    points = draws.propose_independent(arrays, 500, np.random.default_rng(0))
    terms = np.log(weights[:, None]) + [
        multivariate_t.logpdf(points, mean, covariance, draws.DEGREES_OF_FREEDOM)
        for mean, covariance in zip(mixture.means, mixture.compute_covariances(), strict=True)
    ]
    log_densities, responsibilities = draws.compute_mixture_density(arrays, points)
    np.testing.assert_allclose(log_densities, np.logaddexp(*terms), atol=1e-4)
    np.testing.assert_allclose(responsibilities, softmax(terms, axis=0), atol=1e-4)


@pytest.mark.parametrize("log_threshold", [-50.0, 3.0, 50.0])  # mostly local, mixed and mostly independent steps
def test_metropolis_kernel_preserves_truncated_normal_distribution_under_mismatched_mixture(log_threshold):
    rng, bounds = np.random.default_rng(0), np.array([[-0.5, -np.inf], [2.0, np.inf]])
    marginals = [truncnorm(*limits) for limits in bounds.T]
    values = np.column_stack([marginal.rvs(10000, random_state=rng) for marginal in marginals])
    mixture = build_mixture().build_arrays(np.array([0.3, 0.7]))
    kernel = MetropolisKernel(lambda x: -np.sum(x**2, axis=1) / 2, bounds, mixture, values, log_threshold, 2.0)
    state = kernel.evaluate(values.copy())
    for _ in range(50):
        kernel.advance(state, rng)
    assert np.mean(state.values != values) > 0.95
    for column, marginal in zip(state.values.T, marginals, strict=True):
        assert kstest(column, marginal.cdf).pvalue > 1e-3


def test_band_p_value_is_uniform_for_white_noise_of_any_variance():
    powers = np.random.default_rng(0).normal(0, 3, (500, 2, 100)) ** 2
    p_values = [_test_band(list(pair), [np.ones(100)] * 2, 1 / 8)[0] for pair in powers]
    assert kstest(p_values, "uniform").pvalue > 0.01
