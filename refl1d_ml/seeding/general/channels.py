"""Splits a problem into the general network's inputs: one slab stack with a prior for each contrast or spin channel."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refl1d_ml.arrays import BoolArray, FloatArray, IntArray, RecordArray
from refl1d_ml.forward.datasets import Dataset
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.slab_map import SlabMap
from refl1d_ml.seeding.general.preprocessing import Fringes, extract_fringes
from refl1d_ml.seeding.general.slab_distribution import RHO, ROUGHNESS, THICKNESS, SlabDistribution

MAX_LAYERS = 12

_MAX_CHANNELS = 16
_MAX_SCALED_THICKNESS = 6000.0  # maximum total thickness × maximum Q
_MIN_Q_COUNT = 24
_MIN_SLICE_COUNT = 4  # of a graded layer
_MIN_GRADED_FRINGE_COUNT = 12  # with fewer possible fringe orders, the search is for the shape of the graded layer
_GRADED_ROUGHNESS = 0.2  # between the halves of a graded layer, as a fraction of its thickness
_OVERSAMPLING = 1.3  # at the Nyquist count, a thickness near its upper bound has an alias within its range
_PRIOR_SAMPLE_COUNT = 48
_SPIN_FLIP_CROSS_SECTIONS = (1, 2)
_TAIL_DIVISOR = 20  # the last 1/20 of a curve bounds its background


class SlabExpressions(NamedTuple):
    """Each field is (4, interface): the quantities of a `SlabDistribution`, and then the absorption."""

    slots: IntArray
    factors: FloatArray  # each value is its factor times its slot
    is_approximate: BoolArray  # whether it approximates a graded profile, and so determines no parameter


@dataclass(frozen=True)
class MeasurementChannel:
    """One contrast or spin channel."""

    slabs: SlabExpressions
    datasets: list[Dataset]
    beam_ranges: FloatArray  # (dataset, 2, 2): the ranges of the intensity and of the background
    prior: SlabDistribution  # of one stack

    def extract_fringes(self) -> Fringes:
        """Of the data sets merged into one curve."""
        segments = []
        for dataset, (intensity_range, background_range) in zip(self.datasets, self.beam_ranges, strict=True):
            r, min_background = dataset.r[None], background_range[0]
            # The ranges can be very wide, but total reflection gives the intensity, and the tail bounds the background.
            peak = np.max(r - 2 * np.abs(dataset.dr), axis=1, keepdims=True)
            has_plateau = (r[:, dataset.q > 1.1 * dataset.q[0]] > 0.8 * peak).any(axis=1, keepdims=True)
            has_plateau &= peak > max(intensity_range[0], 0)
            intensity = np.where(has_plateau, np.minimum(peak, intensity_range[1]), intensity_range.mean())
            tail_mean = r[:, -1 - len(dataset.q) // _TAIL_DIVISOR :].mean(axis=1, keepdims=True)
            max_background = np.clip(tail_mean, *background_range)
            background = (min_background + 2 * max_background) / 3
            rows = (r - background, np.abs(dataset.dr), (max_background - min_background) / 12**0.5)
            segments.append(np.broadcast_arrays(*rows) / intensity)
        q, dq = np.hstack([(dataset.q, dataset.dq) for dataset in self.datasets])
        order = np.argsort(q, kind="stable")
        r, dr, background_std = np.concatenate(segments, axis=2)[:, :, order]
        return extract_fringes(q[order], dq[order], r, dr, background_std[:, -1], self.prior, _OVERSAMPLING)


def build_channels(evaluator: Evaluator) -> list[MeasurementChannel]:
    """A channel for each distinct stack, or none if any part of the problem is outside the network's domain."""
    if (slab_map := evaluator.slab_map) is None:
        return []
    stacks: dict[bytes, tuple[SlabExpressions, list[Dataset]]] = {}
    for index, dataset in enumerate(evaluator.datasets):
        if dataset.cross_section not in _SPIN_FLIP_CROSS_SECTIONS:
            if index not in slab_map.channels:
                return []
            slabs = _merge_slices(*slab_map.channels[index])
            if not 1 <= slabs.slots.shape[1] - 1 <= MAX_LAYERS:
                return []
            stacks.setdefault(slabs.slots.tobytes(), (slabs, []))[1].append(dataset)
    q_counts = [len(np.unique(np.hstack([dataset.q for dataset in datasets]))) for _, datasets in stacks.values()]
    if not 0 < len(stacks) <= _MAX_CHANNELS or min(q_counts) < _MIN_Q_COUNT:
        return []
    if any(
        slabs.is_approximate.any() and _count_fringe_orders(slab_map, slabs, datasets) < _MIN_GRADED_FRINGE_COUNT
        for slabs, datasets in stacks.values()
    ):
        return []
    channels = [_build_channel(evaluator, slab_map, slabs, datasets) for slabs, datasets in stacks.values()]
    has_free_slab = any(channel.prior.covariance.any() for channel in channels)
    return channels if has_free_slab and all(map(_is_supported, channels)) else []


