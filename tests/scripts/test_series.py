"""`refl1d-ml batch` and `fit_series` on simulated films, on local processes and on a Dask cluster."""

import json
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from batch_support import (
    COMMANDS,
    kill_on_exit,
    open_chromium_page,
    read_column,
    read_journal,
    read_rows,
    start_cluster,
    use_inline_executor,
    wait_for_exit,
    wait_until,
)
from onnx_weights import build_scaling_weights
from refl1d.names import SLD, Experiment, QProbe, air
from toy_job import NetworkJob

import refl1d_ml
from refl1d_ml import InputError
from refl1d_ml.batch.job import Task
from refl1d_ml.batch.options import BatchOptions
from refl1d_ml.batch.runner import run_batch
from refl1d_ml.cli.main import main
from refl1d_ml.learning import registry
from refl1d_ml.learning.cards import Card
from refl1d_ml.plots.series import plot_series
from refl1d_ml.plots.series_axis import convert_axis
from refl1d_ml.scripts import series_job
from refl1d_ml.scripts.header import read_header_value
from refl1d_ml.scripts.loader import Script
from refl1d_ml.scripts.series_job import SeriesJob

EXAMPLES = Path(__file__).parents[2] / "examples"
OUTPUT, SCRIPT = Path("out"), Path("models/model.py")
# The jumps would trap a fit that only started from its neighbor.
THICKNESSES = [120, 124, 128, 132, 540, 544, 548, 230, 234, 238, 242, 246]
MODEL = """
import os, sys, time
from pathlib import Path
import numpy as np
import refl1d_ml
from refl1d.names import *
from substrates import wafer

if "ON_WORKER" in os.environ:
    assert "project" not in Path(__file__).parts + Path(sys.argv[1]).parts
    time.sleep(0.1)
sample = wafer | SLD("film", rho=float(np.loadtxt("../density.txt")))(300, 5) | air
sample["film"].thickness.range(100, 600)
probe = refl1d_ml.load(sys.argv[1])
probe.intensity.range(0.5, 2)
if os.path.exists(sys.argv[1] + "-scale"):
    probe.R *= np.loadtxt(sys.argv[1] + "-scale")
problem = FitProblem(Experiment(sample=sample, probe=probe))
"""


