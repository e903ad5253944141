"""A result as a snapshot: its plot, its stored form, its report and its ORSO file."""

import json
import urllib.request

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from model_catalog import simulate_problem
from orsopy import fileio
from refl1d.names import SLD, Experiment, QProbe, Stack, load4
from refnx.dataset import OrsoDataset
from simulated_data import make_film_problem

import refl1d_ml
from refl1d_ml.fitting.html_fragments import round_to_uncertainty
from refl1d_ml.fitting.report import write_report
from refl1d_ml.fitting.serialization import deserialize_result, serialize_result

mpl.use("agg")


def read_plotted_values(result):
    axes = Figure().subplots(3)
    result.plot(axes=axes)
    return np.concatenate([line.get_ydata() for panel in axes for line in panel.lines])


def test_result_is_unchanged_by_later_edits():
    problem = make_film_problem()
    result = refl1d_ml.fit(problem, seed=0)
    expected = read_plotted_values(result)
    assert result.matches(problem)
    problem.active_model.sample["Si"].material.rho.value = 4
    problem.active_model.probe.R *= 2
    problem.model_update()
    assert not result.matches(problem)
    np.testing.assert_array_equal(read_plotted_values(result), expected)
    restored = deserialize_result(json.loads(json.dumps(serialize_result(result), allow_nan=False)), problem)
    np.testing.assert_array_equal(read_plotted_values(restored), expected)
    assert str(restored) == str(result)
    np.testing.assert_array_equal(restored.get_intervals(), result.get_intervals())


def test_values_from_a_par_file_match():
    problem = make_film_problem()
    result = refl1d_ml.fit(problem, seed=0)
    problem.setp([float(f"{value:.15g}") for value in result.x])
    assert not np.array_equal(problem.getp(), result.x)
    assert result.matches(problem)
    problem.setp(result.x * (1 + 1e-12))
    assert not result.matches(problem)


def test_changed_range_does_not_match():
    problem = make_film_problem()
    result = refl1d_ml.fit(problem, seed=0)
    problem.parameters[0].range(1, 30)
    problem.model_reset()
    assert not result.matches(problem)


def test_bands_of_the_laplace_approximation_match_those_of_samples():
    laplace, sampled = (refl1d_ml.fit(make_film_problem(), seed=0, samples=count).snapshot for count in (0, 2000))
    for name, items in ("theory_std", "curves"), ("sld_std", "profiles"):
        actual, expected = (getattr(getattr(snapshot, items)[0], name) for snapshot in (laplace, sampled))
        assert np.linalg.norm(actual - expected) < 0.25 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["film", "back_reflection", "collinear"])
def test_orso_file_holds_the_data_the_fit_and_a_model_that_reproduces_it(name, tmp_path):
    problem = simulate_problem(name)
    result = refl1d_ml.fit(problem, seed=0)
    result.save_orso(tmp_path / "fit.ort")
    datasets = fileio.load_orso(str(tmp_path / "fit.ort"))
    fileio.base._validate_header_data([dataset.info.to_dict() for dataset in datasets])
    probe = refl1d_ml.load(tmp_path / "fit.ort")
    if name == "collinear":
        np.testing.assert_allclose(probe.pp.R, problem.active_model.probe.pp.R)
        return
    original = problem.active_model.probe
    np.testing.assert_allclose(probe.R, original.R)
    layers = datasets[0].info.data_source.sample.model.resolve_to_layers()
    slds = [1e6 * layer.material.get_sld() for layer in layers]
    slabs = [
        SLD("slab", rho=sld.real, irho=sld.imag)(
            layer.thickness.as_unit("angstrom"), layer.roughness.as_unit("angstrom")
        )
        for layer, sld in zip(layers, slds, strict=True)
    ]
    theory = Experiment(sample=Stack(slabs[::-1]), probe=QProbe(original.Q, original.dQ)).reflectivity()[1]
    scale = original.intensity.value * (original.back_absorption.value if original.back_reflectivity else 1)
    np.testing.assert_allclose(scale * theory + original.background.value, datasets[0].data[:, 4], rtol=1e-4)


@pytest.mark.parametrize("name", ["film", "collinear"])
def test_orso_file_has_the_analysis_and_opens_in_load4(name, tmp_path):
    problem, path = simulate_problem(name), str(tmp_path / "fit.ort")
    result = refl1d_ml.fit(problem, seed=0)
    result.save_orso(path)
    for dataset in fileio.load_orso(path):
        analysis = dataset.info.analysis
        assert (analysis["chisq"], analysis["error_scale"]) == (result.chisq, result.error_scale)
        rows = [(item["name"], item["value"], item["stderr"]) for item in analysis["parameters"]]
        assert rows == list(zip(result.labels, result.x, result.stderr, strict=True))

    probes = load4(path), problem.active_model.probe
    for actual, expected in zip(*(getattr(probe, "xs", [probe]) for probe in probes), strict=True):
        assert (actual is None) == (expected is None)
        for field in () if expected is None else ("Q", "dQ", "R", "dR"):
            np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), rtol=1e-12)


def test_refnx_reproduces_the_fitted_curve_from_the_orso_file(tmp_path):
    problem = make_film_problem()
    refl1d_ml.fit(problem, seed=0).save_orso(tmp_path / "fit.ort")
    dataset, experiment = OrsoDataset(tmp_path / "fit.ort"), problem.active_model
    probe = experiment.probe
    np.testing.assert_allclose(dataset.data, [probe.Q, probe.R, probe.dR, 2.3548 * probe.dQ], rtol=1e-4)
    structure, _, _ = dataset.setup_analysis()
    expected = Experiment(sample=experiment.sample, probe=QProbe(probe.Q, 0 * probe.Q)).reflectivity()[1]
    np.testing.assert_allclose(structure.reflectivity(probe.Q), expected, rtol=1e-6)


def test_request_to_the_orso_web_service_fails_a_test():
    """Every test runs under the mock `block_web_requests`, so none of the tested paths sends such a request."""
    assert urllib.request.urlopen.__module__ != "urllib.request"
    with pytest.raises(pytest.fail.Exception, match="A request to"):
        fileio.model_language.SampleModel("air | Ni 10 | Si").resolve_to_layers()


def test_report_escapes_names_and_lists_fixed_values(tmp_path):
    problem = make_film_problem(noise=3)
    problem.parameters[0].name = "<script>$x^</script>"
    problem.active_model.sample[0].name = "$\\undefined$"
    write_report(refl1d_ml.fit(problem, seed=0), "a&b", tmp_path / "fit.json", tmp_path / "fit.html", True)
    text = (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert "<script>" not in text
    assert "<td>Si rho</td><td>fixed at 2.07</td>" in text
    assert text.index("Out of date") < text.index("<b>misfit</b>") < text.index("ml: chisq")
    assert {path.suffix for path in tmp_path.glob("fit.*")} == {".html", ".json", ".ort", ".svg"}


@pytest.mark.parametrize(
    ("value", "uncertainty", "expected"),
    [
        (258.881, 0.6, "258.88"),
        (20283.2, 340, "20280"),
        (4.0607e-7, 4.8e-8, "4.06e-7"),
        (-1e-4, 0.3, "0.00"),
        (10, 0, "10"),
    ],
)
def test_values_are_rounded_to_their_uncertainty(value, uncertainty, expected):
    assert round_to_uncertainty(value, uncertainty) == expected
