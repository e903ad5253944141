"""The simulator against closed forms, pyFAI and a real frame of ceria."""

from dataclasses import replace

import fabio
import numpy as np
import periodictable
import pyFAI
import pytest
from xrd_frames import DETECTOR, WAVELENGTH, make_parameters

from refl1d_ml.errors import InputError
from refl1d_ml.xrd.cake import Grid
from refl1d_ml.xrd.crystallography import Alloy, Crystal, list_rings
from refl1d_ml.xrd.geometry import build_pixel_map
from refl1d_ml.xrd.integration import Frame
from refl1d_ml.xrd.simulation import faults
from refl1d_ml.xrd.simulation.detector import Detector, simulate_frame
from refl1d_ml.xrd.simulation.grains import simulate_grain_spots, simulate_grain_statistics
from refl1d_ml.xrd.simulation.parameters import Background, Beam, Phase, SimulationParameters
from refl1d_ml.xrd.simulation.sampling import sample_parameters

TI64 = Alloy()
FCC_POSITIONS = np.array([(0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0)])
CERIA_SITES = ((("Ce", 1.0),), FCC_POSITIONS), ((("O", 1.0),), np.vstack([FCC_POSITIONS + 0.25, FCC_POSITIONS + 0.75]))
CERIA = Crystal(5.4116, 5.4116, False, tuple((atoms, tuple(map(tuple, positions))) for atoms, positions in CERIA_SITES))


def make_powder(crystal, debye_waller, wavelength):
    phase = Phase(crystal, 1.0, crystal.a, crystal.c, debye_waller, log_size_std=0.0)
    return SimulationParameters((phase,), Beam(wavelength, lorentzian_fraction=0.0), Background(0.01), peak_counts=1e4)


def load_poni(text, directory):
    (directory / "a.poni").write_text(text)
    return pyFAI.load(str(directory / "a.poni"))


def measure_rings(frame, geometry, positions):
    """Each ring's centroid and its area above a flat background, by pyFAI."""
    options = {"unit": "q_A^-1", "mask": frame < 0, "polarization_factor": 1, "method": ("no", "histogram", "cython")}
    q, profile = geometry.integrate1d(frame, 800, radial_range=(1.8, 6.4), **options)
    rings = []
    for position in positions:
        is_near = np.abs(q - position) < 0.06
        net = profile[is_near] - profile[is_near][[0, -1]].mean()
        rings.append((np.average(q[is_near], weights=net), net.sum()))
    return np.transpose(rings)


def measure_simulated_rings(parameters, detector, positions, directory):
    frame = simulate_frame(parameters, detector, np.random.default_rng(0))
    return measure_rings(frame, load_poni(detector.format_poni(parameters.beam.wavelength), directory), positions)


def test_rings_have_textbook_multiplicities_and_structure_factors():
    titanium = Alloy("Ti")
    alpha, beta = list_rings(titanium.alpha, 4.8), list_rings(titanium.beta, 5.6)
    assert alpha.names == ("100", "002", "101", "102", "110", "103")
    assert alpha.multiplicity.tolist() == [6, 2, 12, 12, 6, 12]
    form_factors = periodictable.Ti.xray.f0(alpha.nominal_q)
    assert alpha.squared_structure_factor / form_factors**2 == pytest.approx([1, 4, 3, 1, 4, 3])
    assert alpha.compute_q(3.0, 4.7)[2] == pytest.approx(2 * np.pi * np.sqrt(4 / 27 + 1 / 4.7**2))
    assert beta.multiplicity.tolist() == [12, 6, 24, 12]
    assert beta.squared_structure_factor == pytest.approx(4 * periodictable.Ti.xray.f0(beta.nominal_q) ** 2)


@pytest.mark.parametrize("wavelength", [0.14, 0.7])
def test_tilted_frame_has_theoretical_ring_positions_and_intensities(wavelength, tmp_path):
    detector = replace(Detector.from_q_max(6.0, wavelength, 700), poni=(0.19, 0.22), rot1=0.02, rot2=-0.03)
    q = 2 * np.pi / 3.24 * np.sqrt([2, 4, 6, 8])
    centers, areas = measure_simulated_rings(make_powder(Alloy("Ti").beta, 2.0, wavelength), detector, q, tmp_path)
    assert centers == pytest.approx(q, rel=3e-4)
    theta = np.arcsin(q * wavelength / (4 * np.pi))
    per_two_theta = [12, 6, 24, 12] * periodictable.Ti.xray.f0(q) ** 2 / (np.sin(theta) ** 2 * np.cos(theta))
    expected = per_two_theta * np.cos(theta) * np.exp(-2 * 2.0 * (np.sin(theta) / wavelength) ** 2)
    assert areas / areas[0] == pytest.approx(expected / expected[0], rel=0.05)


