"""Chooses the fastest evaluator that agrees with refl1d."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import clear_polymer_solutions, get_models
from refl1d_ml.errors import InputError
from refl1d_ml.forward.backends.cpu import CpuEvaluator
from refl1d_ml.forward.backends.reference import FiniteDifferenceEvaluator, ScalarCostEvaluator
from refl1d_ml.forward.backends.rendered_slabs import replace_reference_kernels
from refl1d_ml.forward.datasets import (
    Dataset,
    get_component_experiments,
    get_component_probes,
    is_reflectometry,
    read_datasets,
)
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_space import ParameterSpace, preserve_parameter_values
from refl1d_ml.forward.slab_map import SlabMap
from refl1d_ml.forward.translate.experiments import translate_problem
from refl1d_ml.forward.translate.expressions import UnsupportedModelError
from refl1d_ml.forward.validation import check_problem
from refl1d_ml.numerics.parallel import get_default_thread_count

COARSE_REFINEMENT, MAX_REFINEMENT = -2, 3
VALIDATION_POINT_COUNT = 3
MAX_VALIDATION_OPERATIONS = 8000  # nodes × slabs of the reference, beyond which one point that agrees is enough
MIN_SLOW_OPERATIONS, MAGNETIC_COST = 2e5, 25  # the latter is for one operation, relative to a nonmagnetic one
# A relative error in R, and the fraction of the data that must be within it.
EXACT_CRITERION = (2e-3, 0.9)
APPROXIMATE_CRITERION = (0.05, 0.5)
# An error may also be this fraction of a residual, or of an error bar, which changes its term of χ² by 2%.
RESIDUAL_TOLERANCE = 0.01
ROUNDING_PROBE_STEP = 1e-10  # of the ranges: only rounding errors change R measurably over it
MAX_NOISE_FRACTION = 0.5  # of the data


def build_evaluator(
    problem: Any,
    threads: int | None = None,
    needs_data: bool = True,
    *,
    refinement: int = 0,
    center: FloatArray | None = None,
) -> Evaluator:
    """Raises InputError for a problem that cannot be fitted. `needs_data=False` admits probes that only have Q.

    Each level of `refinement`, up to MAX_REFINEMENT, has more nodes and three times as many slices, until they are
    refl1d's own. The resolution is most accurate at the parameter values `center` (parameter,), by default the middle
    of the ranges. Neither changes the data axis, the coordinates or the slabs of `slab_map`.
    """
    check_problem(problem, needs_data)
    if not 0 <= refinement <= MAX_REFINEMENT:
        raise ValueError(f"refinement must be from 0 to {MAX_REFINEMENT}; got {refinement}")
    space, threads = ParameterSpace.from_problem(problem), threads or get_default_thread_count()
    with preserve_parameter_values(problem):
        problem.setp(space.denormalize(space.get_center()))
        if not is_reflectometry(problem):
            return _build_fallback(problem, space, [], "the problem is not a refl1d reflectometry model", threads)
        with _insert_placeholder_data(problem):
            datasets = read_datasets(problem)
            if center is not None:
                problem.setp(center)
            try:
                evaluator = _build_cpu_evaluator(problem, space, datasets, threads, refinement)
                if (reason := _find_mismatch(evaluator)) and evaluator.is_discontinuous:
                    with _disable_slice_merging(problem):
                        reason = _find_mismatch(evaluator)
                if reason is None:
                    return evaluator
                reason = f"the compiled kernel failed validation ({reason})"
            except UnsupportedModelError as error:
                reason = str(error)
            except Exception as error:
                _count_residuals(problem, space)  # raises InputError if refl1d cannot evaluate the model either
                error.add_note("refl1d can evaluate this model, so this is a bug in refl1d-ml. Please report it.")
                raise
            return _build_fallback(problem, space, datasets, reason, threads)


def build_coarse_evaluator(problem: Any, threads: int | None) -> Evaluator:
    """The compiled evaluator for slabs that this package has written: not validated, and on a coarser grid."""
    return _build_cpu_evaluator(
        problem, ParameterSpace.from_problem(problem), read_datasets(problem), threads, COARSE_REFINEMENT
    )


def build_reference_evaluator(evaluator: Evaluator) -> Evaluator:
    """The same problem, with refl1d's residuals and finite differences of them."""
    problem, space, data_count = evaluator.problem, evaluator.space, len(evaluator.data)
    reason = "the compiled kernel only approximates the model"
    return FiniteDifferenceEvaluator(problem, space, evaluator.datasets, data_count, reason, evaluator.core_count)


