"""Tells the user why a command is slow while numba compiles, which it does only for kernels that are not on disk."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from numba.core import event  # numba's documented event API

from refl1d_ml.progress import show_progress

MESSAGE = "Compiling the kernels for this kind of model. This happens once after each installation."


class _CompilationListener(event.Listener):
    has_reported = False  # in this process

    def __init__(self, on_message: Callable[[str], None]) -> None:
        self.on_message = on_message

    def on_start(self, compilation: Any) -> None:
        if not self.has_reported and str(compilation.data["dispatcher"].py_func.__module__).startswith("refl1d"):
            _CompilationListener.has_reported = True
            self.on_message(MESSAGE)

    def on_end(self, compilation: Any) -> None:
        pass


def report_compilation(on_message: Callable[[str], None] = show_progress) -> AbstractContextManager[Any]:
    """Within this context, the process's first compilation of a kernel of refl1d or refl1d-ml sends MESSAGE."""
    return event.install_listener("numba:compile", _CompilationListener(on_message))
