"""Parratt's recursion on 2×2 spin matrices, for canted moments and spin flip, with derivatives.

Each slab works in the spin states of its own field. With O the overlap of those states across an interface, and
t = k / k' for a state above and one below, the interface has the transmission matrix P = O (1 + t) and the
reflection matrix M = O (1 - t) exp(-2 k k' σ²), element by element, which is refl1d's model of roughness.
If Y is the reflection amplitude just below the interface, X = (P - Y M)⁻¹ (Y P - M) is that just above it.
"""

from refl1d_ml.arrays import FloatArray, RecordArray
from refl1d_ml.forward.backends.kernels import spin_matrices
from refl1d_ml.forward.backends.kernels.canted_runs import has_fitted_overlap, propagate_canted_run, sweep_canted_run
from refl1d_ml.forward.backends.kernels.parratt_common import (
    add_beam_derivatives,
    add_derivative,
    add_medium_derivatives,
    compute_shifted_q,
    compute_wavevector,
    has_derivatives,
)
from refl1d_ml.forward.backends.kernels.spin_matrices import (
    GRAD_AMPLITUDE,
    GRAD_K,
    GRAD_KINETIC,
    LEFT,
    RIGHT,
    invert_matrix,
    load_element,
    load_real,
    multiply_matrices,
    store_element,
)
from refl1d_ml.forward.tables import FOUR_PI
from refl1d_ml.forward.tape.interpreter import SparseTangents
from refl1d_ml.numerics.jit import compiled_without_allocation, inlined
from refl1d_ml.numerics.simd import (
    SIMD_WIDTH,
    SimdVector,
    abs_squared,
    broadcast,
    conj,
    exp,
    imag,
    load,
    make_complex,
    real,
    sqrt,
    store,
    times_i,
)

# Rows of `workspace` (slab, row, 2 × SIMD_WIDTH). A vector takes two rows, and a matrix four.
K, INVERSE_K, PHASE = range(0, 6, 2)
P, M, X, Y, INVERSE, RATIO, ROUGHNESS_FACTOR, REFLECTION_TERM = range(6, 38, 4)
WORKSPACE_ROW_COUNT = spin_matrices.WORKSPACE_ROW_COUNT
# Rows of the second workspace of `spin_matrices`: LEFT Y, X RIGHT, (P + M X) RIGHT, and Y times that.
LEFT_Y, X_RIGHT, INNER, Y_INNER = range(0, 16, 4)
MIN_SPIN_FLIP = 1e-12  # a smaller element of an overlap is a rounding error


@inlined
def _load_overlap(values: FloatArray, slab: RecordArray, element: int, template: SimdVector) -> SimdVector:
    slots = slab.overlap[element >> 1, element & 1]
    return make_complex(broadcast(template, values[slots[0]]), values[slots[1]])


@inlined
def _get_element_step(values: FloatArray, tangents: SparseTangents, slab: RecordArray) -> int:
    """3 if the slab's interface cannot flip the spin, so that only the diagonal elements count, and otherwise 1."""
    spin_flip = abs(values[slab.overlap[1, 0, 0]]) + abs(values[slab.overlap[1, 0, 1]])
    return 3 if spin_flip < MIN_SPIN_FLIP and not has_fitted_overlap(tangents, slab) else 1


