"""Following a directory while files arrive."""

import os
import signal

import pytest
from batch_support import (
    kill_on_exit,
    read_column,
    read_rows,
    start_toy_command,
    wait_for_exit,
    wait_until,
    write_numbers,
)

from refl1d_ml.batch.watcher import STABLE_TIME, TRUNCATED_STABLE_TIME, Watcher

ROW = "0.01 0.5 0.05\n"


class SimulatedWatcher:
    """A `Watcher` on a simulated clock."""

    def __init__(self, directory):
        self.watcher, self.now = Watcher([directory]), 0.0

    def advance(self, seconds):
        """The names of the files that were reported as changed, and as removed."""
        polls = [self.watcher.poll(self.now), self.watcher.poll(self.now + seconds)]
        self.now += seconds
        changed = [task.path.name for changes in polls for task in changes.changed]
        return changed, [task.path.name for changes in polls for task in changes.removed]


def test_growing_file_is_reported_once_it_is_stable(tmp_path):
    watcher = SimulatedWatcher(tmp_path)
    for row_count in range(1, 20):
        (tmp_path / "a.dat").write_text(ROW * row_count)
        os.utime(tmp_path / "a.dat", (0, 0))  # The file server's clock plays no part.
        assert watcher.advance(STABLE_TIME / 2) == ([], [])
    assert watcher.advance(STABLE_TIME) == (["a.dat"], [])
    assert watcher.advance(100) == ([], [])


@pytest.mark.parametrize("text", ["", ROW * 50, (ROW * 100)[:-4]])
def test_file_that_looks_truncated_waits_longer(tmp_path, text):
    watcher = SimulatedWatcher(tmp_path)
    (tmp_path / "a.dat").write_text(ROW * 100)
    (tmp_path / "b.dat").write_text(text)
    (tmp_path / "c.dat").write_text(ROW * 97)
    assert watcher.advance(1) == (["a.dat", "c.dat"], [])
    assert watcher.advance(TRUNCATED_STABLE_TIME) == (["b.dat"], [])


def test_disconnected_directory_removes_no_input(tmp_path):
    paths = write_numbers(tmp_path / "data", 2)
    watcher = SimulatedWatcher(tmp_path / "data")
    assert watcher.advance(1) == (["run_0.txt", "run_1.txt"], [])
    (tmp_path / "data").rename(tmp_path / "unmounted")
    assert watcher.advance(100) == ([], [])
    (tmp_path / "unmounted").rename(tmp_path / "data")
    paths[0].unlink()
    assert watcher.advance(1) == ([], ["run_0.txt"])


@pytest.mark.slow
def test_watch_follows_changes_and_resumes_after_sigkill(tmp_path):
    data, output, table = tmp_path / "data", tmp_path / "out", tmp_path / "log.csv"
    table.write_text("file,time\nrun_0.txt,5\n")
    options = "--watch", "--workers=2", f"--table={table}"

    def wait_for_squares(*numbers):
        wait_until(lambda: read_column(output, "square") == [f"{number**2}.0" if number else "" for number in numbers])

    with kill_on_exit(start_toy_command([data], output, *options)):
        wait_until((output / "results.csv").exists)
        paths = write_numbers(data, 3)
        paths[0].write_text("x")
        wait_for_squares(None, 1, 2)
        paths[0].write_text("7")
        paths[1].unlink()
        wait_for_squares(7, 2)
        assert read_column(output, "square", "results.omitted.csv") == ["1.0"]
        with table.open("a") as stream:
            stream.write("run_2.txt,6\n")
        wait_until(lambda: read_column(output, "time") == ["5.0", "6.0"])
        rows = read_rows(output)

    (data / "run_3.txt").write_text("crash")
    (data / "run_4.txt").write_text(f"include {tmp_path / 'late.txt'}")
    with kill_on_exit(start_toy_command([data], output, *options)) as process:
        wait_for_squares(7, 2, None, None)
        (tmp_path / "late.txt").write_text("4")
        wait_for_squares(7, 2, None, 4)
        (tmp_path / "late.txt").write_text("5")
        wait_for_squares(7, 2, None, 5)
        process.send_signal(signal.SIGINT)
        status, stderr = wait_for_exit(process)
    assert status == 1
    assert "Traceback" not in stderr
    assert stderr.count("worker process exited") == 1
    assert read_rows(output)[:2] == rows
