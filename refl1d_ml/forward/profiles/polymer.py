"""The polymer volume fractions of refl1d's PolymerBrush and PolymerMushroom."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from scipy.ndimage import convolve1d

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.profiles.slices import Profile
from refl1d_ml.forward.tape.blocks import Segments, average_segments, gather
from refl1d_ml.forward.tape.recorder import Node, Tape, Value, erfc, erfcx, exp, is_positive, maximum, sign

MIN_MUSHROOM_DELTA = 1e-5  # the formula is 0 / 0 at delta = 0
MIN_LENGTH = 1e-9  # Å
# Coarse slices average parabolas through the ends and the middle of these segments.
BRUSH_KNOTS = (0.0, 0.18, 0.36, 0.54, 0.7, 0.84, 0.94, 0.985, 1.0)  # of the length; a power below 1 is singular at 1
MUSHROOM_KNOTS = (0.0, 0.15, 0.35, 0.6, 0.9, 1.25, 1.65, 2.1, 2.6, 3.2, 4.0)  # in radii of gyration


def _interpolate_parabolas(
    function: Callable[[float], Value], knots: Sequence[float], start: Value, scale: Value
) -> Segments:
    """`function` of (x - start) / scale between the knots, and constant outside them."""
    inverse = 1 / scale
    segments: Segments = [(start - 1, [function(knots[0])])]
    for lower, upper in pairwise(knots):
        first, middle, last = function(lower), function((lower + upper) / 2), function(upper)
        rise, curvature = middle - first, (last - middle) - (middle - first)
        slope = (2 * rise - curvature) / (upper - lower) * inverse
        terms = [first, slope, curvature * (2 / (upper - lower) ** 2) * (inverse * inverse)]
        segments.append((start + scale * lower, terms))
    return [*segments, (start + scale * knots[-1], [function(knots[-1])])]


class Brush(Profile):
    def __init__(self, base_vf: Value, base: Value, length: Value, power: Value, sigma: Value) -> None:
        self.arguments, self.sigma = (base_vf, base, length, power, sigma), sigma

    def sample(self, tape: Tape, heights: list[Value], thickness: Value) -> list[Value]:
        base_vf, base, length, power = tape.isolate(self.arguments[:4])
        positions = (maximum((height - base) / (length + MIN_LENGTH), 0.0) for height in heights)
        return [0.01 * base_vf * maximum(1 - x * x, 0.0) ** power for x in positions]

    def average(self, tape: Tape, count: int, thickness: Value) -> list[Value]:
        base_vf, base, length, power = tape.isolate(self.arguments[:4])

        def compute_fraction(x: float) -> Value:
            return 0.01 * base_vf * (1 - x * x) ** power

        segments = _interpolate_parabolas(compute_fraction, BRUSH_KNOTS, base / thickness, (length + 1e-3) / thickness)
        return average_segments(tape, segments, count)


class Mushroom(Profile):
    """A layer that is thinner than 3 sigma gives NaN, as refl1d raises an exception."""

    def __init__(self, dz: float, delta: Value, vf: Value, sigma: Value) -> None:
        self._dz, self.arguments, self.sigma = dz, (delta, vf, sigma), sigma

    def sample(self, tape: Tape, heights: list[Value], thickness: Value) -> list[Value]:
        function, base, radius = self._prepare(tape, thickness)
        values = [function(maximum((height - base) / radius, 0.0)) for height in heights]
        # The slices below `base` have the value of the first one above it.
        first_index = sum((is_positive(base - height) for height in heights), 0.0)
        return gather(tape, values, [maximum(index, first_index) for index in range(len(heights))])

    def average(self, tape: Tape, count: int, thickness: Value) -> list[Value]:
        function, base, radius = self._prepare(tape, thickness)
        segments = _interpolate_parabolas(function, MUSHROOM_KNOTS, base / thickness, radius / thickness)
        # The base has the value at the center of refl1d's next slice. For a fitted sigma, take its mean distance.
        distance = self._dz / 2 if isinstance(base, Node) else (self._dz / 2 - base) % self._dz
        segments[0] = segments[0][0], [function(distance / radius)]
        return average_segments(tape, segments, count)

    def _prepare(self, tape: Tape, thickness: Value) -> tuple[Callable[[Value], Value], Value, Value]:
        """The fraction as a function of (height - base) / radius, and base and the radius of gyration in Å."""
        delta, vf, sigma, thickness = tape.isolate([*self.arguments, thickness])
        delta = sign(delta) * maximum(abs(delta), MIN_MUSHROOM_DELTA)
        radius = (thickness - 3 * sigma) / 4
        validity = tape.record_block([radius])[0] ** 0.5  # NaN if it is negative
        scale = vf / (2 * delta * erfcx(2 * delta)) * (validity / validity)

        def compute_fraction(x: Value) -> Value:
            tail = (0.25 - delta * (x + 2 * delta)) * erfcx(2 * delta + x) + delta / math.sqrt(math.pi)
            value = erfc(x / 2) - erfc(x) - erfcx(2 * delta + x / 2) * exp(x * x / -4)
            return scale * (value + 4 * tail * exp(-(x * x)))

        return compute_fraction, 3 * sigma, radius


@np.errstate(all="ignore")
def compute_nominal_brush(arguments: FloatArray, count: int) -> FloatArray:
    """(batch, count) on equal slices, from (batch, 6): thickness, base_vf, base, length, power and sigma.

    These are the nominal slices of `SlabMap`. Stored network cards have checksums of their values.
    """
    thickness, base_vf, base, length, power, sigma = arguments.T[:, :, None]
    step, indices = thickness / count, np.arange(count)
    # The slice at the end of the brush counts in part, so that the profile is continuous in its length.
    coverage = np.where(step > 0, np.clip((base + length) / step - indices, 0, 1), 1)
    centers = (indices + 0.5 * coverage) * step
    shapes = np.where(centers > base, np.fmax(1 - ((centers - base) / length) ** 2, 0) ** power, 1)
    profiles = 0.01 * base_vf * coverage * shapes
    for profile, width in zip(profiles, (sigma / step)[:, 0], strict=True):
        if 0 < width < np.inf:
            radius = int(min(3 * width + 0.5, 4 * count + 100))
            weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / width) ** 2)
            profile[:] = convolve1d(profile, weights / weights.sum(), mode="nearest")
    return np.asarray(profiles)
