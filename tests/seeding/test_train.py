"""Training through the real command and calls, and fits that use the trained networks."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from bumps.fitproblem import load_problem
from bumps.names import Curve
from refl1d.names import SLD, FitProblem, MixedExperiment, QProbe, air
from seeding_models import SCRIPT, build_bilayer, build_serial_evaluator

import refl1d_ml
from refl1d_ml.cli.main import main
from refl1d_ml.errors import InputError
from refl1d_ml.learning import registry
from refl1d_ml.learning.dependencies import TRAINING_MODULES
from refl1d_ml.seeding import lookup
from refl1d_ml.seeding.discovery import find_seeder
from refl1d_ml.seeding.train import train_network

FIT_CODE = """
import json, sys, refl1d_ml
from bumps.fitproblem import load_problem
result = refl1d_ml.fit(load_problem(sys.argv[1], ["222"]), seed=0)
print(json.dumps([result.network, result.x.tolist(), "tensorflow" in sys.modules]))
"""


def run_command(home, *command):
    environment = {**os.environ, "REFL1D_ML_HOME": str(home), "PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    environment["KERAS_BACKEND"] = "torch"  # training must override it
    process = subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    script = directory / "My Layers.py"
    script.write_text(SCRIPT)
    command = Path(sys.executable).with_name("refl1d-ml")
    return (
        script,
        directory / "home",
        run_command(directory / "home", command, "train", script, "--steps", 400, "--args", 310),
    )


@pytest.fixture
def trained_entry(training_run, monkeypatch):
    monkeypatch.setenv("REFL1D_ML_HOME", str(training_run[1]))
    return registry.list_entries()[0]


@pytest.mark.slow
def test_command_shows_progress_and_registers_card(training_run, trained_entry):
    card, process = trained_entry.card, training_run[2]
    assert "training 100%" in process.stderr
    assert process.stdout.endswith(f"Registered {card.name}.\n")
    assert card.name.startswith("my-layers-regressor-")
    assert list(card.ranges.values()) == [[20, 100], [2.5, 5], [100, 500]]
    assert card.scores["median errors"]["3 upper thickness"] < 10  # the center of the range has a median error of 100


@pytest.mark.slow
def test_fit_uses_trained_network_without_importing_tensorflow(training_run, trained_entry):
    script, home, _ = training_run
    name, x, has_tensorflow = json.loads(run_command(home, sys.executable, "-c", FIT_CODE, script).stdout)
    assert (name, has_tensorflow) == (trained_entry.card.name, False)
    np.testing.assert_allclose(x, [60, 3.5, 222], rtol=0.02)


@pytest.mark.parametrize(
    "changes", [{}, {"upper_range": (380, 450)}, {"q": np.linspace(0.012, 0.14, 150)}, {"shift": 7e-4}], ids=str
)
@pytest.mark.slow
def test_starts_are_accurate_and_within_ranges(trained_entry, changes):
    evaluator = build_serial_evaluator(build_bilayer(upper_thickness=400, **changes))
    seeder = find_seeder(evaluator)
    points = seeder.generate_starts(20, np.random.default_rng(0))
    assert points.shape == (20, 4)
    assert ((points[:, :3] >= 0) & (points[:, :3] <= 1)).all()
    assert (np.median(np.abs(evaluator.space.denormalize(points) - [60, 3.5, 400]), axis=0) < [8, 0.4, 15]).all()
    assert 1e-3 * points[1, -1] == seeder.q_shift_scan.shifts[seeder.q_shift_scan.costs.argmin()]
    assert 1e-3 * points[1, -1] == pytest.approx(changes.get("shift", 0), abs=5e-4)


@pytest.mark.slow
def test_fit_skips_incompatible_network(trained_entry):
    assert refl1d_ml.fit(build_bilayer(upper_range=(100, 600)), seed=0, train=False).network == "general"


@pytest.mark.parametrize(
    "corruption", [{"details": {}}, {"ranges": {"a": [0]}}, {"ranges": {"a": [0, 9], "b": [0, 9]}}]
)
@pytest.mark.slow
def test_corrupt_card_is_logged_and_skipped(training_run, registry_home, caplog, corruption):
    registry_home.mkdir()
    for path in training_run[1].glob("my-layers*"):
        changed = json.dumps(json.loads(path.read_bytes()) | corruption).encode() if path.suffix == ".json" else None
        (registry_home / path.name).write_bytes(changed or path.read_bytes())
    assert find_seeder(build_serial_evaluator(build_bilayer())) is None
    assert "my-layers-regressor" in caplog.text


@pytest.mark.slow
def test_subprocess_reports_progress_and_needs_no_writable_registry(tmp_path, registry_home, caplog):
    registry_home.write_text("a file, not a directory")
    script = tmp_path / "own_code.py"
    script.write_text(SCRIPT + "problem.note = lambda: 'picklable only by value'\n")
    evaluator = build_serial_evaluator(load_problem(script, ["310"]))
    messages = []
    try:
        with ThreadPoolExecutor(1) as executor:  # as in the web UI
            card = executor.submit(train_network, evaluator, "regressor", 1.0, on_message=messages.append).result()
        assert find_seeder(evaluator).name == card.name
    finally:
        lookup.in_memory_networks.clear()
    assert any(message.startswith("training 100%") for message in messages)
    assert "not stored" in caplog.text


def test_should_stop_kills_subprocess_and_registers_nothing(registry_home):
    deadline = time.monotonic() + 0.2
    with pytest.raises(InputError, match="stopped"):
        train_network(build_serial_evaluator(build_bilayer()), "regressor", 600, lambda: time.monotonic() > deadline)
    assert not registry_home.exists()


def build_coherent_mixture(rho=6):
    """A problem for the reference evaluator."""
    q = np.geomspace(0.01, 0.1, 30)
    bare, covered = SLD("Si", rho=2.07)(0, 3) | air, SLD("Si", rho=2.07)(0, 3) | SLD("film", rho=rho)(100, 3) | air
    covered[1].thickness.range(50, 200)
    probe = QProbe(q, 0.01 * q, R=(0.01 / q) ** 4, dR=0.05 * (0.01 / q) ** 4)
    return FitProblem(MixedExperiment(samples=[bare, covered], ratio=[1, 2], probe=probe, coherent=True))


@pytest.mark.slow
def test_train_supports_reference_evaluator_and_preserves_values():
    problem = build_coherent_mixture()
    card = refl1d_ml.train(problem, minutes=0.005, seed=np.int64(3))
    assert (problem.getp(), card.seed) == ([100], 3)
    seeder = find_seeder(build_serial_evaluator(problem))
    assert (seeder.name, seeder.q_shift_scan) == (card.name, None)
    assert seeder.generate_starts(3, np.random.default_rng(0)).shape == (3, 2)
    assert find_seeder(build_serial_evaluator(build_coherent_mixture(rho=4))) is None


def test_non_reflectometry_problem_raises():
    line = Curve(lambda x, slope: slope * x, np.arange(5.0), np.arange(5.0), np.ones(5), slope=1)
    line.slope.range(0, 2)
    with pytest.raises(InputError, match="Training needs refl1d experiments"):
        refl1d_ml.train(FitProblem(line))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "exactly one of a model script"),
        ("absent.py", "absent.py does not exist"),
        ("model.py", "IndexError"),
        ("model.py --minutes 0 --args 310", "--minutes must be a number above 0"),
        ("model.py --minutes nan --args 310", "above 0"),
        ("model.py --minutes 1 --steps 5", "either --minutes or --steps"),
        ("model.py --seed -1", "--seed must be an integer of at least 0; got -1"),
        ("empty.py", "FitProblem"),
        ("--film paper --minutes 1", "give --steps"),
        ("--general --minutes 1", "give --steps"),
        ("--general model.py", "exactly one of a model script"),
        ("--film paper --members 3", "--members 3 needs --net vae"),
        ("model.py --net vae --members 33", "--members must be an integer from 1 to 32"),
    ],
)
def test_invalid_command_line_exits_with_message(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(SCRIPT)
    Path("empty.py").touch()
    assert main(["train", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_unwritable_registry_raises_before_training(registry_home):
    registry_home.write_text("a file, not a directory")
    with pytest.raises(InputError, match="REFL1D_ML_HOME"):
        refl1d_ml.train(build_bilayer(), minutes=600)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": -1}, "^seed must be an integer of at least 0; got -1"),
        ({"seed": 1.5}, "^seed must be an integer"),
        ({"seed": None}, "^seed must be an integer"),
        ({"minutes": "3"}, "^minutes must be a number"),
        ({"members": 2}, "members=2 needs net='vae'"),
        ({"net": "auto"}, "^net must be one of regressor, vae"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        refl1d_ml.train(build_bilayer(), **arguments)


@pytest.mark.parametrize("module", TRAINING_MODULES)
def test_missing_extra_is_named_by_python_calls(module, monkeypatch, registry_home):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"{module}.*refl1d-ml\[train\]"):
        refl1d_ml.train(build_bilayer(), minutes=600)
    with pytest.raises(InputError, match=r"refl1d-ml\[train\]"):
        train_network(build_serial_evaluator(build_bilayer()), "vae", 36_000)
    assert not registry_home.exists()


@pytest.mark.slow
def test_commands_without_extra_name_it_or_do_not_need_it(tmp_path, registry_home):
    script, archive = tmp_path / "model.py", tmp_path / "general.zip"
    script.write_text(SCRIPT)
    code = f"""
import sys
sys.modules.update(dict.fromkeys({TRAINING_MODULES}))
from refl1d_ml.cli.main import main
for command in (["train", "--general"], ["train", "--film", "paper"], ["xrd", "train"]):
    assert main(command) == 1
assert main(["train", {str(script)!r}, "--args", "310"]) == 1
assert main(["models", "export", "general", {str(archive)!r}]) == 0
assert main(["models", "import", {str(archive)!r}, "--name", "copy"]) == 0
import refl1d_ml, seeding_models
assert refl1d_ml.fit(seeding_models.build_bilayer(), seed=0).network == "copy"
"""
    assert run_command(registry_home, sys.executable, "-c", code).stderr.count("refl1d-ml[train]") == 4
