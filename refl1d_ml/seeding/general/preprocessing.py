"""Rebins a measured curve on a uniform grid of refracted Q, and divides out its decay to leave the fringes."""

from functools import cache
from typing import NamedTuple

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.tables import FOUR_PI
from refl1d_ml.numerics.rebinning import compute_bin_means
from refl1d_ml.numerics.simd import allocate_aligned, copy_aligned, round_up_to_simd_width
from refl1d_ml.seeding.general.slab_distribution import RHO, THICKNESS, SlabDistribution

SLD_TO_QC_SQUARED = 4 * FOUR_PI  # from an SLD in 1e-6/Å² to the square of its critical Q in 1/Å
# Rows of `Fringes.bins`: Q in the incident medium and in the layers, its variance within a bin, the fringes relative to
# their envelope, their weight given the error bars, and the envelope as a sum of squared SLD contrasts.
Q, REFRACTED_Q, Q_VARIANCE, SIGNAL, WEIGHT, ENVELOPE = range(6)
LOW_Q_BIN_COUNT = 64
LOW_Q_FRACTION = 0.5  # of `Fringes.q_scale`

_MIN_BINS, _MAX_BINS = 48, 1024
_MIN_TOTAL_REFLECTION = 0.25  # R
_SCALED_DISTANCES = np.geomspace(15, 3840, 17)  # distance × maximum Q
_SIGNAL_BIN_COUNT = 48
_ENVELOPE_BIN_COUNT = 16
# The powers of Q in the envelope's logarithm. A higher order would absorb the few fringes of a thin stack.
_ENVELOPE_POWERS = ((0, 2), (0, 1, 2), (0, 1, 2, 3, 4))
_ENVELOPE_THRESHOLDS = (25.0, 70.0)  # the thickness × Q from which the next set of powers applies


class Fringes(NamedTuple):
    q_scale: FloatArray  # (curve,) 1/Å: the highest Q with a signal. Length features are multiplied by it.
    bins: FloatArray  # (curve, row, bin), float32
    bin_counts: IntArray  # (curve,): the remaining bins are padding
    tail_power: FloatArray  # (curve, depth): the fraction of the fringes' power from distances beyond each depth
    depth_step: FloatArray  # (curve,) Å
    distances: FloatArray  # (curve, distance) Å, ascending
    max_resolved_q: FloatArray  # (curve, distance) 1/Å: the highest Q at which a distance's fringes are resolved
    critical_sld: FloatArray  # (curve,) the SLD whose critical Q is the end of total reflection, or 0
    low_q_log_r: FloatArray  # (curve, LOW_Q_BIN_COUNT): ln R, from Q = 0 to LOW_Q_FRACTION × q_scale


