"""The `ml` fitter through the commands and the Python interface of refl1d and bumps."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from copy import deepcopy
from pathlib import Path

import bumps
import numpy as np
import pytest
from bumps import fitters, lsqerror
from bumps.fitproblem import FitProblem, load_problem
from refl1d.names import SLD, Experiment, FunctionalProfile, PolymerBrush, QProbe

import refl1d_ml
from refl1d_ml.plugin.startup import get_module_name

SCRIPT = """
import numpy as np
from refl1d.names import *

sample = SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=5)(160, 6) | air
q = np.geomspace(0.008, 0.2, 80)
probe = QProbe(q, 0 * q, background=1e-7, name="curve")
experiment = Experiment(sample=sample, probe=probe)
theory = experiment.reflectivity()[1]
probe.R, probe.dR = theory * (1 + 0.03 * np.random.default_rng(0).normal(size=80)), 0.03 * theory
sample["film"].thickness.range(20, 400).value = 300
sample["film"].material.rho.range(3, 7)
experiment.update()
{change}
problem = FitProblem(experiment)
{ending}
"""
UNDERESTIMATED_ERRORS = "probe.dR = probe.dR / 3"
DRAW_FUNCTION = "def draw(z, unused): return 0 * z + film.material.rho.value"
# Removes the plugin from an interpreter, as on a machine where it is not installed.
REMOVE_PLUGIN = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("refl1d_ml")]
for name in [name for name in sys.modules if name.startswith("refl1d_ml")]:
    del sys.modules[name]
"""
BLOCK_PLUGIN = REMOVE_PLUGIN + "sys.modules['refl1d_ml'] = None\n"
RUN_REFL1D = "import sys\nfrom refl1d.webview.server.cli import main\nsys.argv += {!r}.split()\nmain()"


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_script(change="", ending=""):
    Path("model.py").write_text(SCRIPT.format(change=change, ending=ending), encoding="utf-8")
    return "model.py"


def find_program(name):
    return str(Path(sysconfig.get_path("scripts"), name))


def run_command(*command, status=0):
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == status, process.stdout + process.stderr
    return process


def run_refl1d(*arguments, status=0):
    process = run_command(find_program("refl1d"), *arguments, "--batch", status=status)
    assert "Traceback" not in process.stderr
    return process


def run_python(code, status=0):
    return run_command(sys.executable, "-c", code, status=status)


def read_result(directory="out"):
    return json.loads(Path(directory, "model-ml.json").read_text())


def read_parameters(directory="out"):
    lines = Path(directory, "model.par").read_text().splitlines()
    return {label: float(value) for label, value in (line.rsplit(maxsplit=1) for line in lines)}


def compute_unscaled_covariance(x):
    problem = load_problem("model.py")
    return problem.cov(np.array(x))


