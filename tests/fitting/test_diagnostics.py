"""Each diagnostic appears for its fault, its remedy works, and a good fit has none."""

import re

import numpy as np
import pytest
from bumps.fitproblem import load_problem
from refl1d.names import SLD, FitProblem, air
from simulated_data import Q, make_film, make_film_problem, make_problem, simulate_probe

import refl1d_ml


def get_messages(result):
    return {str(diagnostic.code): diagnostic.message for diagnostic in result.diagnostics}


def read_q_interval(message):
    return tuple(map(float, re.search(r"Q = ([\d.]+) to ([\d.]+)", message).groups()))


def test_good_fits_have_no_diagnostics():
    results = [refl1d_ml.fit(make_film_problem(seed=seed), seed=seed) for seed in range(30)]
    assert sum(bool(result.diagnostics) for result in results) <= 1  # a 3σ shift occurs by chance
    assert results[0].message == "The search settled."


@pytest.mark.parametrize("thickness", [500, 2000])
def test_undersampled_resolution_comes_first_with_corrected_values(thickness):
    problem = make_film_problem(thickness, relative_dq=0.021)
    probe = problem.active_model.probe
    result = refl1d_ml.fit(problem, seed=0)
    assert [diagnostic.code for diagnostic in result.diagnostics] == ["undersampled"]
    assert str(result).startswith("undersampled")
    assert "refl1d_ml.oversample_probe(probe)" in result.message
    assert result.chisq == pytest.approx(problem.chisq())
    assert result.chisq > 2
    np.testing.assert_array_equal(probe.calc_Q, Q)

    refl1d_ml.oversample_probe(probe)
    corrected = refl1d_ml.fit(problem, seed=0)
    assert not corrected.diagnostics
    assert abs(corrected.x[2] - thickness) < 3 * corrected.stderr[2]
    assert float(re.search(r"chisq is ([\d.]+)", result.message)[1]) == pytest.approx(corrected.chisq, rel=0.02)
    if thickness == 2000:
        reported = float(re.search(r"film thickness = ([\d.]+)", result.message)[1])
        assert reported == pytest.approx(corrected.x[2], abs=corrected.stderr[2])


def test_three_contrasts_is_undersampled(shared):
    result = refl1d_ml.fit(load_problem(shared / "problems" / "three_contrasts.py"), seed=0)
    assert result.diagnostics[0].code == "undersampled"
    assert "chisq is 3.5" in result.diagnostics[0].message


def test_local_misfit_is_located():
    problem = make_film_problem()
    problem.active_model.probe.R[(Q > 0.06) & (Q < 0.075)] *= 1.25
    low, high = read_q_interval(get_messages(refl1d_ml.fit(problem, seed=0))["misfit"])
    assert (low, high) == pytest.approx((0.06, 0.075), rel=0.05)


def test_single_outlier_is_located():
    problem = make_film_problem()
    problem.active_model.probe.R[50] *= 1.15
    message = get_messages(refl1d_ml.fit(problem, seed=0))["misfit"]
    assert "outlier" in message
    assert read_q_interval(message) == pytest.approx((Q[50], Q[50]), rel=0.03)


def test_underestimated_error_bars_are_distinguished_from_a_wrong_model():
    assert "look like noise" in get_messages(refl1d_ml.fit(make_film_problem(noise=2.5), seed=0))["misfit"]
    two_layers = SLD("Si", rho=2.07)(0, 3) | SLD("oxide", rho=3.4)(40, 3) | SLD("film", rho=5)(150, 5) | air
    result = refl1d_ml.fit(make_problem(make_film(), simulate_probe(two_layers)), seed=0)
    assert "does not describe" in get_messages(result)["misfit"]


