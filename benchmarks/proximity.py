"""Error rates, calibration and CPU time of the proximity verdict, on simulated Bi₂Se₃/EuS.

python benchmarks/proximity.py clean [--count 1500] [--plot reliability.png]   half of the samples have a layer
python benchmarks/proximity.py imperfect [--count 100] [--only mixed ...]      each imperfection, and all at once
python benchmarks/proximity.py paper [--count 300]                             the paper's ranges and noise
python benchmarks/proximity.py seeds [--count 100]                             two seeds on each mixed sample
python benchmarks/proximity.py time [--count 10]                               about a minute; also runs on 0.1.0
"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import refl1d_ml
from refl1d_ml.proximity.units import magnetization_of_sld

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import proximity_imperfections
import proximity_samples

type Table = dict[str, np.ndarray]

DEFAULT_COUNTS = {"clean": 1500, "seeds": 100, "imperfect": 100, "paper": 300, "time": 10}
IMPERFECTIONS = {
    **{name: [name] for name in proximity_imperfections.MODELED},
    "mixed": proximity_imperfections.MODELED,
    proximity_imperfections.HELD_OUT: [proximity_imperfections.HELD_OUT],
}
BIN_COUNT = 10
STRONG_FRACTION = 0.6  # of the ranges: the least thickness and magnetization of a strong layer
PAPER_ABSENT_FRACTION = 2 / 30
PAPER_THRESHOLDS = {"thickness": 5.1, "magnetization": 16.0}  # Å and emu/cm³


def evaluate_sample(problem: Any, thickness: float, magnetization: float) -> dict[str, Any]:
    """The verdict beside the true thickness (Å) and magnetization (emu/cm³), which are zero without a layer."""
    start_time = time.process_time()
    result = refl1d_ml.proximity(problem, "proximity")
    row = {
        "seconds": time.process_time() - start_time,
        "verdict": str(result.verdict),
        "probability": result.probability,
        "is_misfit": result.log_odds == 0,
        "limit": result.detection_limit or np.inf,
    }
    truths = {"thickness": thickness, "magnetization": magnetization, "product": thickness * magnetization}
    for name, truth in truths.items():
        interval = getattr(result, name)
        row |= {name: truth, f"{name} covered": bool(interval and interval.low <= truth <= interval.high)}
    odds = np.exp(min(result.log_odds, 50)) * (1 - PAPER_ABSENT_FRACTION) / PAPER_ABSENT_FRACTION
    for index, (name, threshold) in enumerate(PAPER_THRESHOLDS.items()):
        exceedance = 0.5 if result.samples is None else np.mean(result.samples[:, index] > threshold)
        row[f"{name} exceedance"] = odds / (1 + odds) * exceedance
    return row


def build_table(rows: Iterable[dict[str, Any]]) -> Table:
    rows = list(rows)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def evaluate_imperfect(seed: int, is_present: bool, imperfections: Any, min_fraction: float = 0.0) -> dict[str, Any]:
    problem, thickness, rho_m = proximity_imperfections.simulate_problem(seed, is_present, imperfections, min_fraction)
    return evaluate_sample(problem, thickness, magnetization_of_sld(rho_m))


def iter_clean_rows(seeds: range, path: Path | None) -> Iterator[dict[str, Any]]:
    """Each row is appended to `path` as a line of JSON, and a rerun reads those that are there."""
    lines = path.read_text(encoding="utf-8").splitlines() if path and path.exists() else []
    stored = {row["seed"]: row for row in map(json.loads, lines)}
    with (path or Path(os.devnull)).open("a", encoding="utf-8") as stream:
        for seed in seeds:
            if seed not in stored:
                stored[seed] = {"seed": seed, **evaluate_imperfect(seed, seed % 2 == 1, [])}
                print(json.dumps(stored[seed]), file=stream, flush=True)
            yield stored[seed]


def evaluate_paper(seed: int) -> dict[str, Any]:
    return evaluate_sample(*proximity_samples.simulate_problem(seed, is_present=seed % 2 == 1))


def compute_reliability(probability: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """(3, bin): the mean probability, the fraction with a layer and the count, of each bin that has samples."""
    bins = np.minimum((probability * BIN_COUNT).astype(int), BIN_COUNT - 1)
    masks = [bins == index for index in np.unique(bins)]
    return np.array([(probability[mask].mean(), is_present[mask].mean(), mask.sum()) for mask in masks]).T


def compute_calibration_error(probability: np.ndarray, is_present: np.ndarray) -> float:
    predicted, observed, counts = compute_reliability(probability, is_present)
    return np.abs(predicted - observed) @ counts / counts.sum()


def plot_reliability(probability: np.ndarray, is_present: np.ndarray, path: Path) -> None:
    predicted, observed, counts = compute_reliability(probability, is_present)
    figure = Figure(figsize=(5, 6), layout="constrained")
    curve, histogram = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    curve.plot([0, 1], [0, 1], "k--", linewidth=0.8)
    curve.errorbar(predicted, observed, np.sqrt(predicted * (1 - predicted) / counts), fmt="o-", capsize=3)
    curve.set(ylabel="fraction with a layer (± 1σ)", title=f"{len(is_present)} simulated samples")
    histogram.hist(probability, np.linspace(0, 1, BIN_COUNT + 1), rwidth=0.9)
    histogram.set(xlabel="reported probability", ylabel="samples")
    figure.savefig(path, dpi=100)


def format_verdicts(table: Table, selection: Any = slice(None)) -> str:
    counts = Counter(table["verdict"][selection].tolist())
    return (
        f"{counts['present']} present, {counts['absent']} absent, {counts['undecided']} undecided "
        f"({table['is_misfit'][selection].sum()} for their residuals) of {counts.total()}"
    )


def print_calibration(table: Table) -> None:
    is_present, probability = table["thickness"] > 0, table["probability"]
    draws = np.random.default_rng(0).random((200, len(probability))) < probability
    noise_floor = np.mean([compute_calibration_error(probability, draw) for draw in draws])
    print(f"with a layer: {format_verdicts(table, is_present)}\nwithout: {format_verdicts(table, ~is_present)}")
    error = compute_calibration_error(probability, is_present)
    print(f"calibration error {error:.3f}; a perfect probability would have {noise_floor:.3f} from sampling noise")
    for name in "thickness", "magnetization", "product":
        print(f"95% intervals of the {name} contain the truth in {table[f'{name} covered'][is_present].mean():.1%}")
    ratio = table["product"] / table["limit"]
    for low, high in (0, 0.5), (0.5, 0.8), (0.8, 1.25), (1.25, 2), (2, np.inf):
        print(
            f"{low} to {high} detection limits: {format_verdicts(table, is_present & (low <= ratio) & (ratio < high))}"
        )
    print(f"median detection limit {np.median(table['limit']):.0f} emu/cm^3 A")


def print_recalls(table: Table) -> None:
    """At the paper's thresholds, with the samples weighted as its ranges weight them."""
    weights = np.where(table["thickness"] > 0, 1 - PAPER_ABSENT_FRACTION, PAPER_ABSENT_FRACTION)
    for name, threshold in PAPER_THRESHOLDS.items():
        # The optimal cutoff is the prior probability, which the mean posterior probability estimates without the truth.
        exceedance, is_above = table[f"{name} exceedance"], table[name] > threshold
        is_predicted = exceedance > np.average(exceedance, weights=weights)
        recalls = [np.average(is_predicted == flag, weights=weights * (is_above == flag)) for flag in (True, False)]
        print(f"{name} above {threshold}: balanced recall {np.mean(recalls):.3f}, from {np.round(recalls, 3)}")


