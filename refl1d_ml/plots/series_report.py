"""The report of a series: one HTML file, with its data embedded as JSON. This does not import matplotlib."""

import base64
import html
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.plots.records import Curve, Profile
from refl1d_ml.plots.series_axis import convert_axis, find_branches, find_undetermined
from refl1d_ml.storage import write_atomically

MAX_CURVE_POINTS = 600  # Of one row, over all its curves.
MAX_CURVES = 16
PROFILE_POINT_COUNT = 96


@dataclass(frozen=True)
class ReportLayout:
    title: str
    panels: Sequence[tuple[str, str | None]]  # The columns of a value and of its 1σ uncertainty.
    axes: Sequence[str]  # The columns that may be the horizontal axis, the default first.
    notes: Sequence[str]
    is_live: bool  # Whether the batch is still watching its inputs.


def encode_plot_data(curves: Sequence[Curve], profiles: Sequence[Profile]) -> dict[str, Any]:
    """One row's curves and best profiles as JSON data of bounded size."""
    curves = curves[:MAX_CURVES]
    stride = math.ceil(sum(len(curve.q) for curve in curves) / MAX_CURVE_POINTS)
    return {
        "stride": stride,
        "curves": [
            [curve.name, _encode_arrays([curve.q, curve.r, curve.dr, curve.theory, curve.residuals], stride)]
            for curve in curves
        ],
        "profiles": [
            [profile.name, _encode_arrays(_resample_profile(profile))]
            for profile in profiles[:MAX_CURVES]
            if profile.solution_index == 0
        ],
    }


def _resample_profile(profile: Profile) -> list[FloatArray]:
    """Equal steps of arc length, so that thin layers and sharp interfaces keep their shape."""
    z, sld = profile.z, np.nan_to_num(profile.sld)
    sld_steps = np.abs(np.diff(sld, prepend=sld[0]))
    arc_length = np.linspace(0, 1, len(z)) + 2 * np.cumsum(np.sqrt(sld_steps)) / (np.sqrt(sld_steps).sum() or 1)
    samples = np.linspace(0, arc_length[-1], PROFILE_POINT_COUNT)
    return [np.interp(samples, arc_length, z), np.interp(samples, arc_length, sld)]


def _encode_arrays(arrays: Sequence[FloatArray], stride: int = 1) -> str:
    return base64.b64encode(np.array(arrays)[:, ::stride].astype("<f4").tobytes()).decode()


def write_series_report(
    path: Path, layout: ReportLayout, rows: Iterable[tuple[Mapping[str, Any], Mapping[str, Any] | None]]
) -> None:
    """`rows` are those of results.csv, each with its `encode_plot_data`. They are written one at a time."""
    template = files(__package__).joinpath("series_report.html").read_text(encoding="utf-8")
    head, tail = template.split("{{data}}")
    axis_cells: dict[str, list[Any]] = {column: [] for column in layout.axes}
    numbers: list[FloatArray] = []
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as stream:
        stream.write(head.replace("{{title}}", html.escape(layout.title).encode("ascii", "xmlcharrefreplace").decode()))
        stream.write('{"rows":[')
        for index, (row, plot_data) in enumerate(rows):
            for column, cells in axis_cells.items():
                cells.append(row.get(column))
            record = {name: row.get(name) or "" for name in ("file", "status", "diagnostics", "message")}
            record["values"] = [_round_number(row.get(column or "")) for panel in layout.panels for column in panel]
            numbers.append(np.array(record["values"], float))
            stream.write("," * bool(index) + _format_json(record | {"plot": plot_data}) + "\n")
        axes = {column: convert_axis(column, cells) for column, cells in axis_cells.items()}
        axes.setdefault("row", ("row", np.arange(1.0, len(numbers) + 1)))
        table = np.reshape(numbers, (len(numbers), len(layout.panels), 2)).transpose(1, 2, 0)
        settings = {
            "panels": [column for column, _ in layout.panels],
            "undetermined": [np.flatnonzero(find_undetermined(*panel)).tolist() for panel in table],
            "axes": [
                {"column": column, "label": label, "values": list(map(_round_number, x)), "branches": find_branches(x)}
                for column, (label, x) in axes.items()
                if np.isfinite(x).any() or column == "row"
            ],
            "notes": list(layout.notes),
            "isLive": layout.is_live,
            "time": datetime.now().isoformat(" ", "milliseconds"),
        }
        stream.write(f'],"settings":{_format_json(settings)}}}{tail}')


def _round_number(value: Any) -> float | None:
    return float(f"{value:.12g}") if isinstance(value, int | float) and math.isfinite(value) else None


def _format_json(value: Any) -> str:
    """Without `<`, no text can end the script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
