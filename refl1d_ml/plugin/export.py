"""Adds the `ml` report and uncertainties to bumps' export."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refl1d_ml.errors import InputError
from refl1d_ml.plugin.notifications import notify_user
from refl1d_ml.plugin.patching import patch_function
from refl1d_ml.plugin.results import OUT_OF_DATE_MESSAGE, get_result
from refl1d_ml.plugin.sessions import get_serializer_warnings

if TYPE_CHECKING:
    from refl1d_ml.fitting.result import FitResult

logger = logging.getLogger(__name__)


def get_basename(problem: Any) -> str:
    """Return the prefix that bumps gives to the exported files of `problem`."""
    return Path(getattr(problem, "path", f"{getattr(problem, 'name', 'model')}.py")).stem


def check_writable(option_name: str, directory: Path, prefix: str | None = None, *, create: bool = True) -> None:
    """Raise InputError unless files can be written in `directory`, including existing ones that start with `prefix`.

    With `create`, the directory may be missing. Nothing is left behind.
    """
    missing_directories = []
    try:
        if create:
            missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
            directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        for path in directory.iterdir() if prefix else ():
            if path.name.startswith((f"{prefix}.", f"{prefix}-")) and not os.access(path, os.W_OK):
                raise InputError(f"{option_name} cannot replace the read-only file {path}.")
    except OSError as error:
        raise InputError(f"{option_name} cannot write to the directory {directory}: {error.strerror}.") from error
    finally:
        for path in missing_directories:
            with suppress(OSError):
                path.rmdir()


def adapt_api(api: Any) -> None:
    state = api.state

    @patch_function(api, "export_fit")
    def export_fit(
        original: Callable[..., None],
        path: Path | str,
        problem: Any,
        fit: Any,
        serializer: str | None = "dataclass",
        basename: str | None = None,
    ) -> None:
        directory, name = Path(path), basename or get_basename(problem)
        for message in _get_export_warnings(directory, name, problem, fit):
            logger.warning(message)
        original(path, problem, fit, serializer, basename)
        if result := get_result(fit, problem):
            _write_result(directory, name, result, not result.matches(problem), _has_samples(fit))
        else:
            # bumps has just replaced the files of the fit that these describe.
            for report in _find_reports(directory, name):
                report.replace(report.with_stem(f"{name}-ml-previous"))

    @patch_function(api, "export_results")
    async def export_results(original: Callable[..., Any], export_path: str | list[str] = "") -> None:
        if (problem := state.problem.fitProblem) is not None:
            directory = Path(*export_path if isinstance(export_path, list) else [export_path]).expanduser()
            messages = _get_export_warnings(directory, get_basename(problem), problem, state.fitting)
            await notify_user(api, "export", "Export", [*get_serializer_warnings(problem), *messages])
        try:
            await original(export_path)
        except OSError as error:
            await notify_user(api, "export", "Export failed", [str(error)])
            raise


def _has_samples(fit: Any) -> bool:
    return hasattr(getattr(fit, "fit_state", getattr(fit, "state", None)), "draw")


def _find_reports(directory: Path, name: str) -> list[Path]:
    return [path for suffix in ("html", "json", "svg", "ort") if (path := directory / f"{name}-ml.{suffix}").exists()]


def _get_export_warnings(directory: Path, name: str, problem: Any, fit: Any) -> list[str]:
    result, messages = get_result(fit, problem), []
    if result is None:
        if _find_reports(directory, name):
            messages.append(f"This export has no ML fit, so the earlier report is renamed to {name}-ml-previous.html.")
        return messages
    if not result.matches(problem):
        messages.append(
            f"The model has changed since the ML fit. {name}-ml.html shows the fit as it was made, marked as out of "
            f"date; {name}.par and the other files of refl1d show the changed model."
        )
    if not _has_samples(fit) and (directory / f"{name}-point.mc.gz").exists():
        messages.append(f"This fit has no samples: {name}-*.mc.gz and the plots of them belong to an earlier export.")
    return messages


def _write_result(directory: Path, name: str, result: FitResult, is_out_of_date: bool, has_samples: bool) -> None:
    from refl1d_ml.fitting.report import write_report

    write_report(result, name, directory / f"{name}-ml.json", directory / f"{name}-ml.html", is_out_of_date)
    # bumps writes the .err file only from samples, and would otherwise leave that of an earlier fit in place.
    error_path = directory / f"{name}.err"
    table = f"{result.summary}\n{error_path.read_text()}" if has_samples else f"{result}\n"
    error_path.write_text(f"{OUT_OF_DATE_MESSAGE}\n{table}" if is_out_of_date else table, encoding="utf-8")
