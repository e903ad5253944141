"""Models of the same data, ranked by their evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax

from refl1d_ml.arrays import FloatArray
from refl1d_ml.fitting.html_fragments import format_paragraphs, format_table, format_warning
from refl1d_ml.fitting.report import STYLE
from refl1d_ml.fitting.result import FitResult
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.inference.evidence import Evidence
from refl1d_ml.inference.hypothesis import GOOD_MODEL_WINDOW
from refl1d_ml.plots.comparison import ProfileBand, plot_comparison
from refl1d_ml.plots.records import Profile
from refl1d_ml.selection.features import ProfileDraws, align_profile, compute_envelope, find_shared_features
from refl1d_ml.storage import write_atomically

THICKNESS_ATOL, THICKNESS_RTOL = 10.0, 0.1  # Å, and a fraction: within their sum, two total thicknesses agree
COMPARISON_NAMES = "comparison.html", "comparison.svg"
HEADER = ("Model", "Parameters", "chisq", "Log evidence", "Probability")
_FIELDS = ("name", "parameter_count", "chisq", "log_evidence", "log_evidence_error", "probability")


class Interval(NamedTuple):
    median: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class FittedModel:
    name: str
    evaluator: Evaluator
    point: FloatArray  # of its best fit
    parameter_count: int
    chisq: float
    evidence: Evidence
    log_prior: float = 0.0
    result: FitResult | None = None

    @property
    def log_probability(self) -> float:
        """Up to a constant."""
        return self.evidence.log_evidence + self.log_prior


@dataclass(frozen=True, eq=False)
class RankedModel:
    name: str
    parameter_count: int
    chisq: float  # per degree of freedom
    log_evidence: float
    log_evidence_error: float
    probability: float  # among the compared models
    is_good: bool  # whether its log probability is within GOOD_MODEL_WINDOW of the highest
    profile: Profile = field(repr=False)  # of its best fit, shifted in z to match the first model's
    result: FitResult | None = field(repr=False)  # None for a rival in `build_model`


@dataclass(frozen=True, eq=False)
class ModelComparison:
    models: tuple[RankedModel, ...]  # the chosen one, and then by descending probability
    error_scale: float | None  # the factor on the error bars in every evidence; None if each is integrated over it
    total_thickness: Interval  # Å; it covers 95% of the posterior of every good model
    agreement: float  # the probability, over all good models, that the total thickness is near the chosen model's
    features: tuple[str, ...]  # what the good models' profiles share, and where they differ
    warnings: tuple[str, ...]
    band: ProfileBand = field(repr=False)

    @classmethod
    def from_models(
        cls,
        fitted: Sequence[FittedModel],
        chosen: FittedModel,
        error_scale: float | None,
        warnings: Sequence[str] = (),
        reported_thicknesses: Sequence[float] = (),
    ) -> Self:
        """The interval of the total thickness also covers `reported_thicknesses` in Å."""
        fitted = sorted(fitted, key=lambda model: (model is not chosen, -model.log_probability))
        values = np.array([model.log_probability for model in fitted])
        is_good, probabilities, draws = values >= values.max() - GOOD_MODEL_WINDOW, softmax(values), []
        for model, has_draws in zip(fitted, is_good, strict=True):
            points = np.vstack([model.point, model.evidence.samples[: None if has_draws else 0]])
            draws.append(ProfileDraws.from_values(model.evaluator.problem, model.evaluator.space.denormalize(points)))
        good_draws = [item for item, flag in zip(draws, is_good, strict=True) if flag]
        band, features = find_shared_features(good_draws)
        thicknesses, best = np.array([item.thicknesses for item in good_draws]), draws[0].thicknesses[0]
        weights = np.broadcast_to(probabilities[is_good, None], thicknesses.shape)
        median = np.quantile(thicknesses, 0.5, weights=weights, method="inverted_cdf")
        low, high = compute_envelope([*thicknesses, *(np.array([value]) for value in reported_thicknesses)])
        total = Interval(float(median), float(low), float(high))
        agreement = np.average(abs(thicknesses - best) <= THICKNESS_ATOL + THICKNESS_RTOL * best, weights=weights)
        features.insert(
            0, f"The total thickness is {total.low:.1f} to {total.high:.1f} Å." if total.high else "There is no layer."
        )
        models = tuple(
            RankedModel(
                model.name,
                model.parameter_count,
                float(model.chisq),
                model.evidence.log_evidence,
                model.evidence.error,
                float(probabilities[index]),
                bool(is_good[index]),
                replace(align_profile(draws[index].profiles[0], draws[0].profiles[0]), name=model.name),
                model.result,
            )
            for index, model in enumerate(fitted)
        )
        return cls(models, error_scale, total, float(agreement), tuple(features), tuple(warnings), band)

    @property
    def best(self) -> RankedModel:
        return self.models[0]

    def list_rows(self) -> list[list[str]]:
        """Under HEADER."""
        return [
            [
                model.name,
                str(model.parameter_count),
                f"{model.chisq:.4g}",
                f"{model.log_evidence:.2f} +/- {model.log_evidence_error:.2f}",
                f"{model.probability:.3f}" if model.probability >= 1e-3 else "< 0.001",
            ]
            for model in self.models
        ]

    def describe(self) -> list[str]:
        """The lines below the table."""
        lines = []
        if self.best.probability < max(model.probability for model in self.models):
            lines.append("The first model is chosen as the simplest of those that are about the most probable.")
        if self.error_scale not in (None, 1):
            lines.append(f"Every evidence takes the error bars {self.error_scale:.3g} times as large.")
        count = sum(model.is_good for model in self.models)
        subject = f"the {count} good models" if count > 1 else f"the only good model ({self.best.name})"
        return [*lines, f"Profile of {subject}, with 95% intervals and SLD in 1e-6/Å²:", *self.features]

    def __str__(self) -> str:
        rows = [HEADER, *self.list_rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        return "\n".join([*self.warnings, *table, "", *self.describe()])

    def _repr_html_(self) -> str:
        warnings = format_warning(format_paragraphs(self.warnings)) if self.warnings else ""
        return warnings + format_table(HEADER, self.list_rows()) + format_paragraphs(self.describe())

    def to_dict(self) -> dict[str, Any]:
        """JSON values."""
        return {
            "best": self.best.name,
            "models": [{name: getattr(model, name) for name in _FIELDS} for model in self.models],
            "error_scale": self.error_scale,
            "total_thickness": self.total_thickness._asdict(),
            "features": list(self.features),
            "warnings": list(self.warnings),
        }

    def plot(self) -> Figure:
        """A pyplot figure of the overlaid profiles."""
        from matplotlib import pyplot

        return self._plot_profiles(pyplot.figure)

    def _plot_profiles(self, make_figure: Any) -> Figure:
        profiles = [
            replace(model.profile, name=f"{model.name} ({row[-1]})")
            for model, row in zip(self.models, self.list_rows(), strict=True)
        ]
        return plot_comparison(profiles, [model.is_good for model in self.models], self.band, make_figure)

    def write_report(self, directory: Path, links: dict[str, str]) -> None:
        """Writes COMPARISON_NAMES. `links` maps file names to their captions."""
        with write_atomically(directory / "comparison.svg") as temporary_path:
            self._plot_profiles(Figure).savefig(temporary_path, format="svg", metadata={"Date": None})
        page = [
            '<!DOCTYPE html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Model comparison</title><style>{STYLE}</style><h1>Model comparison</h1>",
            self._repr_html_(),
            '<img alt="The SLD profile of each model" src="comparison.svg">',
            *(f'<p><a href="{escape(name)}">{escape(caption)}</a></p>' for name, caption in links.items()),
            "</html>",
        ]
        with write_atomically(directory / "comparison.html") as temporary_path:
            temporary_path.write_text("\n".join(page), encoding="utf-8")
