import csv
import json
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
from bumps.parameter import FreeVariables, Parameter
from magnetic_films import build_stack, get_probes
from proximity_imperfections import MODELED, simulate_problem
from proximity_samples import simulate_problem as simulate_clean_problem
from refl1d.names import (
    SLD,
    Experiment,
    FitProblem,
    Magnetism,
    Material,
    PolarizedQProbe,
    QProbe,
    air,
)
from refl1d.sample.reflectivity import B2SLD
from scipy.special import logsumexp

import refl1d_ml
from refl1d_ml import InputError, add_proximity_layer, magnetize
from refl1d_ml.cli.main import main
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.inference.instrument_model import GrossError
from refl1d_ml.proximity import units
from refl1d_ml.proximity.hypotheses import find_separate_models
from refl1d_ml.proximity.imperfections import Imperfection, augment_problem
from refl1d_ml.proximity.odds import Odds, combine_odds
from refl1d_ml.proximity.simulation import measure, polarized_probe
from refl1d_ml.proximity.temperatures import find_temperature, parse_temperature

EXAMPLES = Path(__file__).parents[2] / "examples"
IDEAL = {"polarizer_efficiency": 1, "flipper_efficiency": 1}


def simulate_film(magnetization, *, is_magnet_on_top=True, perturb=nullcontext, background=1e-7, seed=0, **noise):
    """`perturb(sample)` is a context manager that changes the sample during the measurement."""
    sample = build_stack(is_magnet_on_top)
    layer = add_proximity_layer(sample, "host", "magnet", name="interface")
    layer.thickness.value, layer.strength.value = 18, magnetization
    problem = FitProblem(Experiment(sample=sample, probe=polarized_probe(background)))
    with perturb(sample):
        measure(problem, seed, **noise)
    problem.model_update()
    return problem


def override(layer_name, **values):
    """A perturbation that replaces parameters of a layer or of its magnetism."""

    @contextmanager
    def perturb(sample):
        layer = sample[layer_name]
        with pytest.MonkeyPatch.context() as patch:
            for name, value in values.items():
                patch.setattr(layer if hasattr(layer, name) else layer.magnetism, name, Parameter(value))
            yield

    return perturb


def mix_spins(problem, polarizer, flipper):
    """Propagate spin populations through the polarizer and, for R−−, the flipper."""
    down, up = get_probes(problem)
    up_fraction = (1 + polarizer) / 2
    flipped_up_fraction = up_fraction * (1 - flipper) + (1 - up_fraction) * flipper
    down.R, up.R = (fraction * up.R + (1 - fraction) * down.R for fraction in (flipped_up_fraction, up_fraction))
    problem.model_update()


def run_command(capsys, *arguments):
    exit_status = main(["proximity", *map(str, arguments)])
    return exit_status, *capsys.readouterr()


def test_units_match_refl1d_and_magnetic_scattering_length():
    assert units.sld_of_magnetization(1000) == pytest.approx(B2SLD * 4e-7 * np.pi * 1e6, rel=1e-5)
    number_density = 5.75 / 184.02 * 0.602214  # 1/Å³
    sld = units.sld_of_magnetization(units.magnetization_of_moment(7, "EuS", 5.75))
    assert sld == pytest.approx(7 * 2.695e-5 * number_density * 1e6, rel=3e-3)
    assert units.moment_of_magnetization(units.magnetization_of_sld(sld), "EuS", 5.75) == pytest.approx(7)


@pytest.mark.parametrize("is_magnet_on_top", [True, False])
def test_layer_without_moment_preserves_curve_and_shares_host_material(is_magnet_on_top):
    plain, extended = build_stack(is_magnet_on_top), build_stack(is_magnet_on_top)
    layer = add_proximity_layer(extended, "host", "magnet", magnetization=(0, 50), keep_total=True)
    layer.strength.value = 0
    plain["host"].material.rho.value = extended["host"].material.rho.value = 3.3
    actual, expected = (Experiment(sample=s, probe=polarized_probe(0)).reflectivity() for s in (extended, plain))
    np.testing.assert_allclose(actual[3][1], expected[3][1], rtol=1e-8)
    assert abs(extended.layers.index(layer) - [str(x) for x in extended.layers].index("magnet")) == 1


