"""A batch job that passes each input to a model script, and stages the script's files on cluster workers."""

import functools
import logging
import os
import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from refl1d_ml.batch.inputs import get_relative_path
from refl1d_ml.batch.job import (
    MAX_INPUT_BYTES,
    Job,
    JobResult,
    Task,
    add_hashes,
    compute_digest,
    compute_file_digest,
    list_checked_files,
)
from refl1d_ml.batch.watcher import read_signature
from refl1d_ml.errors import InputError
from refl1d_ml.scripts.dependencies import Dependencies
from refl1d_ml.scripts.loader import Script, ScriptError, format_input
from refl1d_ml.storage import read_file

_MIN_CACHED_BYTES = 1 << 24  # A larger file is hashed again only when its size or timestamps change.
_MAX_TRIAL_LOADS = 32


class ScriptJob(Job):
    """A subclass implements `analyze_problem`, and may call `send_network` in its `plan`."""

    requires_file = True  # If False, an input that is not a file is passed to the script as text.

    def __init__(self, script: Script, arguments: Sequence[str] = ()) -> None:
        """`arguments` follow the input in the script's `sys.argv`."""
        self.script, self.arguments = script, list(arguments)
        # Pairs of name endings: an input's, and that of a file which is read with it, as in run.reflA and run.reflB.
        self._sidecar_suffixes: set[tuple[str, str]] = set()
        self._is_remote = False
        self._source_root = script.path.parent
        self._attachments: dict[str, bytes] = {}  # By path relative to `_source_root`.
        self._networks: dict[str, tuple[Any, bytes]] = {}  # The card and the weights, by name.
        self._staging_directory: tempfile.TemporaryDirectory[str] | None = None

    def get_name(self, output_directory: Path) -> str:
        return get_relative_path(output_directory, self.script.path)

    def compute_fingerprint(self) -> str:
        return compute_digest(b"\0".join([self.script.source, *map(os.fsencode, self.arguments)]))

    @abstractmethod
    def analyze_problem(self, problem: Any, task: Task) -> JobResult: ...

    def get_script_arguments(self, task: Task) -> list[str]:
        """The input, as `file` or `file::selector`, then `arguments`."""
        [path] = format_input(task.path)
        return [replace(task, path=Path(path)).source, *self.arguments]

    def load_problem(self, task: Task) -> Any:
        """For use in the main process. The library's warnings are dropped, since `run` reports them."""
        with _capture_warnings():
            return self._run_script(task)[0]

    def _run_script(self, task: Task) -> tuple[Any, Dependencies]:
        try:
            return self.script.load(self.get_script_arguments(task))
        except InputError:
            if task.path.is_file():
                with task.path.open("rb") as stream:
                    if all(line.strip()[:1] in (b"", b"#") for line in stream):
                        raise InputError("The file is empty, or has only comments.") from None
            raise

    def iter_loadable_problems(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Any, Dependencies]]:
        """Among the first and last tasks, those for which the script runs. Raises `ScriptError`."""
        for task in dict.fromkeys([*tasks[:_MAX_TRIAL_LOADS], *tasks[-_MAX_TRIAL_LOADS:]]):
            try:
                list_checked_files(self, task)
                with _capture_warnings():
                    problem, dependencies = self._run_script(task)
            except ScriptError:
                raise
            except InputError, OSError:
                continue
            yield task, problem, dependencies

    def plan(self, tasks: Sequence[Task], is_remote: bool) -> None:
        self._is_remote = is_remote
        paths: set[Path] = set()
        if example := next(self.iter_loadable_problems(tasks), None):
            task, _, dependencies = example
            input_path = task.path.absolute()
            if self.requires_file and input_path not in dependencies.opened_paths:
                self._check_input_is_used(task)
            paths = dependencies.paths - {input_path}
            for path in paths:
                prefix_length = len(os.path.commonprefix([input_path.name, path.name]))  # noqa: RUF071
                if prefix_length and path.parent == input_path.parent:
                    self._sidecar_suffixes.add((input_path.name[prefix_length:], path.name[prefix_length:]))
        if is_remote:
            self._attach_files(path for path in paths if path.anchor == self.script.path.anchor and path.is_file())

    def _check_input_is_used(self, task: Task) -> None:
        """A script that reads its input through a compiled library still fails for a file that does not exist."""
        try:
            self.load_problem(replace(task, path=task.path.absolute().parent / os.urandom(8).hex() / task.path.name))
        except InputError:
            return
        raise ScriptError(f"{self.script.path.name} does not read the file that it is given. Load sys.argv[1] in it")

    def _attach_files(self, paths: Iterable[Path]) -> None:
        paths = [Path(os.path.normpath(path)) for path in paths]
        self._source_root = Path(os.path.commonpath([self.script.path.parent, *(path.parent for path in paths)]))
        self._attachments = {
            path.relative_to(self._source_root).as_posix(): read_file(path, MAX_INPUT_BYTES, "a file sent to a cluster")
            for path in paths
        }

    def list_files(self, task: Task) -> list[Path]:
        path = task.path
        if not self.requires_file and not path.is_file():
            return []
        sidecars = (
            path.with_name(path.name.removesuffix(suffix) + sidecar_suffix)
            for suffix, sidecar_suffix in self._sidecar_suffixes
            if path.name.endswith(suffix)
        )
        return [path, *filter(Path.is_file, sidecars)]

    def send_network(self, name: str) -> None:
        """Makes a registered network available to cluster workers."""
        from refl1d_ml.learning import registry

        if self._is_remote and not (entry := registry.get_entry(name)).is_bundled:
            self._networks[name] = entry.card, entry.read_weights()

    def prepare(self) -> None:
        if not self._is_remote:
            return
        from refl1d_ml.learning import registry

        self._staging_directory = tempfile.TemporaryDirectory(prefix="refl1d-ml-")
        root = self._get_staged_path("files")
        self.script = replace(self.script, path=root / self.script.path.relative_to(self._source_root))
        for name, content in {**self._attachments, str(self.script.path): self.script.source}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        for card, weights in self._networks.values():
            registry.register(card, weights, directory=self._get_staged_path("registry"))

    def run(self, task: Task) -> JobResult:
        with self._use_staged_registry(), _capture_warnings() as warnings:
            problem, dependencies = self._run_script(task)
            paths = dependencies.paths - {task.path.absolute()}
            hashes = {str(self._get_source_path(path)): _hash_dependency(path) for path in paths}
            result = self.analyze_problem(problem, task)
        sentences = (warning.removeprefix(f"{task.path.name}: ").rstrip(".") for warning in warnings)
        notes = [f"{sentence}." for sentence in sentences if sentence not in result.message]
        return add_hashes(replace(result, message=" ".join([result.message, *notes]).strip()), hashes)

    def _get_staged_path(self, name: str) -> Path:
        assert self._staging_directory
        return Path(self._staging_directory.name, name).resolve()

    def _get_source_path(self, path: Path) -> Path:
        """The client's path of a staged file."""
        if self._staging_directory and path.is_relative_to(root := self._get_staged_path("files")):
            return self._source_root / path.relative_to(root)
        return path

    @contextmanager
    def _use_staged_registry(self) -> Iterator[None]:
        """A cluster worker sees the networks that were sent, and does not touch its own user's registry."""
        if self._staging_directory is None:
            yield
            return
        saved_directory = os.environ.get("REFL1D_ML_HOME", "")
        os.environ["REFL1D_ML_HOME"] = str(self._get_staged_path("registry"))
        try:
            yield
        finally:
            os.environ["REFL1D_ML_HOME"] = saved_directory


def _hash_dependency(path: Path) -> str:
    signature = read_signature(path)
    is_large = signature is not None and signature[0] >= _MIN_CACHED_BYTES
    return _hash_large_file(path, signature) if is_large else compute_file_digest(path)


@functools.lru_cache(maxsize=16)
def _hash_large_file(path: Path, signature: object) -> str:
    return compute_file_digest(path)


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Collects the library's warnings for an input's row, and keeps its log off the console."""
    messages: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    library_logger = logging.getLogger("refl1d_ml")
    saved_propagate, library_logger.propagate = library_logger.propagate, False
    library_logger.addHandler(handler)
    try:
        yield messages
    finally:
        library_logger.removeHandler(handler)
        library_logger.propagate = saved_propagate
