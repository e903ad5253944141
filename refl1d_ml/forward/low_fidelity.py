"""A fast, inaccurate model of a problem that needs Python for every point.

It is the compiled kernel without any overridden method, and with a regression in place of each function that Python
computes. It only proposes starting points.
"""

import copy
import logging
from dataclasses import replace

import numpy as np
from refl1d.experiment import ExperimentBase

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.backends.base import BaseEvaluator
from refl1d_ml.forward.backends.cpu import CpuEvaluator
from refl1d_ml.forward.datasets import is_reflectometry, read_datasets
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import evaluate_or_nan
from refl1d_ml.forward.slab_map import SlabMap
from refl1d_ml.forward.translate.experiments import translate_problem

SAMPLE_COUNT = 12
MIN_SLOPE = 1e-4

logger = logging.getLogger(__name__)


def build_low_fidelity_model(evaluator: Evaluator) -> LowFidelityModel | None:
    """None if `evaluator` is fully compiled, or if the kernel cannot approximate its problem."""
    problem, space = evaluator.problem, evaluator.space
    if not ((evaluator.fallback_reason or evaluator.callback_names) and is_reflectometry(problem)):
        return None
    problem.setp(space.denormalize(space.get_center()))
    try:
        datasets = read_datasets(problem)
        tables = translate_problem(problem, space, datasets, 0, low_fidelity_cores=evaluator.core_count)
        kernel = CpuEvaluator(problem, space, datasets, tables, evaluator.core_count)
        kernel.slab_map = evaluator.slab_map or SlabMap.from_tables(
            translate_problem(problem, space, datasets, None, low_fidelity_cores=evaluator.core_count), space, datasets
        )
    except Exception as error:  # a subclass with overrides need not have what the translators read
        logger.debug("The problem has no low-fidelity model: %r", error)
        return None
    return LowFidelityModel(evaluator, kernel)


class LowFidelityModel:
    """Compares `kernel` with the `accurate` evaluator at random points.

    `error` is the part of the variation of log R between those points that the kernel does not explain, from 0 to
    about 1. `hidden_indices` are the parameters on which the kernel does not depend.
    """

    def __init__(self, accurate: Evaluator, kernel: CpuEvaluator) -> None:
        self._accurate, self.kernel, space = accurate, kernel, kernel.space
        points = space.sample_uniform(SAMPLE_COUNT, np.random.default_rng(1))  # the regressions are fitted to seed 0
        is_used = np.nan_to_num(kernel.compute_jacobian(points)[:, 1:]).any(axis=(0, 2))[space.parameter_slice]
        self.hidden_indices = np.flatnonzero(~is_used & ~space.discrete)
        points[:, self.hidden_indices] = 0.5
        theories = np.array([self.compute_accurate_theory(points), kernel.compute_reflectivity(points)])
        theories = theories[:, np.isfinite(theories).all(axis=(0, 2))]
        self.error, self._slopes = np.inf, np.ones(len(kernel.data))
        if theories.shape[1] < SAMPLE_COUNT // 3:
            return
        # For each datum, the accurate theory as a linear function of the kernel's: a footprint, a background or a mask.
        kernel_mean, (accurate_std, kernel_std) = theories[1].mean(axis=0), theories.std(axis=1)
        self._slopes = np.clip(accurate_std / (kernel_std + 1e-6 * np.abs(kernel_mean) + 1e-30), MIN_SLOPE, 1e4)
        intercepts = np.median(theories[0] - self._slopes * theories[1], axis=0)
        theories[1] = intercepts + self._slopes * theories[1]
        expected, actual = np.arcsinh(theories * kernel.weight)
        self.error = float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected - expected.mean(0)) + 1e-30))

    @property
    def description(self) -> str:
        change = (
            "without the unsupported part"
            if self._accurate.fallback_reason
            else "with a regression in place of the Python"
        )
        return f"The search for starting points ran on the compiled kernel, {change}. All minima are the full model's."

    def compute_accurate_theory(self, points: FloatArray) -> FloatArray:
        """(batch, datum) on the kernel's data axis."""
        if self._accurate.datasets:
            return self._accurate.compute_reflectivity(points)
        # The problem's own residuals are not one for each datum, or do not give its cost.
        kernel, theory = self.kernel, np.empty((len(points), len(self.kernel.data)))
        for point, row in zip(points, theory, strict=True):
            row[kernel.reference_order] = evaluate_or_nan(self._compute_base_residuals, point)
        return kernel.data - theory / np.where(kernel.weight == 0, 1, kernel.weight)

    def _compute_base_residuals(self, point: FloatArray) -> FloatArray:
        problem = self.kernel.problem
        problem.setp(self.kernel.space.denormalize(point))
        models = zip(problem.models, problem.weights, strict=True)
        return np.hstack([weight * ExperimentBase.residuals(model) for model, weight in models])

    @np.errstate(all="ignore")
    def calibrate_at(self, point: FloatArray) -> Evaluator:
        """The kernel with modified data, against which it has the accurate residuals at `point`."""
        kernel = self.kernel
        (expected,), (actual,) = self.compute_accurate_theory(point[None]), kernel.compute_reflectivity(point[None])
        slopes = np.where(kernel.is_logarithmic, expected / actual, self._slopes)
        data = actual + (kernel.data - expected) / slopes
        if not np.isfinite(data).all():
            return kernel
        datasets = [
            replace(item, r=data[item.data_slice], dr=item.dr / slopes[item.data_slice]) for item in kernel.datasets
        ]
        calibrated = copy.copy(kernel)
        BaseEvaluator.__init__(calibrated, kernel.problem, kernel.space, datasets, len(data), kernel.prior)
        return calibrated
