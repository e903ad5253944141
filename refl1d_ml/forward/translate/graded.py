"""Translates graded layers: refl1d's own types and plain formulas as operations, and others by calling `render`."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

from refl1d.deprecated.magnetic import MagneticSlab
from refl1d.sample import magnetism, mono, polymer
from refl1d.sample.cheby import ChebyVF, FreeformCheby
from refl1d.sample.flayer import FunctionalMagnetism, FunctionalProfile
from refl1d.sample.reflectivity import BASE_GUIDE_ANGLE

from refl1d_ml.forward.profiles import tethered
from refl1d_ml.forward.profiles.chebyshev import ChebyshevSeries
from refl1d_ml.forward.profiles.polymer import Brush, Mushroom, compute_nominal_brush
from refl1d_ml.forward.profiles.spline import Spline, sort_values
from refl1d_ml.forward.tape.recorder import Node, Value, ceil, maximum, minimum
from refl1d_ml.forward.translate.expressions import FUNCTION_STEP
from refl1d_ml.forward.translate.rendered import (
    translate_rendered_layer,
    translate_rendered_magnetism,
    translate_volume_fraction_layer,
)
from refl1d_ml.forward.translate.slabs import MagneticProfile, MagneticSlices, Moment, Slab
from refl1d_ml.forward.translate.slicing import (
    END_TOLERANCE,
    LATTICE_PHASE,
    SLOPED_PHASE,
    SliceGrid,
    SliceMode,
    Slicer,
    interpolate_values,
    mix_materials,
)


def translate_graded_layer(layer: Any, slicer: Slicer) -> list[Slab]:
    # Stored network cards have checksums of refl1d's own rendering of every type but PolymerBrush.
    if slicer.refinement is None and type(layer) is not polymer.PolymerBrush:
        return translate_rendered_layer(layer, slicer)
    return _LAYER_TRANSLATORS.get(type(layer), translate_rendered_layer)(layer, slicer)


def translate_magnetism(item: Any, thickness: Value, slicer: Slicer) -> MagneticSlices:
    """`thickness` excludes the dead layers."""
    translate = _MAGNETISM_TRANSLATORS.get(type(item), translate_rendered_magnetism)
    widths, rhos, thetas = translate(item, thickness, slicer)
    return [(width, Moment(rho, theta)) for width, rho, theta in zip(widths, rhos, thetas, strict=True)]


def _record_spline(
    knots: list[Any], values: list[Value], thickness: Value, grid: SliceGrid, slicer: Slicer
) -> list[Value]:
    """`knots` are the interior positions, and `values` includes both ends."""
    if len(set(values)) == 1:
        return values[:1] * grid.size
    positions = [0.0, *sort_values([*map(slicer.translator, knots)]), 1.0]
    return slicer.record_profile(Spline(positions, values), grid, thickness)


def _record_transition(
    dz: list[Any], dp: list[Any], thickness: Value, grid: SliceGrid, slicer: Slicer, end_tolerance: float = 0.0
) -> list[Value]:
    """The spline from 0 to 1 whose knots have the relative steps `dz` and `dp`."""

    def accumulate_steps(steps: list[Any]) -> list[Value]:
        *sums, total = accumulate(map(slicer.translator, steps))
        return [0.0, *(partial_sum / (total + 1e-100) for partial_sum in sums), 1.0]

    spline = Spline(accumulate_steps(dz), accumulate_steps(dp), is_clipped=True)
    return slicer.record_profile(spline, grid, thickness, end_tolerance)


def _record_ramp(thickness: Value, grid: SliceGrid, slicer: Slicer) -> list[Value]:
    """refl1d's `linspace(0, 1, n)` over its n slices."""
    slicer.is_discontinuous |= isinstance(thickness, Node)
    if grid.mode is SliceMode.NOMINAL:
        return [index / (grid.count - 1) for index in range(grid.count)]
    last_index = ceil((thickness + grid.dz) / grid.dz) - 2
    if grid.mode is SliceMode.REFERENCE:
        return [minimum(index, maximum(last_index, 0)) / maximum(last_index, 1) for index in range(grid.count)]
    length = grid.dz * maximum(last_index, 1)
    centers = [thickness * ((index + 0.5) / grid.count) - grid.dz / 2 for index in range(grid.count)]
    return [0.0, *(minimum(maximum(center / length, 0.0), 1.0) for center in centers), 1.0]


def _translate_brush(layer: Any, slicer: Slicer) -> list[Slab]:
    names = "thickness", "base_vf", "base", "length", "power", "sigma"
    thickness, *shape = (slicer.translator(getattr(layer, name)) for name in names)
    grid, widths = slicer.divide(thickness)
    if grid.mode is SliceMode.NOMINAL:
        function = partial(compute_nominal_brush, count=grid.count)
        fractions = slicer.translator.tape.record_call(function, [thickness, *shape], grid.count, FUNCTION_STEP)
    else:
        fractions = slicer.record_profile(Brush(*shape), grid, thickness, END_TOLERANCE)
    return mix_materials(widths, fractions, layer.solvent, layer.polymer, slicer)


