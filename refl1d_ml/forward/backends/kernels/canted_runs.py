"""As `slice_runs`, for the polarized kernel.

The incident and reflected amplitudes A and B are matrices (spin state of the slice, solution). They start from the
identity and the reflection amplitude below the run. Each slice propagates its two states separately, and each interface
rotates them by its overlap.
"""

import math

from refl1d_ml.arrays import FloatArray, RecordArray
from refl1d_ml.forward.backends.kernels.parratt_common import add_derivative, has_derivatives
from refl1d_ml.forward.backends.kernels.slice_runs import compute_integral_weights, compute_slice_terms
from refl1d_ml.forward.backends.kernels.spin_matrices import (
    GRAD_AMPLITUDE,
    GRAD_KINETIC,
    LEFT,
    RIGHT,
    Matrix,
    invert_matrix,
    load_element,
    load_real,
    multiply_matrices,
    store_element,
)
from refl1d_ml.forward.tables import FOUR_PI
from refl1d_ml.forward.tape.interpreter import SparseTangents
from refl1d_ml.numerics.jit import inlined
from refl1d_ml.numerics.simd import SimdVector, broadcast, conj, imag, make_complex, real, times_i

# Rows of a slice's workspace: A and B at its upper side, A + B at its lower side, and three coefficients for each spin.
# The first slice of a run also has the inverse of its A.
A, B, LOWER_FIELD, INVERSE_A, COEFFICIENTS = range(0, 20, 4)
# Rows of the adjoint sweep's second workspace. The adjoint wave (spin, reflected spin) has the amplitudes ADJOINT_A and
# ADJOINT_B at the upper side of a slice, and the next two matrices at its lower side. A and B have the first 8 rows.
ADJOINT_A, ADJOINT_B, LOWER_ADJOINT, _, UPPER_MEAN, LOWER_MEAN, SOLUTIONS = range(8, 36, 4)


@inlined
def _load_rotation(values: FloatArray, slab: RecordArray, template: SimdVector) -> tuple[SimdVector, SimdVector]:
    """o and w of the overlap [[o, -w*], [w, o*]], scaled to make it unitary."""
    o_real, o_imag = values[slab.overlap[0, 0, 0]], values[slab.overlap[0, 0, 1]]
    w_real, w_imag = values[slab.overlap[1, 0, 0]], values[slab.overlap[1, 0, 1]]
    scale = 1 / math.sqrt(o_real * o_real + o_imag * o_imag + w_real * w_real + w_imag * w_imag)
    return (
        make_complex(broadcast(template, scale * o_real), scale * o_imag),
        make_complex(broadcast(template, scale * w_real), scale * w_imag),
    )


@inlined
def _rotate_states(workspace: FloatArray, source: Matrix, out: Matrix, o: SimdVector, w: SimdVector) -> None:
    """Multiply two adjacent matrices by [[o*, w*], [-w, o]]."""
    for index in range(4):
        row = 4 * (index >> 1) + (index & 1)
        up, down = (
            load_element(workspace, source[0], source[1] + row),
            load_element(workspace, source[0], source[1] + row + 2),
        )
        store_element(workspace, out[0], out[1] + row, conj(o) * up + conj(w) * down)
        store_element(workspace, out[0], out[1] + row + 2, o * down - w * up)


@inlined
def _cross_slice(workspace: FloatArray, slab: int, source: Matrix, out: Matrix) -> None:
    """Apply the slice's transfer matrix to two adjacent matrices."""
    for element in range(4):
        row = COEFFICIENTS + 3 * (element >> 1)
        a, b = (
            load_element(workspace, source[0], source[1] + element),
            load_element(workspace, source[0], source[1] + 4 + element),
        )
        coupling = load_element(workspace, slab, row + 2)
        store_element(workspace, out[0], out[1] + element, load_element(workspace, slab, row) * a - coupling * b)
        store_element(
            workspace, out[0], out[1] + 4 + element, load_element(workspace, slab, row + 1) * b + coupling * a
        )


