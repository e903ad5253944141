"""One problem with many curves, against the same problem evaluated and fitted as a whole."""

from itertools import pairwise

import numpy as np
import pytest
from refl1d.names import SLD, Experiment, FitProblem, FreeVariables, FunctionalProfile, Parameter, QProbe, air
from scipy.optimize import least_squares

import refl1d_ml
from refl1d_ml.fitting.driver import FitCallbacks
from refl1d_ml.fitting.estimate import Estimate
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.partition import Partition
from refl1d_ml.forward.partitioned_evaluator import build_partitioned_evaluator
from refl1d_ml.optimize.defect_correction import apply_defect_correction, evaluate_reference

pytestmark = pytest.mark.filterwarnings("ignore:Unsatisfied constraints")

Q = np.linspace(0.01, 0.2, 70)
SILICON = SLD("Si", rho=2.07)


def make_oxide():
    oxide = SLD("oxide", rho=3.4)(25, 3)
    oxide.thickness.range(5, 60)
    oxide.material.rho.range(2.5, 4.5)
    return oxide


def make_film(index):
    film = SLD(f"film {index}", rho=6 - 0.05 * index)(150 + 9 * index, 5)
    film.thickness.range(100, 400)
    film.material.rho.range(4, 7)
    film.interface.range(1, 15)
    return film


def make_model(*layers, backing=air):
    sample = SILICON(0, 3)
    for layer in *layers, backing:
        sample = sample | layer
    return Experiment(sample=sample, probe=QProbe(Q, 0.001 * Q))


def simulate(models, **options):
    problem, rng = FitProblem(models, **options), np.random.default_rng(3)
    for model in problem.models:
        theory = model.reflectivity()[1]
        model.probe.R, model.probe.dR = rng.normal(theory, 0.05 * theory), 0.05 * theory
    problem.model_update()
    return problem


def build_series(count=7):
    oxide = make_oxide()
    return simulate([make_model(oxide, make_film(index)) for index in range(count)])


def build_with_priors_and_constraints():
    oxide, films = make_oxide(), list(map(make_film, range(7)))
    oxide.material.rho.dev(0.02, mean=3.3)
    films[2].interface.dev(0.1, mean=5.2)
    constraints = [film.interface < oxide.thickness / 5.2 for film in films[3:]]
    models = [make_model(oxide, film) for film in films]
    return simulate(models, constraints=constraints, weights=[1, 0.5, 1, 1, 2, 1, 1])


def build_with_free_variables():
    film = SLD("film", rho=5)(200, 5)
    oxide, names = make_oxide(), [f"run {index}" for index in range(7)]
    free = FreeVariables(names=names, thickness=film.thickness, rho=film.material.rho, interface=film.interface)
    for index in range(7):
        free.thickness[index].value = 150 + 20 * index
    free.thickness.range(100, 400)
    free.rho.range(4, 7)
    free.interface.range(1, 15)
    return simulate([make_model(oxide, film) for _ in names], freevars=free)


def build_with_expression():
    """No single curve determines the shared offset and slope."""
    oxide, films = make_oxide(), list(map(make_film, range(10)))
    offset, slope = Parameter(150, name="offset").range(50, 400), Parameter(17, name="slope").range(-5, 40)
    for index, film in enumerate(films):
        film.thickness.equals(offset + slope * index)
    oxide.thickness.fixed = oxide.material.rho.fixed = True
    return simulate([make_model(oxide, film) for film in films])


def build_contrasts():
    """Each film is in two solvents, and the first films lie on another oxide. The pairs are not adjacent."""
    oxides, films = [make_oxide(), make_oxide()], list(map(make_film, range(7)))
    solvents = [SLD("H2O", rho=-0.56), SLD("mixture", rho=1)]
    for solvent in solvents:
        solvent.rho.pm(0.5)
    return simulate(
        [make_model(oxides[index > 3], film, backing=item) for item in solvents for index, film in enumerate(films)]
    )


