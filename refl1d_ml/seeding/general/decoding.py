"""Autoregressive decoding of a slab stack.

Each step decides the depth, SLD contrast and roughness of one interface, conditioned on the earlier steps. Interfaces
are ordered by expected reflected power: a strong reflection is the easiest to locate, and the best reference for the
others. Training uses the same steps with teacher forcing.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.seeding.general import geometry
from refl1d_ml.seeding.general.context_features import (
    CANDIDATE_FEATURE_COUNT,
    STACK_FEATURE_COUNT,
    compute_context_features,
)
from refl1d_ml.seeding.general.correlation_features import compute_correlation_features
from refl1d_ml.seeding.general.preprocessing import SLD_TO_QC_SQUARED, Fringes
from refl1d_ml.seeding.general.slab_distribution import (
    EPSILON,
    RHO,
    ROUGHNESS,
    THICKNESS,
    SlabDistribution,
    apply_kalman_update,
)

INNOVATION_GRID = np.linspace(-2.625, 2.625, 15)  # the network's classes for a contrast or a roughness

_LOG_POWER_JITTER = 0.8  # 1σ. The ranges give the power only roughly, so samples decode in different orders.
# From these candidate counts of one layer, the first step spans that layer, and a coarse step precedes it.
_MIN_SPANNED_CANDIDATES, _MIN_COARSE_CANDIDATES = 50.0, 150.0


class DecodingStep:
    """Decodes the interfaces `target_indices` (sample,) from the curves `curve_indices` (channel, sample) of `fringes`.

    The *stack* axis is those two axes, flattened.
    """

    def __init__(
        self,
        fringes: Fringes,
        curve_indices: IntArray,
        distribution: SlabDistribution,
        step_kind: int,
        is_decoded: BoolArray,
        target_indices: IntArray,
    ) -> None:
        self.distribution, self.kind, self._fringes = distribution, step_kind, fringes
        stack_count, interface_count = is_decoded.shape
        targets = np.empty(curve_indices.shape, geometry.TARGET_DTYPE)
        targets["curve_index"], targets["interface_index"] = curve_indices, target_indices
        targets["step_kind"] = step_kind
        self.targets = targets.ravel()
        self._interfaces = np.empty(is_decoded.shape, geometry.INTERFACE_DTYPE)
        self.weights, self.variance_reductions = np.empty((stack_count, 4, interface_count)), np.empty((stack_count, 4))
        geometry.compute_step_geometry(
            fringes.distances,
            fringes.max_resolved_q,
            *distribution,
            is_decoded,
            self.targets,
            self._interfaces,
            self.weights,
            self.variance_reductions,
            np.zeros((2, interface_count + 1, interface_count + 1)),
        )

    def compute_features(self, candidates: FloatArray, stacks: slice = slice(None)) -> tuple[FloatArray, FloatArray]:
        """(stack, feature) and (stack, feature, candidate), for DEPTH and MEAN_SLD innovations (stack, 2, candidate).

        The candidate count must be a multiple of SIMD_WIDTH.
        """
        candidates = np.ascontiguousarray(candidates, np.float32)
        features = (
            np.empty((len(candidates), STACK_FEATURE_COUNT), np.float32),
            np.empty((len(candidates), CANDIDATE_FEATURE_COUNT, candidates.shape[2]), np.float32),
        )
        arguments = (self._fringes, self.targets[stacks], self._interfaces[stacks], candidates, *features)
        compute_correlation_features(*arguments)
        compute_context_features(*arguments)
        return features

    def apply_decisions(self, innovations: FloatArray, mask: BoolArray | bool = True) -> None:
        """Condition the distribution on `innovations` (stack, decision), for the decisions in `mask` (decision,)."""
        mean, covariance = self.distribution[:2]
        innovations, workspace = np.ascontiguousarray(innovations, float), np.empty(mean.shape[2])
        apply_kalman_update(mean, covariance, self.weights, self.variance_reductions * mask, innovations, workspace)


def iter_decoding_steps(
    fringes: Fringes, curve_indices: IntArray, distribution: SlabDistribution, rng: np.random.Generator
) -> Iterator[DecodingStep]:
    """Each step. The caller applies a step's decisions before the next step.

    The stacks of `distribution` correspond to the flattened `curve_indices` (channel, sample). The channels of a sample
    share their thicknesses, and decode their interfaces in one order.
    """
    channel_count, sample_count = curve_indices.shape
    curves, samples = curve_indices[0], np.arange(sample_count)
    mean, std = distribution.mean[:sample_count], distribution.compute_std()[:sample_count]
    thickness, indices = mean[:, THICKNESS], np.arange(mean.shape[2])
    q, absorbance = 0.3 * fringes.q_scale[curves, None], distribution.absorption[:sample_count] * thickness
    absorbance_above = absorbance.cumsum(axis=1) - absorbance
    attenuation = (q * mean[:, ROUGHNESS]) ** 2 + SLD_TO_QC_SQUARED * absorbance_above / q
    visibility = np.exp(_LOG_POWER_JITTER * rng.standard_normal(thickness.shape) - np.minimum(attenuation, 30))
    is_decoded = np.zeros((channel_count, *thickness.shape), bool)
    to_contrasts, to_variances = _get_contrast_matrices(len(indices))
    rho_mean, rho_covariance = distribution.mean[:, RHO], distribution.covariance[:, RHO].reshape(-1, len(indices) ** 2)

    def compute_power() -> FloatArray:
        power = (rho_mean @ to_contrasts) ** 2 + 0.5 * np.abs(rho_covariance @ to_variances)
        return visibility * (power.reshape(is_decoded.shape).sum(axis=0) + EPSILON)

    def build_step(step_kind: int, target_indices: IntArray) -> DecodingStep:
        return DecodingStep(
            fringes, curve_indices, distribution, step_kind, is_decoded.reshape(-1, len(indices)), target_indices
        )

    power = compute_power()
    anchor = power.argmax(axis=1)
    is_decoded[:, samples, anchor] = True
    columns = (fringes.distances[curves, None, :-1] < thickness[..., None]).sum(axis=2)
    max_q = fringes.max_resolved_q[curves[:, None], columns]
    sld_counts = std[:, RHO] * thickness * (SLD_TO_QC_SQUARED / (2 * geometry.SLD_PHASE_NOISE)) / max_q
    candidate_counts = (np.maximum(std[:, THICKNESS] * max_q, 1) * np.maximum(sld_counts, 1))[:, :-1]
    max_count = candidate_counts.max(axis=1, keepdims=True)
    is_above = indices <= candidate_counts.argmax(axis=1)[:, None]  # the layer with the most candidates
    is_opposite_anchor = is_above != is_above[samples, anchor][:, None]
    is_eligible = np.where(max_count > _MIN_SPANNED_CANDIDATES, is_opposite_anchor, ~is_decoded[0])
    first_target = (is_eligible * power).argmax(axis=1)
    if 2 * np.count_nonzero(max_count > _MIN_COARSE_CANDIDATES) > sample_count:
        yield build_step(geometry.COARSE_STEP, first_target)
    yield build_step(geometry.FIRST_STEP, first_target)
    is_decoded[:, samples, first_target] = True
    yield build_step(geometry.ANCHOR_STEP, anchor)
    for _ in indices[2:]:
        target = (~is_decoded[0] * compute_power()).argmax(axis=1)
        yield build_step(geometry.LATER_STEP, target)
        is_decoded[:, samples, target] = True


@cache
def _get_contrast_matrices(interface_count: int) -> tuple[FloatArray, FloatArray]:
    """From the SLDs to the contrasts, and from the SLDs' flattened covariance to the contrasts' variances."""
    differences = np.eye(interface_count) - np.eye(interface_count, k=1)
    return differences, (differences[:, None] * differences).reshape(-1, interface_count)
