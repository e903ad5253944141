"""One stack as a hypothesis, and the search for its minima.

A minimum with n layers is a good start for n + 1 layers once an interface is inserted at the right depth, and often
reveals a better one for n − 1. So candidates take starts from each other.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.factory import build_coarse_evaluator
from refl1d_ml.inference.hypothesis import Hypothesis, Term
from refl1d_ml.inference.noise_model import NoiseModel
from refl1d_ml.inference.normalization import ScalePrior
from refl1d_ml.optimize import continuation
from refl1d_ml.optimize.levenberg_marquardt import minimize_batch
from refl1d_ml.optimize.mutations import MutationOperators
from refl1d_ml.optimize.random_starts import sample_thickness
from refl1d_ml.seeding.general.seeder import find_seeder
from refl1d_ml.selection.template import NATIVE_OXIDE, TAIL, Range, Template

OXIDE_LOG_ODDS, TAIL_LOG_ODDS = math.log(20), math.log(0.1)  # a priori
# Beside a discrepancy, a layer has the prior odds LAYER_ODDS / (1 + thickness / LAYER_SCALE)². A thick one has fringes
# to match any residual, and a real one gains far more than that.
LAYER_ODDS, LAYER_SCALE = 0.6, 50.0
SEARCH_FITS_PER_LAYER = 48
INSERTIONS_PER_LAYER = 32
_SCREENING_STEPS = 5  # for each start; only the best are then converged
_RETAINED_START_COUNT = 12
_MUTATION_COUNT = 32
_PARENT_COUNT = 6
_MAX_OPERATION_COUNT = 80  # a slower stack gets fewer starts
_MAX_LAYER_COST = 20.0  # in log evidence; a stack that is further below the one with a layer less has a wrong minimum
THICKNESS, ROUGHNESS, RHO = range(3)


class Candidate(Hypothesis):
    def __init__(
        self,
        name: str,
        template: Template,
        noise: NoiseModel | None,
        rng: np.random.Generator,
        threads: int | None,
    ) -> None:
        """`noise` is that of a similar candidate, if there is one."""
        self.template, self._rng, self.ranges = template, rng, template.list_ranges()
        self._best_log_cost = np.inf
        evaluator = build_coarse_evaluator(template.build_problem(), threads)
        space = evaluator.space
        self.start = space.normalize(evaluator.problem.getp())
        self.quantities = [key for key, value in template.free_layer.quantities.items() if isinstance(value, Range)]
        names = [f"layer {index + 1} {key}" for index in range(template.layer_count) for key in self.quantities]
        self._layer_indices = np.array([*map(space.labels.index, names)], int).reshape(-1, len(self.quantities))
        ranges, groups = [self.ranges[label] for label in space.labels], defaultdict(list)
        for index, (label, bounds) in enumerate(zip(space.labels, ranges, strict=True)):
            if bounds.probability < 1:  # The files of one sample usually share a fault, so they share a term.
                groups[re.sub(r"( \d+)?( part \d+)?$", "", label), bounds.probability].append(index)
        terms = [Term(key, tuple(items), tuple(self.start[items]), odds) for (key, odds), items in groups.items()]
        indices = np.flatnonzero([math.isfinite(bounds.scale) for bounds in ranges])
        scales = ScalePrior(indices, ((space.low + [bounds.scale for bounds in ranges]) / space.span)[indices])
        self._fit_count_factor = float(np.clip(_MAX_OPERATION_COUNT / evaluator.operation_count, 0.25, 1))
        noise = noise or NoiseModel.from_fit(evaluator, self.start, space.get_bounds())
        super().__init__(name, evaluator, noise, 0.0, scales, terms)

    @cached_property
    def _mutations(self) -> MutationOperators:
        return MutationOperators(self.evaluator)

    @cached_property
    def _schedules(self) -> continuation.ContinuationSchedules:
        return continuation.ContinuationSchedules(self.evaluator)

    def try_minima(self, points: FloatArray) -> None:
        """A discrepancy can imitate a layer, and hide the oxide that silicon forms within hours in air."""
        super().try_minima(points)
        template = self.template
        self.log_prior = TAIL_LOG_ODDS * template.has_layer(TAIL)
        if not self.noise.is_white:
            thicknesses = self.read_layers(self.best_point[None])[0, :, THICKNESS]
            self.log_prior += float(np.log(LAYER_ODDS / (1 + thicknesses / LAYER_SCALE) ** 2).sum())
            self.log_prior += OXIDE_LOG_ODDS * template.has_layer(NATIVE_OXIDE)

    def read_values(self, points: FloatArray) -> dict[str, FloatArray]:
        """By parameter name, each (point,)."""
        return dict(zip(self.evaluator.space.labels, self.evaluator.space.denormalize(points).T, strict=True))

    def make_points(self, values: Mapping[str, FloatArray]) -> FloatArray:
        """The inverse of `read_values`. A missing parameter has its starting value."""
        columns = (values.get(name, default) for name, default in self.read_values(self.start).items())
        return self.evaluator.space.normalize(np.column_stack(np.broadcast_arrays(*columns)))

    def read_layers(self, points: FloatArray) -> FloatArray:
        """(point, layer, quantity) of the unknown layers."""
        return self.evaluator.space.denormalize(points)[:, self._layer_indices]

    def get_parents(self) -> FloatArray:
        return self.archive.get_distinct_minima(_PARENT_COUNT)

    def _combine(self, source: Candidate, points: FloatArray, layers: FloatArray) -> FloatArray:
        """Points with these `layers`, and the other parameters of `points` of `source`."""
        points, space, indices = self.make_points(source.read_values(points)), self.evaluator.space, self._layer_indices
        points[:, indices] = (layers - space.low[indices]) / space.span[indices]
        return points

    def screen_starts(self, starts: FloatArray) -> None:
        points, costs = self.minimize(starts, _SCREENING_STEPS)
        self.fit_from(points[np.argsort(costs)[:_RETAINED_START_COUNT]])

    def _follow_schedules(self, starts: FloatArray, schedules: continuation.ScheduleSequence) -> None:
        """The continuation has the nominal instrument, which a fit of low Q alone would distort."""
        bounds, stages = self.get_bounds(), self._schedules.stages[:-1]
        for term in self.terms:
            if term.name != "intensity":
                bounds[:, term.indices] = term.nominal
        mask = self._schedules.get_stage_mask(schedules, len(starts))[:, :-1]
        mask[:, -1] = True
        points, costs = minimize_batch(self.evaluator, starts, stages, bounds, stage_mask=mask)
        # The present noise may belong to a poor fit and discount the right minimum, so the best in ln R finds its own.
        best, costs = minimize_batch(
            self.evaluator, points[np.argsort(costs)[:_PARENT_COUNT]], stages[-1:], self.get_bounds()
        )
        if costs.min() < self._best_log_cost - 1:
            self._best_log_cost = float(costs.min())
            self.try_minima(best[[np.argmin(costs)]])
        self.screen_starts(points)

    def run_search(self, fit_count_factor: float = 1.0) -> None:
        """From random starts and from those of the general network."""
        fit_count_factor *= self._fit_count_factor
        count = int(fit_count_factor * SEARCH_FITS_PER_LAYER * max(len({*self.template.list_layers()}), 0.25)) // 2 + 1
        starts = self._mutations.random_starts.generate_starts(count, self._rng)
        schedules: continuation.ScheduleSequence = (continuation.RANDOM_START_SCHEDULES * count)[:count]
        if self.template.list_layers() and (seeder := find_seeder(self.evaluator)):
            starts = np.vstack([starts, seeder.generate_starts(count, self._rng)])
            schedules += continuation.GENERAL_NETWORK_SCHEDULES * count
        is_instrument = [
            not re.search("(thickness|roughness|rho.?|solvent|thetaM)$", label) for label in self.evaluator.space.labels
        ]
        starts[:, np.flatnonzero(is_instrument)] = self.start[np.flatnonzero(is_instrument)]
        self._follow_schedules(starts, schedules)

    def mutate_minima(self) -> None:
        starts = self._mutations.generate_mutations(self.get_parents(), _MUTATION_COUNT, self._rng)
        self._follow_schedules(starts, continuation.MUTATION_SCHEDULES)

    def adopt_minima(self, source: Candidate, names: Mapping[str, str] | None = None) -> None:
        """Fit from the minima of a similar stack. `names` maps layers' names to those in the source."""
        values = source.read_values(source.get_parents())
        values |= {
            f"{name} {key}": values[f"{other} {key}"]
            for name, other in (names or {}).items()
            for key in self.quantities
            if f"{other} {key}" in values
        }
        self.fit_from(self.make_points(values))

    def insert_layer(self, source: Candidate, fit_count_factor: float = 1.0) -> None:
        """Fit from the minima of `source`, which has one layer less, with a weak interface at random depths."""
        count = int(fit_count_factor * self._fit_count_factor * INSERTIONS_PER_LAYER * (self.template.layer_count + 1))
        parents = source.get_parents()
        parents = parents[((len(parents) + 1) ** self._rng.random(count) ** 2).astype(int) - 1]
        if source.log_evidence > self.log_evidence + _MAX_LAYER_COST:
            self.restart_with_noise(source.noise)
        neighbors = source._read_neighbors(parents)
        layers = [self._insert_interface(*pair) for pair in zip(source.read_layers(parents), neighbors, strict=True)]
        self.screen_starts(self._combine(source, parents, np.array(layers)))

    def add_tail(self, source: Candidate) -> None:
        """Fit from the minima of `source`, which lacks the tail, with a faint one of random thickness."""
        (layer,), rng = self.template.top_layers, self._rng
        values = source.read_values(rng.choice(source.get_parents()[:3], INSERTIONS_PER_LAYER))
        bounds, contrast = self.ranges[f"{layer.name} thickness"], 10 ** rng.uniform(-2, -0.7, INSERTIONS_PER_LAYER)
        thickness = np.exp(rng.uniform(np.log(bounds.low), np.log(bounds.high), INSERTIONS_PER_LAYER))
        medium = self.template.measurements[0].medium
        rho: Any = values.get(f"{medium.name} rho", medium.quantities["rho"])
        rho = 1.0 if "solvent" in self.quantities else rho + contrast * (1 - rho)  # as a hydrogenous polymer
        added = {"thickness": thickness, "roughness": thickness / 3, "rho": rho, "solvent": 1 - contrast}
        self.screen_starts(self.make_points(values | {f"{layer.name} {key}": item for key, item in added.items()}))

    def add_layer(self, source: Candidate, name: str) -> None:
        """Fit from the best minimum of the periodic `source`, which lacks the layer `name`.

        That layer has a random thickness, and the SLD of either layer of the period. Those are in either order.
        """
        rng, count = self._rng, 2 * _RETAINED_START_COUNT
        values, (first, second) = source.read_values(source.best_point), source.template.known_layers[-2:]
        is_swapped, bounds = np.arange(count) % 2 == 1, self.ranges[f"{name} thickness"]
        starts = {f"{name} thickness": np.linspace(bounds.low, bounds.high, count)}
        for key in self.quantities:
            pair = np.array([values[f"{layer.name} {key}"] for layer in (first, second)])
            starts[f"{first.name} {key}"], starts[f"{second.name} {key}"] = pair[1 * is_swapped], pair[1 * ~is_swapped]
            starts.setdefault(f"{name} {key}", rng.choice(pair, count))
        self._follow_schedules(self.make_points(values | starts), continuation.DIRECT_SCHEDULES)

    def fit_periods(self, period: float) -> None:
        """From random pairs of layers with this `period` in Å."""
        values = self.read_values(self.evaluator.space.sample_uniform(2 * _RETAINED_START_COUNT, self._rng))
        first, second = (layer.name for layer in self.template.known_layers[-2:])
        values[f"{second} thickness"] = period - values[f"{first} thickness"]
        for name in first, second:
            del values[f"{name} roughness"]
            values.pop(f"{name} irho", None)
        values = {key: item for key, item in values.items() if key.startswith((first, second))}
        self._follow_schedules(self.make_points(values), continuation.MUTATION_SCHEDULES)

    def _read_neighbors(self, points: FloatArray) -> FloatArray:
        """(point, 2, quantity): layers that match the media below and above the unknown layers."""
        template, values = self.template, self.read_values(points)
        media = [template.fixed_medium, template.measurements[0].medium]
        below, above = media if template.varying_medium == "ambient" else media[::-1]
        neighbors = np.empty((len(points), 2, len(self.quantities)))
        for side, layer in enumerate([(template.known_layers or [below])[-1], above]):
            for index, quantity in enumerate(self.quantities):
                is_solvent = quantity == "solvent" and layer is media[1]
                default = layer.quantities.get(quantity, 280.0 if quantity == "thetaM" else 0.9 * is_solvent)
                neighbors[:, side, index] = values.get(f"{layer.name} {quantity}", default)
        if not template.known_layers:
            neighbors[:, 0, ROUGHNESS] = values["substrate roughness"]
        return neighbors

    def _insert_interface(self, layers: FloatArray, neighbors: FloatArray) -> FloatArray:
        """From (layer, quantity) to (layer + 1, quantity), with nearly the same profile."""
        rng, space, indices = self._rng, self.evaluator.space, self._layer_indices[0]
        low, high = space.low[indices], space.high[indices]
        layers, position = layers.copy(), int(rng.integers(-1, len(layers) + 1))
        if is_split := 0 <= position < len(layers):
            new_layer, max_thickness = layers[position].copy(), max(layers[position, THICKNESS] / 2, low[THICKNESS])
        else:
            new_layer, max_thickness = neighbors[int(position >= 0)].copy(), high[THICKNESS]
        new_layer[THICKNESS] = sample_thickness(low[THICKNESS], np.asarray(max_thickness), (), rng)
        index = position + int(rng.integers(2)) if is_split else max(position, 0)
        if is_split:
            layers[position, THICKNESS] -= new_layer[THICKNESS]
        if position >= 0:  # the upper side of a layer carries the roughness
            inner = layers[position] if is_split and index > position else new_layer
            inner[ROUGHNESS] = min(new_layer[THICKNESS] / 2, 2 * low[THICKNESS]) * rng.uniform(0.3, 1)
        new_layer[RHO:] += (high - low)[RHO:] * rng.normal(size=len(low) - RHO) * 10 ** rng.uniform(-2.3, -0.7)
        return np.insert(layers, index, new_layer, axis=0)

    def remove_layer(self, source: Candidate) -> None:
        """Fit from the minima of `source`, which has one layer more, with each layer dropped or merged."""
        parents = source.get_parents()[:2]
        layers, starts = source.read_layers(parents), []
        for index in range(source.template.layer_count):
            starts.append(np.delete(layers, index, axis=1))
            if index:
                pair, merged = layers[:, index - 1 : index + 1], np.delete(layers, index - 1, axis=1)
                thickness = pair[:, :, THICKNESS, None]
                merged[:, index - 1, RHO:] = (pair * thickness).sum(axis=1)[:, RHO:] / thickness.sum(axis=1)
                merged[:, index - 1, THICKNESS] = thickness.sum(axis=(1, 2))
                starts.append(merged)
        self.fit_from(np.vstack([self._combine(source, parents, start) for start in starts]))
