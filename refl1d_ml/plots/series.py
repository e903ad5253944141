"""A PNG of quantities along a series."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from refl1d_ml.arrays import FloatArray
from refl1d_ml.plots.series_axis import convert_axis, find_branches, find_undetermined
from refl1d_ml.storage import escape_undecodable, write_atomically

MAX_PANELS = 60
_PANEL_INCHES = (4.2, 2.0)
_MAX_MARKERS = 500


def plot_series(
    rows: Iterable[Mapping[str, Any]],
    panels: Sequence[tuple[str, str | None]],
    path: Path,
    title: str = "",
    axis: str | None = None,
) -> None:
    """Each of `panels` names the column of a value, and that of its 1σ uncertainty or None.

    `axis` names the column for the horizontal axis; the default is the row number. A red cross marks a missing value.
    """
    panels = panels[:MAX_PANELS]
    names, axis_cells, numbers = [], [], []
    for row in rows:
        names.append(escape_undecodable(Path(row["file"]).name))
        axis_cells.append(row.get(axis or ""))
        numbers.append(np.array([[row.get(value), row.get(error or "")] for value, error in panels], dtype=float))
    if not names:
        path.unlink(missing_ok=True)
        return
    table = np.stack(numbers)  # (row, panel, value or uncertainty)
    table[~np.isfinite(table)] = np.nan
    axis_label, x = convert_axis(axis or "", axis_cells)
    if is_row_number := not np.isfinite(x).any():
        axis_label, x = f"row, from {names[0]} to {names[-1]}", np.arange(1.0, len(names) + 1)

    branches = find_branches(x)
    if len(branches) > 1:
        axis_label += " (blue: rising, orange: falling)"

    column_count = math.ceil(math.sqrt(len(panels) / 2))
    row_count = math.ceil(len(panels) / column_count)
    width, height = max(7, column_count * _PANEL_INCHES[0]), max(3, row_count * _PANEL_INCHES[1]) + 0.6
    figure = Figure(figsize=(width, height))
    # Fixed margins, in inches, because a layout engine draws the figure twice.
    margins = {"left": 0.8 / width, "right": 1 - 0.2 / width, "bottom": 0.65 / height, "top": 1 - 0.65 / height}
    grid = figure.add_gridspec(row_count, column_count, wspace=0.22, hspace=0.3, **margins)
    for index, (label, _) in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        _draw_panel(axes, x, table[:, index, 0], table[:, index, 1], branches)
        axes.xaxis.set_major_locator(
            MaxNLocator(5 if np.nanmax(np.abs(x)) < 1e5 else 3, integer=is_row_number, min_n_ticks=1)
        )
        axes.set_title(label, fontsize=10, y=1, parse_math=False)
        axes.tick_params(labelsize=8, labelbottom=index + column_count >= len(panels))
    figure.suptitle(escape_undecodable(title), y=1 - 0.1 / height, parse_math=False)
    figure.supxlabel(axis_label, y=0.1 / height, fontsize=10, parse_math=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=100, pil_kwargs={"compress_level": 2})


def _draw_panel(
    axes: Axes, x: FloatArray, values: FloatArray, errors: FloatArray, branches: list[tuple[int, int, bool]]
) -> None:
    x_min, x_max = float(np.nanmin(x)), float(np.nanmax(x))
    if np.isfinite(errors + values).any():
        # The limits allow for the median uncertainty, since one very large value would flatten the curve.
        determined = ~find_undetermined(values, errors)
        margin, shown = np.nanmedian(errors[determined]), values[determined]
        axes.update_datalim(np.array([(x_min, np.nanmin(shown) - margin), (x_min, np.nanmax(shown) + margin)]))
        axes.autoscale_view()
        axes.set_ylim(axes.get_ylim())
    has_markers = len(values) <= _MAX_MARKERS or not branches
    for start, end, is_rising in branches or [(0, len(x), True)]:
        rows, color = slice(start, end + 1), "C0" if is_rising or len(branches) == 1 else "C1"
        band = x[rows], (values - errors)[rows], (values + errors)[rows]
        axes.plot(x[rows], values[rows], "." * has_markers + "-" * bool(branches), c=color, ms=3, linewidth=0.7)
        if branches:
            axes.fill_between(*band, color=color, alpha=0.25, linewidth=0)
        if has_markers:
            axes.vlines(*band, color=color, alpha=0.25, linewidth=0.7)
    if (gaps := x[np.isnan(values)]).size:
        axes.plot(gaps, np.full(len(gaps), 0.04), "x", color="tab:red", transform=axes.get_xaxis_transform())
    padding = 0.02 * (x_max - x_min) or 0.5
    axes.set_xlim(x_min - padding, x_max + padding)
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(useOffset=False, scilimits=(-3, 5))
    axes.ticklabel_format(axis="x", scilimits=(-3, 10))
