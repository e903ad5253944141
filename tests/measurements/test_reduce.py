"""`refl1d-ml reduce` on simulated scans, whose true reflectivity is known, and on a real one."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from data_files import WAVELENGTH, compute_xray_reflectivity
from orsopy.fileio import load_orso
from refl1d.names import XrayProbe, load4
from scipy.stats import norm

from refl1d_ml import load
from refl1d_ml.cli.main import main

BEAM_WIDTH, SAMPLE_LENGTH = 0.1, 10
THETA = np.linspace(0.1, 1.3, 121)
COLUMNS = ["--two-theta=Two Theta", "--counts=det"]
GEOMETRY = [f"--wavelength={WAVELENGTH}", f"--beam-width={BEAM_WIDTH}", f"--sample-length={SAMPLE_LENGTH}"]


def format_scan(number, segments, flux=1e10, rng=None, direct_beam=0):
    """`segments` are tuples of angles, recorded attenuation and actual attenuation."""
    lines = [f"#S {number} a2scan", "#D Sun Jul 04 21:18:52 2021", "#N 5", "#L Two Theta  Seconds  filter  pass  det"]
    for theta, recorded, actual in segments:
        seconds = 1 + (theta > 0.8)
        illuminated = 2 * norm.cdf(SAMPLE_LENGTH * np.sin(np.radians(theta)) / 2, scale=BEAM_WIDTH / 2.35482) - 1
        counts = (
            flux * seconds / actual * (illuminated * compute_xray_reflectivity(theta) + direct_beam * (theta < 0.035))
        )
        counts = rng.poisson(counts) if rng else counts
        lines += [f"{2 * t} {s} {recorded} {1 / recorded} {n}" for t, s, n in zip(theta, seconds, counts, strict=True)]
    return "\n".join(lines) + "\n\n"


@pytest.fixture
def run_reduce(tmp_path):
    def run_command(text, *options):
        (tmp_path / "run.spec").write_bytes(text.encode())
        return main(["reduce", str(tmp_path / "run.spec"), "--out", str(tmp_path / "out"), *GEOMETRY, *options])

    return run_command


MISCALIBRATED = [(THETA[:31], 1000, 1400), (THETA[30:71], 30, 25), (THETA[68:], 1, 1)]
FILE_VARIANTS = {
    "plain": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace("  ", "\t"),
    "empty rows": lambda text: text.replace("\n", "\n\n"),
    "mca spectra": lambda text: text.replace("det\n", "det\n@A 1 2 3 4 \\\n 5 6 7 8 9\n#C paused\n"),
    "no last line end": str.rstrip,
}


@pytest.mark.parametrize("convert", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
@pytest.mark.parametrize("option", ["--attenuator=FILTER", "--transmission=pass"])
def test_stitching_corrects_miscalibrated_attenuators(run_reduce, tmp_path, convert, option):
    assert run_reduce(convert(format_scan(7, MISCALIBRATED)), *COLUMNS, option) == 0
    probe = load(tmp_path / "out/run_7.ort")
    assert isinstance(probe, XrayProbe)
    np.testing.assert_allclose(probe.T, THETA)
    np.testing.assert_allclose(probe.R, compute_xray_reflectivity(THETA), rtol=1e-5)


def test_orsopy_and_load4_read_the_result(run_reduce, tmp_path):
    run_reduce(format_scan(7, MISCALIBRATED), *COLUMNS, "--attenuator=filter", "--divergence=0.01")
    file = str(tmp_path / "out/run_7.ort")
    assert load_orso(file)[0].info.data_source.experiment.start_date.year == 2021
    np.testing.assert_allclose(load4(file).dT, 0.01)


def test_scans_on_different_grids_stitch_in_any_direction(run_reduce, tmp_path):
    second_range = THETA[50:] + 0.003
    text = format_scan(1, [(THETA[:60], 1, 50)]) + format_scan(2, [(second_range[::-1], 1, 1)])
    assert run_reduce(text, *COLUMNS, "--scan", "1+2") == 0
    probe = load(tmp_path / "out/run_1+2.ort")
    assert len(probe.Q) == 60 + 71
    np.testing.assert_allclose(probe.R, compute_xray_reflectivity(probe.T), rtol=0.01)


def test_uncertainties_match_the_scatter(run_reduce, tmp_path):
    rng, calibrated = np.random.default_rng(0), [(theta, actual, actual) for theta, _, actual in MISCALIBRATED]
    run_reduce(
        "".join(format_scan(index, calibrated, 1e9, rng) for index in range(1, 11)), *COLUMNS, "--attenuator=filter"
    )
    probes = [load(file) for file in (tmp_path / "out").iterdir()]
    expected = compute_xray_reflectivity(THETA)
    scales = [np.average(probe.R / expected, weights=(expected / probe.dR) ** 2) for probe in probes]
    residuals = [(probe.R - scale * expected) / probe.dR for probe, scale in zip(probes, scales, strict=True)]
    assert len(probes) == 10
    assert np.std(residuals) == pytest.approx(1, abs=0.08)
    np.testing.assert_allclose(scales, 1, atol=0.01)


def test_zero_counts_have_an_uncertainty(run_reduce, tmp_path):
    run_reduce(format_scan(1, [(THETA, 1, 1)], 1e4, np.random.default_rng(0)), *COLUMNS)
    data = load_orso(str(tmp_path / "out/run_1.ort"))[0].data
    assert (data[:, 1] == 0).any()
    assert (data[:, 2] > 0).all()


@pytest.mark.parametrize("direct_beam", [0.5, 0.1])
def test_direct_beam_is_dropped(run_reduce, tmp_path, direct_beam):
    run_reduce(format_scan(1, [(np.arange(100) * 0.01, 1, 1)], direct_beam=direct_beam), *COLUMNS)
    probe = load(tmp_path / "out/run_1.ort")
    np.testing.assert_allclose(probe.R, compute_xray_reflectivity(np.arange(4, 100) * 0.01), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--two-theta=tth"], "Two Theta, Seconds, filter, pass, det"),
        ([COLUMNS[0], "--counts=roi"], "no column 'roi'. Its columns are Two Theta, Seconds"),
        ([COLUMNS[0]], "requires --counts"),
        ([*COLUMNS, "--scan=8"], "no scan 8"),
        ([*COLUMNS, "--attenuator=pass"], "--transmission"),
        ([*COLUMNS, "--wavelength=0"], "--wavelength"),
    ],
)
def test_invalid_options_write_no_file(run_reduce, tmp_path, capsys, options, message):
    assert run_reduce(format_scan(7, MISCALIBRATED), *options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_different_reduction_requires_overwrite(run_reduce, tmp_path):
    text = format_scan(7, MISCALIBRATED)
    assert run_reduce(text, *COLUMNS) == run_reduce(text, *COLUMNS) == 0
    before = (tmp_path / "out/run_7.ort").read_text()
    assert run_reduce(text, *COLUMNS, "--wavelength=1") == 1
    assert (tmp_path / "out/run_7.ort").read_text() == before
    assert run_reduce(text, *COLUMNS, "--wavelength=1", "--overwrite") == 0


def test_rerun_adds_appended_scans_and_points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join(format_scan(number, MISCALIBRATED) for number in (1, 2, 3))
    command = ["reduce", "run.spec", "--out=out", "--attenuator=filter", *COLUMNS, *GEOMETRY]
    for length in len(text) // 2, text.index("\n", len(text) // 2 + 500) - 3, len(text):
        Path("run.spec").write_text(text[:length])
        os.utime("run.spec", (length, length))
        assert main(command) == 0
    assert [len(load(f"out/run_{number}.ort").Q) for number in (1, 2, 3)] == [121] * 3


@pytest.mark.parametrize("cell", ["nan", "None", ""])
def test_unreadable_counts_are_dropped_and_counted(run_reduce, tmp_path, capsys, cell):
    lines = format_scan(1, [(THETA, 1, 1)]).splitlines()
    lines[50] = f"{lines[50].rpartition(' ')[0]} {cell}"
    assert run_reduce("\n".join(lines), *COLUMNS) == 0
    assert "1 of 121 points" in capsys.readouterr().err
    probe = load(tmp_path / "out/run_1.ort")
    np.testing.assert_allclose(probe.R, compute_xray_reflectivity(np.delete(THETA, 46)), rtol=1e-5)


@pytest.mark.slow
def test_example_recovers_the_film(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples/reduce_and_fit.py"))["result"]
    assert result.x[list(result.labels).index("film thickness")] == pytest.approx(230, abs=0.5)


def test_output_name_collision_is_refused(tmp_path, capsys):
    files = [tmp_path / name for name in ("run.001", "run.002", "run.spec", "run.dat")]
    for index, file in enumerate(files):
        file.write_text(format_scan(1, [(THETA[: 50 + index], 1, 1)]))
    assert main(["reduce", *map(str, files), f"--out={tmp_path}", "--overwrite", *COLUMNS, *GEOMETRY]) == 1
    assert [len(load(tmp_path / f"{stem}_1.ort").Q) for stem in ("run.001", "run.002", "run")] == [50, 51, 52]
    assert "is the output of" in capsys.readouterr().err


def test_aborted_scan_is_skipped(run_reduce, tmp_path):
    assert run_reduce(format_scan(6, []) + format_scan(7, MISCALIBRATED) + format_scan(7, MISCALIBRATED), *COLUMNS) == 0
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["run_7.2.ort", "run_7.ort"]


def test_real_scan(shared, tmp_path):
    options = "--scan 1046 --two-theta tt --counts p100k_roi2 --attenuator atten_position --wavelength 0.6889"
    geometry = ["--beam-width=0.072", "--sample-length=10", f"--out={tmp_path}"]
    assert main(["reduce", str(shared / "files/example.spec"), *options.split(), *geometry]) == 0
    probe = load(tmp_path / "example_1046.ort")
    assert len(probe.Q) == 80
    assert probe.Q[-1] == pytest.approx(0.15918, abs=1e-5)
    np.testing.assert_allclose(probe.R[probe.Q < 0.029], 1, atol=0.05)
