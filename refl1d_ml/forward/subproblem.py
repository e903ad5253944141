"""One of many small problems that have a few parameters in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.numerics.parallel import map_chunks


@dataclass(frozen=True, eq=False)
class Subproblem:
    """Usually one curve. A parameter is *shared* if other subproblems use it too, and *local* otherwise."""

    evaluator: Evaluator
    shared_indices: IntArray  # into its parameters
    shared_columns: IntArray  # the index of each of those among the shared parameters of all subproblems
    shared_count: int  # of all subproblems
    prior_weights: FloatArray  # (prior residual,) one over the number of subproblems that have that prior

    @classmethod
    def from_evaluator(cls, evaluator: Evaluator) -> Subproblem:
        """A whole problem as its only subproblem."""
        return cls(evaluator, np.empty(0, int), np.empty(0, int), 0, np.ones(evaluator.prior.residual_count))

    @cached_property
    def local_indices(self) -> IntArray:
        return np.delete(np.arange(self.evaluator.space.parameter_count), self.shared_indices)

    @cached_property
    def continuous_local_indices(self) -> IntArray:
        return self.local_indices[~self.evaluator.space.discrete[self.local_indices]]

    @cached_property
    def embedding(self) -> FloatArray:
        """(parameter, shared): 1 where a continuous parameter is that shared one."""
        embedding = np.zeros((self.evaluator.space.parameter_count, self.shared_count))
        embedding[self.shared_indices, self.shared_columns] = ~self.evaluator.space.discrete[self.shared_indices]
        return embedding

    @cached_property
    def bounds(self) -> FloatArray:
        """(2, coordinate)"""
        return self.evaluator.space.get_bounds()

    @cached_property
    def has_shared_priors(self) -> bool:
        return bool((self.prior_weights < 1).any())

    def get_local_bounds(self, shared: FloatArray) -> FloatArray:
        """(2, coordinate), with the shared parameters fixed at `shared` (shared,)."""
        bounds = self.bounds.copy()
        bounds[:, self.shared_indices] = shared[self.shared_columns]
        return bounds


def map_evaluators[Result](function: Callable[[int], Result], evaluators: Sequence[Evaluator]) -> list[Result]:
    """`function` of each index, on as many threads as all of `evaluators` allow. It must not call the reference."""
    thread_count = min((evaluator.thread_count for evaluator in evaluators), default=1)
    return map_chunks(lambda chunk: function(chunk.start), len(evaluators), 1, thread_count)
