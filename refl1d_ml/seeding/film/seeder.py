"""Starting points for a film on oxidized silicon, measured with X-rays, from a network that needs no training.

A problem is recognized by its slabs, so its parameters may have any names, and the slabs may be expressions of them.
"""

from functools import cache

import numpy as np

from refl1d_ml.arrays import FloatArray, IntArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.parameter_solver import ParameterSolver
from refl1d_ml.forward.slab_map import SlabMap
from refl1d_ml.learning.cards import Card
from refl1d_ml.learning.runtime import Network
from refl1d_ml.numerics.rebinning import compute_bin_means
from refl1d_ml.seeding.common.mixture import REGRESSOR, GaussianMixture, MixtureSeeder
from refl1d_ml.seeding.common.q_shift_scan import INPUT_SHIFTS
from refl1d_ml.seeding.lookup import apply_network

STRUCTURE = "film 1: one layer on oxidised silicon, by X-rays"  # stored in cards

# The *quantities*, in Å and in 1e-6/Å² relative to the ambient medium.
RANGES = {
    "film thickness": (20.0, 1000.0),
    "film roughness": (0.0, 100.0),
    "film SLD": (1.0, 14.0),
    "oxide thickness": (0.0, 60.0),
    "oxide roughness": (0.0, 20.0),
    "oxide SLD": (12.0, 23.0),
    "silicon roughness": (0.0, 20.0),
    "silicon SLD": (17.0, 23.0),
    "film absorption": (0.0, 0.6),
    "oxide absorption": (0.0, 0.6),
    "silicon absorption": (0.0, 0.6),
}
LOW, HIGH = np.array(list(RANGES.values())).T
SPAN = HIGH - LOW
TARGET_SLICE, SUBSTRATE_SLICE = slice(0, 3), slice(3, 8)  # the network's outputs, and its conditioning inputs
CONDITIONING_COUNT = 9  # inputs after the curve: five for the substrate, and four for the Q sampling
MAX_RELATIVE_ROUGHNESS = 0.5  # of the film's thickness

Q = np.linspace(0.02, 0.15, 109)  # 1/Å
BIN_EDGES = np.linspace(Q[0] - (Q[1] - Q[0]) / 2, Q[-1] + (Q[1] - Q[0]) / 2, len(Q) + 1)
MAX_Q_MIN, MIN_Q_MAX, MIN_Q_COUNT = 0.04, 0.1, 16  # requirements on the measured points within BIN_EDGES

_Q4_SCALE = 0.014  # 1/Å: R (Q / _Q4_SCALE)⁴ is about 1 for bare silicon
_RANGE_TOLERANCE = 1e-6


def find_seeder(evaluator: Evaluator) -> MixtureSeeder | None:
    film = FilmProblem.from_evaluator(evaluator)
    return apply_network(REGRESSOR, film.is_compatible, film.build_seeder) if film else None


def encode_inputs(
    q: FloatArray, dq: FloatArray, r: FloatArray, substrate: FloatArray, q_shifts: FloatArray | None = None
) -> FloatArray:
    """(row, input): ln(R Q⁴) at each of `Q`, and then the conditioning inputs.

    Either `r` (row, datum) and `substrate` (row, 5) hold many curves, or they hold one and each shift gives a row.
    """
    edges = BIN_EDGES if q_shifts is None else BIN_EDGES - q_shifts[:, None]
    curves = compute_bin_means(q, np.log(r) + 4 * np.log(q / _Q4_SCALE), edges)
    is_inside = (BIN_EDGES[0] <= q) & (q <= BIN_EDGES[-1])
    q_min, q_max = max(q[0], Q[0]), min(q[-1], Q[-1])
    spacing = max((q_max - q_min) / is_inside.sum(), Q[1] - Q[0])
    sampling = [100 * (q_min - Q[0]), 40 * (Q[-1] - q_max), 400 * spacing - 1, min(800 * dq[is_inside].mean(), 2.0)]
    scaled_substrate = 4 * (substrate - LOW[SUBSTRATE_SLICE]) / SPAN[SUBSTRATE_SLICE] - 1.5
    blocks = (curves, scaled_substrate, np.array(sampling))
    rows = [np.broadcast_to(block, (len(curves), block.shape[-1])) for block in blocks]
    return np.concatenate(rows, axis=1, dtype=np.float32)


def compute_fresnel_decay(q: FloatArray) -> FloatArray:
    """The factor by which `encode_inputs` divides R."""
    return (_Q4_SCALE / q) ** 4


def decode_targets(targets: FloatArray, powers: FloatArray) -> FloatArray:
    """From the network's targets (..., 3), which are fractions of the ranges raised to `powers`, to quantities."""
    return LOW[TARGET_SLICE] + np.clip(targets, 0, 1) ** (1 / powers) * SPAN[TARGET_SLICE]


