"""The covariance of the fitted parameters, from the Gauss-Newton Hessian."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.subproblem import Subproblem
from refl1d_ml.optimize.discrete import iter_discrete_profiles

UNCONSTRAINED_THRESHOLD = 0.5  # of a parameter's range: above this σ, the range constrains it and the data do not


@dataclass(frozen=True, eq=False)
class BlockCovariance:
    """The covariance of all parts' continuous parameters, in normalized units and in memory linear in their number."""

    conditionals: Sequence[FloatArray]  # for each part, (parameter, parameter) at fixed shared values
    responses: Sequence[FloatArray]  # for each part, (parameter, shared): the derivative of its conditional mean
    shared: FloatArray  # (shared, shared)

    def compute_marginals(self) -> list[FloatArray]:
        """For each part, (parameter, parameter)."""
        items = zip(self.conditionals, self.responses, strict=True)
        return [conditional + response @ self.shared @ response.T for conditional, response in items]


def invert_hessians(parts: Sequence[Subproblem], hessians: Sequence[FloatArray]) -> BlockCovariance:
    """The inverse of the sum of `hessians`, each (parameter, parameter) over one part.

    An unconstrained parameter gets the variance of its range, so that it does not inflate the others' variances.
    """
    covariance = _invert_block_arrow(parts, hessians)
    is_unconstrained = [np.diag(marginal) > UNCONSTRAINED_THRESHOLD**2 for marginal in covariance.compute_marginals()]
    if not any(mask.any() for mask in is_unconstrained):
        return covariance
    use_counts, regularized = np.bincount(np.concatenate([part.shared_columns for part in parts])), []
    for part, hessian, mask in zip(parts, hessians, is_unconstrained, strict=True):
        precision = part.evaluator.space.range_precision * mask
        precision[part.shared_indices] /= use_counts[part.shared_columns]
        regularized.append(hessian + np.diag(precision))
    return _invert_block_arrow(parts, regularized)


def _invert_block_arrow(parts: Sequence[Subproblem], hessians: Sequence[FloatArray]) -> BlockCovariance:
    schur_complement = np.zeros((parts[0].shared_count,) * 2)
    conditionals, responses = [], []
    for part, hessian in zip(parts, hessians, strict=True):
        conditional, local = (
            np.zeros_like(hessian),
            (part.continuous_local_indices[:, None], part.continuous_local_indices),
        )
        conditional[local] = _invert_scaled(hessian[local])
        response = part.embedding - conditional @ (hessian @ part.embedding)
        schur_complement += response.T @ hessian @ response
        conditionals.append(conditional)
        responses.append(response)
    return BlockCovariance(conditionals, responses, _invert_scaled(schur_complement))


def _invert_scaled(hessian: FloatArray) -> FloatArray:
    norms = np.sqrt(np.maximum(np.diag(hessian), 1e-16))
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / np.outer(norms, norms))
    return (eigenvectors / np.maximum(eigenvalues, 1e-14)) @ eigenvectors.T / np.outer(norms, norms)


def compute_discrete_covariance(
    evaluator: Evaluator, point: FloatArray, transform: ResidualTransform, should_stop: StopCallback
) -> FloatArray:
    """What the integer parameters add to the covariance: the spread of the minima at their other values."""
    space = evaluator.space
    covariance = np.zeros((space.parameter_count, space.parameter_count))
    for index, points, costs in iter_discrete_profiles(evaluator, point, transform, should_stop):
        if len(points) > 1 and np.isfinite(costs.min()):
            offsets = (space.denormalize(points) - space.denormalize(point)) / space.span
            weights = np.exp(costs.min() - costs) * np.gradient(offsets[:, index])
            covariance += (offsets.T * weights) @ offsets / weights.sum()
    return covariance
