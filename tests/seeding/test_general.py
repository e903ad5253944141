"""The general network, on curves that refl1d simulates and on real ones."""

import numpy as np
import pytest
from bumps.fitproblem import load_problem
from refl1d.names import (
    SLD,
    Experiment,
    FitProblem,
    Magnetism,
    MixedExperiment,
    Parameter,
    PolarizedQProbe,
    PolymerBrush,
    QProbe,
    air,
)
from scipy.stats import kstest
from seeding_models import build_bilayer, build_edited_bilayer, build_serial_evaluator, simulate_experiment

import refl1d_ml
from refl1d_ml.cli.main import main
from refl1d_ml.forward.parameter_solver import ParameterSolver
from refl1d_ml.learning import registry
from refl1d_ml.optimize import continuation
from refl1d_ml.optimize.levenberg_marquardt import minimize_batch
from refl1d_ml.seeding.discovery import find_seeders
from refl1d_ml.seeding.general import correlation_features, geometry
from refl1d_ml.seeding.general.channels import build_channels
from refl1d_ml.seeding.general.decoding import DecodingStep
from refl1d_ml.seeding.general.preprocessing import concatenate_fringes
from refl1d_ml.seeding.general.slab_distribution import (
    DEPTH,
    RHO,
    THICKNESS,
    SlabDistribution,
    apply_kalman_update,
    sample_true_innovations,
)

NEUTRON_Q, XRAY_Q = np.geomspace(0.007, 0.22, 300), np.linspace(0.01, 0.4, 700)


def build_stack(substrate, layers, ambient=0.0, length_scale=1.0, relative_absorption=0.0):
    """Layers are (SLD, thickness), with wide, off-center ranges. `length_scale` multiplies all lengths."""

    def build_material(rho):
        return SLD(f"{rho}", rho=(rho + ambient) / length_scale**2, irho=relative_absorption * rho / length_scale**2)

    sample = build_material(substrate)(0, 4 * length_scale)
    for rho, thickness in layers:
        layer = build_material(rho)(thickness * length_scale, 4 * length_scale)
        layer.thickness.range(0.4 * thickness * length_scale, 2 * thickness * length_scale)
        layer.material.rho.range(*((ambient + rho * factor) / length_scale**2 for factor in (0.85, 1.3)))
        layer.interface.range(2 * length_scale, 9 * length_scale)
        sample = sample | layer
    return sample | build_material(0)


def build_xray_problem():
    layers = [(55, 40), (30, 900), (65, 180), (22, 60)]
    return FitProblem(
        simulate_experiment(build_stack(20.1, layers, relative_absorption=0.03), XRAY_Q, 3e-4 + 0 * XRAY_Q)
    )


def build_neutron_problem(ambient=0.0, length_scale=1.0):
    q = NEUTRON_Q / length_scale
    return FitProblem(
        simulate_experiment(build_stack(2.07, [(6, 70), (1.5, 2100), (4.5, 110)], ambient, length_scale), q, 0.005 * q)
    )


def build_back_reflectivity_problem():
    sample = build_stack(2.07, [(3.47, 40), (5, 1900)])
    sample[-1].material.rho.value = 6.36

    def build_probe(**data):
        return QProbe(NEUTRON_Q, 0.005 * NEUTRON_Q, back_reflectivity=True, **data)

    r = Experiment(sample=sample, probe=build_probe()).reflectivity()[1]
    noisy = np.random.default_rng(0).normal(r, 0.03 * r)
    return FitProblem(Experiment(sample=sample, probe=build_probe(R=noisy, dR=0.03 * r)))


def simulate_polarized_problem(sample, has_spin_flip):
    probes = [QProbe(NEUTRON_Q, 0.005 * NEUTRON_Q) if has_spin_flip or index in (0, 3) else None for index in range(4)]
    experiment = Experiment(sample=sample, probe=PolarizedQProbe(probes))
    for probe, (_, r) in zip(filter(None, probes), filter(None, experiment.reflectivity()), strict=True):
        probe.R, probe.dR = np.random.default_rng(0).normal(r, 0.03 * r), 0.03 * r
    experiment.update()
    return FitProblem(experiment)


