"""Applies a network to a pattern, with the corrections, checks and uncertainty terms around it."""

import logging
import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from refl1d_ml.errors import InputError
from refl1d_ml.learning import registry
from refl1d_ml.learning.cards import Card
from refl1d_ml.learning.runtime import Session
from refl1d_ml.xrd.cake import SECTOR_COUNT, Grid, Histogram, PatternRejectedError
from refl1d_ml.xrd.crystallography import Alloy, Lattice
from refl1d_ml.xrd.direct_comparison import combine_estimates, compare_ring_intensities
from refl1d_ml.xrd.geometry import load_geometry
from refl1d_ml.xrd.indexing import compute_scale_error, index_rings, list_log_scales
from refl1d_ml.xrd.integration import Frame, Pattern, Table
from refl1d_ml.xrd.linearity import check_count_levels, check_table, check_wilson_plot, restore_clipped_background
from refl1d_ml.xrd.models import features
from refl1d_ml.xrd.refinement import refine_rings
from refl1d_ml.xrd.saturation import restore_saturated_pixels

logger = logging.getLogger(__name__)

_PLOT_SECTOR_COUNT = 120
_ALWAYS_ACCEPTED_SATURATED_FRACTION = 0.006
_MAX_RESTORED_FRACTION = 0.08  # Of the ring intensity, for a frame with more saturated pixels than that.
_MAX_CLIPPED_FRACTION = 0.25  # Of the ring intensity.
_MAX_CLIPPED_FRACTION_OF_FEW_COUNTS = 0.12
_MIN_REPORTED_SCALE_ERROR = 0.002

# Uncertainty terms, as standard deviations of ln(β / α). Each adds f (1 - f) times its value to the error of f.
_MODEL_LOG_STD = 0.1  # The errors that the simulator lacks: see docs/xrd.md.
_SATURATION_LOG_STD = 0.4  # Per fraction of the ring intensity that was restored.
_CLIPPING_LOG_STD = 0.5  # Likewise.
_NONLINEARITY_LOG_STD = 1.5  # Per deviation of the Wilson plot's exponent from 1 that its error does not explain.
_PROFILE_NETWORK_FACTOR = 1.3  # For a 1-D pattern, which may cover only a part of each ring.


@dataclass(frozen=True)
class Prediction:
    beta_fraction: float | None
    """By volume. None for a refused pattern."""
    uncertainty: float | None
    """1σ, from texture, grain statistics, noise, the detector's defects and the model."""
    status: str
    """"ok" or "refused"."""
    message: str
    """The cause of a refusal, or else any saturation, coarse grains, other rings and unusual lattice constants."""
    network: str
    lattice: Lattice
    alloy: Alloy = field(repr=False)
    pattern: Pattern = field(repr=False, compare=False)

    def plot(self, title: str = "") -> Any:
        """A matplotlib figure of the cake, with the rings of both phases marked."""
        from refl1d_ml.xrd.plots import plot_cake

        if self.beta_fraction is None:
            summary = f"refused. {self.message}"
        else:
            summary = f"β fraction {self.beta_fraction:.3f} ± {self.uncertainty:.3f}"
        cake = self.pattern.integrate(Grid.for_alloy(self.alloy, _PLOT_SECTOR_COUNT)).cake
        return plot_cake(cake, self.alloy, self.lattice, f"{title}: {summary}" if title else summary)


