"""`build_model` on simulated curves, and on real ones.

    python benchmarks/selection.py real [--seed 0]
    python benchmarks/selection.py simulated [--count 200] [--first-seed 3000]
    python benchmarks/selection.py films [--step 1] [--tuning]
    python benchmarks/selection.py command

`command` times the whole command against DE on the known model, and ends in about a minute.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from bumps.fitproblem import load_problem
from common import PROBLEM_DIRECTORY, print_table, time_call
from refl1d.names import SLD, Experiment, QProbe, Stack, air

import refl1d_ml
from refl1d_ml.inference.hypothesis import compare_hypotheses
from refl1d_ml.selection.candidate import Candidate
from refl1d_ml.selection.specification import derive_specification
from refl1d_ml.selection.template import Layer

FILMS = PROBLEM_DIRECTORY.parent / "films" / "organic_films.h5"
SAMPLES = PROBLEM_DIRECTORY.parent / "samples"
TUNING_REMAINDERS = (0, 4)  # of a film's index modulo 5


def simulate_curve(seed: int, path: Path, point_count: int = 0) -> tuple[str, dict[str, float]]:
    """Write a curve of seed % 5 layers on silicon in air. Returns its radiation and its true values by name."""
    rng, layer_count = np.random.default_rng(seed), seed % 5
    radiation = "xray" if rng.random() < 0.4 else "neutron"
    thicknesses = np.exp(rng.uniform(np.log(15), np.log(400), layer_count))
    limits = np.minimum(np.append(thicknesses, np.inf), np.append(np.inf, thicknesses))
    roughnesses = rng.uniform(1, np.minimum(limits / 3, 10))
    slds = rng.uniform(*((5, 60) if radiation == "xray" else (-1, 9)), layer_count)
    absorptions = slds * rng.uniform(0, 0.08, layer_count) * (radiation == "xray")
    substrate = SLD("Si", rho=20.062, irho=0.4573) if radiation == "xray" else SLD("Si", rho=2.0737)
    values, slabs = {"substrate roughness": roughnesses[0]}, []
    for index, row in enumerate(zip(thicknesses, roughnesses[1:], slds, absorptions, strict=True), 1):
        values |= {
            f"layer {index} {key}": x for key, x in zip(("thickness", "roughness", "rho", "irho"), row, strict=True)
        }
        slabs.append(SLD(f"layer {index}", *row[2:])(*row[:2]))
    random_count = int(rng.integers(100, 400))
    point_count = point_count or random_count
    if radiation == "xray":
        q = np.linspace(0.015, rng.uniform(0.3, 0.5), point_count)
        dq = np.full(point_count, 3e-4)
    else:
        q = np.geomspace(0.007, rng.uniform(0.15, 0.3), point_count)
        dq = q * rng.uniform(0.02, 0.06) / 2.355
    values |= {"intensity": rng.uniform(0.9, 1.1), "background": 10 ** rng.uniform(-7.5, -6)}
    probe = QProbe(q, dq, intensity=values["intensity"], background=values["background"])
    refl1d_ml.oversample_probe(probe)
    theory = Experiment(sample=Stack([substrate(0, roughnesses[0]), *slabs, air]), probe=probe).reflectivity()[1]
    dr = np.hypot(rng.uniform(0.01, 0.04) * theory, np.sqrt(theory * 10 ** rng.uniform(-9, -7.5)))
    np.savetxt(path, np.column_stack([q, rng.normal(theory, dr), dr, dq]))
    return radiation, values


def integrate_true_stack(path: Path, radiation: str, values: dict[str, float]) -> float:
    """The log evidence of the true number of layers under the same priors, from a fit that starts at the truth.

    A range that excludes the truth is widened, so that such a range is a failure.
    """
    template = derive_specification([path], ["Si"], [], radiation, [], [{"FWHM": False}]).template
    ranges, rng = dict(template.free_layer.quantities), np.random.default_rng(0)
    for quantity in "thickness", "rho":
        highest = max((value for name, value in values.items() if name.endswith(quantity)), default=0)
        ranges[quantity] = ranges[quantity]._replace(high=max(ranges[quantity].high, round(1.2 * highest)))
    count = sum(name.endswith("thickness") for name in values)
    template = replace(template, free_layer=Layer("layer", ranges), layer_count=count)
    candidate = Candidate("truth", template, None, rng, 1)
    candidate.try_minima(candidate.make_points({name: np.array([value]) for name, value in values.items()}))
    candidate.select_terms()
    return compare_hypotheses([candidate], rng)[0].log_evidence


def run_simulated(directory: Path, count: int, first_seed: int) -> None:
    rows = []
    for seed in range(first_seed, first_seed + count):
        radiation, values = simulate_curve(seed, path := directory / "curve.txt")
        start_time = time.process_time()
        model = refl1d_ml.build_model(path, "Si", radiation=radiation, FWHM=False, seed=0, threads=1)
        seconds, interval = time.process_time() - start_time, model.comparison.total_thickness
        difference = model.result.log_evidence - integrate_true_stack(path, radiation, values)
        total = sum(value for name, value in values.items() if name.endswith("thickness"))
        is_covered = interval.low - 1 <= total <= interval.high + 1
        rows.append((seed % 5, model.layer_count, difference, is_covered, model.is_resolved, seconds))
        print(
            f"{seed} {radiation}, {model.comparison.best.name}: chisq {model.result.chisq:.3g}, {difference:+.1f},",
            f"{interval.low:.0f} to {interval.high:.0f} for {total:.0f} Å, {seconds:.1f} s",
            flush=True,
        )
    true_counts, counts, differences, is_covered, is_resolved, times = np.array(rows).T
    header = ["Curves", "Evidence within 1 or above", "More layers", "Same number", "Thickness covered", "Resolved"]
    flags = [differences > -1, counts > true_counts, counts == true_counts, is_covered, is_resolved]
    print_table([*header, "Median CPU s"], [[count, *map(np.count_nonzero, flags), f"{np.median(times):.1f}"]])


def run_films(directory: Path, step: int, is_tuning: bool) -> None:
    """The total thickness against the authors' film plus oxide, and the layers above any oxide against their film."""
    curves = []
    with h5py.File(FILMS) as file:
        for name, group in file.items():
            q, table = group["experiment/q"][()], np.atleast_2d(group["experiment/data"][()])
            fits = [np.broadcast_to(group[f"fit/{key}_thickness"][()], len(table)) for key in ("Film", "SiOx")]
            curves += [(name, q, *row) for row in zip(table, *fits, strict=True) if row[1] >= 20]
    indices = [index for index in range(len(curves)) if (index % 5 in TUNING_REMAINDERS) == is_tuning]
    errors = []
    for index in indices[::step]:
        name, q, r, film, oxide = curves[index]
        np.savetxt(path := directory / "curve.txt", np.column_stack([q, r]))
        model = refl1d_ml.build_model(path, "Si", radiation="xray", seed=0, threads=1)
        values = dict(zip(model.result.labels, model.result.x, strict=True))
        thickness = sum(value for label, value in values.items() if re.fullmatch(r"layer \d thickness", label))
        total = next(iter(model.problem.models)).sample.thickness.value
        errors.append([total / (film + oxide) - 1, thickness / film - 1])
        print(index, name, model.comparison.best.name, f"{total:.1f} for {film:.1f} + {oxide:.1f}", flush=True)
    totals, films = np.abs(errors).T
    header = ["Curves", "Median error in total thickness", "90th percentile", "Largest", "Median error of the film"]
    figures = [*np.percentile(totals, [50, 90, 100]), np.median(films)]
    print_table(header, [[len(errors), *(f"{figure:.1%}" for figure in figures)]])


