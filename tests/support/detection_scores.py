"""Precision and recall of a thresholded prediction."""

from typing import NamedTuple

import numpy as np

from refl1d_ml.arrays import FloatArray


class Predictions(NamedTuple):
    actual: FloatArray  # (curve,)
    predicted: FloatArray


class Scores(NamedTuple):
    precision: float
    npv: float
    positive_recall: float
    negative_recall: float
    predicted_negative: float  # the fraction of all samples


def compute_scores(predictions: Predictions, thresholds: tuple[float, float]) -> Scores:
    """`thresholds` are for the actual and the predicted values."""
    is_positive, is_predicted_positive = map(np.greater_equal, predictions, thresholds, strict=True)
    true_positives, true_negatives = (
        np.count_nonzero(is_positive & is_predicted_positive),
        np.count_nonzero(~is_positive & ~is_predicted_positive),
    )
    return Scores(
        true_positives / max(np.count_nonzero(is_predicted_positive), 1),
        true_negatives / max(np.count_nonzero(~is_predicted_positive), 1),
        true_positives / max(np.count_nonzero(is_positive), 1),
        true_negatives / max(np.count_nonzero(~is_positive), 1),
        np.count_nonzero(~is_predicted_positive) / len(is_positive),
    )
