"""Runs a few tasks in forks of this process, which start in milliseconds and share its memory.

A fork of a process with threads can inherit a lock that is never released. The caller therefore works on the tasks
too, and repeats any that a fork does not finish in time, so a fork that hangs or dies only costs time.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from refl1d_ml.numerics.workers import Worker, WorkerError, wait_for_workers

MAX_TASK_COUNT = 1024  # the queue must fit in the smallest pipe buffer
MIN_TIMEOUT = 1.0  # seconds
TIMEOUT_FACTOR = 10.0  # on the duration of the caller's longest task
POLL_INTERVAL = 0.05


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
    forks: list[Worker] = []
    results: dict[int, Any] = {}  # a fork that is not usable reports the index -1
    longest_seconds = 0.0

    def run_tasks(connection: Connection) -> None:
        if not is_usable():
            return connection.send({-1: True})
        for index in _iter_queue(queue):
            connection.send({index: function(index)})

    def receive_results(timeout: float) -> None:
        while ready_forks := wait_for_workers(forks, timeout):
            for fork in ready_forks:
                try:
                    results.update(fork.receive())
                except WorkerError:
                    forks.remove(fork)
            timeout = 0.0

    with ExitStack() as stack:
        stack.callback(os.close, queue)
        with suppress(OSError):  # without memory or process ids for a fork, the caller does its tasks
            for _ in range(fork_count):
                forks.append(Worker(run_tasks, is_forked=True, is_silent=True))
                stack.callback(forks[-1].stop)
        for index in _iter_queue(queue):
            start = time.monotonic()
            results[index] = function(index)
            longest_seconds = max(longest_seconds, time.monotonic() - start)
            receive_results(0.0)
            if should_stop():
                break
        deadline = time.monotonic() + MIN_TIMEOUT + TIMEOUT_FACTOR * longest_seconds
        while forks and len(results.keys() - {-1}) < task_count and time.monotonic() < deadline and not should_stop():
            receive_results(POLL_INTERVAL)
    has_failed = results.pop(-1, False)
    for index in range(task_count):
        if index not in results and not should_stop():
            results[index] = function(index)
    return results, has_failed


def _iter_queue(queue: int) -> Iterator[int]:
    while item := os.read(queue, 4):
        yield int.from_bytes(item, sys.byteorder)
