"""β fractions, lattice constants and refusals, through the commands and the public functions."""

import csv
import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from xrd_frames import DETECTOR, TI64, WAVELENGTH, make_fcc, make_frame, make_parameters, run_xrd_command, write_poni

import refl1d_ml
from refl1d_ml.cli.main import main
from refl1d_ml.errors import InputError
from refl1d_ml.xrd import predict, stacks
from refl1d_ml.xrd.cake import Grid, PatternRejectedError
from refl1d_ml.xrd.crystallography import make_bcc, make_hcp
from refl1d_ml.xrd.estimator import find_estimators
from refl1d_ml.xrd.geometry import import_extra
from refl1d_ml.xrd.indexing import index_rings
from refl1d_ml.xrd.integration import Table
from refl1d_ml.xrd.simulation.cakes import simulate_cake
from refl1d_ml.xrd.simulation.detector import simulate_frame
from refl1d_ml.xrd.simulation.grains import simulate_grain_statistics
from refl1d_ml.xrd.simulation.rendering import render_pattern
from refl1d_ml.xrd.simulation.sampling import sample_parameters

ZIRCONIUM_OPTIONS = ["--composition", "Zr-7Nb", "--alpha", "3.232", "5.147", "--beta", "3.56"]


@pytest.fixture
def frame():
    return make_frame()


@pytest.fixture
def poni(tmp_path):
    return write_poni(tmp_path)


def make_table(sector_count):
    """(row, column): 2θ in degrees, then the intensity of each sector."""
    edges = np.linspace(1, 7, 700)
    pattern, _ = render_pattern(
        make_parameters(), edges, sector_count, simulate_grain_statistics, np.random.default_rng(0)
    )
    two_theta = np.degrees(2 * np.arcsin((edges[1:] + edges[:-1]) / 2 * WAVELENGTH / (4 * np.pi)))
    return np.column_stack([two_theta, pattern.T])


@pytest.mark.slow
def test_simulated_series_is_predicted_plotted_and_resumed(tmp_path):
    frames, output_directory = tmp_path / "frames", tmp_path / "out"
    simulate = ["xrd", "simulate", "--out", str(frames), "--count", "2", "--size", "800", "--grains", "50000"]
    assert main(simulate) == 0
    assert main(simulate) == 1
    Image.fromarray(np.zeros((800, 800), "int32")).save(frames / "blank.tif")
    files = [frames / "frame_00001.tif", frames / "blank.tif", frames / "frame_00000.tif"]
    options = ["--poni", frames / "geometry.poni", "--out", output_directory, "--json", "--pictures", "--workers=1"]
    process = run_xrd_command("predict", *files, *options)
    second, blank, first = json.loads(process.stdout)
    assert (process.returncode, blank["beta_fraction"], blank["status"]) == (1, None, "refused")
    labels = csv.DictReader((frames / "labels.csv").read_text(encoding="utf-8-sig").splitlines())
    for row, label in zip((first, second), labels, strict=True):
        assert row["beta_fraction"] == pytest.approx(float(label["beta_fraction"]), abs=2 * row["uncertainty"])
        assert (output_directory / row["picture"]).exists()
    assert len((output_directory / "results.csv").read_text(encoding="utf-8").splitlines()) == 4
    assert (output_directory / "beta_fraction.png").exists()
    resumed = run_xrd_command("predict", *files, *options)
    assert "2/3 files already done" in resumed.stderr
    assert resumed.stdout == process.stdout


@pytest.mark.slow
def test_bundled_network_is_accurate_and_calibrated():
    rng, [estimator], grid = np.random.default_rng(123), find_estimators(), Grid.for_alloy(TI64).oversampled
    rows = []
    for _ in range(120):
        parameters = sample_parameters(TI64, rng)
        prediction = estimator.predict(Table(grid.q, simulate_cake(parameters, grid, rng).intensity))
        if prediction.status == "ok":
            rows.append((abs(prediction.beta_fraction - parameters.phases[1].volume_fraction), prediction.uncertainty))
    errors, uncertainties = np.transpose(rows)
    assert len(rows) >= 117
    assert errors.mean() < 0.016
    assert np.mean(errors < 1.96 * uncertainties) > 0.94
    assert np.median(uncertainties) < 0.03


