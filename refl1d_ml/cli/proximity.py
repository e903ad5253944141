"""`refl1d-ml proximity`: whether a thin layer at an interface is magnetic."""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refl1d_ml.cli.batch_options import add_batch_options, run_with_options
from refl1d_ml.cli.common import add_script_inputs, format_table
from refl1d_ml.errors import InputError
from refl1d_ml.storage import escape_undecodable

if TYPE_CHECKING:
    from refl1d_ml.batch.results import Results

type Row = dict[str, Any]

_TEMPERATURE_COLUMNS = ("temperature_k", "temperature", "temperature (k)", "t_k", "t (k)")  # of --table
_PRINTED_COLUMNS = {
    "thickness (A)": "thickness_A",
    "M (emu/cm^3 = kA/m)": "magnetization_emu_cm3",
    "moment (muB)": "moment_muB",
    "M x thickness": "product_emu_cm3_A",
    "limit": "detection_limit_emu_cm3_A",
    "magnet's M": "magnet_magnetization_emu_cm3",
    "chisq": "chisq",
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "proximity",
        help="decide whether a thin layer at an interface is magnetic",
        description="Fit a polarized model script, and report one layer's magnetism as present, absent or undecided. "
        "Several inputs make a series. --out writes a table, a plot against temperature and a plot of each fit.",
    )
    add_script_inputs(parser)
    parser.add_argument("--layer", required=True, metavar="NAME", help="a layer that has magnetism in the script")
    parser.add_argument("--temperatures", nargs="+", metavar="K", help="one for each row (default: from names like 5K)")
    for component, meaning in ("polarizer", "the beam's polarization"), ("flipper", "the fraction of spins reversed"):
        description = f"{meaning}, such as 0.98; 1 for corrected data (default: unknown, about 0.95 to 1)"
        parser.add_argument(f"--{component}-efficiency", type=float, metavar="X", help=description)
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an object for each row")
    parser.add_argument("--effort", type=float, default=1.0, metavar="X", help="scales the sampling (default: 1)")
    add_batch_options(parser, out_required=False)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # The matrices are small, and BLAS's idle threads would spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    job, temperatures = _build_job(arguments), _parse_temperatures(arguments)
    rows: list[Row] = []
    summaries: list[str] = []

    def update_outputs(results: Results) -> None:
        rows[:], summaries[:] = _collect_rows(results, arguments, temperatures)
        if arguments.out and any(row["verdict"] for row in rows):
            _write_outputs(rows, arguments.out)

    directory: Any = nullcontext(arguments.out) if arguments.out else tempfile.TemporaryDirectory(prefix="refl1d-ml-")
    with directory as path, redirect_stdout(sys.stderr):
        run_with_options(job, arguments.inputs or [arguments.script], arguments, Path(path), update_outputs)
    if arguments.json:
        print(json.dumps(rows, indent=1))
    elif len(rows) > 1:
        print(_format_series(rows))
    elif rows and rows[0]["verdict"]:
        print(summaries[0], rows[0]["message"], sep="\n")
    if any(row["verdict"] for row in rows):
        hint = f"See proximity.csv, proximity.png and fits/ in {arguments.out}"
        print(hint if arguments.out else "Add --out DIR for a table and plots.", file=sys.stderr)
    return 0 if all(row["verdict"] for row in rows) else 1


def _build_job(arguments: argparse.Namespace) -> Any:
    from refl1d_ml.inference.channel_terms import Efficiencies
    from refl1d_ml.proximity.batch_job import ProximityJob
    from refl1d_ml.scripts.loader import Script

    script = Script.read(arguments.script)
    try:
        return ProximityJob(
            script,
            arguments.args,
            arguments.layer,
            arguments.effort,
            Efficiencies(arguments.polarizer_efficiency, arguments.flipper_efficiency),
            has_inputs=bool(arguments.inputs),
            should_plot=bool(arguments.out),
        )
    except InputError as error:  # Its message starts with the name of the Python argument.
        raise InputError(f"--{str(error).replace('_', '-')}") from None