def run_real(directory: Path, seed: int) -> None:
    """The command on each real sample, against the total thickness of its reference fit."""
    rows = []
    for index, sample in enumerate(json.loads((SAMPLES / "samples.json").read_text())):
        output_directory, start_time = directory / str(index), sum(os.times()[2:4])
        command = [Path(sys.executable).with_name("refl1d-ml"), "fit", *sample["files"], *sample["arguments"]]
        command += [
            *(f"--spin={spin}" for spin in sample.get("spins", [])),
            f"--seed={seed}",
            f"--out={output_directory}",
        ]
        subprocess.run(command, cwd=SAMPLES, check=True, capture_output=True)
        seconds, record = (
            sum(os.times()[2:4]) - start_time,
            json.loads((output_directory / "comparison.json").read_text()),
        )
        total = next(iter(load_problem(output_directory / "model.py").models)).sample.thickness.value
        expected, tolerance = sample["reference"]["total_thickness"], sample["reference"]["tolerance"]
        interval, is_right = record["total_thickness"], abs(total - expected) <= tolerance
        is_flagged = (
            not record["is_resolved"] or interval["low"] - tolerance <= expected <= interval["high"] + tolerance
        )
        rows.append((is_right, not (is_right or is_flagged), is_right and not record["is_resolved"], seconds))
        print(
            f"{sample['name']}, {record['best']}: {total:.0f} ({interval['low']:.0f} to {interval['high']:.0f}) for",
            f"{expected:.0f} ± {tolerance} Å{'' if record['is_resolved'] else ', not resolved'}, {seconds:.1f} s",
            flush=True,
        )
    *flags, times = np.array(rows).T
    header = ["Samples", "Right", "Wrong without saying so", "Right but not resolved", "Median CPU s", "Slowest"]
    print_table(header, [[len(rows), *map(np.count_nonzero, flags), f"{np.median(times):.1f}", f"{times.max():.1f}"]])


def time_commands(directory: Path) -> None:
    programs = Path(sys.executable).parent
    curve = [PROBLEM_DIRECTORY / "data/c_PLP0011859_q.txt", "--substrate", "Si", "--ambient", "D2O", "--out", directory]
    simulate_curve(1002, path := directory / "curve.txt", point_count=500)
    de_options = ["--fit=de", "--batch", "--parallel=0", f"--session={directory / 'session.h5'}"]
    commands = {
        "warm-up": [programs / "refl1d-ml", "fit", path, "--substrate", "Si", "--out", directory],
        "refl1d-ml fit, 500 simulated points": [
            programs / "refl1d-ml",
            "fit",
            path,
            "--substrate",
            "Si",
            "--out",
            directory,
        ],
        "refl1d-ml fit, polymer film": [programs / "refl1d-ml", "fit", *curve],
        "DE, polymer_film.py": [programs / "refl1d", PROBLEM_DIRECTORY / "polymer_film.py", *de_options],
    }
    rows = [
        (name, f"{time_call(subprocess.run, command, check=True, capture_output=True)[0]:.1f}")
        for name, command in commands.items()
    ]
    print_table(["Command", "Seconds"], rows[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["real", "simulated", "films", "command"])
    parser.add_argument("--seed", type=int, default=0, help="of the search, for the real samples")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=3000, help="those below 3000 were used for tuning")
    parser.add_argument("--step", type=int, default=1, help="use every STEP-th film")
    parser.add_argument(
        "--tuning", action="store_true", help="the 60 films that were used for tuning, not the other 90"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.mode == "real":
            run_real(Path(name), arguments.seed)
        elif arguments.mode == "simulated":
            run_simulated(Path(name), arguments.count, arguments.first_seed)
        elif arguments.mode == "films":
            run_films(Path(name), arguments.step, arguments.tuning)
        else:
            time_commands(Path(name))
