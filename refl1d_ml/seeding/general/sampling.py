"""Samples slab stacks from the general network."""

from functools import partial

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray, RecordArray
from refl1d_ml.learning.runtime import Session
from refl1d_ml.numerics.simd import SIMD_WIDTH, round_up_to_simd_width
from refl1d_ml.seeding.general.decoding import INNOVATION_GRID, DecodingStep, iter_decoding_steps
from refl1d_ml.seeding.general.geometry import ANCHOR_STEP
from refl1d_ml.seeding.general.preprocessing import SLD_TO_QC_SQUARED, Fringes
from refl1d_ml.seeding.general.slab_distribution import CONTRAST, DEPTH, MEAN_SLD, RHO, THICKNESS, SlabDistribution

_CANDIDATE_SPACING = 4.5  # in units of the depth's measurement noise
_MAX_CANDIDATES = 256
_MAX_SHARED_SLD_COUNT = 3.0  # above it, the first channel decides the depth, and each other channel its own SLD
_MAX_REFRACTION_PHASE_STD = 0.18  # radians at the highest Q, for decoding one channel alone
_TEMPERATURE_RANGE = (0.05, 0.7)  # over the samples: a low temperature hits more often, and a high one keeps diversity
_TEMPERATURE_EXPONENT = 0.3  # the temperature grows with this power of the channel count


def needs_all_channels(fringes: Fringes, prior: SlabDistribution) -> bool:
    """Whether a layer is so thick that its SLD sets the fringe order. A local fit cannot correct that SLD."""
    sld_integral_std = prior.compute_std()[:, RHO] * prior.mean[:, THICKNESS]
    return bool(sld_integral_std.max() * SLD_TO_QC_SQUARED / (2 * fringes.q_scale.max()) > _MAX_REFRACTION_PHASE_STD)


def sample_stacks(
    session: Session, fringes: Fringes, prior: SlabDistribution, curve_indices: IntArray, rng: np.random.Generator
) -> FloatArray:
    """(sample, curve, quantity, interface), where NaN marks a curve that a sample does not decode.

    `prior` has a stack for each curve of `fringes`, and all share their thicknesses. `curve_indices` (channel, sample)
    are the curves that each sample decodes jointly.
    """
    channel_count, count = curve_indices.shape
    distribution = prior.copy_stacks(curve_indices.ravel())
    temperatures = np.tile(rng.uniform(*_TEMPERATURE_RANGE, (count,)).astype(np.float32), channel_count)
    for step in iter_decoding_steps(fringes, curve_indices, distribution, rng):
        targets, innovations = step.targets[:count], np.empty((channel_count * count, 4))
        sample = partial(_sample_decisions, session, step, temperatures, innovations, rng)
        if step.kind == ANCHOR_STEP:  # it decides no depth and no mean SLD
            sample(slice(None), np.zeros((count, 2, 1), np.float32))
            step.apply_decisions(innovations)
            continue
        sld_counts = np.maximum(targets["prior_std"][:, MEAN_SLD] / targets["noise_std"][:, MEAN_SLD], 1)
        candidates = _generate_candidates(targets, sld_counts, rng)
        if channel_count > 1 and sld_counts.sum() > _MAX_SHARED_SLD_COUNT * count:
            sample(slice(count), candidates)
            update_std = step.targets["update_std"][:, DEPTH].reshape(channel_count, count)
            candidates = rng.standard_normal(((channel_count - 1) * count, 2, 2 * SIMD_WIDTH), np.float32)
            candidates[:, DEPTH] = (innovations[:count, DEPTH] * update_std[0] / update_std[1:]).reshape(-1, 1)
            sample(slice(count, None), candidates)
        else:
            sample(slice(None), candidates)
        step.apply_decisions(innovations)
    stacks = np.full((count, *prior.mean.shape), np.nan)
    stacks[np.arange(count), curve_indices] = distribution.mean.reshape(channel_count, count, 3, -1)
    return stacks


def _sample_decisions(
    session: Session,
    step: DecodingStep,
    temperatures: FloatArray,
    innovations: FloatArray,
    rng: np.random.Generator,
    stacks: slice,
    candidates: FloatArray,
) -> None:
    """Fill `innovations[stacks]`. `candidates` (sample, 2, candidate) are shared by the channels of those stacks."""
    temperatures, innovations = temperatures[stacks], innovations[stacks]
    sample_count, _, candidate_count = candidates.shape
    channel_count = len(innovations) // sample_count
    padded = np.zeros((channel_count, sample_count, 2, round_up_to_simd_width(candidate_count)), np.float32)
    padded[..., :candidate_count] = candidates
    stack_features, candidate_features = step.compute_features(padded.reshape(len(innovations), 2, -1), stacks)
    noise = np.zeros((channel_count, sample_count, candidate_count), np.float32)
    # Each channel's score includes the shared prior, so their sum is overconfident.
    scales = temperatures[:sample_count, None] * channel_count**_TEMPERATURE_EXPONENT
    noise[0] = scales * _sample_gumbel(noise.shape[1:], rng)
    selected_indices, logits = session.run(stack_features, candidate_features[..., :candidate_count], noise)
    selected = candidates[np.arange(sample_count), :, selected_indices.astype(int)]
    innovations.reshape(channel_count, sample_count, 4)[..., :CONTRAST] = selected
    logits += temperatures[:, None, None] * _sample_gumbel(logits.shape, rng)
    innovations[:, CONTRAST:] = INNOVATION_GRID[logits.argmax(axis=2)]


def _sample_gumbel(shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    """In float32, which takes a fraction of the time of `rng.gumbel`."""
    return -np.log(rng.standard_exponential(shape, np.float32) + 1e-30)


def _generate_candidates(targets: RecordArray, sld_counts: FloatArray, rng: np.random.Generator) -> FloatArray:
    """(stack, 2, candidate): equally spaced depths, each with a random mean SLD.

    `sld_counts` (stack,) is approximately how many mean SLDs the refraction distinguishes.
    """
    min_offset, update_std = targets["min_offset"], targets["update_std"][:, DEPTH]
    width = targets["max_offset"] - min_offset
    required_count = (width / targets["noise_std"][:, DEPTH]) @ sld_counts / (_CANDIDATE_SPACING * len(targets))
    count = round_up_to_simd_width(min(int(required_count) + 1, _MAX_CANDIDATES))
    candidates = np.empty((len(targets), 2, count), np.float32)
    candidates[:, MEAN_SLD] = rng.standard_normal((len(targets), count), np.float32)
    spacing = width / (count * update_std)
    first = min_offset / update_std + spacing * rng.random(len(targets), np.float32)
    candidates[:, DEPTH] = first[:, None] + spacing[:, None] * np.arange(count, dtype=np.float32)
    return candidates
