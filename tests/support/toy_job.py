"""Batch jobs without physics, and a command that runs one. An input's text can request a failure."""

import argparse
import math
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from refl1d_ml.batch.job import Job, JobResult, compute_digest
from refl1d_ml.cli.batch_options import add_batch_options, run_with_options
from refl1d_ml.scripts.staging import ScriptJob


@dataclass
class SquareJob(Job):
    """Squares the number in each file. `run_id` shows whether a row was recomputed."""

    offset: float | None = 0
    name: str = "square"
    delay: float = 0
    message_length: int = 0
    is_prepared: bool = False

    def get_name(self, output_directory):
        return self.name

    def compute_fingerprint(self):
        return f"{self.name} {self.offset}"

    def prepare(self):
        self.is_prepared = True

    def run(self, task):
        assert self.is_prepared
        text, hashes = task.path.read_text(), {}
        if text == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if text == "exit":
            sys.exit(3)
        time.sleep(self.delay)
        if text.startswith("include "):
            included_path = Path(text.removeprefix("include "))
            text = included_path.read_text()
            hashes = {str(included_path): compute_digest(text.encode())}
        values = {"square": float(text) ** 2 + self.offset, "run_id": os.urandom(8).hex()}
        files = {f"copies/{task.path.name}": text.encode()}
        return JobResult(values, message="x" * self.message_length, files=files, dependency_hashes=hashes)


class StackJob(Job):
    """An input names a data file, whose lines are its frames. The selector is a factor."""

    part_column = "frame"
    max_input_bytes = math.inf

    def compute_fingerprint(self):
        return "stack"

    def list_files(self, task):
        return [task.path, task.path.parent / task.path.read_text()]

    def count_parts(self, task):
        return len(self.list_files(task)[1].read_text().split())

    def read_payload(self, task):
        return float(self.list_files(task)[1].read_text().split()[task.part])

    def run(self, task):
        frame = self.read_payload(task) if task.payload is None else task.payload
        values = {"value": frame * float(task.selector or 1), "run_id": os.urandom(8).hex()}
        return JobResult(values, "ok" if task.payload is None else "sent")


class SumJob(StackJob):
    """The same inputs, with one row for each."""

    def count_parts(self, task):
        return None

    def read_payload(self, task):
        return None

    def run(self, task):
        return JobResult({"value": sum(map(float, self.list_files(task)[1].read_text().split()))})


class NetworkJob(ScriptJob):
    """Sends the network "custom" to the workers, and reports its output for the input 1."""

    def plan(self, tasks, is_remote):
        super().plan(tasks, is_remote)
        self.send_network("custom")

    def analyze_problem(self, problem, task):
        from refl1d_ml.learning import registry, runtime

        return JobResult({"output": float(runtime.load(registry.get_entry("custom")).run([1.0])[0][0])})


if __name__ == "__main__":
    from toy_job import SquareJob  # Under its importable name, for workers that are not forked.

    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+")
    parser.add_argument("--delay", type=float, default=0)
    parser.add_argument("--spawn", action="store_true")
    add_batch_options(parser)
    arguments = parser.parse_args()
    if arguments.spawn:
        multiprocessing.set_start_method("spawn")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell passes it on as ignored.
    sys.exit(bool(run_with_options(SquareJob(delay=arguments.delay), arguments.files, arguments).failed_count))
