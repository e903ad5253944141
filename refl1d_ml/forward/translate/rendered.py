"""Translates graded layers and magnetism that only their own `render` method can draw."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from bumps.parameter import Variable, flatten
from refl1d.profile import Microslabs
from refl1d.sample.material import SLD

from refl1d_ml import compat
from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.tape.recorder import Node, Value
from refl1d_ml.forward.translate.expressions import UnsupportedModelError, find_constant, list_variables
from refl1d_ml.forward.translate.slabs import MagneticProfile, Slab
from refl1d_ml.forward.translate.slicing import SLOPED_PHASE, SliceGrid, Slicer, mix_materials

MIN_SHARED_CONTRASTS = 3  # sharing takes two drawings


def translate_volume_fraction_layer(layer: Any, slicer: Slicer) -> list[Slab]:
    """Renders only the volume fraction, so that it is not drawn again for an SLD, or for another contrast."""
    solute_name = "polymer" if hasattr(layer, "polymer") else "material"
    fraction_layer = copy.copy(layer)
    vars(fraction_layer).update({"solvent": SLD(rho=0), solute_name: SLD(rho=1)})
    parameters = {name: item for name, item in layer.parameters().items() if name not in ("solvent", solute_name)}
    profile = vars(layer).get("profile"), vars(layer).get("method")
    key: tuple[Any, ...] = type(layer), *profile, *parameters, *map(id, flatten([layer.thickness, parameters]))
    slabs = translate_rendered_layer(fraction_layer, slicer, key)
    widths, fractions = [slab.thickness for slab in slabs], [slab.rho for slab in slabs]
    return mix_materials(widths, fractions, layer.solvent, getattr(layer, solute_name), slicer)


def translate_rendered_layer(layer: Any, slicer: Slicer, key: tuple[Any, ...] | None = None) -> list[Slab]:
    """Layers with an equal `key`, unless it is None, have the same profile."""
    translator, microslabs = slicer.translator, Microslabs(1, dz=slicer.dz)
    parameters = {name: item for name, item in layer.layer_parameters().items() if name != "magnetism"}
    description = f"the layer {getattr(layer, 'name', '')!r} of type {type(layer).__name__}"

    def render() -> FloatArray:
        microslabs.clear()
        layer.render(slicer.probe_cache, microslabs)
        return compat.get_rendered_slabs(microslabs)

    def summarize() -> list[float]:
        widths, roughness, _, irho = render()
        thickness_error = abs(widths.sum() - layer.thickness.value)
        return [len(widths), thickness_error > 1e-6, roughness.any(), irho.any(), microslabs.ismagnetic]

    summaries = translator.sample_callback(summarize, parameters, 5)
    if not len(summaries):
        raise UnsupportedModelError(f"{description}, whose render() raises an exception")
    slab_count, has_other_thickness, is_rough, is_absorbing, is_magnetic = summaries.max(axis=0).astype(int).tolist()
    if is_magnetic:
        raise UnsupportedModelError(f"{description}, which renders its own magnetism")
    if is_rough:
        if summaries[:, 0].min() < slab_count:
            raise UnsupportedModelError(f"{description}, which renders a variable number of rough slabs")
        values = translator.record_callback(
            description, lambda: render().T.reshape(4 * slab_count), parameters, 4 * slab_count
        )
        return [Slab(*values[start : start + 4]) for start in range(0, len(values), 4)]  # type: ignore[arg-type]

    thickness = translator(layer.thickness)
    if has_other_thickness:
        (thickness,) = translator.record_callback(description, lambda: render()[0].sum(), parameters, 1)
    grid, widths = slicer.divide(thickness, SLOPED_PHASE, is_shared=True)

    def resample() -> FloatArray:
        microslabs.dz = grid.get_render_step(layer.thickness.value)
        slabs = render()
        return grid.resample(slabs[0], slabs[2 : 3 + is_absorbing]).ravel()

    result_count = (1 + is_absorbing) * grid.size
    is_shareable = not (is_absorbing or key)
    shared = _record_shared_render(layer, resample, parameters, grid, description, slicer) if is_shareable else None
    values = shared or translator.record_callback(
        description,
        resample,
        parameters,
        result_count,
        key=key and (key, grid, result_count),
        allows_surrogate=slicer.refinement == 0,
    )
    irhos = values[grid.size :] or [0.0] * grid.size
    return [Slab(width, 0.0, rho, irho) for width, rho, irho in zip(widths, values, irhos, strict=False)]


def translate_rendered_magnetism(item: Any, thickness: Value, slicer: Slicer) -> MagneticProfile:
    grid, widths = slicer.divide(thickness, SLOPED_PHASE)
    translator, microslabs, parameters = slicer.translator, Microslabs(1, dz=grid.dz), item.parameters()
    description = f"the magnetism {item.name!r} of type {type(item).__name__}"

    def resample(thickness: float) -> FloatArray:
        microslabs.clear()
        microslabs.dz = grid.get_render_step(thickness)
        item.render(slicer.probe_cache, microslabs, thickness=thickness, anchor=0.0, sigma=(0.0, 0.0))
        slices = compat.get_rendered_magnetism(microslabs)
        return grid.resample(slices[0], slices[1:]).ravel()

    samples = translator.sample_callback(resample, parameters, 2 * grid.size, [thickness])
    # A constant angle can make the sample collinear, which is several times faster.
    if (angle := find_constant(samples[:, grid.size :])) is not None:
        rhos = translator.record_callback(
            description, lambda *args: resample(*args)[: grid.size], parameters, grid.size, [thickness]
        )
        return widths, rhos, [angle] * grid.size
    values = translator.record_callback(description, resample, parameters, 2 * grid.size, [thickness])
    return widths, values[: grid.size], values[grid.size :]


def _record_shared_render(
    layer: Any, draw: Callable[[], FloatArray], parameters: Any, grid: SliceGrid, name: str, slicer: Slicer
) -> list[Value] | None:
    """The values of `draw` from two drawings that serve all contrasts, if they are linear in the solvent's SLD."""
    translator, solvents = slicer.translator, [item for item in vars(layer).values() if type(item) is SLD]
    if slicer.refinement is None or len(solvents) != 1 or not isinstance((rho := solvents[0].rho).slot, Variable):
        return None
    shape = [item for item in list_variables(parameters) if item is not rho]
    if translator.count_models_with(type(layer), shape) < MIN_SHARED_CONTRASTS:
        return None

    def draw_terms() -> FloatArray:
        """The profile in a solvent with an SLD of zero, and its slope."""
        original_value = rho.value
        try:
            rho.value = 0.0
            intercept = draw()
            rho.value = 1.0
            return np.concatenate([intercept, draw() - intercept])
        finally:
            rho.value = original_value

    # The first contrast draws for the others. These may differ in ways that no parameter shows, so compare them.
    key = type(layer), grid, *(value for value in map(translator, shape) if isinstance(value, Node))
    shared_draw = translator.shared_drawings.setdefault(key, draw_terms)

    def compute_error() -> float:
        intercept, slope = shared_draw().reshape(2, -1)
        return float(np.abs(intercept + rho.value * slope - draw()).max())

    errors = translator.sample_callback(compute_error, [shape, rho], 1)
    if len(errors) < 2 or errors.max() > 1e-8:
        return None
    terms = translator.record_callback(
        name, shared_draw, shape, 2 * grid.size, key=key, allows_surrogate=slicer.refinement == 0
    )
    return [a + translator(rho) * b for a, b in zip(terms[: grid.size], terms[grid.size :], strict=True)]
