"""Transfer matrices for runs of thin slices with sharp interfaces, for the scalar kernel.

The matrix of a slice is a polynomial in x = (k d)². Unlike Parratt's recursion, it needs no square root, exponential or
division, and keeps its precision at the slice's critical edge. The wave is expanded in a real basis wavevector k₀ as
ψ = a exp(i k₀ z) + b exp(-i k₀ z), so the recursion treats a run as one slab of wavevector k₀.
"""

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.forward.backends.kernels.parratt_common import PACKED_SLAB, add_derivative
from refl1d_ml.forward.tables import FOUR_PI, SLAB, ModelTables
from refl1d_ml.forward.tape.interpreter import SparseTangents
from refl1d_ml.numerics.jit import inlined
from refl1d_ml.numerics.simd import SimdVector, broadcast, load, load_complex, make_complex, real, store, times_i

MAX_PHASE = 1.1  # k d, up to which the polynomials are accurate to 1e-6
MIN_BOUND_Q = 0.08  # 1/Å: the critical edge of the densest materials, which bounds the wavevector at lower Q
MIN_RUN_LENGTH = 3
MAX_RUN_DECAY = 32.0  # the logarithm of the growth of an evanescent wave, whose square must fit in float32
# Rows of a slice's workspace: ψ at its upper side, two terms of the derivatives, and for the last slice of a run, the
# amplitude below it.
FIELD, GRAD_SLD, LOWER_SQUARE, AMPLITUDE = range(4)
# The `flags` of a run. With the last two, the potentials or absorptions of its slices depend on the same coordinates.
ABSORBING, FITTED_THICKNESS, EQUAL_POTENTIAL_COLUMNS, EQUAL_ABSORPTION_COLUMNS = 1, 2, 4, 8


def pack_slabs(tables: ModelTables, passes: RecordArray, nodes: FloatArray) -> tuple[RecordArray, RecordArray]:
    """Append to the slabs a copy of each stack of `passes` with its runs merged, and point them to it.

    Two unused slabs at the end give the polarized kernel a workspace.
    """
    slabs = tables.slabs
    packed, passes = np.zeros(len(slabs), PACKED_SLAB), passes.copy()
    packed[list(SLAB.names or ())] = slabs
    is_sharp, thickness = slabs["roughness"] == 0, np.fmax.reduce(tables.sample_values[:, slabs["thickness"]])
    is_sharp[1:] &= is_sharp[:-1]
    blocks = [packed]
    for index, record in enumerate(passes if is_sharp[1:].sum() >= MIN_RUN_LENGTH else ()):
        top, bottom = record["top"], record["bottom"]
        max_k = 0.5 * max(float(nodes[record["start"] : record["stop"]].max()), MIN_BOUND_Q)
        is_slice = (is_sharp & (thickness * max_k < MAX_PHASE))[top + 1 : bottom]
        changes = top + 1 + np.flatnonzero(np.diff(is_slice, prepend=False, append=False))
        runs = [(start, stop) for start, stop in changes.reshape(-1, 2).tolist() if stop - start >= MIN_RUN_LENGTH]
        if runs:
            record["top"], position = sum(map(len, blocks)), top
            for start, stop in runs:
                # A determinant squares the growth of a canted wave.
                max_thickness = thickness[start:stop].max() * (1 + tables.passes["is_canted"][index])
                blocks += [packed[position:start], _merge_slices(tables, start, stop, max_thickness)]
                position = stop
            blocks.append(packed[position : bottom + 1])
            record["bottom"] = sum(map(len, blocks)) - 1
    return np.concatenate([*blocks, np.zeros(2, PACKED_SLAB)]), passes


