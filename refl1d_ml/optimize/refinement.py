"""Compares the kernel with the reference at the minima of a search, and repeats the search where they disagree."""

import math
from collections.abc import Sequence

from refl1d_ml.forward.factory import MAX_REFINEMENT, build_evaluator, build_reference_evaluator
from refl1d_ml.optimize.defect_correction import (
    DEFECT_TOLERANCE,
    MAX_REFERENCE_DATA,
    apply_defect_correction,
    get_squared_defect,
)
from refl1d_ml.optimize.multistart import MultistartSearch, StartGenerator
from refl1d_ml.optimize.residual_statistics import ResidualStatistics

CHECKED_MINIMUM_COUNT = 2  # of an approximate evaluator
# The squared defect relative to χ² at which a kernel may have ranked the basins wrongly, and at which it is unusable.
REPEAT_THRESHOLD = 0.1
REFERENCE_THRESHOLD = 1.0


def measure_defect(search: MultistartSearch) -> float:
    """The largest squared defect at the best minima, relative to the larger of χ² and its expected value."""
    evaluator = search.evaluator
    points = search.archive.get_distinct_minima(1 if evaluator.is_exact else CHECKED_MINIMUM_COUNT)
    minima = [search.evaluate_reference(point) for point in points]
    ratios = (
        get_squared_defect(evaluator, minimum) / max(2 * cost, len(evaluator.data))
        for minimum, cost in zip(minima, evaluator.compute_cost(points, constrained=False), strict=True)
    )
    return float(max(ratios))


def refine_search(
    search: MultistartSearch, has_settled: bool, generators: Sequence[StartGenerator]
) -> tuple[MultistartSearch, bool]:
    """The search on an evaluator that is accurate at its minima, and whether that search has settled."""
    evaluator = search.evaluator
    if evaluator.fallback_reason or not len(search.costs) or search.should_stop():
        return search, has_settled
    if not (defect := measure_defect(search)) > DEFECT_TOLERANCE / 2:
        return search, has_settled
    # Each level divides the squared defect by at least 4.
    level = math.ceil(min(math.log(defect / (DEFECT_TOLERANCE / 2), 4), MAX_REFINEMENT))
    center = evaluator.space.denormalize(search.points[0])
    evaluator = build_evaluator(evaluator.problem, evaluator.core_count, refinement=level, center=center)
    if not len((refined := search.transfer_to(evaluator)).costs):
        return search, has_settled
    if defect > REPEAT_THRESHOLD:
        remaining_defect = 0.0 if evaluator.fallback_reason else measure_defect(refined)
        is_unusable = remaining_defect > REFERENCE_THRESHOLD and not _has_white_reference_residuals(refined)
        if is_unusable and len(evaluator.data) <= MAX_REFERENCE_DATA:
            refined, remaining_defect = refined.transfer_to(build_reference_evaluator(evaluator)), 0.0
        if remaining_defect < defect / 2:
            has_settled = refined.run(refined.points[:1], generators)
    return refined, has_settled


def _has_white_reference_residuals(search: MultistartSearch) -> bool:
    """Whether the best basin fits the data on the reference too. The parameters can absorb even a large defect."""
    evaluator = search.evaluator
    best = apply_defect_correction(evaluator, search.evaluate_reference(search.points[0]), search.should_stop)
    residuals = evaluator.compute_residuals(best.point, best.transform)
    return ResidualStatistics.from_residuals(residuals, evaluator.space.parameter_count).is_noise
