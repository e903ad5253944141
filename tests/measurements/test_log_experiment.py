import copy
import pickle

import numpy as np
import pytest
from bumps.fitters import fit
from refl1d.names import SLD, Experiment, FitProblem, Magnetism, PolarizedQProbe, QProbe, air

from refl1d_ml import LogExperiment

Q = np.linspace(0.02, 0.15, 50)


def create_sample(**options):
    return SLD("Si", rho=20)(0, 3) | SLD("film", rho=10)(150, 5, **options) | air


THEORY = Experiment(sample=create_sample(), probe=QProbe(Q, 0.01 * Q)).reflectivity()[1]


def create_probe(R):
    return QProbe(Q, 0.01 * Q, R=R, dR=0.1 * np.abs(R) + 1e-30)


@pytest.mark.parametrize("factor", [0.1, 10])
def test_residual_is_symmetric_in_log_r(factor):
    model = LogExperiment(sample=create_sample(), probe=create_probe(factor * THEORY))
    for duplicate in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        duplicate.update()
        np.testing.assert_allclose(duplicate.residuals(), 10 * np.log(factor))


def test_nonpositive_r_keeps_the_linear_residual():
    probe = QProbe(Q, 0.01 * Q, R=np.r_[THEORY[:-2], 0, -THEORY[-1]], dR=THEORY)
    np.testing.assert_allclose(
        LogExperiment(sample=create_sample(), probe=probe).residuals(), [0] * 48 + [-1, -2], atol=1e-12
    )


def test_zero_theory_has_a_large_finite_cost():
    model = LogExperiment(sample=create_sample(), probe=create_probe(THEORY))
    model.probe.intensity.value = 0
    assert 1e6 < model.nllf() < np.inf


def test_cross_sections_are_in_refl1d_order():
    probe = PolarizedQProbe([create_probe(THEORY), None, None, create_probe(2 * THEORY)], name="film")
    residuals = LogExperiment(sample=create_sample(magnetism=Magnetism(rhoM=0)), probe=probe).residuals()
    np.testing.assert_allclose(residuals, np.repeat([0, 10 * np.log(2)], 50), atol=1e-6)


def test_probe_without_data_has_zero_cost():
    assert LogExperiment(sample=create_sample(), probe=QProbe(Q, 0.01 * Q)).nllf() == 0


@pytest.mark.filterwarnings("ignore:Did not converge")
@pytest.mark.parametrize("method", ["lm", "amoeba", "newton", "de", "dream"])
def test_stock_fitters_recover_the_thickness(method):
    np.random.seed(1)
    sample = create_sample()
    sample["film"].thickness.range(140, 165).value = 155
    options = {"dream": {"samples": 600, "burn": 30}, "lm": {}}.get(method, {"steps": 40})
    result = fit(FitProblem(LogExperiment(sample=sample, probe=create_probe(THEORY))), method=method, **options)
    assert result.x[0] == pytest.approx(150, abs=0.1)
