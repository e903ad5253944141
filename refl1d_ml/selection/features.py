"""What the posterior SLD profiles of all good models have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.datasets import get_component_experiments
from refl1d_ml.forward.parameter_space import preserve_parameter_values
from refl1d_ml.plots.comparison import ProfileBand
from refl1d_ml.plots.records import Profile, read_profiles

DRAW_COUNT = 40  # for each good model
AGREEMENT_TOLERANCE = 0.15  # of the profile's range of SLD
MAX_STEPS = 8
_GRID_SIZE = 1200
_MIN_CONTRAST = 0.3  # between the media, in 1e-6/Å², for its sign to tell a stack's order
_MIN_STEP_SLOPE = 0.02  # of the steepest


@dataclass(frozen=True, eq=False)
class ProfileDraws:
    """The nuclear profiles of a model's first sample: the best fit, and then posterior draws."""

    profiles: tuple[Profile, ...]
    thicknesses: FloatArray  # (draw,) between the two media, for more draws than the profiles

    @classmethod
    def from_values(cls, problem: Any, values: FloatArray) -> Self:
        """`values` is (draw, parameter)."""
        profiles, thicknesses = list[Profile](), []
        with preserve_parameter_values(problem):
            for row in values:
                problem.setp(row)
                profiles += read_profiles(problem)[:1] if len(profiles) <= DRAW_COUNT else []
                sample = get_component_experiments(next(iter(problem.models)))[0].sample
                thicknesses.append(sample.thickness.value - sample[0].thickness.value - sample[-1].thickness.value)
        return cls(tuple(profiles), np.array(thicknesses))


def align_profile(profile: Profile, reference: Profile) -> Profile:
    """Shifted in z to match `reference` by least squares. A faint first layer moves the origin, but not R."""
    if (profile.sld[-1] - profile.sld[0]) * (reference.sld[-1] - reference.sld[0]) < -(_MIN_CONTRAST**2):
        profile = replace(profile, z=-profile.z[::-1], sld=profile.sld[::-1])  # its stack starts at the other medium
    low, high = min(profile.z[0], reference.z[0]), max(profile.z[-1], reference.z[-1])
    z, step = np.linspace(low, high, _GRID_SIZE, retstep=True)
    slopes = [np.diff(np.interp(z, item.z, item.sld)) for item in (reference, profile)]
    if not all(slope.any() for slope in slopes):
        return profile
    # Up to a constant, the squared difference at each lag is Σ correlation[k] |k − lag|. The correlation's own maximum
    # would match the two sharpest interfaces, whichever they are.
    sums = np.cumsum(np.correlate(slopes[0], slopes[1], mode="full"))
    lag = np.argmin(2 * (np.cumsum(sums) - sums) - sums[-1] * np.arange(len(sums))) - (len(slopes[1]) - 1)
    return replace(profile, z=profile.z + lag * step)


def find_shared_features(models: Sequence[ProfileDraws]) -> tuple[ProfileBand, list[str]]:
    """The envelope of the 95% bands of `models`, and sentences about the regions of the first model's best profile."""
    reference = models[0].profiles[0]
    # The first model's draws share its origin. Shifting one could pass the ambient medium off as a layer.
    aligned = [
        models[0].profiles,
        *([align_profile(item, reference) for item in model.profiles] for model in models[1:]),
    ]
    ends = [end for profiles in aligned for end in (profiles[0].z[0], profiles[0].z[-1])]
    z = np.linspace(min(ends), max(ends), _GRID_SIZE)
    slds = [np.array([np.interp(z, item.z, item.sld) for item in profiles]) for profiles in aligned]
    band = ProfileBand(z, *compute_envelope(slds))
    features = []
    slopes = np.abs(np.gradient(slds[0][0])).round(12)
    is_step = (slopes[1:-1] > slopes[:-2]) & (slopes[1:-1] >= slopes[2:])
    steps = _merge_steps(1 + np.flatnonzero(is_step & (slopes[1:-1] > _MIN_STEP_SLOPE * slopes.max())), slopes)
    edges = [0, *((start + stop) // 2 for start, stop in pairwise(steps)), len(z) - 1]
    for index, step in enumerate(steps[:MAX_STEPS]):
        if index:
            features.append(_describe_region(band, steps[index - 1], step, np.ptp(slds[0][0])))
        changes = [values[:, edges[index + 1]] - values[:, edges[index]] for values in slds]
        features.append(_describe_step(z[step], changes))
    return band, features + [f"{len(steps) - MAX_STEPS} more interfaces follow."] * (len(steps) > MAX_STEPS)


def _describe_step(z: float, changes: Sequence[FloatArray]) -> str:
    """`changes` has each model's differences in SLD between the middles of the regions on either side."""
    sign = np.sign(changes[0][0])
    smallest, largest = compute_envelope([sign * values for values in changes])
    verb = "rise" if sign > 0 else "fall"
    if smallest < abs(changes[0][0]) / 3:
        return f"Not shared: the {verb} of the SLD at z = {z:z.0f} Å."
    return f"Shared: the SLD {verb}s by {smallest:.2f} to {largest:.2f} around z = {z:z.0f} Å."


def _describe_region(band: ProfileBand, start: int, stop: int, sld_range: float) -> str:
    inner = slice((3 * start + stop) // 4, (start + 3 * stop) // 4 + 1)
    center = (start + stop) // 2
    region = f"from z = {band.z[start]:z.0f} to {band.z[stop]:z.0f} Å"
    if (band.high - band.low)[inner].max() <= AGREEMENT_TOLERANCE * sld_range:
        return f"Shared: the SLD {region} is {band.low[center]:z.2f} to {band.high[center]:z.2f}."
    return f"Not shared: the SLD {region} varies from {band.low[inner].min():z.2f} to {band.high[inner].max():z.2f}."


def _merge_steps(indices: Any, slopes: FloatArray) -> list[int]:
    """Keep the maxima of the slope that a real dip separates. Interpolation adds small ones."""
    steps: list[int] = []
    for index in indices.tolist():
        if steps and slopes[steps[-1] : index].min() > 0.8 * min(slopes[steps[-1]], slopes[index]):
            steps[-1] = max(steps[-1], index, key=slopes.__getitem__)
        else:
            steps.append(index)
    return steps


def compute_envelope(draws: Sequence[FloatArray]) -> tuple[FloatArray, FloatArray]:
    """Over the central 95% of each array (draw, ...), and its first entry."""
    limits = np.concatenate([[*np.percentile(values, [2.5, 97.5], axis=0), values[0]] for values in draws])
    return limits.min(axis=0), limits.max(axis=0)