def test_moment_scales_with_density():
    layer = Material("EuS", density=5.75)(50, 3)
    magnetize(layer, moment=7)
    original, layer.material.density.value = layer.magnetism.rhoM.value, 11.5
    assert layer.magnetism.rhoM.value == pytest.approx(2 * original)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "unknown"}, "substrate, host, magnet, cap"),
        ({"next_to": "cap"}, "touches 'substrate' and 'magnet'"),
        ({"name": "cap"}, "already has"),
        ({"moment": (0, 2)}, "formula"),
        ({"rhoM": 1, "magnetization": 3}, "exactly one"),
        ({"thickness": (30, 0)}, "range"),
        ({"thickness": -1}, "at least 0"),
    ],
)
def test_invalid_insertion_raises_and_leaves_sample_unchanged(options, message):
    sample = build_stack()
    with pytest.raises(InputError, match=message):
        add_proximity_layer(sample, **{"host": "host", "next_to": "magnet", **options})
    assert (len(sample), sample["host"].interface.value) == (5, 4)


@pytest.mark.parametrize("is_magnet_on_top", [True, False])
def test_augmented_problem_contains_original_and_matches_refl1d(is_magnet_on_top):
    problem = simulate_film(60, is_magnet_on_top=is_magnet_on_top)
    augmented = augment_problem(problem, "interface", [0])
    assert augmented.problem.nllf() == pytest.approx(problem.nllf(), rel=1e-3)
    evaluator = build_evaluator(augmented.problem)
    assert evaluator.fallback_reason is None
    for point in evaluator.space.sample_uniform(4, np.random.default_rng(1)):
        assert evaluator.compute_cost(point[None])[0] == pytest.approx(
            evaluator.compute_reference_nllf(point), rel=1e-3
        )


def test_absorption_error_scales_absorption_of_material_at_any_density():
    magnet = Material("EuS", density=5.75)
    magnet.density.pmp(20)
    sample = SLD("Si", rho=2)(0, 3) | SLD("host", rho=3)(50, 3) | magnet(60, 3, Magnetism(rhoM=3)) | air
    add_proximity_layer(sample, "host", "EuS")
    problem = FitProblem(Experiment(sample=sample, probe=polarized_probe(1e-7)))
    measure(problem, seed=0)
    augmented = augment_problem(problem, "proximity", [0])
    augmented.amplitudes[Imperfection.ABSORPTION][0].value = 0.2
    slds = []
    for variant in problem, augmented.problem:
        variant.parameters[variant.labels().index("EuS density")].value = 5.0
        variant.model_update()
        _, _, rho, irho = variant.active_model.slabs()
        slds.append(np.array([rho[irho.argmax()], irho.max()]))
    np.testing.assert_allclose(slds[1], slds[0] * [1, 1.2])


@pytest.mark.parametrize("is_magnet_on_top", [True, False])
def test_host_density_is_graded_away_from_the_layer(is_magnet_on_top):
    middle = [SLD("host", rho=3)(100, 1), SLD("magnet", rho=2)(60, 1, Magnetism(rhoM=3))]
    sample = SLD("Si", rho=2)(0, 1) | middle[not is_magnet_on_top] | middle[is_magnet_on_top] | air
    layer = add_proximity_layer(sample, "host", "magnet")
    problem = FitProblem(Experiment(sample=sample, probe=polarized_probe(1e-7)))
    measure(problem, seed=0)
    augmented = augment_problem(problem, "proximity", [0])
    assert augmented.problem.nllf() == pytest.approx(problem.nllf(), rel=1e-3)
    augmented.amplitudes[Imperfection.GRADED][-1].value = 0.1
    augmented.problem.model_update()
    z, rho, *_ = augmented.problem.active_model.magnetic_smooth_profile(1)
    distances = np.array([25, 50, 75])
    heights = 100 - distances if is_magnet_on_top else 60 + layer.thickness.value + distances
    np.testing.assert_allclose(np.interp(heights, z, rho), 3 * (1 + 0.001 * distances), atol=0.01)