@contextmanager
def accelerate_reference(evaluator: Evaluator) -> Iterator[Evaluator]:
    """For a compiled `evaluator`: refl1d's slabs and resolution, with the kernels' reflectivity in float32."""
    with replace_reference_kernels(problem := evaluator.problem):
        reason, best_reference = "the compiled kernel has no steps", evaluator.best_reference
        try:
            yield FiniteDifferenceEvaluator(
                problem, evaluator.space, evaluator.datasets, len(evaluator.data), reason, 1
            )
        finally:
            evaluator.best_reference = best_reference


def is_reference_slow(evaluator: Evaluator) -> bool:
    """Whether refl1d spends most of an evaluation of a graded model in its kernels, about 7 ms or more."""
    if evaluator.is_exact or not isinstance(evaluator, CpuEvaluator):
        return False
    models = get_models(evaluator.problem)
    is_magnetic = any(experiment.ismagnetic for model in models for experiment in get_component_experiments(model))
    return _count_reference_operations(evaluator) * (MAGNETIC_COST if is_magnetic else 1) > MIN_SLOW_OPERATIONS


def _build_cpu_evaluator(
    problem: Any, space: ParameterSpace, datasets: list[Dataset], threads: int | None, refinement: int
) -> Evaluator:
    tables = translate_problem(problem, space, datasets, refinement)
    evaluator = CpuEvaluator(problem, space, datasets, tables, threads or get_default_thread_count(), refinement)
    nominal_tables = tables if tables.is_nominal else translate_problem(problem, space, datasets, None)
    evaluator.slab_map = SlabMap.from_tables(nominal_tables, space, datasets)
    return evaluator


def _build_fallback(
    problem: Any, space: ParameterSpace, datasets: list[Dataset], reason: str, threads: int
) -> Evaluator:
    if getattr(problem, "has_residuals", False):
        data_count = _count_residuals(problem, space)
        datasets = datasets if sum(len(dataset.q) for dataset in datasets) == data_count else []
        evaluator = FiniteDifferenceEvaluator(problem, space, datasets, data_count, reason, threads)
        if data_count >= space.parameter_count and _find_mismatch(evaluator) is None:
            return evaluator
    return ScalarCostEvaluator(problem, space, reason, threads)


def _count_residuals(problem: Any, space: ParameterSpace) -> int:
    last_error: Exception | None = None
    for values in space.denormalize(space.sample_uniform(20, np.random.default_rng(0))):
        try:
            problem.setp(values)
            return int(np.size(problem.residuals()))
        except NotImplementedError as error:
            if not is_reflectometry(problem):
                return 0
            last_error = error
        except Exception as error:
            last_error = error
    reason = f"{type(last_error).__name__}: {last_error}"
    if "need radiation type" in reason:
        reason = "materials by formula need a wavelength. Read the data with refl1d_ml.load(file, wavelength=...)"
    raise InputError(f"The model cannot be evaluated: {reason}") from last_error


