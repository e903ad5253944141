"""The stacks that are tried for a sample, and the order of their searches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np

from refl1d_ml.selection import ranges
from refl1d_ml.selection.candidate import Candidate
from refl1d_ml.selection.curve_limits import CurveLimits
from refl1d_ml.selection.periodic import MAX_REPEAT_COUNT, find_bragg_peak
from refl1d_ml.selection.specification import SampleSpecification
from refl1d_ml.selection.template import Layer, Range, Template, make_range

DEFAULT_LAYER_COUNTS = range(6)
_MAX_PASSES = 4
_MAX_WIDENINGS = 2
_SIGNIFICANT_GAIN = 2.0  # in log evidence
_SHORT_SEARCH = 0.3  # of the usual number of starts


def get_best_candidate(candidates: Sequence[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.score)


class ModelSearch:
    def __init__(
        self,
        specification: SampleSpecification,
        layer_counts: range,
        rng: np.random.Generator,
        threads: int | None,
        on_message: Callable[[str], None],
    ) -> None:
        self.specification, self.template, self.layer_counts = specification, specification.template, layer_counts
        self._rng, self._threads, self._on_message = rng, threads, on_message
        self.notes: list[str] = []

    def run(self) -> list[Candidate]:
        """The candidates that may be chosen, each at its best minimum with the instrument terms that it needs."""
        stated, peak = self._search_stated_stack(), self._find_bragg_peak()
        free = self._search_layer_counts([], stated[:1])
        for _ in range(0 if self.notes else _MAX_WIDENINGS):
            if (template := self._widen_ranges(get_best_candidate(free))) is None:
                break
            self.template = template
            free = self._search_layer_counts(free, [])
        candidates = [*free[self.layer_counts.start :], *stated]
        if len(self.layer_counts) > 1:
            candidates += [
                *self._search_periodic_stack(free[0], peak),
                *self._add_tail(free),
                *self._add_native_oxide(free),
            ]
        for candidate in candidates:
            candidate.select_terms()
        return candidates

    def _find_bragg_peak(self) -> tuple[float, int] | None:
        """If it has too many periods, no stack that is tried can be right, so the search is cut short."""
        curves = (curve for item in self.template.measurements for curve in ranges.read_curves(item.probe))
        peak = next(filter(None, map(find_bragg_peak, curves)), None)
        if peak is None or peak[1] <= MAX_REPEAT_COUNT:
            return peak
        self.notes.append(
            f"A Bragg peak shows a period of {peak[0]:.4g} Å, repeated about {peak[1]} times or more. At most "
            f"{MAX_REPEAT_COUNT} periods are tried, so write this multilayer as a script."
        )
        self.layer_counts = self.layer_counts[:2][-1:]
        return None

    def _make_candidate(self, prefix: str, template: Template, source: Candidate | None) -> Candidate:
        count = template.layer_count
        parts = [prefix, f"{count} layer{'s' * (count != 1)}" * bool(count or not prefix)]
        name = " + ".join(filter(None, [*parts, *(layer.name for layer in template.top_layers)]))
        self._on_message(f"Searching: {name}.")
        return Candidate(name, template, source.noise if source else None, self._rng, self._threads)

    def _search_layer_counts(self, previous: Sequence[Candidate], stated: Sequence[Candidate]) -> list[Candidate]:
        """A candidate for each number of unknown layers from 0 up. `previous` has the same with other ranges."""
        candidates: list[Candidate] = []
        for count in range(self.layer_counts.stop):
            source = previous[count] if previous else candidates[-1] if candidates else None
            template = replace(self.template, layer_count=count)
            candidate = self._make_candidate("known" * bool(template.known_layers), template, source)
            if previous:
                candidate.adopt_minima(previous[count])
            for other in stated:
                if count == len(layers := other.template.known_layers):
                    candidate.adopt_minima(
                        other, {f"layer {index + 1}": item.name for index, item in enumerate(layers)}
                    )
            _search_next_candidate(candidates, candidate)
        _exchange_minima(candidates)
        return candidates

    def _search_stated_stack(self) -> list[Candidate]:
        """The stack in the file's header, without and with a further layer."""
        layers, candidates = self.specification.stated_layers, list[Candidate]()
        is_default = self.layer_counts == DEFAULT_LAYER_COUNTS
        counts = [count for count in (0, 1) if layers and (is_default or len(layers) + count in self.layer_counts)]
        for count in range(max(counts, default=-1) + 1):
            template = replace(self.template, known_layers=layers, layer_count=count)
            candidate = self._make_candidate("stated stack", template, candidates[-1] if candidates else None)
            candidate.fit_from(candidate.start[None])
            _search_next_candidate(candidates, candidate)
        _exchange_minima(candidates)
        return [candidates[count] for count in counts]

    def _widen_ranges(self, best: Candidate) -> Template | None:
        """With a wider range for each quantity that `best` needs more of, or None if it needs none."""
        quantities, layers = dict(self.template.free_layer.quantities), best.read_layers(best.best_point[None])[0]
        thickness, roughness, rho = (cast(Range, quantities[name]) for name in ("thickness", "roughness", "rho"))
        theory = best.evaluator.compute_reflectivity(best.best_point[None])[0]
        curves = {item: CurveLimits(item.q, item.dq, item.r, item.dr) for item in best.evaluator.datasets}
        # Several layers may have had to make up one that is thicker than the range allows.
        required = max(1.2 * layers[:, 0].sum(), 2 * thickness.high * (layers[:, 0] > 0.98 * thickness.high).any())
        if not best.noise.is_white:
            required = max(
                required, *(1.25 * curve.find_thickest_fringes(theory[key.data_slice]) for key, curve in curves.items())
            )
        required = min(required, max(curve.resolvable_thickness for curve in curves.values()))
        if required > 1.25 * thickness.high:
            quantities["thickness"] = make_range(thickness.low, required, thickness.start, thickness.scale)
        if ((layers[:, 1] > 0.99 * roughness.high) & (layers[:, 0] > 3 * roughness.high)).any():  # not a mere gradient
            quantities["roughness"] = roughness._replace(high=2 * roughness.high)
        # The data determine only a product with the thickness of a thin layer, or with the solvent fraction.
        is_resolved = layers[:, 0] > 2 * np.pi * thickness.low if "solvent" not in quantities else False
        limit = ranges.MAX_SLDS[self.specification.radiation.kind]
        if (is_resolved & (layers[:, 2] > 0.99 * rho.high)).any() and rho.high < limit:
            quantities["rho"] = make_range(rho.low, min(1.6 * rho.high, limit), rho.start)
        overrides, values = dict(self.template.overrides), best.read_values(best.best_point)
        for name, (low, high, *prior) in best.ranges.items():
            if name.startswith("intensity") and best.ranges[name].probability < 1:  # no plateau limits it
                is_low, is_high = bool(values[name] < 1.01 * low), bool(values[name] > 0.99 * high)
                overrides |= (
                    {name: make_range(low / 20**is_low, high * 20**is_high, *prior)} if is_low or is_high else {}
                )
        if quantities == self.template.free_layer.quantities and overrides == self.template.overrides:
            return None
        return replace(self.template, free_layer=Layer("layer", quantities), overrides=overrides)

    def _list_neighbors(self, free: Sequence[Candidate]) -> Sequence[Candidate]:
        """The best of `free`, and the one with a layer less, which a special layer may complete."""
        count = get_best_candidate(free[self.layer_counts.start :]).template.layer_count
        return free[max(count - 1, self.layer_counts.start) : count + 1]

    def _add_native_oxide(self, free: Sequence[Candidate]) -> list[Candidate]:
        if not self.specification.has_native_oxide:
            return []
        radiation, solvent, candidates = self.specification.radiation, self.specification.solvent, []
        oxide = ranges.build_native_oxide(radiation, self.template.free_layer.quantities, solvent)
        for source in self._list_neighbors(free):
            template, count = replace(source.template, known_layers=[oxide]), source.template.layer_count
            candidates.append(candidate := self._make_candidate(oxide.name, template, source))
            candidate.adopt_minima(source)
            for other in free[count + 1 : count + 2]:  # Its lowest layer may be the oxide.
                candidate.adopt_minima(other, {f"layer {index + 1}": f"layer {index + 2}" for index in range(count)})
            if len(candidates) > 1:
                candidate.insert_layer(candidates[0])
            candidate.run_search(_SHORT_SEARCH)
            candidate.mutate_minima()
        if (
            get_best_candidate([*free, *candidates]) is candidate
            and not candidate.noise.is_white
            and count + 1 in self.layer_counts
        ):
            template = replace(template, layer_count=count + 1)
            _search_next_candidate(candidates, self._make_candidate(oxide.name, template, candidate))
        _exchange_minima(candidates)
        return candidates

    def _add_tail(self, free: Sequence[Candidate]) -> list[Candidate]:
        if not self.specification.solvent:
            return []
        tail, candidates = ranges.build_tail(self.template.free_layer.quantities), []
        for source in self._list_neighbors(free):
            prefix = "known" * bool(source.template.known_layers)
            candidate = self._make_candidate(prefix, replace(source.template, top_layers=[tail]), source)
            candidate.add_tail(source)
            candidates.append(candidate)
        return candidates

    def _search_periodic_stack(self, bare: Candidate, peak: tuple[float, int] | None) -> list[Candidate]:
        """Two alternating layers, alone and with a further layer below or above. `peak` is from `find_bragg_peak`."""
        if not peak:
            return []
        (period, count), free = peak, self.template.free_layer.quantities
        pair, known = ranges.build_period(free, period), self.template.known_layers

        def fit_periods(count: int) -> Candidate:
            template = replace(self.template, known_layers=[*known, *pair * count])
            (candidate := self._make_candidate(f"{count} periods", template, bare)).fit_periods(period)
            return candidate

        count, plain = _maximize_over_count(fit_periods, count)

        def add_layer(name: str, count: int) -> Candidate:
            layers = [Layer(name, {**free, "thickness": make_range(0.1 * period, 4 * period, period, scale=period)})]
            below, above = (layers, []) if name == "buffer" else ([], layers)
            template = replace(self.template, known_layers=[*known, *below, *pair * count], top_layers=above)
            candidate = self._make_candidate("buffer + " * bool(below) + f"{count} periods", template, plain)
            candidate.add_layer(plain, name)
            return candidate

        return [plain, *(_maximize_over_count(partial(add_layer, name), count - 1)[1] for name in ("buffer", "cap"))]