def _translate_mushroom(layer: Any, slicer: Slicer) -> list[Slab]:
    thickness, *shape = (slicer.translator(getattr(layer, name)) for name in ("thickness", "delta", "vf", "sigma"))
    grid, widths = slicer.divide(thickness)
    fractions = slicer.record_profile(Mushroom(grid.dz, *shape), grid, thickness, END_TOLERANCE)
    return mix_materials(widths, fractions, layer.solvent, layer.polymer, slicer)


def _translate_tethered_polymer(layer: Any, slicer: Slicer) -> list[Slab]:
    translator, names = (
        slicer.translator,
        ("thickness", "chi", "chi_s", "pdi", "phi_b", "h_dry", "l_lat", "mn", "m_lat"),
    )
    thickness, chi, chi_s, pdi, phi_b, h_dry, l_lat, mn, m_lat = (translator(getattr(layer, name)) for name in names)
    # Without free chains the solver omits them, and with them their derivatives.
    bulk, length = phi_b + 1e-9 * isinstance(phi_b, Node), mn / m_lat
    arguments = chi, chi_s, pdi, h_dry / l_lat / length, bulk, length
    tape, layer_count = translator.tape, int(translator.estimate_bounds(thickness / l_lat)[1]) + 2
    samples = translator.sample(arguments)
    if slicer.refinement:
        solution = tethered.record_solution(tape, arguments, layer_count, True, tethered.estimate_cost(samples))
    else:
        record = partial(tethered.record_approximate_solution, tape, arguments, samples, layer_count)
        solution = tape.record_once((tethered, layer_count, *arguments), record)
    slicer.is_discontinuous |= isinstance(length, Node) and translator.estimate_bounds(pdi)[0] <= 1
    grid, widths = slicer.divide(thickness, LATTICE_PHASE)
    fractions = slicer.record_profile(tethered.TetheredChains(solution, l_lat), grid, thickness, END_TOLERANCE)
    return mix_materials(widths, fractions, layer.solvent, layer.polymer, slicer)


def _record_chebyshev(
    items: list[Any], layer: Any, grid: SliceGrid, slicer: Slicer, is_fraction: bool = False
) -> list[Value]:
    values = [*map(slicer.translator, items)]
    if all(value == 0 for value in values):
        return [0.0] * grid.size
    series = ChebyshevSeries(values, layer.method == "interp", is_fraction)
    return slicer.record_profile(series, grid, slicer.translator(layer.thickness), END_TOLERANCE * is_fraction)


def _translate_chebyshev_layer(layer: Any, slicer: Slicer) -> list[Slab]:
    grid, widths = slicer.divide(slicer.translator(layer.thickness), SLOPED_PHASE)
    rhos, irhos = (_record_chebyshev(items, layer, grid, slicer) for items in (layer.rho, layer.irho))
    return [Slab(width, 0.0, rho, irho) for width, rho, irho in zip(widths, rhos, irhos, strict=True)]


def _translate_chebyshev_fraction(layer: Any, slicer: Slicer) -> list[Slab]:
    grid, widths = slicer.divide(slicer.translator(layer.thickness), SLOPED_PHASE)
    fractions = _record_chebyshev(layer.vf, layer, grid, slicer, is_fraction=True)
    return mix_materials(widths, fractions, layer.solvent, layer.material, slicer)


def _translate_free_layer(layer: Any, slicer: Slicer) -> list[Slab]:
    translator, thickness = slicer.translator, slicer.translator(layer.thickness)
    grid, widths = slicer.divide(thickness)
    below, above = slicer.translate_material(layer.below), slicer.translate_material(layer.above)
    rhos = _record_spline(layer.z, [below[0], *map(translator, layer.rho), above[0]], thickness, grid, slicer)
    irho_knots: list[Value] = [below[1], *map(translator, layer.irho), above[1]] if layer.irho else [0.0]
    irhos = _record_spline(layer.z, irho_knots, thickness, grid, slicer)
    return [Slab(width, 0.0, rho, irho) for width, rho, irho in zip(widths, rhos, irhos, strict=True)]


def _translate_free_interface(layer: Any, slicer: Slicer) -> list[Slab]:
    thickness = slicer.translator(layer.thickness)
    grid, widths = slicer.divide(thickness)
    fractions = _record_transition(layer.dz, layer.dp, thickness, grid, slicer, END_TOLERANCE)
    return mix_materials(widths, fractions, layer.below, layer.above, slicer)


def _translate_volume_profile(layer: Any, slicer: Slicer) -> list[Slab]:
    thickness = slicer.translator(layer.thickness)
    parameters = {name: item for name, item in layer.parameters().items() if name not in ("solvent", "material")}
    if not (formula := slicer.translator.trace_formula(layer.profile, parameters, thickness)):
        return translate_volume_fraction_layer(layer, slicer)
    grid, widths = slicer.divide(thickness, SLOPED_PHASE)
    fractions = slicer.record_profile(formula, grid, thickness, END_TOLERANCE)
    return mix_materials(widths, fractions, layer.solvent, layer.material, slicer)


