"""The code that the networks share. These tests do not import TensorFlow."""

import numpy as np
import pytest
from refl1d.names import NCNR, SLD, Experiment, FitProblem, Magnetism, Parameter, PolymerBrush, air
from scipy.stats import kstest, norm
from seeding_models import build_bilayer, build_edited_bilayer, build_serial_evaluator, simulate_experiment

import refl1d_ml
from refl1d_ml.errors import InputError
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.learning.cards import Card
from refl1d_ml.numerics.rebinning import compute_bin_means
from refl1d_ml.seeding.common.compatibility import build_card_metadata, is_compatible
from refl1d_ml.seeding.common.features import FeatureEncoder, build_fourier_basis
from refl1d_ml.seeding.common.mixture import GaussianMixture
from refl1d_ml.seeding.common.q_shift_scan import INPUT_SHIFTS, scan_q_shifts
from refl1d_ml.seeding.common.simulation import ProblemSimulator
from refl1d_ml.seeding.discovery import find_seeder


@pytest.mark.parametrize("seed", range(5))
def test_bin_means_match_quadrature(seed):
    rng = np.random.default_rng(seed)
    q = np.sort(rng.uniform(0.01, 0.3, rng.integers(2, 200)))
    y = np.exp(-70 * q) * rng.uniform(0.5, 1.5, (2, len(q)))  # nine decades
    edges = np.linspace(0.0, 0.32, rng.integers(2, 60))
    nodes = edges[:-1, None] + np.diff(edges)[:, None] * (np.arange(20_000) + 0.5) / 20_000
    expected = [np.interp(nodes, q, row).mean(axis=1) for row in y]
    np.testing.assert_allclose(compute_bin_means(q, y, edges), expected, rtol=2e-3)


def test_bin_means_accept_repeated_q():
    means = compute_bin_means(np.array([1.0, 2, 2, 3]) / 10, np.array([1.0, 1, 5, 5]), np.array([0.1, 0.2, 0.3]))
    np.testing.assert_allclose(means, [1, 5], rtol=1e-6)


def test_features_are_insensitive_to_q_sampling_and_correct_a_shift():
    encoder = FeatureEncoder.from_json(
        ProblemSimulator(build_serial_evaluator(build_bilayer()), np.random.default_rng(0)).encoder.to_json()
    )

    def encode_bilayer(shift=0.0, **changes):
        return encoder.encode_data(build_serial_evaluator(build_bilayer(**changes)).datasets, np.array([shift]))

    assert np.std(encode_bilayer(q=np.linspace(0.01, 0.15, 333)) - encode_bilayer()) < 0.2 * np.std(
        encode_bilayer(upper_thickness=330) - encode_bilayer()
    )
    shifted = build_serial_evaluator(build_bilayer(shift=1e-3)).datasets
    opposite_error, uncorrected_error, corrected_error = np.std(
        encoder.encode_data(shifted, np.array([-1e-3, 0, 1e-3])) - encode_bilayer(), axis=1
    )
    assert corrected_error < uncorrected_error / 2 < opposite_error / 2


def test_fourier_basis_peaks_at_thickness_and_ignores_trends():
    edges = np.linspace(0.02, 0.2, 201)
    q = (edges[1:] + edges[:-1]) / 2
    basis = build_fourier_basis(edges, [(0, 1)], 1000, 0.0, 200)
    depths = 1000 * (1 + np.arange(basis.shape[1])) / basis.shape[1]
    assert depths[np.abs((np.cos(430 * q + 1) + 500 * q**2) @ basis).argmax()] == pytest.approx(430, abs=15)


def test_mixture_samples_have_component_covariance():
    coupling, scales = np.array([[1, 0], [0.8, 1]]), np.array([0.1, 0.02])
    mixture = GaussianMixture(
        np.log([[0.25, 0.75]]), np.array([[[-9.0, 0], [9, 1]]]), np.log([[scales] * 2]), coupling[None]
    )
    samples = mixture.sample_targets(0, 20_000, np.random.default_rng(0))
    dominant_samples = samples[samples[:, 0] > 0]
    assert len(dominant_samples) / len(samples) == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(np.cov(coupling @ (dominant_samples - [9, 1]).T / scales[:, None]), np.eye(2), atol=0.04)
    np.testing.assert_array_equal(mixture.get_dominant_means(), [[9, 1]])


