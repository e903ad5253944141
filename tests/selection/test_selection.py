"""`compare_models`, `build_model` and their commands, on simulated curves."""

import copy
import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from bumps.fitproblem import load_problem
from orsopy import fileio
from orsopy.fileio.model_building_blocks import DENSITY_RESOLVERS
from orsopy.fileio.model_language import SampleModel
from refl1d.names import SLD, Experiment, FitProblem, Magnetism, PolarizedQProbe, QProbe, Stack, air
from scipy.special import ndtr
from simulated_data import integrate_resolution, make_film, make_problem, simulate_probe

import refl1d_ml
from refl1d_ml import InputError
from refl1d_ml.cli.main import main
from refl1d_ml.plots.records import Profile
from refl1d_ml.selection.curve_limits import CurveLimits
from refl1d_ml.selection.features import ProfileDraws, align_profile, find_shared_features
from refl1d_ml.selection.materials import Radiation, parse_material
from refl1d_ml.selection.output_directory import prepare_output_directory, write_record
from refl1d_ml.selection.periodic import find_bragg_peak
from refl1d_ml.selection.specification import derive_specification

Q = np.geomspace(0.008, 0.22, 140)
SILICON = SLD("Si", rho=2.0737)
SCRIPT = """
from refl1d.names import *
from refl1d_ml import load
layers = [SLD(f"layer {{i}}", rho=3)(100, 4) for i in range({layer_count})]
for layer in layers:
    layer.thickness.range(20, 300), layer.material.rho.range(0, 8)
sample = Stack([SLD("Si", rho=2.0737)(0, 4), *layers, air])
problem = FitProblem(Experiment(sample=sample, probe=load("curve.txt", FWHM=False{options})))
"""


def make_stack(*layers, ambient=0.0):
    """`layers` are (thickness, SLD) from the silicon up."""
    slabs = [SLD(f"layer {index}", rho=rho)(thickness, 4) for index, (thickness, rho) in enumerate(layers)]
    return Stack([SILICON(0, 4), *slabs, SLD("ambient", rho=ambient)])


def simulate_table(sample, q=Q, q_offset=0.0, seed=0, is_reversed=False):
    """Q, R, dR and dQ (1σ)."""
    sign = -1 if is_reversed else 1
    r = integrate_resolution(sample, sign * (q + q_offset), 0.015 * q) + 1e-7
    return np.column_stack([q, np.random.default_rng(seed).normal(r, 0.03 * r), 0.03 * r, 0.015 * q])


def write_curve(path, sample, **options):
    np.savetxt(path, simulate_table(sample, **options))
    return path


def write_orso(path, tables, stack=None, probe="neutron"):
    """`tables` maps ORSO's spin labels to tables."""
    datasets = []
    for polarization, table in tables.items():
        info = fileio.Orso.empty()
        info.data_set, info.data_source.experiment.probe = polarization, probe
        info.data_source.measurement.instrument_settings.polarization = polarization
        info.data_source.sample.model = stack and SampleModel(stack)
        info.columns = [fileio.Column("Qz", "1/angstrom"), fileio.Column("R")]
        info.columns += [fileio.ErrorColumn("R", value_is="sigma"), fileio.ErrorColumn("Qz", value_is="sigma")]
        datasets.append(fileio.OrsoDataset(info, table))
    fileio.save_orso(datasets, str(path))
    return path


def get_values(model):
    return dict(zip(model.result.labels, model.result.x, strict=True))


def check_script(model, directory):
    """The script on disk gives the fit's χ² under bumps' own loader."""
    problem = load_problem(model.save(directory))
    assert problem.labels() == list(model.result.labels)
    assert problem.chisq() == pytest.approx(model.result.chisq, rel=2e-3)


def test_compare_models_prefers_narrower_prior_by_its_occam_factor():
    problems = [make_problem(sample := make_film(), simulate_probe(sample)) for _ in range(2)]
    thickness = problems[1].parameters[2]
    thickness.range(140, 161)  # a tenth of the range
    problems[1].model_reset()
    comparison = refl1d_ml.compare_models(problems, seed=0)
    narrow, wide = comparison.models
    assert (narrow.name, wide.name) == ("model 2", "model 1")
    assert comparison.error_scale is None
    assert narrow.log_evidence - wide.log_evidence == pytest.approx(np.log(10), abs=0.15)
    assert narrow.probability == pytest.approx(10 / 11, abs=0.02)
    assert narrow.result.log_evidence == narrow.log_evidence
    assert narrow.chisq == pytest.approx(problems[1].chisq())
    assert wide.log_evidence == pytest.approx(refl1d_ml.fit(problems[0], evidence=True).log_evidence, abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "values of R differ"),
        ({"q": Q}, "have 120 and 140 points"),
        ({"relative_dr": 0.04, "noise": 0.5}, "error bars"),
    ],
)
def test_compare_models_refuses_different_data(options, message):
    problems = [make_problem(sample := make_film(), simulate_probe(sample, **item)) for item in ({}, options)]
    with pytest.raises(InputError, match=f"model 1 and model 2 do not fit the same data: .*{message}"):
        refl1d_ml.compare_models(problems)


