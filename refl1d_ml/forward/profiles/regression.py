"""Kernel ridge regression of a function with many arguments, for a low-fidelity model.

The metric of the Gaussian kernel is the mean outer product of the fit's own gradients. It finds the combinations of
arguments that matter, such as the sum of thicknesses that gives the height of an interface.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from refl1d_ml.arrays import FloatArray

POINTS_PER_ARGUMENT = 32
MIN_POINT_COUNT, MAX_POINT_COUNT = 64, 384
METRIC_UPDATE_COUNT = 2
KERNEL_WIDTHS = (0.3, 0.5, 0.8, 1.2)  # relative to the rms distance of a point from the mean
RIDGE = 3e-3
COMPONENT_COUNT = 16  # principal components of the results that select the metric and the width


def get_point_count(argument_count: int) -> int:
    return min(max(POINTS_PER_ARGUMENT * argument_count, MIN_POINT_COUNT), MAX_POINT_COUNT)


@dataclass(frozen=True, eq=False)
class KernelRegression:
    argument_means: FloatArray  # (argument,)
    projection: FloatArray  # (argument, axis), to coordinates in which the kernel has unit width
    centers: FloatArray  # (point, axis)
    weights: FloatArray  # (point, result)
    result_means: FloatArray  # (result,)

    @classmethod
    def from_samples(cls, arguments: FloatArray, results: FloatArray) -> Self:
        """From finite `arguments` (point, argument), of which one must vary, and `results` (point, result)."""
        argument_means, result_means = arguments.mean(axis=0), results.mean(axis=0)
        scales = np.where(np.ptp(arguments, axis=0) > 0, arguments.std(axis=0), np.inf)
        inputs, outputs = (arguments - argument_means) / scales, results - result_means
        left, singular_values, _ = np.linalg.svd(outputs, full_matrices=False)
        components, projection = (left * singular_values)[:, :COMPONENT_COUNT], np.eye(len(scales))
        for remaining_count in range(METRIC_UPDATE_COUNT, -1, -1):
            projection /= np.sqrt(np.sum((inputs @ projection) ** 2) / len(inputs))
            fits = [(*_invert_kernel(inputs @ projection / width, components), width) for width in KERNEL_WIDTHS]
            _, kernel, inverse, width = min(fits, key=lambda fit: fit[0])
            projection /= width
            centers, weights = inputs @ projection, inverse @ components
            if not (remaining_count and weights.any()):
                break
            gradients = np.tensordot(kernel, weights[:, :, None] * centers[:, None], 1)
            gradients -= (kernel @ weights)[:, :, None] * centers[:, None]
            projection = np.linalg.qr(gradients.reshape(-1, len(scales)) @ projection.T, mode="r").T
        return cls(argument_means, projection / scales[:, None], centers, inverse @ outputs, result_means)

    def __call__(self, arguments: FloatArray) -> FloatArray:
        kernel = _compute_kernel((arguments - self.argument_means) @ self.projection, self.centers)
        return self.result_means + kernel @ self.weights


def _compute_kernel(points: FloatArray, centers: FloatArray) -> FloatArray:
    exponents = points @ centers.T
    exponents -= np.einsum("ij,ij->i", points, points)[:, None] / 2
    exponents -= np.einsum("ij,ij->i", centers, centers) / 2
    return np.exp(exponents, out=exponents)


def _invert_kernel(centers: FloatArray, outputs: FloatArray) -> tuple[float, FloatArray, FloatArray]:
    """The leave-one-out error, the kernel matrix, and its regularized inverse."""
    kernel = _compute_kernel(centers, centers)
    inverse = np.linalg.inv(kernel + RIDGE * np.eye(len(kernel)))
    return float(np.linalg.norm(inverse @ outputs / np.diag(inverse)[:, None])), kernel, inverse
