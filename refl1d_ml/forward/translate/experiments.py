"""Translates the experiments of a problem to `ModelTables`."""

from typing import Any

import numpy as np
from bumps.fitproblem import FitProblem
from refl1d.experiment import Experiment, MixedExperiment
from refl1d.probe.resolution import FWHM2sigma

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import COST_METHOD_NAMES
from refl1d_ml.forward.datasets import Dataset, get_component_experiments, get_component_probes, get_probe_array
from refl1d_ml.forward.parameter_space import ParameterSpace
from refl1d_ml.forward.tables import PASS, SLAB, DatasetResponse, ModelTables, QGrid
from refl1d_ml.forward.tape.recorder import Node, Value
from refl1d_ml.forward.translate.expressions import DEGREE, ExpressionTranslator, UnsupportedModelError
from refl1d_ml.forward.translate.layers import SampleTranslator
from refl1d_ml.forward.translate.polarization import CROSS_SECTIONS, UP, IncidentStack, Spins, build_incident_stacks


def translate_problem(
    problem: FitProblem,
    space: ParameterSpace,
    datasets: list[Dataset],
    refinement: int | None,
    low_fidelity_cores: int = 0,
) -> ModelTables:
    """The nodes are refl1d's at the problem's current values. `refinement=None` gives the slabs of `SlabMap`.

    A positive `low_fidelity_cores` ignores overridden methods, and replaces the user's Python by regressions, whose
    samples that many processes compute.
    """
    translator = ExpressionTranslator(problem, space, refinement is not None, low_fidelity_cores)
    builder = _TableBuilder(translator, refinement)
    for index, model in enumerate(problem.models):
        builder.translator.select_model(index)
        try:
            builder.add_experiment(model, [dataset for dataset in datasets if dataset.model_index == index])
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"model {index + 1} has {error}") from None
    return builder.finish()


