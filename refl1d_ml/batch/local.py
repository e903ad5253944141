"""Execution in local worker processes.

The standard library's pools cannot attribute a worker's crash to a task, and fail every other task when one crashes.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection

import cloudpickle

from refl1d_ml.batch.job import Job, JobResult, Task, deserialize_job, run_job_safely
from refl1d_ml.errors import InputError
from refl1d_ml.numerics.workers import Worker, WorkerError, is_fork_safe, wait_for_workers

# One task waits behind the running one, so that a worker is not idle while the main process is busy.
_MAX_SENT_TASKS = 2


def _serve_tasks(job: Job | bytes, connection: Connection) -> None:
    if isinstance(job, bytes):
        job = deserialize_job(job)
    connection.send(None)
    while True:
        task = connection.recv()
        connection.send(run_job_safely(job, task, should_hash=task.part is None))


class _QueueWorker(Worker):
    """A process with its own queue of consecutive tasks."""

    def __init__(self, job: Job, serialized_job: bytes, queue: deque[Task]) -> None:
        is_forked = is_fork_safe()  # A fork does not repeat the imports.
        target = partial(_serve_tasks, job if is_forked else serialized_job)
        super().__init__(target, is_forked=is_forked, is_silent=False)
        self.queue = queue
        self.sent_tasks: deque[Task] = deque()
        self.is_ready = False

    def dispatch_tasks(self, workers: Sequence[_QueueWorker]) -> None:
        if not self.queue and not self.sent_tasks:  # Work stealing.
            longest_queue = max((worker.queue for worker in workers), key=len)
            self.queue.extendleft([longest_queue.pop() for _ in range((len(longest_queue) + 1) // 2)])
        # The last task is not sent behind a running one, since another worker may be idle sooner.
        while self.queue and len(self.sent_tasks) < (_MAX_SENT_TASKS if len(self.queue) > 1 else 1):
            self.sent_tasks.append(self.queue.popleft())
            self.send(self.sent_tasks[-1])


class LocalExecutor:
    def __init__(self, job: Job, worker_count: int) -> None:
        self._job, self._serialized_job = job, cloudpickle.dumps(job)
        if is_fork_safe():
            self._job = deserialize_job(self._serialized_job)  # A prepared job may be unpicklable, so this is a copy.
        self._workers = [_QueueWorker(self._job, self._serialized_job, deque()) for _ in range(worker_count)]

    def submit(self, tasks: Sequence[Task]) -> None:
        worker_count = len(self._workers)
        for index, worker in enumerate(self._workers):
            worker.queue.extend(tasks[index * len(tasks) // worker_count : (index + 1) * len(tasks) // worker_count])

    def collect(self, timeout: float) -> list[tuple[Task, JobResult]]:
        for worker in self._workers:
            worker.dispatch_tasks(self._workers)
        finished = []
        for worker in wait_for_workers(self._workers, timeout):
            try:
                result = worker.receive()
            except WorkerError as error:
                finished += _handle_worker_exit(worker, error)
                self._workers[self._workers.index(worker)] = _QueueWorker(self._job, self._serialized_job, worker.queue)
                continue
            if worker.is_ready:
                finished.append((worker.sent_tasks.popleft(), result))
            worker.is_ready = True
        return finished

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()


def _handle_worker_exit(worker: _QueueWorker, error: WorkerError) -> list[tuple[Task, JobResult]]:
    """Fails the task that was running, and requeues the one behind it."""
    details = f"({error}). If memory ran out, use fewer workers"
    if not worker.is_ready:
        raise InputError(f"a worker process exited during start-up {details}")
    if not worker.sent_tasks:
        return []
    running_task = worker.sent_tasks.popleft()
    worker.queue.extendleft(reversed(worker.sent_tasks))
    return [(running_task, JobResult.from_error(f"the worker process exited {details}", has_crashed=True))]