def test_result_does_not_depend_on_frame_encoding(frame, poni):
    expected = refl1d_ml.xrd.predict(frame, poni=poni)
    assert expected.beta_fraction == pytest.approx(0.3, abs=0.02)
    rng, is_gap = np.random.default_rng(1), frame < 0
    with_hot_pixels, with_artifact, is_artifact = frame.copy(), frame.copy(), np.zeros(frame.shape, bool)
    with_hot_pixels.flat[rng.integers(frame.size, size=300)] = 10**7
    with_hot_pixels[300:302, 500:503] = 10**6
    is_artifact[150:230, 300:380] = True
    with_artifact[is_artifact] = 10**5
    for name, actual in {
        "flipped": predict(frame[::-1], poni, flip=True),
        "mirrored": predict(frame[:, ::-1], poni, flip_left_right=True),
        "masked": predict(with_artifact[::-1], poni, mask=is_artifact[::-1], flip=True),
        "masked array": predict(np.ma.array(with_artifact, mask=is_artifact), poni),
        "hot pixels": predict(with_hot_pixels, poni),
        "gaps of zeros": predict(frame.clip(0), poni),
        "gaps at full scale": predict(frame.astype("uint32"), poni),
        "gaps at full scale, converted to float": predict(frame.astype("uint32").astype(float), poni),
        "big-endian": predict(frame.astype(">i4"), poni),
        "scaled, gaps of NaN": predict(np.where(is_gap, np.nan, frame * 1e-6), poni),
        "gain": predict(frame * 2.5, poni),
        "gain, rounded": predict((frame * 1.3).round(), poni),
        "flat-fielded": predict(np.where(is_gap, -1, frame * rng.normal(1, 0.02, frame.shape)), poni),
        "dark subtracted": predict(np.where(is_gap, -1, frame - 40 + rng.normal(0, 3, frame.shape)), poni),
        "dark subtracted, in integers": predict(np.where(is_gap, -1000, frame - 35), poni),
    }.items():
        assert (actual.beta_fraction, actual.message) == (pytest.approx(expected.beta_fraction, abs=0.006), ""), name


@pytest.mark.parametrize("beta_a", [3.23, 3.2305, 3.2987])
def test_lattice_constants_are_accurate_to_a_hundredth_of_a_percent(beta_a, poni):
    assert astuple(predict(make_frame(0.3, beta_a), poni).lattice) == pytest.approx((2.93, 4.68, beta_a), rel=1e-4)


def test_broad_blended_rings_give_both_lattice_constants(poni):
    parameters = make_parameters(0.4, 3.29)
    phases = [replace(phase, microstrain=0.006) for phase in parameters.phases]
    frame = simulate_frame(replace(parameters, phases=phases), DETECTOR, np.random.default_rng(0))
    assert astuple(predict(frame, poni).lattice) == pytest.approx((2.93, 4.68, 3.29), rel=5e-4)


def test_lattice_constants_are_not_biased_by_center_offset_strain_and_texture(poni):
    rng, parameters = np.random.default_rng(4), make_parameters(0.5)
    textures = [phase.texture for phase in sample_parameters(TI64, rng).phases]
    assert all(texture.weights.sum() > 0.3 for texture in textures)
    phases = [
        replace(phase, texture=texture, strain=0.003)
        for phase, texture in zip(parameters.phases, textures, strict=True)
    ]
    frame = simulate_frame(replace(parameters, phases=phases), replace(DETECTOR, poni=(0.1903, 0.22)), rng)
    assert astuple(predict(frame, poni).lattice) == pytest.approx((2.93, 4.68, 3.23), rel=2e-4)


@pytest.mark.parametrize(("sector_count", "separator", "header"), [(36, "\t", ""), (10, ";", "Scan 7\n2theta;a;b")])
def test_caked_table_gives_fraction(sector_count, separator, header, tmp_path):
    table = make_table(sector_count)[::-1]
    np.savetxt(tmp_path / "cake.dat", table, delimiter=separator, header=header, comments="")
    assert predict(tmp_path / "cake.dat", wavelength=WAVELENGTH).beta_fraction == pytest.approx(0.3, abs=0.02)
    assert predict(table, wavelength=WAVELENGTH * 1.05).status == "refused"


def test_one_dimensional_pattern_gives_fraction_with_larger_uncertainty(tmp_path):
    table = make_table(36)
    two_theta, intensity = table[:, 0], table[:, 1:].mean(axis=1)
    expected = predict(np.column_stack([two_theta, intensity]), wavelength=WAVELENGTH)
    assert expected.beta_fraction == pytest.approx(0.3, abs=0.02)
    assert expected.uncertainty > 1.1 * predict(table, wavelength=WAVELENGTH).uncertainty
    q = 4 * np.pi / WAVELENGTH * np.sin(np.radians(two_theta) / 2)
    for columns, header, wavelength in [
        ([two_theta, intensity, np.sqrt(intensity)], "", WAVELENGTH),
        ([two_theta, intensity], "a.tif\n2-Theta Angle (Degrees)\nIntensity\n       699", WAVELENGTH),  # Fit2D
        ([10 * q, intensity], "# Wavelength: 1.5e-11\n#       q_nm^-1             I ", None),
        ([two_theta, intensity], "# Wavelength: 1.5e-11 m\n# 2th_deg\t I", None),
        ([np.radians(two_theta), intensity], "#       2th_rad             I ", WAVELENGTH),
    ]:
        np.savetxt(tmp_path / "pattern.xy", np.column_stack(columns), header=header, comments="")
        actual = predict(tmp_path / "pattern.xy", wavelength=wavelength)
        assert actual.beta_fraction == pytest.approx(expected.beta_fraction, abs=1e-3), header
    saturated = np.column_stack([two_theta, np.minimum(intensity, 0.3 * intensity.max())])
    assert "saturated" in predict(saturated, wavelength=WAVELENGTH).message


