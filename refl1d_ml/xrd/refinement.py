"""Refines the lattice constants and measures the ring intensities of an integrated pattern."""

import numpy as np

from refl1d_ml.xrd.cake import Histogram
from refl1d_ml.xrd.crystallography import Alloy, Lattice
from refl1d_ml.xrd.indexing import Indexing
from refl1d_ml.xrd.ring_fit import Points, RingFit
from refl1d_ml.xrd.wilson import RingIntensities

_MAX_ITERATION_COUNT, _TOLERANCE = 12, 0.1
_CENTER_HALF_WIDTH = 0.035  # Å⁻¹.
_MERGED_BIN_COUNT = 4


def refine_rings(histogram: Histogram, alloy: Alloy, indexing: Indexing) -> tuple[Lattice, RingIntensities]:
    """Fits the phases that `indexing` has, starting from its constants."""
    grid = histogram.grid.oversampled
    fit = RingFit(alloy, indexing, histogram.grid, grid.sector_count)
    # Away from the ring centers, bins are merged, for speed.
    bins = np.arange(grid.bin_count)
    is_center = np.abs(grid.q[:, None] - fit.q).min(axis=1) < _CENTER_HALF_WIDTH
    starts = np.flatnonzero((bins % _MERGED_BIN_COUNT == 0) | is_center)
    counts, weights, moments = (
        np.add.reduceat(sums, starts, axis=1)
        for sums in (histogram.counts, histogram.weights, histogram.weights * grid.q)
    )
    sectors, columns = np.nonzero((weights > 1e-3) & fit.find_ring_bins(grid.q[starts]))
    weights = weights[sectors, columns]
    q, values = moments[sectors, columns] / weights, counts[sectors, columns] / weights
    points = Points(sectors, q, values / np.abs(values).max(), weights / weights.mean(), np.zeros(len(q), bool))
    fit.fit(points, _MAX_ITERATION_COUNT, _TOLERANCE)
    return fit.get_lattice(), fit.get_intensities()
