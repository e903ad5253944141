"""The β fraction of a series of frames, as a batch job."""

import io
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from refl1d_ml.batch.job import Cell, Job, JobResult, Task, compute_digest
from refl1d_ml.errors import InputError
from refl1d_ml.storage import escape_undecodable
from refl1d_ml.xrd.estimator import Estimator, Prediction, predict_pattern
from refl1d_ml.xrd.geometry import import_extra, load_geometry
from refl1d_ml.xrd.integration import Table
from refl1d_ml.xrd.io import ReaderConfig
from refl1d_ml.xrd.stacks import Stack, inspect_stack, open_stack

_PICTURE_DIRECTORY = "pictures"
# Increment it when the corrections or the checks around the network change, so that stored rows are recomputed.
_METHOD_VERSION = 3


class _StackCache:
    """Keeps one stack open between frames, until another is requested or one of its files changes."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._stack: Stack | None = None
        self._key: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _StackCache, ()

    def read_frame(self, task: Task, index: int) -> Any:
        if self._stack is None or self._key != self._get_key(task, self._stack):
            self.close()
            self._stack = self._resources.enter_context(open_stack(task.path, task.selector))
            self._key = self._get_key(task, self._stack)
        frame = self._stack.read_frame(index)
        if index == self._stack.frame_count - 1:
            self.close()
        return frame

    def close(self) -> None:
        self._stack = None
        self._resources.close()

    @staticmethod
    def _get_key(task: Task, stack: Stack) -> Any:
        return task.source, [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, stack.paths)]


@dataclass
class BetaFractionJob(Job):
    config: ReaderConfig
    estimators: list[Estimator]
    should_plot: bool = False

    columns = ("beta_fraction", "uncertainty")
    part_column = "frame"
    max_input_bytes = math.inf

    def __post_init__(self) -> None:
        self._stacks = _StackCache()

    def get_name(self, output_directory: Path) -> str:
        return "FractionJob"  # Stored in journals.

    def compute_fingerprint(self) -> str:
        config = self.config
        settings = config.poni, config.wavelength, config.flip, config.flip_left_right, config.index
        mask = None if config.mask is None else (config.mask.shape, compute_digest(config.mask.tobytes()))
        networks = [(estimator.card.name, estimator.card.checksum) for estimator in self.estimators]
        return compute_digest(repr((_METHOD_VERSION, settings, mask, networks, self.should_plot)).encode())

    def count_parts(self, task: Task) -> int | None:
        if self.config.poni is None:
            return None
        self._stacks.close()  # HDF5 would share the metadata of a file that is still open, even if it has changed.
        frame_count, _ = inspect_stack(task.path, task.selector)
        return frame_count if frame_count > 1 and self.config.index is None else None

    def list_files(self, task: Task) -> Sequence[Path]:
        try:
            return [task.path] if self.config.poni is None else inspect_stack(task.path, task.selector)[1]
        except InputError:  # `count_parts` and `run` report it.
            return [task.path]

    def read_payload(self, task: Task) -> Any:
        return None if task.part is None else self._stacks.read_frame(task, task.part)

    def prepare(self) -> None:
        if self.config.poni is not None:
            import_extra("fabio")
            load_geometry(self.config.poni)

    def run(self, task: Task) -> JobResult:
        if task.part is None:
            pattern = self.config.read(task.source)
        else:
            pattern = self.config.make_frame(self.read_payload(task) if task.payload is None else task.payload)
        prediction = predict_pattern(pattern, self.estimators)
        row: dict[str, Cell] = {"beta_fraction": prediction.beta_fraction, "uncertainty": prediction.uncertainty}
        row |= {**asdict(prediction.lattice), "network": prediction.network}
        files = {}
        if self.should_plot:
            name, content = _render_picture(prediction, task)
            row["picture"], files[name] = name, content
        return JobResult(row, prediction.status, prediction.message, prediction.status != "ok", files)


def _render_picture(prediction: Prediction, task: Task) -> tuple[str, bytes]:
    """The relative path and the content of a PNG file."""
    pattern, stream = prediction.pattern, io.BytesIO()
    title = task.path.name if task.part is None else f"{task.path.name}, frame {task.part}"
    prediction.plot(escape_undecodable(title)).savefig(stream, format="png", pil_kwargs={"compress_level": 2})
    # Files in different directories may have the same name.
    digest = compute_digest((pattern.intensity if isinstance(pattern, Table) else pattern.counts).tobytes())
    stem = task.path.stem if task.part is None else f"{task.path.stem}-{task.part:05d}"
    return f"{_PICTURE_DIRECTORY}/{stem}-{digest[:6]}.png", stream.getvalue()
