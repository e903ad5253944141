"""The volume fraction of refl1d's EndTetheredPolymer, from `lattice_solver`."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise, product

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.profiles import lattice_solver
from refl1d_ml.forward.profiles.slices import Profile
from refl1d_ml.forward.profiles.surrogate import DEGREES, record_surrogate
from refl1d_ml.forward.tape.blocks import Segments, average_segments, evaluate_segments
from refl1d_ml.forward.tape.program import Program
from refl1d_ml.forward.tape.recorder import Node, Tape, Value

MIN_SURROGATE_FRACTION = 1e-5  # a surrogate ends with the last layer that differs from the bulk by this


class TetheredChains(Profile):
    """`solution` is as from `solve_lattice`, whose layers refl1d stretches and interpolates linearly."""

    def __init__(self, solution: list[Value], layer_thickness: Value) -> None:
        self.arguments = [*solution, layer_thickness]
        self._fractions, self._spacing = solution[1:], layer_thickness * (1 + solution[0])

    def sample(self, tape: Tape, heights: list[Value], thickness: Value) -> list[Value]:
        inverse = 1 / self._spacing
        return evaluate_segments(tape, self._list_segments(1.0), [height * inverse for height in heights])

    def average(self, tape: Tape, count: int, thickness: Value) -> list[Value]:
        return average_segments(tape, self._list_segments(self._spacing / thickness), count)

    def _list_segments(self, spacing: Value) -> Segments:
        inverse, pairs = 1 / spacing, pairwise([*self._fractions, self._fractions[-1]])
        return [(index * spacing, [lower, (upper - lower) * inverse]) for index, (lower, upper) in enumerate(pairs)]


def record_solution(
    tape: Tape, arguments: Sequence[Value], layer_count: int, is_rounded: bool, cost: float = 0.0
) -> list[Value]:
    """The results of `solve_lattice` for the first `layer_count` layers. `cost` is from `estimate_cost`."""
    count = 1 + min(layer_count, lattice_solver.MAX_LAYER_COUNT)
    if not any(isinstance(value, Node) for value in arguments):
        return list(compute_solutions(np.array([arguments]), is_rounded)[0, :count].tolist())
    tape.kernel_costs[tuple(arguments)] = cost
    return tape.record_kernel(lattice_solver.solve_lattice, arguments, (), count, is_rounded)


def record_approximate_solution(
    tape: Tape, arguments: Sequence[Value], samples: FloatArray, layer_count: int
) -> list[Value]:
    """A polynomial, if one is accurate over `samples` (point, argument). A fitted length is not rounded."""
    free = [index for index, value in enumerate(arguments) if isinstance(value, Node)]
    is_rounded = lattice_solver.LENGTH not in free

    def compute_rows(rows: FloatArray) -> FloatArray:
        all_arguments = np.tile(samples[0], (len(rows), 1))
        all_arguments[:, free] = rows
        return compute_solutions(all_arguments, is_rounded)[:, : 1 + layer_count]

    if len(free) in DEGREES and np.isfinite(bounds := np.array([samples.min(axis=0), samples.max(axis=0)])).all():
        fractions = compute_rows(np.array(list(product(*bounds.T[free]))))[:, 1:]
        if np.isfinite(fractions).all():
            is_graded = (np.abs(fractions - fractions[:, -1:]) > MIN_SURROGATE_FRACTION).any(axis=0)
            count, nodes = len(np.trim_zeros(is_graded, "b")) + 3, [arguments[index] for index in free]
            if solution := record_surrogate(tape, lambda rows: compute_rows(rows)[:, :count], nodes, bounds[:, free]):
                return solution
    return record_solution(tape, arguments, layer_count, is_rounded, estimate_cost(samples))


def estimate_cost(samples: FloatArray) -> float:
    """The median time of a solution for `samples` (point, argument), in about 1 µs: four Jacobians."""
    _, _, dispersity, grafting, _, length = np.abs(np.nan_to_num(samples, posinf=0, neginf=0).T)
    spread = np.sqrt(np.abs(dispersity - 1))
    size = length * np.cbrt(np.minimum(grafting, 1)) * (0.6 + spread) + 2 * np.sqrt(length)
    return float(np.median(1.3e-3 * length * (1 + 8 * spread) * size**2))


def compute_solutions(arguments: FloatArray, is_rounded: bool = True) -> FloatArray:
    """(point, 1 + layer) from (point, argument), as in `solve_lattice`."""
    return _build_program(is_rounded).run(arguments)[0][:, -1 - lattice_solver.MAX_LAYER_COUNT :]


@cache
def _build_program(is_rounded: bool) -> Program:
    tape = Tape()
    arguments = [tape.record_input(index, 0.0, 1.0) for index in range(lattice_solver.ARGUMENT_COUNT)]
    record_solution(tape, arguments, lattice_solver.MAX_LAYER_COUNT, is_rounded)
    return tape.build_program()
