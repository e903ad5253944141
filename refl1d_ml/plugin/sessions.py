"""Keeps session files readable with and without the plugin, and checks the models that are read from them."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refl1d_ml.plugin.patching import patch_function
from refl1d_ml.plugin.rebinding import list_parameters, rebind_parameters
from refl1d_ml.plugin.settings import FITTER_ID, add_default_settings

logger = logging.getLogger(__name__)

# Stored in place of "ml", so that the web UI's buttons refer to an existing fitter when the plugin is absent.
_FALLBACK_VALUES = {"selected_fitter": "de", "resumable": None}
_LABELS_KEY = "ml_labels"  # in the HDF5 group of a problem: its free parameters before serialization


def adapt_state(backend: Any) -> None:
    # bumps looks up the fitter of each stored state, and drops the rest of the history if that fails.
    @patch_function(backend.FitResult, "write")
    def write_fit(original: Callable[..., None], fit: Any, *args: Any, **kwargs: Any) -> None:
        if fit.method == FITTER_ID and fit.fit_state is not None:
            fit = replace(fit, method="dream", options={**fit.options, "fit": FITTER_ID})
        original(fit, *args, **kwargs)

    @patch_function(backend.FitResult, "read")
    def read_fit(original: Callable[..., None], fit: Any, parent: Any) -> None:
        original(fit, parent)
        if fit.method == "dream" and isinstance(fit.options, dict) and fit.options.get("fit") == FITTER_ID:
            fit.method = FITTER_ID

    @patch_function(backend.SharedState, "write")
    def write_shared(original: Callable[..., None], shared: Any, parent: Any) -> None:
        original(shared, parent)
        group = parent["shared"]
        for name, fallback_value in _FALLBACK_VALUES.items():
            if getattr(shared, name) == FITTER_ID:
                del group[name]
                backend.write_json(group, name, fallback_value).attrs[FITTER_ID] = True

    @patch_function(backend.SharedState, "read")
    def read_shared(original: Callable[..., None], shared: Any, parent: Any) -> None:
        original(shared, parent)
        for name in _FALLBACK_VALUES:
            if f"shared/{name}" in parent and FITTER_ID in parent[f"shared/{name}"].attrs:
                setattr(shared, name, FITTER_ID)
        add_default_settings(shared)

    @patch_function(backend, "deserialize")
    def deserialize_problem(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        problem = original(*args, **kwargs)
        return _merge_split_parameters(problem) if hasattr(problem, "model_parameters") else problem

    @patch_function(backend.ProblemState, "write")
    def write_problem(original: Callable[..., None], problem_state: Any, parent: Any) -> None:
        original(problem_state, parent)
        if problem_state.fitProblem is not None:
            backend.write_json(parent["problem"], _LABELS_KEY, _get_labels(problem_state.fitProblem))

    @patch_function(backend.ProblemState, "read")
    def read_problem(original: Callable[..., None], problem_state: Any, parent: Any) -> None:
        original(problem_state, parent)
        problem, saved_labels = problem_state.fitProblem, backend.read_json(parent["problem"], _LABELS_KEY)
        if problem is not None and isinstance(saved_labels, list) and _get_labels(problem) != saved_labels:
            _add_serializer_warning(
                problem,
                f"bumps' serializer has changed the model: it was saved with the free parameters "
                f"{', '.join(saved_labels)}, and now has {', '.join(_get_labels(problem))}. "
                "Load the model script again before fitting.",
            )

    @patch_function(backend.State, "reload_history_item")
    def reload_history_item(original: Callable[..., None], state: Any, name: str) -> None:
        original(state, name)
        problem = state.problem.fitProblem
        state.problem.fitProblem, _ = rebind_parameters(problem, list_parameters(problem))

    @patch_function(backend.State, "read_session_file")
    def read_session(original: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
        original(state, *args, **kwargs)
        for message in get_serializer_warnings(state.problem.fitProblem):
            logger.warning(message)


def get_serializer_warnings(problem: Any) -> tuple[str, ...]:
    """Return the ways in which bumps' JSON serializer altered `problem`, if it was read from a file."""
    return getattr(problem, "ml_serializer_warnings", ())


def _add_serializer_warning(problem: Any, message: str) -> None:
    problem.ml_serializer_warnings = (*get_serializer_warnings(problem), message)


def _get_labels(problem: Any) -> list[str]:
    return [str(label) for label in problem.labels()]


def _merge_split_parameters(problem: Any) -> Any:
    """Return a deserialized problem with one object for each parameter id.

    bumps pickles each function, and each layer that is not a dataclass, such as PolymerBrush, on its own. A parameter
    that it shares with the rest of the model is therefore read as independent copies with the same id.
    """
    copies_by_id = defaultdict(list)
    for parameter in list_parameters(problem):
        copies_by_id[parameter.id].append(parameter)
    kept_parameters, diverged_names = [], []
    for first, *others in copies_by_id.values():
        kept_parameters.append(first)
        # Copies differ if the split model was fitted or edited and then saved again.
        if any(_get_state(other) != _get_state(first) for other in others):
            kept_parameters += others
            diverged_names.append(str(first.name))

    problem, merged_names = rebind_parameters(problem, kept_parameters)
    if merged_names:
        _add_serializer_warning(
            problem,
            f"bumps' serializer has split shared parameters into independent copies: {', '.join(merged_names)}. "
            "refl1d-ml has merged them again; without it, this file opens as a different model.",
        )
    if diverged_names:
        _add_serializer_warning(
            problem,
            f"bumps' serializer has split shared parameters into copies that now differ: {', '.join(diverged_names)}. "
            "Load the model script again before fitting.",
        )
    return problem


def _get_state(parameter: Any) -> tuple[Any, ...]:
    return parameter.value, parameter.fixed, tuple(parameter.bounds or ())
