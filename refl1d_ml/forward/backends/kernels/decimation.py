"""Selects, from a dense grid of nodes, the few from which interpolation reproduces refl1d's theory.

The initial spacing follows from the thickest stack and the critical edges that the ranges allow. It is then reduced
wherever the theory of a sample point has too large an error, which covers resonances that no simple rule predicts.
"""

import math

import numpy as np
from scipy.sparse import csr_array

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.forward.backends.kernels.resolution import Resolution
from refl1d_ml.forward.backends.kernels.resolution_weights import STENCIL_SIZE, fill_interpolation
from refl1d_ml.forward.parameter_space import MAX_Q_SHIFT
from refl1d_ml.forward.tables import FOUR_PI, ModelTables, QGrid

# A grid is decimated if it has more nodes than this, or than this multiple of the data.
MAX_NODE_COUNT = 600
MAX_NODES_PER_DATUM = 2.5
CHECKED_POINT_COUNT = 24
# The permitted error is this fraction of the relative error bar, which is first clipped to these limits.
ERROR_BAR_FRACTION = 0.1
RELATIVE_ERROR_LIMITS = (0.003, 0.02)
# Radians between nodes, where the resolution does not average the fringes. The narrower it is, the deeper the minima.
FRINGE_PHASE_LIMITS = (0.2, 1.2)
MAX_RELATIVE_STEP = 0.15
EDGE_STEP = 0.15  # of σ, which keeps the error of the edge's square root below 0.4%
STEP_GRADIENT = 0.3  # the spacing changes slowly, so that no stencil spans a critical edge
MAX_ITERATIONS = 8


def is_dense(beam: QGrid) -> bool:
    data_count = max(len(detector.q) for detector in beam.detectors)
    return len(beam.nodes) > min(MAX_NODE_COUNT, MAX_NODES_PER_DATUM * data_count * len(beam.detectors))


def _list_stacks(tables: ModelTables, beam_index: int) -> list[RecordArray]:
    passes = tables.passes[tables.passes["beam"] == beam_index]
    return [tables.slabs[record["top"] : record["bottom"] + 1] for record in passes]


def find_max_thickness(tables: ModelTables, beam_index: int) -> float:
    """In Å, of the beam's stacks over the ranges."""
    stacks, values = _list_stacks(tables, beam_index), tables.sample_values
    return float(max(np.nanmax(values[:, stack["thickness"]].sum(axis=1), initial=1.0) for stack in stacks))


def estimate_steps(tables: ModelTables, beam_index: int, beam: QGrid, resolutions: list[Resolution]) -> FloatArray:
    """(node,): the initial spacing in 1/Å."""
    nodes, values = beam.nodes, tables.sample_values
    slabs, thickness = _list_stacks(tables, beam_index), find_max_thickness(tables, beam_index)
    sigma = np.full(len(nodes), np.inf)
    for item in resolutions:
        order = np.argsort(item.q)
        sigma = np.minimum(sigma, np.interp(nodes, item.q[order], item.widths[0, order]) * (item.shape == "normal"))
    # Fringes that the resolution removes only need to be sampled without aliasing.
    smeared_steps = np.minimum(sigma / 2, 2 * math.pi * sigma / (thickness * sigma + 4))
    phases = np.clip(1.5 * np.cbrt(thickness * sigma), *FRINGE_PHASE_LIMITS)
    steps = np.minimum(np.maximum(phases / thickness, smeared_steps), MAX_RELATIVE_STEP * np.abs(nodes))

    # R has a branch point at the critical edge of the backing, so the nodes are densest there.
    potentials = {slot for item in slabs for slot in item["potential"][-1].tolist()}
    for slot in potentials:
        if (has_edge := values[:, slot] > 0).any():
            edges, samples = 2 * np.sqrt(FOUR_PI * values[has_edge, slot]), values[has_edge]
            edges -= samples[:, beam.shift] + samples[:, beam.angle] * np.interp(edges, nodes, beam.slopes)
            low, high = edges.min() if has_edge.all() else 0.0, edges.max()
            start, stop = np.searchsorted(nodes, [low, high])
            zone = slice(max(start - 1, 0), stop + 1)
            steps[zone] = np.minimum(steps[zone], EDGE_STEP * sigma[zone])
            is_near = (low - MAX_Q_SHIFT < nodes) & (nodes < high + MAX_Q_SHIFT)
            steps[is_near] = np.minimum(steps, sigma)[is_near]
    return steps


def decimate_nodes(
    beam: QGrid, resolutions: list[Resolution], steps: FloatArray, reflectivity: FloatArray, refinement: int
) -> tuple[IntArray, csr_array]:
    """The indices of the selected nodes, and the matrix (node, selected node) that interpolates R from them.

    `reflectivity` is (output, node, point) at the first sample points, of which the first is the center.
    """
    nodes, checks = beam.nodes, []
    for detector, resolution in zip(beam.detectors, resolutions, strict=True):
        first, last = resolution.find_support(nodes, 0)
        # Data that are closer than σ have nearly the same error, so one of them is checked.
        distances = np.fmin(np.abs(np.diff(resolution.q, prepend=-np.inf)) / resolution.widths[0], 1)
        rows = np.flatnonzero(np.diff(np.floor(distances.cumsum()), prepend=0))
        matrix, curves = resolution.build_matrix(nodes, 0, rows), reflectivity[detector.output]
        errors, data = np.abs(detector.dataset.dr[rows, None]), np.abs(detector.dataset.r[rows, None])
        relative_errors = np.clip(errors / np.maximum(data, 1e-300), *RELATIVE_ERROR_LIMITS)
        theory = matrix @ curves
        tolerance = (
            ERROR_BAR_FRACTION / 2**refinement * np.maximum(relative_errors * theory, 0.01 * errors * relative_errors)
        )
        tolerance[:, 0] /= 3
        checks.append((matrix, curves, theory, tolerance, first[rows], last[rows]))

    steps, ramp = steps / 1.5**refinement, STEP_GRADIENT * nodes
    for iteration in range(MAX_ITERATIONS):
        steps = np.minimum(
            np.minimum.accumulate(steps - ramp) + ramp, np.minimum.accumulate((steps + ramp)[::-1])[::-1] - ramp
        )
        selected, interpolation = build_interpolation(nodes, steps)
        factors = np.ones(len(nodes))
        for matrix, curves, theory, tolerance, first, last in checks:
            errors = np.abs(matrix @ (interpolation @ curves[selected]) - theory) / tolerance
            excess = np.fmax.reduce(errors, axis=1)
            for row in np.flatnonzero(excess > 1).tolist():
                factor = max(0.85 * excess[row] ** -0.2, 0.4) if iteration < MAX_ITERATIONS - 2 else 0.0
                support = factors[first[row] : last[row] + 1]
                np.minimum(support, factor, out=support)
        if factors.min() == 1:
            break
        steps *= factors
    return selected, interpolation


def build_interpolation(nodes: FloatArray, steps: FloatArray) -> tuple[IntArray, csr_array]:
    selected, stencils = np.empty(len(nodes), np.int32), np.zeros((len(nodes), STENCIL_SIZE), np.int32)
    weights = np.zeros(stencils.shape)
    count = fill_interpolation(nodes, steps, selected, stencils, weights)
    offsets = np.arange(0, stencils.size + 1, STENCIL_SIZE, dtype=np.int32)
    return selected[:count], csr_array((weights.ravel(), stencils.ravel(), offsets), shape=(len(nodes), count))