def _merge_slices(slabs: RecordArray, potentials: IntArray) -> SlabExpressions:
    """If there are too many slabs, replace each graded layer by two halves, which have the SLDs of its ends."""
    slots = np.array([slabs["thickness"][1:], potentials[1:], slabs["roughness"][:-1], slabs["absorption"][1:]])
    factors, is_approximate = np.ones(slots.shape), np.zeros(slots.shape, bool)
    if slots.shape[1] <= MAX_LAYERS + 1:
        return SlabExpressions(slots, factors, is_approximate)
    is_kept = np.ones(slots.shape[1], bool)
    # Slices have equal thicknesses, and no roughness between them.
    starts_layer = (np.diff(slots[THICKNESS]) != 0) | (slots[ROUGHNESS, 1:] != 0)
    for indices in np.split(np.arange(len(is_kept)), 1 + np.flatnonzero(starts_layer)):
        is_periodic = 2 * len(np.unique(slots[RHO, indices])) <= len(indices)
        if len(indices) >= _MIN_SLICE_COUNT and not is_periodic:
            ends, last = indices[[0, -1]], indices[-1]
            is_kept[indices[1:-1]] = False
            factors[THICKNESS, ends] = len(indices) / 2
            slots[ROUGHNESS, last], factors[ROUGHNESS, last] = slots[THICKNESS, last], _GRADED_ROUGHNESS * len(indices)
            is_approximate[RHO, ends] = is_approximate[ROUGHNESS, last] = True
    return SlabExpressions(slots[:, is_kept], factors[:, is_kept], is_approximate[:, is_kept])


def _count_fringe_orders(slab_map: SlabMap, slabs: SlabExpressions, datasets: list[Dataset]) -> float:
    """The number of fringes at the maximum Q that the ranges of the thicknesses span."""
    span = np.ptp(slab_map.expressions.get_bounds(slabs.slots[THICKNESS])[0], axis=1) @ slabs.factors[THICKNESS]
    return float(span * max(dataset.q[-1] for dataset in datasets) / (2 * np.pi))


def _is_supported(channel: MeasurementChannel) -> bool:
    scaled_thickness = channel.prior.thickness_range[0, 1].sum() * max(dataset.q[-1] for dataset in channel.datasets)
    is_finite = all(np.isfinite(array).all() for array in (*channel.prior, channel.beam_ranges))
    has_intensity = (channel.beam_ranges[:, 0].sum(axis=1) > 0).all()
    return bool(is_finite and has_intensity and scaled_thickness <= _MAX_SCALED_THICKNESS)


def _build_channel(
    evaluator: Evaluator, slab_map: SlabMap, slabs: SlabExpressions, datasets: list[Dataset]
) -> MeasurementChannel:
    slots, factors, expressions = slabs.slots, slabs.factors[..., None], slab_map.expressions
    beam_slots = [slab_map.beams[evaluator.datasets.index(dataset)] for dataset in datasets]
    bounds, jacobian = expressions.get_bounds(np.append(slots, beam_slots))
    slab_bounds = bounds[: slots.size].reshape(*slots.shape, 2) * factors
    jacobian = (jacobian[: slots.size].reshape(*slots.shape, -1) * factors)[:-1]
    slab_bounds[THICKNESS] = np.maximum(slab_bounds[THICKNESS], 0)
    center, covariance = slab_bounds.mean(axis=2), jacobian @ jacobian.transpose(0, 2, 1) / 12
    if slab_map.has_spin_flip or slabs.is_approximate.any():
        # These SLDs are not monotonic in the parameters, so the corners of the ranges do not bound them.
        points = evaluator.space.sample_uniform(_PRIOR_SAMPLE_COUNT, np.random.default_rng(0))
        rho = expressions.evaluate(points, slots[RHO])
        center[RHO], covariance[RHO] = rho.mean(axis=0), np.cov((rho - rho[0]).T)
    thickness_range = slab_bounds[None, THICKNESS].transpose(0, 2, 1)
    prior = SlabDistribution(center[None, :-1], covariance[None], thickness_range, center[None, -1])
    return MeasurementChannel(slabs, datasets, bounds[slots.size :].reshape(-1, 2, 2), prior)
