"""The values and derivatives of a function that the tape cannot look into, from few evaluations of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.numerics.processes import BatchFunction, ProcessPool

SEARCH_STEP = 1e-4  # of a parameter's range: large enough for a function with an iterative solver
TABLE_BYTES = 1 << 24
MAX_TABLE_SIZE, MAX_CURRENT_SIZE = 1024, 64

type SecantEntries = tuple[FloatArray, FloatArray, FloatArray, FloatArray]  # points, values, Jacobians and errors


class BlackBox:
    """Derivatives are forward differences with `step`, as a fraction of a parameter's range.

    Within `remember_results`, no value is computed twice. With a positive `max_secant_error` there, a Jacobian is
    Broyden's update of the one at the nearest earlier point, until the relative errors of its predictions, summed in
    quadrature, exceed that. The values are always exact.
    """

    def __init__(self, function: BatchFunction, step: float, pool: ProcessPool | None = None) -> None:
        """`pool` is the one that `function` uses."""
        self.function, self.step, self.pool, self.max_secant_error = function, step, pool, 0.0
        self._recent_values: dict[bytes, FloatArray] | None = None
        self._table: _SecantTable | None = None
        self._new_entries: list[SecantEntries] = []

    @property
    def is_remembering(self) -> bool:
        return self._recent_values is not None

    @contextmanager
    def remember_results(self) -> Iterator[list[SecantEntries]]:
        """Collects the finite differences. Later contexts see only what `archive_entries` has got."""
        self._recent_values, self._new_entries = {}, []
        try:
            yield self._new_entries
        finally:
            self._recent_values, self.max_secant_error = None, 0.0
            if self._table:
                self._table.clear_current()

    def archive_entries(self, entries: SecantEntries) -> None:
        self._table = self._table or _SecantTable(*entries[2].shape[1:])
        self._table.add_points(entries, is_archived=True)

    def evaluate(self, arguments: FloatArray) -> FloatArray:
        """(batch, result) from (batch, argument)."""
        if (recent := self._recent_values) is None:
            return self.function(arguments)
        keys = [row.tobytes() for row in arguments]
        if len(recent) > MAX_TABLE_SIZE:
            recent.clear()
        if missing := [index for index, key in enumerate(keys) if key not in recent]:
            recent.update(zip([keys[index] for index in missing], self.function(arguments[missing]), strict=True))
        return np.array([recent[key] for key in keys])

    def differentiate(
        self, points: FloatArray, arguments: FloatArray, tangents: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """The values (batch, result) and their derivatives (batch, column, result) by `points` (batch, column).

        `tangents` (batch, column, argument) are the derivatives of the arguments.
        """
        values = self.evaluate(arguments)
        if not self.max_secant_error:
            return values, self._compute_differences(points, arguments, tangents, values, self.step)
        table = self._table = self._table or _SecantTable(points.shape[1], values.shape[1])
        is_finite = np.isfinite(values).all(axis=1)
        jacobians, errors = table.update_jacobians(points, values)
        if (is_stale := is_finite & ~(errors <= self.max_secant_error)).any():
            step = max(self.step, SEARCH_STEP * min(self.max_secant_error, 1))
            stale = points[is_stale], arguments[is_stale], tangents[is_stale], values[is_stale]
            jacobians[is_stale], errors[is_stale] = self._compute_differences(*stale, step), 0.0
        is_finite &= np.isfinite(jacobians).all(axis=(1, 2))
        table.add_points((points[is_finite], values[is_finite], jacobians[is_finite], errors[is_finite]))
        if (is_new := is_finite & is_stale).any():
            self._new_entries.append((points[is_new], values[is_new], jacobians[is_new], errors[is_new]))
        return values, jacobians

    def _compute_differences(
        self, points: FloatArray, arguments: FloatArray, tangents: FloatArray, values: FloatArray, step: float
    ) -> FloatArray:
        """The steps point to the middle of the ranges, since a function may be undefined beyond them."""
        steps = np.where(points[:, :, None] > 0.5, -step, step)
        shifted = arguments[:, None] + steps * tangents
        results = self.function(shifted.reshape(-1, shifted.shape[2])).reshape(*shifted.shape[:2], -1)
        return (results - values[:, None]) / steps


class _SecantTable:
    """Points with their values and Jacobians, in two ring buffers: that of the current local fits, and an archive."""

    def __init__(self, column_count: int, result_count: int) -> None:
        size = int(np.clip(TABLE_BYTES // (8 * (1 + column_count) * result_count), 16, MAX_TABLE_SIZE))
        self._points, self._values = np.zeros((size, column_count)), np.zeros((size, result_count))
        self._jacobians, self._errors = np.zeros((size, column_count, result_count)), np.full(size, np.inf)
        self._norms = np.zeros((size, column_count))  # of the derivatives by each column
        self._current_size = min(size // 2, MAX_CURRENT_SIZE)
        self._current_count = self._archive_count = 0

    def add_points(self, entries: SecantEntries, is_archived: bool = False) -> None:
        points, values, jacobians, errors = entries
        if is_archived:
            offsets = (self._archive_count + np.arange(len(points))) % (len(self._points) - self._current_size)
            indices, self._archive_count = self._current_size + offsets, self._archive_count + len(points)
        else:
            indices = (self._current_count + np.arange(len(points))) % self._current_size
            self._current_count += len(points)
        self._points[indices], self._values[indices] = points, values
        self._jacobians[indices], self._errors[indices] = jacobians, errors
        self._norms[indices] = np.sqrt(np.einsum("ijk,ijk->ij", jacobians, jacobians))

    def clear_current(self) -> None:
        self._current_count, current = 0, slice(self._current_size)
        self._points[current], self._norms[current], self._errors[current] = 0.0, 0.0, np.inf

    @np.errstate(all="ignore")
    def update_jacobians(self, points: FloatArray, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The Jacobians at `points` from their nearest neighbors, and their accumulated errors."""
        stored = slice(self._current_size + self._archive_count)
        metric = self._norms[stored].sum(axis=0) ** 2
        metric += 1e-3 * metric.max() + 1e-100
        distances = self._points[stored] ** 2 @ metric - 2 * (points * metric) @ self._points[stored].T
        nearest = np.argmin(distances + 1e-12 * metric.max() * self._errors[stored], axis=1)
        steps, changes = points - self._points[nearest], values - self._values[nearest]
        jacobians = self._jacobians[nearest]
        defects = changes - (steps[:, None] @ jacobians)[:, 0]
        errors = np.linalg.norm(defects, axis=1) / (np.linalg.norm(changes, axis=1) + 1e-100)
        # Values that do not change over a long step, as on a plateau, say nothing about the derivatives.
        errors[~changes.any(axis=1) & steps.any(axis=1)] = np.inf
        directions = steps * metric / (steps**2 @ metric + 1e-300)[:, None]
        return jacobians + directions[:, :, None] * defects[:, None], np.hypot(self._errors[nearest], errors)
