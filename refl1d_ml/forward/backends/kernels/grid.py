"""The nodes at which the kernels compute R, and the linear maps from there to the data."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from refl1d_ml.forward.backends.kernels import decimation
from refl1d_ml.forward.backends.kernels.passes import compute_beam_outputs
from refl1d_ml.forward.backends.kernels.resolution import Convolution, Resolution
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.tables import ModelTables, QGrid


@dataclass(frozen=True, eq=False)
class Grid:
    beams: list[QGrid]  # those of `ModelTables`, with other nodes
    convolutions: dict[Dataset, Convolution]  # in the order of the datum axis

    @classmethod
    def from_tables(cls, tables: ModelTables, refinement: int) -> Self:
        """It reproduces refl1d's theory. A dense grid is decimated, the less the higher `refinement` is."""
        beams, convolutions = [], {}
        for beam, resolutions, (selected, interpolation) in zip(*_prepare_beams(tables, refinement), strict=True):
            beams.append(replace(beam, nodes=beam.nodes[selected], slopes=beam.slopes[selected]))
            for detector, resolution in zip(beam.detectors, resolutions, strict=True):
                convolutions[detector.dataset] = resolution.build_convolution(beam.nodes, interpolation)
        return cls(beams, dict(sorted(convolutions.items(), key=lambda item: item[0].data_slice.start)))


type _Interpolation = tuple[np.ndarray | slice, csr_array | None]  # as `decimate_nodes` returns; None keeps all nodes


def _prepare_beams(
    tables: ModelTables, refinement: int
) -> tuple[list[QGrid], list[list[Resolution]], list[_Interpolation]]:
    """Each beam without the nodes that no resolution covers, its resolutions, and its interpolation."""
    beams, resolutions, values = [], [], tables.sample_values
    for beam in tables.beams:
        angles = values[:, beam.angle]
        group = [
            Resolution.from_detector(item, values[:, item.broadening], angles, refinement) for item in beam.detectors
        ]
        supports = np.hstack([item.find_support(beam.nodes) for item in group])
        covered = slice(supports.min(), supports.max() + 1)
        beams.append(replace(beam, nodes=beam.nodes[covered], slopes=beam.slopes[covered]))
        resolutions.append(group)

    interpolations: list[_Interpolation] = [(slice(None), None)] * len(beams)
    if any(map(decimation.is_dense, beams)):
        tape = tables.program.run(tables.sample_points[: decimation.CHECKED_POINT_COUNT])
        for index, (beam, curves) in enumerate(zip(beams, compute_beam_outputs(tables, beams, *tape), strict=True)):
            if decimation.is_dense(beam):
                with np.errstate(all="ignore"):
                    steps = decimation.estimate_steps(tables, index, beam, resolutions[index])
                    interpolations[index] = decimation.decimate_nodes(
                        beam, resolutions[index], steps, curves, refinement
                    )
    return beams, resolutions, interpolations
