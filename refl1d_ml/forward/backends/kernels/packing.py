"""Packs `ModelTables` into arrays of whole SIMD vectors for the CPU kernels."""

from itertools import accumulate

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.backends.kernels.convolution import CURVE, WIDTH_ROW_COUNT
from refl1d_ml.forward.backends.kernels.grid import Grid
from refl1d_ml.forward.backends.kernels.passes import PackedPasses
from refl1d_ml.forward.tables import ModelTables
from refl1d_ml.numerics.simd import SIMD_WIDTH, allocate_aligned, copy_aligned, round_up_to_simd_width


class PackedModel:
    """The inputs of all kernels. Each data set is padded to whole vectors along the *padded datum* axis."""

    def __init__(self, tables: ModelTables, grid: Grid) -> None:
        self.passes = PackedPasses(tables, grid.beams)
        lengths = [round_up_to_simd_width(item.data_count) for item in grid.convolutions.values()]
        starts = dict(zip(grid.convolutions, accumulate(lengths, initial=0), strict=False))
        self.padded_length = sum(lengths)
        self.data_indices = np.concatenate(
            [starts[dataset] + np.arange(item.data_count) for dataset, item in grid.convolutions.items()]
        )
        width_table = allocate_aligned((WIDTH_ROW_COUNT, self.padded_length))
        curves, bands = [], {}
        rows: list[int] = []
        weights: list[FloatArray] = [np.zeros((1, SIMD_WIDTH))]
        for index, beam in enumerate(grid.beams):
            passes = tables.passes[tables.passes["beam"] == index]
            slots = [tables.slabs[item["top"] : item["bottom"] + 1].view(np.int32) for item in passes]
            columns = tables.program.get_columns(np.hstack([*slots, passes["weight"], beam.angle, beam.shift]))
            for detector in beam.detectors:
                convolution, start = grid.convolutions[detector.dataset], starts[detector.dataset]
                stop = start + convolution.data_count
                bands[start], band_weights = convolution.pack_bands()
                bands[start]["node"] += (
                    self.passes.output_starts[index] + detector.output * self.passes.node_counts[index]
                )
                bands[start]["start"] += sum(map(len, weights))
                weights.append(band_weights.reshape(-1, SIMD_WIDTH))
                width_table[:, start:stop] = convolution.width_table

                detector_slots = detector.intensity, detector.background, detector.broadening, detector.footprint
                detector_columns = tables.program.get_columns(np.array(detector_slots)) - columns
                row_range = len(rows), len(rows) + 1 + len(columns), len(rows) + 1 + len(columns | detector_columns)
                rows += [0, *(1 + column for column in [*sorted(columns), *sorted(detector_columns)])]
                data_range = start, round_up_to_simd_width(stop)
                curves.append((*data_range, *row_range, *detector_slots, beam.angle, convolution.term_count))
        self.curves, self.rows = np.array(curves, CURVE), np.array(rows, np.int32)
        self.width_table = (
            width_table if self.curves["term_count"].max() > 1 or self.curves["footprint"].any() else None
        )
        self.bands = np.concatenate([bands[start] for start in sorted(bands)])
        self.weights = copy_aligned(np.concatenate(weights))
