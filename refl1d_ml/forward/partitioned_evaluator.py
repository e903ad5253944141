"""Evaluates a problem with many curves as the sum of its subproblems, at a cost that is linear in their number."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from bumps.fitproblem import FitProblem

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.compat import get_models
from refl1d_ml.errors import InputError
from refl1d_ml.forward.backends.base import BaseEvaluator
from refl1d_ml.forward.datasets import is_reflectometry, read_datasets
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.parameter_space import ParameterSpace, evaluate_or_nan, preserve_parameter_values
from refl1d_ml.forward.partition import Partition, compute_prior_weights
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.subproblem import Subproblem
from refl1d_ml.forward.translate.expressions import ExpressionTranslator
from refl1d_ml.forward.validation import check_problem

MIN_SUBPROBLEM_COUNT = 5
MIN_LOCAL_COUNT = 20  # of all subproblems
MAX_JOINT_CURVE_COUNT = 16  # up to which one search over all parameters is practical, and has the general network
NORMAL_EQUATION_BYTES = 1 << 24  # of one batch


def build_partitioned_evaluator(problem: Any, threads: int | None = None) -> PartitionedEvaluator | None:
    """None unless the problem has enough subproblems, and its cost is the sum of theirs."""
    if not (is_reflectometry(problem) and problem.num_models >= MIN_SUBPROBLEM_COUNT and _has_standard_cost(problem)):
        return None
    check_problem(problem, needs_jacobian=problem.num_models <= MAX_JOINT_CURVE_COUNT)
    partition = Partition(problem)
    shared_count = len(partition.shared_indices)
    is_mostly_local = len(problem.parameters) - shared_count >= max(MIN_LOCAL_COUNT, 2 * shared_count)
    if len(partition.groups) < MIN_SUBPROBLEM_COUNT or not (
        is_mostly_local or problem.num_models > MAX_JOINT_CURVE_COUNT
    ):
        return None
    space = ParameterSpace.from_problem(problem)
    with preserve_parameter_values(problem):
        problem.setp(space.denormalize(space.get_center()))
        subproblems = [partition.build_subproblem([index]) for index in range(len(partition.groups))]
        if not _is_separable(partition, subproblems, space):
            return None
        try:
            evaluators = [build_evaluator(subproblem, threads) for subproblem in subproblems]
        except InputError:  # The whole problem's message has the right model number.
            return None
        if not all(evaluator.datasets for evaluator in evaluators):
            return None
        return PartitionedEvaluator(partition, space, evaluators)


def rebuild_evaluator(evaluator: Evaluator) -> Evaluator:
    """One of the same kind, after the problem's probes have changed."""
    arguments = evaluator.problem, evaluator.core_count
    partitioned = build_partitioned_evaluator(*arguments) if isinstance(evaluator, PartitionedEvaluator) else None
    return partitioned or build_evaluator(*arguments)


def _has_standard_cost(problem: FitProblem) -> bool:
    names = "nllf", "model_nllf", "parameter_nllf", "constraints_nllf", "residuals", "setp"
    is_standard = all(getattr(getattr(problem, name), "__func__", None) is getattr(FitProblem, name) for name in names)
    return is_standard and not hasattr(problem, "setp_hook")


def _is_separable(partition: Partition, subproblems: Sequence[FitProblem], space: ParameterSpace) -> bool:
    """The user's Python can read a parameter that its model does not list, so change all the others and compare."""
    problem, rng = partition.problem, np.random.default_rng(0)
    values, other_values = rng.uniform(space.low, space.high, (2, space.parameter_count))
    costs = []
    for background in values, other_values:
        problem.setp(background)
        for subproblem in subproblems:
            indices = partition.get_parameter_indices(subproblem)
            subproblem.setp(values[indices])
            costs.append(evaluate_or_nan(subproblem.model_nllf))
            subproblem.setp(background[indices])
    return np.allclose(costs[: len(subproblems)], costs[len(subproblems) :], rtol=1e-9, equal_nan=True)


def _renumber_models(message: str, model_indices: Sequence[int]) -> str:
    """From a subproblem's model numbers to the whole problem's."""
    return re.sub(r"^model (\d+)", lambda match: f"model {model_indices[int(match[1]) - 1] + 1}", message)


