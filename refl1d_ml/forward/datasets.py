"""The measured data of a problem."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem
from refl1d.experiment import ExperimentBase

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.compat import get_models


@dataclass(frozen=True, eq=False)
class Dataset:
    """One curve or spin cross-section, sorted by Q."""

    probe: Any  # the component probe that it was read from
    model_index: int
    cross_section: int | None  # index into mm, mp, pm, pp
    q: FloatArray  # (datum,) 1/Å, with any fitted offset at the middle of its range
    dq: FloatArray  # 1σ
    r: FloatArray
    dr: FloatArray
    weight: float  # of its model's residuals
    is_logarithmic: bool  # whether its residual is ln(R / theory) R / dR
    data_slice: slice  # its indices along an evaluator's data axis
    reference_indices: IntArray  # (datum,) its indices in `problem.residuals()`


def get_component_probes(probe: Any) -> list[tuple[int | None, Any]]:
    """The single-curve probes within `probe`, in the order of refl1d's residuals, each with its cross-section."""
    if probe.polarized:
        return [(index, component) for index, component in enumerate(probe.xs) if component is not None]
    return [(None, component) for component in getattr(probe, "probes", [probe])]


def get_component_experiments(model: Any) -> list[Any]:
    """The single-sample experiments within `model`."""
    return list(getattr(model, "parts", [model]))


def get_probe_array(probe: Any, name: str) -> FloatArray:
    """(datum,): Q, dQ, R or dR of a single-curve probe."""
    return np.broadcast_to(np.asarray(getattr(probe, name), float), np.shape(probe.Q))


def is_reflectometry(problem: Any) -> bool:
    return isinstance(problem, FitProblem) and all(isinstance(model, ExperimentBase) for model in get_models(problem))


def read_datasets(problem: FitProblem) -> list[Dataset]:
    datasets: list[Dataset] = []
    start = 0
    for index, (model, weight) in enumerate(zip(problem.models, problem.weights, strict=True)):
        is_logarithmic = getattr(model, "log_residuals", False)
        for cross_section, probe in get_component_probes(model.probe):
            order = np.argsort(probe.Q, kind="stable")
            q, dq, r, dr = (get_probe_array(probe, name)[order] for name in ("Q", "dQ", "R", "dR"))
            indices = slice(start, start + len(q)), start + order
            datasets.append(Dataset(probe, index, cross_section, q, dq, r, dr, float(weight), is_logarithmic, *indices))
            start += len(q)
    return datasets
