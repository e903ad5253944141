"""Evaluators that call refl1d or bumps for every point, for problems that the kernels cannot express."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import get_models
from refl1d_ml.forward.backends.base import BaseEvaluator
from refl1d_ml.forward.backends.scalar_black_box import ScalarBlackBox
from refl1d_ml.forward.backends.secant_fits import run_secant_fits
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.local_fits import LocalFits
from refl1d_ml.forward.parameter_space import ParameterSpace, evaluate_or_nan
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.tape.black_box import BlackBox
from refl1d_ml.forward.translate.expressions import ExpressionTranslator
from refl1d_ml.numerics.processes import ProcessPool

GRADIENT_STEP = 1e-7  # of a parameter's range
MAX_REUSE_CHANGE = 0.05  # the rms change of ln R within which a Jacobian serves oversampled probes
BATCH_SIZE = 4  # enough to share among processes, and few enough that a fit stops promptly


@dataclass
class _ProblemFunction:
    """A method of the problem as a function of a batch of points. It is NaN where the model raises."""

    problem: Any
    space: ParameterSpace
    method_name: str
    result_count: int
    last_batch: tuple[FloatArray, FloatArray] | None = None  # points and results; NaN where it was interrupted

    def __call__(self, points: FloatArray) -> FloatArray:
        results = np.full((len(points), self.result_count), np.nan)
        self.last_batch = points, results
        for point, result in zip(points, results, strict=True):
            result[:] = evaluate_or_nan(self._evaluate_at, point)
        return results

    def _evaluate_at(self, point: FloatArray) -> FloatArray:
        self.problem.setp(self.space.denormalize(point))
        return np.ravel(getattr(self.problem, self.method_name)())


class FiniteDifferenceEvaluator(BaseEvaluator):
    """Forward differences of the reference's residuals."""

    def __init__(
        self,
        problem: Any,
        space: ParameterSpace,
        datasets: list[Dataset],
        data_count: int,
        fallback_reason: str,
        core_count: int = 1,
    ) -> None:
        _, prior = ExpressionTranslator(problem, space).finish()
        super().__init__(problem, space, datasets, data_count, prior)
        self.fallback_reason, self.core_count = fallback_reason, core_count
        self.operation_count = space.coordinate_count * (200 + data_count)
        self._node_counts, self._function = self._count_nodes(), self._make_function()
        self._pool = ProcessPool([self._function], core_count)
        self._scale = np.where(self.weight == 0, 1, self.weight)
        self._black_box = BlackBox(self._compute_compressed_theory, GRADIENT_STEP, self._pool)
        self._last_exact_rows: tuple[FloatArray, FloatArray] | None = None  # a point, and its compressed theory

    def _make_function(self) -> _ProblemFunction:
        return _ProblemFunction(self.problem, self.space, "residuals", len(self.data))

    def _count_nodes(self) -> list[int]:
        return [len(model.probe.calc_Q) for model in get_models(self.problem)] if self.datasets else []

    def _has_new_nodes(self) -> bool:
        """The checks after a fit oversample the probes."""
        return self._count_nodes() != self._node_counts

    def _evaluate_points(self, points: FloatArray) -> FloatArray:
        is_unchanged = not self._has_new_nodes()  # the workers' copies of the problem would miss a change
        self._function.last_batch = None
        try:
            results = self._pool.map_rows(0, points) if is_unchanged else self._function(points)
            self._function.last_batch = points, results
            return results
        finally:
            if is_unchanged and len(self.data) and self._function.last_batch:
                self._keep_best_point(*self._function.last_batch)

    def _keep_best_point(self, points: FloatArray, residuals: FloatArray) -> None:
        costs = np.einsum("ij,ij->i", residuals, residuals) / 2
        if (is_lower := costs < self.best_reference[0]).any():
            points, costs = points[is_lower], costs[is_lower] + self.prior.compute_cost(points[is_lower])
            if costs.min() < self.best_reference[0]:
                self.best_reference = float(costs.min()), self.space.with_q_shift(points[np.argmin(costs)], 0.0)

    def _get_batch_size(self, row_count: int) -> int:
        return BATCH_SIZE if row_count > 1 else 16 * BATCH_SIZE

    def run_local_fits(self, fits: LocalFits) -> bool:
        self._black_box.pool = None if self._has_new_nodes() else self._pool
        run_secant_fits(self, [self._black_box], fits)
        return True

    @np.errstate(all="ignore")
    def _compute_compressed_theory(self, points: FloatArray) -> FloatArray:
        """For reflectometry asinh(R / dR), which gives each datum a similar weight in a secant update."""
        deviation = np.empty((len(points), len(self.data)))
        deviation[:, self.reference_order] = self._evaluate_points(points)
        deviation /= self._scale
        theory, is_log = self.data - deviation, self.is_logarithmic
        theory[:, is_log] = self.data[is_log] * np.exp(-deviation[:, is_log] / self.data[is_log])
        return np.arcsinh(theory * self._scale) if self.datasets else theory

    @np.errstate(all="ignore")
    def _compute_theory_rows(self, points: FloatArray, row_count: int) -> FloatArray:
        theory, parameters = np.zeros((len(points), row_count, len(self.data))), self.space.parameter_slice
        if row_count == 1:
            theory[:, 0] = self._black_box.evaluate(points)
        elif (rows := self._reuse_derivatives(points)) is not None:
            theory[:] = rows
        else:
            tangents = np.tile(np.eye(points.shape[1])[parameters], (len(points), 1, 1))
            results = self._black_box.differentiate(points[:, parameters], points, tangents)
            theory[:, 0], theory[:, 1:][:, parameters] = results
            if not (self._black_box.is_remembering or self._has_new_nodes()):
                self._last_exact_rows = points[-1].copy(), theory[-1].copy()
        if self.datasets:
            theory[:, 1:] *= np.cosh(theory[:, :1]) / self._scale
            theory[:, 0] = np.sinh(theory[:, 0]) / self._scale
        return theory

    def _reuse_derivatives(self, points: FloatArray) -> FloatArray | None:
        """Oversampled probes are many times slower, and have about the derivatives of the original ones nearby."""
        if self._last_exact_rows is None or not self._has_new_nodes():
            return None
        point, rows = self._last_exact_rows
        results = np.tile(rows, (len(points), 1, 1))
        results[:, 0] = self._black_box.evaluate(points)
        changes = np.array([results[:, 0] - rows[0], (points - point) @ rows[1:]])
        return results if np.mean(changes**2, axis=2).max() < MAX_REUSE_CHANGE**2 else None

    def _compute_theory(self, points: FloatArray) -> FloatArray:
        return self._compute_theory_rows(points, 1)[:, 0]

    @np.errstate(all="ignore")
    def _compute_residual_rows(self, points: FloatArray, transform: ResidualTransform, row_count: int) -> FloatArray:
        return transform.apply(self._compute_theory_rows(points, row_count))

    @np.errstate(all="ignore")
    def _compute_terms(
        self, points: FloatArray, transform: ResidualTransform, row_count: int
    ) -> tuple[FloatArray, FloatArray]:
        rows = self._compute_residual_rows(points, transform, row_count)
        prior_rows, slacks = self.prior.evaluate(points, row_count)
        return rows @ rows.transpose(0, 2, 1) + prior_rows.transpose(0, 2, 1) @ prior_rows, slacks