def _translate_functional_layer(layer: Any, slicer: Slicer) -> list[Slab]:
    thickness = slicer.translator(layer.thickness)
    if not (formula := slicer.translator.trace_formula(layer.profile, layer.pars, thickness)):
        return translate_rendered_layer(layer, slicer)
    grid, widths = slicer.divide(thickness, SLOPED_PHASE)
    rhos = slicer.record_profile(formula, grid, thickness, layer.tol)
    return [Slab(width, 0.0, rho, 0.0) for width, rho in zip(widths, rhos, strict=True)]


def _translate_uniform_magnetism(item: Any, thickness: Value, slicer: Slicer) -> MagneticProfile:
    return [thickness], [slicer.translator(item.rhoM)], [slicer.translator(item.thetaM)]


def _translate_magnetism_stack(item: Any, thickness: Value, slicer: Slicer) -> MagneticProfile:
    weights, rhos, thetas = (list(map(slicer.translator, items)) for items in (item.weight, item.rhoM, item.thetaM))
    widths = [thickness * (weight / sum(weights, 0.0)) for weight in weights]
    return widths, rhos * (len(widths) // len(rhos)), thetas * (len(widths) // len(thetas))


def _translate_twist(item: Any, thickness: Value, slicer: Slicer) -> MagneticProfile:
    grid, widths = slicer.divide(thickness)
    ramp = _record_ramp(thickness, grid, slicer)
    rhos, thetas = (interpolate_values(ramp, *map(slicer.translator, ends[:2])) for ends in (item.rhoM, item.thetaM))
    return widths, rhos, thetas


def _translate_free_magnetism(item: Any, thickness: Value, slicer: Slicer) -> MagneticProfile:
    grid, widths = slicer.divide(thickness)
    rho_knots = [0.0, *map(slicer.translator, item.rhoM), 0.0]
    angles = [*map(slicer.translator, item.thetaM)] or [BASE_GUIDE_ANGLE]
    rhos = _record_spline(item.z, rho_knots, thickness, grid, slicer)
    return widths, rhos, _record_spline(item.z, [angles[0], *angles, angles[-1]], thickness, grid, slicer)


def _translate_magnetic_interface(item: Any, thickness: Value, slicer: Slicer) -> MagneticProfile:
    translator = slicer.translator
    grid, widths = slicer.divide(thickness)
    rho_fractions = _record_transition(item.dz, item.drhoM, thickness, grid, slicer)
    if item.dthetaM:
        theta_fractions = _record_transition(item.dz, item.dthetaM, thickness, grid, slicer)
    else:
        theta_fractions = _record_ramp(thickness, grid, slicer)
    rhos = interpolate_values(rho_fractions, translator(item.mbelow), translator(item.mabove))
    return widths, rhos, interpolate_values(theta_fractions, translator(item.tbelow), translator(item.tabove))


def _translate_functional_magnetism(item: Any, thickness: Value, slicer: Slicer) -> MagneticProfile:
    if slicer.refinement is None:
        return translate_rendered_magnetism(item, thickness, slicer)
    rho, theta = (slicer.translator.trace_formula(item.profile, item.pars, thickness, output) for output in (0, 1))
    if not (rho and theta):
        return translate_rendered_magnetism(item, thickness, slicer)
    grid, widths = slicer.divide(thickness, SLOPED_PHASE)
    # A constant angle can make the sample collinear, which is several times faster.
    heights = [thickness * ((index + 0.5) / grid.count) for index in range(grid.count)]
    if len(angles := set(theta.sample(slicer.translator.tape, heights, thickness))) == 1:
        return widths, slicer.record_profile(rho, grid, thickness, item.tol), [*angles] * grid.size
    return widths, slicer.record_profile(rho, grid, thickness), slicer.record_profile(theta, grid, thickness)


# By exact type: a subclass may change the profile, so it is rendered.
_LAYER_TRANSLATORS: dict[type, Callable[[Any, Slicer], list[Slab]]] = {
    mono.FreeLayer: _translate_free_layer,
    mono.FreeInterface: _translate_free_interface,
    polymer.PolymerBrush: _translate_brush,
    polymer.PolymerMushroom: _translate_mushroom,
    polymer.EndTetheredPolymer: _translate_tethered_polymer,
    polymer.VolumeProfile: _translate_volume_profile,
    FunctionalProfile: _translate_functional_layer,
    FreeformCheby: _translate_chebyshev_layer,
    ChebyVF: _translate_chebyshev_fraction,
}
_MAGNETISM_TRANSLATORS: dict[type, Callable[[Any, Value, Slicer], MagneticProfile]] = {
    magnetism.Magnetism: _translate_uniform_magnetism,
    MagneticSlab: _translate_uniform_magnetism,
    magnetism.MagnetismStack: _translate_magnetism_stack,
    magnetism.MagnetismTwist: _translate_twist,
    FunctionalMagnetism: _translate_functional_magnetism,
    magnetism.FreeMagnetism: _translate_free_magnetism,
    magnetism.FreeMagnetismInterface: _translate_magnetic_interface,
}