def print_error_rates(name: str, seeds: range) -> None:
    table = build_table(evaluate_imperfect(seed, False, IMPERFECTIONS[name]) for seed in seeds)
    print(f"{name}, no layer: {format_verdicts(table)}", flush=True)
    layer_seeds = range(seeds.stop, seeds.stop + len(seeds) // 2)
    table = build_table(evaluate_imperfect(seed, True, IMPERFECTIONS[name], STRONG_FRACTION) for seed in layer_seeds)
    print(f"{name}, strong layer: {format_verdicts(table)}")
    print(f"  above twice the limit: {format_verdicts(table, table['product'] > 2 * table['limit'])}", flush=True)


def print_seed_dependence(seeds: range) -> None:
    """Each sample has a layer, and each imperfection with the probability 1/3."""
    pairs = []
    for seed in seeds:
        is_included = np.random.default_rng([seed, 1]).random(len(proximity_imperfections.MODELED)) < 1 / 3
        imperfections = list(compress(proximity_imperfections.MODELED, is_included))
        problem, _, _ = proximity_imperfections.simulate_problem(seed, True, imperfections)
        pairs.append([refl1d_ml.proximity(problem, "proximity", seed=index) for index in range(2)])
    changed = [pair for pair in pairs if pair[0].verdict != pair[1].verdict]
    unreported_count = sum(not any("another seed" in result.message for result in pair) for pair in changed)
    print(f"{len(changed)} of {len(pairs)} verdicts depend on the seed, {unreported_count} of them without a note")
    differences, errors = np.transpose(
        [
            (abs(first.log_odds - second.log_odds), np.hypot(first.log_odds_error, second.log_odds_error))
            for first, second in pairs
            if 0 < min(abs(first.log_odds), abs(second.log_odds)) < 10
        ]
    )
    print(
        f"{len(errors)} log odds within ±10 differ by {np.sqrt(np.mean(differences**2)):.2f} rms and at most "
        f"{differences.max():.2f}; in stated errors, by {np.sqrt(np.mean((differences / errors) ** 2)):.2f} rms and "
        f"at most {np.max(differences / errors):.1f}"
    )


def print_times(seeds: range) -> None:
    evaluate_paper(0)  # loads the kernels
    for name in "clean", "gradient", "interlayer", "mixed":
        seconds = [evaluate_imperfect(seed, seed % 2 == 1, IMPERFECTIONS.get(name, []))["seconds"] for seed in seeds]
        print(f"{name}: mean {np.mean(seconds):.2f} s of CPU time for fit and verdict", flush=True)
    print(f"paper: mean {np.mean([evaluate_paper(seed)['seconds'] for seed in seeds]):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=DEFAULT_COUNTS)
    parser.add_argument("--count", type=int)
    parser.add_argument("--first-seed", type=int, default=6_000_000, help="lower seeds were used for tuning")
    parser.add_argument("--only", nargs="+", choices=IMPERFECTIONS, default=list(IMPERFECTIONS))
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--results", type=Path, help="clean: a file of the verdicts so far, from which a rerun resumes")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + (arguments.count or DEFAULT_COUNTS[arguments.mode]))
    match arguments.mode:
        case "time":
            print_times(seeds)
        case "seeds":
            print_seed_dependence(seeds)
        case "imperfect":
            for name in arguments.only:
                print_error_rates(name, seeds)
        case "clean":
            table = build_table(iter_clean_rows(seeds, arguments.results))
            print_calibration(table)
            if arguments.plot:
                plot_reliability(table["probability"], table["thickness"] > 0, arguments.plot)
        case "paper":
            table = build_table(map(evaluate_paper, seeds))
            print_calibration(table)
            print_recalls(table)


if __name__ == "__main__":
    main()