@dataclass(frozen=True)
class Estimator:
    """Picklable, so that cluster workers need no registry."""

    card: Card
    weights: bytes = field(repr=False)

    @cached_property
    def alloy(self) -> Alloy:
        return Alloy(**self.card.details["alloy"])

    def predict(self, pattern: Pattern) -> Prediction:
        try:
            return self._predict(pattern)
        except PatternRejectedError as error:
            return Prediction(None, None, "refused", str(error), self.card.name, Lattice(), self.alloy, pattern)

    def _predict(self, pattern: Pattern) -> Prediction:
        histogram, log_stds, notes = self._integrate(pattern)
        indexing = index_rings(histogram.cake, self.alloy)
        refined, intensities = refine_rings(histogram, self.alloy, indexing)
        sector_count = len(pattern.intensity) if isinstance(pattern, Table) else SECTOR_COUNT
        direct = compare_ring_intensities(intensities, sector_count, indexing.impurity)
        wilson_fit = intensities.fit_wilson_plot(direct.ring_variances * (sector_count > 1))
        check_wilson_plot(wilson_fit)
        if self.card.kind == features.CAKE_KIND:
            cakes = map(histogram.make_cake, list_log_scales(refined, self.alloy))
            # The network overlooks an α that is out of its range, so the lowest β fraction has the right scale.
            fraction, std = min(self._run_network(*features.compute_cake_features(cake)) for cake in cakes)
            std *= self.card.details["sigma_scale"]
        else:
            alpha_amount, beta_amount = self._run_network(features.bin_frame(self._check_reference(pattern).counts))
            fraction, std = beta_amount / (alpha_amount + beta_amount), self.card.scores["mixture_mse"] ** 0.5
        if not math.isfinite(fraction + std):
            raise PatternRejectedError("The network's output is not finite. Mask the pixels with extreme values.")
        fraction = min(max(fraction, 0.0), 1.0)

        log_stds += [_MODEL_LOG_STD, _NONLINEARITY_LOG_STD * wilson_fit.get_excess_deviation(1.2)]
        if sector_count == 1:
            std *= _PROFILE_NETWORK_FACTOR
        fraction, std, sample_notes = combine_estimates(fraction, std, direct, indexing.impurity, sector_count > 1)
        notes += sample_notes
        std = math.hypot(std, fraction * (1 - fraction) * math.hypot(*log_stds))
        constants = zip(vars(refined).values(), vars(indexing.confirmed).values(), strict=True)
        lattice = Lattice(*(is_confirmed and round(constant, 5) for constant, is_confirmed in constants))
        if (scale_error := compute_scale_error(lattice, self.alloy)) > _MIN_REPORTED_SCALE_ERROR:
            notes.append(
                f"The lattice constants are {scale_error:.1%} outside the range of {self.alloy.composition}: check "
                "the material, the distance and the wavelength."
            )
        message = " ".join(notes)
        return Prediction(
            round(fraction, 4), round(std, 4), "ok", message, self.card.name, lattice, self.alloy, pattern
        )

    def _integrate(self, pattern: Pattern) -> tuple[Histogram, list[float], list[str]]:
        """The histogram with censored pixels restored, the uncertainty terms of that, and notes for the user."""
        grid = Grid.for_alloy(self.alloy)
        if isinstance(pattern, Table):
            check_table(pattern)
            return pattern.integrate(grid), [], []
        pixels = pattern.get_pixels(grid)
        measured = pixels.integrate()
        histogram = restore_clipped_background(pixels, measured)
        check_count_levels(pattern.counts, pixels)
        clipped_fraction = _compute_restored_fraction(measured, histogram)
        limit = _MAX_CLIPPED_FRACTION_OF_FEW_COUNTS if pixels.cleaned.has_few_counts else _MAX_CLIPPED_FRACTION
        if clipped_fraction > limit:
            raise PatternRejectedError(
                f"The background was clipped, which changed the ring intensity by {clipped_fraction:.0%}. "
                "Give the detector's original frame."
            )
        log_stds = [_CLIPPING_LOG_STD * clipped_fraction]
        saturated_count = np.count_nonzero(pixels.pixel_map.cell_indices[pixels.cleaned.saturated_indices] >= 0)
        if not saturated_count:
            return histogram, log_stds, []

        pixel_fraction = saturated_count / pattern.counts.size
        note = f"{saturated_count} pixels ({100 * pixel_fraction:.2g}%) are saturated"
        if self.card.kind != features.CAKE_KIND:
            raise PatternRejectedError(f"{note}, which {self.card.name} does not support.")
        try:
            indexing = index_rings(histogram.cake, self.alloy)
        except PatternRejectedError as error:
            raise PatternRejectedError(f"{note}. {error}") from error
        restored = restore_saturated_pixels(pixels, histogram, self.alloy, indexing)
        restored_fraction = _compute_restored_fraction(histogram, restored)
        note += f", which removed about {restored_fraction:.0%} of the ring intensity."
        if pixel_fraction > _ALWAYS_ACCEPTED_SATURATED_FRACTION and restored_fraction > _MAX_RESTORED_FRACTION:
            raise PatternRejectedError(f"{note} Use a shorter exposure or an attenuator.")
        return restored, [*log_stds, _SATURATION_LOG_STD * restored_fraction], [note]

    def _run_network(self, *inputs: Any) -> list[float]:
        return _create_session(self.weights).run(*(array[None] for array in inputs))[0][0].tolist()

    def _check_reference(self, pattern: Pattern) -> Frame:
        """The paper's network supports one geometry, without gaps."""
        if isinstance(pattern, Frame) and pattern.mask is None and pattern.counts.min() >= 0:
            expected = load_geometry(self.card.details["poni"].encode())
            if load_geometry(pattern.poni).get_config() == expected.get_config():
                return pattern
        raise PatternRejectedError(
            f"{self.card.name} supports only frames like those of `refl1d-ml xrd simulate --paper`. "
            "Use the default network."
        )


