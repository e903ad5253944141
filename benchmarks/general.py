"""The general network against no network, with an empty registry, on random stacks or the real slab problems.

The control uses the termination criteria of the general network with random starts, which isolates the network's part
of the speedup. `plain --count 40 --starts 1` and `canted --count 10 --starts 1` each take a few minutes at most.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np
from bumps.fitproblem import FitProblem
from common import (
    SOLVED_RATIO,
    compute_geometric_mean,
    load_at_random_start,
    print_table,
    read_best_chisq,
    use_empty_registry,
)
from random_stacks import add_flaws, make_graded_problem, make_random_problem, make_uninformed_problem

import refl1d_ml
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.optimize import continuation
from refl1d_ml.optimize.levenberg_marquardt import minimize_batch
from refl1d_ml.seeding.discovery import find_seeders

HARD_HIT_RATE = 0.1  # a problem is hard if a smaller fraction of random starts reaches its best minimum
SCREENING_START_COUNT, HIT_RATE_START_COUNT = 60, 200
METHODS = ("none", "auto", "control")
PROBLEM_GENERATORS: dict[str, Callable[[int], FitProblem]] = {
    "plain": make_random_problem,
    "flawed": make_random_problem,
    "wide": partial(make_random_problem, wide=True),
    "uninformed": make_uninformed_problem,
    "canted": partial(make_random_problem, canted=True),
    "graded": make_graded_problem,
}

type ProblemFactory = Callable[[int], FitProblem]  # the problem at the random start of a seed


@dataclass
class RandomSeeder:
    evaluator: Evaluator
    name, notes, q_shift_scan, draws_independent_samples = "control", (), None, True

    def generate_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.evaluator.space.sample_uniform(count, rng)


@dataclass
class ProblemResult:
    seconds: dict[str, float]  # the mean for each method
    solved_counts: dict[str, int]
    hit_rates: tuple[float, float] | None  # of random and network starts; None if screening found the problem easy

    @property
    def is_hard(self) -> bool:
        return self.hit_rates is not None and self.hit_rates[0] < HARD_HIT_RATE

    def get_speedup(self, method: str, reference: str = "none") -> float:
        return self.seconds[reference] / self.seconds[method]


def run_fit(problem: FitProblem, method: str, seed: int, is_serial: bool) -> tuple[float, refl1d_ml.FitResult]:
    get_time, threads = (time.process_time, 1) if is_serial else (time.perf_counter, None)
    with ExitStack() as patches:
        if method == "control":
            patches.enter_context(
                patch("refl1d_ml.fitting.driver.find_seeders", lambda evaluator, _: [RandomSeeder(evaluator)])
            )
            patches.enter_context(
                patch.object(continuation, "GENERAL_NETWORK_SCHEDULES", continuation.RANDOM_START_SCHEDULES)
            )
        start_time = get_time()
        result = refl1d_ml.fit(problem, "none" if method == "none" else "auto", seed=seed, threads=threads, train=False)
        return get_time() - start_time, result


def measure_hit_rates(problem: FitProblem, best_values: np.ndarray, skip_easy: bool) -> tuple[float, float] | None:
    """A start is a hit if one local fit, on the search's schedules for its source, ends within 1% of the best χ²."""
    evaluator, rng = build_evaluator(problem), np.random.default_rng(0)
    schedules, space = continuation.ContinuationSchedules(evaluator), evaluator.space
    max_cost = SOLVED_RATIO * evaluator.compute_cost(space.normalize(best_values)[None], constrained=False)[0]

    def compute_hit_rate(starts: np.ndarray, sequence: continuation.ScheduleSequence) -> float:
        stage_mask = schedules.get_stage_mask(sequence, len(starts))
        _, costs = minimize_batch(evaluator, starts, schedules.stages, space.get_bounds(), stage_mask=stage_mask)
        return float(np.mean(costs <= max_cost))

    def compute_random_hit_rate(count: int) -> float:
        return compute_hit_rate(space.sample_uniform(count, rng), continuation.RANDOM_START_SCHEDULES)

    if skip_easy and compute_random_hit_rate(SCREENING_START_COUNT) > 2.5 * HARD_HIT_RATE:
        return None
    random_rate = compute_random_hit_rate(HIT_RATE_START_COUNT)
    starts = find_seeders(evaluator)[0].generate_starts(HIT_RATE_START_COUNT, rng)
    return random_rate, compute_hit_rate(starts, continuation.GENERAL_NETWORK_SCHEDULES)