@inlined
def propagate_canted_run(
    values: FloatArray,
    slabs: RecordArray,
    run: RecordArray,
    kinetic: SimdVector,
    basis_k: SimdVector,
    workspace: FloatArray,
    lower_amplitude: Matrix,
    upper_amplitude: Matrix,
) -> None:
    """Fill the reflection amplitude at the top of a run from that at its bottom. `values` is one point's."""
    half_inverse_k, first, last = 0.5 / basis_k, run.slice_start, run.slice_stop - 1
    for element in range(4):
        store_element(workspace, last, A + element, make_complex(broadcast(kinetic, 0 if element % 3 else 1), 0))
        store_element(
            workspace, last, B + element, load_element(workspace, lower_amplitude[0], lower_amplitude[1] + element)
        )
    for j in range(last, first - 1, -1):
        slab = slabs[j]
        thickness, absorption = values[slab.thickness], FOUR_PI * values[slab.absorption]
        x_imag = absorption * thickness * thickness
        for spin in range(2):
            potential = values[slab.potential[spin]]
            x = (kinetic - FOUR_PI * potential) * (thickness * thickness)
            cosine, sinc = compute_slice_terms(x)
            diagonal = make_complex(cosine, sinc * (-0.5 * x_imag))
            length = times_i(make_complex(sinc, (-1 / 6 + x * (1 / 60 - x * (1 / 1680))) * x_imag) * thickness)
            contrast = half_inverse_k * (FOUR_PI * (values[run.potential[0]] - potential))
            coupling = length * make_complex(contrast, half_inverse_k * absorption)
            rotation = length * basis_k + coupling
            store_element(workspace, j, COEFFICIENTS + 3 * spin, diagonal - rotation)
            store_element(workspace, j, COEFFICIENTS + 3 * spin + 1, diagonal + rotation)
            store_element(workspace, j, COEFFICIENTS + 3 * spin + 2, coupling)
        if j < last:
            o, w = _load_rotation(values, slab, kinetic)
            _rotate_states(workspace, (j + 1, A), (j, A), o, w)
        for element in range(4):
            field = load_element(workspace, j, A + element) + load_element(workspace, j, B + element)
            store_element(workspace, j, LOWER_FIELD + element, field)
        _cross_slice(workspace, j, (j, A), (j, A))
    invert_matrix(workspace, (first, A), (first, INVERSE_A))
    multiply_matrices(workspace, (first, B), (first, INVERSE_A), upper_amplitude)


@inlined
def _average_fields(
    values: FloatArray, slab: RecordArray, kinetic: SimdVector, workspace: FloatArray, local: int
) -> None:
    """The weights of the adjoint wave at the two sides of a slice in its integral with ψ. LOWER_MEAN has ψ there."""
    thickness = values[slab.thickness]
    for spin in range(2):
        square, product = compute_integral_weights((kinetic - FOUR_PI * values[slab.potential[spin]]) * thickness**2)
        square, product = square * thickness, product * (0.5 * thickness)
        for element in range(2 * spin, 2 * spin + 2):
            upper = load_element(workspace, local, A + element) + load_element(workspace, local, B + element)
            lower = load_element(workspace, local, LOWER_MEAN + element)
            store_element(workspace, local, UPPER_MEAN + element, square * upper + product * lower)
            store_element(workspace, local, LOWER_MEAN + element, square * lower + product * upper)


