"""The geometry of one decoding step: the feasible depths of its target interface, and their effect on other slabs."""

import math

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, RecordArray
from refl1d_ml.numerics.jit import compiled_without_allocation, inlined
from refl1d_ml.seeding.general.preprocessing import SLD_TO_QC_SQUARED
from refl1d_ml.seeding.general.slab_distribution import (
    CONTRAST,
    DEPTH,
    EPSILON,
    MEAN_SLD,
    RHO,
    ROUGHNESS,
    SIGMA,
    THICKNESS,
)

# The kinds of step, in order. A coarse step precedes the first if a thick layer leaves too many candidates. The anchor
# is the interface from which the first depth is measured, so the anchor's step decides no depth.
COARSE_STEP, FIRST_STEP, ANCHOR_STEP, LATER_STEP = range(4)

# The measurement noise of DEPTH and MEAN_SLD, as a phase in radians at the highest resolved Q.
DEPTH_PHASE_NOISE, SLD_PHASE_NOISE = 0.5, 0.12
_CONTRAST_VARIANCE_REDUCTION, _ROUGHNESS_VARIANCE_REDUCTION = 0.83, 0.67
_COARSE_STD_RATIO = 40.0  # of a depth's standard deviations before and after a coarse step
_COARSE_CANDIDATE_COUNT = 150.0  # approximately, left by a coarse step
_SEARCH_SIGMAS = 3.2
_WIDE_SEARCH_SIGMAS = 6.0  # where ranges start near 0 Å: all layers are then often thin, far out in the Gaussian's tail

# The target interface of one stack. Its *path* leads to it from the *reference*: the nearest decoded interface.
TARGET_DTYPE = np.dtype(
    [
        *((name, "i4") for name in ("curve_index", "interface_index", "step_kind")),
        ("path_length", "f4"),  # Å, negative upwards
        ("path_sld", "f4"),  # the mean SLD along the path
        ("prior_std", "f4", (2,)),  # for DEPTH and MEAN_SLD
        ("noise_std", "f4", (2,)),
        ("update_std", "f4", (2,)),  # of the change of the mean
        ("min_offset", "f4"),  # Å: the changes of depth that the ranges allow
        ("max_offset", "f4"),
        ("total_variance", "f4"),  # of the total thickness
    ]
)
# Each interface of that stack, with the slab below it.
INTERFACE_DTYPE = np.dtype(
    [
        (name, "f4")
        for name in (
            *("thickness", "depth", "rho", "rho_std", "absorption", "roughness", "roughness_variance"),
            "thickness_slope",  # the derivative of the thickness's conditional mean with respect to the target's depth
            "path_sign",  # 1 or -1 if the slab is on the path, else 0
            "contrast",  # in SLD
            "contrast_variance",
            "is_coupled",  # 1 if the interface moves with the target, else 0
            "depth_variance",  # relative to the target if coupled, else to the reference
            "integral_variance",  # of the integral of the SLD, likewise
            "is_decoded",
        )
    ]
)


@inlined
def _compute_sum_variance(sums: FloatArray, quantity: int, first: int, second: int) -> float:
    """The variance of the sum over the slabs between the interfaces `first` and `second`."""
    variance = sums[quantity, first, first] + sums[quantity, second, second] - 2 * sums[quantity, first, second]
    return max(variance, 0.0)


