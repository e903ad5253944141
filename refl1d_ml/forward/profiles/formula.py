"""A user's function of the height, recorded by tracing it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

import numpy as np
from refl1d.sample.magnetism import DEFAULT_THETA_M

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.profiles.slices import Profile
from refl1d_ml.forward.tape.map_kernel import find_inputs, record_map
from refl1d_ml.forward.tape.recorder import Node, Tape, Value, minimum
from refl1d_ml.forward.tape.tracing import TracedArray, get_items, trace_branches

GAUSS_POINTS = 0.5 - math.sqrt(1 / 12), 0.5 + math.sqrt(1 / 12)  # within a slice
CHECKED_FRACTIONS = np.linspace(0.02, 0.98, 14)  # of the thickness


class Formula(Profile):
    """`function(z, **keywords)`. `output` 1 is the angle of a magnetic profile, which may return a tuple.

    It is traced once, for any height. A function that needs `z` as numbers is traced for each of a layer's heights,
    which only a fixed thickness permits.
    """

    def __init__(self, function: Callable[..., Any], keywords: dict[str, Value | list[Value]], output: int = 0) -> None:
        self._function, self._keywords, self._output = function, keywords, output
        self.arguments = [value for item in keywords.values() for value in (item if isinstance(item, list) else [item])]
        self._result: Value | None = None  # on a tape of its own, whose inputs are z, z[0], z[-1] and the arguments

    def sample(self, tape: Tape, heights: list[Value], thickness: Value) -> list[Value]:
        return self._record(tape, self.arguments, heights, (heights[0], heights[-1]))

    def average(self, tape: Tape, count: int, thickness: Value) -> list[Value]:
        heights = [thickness * ((index + offset) / count) for index in range(count) for offset in GAUSS_POINTS]
        margin = 0.5 * minimum(self.dz, thickness)
        return self._record(tape, self.arguments, heights, (margin, thickness - margin), len(GAUSS_POINTS))

    def is_traceable(self, thickness: Value, sample: Callable[..., FloatArray], point_count: int) -> bool:
        """Whether a trace at a few heights agrees with the function at more, so that it treats each height alone.

        `sample` gives the numbers (point, value) that its values have at many points of the ranges, or at the first
        `point_count`. The check uses those, and one more for each execution path that any point takes.
        """
        values, check_tape, conditions = [thickness, *self.arguments], Tape(), list[Node]()
        thickness, *arguments = (
            check_tape.record_input(index, 0.0, 1.0) if isinstance(value, Node) else value
            for index, value in enumerate(values)
        )
        heights = [thickness * float(x) for x in CHECKED_FRACTIONS]
        # The user's function can raise anything for arguments that are not numbers.
        with suppress(Exception):
            self._result, conditions = self._trace()
        try:
            traced = self._record(check_tape, arguments, heights[1:-1:3], (heights[0], heights[-1]))
        except Exception:
            if self._result is not None:  # the function was not called again, so this is a bug
                raise
            return False
        rows, agreements = sample(values, point_count), []
        if conditions:
            candidates = sample(values)
            inputs = np.hstack([candidates[:, :1] * CHECKED_FRACTIONS[[1, 0, -1]], candidates[:, 1:]])
            _, indices = np.unique(conditions[0].tape.evaluate(inputs, conditions) > 0, return_index=True, axis=0)
            rows = np.vstack([rows, candidates[indices]])
        for row, actual in zip(rows, check_tape.evaluate(rows, traced), strict=True):
            try:
                with np.errstate(all="ignore"):
                    result = self._call(row[0] * CHECKED_FRACTIONS, row[1:].tolist())
                    expected = np.broadcast_to(result, len(heights))[1:-1:3]
            except Exception:
                continue
            if np.isfinite(expected).all():
                agreements.append(np.allclose(actual, expected, rtol=1e-7, atol=1e-9))
        return len(agreements) > 1 and all(agreements)

    def _trace(self) -> tuple[Value, list[Node]]:
        tape = Tape()
        z, first, last = (tape.record_input(index, 0.0, 1.0) for index in range(3))
        arguments = [
            tape.record_input(3 + index, 0.0, 1.0) if isinstance(value, Node) else value
            for index, value in enumerate(self.arguments)
        ]
        return trace_branches(tape, lambda: self._call_traced([z], (first, last), arguments)[0])

    def _record(
        self, tape: Tape, arguments: Sequence[Value], heights: list[Value], ends: Sequence[Value], group_size: int = 1
    ) -> list[Value]:
        """The means over groups of `heights`."""
        if self._result is None:
            values = self._call_traced(heights, ends, tape.isolate(arguments))
            return [sum(group, 0.0) / group_size for group in batched(values, group_size, strict=True)]
        if not isinstance(self._result, Node):
            return [self._result] * (len(heights) // group_size)
        inputs = find_inputs(self._result)
        used = [value if 1 + index in inputs else 0.0 for index, value in enumerate([*ends, *arguments])]
        if 0 not in inputs:
            return record_map(tape, self._result, used, [0.0]) * (len(heights) // group_size)
        return record_map(tape, self._result, used, heights, group_size)

    def _call_traced(self, heights: list[Value], ends: Sequence[Value], arguments: Sequence[Value]) -> list[Value]:
        z = TracedArray(heights, ends={0: ends[0], -1: ends[1]})
        result = self._call(z, [TracedArray(x) if isinstance(x, Node) else x for x in arguments])
        return list(np.broadcast_to(get_items(result), len(heights)))

    def _call(self, heights: Any, arguments: list[Any]) -> Any:
        remaining, keywords = iter(arguments), {}
        for name, item in self._keywords.items():
            if not isinstance(item, list):
                keywords[name] = next(remaining)
            elif isinstance(heights, TracedArray):
                keywords[name] = TracedArray([get_items(next(remaining)).item() for _ in item])
            else:
                keywords[name] = np.array([next(remaining) for _ in item])
        result = self._function(heights, **keywords)
        return (result if isinstance(result, tuple) else (result, DEFAULT_THETA_M))[self._output]