def test_magnet_behind_spacer_and_across_two_layers_is_graded():
    magnetism = Magnetism(rhoM=3, extent=2, dead_above=2)
    sample = SLD("Si", rho=2)(0, 3) | SLD("layer", rho=3)(20, 3, Magnetism(rhoM=0.1)) | SLD("spacer", rho=4)(5, 3)
    sample = sample | SLD("A", rho=5)(40, 3, magnetism) | SLD("B", rho=6)(40, 3) | air
    sample["layer"].thickness.pm(5)
    problem = FitProblem(Experiment(sample=sample, probe=polarized_probe(1e-7)))
    measure(problem, seed=0)
    augmented = augment_problem(problem, "layer", [0])
    assert augmented.problem.nllf() == pytest.approx(problem.nllf(), rel=1e-3)
    assert Imperfection.INTERLAYER not in augmented.amplitudes
    augmented.amplitudes[Imperfection.GRADED][0].value = 0.1
    augmented.problem.model_update()
    z, _, _, rho_m, _ = augmented.problem.active_model.magnetic_smooth_profile(1)
    np.testing.assert_allclose(np.interp([45, 65, 85], z, rho_m), [2.85, 3, 3.15], atol=0.02)


@pytest.mark.parametrize("magnetization", [0, 12])
def test_odds_match_quadrature_of_refl1d_likelihood(magnetization):
    sample = SLD("substrate", rho=5.7)(0, 3) | SLD("host", rho=2.6)(100, 4) | SLD("cap", rho=4)(90, 8) | air
    layer = add_proximity_layer(sample, "host", "cap", thickness=(0, 20), magnetization=(0, 40), keep_total=True)
    layer.thickness.value, layer.strength.value = 10, magnetization
    problem = FitProblem(Experiment(sample=sample, probe=polarized_probe(2e-5)))
    measure(problem, seed=3)
    result = refl1d_ml.proximity(problem, "proximity", effort=4, **IDEAL)

    def compute_cost(thickness, strength):
        """With each cross-section's scale, background and Q offset as further terms of the covariance."""
        layer.thickness.value, layer.strength.value = thickness, strength
        problem.model_update()
        cost = 0.0
        for probe, (_, theory) in zip(get_probes(problem), problem.active_model.reflectivity()[::3], strict=True):
            errors = result.error_scale * np.hypot(probe.dR, 1e-3 * probe.R)
            background = np.quantile(np.hypot(probe.R, probe.dR), 0.05)
            factors, residuals = (
                np.array([0.05 * theory, 0 * theory + background, 1e-4 * np.gradient(theory, probe.Q)]) / errors,
                (probe.R - theory) / errors,
            )
            projection = factors @ residuals
            cost += residuals @ residuals - projection @ np.linalg.solve(np.eye(3) + factors @ factors.T, projection)
        return cost / 2

    nodes = (np.arange(20) + 0.5) / 20
    costs = np.array([[compute_cost(2 + 18 * t, 40 * m) for m in nodes] for t in nodes])
    assert result.log_odds == pytest.approx(logsumexp(-costs) - np.log(costs.size) + compute_cost(10, 0), abs=0.2)
    weights = np.exp(costs.min() - costs)
    assert result.samples[:, 1].mean() == pytest.approx(np.average(40 * nodes, weights=weights.sum(axis=0)), rel=0.1)


@pytest.mark.parametrize("is_magnet_on_top", [True, False])
def test_strong_layer_is_present_with_true_size_and_problem_is_unchanged(is_magnet_on_top):
    problem = simulate_film(70, is_magnet_on_top=is_magnet_on_top)
    original = problem.getp().tolist(), problem.nllf()
    result = refl1d_ml.proximity(problem, layer="interface")
    assert (result.verdict, result.probability > 0.999) == ("present", True)
    magnet = result.magnet_magnetization, units.magnetization_of_sld(3)
    for interval, expected in (result.thickness, 18), (result.magnetization, 70), (result.product, 1260), magnet:
        assert abs(interval.value - expected) < interval.high - interval.low < 0.5 * expected
    assert result.magnetic_sld.value == pytest.approx(2.91e-3 * result.magnetization.value, rel=1e-3)
    assert (result.magnet, result.moment) == ("magnet", None)
    assert 0 < result.detection_limit < result.product.low
    assert (problem.getp().tolist(), problem.nllf()) == original


