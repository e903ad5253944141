"""Files of many frames: HDF5, NeXus, Eiger and TIFF, locally and on Dask."""

import csv
import json
import signal
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import fabio
import h5py
import hdf5plugin
import numpy as np
import pytest
from PIL import Image
from xrd_frames import make_frame, run_xrd_command, write_poni

from refl1d_ml.batch.job import Task
from refl1d_ml.batch.metadata_table import read_metadata_table
from refl1d_ml.batch.options import BatchOptions
from refl1d_ml.batch.runner import run_batch
from refl1d_ml.errors import InputError
from refl1d_ml.xrd import predict, predict_frames
from refl1d_ml.xrd.batch_job import BetaFractionJob
from refl1d_ml.xrd.estimator import find_estimators
from refl1d_ml.xrd.io import ReaderConfig
from refl1d_ml.xrd.stacks import open_stack

FRACTIONS = [0.05, 0.3, 0.6]


@pytest.fixture
def frames():
    return np.stack([make_frame(fraction) for fraction in FRACTIONS])


@pytest.fixture
def poni(tmp_path):
    return write_poni(tmp_path)


def write_hdf5(path, datasets):
    with h5py.File(path, "w") as file:
        for name, value in datasets.items():
            file[name] = value
    return path


def write_eiger_data(path, frames):
    with h5py.File(path, "w") as file:
        file.create_dataset("entry/data/data", data=frames.astype("uint32"), **hdf5plugin.Bitshuffle())


def write_eiger(directory, frames):
    datasets = {"entry/instrument/detector/detectorSpecific/pixel_mask": frames[0] < 0}
    for number, part in enumerate((frames[:2], frames[2:]), 1):
        write_eiger_data(directory / f"run_data_{number:06d}.h5", part)
        datasets[f"entry/data/data_{number:06d}"] = h5py.ExternalLink(f"run_data_{number:06d}.h5", "/entry/data/data")
    return write_hdf5(directory / "run_master.h5", datasets)


def write_nexus(directory, frames, encode=str):
    path = write_hdf5(directory / "run.nxs", {"scan/images/counts": frames, "scan/camera": frames[::-1]})
    with h5py.File(path, "a") as file:
        file.attrs["default"], file["scan"].attrs["default"] = encode("scan"), encode("images")
        file["scan/images"].attrs["signal"] = encode("counts")
    return path


def write_virtual(directory, frames):
    layout = h5py.VirtualLayout(frames.shape, frames.dtype)
    for index, frame in enumerate(frames):
        write_hdf5(directory / f"part_{index}.h5", {"data": frame})
        layout[index] = h5py.VirtualSource(f"part_{index}.h5", "data", frame.shape)
    with h5py.File(directory / "run.h5", "w") as file:
        file.create_virtual_dataset("entry/data/data", layout)
    return directory / "run.h5"


def write_tiff(directory, frames, **options):
    first, *others = map(Image.fromarray, frames)
    first.save(directory / "run.tif", save_all=True, append_images=others, **options)
    return directory / "run.tif"


def write_edf(directory, frames):
    image = fabio.edfimage.EdfImage(frames[0])
    for frame in frames[1:]:
        image.append_frame(data=frame)
    image.write(str(directory / "run.edf"))
    return directory / "run.edf"