def extract_fringes(
    q: FloatArray,
    dq: FloatArray,
    r: FloatArray,
    dr: FloatArray,
    background_std: FloatArray,
    prior: SlabDistribution,
    oversampling: float = 1.0,
) -> Fringes:
    """`r` and `dr` (curve, datum) are normalized, without background, at sorted `q`. `background_std` is (curve,).

    The bin count is `oversampling` times the Nyquist count of the maximum thickness.
    """
    spacing, background_std = np.gradient(q) + 1e-9, background_std[:, None]
    thickness, rho = prior.mean[:, THICKNESS], prior.mean[:, RHO]
    total_thickness, max_thickness = thickness.sum(axis=1), prior.thickness_range[:, 1].sum(axis=1)
    max_thickness *= oversampling
    mean_sld = (thickness * rho).sum(axis=1) / (total_thickness + 1e-9)
    critical_sld = np.max(q * (r - 3 * dr > _MIN_TOTAL_REFLECTION), axis=1) ** 2 / SLD_TO_QC_SQUARED
    # The Born approximation holds only from slightly above the critical edge.
    q_min = np.minimum(np.maximum(1.15 * np.sqrt(SLD_TO_QC_SQUARED * critical_sld), q[0]), 0.7 * q[-1])
    mean_sld = np.minimum(mean_sld, (q_min / 1.1) ** 2 / SLD_TO_QC_SQUARED)
    q_scale = np.maximum(_find_signal_limit(q, r, dr, background_std, spacing), 1.3 * q_min)
    q_scale = np.minimum(q_scale, q_min + _MAX_BINS * np.pi / (max_thickness + 1e-9))
    # The 80th percentile over the curves: few stacks have their maximum thickness.
    nyquist_count = np.sort((q_scale - q_min) * max_thickness / np.pi)[len(r) * 4 // 5]
    bin_count = round_up_to_simd_width(int(np.clip(min(nyquist_count, 2 * len(q)), _MIN_BINS, _MAX_BINS)))

    # Fringes are periodic in the refracted Q.
    qc_squared = SLD_TO_QC_SQUARED * mean_sld[:, None]
    low, high = (np.sqrt(np.maximum(limit[:, None] ** 2 - qc_squared, 1e-10)) for limit in (q_min, q_scale))
    step = (high - low) / bin_count
    edges = np.sqrt(np.maximum((low + step * np.arange(bin_count + 1)) ** 2 + qc_squared, 0))
    centers, refracted_q = (edges[:, 1:] + edges[:, :-1]) / 2, low + step * (np.arange(bin_count) + 0.5)
    data_spacing = np.interp(centers, q, spacing)
    rq4_to_power = (refracted_q / centers / FOUR_PI) ** 2  # from R Q⁴ to squared SLD contrasts
    power, error = compute_bin_means(q, np.stack([r, dr]) * q**4, edges) * rq4_to_power
    error = np.hypot(error * np.sqrt(np.minimum(data_spacing / step, 1)), background_std * centers**4 * rq4_to_power)

    envelope = _fit_envelope(np.maximum(power, error / 2 + 1e-20), total_thickness * q_scale)
    signal, weight = np.clip(power / envelope - 1, -2, 5), 1 / (1 + 2 * (error / envelope) ** 2)
    q_variance = np.interp(centers, q, dq) ** 2 + step**2 / 12 + data_spacing**2 / 6
    bins = copy_aligned(np.stack([centers, refracted_q, q_variance, signal, weight, envelope], axis=1))

    distances = _SCALED_DISTANCES / q[-1]
    excess_variance = (q_variance - q_variance.min(axis=1, keepdims=True))[:, None, :: bin_count // 16]
    resolved_fraction = np.mean(excess_variance * distances[:, None] ** 2 < 4, axis=2)
    max_resolved_q = q_min[:, None] + (q_scale - q_min)[:, None] * resolved_fraction
    low_q_r = compute_bin_means(q, r, LOW_Q_FRACTION * q_scale[:, None] * np.linspace(0, 1, LOW_Q_BIN_COUNT + 1))
    tail_power, depth_step = _compute_tail_power(signal * weight), np.pi / (bin_count * step[:, 0])
    distances, low_q_log_r = np.tile(distances, (len(r), 1)), np.log(np.maximum(low_q_r, 1e-4))
    arrays = (tail_power, depth_step, distances, max_resolved_q, critical_sld, low_q_log_r)
    return Fringes(q_scale, bins, np.full(len(r), bin_count), *(np.ascontiguousarray(array, float) for array in arrays))


def concatenate_fringes(items: list[Fringes]) -> Fringes:
    """Of items with one curve each, padded to the largest bin count."""
    if len(items) == 1:
        return items[0]
    bin_count = max(item.bins.shape[2] for item in items)
    bins = allocate_aligned((len(items), items[0].bins.shape[1], bin_count))
    tail_power = np.empty((len(items), bin_count + 1))
    for index, item in enumerate(items):
        bins[index, :, : item.bins.shape[2]] = item.bins[0]
        tail_power[index] = item.tail_power[0].take(np.arange(bin_count + 1), mode="clip")
    padded = {"bins": bins, "tail_power": tail_power}
    fields = zip(Fringes._fields, zip(*items, strict=True), strict=True)
    return Fringes(*(padded[name] if name in padded else np.concatenate(arrays) for name, arrays in fields))


def _fit_envelope(power: FloatArray, scaled_thickness: FloatArray) -> FloatArray:
    """(curve, bin): the smooth decay of a positive `power`. `scaled_thickness` (curve,) is thickness × Q."""
    coarse_power = power.reshape(len(power), _ENVELOPE_BIN_COUNT, -1).mean(axis=2)
    matrices = _get_smoothing_matrices(power.shape[1])[np.searchsorted(_ENVELOPE_THRESHOLDS, scaled_thickness)]
    return np.exp(np.log(coarse_power)[:, None] @ matrices)[:, 0]


def _compute_tail_power(signal: FloatArray) -> FloatArray:
    bin_count = signal.shape[1]
    window = np.sqrt(np.sin(np.pi * (np.arange(bin_count) + 0.5) / bin_count))
    spectrum = np.abs(np.fft.rfft(signal * window, 2 * bin_count)) ** 2 + 1e-9
    tail_power = np.cumsum(spectrum[:, ::-1], axis=1)[:, ::-1]
    return tail_power / tail_power[:, :1]


def _find_signal_limit(
    q: FloatArray, r: FloatArray, dr: FloatArray, background_std: FloatArray, spacing: FloatArray
) -> FloatArray:
    """(curve,): the Q above which the rebinned R is within 3σ of zero."""
    edges = np.linspace(q[0], q[-1], _SIGNAL_BIN_COUNT + 1)
    mean, error = compute_bin_means(q, np.stack([r, dr]), edges)
    error = error * np.sqrt(np.minimum(np.interp(edges[1:], q, spacing) / (edges[1] - edges[0]), 1))
    return edges[_SIGNAL_BIN_COUNT - np.argmax((mean > 3 * np.hypot(error, background_std))[:, ::-1], axis=1)]


@cache
def _get_smoothing_matrices(bin_count: int) -> FloatArray:
    """(set of powers, coarse bin, bin): each evaluates the least-squares polynomial through the coarse bins."""
    coarse, fine = ((np.arange(count)[:, None] + 0.5) / count for count in (_ENVELOPE_BIN_COUNT, bin_count))
    return np.array([(fine**p @ np.linalg.pinv(coarse**p)).T for p in map(np.array, _ENVELOPE_POWERS)])