def _parse_temperatures(arguments: argparse.Namespace) -> list[float]:
    from refl1d_ml.proximity.temperatures import parse_temperature

    temperatures, input_count = list(map(parse_temperature, arguments.temperatures or ())), len(arguments.inputs)
    if temperatures and arguments.watch:
        raise InputError("--temperatures cannot be used with --watch. Use --table, or file names such as run_5K.ort.")
    if temperatures and len(temperatures) < input_count and not arguments.exclude:
        raise InputError(f"--temperatures needs a value for each of {input_count} inputs; got {len(temperatures)}.")
    return temperatures


def _collect_rows(
    results: Results, arguments: argparse.Namespace, temperatures: list[float]
) -> tuple[list[Row], list[str]]:
    """The rows in the order of the command line, which `temperatures` follows, and the printed summary of each."""
    from refl1d_ml.batch.inputs import expand_inputs
    from refl1d_ml.proximity.temperatures import parse_temperature

    sources = dict.fromkeys(task.source for text in arguments.inputs for task in expand_inputs([text]))
    positions = {source: position for position, source in enumerate(sources)}
    records = sorted(results.iter_details(), key=lambda record: positions.get(record[0].source, 0))
    if temperatures and len(temperatures) != len(records) and not all(entry.failed for entry in results.entries):
        raise InputError(f"--temperatures needs a value for each of {len(records)} rows; got {len(temperatures)}.")
    rows = []
    for index, (task, values, details) in enumerate(records):
        name = task.source if arguments.inputs else " ".join(arguments.args) or arguments.script.name
        stated = temperatures[index : index + 1] + [
            parse_temperature(value)
            for column, value in values.items()
            if column.lower() in _TEMPERATURE_COLUMNS and value not in (None, "")
        ]
        row = {
            "file": escape_undecodable(f"{name}: {details['model_name']}" if details.get("model_name") else name),
            "temperature_K": stated[0] if stated else details.get("temperature_K"),
            "layer": arguments.layer,
            "verdict": None,
            "probability": None,
        }
        omitted = "file", "temperature_K", "status", results.job.part_column
        rows.append(row | {column: value for column, value in values.items() if column not in omitted})
    return rows, [details.get("summary", "") for _, _, details in records]


def _format_series(rows: list[Row]) -> str:
    from refl1d_ml.proximity.result import Interval, format_probability

    def format_cell(row: Row, name: str) -> str:
        if row.get(name) is None:
            return ""
        if f"{name}_low" in row:
            return str(Interval(row[name], row[f"{name}_low"], row[f"{name}_high"]))
        return f"{row[name]:.4g}"

    columns = {title: name for title, name in _PRINTED_COLUMNS.items() if any(row.get(name) for row in rows)}
    lines = [["input", "T (K)", "verdict", "probability", *columns]]
    inputs_by_message = defaultdict(list)
    for row in rows:
        verdict = [row["verdict"], format_probability(row["probability"])] if row["verdict"] else ["failed", ""]
        cells = (format_cell(row, name) for name in columns.values())
        lines.append([row["file"], format_cell(row, "temperature_K"), *verdict, *cells])
        for message in row["message"].splitlines():
            inputs_by_message[message].append(row["file"])
    legend = (
        "Intervals are 95%; the layer's assume that it is present. The limit is the least detectable M x thickness."
    )
    messages = (f"{', '.join(names)}: {message}" for message, names in inputs_by_message.items())
    return "\n".join([format_table(lines), legend, *messages])


def _write_outputs(rows: list[Row], directory: Path) -> None:
    from refl1d_ml.batch.table import write_table
    from refl1d_ml.plots.proximity import plot_verdicts

    write_table(directory / "proximity.csv", list(next(row for row in rows if row["verdict"])), rows)
    plot_verdicts(rows, directory / "proximity.png")
