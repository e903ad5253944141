"""Helpers for the tests of batches."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from refl1d_ml.batch.job import run_job_safely

TESTS = Path(__file__).parent
COMMANDS = Path(sys.executable).parent
TIMEOUT = 300  # seconds


def write_numbers(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"run_{index}.txt" for index in range(count)]
    for index, path in enumerate(paths):
        path.write_text(str(index))
    return paths


def read_rows(output_directory, name="results.csv"):
    path = Path(output_directory, name)
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def read_column(output_directory, column, name="results.csv"):
    return [row.get(column) for row in read_rows(output_directory, name)]


def read_journal(output_directory):
    path = output_directory / "journal.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[1:-1]] if path.exists() else []


def start_toy_command(inputs, output_directory, *options, **popen_options):
    command = [sys.executable, TESTS / "toy_job.py", *inputs, "--out", output_directory, *options]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen_options)


def wait_for_exit(process):
    """The exit status and standard error."""
    stderr = process.communicate(timeout=TIMEOUT)[1]
    return process.returncode, stderr


@contextmanager
def kill_on_exit(process):
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def open_chromium_page():
    """Also fails on an error in the page's scripts."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    with playwright.sync_playwright() as driver:
        page, errors = driver.chromium.launch(executable_path=chromium, args=flags).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(120_000)
        yield page
        assert not errors


@contextmanager
def start_cluster(directory, worker_count=2, allowed_failures=3):
    """Yields the address of a Dask scheduler on the loopback interface, and its worker processes."""
    from distributed import Client

    directory.mkdir()
    environment = os.environ | {"ON_WORKER": "1", "REFL1D_ML_HOME": str(directory), "PYTHONPATH": str(TESTS)}
    environment["DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES"] = str(allowed_failures)
    processes = []

    def start_dask(*arguments):
        loopback = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        processes.append(subprocess.Popen([COMMANDS / "dask", *arguments, *loopback], cwd=directory, env=environment))

    try:
        scheduler_file = directory / "scheduler.json"
        start_dask("scheduler", "--port=0", f"--scheduler-file={scheduler_file}")
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        for _ in range(worker_count):
            start_dask("worker", address, "--nthreads=1", "--no-nanny", f"--local-directory={directory}")
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(worker_count)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


class InlineExecutor:
    """Runs tasks in the test's process, which spares the start-up of workers, and records them."""

    def __init__(self, job, fitted_names):
        self.job, self.fitted_names, self.tasks = job, fitted_names, []

    def submit(self, tasks):
        self.tasks += tasks

    def collect(self, timeout):
        task = self.tasks.pop(0)
        self.fitted_names.append(task.path.name)
        return [(task, run_job_safely(self.job, task, should_hash=True))]

    def close(self):
        pass


def use_inline_executor(monkeypatch):
    """Also skips the PNG. Returns a list that receives the name of each file that is fitted."""
    names = []
    monkeypatch.setattr("refl1d_ml.batch.runner.LocalExecutor", lambda job, count: InlineExecutor(job, names))
    monkeypatch.setattr("refl1d_ml.plots.series.plot_series", lambda *arguments: None)
    return names