@pytest.mark.slow
@pytest.mark.parametrize("program", ["refl1d", "bumps"])
def test_good_fit_prints_one_table_and_exports_a_report(program):
    process = run_command(find_program(program), write_script(), "--fit=ml", "--batch", "--export=out")
    result = read_result()
    assert read_parameters()["film thickness"] == pytest.approx(160, abs=0.5)
    assert result["status"] == "settled"
    assert result["on_kernel"]
    assert result["chisq"] < 1.1
    assert not result["diagnostics"]
    assert not process.stderr
    (row,) = (line for line in process.stdout.splitlines() if "film thickness" in line)
    assert f"{result['stderr'][1]:.2g}" in row
    assert row in Path("out/model.err").read_text(encoding="utf-8")
    assert process.stdout.endswith(f"Report: {Path('out/model-ml.html')}\n")
    assert "data:image/svg+xml" in Path("out/model-ml.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_evidence_option_prints_and_exports_the_log_evidence():
    script = write_script()
    output = run_refl1d(script, "--fit=ml", "--export=out", "--ml-evidence").stdout
    actual = read_result()["log_evidence"]
    assert f"The log evidence is {actual:.2f}" in output
    assert actual == pytest.approx(fitters.fit(load_problem(script), "ml", ml_evidence=True).ml.log_evidence, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["def create_cycle(): pass", "Experiment.namespace = globals()"])
def test_file_that_the_script_leaves_open_is_flushed_at_exit(reference):
    script = write_script(ending=f"log = open('log.txt', 'w')\nlog.write('kept')\n{reference}")
    run_refl1d(script, "--fit=ml", "--session=fit.h5")
    assert Path("log.txt").read_text() == "kept"


@pytest.mark.slow
def test_help_lists_the_fitter_and_its_options():
    text = run_command(find_program("refl1d"), "--help").stdout
    assert all(option in text for option in ("--ml-net", "--ml-samples", "--ml-error-scale", ", ml]"))


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected_scale"), [([], 2.9), (["--ml-error-scale=1"], 1)])
def test_err_and_cov_print_scaled_uncertainties_after_the_diagnostics(options, expected_scale):
    script = write_script(UNDERESTIMATED_ERRORS)
    output = run_refl1d(script, "--fit=ml", "--export=out", "--err", "--cov", *options).stdout
    result = read_result()
    assert result["error_scale"] == pytest.approx(expected_scale, rel=0.15)
    expected_covariance = result["error_scale"] ** 2 * compute_unscaled_covariance(result["x"])
    covariance = json.loads(re.sub(r"\s+", "", re.search(r"\[\[.*\]\]", output, re.DOTALL)[0]))
    np.testing.assert_allclose(covariance, expected_covariance, rtol=0.02)

    (row,) = (line for line in output.splitlines() if line.strip().startswith("film thickness"))
    decimals, digits = re.search(r"\.(\d+)\((\d+)\)", row).groups()
    assert int(digits) / 10 ** len(decimals) == pytest.approx(expected_covariance[1, 1] ** 0.5, rel=0.06)
    assert result["diagnostics"][0]["code"] == "misfit"
    assert output.index(result["diagnostics"][0]["message"]) < output.index("Covariance") < output.index(row)


@pytest.mark.slow
def test_sampled_export_repeats_with_a_seed_and_names_one_best_fit():
    script = write_script(UNDERESTIMATED_ERRORS)
    process = run_refl1d(script, "--fit=ml", "--seed=5", "--ml-samples=2000", "--export=out", "--err")
    run_refl1d(script, "--fit=ml", "--seed=5", "--ml-samples=2000", "--session=s.h5")
    result = read_result()
    assert fitters.load_session("s.h5").fitting.options["ml_result"] | {"out_of_date": False} == result
    assert "68% interval" in process.stdout
    assert Path("out/model-vars.png").exists()

    statistics = json.loads(Path("out/model-err.json").read_text())
    best_values = {label: entry["best"] for label, entry in statistics.items()}
    assert best_values == pytest.approx(read_parameters(), rel=1e-6)
    expected_errors = result["error_scale"] * lsqerror.stderr(compute_unscaled_covariance(result["x"]))
    np.testing.assert_allclose([entry["std"] for entry in statistics.values()], expected_errors, rtol=0.2)
    error_text = Path("out/model.err").read_text(encoding="utf-8")
    assert error_text.index(result["diagnostics"][0]["message"]) < error_text.index("68% interval")


@pytest.mark.slow
@pytest.mark.parametrize(
    "definition", [DRAW_FUNCTION, "import drawing; drawing.film, draw = film, drawing.draw"], ids=["script", "module"]
)
def test_model_whose_function_reads_global_parameters_is_fitted_whole(definition, monkeypatch):
    """bumps fits a deep copy, in which the function would read the original's constant SLD."""
    Path("drawing.py").write_text(DRAW_FUNCTION)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.syspath_prepend(Path.cwd())
    change = f"""
film = sample[1]
film.interface.value, film.thickness.value = 0, 160
experiment.update()
probe.R = experiment.reflectivity()[1]
film.material.rho.value = 3.5
{definition}
layer = FunctionalProfile(film.thickness, 0, profile=draw, unused=film.material.rho, name="film")
experiment = Experiment(sample=sample[0] | layer | sample[2], probe=probe, dz=5)
"""
    script = write_script(change)
    run_refl1d(script, "--fit=ml", "--export=out")
    result, problem = read_result(), load_problem(script)
    problem.setp(result["x"])
    assert result["chisq"] == pytest.approx(problem.chisq(), abs=1e-6)
    assert dict(zip(result["labels"], result["x"], strict=True))["film rho"] == pytest.approx(5, abs=0.01)


@pytest.mark.slow
def test_time_limit_stops_the_fit():
    process = run_refl1d(write_script(), "--fit=ml", "--time=1e-9", "--export=out")
    assert read_result()["status"] == "stopped"
    assert "stopped" in process.stdout


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_long_fit_prints_progress_and_ctrl_c_keeps_the_best_point():
    change = """
import time
from refl1d_ml.fitting import driver
driver.build_low_fidelity_model = lambda _: None  # so that the search takes many evaluations
class SlowExperiment(Experiment):
    def residuals(self):
        time.sleep(0.005)
        return 2 * super().residuals()
experiment = SlowExperiment(sample=sample, probe=probe)
"""
    command = [find_program("refl1d"), write_script(change), "--fit=ml", "--batch", "--export=out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        progress_line = next(line for line in process.stdout if line.startswith("step "))
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == 0
    assert read_result()["status"] == "stopped"
    assert read_result()["chisq"] <= float(progress_line.split()[3].split("(")[0]) * 1.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ("probe.R = None", "model.py", "model 1 (curve)"),
        ("sample[0].material = Material('Si')", "model.py", "wavelength"),
        ("sample[1].thickness.fixed = sample[1].material.rho.fixed = True", "model.py", "no free parameter"),
        ("sample[0].material.rho.fixed = False", "model.py", "'Si rho'"),
        (
            "import functools; FitProblem = functools.partial(FitProblem, constraints=[sample[1].thickness > 999])",
            "model.py",
            "No values within the ranges satisfy",
        ),
        ("", "model.py --ml-error-scale=-1", "--ml-error-scale must be a positive number"),
        ("", "model.py --export=model.py/out", "--export cannot write to the directory"),
        ("", "curve.dat", "curve.dat is not a model script"),
        ("", "curve.dat", "curve.dat --substrate Si --out results"),
    ],
)
def test_bad_input_gets_one_message_and_no_export(change, arguments, message):
    write_script(change)
    Path("curve.dat").write_text("Q R dR\n0.01 1.0 0.1\n0.02 0.5 0.1\n")
    process = run_refl1d("--fit=ml", "--export=out", *arguments.split(), status=1)
    assert sum(message in line for line in process.stderr.splitlines()) == 1
    assert "film thickness" not in process.stdout
    assert not Path("out").exists()


