"""Training data for the general network: one sample for each decoding step of a simulated stack."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from refl1d_ml.arrays import FloatArray, RecordArray
from refl1d_ml.learning.data import Batch
from refl1d_ml.numerics.parallel import get_default_thread_count, map_chunks
from refl1d_ml.numerics.simd import SIMD_WIDTH
from refl1d_ml.seeding.general.context_features import CANDIDATE_FEATURE_COUNT, STACK_FEATURE_COUNT
from refl1d_ml.seeding.general.decoding import INNOVATION_GRID, iter_decoding_steps
from refl1d_ml.seeding.general.simulation import SimulatedStacks, simulate_stacks
from refl1d_ml.seeding.general.slab_distribution import CONTRAST, DEPTH, MEAN_SLD, sample_true_innovations

CANDIDATE_COUNT = SIMD_WIDTH  # the true candidate, which is first, and the negatives

_STACKS_PER_INSTRUMENT = 128
_CHUNK_SIZE = 8192
_MIN_CANDIDATE_SPACING = 2.4  # in units of the depth's measurement noise, if the range is wide enough


def generate_batch(count: int, rng: np.random.Generator) -> Batch:
    """The targets (sample, 2) index INNOVATION_GRID for the contrast and the roughness; -1 marks a fixed one."""
    shapes = (STACK_FEATURE_COUNT,), (CANDIDATE_FEATURE_COUNT, CANDIDATE_COUNT), (2,)
    arrays = [np.empty((count, *shape), np.float32) for shape in shapes]
    chunk_rows = np.array_split(rng.permutation(count), -(-count // _CHUNK_SIZE))
    chunk_rngs = rng.spawn(len(chunk_rows))  # so that the result does not depend on the thread count

    def fill_chunk(chunk: slice) -> None:
        rows, chunk_rng = chunk_rows[chunk.start], chunk_rngs[chunk.start]
        while len(rows):
            for *step_arrays, is_valid in _iter_samples(simulate_stacks(_STACKS_PER_INSTRUMENT, chunk_rng), chunk_rng):
                selected = np.flatnonzero(is_valid)[: len(rows)]
                for array, step_array in zip(arrays, step_arrays, strict=True):
                    array[rows[: len(selected)]] = step_array[selected]
                rows = rows[len(selected) :]

    map_chunks(fill_chunk, len(chunk_rows), 1, max(1, get_default_thread_count() // 2))
    return Batch((arrays[0], arrays[1]), arrays[2])


def _iter_samples(stacks: SimulatedStacks, rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    """For each step: both feature arrays, the targets, and whether each true depth is within the searched range."""
    count, is_position = len(stacks.slabs), np.arange(4) < CONTRAST
    for step in iter_decoding_steps(stacks.fringes, np.arange(count)[None], stacks.prior, rng):
        measurement = (step.distribution, step.weights, step.variance_reductions, stacks.slabs, rng)
        innovations = sample_true_innovations(*measurement)
        # The innovation of a fixed quantity has no effect.
        innovations = np.where(np.isnan(innovations), rng.standard_normal(innovations.shape), innovations)
        update_std = step.targets["update_std"][:, DEPTH]
        true_offset, candidates = innovations[:, DEPTH] * update_std, rng.standard_normal((count, 2, CANDIDATE_COUNT))
        candidates[:, DEPTH] = _sample_offsets(step.targets, true_offset, rng) / update_std[:, None]
        candidates[:, MEAN_SLD, 0] = innovations[:, MEAN_SLD]
        features = step.compute_features(candidates)
        step.apply_decisions(innovations, is_position)
        innovations = sample_true_innovations(*measurement)
        step.apply_decisions(np.nan_to_num(innovations), ~is_position)
        classes = np.abs(innovations[:, CONTRAST:, None] - INNOVATION_GRID).argmin(axis=2)
        is_valid = (step.targets["min_offset"] <= true_offset) & (true_offset <= step.targets["max_offset"])
        yield *features, np.where(np.isnan(innovations[:, CONTRAST:]), -1, classes), is_valid


def _sample_offsets(targets: RecordArray, true_offset: FloatArray, rng: np.random.Generator) -> FloatArray:
    """(stack, candidate): a cyclic grid over a subinterval of the range, which does not leak the true offset."""
    low, width = targets["min_offset"], targets["max_offset"] - targets["min_offset"]
    max_interval_count = np.maximum(
        width / (_MIN_CANDIDATE_SPACING * targets["noise_std"][:, DEPTH] * CANDIDATE_COUNT), 1
    )
    length = width / np.round(max_interval_count ** np.minimum(1.7 * rng.random(len(true_offset)), 1))
    start = low + length * np.floor((true_offset - low) / length)
    length, start = length[:, None], start[:, None]
    return start + (true_offset[:, None] - start + length * np.arange(CANDIDATE_COUNT) / CANDIDATE_COUNT) % length
