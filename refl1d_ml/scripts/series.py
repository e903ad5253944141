"""`fit_series`: the separate fits of a series, their co-refinement, and the output files."""

import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from refl1d_ml.batch.inputs import expand_inputs, is_excluded
from refl1d_ml.batch.job import Task
from refl1d_ml.batch.metadata_table import read_metadata_table
from refl1d_ml.batch.options import BatchOptions
from refl1d_ml.batch.results import Results
from refl1d_ml.batch.runner import run_batch
from refl1d_ml.batch.state import Progress
from refl1d_ml.batch.table import write_table
from refl1d_ml.errors import InputError
from refl1d_ml.fitting.settings import FitSettings
from refl1d_ml.plots.series_axis import convert_axis
from refl1d_ml.plots.series_report import ReportLayout, write_series_report
from refl1d_ml.progress import show_progress, throttle_messages
from refl1d_ml.scripts.corefinement import SharedFit, corefine_series
from refl1d_ml.scripts.loader import Script
from refl1d_ml.scripts.separate_fits import SeriesItem, find_shared_indices
from refl1d_ml.scripts.series_job import (
    STDERR_SUFFIX,
    SeriesJob,
    compute_plot_data,
    list_parameter_columns,
    read_script_axis,
)
from refl1d_ml.storage import write_atomically

logger = logging.getLogger(__name__)

REPORT_NAME = "series.html"
PLOT_NAME = "series.png"
SEPARATE_TABLE_NAME = "results.separate.csv"
SHARED_FIT_NAME = "shared.json"


class SeriesTable(dict[str, Any]):
    """The columns of results.csv, as `pandas.DataFrame` takes them.

    A column of numbers is a float array, with NaN for a missing value. A column of text is a list.
    """

    shared: SharedFit | None = None  # The result of the co-refinement, if there was one.


def fit_series(
    script: str | Path,
    files: str | Path | Iterable[str | Path],
    output_directory: str | Path | None = None,
    *,
    shared: str | Iterable[str] = (),
    axis: str | None = None,
    table: str | Path | None = None,
    exclude: str | Path | Iterable[str | Path] = (),
    net: str | None = None,
    error_scale: float | None = None,
    watch: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
) -> SeriesTable:
    """Fit a model script to each file of a series, as `refl1d-ml batch` does. The script gets the file as sys.argv[1].

    files: paths of files or directories, or glob patterns. The rows are in natural order of the paths.
    output_directory: receives the table, the report and the journal from which a later call resumes.
    shared: the labels of the parameters that are common to all curves.
    axis: the horizontal axis: a key of `problem.axis`, a column of `table`, an entry of the files' headers, or "mtime".
    table: a CSV file with time, temperature or other quantities, joined by file name, run number or order.
    exclude: files or glob patterns to omit.
    net, error_scale: as in `fit`.
    watch: follow `files` until Ctrl-C, or until `should_stop()` is true.
    workers, scheduler: the number of local processes, or the address of a Dask scheduler.
    overwrite: discard the results in `output_directory`.

    A file that cannot be fitted gets a row with the status "failed". Raises InputError for an unusable argument.
    """
    if watch and output_directory is None:
        raise InputError("watch=True requires output_directory")
    options = BatchOptions(workers, scheduler, overwrite, watch, _as_list(exclude), table)
    run = SeriesRun(SeriesJob(Script.read(script), net, error_scale, axis), _as_list(shared), options)
    send_message = throttle_messages(show_progress)

    def report_progress(progress: Progress) -> None:
        send_message(f"Fitted {progress.finished_count} of {progress.total_count} files.")

    directory_context = tempfile.TemporaryDirectory() if output_directory is None else nullcontext(output_directory)
    with directory_context as directory:
        results = run.run(_as_list(files), directory, report_progress, should_stop)
        rows = [row for _, row, _ in run.iter_items(results)]
        series_table = SeriesTable({column: [row.get(column) for row in rows] for column in run.list_columns(results)})
    for column, cells in series_table.items():
        if column != "network" and not any(isinstance(cell, str) for cell in cells):
            series_table[column] = np.array(cells, float)
    series_table.shared = run.shared_fit
    if results.failed_count:
        logger.warning("%d of %d files failed. See the column 'message'.", results.failed_count, len(rows))
    return series_table


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) else list(() if value is None else value)


