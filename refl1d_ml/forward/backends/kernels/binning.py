"""A coarse grid for the search: fewer nodes, and one average of the data for each node.

A sample of total thickness D has no fringes finer than 2π / D in Q, and most curves are measured far more finely. The
same linear map averages the data and the theory, so the only error is that of interpolating R between the nodes.
"""

from dataclasses import replace
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.backends.kernels.decimation import build_interpolation, find_max_thickness
from refl1d_ml.forward.backends.kernels.grid import Grid
from refl1d_ml.forward.backends.kernels.runner import KernelRunner
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.forward.tables import ModelTables
from refl1d_ml.numerics.simd import round_up_to_simd_width

# Limits on the spacing of the nodes. With larger ones, fewer local fits reach the best minimum.
MAX_FRINGE_PHASE = np.pi  # radians, for the thickest stack that the ranges allow
MAX_RELATIVE_STEP = 0.12  # of Q, for the critical edge and the fringes that refraction compresses
# The share of the fine grid's nodes. Below the first, finishing on all data takes most of the time, so the spacing is
# reduced by up to MAX_SPACING_DIVISOR. Above the second, binning saves less than finishing costs.
MIN_NODE_FRACTION, MAX_NODE_FRACTION = 1 / 3, 0.7
MAX_SPACING_DIVISOR = 6
CALIBRATION_POINT_COUNT = 24


class BinnedModel:
    def __init__(
        self, runner: KernelRunner, fine: KernelRunner, bin_starts: IntArray, weights: FloatArray, points: FloatArray
    ) -> None:
        """A bin has the consecutive data from its start on. Their `weights` (datum,) add up to 1."""
        self.runner, self._fine, self._bin_starts, self._weights = runner, fine, bin_starts, weights
        self._transforms: WeakKeyDictionary[ResidualTransform, ResidualTransform] = WeakKeyDictionary()
        # (bin,) rms over `points`. Precise data at a critical edge would otherwise pull every fit to a wrong minimum.
        with np.errstate(all="ignore"):
            ratios = runner.compute_theory(points) / self._sum_bins(weights * fine.compute_theory(points))
        self._relative_errors = np.sqrt(np.mean(np.fmin((ratios - 1) ** 2, 1), axis=0))

    @classmethod
    def from_runner(cls, tables: ModelTables, fine_runner: KernelRunner) -> Self | None:
        """None if the grid of `fine_runner` has nearly as few nodes, and not many more data."""
        fine, beams, interpolations = fine_runner.grid, [], []
        for index, beam in enumerate(fine.beams):
            steps = np.minimum(
                MAX_FRINGE_PHASE / find_max_thickness(tables, index), MAX_RELATIVE_STEP * abs(beam.nodes)
            )
            fraction = np.mean(np.diff(beam.nodes) / np.maximum(steps[1:], np.diff(beam.nodes)))
            steps /= np.clip(MIN_NODE_FRACTION / fraction, 1, MAX_SPACING_DIVISOR)
            selected, interpolation = build_interpolation(beam.nodes, steps)
            beams.append(replace(beam, nodes=beam.nodes[selected], slopes=beam.slopes[selected]))
            interpolations.append(interpolation)
        convolutions, data_count = dict(fine.convolutions), sum(len(dataset.q) for dataset in fine.convolutions)
        counts = [sum(round_up_to_simd_width(len(beam.nodes)) for beam in items) for items in (beams, fine.beams)]
        max_bin_count = sum(len(beam.nodes) * len(beam.detectors) for beam in beams)
        if counts[0] > MAX_NODE_FRACTION * counts[1] and max_bin_count > MIN_NODE_FRACTION * data_count:
            return None

        is_start, weights = np.empty(data_count, bool), np.empty(data_count)
        for beam, interpolation in zip(beams, interpolations, strict=True):
            for detector in beam.detectors:
                dataset, nearest = detector.dataset, np.searchsorted((beam.nodes[1:] + beam.nodes[:-1]) / 2, detector.q)
                is_start[dataset.data_slice] = is_new = np.diff(nearest, prepend=-1) != 0
                starts = np.flatnonzero(is_new)
                precisions = (np.abs(dataset.dr).min() / dataset.dr) ** 2 + np.finfo(float).tiny
                fractions = precisions / np.add.reduceat(precisions, starts)[is_new.cumsum() - 1]
                weights[dataset.data_slice] = fractions
                convolutions[dataset] = convolutions[dataset].average(starts, fractions, interpolation)
        runner, points = KernelRunner(tables, Grid(beams, convolutions)), tables.sample_points[:CALIBRATION_POINT_COUNT]
        return cls(runner, fine_runner, np.flatnonzero(is_start), weights, points)

    def _sum_bins(self, values: FloatArray) -> FloatArray:
        return np.add.reduceat(values, self._bin_starts, axis=-1)

    def bin_transform(self, transform: ResidualTransform) -> ResidualTransform:
        """A bin has the sum of its data's squared weights, or no weight if any of them has none."""
        if transform not in self._transforms:
            offset, linear_weight, log_weight, gain = transform.stack_arrays()
            with np.errstate(all="ignore"):
                data = np.where(log_weight != 0, np.sinh(-offset / log_weight) / gain, -offset / linear_weight)
                data, gain = self._sum_bins(self._weights * [data, gain])
            is_used = np.isfinite(data)
            data[~is_used] = 0
            linear_weight, log_weight = is_used * np.sqrt(self._sum_bins(np.square([linear_weight, log_weight])))
            linear_weight /= np.hypot(1, linear_weight * data * self._relative_errors)
            offset = linear_weight * data + log_weight * np.arcsinh(gain * data)
            self._transforms[transform] = ResidualTransform(offset, -linear_weight, -log_weight, gain)
        return self._transforms[transform]

    def estimate_costs(self, points: FloatArray, transform: ResidualTransform) -> FloatArray:
        """(point, 2): the cost of all data at minima of the binned cost, and about the lowest that is within reach.

        The weights of `transform` must be proportional to 1 / dR.
        """
        fine = self._fine.run_kernels(points, 1, transform)
        binned = self.runner.run_kernels(points, 1, self.bin_transform(transform))
        factors = -np.sign(transform.linear_weight + transform.log_weight) * np.sqrt(self._weights)
        errors = self._sum_bins(factors * self._fine.unpack(fine.theory[:, 0])) - self.runner.unpack(
            binned.theory[:, 0]
        )
        costs = fine.normal[:, 0, 0] / 2
        # A Gauss-Newton step gains at most half of the squared error; the other half is a margin.
        return np.column_stack([costs, costs - np.square(errors).sum(axis=1)])
