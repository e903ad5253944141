"""Adapts bumps' Python interface: `bumps.fitters.fit` and the functions that print, save and load its result."""

import inspect
from collections.abc import Callable
from copy import copy
from importlib import import_module
from pathlib import Path
from typing import Any

from refl1d_ml.plugin.console import print_escaped
from refl1d_ml.plugin.export import check_writable
from refl1d_ml.plugin.patching import patch_function
from refl1d_ml.plugin.results import (
    RESULT_KEY,
    get_record,
    get_result,
    get_thread_outcome,
    set_record,
    set_thread_outcome,
)
from refl1d_ml.plugin.settings import FITTER_ID
from refl1d_ml.plugin.startup import import_bumps_module


def adapt_fitters(fitters: Any) -> None:
    # The module registers the fitter. It may be partly initialized here, if it is what imported bumps.fitters.
    import_module("refl1d_ml.plugin.fitter")

    @patch_function(fitters, "fit")
    def run_fit(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        options = arguments.pop("options", {})
        problem = arguments["problem"]
        default_method = FITTER_ID if hasattr(problem, "ml_net") else None
        if options.pop("fit", arguments.pop("method", default_method)) != FITTER_ID:
            return original(*args, **kwargs)

        # bumps would save and export before the ml result is attached.
        session, export = options.pop("store", arguments.pop("session", None)), arguments.pop("export", None)
        if session is not None:
            check_writable("session", Path(session).parent, create=False)
        if export is not None:
            check_writable("export", Path(export))
        try:
            fit = original(**arguments, method=FITTER_ID, **options)
            _attach_result(fit, get_thread_outcome())
        finally:
            set_thread_outcome(None)
        if session is not None:
            fitters.save_fit(session, problem, fit, label=f"Fit complete: {FITTER_ID}")
        if export is not None:
            import_bumps_module("api").export_fit(export, problem, fit, basename=arguments.get("name"))
        if arguments.get("verbose"):
            fitters.show_table(problem, fit)
        return fit

    @patch_function(fitters, "show_table")
    def show_table(original: Callable[..., None], problem: Any, results: Any) -> None:
        if result := results.get("ml"):
            print_escaped(result)
        elif results.method != FITTER_ID or get_thread_outcome() is None:  # Else run_fit prints, after the export.
            original(problem, results)

    @patch_function(fitters, "save_fit")
    def save_fit(original: Callable[..., None], path: Any, problem: Any, fit: Any, label: str | None = None) -> None:
        if record := get_record(fit):
            fit = copy(fit)
            set_record(fit, record)
        original(path, problem, fit, label)

    @patch_function(fitters, "_build_fit_result")
    def build_fit_result(original: Callable[..., Any], problem: Any, webview_fit: Any) -> Any:
        fit = original(problem, webview_fit)
        if (result := get_result(webview_fit, problem)) and result.matches(problem):
            _attach_result(fit, result)
        return fit

    if hasattr(fitters, "fit_result_summary"):  # From bumps 1.0.5 on, for MODEL-fit.json.

        @patch_function(fitters, "fit_result_summary")
        def summarize_fit(original: Callable[..., Any], results: Any) -> dict[str, Any]:
            from refl1d_ml.fitting.serialization import encode_as_json_values

            summary = original(results)
            if results.get("method") != FITTER_ID:
                return summary
            # MODEL-ml.json has the ml result.
            summary.pop("ml", None)
            summary["options"] = {name: value for name, value in summary["options"].items() if name != RESULT_KEY}
            return encode_as_json_values(summary)


def _attach_result(fit: Any, result: Any) -> None:
    """Correct an OptimizeResult, in which bumps always reports success, and may report unscaled uncertainties."""
    is_settled = result.status == "settled"
    fit.update(ml=result, dx=result.stderr, success=is_settled, status=int(not is_settled), message=result.message)
