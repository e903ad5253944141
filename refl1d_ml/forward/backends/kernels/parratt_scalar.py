"""Parratt's recursion with Névot-Croce roughness, and its derivatives by one adjoint sweep."""

from refl1d_ml.arrays import FloatArray, RecordArray
from refl1d_ml.forward.backends.kernels.parratt_common import (
    add_beam_derivatives,
    add_derivative,
    add_medium_derivatives,
    compute_shifted_q,
    compute_wavevector,
)
from refl1d_ml.forward.backends.kernels.slice_runs import add_run_derivatives, propagate_run
from refl1d_ml.forward.tables import FOUR_PI
from refl1d_ml.forward.tape.interpreter import SparseTangents
from refl1d_ml.numerics.jit import compiled_without_allocation
from refl1d_ml.numerics.simd import (
    SIMD_WIDTH,
    abs_squared,
    broadcast,
    conj,
    exp,
    load,
    load_complex,
    make_complex,
    real,
    store,
    times_i,
)

# Rows of `workspace` (slab, row, 2 × SIMD_WIDTH), in which the recursion stores what the adjoint sweep needs.
# PHASE is the derivative of the amplitude at the top of a slab by that at its bottom.
K, PHASE, FRESNEL_SCALE, FRESNEL, LOWER_AMPLITUDE, INVERSE_DENOMINATOR = range(6)
WORKSPACE_ROW_COUNT = 6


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
    """Add each pass's R to `out`, with derivatives if it has rows for them. `parratt_common` has the arguments.

    `slices` are the slabs that runs refer to. None omits the code for runs, which saves compilation time.
    """
    for batch_index in range(len(values)):
        for stack_pass in passes:
            top, bottom, weight = stack_pass.top, stack_pass.bottom, values[batch_index, stack_pass.weight]
            for node in range(stack_pass.start, stack_pass.stop, SIMD_WIDTH):
                position = stack_pass.output[0, 0] + node - stack_pass.start
                q = compute_shifted_q(nodes, node, stack_pass, values, batch_index)
                kinetic, zero = 0.25 * q * q, make_complex(broadcast(q, 0), 0)

                # In three short loops, the processor overlaps the iterations of the first two.
                for j in range(top, bottom + 1):
                    potential = values[batch_index, slabs[j].potential[0]]
                    k = compute_wavevector(kinetic, potential, values[batch_index, slabs[j].absorption])
                    store(workspace, (j, K, 0), k)
                for j in range(top, bottom):
                    slab, lower = slabs[j], slabs[j + 1]
                    k, k_lower = load_complex(workspace, (j, K, 0)), load_complex(workspace, (j + 1, K, 0))
                    # (k - k') / (k + k') as (k² - k'²) / (k + k')², which does not cancel at high Q.
                    real_step = values[batch_index, lower.potential[0]] - values[batch_index, slab.potential[0]]
                    imag_step = values[batch_index, slab.absorption] - values[batch_index, lower.absorption]
                    k_sum, roughness = k + k_lower, values[batch_index, slab.roughness]
                    fresnel_scale = 1 / (k_sum * k_sum)
                    if roughness != 0:
                        fresnel_scale *= exp(-2 * roughness * roughness * k * k_lower)
                    contrast = make_complex(broadcast(q, FOUR_PI * real_step), FOUR_PI * imag_step)
                    store(workspace, (j, FRESNEL_SCALE, 0), fresnel_scale)
                    store(workspace, (j, FRESNEL, 0), fresnel_scale * contrast)
                    if j > top:
                        store(workspace, (j, PHASE, 0), exp(times_i(k) * (2 * values[batch_index, slab.thickness])))
                amplitude = load_complex(workspace, (bottom - 1, FRESNEL, 0))
                store(workspace, (bottom - 1, LOWER_AMPLITUDE, 0), zero)
                store(workspace, (bottom - 1, INVERSE_DENOMINATOR, 0), zero + 1)
                for j in range(bottom - 2, top - 1, -1):
                    lower = slabs[j + 1]
                    if slices is not None and lower.slice_stop:
                        basis_k = load(workspace, (j + 1, K, 0))
                        lower_amplitude, phase = propagate_run(
                            values, batch_index, slices, lower, kinetic, basis_k, amplitude, workspace
                        )
                        store(workspace, (j + 1, PHASE, 0), phase)
                    else:
                        lower_amplitude = amplitude * load_complex(workspace, (j + 1, PHASE, 0))
                    fresnel = load_complex(workspace, (j, FRESNEL, 0))
                    inverse_denominator = 1 / (1 + fresnel * lower_amplitude)
                    amplitude = (fresnel + lower_amplitude) * inverse_denominator
                    store(workspace, (j, LOWER_AMPLITUDE, 0), lower_amplitude)
                    store(workspace, (j, INVERSE_DENOMINATOR, 0), inverse_denominator)
                index, reflectivity = (batch_index, 0, position), abs_squared(amplitude)
                store(out, index, load(out, index) + weight * reflectivity)
                if out.shape[1] == 1:
                    continue

                grad_amplitude = 2 * weight * conj(amplitude)
                grad_k, grad_kinetic = zero, broadcast(q, 0)
                for j in range(top, bottom + 1):
                    slab = slabs[j]
                    k, grad_k_lower = load_complex(workspace, (j, K, 0)), zero
                    if slices is not None and slab.slice_stop:
                        grad_kinetic += add_run_derivatives(
                            values,
                            batch_index,
                            tangents,
                            slices,
                            slab,
                            kinetic,
                            real(k),
                            grad_amplitude,
                            workspace,
                            out,
                            position,
                        )
                    if j < bottom:
                        k_lower = load_complex(workspace, (j + 1, K, 0))
                        lower_amplitude = load_complex(workspace, (j, LOWER_AMPLITUDE, 0))
                        inverse_denominator = load_complex(workspace, (j, INVERSE_DENOMINATOR, 0))
                        fresnel = load_complex(workspace, (j, FRESNEL, 0))
                        roughness = values[batch_index, slab.roughness]
                        grad_amplitude *= inverse_denominator * inverse_denominator
                        grad_fresnel = grad_amplitude * (1 - lower_amplitude * lower_amplitude)
                        grad_exponent = grad_fresnel * fresnel
                        grad_contrast = 2 * grad_fresnel * load_complex(workspace, (j, FRESNEL_SCALE, 0))
                        grad_product = 2 * roughness * roughness * grad_exponent  # minus that by k k'
                        grad_k += k_lower * (grad_contrast - grad_product)
                        grad_k_lower = -k * (grad_contrast + grad_product)
                        grad_roughness = -4 * roughness * real(grad_exponent * k * k_lower)
                        add_derivative(out, batch_index, position, tangents, slab.roughness, grad_roughness)
                        if j + 1 < bottom:
                            thickness = slabs[j + 1].thickness
                            grad_amplitude *= 1 - fresnel * fresnel
                            grad_path = 2 * times_i(grad_amplitude * lower_amplitude)
                            grad_k_lower += grad_path * values[batch_index, thickness]
                            add_derivative(out, batch_index, position, tangents, thickness, real(grad_path * k_lower))
                            grad_amplitude *= load_complex(workspace, (j + 1, PHASE, 0))
                    if not slab.slice_stop:  # R does not depend on the basis wavevector of a run
                        grad_kinetic += add_medium_derivatives(
                            out, batch_index, position, tangents, slab.potential[0], slab.absorption, grad_k, k
                        )
                    grad_k = grad_k_lower
                grad_q, slope = 0.5 * q * grad_kinetic, load(nodes, (1, node))
                add_beam_derivatives(out, batch_index, position, tangents, stack_pass, grad_q, slope, reflectivity)
