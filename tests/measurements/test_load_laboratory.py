"""`load` and `refl1d-ml reduce` on laboratory X-ray scans."""

from functools import partial

import numpy as np
import pytest
from data_files import (
    FWHM,
    WAVELENGTH,
    assert_curve,
    compute_xray_reflectivity,
    create_zip,
    format_brml,
    format_ras,
    format_rasx,
    format_rows,
    format_uxd,
    format_xrdml,
    load_content,
)
from refl1d.names import XrayProbe
from scipy.stats import norm

from refl1d_ml import InputError, load
from refl1d_ml.cli.main import main

TWO_THETA = np.linspace(0.2, 2.6, 121)
Q = 4 * np.pi * np.sin(np.radians(TWO_THETA / 2)) / WAVELENGTH
R = compute_xray_reflectivity(TWO_THETA / 2)
ILLUMINATED = 2 * norm.cdf(10 * np.sin(np.radians(TWO_THETA / 2)) / 2, scale=0.1 / FWHM) - 1
SECONDS = np.where(np.arange(121) < 60, 0.5, 4)
GEOMETRY = {"beam_width": 0.1, "sample_length": 10, "divergence": 0.01}
DQ = 4 * np.pi / WAVELENGTH * np.cos(np.radians(TWO_THETA / 2)) * np.radians(0.01) / FWHM
WRITERS = {
    "xrdml": format_xrdml,
    "xrdml 1.x": partial(format_xrdml, tag="intensities"),
    "ras": format_ras,
    "ras in cps": partial(format_ras, unit="cps"),
    "ras in omega": partial(format_ras, axis="Omega/2-Theta"),
    "rasx": format_rasx,
    "brml": format_brml,
    "uxd": format_uxd,
    "uxd in cps": partial(format_uxd, marker="2THETACPS"),
    "uxd without angles": partial(format_uxd, marker="COUNTS"),
}


def simulate_scans(format_name):
    """Two ranges with different counting times, and the relative Poisson uncertainty of their points."""
    attenuation = np.where((TWO_THETA < 0.7) & ("uxd" not in format_name), 130.0, 1)
    counts = 1e8 * R * ILLUMINATED * SECONDS / attenuation
    ranges = slice(60), slice(60, None)
    return [(TWO_THETA[rows], counts[rows], attenuation[rows], SECONDS[rows][0], True) for rows in ranges], counts**-0.5


@pytest.mark.parametrize("format_name", WRITERS)
def test_scan_gives_the_simulated_reflectivity(tmp_path, format_name):
    scans, relative_dr = simulate_scans(format_name)
    rocking_curve = (*scans[0][:4], False)
    content = WRITERS[format_name]([rocking_curve, *scans])
    probe = load_content(tmp_path, content, **GEOMETRY)
    assert isinstance(probe, XrayProbe)
    assert probe.L[0] == WAVELENGTH
    assert_curve(probe, Q, R, R * relative_dr, DQ)
    np.testing.assert_allclose(probe.dT, 0.01)
    assert len(probe.assumptions) == 1
    assert "made of 1, 2" in probe.assumptions[0]
    assert load_content(tmp_path, content, data_set=[1, 2], **GEOMETRY).assumptions == ()
    with pytest.raises(InputError, match="not a coupled"):
        load_content(tmp_path, content, data_set=0)


@pytest.mark.parametrize("format_name", ["xrdml", "ras", "rasx", "brml", "uxd"])
def test_reduce_writes_what_load_returns(tmp_path, capsys, format_name):
    expected = load_content(tmp_path, WRITERS[format_name](simulate_scans(format_name)[0]), "film.scan", **GEOMETRY)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in GEOMETRY.items()]
    command = ["reduce", str(tmp_path / "film.scan"), f"--out={tmp_path}", *flags]
    assert main(command) == 0
    assert "Select others with --scan." in capsys.readouterr().err
    assert_curve(load(tmp_path / "film.ort"), expected.Q, expected.R, expected.dR, expected.dQ)
    assert main([*command, "--scan", "0"]) == 0
    assert len(load(tmp_path / "film_0.ort").Q) == 60
    assert main([*command, "--counts=det"]) == 1


@pytest.mark.parametrize("format_name", ["xrdml", "ras", "rasx", "brml"])
def test_truncated_file_is_refused(tmp_path, format_name):
    with pytest.raises(InputError, match="not a valid"):
        load_content(tmp_path, WRITERS[format_name](simulate_scans(format_name)[0])[:-200])


def test_oversized_archive_is_refused(tmp_path):
    with pytest.raises(InputError, match="32 MiB"):
        load_content(tmp_path, create_zip({"Experiment0/RawData0.xml": bytes(33 << 20)}))


def test_missing_geometry_and_overrides_are_assumptions(tmp_path):
    content = format_ras(simulate_scans("ras")[0][:1])
    footprint, resolution = load_content(tmp_path, content).assumptions
    assert "beam_width=" in footprint
    assert "divergence=" in resolution
    probe = load_content(tmp_path, content, wavelength=2 * WAVELENGTH, radiation="xray", **GEOMETRY)
    np.testing.assert_allclose(probe.Q[-1], Q[59] / 2)
    assert probe.assumptions == ("wavelength=3.0812 overrides the file's 1.5406 Å.",)
    assert "axis=" in load_content(tmp_path, content, axis="theta", **GEOMETRY).assumptions[0]


