"""The horizontal axis of a series, and the values that set the limits of the vertical one."""

import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray

_CLOCK_TIME = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_SECONDS_PER_DAY = 86400
_TIME_UNITS = (("h", 3600), ("min", 60), ("s", 1))


def convert_axis(column: str, cells: Sequence[Any]) -> tuple[str, FloatArray]:
    """The axis label and the values; NaN for a cell without one.

    ISO 8601 timestamps, Unix times and clock times (h:mm:ss) become the time since the earliest one.
    """
    values = np.array([cell if isinstance(cell, int | float) else np.nan for cell in cells], float)
    if np.isfinite(values).any():
        if not (timestamps := _format_unix_times(values)):
            return column, values
        column, cells = re.sub(r"\s*[(\[]m?s[)\]]$", "", column), timestamps
    seconds = np.array([_parse_time(str(cell)) for cell in cells], float)
    if not (is_valid := np.isfinite(seconds)).any():
        return column, seconds
    first_cell = cells[int(np.argmax(is_valid))]
    if _CLOCK_TIME.fullmatch(first_cell) and np.nanmax(seconds) < _SECONDS_PER_DAY:  # The series may pass midnight.
        day_counts = np.cumsum(np.diff(seconds[is_valid], prepend=0) < -_SECONDS_PER_DAY / 2)
        seconds[is_valid] += _SECONDS_PER_DAY * day_counts
    start_index = int(np.nanargmin(seconds))
    elapsed = np.round(seconds - seconds[start_index], 6)
    unit, factor = next(item for item in _TIME_UNITS if item[1] == 1 or np.nanmax(elapsed) >= 5 * item[1])
    return f"{column} ({unit} since {cells[start_index]})", elapsed / factor


def _format_unix_times(values: FloatArray) -> list[str]:
    """Empty unless the values are seconds or milliseconds since 1970, within one year between 2001 and tomorrow."""
    for seconds in values, values / 1000:
        start, end = np.nanmin(seconds), np.nanmax(seconds)
        if start > 1e9 and end < min(time.time() + _SECONDS_PER_DAY, start + 365 * _SECONDS_PER_DAY):
            return [datetime.fromtimestamp(x, UTC).isoformat() if np.isfinite(x) else "" for x in seconds]
    return []


def find_branches(x: FloatArray) -> list[tuple[int, int, bool]]:
    """The first and last index of each stretch in which `x` rises or falls, and whether it rises.

    A reversal by less than a tenth of the range is noise. The list is empty if the rows are in no order.
    """
    indices = np.flatnonzero(np.isfinite(x)).tolist()
    if not indices:
        return []
    threshold, branches = 0.1 * np.ptp(x[indices]), []
    start = extreme = indices[0]
    sign = next((np.sign(step) for step in x[indices] - x[start] if abs(step) > threshold), 1)
    for index in indices:
        if sign * (x[index] - x[extreme]) >= 0:
            extreme = index
        elif sign * (x[extreme] - x[index]) > threshold and sign * (x[extreme] - x[start]) > threshold:
            branches.append((start, extreme, bool(sign > 0)))
            start, extreme, sign = extreme, index, -sign
    branches.append((start, indices[-1], bool(sign > 0)))
    return branches if len(branches) == 1 or 2 * len(branches) < len(indices) else []


def _parse_time(text: str) -> float:
    if match := _CLOCK_TIME.fullmatch(text):
        return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        return np.nan
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()


def find_undetermined(values: FloatArray, errors: FloatArray) -> BoolArray:
    """The rows that must not set a panel's limits: far less certain than most, and consistent with the others."""
    if not (is_valid := np.isfinite(values) & (errors > 0)).any():
        return is_valid
    is_uncertain = errors > 10 * np.quantile(errors[is_valid], 0.5, method="lower")
    others = values[is_valid & ~is_uncertain]
    return is_uncertain & (values + 3 * errors > others.min()) & (values - 3 * errors < others.max())
