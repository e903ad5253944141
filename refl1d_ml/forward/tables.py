"""A translated problem, independent of the back end that evaluates it. A *slot* is the index of a value on the tape."""

from dataclasses import dataclass

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.prior import Prior
from refl1d_ml.forward.tape.program import Program

FOUR_PI = 4e-6 * np.pi  # converts an SLD in 1e-6/Å² to a squared wavevector in 1/Å²

# Slots. Slabs run from the incident medium to the backing. Roughness and overlap describe the interface with the next.
SLAB = np.dtype(
    [
        ("thickness", "i4"),  # Å
        ("roughness", "i4"),  # Å
        ("absorption", "i4"),  # 1e-6/Å², not negative
        ("potential", "i4", (2,)),  # SLD above the incident beam's, for each spin state; a scalar pass reads the first
        ("overlap", "i4", (2, 2, 2)),  # (state in the next slab, state in this slab, real or imaginary part)
    ]
)
# One evaluation of a stack at the nodes of a beam.
PASS = np.dtype(
    [
        ("top", "i4"),  # the indices of its first and last slab
        ("bottom", "i4"),
        ("beam", "i4"),  # index
        ("is_canted", "i4"),  # whether it needs the 2×2 recursion
        ("output", "i4", (2, 2)),  # by (reflected, incident) spin: the beam's output that it adds to, or -1
        ("angle", "i4"),  # slot, degrees: moves each node by its slope
        ("shift", "i4"),  # slot, 1/Å: moves all nodes equally
        ("weight", "i4"),  # slot: the stack's fraction of the beam
    ]
)


@dataclass(frozen=True, eq=False)
class DatasetResponse:
    """Converts one output of a beam to the theory of one data set: intensity × (resolution ⊛ R) + background."""

    dataset: Dataset
    output: int
    intensity: int  # slots
    background: int
    broadening: int  # degrees, or a factor on dQ; slot 0 unless it is fitted
    footprint: int  # 1/Å: the intensity has the factor (1 + (footprint / measured_q)⁴)^−¼
    measured_q: FloatArray  # (datum,) 1/Å
    q: FloatArray  # (datum,) 1/Å, at the same offsets as the nodes
    # The resolution's σ, in units of the unmoved nodes, is sqrt(|Σ variance[n] × broadeningⁿ|) / (1 + stretch × angle).
    variance: FloatArray  # (3, datum)
    stretch: FloatArray  # (datum,) the relative change of the nodes' spacing per degree


@dataclass(frozen=True, eq=False)
class QGrid:
    """The values of Q, or *nodes*, at which refl1d computes R for data sets that have the same offsets."""

    nodes: FloatArray  # (node,) 1/Å, increasing
    slopes: FloatArray  # (node,) dQ/dθ in 1/Å per degree
    angle: int  # slots, as in PASS
    shift: int
    output_count: int  # one for each cross-section
    detectors: list[DatasetResponse]


@dataclass(frozen=True, eq=False)
class ModelTables:
    program: Program
    prior: Prior
    slabs: RecordArray  # of SLAB
    # (slab, spin): the potential with only the moment's component along the guide field. In the Born approximation, it
    # gives the non-spin-flip reflectivity.
    projections: IntArray
    passes: RecordArray  # of PASS, the scalar ones first
    beams: list[QGrid]
    stacks: list[IntArray]  # for each sample, (slab, 4): thickness, roughness, SLD and absorption, substrate first
    sample_points: FloatArray  # (point, coordinate): the center, and then vertices and random points of the ranges
    sample_values: FloatArray  # (point, slot): valid for thicknesses, offsets, broadenings and the backings' potentials
    basis_potential: int  # the slot of a negative constant, for a wavevector that is real and nonzero at every Q
    is_exact: bool  # as in `Evaluator`
    is_discontinuous: bool
    is_nominal: bool  # whether these are the slabs that `SlabMap` describes
    has_fitted_repeats: bool