def write_curve(path, thickness, has_errors=True, header=""):
    q = np.geomspace(0.008, 0.15, 80)
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=5)(thickness, 5) | air
    probe = QProbe(q, 0.01 * q)
    probe.oversample(30)
    r = Experiment(sample=sample, probe=probe).reflectivity()[1]
    columns = [q, np.random.default_rng(thickness).normal(r, 0.02 * r), 0.02 * r * has_errors, 0.01 * q]
    np.savetxt(path, np.column_stack(columns), header=f"{header}\nQ (1/A)  R  dR  dQ (1/A, sigma)")


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The data files of a project in the current directory."""
    for directory in "data", "models":
        (tmp_path / "project" / directory).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    SCRIPT.write_text(MODEL)
    Path("models/substrates.py").write_text('from refl1d.names import SLD\nwafer = SLD("Si", rho=2.07)(0, 3)')
    Path("density.txt").write_text("5")
    names = [f"data/run_{index}.dat" for index in range(len(THICKNESSES))]
    for index, (name, thickness) in enumerate(zip(names, THICKNESSES, strict=True)):
        write_curve(name, thickness, header=f"Temperature: {300 - index} K")
    return names


@pytest.fixture
def fitted_names(monkeypatch):
    return use_inline_executor(monkeypatch)


def get_arguments(files, *options):
    return ["batch", str(SCRIPT), *files, "--out", str(OUTPUT), *options]


def start_command(files, *options):
    def reset_sigint():  # A background shell passes it on as ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [COMMANDS / "refl1d-ml", *get_arguments(files, *options)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=reset_sigint)


def read_numbers(column):
    return np.array([float(value or "nan") for value in read_column(OUTPUT, column)])


def assert_thicknesses(first_index=0):
    rows = slice(first_index, len(THICKNESSES))
    errors = np.abs(read_numbers("film thickness")[rows] - THICKNESSES[rows])
    stderr = read_numbers("film thickness stderr")[rows]
    assert (errors < 4 * stderr).all()
    assert (stderr < 1).all()


@pytest.mark.slow
def test_command_fits_a_series_with_a_bad_file(files):
    Path(files[0]).write_text("no data")
    write_curve(files[5], THICKNESSES[5], has_errors=False)
    status, stderr = wait_for_exit(start_command(sorted(files)))
    rows = read_rows(OUTPUT)
    assert status == 1
    assert "12/12 files, 1 failed" in stderr
    assert "Traceback" not in stderr
    assert "run_5" not in stderr
    assert read_column(OUTPUT, "file") == files
    assert list(rows[0])[:5] == ["file", "status", "diagnostics", "error_scale", "chisq"]
    assert rows[0]["status"] == "failed"
    assert rows[0]["message"]
    assert "assumed_input" in rows[5]["diagnostics"]
    assert "dR" in rows[5]["message"]
    assert_thicknesses(first_index=1)
    problem = Script.read(SCRIPT).load_problem(files[3])
    problem.setp([float(rows[3][label.removesuffix(" run_3")]) for label in problem.labels()])
    assert float(rows[3]["chisq"]) == pytest.approx(problem.chisq())
    assert (OUTPUT / "series.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_fit_series_in_an_unguarded_script_with_spawned_workers(files):
    pytest.importorskip("pandas")
    Path(files[0]).write_text("no data")
    Path("run.py").write_text(
        "import multiprocessing, pandas, refl1d_ml\n"
        "multiprocessing.set_start_method('spawn')\n"
        "table = refl1d_ml.fit_series('models/model.py', 'data', axis='temperature', workers=1)\n"
        "print(pandas.DataFrame(table).set_index('temperature')['film thickness'].iloc[1:].to_json())"
    )
    thicknesses = json.loads(subprocess.check_output([sys.executable, "run.py"]))
    assert list(map(float, thicknesses)) == list(range(299, 288, -1))
    np.testing.assert_allclose(list(thicknesses.values()), THICKNESSES[1:], atol=1)


@pytest.mark.slow
def test_change_to_any_setting_or_dependency_refits(files, fitted_names):
    def count_refits(*options):
        fitted_names.clear()
        assert main(get_arguments(files[:2], *options)) == 0
        return len(fitted_names)

    def write_calibration(scale):
        with h5py.File("calibration.h5", "w") as calibration:
            calibration["scale"] = scale

    write_calibration(1.0)
    # The script reads one HDF5 file, and writes another.
    lines = 'import h5py\nprobe.R *= h5py.File("../calibration.h5")["scale"][()]\n'
    lines += 'with h5py.File("log.h5", "w") as log:\n    log["time"] = time.time()\n'
    SCRIPT.write_text(MODEL.replace("problem =", f"{lines}problem ="))
    assert (count_refits(), count_refits(), count_refits("--net=auto", "--axis=mtime")) == (2, 0, 0)
    write_curve(files[1], 400)
    assert count_refits() == 1
    assert read_numbers("film thickness")[1] == pytest.approx(400, abs=1)
    Path(f"{files[0]}-scale").write_text("1.25")
    assert count_refits() == 1
    write_calibration(1.2)
    assert count_refits() == 2
    assert read_numbers("intensity") == pytest.approx([1.5, 1.2], abs=0.02)
    for path in SCRIPT, Path("models/substrates.py"), Path("density.txt"):
        path.write_text(path.read_text() + "\n")
        assert count_refits() == 2
    assert (count_refits("--net=none"), count_refits("--net=none")) == (2, 0)
    assert read_column(OUTPUT, "network") == ["", ""]
    assert count_refits("--net=none", "--error-scale=3") == 2
    assert read_column(OUTPUT, "error_scale") == ["3.0", "3.0"]


def test_unsettled_row_is_retried_with_another_seed(files, fitted_names, monkeypatch, capsys):
    calls, fit = [], series_job.fit

    def fit_and_record(problem, **options):
        calls.append(options)
        result = fit(problem, **options)
        object.__setattr__(result, "status", type(result.status)("unsettled" if len(calls) == 1 else "settled"))
        return result

    monkeypatch.setattr(series_job, "fit", fit_and_record)
    main(get_arguments(files[:2], "--net=none"))
    thickness = read_numbers("film thickness")[0]
    assert read_column(OUTPUT, "status") == ["unsettled", "settled"]
    assert "retry" in capsys.readouterr().out
    main(get_arguments(files[:2], "--net=none"))
    assert read_column(OUTPUT, "status") == ["settled", "settled"]
    assert fitted_names == ["run_0.dat", "run_1.dat", "run_0.dat"]
    assert calls[2]["seed"] != calls[0]["seed"]
    assert thickness in calls[2]["starts"][0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sample = wafer", "sample = wafre", "NameError in model.py, line 12"),
        ("problem =", "problem", "SyntaxError"),
        ("problem =", "fit =", "problem = FitProblem"),
        ("load(sys.argv[1])", 'load("../data/run_5.dat")', "does not read the file"),
        (".thickness.range", ".thicknes.range", "AttributeError in model.py, line 13"),
        ("range(100, 600)", "range(100, 100)", "empty"),
    ],
)
@pytest.mark.filterwarnings("ignore:Unsatisfied constraints")
def test_faulty_script_leaves_results_unchanged(files, fitted_names, capsys, old, new, message):
    assert main(get_arguments(files[:2])) == 0
    contents = {path: path.read_bytes() for path in OUTPUT.iterdir()}
    SCRIPT.write_text(MODEL.replace(old, new))
    assert main(get_arguments(files[:2])) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in OUTPUT.iterdir()} == contents


@pytest.mark.filterwarnings("ignore:Need more data points")
def test_truncated_and_empty_files_fail_with_their_cause(files, fitted_names):
    SCRIPT.write_text(MODEL.replace("refl1d_ml.load(", "load4("))
    lines = Path(files[0]).read_text().splitlines(keepends=True)
    for name, line_count in zip(files, [0, 2, 4], strict=False):
        Path(name).write_text("".join(lines[:line_count]))
    table = refl1d_ml.fit_series(SCRIPT, files[:4])
    assert table["status"] == ["failed", "failed", "failed", "settled"]
    assert table["message"][:2] == ["The file is empty, or has only comments."] * 2
    assert "only 2 points for 2 free parameters" in table["message"][2]


def test_predefined_material_has_the_same_range_for_every_file(files, monkeypatch):
    monkeypatch.setattr("refl1d.names.gold", SLD("gold", rho=4))
    model = MODEL.replace('SLD("film", rho=float(np.loadtxt("../density.txt")))', "gold").replace('"film"', "1")
    SCRIPT.write_text(model.replace("problem =", "gold.rho.pm(0.5)\nproblem ="))
    job = SeriesJob(Script.read(SCRIPT))
    assert [job.run(Task(Path(name))).values["gold rho"] for name in files[:2]] == pytest.approx([4.5, 4.5])


@pytest.mark.parametrize("example_count", [1, 2])
def test_columns_omit_only_the_file_name(files, example_count):
    lines = 'wafer.interface.range(1, 5).name = Path(sys.argv[1]).stem + " sigma"\n'
    lines += 'sample["film"].interface.range(1, 9).name = "film thickness"\n'
    SCRIPT.write_text(MODEL.replace("problem =", f"{lines}problem ="))
    tasks = [Task(Path(files[0]).rename("data/a b.dat")), Task(Path(files[1]).rename("data/film.dat"))]
    job = SeriesJob(Script.read(SCRIPT))
    job.plan(tasks[:example_count], is_remote=False)
    for task in tasks[:example_count]:
        columns = job.get_parameter_columns(job.load_problem(task).labels(), task)
        assert set(columns) == {"intensity", "sigma", "film thickness", "film thickness (2)"}


@pytest.mark.parametrize(("net", "expected_count"), [("auto", 0), ("regressor", 1)])
def test_network_is_trained_once_and_only_on_request(files, fitted_names, monkeypatch, net, expected_count):
    calls = []

    def train_network(*arguments, **options):
        calls.append(arguments)
        raise InputError("Not in this test.")

    monkeypatch.setattr("refl1d_ml.seeding.train.train_network", train_network)
    SCRIPT.write_text(MODEL.replace("problem =", "wafer.material.rho.range(-5, 30)\nproblem ="))  # No bundled one fits.
    assert main(get_arguments(files[:3], f"--net={net}")) == 0
    assert len(calls) == expected_count
    assert len(fitted_names) == 3


def test_axis_comes_from_script_header_or_table(files, fitted_names):
    SCRIPT.write_text(MODEL + 'problem.axis = {"run": int(Path(sys.argv[1]).stem[4:])}')
    Path("log.csv").write_text("file,start\nrun_1.dat,2024-05-01 10:30:00\nrun_0.dat,2024-05-01 10:00:00\n")
    table = refl1d_ml.fit_series(SCRIPT, files[:2], OUTPUT, axis="temperature", table="log.csv")
    assert (list(table["run"]), list(table["temperature"])) == ([0, 1], [300, 299])
    assert read_column(OUTPUT, "start") == table["start"] == ["2024-05-01 10:00:00", "2024-05-01 10:30:00"]
    with pytest.raises(InputError, match=r"axis is 'pressure'.*'run', 'mtime'"):
        refl1d_ml.fit_series(SCRIPT, files, OUTPUT, axis="pressure")
    write_curve(files[2], 128, header="Temperature: 25 C")
    with pytest.raises(InputError, match=r"different units: K in run_0\.dat, C in run_2\.dat"):
        refl1d_ml.fit_series(SCRIPT, files[:3], OUTPUT, axis="temperature")
    assert len(fitted_names) == 3


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("temperature", "# Temperature: 300.5 K", (300.5, "K")),
        ("temperature", "\ufeff% temperature (°C) = -2,5\r\n", (-2.5, "°C")),
        ("T", "# setpoint T: 1\n# H=0.5, T=1.2e2K", (120, "K")),
        ("T", "# H=0.5 T=4", (4, "")),
        ("temperature", '# "temperature": 5.0\n', (5, "")),
        ("temperature", "#   temperature: {magnitude: 7, unit: K}\n", (7, "K")),
        ("field", "#  field:\n#    unit: T\n#    magnitude: 0.5\n#  other:\n#    magnitude: 9", (0.5, "T")),
        ("field", "#  field:\n#  other:\n#    magnitude: 9", (None, "")),
        ("start_date", "#     start_date: 2021-05-12T10:11:12\n", ("2021-05-12T10:11:12", "")),
        ("Start date + time", "MFT\nStart date + time: 24-Sep-12 23:24:21\n", ("2012-09-24T23:24:21", "")),
        ("date", "# Date: 01/02/2024", ("01/02/2024", "")),
        ("date", "# Date: 1.2.2024", ("1.2.2024", "")),
        ("date", "# Date: 12 May 2024", ("12 May 2024", "")),
        ("time", "# counting time: 60\n", (None, "")),
    ],
)
def test_header_value(tmp_path, name, text, expected):
    (tmp_path / "a.dat").write_bytes(f"{text}\n0.01 1 0.1\n".encode())
    assert read_header_value(tmp_path / "a.dat", name) == expected


@pytest.mark.parametrize(
    ("cells", "unit", "expected"),
    [
        (["2024-05-01T10:00:30", None, "2024-05-01T10:00:00"], "s", [30, np.nan, 0]),
        (["2024-10-27T02:30:00+02:00", "2024-10-27T02:00:00+01:00"], "min", [0, 30]),
        ([1714557600.5, None, 1714558200.5], "min", [0, np.nan, 10]),
        ([1714557600000, 1714557602500], "s", [0, 2.5]),
        (["23:00:00", "23:30:00", "05:00:00"], "h", [0, 0.5, 6]),
    ],
)
def test_times_become_elapsed_time(cells, unit, expected):
    label, values = convert_axis("start", cells)
    assert label.startswith(f"start ({unit} since ")
    np.testing.assert_array_equal(values, expected)


def test_plot_accepts_gaps_and_any_name(tmp_path):
    rows = [{"file": "$\\bad{$.dat", "a$_$": 1.0, "error": float("inf")}, {"file": "b"}, {"file": "c", "a$_$": 2.0}]
    plot_series(rows, [("a$_$", "error"), ("empty", None)], tmp_path / "series.png", title="$^$", axis="a$_$")
    assert (tmp_path / "series.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_report_follows_a_watched_directory_in_a_browser(files):
    Path("live").mkdir()
    markup_name = "run_1<img src=x onerror=document.title='x'>.dat"
    for name, new_name in zip(files, ["run_0.dat", markup_name], strict=False):
        Path(name).rename(Path("live", new_name))
    Path("live/run_0b.dat").write_text("</script> is no data\n" * 500)
    command = start_command(["live"], "--watch", "--workers=1", "--axis=temperature", "--share=intensity")
    with kill_on_exit(command), open_chromium_page() as page:
        wait_until((OUTPUT / "series.html").exists)
        page.goto((OUTPUT / "series.html").absolute().as_uri())
        page.get_by_text("2 settled, 1 failed").wait_for()
        assert page.inner_text("#file") == markup_name
        assert page.input_value("#axis") == "temperature"

        # The first run has the highest temperature, at the right edge.
        canvas = page.locator("#maps canvas")
        canvas.click(position={"x": canvas.bounding_box()["width"] - 80, "y": 50})
        assert page.inner_text("#file") == "run_0.dat"
        assert "temperature = 300" in page.inner_text("#status")
        assert f"{read_numbers('film thickness')[0]:.6g}" in page.inner_text("#values")
        first_curve = page.evaluate("curve.toDataURL()")
        page.keyboard.press("ArrowRight")
        assert page.inner_text("#status").startswith("failed")
        assert page.locator("#curve").is_hidden()
        page.fill("#index", "3")
        assert page.evaluate("curve.toDataURL()") != first_curve
        page.fill("#index", "1")
        assert page.evaluate("curve.toDataURL()") == first_curve

        Path(files[2]).rename("live/run_2.dat")
        page.get_by_text("3 settled, 1 failed").wait_for()
        assert page.inner_text("#file") == "run_0.dat"
        command.terminate()
        page.get_by_text("Shared by 3 curves").wait_for()
        assert "Traceback" not in wait_for_exit(command)[1]
        assert page.title() == "model.py"
        assert "Watching" not in page.inner_text("#summary")


@pytest.mark.slow
def test_cluster_without_a_shared_disk_survives_a_killed_worker(files, tmp_path, fitted_names):
    for index, name in enumerate(files[1:], 1):
        Path(f"{name}-scale").write_text(str(1 + index / 20))
    Path("data/x.dat").write_text("no data")
    with start_cluster(tmp_path / "cluster") as (address, workers):
        process = start_command([*files, "data/x.dat", "data/y.dat"], f"--scheduler={address}")
        wait_until(lambda: len(read_journal(OUTPUT)) >= 3 or process.poll() is not None)
        workers[0].kill()
        assert len(read_journal(OUTPUT)) < len(files)
        status, stderr = wait_for_exit(process)
        assert status == 1
        assert "14/14 files, 2 failed" in stderr
        assert len(read_journal(OUTPUT)) == 14
        assert_thicknesses()
        np.testing.assert_allclose(read_numbers("intensity")[:12], 1 + np.arange(12) / 20, atol=0.02)

        # With only a bad file pending, the script's other files are still sent.
        message = read_rows(OUTPUT)[12]["message"]
        assert main(get_arguments([*files, "data/x.dat"], f"--scheduler={address}")) == 1
        assert read_rows(OUTPUT)[12]["message"] == message

        registry.register(Card("custom", "regressor", "any"), build_scaling_weights(2))
        run_batch(NetworkJob(Script.read(SCRIPT)), files[:1], "network", BatchOptions(scheduler=address))
        assert read_column("network", "output") == ["2.0"]

    # The journal has the client's paths of what the workers read, so a local run resumes.
    Path(f"{files[4]}-scale").write_text("1")
    assert main(get_arguments(files)) == 0
    assert fitted_names == ["run_4.dat"]


@pytest.mark.slow
def test_series_example(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "fit_a_series.py"], cwd=tmp_path, check=True)
    minutes, thicknesses = (
        np.array(read_column(tmp_path / "fits", name), float) for name in ("time", "film thickness")
    )
    np.testing.assert_allclose(thicknesses, 250 * (1 + 0.8 * (1 - np.exp(-minutes / 60))), atol=1.5)
    shared = json.loads((tmp_path / "fits/shared.json").read_text())
    assert abs(shared["x"][0] - 6) < 3 * shared["stderr"][0] < 0.5


def test_reduction_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(EXAMPLES / "reduce_and_fit.py")["result"]
    values = dict(zip(result.labels, result.x, strict=True))
    assert values["film thickness"] == pytest.approx(230, abs=1)
    assert values["q_offset simulated_1"] == pytest.approx(2.85e-4, abs=5e-5)
