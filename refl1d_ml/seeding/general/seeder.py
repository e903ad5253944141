"""Starting points for any problem whose samples are slab stacks."""

from typing import NamedTuple

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_solver import ParameterSolver
from refl1d_ml.forward.slab_map import SlabMap
from refl1d_ml.learning.runtime import Network
from refl1d_ml.numerics.parallel import map_chunks
from refl1d_ml.optimize.continuation import make_log_transform
from refl1d_ml.options import GENERAL
from refl1d_ml.seeding.general.channels import MeasurementChannel, build_channels
from refl1d_ml.seeding.general.preprocessing import Fringes, concatenate_fringes
from refl1d_ml.seeding.general.sampling import needs_all_channels, sample_stacks
from refl1d_ml.seeding.general.slab_distribution import THICKNESS, SlabDistribution
from refl1d_ml.seeding.lookup import apply_network

STRUCTURE = "slabs 1: one turn at placing an interface"  # stored in cards

# In stacks, one for each channel of each sample. In smaller chunks, the overhead of each decoding step dominates.
_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 8, 96
# A search that asks for starts a second time usually asks again, so later calls decode for this many requests.
_REQUESTS_PER_REFILL, _MAX_SURPLUS = 3, 16
# The non-spin-flip channels give only the component of a moment along the guide field. Of this many solutions for its
# other components, a start is the one that best fits all cross-sections, spin flip included.
_CANTED_SOLUTION_COUNT = 4


def find_seeder(evaluator: Evaluator) -> GeneralSeeder | None:
    channels = build_channels(evaluator)
    if not channels or (slab_map := evaluator.slab_map) is None:
        return None
    return apply_network(
        GENERAL,
        lambda card: card.structure == STRUCTURE,
        lambda network: GeneralSeeder(evaluator, slab_map, network, channels),
    )


class _ChannelGroup(NamedTuple):
    """Channels that share their thicknesses, with a curve and a stack for each."""

    fringes: Fringes
    prior: SlabDistribution
    channels_per_sample: int

    @classmethod
    def from_channels(cls, channels: list[MeasurementChannel]) -> _ChannelGroup:
        fringes = concatenate_fringes([channel.extract_fringes() for channel in channels])
        prior = SlabDistribution(*map(np.concatenate, zip(*(channel.prior for channel in channels), strict=True)))
        # One channel usually gives the shared thicknesses, and a local fit then finds the other channels' SLDs.
        return cls(fringes, prior, len(channels) if len(channels) > 1 and needs_all_channels(fringes, prior) else 1)

    def select_curves(self, sample_indices: IntArray) -> IntArray:
        """(channel, sample): all curves for each sample, or one in rotation."""
        return (np.arange(self.channels_per_sample)[:, None] + sample_indices) % len(self.prior.mean)


class GeneralSeeder:
    notes: tuple[str, ...] = ()
    q_shift_scan = None
    draws_independent_samples = True

    def __init__(
        self, evaluator: Evaluator, slab_map: SlabMap, network: Network, channels: list[MeasurementChannel]
    ) -> None:
        self.name, self._session = network.card.name, network.session
        self._evaluator = evaluator
        groups: dict[bytes, list[MeasurementChannel]] = {}  # of channels that share their thicknesses
        for channel in channels:
            groups.setdefault(channel.slabs.slots[THICKNESS].tobytes(), []).append(channel)
        self._groups = [_ChannelGroup.from_channels(group) for group in groups.values()]
        channels = [channel for group in groups.values() for channel in group]
        slots, self._factors, is_approximate = (
            np.concatenate([array[:-1].ravel() for array in arrays])
            for arrays in zip(*(channel.slabs for channel in channels), strict=True)
        )
        prior_std = np.concatenate([group.prior.compute_std().ravel() for group in self._groups])
        scales = np.where(is_approximate, 0, prior_std / self._factors)
        self._solver = ParameterSolver(slab_map.expressions, evaluator.space, slots, scales)
        self._decoded_count = 0
        self._pool: FloatArray | None = None  # starts that have been decoded and not yet returned
        self._solution_count = _CANTED_SOLUTION_COUNT if slab_map.has_spin_flip else 1

    def generate_starts(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Parameters on which no slab depends are uniform over their ranges."""
        if self._pool is None:
            self._pool = self._decode_starts(count, rng)
        elif count > len(self._pool):
            surplus = min((_REQUESTS_PER_REFILL - 1) * count, _MAX_SURPLUS)
            self._pool = np.vstack([self._pool, self._decode_starts(count + surplus - len(self._pool), rng)])
        starts, self._pool = self._pool[:count], self._pool[count:]
        return starts

    def _decode_starts(self, count: int, rng: np.random.Generator) -> FloatArray:
        evaluator, stack_count = self._evaluator, count * max(group.channels_per_sample for group in self._groups)
        chunk_count = 1 if stack_count < 2 * _MIN_CHUNK_SIZE else 2 * -(-stack_count // (2 * _MAX_CHUNK_SIZE))
        chunk_count = min(chunk_count, count)
        chunk_rngs = rng.spawn(chunk_count)  # so that the result does not depend on the thread count
        chunk_samples = np.array_split(self._decoded_count + np.arange(count), chunk_count)
        self._decoded_count += count

        def sample_chunk(chunk: slice) -> FloatArray:
            chunk_rng, samples = chunk_rngs[chunk.start], chunk_samples[chunk.start]
            stacks = [
                sample_stacks(self._session, group.fringes, group.prior, group.select_curves(samples), chunk_rng)
                for group in self._groups
            ]
            return np.hstack([array.reshape(len(samples), -1) for array in stacks]) / self._factors

        values = np.vstack(map_chunks(sample_chunk, chunk_count, 1, evaluator.thread_count))
        values = values.repeat(self._solution_count, axis=0)
        # In one thread, since the expressions may call the user's Python.
        points = self._solver.solve(values, evaluator.space.sample_uniform(len(values), rng))
        if self._solution_count == 1:
            return points
        costs = evaluator.compute_cost(points, make_log_transform(evaluator))
        return points.reshape(count, self._solution_count, -1)[
            np.arange(count), costs.reshape(count, -1).argmin(axis=1)
        ]