@inlined
def _run_recursion(
    values: FloatArray,
    tangents: SparseTangents,
    slabs: RecordArray,
    slices: RecordArray | None,
    stack_pass: RecordArray,
    kinetic: SimdVector,
    workspace: FloatArray,
) -> None:
    top, bottom, local, zero = stack_pass.top, stack_pass.bottom, len(slabs) - 2, make_complex(broadcast(kinetic, 0), 0)
    for j in range(top, bottom + 1):
        slab = slabs[j]
        for spin in range(2):
            k = compute_wavevector(kinetic, values[slab.potential[spin]], values[slab.absorption])
            store_element(workspace, j, K + spin, k)
            store_element(workspace, j, INVERSE_K + spin, 1 / k)
            store_element(workspace, j, PHASE + spin, exp(times_i(k) * values[slab.thickness]))
    for element in range(4):
        store_element(workspace, bottom, X + element, zero)
    for j in range(bottom - 1, top - 1, -1):
        slab, next_slab = slabs[j], slabs[j + 1]
        roughness = values[slab.roughness]
        absorption_step = FOUR_PI * (values[next_slab.absorption] - values[slab.absorption])
        for element in range(4):
            phase = load_element(workspace, j + 1, PHASE + (element >> 1)) * load_element(
                workspace, j + 1, PHASE + (element & 1)
            )
            store_element(workspace, j, Y + element, load_element(workspace, j + 1, X + element) * phase)
            store_element(workspace, j, P + element, zero)
            store_element(workspace, j, M + element, zero)
        if slices is not None and next_slab.slice_stop:
            basis_k = load_real(workspace, j + 1, K)
            propagate_canted_run(values, slices, next_slab, kinetic, basis_k, workspace, (j + 1, X), (j, Y))
        for element in range(0, 4, _get_element_step(values, tangents, slab)):
            lower, upper = element >> 1, element & 1
            k, k_lower = load_element(workspace, j, K + upper), load_element(workspace, j + 1, K + lower)
            inverse = load_element(workspace, j + 1, INVERSE_K + lower)
            potential_step = FOUR_PI * (values[slab.potential[upper]] - values[next_slab.potential[lower]])
            roughness_factor = exp(-2 * roughness * roughness * k * k_lower) if roughness != 0 else zero + 1
            # 1 - t through k'² - k², which does not cancel at high Q.
            contrast = make_complex(broadcast(kinetic, potential_step), absorption_step)
            reflection_term = contrast * inverse / (k + k_lower) * roughness_factor
            overlap = _load_overlap(values, slab, element, kinetic)
            store_element(workspace, j, RATIO + element, k * inverse)
            store_element(workspace, j, ROUGHNESS_FACTOR + element, roughness_factor)
            store_element(workspace, j, REFLECTION_TERM + element, reflection_term)
            store_element(workspace, j, P + element, overlap * (1 + k * inverse))
            store_element(workspace, j, M + element, overlap * reflection_term)
        for index in range(2):  # P - Y M, and then Y P - M negated
            multiply_matrices(workspace, (j, Y), (j, P if index else M), (local, 4 * index))
            for element in range(4):
                term = load_element(workspace, j, (M if index else P) + element)
                difference = term - load_element(workspace, local, 4 * index + element)
                store_element(workspace, local, 4 * index + element, difference * (1 - 2 * index))
        invert_matrix(workspace, (local, 0), (j, INVERSE))
        multiply_matrices(workspace, (j, INVERSE), (local, 4), (j, X))


@inlined
def _needs_wavevector(tangents: SparseTangents, slab: RecordArray, needs_kinetic: bool) -> bool:
    """R does not depend on the basis wavevector of a run."""
    has_potential = has_derivatives(tangents, slab.potential[0]) or has_derivatives(tangents, slab.potential[1])
    return not slab.slice_stop and (needs_kinetic or has_potential or has_derivatives(tangents, slab.absorption))


