"""The batch job that fits one model script to each file of a series."""

import gc
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from refl1d.names import SLD, Experiment, FitProblem, QProbe

from refl1d_ml.arrays import FloatArray
from refl1d_ml.batch.job import Cell, JobResult, Task
from refl1d_ml.errors import InputError
from refl1d_ml.fitting.diagnostics import Diagnostic
from refl1d_ml.fitting.driver import TRAINING_SECONDS, FitCallbacks, fit
from refl1d_ml.fitting.result import FitResult, Status
from refl1d_ml.forward.datasets import is_reflectometry
from refl1d_ml.forward.parameter_space import preserve_parameter_values
from refl1d_ml.plots.records import read_curves, read_profiles
from refl1d_ml.plots.series_report import encode_plot_data
from refl1d_ml.scripts.header import read_header_value
from refl1d_ml.scripts.loader import Script, ScriptError
from refl1d_ml.scripts.staging import ScriptJob

STDERR_SUFFIX = " stderr"
_RESERVED_COLUMNS = (
    "file",
    "status",
    "diagnostics",
    "error_scale",
    "chisq",
    "delta_chisq",
    "q_shift",
    "network",
    "message",
)
_PROBE_PARAMETER = re.compile(
    r"(intensity|background|back_absorption|theta_offset|sample_broadening|q_offset|H|Aguide) "
)


class SeriesJob(ScriptJob):
    """Every file gets a full search. The result for the preceding file is only one more starting point."""

    columns = ("diagnostics", "error_scale", "chisq")

    def __init__(
        self, script: Script, net: str | None = None, error_scale: float | None = None, axis: str | None = None
    ) -> None:
        super().__init__(script)
        self.net, self.error_scale, self.axis = net, error_scale, axis
        self.header_entry = axis  # The name to look up in each file's header.
        self.header_units: dict[str, Path] = {}  # A file for each unit that the entry has.
        self.should_verify_chisq = False  # Of stored results. It runs the script for each.
        self._file_specific_labels: set[str] | None = None  # Without the file name. None if that is unknown.
        self._previous_fit: tuple[list[str], FloatArray] | None = None

    def is_reusable(self, task: Task, result: JobResult) -> bool:
        return self._has_same_settings(result) and (not self.should_verify_chisq or self._has_same_chisq(task, result))

    def _has_same_chisq(self, task: Task, result: JobResult) -> bool:
        """False if another version of this package or of refl1d read the file or computed the model differently."""
        try:
            problem = self.load_problem(task)
            x = [result.values[column] for column in self.get_stored_columns(problem, task, result.details)]
        except InputError, KeyError:
            return False
        with preserve_parameter_values(problem):
            problem.setp(np.array(x, float))
            return math.isclose(problem.chisq(), float(result.values["chisq"] or 0), rel_tol=1e-4)

    def _has_same_settings(self, result: JobResult) -> bool:
        if "settings" in result.details:
            return bool(result.details["settings"] == [self.net or "auto", self.error_scale])
        # Version 0.1.0 stored no settings and did not scale errors. Its `network` column shows part of `net`.
        network = str(result.values.get("network") or "")
        is_same_net = self.net in (None, "auto") or (not network if self.net == "none" else self.net in network)
        return is_same_net and self.error_scale in (None, 1)

    def should_retry(self, result: JobResult) -> bool:
        return result.status == Status.UNSETTLED

    def read_metadata(self, task: Task) -> Mapping[str, Cell]:
        if self.header_entry is None or not task.path.is_file():
            return {}
        value, unit = read_header_value(task.path, self.header_entry)
        if unit:
            self.header_units.setdefault(unit, task.path)
        return {} if value is None else {self.header_entry: value}

    def plan(self, tasks: Sequence[Task], is_remote: bool) -> None:
        super().plan(tasks, is_remote)
        self.find_file_specific_labels(tasks)
        for _, problem, _ in islice(self.iter_loadable_problems(tasks), 2):
            if not is_remote and (self.net or getattr(problem, "ml_net", "auto")) not in TRAINING_SECONDS:
                return
            try:  # Finds or trains the network that all the files use.
                result = fit_without_side_effects(problem, net=self.net, seed=0, train=True)
            except InputError:  # The file's own task reports it.
                continue
            if result.network:
                self.send_network(result.network)
            return

    def prepare(self) -> None:
        """A first fit loads the kernels and the network. Forked workers then share them."""
        with _suspend_garbage_collection():
            super().prepare()
            q = np.linspace(0.01, 0.2, 32)
            sample = SLD("substrate", rho=2)(0, 3) | SLD("film", rho=4)(50, 3) | SLD("ambient", rho=0)
            sample["film"].thickness.range(40, 60)
            theory = Experiment(sample=sample, probe=QProbe(q, 0.01 * q)).reflectivity()[1]
            probe = QProbe(q, 0.01 * q, R=theory, dR=0.1 * theory)
            with self._use_staged_registry():
                fit_without_side_effects(FitProblem(Experiment(sample=sample, probe=probe)), net=self.net, seed=0)

    def analyze_problem(self, problem: Any, task: Task) -> JobResult:
        columns = self.get_parameter_columns(problem.labels(), task)
        starts = [self._previous_fit[1]] if self._previous_fit and self._previous_fit[0] == columns else []
        attempt = 0
        if task.previous:  # With its best point among the starts, a retry cannot end worse.
            attempt = task.previous.details.get("attempt", 0) + 1
            starts.append(np.array([task.previous.values.get(column) for column in columns], float))
        starts = [start for start in starts if np.isfinite(start).all()]
        axis_values = read_script_axis(problem, [*_RESERVED_COLUMNS, *columns])
        seed = zlib.crc32(os.fsencode(task.path.name), attempt)
        result = fit_without_side_effects(
            problem, net=self.net, seed=seed, starts=starts or None, error_scale=self.error_scale
        )
        self._previous_fit = columns, result.x
        values = format_fit_values(result.diagnostics, result.error_scale, result.chisq) | axis_values
        values |= format_parameter_values(columns, result.x, result.stderr)
        values |= {"q_shift": float(result.q_shift), "network": result.network}
        details = {
            "settings": [self.net or "auto", self.error_scale],
            "attempt": attempt,
            "axes": list(axis_values),
            "columns": columns,
            "other_solutions": [solution.x.tolist() for solution in result.solutions[1:]],
            "diagnostics": [[diagnostic.code, diagnostic.message] for diagnostic in result.diagnostics],
            "plot": encode_plot_data(result.snapshot.curves, result.snapshot.profiles),
        }
        message = " ".join(map(str, [*result.diagnostics, *result.notes]))
        return JobResult(values, str(result.status), message, details=details)

    def find_file_specific_labels(self, tasks: Sequence[Task]) -> None:
        examples = list(islice(self.iter_loadable_problems(tasks), 2))
        if len(examples) == 2:
            (task, problem, _), (_, other_problem, _) = examples
            labels = set(problem.labels()) - set(other_problem.labels())
            self._file_specific_labels = {_remove_file_name(label, task.path.absolute()) for label in labels}

    def get_stored_columns(self, problem: Any, task: Task, details: Mapping[str, Any]) -> list[str]:
        """The parameter columns of a stored row. Version 0.1.0 did not list them."""
        return details.get("columns") or self.get_parameter_columns(problem.labels(), task)

    def get_parameter_columns(self, labels: Sequence[str], task: Task) -> list[str]:
        """A unique column for each parameter, which is the same for every file."""
        columns = list(_RESERVED_COLUMNS)
        for label in labels:
            short_label = _remove_file_name(label, task.path.absolute())
            if self._file_specific_labels is None:  # A name that occurs in the script is not taken from the file.
                is_file_specific = not re.search(
                    rb"\b%b\b" % re.escape(os.fsencode(task.path.stem)), self.script.source
                )
            else:
                is_file_specific = short_label in self._file_specific_labels
            name = short_label if is_file_specific or _PROBE_PARAMETER.match(label) else label
            column, count = name, 1
            while column in columns:
                count += 1
                column = f"{name} ({count})"
            columns.append(column)
        return columns[len(_RESERVED_COLUMNS) :]


