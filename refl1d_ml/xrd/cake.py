"""Patterns binned in azimuth and ln q, a form that is independent of the geometry and the wavelength."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.errors import InputError
from refl1d_ml.xrd.crystallography import Alloy

# The network's grid. β (110) is about 1.5% from α (002).
SECTOR_COUNT, BIN_COUNT, LOG_STEP = 12, 512, 0.00245

_OVERSAMPLING = 2
_MARGIN_BINS = 16  # On each side of the oversampled grid: the largest shift in `Histogram.make_cake`.
_MAX_INTERPOLATED_BINS = 4
_BACKGROUND_WINDOW_BINS = 61


class PatternRejectedError(InputError):
    """A pattern that was read, but does not determine a β fraction."""


@dataclass(frozen=True)
class Grid:
    """Equal steps in ln q from `q_min` (Å⁻¹), by equal sectors of azimuth from -π to π."""

    q_min: float
    sector_count: int = SECTOR_COUNT
    bin_count: int = BIN_COUNT
    log_step: float = LOG_STEP

    @classmethod
    def for_alloy(cls, alloy: Alloy, sector_count: int = SECTOR_COUNT) -> Self:
        """From 9% below α (100) to just above α (213)."""
        return cls(0.91 * 4 * np.pi / (3**0.5 * alloy.alpha_a), sector_count)

    @cached_property
    def edges(self) -> FloatArray:
        return self.q_min * np.exp(self.log_step * np.arange(self.bin_count + 1))

    @cached_property
    def q(self) -> FloatArray:
        return np.sqrt(self.edges[1:] * self.edges[:-1])

    @cached_property
    def oversampled(self) -> Self:
        """The grid of a `Histogram`."""
        return replace(
            self,
            q_min=self.q_min * np.exp(-_MARGIN_BINS * self.log_step),
            bin_count=_OVERSAMPLING * (self.bin_count + 2 * _MARGIN_BINS),
            log_step=self.log_step / _OVERSAMPLING,
        )

    def compute_bin_positions(self, q: FloatArray) -> FloatArray:
        """Fractional bin indices, which are integers at the bin centers."""
        return np.log(np.maximum(q, 1e-9) / float(self.q_min)) / self.log_step - 0.5

    def compute_q(self, bin_positions: FloatArray) -> FloatArray:
        return self.q_min * np.exp(self.log_step * (bin_positions + 0.5))

    def compute_cell_indices(self, q: FloatArray, azimuth: FloatArray) -> IntArray:
        """Indices into a flattened (sector, bin) array; -1 outside the range of q."""
        bins = np.rint(self.compute_bin_positions(q)).astype(np.int32)
        cells = compute_sector_indices(azimuth, self.sector_count) * self.bin_count + bins
        return np.where((bins >= 0) & (bins < self.bin_count), cells, -1)


def compute_sector_indices(azimuth: FloatArray, sector_count: int) -> IntArray:
    return np.floor((azimuth / (2 * np.pi) + 0.5) * sector_count).astype(np.int32) % sector_count


def get_sector_azimuths(sector_count: int) -> FloatArray:
    return (np.arange(sector_count) + 0.5) * (2 * np.pi / sector_count) - np.pi


def compute_harmonics(sector_count: int) -> FloatArray:
    """(sector, 4) cos φ, sin φ, cos 2φ and sin 2φ: the shifts of a ring from a center offset and from strain."""
    azimuths = get_sector_azimuths(sector_count)
    return np.column_stack([np.cos(azimuths), np.sin(azimuths), np.cos(2 * azimuths), np.sin(2 * azimuths)])


@dataclass(frozen=True)
class Cake:
    grid: Grid
    intensity: FloatArray
    """(sector, bin), corrected for solid angle and polarization; NaN where nothing was measured."""

    @classmethod
    def from_sums(cls, grid: Grid, counts: FloatArray, weights: FloatArray) -> Self:
        """`counts / weights`. Omits cells without counts, and interpolates the short gaps that large pixels cause."""
        is_measured = (counts != 0) & (weights > 1e-3)
        intensity = np.divide(counts, weights, out=np.full(counts.shape, np.nan, np.float32), where=is_measured)
        if is_measured.all():
            return cls(grid, intensity)
        size = _MAX_INTERPOLATED_BINS + 1
        is_short_gap = minimum_filter1d(maximum_filter1d(is_measured, size), size) & ~is_measured
        for sector in np.flatnonzero(is_short_gap.any(axis=1)):
            intensity[sector, is_short_gap[sector]] = _interpolate_nans(intensity[sector])[is_short_gap[sector]]
        return cls(grid, intensity)

    @cached_property
    def coverage(self) -> FloatArray:
        """(bin,) the fraction of sectors that were measured."""
        return np.isfinite(self.intensity).mean(axis=0, dtype=np.float32)

    @cached_property
    def profile(self) -> FloatArray:
        """(bin,) the azimuthal mean, interpolated where nothing was measured."""
        sector_counts = np.where(self.coverage > 0, self.coverage * self.grid.sector_count, np.nan)
        return _interpolate_nans(np.nansum(self.intensity, axis=0) / sector_counts)

    @cached_property
    def background(self) -> FloatArray:
        """(bin,) a morphological opening of the profile, with a window wider than a group of rings."""
        eroded = minimum_filter1d(uniform_filter1d(self.profile, 5), _BACKGROUND_WINDOW_BINS)
        return uniform_filter1d(maximum_filter1d(eroded, _BACKGROUND_WINDOW_BINS), _BACKGROUND_WINDOW_BINS // 3)


@dataclass(frozen=True)
class Histogram:
    """Sums (sector, bin) on `grid.oversampled`. The intensity is `counts / weights`."""

    grid: Grid
    counts: FloatArray
    weights: FloatArray

    @cached_property
    def cake(self) -> Cake:
        return self.make_cake(0.0)

    def make_cake(self, log_scale: float) -> Cake:
        """The cake on `grid`, with every q multiplied by exp(`log_scale`)."""
        margin = _MARGIN_BINS * _OVERSAMPLING
        start = margin - int(np.clip(round(log_scale / self.grid.oversampled.log_step), -margin, margin))
        stop = start + _OVERSAMPLING * self.grid.bin_count
        counts, weights = (
            reduce(np.add, (sums[:, start + offset : stop : _OVERSAMPLING] for offset in range(_OVERSAMPLING)))
            for sums in (self.counts, self.weights)
        )
        return Cake.from_sums(self.grid, counts, weights)


def _interpolate_nans(values: FloatArray) -> FloatArray:
    """Linear interpolation over NaN; zeros if every value is NaN."""
    indices = np.flatnonzero(np.isfinite(values))
    return np.interp(np.arange(len(values)), indices, values[indices]) if len(indices) else np.zeros(len(values))
