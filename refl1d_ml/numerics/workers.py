"""The start, the exit and the crash of every worker process. A spawned worker imports this module first."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from refl1d_ml.errors import InputError

CAN_FORK = sys.platform == "linux"  # macOS's system libraries crash in a fork
EXIT_TIMEOUT = 1.0  # seconds from the end of a worker's connection to the end of its process

type Target = Callable[[Connection], None]

_start_lock = threading.Lock()


class WorkerError(Exception):
    """A worker has exited. The message is its exception, or else its exit status."""


def is_fork_safe() -> bool:
    """A fork can inherit a lock that another thread holds, and the program may have selected spawn."""
    is_single_threaded = threading.active_count() == 1 and "tensorflow" not in sys.modules
    return CAN_FORK and is_single_threaded and multiprocessing.get_start_method(allow_none=True) != "spawn"


class Worker:
    """A process that runs `target(connection)`. It ignores Ctrl-C, and exits with its parent, even after SIGKILL.

    Unless `is_forked`, it is a new interpreter, which receives `target` through cloudpickle. Its standard output goes
    to standard error, because a command's may be JSON. `is_silent` discards both.
    """

    def __init__(self, target: Target, *, is_forked: bool, is_silent: bool) -> None:
        context: Any = multiprocessing.get_context("fork" if is_forked else "spawn")
        self.connection, child_connection = context.Pipe()
        with child_connection:
            arguments = target if is_forked else cloudpickle.dumps(target), child_connection, is_silent
            self.process = context.Process(target=_run_target, args=arguments, daemon=True)  # killed at exit
            with _prepare_start(is_forked):
                self.process.start()

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` reports the exit
            self.connection.send(message)

    def receive(self) -> Any:
        """Waits for the next message. Raises WorkerError, after `stop`, if there will be none."""
        try:
            message = self.connection.recv()
        except EOFError, OSError:
            self.process.join(EXIT_TIMEOUT)
            message = WorkerError(f"exit status {self.process.exitcode}")
        if isinstance(message, WorkerError):
            self.stop()
            raise message
        return message

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def wait_for_workers[Item: Worker](workers: Sequence[Item], timeout: float) -> list[Item]:
    """Those whose `receive` would not block; none if `timeout` seconds pass."""
    ready_connections = wait([worker.connection for worker in workers], timeout) if workers else []
    return [worker for worker in workers if worker.connection in ready_connections]


@contextmanager
def _prepare_start(is_forked: bool) -> Iterator[None]:
    with _start_lock, ExitStack() as stack:
        # multiprocessing refuses children to a daemon, such as a worker of Dask, lest they outlive it. These do not.
        current = multiprocessing.current_process()
        stack.callback(setattr, current, "daemon", current.daemon)
        current.daemon = False
        if sys.platform != "win32":  # the worker inherits the mask, so Ctrl-C cannot interrupt its start
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if is_forked:  # with threads, the caller must handle a fork that hangs
            stack.enter_context(warnings.catch_warnings(action="ignore", category=DeprecationWarning))
        else:  # a spawned process would run the user's main script again
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = ModuleType("__main__")
        yield


def _run_target(target: Target | bytes, connection: Connection, is_silent: bool) -> None:
    """The main function of a worker. It skips the interpreter's finalization, which takes a second with TensorFlow."""
    inherited_streams = sys.stdout, sys.stderr  # noqa: F841 (their destructors could wait for another thread's lock)
    try:
        _prepare_worker(is_silent)
        (pickle.loads(target) if isinstance(target, bytes) else target)(connection)
        os._exit(0)
    except Exception as error:
        connection.send(WorkerError(str(error) if isinstance(error, InputError) else repr(error)))
    finally:
        os._exit(1)


def _prepare_worker(is_silent: bool) -> None:
    def exit_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    if _start_lock.locked():  # in a fork
        _start_lock.release()
    multiprocessing.current_process().daemon = False  # the user's code may start processes
    signal.set_wakeup_fd(-1)  # the web UI's event loop would take this process's signals for its own
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # a fork inherits the handlers
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if is_silent:
        sys.stderr = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
        os.dup2(sys.stderr.fileno(), 2)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
