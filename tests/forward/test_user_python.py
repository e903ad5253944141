"""Models that call the user's Python: traced formulas, shared drawings, secant updates and worker processes."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile

import numpy as np
import pytest
from layer_models import simulate_problem
from model_catalog import make_q_probe
from reference_curves import compute_jacobian_errors, compute_relative_errors
from refl1d import names as r
from refl1d.sample.layers import Layer
from scipy import special

import refl1d_ml
from refl1d_ml.forward.factory import MAX_REFINEMENT, build_evaluator, build_reference_evaluator
from refl1d_ml.numerics import forking, processes
from refl1d_ml.optimize.continuation import ContinuationSchedules
from refl1d_ml.optimize.levenberg_marquardt import minimize_batch


def assign_with_masks(z, a, b):
    rho = np.ones_like(z) * a
    is_tail = (z > b) & ~(z >= 1000)
    rho[is_tail] = a * np.exp(-((z[is_tail] - b) ** 2) / 900)
    width = b
    width += 10  # must not change b
    rho += b / width
    return rho


TRACED_FORMULAS = {
    "special": lambda z, a, b: a * special.erf((z - b) / 20) + np.tanh(z / b) + special.expit((b - z) / 9),
    "where": lambda z, a, b: np.where(z < b, a * np.sqrt(1 - z / b) ** 4, 0) + np.clip(z / 100, 0.2, 0.9),
    "branches": lambda z, a, b: max(a, 2.2) * np.exp(-z / b) if a > 2 or b < 40 else a * np.exp(-2 * z / b),
    "last_height": lambda z, a, b: a * z / z[-1] + np.exp((z[0] - z) / b),
    "parts": lambda z, a, b: np.hstack([a + 0 * z[z < b], a * np.sqrt(b / z[z >= b])]),
    "uniform": lambda z, a, b: a + b / 50 + np.zeros_like(z),
    "masks": assign_with_masks,
    "array_of_heights": lambda z, a, b: a * np.cos(np.asarray(z) / b),
}
RENDERED_FORMULAS = {
    "parts_out_of_order": lambda z, a, b: np.hstack([z[z > b] / 100, a + 0 * z[z <= b]]),
    "loop": lambda z, a, b: sum(np.exp(-z / b) / n for n in takewhile(lambda n: n < 10 * a, count(1))),
    "slice_count": lambda z, a, b: a * np.linspace(0, 1, len(z)) + np.exp(-z / b),
    "rare_branch": lambda z, a, b: a * z / max(z) if 3.7 < a < 3.9 and 40 < b < 70 else a * np.exp(-z / b),
    "slice_width": lambda z, a, b: a * (z[1] - z[0]) + np.exp(-z / b),
    "absorption": lambda z, a, b: (a + 0.01j) * np.exp(-z / b),
    "caught_error": lambda z, a, b: (a if isinstance(a, float) else 1.0) * np.exp(-z / b),
}


def make_functional_problem(profile):
    layer = r.FunctionalProfile(151, profile=profile, name="film", a=2.5, b=50)
    layer.a.range(1, 4)
    layer.b.range(30, 90)
    return simulate_problem(r.Experiment(sample=r.SLD("Si", rho=2.07)(0, 3) | layer | r.air, probe=make_q_probe()))


@pytest.mark.parametrize("name", TRACED_FORMULAS | RENDERED_FORMULAS)
def test_formula_is_traced_only_if_the_tape_can_express_it(name):
    problem = make_functional_problem((TRACED_FORMULAS | RENDERED_FORMULAS)[name])
    evaluator = build_evaluator(problem, refinement=MAX_REFINEMENT)
    assert evaluator.fallback_reason is None
    assert bool(evaluator.program.calls) == (name in RENDERED_FORMULAS)
    points = evaluator.space.sample_uniform(5, np.random.default_rng(1))
    assert compute_relative_errors(evaluator, points, 1e-9).max() < 2e-3
    assert max(compute_jacobian_errors(evaluator, points[0]).values()) < 1e-3


class SwollenLayer(Layer):
    """Like a molgroups layer, it draws its own solvent."""

    def __init__(self, length, solvent, rho, power, calls):
        self.thickness, self.interface, self.name = r.Parameter(150), r.Parameter(0), "swollen"
        self.length, self.solvent, self.rho, self.power, self.calls = length, solvent, rho, power, calls

    def parameters(self):
        return {"length": self.length, "solvent": self.solvent.rho}

    def render(self, probe, slabs):
        self.calls.append(self.length.value)
        widths, z = slabs.microslabs(self.thickness.value)
        fraction = np.exp(-((z / self.length.value) ** 2))
        rho = self.rho * fraction + self.solvent.rho.value * (1 - fraction) ** self.power(self.solvent.rho.value)
        slabs.extend(rho=[rho], irho=[0 * rho], w=widths)


@pytest.mark.parametrize(
    ("rhos", "power", "drawing_count"),
    [
        ([1.4] * 4, lambda _: 1, 2 * 2),
        ([1.4, 1.4, 1.4, 6.0], lambda _: 1, 2 * 2 + 3),  # a deuterated polymer in one contrast
        ([1.4] * 4, lambda rho: 1.1 + rho / 100, 4 * 3),  # not linear in the solvent's SLD
    ],
)
def test_contrasts_share_a_drawing_only_where_that_is_exact(rhos, power, drawing_count):
    length, calls, experiments = r.Parameter(40, name="length").range(20, 60), [], []
    for solvent_rho, rho in zip([6.3, 4, 2, -0.5], rhos, strict=True):
        solvent = r.SLD("water", rho=solvent_rho)
        solvent.rho.pm(0.2)
        sample = r.SLD("Si", rho=2.07)(0, 3) | SwollenLayer(length, solvent, rho, power, calls) | solvent
        experiments.append(r.Experiment(sample=sample, probe=make_q_probe(back_reflectivity=True), dz=2))
    evaluator = build_evaluator(simulate_problem(experiments), threads=1, refinement=MAX_REFINEMENT)
    points = evaluator.space.sample_uniform(3, np.random.default_rng(0))
    calls.clear()
    evaluator.compute_jacobian(points[:1])
    assert evaluator.fallback_reason is None
    assert len(calls) == drawing_count
    assert compute_relative_errors(evaluator, points, 1e-9).max() < 2e-3


@pytest.mark.parametrize("is_reference", [False, True])
def test_secant_updates_reach_the_same_minimum_with_fewer_drawings(is_reference):
    calls = []

    def decay(z, a, b):
        calls.append(float(a))
        return a * np.exp(-z / b)

    problem, results = make_functional_problem(decay), []
    for has_secant_updates in False, True:
        evaluator = build_evaluator(problem, threads=1, refinement=1)
        evaluator = build_reference_evaluator(evaluator) if is_reference else evaluator
        if not has_secant_updates:
            evaluator.run_local_fits = lambda fits: False
        starts = evaluator.space.sample_uniform(4, np.random.default_rng(0))
        calls.clear()
        stages, bounds = ContinuationSchedules(evaluator).stages[-3:], evaluator.space.get_bounds()
        results.append((minimize_batch(evaluator, starts, stages, bounds)[1], len(calls)))
    (expected_costs, full_count), (costs, count) = results
    np.testing.assert_allclose(costs, expected_costs, rtol=3e-3)
    assert count < 0.6 * full_count


@pytest.mark.parametrize("is_smooth", [True, False])
def test_search_uses_a_polynomial_only_for_a_profile_that_is_smooth_in_its_parameters(is_smooth):
    problem = make_functional_problem(lambda z, a, b: float(a) * np.exp(-z / b) * (1 if is_smooth or a > 2 else 0.8))
    evaluator = build_evaluator(problem)
    assert bool(evaluator.program.calls) != is_smooth
    errors = compute_relative_errors(evaluator, evaluator.space.sample_uniform(10, np.random.default_rng(0)), 1e-9)
    assert np.median(errors) < 5e-3


@pytest.mark.slow
def test_mixed_experiment_with_graded_layers_is_fitted():
    graded = next(make_functional_problem(TRACED_FORMULAS["special"]).models).sample
    bare = r.SLD("Si", rho=2.07)(0, 3) | r.air
    problem = simulate_problem(r.MixedExperiment(samples=[graded, bare], ratio=[2, 1], probe=make_q_probe()))
    true_nllf = problem.nllf()
    problem.setp([1.5, 80])
    result = refl1d_ml.fit(problem, seed=0, threads=1)
    assert result.status == "settled"
    assert result.on_kernel
    assert result.nllf < true_nllf


def test_result_names_the_layer_that_python_draws():
    result = refl1d_ml.fit(make_functional_problem(RENDERED_FORMULAS["slice_count"]), seed=0, threads=1)
    (message,) = [item.message for item in result.diagnostics if item.code == "slow_evaluator"]
    assert "the layer 'film' of type FunctionalProfile" in message
    np.testing.assert_allclose(result.x, [2.5, 50], rtol=0.02)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def eager_workers(monkeypatch):
    """New interpreters, as on macOS and Windows."""
    monkeypatch.setattr(processes, "CAN_FORK", False)
    monkeypatch.setattr(processes, "START_SECONDS", 0.0)
    monkeypatch.setattr(processes, "MIN_SHARE_SECONDS", 1e-12)
    monkeypatch.setattr(processes, "IDLE_TIMEOUT", 1.0)


@pytest.mark.slow
def test_worker_gives_the_same_jacobian_and_exits_when_idle(eager_workers):
    evaluator = build_evaluator(make_functional_problem(RENDERED_FORMULAS["slice_count"]), threads=2, refinement=1)
    pool, points = evaluator.program.black_boxes[0].pool, np.full((2, 3), 0.3)
    expected = evaluator.compute_jacobian(points)
    wait_until(lambda: evaluator.compute_jacobian(points) is not None and pool.workers)
    (worker,) = pool.workers
    np.testing.assert_array_equal(evaluator.compute_jacobian(points), expected)
    assert pool.workers == [worker]
    wait_until(lambda: worker.process.exitcode == 0)


@pytest.mark.slow
def test_caller_computes_the_rows_of_a_worker_that_dies(eager_workers):
    def tag_rows(rows):
        os.write(1, b"the user's output")
        return np.where(rows < 0, os.getpid(), rows)

    pool = processes.ProcessPool([tag_rows], 2)
    wait_until(lambda: pool.map_rows(0, np.ones((4, 1))) is not None and pool.workers)
    (worker,), rows = pool.workers, np.array([[-1.0], [-1.0], [3.0]])
    assert pool.map_rows(0, rows)[:, 0].tolist() == [os.getpid(), worker.process.pid, 3]
    worker.process.kill()
    assert pool.map_rows(0, rows)[:, 0].tolist() == [os.getpid(), os.getpid(), 3]


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["cannot be pickled", "in another process differ"])
def test_function_that_a_worker_cannot_reproduce_stays_on_one_core(reason, eager_workers, caplog):
    lock = threading.Lock() if "pickled" in reason else None
    pool = processes.ProcessPool([lambda rows: rows + (0 if lock else os.getpid())], 2)
    wait_until(lambda: pool.map_rows(0, np.ones((4, 1))) is not None and reason in caplog.text)
    assert not pool.workers


requires_fork = pytest.mark.skipif(not processes.CAN_FORK, reason="workers are forks only on Linux")


@requires_fork
@pytest.mark.parametrize("is_reference", [False, True])
def test_local_fits_do_not_depend_on_the_number_of_forks(is_reference):
    calls, results = [], []

    def decay(z, a, b):
        calls.append(float(a))
        return a * np.exp(-z / b)

    for thread_count in 1, 3:
        evaluator = build_evaluator(make_functional_problem(decay), threads=thread_count, refinement=1)
        evaluator = build_reference_evaluator(evaluator) if is_reference else evaluator
        stages, bounds = ContinuationSchedules(evaluator).stages[-3:], evaluator.space.get_bounds()
        calls.clear()
        starts = evaluator.space.sample_uniform(12, np.random.default_rng(0)).reshape(2, 6, -1)
        points = [minimize_batch(evaluator, batch, stages, bounds)[0] for batch in starts]
        results.append((points, evaluator.best_reference[0], len(calls)))
    (expected_points, expected_best, serial_count), (points, best, own_count) = results
    np.testing.assert_array_equal(points, expected_points)
    assert best == expected_best
    assert own_count < serial_count


@requires_fork
@pytest.mark.parametrize("fail", [lambda: os._exit(1), lambda: time.sleep(100), lambda: 1 / 0])
def test_caller_repeats_the_task_of_a_fork_that_fails(fail, tmp_path, monkeypatch):
    monkeypatch.setattr(forking, "MIN_TIMEOUT", 0.05)
    monkeypatch.setattr(forking, "TIMEOUT_FACTOR", 0.0)
    caller_id = os.getpid()

    def square(index):
        if os.getpid() != caller_id:
            (tmp_path / str(os.getpid())).touch()
            fail()
        wait_until(lambda: any(tmp_path.iterdir()))
        return index**2

    assert processes.ProcessPool([], 2).map_tasks(square, 4) == {0: 0, 1: 1, 2: 4, 3: 9}
    with pytest.raises(ProcessLookupError):
        os.kill(int(next(tmp_path.iterdir()).name), 0)


@requires_fork
def test_forks_work_for_a_caller_that_is_not_the_main_thread(tmp_path):
    def get_process_id(index):
        (tmp_path / str(os.getpid())).touch()
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2, timeout=20)
        return os.getpid()

    with ThreadPoolExecutor() as executor:  # as in the command and the web UI
        results = executor.submit(processes.ProcessPool([], 2).map_tasks, get_process_id, 2).result()
    assert len(set(results.values())) == 2


@requires_fork
def test_forks_take_no_rows_of_a_function_that_differs_in_them(monkeypatch, caplog):
    monkeypatch.setattr(processes, "MIN_FORK_SECONDS", 1e-9)
    pool = processes.ProcessPool([lambda rows: time.sleep(0.005) or rows + os.getpid()], 2)

    def has_warned():
        assert (pool.map_rows(0, np.zeros((9, 1))) == os.getpid()).all()
        return "in another process differ" in caplog.text

    wait_until(has_warned)