def measure_problem(
    name: str, build_problem: ProblemFactory, known_chisq: float, arguments: argparse.Namespace
) -> ProblemResult:
    runs: dict[str, list[tuple[float, refl1d_ml.FitResult]]] = {method: [] for method in METHODS}
    for seed in range(arguments.starts):
        for method in METHODS:
            runs[method].append(run_fit(build_problem(seed), method, seed, arguments.serial))
    best = min((result for method in METHODS for _, result in runs[method]), key=lambda result: result.chisq)
    max_chisq = SOLVED_RATIO * min(best.chisq, known_chisq)
    seconds = {method: float(np.mean([duration for duration, _ in runs[method]])) for method in METHODS}
    solved_counts = {method: sum(result.chisq <= max_chisq for _, result in runs[method]) for method in METHODS}
    hit_rates = measure_hit_rates(build_problem(0), best.x, skip_easy=arguments.kind != "real")
    times = ", ".join(f"{method} {seconds[method]:.3f} s ({solved_counts[method]})" for method in METHODS)
    print(f"{name}: {times}; hit rates {np.round(hit_rates or (), 3)}", flush=True)
    return ProblemResult(seconds, solved_counts, hit_rates)


def iter_problems(arguments: argparse.Namespace) -> Iterator[tuple[str, ProblemFactory, float]]:
    """Each problem's name and factory, and a χ² that a fit should reach."""
    if arguments.kind == "real":
        for name, chisq in read_best_chisq().items():
            if find_seeders(build_evaluator(load_at_random_start(name, 0))):
                yield name, partial(load_at_random_start, name), chisq
        return
    for seed in range(arguments.first, arguments.first + arguments.count):
        problem = PROBLEM_GENERATORS[arguments.kind](seed)
        true_chisq = problem.chisq()
        if arguments.kind == "flawed":
            add_flaws(problem, seed)
            true_chisq = np.inf
        if find_seeders(build_evaluator(problem)):
            yield f"seed {seed}", partial(randomize_start, problem), true_chisq


def randomize_start(problem: FitProblem, seed: int) -> FitProblem:
    problem.setp(np.random.default_rng(seed).uniform(*problem.bounds()))
    return problem


def print_summary(results: list[ProblemResult], start_count: int) -> None:
    rows = []
    for method in METHODS:
        speedups = [result.get_speedup(method) for result in results]
        rows.append(
            [
                method,
                f"{np.median([result.seconds[method] for result in results]):.3f} s",
                f"{compute_geometric_mean(speedups):.2f}×",
                f"{min(speedups):.2f}×",
                sum(speedup < 1 / 1.2 for speedup in speedups),
                f"{sum(result.solved_counts[method] for result in results)}/{start_count * len(results)}",
                sum(result.solved_counts[method] < result.solved_counts["none"] for result in results),
            ]
        )
    print_table(["Method", "Median", "Speedup", "Lowest", "Over 1.2× slower", "Solved", "Solved less often"], rows)
    if hard_results := [result for result in results if result.is_hard]:
        hit_rates = np.array([result.hit_rates for result in hard_results])
        random_rate, network_rate = hit_rates.mean(axis=0)
        # Zero hits count as half a hit, so that each problem has a finite ratio.
        ratios = np.divide(*np.maximum(hit_rates, 0.5 / HIT_RATE_START_COUNT).T[::-1])
        speedups = [
            compute_geometric_mean(result.get_speedup(method) for result in hard_results) for method in METHODS[1:]
        ]
        factors = [
            f"{factor:.2f}×" for factor in (network_rate / random_rate, compute_geometric_mean(ratios), *speedups)
        ]
        header = ["Hard problems", "Random starts", "Network starts", "Ratio", "Geometric mean ratio", *METHODS[1:]]
        print_table(header, [[len(hard_results), f"{random_rate:.1%}", f"{network_rate:.1%}", *factors]])


def print_control_ratios(results: list[ProblemResult]) -> None:
    for label, subset in (("all", results), ("hard", [result for result in results if result.is_hard])):
        if subset:
            ratio = compute_geometric_mean(result.get_speedup("auto", "control") for result in subset)
            print(f"The network against the control, on {len(subset)} problems ({label}): {ratio:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=(*PROBLEM_GENERATORS, "real"), default="plain")
    parser.add_argument("--first", type=int, default=5000, help="the first seed; 5000 to 19999 were not tuned on")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--serial", action="store_true", help="measure the CPU time of one thread")
    arguments = parser.parse_args()
    with use_empty_registry():
        refl1d_ml.fit(make_random_problem(1))  # loads the compiled code and the network
        results = [measure_problem(*problem, arguments) for problem in iter_problems(arguments)]
        print_summary(results, arguments.starts)
        print_control_ratios(results)


if __name__ == "__main__":
    main()
