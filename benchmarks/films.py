"""Films on oxidized silicon: errors against the authors' fits of 150 real curves, thick films, and speed.

    python benchmarks/films.py [--mlreflect PYTHON] [--networks DIR] [--only real|thick]

PYTHON is the interpreter of an environment with mlreflect. DIR holds further film networks, such as the paper's recipe.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import refl1d_ml
from refl1d_ml.arrays import FloatArray
from refl1d_ml.learning import registry
from refl1d_ml.seeding.film import seeder as film

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from real_films import Measurement, iter_real_curves, predict_curves

NATIVE_OXIDE = {
    "Si_sld": 20.07 + 0.46j,
    "Si_roughness": 1,
    "SiOx_sld": 17.77 + 0.4j,
    "SiOx_thickness": 10,
    "SiOx_roughness": 2.5,
}


def fit_curves(curves: list[Measurement], fit_q_offset: bool = False, **options: Any) -> FloatArray:
    """(curve, 5): thickness, roughness, SLD, seconds and shift."""
    rows = []
    for curve in [curves[0], *curves]:  # The first fit loads the kernels and the network.
        problem, parameters = curve.build_problem(fit_q_offset)
        start_time = time.perf_counter()
        result = refl1d_ml.fit(problem, seed=0, train=False, **options)
        rows.append([*(p.value for p in parameters), time.perf_counter() - start_time, result.q_shift])
    return np.array(rows[1:], float)


def compare_methods(mlreflect: str | None, networks: list[registry.Entry]) -> None:
    curves = list(iter_real_curves())
    results = {f"{entry.card.name}, network alone": predict_curves(curves, entry) for entry in networks}
    results["refl1d_ml.fit"], results["refl1d_ml.fit, no network"] = fit_curves(curves), fit_curves(curves, net="none")
    if mlreflect:
        job = json.dumps([(curve.q.tolist(), curve.r.tolist()) for curve in curves])
        script = Path(__file__).with_name("films_mlreflect.py")
        output = subprocess.run([mlreflect, script], input=job, text=True, capture_output=True, check=True).stdout
        results |= {f"mlreflect, {name}": np.array(rows) for name, rows in json.loads(output.splitlines()[-1]).items()}

    print(f"{len(curves)} real curves: median errors, thickness errors over 10 Å, the largest, mean time")
    for name, rows in results.items():
        errors = np.abs(rows[:, :3] - [curve.true_values for curve in curves])
        thickness, roughness, rho = np.median(errors, axis=0)
        print(
            f"{name:36} {thickness:6.2f} Å {roughness:5.2f} Å {rho:5.2f}e-6/Å²  {np.sum(errors[:, 0] > 10):3} "
            f"{errors[:, 0].max():6.1f} Å {1e3 * rows[:, 3].mean():7.2f} ms"
        )


def iter_shifted_films(count: int) -> Iterator[tuple[Measurement, float]]:
    """Thick films simulated by refl1d with 3% noise, and their shifts: true Q = measured Q + shift."""
    rng, q = np.random.default_rng(0), np.linspace(0.02, 0.15, 109)
    for _ in range(count):
        shift, true_values = rng.uniform(-1e-3, 1e-3), rng.uniform([500, 2, 6], [1000, 30, 14])
        reference = NATIVE_OXIDE | dict(zip(("Film_thickness", "Film_roughness", "Film_sld"), true_values, strict=True))
        problem, parameters = Measurement("", q + shift, np.ones_like(q), reference).build_problem()
        for parameter, value in zip(parameters, true_values, strict=True):
            parameter.value = value
        problem.model_update()
        r = next(iter(problem.models)).reflectivity()[1] * (1 + 0.03 * rng.standard_normal(len(q)))
        yield Measurement("simulated", q, r, reference), shift


def measure_thick_films() -> None:
    """A fringe order is correct if the thickness is within half a fringe at the center of the Q range."""
    real = [curve for curve in iter_real_curves() if curve.sample == "PDIC8"]
    simulated, shifts = zip(*iter_shifted_films(100), strict=True)
    for fit_q_offset in (False, True):
        print("With a fitted q_offset" if fit_q_offset else "With no offset in the model")
        thickness, *_, shift = fit_curves(real, fit_q_offset)[0]
        print(f"  PDIC8: {thickness:.1f} Å (authors: {real[0].true_values[0]:.1f} Å), shift {shift:+.2e} 1/Å")
        rows = fit_curves(list(simulated), fit_q_offset)
        errors, shift_errors = (
            np.abs(rows[:, 0] - [curve.true_values[0] for curve in simulated]),
            np.abs(rows[:, 4] - shifts),
        )
        print(
            f"  {len(rows)} simulated: {np.sum(errors < np.pi / 0.085)} in the correct fringe order (worst "
            f"{errors.max():.1f} Å), {np.sum(shift_errors < 5e-5)} shifts within 5e-5 1/Å "
            f"(median {np.median(shift_errors):.1e}, worst {shift_errors.max():.1e}), "
            f"{1e3 * rows[:, 3].mean():.1f} ms each"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mlreflect", metavar="PYTHON")
    parser.add_argument("--networks", metavar="DIR")
    parser.add_argument("--only", choices=("real", "thick"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_directory:
        os.environ["REFL1D_ML_HOME"] = arguments.networks or empty_directory
        networks = registry.list_entries("regressor", film.STRUCTURE)[::-1]
        os.environ["REFL1D_ML_HOME"] = empty_directory  # Fits use the bundled network.
        if arguments.only != "thick":
            compare_methods(arguments.mlreflect, networks)
        if arguments.only != "real":
            measure_thick_films()


if __name__ == "__main__":
    main()
