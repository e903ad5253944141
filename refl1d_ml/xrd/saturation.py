"""Restores saturated pixels from the flanks of their rings."""

from dataclasses import replace

import numpy as np

from refl1d_ml.xrd.cake import Histogram, compute_sector_indices
from refl1d_ml.xrd.crystallography import Alloy
from refl1d_ml.xrd.indexing import Indexing
from refl1d_ml.xrd.integration import Pixels
from refl1d_ml.xrd.ring_fit import Points, RingFit

_MIN_SECTOR_COUNT, _MAX_SECTOR_COUNT = 36, 8000
_SHAPE_SECTOR_COUNT = 160  # The positions and shapes of the rings are fitted to about this many sectors.
_SHAPE_ITERATION_COUNT, _HEIGHT_ITERATION_COUNT = 12, 6
_SHAPE_TOLERANCE = 0.005


def restore_saturated_pixels(pixels: Pixels, histogram: Histogram, alloy: Alloy, indexing: Indexing) -> Histogram:
    """`histogram` with each saturated pixel's expected value, given that it exceeds the saturation level.

    The rings are fitted in sectors one pixel wide, which resolve single grains. Saturated pixels that are not on an
    indexed ring keep the saturation level.
    """
    pixel_map, cleaned, grid = pixels.pixel_map, pixels.cleaned, histogram.grid.oversampled
    pixel_density = pixels.sums.pixel_counts / (grid.q**2 * grid.log_step * 2 * np.pi / grid.sector_count)  # Per Å⁻².
    pixels_per_q = np.sqrt(np.quantile(pixel_density[pixel_density > 0], 0.75))
    circumference = 2 * np.pi * np.median(pixel_map.q[cleaned.saturated_indices]) * pixels_per_q
    sector_count = int(np.clip(circumference, _MIN_SECTOR_COUNT, _MAX_SECTOR_COUNT))
    fit = RingFit(alloy, indexing, histogram.grid, sector_count)

    is_ring_cell = np.append(np.tile(fit.find_ring_bins(grid.q), grid.sector_count), False)  # The last is cell -1.
    is_used = is_ring_cell[pixel_map.cell_indices] & np.isfinite(cleaned.counts)
    if cleaned.has_zero_gaps:
        is_used &= cleaned.counts != 0
    indices = np.flatnonzero(is_used)
    sectors = compute_sector_indices(pixel_map.azimuth[indices], sector_count).astype(int)
    order = np.argsort(sectors * grid.edges[-1] + pixel_map.q[indices])
    indices, sectors = indices[order], sectors[order]
    is_censored = np.isin(indices, cleaned.saturated_indices, kind="table")
    if not is_censored.any():
        return histogram
    response = pixel_map.response[indices].astype(float)
    scales = cleaned.saturation_level * response / response[is_censored].mean()
    q, values = pixel_map.q[indices].astype(float), cleaned.counts[indices] / scales
    points = Points(sectors, q, values, np.ones(len(indices)), is_censored)

    stride = max(1, np.count_nonzero(np.bincount(sectors)) // _SHAPE_SECTOR_COUNT)
    fit.fit(points.select(sectors % stride == sectors[0] % stride), _SHAPE_ITERATION_COUNT, _SHAPE_TOLERANCE)
    fit.fit_heights(points.select(fit.find_peak_points(points)), _HEIGHT_ITERATION_COUNT)
    excess = (fit.compute_expected_values(points.select(is_censored)) - values[is_censored]) * scales[is_censored]
    added = np.bincount(pixel_map.cell_indices[indices[is_censored]], excess, histogram.counts.size)
    return replace(histogram, counts=histogram.counts + added.reshape(histogram.counts.shape))
