"""The batch runner, with jobs that involve no physics."""

import os
import random
import resource
import shutil
import sys
import tracemalloc
from pathlib import Path

import psutil
import pytest
from batch_support import (
    kill_on_exit,
    read_column,
    read_journal,
    read_rows,
    start_cluster,
    start_toy_command,
    wait_for_exit,
    wait_until,
    write_numbers,
)
from toy_job import SquareJob, StackJob, SumJob

from refl1d_ml import InputError
from refl1d_ml.batch.inputs import get_natural_sort_key
from refl1d_ml.batch.job import Task
from refl1d_ml.batch.metadata_table import read_metadata_table
from refl1d_ml.batch.options import BatchOptions
from refl1d_ml.batch.runner import run_batch
from refl1d_ml.batch.table import write_table
from refl1d_ml.cpu_limit import count_available_cpus
from refl1d_ml.numerics.parallel import get_default_thread_count
from refl1d_ml.storage import read_file


@pytest.fixture
def paths(tmp_path):
    return write_numbers(tmp_path / "data", 12)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def master(tmp_path):
    """An input for `StackJob`, with its data file in a subdirectory."""
    (tmp_path / "frames").mkdir()
    (tmp_path / "frames/data.txt").write_text("1 2 3")
    (tmp_path / "master.txt").write_text("frames/data.txt")
    return tmp_path / "master.txt"


def assert_squares(output, indices):
    assert [float(value) for value in read_column(output, "square")] == [index**2 for index in indices]


@pytest.mark.parametrize("options", [[], ["--spawn"]])
def test_bad_inputs_get_failed_rows(paths, output, options):
    paths[2].write_text("crash")
    paths[5].write_text("five")
    paths[7].write_text("exit")
    paths[9].unlink()
    status, stderr = wait_for_exit(start_toy_command([*paths[::-1], paths[0]], output, "--workers=2", *options))
    assert status == 1
    assert "12/12 files, 4 failed" in stderr
    assert "Traceback" not in stderr
    assert read_column(output, "file") == list(map(str, paths))
    reasons = {2: "worker process exited", 5: "could not convert", 7: "SystemExit", 9: "does not exist"}
    for index, row in enumerate(read_rows(output)):
        assert reasons.get(index, "") in row["message"]
        assert (row["status"], row["square"]) == (("failed", "") if index in reasons else ("ok", f"{index**2}.0"))


@pytest.mark.parametrize("pattern", ["data", "data/run_*.txt", "**/run_*", "d?ta/*"])
def test_directories_and_patterns_expand_to_data_files(paths, output, tmp_path, pattern):
    for name in ".hidden", "run_12.txt.part", "run_3.txt~", "model.py":
        paths[0].with_name(name).write_text("7")
    run_batch(SquareJob(), [tmp_path / pattern], output)
    assert_squares(output, range(12))


def test_two_spellings_of_one_path_give_one_row(paths, output):
    run_batch(SquareJob(), [paths[3], paths[3].parent / ".." / "data" / paths[3].name], output)
    assert_squares(output, [3])


@pytest.mark.slow
def test_resume_after_sigkill_has_no_missing_or_duplicate_rows(tmp_path, output):
    paths, run_ids, rng = write_numbers(tmp_path / "data", 60), {}, random.Random(1)
    for _ in range(3):
        process = start_toy_command(paths, output, "--delay=0.03", "--workers=2")
        target_count = len(run_ids) + rng.randint(2, 8)
        wait_until(lambda count=target_count: len(read_journal(output)) >= count)
        assert psutil.Process(process.pid).children()
        process.kill()
        wait_for_exit(process)  # The workers hold the pipe too, so this shows that they exit.
        run_ids = {record["key"]: record["values"]["run_id"] for record in read_journal(output)} | run_ids
        with (output / "journal.jsonl").open("a") as journal:
            journal.write('{"key": "../data/run_59.txt", "sta')
    assert len(run_ids) < 60
    assert wait_for_exit(start_toy_command(paths, output))[0] == 0
    assert_squares(output, range(60))
    assert set(run_ids.values()) <= set(read_column(output, "run_id"))