def build_with_ordered_films():
    """The true roughnesses are equal, so some of these constraints between curves are active."""
    oxide, films = make_oxide(), list(map(make_film, range(7)))
    constraints = [film.interface <= other.interface for film, other in pairwise(films)]
    return simulate([make_model(oxide, film) for film in films], constraints=constraints)


def build_unrelated():
    return simulate([make_model(make_film(index)) for index in range(7)])


BUILDERS = [
    build_series,
    build_with_priors_and_constraints,
    build_with_free_variables,
    build_with_expression,
    build_contrasts,
    build_with_ordered_films,
    build_unrelated,
]


def test_groups_and_shared_parameters():
    problem = build_contrasts()
    partition = Partition(problem)
    assert partition.groups == [[index, index + 7] for index in range(7)]
    labels = sorted(problem.labels()[index] for index in partition.shared_indices)
    assert labels == ["H2O rho", "mixture rho", "oxide rho", "oxide rho", "oxide thickness", "oxide thickness"]


def test_constraint_joins_two_curves_but_not_all():
    oxide, films = make_oxide(), list(map(make_film, range(7)))
    problem = simulate(
        [make_model(oxide, film) for film in films], constraints=[films[1].thickness < films[4].thickness]
    )
    partition = Partition(problem)
    assert partition.groups[:3] == [[0], [1, 4], [2]]
    assert [len(partition.build_subproblem([index]).constraints) for index in range(3)] == [0, 1, 0]
    assert len(Partition(build_with_ordered_films()).groups) == 7


def test_fallback_reason_has_the_model_number_of_the_whole_problem():
    class CustomExperiment(Experiment):
        def reflectivity(self, *arguments, **options):
            return super().reflectivity(*arguments, **options)

    problem = build_series()
    list(problem.models)[2].__class__ = CustomExperiment
    assert build_partitioned_evaluator(problem).fallback_reason.startswith("model 3 ")


def test_only_sampling_is_limited_by_the_size_of_the_whole_jacobian(monkeypatch):
    monkeypatch.setattr("refl1d_ml.forward.validation.MAX_DERIVATIVES", 10_000)
    problem = build_series(17)
    assert len(build_partitioned_evaluator(problem).subproblems) == 17
    with pytest.raises(refl1d_ml.InputError, match="1190 points"):
        refl1d_ml.fit(problem, samples=1000)


def test_few_contrasts_are_not_partitioned():
    oxide, film = make_oxide(), make_film(0)
    models = [make_model(oxide, film, backing=SLD("solvent", rho=rho)) for rho in range(6)]
    for model in models:
        model.probe.intensity.range(0.9, 1.1)
    assert build_partitioned_evaluator(simulate(models)) is None


def test_hidden_dependency_prevents_partitioning():
    oxide, films = make_oxide(), list(map(make_film, range(7)))
    layer = FunctionalProfile(30, 0, profile=lambda z: 0 * z + films[0].material.rho.value, name="hidden")
    models = [make_model(oxide, film) for film in films]
    assert build_partitioned_evaluator(simulate([*models, make_model(oxide, layer)])) is None


@pytest.mark.parametrize("build", [build_with_priors_and_constraints, build_with_free_variables, build_contrasts])
def test_evaluator_and_estimate_equal_those_of_the_whole_problem(build):
    problem = build()
    values = problem.getp()
    partitioned, whole = build_partitioned_evaluator(problem, 1), build_evaluator(problem, 1)
    np.testing.assert_array_equal(problem.getp(), values)
    points = whole.space.sample_uniform(3, np.random.default_rng(0))
    points[:, whole.space.q_shift_index] = 0.2
    for compute in (
        lambda evaluator: evaluator.compute_reflectivity(points),
        lambda evaluator: evaluator.compute_cost(points, constrained=False),
        lambda evaluator: evaluator.compute_jacobian(points),
        lambda evaluator: np.tril(evaluator.compute_normal_equations(points, evaluator.residual_transform)[0]),
    ):
        expected = compute(whole)
        np.testing.assert_allclose(compute(partitioned), expected, rtol=1e-3, atol=1e-5 * np.abs(expected).max())
    minimum = evaluate_reference(whole, whole.space.normalize(values))
    actual, expected = (Estimate.from_minimum(item, minimum, None, lambda: False) for item in (partitioned, whole))
    assert actual.error_scale == pytest.approx(expected.error_scale, rel=1e-3)
    scale = np.sqrt(np.diag(expected.covariance))
    np.testing.assert_allclose(actual.gradient * scale, expected.gradient * scale, atol=1e-2)
    np.testing.assert_allclose(*(item.covariance / np.outer(scale, scale) for item in (actual, expected)), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDERS)