@inlined
def _add_sld_derivatives(
    slab: RecordArray,
    basis_k: SimdVector,
    batch_index: int,
    tangents: SparseTangents,
    workspace: FloatArray,
    local: int,
    element: int,
    out: FloatArray,
    position: int,
) -> None:
    scale = times_i(load_element(workspace, local + 1, GRAD_AMPLITUDE + element)) * (0.5 * FOUR_PI / basis_k)
    total = make_complex(broadcast(basis_k, 0), 0)
    for spin in range(2):
        left, right = 2 * spin + (element >> 1), 2 * spin + (element & 1)
        upper = load_element(workspace, local, ADJOINT_A + left) + load_element(workspace, local, ADJOINT_B + left)
        lower = load_element(workspace, local, LOWER_ADJOINT + left) + load_element(
            workspace, local, LOWER_ADJOINT + 4 + left
        )
        grad_sld = scale * (
            upper * load_element(workspace, local, UPPER_MEAN + right)
            + lower * load_element(workspace, local, LOWER_MEAN + right)
        )
        add_derivative(out, batch_index, position, tangents, slab.potential[spin], real(grad_sld))
        total += grad_sld
    add_derivative(out, batch_index, position, tangents, slab.absorption, imag(total))
    grad_kinetic = load_real(workspace, local + 1, GRAD_KINETIC + element)
    store_element(workspace, local + 1, GRAD_KINETIC + element, grad_kinetic - real(total) * (1 / FOUR_PI))


@inlined
def _add_thickness_derivative(
    values: FloatArray,
    slab: RecordArray,
    basis_potential: float,
    basis_k: SimdVector,
    batch_index: int,
    tangents: SparseTangents,
    workspace: FloatArray,
    local: int,
    element: int,
    out: FloatArray,
    position: int,
) -> None:
    total, scale = make_complex(broadcast(basis_k, 0), 0), 0.5 * FOUR_PI / basis_k
    for spin in range(2):
        left, right = 2 * spin + (element >> 1), 2 * spin + (element & 1)
        p, q = load_element(workspace, local, ADJOINT_A + left), load_element(workspace, local, ADJOINT_B + left)
        a, b = load_element(workspace, local, A + right), load_element(workspace, local, B + right)
        contrast = make_complex(
            scale * (basis_potential - values[slab.potential[spin]]), scale * values[slab.absorption]
        )
        total += basis_k * (p * a + q * b) + contrast * (p + q) * (a + b)
    grad_thickness = imag(load_element(workspace, local + 1, GRAD_AMPLITUDE + element) * total)
    add_derivative(out, batch_index, position, tangents, slab.thickness, grad_thickness)


@inlined
def _compute_flux(workspace: FloatArray, local: int, left: int, right: int) -> SimdVector:
    incident = load_element(workspace, local, ADJOINT_A + left) * load_element(workspace, local, A + right)
    return incident - load_element(workspace, local, ADJOINT_B + left) * load_element(workspace, local, B + right)


@inlined
def _add_overlap_derivatives(
    values: FloatArray,
    slab: RecordArray,
    batch_index: int,
    tangents: SparseTangents,
    workspace: FloatArray,
    local: int,
    element: int,
    out: FloatArray,
    position: int,
) -> None:
    """By the overlap of `slab`, from the derivatives by small rotations of the spin about each axis below it."""
    o_slot, w_slot, left, right = slab.overlap[0, 0], slab.overlap[1, 0], element >> 1, element & 1
    o_real, o_imag, w_real, w_imag = values[o_slot[0]], values[o_slot[1]], values[w_slot[0]], values[w_slot[1]]
    scale = load_element(workspace, local + 1, GRAD_AMPLITUDE + element)
    scale *= 1 / (o_real * o_real + o_imag * o_imag + w_real * w_real + w_imag * w_imag)
    raising, lowering = (
        _compute_flux(workspace, local, left, 2 + right),
        _compute_flux(workspace, local, 2 + left, right),
    )
    y = real(scale * (raising - lowering))
    grad_o, grad_w = y * -w_real, y * o_real
    if o_slot[1] or w_slot[1]:  # the guide field is out of the plane
        x, z = -imag(scale * (raising + lowering)), -2 * imag(scale * _compute_flux(workspace, local, left, right))
        grad_o, grad_w = grad_o + z * o_imag + x * w_imag, grad_w - z * w_imag + x * o_imag
        add_derivative(out, batch_index, position, tangents, o_slot[1], -(z * o_real + y * w_imag + x * w_real))
        add_derivative(out, batch_index, position, tangents, w_slot[1], z * w_real + y * o_imag - x * o_real)
    add_derivative(out, batch_index, position, tangents, o_slot[0], grad_o)
    add_derivative(out, batch_index, position, tangents, w_slot[0], grad_w)