def test_no_layer_is_absent_in_precise_data_and_undecided_in_noisy_data():
    precise, noisy = (refl1d_ml.proximity(simulate_film(0, background=b), "interface") for b in (1e-9, 1e-3))
    assert (precise.verdict, noisy.verdict) == ("absent", "undecided")
    assert 0.3 < noisy.probability < 0.7
    assert noisy.detection_limit > 20 * precise.detection_limit


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ({"interface_below": 13.0, "dead_below": 1e-3}, Imperfection.SMEARED),
        ({"dead_below": 6.0}, Imperfection.DEAD),
        ({"dead_above": 6.0}, Imperfection.DEAD),
    ],
)
def test_imperfect_magnet_is_identified_and_not_reported_as_layer(values, kind):
    result = refl1d_ml.proximity(simulate_film(0, perturb=override("magnet", **values)), "interface")
    assert result.probability < 0.7
    assert kind in result.message


@pytest.mark.parametrize(("imperfection", "seed"), [("gradient", 1), ("interlayer", 0)])
def test_mimic_that_favors_layer_in_plain_fit_is_not_present(imperfection, seed):
    problem, _, _ = simulate_problem(seed, False, [imperfection])
    result = refl1d_ml.proximity(problem, "proximity")
    problem.active_model.sample["proximity"].strength.range(0, 1e-9).value = 0
    problem.model_reset()
    assert refl1d_ml.fit(problem, seed=0).nllf > result.fit.nllf + 6
    assert (result.verdict, result.thickness is not None) == ("undecided", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imperfection", "seed", "finding"),
    [
        ("resolution", 102, GrossError.RESOLUTION),
        ("resolution", 103, ""),
        ("misalignment", 100, "the true Q is the measured Q"),
        ("spin offset", 100, ""),
        ("footprint", 101, GrossError.FOOTPRINT),
    ],
)
def test_instrument_error_is_fitted_and_not_reported_as_layer(imperfection, seed, finding):
    result = refl1d_ml.proximity(simulate_problem(seed, False, [imperfection])[0], "proximity")
    assert result.probability < 0.75  # Data that allow a weak layer leave it near its prior of 0.5.
    assert result.error_scale < 1.1
    assert finding in result.message


@pytest.mark.slow
def test_prior_alone_does_not_give_present_beside_gross_instrument_error():
    result = refl1d_ml.proximity(simulate_problem(202, False, MODELED)[0], "proximity")
    assert (result.verdict, GrossError.FOOTPRINT in result.message) == ("undecided", True)


def test_replicates_that_disagree_have_large_error_and_marginal_verdict():
    agreeing, disagreeing = (combine_odds([Odds(4.5, 0.2, True), Odds(other, 0.2, True)]) for other in (4.5, 2.5))
    assert (agreeing.error, agreeing.is_marginal) == (pytest.approx(0.2 / np.sqrt(2)), False)
    assert (disagreeing.log_odds, disagreeing.error, disagreeing.is_marginal) == (3.5, pytest.approx(1), True)


@pytest.mark.slow
def test_verdict_near_threshold_is_replicated_and_reported_as_marginal(monkeypatch):
    problem = simulate_film(0, background=1e-5)
    first = refl1d_ml.proximity(problem, "interface", seed=0)
    assert "marginal" not in first.message
    monkeypatch.setattr("refl1d_ml.proximity.odds.ABSENT_THRESHOLD", first.probability)
    second = refl1d_ml.proximity(problem, "interface", seed=1)
    assert abs(first.log_odds - second.log_odds) < 3 * second.log_odds_error < 3 * first.log_odds_error
    assert "another seed may change it" in second.message