def build_magnetic_problem():
    sample = build_stack(2.07, [(4, 2300), (7, 90)])
    sample[1].magnetism = Magnetism(rhoM=1.2)
    sample[1].magnetism.rhoM.range(0, 2)
    return simulate_polarized_problem(sample, has_spin_flip=False)


def build_canted_problem():
    sample = build_stack(2.07, [(4, 1900), (7, 90), (3, 40)])
    sample[2].magnetism = Magnetism(rhoM=2.5, thetaM=130)
    sample[2].magnetism.rhoM.range(0, 3)
    sample[2].magnetism.thetaM.range(0, 360)
    return simulate_polarized_problem(sample, has_spin_flip=True)


def build_graded_problem(thickness=2100):
    sample = build_stack(2.07, [(6, 70), (4, thickness)])
    shape = {"base_vf": 60, "base": 50, "length": 100, "power": 2, "sigma": 10}
    brush = PolymerBrush(polymer=SLD("polymer", rho=1), solvent=air, **shape)(200, 0)
    brush.base_vf.range(20, 90)
    brush.length.range(30, 150)
    sample.insert(3, brush)
    return FitProblem(simulate_experiment(sample, NEUTRON_Q, 0.005 * NEUTRON_Q))


def build_contrast_problem():
    """One swollen film in D2O and H2O, whose thickness and SLDs are expressions."""
    dry, swelling = Parameter(1100, name="dry").range(300, 1500), Parameter(1.6, name="swelling").range(1.1, 2)
    experiments = []
    for water in (6.36, -0.56):
        film = SLD("film")
        film.rho = 1.2 / swelling + water * (1 - 1 / swelling)
        sample = SLD("water", rho=water)(0, 5) | film(0, 3) | SLD("Si", rho=2.07)
        sample[1].thickness = dry * swelling
        experiments.append(simulate_experiment(sample, NEUTRON_Q, 0.005 * NEUTRON_Q))
    return FitProblem(experiments)


def compute_solved_fractions(problem, best_cost):
    """The fractions of 100 random starts and 100 network starts that reach `best_cost` in one local fit."""
    evaluator, rng = build_serial_evaluator(problem), np.random.default_rng(0)
    (seeder,), schedules = find_seeders(evaluator), continuation.ContinuationSchedules(evaluator)
    starts = np.vstack([evaluator.space.sample_uniform(100, rng), seeder.generate_starts(100, rng)])
    stage_mask = np.vstack(
        [
            schedules.get_stage_mask(sequence, 100)
            for sequence in (continuation.RANDOM_START_SCHEDULES, continuation.GENERAL_NETWORK_SCHEDULES)
        ]
    )
    costs = minimize_batch(evaluator, starts, schedules.stages, evaluator.space.get_bounds(), stage_mask=stage_mask)[1]
    return (costs <= 1.01 * best_cost).reshape(2, -1).mean(axis=1)


@pytest.mark.parametrize(
    "build_problem",
    [
        build_xray_problem,
        build_neutron_problem,
        build_back_reflectivity_problem,
        build_magnetic_problem,
        build_canted_problem,
        build_graded_problem,
        build_contrast_problem,
    ],
)
def test_network_starts_solve_far_more_often_than_random_starts(build_problem):
    problem = build_problem()
    true_cost = problem.nllf()
    random_fraction, network_fraction = compute_solved_fractions(problem, true_cost)
    assert network_fraction > max(3 * random_fraction, 0.15)

    problem.setp(problem.bounds()[0])
    result = refl1d_ml.fit(problem, seed=0)
    assert (result.network, result.status) == ("general", "settled")
    assert result.nllf <= true_cost


