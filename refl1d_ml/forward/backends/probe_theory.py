"""refl1d's own resolution, applied to the kernels' R at the nodes that the probes have now."""

from dataclasses import replace
from typing import Any

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import get_models
from refl1d_ml.forward.backends.kernels.passes import compute_beam_outputs
from refl1d_ml.forward.tables import ModelTables


def compute_probe_theory(problem: Any, tables: ModelTables, point: FloatArray) -> FloatArray:
    """(datum,). The problem's parameters must be at `point`, since they move the nodes."""
    values, tangents = tables.program.run(point[None])
    signs = [-1 if model.probe.back_reflectivity else 1 for model in get_models(problem)]
    # Iterating over `problem.models` sets each model's free variables.
    nodes = [np.unique(sign * model.probe.calc_Q) for sign, model in zip(signs, problem.models, strict=True)]
    owners = [beam.detectors[0].dataset.model_index for beam in tables.beams]
    beams = [
        replace(beam, nodes=nodes[owner] - values[0, beam.shift], slopes=np.zeros(len(nodes[owner])))
        for beam, owner in zip(tables.beams, owners, strict=True)
    ]
    outputs = compute_beam_outputs(tables, beams, values, tangents)
    theory = np.empty(sum(len(detector.q) for beam in beams for detector in beam.detectors))
    for model_index, _ in enumerate(problem.models):
        for beam, owner, curves in zip(beams, owners, outputs, strict=True):
            for detector in beam.detectors if owner == model_index else ():
                dataset, reflectivity = detector.dataset, curves[detector.output, :, 0]
                theory[dataset.data_slice] = dataset.probe.apply_beam(signs[owner] * nodes[owner], reflectivity)[1][
                    dataset.reference_indices - dataset.reference_indices.min()
                ]
    return theory
