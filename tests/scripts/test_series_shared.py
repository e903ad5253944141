"""Co-refinement, against one refl1d problem with tied parameters."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from batch_support import read_column, read_rows, use_inline_executor
from refl1d.names import FitProblem, QProbe
from scipy.optimize import least_squares

import refl1d_ml
from refl1d_ml import InputError
from refl1d_ml.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Unsatisfied constraints")]

SHARED = ["oxide thickness", "oxide rho"]
# `build_model` makes one curve's part of the tied problem too.
MODEL = """
import sys
import numpy as np
from refl1d.names import *

def build_oxide():
    oxide = SLD("oxide", rho=3.4)(25, 3)
    oxide.thickness.range(5, 60)
    oxide.material.rho.range(2.5, 4.5)
    {oxide}
    return oxide

def build_model(path, oxide):
    film = SLD("film", rho=5)(200, 5)
    film.thickness.range(100, 400)
    film.material.rho.range(4, 7)
    film.interface.range(1, 15)
    q, r, dr = np.loadtxt(path, unpack=True)
    model = Experiment(sample=SLD("Si", rho=2.07)(0, 3) | oxide | film | air, probe=QProbe(q, 0.005 * q, R=r, dR=dr))
    return model, [{constraint}]

if __name__ != "model":
    model, constraints = build_model(sys.argv[1], build_oxide())
    problem = FitProblem(model, constraints=constraints)
"""
AMBIGUOUS_MODEL = """
import sys
import numpy as np
from refl1d.names import *

def build_model(probe, a_thickness=100, a_rho=3, b_thickness=100, b_rho=3):
    a, b = SLD("a", rho=a_rho)(a_thickness, 4), SLD("b", rho=b_rho)(b_thickness, 4)
    a.interface.range(1, 10)
    for layer in a, b:
        layer.thickness.range(20, 300)
        layer.material.rho.range(0, 8)
    return Experiment(sample=SLD("Si", rho=2.07)(0, 3) | a | b | air, probe=probe)

if __name__ != "model":
    q, r, dr = np.loadtxt(sys.argv[1], unpack=True)
    problem = FitProblem(build_model(QProbe(q, 0 * q + 1e-5, R=r, dR=dr)))
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    return use_inline_executor(monkeypatch)


def write_series(oxide_thicknesses, oxide="", constraint="", noise_factor=1.0):
    """Returns the script's namespace."""
    Path("model.py").write_text(MODEL.format(oxide=oxide, constraint=constraint))
    namespace, rng = runpy.run_path("model.py", run_name="model"), np.random.default_rng(5)
    q = np.linspace(0.01, 0.2, 100)
    for index, thickness in enumerate(oxide_thicknesses):
        path = f"data/run_{index}.dat"
        np.savetxt(path, np.column_stack([q, q, q]))
        model = namespace["build_model"](path, namespace["build_oxide"]())[0]
        model.sample["oxide"].thickness.value = thickness
        model.sample["film"].thickness.value, model.sample["film"].material.rho.value = 150 + 9 * index, 6 - 0.1 * index
        r = model.reflectivity()[1]
        np.savetxt(path, np.column_stack([q, rng.normal(r, 0.05 * noise_factor * r), 0.05 * r]))
    return namespace


def build_tied_problem(namespace, table):
    """The problem, at the values of `table`, and the column and row of each of its parameters."""
    oxide = namespace["build_oxide"]()
    models, constraints = zip(*(namespace["build_model"](path, oxide) for path in table["file"]), strict=True)
    problem = FitProblem(list(models), constraints=[item for group in constraints for item in group])
    row_indices = {
        id(parameter): index
        for index, film in enumerate(model.sample["film"] for model in models)
        for parameter in (film.thickness, film.interface, film.material.rho)
    }
    cells = [(parameter.name, row_indices.get(id(parameter), 0)) for parameter in problem.parameters]
    problem.setp([table[column][index] for column, index in cells])
    return problem, cells


