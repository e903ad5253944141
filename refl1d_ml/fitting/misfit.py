"""Detects residuals that are not noise within the error bars, and locates them."""

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import chdtrc

from refl1d_ml.arrays import FloatArray
from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode
from refl1d_ml.fitting.estimate import Estimate
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.local_fits import SolverStage
from refl1d_ml.forward.residual_transform import ResidualTransform
from refl1d_ml.optimize.levenberg_marquardt import minimize_batch
from refl1d_ml.optimize.residual_statistics import estimate_autocorrelation
from refl1d_ml.plots.records import format_curve_name

FALSE_ALARM_PROBABILITY = 1e-4  # of each test
MIN_REPORTED_CHISQ = 1.25
MIN_REPORTED_CORRELATION = 0.4
_MEDIAN_OF_SQUARES = 0.455  # of standard normal residuals
_SMOOTHING_WINDOW = 7  # points
_REWEIGHTING_COUNT = 8
_OUTLIER_RATIO = 2.5  # of the local to the typical χ²
_MAX_LOCAL_FRACTION = 0.5  # of the points
_DOMINANT_FRACTION = 0.8  # of the χ² within the range


def diagnose_misfit(estimate: Estimate) -> list[Diagnostic]:
    evaluator = estimate.evaluator
    datasets = [dataset for dataset in evaluator.datasets if dataset.weight]
    curves = [estimate.residuals[dataset.data_slice] / dataset.weight for dataset in datasets] or [estimate.residuals]
    squares = np.concatenate(curves) ** 2
    if (dof := len(squares) - evaluator.space.parameter_count) < 1:
        return []
    chisq = squares.sum() / dof
    is_large = chisq > MIN_REPORTED_CHISQ and chdtrc(dof, squares.sum()) < FALSE_ALARM_PROBABILITY
    correlations = estimate_autocorrelation(curves)
    is_correlated = bool(correlations) and chisq * (1 + 2 * sum(correlations)) > MIN_REPORTED_CHISQ
    is_correlated = is_correlated and (is_large or correlations[0] > max(MIN_REPORTED_CORRELATION, 4 / np.sqrt(dof)))

    variance = max(float(np.median(squares)) / _MEDIAN_OF_SQUARES, 1.0)
    index, interval = _find_worst_interval(curves, 3 * variance)
    worst = curves[index][interval] ** 2
    is_local = chdtrc(len(worst), worst.sum() / variance) < FALSE_ALARM_PROBABILITY / len(squares)
    if not (is_large or is_correlated or is_local):
        return []

    if (is_large or is_correlated) and worst.sum() < 0.25 * (squares.sum() - dof):
        # No short interval explains the misfit, so name the long one whose residuals exceed the average.
        index, interval = _find_worst_interval(curves, 1.1 * squares.mean())
        worst, is_local = curves[index][interval] ** 2, False
    if is_correlated or (is_local and len(worst) > 2):
        finding = f"The model does not describe the data (chisq {estimate.chisq:.4g})"
        remedy = "Check the resolution, intensity and background, and look for a missing layer or a too narrow range."
    elif is_local:
        finding, remedy = "The data have an outlier", "Check that measurement, and remove it if it is faulty."
    else:
        finding = f"The residuals look like noise, but are {np.sqrt(chisq):.2g} times the error bars"
        remedy = "Check how dR was computed."
    location = ""
    if datasets and (is_local or is_correlated):
        q, name = datasets[index].q[interval], _format_name(datasets, index)
        location = (
            f": the largest residuals, {np.sqrt(worst.mean()):.3g} times dR, lie at Q = {q[0]:.4g} to {q[-1]:.4g} 1/A"
            + (f" of {name}" if len(datasets) > 1 else "")
            + f", with {worst.sum() / squares.sum():.0%} of chisq in {len(worst)} of {len(squares)} points"
        )
    elif datasets:
        q = np.concatenate([dataset.q for dataset in datasets])
        location = f", at all Q from {q.min():.4g} to {q.max():.4g} 1/A"
    return [Diagnostic(DiagnosticCode.MISFIT, f"{finding}{location}. {remedy}")]


def locate_misfit(
    evaluator: Evaluator, transform: ResidualTransform, starts: FloatArray, bounds: FloatArray
) -> tuple[tuple[float, float] | None, str]:
    """The Q range in 1/Å with the largest excess of χ², if there is one, and its description.

    The residuals are those of the best robust fit from `starts`, which that range does not distort.
    """
    datasets, fits = evaluator.datasets, (_fit_robustly(evaluator, transform, start, bounds) for start in starts)
    squares, threshold = min(fits, key=lambda fit: np.log1p(fit[0]).sum())
    q = np.concatenate([dataset.q for dataset in datasets])
    order = np.argsort(q, kind="stable")
    indices = order[_find_worst_interval([np.sqrt(np.minimum(squares[order], 10 * threshold))], threshold)[1]]
    if not _SMOOTHING_WINDOW // 2 < len(indices) <= _MAX_LOCAL_FRACTION * len(q):
        return None, "The misfit is not confined to one Q range."
    low, high = q[indices[[0, -1]]].tolist()
    is_inside = (low <= q) & (q <= high)
    totals = np.array([(squares * is_inside)[dataset.data_slice].sum() for dataset in datasets])
    index = int(totals.argmax())
    channel = (
        f", mainly in {_format_name(datasets, index)}" if totals[index] > _DOMINANT_FRACTION * totals.sum() else ""
    )
    return (low, high), (
        f"The misfit is largest from Q = {low:.3g} to {high:.3g} 1/A{channel}. A fit that discounts this range has a "
        f"chisq per point of {squares[is_inside].mean():.3g} there and {squares[~is_inside].mean():.3g} elsewhere."
    )


def _fit_robustly(
    evaluator: Evaluator, transform: ResidualTransform, point: FloatArray, bounds: FloatArray
) -> tuple[FloatArray, float]:
    """The squared residuals (datum,) of a reweighted fit, and the local χ² above which it discounts the data."""
    squares = np.nan_to_num(evaluator.compute_residuals(point, transform)) ** 2
    for _ in range(_REWEIGHTING_COUNT):
        local = np.hstack(
            [uniform_filter1d(squares[item.data_slice], _SMOOTHING_WINDOW) for item in evaluator.datasets]
        )
        threshold = _OUTLIER_RATIO * max(float(np.median(local)), 1.0)
        error_factors = np.maximum(local / threshold, 1)
        stage = SolverStage(transform.scale_errors(error_factors), max_steps=20, tolerance=1e-3, damping=0.01)
        (point,), _ = minimize_batch(evaluator, point[None], [stage], bounds)
        squares = np.nan_to_num(evaluator.compute_residuals(point, stage.transform) * error_factors) ** 2
    return squares, threshold


def _find_worst_interval(curves: list[FloatArray], threshold: float) -> tuple[int, slice]:
    """The curve, and the interval within it, with the largest sum of (residual² − threshold)."""
    candidates = []
    for index, residuals in enumerate(curves):
        sums = np.concatenate([[0], np.cumsum(residuals**2 - threshold)])
        scores = sums[1:] - np.minimum.accumulate(sums[:-1])
        stop = int(np.argmax(scores)) + 1
        candidates.append((scores.max(), index, int(np.argmin(sums[:stop])), stop))
    _, index, start, stop = max(candidates)
    return index, slice(start, stop)


def _format_name(datasets: list[Dataset], index: int) -> str:
    dataset = datasets[index]
    return format_curve_name(str(dataset.probe.name or f"curve {index + 1}"), dataset.cross_section).replace("−", "-")
