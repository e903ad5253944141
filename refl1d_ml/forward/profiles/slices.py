"""Records a profile on refl1d's slices, or on coarser ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from refl1d_ml.forward.tape import blocks
from refl1d_ml.forward.tape.recorder import Node, Tape, Value, ceil, exp, is_positive, maximum, minimum

MIN_THICKNESS = 1e-9  # Å, added to a thickness before dividing by it
SMOOTHING_CUTOFF = 3  # refl1d truncates its Gaussian at this many σ,
TRUNCATED_WIDTH = 0.9866  # which reduces the standard deviation by this factor


class Profile(ABC):
    """A quantity as a function of the height in a layer, before a convolution with a Gaussian."""

    arguments: Sequence[Value]  # all that it depends on, except the layer's thickness
    sigma: Value = 0.0  # Å, of the Gaussian
    dz = 0.0  # Å, of refl1d's slices; set before it is recorded
    is_clipped = False  # to the range from 0 to 1

    @abstractmethod
    def sample(self, tape: Tape, heights: list[Value], thickness: Value) -> list[Value]:
        """At increasing `heights` in Å."""

    @abstractmethod
    def average(self, tape: Tape, count: int, thickness: Value) -> list[Value]:
        """The means over `count` equal slices."""


def record_reference_slices(
    tape: Tape, profile: Profile, thickness: Value, count: int, dz: float, max_width: float
) -> list[Value]:
    """As refl1d: all slices but the last are `dz` thick. The value of the last is repeated to give `count` values.

    `max_width` is the largest σ / dz within the ranges.
    """
    last_index = maximum(ceil((thickness + dz) / dz) - 2, 0.0)
    last_center = 0.5 * (last_index * dz + thickness)
    heights = [minimum((index + 0.5) * dz, last_center) for index in range(count)]
    values = _clip_values(profile, profile.sample(tape, heights, thickness + MIN_THICKNESS))
    if not (radius := min(int(SMOOTHING_CUTOFF * max_width + 1e-9), 4 * count + 100)):
        return values
    # refl1d does not smooth fewer than three slices.
    cutoff = is_positive(last_index - 1.5) * (SMOOTHING_CUTOFF * profile.sigma / dz)
    weights = _compute_gaussian(profile.sigma / dz, radius)
    weights = [weight * (1 - is_positive(offset - cutoff)) for offset, weight in enumerate(weights)]
    values = blocks.convolve(tape, values, _mirror_weights(_normalize_weights(weights)))
    if isinstance(thickness, Node):
        return blocks.gather(tape, values, [minimum(index, last_index) for index in range(count)])
    return values


def flatten_ends(tape: Tape, values: list[Value], tolerance: float) -> list[Value]:
    """As refl1d's `merge_ends`: each end of a profile is constant until it has changed by `tolerance`."""
    leading_count, trailing_count = blocks.count_constant_ends(tape, values, tolerance)
    last = len(values) - 1
    indices = [
        is_positive(index + 0.5 - leading_count) * (index + (last - index) * is_positive(trailing_count - last + index))
        for index in range(len(values))
    ]
    return blocks.gather(tape, values, indices)


def record_coarse_slices(
    tape: Tape, profile: Profile, thickness: Value, count: int, dz: float, max_width: float
) -> list[Value]:
    """`count` + 2 values: that of refl1d's first slice, those of equal slices, and that of refl1d's last slice.

    `max_width` is the largest σ within the ranges, in slices.
    """
    thickness += MIN_THICKNESS
    radius = min(math.ceil(SMOOTHING_CUTOFF * max_width), count)
    weights = compute_filter(thickness / (count * dz), TRUNCATED_WIDTH * count * profile.sigma / thickness, radius)
    values = blocks.convolve(tape, profile.average(tape, count, thickness), weights, profile.is_clipped)
    if radius:
        return [values[0], *values, values[-1]]
    margin = 0.5 * minimum(dz, thickness)
    first, last = _clip_values(profile, profile.sample(tape, [margin, thickness - margin], thickness))
    return [first, *values, last]


def compute_filter(step: Value, width: Value = 0.0, radius: int = 0) -> list[Value]:
    """The weights that turn the means of slices into the staircase with the same reflectivity as refl1d's.

    A slice is `step` times as thick as refl1d's. Averaging and the staircase each attenuate the amplitude by
    sinc(Q h / 2), where h is the slice thickness. Second and fourth differences compensate for that, except for the
    part that refl1d's own slices have. The filter includes a Gaussian of `width` slices, truncated at `radius`.
    """
    gain = maximum(1 / 12 - 1 / (24 * step * step + 1e-9), 0.0)
    fourth = 2.5 * gain * gain  # above the Taylor coefficient of 1.6, which minimizes the error up to Q h = 2
    gaussian = _normalize_weights(_compute_gaussian(width, radius))
    if radius:
        # A sampled Gaussian that is narrower than a slice has too little variance.
        variance = sum((2.0 * offset**2 * weight for offset, weight in enumerate(gaussian)), 0.0)
        gain = maximum(gain + 0.5 * (variance - width * width), -0.25)
    differences = _mirror_weights([1 + 2 * gain + 6 * fourth, -gain - 4 * fourth, fourth])
    padded: list[Value] = [*_mirror_weights(gaussian), 0.0, 0.0, 0.0, 0.0]  # negative indices also reach the zeros
    return _mirror_weights(
        [
            sum((weight * padded[radius + offset + shift - 2] for shift, weight in enumerate(differences)), 0.0)
            for offset in range(radius + 3)
        ]
    )


def _clip_values(profile: Profile, values: list[Value]) -> list[Value]:
    return [minimum(maximum(value, 0.0), 1.0) for value in values] if profile.is_clipped else values


def _compute_gaussian(width: Value, radius: int) -> list[Value]:
    """At the offsets from 0 to `radius`."""
    return [1.0, *(exp(offset**2 * (-0.5 / (width * width + 1e-12))) for offset in range(1, radius + 1))]


def _normalize_weights(weights: list[Value]) -> list[Value]:
    """So that the mirrored weights have a sum of 1."""
    total = 2 * sum(weights[1:], 0.0) + weights[0]
    return [weight / total for weight in weights]


def _mirror_weights(weights: list[Value]) -> list[Value]:
    return [*weights[:0:-1], *weights]
