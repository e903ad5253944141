"""A Gaussian distribution over the slabs of a stack, which each of the network's decisions conditions further.

A *decision* is a noisy measurement of a linear combination of slab values, such as an interface's depth. Its *variance
reduction* is the fraction of that combination's variance that it removes. Its *innovation* is the change of the
combination's mean, in standard deviations of that change. Training samples the same measurement noise, so the network
does not learn to rely on exact earlier decisions.
"""

import math
from typing import NamedTuple

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.numerics.jit import compiled_without_allocation

THICKNESS, RHO, ROUGHNESS = range(3)  # the quantity axis
# The decision axis: an interface's depth, the mean SLD on the path to it, its SLD contrast, and its roughness.
DEPTH, MEAN_SLD, CONTRAST, SIGMA = range(4)
_DECISION_QUANTITIES = (THICKNESS, RHO, RHO, ROUGHNESS)
EPSILON = 1e-12


class SlabDistribution(NamedTuple):
    """Interfaces are ordered from the incident medium down, each with the slab below it. The substrate is 0 Å thick.

    Lengths are in Å, and SLDs in 1e-6/Å² relative to the incident medium.
    """

    mean: FloatArray  # (stack, quantity, interface)
    covariance: FloatArray  # (stack, quantity, interface, interface)
    thickness_range: FloatArray  # (stack, 2, interface)
    absorption: FloatArray  # (stack, interface)

    def copy_stacks(self, indices: IntArray) -> SlabDistribution:
        return SlabDistribution(*(array.take(indices, axis=0) for array in self))

    def compute_std(self) -> FloatArray:
        """(stack, quantity, interface)"""
        return np.sqrt(np.abs(np.diagonal(self.covariance, axis1=2, axis2=3)))


@compiled_without_allocation
def apply_kalman_update(
    mean: FloatArray,
    covariance: FloatArray,
    weights: FloatArray,
    variance_reductions: FloatArray,
    innovations: FloatArray,
    workspace: FloatArray,
) -> None:
    """Apply the decisions in order, in place.

    `weights` is (stack, decision, interface), `workspace` (interface,), and the two between them (stack, decision).
    """
    interface_count, cross_covariance = weights.shape[2], workspace
    for stack in range(len(weights)):
        for decision in range(len(_DECISION_QUANTITIES)):
            quantity, variance = _DECISION_QUANTITIES[decision], 0.0
            for i in range(interface_count):
                total = 0.0
                for j in range(interface_count):
                    total += covariance[stack, quantity, i, j] * weights[stack, decision, j]
                cross_covariance[i] = total
                variance += total * weights[stack, decision, i]
            if variance > EPSILON:
                precision = variance_reductions[stack, decision] / variance
                for i in range(interface_count):
                    mean[stack, quantity, i] += (
                        cross_covariance[i] * math.sqrt(precision) * innovations[stack, decision]
                    )
                    for j in range(interface_count):
                        covariance[stack, quantity, i, j] -= precision * cross_covariance[i] * cross_covariance[j]


def sample_true_innovations(
    distribution: SlabDistribution,
    weights: FloatArray,
    variance_reductions: FloatArray,
    true_slabs: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """(stack, decision): measurements of `true_slabs`, each as if applied first; NaN for a fixed combination."""
    quantities = list(_DECISION_QUANTITIES)
    variances = np.einsum("sdi,sdij,sdj->sd", weights, distribution.covariance[:, quantities], weights)
    residuals = (weights * (true_slabs - distribution.mean)[:, quantities]).sum(axis=2)
    residuals /= np.sqrt(np.where((variances > EPSILON) & (variance_reductions > 0), variances, np.nan))
    noise = rng.standard_normal(variance_reductions.shape)
    return np.sqrt(variance_reductions) * residuals + np.sqrt(1 - variance_reductions) * noise