def predict_pattern(pattern: Pattern, estimators: list[Estimator]) -> Prediction:
    """The prediction of the first estimator whose alloy explains the rings, if possible without a scale error."""
    predictions = []
    for estimator in estimators:
        prediction = estimator.predict(pattern)
        if prediction.status == "ok" and compute_scale_error(prediction.lattice, prediction.alloy) == 0:
            return prediction
        predictions.append(prediction)
    return min(predictions, key=lambda prediction: prediction.status != "ok")


def find_estimators(name: str | None = None) -> list[Estimator]:
    """The named network, or else all cake networks, the most accurate first."""
    cake_type = features.CAKE_KIND, features.CAKE_STRUCTURE
    if name is not None:
        entry = registry.get_entry(name)
        if (entry.card.kind, entry.card.structure) not in (
            cake_type,
            (features.REFERENCE_KIND, features.REFERENCE_STRUCTURE),
        ):
            raise InputError(f"the network {name} is not for diffraction frames. See `refl1d-ml models list`")
        return [_load_estimator(entry)]
    estimators = []
    for entry in registry.list_entries(*cake_type):
        try:
            estimators.append(_load_estimator(entry))
        except InputError as error:
            logger.warning("%s", error)
    if not estimators:
        raise InputError("the registry has no usable network for diffraction frames. Run `refl1d-ml xrd train`")
    return sorted(estimators, key=lambda estimator: estimator.card.scores["mean_absolute_error"])


def _compute_restored_fraction(measured: Histogram, restored: Histogram) -> float:
    """The fraction of the ring intensity of `restored` by which `measured` differs."""
    if restored is measured:
        return 0.0
    before, after = (
        np.sum((cake.profile - cake.background) * cake.grid.q**2 * (cake.coverage > 0))
        for cake in (measured.cake, restored.cake)
    )
    return float(min(abs(1 - before / after), 1)) if after > 0 else 0.0


_weights_by_checksum: dict[str, bytes] = {}


def _load_estimator(entry: registry.Entry) -> Estimator:
    card = entry.card
    if card.checksum not in _weights_by_checksum:
        _weights_by_checksum[card.checksum] = entry.read_weights()
    estimator = Estimator(card, _weights_by_checksum[card.checksum])
    try:
        estimator.alloy.get_lattice_ranges()
        float(card.scores["mean_absolute_error"])
        float(card.details["sigma_scale"] if card.kind == features.CAKE_KIND else card.scores["mixture_mse"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the card of the network {card.name} is corrupt ({error!r}). Train it again") from error
    return estimator


@lru_cache(maxsize=8)
def _create_session(weights: bytes) -> Session:
    return Session(weights)