def test_resume_after_full_disk(tmp_path, output):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    paths = write_numbers(tmp_path / "data", 40)
    status, _ = wait_for_exit(start_toy_command(paths, output, preexec_fn=limit_file_size))
    run_ids = {record["values"]["run_id"] for record in read_journal(output)}
    assert status != 0
    assert 0 < len(run_ids) < 40
    run_batch(SquareJob(), paths, output)
    assert_squares(output, range(40))
    assert run_ids <= set(read_column(output, "run_id"))


def test_only_changed_and_failed_inputs_are_recomputed(paths, output, tmp_path):
    included_path = tmp_path / "included.txt"
    included_path.write_text("1")
    paths[1].write_text(f"include {included_path}")
    paths[3].write_text("three")
    assert run_batch(SquareJob(), paths[:10], output).failed_count == 1
    run_ids = read_column(output, "run_id")
    included_path.write_text("5")
    paths[3].write_text("3")
    paths[4].write_text("40")
    paths[5].touch()
    (output / "copies" / paths[6].name).unlink()
    assert run_batch(SquareJob(), paths, output).failed_count == 0
    assert [index for index in range(10) if read_column(output, "run_id")[index] != run_ids[index]] == [1, 3, 4, 6]
    assert read_column(output, "square")[1:5] == ["25.0", "4.0", "9.0", "1600.0"]
    rows = read_rows(output)
    run_batch(SquareJob(offset=1), paths, output)
    assert read_column(output, "square")[2] == "5.0"
    assert read_rows(output, "results.previous.csv") == rows


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("count", [1, 12])
def test_job_that_fails_on_every_input_leaves_results_unchanged(paths, output, overwrite, count):
    run_batch(SquareJob(), paths[:count], output)
    contents = {path: path.read_bytes() for path in output.glob("*.*")}
    with pytest.raises(InputError, match=r"succeeded before and now fails.*TypeError"):
        run_batch(SquareJob(offset=None), paths, output, BatchOptions(overwrite=overwrite))
    assert {path: path.read_bytes() for path in output.glob("*.*")} == contents


def test_failure_does_not_displace_a_stored_result(paths, output):
    run_batch(SquareJob(), paths, output)
    rows = read_rows(output)
    paths[4].write_text("four")
    for _ in range(2):
        assert run_batch(SquareJob(), paths, output).failed_count == 1
    paths[4].write_text("4")
    run_batch(SquareJob(), paths, output)
    assert read_rows(output) == rows


