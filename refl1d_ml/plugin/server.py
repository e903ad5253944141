"""Adapts the fits of bumps' server, which runs both the web UI and --batch: their start, progress and stored result."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from refl1d_ml.errors import InputError
from refl1d_ml.plugin.notifications import cancel_notifications, notify_user
from refl1d_ml.plugin.patching import patch_function
from refl1d_ml.plugin.results import RESULT_KEY, get_record, get_thread_outcome, set_record
from refl1d_ml.plugin.sessions import get_serializer_warnings
from refl1d_ml.plugin.settings import FITTER_ID, SETTINGS, add_default_settings, check_settings
from refl1d_ml.plugin.startup import import_bumps_module


def apply_script_selection(state: Any, problem: Any) -> None:
    """Apply the model script's call of `refl1d_ml.use`. Options on the command line take precedence."""
    if hasattr(problem, "ml_net"):
        command_options = getattr(state, "ml_command_options", {})
        overrides = {name: command_options[name] for name in ("ml_net", "time") if name in command_options}
        settings = deepcopy(state.shared.fitter_settings)
        settings[FITTER_ID]["settings"].update({"ml_net": problem.ml_net, **overrides})
        state.shared.fitter_settings = settings
        state.shared.selected_fitter = command_options.get("fit", FITTER_ID)


def adapt_api(api: Any) -> None:
    add_default_settings(api.state.shared)
    _adapt_fitting(api)
    _adapt_loading(api)
    _adapt_editing(api)


def _is_ml_fit_running(state: Any) -> bool:
    return state.fit_thread is not None and state.fit_thread.fitclass.id == FITTER_ID


def _adapt_fitting(api: Any) -> None:
    state, fit_thread = api.state, import_bumps_module("fit_thread")

    @patch_function(api, "start_fit_thread")
    async def start_fit(
        original: Callable[..., Any], fitter_id: str | None = None, options: Any = None, resume: bool = False
    ) -> None:
        options = {name: value for name, value in (options or {}).items() if name != RESULT_KEY}
        try:
            if (fitter_id or options.get("fit", options.get("method"))) == FITTER_ID:
                # Before bumps discards the previous fit.
                check_settings(options, lambda name: f'The fit option "{SETTINGS[name].label}"')
                _check_free_parameters(state.problem.fitProblem)
                _check_is_independent(state)
        except InputError as error:
            await notify_user(api, "fit", "The ML fit did not start", [str(error)])
            if not api.EMITTERS:  # There is no web UI, so the caller is a program.
                raise
            return
        await cancel_notifications(api, "fit", "export")
        await original(fitter_id, options, resume)

    # MonitorRunner.info passes a fitter's messages to each monitor that has this method.
    send_event = fit_thread.EVT_FIT_PROGRESS.send
    fit_thread.GUIProgressMonitor.info = lambda monitor, text: send_event({"message": "ml_message", "text": text})

    @patch_function(api, "_fit_progress_handler")
    async def handle_progress(original: Callable[..., Any], event: dict[str, Any]) -> None:
        if _is_ml_fit_running(state):
            active_fit = state.shared.active_fit
            if event.get("message") == "ml_message":
                await notify_user(api, "fit", "ML fit in progress", [event["text"]], log=False)
            elif event.get("message") == "progress" and event["step"] >= active_fit.get("num_steps", math.inf):
                active_fit["num_steps"] = 2 * event["step"]  # The search has no fixed length.
        await original(event)

    @patch_function(api, "_fit_complete_handler")
    async def handle_completion(original: Callable[..., Any], event: dict[str, Any]) -> None:
        if not _is_ml_fit_running(state):
            await original(event)
            return
        outcome = get_thread_outcome(state.fit_thread)
        if event["message"] == "error":
            state.ml_outcome = None
            title, messages = "The ML fit failed", [event["error_string"]]
            if isinstance(outcome, InputError):
                event = {**event, "traceback": ""}
        else:
            from refl1d_ml.fitting.serialization import serialize_result

            state.ml_outcome = outcome
            title, messages = "Check the ML fit", [diagnostic.message for diagnostic in outcome.diagnostics]
            set_record(state.fitting, serialize_result(outcome))
        await cancel_notifications(api, "edit")
        await notify_user(api, "fit", title, messages)
        await original(event)


