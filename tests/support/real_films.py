"""The real curves of organic films, with the authors' fits."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from refl1d.names import SLD, FitProblem, QProbe, air

import refl1d_ml
from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.learning import registry, runtime
from refl1d_ml.seeding.film import seeder as film

DATA_PATH = Path(__file__).resolve().parents[3] / "shared/films/organic_films.h5"


@dataclass(frozen=True)
class Measurement:
    sample: str
    q: FloatArray
    r: FloatArray
    reference: dict[str, Any]

    @property
    def true_values(self) -> FloatArray:
        return np.real([self.reference[f"Film_{name}"] for name in ("thickness", "roughness", "sld")])

    def build_problem(self, fit_q_offset: bool = False) -> tuple[FitProblem, list[Any]]:
        """The problem with this curve's substrate and the paper's ranges, and the film's three parameters."""
        reference = self.reference
        silicon, oxide = (
            SLD(n, rho=reference[f"{n}_sld"].real, irho=reference[f"{n}_sld"].imag) for n in ("Si", "SiOx")
        )
        layer = SLD("film", rho=7)(500, 10)
        parameters = [layer.thickness.range(20, 1000), layer.interface.range(0, 100), layer.material.rho.range(1, 14)]
        sample = (
            silicon(0, reference["Si_roughness"])
            | oxide(reference["SiOx_thickness"], reference["SiOx_roughness"])
            | layer
            | air
        )
        probe = QProbe(self.q, np.zeros_like(self.q), R=self.r, dR=0.1 * self.r)
        if fit_q_offset:
            probe = refl1d_ml.with_q_offset(probe)
            probe.q_offset.range(-1.2e-3, 1.2e-3)
        experiment = refl1d_ml.LogExperiment(sample=sample, probe=probe)
        return FitProblem(experiment, constraints=[layer.interface <= layer.thickness / 2]), parameters


def iter_real_curves() -> Iterator[Measurement]:
    with h5py.File(DATA_PATH) as file:
        for name, group in file.items():
            q, curves = group["experiment/q"][()], np.atleast_2d(group["experiment/data"][()])
            fits = {key: np.broadcast_to(value[()], len(curves)) for key, value in group["fit"].items()}
            is_in_range = (q >= 0.02) & (q <= 0.15)
            for row, r in enumerate(curves):
                if fits["Film_thickness"][row] >= 20:
                    yield Measurement(
                        name, q[is_in_range], r[is_in_range], {key: column[row].item() for key, column in fits.items()}
                    )


def predict_curves(curves: list[Measurement], entry: registry.Entry) -> FloatArray:
    """(curve, 4): the point estimate, without the Q shift scan, and its seconds."""
    network, rows = runtime.load(entry), []
    for curve in curves:
        evaluator = build_evaluator(curve.build_problem()[0])
        start_time = time.perf_counter()
        film_problem = film.FilmProblem.from_evaluator(evaluator)
        point = film_problem.build_seeder(network).point_estimate
        rows.append([*film_problem.compute_quantities(point[None])[0, :3], time.perf_counter() - start_time])
    return np.array(rows)
