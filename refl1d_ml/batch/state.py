"""The state of a running batch: which results are valid, which tasks are pending, and the storing of new results."""

import bisect
import functools
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from refl1d_ml.batch.inputs import get_relative_path, get_task_sort_key, is_excluded
from refl1d_ml.batch.job import (
    SELECTOR_SEPARATOR,
    Job,
    JobResult,
    Task,
    add_hashes,
    compute_file_digest,
    convert_exception,
    hash_files,
    list_checked_files,
)
from refl1d_ml.batch.journal import Journal, Record
from refl1d_ml.batch.metadata_table import MetadataTable
from refl1d_ml.batch.options import BatchOptions
from refl1d_ml.batch.results import TABLE_NAME, Entry, Results
from refl1d_ml.errors import InputError
from refl1d_ml.storage import TEMPORARY_FILE_PATTERN, write_atomically

logger = logging.getLogger(__name__)

_JOURNAL_NAME = "journal.jsonl"
_PREVIOUS_TABLE_NAME = "results.previous.csv"
_MAX_REGRESSIONS = 8
_MAX_EXAMPLE_TASKS = 8


@dataclass(frozen=True)
class Progress:
    total_count: int
    finished_count: int  # Includes `resumed_count`.
    resumed_count: int
    failed_count: int
    latest: tuple[Task, JobResult] | None  # None for the first call, which reports the resumed results.
    is_live: bool


