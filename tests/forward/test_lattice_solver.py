"""The self-consistent field of EndTetheredPolymer against refl1d's equations and its solver."""

import json
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from layer_models import LAYER_MODELS, simulate_problem
from refl1d.names import FitProblem
from refl1d.sample import polymer

import refl1d_ml
from refl1d_ml.compat import clear_polymer_solutions
from refl1d_ml.forward.profiles import tethered
from refl1d_ml.forward.tape.recorder import Tape


def draw_arguments(rng, has_free_chains):
    """chi, chi_s, pdi, chains per site, phi_b and segments. Free chains would demix in a poor solvent."""
    grafting, length = np.exp(rng.uniform(np.log([0.003, 10]), np.log([0.6, 150])))
    chi, dispersity = rng.uniform(-0.2, 0.5 if has_free_chains else 2), 1 + (length < 50) * rng.uniform(0, 0.6)
    return chi, rng.uniform(-0.5, 1.2), dispersity, grafting, has_free_chains * rng.uniform(0, 0.4), length


@pytest.mark.parametrize("has_free_chains", [False, True])
def test_solutions_satisfy_the_equations_of_refl1d(has_free_chains):
    rng = np.random.default_rng(1)
    for chi, chi_s, pdi, grafting, bulk, length in (draw_arguments(rng, has_free_chains) for _ in range(40)):
        solution = tethered.compute_solutions(np.array([[chi, chi_s, pdi, grafting, bulk, length]]))[0]
        count = round(1 / solution[0])
        fractions = solution[1 : 2 * count + 100]  # far from refl1d's second wall
        residuals = polymer.SCFeqns(fractions, chi, chi_s, grafting, length, polymer.SZdist(pdi, length), bulk)
        assert np.abs(residuals[:count]).max() < 2e-5


@pytest.mark.parametrize(
    "arguments", [(0.2, 0.1, 1, 0.06, 0, 50.3), (0.7, 0, 1.1, 0.1, 0, 30), (0.1, 0.3, 1.1, 0.05, 0.1, 30)]
)
def test_solution_is_the_one_that_refl1d_finds_from_its_own_start(arguments):
    cache = OrderedDict()
    for offset in np.linspace(1e-7, 0, 6):  # refl1d cuts layers out of its solution until the lattice is short enough
        expected = polymer.SCFcache(arguments[0] + offset, *arguments[1:], cache=cache)
    solution = tethered.compute_solutions(np.array([arguments]))[0]
    count = min(round(1 / solution[0]) - 2, len(expected))
    np.testing.assert_allclose(solution[1 : 1 + count], expected[:count], atol=3e-5)


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("point", [(0.3, 0.2, 1.15, 0.08, 0.1, 30.4), (1.1, 0.4, 1, 0.2, 0, 60.4)])
def test_derivatives_match_finite_differences(point, is_rounded):
    tape, is_free = Tape(), (np.array(point) != 0) & (np.array(point) != 1)
    arguments = [tape.record_input(i, 0.0, 1.0) if is_free[i] else float(point[i]) for i in range(6)]
    slots = [node.slot for node in tethered.record_solution(tape, arguments, 40, is_rounded)[1:]]
    program = tape.build_program()
    actual = program.run(np.array([point]), derivatives=True)[1][0][0, program.find_tangents(slots, 6)]
    for index in np.flatnonzero(is_free):
        step = 1e-4 * point[index] * np.eye(6)[index]
        upper, lower = program.run(np.array([point + step, point - step]))[0][:, slots]
        expected = (upper - lower) / (2 * step[index])
        assert np.linalg.norm(actual[:, index] - expected) < 1e-3 * max(np.linalg.norm(expected), 1e-4)


def test_arguments_that_refl1d_rejects_give_nan():
    arguments = np.tile([0.2, 0, 1, 0.1, 0, 50], (5, 1))
    arguments[range(5), [2, 3, 4, 5, 5]] = 0.9, 1.2, 1.0, np.nan, 1e9
    assert np.isnan(tethered.compute_solutions(arguments)).all()


def test_fit_finds_the_true_values_on_the_kernel():
    problem = simulate_problem(LAYER_MODELS["tethered"]())
    true_chisq = problem.chisq()
    problem.setp(problem.bounds()[0])
    result = refl1d_ml.fit(problem, seed=1, threads=2)
    assert result.status == "settled"
    assert result.chisq < 1.02 * true_chisq
    assert "slow_evaluator" not in [item.code for item in result.diagnostics]
    assert problem.chisq() == pytest.approx(result.chisq)


@pytest.mark.slow
def test_fit_in_a_poor_solvent_stays_on_the_kernel_where_refl1d_has_another_lattice():
    problem = FitProblem(LAYER_MODELS["tethered_in_poor_solvent"]())
    np.random.seed(3)
    problem.randomize()
    clear_polymer_solutions()
    problem.simulate_data(3)
    problem.model_update()
    true_chisq = problem.chisq()
    problem.randomize()
    result = refl1d_ml.fit(problem, seed=3, threads=1)
    assert result.on_kernel
    assert result.chisq < true_chisq


MODEL_SCRIPT = f"""
import sys
sys.path.append({str(Path(__file__).parents[1] / "support")!r})
from layer_models import LAYER_MODELS, np, r

experiment = LAYER_MODELS["tethered_with_free_chains"]()
experiment.probe.R, experiment.probe.dR = np.loadtxt("curve.dat")
problem = r.FitProblem(experiment)
"""


@pytest.mark.slow
def test_new_process_computes_the_reported_chisq_from_the_exported_values(tmp_path):
    def run_command(*options):
        command = [sys.executable, "-m", "refl1d", "model.py", "--batch", *options]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    problem = simulate_problem(LAYER_MODELS["tethered_with_free_chains"]())
    probe = problem.active_model.probe
    np.savetxt(tmp_path / "curve.dat", [probe.R, probe.dR])
    (tmp_path / "model.py").write_text(MODEL_SCRIPT)
    run_command("--fit=ml", "--seed=1", "--export=out")
    chisq = json.loads((tmp_path / "out/model-ml.json").read_bytes())["chisq"]
    _, _, data, errors, theory, *_ = np.loadtxt(tmp_path / "out/model-1-refl.dat").T
    assert np.sum(((data - theory) / errors) ** 2) / problem.dof == pytest.approx(chisq, rel=1e-6)
    (line,) = [line for line in run_command("--pars=out/model.par", "--chisq").splitlines() if "chisq" in line]
    assert float(line.split()[1].partition("(")[0]) == pytest.approx(chisq, abs=5e-3)  # it prints two decimals
