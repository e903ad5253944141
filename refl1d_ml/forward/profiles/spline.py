"""The monotone cubic spline of refl1d's free-form layers."""

from functools import cached_property
from itertools import pairwise

from refl1d_ml.forward.profiles.slices import Profile
from refl1d_ml.forward.tape.blocks import Segments, average_segments, evaluate_segments
from refl1d_ml.forward.tape.recorder import Tape, Value, is_positive, maximum, minimum

MIN_KNOT_SPACING = 1e-12  # of the thickness


def sort_values(values: list[Value]) -> list[Value]:
    """A sorting network. refl1d sorts the positions of the knots without their values."""
    values = list(values)
    for stop in range(1, len(values)):
        for index in range(stop, 0, -1):
            pair = values[index - 1 : index + 1]
            values[index - 1 : index + 1] = minimum(*pair), maximum(*pair)
    return values


class Spline(Profile):
    """As `bumps.mono.monospline`, through `values` at `positions` that increase from 0 to 1."""

    def __init__(self, positions: list[Value], values: list[Value], is_clipped: bool = False) -> None:
        self._positions, self._values, self.is_clipped = positions, values, is_clipped
        self.arguments = [*positions, *values]

    def sample(self, tape: Tape, heights: list[Value], thickness: Value) -> list[Value]:
        return evaluate_segments(tape, self._segments, [height / thickness for height in heights])

    def average(self, tape: Tape, count: int, thickness: Value) -> list[Value]:
        return average_segments(tape, self._segments, count)

    @cached_property
    def _segments(self) -> Segments:
        widths = [maximum(upper - lower, MIN_KNOT_SPACING) for lower, upper in pairwise(self._positions)]
        secants = [
            (upper - lower) / width for (lower, upper), width in zip(pairwise(self._values), widths, strict=True)
        ]
        slopes = _limit_slopes(secants)
        segments: Segments = []
        for index, (width, secant) in enumerate(zip(widths, secants, strict=True)):
            lower_excess = slopes[index] - secant
            total_excess = lower_excess + (slopes[index + 1] - secant)
            higher_terms = -(total_excess + lower_excess) / width, total_excess / (width * width)
            segments.append((self._positions[index], [self._values[index], slopes[index], *higher_terms]))
        return segments


def _limit_slopes(secants: list[Value]) -> list[Value]:
    """The slope at each knot, by the method of Fritsch and Carlson. As in bumps, the later of two limits applies."""
    means = [0.5 * (lower + upper) for lower, upper in pairwise([0.0, *secants, 0.0])]
    factors: list[Value] = [0.0]
    for secant, (lower, upper) in zip(secants, pairwise(means), strict=True):
        lower_squared, upper_squared = lower * lower, upper * upper
        factor = 3 * abs(secant) * (lower_squared + upper_squared + 1e-60) ** -0.5
        factor *= is_positive(minimum(lower_squared, upper_squared))
        factors[-1] += is_positive(1 - factor) * (factor - factors[-1])
        factors.append(minimum(factor, 1.0))
    return [*(mean * factor for mean, factor in zip(means, factors[:-1], strict=False)), 0.0]
