"""Correlations of the measured fringes with each candidate position of the target interface.

In the Born approximation, each interface contributes one reflected amplitude. The decoded interfaces form a reference
wave, so the fringes correlate with the interference between that wave and the amplitude from the true position.
Averaging over the uncertain position of an undecoded interface attenuates its amplitude as Q increases.
"""

import math

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.numerics.jit import compiled_without_allocation
from refl1d_ml.numerics.simd import (
    SIMD_WIDTH,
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
from refl1d_ml.seeding.general.geometry import FIRST_STEP
from refl1d_ml.seeding.general.preprocessing import (
    ENVELOPE,
    Q_VARIANCE,
    REFRACTED_Q,
    SIGNAL,
    SLD_TO_QC_SQUARED,
    WEIGHT,
    Fringes,
    Q,
)
from refl1d_ml.seeding.general.slab_distribution import DEPTH, MEAN_SLD

_BAND_EDGES = (0, 1, 2, 4, 7, 11, 16)  # in sixteenths of the bins
_BAND_COUNT = len(_BAND_EDGES) - 1
_STACK_FEATURES_PER_BAND, _CANDIDATE_FEATURES_PER_BAND = 11, 6
STACK_FEATURE_COUNT = _STACK_FEATURES_PER_BAND * _BAND_COUNT
CANDIDATE_FEATURE_COUNT = _CANDIDATE_FEATURES_PER_BAND * _BAND_COUNT + 3

# Rows of `terms` (stack, row, bin). The first ten are summed over each band, and also index a band's stack features.
# Powers are fractions of the expected total power. The *model* is the fringe signal that the distribution predicts.
_WEIGHT_SUM, _SIGNAL_SUM, _CROSS_POWER, _ENVELOPE_RATIO, _SIGNAL_POWER, _MODEL_POWER = range(6)
_REFERENCE_POWER, _TARGET_POWER, _TARGET_COHERENT_POWER, _COUPLED_POWER, _SUMMED_ROW_COUNT = range(6, 11)
_TARGET_INTERFERENCE, _COUPLED_INTERFERENCE = 10, 12  # the real part; the imaginary part is the next row
_MODEL, _PHASE_SLOPE, _PATH_Q_SQUARED, _PATH_Q, _ROW_COUNT = range(14, 19)


def compute_correlation_features(
    fringes: Fringes,
    targets: RecordArray,
    interfaces: RecordArray,
    candidates: FloatArray,
    stack_features: FloatArray,
    candidate_features: FloatArray,
) -> None:
    """Fill the first rows of `stack_features` (stack, feature) and `candidate_features` (stack, feature, candidate).

    `candidates` (stack, 2, candidate) holds innovations of DEPTH and MEAN_SLD. The candidate count is a multiple of
    SIMD_WIDTH, and all arrays are float32.
    """
    bins, bin_counts, sums = fringes.bins, fringes.bin_counts, np.empty(_SUMMED_ROW_COUNT)
    terms = np.empty((len(targets), _ROW_COUNT, bins.shape[2]), np.float32)
    _compute_born_terms(bins, bin_counts, targets, interfaces, terms)
    _correlate_candidates(bins, bin_counts, targets, terms, candidates, stack_features, candidate_features, sums)


@compiled_without_allocation
def _compute_born_terms(
    bins: FloatArray, bin_counts: IntArray, targets: RecordArray, all_interfaces: RecordArray, terms: FloatArray
) -> None:
    """Born amplitudes with refraction, absorption and resolution, averaged over the distribution of the slabs."""
    for stack in range(len(targets)):
        target, interfaces = targets[stack], all_interfaces[stack]
        curve, target_interface = target.curve_index, interfaces[target.interface_index]
        for offset in range(0, bin_counts[curve], SIMD_WIDTH):
            q, smearing_rate = load(bins, (curve, Q, offset)), 0.25 * load(bins, (curve, Q_VARIANCE, offset))
            refracted_q = load(bins, (curve, REFRACTED_Q, offset))
            q_squared, zero = q * q, broadcast(q, 0)
            # The phase variance per unit variance of the integral of the SLD.
            refraction_rate = 0.25 * SLD_TO_QC_SQUARED * SLD_TO_QC_SQUARED / (refracted_q * refracted_q)
            reference = coupled = fixed_sum = moving_sum = target_phase = make_complex(zero, zero)
            propagator, total_power = target_phase + 1, zero + 1e-12
            model = phase_slope = target_power = target_coherent_power = zero
            for j in range(len(interfaces)):
                interface = interfaces[j]
                contrast = interface.contrast
                contrast_power = contrast * contrast + interface.contrast_variance
                if interface.is_decoded and target.step_kind <= FIRST_STEP:
                    # The anchor is the only reference, even if the sign of its contrast is unknown.
                    contrast = math.copysign(math.sqrt(contrast_power), contrast)
                broadening = 1 + q_squared * interface.roughness_variance
                roughness_exponent = q_squared * (interface.roughness * interface.roughness)
                attenuation = (
                    roughness_exponent / broadening
                    + q_squared * interface.depth_variance
                    + refraction_rate * interface.integral_variance
                )
                amplitude = propagator * (contrast * exp(-0.5 * attenuation) / sqrt(broadening))
                power = (
                    contrast_power
                    * abs_squared(propagator)
                    * exp(-roughness_exponent / (2 * broadening - 1))
                    / sqrt(2 * broadening - 1)
                )
                total_power += power
                if interface.is_coupled:
                    model += real(amplitude * conj(moving_sum))
                    moving_sum += amplitude
                    if j == target.interface_index:
                        sign = 1.0 if contrast >= 0 else -1.0
                        target_phase = propagator * (sign / sqrt(abs_squared(propagator) + 1e-20))
                        target_power, target_coherent_power = power, abs_squared(amplitude)
                    else:
                        coupled += amplitude
                else:
                    model += real(amplitude * conj(fixed_sum))
                    fixed_sum += amplitude
                    distance = interface.depth - target_interface.depth
                    smearing = 1 + smearing_rate * (distance * distance)
                    reference += amplitude * (1 / (smearing * smearing))
                if interface.thickness > 0:
                    k = sqrt(
                        make_complex(
                            q_squared - SLD_TO_QC_SQUARED * interface.rho,
                            zero + (SLD_TO_QC_SQUARED * interface.absorption + 1e-12),
                        )
                    )
                    propagator = propagator * exp(times_i(k) * interface.thickness) + 1e-8  # avoids slow denormals
                    phase_slope += real(k) * (interface.thickness_slope * interface.path_sign)
                    smearing = 1 + smearing_rate * (interface.thickness * interface.thickness)
                    visibility = 1 / (smearing * smearing)
                    fixed_sum, moving_sum = fixed_sum * visibility, moving_sum * visibility
            weight, signal = load(bins, (curve, WEIGHT, offset)), load(bins, (curve, SIGNAL, offset))
            model, power_weight = 2 * model / total_power, weight / total_power
            path_q_squared = q_squared - SLD_TO_QC_SQUARED * target.path_sld
            target_interference = target_phase * conj(reference) * (weight / sqrt(total_power))
            coupled_interference = coupled * conj(reference) * (power_weight * (signal - model))
            rows = (
                weight,
                weight * signal,
                weight * signal * model,
                power_weight * load(bins, (curve, ENVELOPE, offset)),
                weight * signal * signal,
                weight * model * model,
                power_weight * abs_squared(reference),
                power_weight * target_power,
                power_weight * target_coherent_power,
                power_weight * abs_squared(coupled),
                real(target_interference),
                imag(target_interference),
                real(coupled_interference),
                imag(coupled_interference),
                model,
                phase_slope,
                path_q_squared,
                sqrt(0.5 * (path_q_squared + abs(path_q_squared))),
            )
            for row in range(_ROW_COUNT):
                store(terms, (stack, row, offset), rows[row])


@compiled_without_allocation
def _correlate_candidates(
    bins: FloatArray,
    bin_counts: IntArray,
    targets: RecordArray,
    terms: FloatArray,
    candidates: FloatArray,
    stack_features: FloatArray,
    candidate_features: FloatArray,
    sums: FloatArray,
) -> None:
    """The last three candidate features are the real part, imaginary part and modulus of a matched filter's output."""
    filter_row = _CANDIDATE_FEATURES_PER_BAND * _BAND_COUNT
    for stack in range(len(targets)):
        target, filter_variance = targets[stack], 1e-12
        bin_count = bin_counts[target.curve_index]
        for band in range(_BAND_COUNT):
            start, stop = bin_count * _BAND_EDGES[band] // 16, bin_count * _BAND_EDGES[band + 1] // 16
            for row in range(_SUMMED_ROW_COUNT):
                total = 1e-9
                for i in range(start, stop):
                    total += terms[stack, row, i]
                sums[row] = total
            weight, features = sums[_WEIGHT_SUM], stack_features[stack, _STACK_FEATURES_PER_BAND * band :]
            # A weak amplitude shows only in the residual of the model, whose scale is uncertain and therefore fitted.
            model_scale = min(
                max((sums[_CROSS_POWER] + 0.02 * weight) / (sums[_MODEL_POWER] + 0.02 * weight), 0.3), 2.0
            )
            residual_power = (
                abs(sums[_SIGNAL_POWER] + model_scale * (model_scale * sums[_MODEL_POWER] - 2 * sums[_CROSS_POWER]))
                / weight
            )
            residual_power += 0.005
            features[_WEIGHT_SUM], features[_SIGNAL_SUM] = weight / (stop - start), sums[_SIGNAL_SUM] / weight
            features[_CROSS_POWER] = sums[_CROSS_POWER] / math.sqrt(sums[_SIGNAL_POWER] * sums[_MODEL_POWER] + 1e-6)
            features[_ENVELOPE_RATIO] = 0.5 * math.asinh(math.log(sums[_ENVELOPE_RATIO] / weight))
            for row in range(_SIGNAL_POWER, _SUMMED_ROW_COUNT):
                features[row] = math.sqrt(sums[row] / weight)
            features[_SUMMED_ROW_COUNT] = 1 + math.log(residual_power) / 2
            correlation_scale = 1.5 / math.sqrt(weight * (sums[_REFERENCE_POWER] + 1e-3 * weight) * residual_power)
            amplitude_scale = 0.5 / ((sums[_REFERENCE_POWER] + 1e-3 * weight) * (features[_TARGET_POWER] + 0.01))
            filter_weight = features[_TARGET_POWER] / (residual_power + 0.03)
            filter_variance += filter_weight * filter_weight * sums[_REFERENCE_POWER] * residual_power

            for offset in range(0, candidates.shape[2], SIMD_WIDTH):
                depth_change = load(candidates, (stack, DEPTH, offset)) * target.update_std[DEPTH]
                qc_squared_change = load(candidates, (stack, MEAN_SLD, offset)) * (
                    SLD_TO_QC_SQUARED * target.update_std[MEAN_SLD]
                )
                zero = broadcast(depth_change, 0)
                signal_correlation = model_correlation = make_complex(zero, zero)
                coupled_correlation = zero
                for i in range(start, stop):
                    q_squared = terms[stack, _PATH_Q_SQUARED, i] - qc_squared_change
                    q_change = sqrt(0.5 * (q_squared + abs(q_squared))) - terms[stack, _PATH_Q, i]
                    phase = (
                        depth_change * terms[stack, _PHASE_SLOPE, i] + (depth_change + target.path_length) * q_change
                    )
                    rotation = exp(make_complex(zero, phase))
                    interference = rotation * make_complex(
                        broadcast(zero, terms[stack, _TARGET_INTERFERENCE, i]),
                        terms[stack, _TARGET_INTERFERENCE + 1, i],
                    )
                    signal_correlation += interference * bins[target.curve_index, SIGNAL, i]
                    model_correlation += interference * terms[stack, _MODEL, i]
                    coupled_correlation += real(rotation) * terms[stack, _COUPLED_INTERFERENCE, i]
                    coupled_correlation -= imag(rotation) * terms[stack, _COUPLED_INTERFERENCE + 1, i]
                correlation = signal_correlation - model_correlation * model_scale
                relative_amplitude = real(correlation) * amplitude_scale
                band_features = (
                    real(correlation) * correlation_scale,
                    imag(correlation) * correlation_scale,
                    sqrt(abs_squared(correlation)) * correlation_scale,
                    relative_amplitude / (1 + 0.4 * abs(relative_amplitude)),
                    real(model_correlation) * (correlation_scale * math.sqrt(residual_power)),
                    coupled_correlation * (4 / weight),
                )
                first_row = _CANDIDATE_FEATURES_PER_BAND * band
                for row in range(_CANDIDATE_FEATURES_PER_BAND):
                    store(candidate_features, (stack, first_row + row, offset), band_features[row])
                for row in range(2):
                    previous = load(candidate_features, (stack, filter_row + row, offset)) if band else zero
                    component = imag(correlation) if row else real(correlation)
                    store(candidate_features, (stack, filter_row + row, offset), previous + component * filter_weight)
        for offset in range(0, candidates.shape[2], SIMD_WIDTH):
            score = make_complex(
                load(candidate_features, (stack, filter_row, offset)),
                load(candidate_features, (stack, filter_row + 1, offset)),
            )
            score = score * (1 / math.sqrt(filter_variance))
            score = score * (1 / sqrt(1 + sqrt(abs_squared(score))))
            store(candidate_features, (stack, filter_row, offset), real(score))
            store(candidate_features, (stack, filter_row + 1, offset), imag(score))
            store(candidate_features, (stack, filter_row + 2, offset), sqrt(abs_squared(score)))
