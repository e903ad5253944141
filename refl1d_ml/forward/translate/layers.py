"""Translates a refl1d sample to slabs whose values are on the tape."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refl1d.deprecated.magnetic import MagneticSlab
from refl1d.experiment import Experiment
from refl1d.sample import layers

from refl1d_ml.forward.tape.recorder import Node, Value, floor, is_positive, maximum, select
from refl1d_ml.forward.translate import alignment
from refl1d_ml.forward.translate.expressions import ExpressionTranslator, UnsupportedModelError
from refl1d_ml.forward.translate.graded import translate_graded_layer, translate_magnetism
from refl1d_ml.forward.translate.slabs import MagneticSection, Slab
from refl1d_ml.forward.translate.slicing import Slicer
from refl1d_ml.forward.validation import MAX_SLABS


class SampleTranslator:
    """Appends to `slabs` as refl1d's `render` methods do. `refinement=None` gives the nominal slabs of `SlabMap`."""

    def __init__(self, experiment: Experiment, translator: ExpressionTranslator, refinement: int | None) -> None:
        self._translator, self._slicer = translator, Slicer(experiment, translator, refinement)
        self._sections: list[MagneticSection] = []
        self._graded_slabs: dict[int, list[Slab]] = {}  # by the layer's id, since a layer can occur repeatedly
        self.slabs: list[Slab] = []
        self.has_fitted_repeats = False
        self._add_layer(experiment.sample)

        sections, is_sliced = self._sections, self._slicer.is_used
        is_aligned = all(section.is_aligned for section in sections)
        self.is_magnetic = bool(sections)
        self.is_nominal = is_aligned and not is_sliced and not self.has_fitted_repeats
        has_merged_slices = bool(experiment.dA) and (is_sliced or bool(experiment.step_interfaces))
        self.is_discontinuous = has_merged_slices or self._slicer.is_discontinuous
        # In refl1d, rounding errors decide the order of two coincident interfaces that differ in roughness.
        has_magnetic_roughness = any((item.interface_below, item.interface_above) != (None, None) for item in sections)
        self.is_exact = experiment.dA is None and not (
            experiment.step_interfaces or is_sliced or has_magnetic_roughness
        )
        if experiment.dA is not None and not sections:
            self._exclude_zero_thickness()
        if sections:
            has_nominal_order = all(len(item.slices) == 1 or item.stop - item.start == 1 for item in sections)
            if is_aligned or (refinement is None and has_nominal_order):
                self.slabs = alignment.align_nominally(self.slabs, sections)
            else:
                self.slabs = alignment.align_exactly(self.slabs, sections, translator)

    def _exclude_zero_thickness(self) -> None:
        """With `dA`, refl1d divides by the thickness of each slab that lies between two rough interfaces."""
        graded_slabs = {slab for slabs in self._graded_slabs.values() for slab in slabs}
        thicknesses = (
            [] if self.has_fitted_repeats else [s.thickness for s in self.slabs[1:-1] if s not in graded_slabs]
        )
        for thickness, minimum in zip(thicknesses, self._translator.sample(thicknesses).min(axis=0), strict=True):
            if minimum <= 0:
                self._translator.require_positive(thickness)

    def _add_layer(self, layer: Any) -> None:
        _LAYER_TRANSLATORS.get(type(layer).render, SampleTranslator._add_graded_layer)(self, layer)

    def _add_slab(self, layer: Any) -> None:
        thickness, roughness = self._translator(layer.thickness), self._translator(layer.interface)
        self.slabs.append(Slab(thickness, roughness, *self._slicer.translate_material(layer.material)))

    def _add_graded_layer(self, layer: Any) -> None:
        if id(layer) not in self._graded_slabs:
            self._graded_slabs[id(layer)] = translate_graded_layer(layer, self._slicer)
        self.slabs += self._graded_slabs[id(layer)]

    def _add_repeat(self, layer: Any) -> None:
        count = floor(self._translator(layer.repeat))
        min_count, max_count = (int(bound) for bound in self._translator.estimate_bounds(count))
        self.has_fitted_repeats |= isinstance(count, Node)
        if isinstance(count, Node) and not self.slabs:
            raise UnsupportedModelError(f"a fitted repeat count in {layer.name!r}, which has no substrate below it")
        if isinstance(count, Node) and layer.stack.ismagnetic:
            raise UnsupportedModelError(f"a fitted repeat count in {layer.name!r}, which has magnetic layers")
        start = len(self.slabs)
        for remaining_count in range(max_count, 0, -1):
            if len(self.slabs) > MAX_SLABS:
                raise UnsupportedModelError(f"over {MAX_SLABS} slabs at {max_count} repeats of {layer.name!r}")
            period_start = len(self.slabs)
            self._add_layer(layer.stack)
            if remaining_count == 1 and len(self.slabs) > period_start:
                self._replace_top_roughness(self._translator(layer.interface))
            if remaining_count > min_count and self._slicer.refinement is not None:
                # An absent period has zero thickness, and continues the slab below the layer.
                is_present, below = is_positive(count - remaining_count + 0.5), self.slabs[start - 1]
                self.slabs[period_start:] = [
                    Slab(
                        is_present * slab.thickness,
                        select(is_present, slab.roughness, below.roughness),
                        select(is_present, slab.rho, below.rho),
                        select(is_present, slab.irho, below.irho),
                    )
                    for slab in self.slabs[period_start:]
                ]

    def _replace_top_roughness(self, roughness: Value) -> None:
        """As in refl1d, a magnetic interface of the top slab keeps the roughness that is replaced."""
        top_slab = self.slabs[-1]
        if self._sections and roughness != top_slab.roughness:
            section = self._sections[-1]
            if section.stop == len(self.slabs) and section.interface_above is None:
                self._sections[-1] = replace(section, interface_above=top_slab.roughness)
        self.slabs[-1] = replace(top_slab, roughness=roughness)

    def _add_stack(self, stack: Any) -> None:
        index = 0
        while index < len(stack.layers):
            magnetism, start = stack.layers[index].magnetism, len(self.slabs)
            extent = 1 if magnetism is None else int(magnetism.extent)
            if extent < 1:
                raise UnsupportedModelError(f"the magnetism {magnetism.name!r} with extent={magnetism.extent}")
            for layer in stack.layers[index : index + extent]:
                self._add_layer(layer)
            if magnetism is not None:
                self._add_section(magnetism, start)
            index += extent

    def _add_magnetic_slab(self, layer: Any) -> None:
        start = len(self.slabs)
        self._add_layer(layer.stack)
        self._add_section(layer, start)

    def _add_section(self, magnetism: Any, start: int) -> None:
        """Magnetize the slabs from `start` on."""
        translator, stop = self._translator, len(self.slabs)
        dead_below, dead_above = translator(magnetism.dead_below), translator(magnetism.dead_above)
        interface_below, interface_above = (
            None if item is None else translator(item)
            for item in (magnetism.interface_below, magnetism.interface_above)
        )
        thickness: Value = sum((slab.thickness for slab in self.slabs[start:]), 0.0) - dead_below - dead_above
        if self._slicer.refinement is not None and (dead_below, dead_above) != (0, 0):
            thickness = maximum(thickness, 0.0)
        slices = translate_magnetism(magnetism, thickness, self._slicer)
        if start == stop or (start == 0 and (stop, len(slices), dead_below, dead_above) != (1, 1, 0, 0)):
            raise UnsupportedModelError(
                f"the magnetism {magnetism.name!r}, which has no layer, or is on the substrate and is not uniform"
            )
        self._sections.append(
            MagneticSection(start, stop, dead_below, dead_above, interface_below, interface_above, slices)
        )


# By the layer's `render` method, so that a subclass that only adds attributes is translated like its base class.
_LAYER_TRANSLATORS: dict[Any, Callable[[SampleTranslator, Any], None]] = {
    layers.Slab.render: SampleTranslator._add_slab,
    layers.Stack.render: SampleTranslator._add_stack,
    layers.Repeat.render: SampleTranslator._add_repeat,
    MagneticSlab.render: SampleTranslator._add_magnetic_slab,
}
