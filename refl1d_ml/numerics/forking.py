"""Runs a few tasks in forks of this process, which start in milliseconds and share its memory.

A fork of a process with threads can inherit a lock that is never released. The caller therefore works on the tasks
too, and repeats any that a fork does not finish in time, so a fork that hangs or dies only costs time.
"""

import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np

CAN_FORK = sys.platform == "linux"  # macOS's system libraries crash in a fork
MAX_TASK_COUNT = 1024  # the queue must fit in the smallest pipe buffer
MIN_TIMEOUT = 1.0  # seconds
TIMEOUT_FACTOR = 10.0  # on the duration of the caller's longest task
POLL_INTERVAL = 0.05
PIPE_BYTES = 1 << 20


def map_in_forks[Result](
    function: Callable[[int], Result],
    task_count: int,
    fork_count: int,
    is_usable: Callable[[], bool],
    should_stop: Callable[[], bool],
) -> tuple[dict[int, Result], bool]:
    """The results of `function` by task index, and whether `is_usable()` was false in a fork, which then took no task.

    After `should_stop()`, some results may be missing. The side effects of the tasks in forks are lost.
    """
    queue, queue_writer = os.pipe()
    os.write(queue_writer, np.arange(task_count, dtype=np.int32).tobytes())
    os.close(queue_writer)
    process_ids: list[int] = []
    readers: list[Any] = []
    results: dict[int, Any] = {}  # a fork that is not usable reports the index -1
    longest_seconds = 0.0

    def receive_results(timeout: float) -> None:
        while ready := cast("list[Connection]", wait(readers, timeout)):
            for reader in ready:
                try:
                    results.update(reader.recv())
                except EOFError, OSError:
                    readers.remove(reader)
            timeout = 0.0

    try:
        _start_forks(fork_count, process_ids, readers, lambda writer: _run_tasks(function, queue, is_usable, writer))
        for index in _iter_queue(queue):
            start = time.monotonic()
            results[index] = function(index)
            longest_seconds = max(longest_seconds, time.monotonic() - start)
            receive_results(0.0)
            if should_stop():
                break
        deadline = time.monotonic() + MIN_TIMEOUT + TIMEOUT_FACTOR * longest_seconds
        while readers and len(results.keys() - {-1}) < task_count and time.monotonic() < deadline and not should_stop():
            receive_results(POLL_INTERVAL)
    finally:
        os.close(queue)
        for process_id in process_ids:
            with suppress(OSError):  # the application may reap its children itself
                os.kill(process_id, signal.SIGKILL)
                os.waitpid(process_id, 0)
    has_failed = results.pop(-1, False)
    for index in range(task_count):
        if index not in results and not should_stop():
            results[index] = function(index)
    return results, has_failed


def _iter_queue(queue: int) -> Iterator[int]:
    while item := os.read(queue, 4):
        yield int.from_bytes(item, sys.byteorder)


def _start_forks(
    count: int, process_ids: list[int], readers: list[Connection], run: Callable[[Connection], NoReturn]
) -> None:
    """SIGINT stays blocked in the forks, so that only the caller handles Ctrl-C."""
    import fcntl  # which Windows lacks

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        # Without memory or process ids for a fork, the caller does its tasks.
        with suppress(OSError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for _ in range(count):
                reader, writer = Pipe(duplex=False)
                with suppress(OSError):  # so that a fork need not wait for the caller to read
                    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
                with writer:
                    if (process_id := os.fork()) == 0:
                        for item in reader, *readers:  # so that a write fails if the caller has been killed
                            item.close()
                        run(writer)
                process_ids.append(process_id)
                readers.append(reader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_tasks(
    function: Callable[[int], Any], queue: int, is_usable: Callable[[], bool], writer: Connection
) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)  # the web UI's event loop would take this process's signals for its own
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # The caller's streams have its unwritten text, and perhaps a lock.
        streams = sys.stdout, sys.stderr  # noqa: F841 (their destructors would flush them)
        sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        if is_usable():
            for index in _iter_queue(queue):
                writer.send({index: function(index)})
        else:
            writer.send({-1: True})
    finally:
        os._exit(0)
