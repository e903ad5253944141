"""Runs Python functions on several cores, in worker processes.

On Linux the workers are forks, which last for one call. Elsewhere they are new interpreters, which start in the
background once the functions have used some time. Each is used only after it has reproduced the caller's results.
A result therefore does not depend on the workers, and the caller computes whatever they fail to.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
from threadpoolctl import threadpool_limits

from refl1d_ml.arrays import FloatArray
from refl1d_ml.numerics import forking
from refl1d_ml.numerics.workers import CAN_FORK, Worker, WorkerError, wait_for_workers

type BatchFunction = Callable[[FloatArray], FloatArray]  # from (batch, argument) to (batch, result)
type _Example = tuple[FloatArray, FloatArray]  # arguments and results

MAX_FORKS = 31  # each needs about 10 MB of its own
MIN_FORK_SECONDS = 0.03  # of a fork's rows; starting and ending it takes about a third of that
TASKS_PER_PROCESS = 4
MAX_WORKERS = 3  # new interpreters, of all pools together. Each needs up to 250 MB
START_SECONDS = 0.3  # that the functions use before workers start
MIN_SHARE_SECONDS = 3e-4  # of a worker's rows; less does not repay the messages
IDLE_TIMEOUT = 3.0  # seconds
_MISMATCH_REASON = "its results in another process differ"

logger = logging.getLogger(__name__)
_spawned_workers: list[Worker] = []  # of all pools


class ProcessPool:
    """`process_count` includes the caller. The functions must give each row a result that depends on that row alone."""

    def __init__(self, functions: Sequence[BatchFunction], process_count: int) -> None:
        self._functions, self._max_workers, self._process_id = functions, process_count - 1, os.getpid()
        self._examples: dict[int, _Example] = {}  # by the index of the function
        self._row_seconds = [0.0] * len(functions)
        self._unshared_seconds = 0.0
        self._lock = threading.Lock()  # held during a call
        self._has_forks = False
        self._starting_workers: list[Worker] = []
        self.workers: list[Worker] = []  # those that are ready

    def map_rows(self, index: int, rows: FloatArray) -> FloatArray:
        """The results of the function with this index."""
        if not self._can_use_workers():
            return self._functions[index](rows)
        if CAN_FORK:
            return self._map_rows_in_forks(index, rows)
        with self._lock:
            self._update_workers()
            share_count = min(len(rows), int(len(rows) * self._row_seconds[index] / MIN_SHARE_SECONDS))
            workers = self.workers[: max(share_count - 1, 0)]
            results = self._share_rows(index, rows, workers)
            if share_count > len(workers) + 1:
                self._unshared_seconds += len(rows) * self._row_seconds[index]
            self._store_example(index, rows, results)
            if self._unshared_seconds > START_SECONDS:
                self._unshared_seconds = 0.0
                self._start_workers()
            return results

    def map_tasks[Result](
        self,
        function: Callable[[int], Result],
        task_count: int,
        should_stop: Callable[[], bool] = lambda: False,
        max_fork_count: int = MAX_FORKS,
    ) -> dict[int, Result]:
        """By index, the results of tasks that call `map_rows`, and that must not depend on each other's side effects.

        Forks take whole tasks. Other workers share the rows of each. After `should_stop()`, results may be missing.
        """
        fork_count = min(self._max_workers, task_count - 1, max_fork_count, MAX_FORKS)
        if not (CAN_FORK and self._can_use_workers() and fork_count > 0):
            return {index: function(index) for index in range(task_count) if not should_stop()}
        self._has_forks = True
        try:
            is_usable = partial(_reproduces_examples, self._functions, self._examples)
            results, has_failed = forking.map_in_forks(function, task_count, fork_count, is_usable, should_stop)
        finally:
            self._has_forks = False
        if has_failed:
            self._disable_workers(_MISMATCH_REASON)
        return results

    def _can_use_workers(self) -> bool:
        return self._max_workers > 0 and not self._has_forks and os.getpid() == self._process_id

    def _store_example(self, index: int, rows: FloatArray, results: FloatArray) -> None:
        if len(rows) and np.isfinite(results[-1]).all():
            self._examples[index] = rows[-1:].copy(), results[-1:].copy()

    def _map_rows_in_forks(self, index: int, rows: FloatArray) -> FloatArray:
        """The first row gives the time of the others, and the example that the forks must reproduce."""
        function, start = self._functions[index], time.perf_counter()
        results = [function(rows[:1])]
        process_count = int((len(rows) - 1) * (time.perf_counter() - start) / MIN_FORK_SECONDS)
        self._store_example(index, rows[:1], results[0])
        if len(rows) > 1:
            task_count = min(TASKS_PER_PROCESS * min(process_count, 1 + self._max_workers), forking.MAX_TASK_COUNT)
            parts = np.array_split(rows[1:], min(task_count, len(rows) - 1) if process_count > 1 else 1)
            others = self.map_tasks(lambda task: function(parts[task]), len(parts), max_fork_count=process_count - 1)
            results += [others[task] for task in range(len(parts))]
        return np.concatenate(results)

    def _share_rows(self, index: int, rows: FloatArray, workers: list[Worker]) -> FloatArray:
        function, stride, pending = self._functions[index], len(workers) + 1, list(workers)
        try:
            for offset, worker in enumerate(workers, 1):
                worker.send((index, rows[offset::stride]))
            start = time.perf_counter()
            own_results = function(rows[::stride])
            self._row_seconds[index] = (time.perf_counter() - start) / max(len(own_results), 1)
            results = np.empty((len(rows), own_results.shape[1]))
            results[::stride] = own_results
            for offset, worker in enumerate(workers, 1):
                try:
                    results[offset::stride] = worker.receive()
                    pending.remove(worker)
                except WorkerError:
                    results[offset::stride] = function(rows[offset::stride])
            return results
        finally:
            for worker in pending:  # it has failed, or after Ctrl-C has a reply that no call would read
                self.workers.remove(worker)
                worker.stop()

    def _start_workers(self) -> None:
        if not self._examples:
            return
        _spawned_workers[:] = [worker for worker in _spawned_workers if worker.process.is_alive()]
        missing_count = self._max_workers - len(self.workers) - len(self._starting_workers)
        target = partial(_serve_requests, self._functions, self._examples, IDLE_TIMEOUT)
        try:
            for _ in range(min(missing_count, MAX_WORKERS - len(_spawned_workers))):
                self._starting_workers.append(Worker(target, is_forked=False, is_silent=True))
                _spawned_workers.append(self._starting_workers[-1])
        except Exception as error:  # the user's objects can raise any exception
            self._disable_workers(f"it cannot be pickled for another process ({error})")

    def _update_workers(self) -> None:
        """Accept the workers that have started, and remove those that have exited."""
        for worker in wait_for_workers(self._starting_workers, 0):
            self._starting_workers.remove(worker)
            try:
                if worker.receive():
                    self.workers.append(worker)
                else:
                    self._disable_workers(_MISMATCH_REASON)
            except WorkerError as error:
                self._disable_workers(f"another process cannot load it ({error})")
        for worker in wait_for_workers(self.workers, 0):
            self.workers.remove(worker)
            worker.stop()

    def _disable_workers(self, reason: str) -> None:
        if self._max_workers:
            logger.warning("The model's Python runs on one core, because %s.", reason)
        self._max_workers = 0


def _reproduces_examples(functions: Sequence[BatchFunction], examples: dict[int, _Example]) -> bool:
    """Finite differences combine the results of several processes, so these must agree to rounding."""
    return all(
        np.abs(functions[index](rows) - expected).max() <= 1e-12 * np.abs(expected).max()
        for index, (rows, expected) in examples.items()
    )


def _serve_requests(
    functions: Sequence[BatchFunction], examples: dict[int, _Example], idle_timeout: float, connection: Connection
) -> None:
    """The target of a spawned worker."""
    threadpool_limits(1)
    connection.send(is_usable := _reproduces_examples(functions, examples))
    while is_usable and connection.poll(idle_timeout):
        index, rows = connection.recv()
        connection.send(functions[index](rows))