class _TableBuilder:
    def __init__(self, translator: ExpressionTranslator, refinement: int | None) -> None:
        self.translator, self._refinement = translator, refinement
        self._get_slot = translator.tape.get_slot
        self._samples: list[SampleTranslator] = []
        self._slabs: list[list[int]] = []
        self._projections: list[list[int]] = []
        self._passes: list[tuple[Any, ...]] = []
        self._beams: list[QGrid] = []
        self._has_exact_nodes = True

    def finish(self) -> ModelTables:
        samples = self._samples
        rows = [[(slab.thickness, slab.roughness, slab.rho, slab.irho) for slab in item.slabs] for item in samples]
        stacks = [np.array([[getattr(value, "slot", 0) for value in row] for row in stack]) for stack in rows]
        passes = np.array(self._passes, PASS)
        slabs, basis_potential = np.array(self._slabs, np.int32).view(SLAB)[:, 0], self._get_slot(-1.0)
        program, prior = self.translator.finish()
        broadenings = [detector.broadening for beam in self._beams for detector in beam.detectors]
        potentials = slabs["potential"][passes["bottom"]].ravel()
        sampled_slots = np.hstack([slabs["thickness"], potentials, passes["angle"], passes["shift"], broadenings])
        return ModelTables(
            program,
            prior,
            slabs,
            projections=np.array(self._projections),
            passes=passes[np.argsort(passes["is_canted"], kind="stable")],
            beams=self._beams,
            stacks=stacks,
            sample_points=self.translator.sample_points,
            sample_values=program.run(self.translator.sample_points, slots=sampled_slots)[0],
            basis_potential=basis_potential,
            is_exact=self._has_exact_nodes and all(sample.is_exact for sample in samples),
            is_discontinuous=any(sample.is_discontinuous for sample in samples),
            is_nominal=all(sample.is_nominal for sample in samples),
            has_fitted_repeats=any(sample.has_fitted_repeats for sample in samples),
        )

    def add_experiment(self, model: Any, datasets: list[Dataset]) -> None:
        _check_no_overrides(model, is_approximate=self.translator.low_fidelity_cores > 0)
        translator, probe = self.translator, model.probe
        ratios = [translator(ratio) for ratio in getattr(model, "ratio", [1.0])]
        weighted_stacks: list[tuple[Value, IncidentStack]] = []
        for experiment, ratio in zip(get_component_experiments(model), ratios, strict=True):
            sample = SampleTranslator(experiment, translator, self._refinement)
            if len(sample.slabs) < 2:
                raise UnsupportedModelError("a sample without an interface")
            guide_field = (translator(probe.Aguide), translator(probe.H)) if sample.is_magnetic else None
            stacks = build_incident_stacks(sample.slabs, bool(probe.back_reflectivity), guide_field)
            weighted_stacks += [(ratio / sum(ratios, 0.0), stack) for stack in stacks]
            self._samples.append(sample)

        nodes = np.unique(np.asarray(probe.calc_Q, float) * (-1 if probe.back_reflectivity else 1))
        if len(nodes) < 2:
            raise UnsupportedModelError("a single value of Q")
        if (min_q := min(dataset.q[0] for dataset in datasets)) < 0:
            raise UnsupportedModelError(f"data at negative Q, down to {min_q:.4g} 1/Å")
        self._has_exact_nodes &= bool(nodes[0] >= 0)  # at negative Q, refl1d reverses the sample

        # Data sets share a beam if their nodes move equally. An angle offset moves each probe of a set differently.
        groups: dict[tuple[Value, Value, int | None], list[Dataset]] = {}
        for index, dataset in enumerate(datasets):
            angle, shift = (self._translate_offset(dataset.probe, name) for name in ("theta_offset", "q_offset"))
            is_separate = isinstance(angle, Node) and not probe.polarized
            groups.setdefault((angle, shift + translator.q_shift, index if is_separate else None), []).append(dataset)
        for (angle, shift, _), group in groups.items():
            self._add_beam(group, nodes, angle, shift, weighted_stacks)

    def _translate_offset(self, probe: Any, name: str) -> Value:
        """The difference of an optional parameter of the probe from its current value."""
        parameter = getattr(probe, name, 0.0)
        return self.translator(parameter) - float(parameter)

    def _add_beam(
        self,
        datasets: list[Dataset],
        nodes: FloatArray,
        angle: Value,
        shift: Value,
        weighted_stacks: list[tuple[Value, IncidentStack]],
    ) -> None:
        outputs = [spins for spins in CROSS_SECTIONS if spins in map(_get_spins, datasets)]
        offset_slots = self._get_slot(angle), self._get_slot(shift)
        for weight, stack in weighted_stacks:
            top = len(self._slabs)
            for row in stack.rows:
                self._slabs.append([*map(self._get_slot, row), *[0] * (SLAB.itemsize // 4 - len(row))])
            self._projections += [list(map(self._get_slot, pair)) for pair in stack.projections]
            # A canted pass computes all its cross-sections at once, and a scalar pass computes one.
            computed = [spins for spins in outputs if spins in stack.outputs]
            for group in [computed] if stack.is_canted and computed else [[spins] for spins in computed]:
                output = np.full((2, 2), -1)
                for spins in group:
                    output[stack.outputs[spins]] = outputs.index(spins)
                indices = top, len(self._slabs) - 1, len(self._beams)
                self._passes.append((*indices, stack.is_canted, output, *offset_slots, self._get_slot(weight)))

        slopes = np.zeros(len(nodes))
        if has_fitted_angle := isinstance(angle, Node):
            self._has_exact_nodes = False
            q, q_slopes = np.hstack([(item.probe.Q, _compute_slopes(item.probe)) for item in datasets])
            order = np.argsort(q)
            slopes = np.interp(nodes, q[order], q_slopes[order])
        detectors = [self._build_detector(item, outputs.index(_get_spins(item)), has_fitted_angle) for item in datasets]
        self._beams.append(QGrid(nodes, slopes, *offset_slots, len(outputs), detectors))

    def _build_detector(self, dataset: Dataset, output: int, has_fitted_angle: bool) -> DatasetResponse:
        translator, probe = self.translator, dataset.probe
        order = dataset.reference_indices - dataset.reference_indices.min()
        q, variance, stretch = get_probe_array(probe, "Q")[order], np.zeros((3, len(order))), np.zeros(len(order))
        broadening = translator(getattr(probe, "sample_broadening", 0.0))
        width_scale = translator(getattr(probe, "resolution_scale", 1.0))
        if isinstance(width_scale, Node):
            if isinstance(broadening, Node):
                raise UnsupportedModelError("both a fitted sample_broadening and a fitted resolution_scale")
            variance[2], broadening = get_probe_array(probe, "dQ")[order] ** 2, width_scale
        elif isinstance(broadening, Node):
            scale = FWHM2sigma(4 * np.pi / probe.L * np.cos(probe.T * DEGREE) * DEGREE) ** 2
            variance[:] = np.array([probe.dQo**2, 2 * scale * probe.dT, scale])[:, order] * width_scale**2
        else:
            variance[0], broadening = (width_scale * get_probe_array(probe, "dQ")[order]) ** 2, 0.0
        if has_fitted_angle:
            # An offset scales the Q of a time-of-flight curve, and translates that of a monochromatic one.
            slopes = _compute_slopes(probe)[order]
            gradients = np.pad(np.diff(slopes) / np.maximum(np.diff(q), 1e-12), 1)
            stretch = np.clip(np.maximum(gradients[1:], gradients[:-1]), 0, slopes / np.maximum(q, 1e-4))
        intensity = translator(probe.intensity) * (translator(probe.back_absorption) if probe.back_reflectivity else 1)
        footprint = self._get_slot(translator(getattr(probe, "footprint_q", 0.0)))
        slots = self._get_slot(intensity), self._get_slot(translator(probe.background)), self._get_slot(broadening)
        measured_q = q - float(getattr(probe, "q_offset", 0.0))
        return DatasetResponse(dataset, output, *slots, footprint, measured_q, q, variance, stretch)


def _get_spins(dataset: Dataset) -> Spins:
    return (UP, UP) if dataset.cross_section is None else CROSS_SECTIONS[dataset.cross_section]


def _compute_slopes(probe: Any) -> FloatArray:
    """(datum,) dQ/dθ in 1/Å per degree."""
    return 4 * np.pi / probe.L * np.cos((probe.T + probe.theta_offset.value) * DEGREE) * DEGREE


def _check_no_overrides(model: Any, is_approximate: bool = False) -> None:
    """Raise UnsupportedModelError unless the experiment and its probes compute their cost as refl1d does.

    The validation at random points can miss a change that affects few of the data, such as a mask. With
    `is_approximate`, any experiment that has a sample passes.
    """
    if not isinstance(model, Experiment | MixedExperiment):
        raise UnsupportedModelError(f"the type {type(model).__name__}, which is not an Experiment or MixedExperiment")
    if is_approximate:
        return
    if getattr(model, "coherent", False):
        raise UnsupportedModelError("a MixedExperiment with coherent=True")
    probes = [probe for _, probe in get_component_probes(model.probe)]
    for item in (model, *get_component_experiments(model), model.probe, *probes):
        for name in COST_METHOD_NAMES:
            module_name = getattr(getattr(item, name, None), "__module__", "")
            if hasattr(item, name) and not str(module_name).startswith(("refl1d.", "refl1d_ml.")):
                raise UnsupportedModelError(f"the overridden method {type(item).__name__}.{name}()")