@pytest.mark.slow
def test_scale_and_background_of_one_cross_section_do_not_change_odds():
    log_odds = []
    for scale, background in (0.99, 0), (1, 0), (1.01, 0), (1, 3e-7):
        problem = simulate_film(25, background=1e-6)
        probe = get_probes(problem)[1]
        probe.R, probe.dR = scale * probe.R + background, scale * probe.dR
        problem.model_update()
        log_odds.append(refl1d_ml.proximity(problem, "interface").log_odds)
    assert np.ptp(log_odds) < 0.7


@pytest.mark.slow
def test_imperfect_polarization_is_identified_and_stated_efficiencies_restore_ideal_result():
    problem = simulate_film(70)
    ideal = refl1d_ml.proximity(problem, "interface", **IDEAL)
    mix_spins(problem, 0.96, 0.95)
    unknown = refl1d_ml.proximity(problem, "interface")
    stated = refl1d_ml.proximity(problem, "interface", polarizer_efficiency=0.96, flipper_efficiency=0.95)
    assert Imperfection.LEAKAGE in unknown.message
    for result in unknown, stated:
        assert result.verdict == "present"
        assert result.product.low < ideal.product.value < result.product.high
        assert result.magnet_magnetization.value == pytest.approx(ideal.magnet_magnetization.value, rel=0.005)
    assert refl1d_ml.proximity(problem, "interface", **IDEAL).verdict == "undecided"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1002967, 1002972, 1002983])
def test_null_hypothesis_escapes_local_minimum(seed):
    problem, _, _ = simulate_clean_problem(seed, is_present=False, has_dead_layer=True)
    assert refl1d_ml.proximity(problem, "proximity").probability < 0.9


def test_interface_rougher_than_fixed_value_is_not_reported_as_layer():
    problem = simulate_film(0, perturb=override("interface", interface=11.0))
    roughness = problem.active_model.sample["interface"].interface
    roughness.value, roughness.fixed = 3, True
    problem.model_reset()
    result = refl1d_ml.proximity(problem, "interface")
    assert (result.probability < 0.7, result.thickness is not None) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("magnetization", [0, 70])
def test_underestimated_error_bars_do_not_change_result(magnetization):
    expected, actual = (
        refl1d_ml.proximity(simulate_film(magnetization, error_factor=f), "interface") for f in (1, 0.4)
    )
    assert actual.fit.chisq > 5
    # The two differ by 0.05 on average, and by 0.015 more or less with the seed.
    assert actual.probability == pytest.approx(expected.probability, abs=0.1)
    assert actual.product.high == pytest.approx(expected.product.high, rel=0.4)


@pytest.mark.slow
def test_wrong_model_is_undecided_without_estimates():
    result = refl1d_ml.proximity(simulate_film(70, perturb=override("cap", thickness=150.0)), "interface")
    assert (result.verdict, result.probability, result.thickness) == ("undecided", 0.5, None)
    assert "does not describe the data" in str(result)


@pytest.mark.slow
def test_misfit_at_critical_edge_is_located():
    problem = simulate_film(70, background=1e-6)
    for sign, probe in zip((-1, 1), get_probes(problem), strict=True):
        probe.R = probe.R * np.where(probe.Q < 0.02, 1 + sign * 0.3 * np.sin(probe.Q * 900), 1)
    problem.model_update()
    result = refl1d_ml.proximity(problem, "interface")
    assert (result.verdict, result.misfit_q_range) == ("undecided", pytest.approx((0.01, 0.02), abs=3e-3))
    assert float(result.reason.split(" there and ")[1].split()[0]) < 1.5


@pytest.mark.slow
def test_weak_residual_structure_gives_undecided_with_estimates_and_location():
    problem = simulate_film(0, background=1e-9)
    probe = get_probes(problem)[0]
    probe.R = probe.R + 5 * probe.dR * np.sin(probe.Q * 700) * (np.abs(probe.Q - 0.09) < 0.01)
    problem.model_update()
    result = refl1d_ml.proximity(problem, "interface")
    assert (result.verdict, result.probability, result.product is not None) == ("undecided", 0.5, True)
    assert result.misfit_q_range == pytest.approx((0.08, 0.1), abs=0.005)
    assert "mainly in curve 1 --" in result.reason