@inlined
def has_fitted_overlap(tangents: SparseTangents, slab: RecordArray) -> bool:
    """The elements of an overlap change together."""
    return has_derivatives(tangents, slab.overlap[1, 0, 0]) or has_derivatives(tangents, slab.overlap[1, 0, 1])


@inlined
def sweep_canted_run(
    values: FloatArray,
    batch_index: int,
    tangents: SparseTangents,
    slabs: RecordArray,
    run: RecordArray,
    kinetic: SimdVector,
    basis_k: SimdVector,
    workspace: FloatArray,
    upper_amplitude: Matrix,
    out: FloatArray,
    positions: tuple[int, int, int, int],
    needs_kinetic: bool,
) -> None:
    """Add the derivatives by the slices, and move LEFT and RIGHT from the top of a run to its bottom.

    The derivatives of an amplitude by A and B, the latter negated, propagate downwards as A and B do upwards.
    """
    row, state, local, first = values[batch_index], len(slabs) - 1, len(slabs) - 2, run.slice_start
    multiply_matrices(workspace, (first, INVERSE_A), (state, RIGHT), (local, SOLUTIONS))
    multiply_matrices(workspace, (state, LEFT), upper_amplitude, (local, A))
    for element in range(4):
        transposed = 2 * (element & 1) + (element >> 1)
        store_element(workspace, local, ADJOINT_A + element, -load_element(workspace, local, A + transposed))
        store_element(workspace, local, ADJOINT_B + element, -load_element(workspace, state, LEFT + transposed))
    for j in range(first, run.slice_stop):
        slab, upper_slab = slabs[j], slabs[j - 1]
        _cross_slice(workspace, j, (local, ADJOINT_A), (local, LOWER_ADJOINT))
        has_sld = needs_kinetic or has_derivatives(tangents, slab.absorption)
        has_sld |= has_derivatives(tangents, slab.potential[0]) or has_derivatives(tangents, slab.potential[1])
        has_rotation = j > first and has_fitted_overlap(tangents, upper_slab)
        if has_sld or has_rotation or has_derivatives(tangents, slab.thickness):
            for matrix in range(A, INVERSE_A, 4):
                target = LOWER_MEAN if matrix == LOWER_FIELD else matrix
                multiply_matrices(workspace, (j, matrix), (local, SOLUTIONS), (local, target))
            if has_sld:
                _average_fields(row, slab, kinetic, workspace, local)
            for element in range(4):
                if positions[element] >= 0:
                    position = positions[element]
                    if has_sld:
                        _add_sld_derivatives(
                            slab, basis_k, batch_index, tangents, workspace, local, element, out, position
                        )
                    if has_derivatives(tangents, slab.thickness):
                        _add_thickness_derivative(
                            row,
                            slab,
                            row[run.potential[0]],
                            basis_k,
                            batch_index,
                            tangents,
                            workspace,
                            local,
                            element,
                            out,
                            position,
                        )
                    if has_rotation:
                        _add_overlap_derivatives(
                            row, upper_slab, batch_index, tangents, workspace, local, element, out, position
                        )
        if j + 1 < run.slice_stop:
            o, w = _load_rotation(row, slab, kinetic)
            _rotate_states(workspace, (local, LOWER_ADJOINT), (local, ADJOINT_A), o, -conj(w))
    for element in range(4):
        transposed = 2 * (element & 1) + (element >> 1)
        store_element(workspace, state, LEFT + element, -load_element(workspace, local, LOWER_ADJOINT + 4 + transposed))
        store_element(workspace, state, RIGHT + element, load_element(workspace, local, SOLUTIONS + element))
