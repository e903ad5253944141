"""The VAE through its commands, its range check, and the metrics of its benchmark."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from detection_scores import compute_scores
from refl1d.names import FitProblem
from scipy.optimize import minimize
from seeding_models import build_bilayer, build_serial_evaluator

import refl1d_ml
from refl1d_ml.cli.main import main
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.scripts.loader import Script
from refl1d_ml.seeding.vae.latent_plots import compute_entanglement
from refl1d_ml.seeding.vae.seeder import find_seeder, project_onto_prior

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "bi2se3_eus.py"


@pytest.fixture(scope="module")
def trained_registry(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vae")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFL1D_ML_HOME", str(directory))
        assert main(["train", str(EXAMPLE), "--net", "vae", "--steps", "400", "--members", "2"]) == 0
    return directory


@pytest.fixture
def problem(trained_registry, monkeypatch):
    monkeypatch.setenv("REFL1D_ML_HOME", str(trained_registry))
    return Script.read(EXAMPLE).load_problem()


def simulate_data(problem, values):
    """Replace the data with the reflectivity at `values`, by label, and at the current values of other parameters."""
    start, experiment = problem.getp(), problem.active_model
    problem.setp([values.get(label, value) for label, value in zip(problem.labels(), start, strict=True)])
    for probe, (_, r) in zip(filter(None, experiment.probe.xs), filter(None, experiment.reflectivity()), strict=True):
        probe.dR = 0.5 * np.sqrt(probe.background.value * r)
        probe.R = np.random.default_rng(0).normal(r, probe.dR)
    problem.setp(start)


@pytest.mark.slow
def test_ensemble_predicts_parameters_and_conditions_one_channel_on_each(problem):
    seeder, labels = find_seeder(build_evaluator(problem)), problem.labels()
    assert (seeder.member_values.shape, seeder.latent.shape, seeder.notes) == ((2, 13), (2, 24), ())
    assert not np.allclose(*seeder.member_values, rtol=1e-3)
    for label, expected, (low, high) in (("EuS thickness", 55, (40, 80)), ("EuS moment", 6.7, (0, 8))):
        assert seeder.member_values[:, labels.index(label)] == pytest.approx(expected, abs=0.15 * (high - low))
        standardized = ((expected - low) / (high - low) - 0.5) * 12**0.5
        assert seeder.latent[:, labels.index(label)] == pytest.approx(standardized, abs=1)


@pytest.mark.slow
def test_fit_uses_vae(problem):
    result = refl1d_ml.fit(problem, net="vae", train=False, seed=0)
    assert "-vae-" in result.network
    assert result.chisq < 1.1
    assert "VAE" not in result.summary


@pytest.mark.slow
def test_fit_reports_curve_outside_ranges(problem):
    simulate_data(problem, {"cap thickness": 260})
    assert "outside the script's ranges" in refl1d_ml.fit(problem, net="vae", train=False, seed=0).summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "values", [{"EuS moment": -3, "proximity moment": 0}, {"EuS moment": 14}, {"cap thickness": 260}], ids=str
)
def test_prediction_for_curve_outside_ranges_is_feasible_and_has_note(problem, values):
    simulate_data(problem, values)
    seeder, (low, high) = find_seeder(build_evaluator(problem)), problem.bounds()
    assert "outside the script's ranges" in " ".join(seeder.notes)
    for prediction in (seeder.values, *seeder.member_values):
        assert ((low <= prediction) & (prediction <= high)).all()
        named = dict(zip(problem.labels(), prediction, strict=True))
        assert named["proximity moment"] <= named["EuS moment"] / 2 + 1e-6


@pytest.mark.slow
def test_command_limits_prediction_to_narrowed_range(problem, tmp_path, capsys):
    script = tmp_path / "narrow.py"
    narrowing = "problem.parameters[problem.labels().index('EuS moment')].range(0, 2).value = 2\n"
    script.write_text(EXAMPLE.read_text(encoding="utf-8") + narrowing, encoding="utf-8")
    assert main(["vae", str(script)]) == 0
    output = capsys.readouterr().out
    assert "outside the script's ranges: EuS moment above 2." in output
    (row,) = (line for line in output.splitlines() if line.startswith("EuS moment"))
    assert row.split()[2] == "2"
    assert row.endswith("at a bound of its range")


@pytest.mark.slow
def test_command_writes_all_plots_without_tensorflow(problem, tmp_path):
    arguments = ["vae", str(EXAMPLE), "5K", "300K", "--out", str(tmp_path / "out")]
    code = (
        f"import sys; from refl1d_ml.cli.main import main; sys.exit(main({arguments}) or 'tensorflow' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert process.stdout.count("an ensemble of 2") == 2
    names = {path.stem.removeprefix("vae-") for path in (tmp_path / "out").glob("*.png")}
    assert names == {"reconstruction", "profiles", "latent", "entanglement", "predicted"}


def test_command_without_network_names_train_command(capsys):
    assert main(["vae", str(EXAMPLE)]) == 1
    assert "--net vae" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(5))
def test_projection_matches_weighted_least_squares(seed):
    experiment, rng = build_bilayer().active_model, np.random.default_rng(seed)
    total_thickness = experiment.sample[1].thickness + experiment.sample[2].thickness
    evaluator = build_serial_evaluator(FitProblem(experiment, constraints=[total_thickness <= 250]))
    values, std = rng.uniform([20, 1, 100], [100, 6, 500]), rng.uniform(1, 10, 3)
    expected = minimize(
        lambda x: np.sum(((x - values) / std) ** 2),
        [30, 3, 110],
        method="SLSQP",
        bounds=[(20, 100), (2.5, 5), (100, 500)],
        constraints={"type": "ineq", "fun": lambda x: 250 - x[0] - x[2]},
        tol=1e-10,
    ).x
    np.testing.assert_allclose(project_onto_prior(evaluator, values[None], std)[0], expected, atol=1e-2)


@pytest.mark.slow
def test_loss_is_sum_of_three_terms():
    from refl1d_ml.seeding.vae.network import VaeConfig

    features, parameters = np.array([[1.0, 0.0]], "f4"), np.array([[1.0]], "f4")  # the second bin has no data
    outputs = [np.array([[row]], "f4") for row in ([3.0, 9.0], [0.5], [3**0.5, 2.0], [0.0, 0.0])]
    loss = VaeConfig(free_channels=1, beta=0.1, label_weight=10).compute_loss((features, parameters), outputs)
    assert float(loss) == pytest.approx(4 / 2 + 0.1 * 2 / 2 + 10 * 3)


def test_entanglement_recovers_linear_map():
    latent = np.random.default_rng(0).normal(size=(800, 6))
    matrix = np.array([[1, 0, 0, -0.5, 0, 0], [0, 2, 0, 0, 0, 0]])
    np.testing.assert_allclose(compute_entanglement(latent, latent @ matrix.T), np.abs(matrix), atol=0.1)


def test_detection_scores_match_confusion_matrix():
    # 6 true positives, 1 false negative, 2 false positives and 3 true negatives.
    actual, predicted = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [6, 1, 2, 3], axis=1)
    assert compute_scores((actual, predicted), (0.5, 0.5)) == pytest.approx((6 / 8, 3 / 4, 6 / 7, 3 / 5, 4 / 12))
