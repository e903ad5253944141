"""Every access to a private name of refl1d or bumps outside `plugin`. `tests/test_compat.py` checks each.

The probes of `measurements.q_offset` also override `_QdQ_key`, `_apply_oversamplings` and `_calculate_union`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from refl1d.experiment import _amplitude_to_magnitude
from refl1d.probe.probe import _get_oversampled_values
from refl1d.sample import material, polymer

from refl1d_ml.arrays import FloatArray

# The methods of experiments and probes on which refl1d's cost depends.
COST_METHOD_NAMES = "nllf", "residuals", "reflectivity", "_reflamp", "_render_slabs", "apply_beam", "_apply_resolution"


def get_models(problem: Any) -> list[Any]:
    """Unlike iterating `problem.models`, this does not assign the free variables."""
    return list(problem._models)


def get_active_model_index(problem: Any) -> int:
    return problem._active_model_index


def get_bounded_parameters(problem: Any) -> list[Any]:
    """The free, fixed and derived parameters that have limits or a prior."""
    return problem._priors


def get_calculation_function(calculation: Any) -> Callable[[], float]:
    return calculation._function


def get_expression_function(expression: Any) -> Callable[..., float]:
    return expression._fn


def get_probe_cache(experiment: Any) -> Any:
    """What the `sld` and `render` methods of a sample take as their probe."""
    return experiment._probe_cache


def render_sample(experiment: Any) -> Any:
    """The `Microslabs` from which the experiment computes its reflectivity."""
    return experiment._render_slabs()


def set_amplitude_function(experiment: Any, function: Callable[[Any], Any] | None) -> None:
    """`function(experiment)` gives Q and the reflection amplitudes. None restores the experiment's own."""
    vars(experiment).pop("_reflamp", None)
    if function:
        experiment._reflamp = partial(function, experiment)


def compute_unsmeared_reflectivity(model: Any) -> tuple[FloatArray, FloatArray]:
    """Q, and R without the resolution, intensity and background; for a polarized probe, (cross-section, Q).

    R is NaN for a model that is not an `Experiment` or `MixedExperiment`.
    """
    is_polarized = model.probe.polarized
    if not hasattr(model, "_reflamp"):
        q = model.probe.calc_Q
        return q, np.full((4, len(q)) if is_polarized else len(q), np.nan)
    q, amplitudes = model._reflamp()
    if not hasattr(model, "parts"):
        return q, np.array(_amplitude_to_magnitude(amplitudes, model.ismagnetic, is_polarized))
    is_magnetic = any(part.ismagnetic for part in model.parts)
    terms = [
        np.outer([1, 0, 0, 1], amplitude) if is_magnetic and not part.ismagnetic else amplitude
        for part, amplitude in zip(model.parts, amplitudes, strict=True)
    ]
    terms = [np.sum(terms, axis=0)] if model.coherent else terms
    return q, np.sum([_amplitude_to_magnitude(term, is_magnetic, is_polarized) for term in terms], axis=0)


def update_calculation_grid(probe: Any) -> None:
    """Recompute `calc_Q` of a single-curve or polarized probe from its oversampling attributes."""
    if probe.polarized:
        probe._union_cache_key = None
        probe._calculate_union()
    else:
        probe._apply_oversamplings()


def set_calculation_grid(probe: Any, q: FloatArray) -> None:
    """As `update_calculation_grid`, for a `QProbe` whose nodes lie around `q` (datum,) in place of its own Q."""
    arguments = probe.oversampling, probe.oversampling_seed, probe.oversampled_regions
    probe._calc_Q = _get_oversampled_values(q, probe.dQ, *arguments)


def clear_polymer_solutions() -> None:
    """Make the next profile of an `EndTetheredPolymer` the one that a new process computes.

    refl1d starts from the nearest earlier solution, whose lattice size it keeps, and the profile depends on that size.
    """
    polymer._SCFcache_dict.clear()


def get_formula(substance: Any) -> Any:
    return substance._formula


def has_mass_fractions(mixture: Any) -> bool:
    return isinstance(mixture._volume, material._MassFraction)


def get_rendered_slabs(microslabs: Any) -> FloatArray:
    """(4, slab): thickness, roughness, SLD and absorption. Unlike `sigma`, this has the roughness of the last slab."""
    return np.array([microslabs.w, microslabs._slabs[: len(microslabs), 1], microslabs.rho[0], microslabs.irho[0]])


def get_rendered_magnetism(microslabs: Any) -> FloatArray:
    """(3, slice): thickness, magnetic SLD and angle of the only magnetic section."""
    ((block, _, _),) = microslabs._magnetic_sections
    return np.asarray(block, float)


def append_generations(state: Any, values: FloatArray, log_probabilities: FloatArray) -> None:
    """Fill bumps' `MCMCDraw` with `values` (generation, chain, parameter)."""
    for index, generation in enumerate(values):
        has_moved = (generation != values[index - 1]).any(axis=1)
        state._generation(len(generation), generation, log_probabilities[index], has_moved)
    state._update(CR_weight=np.full(state.Ncr, 1 / state.Ncr))