COUNTS = np.round(1e12 * R * ILLUMINATED)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (format_rows(TWO_THETA, COUNTS), {"axis": "2theta"}),
        (format_rows(TWO_THETA / 2, COUNTS), {"axis": "theta"}),
        ("# 2 theta\tcounts\t\n" + format_rows(TWO_THETA, COUNTS), {}),
        ("2Theta/Omega,Intensity\n" + format_rows(TWO_THETA, COUNTS, separator=","), {}),
        ("Angle,Intensity\n" + format_rows(TWO_THETA, COUNTS, separator=","), {"axis": "2theta"}),
        ("theta (mrad) counts\n" + format_rows(500 * np.radians(TWO_THETA), COUNTS), {}),
        (format_rows(TWO_THETA, COUNTS / 7, COUNTS**0.5 / 7), {"axis": "2theta"}),
        (format_rows(COUNTS, TWO_THETA, 0 * Q + 5), {"columns": "counts 2theta attenuator"}),
        ("2theta,counts\n" + "".join(f'{x},"{n:,.0f}"\n' for x, n in zip(TWO_THETA, COUNTS, strict=True)), {}),
    ],
    ids=range(9),
)
def test_text_with_an_angle_axis(tmp_path, text, options):
    probe = load_content(tmp_path, text, **options, **GEOMETRY)
    np.testing.assert_allclose([probe.Q, probe.R, probe.dR, probe.dQ], [Q, R, R / COUNTS**0.5, DQ], rtol=1e-6)
    assert isinstance(probe, XrayProbe)
    assert any("Cu Kα1" in message for message in probe.assumptions)


def test_count_rates_get_no_poisson_uncertainty(tmp_path):
    for text in "2theta cps\n" + format_rows(TWO_THETA, COUNTS), format_rows(TWO_THETA, R * ILLUMINATED):
        probe = load_content(tmp_path, text, axis="2theta", wavelength=WAVELENGTH, **GEOMETRY)
        np.testing.assert_allclose([probe.R, probe.dR], [R, 0.1 * R], rtol=1e-6)


def test_reflectivity_against_angle_is_not_normalized_again(tmp_path):
    probe = load_content(tmp_path, "theta R dR\n" + format_rows(TWO_THETA / 2, 0.8 * R, 0.01 * R), divergence=0.01)
    assert_curve(probe, Q, 0.8 * R, 0.01 * R, DQ)


def test_direct_beam_tail_does_not_set_the_scale(tmp_path):
    theta = np.arange(1, 200) * 0.005
    illuminated = 2 * norm.cdf(10 * np.sin(np.radians(theta)) / 2, scale=0.1 / FWHM) - 1
    counts = 1e9 * (compute_xray_reflectivity(theta) * illuminated + np.exp(-((theta / 0.015) ** 2)))
    probe = load_content(tmp_path, "theta counts\n" + format_rows(theta, counts), **GEOMETRY)
    np.testing.assert_allclose(probe.R, compute_xray_reflectivity(probe.T), rtol=0.02)
    assert probe.T[0] < 0.05


@pytest.mark.parametrize("options", [{"spin": "++"}, {"Q_unit": "1/A"}, {"axis": "Q"}], ids=str)
def test_options_for_reduced_curves_are_refused(tmp_path, options):
    with pytest.raises(InputError, match="holds an angle scan"):
        load_content(tmp_path, format_ras(simulate_scans("ras")[0]), **options)


def test_unnamed_attenuator_column_is_refused(tmp_path):
    with pytest.raises(InputError, match="attenuator"):
        load_content(tmp_path, format_rows(TWO_THETA, COUNTS, np.where(TWO_THETA < 1, 100, 1)), axis="2theta")


@pytest.mark.parametrize(
    ("name", "point_count", "two_theta", "wavelength", "first_counts"),
    [
        ("XRDML_attenuation.xrdml", 994, (0.065, 9.995), 1.540598, 232531),
        ("BRML_attenuation.brml", 396, (0.2, 4.15), 1.5406, 5073145 / 77),
        ("rigaku_test.ras", 1401, (2, 30), 1.540593, 7994),
        ("rigaku_test.rasx", 2151, (8.5, 30), 1.540593, 591),
        ("xray-tutorial.dat", 350, (0.2, 10.67), 1.5406, 100),
    ],
)
def test_real_scans(shared, name, point_count, two_theta, wavelength, first_counts):
    probe = load(shared / "files" / name)
    assert isinstance(probe, XrayProbe)
    assert len(probe.Q) == point_count
    assert probe.R.max() == pytest.approx(1)
    np.testing.assert_allclose(probe.Q[[0, -1]], 4 * np.pi * np.sin(np.radians(two_theta) / 2) / wavelength)
    assert (probe.R[0] / probe.dR[0]) ** 2 == pytest.approx(first_counts)
