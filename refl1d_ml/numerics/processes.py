"""Runs Python functions on several cores, in worker processes.

On Linux the workers are forks, which last for one call. Elsewhere they are new interpreters, which start in the
background once the functions have used some time. Each is used only after it has reproduced the caller's results.
A result therefore does not depend on the workers, and the caller computes whatever they fail to.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.numerics import forking

type BatchFunction = Callable[[FloatArray], FloatArray]  # from (batch, argument) to (batch, result)
type _Example = tuple[FloatArray, FloatArray]  # arguments and results

MAX_FORKS = 31  # each needs about 10 MB of its own
MIN_FORK_SECONDS = 0.03  # of a fork's rows; starting and ending it takes about a third of that
TASKS_PER_PROCESS = 4
MAX_WORKERS = 3  # new interpreters, of all pools together. Each needs up to 250 MB
START_SECONDS = 0.3  # that the functions use before workers start
MIN_SHARE_SECONDS = 3e-4  # of a worker's rows; less does not repay the messages
IDLE_TIMEOUT = 3.0  # seconds
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"
_MISMATCH_REASON = "its results in another process differ"
_WORKER_ERRORS = OSError, EOFError, ValueError, pickle.UnpicklingError

logger = logging.getLogger(__name__)
_worker_slots = threading.Semaphore(MAX_WORKERS)


class ProcessPool:
    """`process_count` includes the caller. The functions must give each row a result that depends on that row alone."""

    def __init__(self, functions: Sequence[BatchFunction], process_count: int) -> None:
        self._functions, self._max_workers, self._process_id = functions, process_count - 1, os.getpid()
        self._examples: dict[int, _Example] = {}  # by the index of the function
        self._row_seconds = [0.0] * len(functions)
        self._unshared_seconds, self._last_use = 0.0, 0.0
        self._lock = threading.Lock()  # held during a call
        self._has_forks = False
        self._threads: list[threading.Thread] = []  # one for each worker, for as long as that runs
        self.workers: list[subprocess.Popen[bytes]] = []  # those that are ready

    def map_rows(self, index: int, rows: FloatArray) -> FloatArray:
        """The results of the function with this index."""
        if not self._can_use_workers():
            return self._functions[index](rows)
        if forking.CAN_FORK:
            return self._map_rows_in_forks(index, rows)
        with self._lock:
            share_count = min(len(rows), int(len(rows) * self._row_seconds[index] / MIN_SHARE_SECONDS))
            workers = self.workers[: max(share_count - 1, 0)]
            results = self._share_rows(index, rows, workers)
            if share_count > 1:
                self._last_use = time.monotonic()
                self._unshared_seconds += 0 if workers else len(rows) * self._row_seconds[index]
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
        if not (forking.CAN_FORK and self._can_use_workers() and fork_count > 0):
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

    def _share_rows(self, index: int, rows: FloatArray, workers: list[subprocess.Popen[bytes]]) -> FloatArray:
        function, stride, pending = self._functions[index], len(workers) + 1, list(workers)
        try:
            for offset, worker in enumerate(workers, 1):
                with suppress(*_WORKER_ERRORS):
                    _send_message(worker.stdin, (index, rows[offset::stride]))
            start = time.perf_counter()
            own_results = function(rows[::stride])
            self._row_seconds[index] = (time.perf_counter() - start) / max(len(own_results), 1)
            results = np.empty((len(rows), own_results.shape[1]))
            results[::stride] = own_results
            for offset, worker in enumerate(workers, 1):
                try:
                    results[offset::stride] = pickle.load(worker.stdout)  # type: ignore[arg-type]
                    pending.remove(worker)
                except _WORKER_ERRORS:
                    results[offset::stride] = function(rows[offset::stride])
            return results
        finally:
            for worker in pending:  # it has failed, or after Ctrl-C has a reply that no call would read
                self.workers.remove(worker)
                worker.kill()

    def _start_workers(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if not self._examples or len(self._threads) >= min(self._max_workers, MAX_WORKERS):
            return
        try:
            message = cloudpickle.dumps((self._functions, self._examples))
        except Exception as error:
            self._disable_workers(f"it cannot be pickled ({error})")
            return
        while len(self._threads) < self._max_workers and _worker_slots.acquire(blocking=False):
            self._threads.append(threading.Thread(target=self._supervise_worker, args=(message,), daemon=True))
            self._threads[-1].start()

    def _disable_workers(self, reason: str) -> None:
        if self._max_workers:
            logger.warning("The model's Python runs on one core, because %s.", reason)
        self._max_workers = 0

    def _supervise_worker(self, message: bytes) -> None:
        """Start a worker, and stop it when the pool is idle."""
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, "1") | {"PYTHONPATH": os.pathsep.join(sys.path)}
        options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        try:
            with subprocess.Popen([sys.executable, "-P", "-m", __name__], env=environment, **options) as worker:
                try:
                    _send_message(worker.stdin, message)
                    if failure := pickle.load(worker.stdout):  # type: ignore[arg-type]
                        self._disable_workers(failure)
                    else:
                        self._offer_worker(worker)
                finally:
                    worker.kill()
        except _WORKER_ERRORS as error:
            logger.debug("A worker process failed: %r", error)
            self._max_workers = 0
        finally:
            _worker_slots.release()

    def _offer_worker(self, worker: subprocess.Popen[bytes]) -> None:
        self.workers.append(worker)
        while worker in self.workers:
            time.sleep(IDLE_TIMEOUT / 4)
            with self._lock:
                if worker in self.workers and time.monotonic() > self._last_use + IDLE_TIMEOUT:
                    self.workers.remove(worker)


def _reproduces_examples(functions: Sequence[BatchFunction], examples: dict[int, _Example]) -> bool:
    """Finite differences combine the results of several processes, so these must agree to rounding."""
    return all(
        np.abs(functions[index](rows) - expected).max() <= 1e-12 * np.abs(expected).max()
        for index, (rows, expected) in examples.items()
    )


def _send_message(stream: Any, message: Any) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _serve_requests() -> None:
    """The main function of a worker. It ends when its caller closes the pipe, or exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the user's code may print
    try:
        functions, examples = pickle.loads(pickle.load(requests))
        _send_message(replies, "" if _reproduces_examples(functions, examples) else _MISMATCH_REASON)
    except Exception as error:
        _send_message(replies, f"another process cannot load it ({type(error).__name__}: {error})")
    while True:
        index, rows = pickle.load(requests)
        _send_message(replies, functions[index](rows))


if __name__ == "__main__":
    _serve_requests()