@pytest.mark.parametrize("exclude", [None, "run_1.txt", "data/run_1.txt", "*_1.*"])
def test_omitted_input_keeps_its_result(paths, output, exclude, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_batch(SquareJob(), paths, output)
    rows = read_rows(output)
    inputs = paths if exclude else [paths[0], *paths[2:]]
    run_batch(SquareJob(), inputs, output, BatchOptions(exclude=[exclude] if exclude else []))
    assert read_rows(output) == [rows[0], *rows[2:]]
    assert read_rows(output, "results.omitted.csv") == [rows[1]]
    run_batch(SquareJob(), paths, output)
    assert read_rows(output) == rows
    assert not (output / "results.omitted.csv").exists()


def test_moved_project_resumes(tmp_path):
    run_batch(SquareJob(), write_numbers(tmp_path / "a/data", 3), tmp_path / "a/out")
    run_ids = read_column(tmp_path / "a/out", "run_id")
    shutil.move(tmp_path / "a", tmp_path / "b")
    run_batch(SquareJob(), [tmp_path / "b/data"], tmp_path / "b/out")
    assert read_column(tmp_path / "b/out", "run_id") == run_ids


def test_results_of_another_run_are_replaced_only_with_overwrite(paths, output):
    run_batch(SquareJob(), paths[1:], output)
    rows = read_rows(output)
    with pytest.raises(InputError, match=r"another run \(square\)\. Choose another output_directory"):
        run_batch(SquareJob(name="other"), paths, output)
    with pytest.raises(InputError, match=r"11 other input.* --out, .* --overwrite"):
        run_batch(SquareJob(), paths[:1], output, BatchOptions(is_command_line=True))
    (output / "journal.jsonl").write_text('{"format": 99}\n')
    with pytest.raises(InputError, match="newer"):
        run_batch(SquareJob(), paths, output)
    (output / "journal.jsonl").unlink()
    with pytest.raises(InputError, match="cannot be resumed"):
        run_batch(SquareJob(), paths, output)
    assert read_rows(output) == rows
    run_batch(SquareJob(name="other"), paths[:1], output, BatchOptions(overwrite=True))
    assert_squares(output, [0])
    assert read_rows(output, "results.previous.csv") == rows


def test_concurrent_run_is_refused(paths, output):
    with kill_on_exit(start_toy_command(paths, output, "--delay=100")):
        wait_until((output / "journal.jsonl").exists)
        with pytest.raises(InputError, match="another run is writing"):
            run_batch(SquareJob(), paths, output, BatchOptions(overwrite=True))


def test_journal_of_format_1_resumes_past_a_corrupt_line(paths, output):
    output.mkdir()
    digest = "5feceb66ffc86f38d952786c6d696c79c2dbc239dd4e91b46729d73a27fb57e9"
    (output / "journal.jsonl").write_text(
        '{"format": 1, "job": "square", "fingerprint": "square 0"}\n\0\0\0\n'
        '{"key": "../data/run_0.txt", "status": "ok", "message": "", "failed": false, "values": {"square": -1}, '
        f'"read": {{"../data/run_0.txt": "{digest}"}}, "wrote": []}}\n'
    )
    for _ in range(2):
        run_batch(SquareJob(), paths[:2], output)
        assert read_column(output, "square") == ["-1", "1.0"]


def test_rows_are_not_held_in_memory(tmp_path, output):
    paths = write_numbers(tmp_path / "data", 200)
    tracemalloc.start()
    run_batch(SquareJob(message_length=50_000), paths, output)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200 * 50_000 / 4


def test_stack_has_a_row_for_each_frame_and_depends_on_its_data_file(master, output):
    inputs = [f"{master}::10", master.with_name("missing.txt")]
    assert run_batch(StackJob(), inputs, output).failed_count == 1
    rows = read_rows(output)
    assert [(row["file"], row["frame"], row["value"]) for row in rows[:3]] == [
        (f"{master}::10", str(index), f"{index + 1}0.0") for index in range(3)
    ]
    run_batch(StackJob(), inputs, output)
    assert read_rows(output) == rows
    (master.parent / "frames/data.txt").write_text("4 5")
    run_batch(StackJob(), inputs[:1], output)
    assert read_column(output, "value") == ["40.0", "50.0"]


@pytest.mark.parametrize(
    "text",
    [
        "file,T (K)\nrun_2.txt,12\nrun_0.txt,10.5\nrun_1.txt,11\nrun_7.txt,0\n",
        "\ufeffT (K);Scan\r\n10,5;C:\\data\\run_0.txt\r\n\r\n11;run_1\r\n12;data/run_2.txt\r\n;\r\n",
        "T (K)\n10.5\n11\n12",
        "# Furnace log\n# T (K)\tload\n10.5\t0\n11\t0\n12\t0\n",
        '"T (K)"  load\n10.5  0\n11 0\n12 0\n',
    ],
)
def test_table_is_joined_by_name_or_order_without_recomputing(paths, output, tmp_path, text, caplog):
    run_batch(SquareJob(), paths[:3], output)
    run_ids = read_column(output, "run_id")
    (tmp_path / "table.csv").write_text(text, newline="")
    run_batch(SquareJob(), paths[:3], output, BatchOptions(table=tmp_path / "table.csv"))
    assert read_column(output, "T (K)") == ["10.5", "11.0", "12.0"]
    assert read_column(output, "run_id") == run_ids
    assert ("by row order" in caplog.text) == ("run_" not in text)
    run_batch(SquareJob(), paths[:3], output, BatchOptions(table=tmp_path / "table.csv", exclude=["run_1.txt"]))
    assert read_column(output, "T (K)") == ["10.5", "12.0"]


@pytest.mark.parametrize("text", ["frame,load\n2,30\n0,10\n1,20", "load\n10\n20\n30", "file,load\n" + "a.h5,{}0\n" * 3])
def test_table_is_joined_to_frames(tmp_path, text):
    (tmp_path / "table.csv").write_text(text.format(1, 2, 3))
    rows, _ = read_metadata_table(tmp_path / "table.csv").join([Task(Path("a.h5"), part=i) for i in range(3)], "frame")
    assert rows == [{"load": 10}, {"load": 20}, {"load": 30}]


@pytest.mark.parametrize(
    ("names", "text", "expected", "join"),
    [
        ("1001 1002 1003", "run,T\n1003,3\n1001,1\n1002,2", [1, 2, 3], "'run'"),
        ("01001 01002 01003", "T,id\n3,1003.0\n1,1001\n2,0001002", [1, 2, 3], "'id'"),
        ("001 002 003", "file,T\n3,30\n1,10\n2,20", [10, 20, 30], "'file'"),
        ("r001 r002 r010", "sample,T\nr10,3\nr1,1\nr2.dat,2", [1, 2, 3], "'sample'"),
        ("D17_01001 D17_01002", "file,T\n1002,2\n1001,1", [1, 2], "'file'"),
        ("R1001_q R1002_q", "raw,T\nPLP1002.nxs,2\nPLP1001.nxs,1", [1, 2], "'raw'"),
        ("1001 1002 1003", "id,T\n1000,0\n1001,1\n1002,2", [1, 2, None], "'id'"),
        ("r_1 r_2", "Run number,T\n0,5\n1,2\n2,1", [2, 1], "'Run number'"),
        ("500_0 500_1", "run,T\n501,7\n500,6", [6, 6], "'run'"),
        ("500_0 500_1 501_0", "run,T\n501,7\n500,6", [6, 6, 7], "'run'"),
        ("500_0 500_1 501_0", "run,T\n500,5\n500,6\n501,7", [5, 6, 7], "'run'"),
        ("500_0 500_1 501_0", "run,slice,T\n500,1,6\n501,0,7\n500,0,5", [5, 6, 7], "'run' and 'slice'"),
        ("r_0 r_1 r_2", "time,T\n1,5\n2,6\n3,7", [5, 6, 7], "row order"),
        ("r_0 r_1 r_2", "run time,T\n0,5\n2,6\n4,7", [5, 6, 7], "row order"),
        ("film_3K film_5K film_9K", "run,T\n1,3.1\n2,5.1\n3,9.1", [3.1, 5.1, 9.1], "row order"),
        ("film_3K film_5K", "T\n5\n3", [3, 5], "'T'"),
        ("a_300 b_300", "T\n300\n310", [300, 310], "row order"),
    ],
)
def test_table_is_joined_by_numbers_in_the_file_names(tmp_path, names, text, expected, join):
    (tmp_path / "table.csv").write_text(text)
    tasks = [Task(Path(f"{name}.dat")) for name in names.split()]
    rows, description = read_metadata_table(tmp_path / "table.csv").join(tasks)
    assert [row.get("T") for row in rows] == expected
    assert join in description


def test_continuous_log_is_not_joined_by_its_times(tmp_path):
    (tmp_path / "table.csv").write_text("time,T\n" + "".join(f"{time},300\n" for time in range(500)))
    with pytest.raises(InputError, match="500 rows for 2 results"):
        read_metadata_table(tmp_path / "table.csv").join([Task(Path("101.dat")), Task(Path("102.dat"))])


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize(
    "title", ["Furnace log", "Sample A, heating", "Anna's log,,\n,,", "Log\n2024-05-01\n", "Date,2024\n# note", "# a b"]
)
def test_title_above_the_table_is_skipped(tmp_path, title, separator):
    (tmp_path / "table.csv").write_text(f"{title}\n" + "run,T\n1,10.5\n2,11\n".replace(",", separator))
    assert read_metadata_table(tmp_path / "table.csv").rows == [{"run": 1, "T": 10.5}, {"run": 2, "T": 11}]


@pytest.mark.parametrize("text", ["-1310.25", "−1310,25", "-1,310.25", "-1.310,25", "-1\xa0310,25", "-1.31025e3"])
def test_table_number_formats(tmp_path, text):
    (tmp_path / "table.csv").write_text(f"sep=;\nT;load\n{text};0")
    assert read_metadata_table(tmp_path / "table.csv").rows == [{"T": -1310.25, "load": 0}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("T\n1\n2", "2 rows for 3 results"),
        ("1\n2\n3\n4", "column names"),
        ("", "column names"),
        ('file,T\nrun_0,900\nrun_1,"1,200"', "comma may group"),
        ("file,T\na.dat,1\nb.dat,2\nc.dat,3", "names none of the input files"),
        ("file,T\nb_0.txt,1\nb_1.txt,2\nb_2.txt,3", "names none of the input files"),
        ("run,T\n1,1\n1,2\n2,3", "2 rows for .*run_1"),
        ("file,T\nrun_0.txt,1\nrun_0.txt,2", "2 rows for .*run_0"),
        ("t,T\n1,2\n3,4,5\n6,7", "3 cells"),
    ],
)
def test_ambiguous_table_is_refused_before_any_task_runs(paths, output, tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        run_batch(SquareJob(), paths[:3], output, BatchOptions(table=tmp_path / "table.csv"))
    assert not read_journal(output)


@pytest.mark.parametrize(
    ("cgroup", "files", "environment", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, {}, 64),
        ("0::/a/b", {"a/cpu.max": "450000 100000", "a/b/cpu.max": "800000 100000"}, {}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, {}, 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, {}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {"SLURM_CPUS_ON_NODE": "9"}, 9),
        ("0::/", {}, {"SLURM_CPUS_PER_TASK": "6", "SLURM_CPUS_ON_NODE": "24"}, 6),
    ],
)
def test_cpu_count_respects_cgroups_and_slurm(tmp_path, monkeypatch, cgroup, files, environment, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", environment)
    for name, text in {"../../../proc/self/cgroup": cgroup, **files}.items():
        path = Path(os.path.normpath(tmp_path / "sys/fs/cgroup" / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert count_available_cpus(tmp_path) == expected


def test_default_thread_count_respects_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert get_default_thread_count.__wrapped__() == 1


def test_natural_sort_order():
    names = ["a/9.dat", "a/10.dat", "a2/1.dat", "a10/1.dat", "b/r5.dat", "b/R5_2.dat", "b/r5_10.dat", "b/r06_1.dat"]
    shuffled_names = random.Random(0).sample(names, len(names))
    assert sorted(map(Path, shuffled_names), key=get_natural_sort_key) == list(map(Path, names))


def test_csv_escapes_spreadsheet_formulas(tmp_path):
    names = ["=1+1.dat", "-2.dat", "@a.dat", "007", "1.5", "3-4", "SEPT2", 'a,"b".dat', "Å.dat"]
    rows = [{"file": name, "=x": -1.5, "message": "=cmd"} for name in names]
    write_table(tmp_path / "results.csv", ["file", "=x", "message"], rows)
    assert read_column(tmp_path, "file") == [f"./{name}" for name in names[:7]] + names[7:]
    assert read_rows(tmp_path)[0] == {"file": "./=1+1.dat", "'=x": "-1.5", "message": "'=cmd"}


def test_read_file_enforces_its_limit(paths):
    assert read_file(paths[10], 2) == b"10"
    for path, message in (paths[10], "has 2 bytes"), (paths[0].parent, "is a directory"), (Path(os.devnull), "regular"):
        with pytest.raises(InputError, match=message):
            read_file(path, 1)


def test_scheduler_requires_the_cluster_extra(paths, output, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"refl1d-ml\[cluster\]"):
        run_batch(SquareJob(), paths, output, BatchOptions(scheduler="unused"))


@pytest.mark.slow
def test_cluster_runs_stacks_and_watches_and_isolates_a_crash(paths, master, output, tmp_path):
    with start_cluster(tmp_path / "cluster", worker_count=3, allowed_failures=0) as (address, _):
        options = BatchOptions(scheduler=address)
        run_batch(StackJob(), [master], tmp_path / "stack", options)
        assert [(row["status"], row["value"]) for row in read_rows(tmp_path / "stack")] == [
            ("sent", f"{number}.0") for number in (1, 2, 3)
        ]
        for text, expected in ("1 2 3", "6.0"), ("4 5", "9.0"):
            (master.parent / "frames/data.txt").write_text(text)
            run_batch(SumJob(), [master], tmp_path / "sum", options)
            assert read_column(tmp_path / "sum", "value") == [expected]

        with kill_on_exit(start_toy_command([paths[0].parent], tmp_path / "live", "--watch", f"--scheduler={address}")):
            wait_until(lambda: len(read_rows(tmp_path / "live")) == 12)
            paths[0].with_name("run_12.txt").write_text("12")
            wait_until(lambda: len(read_rows(tmp_path / "live")) == 13)
            assert_squares(tmp_path / "live", range(13))

        # It ends one worker with other tasks assigned, and a second one alone.
        paths[1].write_text("crash")
        run_batch(SquareJob(delay=0.05), paths, output, options)
        assert read_column(output, "status") == ["ok", "failed", *["ok"] * 10]
