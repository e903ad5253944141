"""A minimum with its uncertainties."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.forward.parameter_space import Q_SHIFT_UNIT, UNIFORM_PRECISION
from refl1d_ml.forward.partitioned_evaluator import PartitionedEvaluator
from refl1d_ml.forward.subproblem import Subproblem
from refl1d_ml.inference.covariance import compute_discrete_covariance, invert_hessians
from refl1d_ml.inference.error_scale import estimate_error_scale
from refl1d_ml.inference.instrument_model import TermTest, compute_score_test
from refl1d_ml.optimize.block_solver import SubproblemState, split_point
from refl1d_ml.optimize.defect_correction import Minimum
from refl1d_ml.optimize.residual_statistics import ResidualStatistics

BOUND_TOLERANCE = 1e-6  # of a parameter's range
MIN_SCORE = 4.0  # the predicted reduction of total χ² below which a term is not refitted
ERROR_SCALE_GROUP_SIZE = 16  # consecutive blocks whose residuals give one estimate of the error scale


@dataclass(frozen=True, eq=False)
class Estimate:
    """`gradient`, `hessian` and `covariance` are in normalized units, and include `error_scale`."""

    evaluator: Evaluator
    minimum: Minimum
    residuals: FloatArray  # (datum,) refl1d's
    q_slopes: FloatArray  # (datum,) their derivatives by a shift of Q, in Å
    error_scale: float
    gradient: FloatArray  # (parameter,)
    hessian: FloatArray  # (parameter, parameter)
    covariance: FloatArray
    # The residuals' nonzero derivatives (parameter, datum), each block after its indices along both axes.
    jacobian_blocks: Sequence[tuple[IntArray, IntArray, FloatArray]]

    @classmethod
    def from_minimum(
        cls, evaluator: Evaluator, minimum: Minimum, error_scale: float | None, should_stop: StopCallback
    ) -> Self:
        """`error_scale=None` estimates it from the residuals."""
        space, point, transform = evaluator.space, minimum.point, minimum.transform
        if isinstance(evaluator, PartitionedEvaluator):
            blocks, data_indices = split_point(evaluator, point, transform), evaluator.data_indices
            parameter_indices = [indices[:-1] for indices in evaluator.coordinate_indices]
        else:
            blocks = [SubproblemState(Subproblem.from_evaluator(evaluator), point, transform)]
            parameter_indices, data_indices = [np.arange(space.parameter_count)], [np.arange(len(evaluator.data))]
        model = _QuadraticModel(blocks, error_scale)
        count, inverse = space.parameter_count, model.covariance
        residuals, q_slopes = np.zeros((2, len(evaluator.data)))
        gradient, hessian = np.zeros(count), np.zeros((count, count))
        covariance = compute_discrete_covariance(
            evaluator, point, transform.scale_errors(model.error_scale), should_stop
        )
        response = np.zeros((count, len(inverse.shared)))
        for index, (indices, data) in enumerate(zip(parameter_indices, data_indices, strict=True)):
            residuals[data], response[indices] = model.rows[index].data[0], inverse.responses[index]
            q_slopes[data] = model.rows[index].q_slopes
            gradient[indices] += model.gradients[index]
            hessian[indices[:, None], indices] += model.hessians[index]
            covariance[indices[:, None], indices] += inverse.conditionals[index]
        covariance += response @ inverse.shared @ response.T
        jacobians = list(zip(parameter_indices, data_indices, (rows.data[1:] for rows in model.rows), strict=True))
        return cls(evaluator, minimum, residuals, q_slopes, model.error_scale, gradient, hessian, covariance, jacobians)

    @classmethod
    def from_blocks(cls, blocks: Sequence[SubproblemState], error_scale: float | None) -> list[Self]:
        """Each block's share of the estimate of the joint problem. Integer parameters have no variance."""
        model, embeddings = _QuadraticModel(blocks, error_scale), [block.subproblem.embedding for block in blocks]
        shared_gradients = [gradient @ item for gradient, item in zip(model.gradients, embeddings, strict=True)]
        shared_hessians = [item.T @ hessian @ item for hessian, item in zip(model.hessians, embeddings, strict=True)]
        total_gradient, total_hessian = np.sum(shared_gradients, axis=0), np.sum(shared_hessians, axis=0)
        return [
            cls(
                block.evaluator,
                Minimum(block.point, block.cost, block.transform),
                model.rows[index].data[0],
                model.rows[index].q_slopes,
                model.error_scale,
                model.gradients[index] + embedding @ (total_gradient - shared_gradients[index]),
                model.hessians[index] + embedding @ (total_hessian - shared_hessians[index]) @ embedding.T,
                covariance,
                [(np.arange(len(covariance)), np.arange(len(block.evaluator.data)), model.rows[index].data[1:])],
            )
            for index, (block, embedding, covariance) in enumerate(
                zip(blocks, embeddings, model.covariance.compute_marginals(), strict=True)
            )
        ]

    @property
    def x(self) -> FloatArray:
        return self.evaluator.space.denormalize(self.minimum.point)

    @property
    def stderr(self) -> FloatArray:
        return np.sqrt(np.diag(self.covariance)) * self.evaluator.space.span

    @property
    def chisq(self) -> float:
        return self.minimum.nllf * get_chisq_per_nllf(self.evaluator.problem)

    @property
    def is_at_bound(self) -> BoolArray:
        space = self.evaluator.space
        tolerance = np.fmin(BOUND_TOLERANCE * space.span, self.stderr / 10)
        return np.asarray((np.abs(self.x - space.limits) <= tolerance).any(axis=0))

    @property
    def is_noise(self) -> bool:
        return ResidualStatistics.from_residuals(self.residuals, len(self.gradient)).is_noise

    def needs_refit(self, test: TermTest) -> bool:
        """Whether the tested term may be significant. A misfit can hide a term that is too large for a linear test."""
        return not (self.is_noise and test.reduction < MIN_SCORE)

    def compute_score_test(self, change: FloatArray) -> TermTest:
        """For a term that adds `change` (datum,) to the residuals, with a coefficient that is uniform within ±1."""
        couplings, scale = np.zeros((len(self.gradient), 1)), self.error_scale
        for parameter_indices, data_indices, jacobian in self.jacobian_blocks:
            couplings[parameter_indices, 0] += jacobian @ change[data_indices] / scale**2
        precision = UNIFORM_PRECISION / 4
        return compute_score_test(self.residuals / scale, change[None] / scale, couplings, self.covariance, precision)

    def list_moved_parameters(self, original: Estimate) -> list[str]:
        """Each parameter that is over 1σ from its `original` value, with both values, the largest change first."""
        stderr = np.fmin(self.stderr, original.stderr)
        distances = np.abs(self.x - original.x) / np.maximum(stderr, 1e-9 * self.evaluator.space.span)
        return [
            f"{self.evaluator.space.labels[index]} = {self.x[index]:.5g} +/- {self.stderr[index]:.2g} "
            f"(not {original.x[index]:.5g})"
            for index in np.argsort(-distances)[: np.sum(distances > 1)]
        ]


