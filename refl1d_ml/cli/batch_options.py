"""The options and the progress display of every command that runs a batch."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from refl1d_ml.batch.options import BatchOptions
from refl1d_ml.errors import InputError

if TYPE_CHECKING:
    from refl1d_ml.batch.job import Job
    from refl1d_ml.batch.results import Results
    from refl1d_ml.batch.state import Progress

_TERMINAL_INTERVAL, _LOG_INTERVAL = 0.1, 5.0  # Seconds between progress lines.


def add_batch_options(parser: argparse.ArgumentParser, *, out_required: bool = True) -> None:
    parser.add_argument(
        "--out", type=Path, required=out_required, metavar="DIR", help="directory for the results; a rerun resumes"
    )
    execution = parser.add_mutually_exclusive_group()
    execution.add_argument("--workers", type=int, metavar="N", help="local processes (default: one per available CPU)")
    execution.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    parser.add_argument("--watch", action="store_true", help="follow the directories and quoted patterns until Ctrl-C")
    parser.add_argument("--overwrite", action="store_true", help="discard the results in DIR")
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="FILE", help="omit this file or pattern; may be repeated"
    )
    parser.add_argument(
        "--table",
        type=Path,
        metavar="FILE",
        help="a CSV table of time, temperature or other quantities, joined by file name, run number or order",
    )


def get_batch_options(arguments: argparse.Namespace) -> BatchOptions:
    names = "workers", "scheduler", "overwrite", "watch", "exclude", "table"
    return BatchOptions(**{name: getattr(arguments, name) for name in names}, is_command_line=True)


def run_with_options(
    job: Job,
    inputs: Iterable[str | Path],
    arguments: argparse.Namespace,
    output_directory: Path | None = None,
    on_update: Callable[[Results], None] = lambda results: None,
) -> Results:
    """Runs the batch into `output_directory` (default: --out), with progress and failures on standard error."""
    from refl1d_ml.batch.runner import run_batch

    if arguments.watch and not arguments.out:
        raise InputError("--watch requires --out DIR")
    options, directory = get_batch_options(arguments), output_directory or arguments.out
    return run_batch(job, inputs, directory, options, on_progress=ProgressPrinter(), on_update=on_update)


class ProgressPrinter:
    """Redraws one line on a terminal. In a log, prints a line every few seconds."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._start_time = self._print_time = time.monotonic()
        self._failures: dict[str, str] = {}

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        line = f"{progress.finished_count}/{progress.total_count} files"
        remaining_count = progress.total_count - progress.finished_count
        if progress.latest is None:
            self._start_time = self._print_time = now
            self._print_line(line + (" already done" if progress.resumed_count else ""), not remaining_count)
            return
        task, result = progress.latest
        name = task.source if task.part is None else f"{task.source}[{task.part}]"
        if progress.is_live and result.failed:  # The runner retries failed inputs.
            if self._failures.get(name) == result.message:
                return
            self._failures[name] = result.message
        if result.failed:
            self._print_line(f"{name}: {result.message}", is_final=True)
        if remaining_count and now - self._print_time < (_TERMINAL_INTERVAL if self._is_terminal else _LOG_INTERVAL):
            return
        self._print_time, elapsed = now, now - self._start_time
        if progress.failed_count:
            line += f", {progress.failed_count} failed"
        if progress.is_live:
            line += f"; {name}: {result.status}"
        elif remaining_count:
            seconds_per_task = elapsed / max(1, progress.finished_count - progress.resumed_count)
            line += f", {seconds_per_task * remaining_count:.0f} s left"
        else:
            line += f", in {elapsed:.1f} s"
        self._print_line(line, is_final=not remaining_count)

    def _print_line(self, line: str, is_final: bool) -> None:
        if self._is_terminal:
            print(f"\r{line:50}", end="\n" if is_final else "", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