def test_minimum_and_covariance_equal_those_of_scipy_on_the_tied_problem():
    namespace = write_series([25] * 10)
    table = refl1d_ml.fit_series("model.py", "data", shared=SHARED, error_scale=1, net="none")
    problem, cells = build_tied_problem(namespace, table)
    x, stderr = problem.getp(), np.array([table[f"{column} stderr"][index] for column, index in cells])
    assert table.shared.chisq == pytest.approx(problem.chisq(), rel=1e-9)

    def compute_residuals(values):
        problem.setp(values)
        return problem.residuals()

    expected = least_squares(compute_residuals, x + stderr, x_scale=stderr)
    covariance = np.linalg.inv(expected.jac.T @ expected.jac)
    np.testing.assert_array_less(np.abs(x - expected.x), 0.05 * stderr)
    np.testing.assert_allclose(stderr, np.sqrt(np.diag(covariance)), rtol=0.01)
    indices = [cells.index((label, 0)) for label in SHARED]
    np.testing.assert_allclose(table.shared.covariance, covariance[np.ix_(indices, indices)], rtol=0.02)
    assert table.shared.p_value > 0.01
    assert not table.shared.disagreeing_files


@pytest.mark.parametrize(
    "options",
    [
        {"noise_factor": 2.5},
        {"oxide": "oxide.thickness.range(5, 24)"},
        {"oxide": "oxide.material.rho.dev(0.02, mean=3.3)"},
        {"constraint": "film.interface < oxide.thickness / 5.5"},
        {"constraint": "oxide.thickness < 7 * oxide.material.rho"},
    ],
)
def test_result_equals_fit_of_the_tied_problem(options):
    namespace = write_series([25] * 4, **options)
    table = refl1d_ml.fit_series("model.py", "data", shared=SHARED, net="none")
    problem, cells = build_tied_problem(namespace, table)
    x, stderr = problem.getp(), np.array([table[f"{column} stderr"][index] for column, index in cells])
    assert table.shared.chisq == pytest.approx(problem.chisq(), rel=1e-9)
    expected = refl1d_ml.fit(problem, net="none", seed=1, threads=1)
    assert table.shared.chisq == pytest.approx(expected.chisq, rel=1e-4)
    assert table.shared.at_bounds == tuple(label for label in expected.at_bounds if label in SHARED)
    assert table.shared.error_scale == pytest.approx(expected.error_scale, rel=0.01)
    np.testing.assert_array_less(np.abs(x - expected.x), 0.1 * stderr)
    np.testing.assert_allclose(stderr, expected.stderr, rtol=0.02)


def test_command_reports_a_disagreeing_curve_and_can_exclude_it(project, capsys):
    write_series([25, 25, 25, 29, 25, 25, 25, 25])
    Path("data/run_9.dat").write_text("no data")
    arguments = ["batch", "model.py", "data", "--out=out", "--net=none", *(f"--share={label}" for label in SHARED)]
    assert main(arguments) == 1
    assert "disagree with the shared values: run_3.dat" in capsys.readouterr().out
    rows, separate_rows = read_rows("out")[:8], read_rows("out", "results.separate.csv")[:8]
    assert rows[3]["diagnostics"].startswith("disagrees")
    assert len({row["oxide thickness"] for row in rows}) == 1
    for row, separate in zip(rows, separate_rows, strict=True):
        assert float(row["delta_chisq"]) == pytest.approx(95 * (float(row["chisq"]) - float(separate["chisq"])))
    assert json.loads(Path("out/shared.json").read_text())["p_value"] < 1e-4

    assert main([*arguments, "--exclude=run_3.dat", "--exclude=run_9.dat"]) == 0
    shared = json.loads(Path("out/shared.json").read_text())
    assert len(project) == 9
    assert shared["p_value"] > 0.01
    assert abs(shared["x"][0] - 25) < 3 * shared["stderr"][0]

    main(arguments[:5])
    assert read_column("out", "chisq")[:8] == [row["chisq"] for row in separate_rows]
    assert not Path("out/shared.json").exists()


def test_search_recovers_from_wrong_separate_minima():
    """With a short Q range, some separate fits swap the two layers, and mislead a descent from their values."""
    Path("model.py").write_text(AMBIGUOUS_MODEL)
    build_model, rng = runpy.run_path("model.py", run_name="model")["build_model"], np.random.default_rng(112)
    thickness, rho = rng.uniform(25, 290), rng.uniform(0, 8)
    q, noise, true_chisq = np.linspace(0.02, rng.choice([0.06, 0.12]), 40), rng.choice([0.1, 0.3]), 0
    for index in range(12):
        r = build_model(
            QProbe(q, 0 * q + 1e-5), thickness, rho, rng.uniform(25, 290), rng.uniform(0, 8)
        ).reflectivity()[1]
        data = rng.normal(r, noise * r)
        true_chisq += np.sum(((data - r) / (noise * r)) ** 2)
        np.savetxt(f"data/r{index}.dat", np.column_stack([q, data, noise * r]))
    shared = refl1d_ml.fit_series(
        "model.py", "data", "out", shared=["a thickness", "a rho", "a interface"], net="none"
    ).shared
    assert np.ptp(np.array(read_column("out", "a thickness", "results.separate.csv"), float)) > 15
    assert shared.chisq * (12 * 38 - 3) < true_chisq
    assert abs(shared.x[0] - thickness) < 3 * shared.stderr[0]


