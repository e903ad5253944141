"""Runs compiled work on several cores.

numba's threading layers are not fork-safe beside bumps' workers, so the kernels release the GIL and run on Python
threads.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

import numba
from threadpoolctl import ThreadpoolController

from refl1d_ml.cpu_limit import count_available_cpus

MAX_THREADS = 1024

_is_in_parallel_call = ContextVar("is_in_parallel_call", default=False)


@cache
def get_default_thread_count() -> int:
    """The number of CPUs that this process may use, and at most NUMBA_NUM_THREADS."""
    return min(count_available_cpus(), int(numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child inherits no threads. It starts threads on demand."""
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="refl1d-ml")


class _BlasLimit:
    """The limit is global, so the first thread to enter sets it, and the last to leave restores the earlier one."""

    def __init__(self) -> None:
        self._lock, self._user_count, self._stack = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """After a parallel call, BLAS's threads spin on the cores that the kernels need."""
        with self._lock:
            if not self._user_count:
                self._stack.enter_context(_get_thread_pool_controller().limit(limits=1, user_api="blas"))
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._stack.close()


limit_blas_threads = _BlasLimit()
_get_thread_pool_controller = cache(ThreadpoolController)


def map_chunks[Result](
    function: Callable[[slice], Result], count: int, max_chunk_size: int, thread_count: int
) -> list[Result]:
    """Call `function` on equal slices of range(count), and return the results in order.

    A call from within a parallel call runs on its caller's thread, since the outer one occupies the cores.
    """
    thread_count = 1 if _is_in_parallel_call.get() else thread_count
    chunk_count = min(count, -(-count // (max_chunk_size * thread_count)) * thread_count)
    queue, results = deque(range(chunk_count)), {}

    def process_queue() -> None:
        with _is_in_parallel_call.set(_is_in_parallel_call.get() or min(thread_count, chunk_count) > 1):
            while True:
                try:
                    index = queue.popleft()
                except IndexError:
                    return
                results[index] = function(slice(count * index // chunk_count, count * (index + 1) // chunk_count))

    futures = [_get_thread_pool(os.getpid()).submit(process_queue) for _ in range(min(thread_count, chunk_count) - 1)]
    try:
        process_queue()
    finally:
        queue.clear()
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
    return [results[index] for index in range(chunk_count)]


def map_shrinking_chunks(function: Callable[[slice], None], count: int, max_chunk_size: int, thread_count: int) -> None:
    """As `map_chunks`, for items of unequal cost. The last chunks are the smallest, so the threads end together."""
    edges = [0]
    while remaining_count := count - edges[-1]:
        edges.append(edges[-1] + min(-(-remaining_count // (3 * thread_count - 2)), max_chunk_size))
    map_chunks(lambda chunk: function(slice(edges[chunk.start], edges[chunk.stop])), len(edges) - 1, 1, thread_count)
