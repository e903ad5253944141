"""Adapts the `refl1d` and `bumps` commands: checks before an `ml` fit, its console output, and its exit status."""

import atexit
import io
import json
import shlex
import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refl1d_ml.errors import InputError
from refl1d_ml.plugin.console import print_escaped
from refl1d_ml.plugin.export import check_writable, get_basename
from refl1d_ml.plugin.patching import patch_function
from refl1d_ml.plugin.results import set_record
from refl1d_ml.plugin.server import apply_script_selection
from refl1d_ml.plugin.settings import FITTER_ID, check_settings
from refl1d_ml.storage import flush_open_files

if TYPE_CHECKING:
    from refl1d_ml.fitting.result import FitResult

type Step = Callable[[Any], Awaitable[None]]


def adapt_cli(cli: Any) -> None:
    api = cli.api
    state = api.state

    def is_ml_selected() -> bool:
        return state.shared.selected_fitter == FITTER_ID

    @patch_function(cli, "interpret_fit_options")
    def interpret_options(original: Callable[..., Any], options: Any) -> tuple[list[Step], list[Step]]:
        if any(name.startswith("ml_") for name in options.fit_options):
            options.fit_options.setdefault("fit", FITTER_ID)
        state.ml_command_options, state.ml_outcome = dict(options.fit_options), None
        state.ml_checks_on_load = options.mode in ("batch", "run") and not (
            options.chisq or options.simulate or options.simrandom
        )
        startup_steps, completion_steps = original(options)
        is_ml_started = False

        def adapt_startup_step(step: Step) -> Step:
            async def run_step(app: Any = None) -> None:
                nonlocal is_ml_started
                try:
                    if step.__name__ == "start_fit" and is_ml_selected():
                        await _start_fit(api, options)
                        is_ml_started = True
                    else:
                        await step(app)
                except InputError as error:
                    raise SystemExit(f"refl1d-ml: {error}") from None

            return run_step

        async def complete_command(app: Any = None) -> None:
            if not is_ml_started:
                for step in completion_steps:
                    await step(app)
                return
            await api.stop_fit()  # With --run, Ctrl-C shuts the server down during the fit.
            if state.ml_outcome is None:
                # bumps has logged the error, and would export the starting values as if they were a fit.
                raise SystemExit(1)
            try:
                for step in completion_steps:
                    if step.__name__ != "show_results":
                        await step(app)
            finally:
                with redirect_stdout(io.StringIO()) as output:
                    _print_result(state.ml_outcome, state.problem.fitProblem, options)
                print_escaped(output.getvalue().rstrip("\n"))
            if options.export:
                report_path = Path(options.export, f"{get_basename(state.problem.fitProblem)}-ml.html")
                print_escaped(f"Report: {report_path}")

        return [adapt_startup_step(step) for step in startup_steps], [complete_command] if completion_steps else []

    @patch_function(cli, "load_problem")
    def load_problem(original: Callable[..., Any], path: Path, *args: Any, **kwargs: Any) -> Any:
        if is_ml_selected() and not Path(path).is_file():
            raise InputError(f"The model script {path} is not an existing file.")
        try:
            problem = original(path, *args, **kwargs)
        except Exception as error:
            if not is_ml_selected() or Path(path).suffix == ".py" or isinstance(error, InputError):
                raise
            raise InputError(
                f"{Path(path).name} is not a model script or a saved problem ({type(error).__name__}: {error}). "
                "To fit a data file and get a script for it, run: "
                f"refl1d-ml fit {shlex.quote(str(path))} --substrate Si --out results"
            ) from error
        apply_script_selection(state, problem)
        if is_ml_selected():
            atexit.register(flush_open_files)
        if state.ml_checks_on_load and is_ml_selected():
            _check_evaluation(problem)
        return problem

    @patch_function(cli, "load_fit_result")
    def load_exported_fit(original: Callable[..., Any], parfile: Path | str) -> Any:
        fit = original(parfile)
        with suppress(FileNotFoundError):
            set_record(fit, json.loads(Path(parfile).with_name(f"{Path(parfile).stem}-ml.json").read_bytes()))
        return fit


def _check_evaluation(problem: Any) -> None:
    """Raise InputError for a model that cannot be evaluated, before bumps tries to and logs a traceback."""
    from refl1d_ml.forward.validation import check_problem
    from refl1d_ml.numerics.compilation_message import report_compilation

    check_problem(problem)
    try:
        if getattr(problem, "has_residuals", False):
            with report_compilation(partial(print, file=sys.stderr)):
                problem.residuals()  # The models cache this evaluation for bumps.
    except Exception:
        from refl1d_ml.forward.factory import build_evaluator

        build_evaluator(problem)  # Names the cause, unless only the starting values fail.


async def _start_fit(api: Any, options: Any) -> None:
    from bumps.mapper import MPMapper, SerialMapper

    from refl1d_ml.forward.parameter_space import ParameterSpace
    from refl1d_ml.forward.validation import check_problem

    state = api.state
    problem, settings = state.problem.fitProblem, dict(state.shared.fitter_settings[FITTER_ID]["settings"])
    if problem is None:
        raise InputError("There is no model to fit. Name a model script, or a --session that contains a model.")
    # These checks precede the web UI's, because their messages refer to flags and to the script.
    check_settings(settings, lambda name: f"--{name.replace('_', '-')}")
    check_problem(problem)
    ParameterSpace.from_problem(problem)
    if options.export:
        check_writable("--export", Path(options.export).expanduser(), get_basename(problem))
    if session_path := options.write_session or options.session:
        check_writable("--session", Path(session_path).parent, create=False)
    if options.mode == "batch" and state.mapper is MPMapper:
        state.mapper = SerialMapper  # The fit has its own threads, and would not use a process pool.
    await api.start_fit_thread(FITTER_ID, settings, resume=options.resume)


def _print_result(result: FitResult, problem: Any, options: Any) -> None:
    """Print the summary and one parameter table. --err, --cov and --entropy keep bumps' formats."""
    from bumps.dream.entropy import cov_entropy
    from bumps.dream.stats import format_vars, var_stats
    from bumps.util import format_uncertainty

    print(result.summary if options.show_err else result)  # noqa: T201
    if options.show_cov:
        problem.show_cov(result.x, result.covariance)
    if options.show_err and result.samples is None:
        problem.show_err(result.x, result.stderr)
    elif options.show_err:
        print(format_vars(var_stats(result.samples.draw())))  # noqa: T201
    if method := options.show_entropy:
        entropy = result.samples.entropy(method=method) if result.samples else (cov_entropy(result.covariance), 0)
        print(f"Entropy: {format_uncertainty(*entropy)} bits")  # noqa: T201
