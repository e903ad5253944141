"""Coarse grains and rings of other phases give an honest uncertainty and a message, or a refusal with the cause."""

from dataclasses import replace

import numpy as np
import pytest
from xrd_frames import DETECTOR, TI64, WAVELENGTH, make_fcc, make_frame, make_parameters, write_poni

from refl1d_ml.xrd import predict
from refl1d_ml.xrd.cake import Grid
from refl1d_ml.xrd.crystallography import list_rings, make_bcc, make_hcp
from refl1d_ml.xrd.integration import Frame
from refl1d_ml.xrd.simulation.detector import simulate_frame
from refl1d_ml.xrd.simulation.parameters import Phase

PLATINUM = make_fcc(3.924, (("Pt", 1),))


@pytest.fixture
def poni(tmp_path):
    return write_poni(tmp_path)


def make_coarse_frame(phase_index, grain_count, seed, detector=DETECTOR):
    """Half is β. One phase has `grain_count` grains, and the other has 10,000."""
    parameters = make_parameters(0.5, 3.27)
    phases = list(parameters.phases)
    phases[phase_index] = replace(phases[phase_index], grain_size=10 * (10_000 / grain_count) ** (1 / 3))
    parameters = replace(parameters, phases=phases, grain_count=10_000 + grain_count)
    return simulate_frame(parameters, detector, np.random.default_rng(seed))


def make_impure_frame(beta_fraction, crystal, volume_fraction):
    parameters = make_parameters(beta_fraction)
    phases = *parameters.phases, Phase(crystal, volume_fraction, crystal.a, crystal.c, 0.5, grain_size=5)
    return simulate_frame(replace(parameters, phases=phases, grain_count=30_000), DETECTOR, np.random.default_rng(0))


@pytest.mark.parametrize("phase_index", [0, 1])
def test_uncertainty_follows_number_of_grains(phase_index, poni):
    predictions = [predict(make_coarse_frame(phase_index, 40, seed), poni) for seed in range(6)]
    assert all(f"Few grains of {'αβ'[phase_index]}" in prediction.message for prediction in predictions)
    accepted = [prediction for prediction in predictions if prediction.status == "ok"]
    assert len(accepted) >= 3
    for prediction in accepted:
        assert prediction.beta_fraction == pytest.approx(0.5, abs=2.5 * prediction.uncertainty)
    finer = predict(make_coarse_frame(phase_index, 2000, 0), poni)
    assert finer.message == ""
    assert finer.uncertainty < 0.6 * min(prediction.uncertainty for prediction in accepted)


def test_too_few_grains_are_refused(poni):
    prediction = predict(make_coarse_frame(1, 6, 0), poni)
    assert prediction.status == "refused"
    assert "Few grains of β" in prediction.message


def test_hot_pixels_are_omitted_among_spots(poni):
    expected, actual = (
        predict(make_coarse_frame(1, 100, 0, replace(DETECTOR, hot_pixel_count=count)), poni) for count in (0, 200)
    )
    assert actual.beta_fraction == pytest.approx(expected.beta_fraction, abs=0.01)


def test_single_pixels_are_kept_only_where_they_form_a_ring(poni):
    rng, indices, frame = np.random.default_rng(0), np.arange(DETECTOR.size), make_frame(0.0).copy()
    q = DETECTOR.compute_pixel_coordinates(indices, indices, WAVELENGTH)[0]
    spots, hot_pixels = (
        rng.choice(np.flatnonzero(is_allowed & (frame >= 0)), 30) for is_allowed in (np.abs(q - 3.85) < 0.008, q > 2.3)
    )

    def find_omitted(pixels):
        cleaned = Frame(frame, poni.read_bytes()).get_pixels(Grid.for_alloy(TI64)).cleaned
        return np.isnan(cleaned.counts[pixels])

    frame.flat[hot_pixels] = 10**6
    assert find_omitted(hot_pixels).all()
    frame.flat[spots] = rng.lognormal(9, 0.5, len(spots))
    assert find_omitted(hot_pixels).all()
    assert not find_omitted(spots).any()


@pytest.mark.parametrize(
    ("beta_fraction", "crystal", "volume_fraction", "expected_text"),
    [
        (0.1, PLATINUM, 0.008, "FCC with a = 3.92"),
        (0.0, PLATINUM, 0.008, "Pt"),
        (0.6, make_fcc(3.54, (("Ni", 1),)), 0.04, "Ni"),
        (0.3, make_bcc(2.87, (("Fe", 1),)), 0.04, "BCC with a = 2.87"),
        (0.3, make_hcp(3.232, 5.147, (("Zr", 1),)), 0.04, "3.32"),
    ],
    ids=["Pt", "Pt without β", "Ni", "Fe", "Zr"],
)
def test_other_rings_are_named_and_do_not_bias(beta_fraction, crystal, volume_fraction, expected_text, poni):
    prediction = predict(make_impure_frame(beta_fraction, crystal, volume_fraction), poni)
    assert prediction.beta_fraction == pytest.approx(beta_fraction, abs=0.015)
    assert expected_text in prediction.message
    assert prediction.lattice.beta_a in (None, pytest.approx(3.23, rel=5e-4))


def test_dominant_other_phase_is_refused_and_named(poni):
    prediction = predict(make_impure_frame(0.3, PLATINUM, 0.03), poni)
    assert prediction.status == "refused"
    assert "Pt" in prediction.message


def test_textured_platinum_alone_is_refused():
    """Its (111) and (222) rings, which dominate, are those of a β lattice."""
    two_theta, rings = np.linspace(2.5, 9, 1500), list_rings(PLATINUM, 6.5)
    q = 4 * np.pi / WAVELENGTH * np.sin(np.radians(two_theta) / 2)
    heights = rings.compute_intensities(PLATINUM.a, PLATINUM.a, 1.0) * np.where(
        np.isin(rings.names, ("111", "222")), 6, 1
    )
    rates = 20 + 3000 * np.exp(-0.5 * ((q[:, None] - rings.nominal_q) / 0.01) ** 2) @ heights / heights.max()
    prediction = predict(np.column_stack([two_theta, np.random.default_rng(0).poisson(rates)]), wavelength=WAVELENGTH)
    assert prediction.status == "refused"