@pytest.mark.slow
def test_use_selects_the_fitter_unless_the_command_does():
    script = write_script(ending="import refl1d_ml; refl1d_ml.use(problem, net='none')")
    run_refl1d(script, "--export=out")
    result = read_result()
    assert result["net"] == "none"
    process = run_refl1d(script, "--fit=amoeba", "--steps=3", "--export=out")
    assert not list(Path("out").glob("*-ml.*"))
    assert "model-ml-previous.html" in process.stderr
    assert json.loads(Path("out/model-ml-previous.json").read_text()) == result


@pytest.mark.slow
def test_use_registers_the_fitter_or_raises_without_the_startup_hook():
    script = write_script(ending="import refl1d_ml; refl1d_ml.use(problem)")
    code = f"from bumps.names import fit as run_fit, load_problem\nload_problem({script!r})\n"
    code += f"print(run_fit(load_problem({script!r})).method)"
    assert run_python(REMOVE_PLUGIN + code).stdout == "ml\n"
    process = run_python(REMOVE_PLUGIN + RUN_REFL1D.format("model.py --batch --export=out"), status=1)
    assert "use(problem) cannot select the ml fitter" in process.stderr
    assert not Path("out").exists()


@pytest.mark.slow
def test_sessions_open_with_and_without_the_plugin():
    run_refl1d(write_script(), "--fit=ml", "--ml-samples=1000", "--session=s.h5")
    describe_session = """
from bumps.fitters import load_session
state = load_session("s.h5")
fits = [item.fitting for item in state.history.store.values() if "complete" in item.label]
print([(fit.method, fit.fit_state is not None) for fit in fits], state.shared.selected_fitter)
"""
    assert run_python(describe_session).stdout == "[('ml', True)] ml\n"
    fit_without_plugin = RUN_REFL1D.format("--batch --fit=lm --session=s.h5")
    assert run_python(BLOCK_PLUGIN + describe_session + fit_without_plugin).stdout.startswith("[('dream', True)] de\n")
    assert run_python(describe_session).stdout == "[('ml', True), ('lm', False)] lm\n"

    run_python(BLOCK_PLUGIN + RUN_REFL1D.format("model.py --batch --fit=lm --session=plain.h5"))
    assert fitters.load_session("plain.h5").shared.fitter_settings["ml"]["settings"]["ml_error_scale"] == 0


