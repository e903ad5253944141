"""Translates bumps' parameter expressions, priors and constraints to a tape."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, reduce
from itertools import product
from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem
from bumps.parameter import Calculation, Comparisons, Constant, Expression, Parameter, Variable, unique
from refl1d.sample.flayer import FunctionalMagnetism, FunctionalProfile
from refl1d.sample.layers import Stack

from refl1d_ml import compat
from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.parameter_space import Q_SHIFT_UNIT, ParameterSpace, evaluate_or_nan
from refl1d_ml.forward.prior import Prior
from refl1d_ml.forward.profiles.formula import Formula
from refl1d_ml.forward.profiles.regression import KernelRegression, get_point_count
from refl1d_ml.forward.profiles.surrogate import record_surrogate
from refl1d_ml.forward.tape.program import Program
from refl1d_ml.forward.tape.recorder import Node, Tape, Value, arctan2, cos, exp, floor, log, maximum, minimum, sin
from refl1d_ml.numerics.processes import BatchFunction, ProcessPool

DEGREE = math.pi / 180
# Finite-difference steps, as fractions of a range. The user's Python may contain an iterative solver, which is noisy.
FUNCTION_STEP = 1e-7
CALLBACK_STEP = 1e-5
SAMPLE_POINT_COUNT = 256
CALLBACK_SAMPLE_COUNT = 12


class UnsupportedModelError(Exception):
    """A part of a problem that only refl1d can evaluate. The message is a noun phrase that names the part."""


_OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("neg", "add", "sub", "mul", "truediv", "pow", "abs")},
    "exp": exp,
    "log": log,
    "log10": lambda x: log(x) / math.log(10),
    "sqrt": lambda x: x**0.5,
    "radians": lambda x: x * DEGREE,
    "degrees": lambda x: x / DEGREE,
    "sin": sin,
    "cos": cos,
    "sind": lambda x: sin(x * DEGREE),
    "cosd": lambda x: cos(x * DEGREE),
    "arctan2": arctan2,
    "floor": floor,
    "max": lambda *operands: reduce(maximum, operands),
    "min": lambda *operands: reduce(minimum, operands),
}


class ExpressionTranslator:
    """Calling it translates a parameter for the selected model, since free variables differ between models."""

    def __init__(
        self, problem: FitProblem, space: ParameterSpace, traces_formulas: bool = False, low_fidelity_cores: int = 0
    ) -> None:
        self.tape, self._traces_formulas, self.low_fidelity_cores = Tape(), traces_formulas, low_fidelity_cores
        self._problem, self._space = problem, space
        self._inputs: dict[int, Value] = {}
        self._has_parameters = isinstance(problem, FitProblem)
        for column, parameter in enumerate(problem.parameters if self._has_parameters else []):
            node = self.tape.record_input(column, float(space.low[column]), float(space.span[column]))
            self._inputs[id(parameter)] = floor(node + 0.5) if parameter.discrete else node
        self.q_shift = self.tape.record_input(space.q_shift_index, 0.0, Q_SHIFT_UNIT)
        self._slacks: list[Value] = []
        self._callbacks: dict[Hashable, BatchFunction] = {}
        self._surrogates: dict[Hashable, list[Value] | None] = {}
        self.shared_drawings: dict[Hashable, Callable[[], FloatArray]] = {}
        self._values = dict(self._inputs)

    def select_model(self, index: int) -> None:
        self._values = dict(self._inputs)
        for reference_id, parameter in self._problem.freevars.get_model(index).items():
            self._values[reference_id] = self(parameter)

    def __call__(self, item: Any) -> Value:
        if not hasattr(item, "parameters"):
            return float(item)
        if id(item) not in self._values:
            self._values[id(item)] = self._translate(item)
        return self._values[id(item)]

    def _translate(self, item: Any) -> Value:
        if isinstance(item, Variable | Constant):
            return float(item.value)
        if type(item) is Parameter:
            value = self(item.slot)
            return floor(value) if item.discrete else value
        if isinstance(item, Calculation):
            return self._translate_calculation(item)
        if not isinstance(item, Expression):
            name = f"a value of type {type(item).__name__}"
            return self.record_callback(name, lambda: item.value, self._problem.model_parameters(), 1)[0]
        arguments = [self(argument) for argument in item.args]
        if item.op.name in _OPERATORS and any(isinstance(argument, Node) for argument in arguments):
            return _OPERATORS[item.op.name](*arguments)
        function = compat.get_expression_function(item)

        def evaluate_rows(rows: FloatArray) -> FloatArray:
            return np.array([[evaluate_or_nan(function, *row)] for row in rows], float)

        return self.tape.record_call(evaluate_rows, arguments, 1, FUNCTION_STEP)[0]

    def _translate_calculation(self, calculation: Calculation) -> Value:
        function = compat.get_calculation_function(calculation)
        if isinstance(stack := getattr(function, "__self__", None), Stack):
            return sum((self(layer.thickness) for layer in stack.layers), 0.0)
        parameters = self._problem.model_parameters()
        if str(getattr(function, "__module__", "")) == FunctionalProfile.__module__:
            # The `start` and `end` of a functional layer are closures over that layer.
            for cell in function.__closure__ or ():
                if isinstance(layer := cell.cell_contents, FunctionalProfile | FunctionalMagnetism):
                    parameters = [layer.pars, layer.thickness]
                    if self._traces_formulas and (value := self._trace_end_value(calculation, layer)) is not None:
                        return value
                    if (constant := find_constant(self.sample_callback(function, parameters, 1))) is not None:
                        return constant
        return self.record_callback(f"the calculation {calculation.description!r}", function, parameters, 1)[0]

    def _trace_end_value(self, calculation: Calculation, layer: Any) -> Value | None:
        """One value of the `start` or `end` of a functional layer or magnetism."""
        thickness = self(layer.thickness)
        names = ("rho",) if isinstance(layer, FunctionalProfile) else ("rhoM", "thetaM")
        for (output, name), (end, height) in product(enumerate(names), [(layer.start, 0.0), (layer.end, thickness)]):
            if getattr(end, name).slot is calculation:
                formula = self.trace_formula(layer.profile, layer.pars, thickness, output)
                return formula.sample(self.tape, [height], thickness)[0] if formula else None
        return None

    def trace_formula(
        self, function: Callable[..., Any], parameters: dict[str, Any], thickness: Value, output: int = 0
    ) -> Formula | None:
        """None if the tape cannot record `function`, or if nothing about it is fitted."""
        keywords = {name: [*map(self, x)] if isinstance(x, list) else self(x) for name, x in parameters.items()}
        formula = Formula(function, keywords, output)
        is_fitted = any(isinstance(value, Node) for value in (thickness, *formula.arguments))
        return formula if is_fitted and formula.is_traceable(thickness, self.sample, CALLBACK_SAMPLE_COUNT) else None

    def count_models_with(self, layer_type: Any, variables: list[Any]) -> int:
        """The number of models that have a layer of this type with all the free parameters among `variables`."""
        required = {id(item) for item in variables if isinstance(self(item), Node)}
        if not required <= self._inputs.keys():  # a free variable differs between the models
            return 1
        return sum(
            any(
                type(layer) is layer_type and required <= set(map(id, list_variables(layer.layer_parameters())))
                for layer in getattr(getattr(model, "sample", None), "layers", ())
            )
            for model in compat.get_models(self._problem)
        )

    @cached_property
    def max_q(self) -> float:
        """Of all models, in 1/Å."""
        return max(float(np.abs(model.probe.Q).max()) for model in compat.get_models(self._problem))

    @cached_property
    def sample_points(self) -> FloatArray:
        """(point, coordinate): the problem's current values, two opposite vertices, and random points and vertices."""
        space = self._space
        points = space.sample_uniform(SAMPLE_POINT_COUNT, np.random.default_rng(0))
        points[::3] = points[::3].round()
        points[0], points[1], points[2] = space.normalize(np.array([self._problem.getp(), space.high, space.low]))
        return points

    def sample(self, values: Sequence[Value], point_count: int = SAMPLE_POINT_COUNT) -> FloatArray:
        """(point, value) at the first `point_count` of `sample_points`."""
        if not any(isinstance(value, Node) for value in values):
            return np.tile(np.array(values, float), (point_count, 1))
        return self.tape.evaluate(self.sample_points[:point_count], values)

    def estimate_bounds(self, value: Value) -> tuple[float, float]:
        """The minimum and maximum of `value` within the ranges."""
        samples = self.sample([value])
        samples = samples[np.isfinite(samples)]
        return (float(samples.min()), float(samples.max())) if len(samples) else (0.0, 0.0)

    def record_callback(
        self,
        name: str,
        read: Callable[..., Any],
        parameters: Any,
        result_count: int,
        arguments: Sequence[Value] = (),
        key: Hashable = None,
        allows_surrogate: bool = False,
    ) -> list[Value]:
        """The numbers that `read(*arguments)` returns from the user's objects, which depend on `parameters`.

        `name` is a noun phrase for this part of the model.
        Callbacks with an equal `key`, unless it is None, are the same function. With `allows_surrogate`,
        a polynomial replaces the function if it is accurate.
        """
        function, variables = self._wrap_callback(read, parameters, result_count)
        arguments = [*map(self, variables), *arguments]
        if key is not None:
            function = self._callbacks.setdefault((key, *map(id, variables)), function)
        if self.low_fidelity_cores and self._traces_formulas and any(isinstance(item, Node) for item in arguments):
            if (surrogate_key := (function, *arguments)) not in self._surrogates:
                self._surrogates[surrogate_key] = self._record_regression(function, arguments, name)
            return list(self._surrogates[surrogate_key] or ())
        if allows_surrogate and all(isinstance(argument, Node) for argument in arguments):
            if (surrogate_key := (function, *arguments)) not in self._surrogates:
                bounds = np.array([self.estimate_bounds(argument) for argument in arguments]).T
                self._surrogates[surrogate_key] = record_surrogate(self.tape, function, list(arguments), bounds)
            if results := self._surrogates[surrogate_key]:
                return results
        return self.tape.record_call(function, arguments, result_count, CALLBACK_STEP, name)

    def _record_regression(self, function: BatchFunction, arguments: Sequence[Value], name: str) -> list[Value]:
        points = self._space.sample_uniform(get_point_count(len(arguments)), np.random.default_rng(0))
        rows = self.tape.evaluate(points, arguments)
        results = ProcessPool([function], self.low_fidelity_cores).map_rows(0, rows)
        is_finite = np.isfinite(np.hstack([rows, results])).all(axis=1)
        if is_finite.mean() < 0.25 or not np.ptp(rows[is_finite], axis=0).any():
            raise UnsupportedModelError(f"{name}, which has too few finite values for a regression")
        regression = KernelRegression.from_samples(rows[is_finite], results[is_finite])
        return self.tape.record_call(regression, arguments, results.shape[1], CALLBACK_STEP)

    def sample_callback(
        self, read: Callable[..., Any], parameters: Any, result_count: int, arguments: Sequence[Value] = ()
    ) -> FloatArray:
        """(point, result): the numbers that `read` returns at those of a few `sample_points` where they are finite."""
        function, variables = self._wrap_callback(read, parameters, result_count)
        results = function(self.sample([*map(self, variables), *arguments], CALLBACK_SAMPLE_COUNT))
        return results[np.isfinite(results).all(axis=1)]

    def _wrap_callback(
        self, read: Callable[..., Any], parameters: Any, result_count: int
    ) -> tuple[BatchFunction, list[Any]]:
        """A function of the variables' values followed by the arguments of `read`, and those variables."""
        variables = [item for item in list_variables(parameters) if self(item) != item.value]

        def read_rows(rows: FloatArray) -> FloatArray:
            original_values, results = [variable.value for variable in variables], np.empty((len(rows), result_count))
            try:
                for row, result in zip(rows.tolist(), results, strict=True):
                    for variable, value in zip(variables, row, strict=False):
                        variable.value = value
                    result[:] = evaluate_or_nan(read, *row[len(variables) :])
            finally:
                for variable, value in zip(variables, original_values, strict=True):
                    variable.value = value
            return results

        return read_rows, variables

    def require_positive(self, value: Value) -> None:
        """Add a constraint without which refl1d cannot evaluate the model."""
        self._slacks.append(value)

    def finish(self) -> tuple[Program, Prior]:
        """Translate the priors, limits and constraints, and end the tape."""
        residuals, slacks = self._translate_prior() if self._has_parameters else ([], [])
        slack_slots = [slack.slot for slack in dict.fromkeys(slacks) if isinstance(slack, Node)]
        residual_slots = [self.tape.get_slot(residual) for residual in residuals]
        program = self.tape.build_program()
        return program, Prior(self._problem, self._space, program, residual_slots, slack_slots)

    def _translate_prior(self) -> tuple[list[Value], list[Value]]:
        self.select_model(compat.get_active_model_index(self._problem))
        residuals: list[Value] = []
        slacks = list(self._slacks)
        for parameter in compat.get_bounded_parameters(self._problem):
            if hasattr(parameter.prior, "std"):
                residuals.append((self(parameter) - parameter.prior.mean) / parameter.prior.std)
            low, high = parameter.prior.limits
            source = parameter
            while isinstance(source.slot, Parameter):
                source = source.slot
            # The bounds of a free parameter usually enforce its limits, and those of its aliases.
            bounds = source.prior.limits if id(source) in self._inputs else (-math.inf, math.inf)
            if low > bounds[0]:
                slacks.append(self(parameter) - low)
            if high < bounds[1]:
                slacks.append(high - self(parameter))
        for constraint in self._problem.constraints:
            excess = self(constraint.a) - self(constraint.b)
            slacks.append(excess if Comparisons(constraint.op).name in ("gt", "ge") else -excess)
        return residuals, slacks


def list_variables(parameters: Any) -> list[Any]:
    """The free and fixed parameters that hold the values of a nested structure of parameters and expressions."""
    return [item for item in unique(parameters) if isinstance(getattr(item, "slot", None), Variable)]


def find_constant(samples: FloatArray) -> float | None:
    """The value that all `samples` have to rounding, if there is one."""
    is_constant = len(samples) > 1 and np.ptp(samples) <= 1e-9 * np.abs(samples).max()
    return float(f"{samples.flat[0]:.10g}") if is_constant else None