def test_small_q_shift_is_reported_if_it_moves_a_parameter():
    problem = make_film_problem(q=np.linspace(0.03, 0.2, 1000))
    probe = problem.active_model.probe
    probe.Q = probe.Q - 9e-5
    probe._apply_oversamplings()
    result = refl1d_ml.fit(problem, seed=0)
    shifts, chisqs = result.q_scan
    assert chisqs.min() > 0.85 * result.chisq
    assert "film thickness" in get_messages(result)["q_shift"]
    assert shifts[np.argmin(chisqs)] == pytest.approx(result.q_shift)
    assert result.q_shift == pytest.approx(9e-5, rel=0.4)
    problem.active_model.probe = refl1d_ml.with_q_offset(probe)
    assert not refl1d_ml.fit(FitProblem(problem.active_model), seed=0).diagnostics


def read_quoted_value(message, name):
    return tuple(map(float, re.search(rf"{name} (\S+) \+/- (\S+)", message).groups()))


@pytest.mark.parametrize("shift", [3e-4, -1.5e-3])
def test_quoted_shift_and_values_are_those_of_the_refit(shift):
    problem = make_film_problem()
    probe = problem.active_model.probe
    probe.Q = probe.Q - shift
    probe._apply_oversamplings()
    message = get_messages(refl1d_ml.fit(problem, seed=0))["q_shift"]
    problem.active_model.probe = refl1d_ml.with_q_offset(probe, limit=3e-3)
    refit = refl1d_ml.fit(FitProblem(problem.active_model), seed=0)
    for name, label in ("A shift of", "q_offset"), ("film thickness =", "film thickness"):
        (value, stderr), index = read_quoted_value(message, name), refit.labels.index(label)
        assert value == pytest.approx(refit.x[index], abs=0.3 * stderr)
        assert stderr == pytest.approx(refit.stderr[index], rel=0.1)


def test_quoted_shift_of_real_film_does_not_depend_on_the_seed(shared):
    for seed in range(6):
        result = refl1d_ml.fit(load_problem(shared / "problems" / "polymer_film.py"), seed=seed)
        assert result.q_shift == pytest.approx(-7.99e-4, abs=1e-5)  # from a fit with `with_q_offset`
        assert read_quoted_value(result.message, "D2O rho =") == pytest.approx((5.888, 0.14), abs=0.01)


@pytest.mark.parametrize("seed", range(8))  # some end with the inert roughness on a bound
def test_unconstrained_parameter_and_combination_are_named(seed):
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("twin", rho=5)(50, 4) | SLD("film", rho=5)(100, 5) | air
    problem = make_problem(sample, simulate_probe(sample))
    sample["twin"].material.rho = sample["film"].material.rho
    sample["twin"].thickness.range(20, 80)
    sample["twin"].interface.range(1, 9)
    problem.model_reset()
    single, combined = (
        item.message for item in refl1d_ml.fit(problem, seed=seed).diagnostics if item.code == "unconstrained"
    )
    assert "do not determine twin interface within" in single
    assert "combinations of twin thickness, film thickness." in combined


@pytest.mark.parametrize(("background", "expected"), [(0, None), (-5e-8, "negative range")])
def test_physical_limit_is_reported_only_if_the_data_exceed_it(background, expected):
    for seed in range(4):
        problem = make_film_problem(seed=seed)
        probe = problem.active_model.probe
        probe.R += background
        probe.background.range(0, 1e-5)
        problem.model_reset()
        message = get_messages(refl1d_ml.fit(problem, seed=0)).get("at_bound")
        assert expected in message and "Widen" not in message if expected else message is None


@pytest.mark.parametrize("is_fwhm", [True, False])
def test_unlabelled_resolution_is_tested_both_ways(tmp_path, is_fwhm):
    sample = make_film(400)
    probe = simulate_probe(sample, relative_dq=0.02)
    np.savetxt(tmp_path / "curve.dat", np.c_[Q, probe.R, probe.dR, probe.dQ * (2.3548 if is_fwhm else 1)])
    problem = make_problem(sample, refl1d_ml.load(tmp_path / "curve.dat"))
    dq = problem.active_model.probe.dQ.copy()
    messages = get_messages(refl1d_ml.fit(problem, seed=0))
    assert "assumed_input" in messages
    assert ("FWHM=True" in messages.get("resolution_width", "")) == is_fwhm
    np.testing.assert_array_equal(problem.active_model.probe.dQ, dq)