def test_equivalent_shared_values_are_reported():
    """The thickness is the square of a parameter of either sign."""
    oxide = 'oxide.thickness.equals(Parameter(1, name="root").range(-7, 7) ** 2)'
    write_series([25] * 6)
    Path("model.py").write_text(MODEL.format(oxide=oxide, constraint=""))
    table = refl1d_ml.fit_series("model.py", "data", shared="root", net="none")
    assert sorted([*table.shared.x, *table.shared.other_solutions[0]]) == pytest.approx([-5, 5], abs=0.1)
    assert all("multimodal" in codes for codes in table["diagnostics"])


def test_threads_give_the_result_of_one_thread():
    write_series(
        [25] * 5, oxide="oxide.material.rho.dev(0.02, mean=3.3)", constraint="film.interface < oxide.thickness / 5.5"
    )
    expected = refl1d_ml.fit_series("model.py", "data", "out", shared=SHARED, workers=1)
    table = refl1d_ml.fit_series("model.py", "data", "out", shared=SHARED, workers=2)
    np.testing.assert_equal(dict(table), dict(expected))


def test_stored_fits_of_another_version_are_repeated(project, monkeypatch):
    """The other version computes a wider resolution from the same script and files."""
    write_series([25] * 3)
    expected = refl1d_ml.fit_series("model.py", "data", shared=SHARED, net="none").shared
    with monkeypatch.context() as patch:
        patch.setattr("refl1d.names.QProbe", lambda q, dq, **data: QProbe(q, 10 * dq, **data))
        refl1d_ml.fit_series("model.py", "data", "out", net="none")
    stale_rows = read_rows("out")
    shared = refl1d_ml.fit_series("model.py", "data", "out", shared=SHARED, net="none").shared
    assert shared.delta_chisq == pytest.approx(expected.delta_chisq, abs=0.05)
    assert shared.delta_chisq > 1
    assert read_rows("out", "results.previous.csv") == stale_rows


def test_q_shift_is_that_of_the_corefined_offset():
    write_series([25] * 3)
    script = Path("model.py").read_text().replace("probe=QProbe(", "probe=with_q_offset(QProbe(")
    Path("model.py").write_text("from refl1d_ml import with_q_offset" + script.replace("dR=dr)", "dR=dr, name='a'))"))
    table = refl1d_ml.fit_series("model.py", "data", shared="q_offset a", net="none")
    np.testing.assert_allclose(table["q_shift"], table.shared.x[0], rtol=1e-6)


def test_every_parameter_can_be_shared():
    write_series([25])
    Path("data/run_1.dat").write_bytes(Path("data/run_0.dat").read_bytes())
    separate = refl1d_ml.fit_series("model.py", "data", "out", net="none", error_scale=1)
    labels = [column for column in separate if f"{column} stderr" in separate]
    shared = refl1d_ml.fit_series("model.py", "data", "out", shared=labels, net="none", error_scale=1).shared
    np.testing.assert_allclose(shared.stderr * np.sqrt(2), [separate[f"{label} stderr"][0] for label in labels], 0.01)


def test_unusable_label_is_refused(project):
    write_series([25, 25], oxide='oxide.thickness.range(5, 50 + sys.argv[-1].endswith("1.dat"))')
    with pytest.raises(InputError, match=r"shared has 'oxide'.*Choose from: .*'oxide thickness'"):
        refl1d_ml.fit_series("model.py", "data", shared="oxide")
    assert not project
    with pytest.raises(InputError, match=r"'oxide thickness', whose range or prior differs .* run_1\.dat"):
        refl1d_ml.fit_series("model.py", "data", "out", shared=SHARED, net="none")
    assert read_column("out", "status") == ["settled", "settled"]
    assert Path("out/series.html").exists()
