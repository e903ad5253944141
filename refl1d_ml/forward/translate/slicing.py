"""Chooses the slices of a graded layer, and records profiles on them."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import numpy as np
from refl1d.experiment import Experiment
from scipy.ndimage import convolve1d

from refl1d_ml import compat
from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.profiles import slices
from refl1d_ml.forward.profiles.slices import MIN_THICKNESS, Profile
from refl1d_ml.forward.tape.recorder import Node, Tape, Value, minimum
from refl1d_ml.forward.translate.expressions import ExpressionTranslator
from refl1d_ml.forward.translate.materials import translate_material
from refl1d_ml.forward.translate.slabs import Slab

# The phase max Q × slice thickness at refinement 0, and the limits of the slice count. Each level has 3 times as many.
COARSE_PHASE = 2.0
SLOPED_PHASE = math.pi / 2  # for a profile that may end with a slope, which slices represent less accurately
LATTICE_PHASE = 1.2  # for a lattice, whose first layers are depleted or enriched
MIN_COARSE_SLICES = 8
MAX_COARSE_SLICES = 400
FINE_PHASE, MAX_FINE_SLICES = 0.75, 24  # so few slices cost little, and resolve a sharp feature between fitted knots
RENDERED_STEPS_PER_SLICE = 4
END_TOLERANCE = 1e-3  # of a volume fraction, in refl1d's `merge_ends`
# Stored network cards depend on these two.
NOMINAL_PHASE = math.pi / 5
MAX_NOMINAL_SLICES = 400


class SliceMode(Enum):
    NOMINAL = auto()  # equal slices
    COARSE = auto()  # equal slices, between two of zero thickness that give rough interfaces their true contrast
    REFERENCE = auto()  # refl1d's slices, followed by slices of zero thickness


@dataclass(frozen=True)
class SliceGrid:
    mode: SliceMode
    count: int
    dz: float  # Å, refl1d's slice thickness

    @property
    def size(self) -> int:
        """The number of slices, with those at the ends of a coarse grid."""
        return self.count + 2 * (self.mode is SliceMode.COARSE)

    def get_render_step(self, thickness: float) -> float:
        """The slice thickness in Å at which the user's Python draws a layer of this thickness."""
        is_coarse = self.mode is SliceMode.COARSE
        return max(self.dz, is_coarse * thickness / (self.count * RENDERED_STEPS_PER_SLICE))

    def resample(self, widths: FloatArray, values: FloatArray) -> FloatArray:
        """From a staircase with `values` (quantity, step) to its means (quantity, size)."""
        if not len(widths):
            return np.zeros((len(values), self.size))
        heights = np.concatenate([[0], widths.cumsum()])
        step = self.dz if self.mode is SliceMode.REFERENCE else heights[-1] / self.count
        edges = np.minimum(step * np.arange(self.count + 1), heights[-1])
        edges[-1] = heights[-1]
        integrals = np.array(
            [np.interp(edges, heights, np.concatenate([[0], (widths * row).cumsum()])) for row in values]
        )
        steps = edges[1:] - edges[:-1]
        means = np.where(steps > 1e-6, (integrals[:, 1:] - integrals[:, :-1]) / np.maximum(steps, 1e-6), values[:, -1:])
        if self.mode is not SliceMode.COARSE:
            return means
        weights = np.array(slices.compute_filter(step / self.dz))
        return np.hstack([values[:, :1], convolve1d(means, weights, mode="nearest"), values[:, -1:]])


class Slicer:
    """For the graded layers of one experiment. `refinement=None` gives the nominal slices of `SlabMap`."""

    def __init__(self, experiment: Experiment, translator: ExpressionTranslator, refinement: int | None) -> None:
        self.translator, self.refinement = translator, refinement
        self.probe_cache, self.dz = compat.get_probe_cache(experiment), float(experiment.dz)
        self.is_used = False
        self.is_discontinuous = False  # whether a profile depends on the number of refl1d's slices
        self._probe = experiment.probe

    def translate_material(self, substance: Any) -> tuple[Value, Value]:
        return translate_material(substance, self.probe_cache, self.translator)

    def divide(
        self, thickness: Value, phase: float = COARSE_PHASE, is_shared: bool = False
    ) -> tuple[SliceGrid, list[Value]]:
        """The grid for the largest `thickness` within the ranges, and the thickness of each slice.

        A grid that `is_shared` suits every model, so that their layers can share a drawing.
        """
        self.is_used = True
        min_thickness, max_thickness = self.translator.estimate_bounds(thickness)
        is_shared &= self.refinement is not None
        max_phase = max_thickness * (self.translator.max_q if is_shared else np.abs(self._probe.Q).max())
        if self.refinement is None:
            count = math.ceil(min(max_thickness / self.dz, max_phase / NOMINAL_PHASE))
            grid = SliceGrid(SliceMode.NOMINAL, min(max(count, 2), MAX_NOMINAL_SLICES), self.dz)
            return grid, [thickness / grid.count] * grid.count
        count = math.ceil(max(max_phase / phase, min(max_phase / FINE_PHASE, MAX_FINE_SLICES), MIN_COARSE_SLICES))
        count = min(count, MAX_COARSE_SLICES) * 3**self.refinement
        reference_count = max(math.ceil((max_thickness + self.dz) / self.dz) - 1, 1)
        if reference_count > 1.25 * count:
            return SliceGrid(SliceMode.COARSE, count, self.dz), [0.0, *[thickness / count] * count, 0.0]
        heights = [index * self.dz for index in range(reference_count)]
        edges = [height if height <= min_thickness else minimum(height, thickness) for height in heights]
        widths = [upper - lower for lower, upper in pairwise([*edges, thickness])]
        return SliceGrid(SliceMode.REFERENCE, reference_count, self.dz), widths

    def record_profile(
        self, profile: Profile, grid: SliceGrid, thickness: Value, end_tolerance: float = 0.0
    ) -> list[Value]:
        """The value of each slice. `end_tolerance` is that of refl1d's `merge_ends`, if it applies that."""
        profile.dz = grid.dz
        is_constant = not any(isinstance(value, Node) for value in (thickness, *profile.arguments))
        tape = Tape() if is_constant else self.translator.tape
        # The width of the smoothing in slices sets the length of a filter.
        step = grid.dz if grid.mode is SliceMode.REFERENCE else (thickness + MIN_THICKNESS) / grid.count
        max_width = 0.0 if profile.sigma == 0 else self.translator.estimate_bounds(profile.sigma / step)[1]
        if grid.mode is SliceMode.COARSE:
            values = slices.record_coarse_slices(tape, profile, thickness, grid.count, grid.dz, max_width)
        else:
            values = slices.record_reference_slices(tape, profile, thickness, grid.count, grid.dz, max_width)
            values = slices.flatten_ends(tape, values, end_tolerance) if end_tolerance else values
        return list(tape.evaluate(np.zeros((1, 1)), values)[0].tolist()) if is_constant else values


def interpolate_values(fractions: list[Value], start: Value, stop: Value) -> list[Value]:
    difference = 0.0 if start == stop else stop - start
    return [start + difference * fraction for fraction in fractions]


def mix_materials(widths: list[Value], fractions: list[Value], base: Any, solute: Any, slicer: Slicer) -> list[Slab]:
    ends = zip(slicer.translate_material(base), slicer.translate_material(solute), strict=True)
    rhos, irhos = (interpolate_values(fractions, *pair) for pair in ends)
    return [Slab(width, 0.0, rho, irho) for width, rho, irho in zip(widths, rhos, irhos, strict=True)]