@inlined
def _add_interface_derivatives(
    values: FloatArray,
    batch_index: int,
    tangents: SparseTangents,
    slabs: RecordArray,
    j: int,
    workspace: FloatArray,
    section: int,
    out: FloatArray,
    position: int,
    needs_k: bool,
) -> None:
    """For one cross-section. The derivatives by k above add to GRAD_K, and those by k below fill the next rows."""
    state, local, slab, thickness = len(slabs) - 1, len(slabs) - 2, slabs[j], slabs[j + 1].thickness
    row, column, grad_row = section & 2, section & 1, GRAD_K + 4 * section
    grad_amplitude, roughness = load_element(workspace, state, GRAD_AMPLITUDE + section), values[slab.roughness]
    grad_roughness = grad_thickness = broadcast(grad_amplitude, 0)
    has_overlap, step = has_fitted_overlap(tangents, slab), _get_element_step(values, tangents, slab)
    has_interface = needs_k or has_overlap or has_derivatives(tangents, slab.roughness)
    for lower in range(2):
        left = grad_amplitude * load_element(workspace, state, LEFT + row + lower)
        left_y = grad_amplitude * load_element(workspace, local, LEFT_Y + row + lower)
        k_lower, index = load_element(workspace, j + 1, K + lower), 2 * lower + column
        grad_path = times_i(
            left * load_element(workspace, local, Y_INNER + index)
            + left_y * load_element(workspace, local, INNER + index)
        )
        grad_thickness += real(grad_path * k_lower)
        grad_k_lower = grad_path * values[thickness]
        for upper in range(2):
            if not has_interface or (step == 3 and upper != lower):
                continue
            element, k = 2 * lower + upper, load_element(workspace, j, K + upper)
            right = load_element(workspace, state, RIGHT + 2 * upper + column)
            x_right = load_element(workspace, local, X_RIGHT + 2 * upper + column)
            overlap, grad_m = _load_overlap(values, slab, element, grad_roughness), left_y * x_right - left * right
            grad_reflection_term = grad_m * load_element(workspace, j, REFLECTION_TERM + element)
            grad_exponent = -2 * roughness * overlap * grad_reflection_term
            grad_roughness += 2 * real(grad_exponent * k * k_lower)
            if not (has_overlap or needs_k):
                continue
            grad_p, ratio = left_y * right - left * x_right, load_element(workspace, j, RATIO + element)
            if has_overlap:
                grad_overlap = grad_p * (1 + ratio) + grad_reflection_term
                add_derivative(out, batch_index, position, tangents, slab.overlap[lower, upper, 0], real(grad_overlap))
                add_derivative(out, batch_index, position, tangents, slab.overlap[lower, upper, 1], -imag(grad_overlap))
            if needs_k:
                grad_k = overlap * (grad_p - grad_m * load_element(workspace, j, ROUGHNESS_FACTOR + element))
                grad_k *= load_element(workspace, j + 1, INVERSE_K + lower)
                grad_k_lower += roughness * grad_exponent * k - grad_k * ratio
                grad_k += roughness * grad_exponent * k_lower + load_element(workspace, state, grad_row + upper)
                store_element(workspace, state, grad_row + upper, grad_k)
        store_element(workspace, state, grad_row + 2 + lower, grad_k_lower)
    add_derivative(out, batch_index, position, tangents, slab.roughness, grad_roughness)
    add_derivative(out, batch_index, position, tangents, thickness, grad_thickness)


@inlined
def _run_adjoint(
    values: FloatArray,
    batch_index: int,
    tangents: SparseTangents,
    slabs: RecordArray,
    slices: RecordArray | None,
    stack_pass: RecordArray,
    kinetic: SimdVector,
    workspace: FloatArray,
    out: FloatArray,
    positions: tuple[int, int, int, int],
) -> None:
    """Add the derivatives of each cross-section whose position in `out` is not negative, and fill GRAD_KINETIC."""
    row, state, local, zero = (
        values[batch_index],
        len(slabs) - 1,
        len(slabs) - 2,
        make_complex(broadcast(kinetic, 0), 0),
    )
    needs_kinetic = has_derivatives(tangents, stack_pass.angle) or has_derivatives(tangents, stack_pass.shift)
    for index in range(GRAD_KINETIC, GRAD_K + 16):
        store_element(workspace, state, index, zero)
    for index in range(8):
        store_element(workspace, state, LEFT + index, zero + (0 if index % 4 % 3 else 1))
    for j in range(stack_pass.top, stack_pass.bottom + 1):
        slab, is_last = slabs[j], j == stack_pass.bottom
        needs_upper_k = _needs_wavevector(tangents, slab, needs_kinetic)
        needs_k = is_fitted = False
        if not is_last:
            needs_k = needs_upper_k or _needs_wavevector(tangents, slabs[j + 1], needs_kinetic)
            is_fitted = needs_k or has_fitted_overlap(tangents, slab) or has_derivatives(tangents, slab.roughness)
            is_fitted |= has_derivatives(tangents, slabs[j + 1].thickness)
            multiply_matrices(workspace, (state, LEFT), (j, INVERSE), (state, LEFT))
            multiply_matrices(workspace, (j, X), (state, RIGHT), (local, X_RIGHT))
            multiply_matrices(workspace, (j, P), (state, RIGHT), (local, INNER))
            multiply_matrices(workspace, (j, M), (local, X_RIGHT), (local, Y_INNER))
            for element in range(4):
                inner = load_element(workspace, local, INNER + element) + load_element(
                    workspace, local, Y_INNER + element
                )
                store_element(workspace, local, INNER + element, inner)
            if is_fitted:
                multiply_matrices(workspace, (state, LEFT), (j, Y), (local, LEFT_Y))
                multiply_matrices(workspace, (j, Y), (local, INNER), (local, Y_INNER))
        for section in range(4):
            position, grad_row = positions[section], GRAD_K + 4 * section
            if position >= 0 and is_fitted:
                _add_interface_derivatives(
                    row, batch_index, tangents, slabs, j, workspace, section, out, position, needs_k
                )
            for spin in range(2 if position >= 0 and (needs_k or needs_upper_k) else 0):
                if needs_upper_k:
                    grad_k, k = load_element(workspace, state, grad_row + spin), load_element(workspace, j, K + spin)
                    grad_kinetic = load_real(workspace, state, GRAD_KINETIC + section) + add_medium_derivatives(
                        out, batch_index, position, tangents, slab.potential[spin], slab.absorption, grad_k, k
                    )
                    store_element(workspace, state, GRAD_KINETIC + section, grad_kinetic)
                store_element(workspace, state, grad_row + spin, load_element(workspace, state, grad_row + 2 + spin))
        if is_last:
            break
        # Each slab multiplies RIGHT by about 2 |O| and divides LEFT by it, which would overflow float32.
        growth = 2 * sqrt(
            abs_squared(_load_overlap(row, slab, 0, kinetic)) + abs_squared(_load_overlap(row, slab, 2, kinetic))
        )
        shrinkage = 1 / growth
        for element in range(4):
            left = load_element(workspace, state, LEFT + element) * load_element(
                workspace, j + 1, PHASE + (element & 1)
            )
            right = load_element(workspace, local, INNER + element) * load_element(
                workspace, j + 1, PHASE + (element >> 1)
            )
            store_element(workspace, state, LEFT + element, left * growth)
            store_element(workspace, state, RIGHT + element, right * shrinkage)
        if slices is not None and slabs[j + 1].slice_stop:
            run, basis_k = slabs[j + 1], load_real(workspace, j + 1, K)
            sweep_canted_run(
                values,
                batch_index,
                tangents,
                slices,
                run,
                kinetic,
                basis_k,
                workspace,
                (j, Y),
                out,
                positions,
                needs_kinetic,
            )


