"""The kernels against closed forms and ORSO's reference cases."""

import numpy as np
import pytest
from refl1d.names import SLD, Experiment, FitProblem, Magnetism, PolarizedQProbe, QProbe, Stack
from refl1d.probe.probe import OversampledRegion
from scipy.integrate import trapezoid
from scipy.stats import norm

from refl1d_ml.forward.backends.kernels import parratt_polarized, parratt_scalar
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.numerics.simd import SIMD_WIDTH, round_up_to_simd_width

ORSO_TOLERANCE = 8e-5


def build_stack_evaluator(layers, probe):
    """`layers` run from the incident medium: thickness, SLD, absorption, roughness above, and any magnetism."""
    slabs = [SLD("slab", rho=rho, irho=irho)(thickness, *rest) for thickness, rho, irho, *rest in layers[::-1]]
    (probe.pp if probe.polarized else probe).intensity.range(0, 2)
    evaluator = build_evaluator(FitProblem(Experiment(sample=Stack(slabs), probe=probe)), needs_data=False)
    assert evaluator.fallback_reason is None
    return evaluator


def compute_in_float32(evaluator):
    return evaluator.compute_reflectivity(evaluator.space.get_center()[None])[0, evaluator.reference_order]


def compute_in_float64(evaluator, q):
    """(cross-section, Q): the same kernels, compiled for float64."""
    packed, count = evaluator.packed.passes, round_up_to_simd_width(len(q))
    nodes = np.array([np.resize(q, count), np.zeros(count)])
    out = np.zeros((1, 1, 4 * count))
    for module, passes in (
        (parratt_scalar, packed.scalar_passes.copy()),
        (parratt_polarized, packed.canted_passes.copy()),
    ):
        if len(passes):
            outputs = (passes["output"] - SIMD_WIDTH) // passes["stop"][0]
            passes["output"], passes["stop"] = np.where(passes["output"] < 0, -1, outputs * count), count
            workspace = np.zeros((len(packed.slabs), module.WORKSPACE_ROW_COUNT, 2 * SIMD_WIDTH))
            values, tangents = evaluator.program.run(evaluator.space.get_center()[None])
            module.add_reflectivity(values, tangents, passes, packed.slabs, packed.slices, nodes, workspace, out)
    return out.reshape(4, count)[:, : len(q)]


def read_orso_case(directory, number):
    lines = (directory / f"test{number}.txt").read_text().splitlines()
    layers, data, *guide = (line.strip() for line in lines if line.strip() and not line.startswith("#"))
    return np.loadtxt(directory / layers), np.loadtxt(directory / data).T, [float(value) for value in guide]


@pytest.mark.parametrize("number", [0, 1, 2, 3, 6, 7])
@pytest.mark.slow
def test_orso_unpolarized(shared, number):
    layers, (q, expected, *_), _ = read_orso_case(shared / "orso-validation" / "unpolarised", number)
    evaluator = build_stack_evaluator(layers, QProbe(q, 0 * q))
    np.testing.assert_allclose(compute_in_float64(evaluator, q)[0], expected, rtol=ORSO_TOLERANCE)
    errors = np.abs(compute_in_float32(evaluator) / expected - 1)
    assert np.median(errors) < ORSO_TOLERANCE
    assert np.percentile(errors, 99) < 2e-3
    assert errors.max() < 0.01


@pytest.mark.parametrize("number", [4, 5])
def test_orso_with_resolution(shared, number):
    layers, (q, expected, _, dq), _ = read_orso_case(shared / "orso-validation" / "unpolarised", number)
    probe = QProbe(q, dq, oversampled_regions=[OversampledRegion(0.9 * q[0], 1.1 * q[-1], 20000)])
    evaluator = build_stack_evaluator(layers, probe)
    # The reference cuts the Gaussian at 3.5σ and refl1d at 3.7σ, which shows beside a Bragg peak.
    np.testing.assert_allclose(compute_in_float32(evaluator), expected, rtol=0.035)
    steps = np.linspace(-3.5, 3.5, 1001)
    curves = compute_in_float64(evaluator, (q[:, None] + dq[:, None] * steps).ravel())[0].reshape(len(q), -1)
    np.testing.assert_allclose(trapezoid(curves * norm.pdf(steps), steps), expected, rtol=1e-3)


@pytest.mark.parametrize("number", [0, 1])
def test_orso_polarized(shared, number):
    table, (q, *expected), (angle, field) = read_orso_case(shared / "orso-validation" / "polarised", number)
    layers = [
        (*row[:3], row[5], Magnetism(rhoM=row[4], thetaM=row[3]) if 0 < i < len(table) - 1 else None)
        for i, row in enumerate(table)
    ]
    evaluator = build_stack_evaluator(
        layers, PolarizedQProbe([QProbe(q, 0 * q) for _ in range(4)], Aguide=angle, H=field)
    )
    np.testing.assert_allclose(compute_in_float64(evaluator, q), expected, rtol=ORSO_TOLERANCE, atol=1e-12)
    errors = np.abs(compute_in_float32(evaluator) - np.ravel(expected)) / (np.ravel(expected) + 1e-12)
    assert np.median(errors) < ORSO_TOLERANCE
    assert np.percentile(errors, 99) < 2e-3


def test_bare_interface_follows_fresnel_and_nevot_croce():
    rng, q = np.random.default_rng(0), np.geomspace(0.003, 0.6, 200)
    for above, below, absorption, roughness in rng.uniform([0, -1, 0, 0], [4, 100, 10, 8], (10, 4)):
        k, k_below = q / 2, np.sqrt(q**2 / 4 - 4e-6 * np.pi * (below - above - 1j * absorption))
        expected = np.abs((k - k_below) / (k + k_below) * np.exp(-2 * k * k_below * roughness**2)) ** 2
        evaluator = build_stack_evaluator([(0, above, 0, 0), (0, below, absorption, roughness)], QProbe(q, 0 * q))
        np.testing.assert_allclose(compute_in_float32(evaluator), expected, rtol=1e-4, atol=1e-20)