def test_layer_stronger_than_its_range_is_reported_on_bound():
    problem = simulate_film(70)
    problem.active_model.sample["interface"].strength.range(0, 60).value = 30
    problem.model_reset()
    assert "interface magnetization is on its upper bound, 60" in refl1d_ml.proximity(problem, "interface").message


def test_constraint_below_detection_limit_gives_even_odds():
    problem = simulate_film(0, perturb=override("magnet", rhoM=0.002))
    sample = problem.active_model.sample
    problem.constraints = [sample["interface"].magnetism.rhoM <= sample["magnet"].magnetism.rhoM / 2]
    problem.model_reset()
    assert refl1d_ml.proximity(problem, "interface").probability == pytest.approx(0.5, abs=0.25)


def test_negative_moment_is_found_under_normal_prior():
    problem = simulate_film(0, perturb=override("interface", rhoM=units.sld_of_magnetization(-60)))
    sample = problem.active_model.sample
    sample["interface"].strength.range(-120, 120)
    sample["magnet"].interface.dev(1, mean=6, limits=(0, 20))
    problem.model_reset()
    result = refl1d_ml.proximity(problem, "interface")
    assert (result.verdict, result.magnetization.value) == ("present", pytest.approx(-60, abs=15))


@pytest.mark.parametrize("magnetization", [-15, -60])
def test_layer_of_opposite_sign_is_reported_and_not_absent(magnetization):
    perturb = override("interface", rhoM=units.sld_of_magnetization(magnetization))
    result = refl1d_ml.proximity(simulate_film(0, perturb=perturb, background=1e-9), "interface")
    assert result.verdict == "undecided"
    assert result.reason.startswith("The data prefer a layer of the opposite sign")
    assert float(result.reason.split("product ")[1].split()[0]) == pytest.approx(18 * magnetization, rel=0.4)


def build_two_temperature_problem():
    sample = build_stack()
    layer = add_proximity_layer(sample, "host", "magnet")
    free = FreeVariables(names=["5 K", "50 K"], strength=layer.strength)
    layer.strength.fixed = True
    free.strength.range(0, 120)
    free.strength[0].value, free.strength[1].value = 80, 0
    problem = FitProblem([Experiment(sample=sample, probe=polarized_probe(1e-8)) for _ in range(2)], freevars=free)
    measure(problem, seed=0)
    return problem


@pytest.mark.slow
def test_models_with_separate_magnetizations_get_separate_rows(tmp_path, capsys):
    assert find_separate_models(build_two_temperature_problem(), "proximity") == [0, 1]
    script = tmp_path / "model.py"
    script.write_text(f"import runpy\nproblem = runpy.run_path({__file__!r})['build_two_temperature_problem']()\n")
    rows = json.loads(run_command(capsys, script, "--layer", "proximity", "--json")[1])
    assert [(row["file"], row["temperature_K"], row["verdict"]) for row in rows] == [
        ("model.py: 5 K", 5, "present"),
        ("model.py: 50 K", 50, "absent"),
    ]


def test_unusable_problem_raises_with_choices():
    problem = simulate_film(0)
    for layer in ("unknown", "cap"):
        with pytest.raises(InputError, match="magnetic layers are: interface, magnet"):
            refl1d_ml.proximity(problem, layer)
    problem.active_model.sample["cap"].magnetism = Magnetism(rhoM=0)
    with pytest.raises(InputError, match="not magnetic"):
        refl1d_ml.proximity(problem, "cap")
    problem.active_model.sample["interface"].thickness.range(0, 1).value = 0.5
    problem.model_reset()
    with pytest.raises(InputError, match="under 2"):
        refl1d_ml.proximity(problem, "interface")
    q = np.linspace(0.01, 0.1, 20)
    plain = SLD("Si", rho=2)(0, 3) | SLD("film", rho=4)(50, 3) | air
    plain["film"].thickness.range(10, 90)
    with pytest.raises(InputError, match=r"unpolarized.*Si, film"):
        refl1d_ml.proximity(FitProblem(Experiment(sample=plain, probe=QProbe(q, q / 50, R=q, dR=q))), "film")