class _BlockRows:
    """(1 + parameter, residual): the residuals of a block's data and of its priors, and their derivatives."""

    def __init__(self, block: SubproblemState) -> None:
        self.part, evaluator, row_count = block.subproblem, block.evaluator, 1 + block.evaluator.space.parameter_count
        rows = evaluator.compute_jacobian(block.point[None], block.transform)[0]
        rows = np.nan_to_num(rows, posinf=0, neginf=0)
        self.data, self.q_slopes = rows[:row_count], rows[1 + evaluator.space.q_shift_index] / Q_SHIFT_UNIT
        self.prior = block.compute_prior_rows(block.subproblem.prior_weights)[:row_count]
        self.data_slices = [dataset.data_slice for dataset in evaluator.datasets] or [slice(0, len(evaluator.data))]
        self.data_hessian: FloatArray
        self.prior_hessian: FloatArray
        if len(evaluator.data):
            self.data_hessian, self.prior_hessian = (item[1:] @ item[1:].T for item in (self.data, self.prior))
        else:  # a cost that is not a sum of squares
            self.data_hessian, self.prior_hessian = evaluator.compute_hessian(block.point), np.zeros(())


class _QuadraticModel:
    """The terms that each block adds to the gradient and the Hessian, and the inverse of the whole Hessian."""

    def __init__(self, blocks: Sequence[SubproblemState], error_scale: float | None) -> None:
        parts = [block.subproblem for block in blocks]
        self.rows = rows = list(map(_BlockRows, blocks))
        if error_scale is None:
            group_count = -(-len(rows) // ERROR_SCALE_GROUP_SIZE)
            edges = [index * len(rows) // group_count for index in range(group_count + 1)]
            scales = [_estimate_error_scale(rows[start:stop]) for start, stop in pairwise(edges)]
            error_scale = float(np.sqrt(np.square(scales) @ np.diff(edges) / len(rows)))
        self.error_scale, variance = error_scale, error_scale**2
        self.gradients = [item.data[1:] @ item.data[0] / variance + item.prior[1:] @ item.prior[0] for item in rows]
        self.hessians = [item.data_hessian / variance + item.prior_hessian for item in rows]
        self.covariance = invert_hessians(parts, self.hessians)


def _estimate_error_scale(rows: Sequence[_BlockRows]) -> float:
    """Of the problem that has only these blocks."""
    parts = [item.part for item in rows]
    covariance = invert_hessians(parts, [item.data_hessian + item.prior_hessian for item in rows])
    items = list(zip(parts, rows, covariance.conditionals, covariance.responses, strict=True))
    shared = covariance.shared @ np.hstack([response.T @ item.data[1:] for _, item, _, response in items])
    sensitivities, slices, start = [shared[shared.any(axis=1)]], [], 0
    for part, item, conditional, response in items:
        # Other curves' data move this curve's local parameters through the shared ones.
        local, stop = part.local_indices, start + item.data.shape[1]
        sensitivities.append(response[local] @ shared)
        sensitivities[-1][:, start:stop] += conditional[local] @ item.data[1:]
        slices += [slice(start + data_slice.start, start + data_slice.stop) for data_slice in item.data_slices]
        start = stop
    return estimate_error_scale(np.hstack([item.data[0] for item in rows]), np.vstack(sensitivities), slices)


def get_chisq_per_nllf(problem: Any) -> float:
    """As in `FitProblem.chisq`, which spends longer on the uncertainty of χ² than a local fit takes."""
    dof = getattr(problem, "dof", np.nan)
    return 2 / dof if 0 < dof < np.inf else 1.0
