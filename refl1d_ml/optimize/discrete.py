"""Local fits at other values of integer parameters, which have no derivative."""

from collections.abc import Iterator

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import StopCallback
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.optimize.levenberg_marquardt import StagePreset, minimize_batch

_DISTANCES = np.unique(np.round(np.geomspace(1, 1000, 24)))
_OFFSETS = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES])


def iter_discrete_profiles(
    evaluator: Evaluator, point: FloatArray, transform: ResidualTransform, should_stop: StopCallback
) -> Iterator[tuple[int, FloatArray, FloatArray]]:
    """For each integer parameter: its index, and the minima (value, coordinate) and costs at ascending values of it."""
    space = evaluator.space
    for index in np.flatnonzero(space.discrete).tolist():
        values = np.tile(space.denormalize(point), (len(_OFFSETS), 1))
        values[:, index] += _OFFSETS
        low, high = space.limits[:, index]
        starts = space.normalize(values[(low <= values[:, index]) & (values[:, index] <= high)])
        stage = StagePreset.NEARBY.make_stage(transform)
        yield index, *minimize_batch(evaluator, starts, [stage], space.get_bounds(), should_stop)