@pytest.mark.parametrize(("name", "value"), [("flipper_efficiency", 98), ("polarizer_efficiency", 0), ("effort", 0)])
def test_invalid_setting_is_named_as_argument_or_flag(name, value, capsys):
    with pytest.raises(InputError, match=f"^{name} must .*got {value}"):
        refl1d_ml.proximity(simulate_film(0), "interface", **{name: value})
    flag = f"--{name.replace('_', '-')}"
    exit_status, _, errors = run_command(capsys, EXAMPLES / "bi2se3_eus.py", "--layer", "proximity", flag, value)
    assert (exit_status, f"{flag} must" in errors) == (1, True)


@pytest.mark.parametrize(
    ("name", "kelvins"),
    [("5K", 5), ("a/300K/run_7.5K.dat", 7.5), ("T7p5k_10kOe", 7.5), ("20 mK", 0.02), ("run12", None), ("5K-9K", None)],
)
def test_temperature_is_read_from_name(name, kelvins):
    assert find_temperature(object(), name) == kelvins


def test_stated_temperature_may_have_unit():
    assert [parse_temperature(value) for value in (5, "5", "7.5K", "5 K", "20mK")] == [5, 5, 7.5, 5, 0.02]
    for value in ("-5K", "5C", "5K-9K"):
        with pytest.raises(InputError, match="kelvins"):
            parse_temperature(value)


@pytest.mark.slow
def test_series_writes_outputs_survives_bad_input_and_resumes(tmp_path, capsys):
    arguments = EXAMPLES / "bi2se3_eus.py", "50K", "=bad", "5K", "--layer", "proximity", "--json", "--out", tmp_path
    exit_status, output, _ = run_command(capsys, *arguments)
    warm, _, cold = rows = json.loads(output)
    assert (exit_status, [row["verdict"] for row in rows]) == (1, ["undecided", None, "present"])
    assert warm["probability"] < 0.08
    assert "but not of the opposite one" in warm["message"]
    assert cold["thickness_A_low"] < 16 < cold["thickness_A_high"]
    assert cold["moment_muB_low"] < 1.4 * np.exp(-((5 / 16) ** 2)) < cold["moment_muB_high"]
    for row in warm, cold:
        assert row["magnet_moment_muB"] == pytest.approx(6.8 / (1 + (row["temperature_K"] / 28) ** 2.5), rel=0.03)
    with (tmp_path / "proximity.csv").open(encoding="utf-8") as stream:
        table = list(csv.DictReader(stream))
    assert [row["temperature_K"] for row in table] == ["50.0", "", "5.0"]
    assert not table[1]["file"].startswith("=")
    assert min((tmp_path / name).stat().st_size for name in ("proximity.png", cold["plot"])) > 10_000

    modification_time = (tmp_path / cold["plot"]).stat().st_mtime_ns
    resumed = json.loads(run_command(capsys, *arguments, "--temperatures", 49, 20, 4)[1])
    assert resumed[2] == cold | {"temperature_K": 4}
    assert (tmp_path / cold["plot"]).stat().st_mtime_ns == modification_time


