"""The distinct minima that fit the data about equally well."""

import numpy as np
from scipy.special import chdtri

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import accelerate_reference, is_reference_slow
from refl1d_ml.optimize.defect_correction import (
    Minimum,
    apply_defect_correction,
    evaluate_reference,
    refine_on_reference,
)
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.optimize.residual_statistics import ResidualStatistics

CONFIDENCE = 0.95
MAX_CANDIDATES = 24
MAX_SOLUTIONS = 10
REFINED_MINIMUM_COUNT = 3  # of an approximate evaluator, whose order the reference may change
_PATH_FRACTIONS = np.array([[4]]) / 8, np.array([[1, 2, 3, 5, 6, 7]]).T / 8  # the midpoint separates most pairs


def get_cost_window(parameter_count: int, variance: float, confidence: float = CONFIDENCE) -> float:
    """The increase of the cost at the edge of the joint confidence region."""
    return float(variance * chdtri(max(parameter_count, 1), 1 - confidence) / 2)


def find_distinct_minima(search: MultistartSearch) -> list[Minimum]:
    """Those within the joint confidence region of the best, which is first. The region grows with χ² above 1."""
    evaluator, should_stop, space = search.evaluator, search.should_stop, search.evaluator.space
    if should_stop():
        return [search.evaluate_reference(search.points[0])]
    variance = max(ResidualStatistics.from_point(evaluator, search.points[0]).chisq, 1.0)
    window = get_cost_window(space.parameter_count, variance)
    is_near = search.costs < search.costs[0] + (1.2 if evaluator.is_exact else 2) * window
    points, costs = search.points[is_near], search.costs[is_near]
    # Most points lie in the best basin, which its quadratic model shows without further evaluations.
    offsets = (points - points[0])[:, space.parameter_slice]
    quadratic_model = np.einsum("ni,ij,nj->n", offsets, evaluator.compute_hessian(points[0]), offsets) / 2
    others = points[quadratic_model > 2 * (costs - costs[0]) + variance]
    limit = int(np.clip(2e4 / evaluator.operation_count, 4, MAX_CANDIDATES))
    others = others[np.unique(np.linspace(0, len(others) - 1, min(len(others), limit)).astype(int))]
    stages = make_refinement_stages(evaluator.residual_transform)
    others, other_costs = minimize_batch(evaluator, others, stages, space.get_bounds(), should_stop)
    points = filter_by_barrier(evaluator, np.vstack([points[:1], others]), np.append(costs[0], other_costs), variance)

    minima = _correct_minima_on_kernel(search, points) if is_reference_slow(evaluator) else []
    minima = minima or _correct_minima(search, [search.evaluate_reference(point) for point in points])
    best = refine_on_reference(evaluator, minima[0], search.rng, should_stop)
    return [best, *(minimum for minimum in minima[1:] if minimum.nllf <= best.nllf + window)]


def _correct_minima(search: MultistartSearch, minima: list[Minimum]) -> list[Minimum]:
    """In order of their cost."""
    evaluator = search.evaluator
    for index, minimum in enumerate(minima[: 1 if evaluator.is_exact else REFINED_MINIMUM_COUNT]):
        minima[index] = apply_defect_correction(evaluator, minimum, search.should_stop)
    return sorted(minima, key=lambda minimum: minimum.nllf)


def _correct_minima_on_kernel(search: MultistartSearch, points: FloatArray) -> list[Minimum]:
    """With refl1d's own kernels only at the best minimum. Empty unless they give the same cost there."""
    with accelerate_reference(evaluator := search.evaluator):
        minima = _correct_minima(search, [evaluate_reference(evaluator, point) for point in points])
    best = evaluate_reference(evaluator, minima[0].point)
    return [best, *minima[1:]] if np.isclose(best.nllf, minima[0].nllf, rtol=1e-4) else []


def filter_by_barrier(evaluator: Evaluator, points: FloatArray, costs: FloatArray, variance: float) -> FloatArray:
    """Drop each point whose straight path to a better one crosses no barrier in the cost."""
    order = np.argsort(costs, kind="stable")[: np.isfinite(costs).sum()]
    points, costs = points[order], costs[order]
    distinct: list[FloatArray] = []
    while len(points) and len(distinct) < MAX_SOLUTIONS:
        distinct.append(points[0])
        points, costs = points[1:], costs[1:]
        is_separate = np.zeros(len(points), bool)
        for fractions in _PATH_FRACTIONS:
            if len(indices := np.flatnonzero(~is_separate)):
                paths = distinct[-1] + fractions * (points[indices] - distinct[-1])[:, None]
                barriers = evaluator.compute_cost(np.concatenate(paths), constrained=False).reshape(len(indices), -1)
                is_separate[indices] = barriers.max(axis=1) > costs[indices] + variance / 2
        points, costs = points[is_separate], costs[is_separate]
    return np.array(distinct)
