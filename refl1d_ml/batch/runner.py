"""Runs a job on many inputs, once or while they arrive."""

import logging
import math
import pickle
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from refl1d_ml.batch.cluster import ClusterExecutor, connect_client
from refl1d_ml.batch.inputs import expand_inputs, is_excluded, split_selector
from refl1d_ml.batch.job import Executor, Job, Task, compute_file_digest, deserialize_job
from refl1d_ml.batch.local import LocalExecutor
from refl1d_ml.batch.metadata_table import MetadataTable, read_metadata_table
from refl1d_ml.batch.options import BatchOptions
from refl1d_ml.batch.results import OMITTED_TABLE_NAME, Results
from refl1d_ml.batch.state import BatchState, Progress
from refl1d_ml.batch.watcher import STABLE_TIME, Signature, Watcher, read_signature
from refl1d_ml.cpu_limit import count_available_cpus
from refl1d_ml.errors import InputError

logger = logging.getLogger(__name__)

# All in seconds.
_LOCK_TIMEOUT = 1.0  # The workers of a killed run exit and release the lock within it.
_TABLE_INTERVAL = 10.0
_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.1, 1.0
_UPDATE_INTERVAL, _MAX_UPDATE_INTERVAL = 1.0, 30.0
_MAX_UPDATE_DELAY = 5.0
_FIRST_RETRY_DELAY = 2.5  # Longer than the coarsest timestamp resolution, that of FAT.