class FilmProblem:
    """A problem whose sample is four non-magnetic slabs, in terms of the quantities in RANGES."""

    def __init__(self, evaluator: Evaluator, slab_map: SlabMap, slots: IntArray) -> None:
        self._evaluator, self._expressions, self._slots = evaluator, slab_map.expressions, slots
        datasets, center = evaluator.datasets, evaluator.space.get_center()[None]
        self._substrate = self.compute_quantities(center)[0, SUBSTRATE_SLICE]
        intensity_slots = np.array([slab_map.beams[index][0] for index in range(len(datasets))])
        pairs = zip(datasets, self._expressions.evaluate(center, intensity_slots)[0], strict=True)
        q, dq, r = np.hstack([(dataset.q, dataset.dq, dataset.r / intensity) for dataset, intensity in pairs])
        indices = np.flatnonzero((q > 0) & (r > 0) & (r < np.inf))
        indices = indices[np.argsort(q[indices], kind="stable")]
        self._q, self._dq, self._r = q[indices], dq[indices], r[indices]

    @classmethod
    def from_evaluator(cls, evaluator: Evaluator) -> FilmProblem | None:
        if (slab_map := evaluator.slab_map) is None or slab_map.slab_counts != [4]:
            return None
        if slab_map.has_spin_flip or any(dataset.cross_section is not None for dataset in evaluator.datasets):
            return None
        ambient, film, oxide, silicon = slab_map.slabs[:4]  # each with the roughness of its lower interface
        slots = np.array(
            [
                *(film["thickness"], ambient["roughness"], film["potential"][0]),
                *(oxide["thickness"], film["roughness"], oxide["potential"][0]),
                *(oxide["roughness"], silicon["potential"][0]),
                *(slab["absorption"] for slab in (film, oxide, silicon)),
            ]
        )
        problem, (min_sld, max_sld) = cls(evaluator, slab_map, slots), RANGES["silicon SLD"]
        return problem if min_sld <= problem._substrate[-1] <= max_sld and problem._covers_q_range() else None

    def compute_quantities(self, points: FloatArray) -> FloatArray:
        """(point, quantity)"""
        return self._expressions.evaluate(points, self._slots)

    def is_compatible(self, card: Card) -> bool:
        """Whether the quantities are within the card's ranges wherever the problem's ranges and constraints hold."""
        if card.structure != STRUCTURE:
            return False
        low, high = np.array([card.ranges[name] for name in RANGES], float).T
        space = self._evaluator.space
        points = space.with_q_shift(_get_test_points(space.coordinate_count), 0.0)
        quantities = self.compute_quantities(points)
        is_inside = ((low - _RANGE_TOLERANCE <= quantities) & (quantities <= high + _RANGE_TOLERANCE)).all(axis=1)
        return bool(
            is_inside.all() or (is_inside.any() and not self._evaluator.prior.contains(points[~is_inside]).any())
        )

    def build_seeder(self, network: Network) -> MixtureSeeder:
        powers, space = np.array(network.card.recipe["powers"], float), self._evaluator.space
        solver = ParameterSolver(self._expressions, space, self._slots[TARGET_SLICE], SPAN[TARGET_SLICE])

        def solve_points(targets: FloatArray, rng: np.random.Generator | None) -> FloatArray:
            quantities, count = decode_targets(targets, powers), len(targets)
            quantities[:, 1] = np.minimum(quantities[:, 1], 0.999 * MAX_RELATIVE_ROUGHNESS * quantities[:, 0])
            starts = np.tile(space.get_center(), (count, 1)) if rng is None else space.sample_uniform(count, rng)
            return solver.solve(quantities, starts)

        mixture = GaussianMixture(
            *network.run(encode_inputs(self._q, self._dq, self._r, self._substrate, INPUT_SHIFTS))
        )
        return MixtureSeeder(self._evaluator, network.card.name, mixture, solve_points)

    def _covers_q_range(self) -> bool:
        q = self._q[(BIN_EDGES[0] <= self._q) & (self._q <= BIN_EDGES[-1])]
        return len(q) >= MIN_Q_COUNT and q[0] <= MAX_Q_MIN and q[-1] >= MIN_Q_MAX


@cache
def _get_test_points(coordinate_count: int) -> FloatArray:
    """The center of the unit cube, corners and interior points. Most expressions have their extrema at a corner."""
    rng = np.random.default_rng(0)
    corners = rng.integers(2, size=(128, coordinate_count))
    return np.vstack([np.full(coordinate_count, 0.5), corners, rng.random((64, coordinate_count))])