class ScalarCostEvaluator(FiniteDifferenceEvaluator):
    """For a cost that is not a sum of squares: its gradient and Hessian replace the normal equations."""

    def __init__(self, problem: Any, space: ParameterSpace, fallback_reason: str, core_count: int = 1) -> None:
        # bumps' penalty for a violated constraint has no gradient, so exclude the prior where that is possible.
        self._includes_prior = type(problem).nllf is not FitProblem.nllf
        super().__init__(problem, space, [], 0, fallback_reason, core_count)
        self.operation_count *= space.coordinate_count / 2
        self._black_box = self._cost = ScalarBlackBox(self._evaluate_points, GRADIENT_STEP, self._pool)

    def _make_function(self) -> _ProblemFunction:
        return _ProblemFunction(self.problem, self.space, "nllf" if self._includes_prior else "model_nllf", 1)

    def _get_batch_size(self, row_count: int) -> int:
        return 1 if row_count > 1 else super()._get_batch_size(row_count)

    def compute_hessian(self, point: FloatArray, transform: ResidualTransform | None = None) -> FloatArray:
        parameters = self.space.parameter_slice
        normal = self.compute_normal_equations(point[None], self.residual_transform)[0]
        return np.nan_to_num(normal[0, 1:, 1:][parameters, parameters])

    @np.errstate(all="ignore")
    def _compute_terms(
        self, points: FloatArray, transform: ResidualTransform, row_count: int
    ) -> tuple[FloatArray, FloatArray]:
        normal, parameters = np.zeros((len(points), row_count, row_count)), self.space.parameter_slice
        costs = self._cost.evaluate(points)[:, 0]
        normal[:, 0, 0] = 2 * costs
        for point, cost, terms in zip(points, costs, normal, strict=True) if row_count > 1 else ():
            terms[1:, 0][parameters], terms[1:, 1:][parameters, parameters] = self._cost.expand_at(point, cost)
        prior_rows, slacks = self.prior.evaluate(points, row_count)
        return normal if self._includes_prior else normal + prior_rows.transpose(0, 2, 1) @ prior_rows, slacks