def _check_free_parameters(problem: Any) -> None:
    """Raise InputError, in the terms of the web UI, for a fault that can be corrected there."""
    if problem is None:
        raise InputError("No model is loaded. Choose File > Load Problem.")
    if not len(problem.getp()):
        raise InputError('The model has no free parameter. Tick "Fit?" for one in the Parameters tab.')
    for parameter in getattr(problem, "parameters", ()):
        low, high = parameter.prior.limits
        if not low < high or not (math.isfinite(high - low) or hasattr(parameter.prior, "std")):
            raise InputError(
                f'"{parameter.name}" needs a finite range, but its Min is {low:g} and its Max is {high:g}. '
                'Set both in the Summary tab, or untick "Fit?" in the Parameters tab.'
            )


def _check_is_independent(state: Any) -> None:
    """Raise InputError for a History entry that `rebind_parameters` could not repair."""
    from refl1d_ml.plugin.problem_copy import depends_on_original

    loaded_problem = getattr(state, "ml_loaded_problem", None)
    if state.fit_thread is None and depends_on_original(state.problem.fitProblem, loaded_problem):
        raise InputError(
            "This History entry has a function that reads the parameters of an earlier model. "
            "Load the model script again before fitting."
        )


def _adapt_loading(api: Any) -> None:
    state = api.state

    async def stop_ml_fit() -> None:
        """At the end of a fit, bumps restores the model that was fitted."""
        if _is_ml_fit_running(state):
            state.fit_abort_event.set()
            await api.wait_for_fit_complete()

    async def notify_of_loaded_model() -> None:
        await cancel_notifications(api, "fit", "export")
        await notify_user(api, "model", "Stored model", get_serializer_warnings(state.problem.fitProblem))

    @patch_function(api, "set_problem")
    async def set_problem(original: Callable[..., Any], problem: Any, *args: Any, **kwargs: Any) -> None:
        await stop_ml_fit()
        state.ml_loaded_problem = problem
        apply_script_selection(state, problem)
        await original(problem, *args, **kwargs)
        await notify_of_loaded_model()

    # bumps 1.0.4 has no update_serialized_problem.
    for name in {"load_session", "reload_history_item", "update_serialized_problem"} & api.REGISTRY.keys():

        @patch_function(api, name)
        async def load_stored_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            await stop_ml_fit()
            await original(*args, **kwargs)
            await notify_of_loaded_model()

    @patch_function(api, "set_fit_result")
    async def set_fit_result(original: Callable[..., Any], fit_result: Any) -> None:
        if fit_result is None:
            await original(fit_result)
            return
        # bumps keeps the previous fit's options, and copies the new ones into the fitter's settings.
        record = get_record(fit_result)
        state.fitting = replace(state.fitting)
        set_record(state.fitting, record)
        if record is not None:
            state.fitting.method = FITTER_ID
        await original(fit_result)
        state.shared.fitter_settings[fit_result.method]["settings"].pop(RESULT_KEY, None)


def _adapt_editing(api: Any) -> None:
    state = api.state

    @patch_function(api, "set_parameter")
    async def set_parameter(original: Callable[..., Any], parameter_id: str, property: str, value: Any) -> None:
        record = get_record(state.fitting)
        if record is not None and property in ("value", "min", "max"):
            # The client sends a cell's rounded text whenever the cell loses the focus, edited or not.
            parameter = state.problem.fitProblem._parameters_by_id.get(parameter_id)
            if getattr(parameter, "prior", None) is not None:
                low, high = parameter.prior.limits
                current_value = {"value": parameter.value, "min": low, "max": high}[property]
                if str(value).strip() == api.VALUE_FORMAT.format(api.nice(current_value)):
                    return
        await original(parameter_id, property, value)
        if record is not None:
            set_record(state.fitting, record)  # bumps discards the fit when a parameter is freed or fixed.

    # bumps assigns the result of a fit by position, so fixing one parameter would shift the values of the others.
    for name in ("set_parameter", "apply_parameters", "shake_parameters"):

        @patch_function(api, name)
        async def edit_unless_fitting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            if not _is_ml_fit_running(state):
                await original(*args, **kwargs)
                return
            await notify_user(api, "edit", "The edit was not applied", ["An ML fit is running. Press Stop first."])
            state.shared.updated_parameters = api.now_string()  # The client displays the model's values again.