@compiled_without_allocation
def compute_step_geometry(
    distances: FloatArray,
    max_resolved_q: FloatArray,
    mean: FloatArray,
    covariance: FloatArray,
    ranges: FloatArray,
    absorption: FloatArray,
    is_decoded: BoolArray,
    targets: RecordArray,
    all_interfaces: RecordArray,
    weights: FloatArray,
    variance_reductions: FloatArray,
    sums: FloatArray,
) -> None:
    """Fill the float fields of `targets` (stack,), `all_interfaces` (stack, interface), and the next two arguments.

    Those are as `apply_kalman_update` takes them, and the first six are fields of `Fringes` and `SlabDistribution`.
    `sums` (2, interface + 1, interface + 1) is a workspace of zeros, for the covariances of the interfaces' depths and
    of the integrals of the SLD down to them.
    """
    count = is_decoded.shape[1]
    for stack in range(len(targets)):
        target, interfaces = targets[stack], all_interfaces[stack]
        index, depth = target.interface_index, 0.0
        for j in range(count):
            interface = interfaces[j]
            interface.thickness, interface.depth = (
                min(max(mean[stack, THICKNESS, j], ranges[stack, 0, j]), ranges[stack, 1, j]),
                depth,
            )
            interface.rho, interface.rho_std = mean[stack, RHO, j], math.sqrt(abs(covariance[stack, RHO, j, j]))
            interface.roughness, interface.roughness_variance = (
                mean[stack, ROUGHNESS, j],
                abs(covariance[stack, ROUGHNESS, j, j]),
            )
            interface.absorption, interface.is_decoded = absorption[stack, j], is_decoded[stack, j]
            interface.contrast, interface.contrast_variance = interface.rho, interface.rho_std * interface.rho_std
            if j:
                interface.contrast -= mean[stack, RHO, j - 1]
                interface.contrast_variance = abs(
                    interface.contrast_variance
                    + covariance[stack, RHO, j - 1, j - 1]
                    - 2 * covariance[stack, RHO, j - 1, j]
                )
            depth += interface.thickness
            row_sum = weighted_row_sum = 0.0
            for i in range(j + 1):
                row_sum += covariance[stack, THICKNESS, j, i]
                weighted_row_sum += covariance[stack, RHO, j, i] * interfaces[i].thickness * interface.thickness
                sums[THICKNESS, j + 1, i + 1] = sums[THICKNESS, i + 1, j + 1] = sums[THICKNESS, j, i + 1] + row_sum
                sums[RHO, j + 1, i + 1] = sums[RHO, i + 1, j + 1] = sums[RHO, j, i + 1] + weighted_row_sum
        target.total_variance = sums[THICKNESS, count, count]

        reference, min_distance, low, high = index, np.inf, -np.inf, np.inf
        for j in range(count):
            if is_decoded[stack, j] and j != index and target.step_kind != ANCHOR_STEP:
                distance = abs(interfaces[j].depth - interfaces[index].depth)
                if distance < min_distance:
                    reference, min_distance = j, distance
                min_change = max_change = 0.0
                for i in range(min(j, index), max(j, index)):
                    min_change = min_change + ranges[stack, 0, i] - mean[stack, THICKNESS, i]
                    max_change = max_change + ranges[stack, 1, i] - mean[stack, THICKNESS, i]
                low = max(low, min_change if j < index else -max_change)
                high = min(high, max_change if j < index else -min_change)
        target.path_length, target.path_sld = interfaces[index].depth - interfaces[reference].depth, 0.0
        contrast_sign = 1.0 if interfaces[index].contrast >= 0 else -1.0
        for j in range(count):
            interface = interfaces[j]
            interface.path_sign = weights[stack, DEPTH, j] = 1.0 * (j < index) - (j < reference)
            weights[stack, MEAN_SLD, j] = (
                abs(interface.path_sign) * interface.thickness / (abs(target.path_length) + EPSILON)
            )
            weights[stack, CONTRAST, j] = contrast_sign * (1.0 * (j == index) - (j + 1 == index))
            weights[stack, SIGMA, j] = j == index
            target.path_sld += weights[stack, MEAN_SLD, j] * interface.rho

        depth_std = math.sqrt(_compute_sum_variance(sums, THICKNESS, reference, index))
        integral_std = math.sqrt(_compute_sum_variance(sums, RHO, reference, index))
        sld_std = integral_std / (abs(target.path_length) + EPSILON)
        column = 0
        while column < distances.shape[1] - 1 and distances[target.curve_index, column] < abs(target.path_length):
            column += 1
        max_q = max_resolved_q[target.curve_index, column]
        depth_noise = DEPTH_PHASE_NOISE / max_q
        sld_noise = SLD_PHASE_NOISE * max_q / (SLD_TO_QC_SQUARED / 2 * abs(target.path_length) + EPSILON)
        if target.step_kind == COARSE_STEP:
            # A coarse depth constrains the SLD weakly, so reduce the SLD's variance only as far as necessary.
            coarse_noise = max(depth_noise, depth_std / _COARSE_STD_RATIO)
            excess_ratio = coarse_noise / depth_noise * sld_std / sld_noise / _COARSE_CANDIDATE_COUNT
            depth_noise, sld_noise = coarse_noise, max(sld_noise, sld_std / min(max(excess_ratio, 0.3), 4.0))
        for decision in range(2):
            prior_std, noise_std = (depth_std, sld_std)[decision], (depth_noise, sld_noise)[decision]
            variance_reductions[stack, decision] = (
                prior_std * prior_std / (prior_std * prior_std + noise_std * noise_std)
            )
            target.prior_std[decision], target.noise_std[decision] = prior_std, noise_std
            target.update_std[decision] = prior_std * math.sqrt(variance_reductions[stack, decision]) + 1e-9
        variance_reductions[stack, CONTRAST] = _CONTRAST_VARIANCE_REDUCTION * (target.step_kind != COARSE_STEP)
        variance_reductions[stack, SIGMA] = _ROUGHNESS_VARIANCE_REDUCTION * (target.step_kind != COARSE_STEP)
        min_length = abs(target.path_length) + (low if reference < index else -high)
        is_wide = reference != index and min_length < 0.05 * (high - low)
        radius = (_WIDE_SEARCH_SIGMAS if is_wide else _SEARCH_SIGMAS) * target.update_std[DEPTH]
        target.min_offset = min(max(low - 2 * depth_noise, -radius), radius / 2)
        target.max_offset = min(max(high + 2 * depth_noise, target.min_offset + radius / 8), radius)

        # The covariance of each depth with the path's length gives its slope.
        precision, previous_slope = 1 / (depth_std * depth_std + EPSILON), 0.0
        reference_slope = (sums[THICKNESS, reference, index] - sums[THICKNESS, reference, reference]) * precision
        for j in range(count):
            interface = interfaces[j]
            interface.is_coupled = j == index or (previous_slope - reference_slope > 0.5 and not is_decoded[stack, j])
            origin = index if interface.is_coupled else reference
            interface.depth_variance = _compute_sum_variance(sums, THICKNESS, origin, j)
            interface.integral_variance = _compute_sum_variance(sums, RHO, origin, j)
            slope = (sums[THICKNESS, j + 1, index] - sums[THICKNESS, j + 1, reference]) * precision
            interface.thickness_slope, previous_slope = slope - previous_slope, slope
