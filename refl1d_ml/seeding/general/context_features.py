"""The network's inputs besides the correlations: the ranges, the critical edge, and the total thickness.

All are dimensionless. Lengths are multiplied by `Fringes.q_scale`, and SLDs divided by its square or by another SLD.
"""

import math

import numpy as np

from refl1d_ml.arrays import FloatArray, RecordArray
from refl1d_ml.numerics.jit import compiled_without_allocation, inlined
from refl1d_ml.seeding.general import correlation_features
from refl1d_ml.seeding.general.geometry import ANCHOR_STEP, COARSE_STEP, DEPTH_PHASE_NOISE, FIRST_STEP, LATER_STEP
from refl1d_ml.seeding.general.preprocessing import LOW_Q_BIN_COUNT, LOW_Q_FRACTION, SLD_TO_QC_SQUARED, Fringes, Q
from refl1d_ml.seeding.general.slab_distribution import DEPTH, MEAN_SLD

# Both include the correlation features, which come first.
STACK_FEATURE_COUNT = correlation_features.STACK_FEATURE_COUNT + 34
CANDIDATE_FEATURE_COUNT = correlation_features.CANDIDATE_FEATURE_COUNT + 15


@inlined
def _get_clamped(table: FloatArray, position: float) -> float:
    return table[max(min(int(position), len(table) - 1), 0)]


@inlined
def _approximate_log(value: float) -> float:
    """A piecewise linear logarithm, with an error of at most 0.06 and a fraction of the cost."""
    return 0.693 * (np.float32(value).view(np.int32) / 2**23 - 127)


@inlined
def _apply_symlog(value: float) -> float:
    return math.copysign(_approximate_log(1 + abs(value)), value)


@inlined
def _encode_power(fraction: float) -> float:
    return _approximate_log(fraction + 1e-4) / 3 + 1


