"""Repairs a copy of a problem that reads parameters other than its own.

bumps' server copies a problem with `deepcopy`, which shares functions: they keep reading the original's parameters.
Examples are `FunctionalProfile.end`, and a function that reads a parameter from the script's globals. bumps' JSON
serializer pickles each function and some layers separately, each with its own copies of the parameters.
"""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle
from bumps.parameter import Parameter, flatten


def list_parameters(problem: Any) -> list[Any]:
    """Return each Parameter object of the models once, including the operands of expressions."""
    items = flatten(problem.model_parameters()) if hasattr(problem, "model_parameters") else []
    items += flatten([item.parameters() for item in items])
    return list({id(item): item for item in items if isinstance(item, Parameter)}.values())


def rebind_parameters(problem: Any, parameters: Iterable[Any]) -> tuple[Any, list[str]]:
    """Return a copy of `problem` in which one of `parameters` replaces every other Parameter that has its id.

    Also returns the names of those replaced. If there are none, or if `problem` cannot be pickled, it is not copied.
    The globals of an importable module are out of reach.
    """
    buffer = io.BytesIO()
    pickler = _RebindingPickler(buffer, list(parameters))
    try:
        pickler.dump(problem)
    except pickle.PicklingError, TypeError:
        return problem, []
    if not pickler.replaced_names:
        return problem, []
    rebound_problem = pickle.loads(buffer.getvalue())
    rebound_problem.model_reset()
    return rebound_problem, sorted(pickler.replaced_names)


class _RebindingPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, parameters: list[Any]) -> None:
        super().__init__(file)
        self._kept_object_ids = set(map(id, parameters))
        self._parameters_by_id = {parameter.id: parameter for parameter in reversed(parameters)}
        self.replaced_names: set[str] = set()

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Parameter) and id(item) not in self._kept_object_ids and item.id in self._parameters_by_id:
            self.replaced_names.add(str(item.name))
            return _return_argument, (self._parameters_by_id[item.id],)
        return super().reducer_override(item)


def _return_argument(argument: Any) -> Any:
    return argument
