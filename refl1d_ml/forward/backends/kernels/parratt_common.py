"""What the scalar and the polarized kernel share: their passes, wavevectors, and the chain rule.

Both add to `out` (batch, row, output): R in row 0, and its derivative with respect to coordinate c in row 1 + c.
`nodes` is (2, node): Q in 1/Å, and dQ/dθ per degree. `grad_x` is the complex number for which dR = Re(grad_x dx).
"""

import numpy as np

from refl1d_ml.arrays import FloatArray, RecordArray
from refl1d_ml.forward.tables import FOUR_PI, SLAB
from refl1d_ml.forward.tape.interpreter import SparseTangents
from refl1d_ml.numerics.jit import inlined
from refl1d_ml.numerics.simd import SimdVector, broadcast, imag, load, make_complex, real, sqrt, store

MIN_ABSORPTION = 1e-13  # 1/Å²; keeps a wavevector from vanishing on a critical edge

# A `tables.SLAB`, or a run of the slabs from `slice_start` to a nonzero `slice_stop`, as in `slice_runs`.
PACKED_SLAB = np.dtype([*SLAB.descr, ("slice_start", "i4"), ("slice_stop", "i4"), ("flags", "i4")])
# A `tables.PASS` with the range of its nodes, and with the start of each output along the output axis, or -1.
PACKED_PASS = np.dtype(
    [
        ("top", "i4"),
        ("bottom", "i4"),
        ("start", "i4"),
        ("stop", "i4"),
        ("output", "i4", (2, 2)),
        ("angle", "i4"),
        ("shift", "i4"),
        ("weight", "i4"),
    ]
)


@inlined
def compute_shifted_q(
    nodes: FloatArray, node: int, stack_pass: RecordArray, values: FloatArray, batch_index: int
) -> SimdVector:
    angle, shift = values[batch_index, stack_pass.angle], values[batch_index, stack_pass.shift]
    return load(nodes, (0, node)) + load(nodes, (1, node)) * angle + shift


@inlined
def compute_wavevector(kinetic: SimdVector, potential: float, absorption: float) -> SimdVector:
    return sqrt(make_complex(kinetic - FOUR_PI * potential, broadcast(kinetic, FOUR_PI * absorption + MIN_ABSORPTION)))


@inlined
def has_derivatives(tangents: SparseTangents, slot: int) -> bool:
    return bool(tangents[1][slot] < tangents[1][slot + 1])


@inlined
def add_derivative(
    out: FloatArray, batch_index: int, position: int, tangents: SparseTangents, slot: int, grad_slot: SimdVector
) -> None:
    """Propagate dR/d(slot) to each coordinate that the slot depends on."""
    derivatives, offsets, columns = tangents
    for entry in range(offsets[slot], offsets[slot + 1]):
        index = (batch_index, 1 + columns[entry], position)
        store(out, index, load(out, index) + grad_slot * derivatives[batch_index, entry])


@inlined
def add_medium_derivatives(
    out: FloatArray,
    batch_index: int,
    position: int,
    tangents: SparseTangents,
    potential: int,
    absorption: int,
    grad_k: SimdVector,
    k: SimdVector,
) -> SimdVector:
    """Propagate dR/dk to the medium's SLD, and return dR/d(kinetic energy)."""
    grad_k_squared = 0.5 * grad_k / k
    add_derivative(out, batch_index, position, tangents, potential, -FOUR_PI * real(grad_k_squared))
    add_derivative(out, batch_index, position, tangents, absorption, -FOUR_PI * imag(grad_k_squared))
    return real(grad_k_squared)


@inlined
def add_beam_derivatives(
    out: FloatArray,
    batch_index: int,
    position: int,
    tangents: SparseTangents,
    stack_pass: RecordArray,
    grad_q: SimdVector,
    slope: SimdVector,
    grad_weight: SimdVector,
) -> None:
    add_derivative(out, batch_index, position, tangents, stack_pass.angle, grad_q * slope)
    add_derivative(out, batch_index, position, tangents, stack_pass.shift, grad_q)
    add_derivative(out, batch_index, position, tangents, stack_pass.weight, grad_weight)