def save_and_load_problem(samples):
    q = np.linspace(0.01, 0.1, 10)
    probes = [QProbe(q, 0.02 * q, R=1e-8 / q**4, dR=1e-9 / q**4) for _ in samples]
    problem = FitProblem([Experiment(sample=sample, probe=p) for sample, p in zip(samples, probes, strict=True)])
    fitters.fit(problem, method="lm", steps=2, session="s.h5")
    return problem, fitters.load_session("s.h5").problem.fitProblem


def test_parameter_split_by_the_serializer_is_merged_again(caplog):
    solvent = SLD("solvent", rho=5.66)
    solvent.rho.range(5, 6)
    polymer = SLD("polymer", rho=solvent.rho / 4)
    brush = PolymerBrush(polymer=polymer, solvent=solvent, base_vf=65, base=40, length=80, power=2, sigma=8)
    problem, loaded_problem = save_and_load_problem([SLD("Si", rho=2.07) | brush(200, 0) | solvent])
    assert "split shared parameters into independent copies" in caplog.text
    assert "solvent rho" in caplog.text
    assert loaded_problem.labels() == ["solvent rho"]
    assert loaded_problem.nllf([5.1]) == problem.nllf([5.1]) != problem.nllf([5.9])


def test_function_in_a_session_reads_the_parameters_of_the_stored_model():
    film = SLD("film", rho=4)
    film.rho.range(3, 7)
    layer = FunctionalProfile(100, profile=lambda z, unused: 0 * z + film.rho.value, unused=film.rho, name="film")
    problem, loaded_problem = save_and_load_problem([SLD("Si", rho=2.07) | layer | SLD("air")])
    assert loaded_problem.nllf([5.1]) == problem.nllf([5.1]) != problem.nllf([5.9])


def test_parameters_merged_by_the_serializer_get_a_warning(caplog):
    sample = SLD("Si", rho=2.07) | SLD("film", rho=4)(100, 3) | SLD("air")
    sample[1].thickness.range(50, 200)
    problem, loaded_problem = save_and_load_problem([sample, deepcopy(sample)])  # The copies have the same ids.
    assert (len(problem.labels()), len(loaded_problem.labels())) == (2, 1)
    assert "serializer has changed the model" in caplog.text