def run_batch(
    job: Job,
    inputs: Iterable[str | Path],
    output_directory: str | Path,
    options: BatchOptions | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    on_update: Callable[[Results], None] = lambda results: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Results:
    """Runs `job` on each input that has no valid result in `output_directory`, and writes `results.csv` there.

    An input is a file, a directory or a glob pattern, with an optional `::selector`. `on_update` writes further
    outputs, such as plots, while the directory is locked: at the end, and after changes while `results.is_live`.
    With `options.watch`, the function returns on Ctrl-C, on SIGTERM or SIGHUP, or once `should_stop()` is true.
    """
    options, inputs = options or BatchOptions(), list(inputs)
    if not inputs:
        raise InputError("the list of input files is empty")
    with _lock_directory(Path(output_directory), options):
        state = BatchState(job, Path(output_directory), options, on_progress)
        try:
            with closing(_Dispatcher(job, state, options)) as dispatcher:
                if options.watch:
                    with suppress(KeyboardInterrupt), _interrupt_on_termination():
                        _WatchLoop(inputs, state, dispatcher, options, on_update).run(should_stop)
                else:
                    _run_once(inputs, state, dispatcher, options)
        finally:
            state.results.is_live = False
            if state.is_open:
                state.results.write_table()
        if state.is_open:
            if omitted_keys := state.results.list_omitted_keys():
                path = Path(output_directory, OMITTED_TABLE_NAME)
                logger.info("%d earlier result(s) are no longer among the inputs. See %s", len(omitted_keys), path)
            on_update(state.results)
    return state.results


@contextmanager
def _lock_directory(directory: Path, options: BatchOptions) -> Iterator[None]:
    name = options.format_name("output_directory")
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{name} must be a directory; {directory} is a file")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=_LOCK_TIMEOUT)
    except Timeout:
        raise InputError(f"another run is writing to {directory}. Wait for it, or choose another {name}") from None
    with lock:
        yield


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Treats the signals from a service manager or a closed terminal as Ctrl-C, unless the program handles them."""
    with ExitStack() as stack:
        for number in signal.Signals if threading.current_thread() is threading.main_thread() else ():
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


class _Dispatcher:
    """Starts the executor when it is first needed, since `Job.plan` needs a task."""

    def __init__(self, job: Job, state: BatchState, options: BatchOptions) -> None:
        self._job, self._state, self._options = job, state, options
        self._executor: Executor | None = None
        self._has_succeeded = False  # Whether a task of this executor has.
        self._running_count = 0

    def warm_up(self) -> None:
        """Checks the scheduler, or does the job's imports, so that the first input does not wait for them."""
        if self._options.scheduler:
            connect_client(self._options.scheduler).close()
        else:
            deserialize_job(pickle.dumps(self._job))

    def submit(self, tasks: Sequence[Task]) -> None:
        if tasks:
            if not (self._has_succeeded or self._running_count):  # The job was planned on unusable inputs only.
                self.close()
            self._running_count += len(tasks)
            self._executor = self._executor or self._start_executor(tasks)
            self._executor.submit(tasks)
        self._state.start()

    def _start_executor(self, tasks: Sequence[Task]) -> Executor:
        job, options = self._job, self._options
        job.plan([*tasks, *self._state.list_example_tasks()], bool(options.scheduler))
        if options.scheduler:
            return ClusterExecutor(job, connect_client(options.scheduler))
        worker_count = options.workers or count_available_cpus()
        return LocalExecutor(job, worker_count if options.watch else min(worker_count, len(tasks)))

    def collect(self, timeout: float) -> list[Task]:
        """Stores the results that arrive within `timeout` seconds. Returns the tasks that crashed a worker."""
        if self._executor is None:
            time.sleep(timeout)
            return []
        finished = self._executor.collect(timeout)
        for task, result in finished:
            self._running_count -= 1
            self._has_succeeded |= not result.failed
            self._state.store_result(task, result)
        return [task for task, result in finished if result.has_crashed]

    def close(self) -> None:
        if self._executor:
            self._executor.close()
        self._executor, self._has_succeeded = None, False


class _Throttle:
    """Spaces the runs of an action by `idle_ratio` times its duration, within two limits in seconds."""

    def __init__(self, min_interval: float, idle_ratio: float, max_interval: float = math.inf) -> None:
        self._min_interval, self._idle_ratio, self._max_interval = min_interval, idle_ratio, max_interval
        self.next_time = 0.0

    def run_if_due(self, action: Callable[[], None]) -> None:
        if (start_time := time.monotonic()) < self.next_time:
            return
        try:
            action()
        except PermissionError as error:  # On Windows, a file that is open in Excel cannot be replaced.
            logger.warning("An output file was not updated: %s", error)
            self.next_time = time.monotonic() + _TABLE_INTERVAL
        else:
            end_time = time.monotonic()
            delay = min(self._idle_ratio * (end_time - start_time), self._max_interval)
            self.next_time = end_time + max(self._min_interval, delay)


def _run_once(inputs: Sequence[str | Path], state: BatchState, dispatcher: _Dispatcher, options: BatchOptions) -> None:
    input_tasks = expand_inputs(inputs)
    for pattern in options.exclude:
        if not any(is_excluded(task.path, BatchOptions(exclude=[pattern])) for task in input_tasks):
            logger.warning("%s %s matches no input.", options.format_name("exclude"), pattern)
    tasks = state.update_inputs(input_tasks)
    if not state.results.entries:
        raise InputError(f"{options.format_name('exclude')} {', '.join(map(str, options.exclude))} omits every input")
    state.check_overlap()
    if options.table:
        state.join_table(read_metadata_table(options.table))
        if unnamed := [entry.task for entry in state.results.entries if not entry.table_metadata]:
            logger.warning("%s has no row for %d input(s), such as %s.", options.table, len(unnamed), unnamed[0].source)
    dispatcher.submit(tasks)
    throttle = _Throttle(_TABLE_INTERVAL, idle_ratio=50)
    throttle.next_time = time.monotonic() + _TABLE_INTERVAL
    while state.pending_count:
        dispatcher.collect(1.0)
        if state.is_open:
            throttle.run_if_due(state.results.write_table)


class _WatchLoop:
    def __init__(
        self,
        inputs: Sequence[str | Path],
        state: BatchState,
        dispatcher: _Dispatcher,
        options: BatchOptions,
        on_update: Callable[[Results], None],
    ) -> None:
        self._inputs, self._state, self._dispatcher = inputs, state, dispatcher
        self._options, self._on_update = options, on_update
        self._watcher = Watcher(inputs)
        self._events: dict[Task, bool] = {}  # Inputs to update once they are not pending: True if they still exist.
        self._retries: dict[Task, tuple[float, float]] = {}  # The next time and the delay.
        self._dependents: dict[str, set[Task]] = defaultdict(set)  # By the path of a further file that they read.
        self._changed_dependencies: set[str] = set()
        self._table: MetadataTable | None = read_metadata_table(options.table) if options.table else None
        self._table_signature: Signature | None = None
        self._table_error = ""
        self._has_started = self._needs_update = False
        state.on_dependencies = self._track_dependencies

    def run(self, should_stop: Callable[[], bool]) -> None:
        self._watcher.poll(time.monotonic())
        self._dispatcher.warm_up()
        if all(Path(split_selector(argument)[0]).is_file() for argument in self._inputs):
            logger.warning("Only the named files are watched. For new files, give a directory or a quoted pattern.")
        logger.info("Watching %s. Press Ctrl-C to stop.", ", ".join(map(str, self._inputs[:3])))
        time.sleep(STABLE_TIME)  # The first update then has all the existing files.
        poll, table = _Throttle(_POLL_INTERVAL, 3, _MAX_POLL_INTERVAL), _Throttle(0, 3, _TABLE_INTERVAL)
        update = _Throttle(_UPDATE_INTERVAL, 10, _MAX_UPDATE_INTERVAL)
        state = self._state
        while not should_stop():
            poll.run_if_due(self._poll)
            self._apply_events()
            for task in self._dispatcher.collect(max(0, min(_POLL_INTERVAL, poll.next_time - time.monotonic()))):
                self._retries.pop(Task(task.path, task.selector), None)  # It would crash more workers.
            if state.is_open and state.has_unwritten_rows:
                with suppress(PermissionError):
                    state.has_unwritten_rows = not state.results.append_new_rows()
                if state.has_unwritten_rows:
                    table.run_if_due(self._write_table)
                self._needs_update = True
            # An update blocks this loop, so it waits for a pause in the arrivals.
            is_idle = self._watcher.is_idle and not state.pending_count
            if self._needs_update and (is_idle or time.monotonic() > update.next_time + _MAX_UPDATE_DELAY):
                update.run_if_due(self._update_outputs)

    def _write_table(self) -> None:
        self._state.results.write_table()
        self._state.has_unwritten_rows = False

    def _update_outputs(self) -> None:
        self._on_update(self._state.results)
        self._needs_update = False

    def _poll(self) -> None:
        now, state = time.monotonic(), self._state
        changes = self._watcher.poll(now)
        self._events |= dict.fromkeys(changes.changed, True) | dict.fromkeys(changes.removed, False)
        self._retries |= dict.fromkeys(changes.changed, (now + _FIRST_RETRY_DELAY, _FIRST_RETRY_DELAY))
        for task in changes.removed:
            self._retries.pop(task, None)
        self._changed_dependencies.update(changes.dependencies)
        if self._changed_dependencies and not state.pending_count:
            self._dispatcher.close()  # A cluster needs new copies of the files.
            for path in self._changed_dependencies:
                self._events = {task: True for task in self._dependents[path] if task.path.exists()} | self._events
            self._changed_dependencies.clear()
        self._schedule_retries(now)

    def _apply_events(self) -> None:
        state = self._state
        ready = {task: exists for task, exists in self._events.items() if not state.is_pending(task)}
        if not ready and self._has_started:
            self._join_table(has_new_inputs=False)
            return
        self._events = {task: exists for task, exists in self._events.items() if task not in ready}
        tasks = state.update_inputs(
            [task for task, exists in ready.items() if exists], [task for task, exists in ready.items() if not exists]
        )
        self._join_table(has_new_inputs=True)
        self._dispatcher.submit(tasks)
        self._has_started = True

    def _schedule_retries(self, now: float) -> None:
        """A failed input may be waiting for another file, or for the disk, so it is retried with exponential backoff.

        Where timestamps are coarse, a write can leave a file's signature unchanged, so its content is checked again.
        """
        for task, (retry_time, delay) in list(self._retries.items()):
            if now < retry_time or self._state.is_pending(task):
                continue
            del self._retries[task]
            if self._state.has_failed(task):
                self._retries[task] = now + 2 * delay, 2 * delay
                self._events.setdefault(task, True)
            elif (signature := read_signature(task.path)) and signature[1] % 10**9 == 0:
                self._events.setdefault(task, True)

    def _track_dependencies(self, task: Task, hashes: Mapping[str, str]) -> None:
        if len(hashes) < 2:  # Only the input itself.
            return
        input_path = task.path.resolve()
        for path, digest in hashes.items():
            if (resolved_path := Path(path).resolve()) == input_path:
                continue
            if (name := str(resolved_path)) not in self._dependents:
                with suppress(OSError):
                    self._watcher.track_dependency(name, time.monotonic(), compute_file_digest(resolved_path) != digest)
            self._dependents[name].add(task)

    def _join_table(self, has_new_inputs: bool) -> None:
        """The table may be growing too, so an error in it is only a warning."""
        if not self._options.table:
            return
        signature = read_signature(self._options.table)
        if signature == self._table_signature and not has_new_inputs:
            return
        try:
            if signature != self._table_signature:
                self._table_signature = signature
                self._table = read_metadata_table(self._options.table)
            if self._table and self._state.results.entries:
                self._state.join_table(self._table)
        except (InputError, OSError) as error:
            self._state.clear_table_metadata()
            if str(error) != self._table_error:
                logger.warning("%s", error)
            self._table_error = str(error)
