"""A calculation grid that is dense enough to integrate a probe's resolution.

refl1d convolves the linear interpolant of R between the measured Q points, which aliases the fringes of thick films.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from refl1d.probe.probe import OversampledRegion

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import update_calculation_grid
from refl1d_ml.errors import InputError

DEFAULT_MAX_THICKNESS = 10_000.0  # Å
MAX_NODES = 50_000
_SUPPORT_SIGMAS = 3.8  # refl1d truncates the Gaussian at 3.7σ
_STEPS_PER_SIGMA = 5  # interpolation then widens the resolution by 0.3%
_MAX_STEPS_PER_SIGMA = 64  # an aliased node then has too little weight to matter
_MIN_PHASE_STEP = 0.2  # radians of the finest fringe; a smaller step gains nothing, however narrow the resolution
_MIN_THICKNESS = 2000.0  # Å; resolves the critical edge of any sample
_MAX_CRITICAL_Q = 0.035  # 1/Å; X-ray edges beyond it are rounded by absorption
_REFRACTION_FACTOR = 5  # by which fringes are denser just above a critical edge
_MIN_Q = 1e-5  # 1/Å: refl1d reverses the sample at negative Q


def list_components(probe: Any) -> list[Any]:
    """The probes of one curve each."""
    return [part for part in getattr(probe, "xs", None) or getattr(probe, "probes", [probe]) if part is not None]


def oversample_probe(probe: Any, max_thickness: float = DEFAULT_MAX_THICKNESS) -> None:
    """Make any refl1d probe integrate its resolution to about 0.3% rms for samples up to `max_thickness` in Å."""
    if not 0 < max_thickness < np.inf:
        raise InputError(f"max_thickness must be positive and finite; got {max_thickness!r}.")
    components = list_components(probe)
    scale = getattr(components[0], "resolution_scale", None)
    scales = (1.0, 1.0) if scale is None else scale.bounds or (scale.value, scale.value)
    # refl1d evaluates all components on the union of their grids, so one grid serves them all.
    q, dq = np.hstack([np.broadcast_arrays(getattr(part, "Qo", part.Q), part.dQ) for part in components])
    regions = [
        OversampledRegion(sign * start, sign * stop, count)
        for sign in (1, -1)
        for start, stop, count in _plan_regions(sign * q, scales[0] * dq, scales[1] * dq, max_thickness)
    ]
    for component in components:
        component.critical_edge = _keep_grid
    owner = probe if probe.polarized else components[0]
    owner.oversampled_regions = regions
    update_calculation_grid(owner)


def _keep_grid(*arguments: Any, **options: Any) -> None:
    """Replaces a probe's `critical_edge`, which would raise or discard this grid. The grid resolves every edge."""


def _plan_regions(
    q: FloatArray, dq: FloatArray, max_dq: FloatArray, max_thickness: float
) -> list[tuple[float, float, int]]:
    """(start, stop, node count) of uniform grids that cover each point with q > 0 at widths from dq > 0 to max_dq."""
    is_smeared = (q > _MIN_Q) & (dq > 0)
    if not is_smeared.any():
        return []
    q, dq, max_dq = q[is_smeared], dq[is_smeared], max_dq[is_smeared]
    thickness = max(max_thickness, _MIN_THICKNESS) * np.where(q < _MAX_CRITICAL_Q, _REFRACTION_FACTOR, 1)
    # A node that breaks a uniform grid of step h adds an error of (h × thickness)² / 16 with weight h / (2.5 dq).
    fringe_step = np.maximum(np.cbrt(0.12 * dq / thickness**2), dq / _MAX_STEPS_PER_SIGMA)
    steps = np.maximum(np.minimum(dq / _STEPS_PER_SIGMA, fringe_step), _MIN_PHASE_STEP / thickness)
    starts, stops = np.maximum(q - _SUPPORT_SIGMAS * max_dq, _MIN_Q), q + _SUPPORT_SIGMAS * max_dq
    edges = np.geomspace(starts.min(), stops.max(), 2 + int(4 * np.log(stops.max() / starts.min())))
    intervals = [
        (start, stop, (stop - start) / steps[overlaps].min())
        for start, stop in pairwise(edges.tolist())
        if (overlaps := (starts < stop) & (stops > start)).any()
    ]
    thinning = max(sum(count for *_, count in intervals) / MAX_NODES, 1)
    return [(start, stop, int(count / thinning) + 2) for start, stop, count in intervals]