def list_parameter_columns(columns: Sequence[str]) -> list[str]:
    return [column for column in columns if column + STDERR_SUFFIX in columns]


def format_fit_values(diagnostics: Sequence[Diagnostic], error_scale: float, chisq: float) -> dict[str, Cell]:
    codes = " ".join(dict.fromkeys(diagnostic.code for diagnostic in diagnostics))
    return {"diagnostics": codes, "error_scale": float(error_scale), "chisq": float(chisq)}


def format_parameter_values(columns: Sequence[str], x: FloatArray, stderr: FloatArray) -> dict[str, Cell]:
    values: dict[str, Cell] = {}
    for column, value, error in zip(columns, x, stderr, strict=True):
        values |= {column: float(value), column + STDERR_SUFFIX: float(error)}
    return values


def compute_plot_data(problem: Any, x: FloatArray) -> dict[str, Any] | None:
    """The report's curves and profiles at the parameter values `x`."""
    if not is_reflectometry(problem):
        return None
    with preserve_parameter_values(problem):
        problem.setp(x)
        return encode_plot_data(read_curves(problem), read_profiles(problem))


def fit_without_side_effects(problem: Any, train: bool = False, **options: Any) -> FitResult:
    """refl1d's predefined materials outlive a script, and `.pmp()` centers the next file's range on their values."""
    with preserve_parameter_values(problem):
        callbacks = FitCallbacks() if train else FitCallbacks(on_message=lambda message: None)
        result = fit(problem, threads=1, train=train, callbacks=callbacks, **options)
    if result.status is Status.STOPPED:  # `fit` handles Ctrl-C by returning.
        raise KeyboardInterrupt
    return result


def read_script_axis(problem: Any, reserved_columns: Sequence[str] = ()) -> dict[str, Cell]:
    """The columns that a script defines with `problem.axis = {name: value}`."""
    axis = getattr(problem, "axis", {})
    if not isinstance(axis, Mapping):
        raise ScriptError(f'problem.axis must be a dict, such as {{"temperature (K)": 300}}; got {axis!r}')
    values: dict[str, Cell] = {}
    for name, value in axis.items():
        if name in reserved_columns:
            raise ScriptError(f"problem.axis has the name {name!r}, which is already a column")
        if isinstance(value, date):
            values[str(name)] = value.isoformat()
            continue
        try:
            number = float(value if isinstance(value, Real | str) else np.asarray(value, float).item())
        except TypeError, ValueError:
            values[str(name)] = str(value)
        else:
            values[str(name)] = number if math.isfinite(number) else None
    return values


def _remove_file_name(label: str, path: Path) -> str:
    for name in str(path), path.name, path.stem:
        before, match, after = label.rpartition(name)
        if match and not before[-1:].isalnum() and not after[:1].isalnum():
            return " ".join(f"{before} {after}".split()).strip("_") or label
    return label


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Imports create many long-lived objects. Frozen, they cost no collection and stay shared after a fork."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
