"""The periodic stack that a Bragg peak implies."""

import numpy as np
from scipy.signal import find_peaks, peak_widths

from refl1d_ml.selection.curve_limits import CurveLimits

MAX_REPEAT_COUNT = 60
_MIN_REPEAT_COUNT = 4
_MIN_PEAK_RATIO = 6.0  # of R Q⁴ to its level at the neighboring fringes
_WIDTH_TIMES_THICKNESS = 5.566  # the FWHM of the Laue function


def find_bragg_peak(curve: CurveLimits) -> tuple[float, int] | None:
    """The period in Å and the approximate number of periods, from the first peak that stands above the fringes."""
    is_used = (curve.q > 1.1 * curve.critical_q) & (curve.r > 2 * curve.dr)
    q, indices = np.unique(np.sqrt(curve.q[is_used] ** 2 - curve.critical_q**2), return_index=True)  # within the film
    values = curve.r[is_used][indices] * q**4
    peaks = find_peaks(values, prominence=values / 2)[0]
    edges = np.interp(peak_widths(values, peaks)[2:], np.arange(len(q)), q) if len(peaks) else np.empty((2, 0))
    for peak, (low, high) in zip(peaks, edges.T, strict=True):
        center, distances = (low + high) / 2, np.abs(q - (low + high) / 2)
        count = round(_WIDTH_TIMES_THICKNESS * center / (2 * np.pi * (high - low)))
        sides = [
            (distances > 1.2 * (high - low)) & (distances < center / 2) & side for side in (q < center, q > center)
        ]
        level = max((np.percentile(values[side], 90) for side in sides if side.any()), default=np.inf)
        has_flanks = values[peak - 1 : peak + 2].min() > 2 * level  # unlike a faulty point
        if count >= _MIN_REPEAT_COUNT and values[peak] > _MIN_PEAK_RATIO * level and has_flanks:
            return float(2 * np.pi / center), count
    return None
