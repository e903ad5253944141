"""Classifies the pixels of a frame as valid, invalid (gaps, dead and hot pixels) or saturated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import pdtrc

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray
from refl1d_ml.numerics.jit import compiled, inlined
from refl1d_ml.xrd.geometry import PixelMap

_SAMPLING_STRIDE = 101
_MIN_FLOOR_FRACTION = 0.02
_TOP_PIXEL_COUNT = 50
_HOT_TO_MEDIAN_RATIO = 10
_NEIGHBOR_OFFSETS = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])
_WINDOW_OFFSETS = np.array([(row, column) for row in range(-3, 4) for column in range(-3, 4)])
_PERIMETER_OFFSETS = _WINDOW_OFFSETS[np.abs(_WINDOW_OFFSETS).max(axis=1) == 3]
_HOT_TO_NEIGHBOR_RATIO, _HOT_TO_PERIMETER_RATIO = 6, 30
_BAND_BIN_COUNT, _SHARP_SPOT_P_VALUE, _MAX_SPOT_TO_MEDIAN_RATIO = 8, 1e-6, 30

# Relative widths of the pile-up at the saturation level. Dark and flat-field corrections give it a width.
_PLATEAU_WIDTHS = (0.0, 0.2, 0.15, 0.1, 0.06, 0.03)
# The plateau's pixel count over that of an equal interval, or the next value, below it.
# The top of a Gaussian ring gives up to 2.4.
_MIN_PLATEAU_RATIO, _MIN_EXACT_PLATEAU_RATIO = 3, 1.5
_MIN_PLATEAU_PIXELS = 8
_MIN_FLANK_RATIO = 0.15  # A saturated region borders on a pixel with at least this fraction of the level.
_MAX_FLANK_DISTANCE = 24  # Pixels.


@dataclass(frozen=True)
class CleanedCounts:
    counts: FloatArray
    """(pixel,) float32: NaN for invalid pixels, and `saturation_level` for saturated ones."""
    sample: FloatArray
    """A regular sample of the counts, before the detection of hot and saturated pixels."""
    saturated_indices: IntArray
    saturation_level: float
    has_zero_gaps: bool = False
    """Whether zeros mark gaps. They remain 0 in `counts`."""

    @cached_property
    def sorted_positive_sample(self) -> FloatArray:
        return np.sort(self.sample[self.sample > 0])

    @property
    def has_few_counts(self) -> bool:
        """Whether the lowest positive value is a discrete level with at least 2% of the positive pixels."""
        positive = self.sorted_positive_sample
        return bool(len(positive) and positive[len(positive) // 50] == positive[0])


def clean_frame(frame: NDArray[Any], mask: BoolArray | None, pixel_map: PixelMap) -> CleanedCounts:
    with np.errstate(over="ignore"):
        counts = frame.astype(np.float32, order="C").ravel()
    full_scale = np.iinfo(frame.dtype).max if frame.dtype.kind in "iu" else np.inf
    full_scale_indices = np.empty(0, int) if frame.max() < full_scale else np.flatnonzero(counts >= full_scale)
    if frame.dtype.kind in "if":
        np.copyto(counts, np.nan, where=find_dummy_values(counts, _SAMPLING_STRIDE))
    if frame.dtype.kind == "f":
        np.copyto(counts, np.nan, where=counts == -np.inf)
    counts[full_scale_indices] = np.nan
    if mask is not None:
        np.copyto(counts, np.nan, where=mask.ravel())
    floor = _find_floor(counts[::_SAMPLING_STRIDE])
    if floor:
        counts -= floor
    sample = counts[::_SAMPLING_STRIDE].copy()
    has_zero_gaps, positive = _has_zero_gaps(counts, sample), np.sort(sample[sample > 0])
    if not len(positive):
        return CleanedCounts(counts, sample, np.empty(0, int), np.inf)

    median, upper = positive[[len(positive) // 2, int(0.99 * len(positive))]].tolist()
    hot_threshold = _HOT_TO_MEDIAN_RATIO * median
    threshold = min(hot_threshold, 0.5 * (median + upper), 0.9 * upper)
    bright_indices, hot_indices = _find_bright_pixels(counts, frame.shape[1], threshold, hot_threshold)
    is_spot = _find_spots(counts, frame.shape[1], hot_indices, hot_threshold)
    is_spot[~is_spot] = _find_sharp_spots(counts, hot_indices[~is_spot], pixel_map)
    bright_indices = np.append(bright_indices, hot_indices[is_spot])
    values = counts[bright_indices]
    counts[hot_indices[~is_spot]] = np.nan
    level = find_plateau(values)
    if level and not ((counts > _MIN_FLANK_RATIO * level) & (counts < level)).any():
        # A plateau without flanks marks gaps, such as a full-scale value after a conversion to float.
        counts[counts >= level] = np.nan
        bright_indices, values = bright_indices[values < level], values[values < level]
        level = find_plateau(values)
    image = counts.reshape(frame.shape)
    if level:
        indices = np.append(np.flatnonzero(counts >= level), full_scale_indices)
    elif len(full_scale_indices) and values.max(initial=0) > _MIN_FLANK_RATIO * full_scale:
        level, indices = full_scale - floor, full_scale_indices
    elif level := _find_mask_threshold(image, bright_indices, values, np.isnan):
        indices = np.flatnonzero(np.isnan(counts))
    elif level := _find_mask_threshold(image, bright_indices, values, np.logical_not):
        indices = np.flatnonzero(counts == 0)
        # Zeros also occur in the noise, so they require brighter flanks.
        flank_maxima = _find_flank_maxima(np.where(image == 0, np.nan, image), indices)
        indices = indices[flank_maxima > 2 * _MIN_FLANK_RATIO * level]
    else:
        return CleanedCounts(counts, sample, np.empty(0, int), np.inf, has_zero_gaps)
    counts[indices] = np.nan
    indices = _select_saturated(image, indices, level)
    counts[indices] = level
    return CleanedCounts(counts, sample, indices, level, has_zero_gaps)


def find_plateau(values: FloatArray) -> float:
    """The lower edge of a pile-up at the top of the distribution of `values`, which saturation causes, or 0."""
    values = np.sort(values)

    def count_between(low: Any, high: Any) -> int:
        return int(values.searchsorted(high, "right") - values.searchsorted(low))

    for width in _PLATEAU_WIDTHS:
        for outlier_count in (0, 4, 16, 64, 256):  # Undetected hot pixels may exceed the level.
            min_count = _MIN_PLATEAU_PIXELS + 5 * outlier_count
            if len(values) < min_count:
                break
            high = values[-1 - outlier_count]
            low = high * (1 - np.float32(width))
            count = count_between(low, high)
            if count < min_count or low <= 0:
                continue
            # For integer counts, the interval below the plateau must contain the next value.
            start = values.searchsorted(low)
            below = values[start - 1] if start else np.float32(0)
            count_below = count_between(below - width * high, below)
            min_ratio = _MIN_PLATEAU_RATIO if width else _MIN_EXACT_PLATEAU_RATIO
            if count > min_ratio * (count_below + 3 * count_below**0.5):
                # A few saturated pixels below the returned level would pull down the fitted rings.
                median, upper = np.quantile(values[start:], (0.5, 0.84))
                return float(min(low, max(median - 4 * (upper - median), 0.7 * high)))
    return 0.0


def find_dummy_values(values: FloatArray, stride: int) -> BoolArray:
    """Negative values mark gaps and dead pixels. In dark-subtracted noise, only values that occur in runs do."""
    flat = values.ravel()
    indices = np.flatnonzero(flat[::stride] < 0) * stride
    negatives, groups, occurrences = np.unique(flat[indices], return_inverse=True, return_counts=True)
    if len(negatives) <= 3:
        return values < 0
    occurs_in_runs = np.bincount(groups, flat[indices - 1] == flat[indices]) > 0.7 * occurrences + 2
    return np.isin(values, negatives[occurs_in_runs])


def _has_zero_gaps(counts: FloatArray, sample: FloatArray) -> bool:
    """Zeros that mark gaps are contiguous. Unlike those of counting or clipping, they rarely border on low counts."""
    zero_indices, positive = np.flatnonzero(sample == 0), sample[sample > 0]
    if not (len(zero_indices) and len(positive)) or np.mean(counts[zero_indices * _SAMPLING_STRIDE - 1] == 0) < 0.6:
        return False
    low_indices = np.flatnonzero((sample > 0) & (sample <= np.quantile(positive, 0.02)))
    return bool(np.mean(counts[low_indices * _SAMPLING_STRIDE - 1] == 0) < 0.1)


@inlined
def _exceeds_neighbors(counts: FloatArray, index: int, offsets: IntArray, limit: float) -> bool:
    """Whether `limit` is above every valid pixel at the `offsets` from `index`."""
    for offset in offsets:  # noqa: SIM110 (numba has no generator expressions)
        if 0 <= index + offset < len(counts) and counts[index + offset] >= limit:
            return False
    return True


@compiled
def _find_bright_pixels(
    counts: FloatArray, column_count: int, threshold: float, hot_threshold: float
) -> tuple[IntArray, IntArray]:
    """The indices of the pixels above `threshold` that are not isolated maxima or small clusters, and of those."""
    neighbors = _NEIGHBOR_OFFSETS[:, 0] * column_count + _NEIGHBOR_OFFSETS[:, 1]
    perimeter = _PERIMETER_OFFSETS[:, 0] * column_count + _PERIMETER_OFFSETS[:, 1]
    indices = np.empty(len(counts), np.int32)
    bright_count, hot_start = 0, len(counts)  # The hot pixels fill `indices` from the end.
    for index in range(len(counts)):
        if counts[index] > threshold:
            excess = counts[index] - hot_threshold
            if excess > 0 and (
                _exceeds_neighbors(counts, index, neighbors, excess / _HOT_TO_NEIGHBOR_RATIO)
                or _exceeds_neighbors(counts, index, perimeter, excess / _HOT_TO_PERIMETER_RATIO)
            ):
                hot_start -= 1
                indices[hot_start] = index
            elif counts[index] < np.inf:
                indices[bright_count] = index
                bright_count += 1
    return indices[:bright_count], indices[hot_start:]


def _find_spots(counts: FloatArray, column_count: int, indices: IntArray, hot_threshold: float) -> BoolArray:
    """Which isolated maxima are spots of large grains. Their flanks descend to the background; a hot pixel has none."""
    neighbors, perimeter, window = (
        np.nan_to_num(counts.take(indices[:, None] + offsets @ (column_count, 1), mode="clip"), posinf=0)
        for offsets in (_NEIGHBOR_OFFSETS, _PERIMETER_OFFSETS, _WINDOW_OFFSETS)
    )
    background = perimeter.max(axis=1, keepdims=True).clip(hot_threshold / _HOT_TO_MEDIAN_RATIO)
    limit = np.minimum(hot_threshold + _HOT_TO_PERIMETER_RATIO * background, counts[indices, None] / 2)
    has_flank = ((window > 2 * background) & (window < limit)).any(axis=1)
    return has_flank & (_HOT_TO_PERIMETER_RATIO * neighbors.max(axis=1) > counts[indices])


def _find_sharp_spots(counts: FloatArray, indices: IntArray, pixel_map: PixelMap) -> BoolArray:
    """Spots within one pixel have no flanks either, but unlike hot pixels they recur in the sectors of a ring."""
    grid, cells = pixel_map.grid.oversampled, pixel_map.cell_indices[indices]
    occupied_bands = np.unique(cells[cells >= 0] // _BAND_BIN_COUNT) % (grid.bin_count // _BAND_BIN_COUNT)
    band_sizes = pixel_map.totals[1].reshape(grid.sector_count, -1, _BAND_BIN_COUNT).sum(axis=(0, 2))
    expected = (len(occupied_bands) + 1) * (band_sizes + 1) / (band_sizes + 1).sum()
    is_ring = pdtrc(np.bincount(occupied_bands, minlength=len(expected)) - 1, expected) < _SHARP_SPOT_P_VALUE
    on_rings = counts[indices[(cells >= 0) & is_ring[cells % grid.bin_count // _BAND_BIN_COUNT]]]
    return counts[indices] < (_MAX_SPOT_TO_MEDIAN_RATIO * np.median(on_rings) if len(on_rings) else 0)


def _find_floor(sample: FloatArray) -> float:
    """The minimum, if it is positive and frequent enough to be a clipping level or a marker; otherwise 0."""
    minimum = float(np.fmin.reduce(sample))
    return minimum if minimum > 0 and np.mean(sample == minimum) > _MIN_FLOOR_FRACTION else 0.0


def _find_mask_threshold(
    image: FloatArray, bright_indices: IntArray, values: FloatArray, is_marker: Callable[[FloatArray], BoolArray]
) -> float:
    """The level above which pixels were replaced by a marker, or 0. The brightest pixels then border on markers."""
    offsets = _NEIGHBOR_OFFSETS @ (image.shape[1], 1)

    def compute_border_fraction(indices: IntArray) -> float:
        return float(is_marker(image.take(indices[:, None] + offsets, mode="wrap")).any(axis=1).mean())

    if len(values) < 4 * _TOP_PIXEL_COUNT:
        return 0.0
    top_indices = bright_indices[np.argpartition(values, -_TOP_PIXEL_COUNT)[-_TOP_PIXEL_COUNT:]]
    if (border_fraction := compute_border_fraction(top_indices)) < 0.3:
        return 0.0
    low, level = np.quantile(image.take(top_indices), (0, 0.9))
    # Two controls: the dimmest bright pixels may be on the masked rings, and noise has zeros throughout the frame.
    controls = bright_indices[values <= np.quantile(values, 0.2)], np.arange(0, image.size, _SAMPLING_STRIDE)
    is_truncated = low > 0.6 * level and border_fraction > 0.25 + 1.2 * min(map(compute_border_fraction, controls))
    return float(level) if is_truncated else 0.0


def _select_saturated(image: FloatArray, indices: IntArray, level: float) -> IntArray:
    """Those `indices`, which are NaN in `image`, that are within a peak rather than gaps, dead or hot pixels."""
    is_missing = np.isnan(image)
    rows, columns = np.divmod(indices, image.shape[1])
    indices = indices[(is_missing.mean(axis=1) < 0.9)[rows] & (is_missing.mean(axis=0) < 0.9)[columns]]
    return indices[_find_flank_maxima(image, indices) > _MIN_FLANK_RATIO * level]


@compiled
def _find_flank_maxima(image: FloatArray, indices: IntArray) -> FloatArray:
    """For each flat index, the largest of the nearest valid pixels in the four directions."""
    row_count, column_count = image.shape
    maxima = np.zeros(len(indices), np.float32)
    for position, index in enumerate(indices):
        for row_step, column_step in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            row, column = index // column_count, index % column_count
            for _ in range(_MAX_FLANK_DISTANCE):
                row, column = row + row_step, column + column_step
                if not (0 <= row < row_count and 0 <= column < column_count):
                    break
                if not np.isnan(image[row, column]):
                    maxima[position] = max(maxima[position], image[row, column])
                    break
    return maxima
