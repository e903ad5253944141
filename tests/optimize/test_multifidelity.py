"""The search on a low-fidelity model, for problems that need Python at every point."""

import numpy as np
import pytest
from layer_models import simulate_problem
from model_catalog import make_q_probe
from refl1d import names as r
from scipy import special

import refl1d_ml
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.low_fidelity import build_low_fidelity_model
from refl1d_ml.forward.profiles.regression import KernelRegression
from refl1d_ml.optimize.multifidelity import MultifidelitySearch
from refl1d_ml.optimize.multistart import MultistartSearch


class CountingExperiment(r.Experiment):
    """`extra` is a parameter that only the overrides use."""

    evaluation_count, extra = 0, None

    def parameters(self):
        return super().parameters() | ({} if self.extra is None else {"extra": self.extra})

    def reflectivity(self, resolution=True, interpolation=0):
        self.evaluation_count += 1
        q, theory = super().reflectivity(resolution, interpolation)
        return q, self.modify_theory(q, theory)

    def modify_theory(self, q, theory):
        return theory


class Background(CountingExperiment):
    def modify_theory(self, q, theory):
        return theory * np.minimum(q / 0.03, 1) + 1e-9 * self.extra.value / q


class Masked(CountingExperiment):
    def residuals(self):
        return super().residuals() * (self.probe.Q < 0.12)


class Penalized(CountingExperiment):
    def nllf(self):
        return super().nllf() + (self.sample[1].thickness.value - 230) ** 2 / 100


class AppendedResidual(CountingExperiment):
    def residuals(self):
        return np.append(super().residuals(), (self.sample[1].thickness.value - 230) / 10)


class Swollen(CountingExperiment):
    """The kernel's fringes have another period."""

    def _render_slabs(self):
        slabs = super()._render_slabs()
        slabs.w[1] = 0.55 * self.sample[1].thickness.value
        return slabs


class HiddenFringes(CountingExperiment):
    """The cost has many minima along a parameter that the kernel does not have."""

    def modify_theory(self, q, theory):
        return theory * (1 + 0.3 * np.cos(q * self.extra.value))


class HiddenPeak(CountingExperiment):
    """The cost is flat along that parameter, except near its true value."""

    def modify_theory(self, q, theory):
        return theory * (1 + 0.3 * np.exp(-(((q * 1e4 - self.extra.value) / 12) ** 2)))


def fit_from_wrong_start(experiment_type):
    sample = r.SLD("Si", rho=2.07)(0, 3) | r.SLD("film", rho=4.5)(230, 5) | r.air
    sample[1].thickness.range(30, 600)
    sample[1].material.rho.range(3, 6)
    experiment = experiment_type(sample=sample, probe=make_q_probe())
    if experiment_type in (Background, HiddenFringes, HiddenPeak):
        experiment.extra = r.Parameter(330, name="extra").range(50, 450)
    problem = simulate_problem(experiment)
    true_nllf = problem.nllf()
    problem.setp([parameter.prior.limits[0] for parameter in problem.parameters])
    result = refl1d_ml.fit(problem, seed=0, threads=1)
    assert result.status == "settled"
    assert not result.on_kernel
    assert result.nllf < true_nllf
    assert result.nllf == pytest.approx(problem.nllf())
    return result, experiment.evaluation_count


@pytest.mark.parametrize("experiment_type", [Background, Masked, Penalized, AppendedResidual])
def test_kernel_saves_most_evaluations_of_an_override(experiment_type):
    result, evaluation_count = fit_from_wrong_start(experiment_type)
    assert evaluation_count < 500
    assert "search for starting points ran on the compiled kernel" in result.message


@pytest.mark.slow
@pytest.mark.parametrize("experiment_type", [Swollen, HiddenFringes, HiddenPeak])
def test_refl1d_searches_where_the_kernel_cannot_predict_an_override(experiment_type):
    result, _ = fit_from_wrong_start(experiment_type)
    assert result.local_fits > 60
    assert not result.notes


class DroppedResiduals(r.Experiment):
    def residuals(self):
        return super().residuals()[self.probe.Q < 0.12]


class DroppedFromCost(r.Experiment):
    def nllf(self):
        return np.sum(self.residuals()[self.probe.Q < 0.12] ** 2) / 2


@pytest.mark.parametrize("experiment_type", [DroppedResiduals, DroppedFromCost])
def test_kernel_confirms_no_minimum_if_an_override_drops_corrupt_data(experiment_type):
    sample = r.SLD("Si", rho=2.07)(0, 3) | r.SLD("film", rho=4.5)(230, 5) | r.air
    sample[1].thickness.range(30, 600)
    sample[1].material.rho.range(3, 6)
    probe = make_q_probe()
    problem = simulate_problem(experiment_type(sample=sample, probe=probe))
    probe.R[probe.Q > 0.12] *= 30
    evaluator = build_evaluator(problem, threads=1)
    search = MultistartSearch(evaluator, np.random.default_rng(0), lambda: False)
    multifidelity = MultifidelitySearch(search, build_low_fidelity_model(evaluator), lambda: None)
    assert not multifidelity.run(evaluator.space.get_center()[None], [])


def test_calibrated_kernel_has_the_accurate_residuals_at_its_point():
    def draw_steps(z, a, b, c, d, e):
        return float(a) * special.erfc((z - b) / 9) + c * special.erfc((z - b - d) / e)

    ranges = {"a": (0.5, 1.5), "b": (30, 60), "c": (0.5, 1.5), "d": (20, 40), "e": (5, 15)}
    layer = r.FunctionalProfile(150, profile=draw_steps, **{name: low for name, (low, _) in ranges.items()})
    for name, bounds in ranges.items():
        getattr(layer, name).range(*bounds)
    sample = r.SLD("Si", rho=2.07)(0, 3) | layer | r.air
    evaluator = build_evaluator(simulate_problem(r.Experiment(sample=sample, probe=make_q_probe())), threads=1)
    model, point = build_low_fidelity_model(evaluator), evaluator.space.get_center()
    assert evaluator.callback_names
    assert not model.kernel.callback_names
    assert model.error < 0.4
    expected = evaluator.compute_residuals(point)
    np.testing.assert_allclose(model.calibrate_at(point).compute_residuals(point), expected, rtol=1e-3, atol=1e-3)


def test_regression_finds_the_combination_of_arguments_that_moves_an_interface():
    arguments = np.random.default_rng(0).random((300, 9)) * [*[20] * 8, 0]
    profiles = special.erf((np.arange(80) - arguments[:, :4].sum(axis=1, keepdims=True)) / 8)
    errors = KernelRegression.from_samples(arguments[:200], profiles[:200])(arguments[200:]) - profiles[200:]
    assert np.median(np.abs(errors).max(axis=1)) < 0.05