class BatchState:
    """Owns the output directory.

    If no stored result is valid although inputs are unchanged, the job itself has changed. The directory is then not
    modified until one task succeeds, so that a mistake in the job cannot replace results with failures.
    """

    def __init__(
        self, job: Job, output_directory: Path, options: BatchOptions, on_progress: Callable[[Progress], None]
    ) -> None:
        self._job, self._options, self._on_progress = job, options, on_progress
        self._directory = output_directory.resolve()
        self._journal = Journal(self._directory / _JOURNAL_NAME)
        self._header = {"job": job.get_name(self._directory), "fingerprint": job.compute_fingerprint()}
        self.results = Results(output_directory, job, self._journal, is_live=options.watch)
        self.is_open = False  # Whether this run may write to the directory.
        self.has_unwritten_rows = False
        self.on_dependencies: Callable[[Task, Mapping[str, str]], None] = lambda task, hashes: None
        self._inputs: list[Task] = []  # In series order, including the excluded ones.
        self._entries: dict[Task, list[Entry]] = {}  # By input that is not excluded.
        self._inputs_by_key: dict[str, Task] = {}
        self._pending: dict[Task, tuple[Entry, Mapping[str, str]]] = {}  # With the hashes of a split input.
        self._early_failures: list[tuple[Task, JobResult]] = []
        self._regression_candidates: set[Task] = set()
        self._deferred_failures: list[tuple[Task, JobResult]] = []
        self._resumed_count = self._failed_count = 0
        if not options.overwrite:
            self._check_directory()

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def is_pending(self, task: Task) -> bool:
        """Whether any part of an input is."""
        return any(entry.task in self._pending for entry in self._entries.get(task, ()))

    def has_failed(self, task: Task) -> bool:
        return any(entry.failed for entry in self._entries.get(task, ()))

    def list_example_tasks(self) -> list[Task]:
        """Finished tasks, for `Job.plan` to inspect if all the pending ones are unusable."""
        tasks = (entry.task for entry in self.results.entries if entry.task not in self._pending and not entry.failed)
        return list(islice(tasks, _MAX_EXAMPLE_TASKS))

    def update_inputs(self, changed: Sequence[Task], removed: Iterable[Task] = ()) -> list[Task]:
        """Returns the tasks to run. None of the given inputs may be pending. This writes nothing."""
        for task in removed:
            if self._inputs_by_key.get(key := self._get_key(task)) == task:
                del self._inputs_by_key[key]
                self._inputs.remove(task)
                self._entries.pop(task, None)
                self.results.invalidate_table()
        get_digest, tasks, is_first_update = functools.cache(compute_file_digest), [], not self._inputs
        for task in changed:
            if (key := self._get_key(task)) not in self._inputs_by_key:
                self._inputs_by_key[key] = task
                index = len(self._inputs) if is_first_update else self._find_insertion_index(task)
                self._inputs.insert(index, task)
            # One file may be given under several spellings.
            if self._inputs_by_key[key] == task and not is_excluded(task.path, self._options):
                tasks += self._add_input(task, key, get_digest)
        if is_first_update:
            self._inputs.sort(key=get_task_sort_key)
        self.results.entries = [entry for task in self._inputs for entry in self._entries.get(task, ())]
        self._failed_count = self.results.failed_count
        self.has_unwritten_rows = True
        return tasks

    def _find_insertion_index(self, task: Task) -> int:
        return bisect.bisect(self._inputs, get_task_sort_key(task), key=get_task_sort_key)

    def join_table(self, table: MetadataTable) -> None:
        """A table without file names may have a row for each excluded input too."""
        entries = self.results.entries
        all_entries = [entry for task in self._inputs for entry in self._entries.get(task) or [Entry(task, "")]]
        if len(all_entries) == len(table.rows):
            entries = all_entries
        rows, description = table.join([entry.task for entry in entries], self._job.part_column)
        if description != self.results.join_description:
            logger.warning("%s", description)
            self.results.join_description = description
        for entry, row in zip(entries, rows, strict=True):
            self._set_table_metadata(entry, row)

    def clear_table_metadata(self) -> None:
        self.results.join_description = ""
        for entry in self.results.entries:
            self._set_table_metadata(entry, None)

    def _set_table_metadata(self, entry: Entry, row: Mapping[str, str | float | None] | None) -> None:
        if entry.table_metadata != row and entry.offset is not None:
            self.results.invalidate_table()
            self.has_unwritten_rows = True
        entry.table_metadata = row

    def check_overlap(self) -> None:
        """Refuses to replace the results of entirely different inputs."""
        stored_keys = self._journal.success_offsets
        keys = [*self._inputs_by_key, *(entry.key for entry in self.results.entries)]
        if stored_keys and not self._options.overwrite and not any(key in stored_keys for key in keys):
            example = Path(next(iter(stored_keys))).name
            raise self._make_conflict_error(f"the results of {len(stored_keys)} other input(s), such as {example}")

    def start(self) -> None:
        """Call after `update_inputs`, once the job has accepted the tasks."""
        if not self.is_open and not self._deferred_failures:
            self._resumed_count = len(self.results.entries) - len(self._pending)
            if any(entry.offset is not None for entry in self.results.entries) or not self._regression_candidates:
                self._open_directory()
            self._report_progress(None)
        while self._early_failures:
            self.store_result(*self._early_failures.pop(0))

    def store_result(self, task: Task, result: JobResult) -> None:
        if not self.is_open and result.failed:
            self._deferred_failures.append((task, result))
            regressions = [item for item in self._deferred_failures if item[0] in self._regression_candidates]
            if len(regressions) >= min(_MAX_REGRESSIONS, len(self._regression_candidates)):
                task, result = regressions[0]
                raise InputError(
                    f"{task.source} succeeded before and now fails, and no input succeeds: {result.message.rstrip('.')}"
                    f". The results in {self.results.output_directory} are unchanged"
                )
            return
        if not self.is_open:
            self._open_directory()
        entry, hashes = self._pending[task]
        result = add_hashes(result, hashes)
        if not (result.failed and entry.task.previous):  # A failed retry leaves the previous result.
            self._write_result(entry, result)
        del self._pending[task]
        entry.task = replace(entry.task, previous=None)
        self.has_unwritten_rows = True
        self._failed_count += entry.failed
        self.on_dependencies(Task(task.path, task.selector), result.dependency_hashes)
        self._report_progress((task, result))

    def _report_progress(self, latest: tuple[Task, JobResult] | None) -> None:
        total_count = len(self.results.entries)
        counts = total_count, total_count - len(self._pending), self._resumed_count, self._failed_count
        self._on_progress(Progress(*counts, latest, self._options.watch))

    def _get_key(self, task: Task) -> str:
        return get_relative_path(self._directory, task.path) + (task.selector and SELECTOR_SEPARATOR + task.selector)

    def _check_directory(self) -> None:
        header = self._journal.header
        self._journal.check_format()
        if not header:
            for path in filter(Path.exists, [self.results.table_path, self._journal.path]):
                raise self._make_conflict_error(f"results that cannot be resumed ({path.name})")
        elif self._journal.success_offsets and all(header[name] != value for name, value in self._header.items()):
            raise self._make_conflict_error(f"the results of another run ({header['job']})")

    def _make_conflict_error(self, content: str) -> InputError:
        format_name = self._options.format_name
        return InputError(
            f"{self.results.output_directory} has {content}. "
            f"Choose another {format_name('output_directory')}, or replace them with {format_name('overwrite')}"
        )

    def _add_input(self, task: Task, key: str, get_digest: Callable[[Path], str]) -> list[Task]:
        """Creates the entries of one input, and returns those of its tasks that have no valid result."""
        try:
            part_count = self._job.count_parts(task)
            if part_count == 0:
                raise InputError(f"{task.source} is empty")
            paths = self._job.list_files(task) if part_count is None else list_checked_files(self._job, task)
            hashes = {} if part_count is None else hash_files(paths, get_digest)
            metadata = self._job.read_metadata(task) or None
        except Exception as error:
            self._entries[task] = [Entry(task, key)]
            self._pending[task] = self._entries[task][0], {}
            self._early_failures.append((task, convert_exception(error, task)))
            return []
        is_single_file = list(paths) == [task.path] and not task.selector
        names = [key] if is_single_file else [get_relative_path(self._directory, path) for path in paths]
        entries = [Entry(replace(task, part=part), f"{key}[{part}]") for part in range(part_count or 0)]
        self._entries[task] = entries = entries or [Entry(task, key)]
        for entry in entries:
            entry.job_metadata = metadata
            if not self._resume_entry(entry, names, get_digest):
                self._pending[entry.task] = entry, hashes
        return [entry.task for entry in entries if entry.task in self._pending]

    def _resume_entry(self, entry: Entry, input_names: Sequence[str], get_digest: Callable[[Path], str]) -> bool:
        """Attaches the entry's stored result if that is valid. Returns whether the task needs no run."""
        if (offset := self._journal.success_offsets.get(entry.key)) is None:
            return False
        [record] = self._journal.read_records([offset])
        hashes = {str(self._directory / name): digest for name, digest in record["read"].items()}

        def is_unchanged(name: str) -> bool:
            try:
                return record["read"].get(name) == get_digest(Path(os.path.normpath(self._directory / name)))
            except OSError:
                return False

        if not all(map(is_unchanged, input_names)):
            return False
        result = JobResult(record["values"], record["status"], record["message"], details=record.get("details", {}))
        is_valid = (
            (self.is_open or not self._options.overwrite)
            and record["fingerprint"] == self._header["fingerprint"]
            and all(map(is_unchanged, record["read"]))
            and all((self._directory / name).exists() for name in record["wrote"])
            and self._job.is_reusable(entry.task, result)
        )
        if not is_valid:
            if not self.is_open:
                self._regression_candidates.add(entry.task)
            return False
        entry.offset = offset
        if self._job.should_retry(result):
            entry.task = replace(entry.task, previous=result)
            return False
        self.on_dependencies(Task(entry.task.path, entry.task.selector), hashes)
        return True

    def _open_directory(self) -> None:
        for temporary_path in self._directory.glob(TEMPORARY_FILE_PATTERN):  # Left by SIGKILL.
            temporary_path.unlink()
        resumed_entries = [entry for entry in self.results.entries if entry.offset is not None]
        if not resumed_entries and (self._journal.success_offsets or self._options.overwrite):
            with suppress(FileNotFoundError):
                shutil.copyfile(self._directory / TABLE_NAME, self._directory / _PREVIOUS_TABLE_NAME)
        if self._options.overwrite:
            self._journal.success_offsets.clear()
        self._journal.compact(self._header)
        for entry in resumed_entries:
            entry.offset = self._journal.success_offsets[entry.key]
        self.is_open = True
        self._regression_candidates.clear()
        while self._deferred_failures:
            self.store_result(*self._deferred_failures.pop(0))

    def _write_result(self, entry: Entry, result: JobResult) -> None:
        for name, content in result.files.items():
            (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(self._directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        hashes = result.dependency_hashes
        record: Record = {
            "key": entry.key,
            "fingerprint": self._header["fingerprint"],
            "status": result.status,
            "message": result.message,
            "failed": result.failed,
            "values": dict(result.values),
            "read": {get_relative_path(self._directory, Path(path)): digest for path, digest in hashes.items()},
            "wrote": list(result.files),
            "details": dict(result.details),
        }
        entry.offset, entry.failed = self._journal.append(record), result.failed
