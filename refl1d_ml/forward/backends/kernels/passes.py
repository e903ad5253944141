"""Packs the stacks and the nodes of `ModelTables` for the reflectivity kernels."""

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.backends.kernels import parratt_polarized, parratt_scalar, slice_runs
from refl1d_ml.forward.backends.kernels.parratt_common import PACKED_PASS
from refl1d_ml.forward.tables import ModelTables, QGrid
from refl1d_ml.forward.tape.interpreter import SparseTangents
from refl1d_ml.numerics.simd import SIMD_WIDTH, allocate_aligned, copy_aligned, round_up_to_simd_width


class PackedPasses:
    """The inputs of the reflectivity kernels. All outputs of all beams lie along one *output* axis."""

    def __init__(self, tables: ModelTables, beams: list[QGrid]) -> None:
        self.node_counts = np.array([round_up_to_simd_width(len(beam.nodes)) for beam in beams])
        blocks = [
            np.array([beam.nodes, beam.slopes])[:, np.minimum(np.arange(count), len(beam.nodes) - 1)]
            for beam, count in zip(beams, self.node_counts, strict=True)
        ]
        self.nodes = copy_aligned(np.concatenate(blocks, axis=1))
        # A band reads up to SIMD_WIDTH elements beyond both ends of its nodes.
        stops = SIMD_WIDTH + np.cumsum([0, *(self.node_counts * [beam.output_count for beam in beams])])
        self.output_starts, self.output_length = stops[:-1], int(stops[-1]) + SIMD_WIDTH

        source, passes = tables.passes, np.zeros(len(tables.passes), PACKED_PASS)
        for name in ("top", "bottom", "angle", "shift", "weight"):
            passes[name] = source[name]
        counts = self.node_counts[source["beam"]]
        passes["stop"] = self.node_counts.cumsum()[source["beam"]]
        passes["start"] = passes["stop"] - counts
        offsets = self.output_starts[source["beam"], None, None] + source["output"] * counts[:, None, None]
        passes["output"] = np.where(source["output"] < 0, -1, offsets)
        self.slabs, passes = slice_runs.pack_slabs(tables, passes, self.nodes[0])
        self.scalar_passes, self.canted_passes = passes[source["is_canted"] == 0], passes[source["is_canted"] == 1]
        self.slices = self.slabs if self.slabs["slice_stop"].any() else None


def allocate_workspace(slab_count: int, is_canted: bool) -> FloatArray:
    """The `workspace` of a reflectivity kernel: (slab, row, the real and imaginary parts of a vector)."""
    row_count = (parratt_polarized if is_canted else parratt_scalar).WORKSPACE_ROW_COUNT
    return allocate_aligned((slab_count, row_count, 2 * SIMD_WIDTH))


def compute_beam_outputs(
    tables: ModelTables, beams: list[QGrid], values: FloatArray, tangents: SparseTangents
) -> list[FloatArray]:
    """For each of `beams`, R (output, node, point) from the tape's `values` (point, slot)."""
    packed = PackedPasses(tables, beams)
    out, slabs = allocate_aligned((len(values), 1, packed.output_length)), packed.slabs
    if len(passes := packed.scalar_passes):
        workspace = allocate_workspace(len(slabs), is_canted=False)
        parratt_scalar.add_reflectivity(values, tangents, passes, slabs, packed.slices, packed.nodes, workspace, out)
    if len(passes := packed.canted_passes):
        workspace = allocate_workspace(len(slabs), is_canted=True)
        parratt_polarized.add_reflectivity(values, tangents, passes, slabs, packed.slices, packed.nodes, workspace, out)
    outputs = []
    for beam, start, count in zip(beams, packed.output_starts, packed.node_counts, strict=True):
        curves = out[:, 0, start : start + beam.output_count * count].reshape(len(out), -1, count)
        outputs.append(np.ascontiguousarray(curves[:, :, : len(beam.nodes)].transpose(1, 2, 0), float))
    return outputs
