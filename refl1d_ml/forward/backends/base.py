"""The part of `Evaluator` that is the same for every back end."""

import logging
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.compat import clear_polymer_solutions
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.parameter_space import ParameterSpace, evaluate_or_nan
from refl1d_ml.forward.prior import Prior
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.slab_map import SlabMap
from refl1d_ml.numerics.parallel import map_chunks


class BaseEvaluator(ABC):
    slab_map: SlabMap | None = None
    fallback_reason: str | None = None
    is_exact = True
    is_discontinuous = False
    thread_count = core_count = 1
    callback_names: tuple[str, ...] = ()
    operation_count: float
    data: FloatArray
    weight: FloatArray
    is_logarithmic: BoolArray
    reference_order: IntArray

    def __init__(
        self,
        problem: Any,
        space: ParameterSpace,
        datasets: list[Dataset],
        data_count: int,
        prior: Prior,
    ) -> None:
        """Without `datasets`, the theory is minus the reference's residuals."""
        self.problem, self.space, self.datasets, self.prior = problem, space, datasets, prior
        self.reference_order = np.arange(data_count)
        self.data, self.weight = np.zeros(data_count), np.ones(data_count)
        self.is_logarithmic = np.zeros(data_count, bool)
        for dataset in datasets:
            indices = dataset.data_slice
            self.reference_order[dataset.reference_indices] = np.arange(indices.start, indices.stop)
            self.data[indices], self.weight[indices] = dataset.r, dataset.weight / dataset.dr
            self.is_logarithmic[indices] = dataset.is_logarithmic & (dataset.r > 0)
        self.residual_transform = ResidualTransform.from_data(self.data, self.weight, self.is_logarithmic)
        self._row_count = 1 + space.coordinate_count
        self.best_reference: tuple[float, FloatArray] = np.inf, space.get_center()

    @abstractmethod
    def _get_batch_size(self, row_count: int) -> int: ...

    @abstractmethod
    def _compute_theory(self, points: FloatArray) -> FloatArray:
        """(batch, datum)"""

    @abstractmethod
    def _compute_residual_rows(self, points: FloatArray, transform: ResidualTransform, row_count: int) -> FloatArray:
        """(batch, row, datum)"""

    @abstractmethod
    def _compute_terms(
        self, points: FloatArray, transform: ResidualTransform, row_count: int
    ) -> tuple[FloatArray, FloatArray]:
        """As `compute_normal_equations`, for 1 or for all rows."""

    @property
    def preferred_batch_size(self) -> int:
        return self._get_batch_size(self._row_count)

    def compute_reflectivity(self, points: FloatArray, thread_count: int | None = None) -> FloatArray:
        return self._map_batches(self._compute_theory, points, thread_count)

    def compute_cost(
        self, points: FloatArray, transform: ResidualTransform | None = None, constrained: bool = True
    ) -> FloatArray:
        def compute_batch(batch: FloatArray) -> FloatArray:
            normal, slacks = self._compute_terms(batch, transform or self.residual_transform, 1)
            is_feasible = (slacks[:, :, 0] >= 0).all(axis=1) | (not constrained)
            return np.where(is_feasible & np.isfinite(normal[:, 0, 0]), normal[:, 0, 0] / 2, np.inf)

        return self._map_batches(compute_batch, points, None)

    def _map_batches(self, function: Any, points: FloatArray, thread_count: int | None) -> FloatArray:
        points, size = np.ascontiguousarray(points, float), self._get_batch_size(1)
        thread_count = max(1, min(thread_count or self.thread_count, self.thread_count, len(points) // size))
        return np.concatenate(map_chunks(lambda chunk: function(points[chunk]), len(points), size, thread_count))

    def compute_normal_equations(
        self, points: FloatArray, transform: ResidualTransform
    ) -> tuple[FloatArray, FloatArray]:
        return self._compute_terms(points, transform, self._row_count)

    def compute_residuals(self, point: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        return self._compute_residual_rows(np.array([point], float), transform or self.residual_transform, 1)[0, 0]

    def compute_jacobian(self, points: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        points = np.ascontiguousarray(points, float)
        return self._compute_residual_rows(points, transform or self.residual_transform, self._row_count)

    def compute_hessian(self, point: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        rows = np.hstack(
            [self.compute_jacobian(point[None], transform)[0], self.prior.compute_jacobian(point[None])[0]]
        )
        jacobian = rows[1:][self.space.parameter_slice]
        return np.nan_to_num(jacobian @ jacobian.T)

    def compute_probe_residuals(self, point: FloatArray) -> FloatArray:
        self.problem.setp(self.space.denormalize(point))
        return self._read_reference_residuals()

    def compute_reference_nllf(self, point: FloatArray) -> float:
        clear_polymer_solutions()
        # bumps logs a traceback for each point at which the model raises, and returns an infinite cost.
        logger, is_relevant = logging.getLogger(), lambda record: record.module != "fitproblem"
        logger.addFilter(is_relevant)
        try:
            return float(self.problem.nllf(self.space.denormalize(point)))
        finally:
            logger.removeFilter(is_relevant)

    def _read_reference_residuals(self) -> FloatArray:
        residuals = np.zeros(len(self.data))
        residuals[self.reference_order] = evaluate_or_nan(lambda: np.ravel(self.problem.residuals()))
        return residuals

    def compute_reference_residuals(self) -> FloatArray:
        residuals = self._read_reference_residuals()
        if len(residuals) and (cost := residuals @ residuals / 2) < self.best_reference[0]:
            point = self.space.normalize(self.problem.getp())
            if (nllf := cost + self.prior.compute_cost(point[None])[0]) < self.best_reference[0]:
                self.best_reference = float(nllf), point
        return residuals