@pytest.mark.slow
def test_startup_imports_no_large_library_and_a_fit_no_tensorflow():
    code = f"""
import sys
def print_imported():
    print(*sorted({{"numpy", "bumps", "numba", "tensorflow", "keras"}} & sys.modules.keys()))
print_imported()
from bumps.fitters import fit
print_imported()
from bumps.fitproblem import load_problem
fit(load_problem({write_script()!r}), method="ml")
print_imported()
"""
    assert run_python(code).stdout == "\nbumps numpy\nbumps numba numpy\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "first_module",
    [
        *map(get_module_name, ["legacy_options", "options", "cli"]),
        "refl1d_ml.plugin.fitter",
        "refl1d_ml.plugin.command",
    ],
)
def test_any_import_order_registers_the_fitter(first_module):
    process = run_python(
        f"import {first_module}, {get_module_name('legacy_options')}, bumps.fitters as fitters\n"
        f"import {get_module_name('api')} as api\n"
        "print(fitters.FIT_AVAILABLE_IDS.count('ml'), 'ml' in api.state.shared.fitter_settings)"
    )
    assert (process.stdout, process.stderr) == ("1 True\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(("old_name", "new_name"), [("fit_thread", "worker"), ("_fit_complete_handler", "_on_end")])
def test_unsupported_bumps_gets_one_warning_and_keeps_its_fitters(old_name, new_name, monkeypatch):
    package = shutil.copytree(
        Path(bumps.__file__).parent, "site/bumps", ignore=shutil.ignore_patterns("client", "*.pyc")
    )
    for path in list(Path(package).rglob("*.py")):
        source = re.sub(rf"\b{old_name}\b", f"bumps_{new_name}", path.read_text(encoding="utf-8"))
        path.unlink()
        path.with_stem(path.stem.replace(old_name, f"bumps_{new_name}")).write_text(source, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", "site", prepend=os.pathsep)

    script = write_script()
    process = run_command(find_program("bumps"), script, "--batch", "--fit=ml", "--export=out", status=2)
    assert process.stderr.count("does not support this version of bumps") == 1
    assert "Traceback" not in process.stderr
    run_command(find_program("bumps"), script, "--batch", "--fit=lm", "--session=s.h5")
    assert fitters.load_session("s.h5").fitting.method == "lm"


@pytest.mark.slow
def test_python_fit_has_the_same_uncertainties_when_saved_and_loaded(capsys):
    problem = load_problem(write_script(UNDERESTIMATED_ERRORS))
    fit = fitters.fit(problem, "ml", "s.h5", ml_net="none", ml_error_scale=4, export="out", verbose=True)
    assert fit.success
    assert fit.fun == problem.nllf()
    assert fit.ml.error_scale == 4
    assert capsys.readouterr().out.count("film thickness") == 1
    np.testing.assert_allclose(fit.dx, 4 * lsqerror.stderr(compute_unscaled_covariance(fit.x)), rtol=0.01)
    assert read_result()["x"] == fit.x.tolist()
    for _, loaded_fit in (fitters.load_fit_from_session("s.h5"), fitters.load_fit_from_export("out")):
        np.testing.assert_array_equal([loaded_fit.x, loaded_fit.dx], [fit.x, fit.dx])
        assert loaded_fit.options["ml_result"] | {"out_of_date": False} == read_result()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(fitters, "save_fit_result"), reason="bumps writes MODEL-fit.json from 1.0.5 on")
def test_fit_summary_is_strict_json_with_the_ml_uncertainties():
    script = write_script(f"{UNDERESTIMATED_ERRORS}\nsample[2].interface.range(0, 5)")  # This parameter has no effect.
    run_refl1d(script, "--fit=ml", "--export=command")
    fitters.fit(load_problem(script), "ml", export="python")
    for directory in "command", "python":
        summary = json.loads(Path(directory, "model-fit.json").read_text(), parse_constant=pytest.fail)
        result = read_result(directory)
        assert (summary["method"], summary["x"], summary["dx"]) == ("ml", result["x"], result["stderr"])


@pytest.mark.slow
def test_search_and_sampling_print_progress_after_the_message_interval(capsys, monkeypatch):
    for module in ("progress", "plugin.fitter"):
        monkeypatch.setattr(f"refl1d_ml.{module}.MESSAGE_INTERVAL", 0)
    fitters.fit(load_problem(write_script()), method="ml", ml_samples=100, verbose=True)
    output = capsys.readouterr().out
    assert all(re.search(f"^{prefix}", output, re.MULTILINE) for prefix in ("Still fitting", "step ", "Sampling"))


@pytest.mark.slow
def test_console_that_cannot_encode_the_result_loses_no_file(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    monkeypatch.setenv("PYTHONUTF8", "1")  # bumps writes its files in the locale's encoding.
    script = write_script("sample[1].material.rho.name = 'film ρ'")
    assert r"film \u03c1" in run_refl1d(script, "--fit=ml", "--export=out", "--err").stdout
    assert "film ρ" in read_result()["labels"]

    code = f"""
import sys
from bumps.names import fit, load_problem
fit(load_problem({script!r}), "ml", verbose=True, export="python")
print(sys.stdout.errors)
"""
    output = run_python(code).stdout
    assert output.count(r"film \u03c1") == 1
    assert output.endswith("\nstrict\n")
    assert "film ρ" in read_result("python")["labels"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that accepts any bytes in a name")
def test_latin_1_file_name_reaches_the_reports_and_the_script(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    probe, name = load_problem(write_script()).active_model.probe, os.fsdecode("café.dat".encode("latin-1"))
    np.savetxt(name, np.column_stack([probe.Q, probe.R, probe.dR]))
    options = ["--substrate=Si", "--radiation=neutron", "--layers=1", "--out=results"]
    assert r"\xc5" in run_command(find_program("refl1d-ml"), "fit", name, *options).stdout  # Å
    run_refl1d("results/model.py", "--fit=ml", "--export=out")
    assert read_result()["chisq"] == pytest.approx(read_result("results")["chisq"], rel=0.01)

    script = shutil.copy(Path(__file__).parents[1] / "golden/series/model.py", Path(name).with_suffix(".py"))
    run_command(find_program("refl1d-ml"), "batch", script, name, "--out=series", "--workers=1")
    assert Path("series/series.png").exists()


@pytest.mark.skipif(not hasattr(fitters, "save_fit_result"), reason="soft_range raises TypeError in bumps 1.0.4")
def test_soft_range_is_refused():
    problem = load_problem(write_script("sample[1].thickness.soft_range(100, 200, 5)"))
    with pytest.raises(refl1d_ml.InputError, match="'film thickness' has a soft_range"):
        fitters.fit(problem, method="ml")


def test_python_fit_checks_its_options():
    problem = load_problem(write_script())
    with pytest.warns(UserWarning, match="ignores samples"):
        assert not fitters.fit(problem, method="ml", time=1e-12, samples=500).success
    invalid_options = {"ml_nett": "none", "ml_net": "cnn", "ml_samples": 1.5, "ml_error_scale": np.nan}
    for name, value in {**invalid_options, "export": "model.py/out", "session": "missing/s.h5"}.items():
        with pytest.raises(refl1d_ml.InputError, match=name):
            fitters.fit(problem, method="ml", **{name: value})


@pytest.mark.slow
def test_names_from_the_script_remain_text_in_the_report():
    problem = load_problem(write_script())
    problem.parameters[0].name = problem.active_model.name = problem.active_model.probe.name = "<script>x</script> $a$"
    fit = fitters.fit(problem, method="ml", export="out")
    for page in (Path("out/model-ml.html").read_text(encoding="utf-8"), fit.ml._repr_html_()):
        assert "<script" not in page
        assert "&lt;script&gt;" in page
    fit.ml.plot().savefig("fit.png")
