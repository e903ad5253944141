"""Finds the groups of models in a problem that have only a few parameters in common."""

import copy
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem
from bumps.parameter import FreeVariables, flatten
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from refl1d_ml import compat
from refl1d_ml.arrays import BoolArray, FloatArray, IntArray

MAX_JOINED_MODEL_COUNT = 4


def list_dependencies(items: Any) -> list[Any]:
    """The parameters in `items` and in their expressions, as bumps' `unique` lists them in quadratic time."""
    parameters = flatten(items)
    parameters += [other for item in parameters for other in item.parameters()]
    return list({id(parameter): parameter for parameter in parameters}.values())


def _get_dependency_ids(items: Any) -> set[int]:
    return set(map(id, list_dependencies(items)))


class Partition:
    """The grouping with the lowest sum of the shared parameter count and the largest local parameter count."""

    def __init__(self, problem: FitProblem) -> None:
        self.problem, self._models = problem, compat.get_models(problem)
        self._indices = {id(parameter): index for index, parameter in enumerate(problem.parameters)}
        is_used = np.zeros((len(self._models), len(self._indices)), bool)
        for index, (model, row) in enumerate(zip(self._models, is_used, strict=True)):
            ids = _get_dependency_ids([model.parameters(), list(problem.freevars.get_model(index).values())])
            row[self._get_indices(ids)] = True
        use_counts = is_used.sum(axis=0)
        groupings = [_group_models(is_used, is_used[:, use_counts <= count]) for count in np.union1d(use_counts, [1])]
        _, groups, is_shared = min(groupings, key=lambda grouping: grouping[0])
        self._constraint_ids = [
            _get_dependency_ids([side for side in (constraint.a, constraint.b) if hasattr(side, "parameters")])
            for constraint in problem.constraints
        ]
        # A constraint between the local parameters of several groups joins them, unless that makes a large group.
        local_links = is_used & ~is_shared
        constraint_links = [local_links[:, self._get_indices(ids)].any(axis=1) for ids in self._constraint_ids]
        joined = _group_models(is_used, np.column_stack([local_links, *constraint_links]))
        if max(map(len, joined[1])) <= MAX_JOINED_MODEL_COUNT:
            _, groups, is_shared = joined
        self.groups = groups  # of model indices
        self.shared_indices: IntArray = np.flatnonzero(is_shared)  # into the problem's parameters

    def _get_indices(self, ids: set[int]) -> list[int]:
        """Of the free parameters among those objects."""
        return [self._indices[key] for key in ids if key in self._indices]

    def build_subproblem(self, group_indices: Sequence[int]) -> FitProblem:
        """The problem of these groups, on the same `Parameter` objects.

        It omits the constraints that involve a parameter of other groups.
        """
        problem, indices = self.problem, sorted(index for group in group_indices for index in self.groups[group])
        parameter_sets = {name: copy.copy(item) for name, item in problem.freevars.parametersets.items()}
        names = [str(index) for index in indices]
        for parameter_set in parameter_sets.values():
            parameter_set.names, parameter_set.parameters = names, parameter_set.parameters[indices]
        with warnings.catch_warnings(action="ignore"):  # The whole problem has given those that matter.
            subproblem = FitProblem(
                [self._models[index] for index in indices],
                weights=[problem.weights[index] for index in indices],
                penalty_nllf=problem.penalty_nllf,
                freevars=FreeVariables(names, parameter_sets),
            )
        foreign_ids = self._indices.keys() - set(map(id, subproblem.parameters))
        # In a prior or a constraint, the reference of a free variable has the value of the active model.
        if (active_index := compat.get_active_model_index(problem)) in indices:
            subproblem.set_active_model(indices.index(active_index))
        elif references := {id(item.reference) for item in parameter_sets.values()} - self._indices.keys():
            foreign_ids |= references
            bounded = compat.get_bounded_parameters(subproblem)
            bounded[:] = [item for item in bounded if references.isdisjoint(_get_dependency_ids(item))]
        constraints = zip(problem.constraints, self._constraint_ids, strict=True)
        subproblem.constraints = [constraint for constraint, ids in constraints if foreign_ids.isdisjoint(ids)]
        return subproblem

    def get_parameter_indices(self, subproblem: FitProblem) -> IntArray:
        """The index of each of its parameters in the whole problem."""
        return np.array([self._indices[id(parameter)] for parameter in subproblem.parameters], int)


def compute_prior_weights(subproblems: Sequence[FitProblem]) -> list[FloatArray]:
    """For each subproblem, `Subproblem.prior_weights`."""
    ids = [
        [id(item) for item in compat.get_bounded_parameters(subproblem) if hasattr(item.prior, "std")]
        for subproblem in subproblems
    ]
    counts = Counter(key for keys in ids for key in keys)
    return [np.array([1 / counts[key] for key in keys]) for keys in ids]


def _group_models(is_used: BoolArray, is_linked: BoolArray) -> tuple[int, list[list[int]], BoolArray]:
    """Joins the models that have a column of `is_linked` (model, link) in common. `is_used` is (model, parameter).

    Returns the size to minimize, the groups, and which parameters are shared.
    """
    links = csr_array(is_linked, dtype=float)
    labels = connected_components(links @ links.T, directed=False)[1]
    has_parameters = is_used.any(axis=1)
    labels[~has_parameters] = labels[np.argmax(has_parameters)]  # A problem needs a free parameter.
    groups = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
    is_in_group = np.array([is_used[group].any(axis=0) for group in groups])
    is_shared = is_in_group.sum(axis=0) > 1
    return int(is_shared.sum() + (is_in_group & ~is_shared).sum(axis=1).max()), groups, is_shared