WRITERS = {
    "Eiger": write_eiger,
    "NeXus": write_nexus,
    "NeXus, fixed-length attributes": partial(write_nexus, encode=np.bytes_),
    "NeXus, arrays of bytes": partial(write_nexus, encode=lambda name: np.array([name], "S")),
    "NeXus, arrays of strings": partial(write_nexus, encode=lambda name: np.array([name], h5py.string_dtype())),
    "virtual": write_virtual,
    "plain HDF5": lambda directory, frames: write_hdf5(directory / "run.h5", {"a/b": frames, "a/dark": frames}),
    "4-D HDF5": lambda directory, frames: write_hdf5(directory / "run.h5", {"data": frames[:, None]}),
    "selector": lambda directory, frames: f"{write_hdf5(directory / 'run.h5', {'a': frames[::-1], 'b': frames})}::/b",
    "TIFF": write_tiff,
    "compressed TIFF": lambda directory, frames: write_tiff(directory, frames, compression="tiff_lzw"),
    "BigTIFF": lambda directory, frames: write_tiff(directory, frames, big_tiff=True),
    "EDF": write_edf,
    "array": lambda directory, frames: frames,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_frame_of_stack_is_predicted(name, frames, poni, tmp_path):
    source = WRITERS[name](tmp_path, frames)
    predictions = list(predict_frames(source, poni))
    assert [prediction.beta_fraction for prediction in predictions] == pytest.approx(FRACTIONS, abs=0.02)
    assert predict(source, poni, index=2) == predictions[2]
    with pytest.raises(InputError, match=r"3 frames\. Select one with index"):
        predict(source, poni)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "<i2", "<i4", "<u4", "<f4"])
