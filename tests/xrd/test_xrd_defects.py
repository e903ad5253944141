"""Saturated, clipped, nonlinear and miscalibrated frames give the unaltered β fraction, or a refusal with the cause."""

from dataclasses import replace

import fabio
import numpy as np
import pytest
from xrd_frames import DETECTOR, TI64, make_frame, make_parameters, write_poni

from refl1d_ml.xrd import predict
from refl1d_ml.xrd.cake import Grid
from refl1d_ml.xrd.integration import Frame
from refl1d_ml.xrd.linearity import restore_clipped_background
from refl1d_ml.xrd.simulation.detector import simulate_frame
from refl1d_ml.xrd.simulation.parameters import Background


def get_level(frame, saturated_percent):
    return np.percentile(frame, 100 - saturated_percent)


def apply_flat_field(frame):
    return np.where(frame < 0, -1, frame * np.random.default_rng(0).normal(1, 0.02, frame.shape))


def saturate_to_uint16(frame, level):
    """The gaps are at full scale too, as on an Eiger."""
    return np.where(frame < 0, 65535, np.minimum(frame * (65535 / level), 65535)).astype("uint16")


SATURATIONS = {
    "at full scale": saturate_to_uint16,
    "below full scale": np.minimum,
    "14 bits, gaps at 65535": lambda frame, level: (
        np.minimum(frame * (16383 / level), 16383).astype(int).clip(-1).astype("uint16")
    ),
    "float, gaps at 2**32 - 1": lambda frame, level: np.where(frame < 0, 2.0**32 - 1, np.minimum(frame, level)),
    "flat-fielded": lambda frame, level: apply_flat_field(np.minimum(frame, level)),
    "masked": lambda frame, level: np.ma.array(frame, mask=frame > level),
    "set to -1": lambda frame, level: np.where(frame > level, -1, frame),
    "set to 0": lambda frame, level: np.where(frame > level, 0, frame),
}
NONLINEARITIES = {
    "square root": (np.sqrt, "not linear"),
    "square root, flat-fielded": (lambda counts: np.sqrt(apply_flat_field(counts)), "not linear"),
    "gamma in 16 bits": (lambda counts: (65535 * (counts / counts.max()) ** 0.8).astype("uint16"), "not linear"),
    "logarithm": (np.log1p, "not linear"),
    "8-bit square root": (lambda counts: (255 * np.sqrt(counts / counts.max())).round().astype("uint8"), "8-bit"),
    "subtracted and clipped": (lambda counts: (counts - np.percentile(counts, 90)).clip(0), "clipped"),
    "raised to a floor": (lambda counts: counts.clip(np.percentile(counts, 90)), "clipped"),
    "3% saturated": (lambda counts: np.minimum(counts, get_level(counts, 3)), "saturated"),
}


@pytest.fixture
def poni(tmp_path):
    return write_poni(tmp_path)


@pytest.fixture(params=["simulated", "real"])
def frame_and_poni(request, poni):
    if request.param == "simulated":
        return make_frame(0.6), poni
    directory = request.getfixturevalue("shared") / "xrd"
    return fabio.open(directory / "pixium_03150.tif").data.astype(int), directory / "DLS_CeO2_1200mm_pyFAI.poni"


@pytest.mark.parametrize("name", SATURATIONS)
def test_saturated_pixels_are_restored(name, frame_and_poni):
    frame, poni = frame_and_poni
    expected, actual = predict(frame, poni), predict(SATURATIONS[name](frame, get_level(frame, 0.4)), poni)
    assert actual.beta_fraction == pytest.approx(expected.beta_fraction, abs=0.025)
    assert "saturated" in actual.message


def test_uncertainty_grows_with_saturation(poni):
    frame = make_frame(0.6)
    predictions = [predict(np.minimum(frame, get_level(frame, percent)), poni) for percent in (0, 0.2, 0.5)]
    assert [prediction.beta_fraction for prediction in predictions] == pytest.approx([0.6] * 3, abs=0.03)
    assert predictions[0].uncertainty < predictions[1].uncertainty < predictions[2].uncertainty