def _merge_slices(tables: ModelTables, start: int, stop: int, max_thickness: float) -> RecordArray:
    """The runs for the slabs from `start` to `stop`."""
    offsets, columns = tables.program.offsets, tables.program.columns
    length = int(min(stop - start, MAX_RUN_DECAY / (0.5 * MIN_BOUND_Q * max_thickness + 1e-9)))
    runs = np.zeros(-((start - stop) // length), PACKED_SLAB)
    runs["potential"], runs["slice_start"] = tables.basis_potential, np.arange(start, stop, length)
    runs["slice_stop"] = np.minimum(runs["slice_start"] + length, stop)
    runs["overlap"] = tables.slabs["overlap"][runs["slice_stop"] - 1]

    def has_equal_columns(slots: IntArray) -> bool:
        return len({columns[offsets[slot] : offsets[slot + 1]].tobytes() for slot in slots.tolist()}) == 1

    for run in runs:
        slices = tables.slabs[run["slice_start"] : run["slice_stop"]]
        run["flags"] = (
            ABSORBING * slices["absorption"].any()
            + FITTED_THICKNESS * (offsets[slices["thickness"] + 1] > offsets[slices["thickness"]]).any()
            + EQUAL_POTENTIAL_COLUMNS * has_equal_columns(slices["potential"][:, 0])
            + EQUAL_ABSORPTION_COLUMNS * has_equal_columns(slices["absorption"])
        )
    return runs


@inlined
def compute_slice_terms(x: SimdVector) -> tuple[SimdVector, SimdVector]:
    """cos √x and sin √x / √x."""
    cosine = 1 + x * (-1 / 2 + x * (1 / 24 + x * (-1 / 720 + x * 2.4515e-5)))
    return cosine, 1 + x * (-1 / 6 + x * (1 / 120 + x * (-1 / 5040 + x * (1 / 362880))))


@inlined
def compute_integral_weights(x: SimdVector) -> tuple[SimdVector, SimdVector]:
    """A and B, to 1e-4, for which the mean of ψ² in a slice is A (ψ₀² + ψ₁²) + B ψ₀ ψ₁, from its two sides."""
    return 1 / 3 + x * (2 / 45 + x * (2 / 315 + x * 9.7e-4)), 1 / 3 + x * (7 / 90 + x * (31 / 2520 + x * 1.93e-3))


@inlined
def propagate_run(
    values: FloatArray,
    batch_index: int,
    slabs: RecordArray,
    run: RecordArray,
    kinetic: SimdVector,
    basis_k: SimdVector,
    amplitude: SimdVector,
    workspace: FloatArray,
) -> tuple[SimdVector, SimdVector]:
    """From the amplitude b / a at the bottom of a run, that at its top, and the derivative of one by the other."""
    a, b, half_inverse_k = make_complex(broadcast(kinetic, 1), 0), amplitude, 0.5 / basis_k
    row = values[batch_index]
    basis_potential, last = row[run.potential[0]], run.slice_stop - 1
    store(workspace, (last, AMPLITUDE, 0), amplitude)
    # Separate loops, since the processor has too few registers for both cases.
    if run.flags & ABSORBING:
        for j in range(last, run.slice_start - 1, -1):
            slab = slabs[np.uint32(j)]
            thickness, potential = row[np.uint32(slab.thickness)], row[np.uint32(slab.potential[0])]
            absorption = FOUR_PI * row[np.uint32(slab.absorption)]
            x, x_imag = (kinetic - FOUR_PI * potential) * (thickness * thickness), absorption * thickness * thickness
            cosine, sinc = compute_slice_terms(x)  # and next, to first order in the small imaginary part of x
            complex_cosine = make_complex(cosine, sinc * (-0.5 * x_imag))
            complex_length = make_complex(sinc, (-1 / 6 + x * (1 / 60 - x * (1 / 1680))) * x_imag) * thickness
            contrast = half_inverse_k * (FOUR_PI * (basis_potential - potential))
            scattered = make_complex(contrast, half_inverse_k * absorption) * (a + b)
            a = complex_cosine * a - times_i(complex_length * (basis_k * a + scattered))
            b = complex_cosine * b + times_i(complex_length * (basis_k * b + scattered))
            store(workspace, (j, FIELD, 0), a + b)
    else:
        for j in range(last, run.slice_start - 1, -1):
            slab = slabs[np.uint32(j)]
            thickness, potential = row[np.uint32(slab.thickness)], row[np.uint32(slab.potential[0])]
            cosine, sinc = compute_slice_terms((kinetic - FOUR_PI * potential) * (thickness * thickness))
            coupling = sinc * half_inverse_k * (FOUR_PI * (basis_potential - potential) * thickness)
            rotation = sinc * thickness * basis_k + coupling
            a, b = (
                cosine * a - times_i(rotation * a) - times_i(coupling * b),
                cosine * b + times_i(rotation * b) + times_i(coupling * a),
            )
            store(workspace, (j, FIELD, 0), a + b)
    inverse = 1 / a
    return b * inverse, inverse * inverse


@inlined
def add_run_derivatives(
    values: FloatArray,
    batch_index: int,
    tangents: SparseTangents,
    slabs: RecordArray,
    run: RecordArray,
    kinetic: SimdVector,
    basis_k: SimdVector,
    grad_amplitude: SimdVector,
    workspace: FloatArray,
    out: FloatArray,
    position: int,
) -> SimdVector:
    """Add the derivatives by the slices, given that by the amplitude at the bottom. Return dR/d(kinetic energy).

    By reciprocity, a change of k² acts like the change i ∫ ψ² dk² dz / (2 k₀) of the amplitude at the bottom. That
    integral follows from ψ at both sides of a slice. A change of thickness acts through k² ψ² + (dψ/dz)², which is
    constant within a slice.
    """
    scale, grad_kinetic = times_i(grad_amplitude) * (0.5 / basis_k), broadcast(kinetic, 0)
    row, last = values[batch_index], run.slice_stop - 1
    amplitude = load_complex(workspace, (last, AMPLITUDE, 0))
    grad_thickness, lower_sld = real(scale * amplitude) * (4 * basis_k * basis_k), row[run.potential[0]]
    for part in range(2 if run.flags & ABSORBING else 1):  # the potential, and then the absorption
        lower_field, total = amplitude + 1, broadcast(kinetic, 0)
        scale = -times_i(scale) if part else -FOUR_PI * scale
        lower_square = real(scale * lower_field * lower_field)
        for j in range(last, run.slice_start - 1, -1):
            slab = slabs[np.uint32(j)]
            thickness, potential = row[np.uint32(slab.thickness)], row[np.uint32(slab.potential[0])]
            weights = compute_integral_weights((kinetic - FOUR_PI * potential) * (thickness * thickness))
            field = load_complex(workspace, (j, FIELD, 0))
            square, product = real(scale * field * field), real(scale * field * lower_field)
            grad_sld = (weights[0] * (square + lower_square) + weights[1] * product) * thickness
            store(workspace, (j, GRAD_SLD, 0), grad_sld)
            store(workspace, (j, LOWER_SQUARE, 0), lower_square)
            total, lower_field, lower_square = total + grad_sld, field, square
        if not part:
            grad_kinetic = total * (-1 / FOUR_PI)
        _add_sld_derivatives(batch_index, tangents, slabs, run, part, workspace, out, position)
        if run.flags & FITTED_THICKNESS:
            total = broadcast(kinetic, 0)
            for j in range(last, run.slice_start - 1, -1):
                sld, thickness_slot = row[_get_sld_slot(slabs, j, part)], slabs[np.uint32(j)].thickness
                grad_thickness += load(workspace, (j, LOWER_SQUARE, 0)) * (sld - lower_sld)
                total, lower_sld = total + grad_thickness, sld
                if j == run.slice_start or slabs[np.uint32(j - 1)].thickness != thickness_slot:
                    add_derivative(out, batch_index, position, tangents, thickness_slot, total)
                    total = broadcast(kinetic, 0)
            grad_thickness, lower_sld = broadcast(kinetic, 0), 0.0
    return grad_kinetic


@inlined
def _get_sld_slot(slabs: RecordArray, index: int, part: int) -> np.uint32:
    slab = slabs[np.uint32(index)]
    return np.uint32(slab.absorption if part else slab.potential[0])


@inlined
def _add_sld_derivatives(
    batch_index: int,
    tangents: SparseTangents,
    slabs: RecordArray,
    run: RecordArray,
    part: int,
    workspace: FloatArray,
    out: FloatArray,
    position: int,
) -> None:
    """Four slices with equal columns share each access to `out`."""
    derivatives, offsets, columns = tangents
    row, start = derivatives[batch_index], run.slice_start
    stop = run.slice_stop - (run.slice_stop - start) % 4 if run.flags & (EQUAL_POTENTIAL_COLUMNS << part) else start
    count = np.uint64(offsets[_get_sld_slot(slabs, start, part) + 1] - offsets[_get_sld_slot(slabs, start, part)])
    for j in range(start, stop if count else start, 4):
        t0 = np.uint64(offsets[_get_sld_slot(slabs, j, part)])
        t1 = np.uint64(offsets[_get_sld_slot(slabs, j + 1, part)])
        t2 = np.uint64(offsets[_get_sld_slot(slabs, j + 2, part)])
        t3 = np.uint64(offsets[_get_sld_slot(slabs, j + 3, part)])
        g0, g1 = load(workspace, (j, GRAD_SLD, 0)), load(workspace, (j + 1, GRAD_SLD, 0))
        g2, g3 = load(workspace, (j + 2, GRAD_SLD, 0)), load(workspace, (j + 3, GRAD_SLD, 0))
        for entry in range(count):
            index = (batch_index, 1 + columns[t0 + entry], position)
            total = load(out, index) + g0 * row[t0 + entry] + g1 * row[t1 + entry]
            store(out, index, total + (g2 * row[t2 + entry] + g3 * row[t3 + entry]))
    for j in range(stop, run.slice_stop):
        grad_sld = load(workspace, (j, GRAD_SLD, 0))
        add_derivative(
            out, batch_index, position, tangents, slabs[j].absorption if part else slabs[j].potential[0], grad_sld
        )