@compiled_without_allocation
def add_reflectivity(
    values: FloatArray,
    tangents: SparseTangents,
    passes: RecordArray,
    slabs: RecordArray,
    slices: RecordArray | None,
    nodes: FloatArray,
    workspace: FloatArray,
    out: FloatArray,
) -> None:
    """As in `parratt_scalar`, for each cross-section that has an output. The last two `slabs` belong to no stack."""
    state = len(slabs) - 1
    for batch_index in range(len(values)):
        for stack_pass in passes:
            weight, output = values[batch_index, stack_pass.weight], stack_pass.output
            for node in range(stack_pass.start, stack_pass.stop, SIMD_WIDTH):
                q, offset = compute_shifted_q(nodes, node, stack_pass, values, batch_index), node - stack_pass.start
                _run_recursion(values[batch_index], tangents, slabs, slices, stack_pass, 0.25 * q * q, workspace)
                positions = (
                    -1 if output[0, 0] < 0 else output[0, 0] + offset,
                    -1 if output[0, 1] < 0 else output[0, 1] + offset,
                    -1 if output[1, 0] < 0 else output[1, 0] + offset,
                    -1 if output[1, 1] < 0 else output[1, 1] + offset,
                )
                for section in range(4):
                    amplitude, index = (
                        load_element(workspace, stack_pass.top, X + section),
                        (batch_index, 0, positions[section]),
                    )
                    store_element(workspace, state, GRAD_AMPLITUDE + section, 2 * weight * conj(amplitude))
                    if positions[section] >= 0:
                        store(out, index, load(out, index) + weight * abs_squared(amplitude))
                if out.shape[1] == 1:
                    continue
                _run_adjoint(
                    values, batch_index, tangents, slabs, slices, stack_pass, 0.25 * q * q, workspace, out, positions
                )
                for section in range(4):
                    if positions[section] >= 0:
                        grad_q, slope = (
                            0.5 * q * load_real(workspace, state, GRAD_KINETIC + section),
                            load(nodes, (1, node)),
                        )
                        grad_weight = abs_squared(load_element(workspace, stack_pass.top, X + section))
                        add_beam_derivatives(
                            out, batch_index, positions[section], tangents, stack_pass, grad_q, slope, grad_weight
                        )
