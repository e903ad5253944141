"""`with_instrument`, against closed forms and against probes that have the fault built in."""

import numpy as np
import pytest
from bumps.serialize import deserialize, serialize
from refl1d.names import Experiment, FitProblem, NeutronProbe, PolarizedQProbe, ProbeSet, QProbe
from simulated_data import integrate_resolution, make_film

import refl1d_ml
from refl1d_ml.forward.datasets import get_component_probes
from refl1d_ml.forward.factory import build_evaluator

Q = np.geomspace(0.008, 0.2, 100)
TRUTH = {"intensity": 1.2, "q_offset": 5e-4, "resolution_scale": 1.8, "footprint_q": 0.02}


def make_curve(kind="q"):
    r = integrate_resolution(make_film(), Q + 5e-4, 1.8 * 0.015 * Q) * 1.2 * (1 + (0.02 / Q) ** 4) ** -0.25
    if kind == "q":
        return QProbe(Q, 0.015 * Q, R=r, dR=0.02 * r)
    angles = np.degrees(np.arcsin(Q * 5 / (4 * np.pi)))
    return NeutronProbe(T=angles, dT=0.02 * angles, L=5.0, dL=0.05, data=(r, 0.02 * r), dQo=0.015 * Q)


PROBES = {
    "q": make_curve,
    "angles": lambda: make_curve("angles"),
    "set": lambda: ProbeSet([make_curve("angles"), make_curve("angles")]),
    "polarized": lambda: PolarizedQProbe([make_curve(), None, None, make_curve()]),
}


@pytest.mark.parametrize("kind", PROBES)
def test_fit_recovers_each_term_and_survives_serialization(kind):
    original = PROBES[kind]()
    problem = FitProblem(Experiment(sample=make_film(), probe=refl1d_ml.with_instrument(original)))
    result = refl1d_ml.fit(problem, "none", seed=0)
    assert result.on_kernel
    assert result.chisq < 0.02  # the data have no noise
    for label, value in zip(result.labels, result.x, strict=True):
        assert value == pytest.approx(TRUTH.get(label.split()[0], value), rel=0.02)
    assert deserialize(serialize(problem)).chisq() == pytest.approx(result.chisq, rel=1e-6)
    assert all(part.intensity.fixed and not hasattr(part, "q_offset") for _, part in get_component_probes(original))


@pytest.mark.parametrize("terms", [["footprint_q"], ["resolution_scale"], ["footprint_q", "resolution_scale"]])
def test_kernel_derivatives_match_finite_differences(terms):
    evaluator = build_evaluator(FitProblem(Experiment(make_film(), refl1d_ml.with_instrument(make_curve(), terms))), 1)
    point = evaluator.space.normalize(evaluator.space.low + 0.3 * evaluator.space.span)
    for index, row in enumerate(evaluator.compute_jacobian(point[None])[0, 1:-1]):
        step = 3e-3 * np.eye(len(point))[index]
        expected = (evaluator.compute_residuals(point + step) - evaluator.compute_residuals(point - step)) / 6e-3
        np.testing.assert_allclose(row, expected, atol=0.01 * abs(expected).max())


def test_terms_that_are_fitted_already_are_left_alone():
    probe = make_curve("angles")
    probe.intensity.range(0.9, 1.1), probe.theta_offset.range(-0.01, 0.01), probe.sample_broadening.range(0, 0.01)
    labels = FitProblem(Experiment(make_film(), refl1d_ml.with_instrument(probe))).labels()
    assert {label.split()[0] for label in labels} == {
        "intensity",
        "theta_offset",
        "sample_broadening",
        "background",
        "footprint_q",
    }
    assert refl1d_ml.with_instrument(probe).intensity is probe.intensity


def test_unknown_term_is_refused():
    with pytest.raises(refl1d_ml.InputError, match=r"terms=.*is invalid.*resolution_scale"):
        refl1d_ml.with_instrument(make_curve(), ["resolution"])


def test_q_offset_can_be_freed_afterwards():
    probe = refl1d_ml.with_q_offset(refl1d_ml.with_instrument(make_curve(), ["resolution_scale"]))
    assert sorted(FitProblem(Experiment(make_film(), probe)).labels()) == ["q_offset", "resolution_scale"]