def test_uncompressed_tiff_keeps_type_and_values(dtype, tmp_path):
    frame, path = np.random.default_rng(0).integers(-100, 100, (70, 90)).astype(dtype), tmp_path / "frame.tif"
    if dtype == ">u2":
        Image.fromarray(frame).save(path, strip_size=1000)
    else:
        fabio.tifimage.TifImage(frame).write(str(path))
    with open_stack(path) as stack:
        np.testing.assert_array_equal(stack.read_frame(0), frame, strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Frame,load\n1,10\n2,20\n3,30", "counts from 1"),
        ("load\t\n0.75\n1,250\n2,310.25", "comma may group"),
        ("time;load\n0,5;900\n1,5;1.250\n2,5;1.300", "point may group"),
    ],
)
def test_table_that_could_be_misread_is_refused(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_metadata_table(tmp_path / "log.csv").join([Task(Path("a.h5"), part=i) for i in range(3)], "frame")


def test_ambiguous_number_takes_decimal_mark_of_table(tmp_path):
    (tmp_path / "log.csv").write_text("time;load\n0,5;900\n1,250;1\xa0250", encoding="utf-8")
    assert read_metadata_table(tmp_path / "log.csv").rows == [{"time": 0.5, "load": 900}, {"time": 1.25, "load": 1250}]


@pytest.mark.parametrize("name", ["plain HDF5", "TIFF", "EDF"])
def test_stack_is_read_in_constant_memory(name, tmp_path):
    frames = np.random.default_rng(0).integers(100, size=(60, 256, 256), dtype="int32")
    path = WRITERS[name](tmp_path, frames)
    with open_stack(path) as stack:
        tracemalloc.start()
        assert all(np.array_equal(stack.read_frame(index), frame) for index, frame in enumerate(frames))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 8 * frames[0].nbytes


def test_ambiguous_or_incomplete_stack_raises_error_with_cause(frames, poni, tmp_path):
    ambiguous = write_hdf5(tmp_path / "two.h5", {"a": frames, "b": frames, "time": [1, 2, 3]})
    master, virtual = write_eiger(tmp_path, frames), write_virtual(tmp_path, frames)
    (tmp_path / "run_data_000002.h5").unlink()
    (tmp_path / "part_1.h5").unlink()
    tiff = write_tiff(tmp_path, frames)
    (tmp_path / "truncated.tif").write_bytes(tiff.read_bytes()[: int(1.5 * frames[0].nbytes)])
    Image.fromarray(frames[0]).save(tmp_path / "imagej.tif", description="ImageJ=1.54\nimages=2000\n")
    for source, message in [
        (ambiguous, r"several datasets of frames \(/a, /b\)"),
        (f"{ambiguous}::/c", "no dataset /c"),
        (f"{ambiguous}::/time", r"shape \(3,\)"),
        (master, "run_data_000002.h5, which is missing"),
        (virtual, "part_1.h5, which is missing"),
        (tmp_path / "truncated.tif", "not a readable image"),
        (tmp_path / "imagej.tif", "2000 frames"),
    ]:
        with pytest.raises(InputError, match=message):
            list(predict_frames(source, poni))


@pytest.mark.slow
def test_command_joins_table_and_recomputes_after_data_file_changes(frames, poni, tmp_path):
    master, table = write_eiger(tmp_path, frames), tmp_path / "log.csv"
    table.write_text("time (s),temperature (C)\n0,700\n10,850\n20,950\n")
    options = ["--poni", poni, "--out", tmp_path / "out", "--table", table, "--json", "--workers=2"]
    rows = json.loads(run_xrd_command("predict", master, *options).stdout)
    assert [(row["frame"], row["temperature (C)"]) for row in rows] == [(0, 700), (1, 850), (2, 950)]
    assert [row["beta_fraction"] for row in rows] == pytest.approx(FRACTIONS, abs=0.02)
    write_eiger_data(tmp_path / "run_data_000002.h5", frames[:1])
    rows = json.loads(run_xrd_command("predict", master, *options).stdout)
    assert [row["beta_fraction"] for row in rows] == pytest.approx([0.05, 0.3, 0.05], abs=0.02)


@pytest.mark.slow
def test_watch_follows_growing_stack_and_table(frames, poni, tmp_path):
    stack, table, results = tmp_path / "run.h5", tmp_path / "log.csv", tmp_path / "out/results.csv"
    with h5py.File(stack, "w") as file:
        file.create_dataset("data", data=frames[:2], maxshape=(None, *frames.shape[1:]))
    table.write_text("frame,load\n0,10\n1,20\n")

    def wait_for_rows(loads):
        deadline = time.monotonic() + 200
        while process.poll() is None and time.monotonic() < deadline:
            rows = list(csv.DictReader(results.read_text("utf-8-sig").splitlines())) if results.exists() else []
            if [row.get("load") for row in rows] == loads:
                return [float(row["beta_fraction"]) for row in rows]
            time.sleep(0.1)
        pytest.fail(f"results.csv did not get the loads {loads}")

    options = ["--poni", poni, "--out", results.parent, "--table", table, "--workers=2", "--watch"]
    process = subprocess.Popen(
        [Path(sys.executable).with_name("refl1d-ml"), "xrd", "predict", tmp_path / "*.h5", *options]
    )
    try:
        assert wait_for_rows(["10.0", "20.0"]) == pytest.approx(FRACTIONS[:2], abs=0.02)
        with h5py.File(stack, "a", locking=True) as file:  # Fails if a worker holds a lock.
            file["data"].resize(3, axis=0)
            file["data"][2] = frames[2]
        table.write_text("frame,load\n0,10\n1,20\n2,30\n")
        assert wait_for_rows(["10.0", "20.0", "30.0"]) == pytest.approx(FRACTIONS, abs=0.02)
        process.send_signal(signal.SIGINT)
        assert process.wait(100) == 0
    finally:
        process.kill()
    assert (results.parent / "beta_fraction.png").exists()


@pytest.mark.slow
def test_dask_workers_get_frames_and_eiger_data_files(frames, poni, tmp_path):
    from distributed import LocalCluster

    master, single = write_eiger(tmp_path, frames), tmp_path / "single.tif"
    Image.fromarray(frames[1]).save(single)

    def run_on_cluster(inputs, index, name):
        job = BetaFractionJob(ReaderConfig(poni.read_bytes(), index=index), find_estimators())
        resumed_counts = []
        options = BatchOptions(scheduler=cluster.scheduler_address)
        results = run_batch(
            job,
            inputs,
            tmp_path / name,
            options,
            on_progress=lambda progress: resumed_counts.append(progress.resumed_count),
        )
        return [row["beta_fraction"] for row in results.iter_rows()], resumed_counts[-1]

    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        assert run_on_cluster([master, single], None, "all") == (pytest.approx([*FRACTIONS, 0.3], abs=0.02), 0)
        assert run_on_cluster([master, single], None, "all")[1] == 4
        assert run_on_cluster([master], 2, "one") == (pytest.approx([0.6], abs=0.02), 0)
        write_eiger_data(tmp_path / "run_data_000002.h5", frames[:1])
        assert run_on_cluster([master], 2, "one") == (pytest.approx([0.05], abs=0.02), 0)