@pytest.mark.parametrize("unit", ["2th_deg", "2th_rad", "q_nm^-1", "q_A^-1"])
def test_pattern_written_by_pyfai_requires_no_wavelength(unit, frame, poni, tmp_path):
    path, integrator = tmp_path / "pattern.xy", import_extra("pyFAI").load(str(poni))
    with ThreadPoolExecutor(1) as thread:  # OpenMP in the main thread would deadlock the forks of later tests.
        thread.submit(integrator.integrate1d, frame, 700, filename=str(path), unit=unit, mask=frame < 0).result()
    prediction = predict(path)
    assert prediction.beta_fraction == pytest.approx(0.3, abs=0.02)
    assert astuple(prediction.lattice) == pytest.approx((2.93, 4.68, 3.23), rel=3e-4)
    if unit.startswith("2th"):
        assert predict(path, wavelength=1.01 * WAVELENGTH).lattice.beta_a == pytest.approx(1.01 * 3.23, rel=3e-4)


@pytest.mark.slow
def test_blank_frames_and_wrong_geometries_are_refused(frame, poni, tmp_path):
    noise = np.random.default_rng(0).poisson(20, frame.shape)
    for blank in (noise, noise > 30, np.full(frame.shape, 7), np.full(frame.shape, np.nan)):
        assert predict(blank, poni).beta_fraction is None
    assert "geometry" in predict(np.roll(frame, 4, axis=0), poni).message
    for offset in (10, 30, 60, 100, 200, 300):
        assert predict(np.roll(frame, offset, axis=1), poni).status == "refused"
    assert predict(frame, poni, flip=True).status == "refused"
    for factor in (0.5, 0.9, 0.95, 1.05, 1.1, 1.41):
        assert predict(frame, write_poni(tmp_path, factor)).status == "refused", factor


@pytest.mark.parametrize(
    "crystal",
    [
        make_fcc(4.05, (("Al", 1),)),
        make_fcc(3.92, (("Pt", 1),)),
        make_fcc(3.59, (("Fe", 1),)),
        make_fcc(4.33, (("Ti", 1),)),
        make_bcc(2.87, (("Fe", 1),)),
        make_bcc(3.03, (("V", 1),)),
        make_hcp(3.21, 5.21, (("Mg", 1),)),
        make_hcp(2.66, 4.95, (("Zn", 1),)),
        make_hcp(3.23, 5.15, (("Zr", 1),)),
    ],
    ids=lambda crystal: f"{crystal.sites[0][0][0][0]} {crystal.a}",
)
def test_other_materials_are_refused(crystal):
    rng = np.random.default_rng(0)
    for _ in range(15):
        parameters = sample_parameters(TI64, rng)
        phase = replace(parameters.phases[0], crystal=crystal, a=crystal.a, c=crystal.c, volume_fraction=1.0)
        with pytest.raises(PatternRejectedError):
            index_rings(simulate_cake(replace(parameters, phases=(phase,)), Grid.for_alloy(TI64), rng), TI64)


@pytest.mark.parametrize("wavelength", [0.0, 1.4e-11, np.nan])
def test_wavelength_of_pixel_list_is_validated(wavelength, tmp_path):
    np.savez(tmp_path / "pixels.npz", tth_deg=[3.0], azi_deg=[0.0], counts=[1], wavelength_A=wavelength)
    with pytest.raises(InputError, match="wavelength_A must be"):
        predict(tmp_path / "pixels.npz")


