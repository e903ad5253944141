"""The resolution integral of an oversampled probe against direct quadrature."""

import numpy as np
import pytest
from refl1d.names import Experiment, NeutronProbe, PolarizedQProbe, ProbeSet, QProbe, air
from simulated_data import Q, integrate_resolution, make_film

from refl1d_ml import InputError
from refl1d_ml.measurements.oversampling import oversample_probe


@pytest.mark.parametrize("relative_dq", [0.004, 0.02, 0.05])
@pytest.mark.parametrize(("thickness", "tolerance"), [(100, 2e-3), (500, 2e-3), (2000, 2e-3), (9000, 4e-3)])
def test_oversampled_probe_matches_quadrature(thickness, tolerance, relative_dq):
    sample, probe = make_film(thickness), QProbe(Q, relative_dq * Q)
    oversample_probe(probe)
    errors = Experiment(sample=sample, probe=probe).reflectivity()[1] / integrate_resolution(sample, Q, probe.dQ) - 1
    assert np.sqrt(np.mean(errors**2)) < tolerance
    assert np.percentile(np.abs(errors), 98) < 2 * tolerance


@pytest.mark.parametrize("kind", ["angles", "set", "polarized"])
def test_every_probe_type_is_oversampled(kind):
    sample, angles = make_film(2000), np.degrees(np.arcsin(Q * 4.75 / (4 * np.pi)))
    first, second = (NeutronProbe(T=part, dT=0.05 * part, L=4.75, dL=0) for part in np.split(angles, 2))
    probe = {
        "angles": lambda: second,
        "set": lambda: ProbeSet([first, second]),
        "polarized": lambda: PolarizedQProbe([QProbe(Q, 0.02 * Q), None, None, QProbe(Q, 0.02 * Q)]),
    }[kind]()
    oversample_probe(probe)
    theory = Experiment(sample=sample, probe=probe).reflectivity()
    q, actual = theory[3] if probe.polarized else theory
    np.testing.assert_allclose(actual, integrate_resolution(sample, q, probe.dQ), rtol=7e-3)


def test_critical_edge_keeps_the_grid():
    sample, probe = make_film(100), QProbe(Q, 0.02 * Q)
    oversample_probe(probe)
    expected = probe.calc_Q
    probe.critical_edge(substrate=sample[0].material, surface=air)
    np.testing.assert_array_equal(probe.calc_Q, expected)


def test_probe_without_resolution_keeps_its_grid():
    probe = QProbe(Q, 0 * Q)
    oversample_probe(probe)
    np.testing.assert_array_equal(probe.calc_Q, Q)


def test_invalid_max_thickness_is_refused():
    with pytest.raises(InputError, match=r"max_thickness .* got -1"):
        oversample_probe(QProbe(Q, 0.02 * Q), -1)
