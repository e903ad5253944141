"""The interface between the batch runner and the computation for one input."""

import hashlib
import logging
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

from refl1d_ml.errors import InputError
from refl1d_ml.storage import check_file

logger = logging.getLogger(__name__)

MAX_INPUT_BYTES = 1 << 30
SELECTOR_SEPARATOR = "::"

type Cell = str | float | None


@dataclass(frozen=True)
class JobResult:
    """One row of the table."""

    values: Mapping[str, Cell] = field(default_factory=dict)  # By column.
    status: str = "ok"
    message: str = ""
    failed: bool = False  # Makes the exit status non-zero. The next run repeats the task.
    files: Mapping[str, bytes] = field(default_factory=dict)  # To write, by path relative to the output directory.
    dependency_hashes: Mapping[str, str] = field(default_factory=dict)  # Of further files that were read, by path.
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON data, stored in the journal but not in the table.
    has_crashed: bool = False  # Whether the task ended its worker process.

    @classmethod
    def from_error(cls, message: str, has_crashed: bool = False) -> Self:
        return cls(status="failed", message=" ".join(message.split()), failed=True, has_crashed=has_crashed)


@dataclass(frozen=True, slots=True)
class Task:
    """The input of one row: a file, or one part of a file. Equality compares only the first three fields."""

    path: Path
    selector: str = ""  # The text after `::` in `file::/path`.
    part: int | None = None  # An index below `Job.count_parts`.
    payload: Any = field(default=None, compare=False)  # On a cluster, the value of `Job.read_payload`.
    previous: JobResult | None = field(default=None, compare=False)  # The result that `Job.should_retry` selected.

    @property
    def source(self) -> str:
        """`file` or `file::selector`."""
        return f"{self.path}{SELECTOR_SEPARATOR}{self.selector}" if self.selector else str(self.path)


class Job(ABC):
    """The computation that a batch applies to each input.

    Cluster workers share no disk, so a job holds as bytes everything that it needs except the input, and must be
    picklable before `prepare`. A worker runs one task at a time, mostly in series order, so a job may keep its last
    result as a starting point for the next task.
    """

    columns: Sequence[str] = ()  # The first columns after `status`, present even if every task fails.
    part_column = "part"  # The column for `Task.part`.
    max_input_bytes: float = MAX_INPUT_BYTES  # For each file of an input. A job that streams may set `math.inf`.

    def get_name(self, output_directory: Path) -> str:
        """Stored in the journal. A job with another name and another fingerprint may not replace its results."""
        return type(self).__name__

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """A digest of every setting that affects results. A result with another fingerprint is recomputed."""

    def is_reusable(self, task: Task, result: JobResult) -> bool:
        """Whether a stored result with an unchanged fingerprint and input is valid, for settings that it records."""
        return True

    def should_retry(self, result: JobResult) -> bool:
        """Whether to run the task of a valid result again, with that result as `Task.previous`."""
        return False

    def read_metadata(self, task: Task) -> Mapping[str, Cell]:
        """Further columns of an input, read in the main process on every run. They invalidate no result."""
        return {}

    def count_parts(self, task: Task) -> int | None:
        """The number of rows of an input, such as the frames of a stack; None for an input that is not split.

        Called in the main process, before `plan`. An exception becomes the input's failed row.
        """
        return None

    def list_files(self, task: Task) -> Sequence[Path]:
        """The files that make up an input: they are hashed for resuming, and copied to cluster workers."""
        return [task.path]

    def read_payload(self, task: Task) -> Any:
        """Picklable data to send to a cluster worker in place of the files, such as one frame of a stack."""
        return None

    def plan(self, tasks: Sequence[Task], is_remote: bool) -> None:  # noqa: B027
        """Called in the main process before the job is sent to the workers. `tasks` has the pending ones first."""

    def prepare(self) -> None:  # noqa: B027
        """Imports and loading. Called once in each worker, or once in the main process before it forks."""

    @abstractmethod
    def run(self, task: Task) -> JobResult:
        """An exception becomes the task's failed row. On a cluster, `task.path` is a copy with the same name."""


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def compute_file_digest(path: Path) -> str:
    """`compute_digest` of a file's content, in constant memory. Empty if `path` is not a regular file."""
    if not path.is_file():
        return ""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def list_checked_files(job: Job, task: Task) -> Sequence[Path]:
    """`job.list_files(task)`. Raises `InputError` if one of them is missing or too large."""
    paths = job.list_files(task)
    for path in paths:
        check_file(path, job.max_input_bytes)
    return paths


def hash_files(paths: Iterable[Path], get_digest: Callable[[Path], str] = compute_file_digest) -> dict[str, str]:
    return {str(path.absolute()): get_digest(path.resolve()) for path in paths}


def add_hashes(result: JobResult, hashes: Mapping[str, str]) -> JobResult:
    return replace(result, dependency_hashes={**result.dependency_hashes, **hashes})


def convert_exception(error: BaseException, task: Task) -> JobResult:
    if isinstance(error, InputError | OSError):
        return JobResult.from_error(str(error).removeprefix(f"{task.path.absolute()}: "))
    logger.debug("%s failed", task.source, exc_info=error)
    return JobResult.from_error(f"{type(error).__name__}: {error}")


def run_job_safely(job: Job, task: Task, should_hash: bool) -> JobResult:
    """The input is hashed before the job reads it, so that a concurrent change invalidates the result."""
    try:
        hashes = hash_files(list_checked_files(job, task)) if should_hash else {}
        return add_hashes(job.run(task), hashes)
    except (Exception, SystemExit) as error:
        return convert_exception(error, task)


def deserialize_job(serialized_job: bytes) -> Job:
    """Unpickles and prepares a job that this program's main process pickled."""
    job = pickle.loads(serialized_job)
    job.prepare()
    return job


class Executor(Protocol):
    """Runs one job's tasks. The result of a task without a part includes the hashes of its input files."""

    def submit(self, tasks: Sequence[Task]) -> None:
        """Queues tasks, given in series order."""

    def collect(self, timeout: float) -> list[tuple[Task, JobResult]]:
        """The tasks that finish next; empty if none finishes within `timeout` seconds."""

    def close(self) -> None:
        """Abandons the unfinished tasks."""