@pytest.mark.parametrize(("name", "chisq"), [("polymer_film", 2.4275), ("metal_stack", 5.4370)])
def test_network_starts_solve_real_problems(shared, name, chisq):
    problem = load_problem(shared / "problems" / f"{name}.py")
    random_fraction, network_fraction = compute_solved_fractions(problem, chisq * problem.dof / 2)
    assert network_fraction > max(3 * random_fraction, 0.05)


@pytest.mark.parametrize("change", [{"length_scale": 0.1}, {"length_scale": 7.0}, {"ambient": 3.3}], ids=str)
def test_starts_are_invariant_to_length_scale_and_ambient_sld(change):
    expected, actual = (
        find_seeders(build_serial_evaluator(problem))[0].generate_starts(20, np.random.default_rng(0))
        for problem in (build_neutron_problem(), build_neutron_problem(**change))
    )
    assert np.mean(np.abs(expected - actual).max(axis=1) < 1e-3) >= 0.8  # rounding can change a decision


@pytest.mark.parametrize("max_thickness", [2320, 2340, 2360])
def test_thickness_near_its_upper_bound_is_not_aliased(max_thickness):
    q, sample = np.linspace(0.01, 0.4, 1200), build_stack(20.1, [(30, 2310)])
    sample[1].thickness.range(10, max_thickness)
    evaluator = build_serial_evaluator(FitProblem(simulate_experiment(sample, q, 2e-4 + 0 * q)))
    starts = evaluator.space.denormalize(find_seeders(evaluator)[0].generate_starts(30, np.random.default_rng(0)))
    assert np.mean(np.abs(starts[:, evaluator.space.labels.index("30 thickness")] - 2310) < 20) > 0.9


def test_prior_follows_from_expressions():
    d2o_prior, h2o_prior = (
        channel.prior for channel in build_channels(build_serial_evaluator(build_contrast_problem()))
    )
    np.testing.assert_allclose(d2o_prior.thickness_range[0, :, 0], [300 * 1.1, 1500 * 2])
    for prior, water in ((d2o_prior, 6.36), (h2o_prior, -0.56)):
        bounds = np.array([water + (1.2 - water) / swelling - 2.07 for swelling in (1.1, 2)])
        np.testing.assert_allclose(prior.mean[0, RHO], [bounds.mean(), water - 2.07])
        np.testing.assert_allclose(prior.compute_std()[0, RHO], [np.ptp(bounds) / 12**0.5, 0])

    experiment = build_bilayer().active_model
    experiment.sample[1].thickness = 600 - experiment.sample[2].thickness
    (channel,) = build_channels(build_serial_evaluator(FitProblem(experiment)))
    np.testing.assert_allclose(
        channel.prior.covariance[0, THICKNESS, :2, :2], 400**2 / 12 * np.array([[1, -1], [-1, 1]])
    )


def test_canted_prior_has_moment_along_guide_field():
    problem = build_canted_problem()
    evaluator = build_serial_evaluator(problem)
    down, up = build_channels(evaluator)
    slots = np.array([channel.slabs.slots[RHO, 1] for channel in (down, up)])
    (slds,) = evaluator.slab_map.expressions.evaluate(evaluator.space.normalize(problem.getp())[None], slots)
    np.testing.assert_allclose(slds, 7 + np.array([-1, 1]) * 2.5 * np.cos(np.radians(130 - 270)))
    # The moment is uniform from 0 to 3 in any direction, and the nuclear SLD from 5.95 to 9.1.
    assert up.prior.mean[0, RHO, 1] == pytest.approx(7.525, abs=0.5)
    assert up.prior.compute_std()[0, RHO, 1] == pytest.approx(np.sqrt(3 / 2 + 3.15**2 / 12), rel=0.25)


def test_graded_layer_is_two_slabs_with_slds_of_its_ends():
    (channel,) = build_channels(build_serial_evaluator(build_graded_problem()))
    np.testing.assert_allclose(channel.prior.mean[0, THICKNESS], [100, 100, 1.2 * 2100, 1.2 * 70, 0])
    np.testing.assert_allclose(channel.prior.mean[0, RHO, :2], [0, 0.55], atol=0.06)


