"""Files written by released versions open without loss. golden/README.md says how they were made."""

import csv
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from bumps import fitters, serialize
from bumps.fitproblem import FitProblem, load_problem

import refl1d_ml
from refl1d_ml.cli.main import main
from refl1d_ml.fitting.serialization import deserialize_result, serialize_result
from refl1d_ml.learning import runtime
from refl1d_ml.plugin.startup import import_bumps_module

GOLDEN = Path(__file__).parent / "golden"
RESULT = json.loads((GOLDEN / "session/shifted-ml.json").read_text())
RESULT_E2997B2 = json.loads((GOLDEN / "e2997b2/session/shifted-ml.json").read_text())
# The second output of each network for the curve of model.py, in 0.1.0: (component or member, parameter).
NETWORK_OUTPUTS = {
    "regressor": [[0.48325, 0.47820], [0.49189, 0.46811]],
    "vae": [[0.50547, 0.46784], [0.49919, 0.48464]],
}


@pytest.fixture(autouse=True)
def in_golden_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GOLDEN, tmp_path / "golden"))


def run_cli(*arguments):
    command = [Path(sys.executable).with_name("refl1d-ml"), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def assert_is_fitted_problem(problem, record=RESULT):
    assert type(problem.active_model) is refl1d_ml.LogExperiment
    assert problem.active_model.probe.q_offset.value == pytest.approx(record["q_shift"])
    assert (problem.labels(), problem.getp().tolist()) == (record["labels"], record["x"])
    assert problem.nllf() == pytest.approx(record["nllf"], rel=1e-9)


def assert_contains(actual, expected, path="record"):
    """A later format may add keys at any depth, but keeps every stored value."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"format_version", "message" if path == "record" else None, "out_of_date"}:
            assert_contains(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, f"{path}[{index}]")
    else:
        assert actual == expected, path


def test_session_has_its_problem_history_and_samples():
    state = fitters.load_session("session/session.h5")
    assert_is_fitted_problem(state.problem.fitProblem)
    assert [item.label for item in state.history.store.values()] == ["Loaded model: shifted", "Fit complete: ml"]
    assert (state.fitting.method, state.shared.selected_fitter) == ("ml", "ml")
    assert state.shared.fitter_settings["ml"]["settings"]["ml_net"] == "none"
    assert state.fitting.fit_state.Nsamples == 600
    assert state.fitting.options["ml_result"] == RESULT


def test_exported_experiment_deserializes():
    experiment = serialize.deserialize(json.loads(Path("session/shifted-1-expt.json").read_text()))
    assert_is_fitted_problem(FitProblem(experiment))


@pytest.mark.slow
def test_session_exports_its_stored_result():
    state = fitters.load_session("session/session.h5")
    import_bumps_module("api").export_fit("out", state.problem.fitProblem, state.fitting)
    (path,) = Path("out").glob("*-ml.json")
    exported = json.loads(path.read_text())
    for key in RESULT.keys() - {"format_version", "message"}:
        assert exported[key] == RESULT[key], key
    assert "film thickness" in path.with_suffix(".html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("kind", NETWORK_OUTPUTS)
def test_archived_network_is_found_and_gives_its_stored_output(kind, capsys, monkeypatch):
    card = json.loads(zipfile.Path(f"{kind}.zip", "card.json").read_text(encoding="utf-8"))
    assert main(["models", "import", f"{kind}.zip"]) == 0
    capsys.readouterr()
    assert main(["models", "show", card["name"]]) == 0
    assert json.loads(capsys.readouterr().out).items() >= card.items()

    outputs, run_network = [], runtime.Network.run

    def record_outputs(network, *inputs):
        arrays = run_network(network, *inputs)
        if network.card.name == card["name"]:
            outputs.extend(arrays[1])
        return arrays

    monkeypatch.setattr(runtime.Network, "run", record_outputs)
    result = refl1d_ml.fit(load_problem("model.py"), net=kind, seed=0, train=False)
    assert result.network == card["name"]
    # The network also runs on copies of the curve that are shifted in Q.
    assert np.abs(np.array(outputs) - NETWORK_OUTPUTS[kind]).max(axis=(1, 2)).min() < 5e-5


@pytest.mark.slow
def test_journal_resumes_without_recomputing_a_row(monkeypatch):
    monkeypatch.chdir("series")
    table = Path("fits/results.csv")
    expected_rows = read_rows(table)
    table.unlink()
    first_file = Path(expected_rows[0]["file"])
    shutil.copy(first_file, first_file.with_name("z_added.dat"))

    process = run_cli("batch", "model.py", "data/*.dat", "--out=fits", "--workers=1")
    assert f"{len(expected_rows)}/{len(expected_rows) + 1} files already done" in process.stderr
    *resumed_rows, added_row = read_rows(table)
    for resumed, expected in zip(resumed_rows, expected_rows, strict=True):
        assert resumed.items() >= expected.items()
    assert added_row["status"] == expected_rows[0]["status"]


@pytest.mark.slow
def test_xrd_journal_is_recomputed_and_loses_no_row(monkeypatch):
    """The network and the corrections have changed, so results.csv must not mix stored rows with new ones."""
    monkeypatch.chdir("xrd")
    stored_rows = read_rows("fractions/results.csv")
    Path("cakes/cake_2.dat").rename("cakes/renamed.dat")
    run_cli("xrd", "predict", "--wavelength=0.15", "cakes/*.dat", "--out=fractions", "--workers=1")

    assert read_rows("fractions/results.previous.csv") == stored_rows
    [omitted_row] = read_rows("fractions/results.omitted.csv")  # Read from the stored journal.
    assert omitted_row == stored_rows[1]
    for row, stored_row in zip(read_rows("fractions/results.csv"), stored_rows, strict=True):
        expected = refl1d_ml.xrd.predict(row["file"], wavelength=0.15)
        assert (float(row["beta_fraction"]), float(row["uncertainty"])) == (
            expected.beta_fraction,
            expected.uncertainty,
        )
        assert expected.beta_fraction == pytest.approx(float(stored_row["beta_fraction"]), abs=0.02)


@pytest.mark.parametrize("path", ["session/shifted-ml.json", "fit/model-ml.json"])
def test_e2997b2_result_keeps_every_value(path):
    record = json.loads(Path("e2997b2", path).read_text())
    assert_contains(serialize_result(deserialize_result(record, None)), record)


@pytest.mark.slow
def test_e2997b2_session_has_its_problem_history_and_samples_and_exports_them():
    state = fitters.load_session("e2997b2/session/session.h5")
    assert_is_fitted_problem(state.problem.fitProblem, RESULT_E2997B2)
    assert [item.label for item in state.history.store.values()] == ["Loaded model: shifted", "Fit complete: ml"]
    assert (state.fitting.method, state.shared.selected_fitter) == ("ml", "ml")
    assert state.shared.fitter_settings["ml"]["settings"]["ml_evidence"] is True
    assert len(state.fitting.fit_state.draw().points) == RESULT_E2997B2["sampling"]["sample_count"]

    import_bumps_module("api").export_fit("out", state.problem.fitProblem, state.fitting, basename="shifted")
    exported = json.loads(Path("out/shifted-ml.json").read_text())
    assert_contains(exported, RESULT_E2997B2)
    assert exported["out_of_date"] is False


@pytest.mark.slow
def test_e2997b2_corefined_series_resumes_with_its_values(monkeypatch):
    monkeypatch.chdir("e2997b2/series")
    stored_tables = {name: read_rows(f"fits/{name}") for name in ("results.csv", "results.separate.csv")}
    stored_shared = json.loads(Path("fits/shared.json").read_text())
    for name in (*stored_tables, "shared.json"):
        Path("fits", name).unlink()

    process = run_cli("batch", "model.py", "data/*.dat", "--out=fits", "--share=film rho", "--workers=1")
    assert "3/3 files already done" in process.stderr
    for name, stored_rows in stored_tables.items():
        for row, stored_row in zip(read_rows(f"fits/{name}"), stored_rows, strict=True):
            assert row.keys() >= stored_row.keys()
            for column in ("chisq", "film rho", "film thickness"):
                assert float(row[column]) == pytest.approx(float(stored_row[column]), rel=1e-4), (name, column)
    shared = json.loads(Path("fits/shared.json").read_text())
    assert shared.keys() >= stored_shared.keys()
    assert shared["x"] == pytest.approx(stored_shared["x"], rel=1e-4)


@pytest.mark.slow
def test_e2997b2_generated_script_is_the_stored_model_and_fits():
    record = json.loads(Path("e2997b2/fit/model-ml.json").read_text())
    problem = load_problem("e2997b2/fit/model.py")
    assert problem.labels() == record["labels"]
    assert problem.nllf() == pytest.approx(record["nllf"], rel=1e-4)  # The script has six digits.
    assert problem.nllf(np.array(record["x"])) == pytest.approx(record["nllf"], rel=1e-9)
    assert refl1d_ml.fit(problem, net="none", seed=0).chisq == pytest.approx(record["chisq"], rel=1e-3)
