"""The three forms of a pattern (frames, pixel lists and tables) and their integration into histograms."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.numerics.jit import compiled
from refl1d_ml.xrd.bad_pixels import CleanedCounts, clean_frame, find_dummy_values, find_plateau
from refl1d_ml.xrd.cake import Grid, Histogram
from refl1d_ml.xrd.geometry import PixelMap, build_pixel_map


class PixelSums(NamedTuple):
    """(sector, bin) sums over the valid pixels, on the oversampled grid."""

    counts: FloatArray
    response: FloatArray
    pixel_counts: FloatArray
    zero_counts: IntArray


@dataclass(frozen=True)
class Pixels:
    """Cleaned counts with their positions."""

    pixel_map: PixelMap
    cleaned: CleanedCounts

    @cached_property
    def sums(self) -> PixelSums:
        pixel_map, grid = self.pixel_map, self.pixel_map.grid.oversampled
        response, pixel_counts = pixel_map.totals.copy()
        sums: tuple[Any, Any, Any, Any] = (
            np.zeros(len(response)),
            response,
            pixel_counts,
            np.zeros(len(response), np.int32),
        )
        _accumulate(*sums, pixel_map.cell_indices, pixel_map.response, self.cleaned.counts)
        return PixelSums(*(array.reshape(grid.sector_count, grid.bin_count) for array in sums))

    def integrate(self) -> Histogram:
        counts, weights, pixel_counts, zero_counts = self.sums
        if self.cleaned.has_zero_gaps:
            weights = weights * (1 - zero_counts / np.maximum(pixel_counts, 1))
        return Histogram(self.pixel_map.grid, counts, weights)


@dataclass(frozen=True)
class Frame:
    counts: NDArray[Any]
    """(row, column), in the orientation that was calibrated."""
    poni: bytes
    mask: BoolArray | None = None

    def get_pixels(self, grid: Grid) -> Pixels:
        pixel_map = build_pixel_map(self.poni, self.counts.shape, grid)
        return Pixels(pixel_map, clean_frame(self.counts, self.mask, pixel_map))

    def integrate(self, grid: Grid) -> Histogram:
        return self.get_pixels(grid).integrate()


@dataclass(frozen=True)
class PixelList:
    """Raw counts of some pixels of a detector normal to the beam. Arrays are (pixel,) float32; angles in radians."""

    two_theta: FloatArray
    azimuth: FloatArray
    counts: FloatArray
    wavelength: float

    def get_pixels(self, grid: Grid) -> Pixels:
        is_valid = np.isfinite(self.two_theta + self.azimuth + self.counts) & (self.counts >= 0)
        two_theta, counts = self.two_theta[is_valid], self.counts[is_valid]
        solid_angle = np.abs(np.cos(two_theta)) ** 3
        pixel_map = PixelMap.from_angles(grid, two_theta, self.azimuth[is_valid], solid_angle, self.wavelength)
        level = find_plateau(counts) or np.inf
        cleaned = CleanedCounts(np.minimum(counts, level), counts, np.flatnonzero(counts >= level), level)
        return Pixels(pixel_map, cleaned)

    def integrate(self, grid: Grid) -> Histogram:
        return self.get_pixels(grid).integrate()


@dataclass(frozen=True)
class Table:
    """Intensity (sector, row) in equal sectors of the full ring, at increasing `q` (row,) in Å⁻¹.

    A one-dimensional pattern has one sector.
    """

    q: FloatArray
    intensity: FloatArray

    def integrate(self, grid: Grid) -> Histogram:
        is_measured = np.isfinite(self.intensity) & ~find_dummy_values(self.intensity, 1) & (self.intensity != 0)
        steps = np.diff(self.q)
        # A step of several times the median spans missing rows.
        weights = (is_measured[:, 1:] & is_measured[:, :-1] & (steps < 4 * np.median(steps))).astype(float)
        values = np.where(is_measured, self.intensity, 0)
        q_edges, sector_edges = grid.oversampled.edges, np.linspace(0, len(values), grid.sector_count + 1)

        def resample(means: FloatArray) -> FloatArray:
            radial = _rebin(means * weights * steps, self.q, q_edges) / np.diff(q_edges)
            # Linear in `radial`, so one matrix rebins the sectors of every bin.
            return _rebin(np.eye(len(values)), np.arange(len(values) + 1.0), sector_edges).T @ radial

        return Histogram(grid, resample((values[:, 1:] + values[:, :-1]) / 2), resample(weights))


type Pattern = Frame | PixelList | Table


def _rebin(amounts: FloatArray, edges: FloatArray, new_edges: FloatArray) -> FloatArray:
    """Redistributes each row of `amounts` from the bins between `edges` to the bins between `new_edges`."""
    cumulative = np.pad(np.cumsum(amounts, axis=1), ((0, 0), (1, 0)))
    return np.diff([np.interp(new_edges, edges, row) for row in cumulative])


@compiled
def _accumulate(
    count_sums: FloatArray,
    response_sums: FloatArray,
    pixel_counts: FloatArray,
    zero_counts: IntArray,
    cell_indices: IntArray,
    response: FloatArray,
    counts: FloatArray,
) -> None:
    """`response_sums` and `pixel_counts` start as totals, from which the NaN pixels are subtracted."""
    for pixel in range(len(counts)):
        if cell_indices[pixel] >= 0:
            cell, value = np.uint32(cell_indices[pixel]), counts[pixel]
            if np.isnan(value):
                response_sums[cell] -= response[pixel]
                pixel_counts[cell] -= 1
            else:
                count_sums[cell] += value
                zero_counts[cell] += np.int32(value == 0)