def test_kalman_update_matches_gaussian_conditioning():
    rng, count = np.random.default_rng(0), 4000
    factors = rng.normal(size=(3, 4, 4))
    prior = SlabDistribution(
        rng.normal(size=(1, 3, 4)), (factors @ factors.transpose(0, 2, 1))[None], *np.zeros((2, 1, 1, 1))
    )
    distribution = prior.copy_stacks(np.zeros(count, int))
    slabs = prior.mean + np.einsum("qij,sqj->sqi", factors, rng.normal(size=(count, 3, 4)))
    weights, variance_reductions = np.tile(rng.normal(size=(4, 4)), (count, 1, 1)), np.tile([0.9, 0, 0, 0], (count, 1))
    innovations = sample_true_innovations(distribution, weights, variance_reductions, slabs, rng)
    assert np.isnan(innovations[:, 1:]).all()
    assert kstest(innovations[:, DEPTH], "norm").pvalue > 0.01

    apply_kalman_update(*distribution[:2], weights, variance_reductions, np.nan_to_num(innovations), np.empty(4))
    before, depth_weights = prior.covariance[0, THICKNESS], weights[0, DEPTH]
    noise = depth_weights @ before @ depth_weights / 9
    after = np.linalg.inv(np.linalg.inv(before) + np.outer(depth_weights, depth_weights) / noise)
    np.testing.assert_allclose(distribution.covariance[0, THICKNESS], after, atol=1e-9)
    np.testing.assert_allclose(np.cov((slabs - distribution.mean)[:, THICKNESS].T), after, atol=0.08 * after.max())


@pytest.mark.parametrize("thickness", [130, 470, 880])
def test_matched_filter_peaks_at_true_depth(thickness):
    sample = SLD("Si", rho=20.1)(0, 3) | SLD("film", rho=45, irho=1)(thickness, 4) | air
    experiment = simulate_experiment(sample, XRAY_Q, 3e-4 + 0 * XRAY_Q)
    sample[1].thickness.range(50, 950)
    (channel,) = build_channels(build_serial_evaluator(FitProblem(experiment)))
    first, distribution = np.zeros(1, int), channel.prior.copy_stacks(np.zeros(1, int))
    fringes = channel.extract_fringes()
    step = DecodingStep(fringes, first[None], distribution, geometry.FIRST_STEP, np.array([[True, False]]), first + 1)
    depths = np.linspace(50, 950, 912)
    candidates = np.array([[(depths - 500) / step.targets["update_std"][0, DEPTH], 0 * depths]])
    in_phase = step.compute_features(candidates)[1][0, correlation_features.CANDIDATE_FEATURE_COUNT - 3]
    assert depths[in_phase.argmax()] == pytest.approx(thickness, abs=1)


def free_only_intensity(experiment):
    for parameter in FitProblem(experiment).parameters:
        parameter.fixed = True
    experiment.probe.intensity.range(0.5, 2)


def build_superlattice_problem():
    """Its layers have one thickness and no roughness, like the slices of a graded layer."""
    cell = SLD("A", rho=6)(40, 0) | SLD("B", rho=1)(40, 0)
    cell[1].thickness = cell[0].thickness.range(20, 60)
    return FitProblem(simulate_experiment(SLD("Si", rho=2.07) | cell * 10 | air, NEUTRON_Q, 0.005 * NEUTRON_Q))


def build_mixed_experiment(experiment):
    return MixedExperiment([experiment.sample, experiment.sample[0] | air], ratio=[9, 1], probe=experiment.probe)