def _remove_corefinement(directory: Path) -> None:
    for name in SEPARATE_TABLE_NAME, SHARED_FIT_NAME:
        (directory / name).unlink(missing_ok=True)


class SeriesRun:
    """A batch of `SeriesJob`, with the outputs that depend on all its rows."""

    def __init__(self, job: SeriesJob, shared_labels: Sequence[str], options: BatchOptions) -> None:
        FitSettings(job.net or "auto", 0, 0, 1, False, job.error_scale)  # Validates them.
        self._job, self._options = job, options
        self._shared_labels = list(dict.fromkeys(shared_labels))
        job.should_verify_chisq = bool(shared_labels)  # A co-refinement is tested against the separate minima.
        self.shared_fit: SharedFit | None = None
        self._corefined_items: dict[Task, SeriesItem] = {}
        self._restored_plots: dict[Task, Any] = {}

    def run(
        self,
        inputs: Sequence[str | Path],
        output_directory: str | Path,
        on_progress: Callable[[Progress], None],
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Results:
        self._check_names(inputs)

        def report_progress(progress: Progress) -> None:
            if progress.latest:  # An earlier co-refinement is now out of date.
                _remove_corefinement(Path(output_directory))
            on_progress(progress)

        return run_batch(
            self._job,
            inputs,
            output_directory,
            self._options,
            on_progress=report_progress,
            on_update=self._write_outputs,
            should_stop=should_stop,
        )

    def iter_items(self, results: Results) -> Iterator[SeriesItem]:
        """The co-refined rows if there are any, else the separate ones."""
        return (self._corefined_items.get(item[0], item) for item in results.iter_details())

    def list_columns(self, results: Results) -> list[str]:
        columns = results.list_columns()
        if self.shared_fit:
            columns.insert(columns.index("chisq") + 1, "delta_chisq")
        return columns

    def _check_names(self, inputs: Sequence[str | Path]) -> None:
        """Reports a wrong label or axis before the fits, if a file already exists to show it."""
        job, options = self._job, self._options
        if not self._shared_labels and job.axis is None:
            return
        tasks = [task for task in expand_inputs(inputs) if not is_excluded(task.path, options)]
        if not (example := next(job.iter_loadable_problems(tasks), None)):
            return
        task, problem, _ = example
        job.find_file_specific_labels(tasks)
        columns = job.get_parameter_columns(problem.labels(), task)
        find_shared_indices(self._shared_labels, columns, options.format_name("shared"))
        names = [*read_script_axis(problem), *(read_metadata_table(options.table).columns if options.table else ())]
        if job.axis in [*names, *columns]:
            job.header_entry = None
        elif job.axis is not None and not any(map(job.read_metadata, tasks)):
            raise self._make_axis_error(names)

    def _make_axis_error(self, names: Sequence[str]) -> InputError:
        format_name = self._options.format_name
        return InputError(
            f"{format_name('axis')} is {self._job.axis!r}, which is not in problem.axis, {format_name('table')} or a "
            f"file's header. Choose a header entry, or one of: {', '.join(map(repr, [*names, 'mtime']))}"
        )

    def _write_outputs(self, results: Results) -> None:
        directory, error = results.output_directory, None
        _remove_corefinement(directory)
        if self._shared_labels and not results.is_live:
            if self._options.watch:  # The process may be killed before the co-refinement ends.
                self._write_report(results, "The co-refinement has not finished")
            try:
                self._corefine(results)
            except (InputError, KeyboardInterrupt) as caught:  # The separate fits still get their report.
                error = caught
        reason = "The co-refinement runs when watching ends" if error is None else str(error) or "Interrupted"
        layout, axis_error = self._write_report(results, reason)
        if results.is_live:
            return
        from refl1d_ml.plots.series import plot_series

        rows = (row for _, row, _ in self.iter_items(results))
        plot_series(rows, layout.panels, directory / PLOT_NAME, layout.title, next(iter(layout.axes), None))
        if error := error or axis_error:
            raise error

    def _write_report(self, results: Results, separate_reason: str) -> tuple[ReportLayout, InputError | None]:
        """`separate_reason` says why there is no co-refinement, if one was requested. Also returns the axis's error."""
        columns = self.list_columns(results)
        panels: list[tuple[str, str | None]] = [
            (name, name + STDERR_SUFFIX) for name in list_parameter_columns(columns)
        ]
        panels += [(name, None) for name in ("chisq", "delta_chisq") if name in columns]
        axes, notes = self._list_axes(results), self.shared_fit.list_messages() if self.shared_fit else []
        notes += filter(None, [results.join_description])
        if axis_error := self._check_axis(results, columns):
            notes.append(str(axis_error))
            axes.remove(self._job.axis or "")
        if self._shared_labels and not self.shared_fit:
            notes.append(f"These are separate fits. {separate_reason}.")
        layout = ReportLayout(self._job.script.path.name, panels, axes, notes, results.is_live)
        rows = ((item[1], self._get_plot_data(item)) for item in self.iter_items(results))
        write_series_report(results.output_directory / REPORT_NAME, layout, rows)
        return layout, axis_error

    def _corefine(self, results: Results) -> None:
        items = [item for item in results.iter_details() if item[1]["status"] != "failed"]
        if not items:
            return
        logger.info("Co-refining %d curves.", len(items))
        self.shared_fit, items = corefine_series(
            self._job, items, self._shared_labels, self._options.format_name("shared"), self._options.workers
        )
        self._corefined_items = {item[0]: item for item in items}
        directory = results.output_directory
        write_table(directory / SEPARATE_TABLE_NAME, results.list_columns(), results.iter_rows())
        write_table(results.table_path, self.list_columns(results), (row for _, row, _ in self.iter_items(results)))
        with write_atomically(directory / SHARED_FIT_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(self.shared_fit), indent=1, default=np.ndarray.tolist))

    def _list_axes(self, results: Results) -> list[str]:
        """The columns that may be the horizontal axis, the default first."""
        script_axes: list[str] = next(
            (details["axes"] for _, _, details in results.iter_details() if "axes" in details), []
        )
        return list(dict.fromkeys([*filter(None, [self._job.axis]), *script_axes, *results.metadata_columns]))

    def _check_axis(self, results: Results, columns: Sequence[str]) -> InputError | None:
        axis, name = self._job.axis, self._options.format_name("axis")
        if axis is None or all(entry.failed or entry.offset is None for entry in results.entries):
            return None
        if axis not in columns:
            return self._make_axis_error(self._list_axes(results)[1:])
        if len(units := self._job.header_units) > 1:
            examples = ", ".join(f"{unit} in {path.name}" for unit, path in units.items())
            return InputError(f"{name} is {axis!r}, which has different units: {examples}")
        cells = [row.get(axis) for row in results.iter_rows()]
        if not np.isfinite(convert_axis(axis, cells)[1]).any():
            example = next(filter(None, cells), None)
            return InputError(f"{name} is {axis!r}, which needs numbers or ISO 8601 times; got {example!r}")
        return None

    def _get_plot_data(self, item: SeriesItem) -> Any:
        """Version 0.1.0 stored no curves, so those of its rows are computed from their parameter values."""
        task, row, details = item
        if "plot" in details or row["status"] == "failed":
            return details.get("plot")
        if task not in self._restored_plots:
            self._restored_plots[task] = None
            with suppress(InputError, KeyError):
                problem = self._job.load_problem(task)
                x = np.array([row[column] for column in self._job.get_stored_columns(problem, task, details)], float)
                self._restored_plots[task] = compute_plot_data(problem, x)
        return self._restored_plots[task]
