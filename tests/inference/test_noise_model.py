"""`NoiseModel`, `Hypothesis` and `MinimaArchive`, against dense linear algebra and closed forms."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from simulated_data import make_film, make_problem, simulate_probe

from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.residual_transform import Correlation, ResidualTransform
from refl1d_ml.inference import noise_model
from refl1d_ml.inference.hypothesis import Hypothesis, Term, compare_hypotheses
from refl1d_ml.inference.noise_model import NoiseModel
from refl1d_ml.inference.normalization import ScalePrior
from refl1d_ml.optimize.minima_archive import MinimaArchive


def fit_hypothesis(distort=lambda q: 1.0, seed=0, **options):
    probe = simulate_probe(sample := make_film(), seed=seed)
    probe.R = probe.R * distort(probe.Q)
    evaluator = build_evaluator(problem := make_problem(sample, probe), 1)
    start = evaluator.space.normalize(problem.getp())
    hypothesis = Hypothesis(
        "film", evaluator, NoiseModel.from_fit(evaluator, start, evaluator.space.get_bounds()), **options
    )
    hypothesis.fit_from(start[None])
    return hypothesis


def test_kernel_whitens_residuals_and_derivatives():
    evaluator, rng = fit_hypothesis().evaluator, np.random.default_rng(0)
    count, points = len(evaluator.data), evaluator.space.sample_uniform(3, rng)
    vectors = np.linalg.qr(rng.normal(size=(count, 5)))[0].T * rng.random((5, 1))
    transform = ResidualTransform(
        *evaluator.residual_transform.stack_arrays(), (Correlation(slice(0, count), vectors),)
    )
    expected = evaluator.compute_jacobian(points) @ (np.eye(count) - vectors.T @ vectors)
    np.testing.assert_allclose(evaluator.compute_jacobian(points, transform), expected, atol=1e-5 * abs(expected).max())


def test_marginal_likelihood_equals_dense_normal_density():
    rng, amplitudes = np.random.default_rng(0), np.array([0.7, 0.2, 1.5])
    curves = [
        noise_model._Curve(
            rng.normal(size=(size, 4)), rng.random((size, 2)), 0.1, rng.normal(size=(size, 3)), np.full(3, 2)
        )
        for size in (12, 9)
    ]
    columns = np.vstack([curve.columns for curve in curves])

    def compute_log_density(amplitudes):
        covariance = columns[:, 1:] @ columns[:, 1:].T
        for curve, part in zip(curves, (slice(0, 12), slice(12, 21)), strict=True):
            covariance[part, part] += np.diag(curve.variances @ amplitudes[:2] ** 2 + 0.1)
            covariance[part, part] += amplitudes[2] ** 2 * curve.basis @ curve.basis.T
        return multivariate_normal(cov=covariance).logpdf(columns[:, 0]) + 21 / 2 * np.log(2 * np.pi)

    log_likelihood, (observed, expected, _) = noise_model._evaluate_amplitudes(curves, amplitudes)
    assert log_likelihood == pytest.approx(compute_log_density(amplitudes))
    gradient = [(compute_log_density(amplitudes * np.exp(step)) - log_likelihood) / 1e-6 for step in 1e-6 * np.eye(3)]
    assert observed - expected == pytest.approx(gradient, abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_counting_noise_is_white(seed):
    noise = fit_hypothesis(seed=seed).noise
    assert noise.is_white
    assert noise.error_scale == pytest.approx(1, abs=0.2)


def test_smooth_error_is_a_discrepancy_and_does_not_bias_the_thickness():
    clean, distorted = fit_hypothesis(), fit_hypothesis(lambda q: 1 + 0.15 * np.sin(3 * np.log(q)))
    assert not distorted.noise.is_white
    assert distorted.noise.error_scale == pytest.approx(1, abs=0.2)
    assert 0.05 < distorted.noise.discrepancy < 0.25
    actual, expected = (item.evaluator.space.denormalize(item.best_point)[2] for item in (distorted, clean))
    assert actual == pytest.approx(expected, abs=0.5)


def test_scale_prior_changes_the_evidence_by_its_density():
    uniform, scaled = fit_hypothesis(), fit_hypothesis(scales=ScalePrior(np.array([2]), np.array([0.05])))
    log_density = -np.log((scaled.best_point[2] + 0.05) * np.log(21))
    assert scaled.log_evidence - uniform.log_evidence == pytest.approx(log_density, abs=0.02)
    first, second = compare_hypotheses([uniform, scaled], np.random.default_rng(0))
    assert second.log_evidence - first.log_evidence == pytest.approx(log_density, abs=0.15)
    assert first.log_evidence == pytest.approx(uniform.log_evidence, abs=0.2)  # this posterior is normal


@pytest.mark.parametrize(("shift", "is_kept"), [(0.0, False), (0.05, True)])
def test_term_is_kept_only_if_its_nominal_value_is_wrong(shift, is_kept):
    nominal = fit_hypothesis().best_point[2] + shift
    hypothesis = fit_hypothesis(terms=[Term("thickness", (2,), (nominal,), 0.5)])
    hypothesis.select_terms()
    assert (not hypothesis.fixed_terms) == is_kept


def test_archive_keeps_the_best_distinct_minima():
    archive = MinimaArchive(coordinate_count=1, max_size=3)
    archive.add_minima(np.array([[0.5], [0.501], [0.9], [0.1], [0.7]]), np.array([2.0, 1.0, 1.2, 9.0, 5.0]))
    assert archive.points.ravel().tolist() == [0.501, 0.9, 0.7]
    assert archive.get_distinct_minima(5).ravel().tolist() == [0.501, 0.7]