UNSUPPORTED_PROBLEMS = {
    "a graded layer with few fringe orders": lambda: build_graded_problem(thickness=40),
    "a superlattice": build_superlattice_problem,
    "13 layers": lambda: build_edited_bilayer(
        lambda e: [e.sample.insert(1, SLD("Si", rho=2.07)(5, 1)) for _ in range(11)]
    ),
    "a mixed sample": lambda: build_edited_bilayer(build_mixed_experiment),
    "few points": lambda: build_bilayer(q=np.geomspace(0.01, 0.1, 20)),
    "no free slab": lambda: build_edited_bilayer(free_only_intensity),
    "too thick": lambda: build_bilayer(upper_range=(100, 50_000)),
}


@pytest.mark.parametrize("case", UNSUPPORTED_PROBLEMS)
def test_unsupported_problem_is_fitted_without_network(case):
    auto, none = (refl1d_ml.fit(UNSUPPORTED_PROBLEMS[case](), net, seed=0, train=False) for net in ("auto", "none"))
    assert (auto.network, auto.local_fits, auto.x.tolist()) == (None, none.local_fits, none.x.tolist())


def test_only_auto_uses_network_and_result_is_independent_of_thread_count():
    assert refl1d_ml.fit(build_bilayer(), "regressor", seed=0, train=False).network is None
    serial, parallel = (refl1d_ml.fit(build_xray_problem(), seed=3, threads=threads) for threads in (1, 2))
    assert serial.network == "general"
    assert (serial.local_fits, serial.x.tolist()) == (parallel.local_fits, parallel.x.tolist())


@pytest.mark.parametrize("seed", range(12))
def test_extreme_data_and_ranges_give_starts_within_ranges(seed, caplog):
    rng = np.random.default_rng(seed)
    q = np.sort(np.round(rng.uniform(rng.choice([0, 0.05]), rng.choice([0.06, 2]), 200), rng.choice([3, 9])))
    sample = build_stack(
        rng.uniform(-2, 99), [(rng.uniform(1, 99), 10 ** rng.uniform(0, 2.3)) for _ in range(1 + seed % 4)]
    )
    r = np.minimum(1, (0.02 / (q + 1e-9)) ** 4) * rng.normal(rng.choice([-1, 0, 1, 1e6]), rng.choice([0, 3]), len(q))
    probe = QProbe(q, 1e-5 + rng.choice([0, 0.2]) * q, R=r, dR=1e-9 + 0.05 * np.abs(r))
    probe.intensity.range(0, 10 ** rng.uniform(0, 7))
    probe.background.range(0, 10 ** rng.uniform(-9, 0))
    (seeder,) = find_seeders(build_serial_evaluator(FitProblem(Experiment(sample=sample, probe=probe))))
    starts = seeder.generate_starts(25, rng)
    assert len(starts) == 25
    assert ((starts >= 0) & (starts <= 1)).all()
    assert not caplog.text


def test_wide_intensity_and_background_ranges_keep_predictions_accurate():
    experiment = build_neutron_problem().active_model
    probe = experiment.probe
    probe.R, probe.dR = 4e4 * probe.R, 4e4 * probe.dR
    probe.intensity.range(1e3, 1e6).value = 4e4
    probe.background.range(0, 10)
    experiment.update()
    evaluator = build_serial_evaluator(FitProblem(experiment))
    starts = evaluator.space.denormalize(find_seeders(evaluator)[0].generate_starts(50, np.random.default_rng(0)))
    thickness = starts[:, evaluator.space.labels.index("1.5 thickness")]
    assert np.median(np.abs(thickness - 2100)) < 100  # random values have a median error of 800