@compiled_without_allocation
def compute_context_features(
    fringes: Fringes,
    targets: RecordArray,
    all_interfaces: RecordArray,
    candidates: FloatArray,
    stack_features: FloatArray,
    candidate_features: FloatArray,
) -> None:
    """Fill the features after those of `compute_correlation_features`, whose arguments these are."""
    count = all_interfaces.shape[1]
    for stack in range(len(targets)):
        target, interfaces = targets[stack], all_interfaces[stack]
        index, curve = target.interface_index, target.curve_index
        lower, upper = interfaces[index], interfaces[index - 1]  # for the surface, `upper` is the 0 Å substrate
        q_scale, critical_sld = fringes.q_scale[curve], fringes.critical_sld[curve]
        tail_power, log_r = fringes.tail_power[curve], fringes.low_q_log_r[curve]
        bins_per_depth = 1 / fringes.depth_step[curve]
        rms_contrast = math.sqrt(lower.contrast * lower.contrast + lower.contrast_variance) + 1e-6
        critical_q = math.sqrt(SLD_TO_QC_SQUARED * critical_sld)
        undecoded_above = undecoded_below = total_slope = max_sld = 0.0
        for j in range(count):
            undecoded_above += (1 - interfaces[j].is_decoded) * (j < index)
            undecoded_below += (1 - interfaces[j].is_decoded) * (j > index)
            total_slope, max_sld = total_slope + interfaces[j].thickness_slope, max(max_sld, interfaces[j].rho)
        total_thickness, contrast_sign = interfaces[count - 1].depth, 1.0 if lower.contrast >= 0 else -1.0
        features = (
            1.0 * (target.step_kind == COARSE_STEP),
            1.0 * (target.step_kind == FIRST_STEP),
            1.0 * (target.step_kind == ANCHOR_STEP),
            1.0 * (target.step_kind == LATER_STEP),
            1.0 * (index == 0),
            1.0 * (index == count - 1),
            1.0 * (target.path_length > 0),
            count / 5,
            math.sqrt(undecoded_above) / 2,
            math.sqrt(undecoded_below) / 2,
            total_slope,
            _approximate_log(1 + total_thickness * q_scale) / 2 - 2,
            _approximate_log(1 + target.prior_std[DEPTH] * q_scale) / 2,
            _approximate_log(target.noise_std[DEPTH] * q_scale / DEPTH_PHASE_NOISE) / 2,
            _approximate_log(1 + (target.max_offset - target.min_offset) * q_scale) / 2 - 1,
            _approximate_log(1.0 + target.prior_std[MEAN_SLD] / target.noise_std[MEAN_SLD]),
            _apply_symlog(lower.roughness * q_scale),
            _apply_symlog(2 * math.sqrt(lower.roughness_variance) * q_scale),
            abs(lower.contrast) / rms_contrast,
            math.sqrt(lower.contrast_variance) / rms_contrast,
            contrast_sign,
            _apply_symlog(contrast_sign * lower.rho / rms_contrast) / 2,
            _approximate_log(SLD_TO_QC_SQUARED * rms_contrast / (q_scale * q_scale)) / 3 + 2,
            3 * fringes.bins[curve, Q, 0] / q_scale,
            3 * critical_q / q_scale,
            _apply_symlog(4 * (max_sld - critical_sld) / (critical_sld + rms_contrast)),
        )
        for row in range(len(features)):
            stack_features[stack, correlation_features.STACK_FEATURE_COUNT + row] = features[row]
        # The critical edge gives the SLD of a slab that is dense, thick and near the surface.
        for side in range(2):
            slab, row = interfaces[index - side], STACK_FEATURE_COUNT - 4 * (side + 1)
            sld_tolerance = slab.rho_std + 0.02 * (critical_sld + rms_contrast)
            stack_features[stack, row] = _apply_symlog((critical_sld - slab.rho) / sld_tolerance)
            stack_features[stack, row + 1] = _apply_symlog(slab.rho_std / rms_contrast)
            stack_features[stack, row + 2] = _approximate_log(1 + slab.thickness * critical_q) / 2
            stack_features[stack, row + 3] = _approximate_log(1 + slab.depth * critical_q) / 2

        explained_std, noise_std = total_slope * target.prior_std[DEPTH], target.noise_std[DEPTH]
        residual_variance = abs(target.total_variance - explained_std * explained_std) + noise_std * noise_std
        total_margin = 1.5 * math.sqrt(residual_variance) + 6 / q_scale
        path_margin = 1.5 * noise_std + 4 / q_scale
        for candidate in range(candidates.shape[2]):
            offset = candidates[stack, DEPTH, candidate] * target.update_std[DEPTH]
            rho = target.path_sld + candidates[stack, MEAN_SLD, candidate] * target.update_std[MEAN_SLD]
            total, distance = total_thickness + total_slope * offset, abs(target.path_length + offset)
            critical_bin = math.sqrt(SLD_TO_QC_SQUARED * max(rho, 0.0)) * LOW_Q_BIN_COUNT / (LOW_Q_FRACTION * q_scale)
            values = (
                candidates[stack, DEPTH, candidate] / 1.5,
                candidates[stack, MEAN_SLD, candidate] / 1.5,
                1 / (1 + abs(offset - target.min_offset) * q_scale / 2),
                1 / (1 + abs(target.max_offset - offset) * q_scale / 2),
                1 / (1 + max(upper.thickness + upper.thickness_slope * offset, 0.0) * q_scale / 6),
                1 / (1 + max(lower.thickness + lower.thickness_slope * offset, 0.0) * q_scale / 6),
                _approximate_log(1 + distance * q_scale) / 2 - 2,
                # The spectrum has no power beyond the true total thickness, and a peak at the true distance.
                _encode_power(_get_clamped(tail_power, (total - total_margin) * bins_per_depth + 0.5)),
                _encode_power(_get_clamped(tail_power, total * bins_per_depth + 0.5)),
                _encode_power(_get_clamped(tail_power, (total + total_margin) * bins_per_depth + 0.5)),
                _encode_power(
                    _get_clamped(tail_power, (distance - path_margin) * bins_per_depth + 0.5)
                    - _get_clamped(tail_power, (distance + path_margin) * bins_per_depth + 0.5)
                ),
                _get_clamped(log_r, 0.85 * critical_bin) / 2,
                _get_clamped(log_r, 1.05 * critical_bin) / 2,
                _get_clamped(log_r, 1.3 * critical_bin) / 2,
                _apply_symlog((rho - critical_sld) / target.noise_std[MEAN_SLD]) / 2,
            )
            for row in range(len(values)):
                candidate_features[stack, correlation_features.CANDIDATE_FEATURE_COUNT + row, candidate] = values[row]