def test_fit_from_a_random_start_reaches_the_true_minimum(build, monkeypatch):
    monkeypatch.setattr("refl1d_ml.fitting.driver.build_evaluator", None)  # so that the whole is never searched
    problem = build()
    whole = build_evaluator(problem)
    expected = apply_defect_correction(
        whole, evaluate_reference(whole, whole.space.normalize(problem.getp())), lambda: False
    )
    np.random.seed(0)
    problem.randomize()
    result = refl1d_ml.fit(problem, seed=0, threads=2, error_scale=1)
    assert result.status == "settled"
    assert result.network == "general"
    assert result.nllf == pytest.approx(problem.nllf(), rel=1e-12)
    assert result.nllf < expected.nllf + 0.02 < 1e4
    np.testing.assert_array_less(np.abs(result.x - whole.space.denormalize(expected.point)), 0.2 * result.stderr)


@pytest.mark.slow
def test_minimum_and_covariance_of_17_curves_equal_those_of_scipy():
    problem = build_series(17)
    result = refl1d_ml.fit(problem, seed=0, error_scale=1)

    def compute_residuals(values):
        problem.setp(values)
        return problem.residuals()

    expected = least_squares(compute_residuals, result.x + result.stderr, x_scale=result.stderr, ftol=1e-5)
    np.testing.assert_array_less(np.abs(result.x - expected.x), 0.05 * result.stderr)
    covariance, scale = np.linalg.inv(expected.jac.T @ expected.jac), np.outer(result.stderr, result.stderr)
    np.testing.assert_allclose(result.covariance / scale, covariance / scale, atol=0.02)


@pytest.mark.slow
def test_equivalent_values_of_shared_and_local_parameters_are_reported():
    oxide, films = make_oxide(), list(map(make_film, range(7)))
    oxide.thickness.equals(Parameter(5, name="shared root").range(-7, 7) ** 2)
    films[3].interface.equals(Parameter(2, name="local root").range(-3, 3) ** 2)
    result = refl1d_ml.fit(simulate([make_model(oxide, film) for film in films]), seed=0)
    for label in "shared root", "local root":
        assert {np.sign(solution.x[result.labels.index(label)]) for solution in result.solutions} == {-1, 1}


@pytest.mark.slow
def test_constraints_between_all_curves_that_contradict_the_data_are_met_but_not_settled():
    oxide, films = make_oxide(), list(map(make_film, range(17)))
    constraints = [film.material.rho <= other.material.rho for film, other in pairwise(films)]
    problem = simulate([make_model(oxide, film) for film in films], constraints=constraints)
    assert refl1d_ml.fit(problem, seed=0).status == "unsettled"
    assert problem.constraints_nllf() == (0, [])


@pytest.mark.parametrize("call_count", [0, 100])
def test_stopped_fit_is_no_worse_than_its_start(call_count):
    problem, calls = build_series(), iter(range(call_count))
    nllf = problem.nllf()
    callbacks = FitCallbacks(should_stop=lambda: next(calls, None) is None)
    result = refl1d_ml.fit(problem, seed=0, threads=1, callbacks=callbacks)
    assert result.status == "stopped"
    assert result.nllf <= nllf + 1e-6
