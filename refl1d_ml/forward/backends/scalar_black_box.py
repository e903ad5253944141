"""The gradient and Hessian of a cost that is not a sum of squares."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.tape.black_box import BlackBox, SecantEntries

HESSIAN_STEP = 1e-5  # of a parameter's range
ERROR_FACTOR = 5.0  # on `max_secant_error`, since an error in the Hessian does not move the minimum


class ScalarBlackBox(BlackBox):
    """With secant updates, the Hessian is the BFGS update of the previous one, so a context must have one local fit."""

    _previous: tuple[FloatArray, FloatArray, FloatArray, float] | None = None  # point, gradient, Hessian, its error

    @contextmanager
    def remember_results(self) -> Iterator[list[SecantEntries]]:
        self._previous = None
        with super().remember_results() as entries:
            yield entries

    def expand_at(self, point: FloatArray, cost: float) -> tuple[FloatArray, FloatArray]:
        """The gradient and a positive semidefinite Hessian by all coordinates but the last, or zeros if not finite."""
        # Steps point to the middle of the ranges.
        sizes = np.where(point > 0.5, -HESSIAN_STEP, HESSIAN_STEP)
        steps, sizes = np.diag(sizes)[:-1], sizes[:-1]
        differences = self.function(point + steps)[:, 0] - cost
        if self.max_secant_error and self._previous:
            previous_point, previous_gradient, hessian, error = self._previous
            gradient = differences / sizes - np.diag(hessian) * sizes / 2
            step, change = (point - previous_point)[:-1], gradient - previous_gradient
            predicted = hessian @ step
            error = float(np.hypot(error, np.linalg.norm(change - predicted) / np.linalg.norm(predicted)))
            if error < ERROR_FACTOR * self.max_secant_error and change @ step > 0:
                hessian = hessian + np.outer(change, change) / (change @ step)
                hessian -= np.outer(predicted, predicted) / (predicted @ step)
                self._previous = point.copy(), gradient, hessian, error
                return gradient, hessian
        i, j = np.tril_indices(len(steps))
        second = np.zeros((len(steps), len(steps)))
        second[i, j] = self.function(point + steps[i] + steps[j])[:, 0] - cost - differences[i] - differences[j]
        if not np.isfinite(second).all():
            return np.zeros(len(steps)), np.zeros_like(second)
        # Absolute eigenvalues give a descent direction where the Hessian is indefinite.
        eigenvalues, eigenvectors = np.linalg.eigh(second / np.outer(sizes, sizes))
        gradient = (differences - np.diag(second) / 2) / sizes
        hessian = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
        self._previous = point.copy(), gradient, hessian, 0.0
        return gradient, hessian
