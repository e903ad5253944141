"""Evaluates a problem with another resolution than its probes have."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import compute_unsmeared_reflectivity, get_models
from refl1d_ml.forward.datasets import get_component_experiments, get_component_probes
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import preserve_parameter_values
from refl1d_ml.measurements.oversampling import DEFAULT_MAX_THICKNESS, oversample_probe

MIN_NODE_GROWTH = 1.1  # a probe that oversampling gives fewer new nodes is converged


@contextmanager
def preserve_probes(problem: Any) -> Iterator[None]:
    """Restore the attributes of every probe. Copying a problem would cost more than these checks do."""
    probes = [model.probe for model in get_models(problem)]
    probes += [component for probe in probes for _, component in get_component_probes(probe)]
    states = [(probe, dict(vars(probe))) for probe in probes]
    try:
        yield
    finally:
        for probe, state in states:
            vars(probe).clear()
            vars(probe).update(state)
        problem.model_update()


def oversample_problem(problem: Any, x: FloatArray) -> tuple[bool, float]:
    """Returns whether any probe needed it, and the largest thickness in Å that it allowed for."""
    problem.setp(x)
    max_thickness = 1.0 + 1.2 * max(
        experiment.sample.thickness.value if hasattr(experiment, "sample") else DEFAULT_MAX_THICKNESS
        for model in problem.models
        for experiment in get_component_experiments(model)
    )
    has_grown = False
    for probe in {id(model.probe): model.probe for model in get_models(problem)}.values():
        node_count = len(probe.calc_Q)
        oversample_probe(probe, max_thickness)
        has_grown |= len(probe.calc_Q) > MIN_NODE_GROWTH * node_count
    problem.model_update()
    return has_grown, max_thickness


def compute_smeared_curves(
    evaluator: Evaluator, point: FloatArray, factors: Iterable[float], is_converged: bool
) -> FloatArray:
    """(factor, datum): refl1d's R with dQ multiplied by each factor, on an oversampled grid if `is_converged`."""
    problem, values, curves = evaluator.problem, evaluator.space.denormalize(point), []
    with preserve_parameter_values(problem), preserve_probes(problem):
        problem.setp(values)
        if is_converged:
            oversample_problem(problem, values)
        for model_index, model in enumerate(problem.models):  # iterating sets each model's free variables
            nodes, reflectivity = compute_unsmeared_reflectivity(model)
            for dataset in (item for item in evaluator.datasets if item.model_index == model_index):
                probe = dataset.probe
                r = reflectivity if dataset.cross_section is None else reflectivity[dataset.cross_section]
                shifted_nodes = nodes - evaluator.space.get_q_shift(point) * (-1 if probe.back_reflectivity else 1)
                # refl1d divides by zero at a datum that lies many σ outside the nodes, so they keep their extent.
                ends = [nodes.argmin(), nodes.argmax()]
                shifted_nodes[ends] = min(nodes.min(), shifted_nodes.min()), max(nodes.max(), shifted_nodes.max())
                rows = [_scale_resolution(probe, factor).apply_beam(shifted_nodes, r)[1] for factor in factors]
                curves.append(np.array(rows)[:, np.argsort(probe.Q, kind="stable")])
    return np.hstack(curves)


def _scale_resolution(probe: Any, factor: float) -> Any:
    scaled = copy(probe)
    # The `dQ` of a probe with angles includes `sample_broadening` when it is read, but not when it is set.
    scaled.dQ = factor * getattr(probe, "dQo", probe.dQ)
    return scaled
