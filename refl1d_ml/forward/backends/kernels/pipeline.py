"""The order of the kernels: from points to normal equations, and from starts to local minima.

`compute_theory` and `compute_terms` run in Python on a batch, and compiled for one point within a local fit.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray, RecordArray
from refl1d_ml.forward.backends.kernels import parratt_polarized, parratt_scalar
from refl1d_ml.forward.backends.kernels.convolution import apply_resolution
from refl1d_ml.forward.backends.kernels.normal_equations import add_normal_equations, set_prior_terms
from refl1d_ml.forward.tape.interpreter import run_operations
from refl1d_ml.numerics.indirect_call import get_address, invoke
from refl1d_ml.numerics.jit import compiled_without_allocation, inlined
from refl1d_ml.numerics.lm_step import DAMPING, MERIT, update_lm_batch

STAGE = np.dtype([("max_steps", "i8"), ("tolerance", "f8"), ("damping", "f8")])  # as in `SolverStage`


class Kernels(NamedTuple):
    """Functions, or in compiled code their addresses."""

    tape: Any = run_operations
    scalar: Any = parratt_scalar.add_reflectivity
    canted: Any = parratt_polarized.add_reflectivity
    resolution: Any = apply_resolution
    prior: Any = set_prior_terms
    normal_equations: Any = add_normal_equations
    lm_step: Any = update_lm_batch


_addresses: dict[tuple[bool, ...], Kernels] = {}  # by which optional parts a model has


class KernelConstants(NamedTuple):
    """The constant arguments of the kernels, which describe them."""

    operations: RecordArray
    offsets: IntArray
    columns: IntArray
    operand_tangents: IntArray
    residual_slots: IntArray
    slack_slots: IntArray
    slabs: RecordArray
    slices: RecordArray | None
    nodes: FloatArray
    rows: IntArray
    bands: RecordArray
    weights: FloatArray
    width_table: FloatArray | None


class KernelRanges(NamedTuple):
    """The arguments of the kernels that say which nodes and data they compute."""

    scalar_passes: RecordArray
    canted_passes: RecordArray
    curves: RecordArray


class Buffers(NamedTuple):
    """The arrays of one evaluation. With one row, no derivatives are computed."""

    points: FloatArray  # (batch, coordinate)
    values: FloatArray  # (batch, slot)
    tangents: FloatArray  # (batch, tangent); tangent 0 is zero
    normal: FloatArray  # (batch, row, row)
    slacks: FloatArray  # (batch, constraint, row)
    outputs: FloatArray  # (batch, row, output); zero between evaluations
    theory: FloatArray  # (batch, row, padded datum); the residuals after `compute_terms`
    scalar_workspace: FloatArray
    canted_workspace: FloatArray
    resolution_workspace: FloatArray


class FitArrays(NamedTuple):
    points: FloatArray  # (fit, coordinate): the starts, and then the minima
    merits: FloatArray  # (fit,) at the last stage; unchanged if the mask omits that
    stage_mask: BoolArray  # (fit, stage)
    stages: RecordArray  # (stage,) of STAGE
    transforms: FloatArray  # (stage, 4 + vector, padded datum)
    bounds: FloatArray  # (2, coordinate)


class LmWorkspace(NamedTuple):
    """The arguments of `update_lm_batch` for one fit."""

    active_indices: IntArray  # (1,) zero
    points: FloatArray
    normal: FloatArray
    slacks: FloatArray
    states: FloatArray
    matrix: FloatArray
    indices: IntArray


@inlined
def compute_theory(kernels: Kernels, constants: KernelConstants, ranges: KernelRanges, buffers: Buffers) -> None:
    """From `buffers.values` and `.tangents` to `.theory`."""
    values, tangents, outputs = (
        buffers.values,
        (buffers.tangents, constants.offsets, constants.columns),
        buffers.outputs,
    )
    slabs, nodes = constants.slabs, constants.nodes
    if len(ranges.scalar_passes):
        passes, workspace = ranges.scalar_passes, buffers.scalar_workspace
        invoke(kernels.scalar, (values, tangents, passes, slabs, constants.slices, nodes, workspace, outputs))
    if len(ranges.canted_passes):
        passes, workspace = ranges.canted_passes, buffers.canted_workspace
        invoke(kernels.canted, (values, tangents, passes, slabs, constants.slices, nodes, workspace, outputs))
    curves, rows, bands, weights, widths = (
        ranges.curves,
        constants.rows,
        constants.bands,
        constants.weights,
        constants.width_table,
    )
    workspace, theory = buffers.resolution_workspace, buffers.theory
    invoke(kernels.resolution, (values, tangents, curves, rows, bands, weights, widths, workspace, outputs, theory))


@inlined
def compute_terms(
    kernels: Kernels, constants: KernelConstants, ranges: KernelRanges, buffers: Buffers, transform: FloatArray
) -> None:
    """From `buffers.values` and `.tangents` to `.normal` and `.slacks`, and to residuals in `.theory`."""
    tangents, slots = (
        (buffers.tangents, constants.offsets, constants.columns),
        (constants.residual_slots, constants.slack_slots),
    )
    invoke(kernels.prior, (buffers.values, tangents, slots, buffers.normal, buffers.slacks))
    compute_theory(kernels, constants, ranges, buffers)
    invoke(kernels.normal_equations, (ranges.curves, constants.rows, transform, buffers.theory, buffers.normal))


@inlined
def evaluate_points(
    kernels: Kernels, constants: KernelConstants, ranges: KernelRanges, buffers: Buffers, transform: FloatArray
) -> None:
    """`compute_terms` from `buffers.points`, for a program without calls."""
    operations, operands, points = constants.operations, constants.operand_tangents, buffers.points
    values, tangents = buffers.values, buffers.tangents
    invoke(kernels.tape, (operations, 0, len(operations), constants.offsets, operands, points, values, tangents))
    compute_terms(kernels, constants, ranges, buffers, transform)


@compiled_without_allocation
def run_local_fits(
    kernels: Kernels,
    constants: KernelConstants,
    ranges: KernelRanges,
    buffers: Buffers,
    solver: LmWorkspace,
    fits: FitArrays,
) -> None:
    """Minimize each of `fits` through its stages. `buffers` and `solver` have a batch of one."""
    active_indices, trials, state = solver.active_indices, buffers.points, solver.states[0]
    for fit in range(len(fits.points)):
        for stage_index in range(len(fits.stages)):
            if not fits.stage_mask[fit, stage_index]:
                continue
            stage = fits.stages[stage_index]
            state[MERIT], state[DAMPING] = np.inf, stage.damping
            for i in range(trials.shape[1]):
                trials[0, i] = solver.points[0, i] = fits.points[fit, i]
            for _ in range(stage.max_steps + 1):
                evaluate_points(kernels, constants, ranges, buffers, fits.transforms[stage_index])
                trial = trials, buffers.normal, buffers.slacks
                best = solver.points, solver.normal, solver.slacks
                workspaces = solver.matrix, solver.indices
                arguments = active_indices, trial, best, solver.states, fits.bounds, stage.tolerance, workspaces
                if invoke(kernels.lm_step, arguments) == 0:
                    break
            for i in range(trials.shape[1]):
                fits.points[fit, i] = solver.points[0, i]
            if stage_index == len(fits.stages) - 1:
                fits.merits[fit] = state[MERIT]


def find_addresses(constants: KernelConstants, ranges: KernelRanges, buffers: Buffers, solver: LmWorkspace) -> Kernels:
    """The `kernels` for `run_local_fits`, from a pass through its source that only compiles them."""
    variant = (
        constants.slices is None,
        constants.width_table is None,
        not len(ranges.scalar_passes),
        not len(ranges.canted_passes),
    )
    if variant not in _addresses:
        addresses = dict.fromkeys(Kernels._fields, 0)

        def record_address(name: str, *arguments: Any) -> int:
            addresses[name] = get_address(Kernels._field_defaults[name], arguments)
            return 0

        points, stages, transforms = buffers.points, np.zeros(1, STAGE).view(np.recarray), np.zeros((1, 4, 1), "f4")
        fits = FitArrays(points, np.zeros(1), np.ones((1, 1), bool), stages, transforms, np.zeros((2, 1)))
        recorders = Kernels(*(partial(record_address, name) for name in Kernels._fields))
        run_local_fits.py_func(recorders, constants, ranges, buffers, solver, fits)  # type: ignore[attr-defined]
        _addresses[variant] = Kernels(**addresses)
    return _addresses[variant]
