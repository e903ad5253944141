"""The kernels in place of refl1d's own, on the slabs that refl1d renders, so that the cost has refl1d's steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from refl1d_ml import compat
from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.backends.kernels import parratt_polarized, parratt_scalar
from refl1d_ml.forward.backends.kernels.parratt_common import PACKED_PASS, PACKED_SLAB
from refl1d_ml.forward.backends.kernels.passes import allocate_workspace
from refl1d_ml.forward.datasets import get_component_experiments
from refl1d_ml.forward.tables import SLAB
from refl1d_ml.forward.translate.polarization import CROSS_SECTIONS, UP, IncidentStack, build_incident_stacks
from refl1d_ml.forward.translate.slabs import Moment, Slab
from refl1d_ml.numerics.simd import allocate_aligned, round_up_to_simd_width

FIELD_COUNT = SLAB.itemsize // 4


@contextmanager
def replace_reference_kernels(problem: Any) -> Iterator[None]:
    """For a problem that the compiled evaluator supports. Its cost then has the rounding errors of float32."""
    experiments = [item for model in compat.get_models(problem) for item in get_component_experiments(model)]
    try:
        for experiment in experiments:
            compat.set_amplitude_function(experiment, _compute_magnitudes)
        yield
    finally:
        for experiment in experiments:
            compat.set_amplitude_function(experiment, None)
        problem.model_update()


def _compute_magnitudes(experiment: Any) -> tuple[FloatArray, FloatArray]:
    """Q, and the magnitude of the amplitude; for a magnetic sample, (cross-section, Q)."""
    rendered, probe = compat.render_sample(experiment), experiment.probe
    widths, roughness, rhos, irhos = compat.get_rendered_slabs(rendered).tolist()
    moments, field = [Moment()] * len(widths), None
    if rendered.ismagnetic:
        moments = list(map(Moment, rendered.rhoM.tolist(), rendered.thetaM.tolist(), strict=True))
        field = float(probe.Aguide), float(probe.H)
    slabs, q = list(map(Slab, widths, roughness, rhos, irhos, moments, strict=True)), probe.calc_Q
    curves = np.zeros((len(CROSS_SECTIONS), len(q)))
    for is_back_reflection in set((q < 0).tolist()):
        is_selected = (q < 0) == is_back_reflection
        for stack in build_incident_stacks(slabs, is_back_reflection, field):
            elements = _compute_reflectivity(stack, np.abs(q[is_selected]))
            for spins, element in stack.outputs.items():
                curves[CROSS_SECTIONS.index(spins), is_selected] = elements[element]
    return q, np.sqrt(curves if field else curves[CROSS_SECTIONS.index((UP, UP))])


def _compute_reflectivity(stack: IncidentStack, q: FloatArray) -> FloatArray:
    """(reflected spin, incident spin, Q). Each value has a slot of its own, after those of 0 and 1."""
    slab_count, node_count = len(stack.rows), round_up_to_simd_width(len(q))
    rows: list[list[Any]] = [[0.0, 1.0], *stack.rows]
    values = np.array([[*row, *[0.0] * (FIELD_COUNT - len(row))] for row in rows]).reshape(1, -1)
    slabs, passes = np.zeros(slab_count + 2, PACKED_SLAB), np.zeros(1, PACKED_PASS)
    slabs[list(SLAB.names or ())][:slab_count] = np.arange(FIELD_COUNT, values.size, dtype=np.int32).view(SLAB)
    passes["bottom"], passes["stop"], passes["weight"] = slab_count - 1, node_count, 1
    passes["output"] = node_count * np.arange(4).reshape(2, 2)
    nodes, out = allocate_aligned((2, node_count)), allocate_aligned((1, 1, 4 * node_count))
    nodes[0] = np.resize(q, node_count)
    module = parratt_polarized if stack.is_canted else parratt_scalar
    workspace = allocate_workspace(len(slabs), stack.is_canted)
    tangents = np.zeros((1, 1)), np.zeros(values.size + 1, np.int32), np.zeros(1, np.int32)
    # `slices` selects the variant of the kernel that graded layers have already compiled.
    module.add_reflectivity(values, tangents, passes, slabs, slabs, nodes, workspace, out)
    return out.reshape(2, 2, node_count)[:, :, : len(q)]