def _find_mismatch(evaluator: Evaluator) -> str | None:
    """Compare the residuals and the cost with the reference's at random points, and describe any difference."""
    space, prior, problem = evaluator.space, evaluator.prior, evaluator.problem
    max_count = 4 * VALIDATION_POINT_COUNT
    points = space.sample_uniform(256 if prior.constraint_count else max_count, np.random.default_rng(0))
    is_feasible = np.isfinite(prior.compute_cost(points))
    tolerance, required_fraction = EXACT_CRITERION if evaluator.is_exact else APPROXIMATE_CRITERION
    fractions: list[float] = []
    is_expensive = _count_reference_operations(evaluator) > MAX_VALIDATION_OPERATIONS
    for index in np.argsort(~is_feasible, kind="stable")[:max_count]:
        actual = evaluator.compute_residuals(points[index])
        clear_polymer_solutions()
        problem.setp(space.denormalize(points[index]))
        expected = evaluator.compute_reference_residuals()
        if not np.isfinite(expected).all():
            continue
        cost = expected @ expected / 2 + prior.compute_cost(points[index][None], constrained=False)[0]
        if is_feasible[index] and not np.isclose(nllf := problem.nllf(), cost, rtol=1e-9):
            return f"nllf() is {nllf:.6g} where the residuals and priors give {cost:.6g}"
        data = evaluator.data * evaluator.weight
        scale = np.where(evaluator.is_logarithmic, np.abs(data), np.abs(data - expected) + 1e-3 * np.abs(data))
        max_errors = tolerance * (scale + 1e-6) + RESIDUAL_TOLERANCE * np.hypot(expected, 1)
        is_close = np.abs(actual - expected) < max_errors
        if is_close.mean() < required_fraction:
            # Below the critical edge of a thick canted layer, refl1d's transfer matrices give only rounding errors.
            problem.setp(space.denormalize(points[index] + ROUNDING_PROBE_STEP))
            is_noise = np.abs(evaluator.compute_reference_residuals() - expected) > max_errors / 10
            is_close = is_close[~is_noise] if is_noise.mean() < MAX_NOISE_FRACTION else is_close
        fractions.append(float(is_close.mean()))
        if len(fractions) == VALIDATION_POINT_COUNT or (is_expensive and fractions[0] >= required_fraction):
            break
    if not fractions:
        return f"refl1d's residuals are not finite at any of {max_count} random points"
    # Random points can be unphysical, and an approximation need not hold at all of them.
    fraction = sorted(fractions)[0 if evaluator.is_exact else (len(fractions) - 1) // 2]
    if fraction >= required_fraction:
        return None
    return f"it agrees with refl1d at {fraction:.0%} of the data; {required_fraction:.0%} is required"


def _count_reference_operations(evaluator: Evaluator) -> int:
    if evaluator.slab_map is None:
        return 0
    node_count = sum(len(model.probe.calc_Q) for model in get_models(evaluator.problem))
    return node_count * max(evaluator.slab_map.slab_counts)


@contextmanager
def _disable_slice_merging(problem: Any) -> Iterator[None]:
    """`dA` is refl1d's own approximation of a profile, so a second validation compares with the profile itself."""
    experiments = [experiment for model in get_models(problem) for experiment in get_component_experiments(model)]
    areas = [experiment.dA for experiment in experiments]
    try:
        for experiment in experiments:
            experiment.dA = None
        yield
    finally:
        for experiment, area in zip(experiments, areas, strict=True):
            experiment.dA = area


@contextmanager
def _insert_placeholder_data(problem: Any) -> Iterator[None]:
    """Give probes without data a Fresnel-like curve with 5% errors, for validation and for training."""
    probes = [model.probe for model in get_models(problem)]
    empty_probes = [item for probe in probes for _, item in get_component_probes(probe) if item.R is None]
    probe_sets = [probe for probe in probes if hasattr(probe, "probes") and empty_probes]  # these copy their data
    originals = [(probe, probe.R, probe.dR) for probe in [*empty_probes, *probe_sets]]
    try:
        for probe in empty_probes:
            probe.R = np.minimum(1, (0.01 / np.maximum(np.abs(probe.Q), 0.01)) ** 4)
            probe.dR = 0.05 * probe.R
        for probe in probe_sets:
            probe.R, probe.dR = (np.hstack([getattr(item, name) for item in probe.probes]) for name in ("R", "dR"))
        yield
    finally:
        for probe, data, errors in originals:
            probe.R, probe.dR = data, errors
