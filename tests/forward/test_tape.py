"""The tape's operations against NumPy."""

import numpy as np
import pytest
from scipy import special

from refl1d_ml.forward.tape import blocks, interpreter, recorder

POINTS = np.random.default_rng(0).uniform(0.05, 0.95, (50, 2))
# Each expression as a function of a module with NumPy's names, x from -2 to 2, and y from 0.5 to 3.5.
EXPRESSIONS = {
    "affine": lambda m, x, y: 3 - (2 * x + 1) / 4,
    "add": lambda m, x, y: x - y + x,
    "multiply": lambda m, x, y: x * y * x,
    "divide": lambda m, x, y: x / y + 2 / y,
    "power": lambda m, x, y: y**x + x**2 + 2**x,
    "arctan2": lambda m, x, y: m.arctan2(y, x) + m.arctan2(x, 1.0),
    "maximum": lambda m, x, y: m.maximum(x, y - 2) + m.minimum(x, 0.5) * abs(x),
    "exp": lambda m, x, y: m.exp(x * y),
    "log": lambda m, x, y: m.log(y),
    "sin": lambda m, x, y: m.sin(x) * m.cos(y),
    "floor": lambda m, x, y: m.floor(x) * y,
    "step": lambda m, x, y: m.sign(x) * y,
}
# Each as a function of a tape, x and y, with the same function of arrays.
OTHER_EXPRESSIONS = {
    "erfc": (lambda _, x, y: recorder.erfc(x) * y, lambda x, y: special.erfc(x) * y),
    "erfcx": (lambda _, x, y: recorder.erfcx(x + 12 * y - 6), lambda x, y: special.erfcx(x + 12 * y - 6)),
    "gather": (
        lambda tape, x, y: blocks.gather(tape, [y, recorder.log(x)], [recorder.is_positive(x)])[0],
        lambda x, y: np.where(x > 0, np.log(abs(x)), y),
    ),
    "find": (
        lambda tape, x, y: y * sum(blocks.count_constant_ends(tape, [0.0, x, 5.0, 3.0, 3.5], 1.0)),
        lambda x, y: y * (3 + (abs(x) <= 1)),
    ),
    "dot": (lambda tape, x, y: blocks.dot(tape, [x, x * y, 3.0], [y, 2.0, y]), lambda x, y: 3 * x * y + 3 * y),
    "convolution": (
        lambda tape, x, y: blocks.convolve(tape, [x, x * y, 3.0], [y, 2.0, y])[0],
        lambda x, y: x * y + 2 * x + x * y * y,
    ),
    "clipped convolution": (
        lambda tape, x, y: blocks.convolve(tape, [x / 2] * 18 + [x], [y, 2.0, y], is_clipped=True)[-1],
        lambda x, y: y * np.clip(x / 2, 0, 1) + (2 + y) * np.clip(x, 0, 1),
    ),
    "piecewise": (
        lambda tape, x, y: blocks.evaluate_segments(tape, [(-2.0, [y]), (y - 2, [1.0, 0.0, y])], [x])[0],
        lambda x, y: np.where(x < y - 2, y, 1 + y * (x - y + 2) ** 2),
    ),
    "means": (
        lambda tape, x, y: blocks.average_segments(tape, [(-3.0, [y]), (x, [1.0, x, 2.0, y])], 2)[1],
        lambda x, y: 2 * (integrate_step_and_cubic(x, y, 1.0) - integrate_step_and_cubic(x, y, 0.5)),
    ),
}


def integrate_step_and_cubic(x, y, stop):
    t = np.maximum(stop - x, 0)
    return y * np.minimum(stop, x) + t + x * t**2 / 2 + 2 * t**3 / 3 + y * t**4 / 4


def record_inputs():
    tape = recorder.Tape()
    return tape, tape.record_input(0, -2.0, 4.0), tape.record_input(1, 0.5, 3.0)


def assert_matches(tape, node, function):
    def evaluate(points):
        return function(4 * points[:, 0] - 2, 3 * points[:, 1] + 0.5)

    program = tape.build_program()
    values, (tangents, _, _) = program.run(POINTS, derivatives=True)
    np.testing.assert_allclose(values[:, node.slot], evaluate(POINTS), rtol=1e-12)
    np.testing.assert_array_equal(program.run(POINTS)[0], values)
    gradients = np.transpose([(evaluate(POINTS + step) - evaluate(POINTS - step)) / 2e-7 for step in 1e-7 * np.eye(2)])
    np.testing.assert_allclose(tangents[:, program.find_tangents([node.slot], 2)[0]], gradients, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_derivatives_match_numpy(name):
    tape, x, y = record_inputs()
    assert_matches(tape, EXPRESSIONS[name](recorder, x, y), lambda x, y: EXPRESSIONS[name](np, x, y))


@pytest.mark.parametrize("name", OTHER_EXPRESSIONS)
def test_special_functions_and_block_operations_match_numpy(name):
    tape, x, y = record_inputs()
    record, expected = OTHER_EXPRESSIONS[name]
    assert_matches(tape, record(tape, x, y), expected)


def test_expressions_cover_every_opcode():
    tape, x, y = record_inputs()
    for expression in EXPRESSIONS.values():
        expression(recorder, x, y)
    for record, _ in OTHER_EXPRESSIONS.values():
        record(tape, x, y)
    assert set(tape.build_program().operations["code"]) == set(range(interpreter.KERNEL + 1))


def test_call_is_differentiated_through_its_arguments():
    tape, x, y = record_inputs()
    first, second = tape.record_call(np.tanh, [x * y, y], 2, 1e-8)
    assert_matches(tape, first * second + x, lambda x, y: np.tanh(x * y) * np.tanh(y) + x)


def test_call_runs_once_and_only_for_slots_that_depend_on_it():
    batch_sizes = []

    def function(arguments):
        batch_sizes.append(len(arguments))
        return arguments

    tape, x, y = record_inputs()
    (result,) = tape.record_call(function, [x], 1, 1e-7)
    assert tape.record_call(function, [x], 1, 1e-7) == [result]
    independent, dependent = x * y, result * y
    tape.build_program().run(POINTS, slots=[independent.slot])
    assert batch_sizes == []
    tape.build_program().run(POINTS, derivatives=True, slots=[dependent.slot])
    assert sum(batch_sizes) == 2 * len(POINTS)


def test_constants_fold_and_equal_expressions_share_a_node():
    _, x, y = record_inputs()
    assert 0 * x + recorder.exp(0.0) == 1.0
    assert recorder.sin(x * y) is recorder.sin(x * y)
    assert 2 * (x / 2) is x
    assert recorder.select(1.0, x, y) is x
    assert recorder.select(recorder.is_positive(x), y, y) is y
