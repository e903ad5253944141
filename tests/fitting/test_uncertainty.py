"""Uncertainties, intervals and samples against known posteriors."""

import numpy as np
import pytest
from bumps.dream.stats import var_stats
from bumps.names import Curve, PoissonCurve
from refl1d.names import SLD, Experiment, FitProblem, air
from scipy.signal import lfilter
from scipy.stats import gamma, kstest, norm
from simulated_data import make_film_problem, simulate_probe

import refl1d_ml
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.inference import posterior_sampling
from refl1d_ml.inference.convergence import compute_convergence
from refl1d_ml.inference.error_scale import estimate_error_scale
from refl1d_ml.inference.likelihood import Likelihood
from refl1d_ml.inference.modes import Modes


@pytest.mark.parametrize("kind", ["unit", "scaled", "heteroscedastic", "correlated"])
def test_error_scale_gives_95_percent_coverage_in_a_linear_model(kind):
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 240)
    design = np.column_stack([np.ones_like(x), np.exp(-8 * x), np.sin(40 * x), np.cos(17 * x) * x])
    sensitivities, hits = np.linalg.pinv(design), []
    for _ in range(400):
        noise = rng.standard_normal(len(x))
        noise = {
            "unit": noise,
            "scaled": 3 * noise,
            "heteroscedastic": (1 + 6 * np.exp(-6 * x)) * noise,
            "correlated": lfilter([1], [1, -0.7], noise),
        }[kind]
        errors = sensitivities @ noise
        scale = estimate_error_scale(noise - design @ errors, sensitivities, [slice(0, len(x))])
        hits += list(np.abs(errors) < 1.96 * scale * np.linalg.norm(sensitivities, axis=1))
    assert 0.92 < np.mean(hits) < 0.98


def test_error_scale_applies_to_stderr_covariance_and_samples():
    problem = make_film_problem(noise=3)
    unscaled, scaled = (refl1d_ml.fit(problem, seed=0, error_scale=scale) for scale in (1, None))
    assert unscaled.error_scale == 1
    assert scaled.error_scale == pytest.approx(np.sqrt(scaled.chisq))
    np.testing.assert_allclose(scaled.stderr, scaled.error_scale * unscaled.stderr, rtol=1e-2)
    np.testing.assert_allclose(np.sqrt(np.diag(scaled.covariance)), scaled.stderr)
    assert f"{scaled.error_scale:.3g} times" in scaled.summary
    sampled = refl1d_ml.fit(problem, seed=0, samples=4000)
    np.testing.assert_allclose(sampled.samples.draw().points.std(axis=0), scaled.stderr, rtol=0.1)
    np.testing.assert_allclose((sampled.get_intervals() - scaled.get_intervals()).T / scaled.stderr, 0, atol=0.3)
    np.testing.assert_array_equal([statistics.best for statistics in var_stats(sampled.samples.draw())], sampled.x)


def test_intervals_are_two_sided_inside_and_one_sided_on_a_bound():
    problem = make_film_problem()
    problem.parameters[0].range(5.05, 20).value = 6
    problem.model_reset()
    result = refl1d_ml.fit(problem, seed=0)
    z = norm.ppf(0.95)
    expected = result.x[:, None] + result.stderr[:, None] * [[0, z], [-z, z], [-z, z]]
    np.testing.assert_allclose((result.get_intervals(0.9) - expected).T / result.stderr, 0, atol=0.01)
    with pytest.raises(refl1d_ml.InputError, match="got 95"):
        result.get_intervals(95)


def test_samples_of_a_refit_are_centered_on_the_best_fit():
    problem = make_film_problem(1300, q=np.linspace(0.009, 0.05, 1000))
    refl1d_ml.fit(problem, seed=1)
    result = refl1d_ml.fit(problem, seed=0, samples=2000)
    assert result.sampling["r_hat"] <= 1.05
    assert result.sampling["effective_sample_size"] >= 400
    np.testing.assert_allclose((result.samples.draw().points.mean(axis=0) - result.x) / result.stderr, 0, atol=0.3)


def test_samples_follow_the_reference_where_the_kernel_differs():
    problem = make_film_problem()
    result, evaluator = refl1d_ml.fit(problem, seed=0), build_evaluator(problem)
    # The sampler's kernel has a posterior that is 1.3 times too wide.
    likelihood = Likelihood(evaluator, evaluator.residual_transform.scale_errors(1.3))
    modes = Modes(evaluator.space.normalize(result.x[None]), np.zeros(1))
    sampler = posterior_sampling.PosteriorSampler(likelihood, 1.0, np.random.default_rng(0), lambda: False, len)
    samples = sampler.sample(modes, 4000)
    np.testing.assert_allclose(evaluator.space.denormalize(samples.points).std(axis=(0, 1)), result.stderr, rtol=0.08)