def build_constrained_evaluator(max_total):
    experiment = build_bilayer().active_model
    lower, upper = experiment.sample[1].thickness, experiment.sample[2].thickness
    return build_serial_evaluator(FitProblem(experiment, constraints=[lower + upper <= max_total]))


@pytest.mark.parametrize("side", [70, 15])  # 8% and 0.35% of the ranges
def test_prior_samples_fill_feasible_region(side):
    evaluator = build_constrained_evaluator(120 + side)
    values = evaluator.space.denormalize(evaluator.prior.sample(2000, np.random.default_rng(0)))
    excess = values[:, 0] + values[:, 2] - 120
    assert excess.max() <= side
    assert excess.mean() == pytest.approx(2 / 3 * side, rel=0.08)  # the centroid of a triangle
    assert len(np.unique(values, axis=0)) > 1800


def test_infeasible_constraints_raise():
    with pytest.raises(InputError, match="Narrow the ranges"):
        build_constrained_evaluator(100).prior.sample(4096, np.random.default_rng(0))


def test_prior_samples_follow_normal_prior():
    experiment = build_bilayer().active_model
    experiment.sample[0].interface.dev(0.5, mean=3)
    evaluator = build_serial_evaluator(FitProblem(experiment))
    values = evaluator.space.denormalize(evaluator.prior.sample(2000, np.random.default_rng(0)))
    assert kstest(values[:, evaluator.space.labels.index("Si interface")], norm(3, 0.75).cdf).statistic < 0.04


def test_training_data_are_independent_of_measured_curve():
    batches = []
    for upper in (150, 450):
        simulator = ProblemSimulator(build_serial_evaluator(build_bilayer(upper)), np.random.default_rng(0))
        batches.append(simulator.generate_batch(64, np.random.default_rng(1)))
    np.testing.assert_array_equal(batches[0].inputs, batches[1].inputs)

    problem = build_bilayer()
    problem.setp(simulator.evaluator.space.denormalize(np.append(batches[0].targets[0], 0)))
    expected = problem.active_model.reflectivity()[1]
    assert np.median(np.abs(batches[0].inputs[0] / expected - 1)) < 0.05


def check_compatibility(training_problem, problem):
    training_evaluator, evaluator = (
        build_serial_evaluator(training_problem),
        build_evaluator(problem, threads=1, needs_data=False),
    )
    card = Card(
        "test",
        "regressor",
        **build_card_metadata(training_evaluator, FeatureEncoder.from_datasets(training_evaluator.datasets)),
    )
    card = Card.from_json(card.to_json().encode())
    return is_compatible(card, evaluator)


def free_another_parameter(experiment):
    experiment.sample[1].thickness.fixed = True
    experiment.sample[1].interface.range(20, 100)


COMPATIBLE_PROBLEMS = {
    "other data": lambda: build_bilayer(upper_thickness=200),
    "other names": lambda: build_bilayer(name="another"),
    "a narrower range and another start": lambda: build_bilayer(upper_range=(250, 400)),
    "other Q points": lambda: build_bilayer(q=np.linspace(0.011, 0.14, 170)),
    "another background": lambda: build_edited_bilayer(lambda e: e.probe.background.set(1e-6)),
}
INCOMPATIBLE_PROBLEMS = {
    "a wider range": lambda: build_bilayer(upper_range=(100, 501)),
    "a lower range": lambda: build_bilayer(upper_range=(99, 400)),
    "another substrate": lambda: build_bilayer(silicon=2.08),
    "half the Q range": lambda: build_bilayer(q=np.geomspace(0.01, 0.06, 100)),
    "one more layer": lambda: build_edited_bilayer(lambda e: e.sample.insert(1, SLD("oxide", rho=3.47)(10, 3))),
    "another roughness": lambda: build_edited_bilayer(lambda e: e.sample[2].interface.set(6)),
    "another free parameter": lambda: build_edited_bilayer(free_another_parameter),
    "the beam from behind": lambda: build_edited_bilayer(lambda e: setattr(e.probe, "back_reflectivity", True)),
    "unnormalized data": lambda: build_edited_bilayer(lambda e: e.probe.intensity.set(10)),
}


@pytest.mark.parametrize("case", [*COMPATIBLE_PROBLEMS, *INCOMPATIBLE_PROBLEMS])
def test_compatibility_requires_same_structure_and_contained_ranges(case):
    assert check_compatibility(build_bilayer(), (COMPATIBLE_PROBLEMS | INCOMPATIBLE_PROBLEMS)[case]()) == (
        case in COMPATIBLE_PROBLEMS
    )