@pytest.mark.slow
def test_compare_command_ranks_true_layer_count_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_curve(tmp_path / "curve.txt", make_stack((60, 6), (180, 3.5)))
    for name, layer_count, options in ("a", 1, ""), ("b<i>", 2, ""), ("c", 3, ""), ("d", 2, ", Q_range=(0, 0.1)"):
        (tmp_path / f"{name}.py").write_text(SCRIPT.format(layer_count=layer_count, options=options))
    assert main(["compare", "a.py", "b<i>.py", "c.py", "--json", "--out", "out"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert [model["name"] for model in record["models"]] == ["b<i>.py", "c.py", "a.py"]
    assert record["models"][0]["probability"] > 0.9
    assert record["models"][2]["chisq"] > 20
    page = (tmp_path / "out/comparison.html").read_text()
    assert "b&lt;i&gt;.py" in page
    assert "<i>" not in page
    assert (tmp_path / "out/fit-2.html").is_file()
    assert main(["compare", "a.py", "d.py"]) == 1
    assert "a.py and d.py do not fit the same data" in capsys.readouterr().err


@pytest.mark.slow
def test_fit_command_finds_two_layers_and_protects_edited_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_curve(tmp_path / "it's a curve.txt", make_stack((60, 6), (180, 3.5)))
    command = ["fit", "it's a curve.txt", "--substrate", "Si@2.33", "--out", "out"]  # without a native oxide
    assert main([*command, "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["best"] == "2 layers"
    assert {model["name"][0] for model in record["models"]} >= set("012345")
    values = [
        record["parameters"][f"layer {index} {name}"]["value"] for index in (1, 2) for name in ("thickness", "rho")
    ]
    assert values == pytest.approx([60, 6, 180, 3.5], rel=0.02)
    assert sum(feature.startswith("Shared") for feature in record["features"]) == 5  # interfaces and layers
    assert any("suggests neutrons" in item["message"] for item in record["diagnostics"])

    moved = shutil.copytree(tmp_path / "out", tmp_path / "moved")
    assert load_problem(moved / "model.py").chisq() == pytest.approx(record["chisq"], rel=2e-3)
    exported = derive_specification([moved / "model-ml.ort"], [], [], None, [], [{}])
    assert not exported.assumptions
    assert [item.quantities["thickness"].start for item in exported.stated_layers] == pytest.approx(values[::2])
    assert main([*command, "--layers", "2"]) == 0
    assert "Give --radiation." in capsys.readouterr().out
    with (tmp_path / "out/model.py").open("a") as stream:
        stream.write("# edited\n")
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert "# edited" in (tmp_path / "out/model.py").read_text()


@pytest.mark.slow
def test_q_offset_and_width_convention_follow_from_data(tmp_path):
    table = simulate_table(make_stack((420, 5)), q=np.linspace(0.008, 0.15, 200), q_offset=6e-4)
    np.savetxt(tmp_path / "curve.txt", table * [1, 1, 1, 2.3548])
    model = refl1d_ml.build_model(tmp_path / "curve.txt", "Si", layers=(0, 2), seed=0)
    assert model.comparison.best.name == "1 layer"
    stderr = model.result.stderr[model.result.labels.index("resolution_scale")]
    assert get_values(model)["resolution_scale"] == pytest.approx(1 / 2.3548, abs=3 * stderr)
    assert get_values(model)["q_offset"] == pytest.approx(6e-4, rel=0.1)
    assert get_values(model)["layer 1 thickness"] == pytest.approx(420, abs=1)
    check_script(model, tmp_path / "out")


@pytest.mark.slow
def test_contrasts_share_one_solvated_film_on_known_oxide(tmp_path):
    paths = []
    for index, water in enumerate((6.2, -0.56)):
        sample = make_stack((18, 3.47), (130, 0.7 * 1.2 + 0.3 * water), ambient=water)
        paths.append(write_curve(tmp_path / f"{index}.txt", sample, seed=index, is_reversed=True))
    model = refl1d_ml.build_model(
        paths, "Si", ambient=["D2O", "H2O"], known_layers=[("SiO2", 15)], layers=(0, 2), FWHM=np.False_, seed=0
    )
    values = get_values(model)
    assert model.comparison.best.name == "known + 1 layer"
    assert model.layer_count == 2
    actual = [values[name] for name in ("layer 1 thickness", "layer 1 rho", "layer 1 solvent", "D2O rho")]
    assert actual == pytest.approx([130, 1.2, 0.3, 6.2], rel=0.05)
    check_script(model, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["air | Ni 14 | Si", "air | Ti 3 | unobtainium 2 | Si"])
def test_polarized_orso_file_needs_no_arguments_even_if_its_stack_is_wrong(tmp_path, stack):
    tables = {
        spin: simulate_table(make_stack((150, 9.4 + sign * 1.4)), seed=sign + 1)
        for spin, sign in (("pp", 1), ("mm", -1))
    }
    model = refl1d_ml.build_model(write_orso(tmp_path / "curve.ort", tables, stack), layers=(0, 2), seed=0)
    name, layer = ("stated stack", "Ni (1)") if "Ni" in stack else ("1 layer", "layer 1")
    assert model.comparison.best.name == name
    actual = [get_values(model)[f"{layer} {quantity}"] for quantity in ("thickness", "rho", "rhoM")]
    assert actual == pytest.approx([150, 9.4, 1.4], rel=0.02)
    check_script(model, tmp_path / "out")


@pytest.mark.slow
def test_step_between_two_angles_adds_no_layer(tmp_path):
    table = simulate_table(make_stack((250, 4.5)))
    table[Q > 0.04, 1:3] *= 0.88
    np.savetxt(tmp_path / "curve.txt", table)
    model = refl1d_ml.build_model(tmp_path / "curve.txt", "Si@2.33", layers=(0, 3), FWHM=False, seed=0)
    assert model.layer_count == 1
    assert get_values(model)["layer 1 thickness"] == pytest.approx(250, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["footprint", "dead time", "curvature"])
def test_error_at_critical_edge_adds_no_layer(tmp_path, fault):
    q = np.linspace(0.012, 0.3, 120)
    sample = SLD("Si", rho=20.062, irho=0.457)(0, 3) | SLD("film", rho=12)(77, 5) | air
    r = integrate_resolution(sample, q, np.full(len(q), 8e-4 if fault == "curvature" else 2e-4))
    r *= {"footprint": np.minimum(q / 0.045, 1) ** 0.45, "dead time": 1 / (1 + 0.35 * r), "curvature": 1}[fault]
    table = np.column_stack([q, np.random.default_rng(0).normal(r, 0.01 * r), 0.01 * r, np.full(len(q), 2e-4)])
    np.savetxt(tmp_path / "curve.txt", table)
    model = refl1d_ml.build_model(tmp_path / "curve.txt", "Si@2.33", layers=(0, 3), FWHM=False, seed=0)
    assert model.layer_count == 1
    assert get_values(model)["layer 1 thickness"] == pytest.approx(77, rel=0.01)
    if fault == "curvature":
        assert get_values(model)["resolution_scale"] > 2.5
    else:
        assert any("systematic_errors=False" in item.message for item in model.result.diagnostics)
    check_script(model, tmp_path / "out")


def test_systematic_errors_follow_plateau_and_slope(tmp_path):
    q = np.linspace(0.005, 0.2, 3901)
    r = np.minimum(0.02 / q, 1) ** 4
    np.savetxt(tmp_path / "curve.txt", np.column_stack([q, r, 0.01 * r]))
    ratios = refl1d_ml.load(tmp_path / "curve.txt", systematic_errors=True).dR / r
    q_error = 0.015 * 0.02 * 2**0.25  # R is a half there, and d ln R / dQ = -4 / Q
    expected = [np.linalg.norm([0.01, 0.02, 0.1]), np.linalg.norm([0.01, 0.02, 4 * q_error / 0.05, 0.1 * 0.4**4])]
    assert np.interp([0.01, 0.05], q, ratios) == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_unresolved_native_oxide_is_not_counted_as_film(tmp_path):
    q = np.linspace(0.015, 0.2, 60)
    oxide = SLD("oxide", rho=17, irho=0.24)(10, 3)
    sample = SLD("Si", rho=20.062, irho=0.457)(0, 3) | oxide | SLD("film", rho=10)(90, 12) | air
    r = integrate_resolution(sample, q, 0.004 * q)
    np.savetxt(tmp_path / "curve.txt", np.column_stack([q, np.random.default_rng(0).normal(r, 0.03 * r)]))
    model = refl1d_ml.build_model(tmp_path / "curve.txt", "Si", layers=(0, 2), seed=0)
    assert model.comparison.best.name == "native oxide + 1 layer"
    assert "LogExperiment" in model.script
    assert get_values(model)["layer 1 thickness"] == pytest.approx(90, abs=2)
    check_script(model, tmp_path / "out")


@pytest.mark.slow
def test_example_finds_its_two_layers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = get_values(runpy.run_path(str(Path(__file__).parents[2] / "examples/build_a_model.py"))["model"])
    assert [values[f"layer {index} thickness"] for index in (1, 2)] == pytest.approx([55, 210], rel=0.02)
    assert "layer 3 thickness" not in values
    assert (tmp_path / "results/model.py").is_file()


def test_limit_on_local_fits_ends_search_as_unsettled():
    problem = make_problem(make_film(), simulate_probe(make_stack((60, 6), (180, 3.5))))
    result = refl1d_ml.fit(problem, "none", seed=0, max_local_fits=1)
    assert result.status == "unsettled"
    assert result.local_fits < 100
    assert "misfit" in [item.code for item in result.diagnostics]


@pytest.mark.slow
def test_missing_resolution_follows_from_data(tmp_path):
    q = np.geomspace(0.008, 0.15, 120)
    r = integrate_resolution(make_stack((600, 5)), q, 0.05 / 2.3548 * q)
    np.savetxt(tmp_path / "curve.txt", np.column_stack([q, np.random.default_rng(0).normal(r, 0.03 * r), 0.03 * r]))
    model = refl1d_ml.build_model(tmp_path / "curve.txt", "Si@2.33", layers=(0, 2), seed=0)
    assert model.layer_count == 1
    assert model.result.chisq < 1.3
    assert "relative_dQ=0.04" in model.script
    assert 0.04 * get_values(model)["resolution_scale"] == pytest.approx(0.05, rel=0.05)
    assert "1% of Q" not in str(model)


@pytest.mark.slow
def test_curve_divided_by_its_highest_value_adds_no_layer(tmp_path):
    table = simulate_table(make_stack((150, 4.5)), q=np.linspace(0.03, 0.2, 100))
    table[:, 1:3] /= (peak := table[:, 1].max())
    np.savetxt(tmp_path / "curve.txt", table)
    model = refl1d_ml.build_model(tmp_path / "curve.txt", "Si", radiation="neutron", layers=(0, 2), FWHM=False, seed=0)
    assert model.layer_count == 1
    assert get_values(model)["layer 1 thickness"] == pytest.approx(150, rel=0.01)
    assert get_values(model)["intensity"] * peak == pytest.approx(1, rel=0.15)


def test_header_gives_cell_geometry_and_ties_repeated_layers(tmp_path):
    tables = {"unpolarized": simulate_table(make_stack((100, 4)))}
    path = write_orso(tmp_path / "curve.ort", tables, "Si | SiO2 1.5 | 3 ( Ni 5 | Ti 7 ) | D2O")
    resolvers = list(DENSITY_RESOLVERS)
    priors = derive_specification([path], [], [], None, [], [{}])
    names = [layer.name for layer in priors.stated_layers]
    assert names == ["SiO2 (1)", *["Ni (2)", "Ti (3)"] * 3]
    assert not priors.assumptions
    assert resolvers == DENSITY_RESOLVERS
    starts = [layer.quantities[name].start for layer in priors.stated_layers[:3] for name in ("thickness", "rho")]
    assert starts == pytest.approx([15, 3.47, 50, 9.41, 70, -1.93], rel=0.02)
    (measurement,) = priors.template.measurements
    assert measurement.probe.back_reflectivity
    assert measurement.medium.name == "D2O"


@pytest.mark.parametrize(("substrate", "ambient"), [("Si", "D2O"), ("D2O", "Si"), (2.07, 6.3), (6.3, 2.07)])
def test_beam_enters_cell_through_solid_however_it_is_named(tmp_path, substrate, ambient):
    path = write_curve(tmp_path / "curve.txt", make_stack((100, 4), ambient=6.3), is_reversed=True)
    template = derive_specification([path], [substrate], [ambient], "neutron", [], [{}]).template
    (model,) = replace(template, layer_count=1).build_problem().models
    assert model.probe.back_reflectivity
    assert not model.sample[-1].material.rho.fixed
    assert model.sample[0].material.rho.value == pytest.approx(2.07, abs=0.01)


def test_contrasts_of_free_liquid_surface_solvate_film_with_substrate(tmp_path):
    paths = []
    for index, water in enumerate((6.3, -0.5)):
        sample = SLD("water", rho=water)(0, 3) | SLD("film", rho=0.75 * 4 + 0.25 * water)(60, 4) | air
        paths.append(write_curve(tmp_path / f"{index}.txt", sample))
    template = derive_specification(paths, ["D2O", "H2O"], [], "neutron", [], [{}, {}]).template
    values = {f"layer 1 {name}": x for name, x in {"thickness": 60, "roughness": 4, "rho": 4, "solvent": 0.25}.items()}
    values |= {"D2O rho": 6.3, "H2O rho": -0.5, "substrate roughness": 3}
    values |= {f"{name} {index}": x for index in (1, 2) for name, x in (("intensity", 1), ("background", 1e-7))}
    assert replace(template, layer_count=1).build_problem(values).chisq() < 1.2


def test_each_data_set_of_file_has_its_own_beam(tmp_path):
    table = simulate_table(make_stack((100, 4)))
    datasets = fileio.load_orso(str(write_orso(tmp_path / "curve.ort", {"unpolarized": table[:80]})))
    datasets.append(fileio.OrsoDataset(copy.deepcopy(datasets[0].info), table[70:]))
    datasets[1].info.data_set = "second angle"
    fileio.save_orso(datasets, str(tmp_path / "curve.ort"))
    template = derive_specification([tmp_path / "curve.ort"], ["Si"], [], None, [], [{}]).template
    labels = template.build_problem().labels()
    assert {"intensity part 1", "intensity part 2"} < set(labels)
    assert labels.count("q_offset") == 1


def test_rise_below_total_reflection_is_omitted_unless_range_is_given(tmp_path):
    table = simulate_table(make_stack((300, 9)))
    table[:8, 1:3] *= np.linspace(0.1, 0.7, 8)[:, None]
    np.savetxt(path := tmp_path / "curve.txt", table)
    priors = derive_specification([path], ["Si"], [], "neutron", [], [{}])
    np.testing.assert_allclose(priors.template.measurements[0].probe.Q, Q[8:])
    assert "are omitted" in priors.assumptions[0]
    assert not derive_specification([path], ["Si"], [], "neutron", [], [{"Q_range": (0, 1)}]).assumptions


def test_features_separate_what_rival_profiles_share():
    """Both have the same upper layer. Only the first has a dip below it."""
    draws = []
    for lower_sld in 0.5, 4:
        sample = make_stack((80, lower_sld), (120, 7))
        sample[2].thickness.range(100, 140)
        problem = FitProblem(Experiment(sample=sample, probe=QProbe(Q, 0 * Q, R=Q, dR=Q)))
        draws.append(ProfileDraws.from_values(problem, np.array([[120.0], [119.5], [120.5]])))
    features = find_shared_features(draws)[1]
    assert [text.partition(":")[0] for text in features] == ["Not shared"] * 2 + ["Shared"] * 3
    assert features[3] == "Shared: the SLD from z = 80 to 200 Å is 7.00 to 7.00."


def test_profiles_are_aligned_by_shape_and_not_by_sharpest_interface():
    z = np.linspace(-50, 150, 801)

    def make_profile(offset, widths):
        sld = 2 + 2 * ndtr((z - offset) / widths[0]) + 2 * ndtr((z - offset - 60) / widths[1])
        return Profile("film", 0, 0, False, z, sld, "Si")

    aligned = align_profile(make_profile(17, (6, 0.3)), make_profile(0, (0.3, 6)))
    assert aligned.z[0] - z[0] == pytest.approx(-17, abs=0.5)
    reference = make_profile(0, (3, 6))
    aligned = align_profile(Profile("reversed", 0, 0, False, z, reference.sld[::-1], "D2O"), reference)
    np.testing.assert_allclose(np.interp(z, aligned.z, aligned.sld), reference.sld, atol=0.05)


@pytest.mark.slow
def test_spin_flip_data_give_the_magnetic_angle(tmp_path):
    sample = SILICON(0, 4) | SLD("Fe", rho=8)(100, 4, magnetism=Magnetism(4, 230)) | air
    theory = Experiment(sample=sample, probe=PolarizedQProbe([QProbe(Q, 0 * Q) for _ in range(4)])).reflectivity()
    rng = np.random.default_rng(0)
    tables = {
        spin: np.column_stack([Q, rng.normal(r, 0.03 * r + 1e-8), 0.03 * r + 1e-8, 0 * Q])
        for spin, (_, r) in zip(("mm", "mp", "pm", "pp"), theory, strict=True)
    }
    model = refl1d_ml.build_model(write_orso(tmp_path / "curve.ort", tables), "Si", layers=(0, 2), seed=0)
    values = get_values(model)
    assert model.layer_count == 1
    actual = [values[f"layer 1 {name}"] for name in ("thickness", "rho", "rhoM")]
    # R does not depend on the side of the guide field, at 270°, to which the moment is canted.
    assert [*actual, abs(values["layer 1 thetaM"] - 270)] == pytest.approx([100, 8, 4, 40], rel=0.02)
    check_script(model, tmp_path / "out")


@pytest.mark.parametrize("thickness", [40, 150, 600, 1500])
def test_fringes_bound_the_thickness(thickness):
    q, r, dr, dq = simulate_table(make_stack((thickness, 4.5)), q=np.geomspace(0.008, 0.22, 400)).T
    assert 0.95 * thickness < CurveLimits(q, dq, r, dr).find_thickest_fringes() < 2.2 * thickness + 200


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("Si", "neutron", 2.07),
        ("Si", "xray", 20.06),
        ("D2O", "neutron", 6.36),
        ("SiO2@2.65", "neutron", 4.19),
        ("-0.56", "xray", -0.56),
    ],
)
def test_material_has_tabulated_sld(name, kind, expected):
    assert parse_material(name, Radiation(kind, 1.5406), "substrate").rho == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give --substrate, such as Si"),
        ("--substrate glass", "--substrate 'glass' is not a material"),
        ("--substrate TiN", "as in TiN@2.5"),
        ("--substrate 2.07e-6", "is not an SLD in 1e-6"),
        ("--substrate Si --ambient D2O --ambient H2O", "--ambient has 2 materials for 1 file"),
        ("--substrate Si --layers 3:1", "--layers must be an integer from 3 to 10; got 1"),
        ("--substrate Si --known SiO2:-4", "--known has ('SiO2', -4.0)"),
        ("--substrate Si --load Q_range=0.01,0.012", "needs at least 20"),
        ("--substrate Si --load axis=omega", "--load axis='omega' is invalid"),
    ],
)
def test_fit_command_names_invalid_argument(tmp_path, capsys, arguments, message):
    path = write_curve(tmp_path / "curve.txt", make_stack())
    assert main(["fit", str(path), "--out", str(tmp_path / "out"), *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out/model.py").exists()


@pytest.mark.slow
def test_thickness_range_widens_for_a_buried_layer(tmp_path):
    q = np.geomspace(0.008, 0.2, 160)
    r = integrate_resolution(make_stack((1336, 2.35), (549, 4.6)), q, 0.012 * q) + 3e-7
    dr = r * np.sqrt(0.02**2 + 3e-8 / r)
    np.savetxt(tmp_path / "curve.txt", np.column_stack([q, np.random.default_rng(7).normal(r, dr), dr, 0.012 * q]))
    model = refl1d_ml.build_model(tmp_path / "curve.txt", "Si", layers=(0, 3), FWHM=False, seed=1)
    assert model.comparison.best.name == "2 layers"
    assert [get_values(model)[f"layer {index} thickness"] for index in (1, 2)] == pytest.approx([1336, 549], rel=0.02)


@pytest.mark.slow
def test_spin_files_of_an_isotope_with_a_high_sld(tmp_path, capsys):
    paths = [
        write_curve(tmp_path / f"{sign}.txt", make_stack((300, 13 + 1.4 * sign)), seed=sign + 1) for sign in (1, -1)
    ]
    options = ["--substrate", "Si", "--layers", "1", "--spin", "up", "--spin", "down", "--json"]
    assert main(["fit", *map(str, paths), *options, "--out", str(tmp_path / "out")]) == 0
    record = json.loads(capsys.readouterr().out)
    actual = [record["parameters"][f"layer 1 {name}"]["value"] for name in ("thickness", "rho", "rhoM")]
    assert actual == pytest.approx([300, 13, 1.4], rel=0.02)
    assert record["is_resolved"]
    assert (
        297
        < record["total_thickness"]["low"]
        < record["total_thickness"]["median"]
        < record["total_thickness"]["high"]
        < 303
    )


@pytest.mark.slow
def test_bragg_peak_gives_a_periodic_stack(tmp_path):
    sample = make_stack(*[(45, 9.4), (35, -1.9)] * 8)
    path = write_curve(tmp_path / "curve.txt", sample, q=np.linspace(0.008, 0.2, 250))
    model = refl1d_ml.build_model(path, "Si", radiation="neutron", layers=(0, 2), FWHM=False, seed=0)
    assert model.comparison.best.name == "8 periods"
    assert model.comparison.total_thickness.median == pytest.approx(640, rel=0.01)
    check_script(model, tmp_path / "out")


@pytest.mark.slow
def test_brush_gets_a_diffuse_tail(tmp_path):
    sample = SILICON(0, 3) | SLD("brush", rho=4.8)(500, 180) | SLD("D2O", rho=6.3)
    path = write_curve(tmp_path / "curve.txt", sample, is_reversed=True)
    model = refl1d_ml.build_model(path, "Si", ambient="D2O", layers=(0, 1), FWHM=False, seed=0)
    assert model.comparison.best.name == "0 layers + diffuse tail"
    assert get_values(model)["diffuse tail thickness"] == pytest.approx(500, rel=0.1)


@pytest.mark.slow
def test_misfit_is_not_resolved_and_says_so_first(tmp_path):
    path = write_curve(tmp_path / "curve.txt", make_stack((60, 8), (180, -1), (90, 6)))
    model = refl1d_ml.build_model(path, "Si", radiation="neutron", layers=1, FWHM=False, seed=0)
    assert model.to_dict()["is_resolved"] is False
    assert str(model).startswith("Not resolved. No model describes the data")


def test_options_of_the_user_are_not_fitted(tmp_path):
    path = write_curve(tmp_path / "curve.txt", make_stack((100, 4)))
    options = {"intensity": 0.9, "background": 1e-7, "relative_dQ": 0.015}
    problem = derive_specification([path], ["Si"], [], "neutron", [], [options]).template.build_problem()
    assert not {"intensity", "background", "resolution_scale"} & set(problem.labels())
    assert next(iter(problem.models)).probe.intensity.value == 0.9


def test_existing_report_of_the_user_is_not_replaced(tmp_path, capsys):
    path = write_curve(tmp_path / "curve.txt", make_stack())
    for name in "comparison.svg", "comparison.json", "model-ml.html", "model-ml.ort":
        (directory := tmp_path / name).mkdir()
        (directory / name).write_text("mine")
        assert main(["fit", str(path), "--substrate", "Si", "--out", str(directory)]) == 1
        assert "--overwrite" in capsys.readouterr().err
        assert (directory / name).read_text() == "mine"


def test_files_with_spin_suffixes_are_paired(tmp_path):
    paths = [write_curve(tmp_path / name, make_stack((100, 4))) for name in ("film_d.dat", "film_u.dat", "film_h.dat")]
    specification = derive_specification(paths[:2], ["Si"], [], "neutron", [], [{}, {}])
    assert [item.options["spin"] for item in specification.template.measurements] == ["down", "up"]
    assert "film_d.dat is assumed to be spin down" in specification.assumptions[0]
    assert not derive_specification(paths[::2], ["Si"], [], "neutron", [], [{}, {}]).assumptions


@pytest.mark.slow
def test_compare_models_gives_no_layer_to_a_smooth_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = simulate_table(make_stack((180, 3.5)))
    table[:, 1:3] *= 1 + 0.1 * np.sin(2.5 * np.log(table[:, :1]))
    np.savetxt("curve.txt", table)
    problems = {}
    for count in 1, 2:
        exec(SCRIPT.format(layer_count=count, options=""), namespace := {})
        problems[str(count)] = namespace["problem"]
    comparison = refl1d_ml.compare_models(problems, seed=0)
    assert comparison.best.name == "1"
    assert "systematic errors" in comparison.warnings[0]
    assert problems["1"].chisq() == pytest.approx(comparison.best.chisq)


def test_faulty_point_is_not_a_bragg_peak():
    q, r, dr, dq = simulate_table(make_stack((200, 4.5)), q=np.linspace(0.008, 0.22, 600)).T
    r[400] *= 50
    assert find_bragg_peak(CurveLimits(q, dq, r, dr)) is None


def test_header_gives_xray_slds_and_guesses_no_density_of_a_compound(tmp_path):
    tables = {"unpolarized": simulate_table(make_stack((100, 4)))}
    specification = derive_specification(
        [write_orso(tmp_path / "a.ort", tables, "air | Ni 20 | Si", "x-ray")], [], [], None, [], [{}]
    )
    slds = [
        layer.quantities["rho"].start for layer in (specification.template.fixed_medium, *specification.stated_layers)
    ]
    assert slds == pytest.approx([20.07, 64.4], rel=0.04)  # orsopy's table differs from periodictable's near Ni's edge
    with pytest.raises(InputError, match="Give substrate="):
        derive_specification([write_orso(tmp_path / "b.ort", tables, "air | Ni 20 | LaAlO3")], [], [], None, [], [{}])


@pytest.mark.slow
def test_mirror_solution_of_two_contrasts_is_reported(tmp_path):
    paths = [
        write_curve(
            tmp_path / f"{index}.txt", make_stack((60, 0.8 + 0.2 * water), ambient=water), seed=index, is_reversed=True
        )
        for index, water in enumerate((6.3, -0.56))
    ]
    model = refl1d_ml.build_model(paths, "Si@2.33", ambient=["D2O", "H2O"], layers=1, FWHM=False, seed=0)
    slds = [solution.x[model.result.labels.index("layer 1 rho")] for solution in model.result.solutions]
    assert min(slds) == pytest.approx(1, abs=0.3)
    assert max(slds) > 5


def test_draws_of_the_chosen_model_keep_their_origin():
    """Shifted by the layer's thickness, the second draw would have the same profile as the first."""
    sample = make_stack((60, 6.2), ambient=6.3)
    sample[0].thickness.value = 100  # refl1d ignores it
    sample[1].material.rho.range(0, 7)
    problem = FitProblem(Experiment(sample=sample, probe=QProbe(Q, 0 * Q, R=Q, dR=Q)))
    draws = ProfileDraws.from_values(problem, np.array([[6.0], [2.2], [2.2]]))
    assert draws.thicknesses.tolist() == [60] * 3
    assert not any(text.startswith("Shared: the SLD from") for text in find_shared_features([draws])[1])


@pytest.mark.slow
def test_compare_models_does_not_penalize_refl1ds_evaluator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_curve(tmp_path / "curve.txt", make_stack((180, 3.5)), q=Q[::2], q_offset=3e-4)
    subclass = "class Experiment(Experiment):\n    def residuals(self):\n        return super().residuals()\nlayers ="
    problems = []
    for script in SCRIPT, SCRIPT.replace("layers =", subclass):
        exec(script.format(layer_count=1, options=""), namespace := {})
        problems.append(namespace["problem"])
    comparison = refl1d_ml.compare_models(problems, seed=0, threads=1)
    assert "systematic errors" in comparison.warnings[0]
    assert comparison.best.probability == pytest.approx(0.5, abs=0.1)


def test_second_angle_has_its_own_range_of_scale(tmp_path):
    table = simulate_table(make_stack((100, 4)))
    datasets = fileio.load_orso(str(write_orso(tmp_path / "curve.ort", {"unpolarized": table[:80]})))
    datasets.append(fileio.OrsoDataset(copy.deepcopy(datasets[0].info), table[70:] * [1, 0.6, 0.6, 1]))
    datasets[1].info.data_set = "second angle"
    fileio.save_orso(datasets, str(tmp_path / "curve.ort"))
    template = derive_specification([tmp_path / "curve.ort"], ["Si"], [], None, [], [{}]).template
    assert template.list_ranges()["intensity part 2"].low < 0.6


def test_commands_replace_the_files_that_earlier_ones_left(tmp_path):
    for name in "model.py", "fit-1.html", "model.py":
        prepare_output_directory(tmp_path, [name], overwrite=False)
        (tmp_path / name).write_text(name)
        write_record(tmp_path, {"best": "", "models": []}, [name])
    (tmp_path / "fit-1.html").write_text("edited")
    with pytest.raises(InputError, match=r"fit-1\.html was edited"):
        prepare_output_directory(tmp_path, ["model.py", "fit-1.html"], overwrite=False)