def build_ring_problem(width):
    """The posterior is the unit circle, with this radial σ."""
    x = np.arange(3.0)
    model = Curve(lambda x, a, b: np.array([np.hypot(a, b) - 1, 0, 0]), x, 0 * x, np.full(3, width), a=1, b=0)
    model.a.range(-2, 2), model.b.range(-2, 2)
    return FitProblem(model)


def test_samples_of_a_ring_are_uniform_in_angle_and_have_refl1d_log_probabilities():
    problem = build_ring_problem(0.05)
    result = refl1d_ml.fit(problem, seed=0, samples=100, error_scale=2)
    _, chains, log_probabilities = result.samples.chains()
    a, b = chains.reshape(-1, 2).T
    assert kstest(np.arctan2(a, b), "uniform", (-np.pi, 2 * np.pi)).statistic < 0.04
    assert np.hypot(a, b).std() == pytest.approx(0.1, rel=0.06)
    np.testing.assert_allclose(log_probabilities[0], [-problem.nllf(values) for values in chains[0]], atol=1e-3)


def test_samples_weigh_modes_of_unequal_width_by_their_mass():
    x = np.arange(3.0)
    model = Curve(lambda x, a: 0 * x + (a * (4 if a < 0 else 1)) ** 2, x, np.ones(3), np.full(3, 0.01), a=1)
    model.a.range(-2, 2)
    result = refl1d_ml.fit(FitProblem(model), seed=0, samples=100, error_scale=1)
    assert np.mean(result.samples.draw().points < 0) == pytest.approx(1 / 5, abs=0.03)


def test_samples_of_a_poisson_rate_follow_the_gamma_distribution():
    counts = np.array([0, 2, 1, 0, 1])
    model = PoissonCurve(lambda x, rate: 0 * x + rate, np.arange(5.0), counts, rate=1)
    model.rate.range(0, 20)
    result = refl1d_ml.fit(FitProblem(model), seed=0, samples=100, error_scale=1)
    assert kstest(result.samples.draw().points[:, 0], gamma(counts.sum() + 1, scale=1 / 5).cdf).statistic < 0.04


def test_exhausted_sampling_budget_gives_not_converged(monkeypatch):
    monkeypatch.setattr(posterior_sampling, "MAX_OPERATIONS", 1)
    result = refl1d_ml.fit(build_ring_problem(1e-4), seed=0, samples=100, error_scale=1)
    assert "not_converged" in [diagnostic.code for diagnostic in result.diagnostics]
    assert result.sampling["r_hat"] > 1.05


def test_convergence_statistics_match_an_autoregressive_process():
    chains = lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal((4000, 8, 1)), axis=0)
    r_hat, sample_size = compute_convergence(chains)
    assert r_hat < 1.01
    assert sample_size == pytest.approx(chains.size * 0.2 / 1.8, rel=0.15)
    chains[:, 0] += 5
    assert compute_convergence(chains)[0] > 1.3


@pytest.mark.parametrize(("relative_dr", "is_certain"), [(0.02, True), (1.5, False)])
def test_repeat_count_has_the_uncertainty_of_its_enumerated_posterior(relative_dr, is_certain):
    superlattice = (SLD("Ni", rho=9.4)(50, 4) | SLD("Ti", rho=-1.9)(40, 4)) * 10
    sample = SLD("Si", rho=2.07)(0, 3) | superlattice | air
    probe = simulate_probe(sample, relative_dr=relative_dr, noise=0.5, q=np.linspace(0.069, 0.072, 12))
    superlattice.repeat.range(2, 18).value = 3
    problem = FitProblem(Experiment(sample=sample, probe=probe))
    result = refl1d_ml.fit(problem, seed=0, error_scale=1)
    counts = np.arange(2, 19)
    costs = np.array([problem.nllf([count]) for count in counts])
    assert result.x[0] == counts[np.argmin(costs)]
    expected = np.sqrt(np.average((counts - result.x[0]) ** 2, weights=np.exp(costs.min() - costs)))
    assert result.stderr[0] == pytest.approx(expected, rel=0.15, abs=0.01)
    assert (expected < 0.01) == is_certain

    weights = np.exp(costs.min() - costs)
    values = refl1d_ml.fit(problem, seed=0, samples=100, error_scale=1).samples.draw().points
    np.testing.assert_allclose(np.mean(values == counts, axis=0), weights / weights.sum(), atol=0.02)