@pytest.mark.slow
def test_json_is_all_of_standard_output_when_script_prints(tmp_path):
    script = tmp_path / "model.py"
    printing_callback = "problem.model_update = lambda update=problem.model_update: (print('update'), update())"
    source = (EXAMPLES / "bst_cr2o3.py").read_text(encoding="utf-8")
    script.write_text(f"{source}\nprint('loaded')\n{printing_callback}\n", encoding="utf-8")
    command = [Path(sys.executable).with_name("refl1d-ml"), "proximity", script, "--layer", "Cr2O3 top", "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ("loaded" in process.stderr, "update" in process.stderr) == (True, True)
    assert json.loads(process.stdout)[0]["layer"] == "Cr2O3 top"


@pytest.mark.slow
def test_script_that_ignores_its_input_fails_in_series(capsys):
    exit_status, _, errors = run_command(capsys, EXAMPLES / "bst_cr2o3.py", "5K", "9K", "--layer", "proximity")
    assert (exit_status, "must load sys.argv[1]" in errors) == (1, True)


@pytest.mark.parametrize(("layer", "product"), [("proximity", 14 * 45), ("Cr2O3 top", 9 * 70)])
@pytest.mark.slow
def test_both_layers_of_second_example_are_present(layer, product, capsys):
    exit_status, output, _ = run_command(capsys, EXAMPLES / "bst_cr2o3.py", "--layer", layer, "--json")
    (row,) = json.loads(output)
    assert (exit_status, row["verdict"]) == (0, "present")
    assert row["product_emu_cm3_A_low"] < product < row["product_emu_cm3_A_high"]


@pytest.mark.slow
def test_free_layer_of_real_spin_valve_is_present(shared, capsys):
    exit_status, output, _ = run_command(
        capsys, shared / "problems" / "spin_valve.py", "--layer", "free CoFe", "--json"
    )
    (row,) = json.loads(output)
    assert (exit_status, row["verdict"]) == (0, "present")
    assert 2 < row["magnetic_sld"] < 4.7  # bulk CoFe has 4.7


def test_plot_shows_measured_spin_asymmetry_and_residuals_of_both_fits():
    from matplotlib import pyplot

    problem = simulate_film(70)
    figure = refl1d_ml.proximity(problem, "interface").plot()
    pyplot.close(figure)
    down, up = get_probes(problem)
    np.testing.assert_allclose(figure.axes[1].lines[0].get_ydata().astype(float), (up.R - down.R) / (up.R + down.R))
    with_layer, without_layer = (np.mean([line.get_ydata() ** 2 for line in axes.lines]) for axes in figure.axes[3:])
    assert 0.8 < with_layer < min(1.2, without_layer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import refl1d_ml.proximity.units",
        "from refl1d_ml import proximity; import refl1d_ml.proximity.units as u; assert callable(proximity)",
        "import refl1d_ml; refl1d_ml.magnetize",
    ],
)
def test_package_is_callable_in_every_import_order(imports):
    check = """
import inspect, refl1d_ml
for _ in range(2):
    assert "layer" in inspect.signature(refl1d_ml.proximity).parameters
    try:
        refl1d_ml.proximity(None, layer="a")
    except refl1d_ml.InputError as error:
        print(error)
"""
    process = subprocess.run([sys.executable, "-c", imports + check], capture_output=True, text=True, check=True)
    assert process.stdout.count("not a refl1d problem") == 2


def test_detection_limit_of_perpendicular_moment_separates_detected_from_undetected():
    def compute_verdict(rho_m):
        magnetism = Magnetism(rhoM=rho_m, thetaM=0)
        magnetism.rhoM.range(0, 2)
        sample = SLD("Si", rho=2.07)(0, 3) | SLD("interface", rho=4)(20, 3, magnetism) | SLD("cap", rho=6)(90, 5) | air
        sample["cap"].thickness.pm(20)
        q = np.geomspace(0.008, 0.15, 100)
        errors = [fraction * (0.015 / np.maximum(q, 0.015)) ** 4 for fraction in (0.05, 1e-3, 1e-3, 0.05)]
        probe = PolarizedQProbe([QProbe(q, 0.01 * q, dR=error) for error in errors])
        problem = FitProblem(Experiment(sample=sample, probe=probe))
        np.random.seed(0)
        problem.simulate_data(None)
        problem.model_update()
        return refl1d_ml.proximity(problem, "interface")

    strong = compute_verdict(0.8)
    assert strong.verdict == "present"
    assert strong.detection_limit < strong.product.low
    limit = units.sld_of_magnetization(strong.detection_limit / 20)
    assert compute_verdict(2 * limit).verdict == "present" != compute_verdict(limit / 3).verdict
