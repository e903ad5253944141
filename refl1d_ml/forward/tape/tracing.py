"""Records a user's NumPy formula on a tape, by calling it with arrays of nodes.

Whatever the tape cannot express raises TypeError, such as an unknown function or a conversion to a number. A formula
that returns has therefore recorded the same arithmetic that it would do on numbers.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refl1d_ml.forward.tape import recorder
from refl1d_ml.forward.tape.blocks import gather
from refl1d_ml.forward.tape.recorder import Node, Tape, Value, erfc, exp, is_positive, log, maximum, minimum

MAX_PATH_COUNT = 16


def _compute_logistic(x: Value) -> Value:
    return 1 / (1 + exp(minimum(-x, 300.0)))


def _choose_value(condition: Value, if_true: Value, if_false: Value) -> Value:
    """A `condition` that is a node is 0 or 1."""
    if isinstance(condition, Node):
        return if_true if if_true == if_false else gather(condition.tape, [if_false, if_true], [condition])[0]
    return if_true if condition else if_false


# By the name of a NumPy or SciPy ufunc.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(recorder, name) for name in ("exp", "log", "sin", "cos", "arctan2", "erfc", "erfcx")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": lambda x, y: x * x if y == 2 else x**y,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": abs,
    "fabs": abs,
    "maximum": maximum,
    "minimum": minimum,
    "square": lambda x: x * x,
    "sqrt": lambda x: x**0.5,
    "log10": lambda x: log(x) / math.log(10),
    "arctan": lambda x: recorder.arctan2(x, 1.0),
    "radians": lambda x: x * (math.pi / 180),
    "tanh": lambda x: 2 * _compute_logistic(2 * x) - 1,
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "expit": _compute_logistic,
    "erf": lambda x: 1 - erfc(x),
    "ndtr": lambda x: 0.5 * erfc(x * -math.sqrt(0.5)),
}
# These give booleans, which are 0 or 1.
_PREDICATES: dict[str, Callable[..., Value]] = {
    "greater": lambda x, y: is_positive(x - y),
    "less": lambda x, y: is_positive(y - x),
    "greater_equal": lambda x, y: 1 - is_positive(y - x),
    "less_equal": lambda x, y: 1 - is_positive(x - y),
    "bitwise_and": operator.mul,
    "bitwise_or": maximum,
    "invert": lambda x: 1 - x,
}


class TracedArray(NDArrayOperatorsMixin):
    """`items` holds nodes and floats. `array[mask]` keeps all of them, and records the mask for `_join_parts`."""

    def __init__(self, items: Any, is_boolean: bool = False, ends: dict[int, Value] | None = None) -> None:
        """`ends` has the items at the indices 0 and -1 of an array of which `items` is only a part."""
        self.items, self.is_boolean, self._ends = np.asarray(items, object), is_boolean, ends or {}
        self.shape, self.size, self.ndim = self.items.shape, self.items.size, self.items.ndim
        self.mask: TracedArray | None = None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        name = ufunc.__name__
        function = _FUNCTIONS.get(name) or _PREDICATES.get(name)
        # NumPy's arithmetic on booleans alone is logic.
        is_logic = name != "multiply" and name in _FUNCTIONS and all(map(_is_boolean, inputs))
        if function is None or is_logic or method != "__call__" or options:
            return NotImplemented

        def apply_function(*operands: Value) -> Value:
            return function(*operands) if any(isinstance(x, Node) for x in operands) else fold(*operands)

        fold = function if name in _PREDICATES else lambda *operands: float(ufunc(*operands))
        result = _map_items(apply_function, *inputs)
        result.is_boolean = name in _PREDICATES or all(map(_is_boolean, inputs))
        result.mask = next((x.mask for x in inputs if isinstance(x, TracedArray) and x.mask is not None), None)
        if out is None:
            return result
        if isinstance(out[0], TracedArray) and out[0].ndim:  # `x += y` on a float does not change its other names
            out[0].items[...], out[0]._ends = result.items, {}
            return out[0]
        return result if isinstance(out[0], TracedArray) else NotImplemented

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in (np.zeros_like, np.ones_like, np.empty_like):
            return TracedArray(np.full(self.shape, float(function is np.ones_like)))
        if function is np.where and len(arguments) == 3:
            condition = arguments[0] if _is_boolean(arguments[0]) else np.abs(arguments[0]) > 0
            return _map_items(_choose_value, condition, *arguments[1:])
        if function in (np.hstack, np.concatenate) and not options:
            return _join_parts(arguments[0])
        if function is np.clip and not options:
            return np.minimum(np.maximum(arguments[0], arguments[1]), arguments[2])
        return NotImplemented

    def __getitem__(self, index: Any) -> TracedArray:
        if isinstance(index, int) and index in self._ends:
            return TracedArray(self._ends[index])
        result = TracedArray(self.items.copy() if _is_mask(index) else self.items[index], self.is_boolean)
        result.mask = index if _is_mask(index) else None
        return result

    def __setitem__(self, index: Any, values: Any) -> None:
        if not _is_mask(index):
            raise TypeError("only a boolean mask can select the items to assign")
        self.items[...] = _map_items(_choose_value, index, values, self).items

    def __len__(self) -> int:
        return len(self.items)

    def __bool__(self) -> bool:
        if self.ndim or not self.is_boolean:
            raise TypeError("the tape can branch only on a comparison of scalars")
        if not isinstance(condition := self.items.item(), Node):
            return bool(condition)
        if condition.tape.decide is None:
            raise TypeError("the tape can branch only within trace_branches")
        return condition.tape.decide(condition)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.items.astype(float)  # raises TypeError for a node


def trace_branches(tape: Tape, function: Callable[[], Value]) -> tuple[Value, list[Node]]:
    """Calls `function` once for each execution path. Returns the selection among the results, and the conditions."""
    path_count, conditions = 0, []

    def trace_path(decisions: dict[Node, bool]) -> Value:
        nonlocal path_count
        path_count, taken = path_count + 1, dict(decisions)

        def decide(condition: Node) -> bool:
            if max(path_count, len(taken)) > MAX_PATH_COUNT:
                raise TypeError(f"the function has over {MAX_PATH_COUNT} execution paths")
            return taken.setdefault(condition, True)

        tape.decide = decide
        result, items = function(), list(taken.items())
        for index in reversed(range(len(decisions), len(items))):
            conditions.append(condition := items[index][0])
            result = _choose_value(condition, result, trace_path({**dict(items[:index]), condition: False}))
        return result

    return trace_path({}), conditions


def _join_parts(parts: Sequence[Any]) -> TracedArray:
    """The concatenation of masked arrays, if their masks are consecutive. NaN where not exactly one mask is true."""
    if not all(isinstance(part, TracedArray) and part.mask is not None for part in parts):
        raise TypeError("only arrays that were selected by masks can be joined")
    result, count = parts[0], sum(1.0 * part.mask for part in parts)
    for part in parts[1:]:
        result = _map_items(_choose_value, part.mask, part, result)
    return _map_items(_choose_value, np.abs(count - 1) > 0, np.nan, result)


def _is_boolean(array: Any) -> bool:
    return array.is_boolean if isinstance(array, TracedArray) else np.asarray(array).dtype == bool


def _is_mask(index: Any) -> bool:
    return isinstance(index, TracedArray) and index.is_boolean


def get_items(array: Any) -> Any:
    """An object array of nodes and floats. Raises TypeError for complex numbers."""
    if isinstance(array, TracedArray):
        return array.items
    return np.asarray(array).astype(float, casting="same_kind").astype(object)


def _map_items(function: Callable[..., Value], *arrays: Any) -> TracedArray:
    with np.errstate(all="ignore"):
        return TracedArray(np.frompyfunc(function, len(arrays), 1)(*map(get_items, arrays)))
