"""The start, the exit and the crash of worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from refl1d_ml.numerics.workers import CAN_FORK, Worker, WorkerError

pytestmark = pytest.mark.parametrize("is_forked", [False, *[True] * CAN_FORK])

# It has no `if __name__ == "__main__"`, as is usual for a model script.
PARENT_SCRIPT = """
import sys, time
from refl1d_ml.numerics.workers import Worker

def sleep(connection):
    print("from the worker", flush=True)
    connection.send(None)
    time.sleep(600)

workers = [Worker(sleep, is_forked={}, is_silent=is_silent) for is_silent in (False, True)]
print(*(worker.receive() or worker.process.pid for worker in workers), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("target", "message"), [(lambda _: os._exit(3), "exit status 3"), (lambda _: 1 / 0, "ZeroDivisionError")]
)
def test_failure_names_its_cause(is_forked, target, message):
    worker = Worker(target, is_forked=is_forked, is_silent=True)
    with pytest.raises(WorkerError, match=message):
        worker.receive()
    worker.send("ignored")
    assert not worker.process.is_alive()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_worker_ignores_ctrl_c_from_its_start(is_forked):
    worker = Worker(lambda connection: connection.send(connection.recv() + 1), is_forked=is_forked, is_silent=True)
    os.kill(worker.process.pid, signal.SIGINT)
    worker.send(1)
    assert worker.receive() == 2
    worker.stop()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_worker_does_not_inherit_signal_handlers(is_forked):
    original = signal.signal(signal.SIGHUP, lambda *_: None)
    worker = Worker(lambda _: signal.raise_signal(signal.SIGHUP), is_forked=is_forked, is_silent=True)
    signal.signal(signal.SIGHUP, original)
    with pytest.raises(WorkerError, match=f"exit status -{signal.SIGHUP:d}"):
        worker.receive()


def test_daemonic_process_starts_a_worker_that_starts_another(is_forked, monkeypatch):
    def send_depth(depth, connection):
        if depth < 2:
            depth = Worker(partial(send_depth, depth + 1), is_forked=is_forked, is_silent=True).receive()
        connection.send(depth)

    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    worker = Worker(partial(send_depth, 1), is_forked=is_forked, is_silent=True)
    assert worker.receive() == 2
    assert multiprocessing.current_process().daemon
    worker.stop()


@pytest.mark.parametrize("is_killed", [False, True])
def test_workers_exit_with_their_parent_and_leave_its_standard_output_alone(is_forked, is_killed, tmp_path):
    (script := tmp_path / "parent.py").write_text(PARENT_SCRIPT.format(is_forked))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, script], text=True, **pipes) as parent:
        workers = [psutil.Process(int(word)) for word in parent.stdout.readline().split()]
        if is_killed:
            parent.kill()
        assert parent.communicate(timeout=60) == ("", "from the worker\n")
    assert len(workers) == 2
    _, remaining = psutil.wait_procs(workers, timeout=2)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in remaining)  # a container may not reap orphans
