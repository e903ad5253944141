"""Instrument errors that several cross-sections share: the resolution's width, the alignment and the footprint.

Every curve of a posterior lies within the noise of the data, so the change that such an error makes is nearly the same
for all of them. It is computed once, as a basis whose coefficients are standard normal. Each term raises the detection
limit, so those of gross errors are included only if the data indicate them.
"""

from collections.abc import Collection, Iterable
from copy import copy
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.compat import compute_unsmeared_reflectivity
from refl1d_ml.fitting.resolution_checks import oversample_problem, preserve_probes
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import preserve_parameter_values

RESOLUTION_FACTORS = (1.0, 0.8, 1.25)  # on dQ
GROSS_RESOLUTION_FACTORS = (1 / 2.355, 1.7, 2.355)  # 2.355 confuses σ with the FWHM
Q_OFFSET_STD = 1e-4  # 1/Å, of each cross-section
MODEL_Q_OFFSET_STD = 3e-4
Q_SCALE_STD = 0.005  # relative: a misaligned sample in time of flight, or a wrong wavelength
# A sample intercepts the fraction min(Q / Q0, 1) of the beam, so a wrong correction changes ln R by ramps in ln Q.
FOOTPRINT_RAMP_EDGES = np.geomspace(0.005, 0.05, 3)  # 1/Å
GROSS_FOOTPRINT_RAMP_EDGES = np.geomspace(0.005, 0.05, 60)
FOOTPRINT_STD = 0.03  # the height of each ramp


class GrossError(StrEnum):
    RESOLUTION = "a resolution that is far from the stated one"
    FOOTPRINT = "a wrong footprint correction"


class ErrorBasis(NamedTuple):
    reflectivity: FloatArray  # (datum,) at which the basis was computed
    changes: dict[GrossError | None, FloatArray]  # (term, datum) of R, for a coefficient of 1; None is always included

    def select(self, kinds: Collection[GrossError]) -> ErrorBasis:
        return self._replace(changes={kind: self.changes[kind] for kind in (None, *kinds)})

    @property
    def gross_errors(self) -> list[GrossError]:
        return [kind for kind in self.changes if kind]


def build_error_basis(evaluator: Evaluator, point: FloatArray) -> ErrorBasis:
    """Each model has its own terms. `point` should fit the data."""
    datasets = evaluator.datasets
    q = np.concatenate([dataset.q for dataset in datasets])
    log_q = np.log(np.maximum(np.abs(q), 1e-4))
    dataset_indices = np.repeat(np.arange(len(datasets)), [len(dataset.q) for dataset in datasets])
    model_indices = np.array([dataset.model_index for dataset in datasets])[dataset_indices]
    below, r, above = _compute_shifted_curves(evaluator, point, np.array([-1, 0, 1]) * Q_OFFSET_STD)
    slope = (above - below) / (2 * Q_OFFSET_STD)
    nominal, narrower, wider = _compute_smeared_curves(evaluator, point, RESOLUTION_FACTORS, is_converged=False)
    factors = RESOLUTION_FACTORS + GROSS_RESOLUTION_FACTORS
    # The first is the error of refl1d's integral, which by default has nodes only at the measured Q.
    integration_error, *gross = _compute_smeared_curves(evaluator, point, factors, is_converged=True) - r

    def compute_ramps(edges: FloatArray) -> FloatArray:
        widths = np.diff(np.log(edges))[:, None]
        ramps = np.clip((np.log(edges[1:, None]) - log_q) / widths, 0, 1)
        return FOOTPRINT_STD * r * ramps

    def split_terms(terms: Iterable[FloatArray], indices: IntArray) -> FloatArray:
        """A copy of each term for each value of `indices` (datum,), unless it is zero there."""
        copies = np.nan_to_num([term * (indices == index) for term in terms for index in np.unique(indices)])
        return copies[copies.any(axis=1)]

    ordinary = [narrower - nominal, wider - nominal, integration_error, Q_SCALE_STD * q * slope]
    if evaluator.fallback_reason or model_indices.any():  # otherwise the Q shift coordinate is the model's offset
        ordinary.append(MODEL_Q_OFFSET_STD * slope)
    tilt = (log_q - np.median(log_q)) * (wider - nominal)  # a wrong dependence of the resolution on Q
    changes: dict[GrossError | None, FloatArray] = {
        None: np.vstack(
            [
                split_terms([*ordinary, *compute_ramps(FOOTPRINT_RAMP_EDGES)], model_indices),
                split_terms([(below - r) / np.sqrt(2), (above - r) / np.sqrt(2)], dataset_indices),
            ]
        ),
        GrossError.RESOLUTION: split_terms([*gross, tilt], model_indices),
        GrossError.FOOTPRINT: split_terms(compute_ramps(GROSS_FOOTPRINT_RAMP_EDGES), model_indices),
    }
    return ErrorBasis(np.nan_to_num(r), {kind: terms for kind, terms in changes.items() if len(terms) or not kind})


def _compute_shifted_curves(evaluator: Evaluator, point: FloatArray, shifts: FloatArray) -> FloatArray:
    """(shift, datum): R at Q + shift."""
    space = evaluator.space
    if not evaluator.fallback_reason:
        points = space.with_q_shift(np.tile(point, (len(shifts), 1)), space.get_q_shift(point) + shifts)
        return evaluator.compute_reflectivity(points).astype(float)
    (r,) = evaluator.compute_reflectivity(point[None])  # refl1d's evaluator has no Q shift
    return np.hstack([np.interp(d.q + shifts[:, None], d.q, r[d.data_slice]) for d in evaluator.datasets])


def _compute_smeared_curves(
    evaluator: Evaluator, point: FloatArray, factors: Iterable[float], is_converged: bool
) -> FloatArray:
    """(factor, datum): refl1d's R with dQ multiplied by each factor, on an oversampled grid if `is_converged`."""
    problem, values, curves = evaluator.problem, evaluator.space.denormalize(point), []
    with preserve_parameter_values(problem), preserve_probes(problem):
        problem.setp(values)
        if is_converged:
            oversample_problem(problem, values)
        for model_index, model in enumerate(problem.models):  # iterating sets each model's free variables
            nodes, reflectivity = compute_unsmeared_reflectivity(model)
            for dataset in (item for item in evaluator.datasets if item.model_index == model_index):
                probe = dataset.probe
                r = reflectivity if dataset.cross_section is None else reflectivity[dataset.cross_section]
                shifted_nodes = nodes - evaluator.space.get_q_shift(point) * (-1 if probe.back_reflectivity else 1)
                rows = [_scale_resolution(probe, factor).apply_beam(shifted_nodes, r)[1] for factor in factors]
                curves.append(np.array(rows)[:, np.argsort(probe.Q, kind="stable")])
    return np.hstack(curves)


def _scale_resolution(probe: Any, factor: float) -> Any:
    scaled = copy(probe)
    # The `dQ` of a probe with angles includes `sample_broadening` when it is read, but not when it is set.
    scaled.dQ = factor * getattr(probe, "dQo", probe.dQ)
    return scaled