@pytest.mark.slow
def test_train_command_resumes_from_checkpoint(registry_home, monkeypatch, capsys):
    from refl1d_ml.seeding.general import training, training_data

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(training, "_export_weights", raise_interrupt)
        assert main(["train", "--general", "--steps", "2"]) != 0
    seed_sequences, generate = [], training_data.generate_batch
    monkeypatch.setattr(
        training_data,
        "generate_batch",
        lambda *arguments: seed_sequences.append(arguments[1].bit_generator.seed_seq) or generate(*arguments),
    )
    assert main(["train", "--general", "--steps", "2"]) == 0
    assert (1, 0) not in [seed.spawn_key for seed in seed_sequences]  # the block that the first run trained on
    assert capsys.readouterr().out == "Registered general.\n"
    assert not list(registry_home.glob("checkpoints/*"))
    assert not registry.get_entry("general").is_bundled
    assert refl1d_ml.fit(build_bilayer(), seed=0).x == pytest.approx([60, 3.5, 310], rel=0.02)


def test_bundled_weights_are_small():
    sizes = [path.stat().st_size for path in registry.BUNDLED_DIRECTORY.glob("*.onnx")]
    assert max(sizes) <= 10e6
    assert sum(sizes) <= 30e6


def test_solver_inverts_direct_degenerate_and_nonlinear_expressions():
    sample = build_stack(2.07, [(6, 70), (4, 200)])
    first, second, root = (Parameter(20, name=name).range(1, 100) for name in ("first", "second", "root"))
    sample[1].thickness, sample[2].thickness = first + second, root * root / 10
    problem = FitProblem(simulate_experiment(sample, NEUTRON_Q, 0.005 * NEUTRON_Q))
    evaluator = build_serial_evaluator(problem)
    space, slots = evaluator.space, build_channels(evaluator)[0].slabs.slots
    slots = np.append(slots[THICKNESS, :2], slots[RHO, [0, 0, 1]])
    solver = ParameterSolver(evaluator.slab_map.expressions, space, slots, np.array([1, 1e-6, 1, 2, 0]))
    starts = space.normalize(problem.getp())[None]
    problem.setp(space.denormalize(solver.solve(np.array([[160, 130, 4.5, 5, 7]]), starts)[0]))
    assert (first.value, second.value, root.value) == pytest.approx((65, 65, 40), abs=0.02)
    assert sample[2].material.rho.value == pytest.approx((4.5 + 5 / 4) / (1 + 1 / 4))  # the weighted mean
    assert sample[1].material.rho.value == pytest.approx(6)  # its scale is 0
    np.testing.assert_array_equal(solver.solve(np.full((1, 5), np.nan), starts), starts)


def test_successive_requests_give_distinct_starts():
    (seeder,), rng = find_seeders(build_serial_evaluator(build_xray_problem())), np.random.default_rng(0)
    batches = [seeder.generate_starts(count, rng) for count in (5, 3, 2, 4, 1, 41)]
    assert list(map(len, batches)) == [5, 3, 2, 4, 1, 41]
    assert len(np.unique(np.vstack(batches), axis=0)) == 56


def test_padding_of_fringes_leaves_features_unchanged():
    short, long = (
        build_channels(build_serial_evaluator(FitProblem(simulate_experiment(sample, XRAY_Q, 3e-4 + 0 * XRAY_Q))))[0]
        for sample in (build_stack(20, [(45, thickness)]) for thickness in (100, 900))
    )
    alone, padded = short.extract_fringes(), concatenate_fringes([long.extract_fringes(), short.extract_fringes()])
    assert alone.bins.shape[2] < padded.bins.shape[2]
    candidates, arguments = np.random.default_rng(0).normal(size=(1, 2, 16)), (np.array([[True, False]]), np.ones(1))
    expected, actual = (
        DecodingStep(fringes, np.array([[curve]]), short.prior.copy_stacks([0]), geometry.FIRST_STEP, *arguments)
        for fringes, curve in ((alone, 0), (padded, 1))
    )
    for pair in zip(actual.compute_features(candidates), expected.compute_features(candidates), strict=True):
        np.testing.assert_array_equal(*pair)


def test_misfit_prolongs_search_with_few_parameters():
    problem = build_bilayer()
    problem.active_model.probe.dR /= 3
    problem.model_update()
    result = refl1d_ml.fit(problem, seed=0)
    assert result.network == "general"
    assert result.local_fits >= 48
