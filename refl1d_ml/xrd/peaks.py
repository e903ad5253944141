"""The peaks of a cake's azimuthal mean."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter1d, minimum_filter1d
from scipy.signal import find_peaks

from refl1d_ml.arrays import BoolArray, FloatArray
from refl1d_ml.xrd.cake import Cake

INDEXED_BIN_COUNT = 370
"""Up to α (004) and β (220). At higher q, the rings are dense enough to match any peak."""

_MIN_SIGNAL_TO_NOISE = 7.0
_MIN_RELATIVE_AREA = 0.002
_PROMINENCE_WINDOW_BINS = 49


@dataclass(frozen=True)
class Peaks:
    """(peak,) positions and widths in bins, and fractions of the diffracted intensity."""

    positions: FloatArray
    widths: FloatArray
    fractions: FloatArray

    @cached_property
    def relative_widths(self) -> FloatArray:
        """Relative to the median by intensity."""
        return self.widths / np.quantile(self.widths, 0.5, weights=np.sqrt(self.fractions), method="inverted_cdf")

    def match_rings(self, ring_bins: FloatArray) -> FloatArray:
        """(lattice, peak) scores from 0 to 1, where a ring is on the peak. `ring_bins` is (lattice, ring)."""
        positions, tolerances = np.array([self.positions, 0.5 + 0.15 * self.widths], np.float32)[..., None]
        distances = np.abs(ring_bins.T[:, None] - positions).min(axis=0)
        return np.exp(-0.5 * np.minimum(distances / tolerances, 10) ** 2).T

    def find_overlaps(self, ring_bins: FloatArray) -> BoolArray:
        """(..., ring, peak) whether the ring is within the peak, which may be a blend of several."""
        return np.asarray(np.abs(ring_bins[..., None] - self.positions) < 1 + 0.6 * self.widths)


def locate_peaks(cake: Cake) -> Peaks:
    profile = gaussian_filter1d(cake.profile, 0.8)
    is_measured: BoolArray = minimum_filter1d(cake.coverage > 0, 3)
    # A cell's pixel count is proportional to q². The noise is estimated from the bins between rings.
    relative_noise = 1 / (cake.grid.q * np.sqrt(np.maximum(cake.coverage, 0.05)))
    residuals = np.abs(cake.profile - gaussian_filter1d(cake.profile, 1.5)) / relative_noise
    noise = 2.5 * np.quantile(residuals[is_measured], 0.35) * relative_noise + 1e-5 * np.abs(profile).max()
    min_prominence = np.where(is_measured, _MIN_SIGNAL_TO_NOISE * noise, np.inf)
    indices, properties = find_peaks(profile, prominence=min_prominence, wlen=_PROMINENCE_WINDOW_BINS, width=0)
    positions, widths = (properties["left_ips"] + properties["right_ips"]) / 2, properties["widths"]
    areas = properties["prominences"] * widths * cake.grid.q[indices] ** 2 * (indices < INDEXED_BIN_COUNT)
    is_strong = areas > _MIN_RELATIVE_AREA * areas.max(initial=0)
    return Peaks(positions[is_strong], widths[is_strong], areas[is_strong] / areas[is_strong].sum())