def _maximize_over_count(search: Callable[[int], Candidate], count: int) -> tuple[int, Candidate]:
    """Step from `count` to the neighboring repeat count of higher score."""
    candidates: dict[int, Candidate] = {}
    for _ in range(_MAX_PASSES):
        candidates |= {item: search(item) for item in range(max(count - 1, 2), count + 2) if item not in candidates}
        count = max(candidates, key=lambda item: candidates[item].score)
    return count, candidates[count]


def _search_next_candidate(candidates: list[Candidate], candidate: Candidate) -> None:
    """Search and append `candidate`, which has one layer more than the last."""
    fit_count_factor = 1.0
    if candidates:
        is_promising = candidates[-1].score > get_best_candidate(candidates).score - _SIGNIFICANT_GAIN
        candidate.insert_layer(candidates[-1], 1.0 if is_promising else _SHORT_SEARCH)
        fit_count_factor = 0 if candidates[-1].noise.is_white else 1.0 if is_promising else _SHORT_SEARCH
    if fit_count_factor:
        candidate.run_search(fit_count_factor)
    candidates.append(candidate)


def _exchange_minima(candidates: Sequence[Candidate]) -> None:
    """Pass minima down and up, and mutate those of the best candidate, until it stops improving."""
    sent_scores = {(lower, upper): lower.score for lower, upper in pairwise(candidates)}

    def has_source_improved(source: Candidate, target: Candidate) -> bool:
        previous, sent_scores[source, target] = sent_scores.get((source, target), -np.inf), source.score
        return source.score > previous + _SIGNIFICANT_GAIN

    for _ in range(_MAX_PASSES if candidates else 0):
        score = get_best_candidate(candidates).score
        for upper, lower in pairwise(candidates[::-1]):
            if has_source_improved(upper, lower):
                lower.remove_layer(upper)
        index = candidates.index(get_best_candidate(candidates))
        # The best may only have a layer more than the sample, because the search with fewer has failed.
        for candidate in candidates[max(index - 1, 0) : index + 1]:
            candidate.mutate_minima()
        for lower, upper in pairwise(candidates):
            if has_source_improved(lower, upper):
                upper.insert_layer(lower, 1.0 if lower is get_best_candidate(candidates) else _SHORT_SEARCH)
        if get_best_candidate(candidates).score < score + _SIGNIFICANT_GAIN:
            break
