"""The rows of a batch. They stay in the journal, so that memory does not grow with their size."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from refl1d_ml.batch.job import Cell, Job, Task
from refl1d_ml.batch.journal import Journal, Record
from refl1d_ml.batch.table import append_rows, write_table

TABLE_NAME = "results.csv"
OMITTED_TABLE_NAME = "results.omitted.csv"

type Row = dict[str, Cell]


@dataclass(slots=True)
class Entry:
    """The state of one row."""

    task: Task
    key: str  # Identifies the task in the journal.
    offset: int | None = None  # Of its record in the journal. None until it has a result.
    failed: bool = False
    job_metadata: Mapping[str, Cell] | None = None  # From `Job.read_metadata`.
    table_metadata: Mapping[str, Cell] | None = None  # From the user's table.


@dataclass
class Results:
    output_directory: Path
    job: Job
    journal: Journal
    entries: list[Entry] = field(default_factory=list)  # In series order.
    is_live: bool = False  # Whether the batch is still watching its inputs.
    join_description: str = ""  # How the rows of the user's table were matched to the inputs.
    # The state of the table on disk: its columns, each row's journal offset, and its size in bytes.
    _written: tuple[list[str], list[int | None], int] | None = None

    @property
    def table_path(self) -> Path:
        return self.output_directory / TABLE_NAME

    @property
    def failed_count(self) -> int:
        return sum(entry.failed for entry in self.entries)

    @property
    def metadata_columns(self) -> list[str]:
        """The columns that come from the user's table or from `Job.read_metadata`."""
        return list({column: None for entry in self.entries for column in _get_metadata(entry)})

    def iter_rows(self) -> Iterator[Row]:
        """`file`, the part, `status`, the job's values, the metadata and `message` of each finished task."""
        return (row for _, row, _ in self.iter_details())

    def iter_details(self) -> Iterator[tuple[Task, Row, dict[str, Any]]]:
        """Each finished task, with its row and its `JobResult.details`."""
        return self._iter_details([entry for entry in self.entries if entry.offset is not None])

    def _iter_details(self, entries: Sequence[Entry]) -> Iterator[tuple[Task, Row, dict[str, Any]]]:
        records = self.journal.read_records(entry.offset for entry in entries if entry.offset is not None)
        for entry, record in zip(entries, records, strict=True):
            yield entry.task, self._make_row(entry, record), record.get("details", {})

    def _make_row(self, entry: Entry, record: Record) -> Row:
        row: Row = {"file": entry.task.source}
        if entry.task.part is not None:
            row[self.job.part_column] = entry.task.part
        row["status"] = record["status"]
        row |= {column: value for column, value in record["values"].items() if column not in row}
        for column, value in _get_metadata(entry).items():
            row[f"{column} (table)" if column in row or column == "message" else column] = value
        return row | {"message": record["message"]}

    def list_columns(self) -> list[str]:
        if self._written and self._written[1] == [entry.offset for entry in self.entries if entry.offset is not None]:
            return list(self._written[0])
        part_columns = [self.job.part_column] if any(entry.task.part is not None for entry in self.entries) else []
        columns = dict.fromkeys(["file", *part_columns, "status", *self.job.columns, *self.metadata_columns])
        for row in self.iter_rows():
            columns |= dict.fromkeys(row)
        columns.pop("message", None)
        return [*columns, "message"]

    def list_omitted_keys(self) -> list[str]:
        """The tasks that have a result in the journal, but are no longer among the inputs."""
        keys = {entry.key for entry in self.entries}
        return [key for key in self.journal.success_offsets if key not in keys]

    def write_table(self) -> None:
        """Atomically rewrites results.csv, and the table of omitted results."""
        self._written = None
        columns = self.list_columns()
        write_table(self.table_path, columns, self.iter_rows())
        offsets: list[int | None] = [entry.offset for entry in self.entries if entry.offset is not None]
        self._written = columns, offsets, self.table_path.stat().st_size
        self._write_omitted_table()

    def append_new_rows(self) -> bool:
        """Updates results.csv by appending. Returns False, and writes nothing, if it needs `write_table`."""
        if self._written is None:
            return False
        columns, offsets, size = self._written
        entries = [entry for entry in self.entries if entry.offset is not None]
        if [entry.offset for entry in entries[: len(offsets)]] != offsets:
            return False
        rows = [row for _, row, _ in self._iter_details(entries[len(offsets) :])]
        is_unmodified = self.table_path.is_file() and self.table_path.stat().st_size == size
        if not is_unmodified or any(row.keys() - columns for row in rows):
            return False
        append_rows(self.table_path, columns, rows)
        self._written = columns, [entry.offset for entry in entries], self.table_path.stat().st_size
        return True

    def invalidate_table(self) -> None:
        """For a change that the journal offsets do not show."""
        self._written = None

    def _write_omitted_table(self) -> None:
        path = self.output_directory / OMITTED_TABLE_NAME
        entries = [
            Entry(Task(Path(os.path.normpath(self.output_directory / key))), key, self.journal.success_offsets[key])
            for key in self.list_omitted_keys()
        ]
        if not entries:
            path.unlink(missing_ok=True)
            return
        omitted = Results(self.output_directory, self.job, self.journal, entries)
        write_table(path, omitted.list_columns(), omitted.iter_rows())


def _get_metadata(entry: Entry) -> Mapping[str, Cell]:
    return {**(entry.job_metadata or {}), **(entry.table_metadata or {})}