class PartitionedEvaluator(BaseEvaluator):
    """Has no `slab_map`: networks and mutations work on its subproblems."""

    def __init__(self, partition: Partition, space: ParameterSpace, evaluators: Sequence[Evaluator]) -> None:
        problem, shared_indices = partition.problem, partition.shared_indices
        datasets, (_, prior) = read_datasets(problem), ExpressionTranslator(problem, space).finish()
        super().__init__(problem, space, datasets, datasets[-1].data_slice.stop, prior)
        self.partition = partition
        self.subproblems: list[Subproblem] = []
        self.coordinate_indices: list[IntArray] = []  # of each subproblem, in the whole problem
        problems = [evaluator.problem for evaluator in evaluators]
        for evaluator, prior_weights in zip(evaluators, compute_prior_weights(problems), strict=True):
            indices = partition.get_parameter_indices(evaluator.problem)
            shared = np.flatnonzero(np.isin(indices, shared_indices))
            columns = np.searchsorted(shared_indices, indices[shared])
            self.subproblems.append(Subproblem(evaluator, shared, columns, len(shared_indices), prior_weights))
            self.coordinate_indices.append(np.append(indices, space.q_shift_index))
        model_data: list[list[IntArray]] = [[] for _ in get_models(problem)]
        for dataset in datasets:
            model_data[dataset.model_index].append(np.r_[dataset.data_slice])
        self.data_indices: list[IntArray] = [
            np.concatenate([indices for index in group for indices in model_data[index]]) for group in partition.groups
        ]
        self._split_transforms: WeakKeyDictionary[ResidualTransform, list[ResidualTransform]] = WeakKeyDictionary()
        self.set_subproblem_evaluators(evaluators)

    def set_subproblem_evaluators(self, evaluators: Sequence[Evaluator]) -> None:
        """Evaluators of the same subproblems, such as more accurate ones."""
        self.subproblems = [
            replace(subproblem, evaluator=item) for subproblem, item in zip(self.subproblems, evaluators, strict=True)
        ]
        reasons = (
            _renumber_models(item.fallback_reason, group)
            for item, group in zip(evaluators, self.partition.groups, strict=True)
            if item.fallback_reason
        )
        self.fallback_reason = next(reasons, None)
        self.is_exact = all(item.is_exact for item in evaluators)
        self.is_discontinuous = any(item.is_discontinuous for item in evaluators)
        self.thread_count = min(item.thread_count for item in evaluators)
        self.core_count = min(item.core_count for item in evaluators)
        self.callback_names = tuple(dict.fromkeys(name for item in evaluators for name in item.callback_names))
        self.operation_count = sum(item.operation_count for item in evaluators) + 2e-5 * self._row_count**3

    def split_transform(self, transform: ResidualTransform) -> list[ResidualTransform]:
        if transform not in self._split_transforms:
            fields = transform.stack_arrays()
            self._split_transforms[transform] = [ResidualTransform(*fields[:, item]) for item in self.data_indices]
        return self._split_transforms[transform]

    def _get_batch_size(self, row_count: int) -> int:
        return int(np.clip(NORMAL_EQUATION_BYTES // (8 * max(row_count**2, len(self.data))), 1, 256))

    def _compute_theory(self, points: FloatArray) -> FloatArray:
        theory = np.empty((len(points), len(self.data)))
        for subproblem, coordinates, data in zip(
            self.subproblems, self.coordinate_indices, self.data_indices, strict=True
        ):
            theory[:, data] = subproblem.evaluator.compute_reflectivity(points[:, coordinates])
        return theory

    def _compute_residual_rows(self, points: FloatArray, transform: ResidualTransform, row_count: int) -> FloatArray:
        rows = np.zeros((len(points), row_count, len(self.data)))
        for subproblem, coordinates, data, local_transform in zip(
            self.subproblems, self.coordinate_indices, self.data_indices, self.split_transform(transform), strict=True
        ):
            if row_count > 1:
                local_rows = subproblem.evaluator.compute_jacobian(points[:, coordinates], local_transform)
                rows[:, np.append(0, 1 + coordinates)[:, None], data] = local_rows
            else:
                rows[:, 0, data] = [
                    subproblem.evaluator.compute_residuals(x, local_transform) for x in points[:, coordinates]
                ]
        return rows

    def _compute_terms(
        self, points: FloatArray, transform: ResidualTransform, row_count: int
    ) -> tuple[FloatArray, FloatArray]:
        normal = np.zeros((len(points), row_count, row_count))
        prior_rows, slacks = self.prior.evaluate(points, row_count)
        all_slacks = [slacks]  # A subproblem also has those without which refl1d cannot evaluate it.
        for subproblem, coordinates, local_transform in zip(
            self.subproblems, self.coordinate_indices, self.split_transform(transform), strict=True
        ):
            evaluator, local_points = subproblem.evaluator, points.take(coordinates, axis=1)
            rows = np.append(0, 1 + coordinates)[:row_count]
            if row_count > 1:
                terms = symmetrize(evaluator.compute_normal_equations(local_points, local_transform)[0])
            else:
                terms = 2 * evaluator.compute_cost(local_points, local_transform, constrained=False)[:, None, None]
            if evaluator.prior.residual_count or evaluator.prior.constraint_count:
                residuals, local_slacks = evaluator.prior.evaluate(local_points, len(rows))
                terms -= residuals.mT @ residuals  # `prior_rows` has each of them once.
                all_slacks.append(np.zeros((*local_slacks.shape[:2], row_count)))
                all_slacks[-1][:, :, rows] = local_slacks
            normal[:, rows[:, None], rows] += terms
        return normal + prior_rows.mT @ prior_rows, np.concatenate(all_slacks, axis=1)


def symmetrize(normals: FloatArray) -> FloatArray:
    """(..., row, row), from its lower triangle."""
    return np.where(np.tri(normals.shape[-1], dtype=bool), normals, normals.mT)