def test_compatibility_requires_contained_constraints():
    assert check_compatibility(build_bilayer(), build_constrained_evaluator(300).problem)
    assert check_compatibility(build_constrained_evaluator(300).problem, build_constrained_evaluator(250).problem)
    assert not check_compatibility(build_constrained_evaluator(300).problem, build_bilayer())


def build_brush(q_max=0.15, power=2.0):
    solvent = SLD("solvent", rho=5.7)
    layer = PolymerBrush(
        polymer=SLD("polymer", rho=1), solvent=solvent, base_vf=60, base=50, length=200, power=power, sigma=10
    )
    q = np.geomspace(0.01, q_max, 60)
    experiment = simulate_experiment(SLD("Si", rho=2.07)(0, 3) | layer(400, 0) | solvent, q, 0.02 * q)
    layer.length.range(50, 300)
    return FitProblem(experiment)


def test_graded_layer_compatibility_ignores_slice_count():
    counts = [len(build_serial_evaluator(build_brush(q_max)).slab_map.slabs) for q_max in (0.15, 0.14)]
    assert counts[0] != counts[1]
    assert check_compatibility(build_brush(), build_brush(q_max=0.14))
    assert not check_compatibility(build_brush(), build_brush(power=2.2))


def test_network_from_reference_evaluator_is_compatible_with_kernel():
    class CustomExperiment(Experiment):
        def reflectivity(self, *args, **kwargs):
            return super().reflectivity(*args, **kwargs)

    problem = build_edited_bilayer(lambda experiment: CustomExperiment(experiment.sample, experiment.probe))
    assert build_serial_evaluator(problem).slab_map is None
    assert check_compatibility(problem, build_bilayer())
    assert not check_compatibility(problem, build_bilayer(silicon=4))


def build_magnetic_film(angle):
    probe = NCNR.NG1(slits_at_Tlo=0.1).magnetic_probe(T=np.linspace(0.2, 3, 40))
    sample = SLD("Si", rho=2.07)(0, 3) | SLD("Co", rho=2.3)(100, 3, magnetism=Magnetism(rhoM=4, thetaM=angle)) | air
    experiment = Experiment(sample=sample, probe=probe)
    experiment.simulate_data(noise=3)
    sample[1].thickness.range(50, 200)
    return FitProblem(experiment)


def test_compatibility_depends_on_magnetism():
    assert check_compatibility(build_magnetic_film(200), build_magnetic_film(200))
    assert not check_compatibility(build_magnetic_film(200), build_magnetic_film(210))


def test_compatibility_depends_on_expressions():
    def build_tied_bilayer(factor):
        def edit(experiment):
            experiment.sample[1].thickness = factor * Parameter(30, name="half").range(20, 100)

        return build_edited_bilayer(edit)

    assert check_compatibility(build_tied_bilayer(2), build_tied_bilayer(2))
    assert not check_compatibility(build_tied_bilayer(2), build_tied_bilayer(3))


@pytest.mark.parametrize("shift", [-8e-4, 3e-4])
def test_scan_finds_shift_and_transfers_it_to_q_offset(shift):
    problem, true_values = build_bilayer(shift=shift), [60, 3.5, 310]
    evaluator = build_serial_evaluator(problem)
    scan, best = scan_q_shifts(evaluator, evaluator.space.normalize(np.tile(true_values, (len(INPUT_SHIFTS), 1))))
    assert (len(scan.shifts), scan.shifts[0], scan.shifts[-1]) == (1000, -1e-3, 1e-3)
    assert scan.shifts[scan.costs.argmin()] == pytest.approx(shift, abs=2e-5) == 1e-3 * best[-1]

    experiment = problem.active_model
    evaluator = build_serial_evaluator(
        FitProblem(Experiment(sample=experiment.sample, probe=refl1d_ml.with_q_offset(experiment.probe)))
    )
    _, best = scan_q_shifts(evaluator, evaluator.space.normalize(np.tile([0, *true_values], (len(INPUT_SHIFTS), 1))))
    assert (evaluator.space.denormalize(best)[0], best[-1]) == (pytest.approx(shift, abs=2e-5), 0)


def test_find_seeder_with_empty_registry_returns_none():
    evaluator = build_serial_evaluator(build_bilayer())
    assert find_seeder(evaluator, "auto") is None
    with pytest.raises(InputError, match=r"net must be one of .*; got 'forest'"):
        find_seeder(evaluator, "forest")