@pytest.mark.parametrize("seed", range(5))
def test_saturation_is_detected_at_any_level(seed, poni):
    rng, frame = np.random.default_rng(seed), make_frame(0.6)
    level = round(get_level(frame, 10 ** rng.uniform(-2, 0)))
    saturated = np.minimum(frame, level)
    saturated[5, 5:200:20] = 10 * level  # Hot pixels.
    cleaned = Frame(saturated, poni.read_bytes()).get_pixels(Grid.for_alloy(TI64)).cleaned
    detected, expected = set(cleaned.saturated_indices), set(np.flatnonzero(frame >= level))
    assert detected <= expected
    assert len(detected) > 0.98 * len(expected)


@pytest.mark.parametrize("name", NONLINEARITIES)
def test_nonlinear_frames_are_refused_with_cause(name, frame_and_poni):
    (frame, poni), (transform, cause) = frame_and_poni, NONLINEARITIES[name]
    prediction = predict(transform(frame.clip(0).astype(float)), poni, mask=frame < 0)
    assert prediction.status == "refused"
    assert cause in prediction.message


def test_clipped_noise_is_corrected(poni):
    rng, parameters = np.random.default_rng(0), replace(make_parameters(0.6), peak_counts=150.0)
    counts = simulate_frame(parameters, DETECTOR, rng)
    noisy = counts + rng.normal(-2, 4, counts.shape)
    expected, actual = (predict(image, poni, mask=counts < 0) for image in (noisy, noisy.clip(0)))
    assert actual.beta_fraction == pytest.approx(expected.beta_fraction, abs=0.015)
    assert actual.uncertainty > expected.uncertainty


@pytest.mark.parametrize("gamma", [0.8, 0.9, 1.2])
def test_gamma_is_refused_after_flat_field_correction(gamma, poni):
    counts = simulate_frame(replace(make_parameters(0.6), peak_counts=300.0), DETECTOR, np.random.default_rng(0))
    corrected = apply_flat_field(counts).clip(0)
    assert predict(corrected, poni, mask=counts < 0).beta_fraction == pytest.approx(0.6, abs=0.02)
    assert "spacing of the pixel values" in predict(corrected**gamma, poni, mask=counts < 0).message


def test_subtraction_from_few_counts_is_not_taken_for_photon_counting(poni):
    parameters = replace(make_parameters(0.6), peak_counts=70.0, background=Background(0.03, -0.4))
    counts = simulate_frame(parameters, DETECTOR, np.random.default_rng(0))
    assert "clipped" in predict((counts - 5).clip(0), poni, mask=counts < 0).message


def test_clipped_photon_counts_are_restored(poni):
    parameters = replace(make_parameters(0.6), peak_counts=200.0, background=Background(0.01))
    counts, grid = simulate_frame(parameters, DETECTOR, np.random.default_rng(0)), Grid.for_alloy(TI64)
    original, clipped = (
        Frame(image, poni.read_bytes(), counts < 0).get_pixels(grid) for image in (counts, (counts - 2).clip(0))
    )
    restored = restore_clipped_background(clipped, clipped.integrate())
    pixel_count = original.sums.pixel_counts.sum()
    assert (original.sums.counts.sum() - restored.counts.sum()) / pixel_count == pytest.approx(2, abs=0.03)


def test_zeros_of_photon_counting_are_not_clipping(poni):
    parameters = replace(make_parameters(0.6), peak_counts=15.0, background=Background(0.0002))
    counts = simulate_frame(parameters, DETECTOR, np.random.default_rng(0))
    assert np.mean(counts == 0) > 0.85
    for image in (counts, apply_flat_field(counts)):
        assert predict(image, poni).beta_fraction == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize("beta_fraction", [0.05, 0.6, 0.98])
@pytest.mark.slow
def test_fraction_does_not_depend_on_scale_of_q(beta_fraction, tmp_path):
    frame = make_frame(beta_fraction)
    expected = predict(frame, write_poni(tmp_path))
    for factors in ((0.98, 1), (1.02, 1), (1, 0.98), (1, 1.02)):
        actual = predict(frame, write_poni(tmp_path, *factors))
        assert actual.beta_fraction == pytest.approx(expected.beta_fraction, abs=0.008), factors


def test_lattice_constants_out_of_range_are_reported(tmp_path):
    assert "distance" in predict(make_frame(0.6), write_poni(tmp_path, 0.98)).message