def test_simulated_ceria_matches_real_frame(shared, tmp_path):
    q = list_rings(CERIA, 5.3).nominal_q
    frame = fabio.open(shared / "xrd/pilatus2M_CeO2_103852.cbf").data[::-1]
    centers, measured = measure_rings(frame, pyFAI.load(str(shared / "xrd/pilatus2M_CeO2_103852.poni")), q)
    detector = Detector.from_q_max(6.0, 0.124, 700)
    _, simulated = measure_simulated_rings(make_powder(CERIA, 0.25, 0.124), detector, q, tmp_path)
    assert centers == pytest.approx(q, rel=1e-3)
    assert simulated / simulated[0] == pytest.approx(measured / measured[0], rel=0.13)


@pytest.mark.parametrize("seed", range(3))
def test_grain_statistics_match_mean_and_variance_of_grain_spots(seed):
    rng = np.random.default_rng(seed)
    parameters = replace(sample_parameters(TI64, rng, 0.5), grain_count=40_000)
    phase = parameters.phases[seed % 2]
    rings = list_rings(phase.crystal, 5.0)
    expected, actual = (
        np.array([simulate(parameters, phase, rings, 36, rng) for _ in range(12)])
        for simulate in (simulate_grain_spots, simulate_grain_statistics)
    )
    assert expected.mean(axis=(0, 2)) == pytest.approx(actual.mean(axis=(0, 2)), rel=0.08)
    assert np.abs(expected.mean(axis=0) - actual.mean(axis=0)).mean() < 0.12
    assert expected.std(axis=0).mean() == pytest.approx(actual.std(axis=0).mean(), rel=0.15)


def test_integration_matches_pyfai(tmp_path):
    detector = replace(Detector.from_q_max(6.0, 0.5, 700), rot1=0.02, module_counts=(5, 3), gap_fraction=0.04)
    frame = simulate_frame(make_powder(TI64.alpha, 1.0, 0.5), detector, np.random.default_rng(0))
    grid = Grid.for_alloy(TI64)
    expected = load_poni(detector.format_poni(0.5), tmp_path).integrate2d(
        frame,
        512,
        12,
        unit="log10(q.m)_None",
        radial_range=np.log10(grid.edges[[0, -1]] * 1e10),
        azimuth_range=(-180, 180),
        mask=frame < 0,
        polarization_factor=0,
        method=("no", "histogram", "cython"),
    )
    has_pixels = expected.count > 0
    actual = Frame(frame, detector.format_poni(0.5).encode()).integrate(grid).cake.intensity
    assert np.quantile(np.abs(actual[has_pixels] / expected.intensity[has_pixels] - 1), 0.98) < 5e-3


def test_pixel_map_keeps_parallax_correction(tmp_path):
    geometry = pyFAI.load({"detector": "Pilatus100k", "dist": 0.04, "poni1": 0.0, "poni2": 0.0, "wavelength": 7e-11})
    uncorrected = geometry.center_array(unit="q_A^-1").ravel().copy()
    geometry.enable_parallax(sensor_material="Si", sensor_thickness=1e-3)
    geometry.save(str(tmp_path / "a.poni"))
    expected = pyFAI.load(str(tmp_path / "a.poni")).center_array(unit="q_A^-1").ravel()
    actual = build_pixel_map((tmp_path / "a.poni").read_bytes(), geometry.detector.shape, Grid.for_alloy(TI64)).q
    assert np.abs(expected / uncorrected - 1).max() > 2e-3
    assert np.abs(actual / expected - 1).max() < 1e-4


def test_composition_is_by_weight():
    assert dict(Alloy("ti - 6al - 4v").atoms) == pytest.approx({"Ti": 0.862, "Al": 0.102, "V": 0.036}, abs=1e-3)
    for composition in ("Ti64", "Ti-6Xx", "Ti-120V", ""):
        with pytest.raises(InputError, match="composition"):
            Alloy(composition)


@pytest.mark.parametrize("grain_count", [10_000, 300_000])
def test_gamma_curve_on_cakes_matches_gamma_curve_on_pixels(grain_count, monkeypatch):
    """The curve takes more from a spotty ring, although a cake has no spots."""
    parameters, grid = replace(make_parameters(0.4), grain_count=grain_count), Grid.for_alloy(TI64)
    rng, poni = np.random.default_rng(0), DETECTOR.format_poni(WAVELENGTH).encode()
    counts = simulate_frame(parameters, DETECTOR, rng)
    linear, curved = (Frame(counts.clip(0) ** gamma, poni, counts < 0).integrate(grid).cake for gamma in (1, 0.7))
    monkeypatch.setattr(faults, "_sample_transfer", lambda *_: lambda counts: counts**0.7)
    simulated = faults.add_intensity_fault(linear.profile[None], parameters, grid, rng)[0]
    actual, expected = ((profile - curved.background)[20:100].sum() for profile in (simulated, curved.profile))
    assert actual == pytest.approx(expected, rel=0.08)
