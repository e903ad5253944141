"""Size-limited reads, atomic and buffered writes, and file names as text."""

import gc
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from refl1d_ml.errors import InputError

TEMPORARY_FILE_PATTERN = ".*.partial"


def check_file(path: Path, max_bytes: float, description: str = "an input file") -> None:
    """Raises `InputError` unless `path` is a regular file of at most `max_bytes`."""
    if not path.is_file():
        if path.is_dir():
            raise InputError(f"{path} is a directory; expected {description}")
        raise InputError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
    if (size := path.stat().st_size) > max_bytes:
        raise InputError(f"{path} has {size:,} bytes; the limit for {description} is {max_bytes / 2**20:g} MiB")


def read_file(path: Path, max_bytes: float, description: str = "an input file") -> bytes:
    """The content of a file that passes `check_file`."""
    check_file(path, max_bytes, description)
    return path.read_bytes()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` on exit. After an exception or SIGKILL, `path` is unchanged."""
    temporary_path = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", os.urandom(8).hex()))
    try:
        yield temporary_path
        with temporary_path.open("r+b") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):  # Report the destination path.
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def escape_undecodable(name: object) -> str:
    """Escape the bytes of a file's name that the locale could not decode, which figures and UTF-8 files reject."""
    return str(name).encode(errors="backslashreplace").decode()


def flush_open_files() -> None:
    """For `atexit`: in a reference cycle, Python can close a script's file before it flushes the file's buffer."""
    file_types = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
    for item in gc.get_objects():
        if type(item) in file_types:
            with suppress(OSError, ValueError):  # ValueError if it is closed
                item.flush()