def test_invalid_input_raises_error_with_cause(frame, poni, tmp_path, monkeypatch):
    image, truncated, empty = (tmp_path / name for name in ("image.tif", "truncated.tif", "empty"))
    Image.fromarray(frame).save(image)
    truncated.write_bytes(image.read_bytes()[:900_000])
    empty.touch()
    for message, source, options in [
        ("frame requires poni", image, {}),
        ("frame requires poni", image, {"wavelength": 0.15}),
        ("wavelength must be .* got 89", image, {"wavelength": 89}),
        ("flip requires poni", image, {"wavelength": 0.15, "flip": True}),
        (r"got shape \(60, 0\)", np.zeros((60, 0)), {"wavelength": 0.15}),
        ("array of numbers", np.full((60, 9), "2theta"), {"wavelength": 0.15}),
        ("index must be from 0 to 0; got 1", image, {"poni": poni, "index": 1}),
        ("not a readable image", truncated, {"poni": poni}),
        ("not a readable image", poni, {"poni": poni}),
        ("not an HDF5 file", f"{image}::/data", {"poni": poni}),
        ("not a table", empty, {"wavelength": 0.15}),
        (".poni file", image, {"poni": empty}),
        ("file's detector has", frame[1:, 7:], {"poni": poni}),
        ("mask must have the frame's shape", image, {"poni": poni, "mask": frame[1:]}),
        ("none", image, {"poni": poni, "network": "none"}),
    ]:
        with pytest.raises(InputError, match=message):
            predict(source, **options)
    monkeypatch.setitem(sys.modules, "fabio", None)
    with pytest.raises(InputError, match=r"refl1d-ml\[xrd\]"):
        predict(empty, poni)
    monkeypatch.setattr(stacks, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="limit"):
        predict(image, poni)


def test_command_errors_name_flags(capsys):
    assert main(["xrd", "predict", "a.dat", "--wavelength=0.15", "--flip-left-right"]) == 1
    assert "--flip-left-right requires --poni" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options", "expected", "tolerance"),
    [
        ("pixium_03150.tif", {"poni": "DLS_CeO2_1200mm_pyFAI.poni"}, 0.60, 0.06),
        ("pixium_03155.tif", {"poni": "DLS_CeO2_1200mm.poni", "flip": True}, 0.60, 0.06),
        ("103818.npz", {}, 0.0, 0.03),
        ("103840.npz", {}, 0.08, 0.02),
        ("103843.npz", {}, 0.08, 0.02),
        ("pixium_03152.tif", {"poni": "DLS_CeO2_1200mm.poni"}, None, None),
        ("pilatus2M_CeO2_103852.cbf", {"poni": "pilatus2M_CeO2_103852.poni", "flip": True}, None, None),
        ("adc_041_00001.dat", {"wavelength": 0.1392}, None, None),
    ],
)
@pytest.mark.slow
def test_real_frames(name, options, expected, tolerance, shared, monkeypatch):
    monkeypatch.chdir(shared / "xrd")
    assert predict(name, **options).beta_fraction == pytest.approx(expected, abs=tolerance)


@pytest.mark.slow
def test_network_for_another_alloy_is_trained_and_selected(tmp_path, registry_home):
    assert main(["xrd", "train", "--composition", "Zr-7Nb"]) == 1
    assert main(["xrd", "simulate", "--out", str(tmp_path), "--size=800", "--fraction=0.25", *ZIRCONIUM_OPTIONS]) == 0
    files = tmp_path / "frame_00000.tif", tmp_path / "geometry.poni"
    assert predict(*files).status == "refused"
    assert main(["xrd", "train", "--steps=160", *ZIRCONIUM_OPTIONS]) == 0
    prediction = predict(*files)
    assert (prediction.network, prediction.beta_fraction) == ("my-xrd-zr-7nb", pytest.approx(0.25, abs=0.1))
    assert not list(registry_home.glob("checkpoints/*"))


@pytest.mark.slow
def test_reference_network_learns_from_pure_phases(tmp_path, frame, poni):
    assert main(["xrd", "train", "--net=paper", "--steps=250", "--name=paper"]) == 0
    assert find_estimators("paper")[0].card.scores["mixture_mse"] < 0.01
    assert main(["xrd", "simulate", "--out", str(tmp_path), "--paper", "--fraction=0.35"]) == 0
    prediction = predict(tmp_path / "frame_00000.tif", tmp_path / "geometry.poni", network="paper")
    assert prediction.beta_fraction == pytest.approx(0.35, abs=0.12)
    assert "only frames like" in predict(frame, poni, network="paper").message


@pytest.mark.slow
def test_example_recovers_simulated_fractions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "xrd_heating.py")
    fractions = [prediction.beta_fraction for prediction in example["predictions"]]
    assert fractions == pytest.approx(example["FRACTIONS"], abs=0.04)
    assert (tmp_path / "cake.png").exists()


@pytest.mark.slow
def test_workers_forked_after_prediction_do_not_deadlock(frame, poni, tmp_path):
    Image.fromarray(frame).save(tmp_path / "a.tif")
    poni.rename(tmp_path / "a.poni")
    script = (
        "from refl1d_ml.cli.main import main; from refl1d_ml.xrd import predict; predict('a.tif', 'a.poni'); "
        "assert main('xrd predict a.tif --poni a.poni --out out --pictures --workers 1'.split()) == 0"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
